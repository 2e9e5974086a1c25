"""Turn a sweep's trials into table rows, findings and figures."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentcode.data.io import Row
from latentcode.ranking.studies.sweep import DesignResult, Trial
from latentcode.reporting.document import Figure, Table
from latentcode.reporting.figures import Panel, plot_curves, plot_heatmap
from latentcode.stats.bootstrap import Estimate
from latentcode.stats.rates import estimate_rate, estimate_rate_difference


@dataclass(frozen=True)
class Summary:
    """One design's result. Test folds overlap, so each task is averaged over its folds and tasks are resampled."""

    labels: Mapping[str, str]
    result: DesignResult

    @cached_property
    def selected_accuracy(self) -> np.ndarray:
        """The accuracy by task when each split selects its configuration on its own validation tasks."""
        accuracies = []
        for trials in zip(*self.result.directions.values(), strict=True):
            best = max(trial.validation_accuracy for trial in trials)
            accuracies.append(np.mean([trial.top1 for trial in trials if trial.validation_accuracy == best], 0))
        return np.nanmean(accuracies, 0)

    @cached_property
    def baseline_means(self) -> dict[str, float]:
        """The mean accuracy of each baseline."""
        return {name: float(_average_by_task(trials).mean()) for name, trials in self.result.baselines.items()}

    def compare_with_baseline(self, accuracy: np.ndarray) -> tuple[str, Estimate]:
        """Return the name of the best baseline, and the paired difference of the per-task `accuracy` from it."""
        name = max(self.baseline_means, key=self.baseline_means.__getitem__)
        return name, estimate_rate_difference(accuracy - _average_by_task(self.result.baselines[name]))

    def format_finding(self, subject: str) -> str:
        """Return the comparison with the best baseline as a sentence that begins with `subject`."""
        baseline, difference = self.compare_with_baseline(accuracy := self.selected_accuracy)
        verb = "beats" if difference.low > 0 else "does worse than" if difference.high < 0 else "does no better than"
        return (
            f"{subject}: the direction {verb} the {baseline} control. It picks the correct program in "
            f"{accuracy.mean():.0%} of {len(accuracy)} tasks, against {self.baseline_means[baseline]:.0%} "
            f"(chance {self.result.chance:.0%}; a difference of {100 * difference.value:+.0f} points, "
            f"95% interval {100 * difference.low:+.0f} to {100 * difference.high:+.0f})."
        )

    def to_row(self) -> Row:
        """Return the row of the report's main table."""
        return {
            **self.labels,
            "tasks": len(self.result.tasks),
            "chance": self.result.chance,
            "direction": estimate_rate(self.selected_accuracy),
            **self.baseline_means,
            "lead over best control": self.compare_with_baseline(self.selected_accuracy)[1],
        }

    def build_configuration_rows(self) -> Iterator[Row]:
        """Yield the rows of sweep.csv."""
        for config, trials in self.result.directions.items():
            baseline, difference = self.compare_with_baseline(_average_by_task(trials))
            yield {
                **self.labels,
                **config._asdict(),
                **_summarize_trials(trials),
                "best_layer_accuracy": float(np.mean([trial.accuracy_by_layer.max() for trial in trials])),
                "median_layer": int(np.median([trial.layer for trial in trials])),
                "best_control": baseline,
                "beats_control": difference.low > 0,
            }

    def build_baseline_rows(self) -> Iterator[Row]:
        """Yield the rows of controls.csv."""
        for name, trials in self.result.baselines.items():
            yield {**self.labels, "control": name, **_summarize_trials(trials), "chance": self.result.chance}

    def build_layer_panel(self, title: str) -> Panel:
        """Return a panel named `title` with the mean-difference direction's accuracy by layer."""
        curves = {
            f"{config.readout}, {config.test_framing}": np.mean([t.accuracy_by_layer for t in trials], 0).tolist()
            for config, trials in self.result.directions.items()
            if config.method == "mean-difference" and config.fit_framing == config.test_framing
        }
        layers = range(1, len(next(iter(curves.values()))) + 1)
        return Panel(title, layers, curves, {**self.baseline_means, "chance": self.result.chance})


def build_sweep_tables(summaries: Sequence[Summary]) -> tuple[Table, dict[str, list[Row]]]:
    """Return the table of every configuration in `summaries`, and the rows of sweep.csv and controls.csv."""
    rows = [row for summary in summaries for row in summary.build_configuration_rows()]
    baseline_rows = [row for summary in summaries for row in summary.build_baseline_rows()]
    note = "The best layer is chosen on the test tasks: an upper bound."
    return Table("Every configuration", rows, note, collapsed=True), {"sweep": rows, "controls": baseline_rows}


def export_directions(summaries: Sequence[Summary]) -> tuple[list[Row], dict[str, np.ndarray]]:
    """Return the rows of directions.csv, one for each configuration and split, and the tensors that they name."""
    rows, tensors, names_by_address = [], dict[str, np.ndarray](), dict[int, str]()
    for summary in summaries:
        for config, trials in summary.result.directions.items():
            vectors = summary.result.vectors[config.method, config.readout, config.fit_framing]
            new_name = f"{len(tensors)}.{config.method}.{config.readout}.{config.fit_framing}"
            name = names_by_address.setdefault(vectors.ctypes.data, new_name)  # a shared array is written once
            tensors[name] = vectors
            for split, (trial, index) in enumerate(zip(trials, summary.result.vector_indices, strict=True)):
                location = {"split": split, "tensor": name, "index": index, "layer": trial.layer}
                accuracies = {
                    "validation_accuracy": trial.validation_accuracy,
                    "accuracy": float(np.nanmean(trial.top1)),
                }
                rows.append({**summary.labels, **config._asdict(), **location, **accuracies})
    return rows, tensors


def plot_layers(title: str, summaries: Iterable[tuple[str, Summary]]) -> Figure:
    """Return a figure named `title` of accuracy by layer, with one panel per (name, summary) in `summaries`."""
    panels = [summary.build_layer_panel(name) for name, summary in summaries]
    note = "Test accuracy of the mean-difference direction at each layer, by pooling and framing."
    return Figure(f"Layers: {title}", plot_curves(panels, "layer", "correct program picked"), note)


def plot_configurations(title: str, columns: Mapping[str, Summary]) -> Figure:
    """Return a heatmap named `title` of the accuracy of every configuration and baseline in each of `columns`."""
    first = next(iter(columns.values())).result
    configs = sorted(first.directions)
    names = [f"{c.method}, {c.readout}, {c.fit_framing} → {c.test_framing}" for c in configs]
    names += [f"control: {name}" for name in first.baselines]
    values = [
        [*(_average_by_task(summary.result.directions[c]).mean() for c in configs), *summary.baseline_means.values()]
        for summary in columns.values()
    ]
    note = "Accuracy in percent, at the layer chosen on validation tasks."
    return Figure(f"Configurations: {title}", plot_heatmap(np.transpose(values), names, list(columns)), note)


def _average_by_task(trials: Sequence[Trial]) -> np.ndarray:
    return np.nanmean([trial.top1 for trial in trials], 0)


def _summarize_trials(trials: Sequence[Trial]) -> Row:
    pairwise = float(np.nanmean([trial.pairwise for trial in trials], 0).mean())
    return {**estimate_rate(_average_by_task(trials)).to_columns("accuracy"), "pairwise": pairwise}
