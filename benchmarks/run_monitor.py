"""The run monitor on the public runs: cross-validation over repositories, ablations, transfer and cost per step."""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import parse_arguments

from latentcode import Engine
from latentcode.agents import RunMonitor, RunTracker
from latentcode.agents.stopping.cross_validation import CrossValidation
from latentcode.agents.stopping.features import COSTS
from latentcode.agents.stopping.regression import compute_scores, fit_weights, predict_run
from latentcode.agents.stopping.savings import (
    StoppingRule,
    build_savings_statistic,
    calibrate_threshold,
    compare_with_limits,
    compute_peaks,
    format_percentage,
)
from latentcode.agents.stopping.signals import SIGNALS
from latentcode.agents.stopping.windows import is_probed_step
from latentcode.stats.bootstrap import bootstrap_statistic
from latentcode.stats.metrics import compute_auc

sys.path.append(str(Path(__file__).parents[1] / "training"))
from agent_monitor import extract_features, load_public_runs

LOSS = 0.05


def print_results(title, groups, costs=("transcript",), with_limits=False):
    """Print the monitor's result, with its lead over the limit that saves most, on each agent and on both."""
    selections = {agent: [group] for agent, group in groups.items()} | {"both": list(groups.values())}
    for cost in costs:
        for agent, selection in selections.items():
            monitor, *limits = compare_with_limits(selection, cost, LOSS)
            monitor.monitor_lead = max(limits, key=lambda limit: limit.saved_at_equal_loss.value).monitor_lead
            for result in [monitor, *limits * with_limits]:
                print(title, agent, *result.format_row().values(), sep=" | ", flush=True)


def print_difference(title, groups, baseline_groups):
    """Print the paired difference in transcript saved at equal loss, over both agents."""
    runs = [run for group, _ in groups.values() for run in group]
    task_ids, tasks = np.unique([run.task_id for run in runs], return_inverse=True)
    totals, terms = np.array([run.cumulative_costs["transcript"][-1] for run in runs]), []
    for sign, compared in ((1, groups), (-1, baseline_groups)):
        for group, rule in compared.values():
            group_tasks = np.searchsorted(task_ids, [run.task_id for run in group])
            terms.append((sign, build_savings_statistic(group, rule.scores, group_tasks, "transcript", LOSS)))
    difference = bootstrap_statistic(
        lambda counts: sum(sign * term(counts) for sign, term in terms) / (counts[:, tasks] @ totals), len(task_ids)
    )
    print(f"the full monitor less {title}: {format_percentage(difference)}", flush=True)


def cross_validate(validation, features, **options):
    """Return each agent's runs and held-out rule. `validation` has the runs of `features`, in order."""
    stops = np.cumsum([len(runs) for runs in features.values()])
    return {
        agent: (runs, validation.build_held_out_rule(range(stop - len(runs), stop), LOSS, **options))
        for (agent, runs), stop in zip(features.items(), stops, strict=True)
    }


def print_accuracy(title, validation, count, step=16):
    """Print how well the first `count` runs' outcomes and remaining lengths are predicted after `step` steps."""
    indexes = [index for index in range(count) if len(validation.runs[index].signals) > step]
    logits, lengths = np.array([validation.predict_held_out(index)[step - 1] for index in indexes]).T
    runs = [validation.runs[index] for index in indexes]
    auc = compute_auc(logits, np.array([run.resolved for run in runs]))
    correlation = np.corrcoef(np.exp(lengths), [run.get_remaining_costs("transcript")[step - 1] for run in runs])[0, 1]
    print(f"{title}, after step {step} of {len(runs)} Gemini runs: AUC {auc:.2f}, correlation {correlation:.2f}")


def benchmark_ablations(features):
    runs = [run for agent_runs in features.values() for run in agent_runs]
    validation = CrossValidation(runs)
    print_results("all inputs", full := cross_validate(validation, features), COSTS, with_limits=True)
    print_accuracy("all inputs", validation, len(features["Gemini"]))
    is_size = np.isin(SIGNALS, ["steps", "length"])
    ablations = {
        "no probe": [replace(run, activations=None) for run in runs],
        "probe, steps and length": [replace(run, signals=run.signals * is_size) for run in runs],
        "steps and length": [replace(run, signals=run.signals * is_size, activations=None) for run in runs],
    }
    for title, ablated in ablations.items():
        print_results(title, groups := cross_validate(ablated_validation := CrossValidation(ablated), features))
        print_difference(title, full, groups)
        print_accuracy(title, ablated_validation, len(features["Gemini"]))
    print_results("the outcome alone", groups := cross_validate(validation, features, exponent=1e6))
    print_difference("the outcome alone", full, groups)
    return full


def benchmark_transfer(features, held_out):
    """Fit on one agent, without the tasks that the other also ran, and calibrate on the other."""
    groups = {}
    for source, target in (tuple(features), tuple(features)[::-1]):
        runs, target_tasks = features[target], {run.task_id for run in features[target]}
        weights = fit_weights([run for run in features[source] if run.task_id not in target_tasks])
        scores = [compute_scores(predict_run(weights, run)) for run in runs]
        groups[target] = runs, StoppingRule.from_scores(runs, scores, LOSS)
        source_peaks, peaks = (
            compute_peaks(rule.scores)[[run.resolved for run in agent_runs]]
            for agent_runs, rule in (held_out[source], held_out[target])
        )
        lost = (peaks > calibrate_threshold(source_peaks, LOSS)).mean()
        print(f"the joint monitor, with the threshold of {source}, stops {lost:.1%} of {target}'s resolved runs")
    print_results("fitted on the other agent", groups)


def benchmark_step_cost(run, engine):
    """Follow `run` live, and compare its scores with those of the imported run."""
    monitor, entries = RunMonitor.load(), [message.to_dict() for message in run.messages]
    tracker, seconds, scores = RunTracker(monitor, entries[: run.steps[0].message], engine), {True: [], False: []}, []
    stops = [*(step.message for step in run.steps[1:]), len(entries)]
    for count, (step, stop) in enumerate(zip(run.steps, stops, strict=True), start=1):
        reply = entries[step.message] | {"extra": {"actions": [{"command": action} for action in step.actions]}}
        start_time = time.process_time()
        scores.append(tracker.add_step([reply, *entries[step.message + 1 : stop]])["score"])
        seconds[is_probed_step(count)].append(time.process_time() - start_time)
    difference = np.abs(np.array(scores) - [row["score"] for row in monitor.score_runs([run], engine)]).max()
    print(
        f"{len(scores)} live steps: {1e3 * np.mean(seconds[False]):.2f} ms of CPU each, and "
        f"{np.mean(seconds[True]):.2f} s for the {len(seconds[True])} with a window; "
        f"scores within {difference:.0e} of the imported run's"
    )


if __name__ == "__main__":
    options, default_engine = parse_arguments(__doc__), Engine(device="cpu", dtype="int8")
    public_runs = load_public_runs(options.data)
    by_agent = {agent: extract_features(runs, default_engine) for agent, runs in public_runs.items()}
    print("inputs | agent | cost | rule | saved | lost | saved at equal loss | the monitor's lead")
    benchmark_transfer(by_agent, benchmark_ablations(by_agent))
    own = {agent: cross_validate(CrossValidation(runs), {agent: runs})[agent] for agent, runs in by_agent.items()}
    print_results("fitted on the same agent", own)
    benchmark_step_cost(max(public_runs["Gemini"], key=lambda run: len(run.steps)), default_engine)
