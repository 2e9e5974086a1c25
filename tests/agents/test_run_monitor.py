import json
import subprocess
import sys

import numpy as np
import pytest
import tiny
from scripted_runs import BUNDLED, PROMPT, build_runs, build_step, save_signal_monitor

from latentcode import Engine, write_rows
from latentcode.agents import RunMonitor, RunTracker, calibrate_run_monitor, fit_run_monitor
from latentcode.agents.formats import parse_run
from latentcode.agents.stopping.features import RunFeatures
from latentcode.agents.stopping.regression import compute_scores, predict_run
from latentcode.cli import main
from latentcode.errors import InputError
from latentcode.settings import DEFAULT_MODEL, DEFAULT_REVISION


@pytest.fixture(scope="module")
def monitor():
    return fit_run_monitor(build_runs(150))


def list_stopped_runs(monitor, runs):
    return [runs[number - 1] for number in {row["run"] for row in monitor.score_runs(runs) if row["stop"]}]


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["agent", *map(str, arguments)])
    return exit_info.value.code


def test_fitted_monitor_beats_every_limit_on_a_planted_signal(monitor):
    leads = [result.monitor_lead for result in monitor.card.held_out if result.rule != "monitor"]
    assert len(leads) == 6 and all(lead.low > 0 for lead in leads)


def test_fitted_threshold_stops_failing_runs_and_few_resolved_ones(monitor):
    stopped = [run.resolved for run in list_stopped_runs(monitor, build_runs(150, seed=1))]
    assert stopped.count(False) > 40 and stopped.count(True) <= 12


def test_monitor_has_no_lead_on_shuffled_outcomes():
    runs = build_runs(150)
    outcomes = np.random.default_rng(0).permutation([run.resolved for run in runs]).tolist()
    shuffled = [run.model_copy(update={"resolved": outcome}) for run, outcome in zip(runs, outcomes, strict=True)]
    assert fit_run_monitor(shuffled).card.held_out[0].saved_at_equal_loss.value < 0.1


def test_saved_monitor_gives_the_same_results(monitor, tmp_path):
    monitor.save(tmp_path / "own.monitor")
    loaded, runs = RunMonitor.load(tmp_path / "own.monitor"), build_runs(3, seed=1)
    scores = [[row["score"] for row in source.score_runs(runs)] for source in (monitor, loaded)]
    assert loaded.card == monitor.card and scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_tracker_matches_the_imported_run_with_a_probe(engine, tmp_path):
    monitor, [run] = fit_run_monitor(build_runs(30), engine), build_runs(1, seed=2)
    entries, rows = [message.to_dict() for message in run.messages], monitor.score_runs([run], engine)
    tracker = RunTracker(monitor, entries[:2], engine)
    live = [tracker.add_step(entries[step.message : step.message + 2]) for step in run.steps]
    assert [row["score"] for row in live] == pytest.approx([row["score"] for row in rows], abs=1e-3)
    assert np.abs(monitor.weights[-engine.config.hidden_size :]).max() > 0
    with pytest.raises(InputError, match="not those that this run monitor was fitted on"):
        BUNDLED.score_runs([run], Engine(tiny.save_model(tmp_path)))


def test_stop_stays_set_and_never_starts_at_the_end_of_a_finished_run(tmp_path):
    monitor = RunMonitor.load(save_signal_monitor(tmp_path / "monitor", threshold=-1e9))
    logs = [{"messages": PROMPT + build_step("ls") * count, "resolved": True} for count in (0, 1, 2)]
    rows = monitor.score_runs([parse_run(log, "task") for log in logs])
    assert [(row["run"], row["stop"]) for row in rows] == [(2, False), (3, True), (3, True)]


def test_calibration_without_outcomes_stops_the_requested_fraction(monitor):
    runs = [run.model_copy(update={"resolved": None}) for run in build_runs(49, seed=1)]
    calibrated = calibrate_run_monitor(monitor, runs, loss=0.2)
    finished = [run.model_copy(update={"resolved": True}) for run in runs]
    assert len(list_stopped_runs(calibrated, finished)) == 9 and not calibrated.card.held_out
    assert calibrated.weights is monitor.weights and calibrated.card.loss == 0.2


def test_calibration_with_outcomes_uses_the_resolved_runs(monitor):
    calibrated = calibrate_run_monitor(monitor, runs := build_runs(60, seed=1), loss=0.1)
    assert sum(run.resolved for run in list_stopped_runs(calibrated, runs)) == 3
    assert calibrated.card.held_out[0].saved.value > 0.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: fit_run_monitor(build_runs(27)), "needs 19 resolved and 10 unresolved runs, got 18 and 9"),
        (lambda _: fit_run_monitor(build_runs(3), loss=0), r"loss must be in \(0, 0.5\], got 0"),
        (lambda monitor: calibrate_run_monitor(monitor, build_runs(27)), "needs 19 runs .* got 18"),
        (lambda monitor: monitor.score_runs([parse_run({"messages": PROMPT}, "task")]), "No run has a step"),
        (lambda monitor: RunTracker(monitor, PROMPT).add_step(build_step("ls") * 2), r"got turns at \[0, 2\]"),
        (lambda monitor: RunTracker(monitor, [{"content": "no role"}]), "malformed"),
    ],
)
def test_bad_input_is_refused(monitor, call, message):
    with pytest.raises(InputError, match=message):
        call(monitor)


def test_fit_is_refused_if_one_repository_has_every_failure():
    runs = [run if run.resolved else run.model_copy(update={"task_id": "a__b-1"}) for run in build_runs(45)]
    with pytest.raises(InputError, match="at least three folds"):
        fit_run_monitor(runs)


def test_bundled_monitor_names_the_default_model_and_has_no_threshold():
    model = BUNDLED.card.probe.model
    assert (model.name, model.revision, BUNDLED.card.threshold) == (DEFAULT_MODEL, DEFAULT_REVISION, None)


def test_bundled_monitor_scores_a_stuck_run_above_a_finishing_one(tmp_path):
    start = PROMPT + [entry for n in range(8) for entry in build_step(f"cat module{n}.py", "code\n" * 400)]
    fix = build_step("sed -i s/a/b/ module0.py") + build_step("pytest", "9 passed", "All tests pass.") * 7
    stuck = build_step("python check.py", "KeyError: 'a'\n" * 99, "Wait, it still fails. " * 80, exit_status=1) * 8
    weights = RunMonitor.load(save_signal_monitor(tmp_path / "monitor")).weights
    runs = [RunFeatures.from_run(parse_run({"messages": start + end}, "task")) for end in (fix, stuck)]
    finishing_score, stuck_score = (compute_scores(predict_run(weights, run))[-1] for run in runs)
    assert stuck_score > finishing_score + 1


def test_commands_fit_and_monitor_without_torch(tmp_path, capsys):
    write_rows(runs := tmp_path / "runs.jsonl", [run.to_row() for run in build_runs(45)])
    path = tmp_path / "own.monitor"
    assert run_command("fit-monitor", runs, "--no-probe", "-o", path) == 0
    assert "transcript limit" in capsys.readouterr().out
    code = "import sys; sys.modules['torch'] = None; from latentcode.cli import main; main()"
    arguments = [sys.executable, "-c", code, "agent", "monitor", runs, "--monitor", path, "--json"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    stop_count = len({row["run"] for row in map(json.loads, result.stdout.splitlines()) if row["stop"]})
    assert stop_count and f"stops {stop_count} of 45 runs" in result.stderr


def test_commands_do_not_overwrite_their_inputs(tmp_path):
    write_rows(runs := tmp_path / "runs.jsonl", [run.to_row() for run in build_runs(45)])
    path = save_signal_monitor(tmp_path / "own.monitor")
    contents = runs.read_bytes(), path.read_bytes()
    assert run_command("calibrate", runs, "--monitor", path, "-o", runs) == 2
    assert run_command("monitor", runs, "--monitor", path, "-o", path) == 2
    assert (runs.read_bytes(), path.read_bytes()) == contents
