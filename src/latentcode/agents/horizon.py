"""`study horizon`: how many steps ahead an agent's activations predict its program's properties, against controls."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
from pydantic import Field

from latentcode.agents import probing
from latentcode.agents.activations import RESOLVED, TARGETS, StepActivations, capture_steps
from latentcode.agents.probing import StepProbes, StepSplit, compute_masked_auc, estimate_masked_auc, has_enough_tasks
from latentcode.agents.trajectories import PROPERTIES, load_runs
from latentcode.data.io import Row
from latentcode.engine.engine import Engine
from latentcode.reporting import figures
from latentcode.reporting.document import Figure, Report, Section, Table
from latentcode.settings import DEFAULT_MODEL
from latentcode.study_settings import BaseStudySettings

_CONTROLS = ("persistence", "position", "prompt only", "text", "shuffled labels")
_TOO_FEW_TASKS = f"fewer than {probing.MIN_TASKS_PER_LABEL} tasks have each label"
_HELD_OUT, _TRANSFER = "held-out tasks", "the other runs"


class HorizonSettings(BaseStudySettings):
    """The settings of `study_horizon`."""

    runs: list[str] = Field(min_length=1)
    transfer: list[str] = Field([])  # further runs on which the same probes are tested
    model: str = DEFAULT_MODEL
    layers: list[int] = Field([])  # by default, five evenly spaced layers
    max_k: int = Field(50, ge=0)
    first_tokens: int | None = Field(None, ge=1)


def study_horizon(settings: HorizonSettings) -> Report:
    """Run the study that `settings` describes and return its report. Raises `InputError` if no run is usable."""
    run_sets = [load_runs(*paths) for paths in (settings.runs, settings.transfer) if paths]
    engine = Engine(settings.model, device=settings.device, dtype=settings.dtype)
    with ExitStack() as stack:
        options = engine, settings.layers, settings.first_tokens
        datasets = [stack.enter_context(capture_steps(runs, *options)) for runs in run_sets]
        return build_horizon_report(datasets, settings.max_k, settings.seed, settings.to_report_dict())


def build_horizon_report(datasets: Sequence[StepActivations], max_k: int, seed: int, settings: Row) -> Report:
    """Return the report for horizons up to `max_k`, fitting on `datasets[0]` and testing on each dataset.

    `seed` selects the split, and `settings` is recorded in the report.
    """
    # Every horizon is measured on the same steps, so the maximum is the median number of remaining steps.
    k_limit = min(max_k, int(np.median(datasets[0].remaining_steps)))
    rows = list(_evaluate_targets(datasets, [(name, 0) for name in TARGETS], 0, seed))
    labeled = [name for name in PROPERTIES if not np.isnan(datasets[0].get_labels(name)).all()]
    rows += _evaluate_targets(datasets, [(name, k) for name in labeled for k in range(1, k_limit + 1)], k_limit, seed)

    findings, panels = [], []
    for name in TARGETS:
        scored = [row for row in rows if (row["property"], row["tested on"]) == (name, _HELD_OUT) and "probe" in row]
        findings.append(_format_finding(name, scored, k_limit))
        if len(scored) > 1:
            curves = {"probe": [row["probe"].value for row in scored]}
            curves |= {control: [row[control] for row in scored] for control in _CONTROLS}
            panels.append(figures.Panel(name, [row["k"] for row in scored], curves))
    if exclusions := [reason for steps in datasets for reason in steps.exclusions]:
        findings.append(f"{len(exclusions)} runs are excluded. The first is {exclusions[0]}")
    note = (
        "AUC over steps. The layer is chosen on validation tasks. The lead is over the strongest control, and its 95% "
        "interval resamples tasks. Persistence is the label now; at k = 0, the label a step ago."
    )
    sections: list[Section] = [
        Figure(f"Horizon of '{panel.title}'", figures.plot_curves([panel], "steps ahead", "AUC")) for panel in panels
    ]
    sections += [Table("Current step and outcome", [row for row in rows if not row["k"]], note)]
    sections += [Table("Every horizon", [row for row in rows if row["k"]], collapsed=True)]
    return Report("Prediction horizon of an agent's activations", findings, sections, settings, {"horizon": rows})


def _evaluate_targets(
    datasets: Sequence[StepActivations], targets: Sequence[tuple[str, int]], k_limit: int, seed: int
) -> Iterator[Row]:
    steps, full_split = datasets[0], StepSplit.from_steps(datasets[0], seed)
    split = full_split.restrict_to(steps.remaining_steps >= k_limit)
    tasks, not_scored = steps.task_ids, {"note": f"not scored: {_TOO_FEW_TASKS}"}
    fittable = [target for target in targets if has_enough_tasks(steps.get_labels(*target), split.train, tasks)]
    for name, k in (target for target in targets if target not in fittable):
        yield {"property": name, "k": k, "tested on": _HELD_OUT, **not_scored}
    if not fittable:
        return
    labels = np.column_stack([steps.get_labels(*target) for target in fittable])
    probes = StepProbes.fit(steps, labels, split)
    shuffled = StepProbes.fit(steps, probing.shuffle_labels(steps, labels, split, seed), split)
    features = probing.compute_control_features(steps)
    controls = {name: probing.fit_control(values, labels, split) for name, values in features.items()}

    for tested_on, dataset in zip((_HELD_OUT, _TRANSFER), datasets, strict=False):
        tasks = dataset.task_ids
        mask = (dataset.remaining_steps >= k_limit) & ~np.isin(tasks, steps.task_ids[~full_split.test])
        features = features if dataset is steps else probing.compute_control_features(dataset)
        scores = {"probe": probes.compute_logits(dataset), "shuffled labels": shuffled.compute_logits(dataset)}
        scores |= {name: values @ controls[name][:-1] for name, values in features.items()}
        for column, (name, k) in enumerate(fittable):
            row: Row = {"property": name, "k": k, "tested on": tested_on, "layer": int(probes.layers[column])}
            expected, previous = dataset.get_labels(name, k), dataset.get_labels(name, 0 if k else -1)
            if not has_enough_tasks(expected, mask, tasks):
                yield row | not_scored
                continue
            predictions = {key: values[:, column] for key, values in scores.items()}
            persistence = dataset.get_labels("correct") if name == RESOLVED else previous
            predictions["persistence"] = np.nan_to_num(persistence, nan=0.5)
            aucs = {key: compute_masked_auc(predictions[key], expected, mask) for key in _CONTROLS}
            estimate_auc = partial(estimate_masked_auc, predictions["probe"], expected, tasks=tasks)
            best_control = predictions[max(aucs, key=aucs.__getitem__)]
            row |= {"probe": estimate_auc(mask), **aucs, "lead": estimate_auc(mask, baseline=best_control)}
            if has_enough_tasks(expected, changing := mask & (expected + previous == 1), tasks):
                row["where it changes"] = estimate_auc(changing)
            if dataset is steps:
                for layer, logits in probes.logits_by_layer.items():
                    row[f"layer {layer}"] = compute_masked_auc(logits[:, column], expected, mask)
            yield row


def _format_finding(name: str, rows: Sequence[Row], k_limit: int) -> str:
    if not rows:
        return f"'{name}' is not scored: {_TOO_FEW_TASKS} in the training or test split."
    sentence = f"'{name}':"
    if not (current := rows[0])["k"]:
        control = max(_CONTROLS, key=current.__getitem__)
        sentence += f" AUC {current['probe']} at k = 0; the best control ({control}) has {current[control]:.3f}."
    if name == RESOLVED or not k_limit:
        return sentence
    # One of 50 horizons may be significant by chance, so two consecutive ones are required.
    wins = {row["k"] for row in rows if row["k"] and row["lead"].low > 0}
    if wins := {k for k in wins if {k - 1, k + 1} & wins or k_limit == 1}:
        ends = (sorted(k for k in wins if k + side not in wins) for side in (-1, 1))
        spans = ", ".join(f"{first} to {last}" for first, last in zip(*ends, strict=True))
        return f"{sentence} It has a horizon: the probe beats every control at k = {spans}, of {k_limit} tested."
    return f"{sentence} It has no horizon: up to {k_limit} steps ahead, the probe is not shown to beat its controls."
