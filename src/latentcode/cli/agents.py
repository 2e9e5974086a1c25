"""The `agent` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from latentcode.cli import options
from latentcode.cli.output import emit_rows, format_count, print_status, print_table
from latentcode.cli.output_checks import check_output, list_model_files, list_sample_inputs
from latentcode.errors import InputError
from latentcode.settings import DEFAULT_MODEL, FASTEST_DTYPE

if TYPE_CHECKING:
    from latentcode.agents.stopping.run_monitor import RunMonitor
    from latentcode.agents.trajectories import AgentRun

RunFiles = Annotated[list[Path], Argument(help="From `agent import` or `agent label`.", show_default=False)]
Layers = Annotated[
    list[int] | None, Option("--layer", help="A layer to probe. May repeat. Default: five, evenly spaced.")
]
RunPaths = Annotated[
    list[Path], Argument(help="Runs and reports, in any format that `agent import` reads.", show_default=False)
]
MonitorFile = Annotated[
    Path | None, Option(metavar="FILE", help="From `agent calibrate` or `agent fit-monitor`. Default: the bundled one.")
]
MonitorOutput = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The monitor to write.")]
Loss = Annotated[float, Option(min=0, max=0.5, help="The fraction of resolved runs that may be stopped.")]
FirstTokens = Annotated[int | None, Option(min=1, help="Use only the steps that end within this many tokens.")]


def import_trajectories(
    paths: Annotated[list[Path], Argument(help="Runs and SWE-bench reports: files or directories.")],
    output: options.Output = None,
    as_json: options.AsJson = False,
) -> None:
    """Convert agents' trajectories to one format, with their outcomes."""
    runs = _import_runs(paths, output)
    emit_rows([run.to_row() for run in runs], output, as_json)
    outcomes = [run.resolved for run in runs if run.resolved is not None]
    print_status(f"{format_count(len(runs), 'run')}: {len(outcomes)} with an outcome, {sum(outcomes)} resolved.")


def label_steps(
    runs: RunFiles,
    tasks: Annotated[Path, Option(metavar="FILE", help="How to test each task: a row with its id and workspace.")],
    output: options.Output = None,
    python: options.Python = None,
    allow_read: options.AllowRead = None,
    as_json: options.AsJson = False,
) -> None:
    """Test each snapshot of recorded runs, and label every step."""
    if not (output or as_json):
        raise InputError("No output is specified. Add -o FILE or --json.")
    check_output(output, tasks, *list_sample_inputs(*runs))
    from latentcode import Sandbox
    from latentcode.agents import label_runs, load_repositories, load_runs

    loaded, repositories = load_runs(*runs), load_repositories(tasks)
    with Sandbox(python, allow_read or ()) as sandbox:
        labeled = label_runs(loaded, repositories, sandbox)
    emit_rows([run.to_row() for run in labeled], output, as_json)
    labeled_count = sum(bool(run.start_labels) for run in labeled)
    unrecorded_count = sum(not run.recorded for run in labeled)
    print_status(f"{labeled_count} of {len(labeled)} runs have labels; {unrecorded_count} have no snapshots.")


def fit_agent_probe(
    runs: RunFiles,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The probe to write.")],
    model: options.Model = None,
    layer: Layers = None,
    first_tokens: FirstTokens = None,
    loss: Loss = 0.05,
    seed: options.Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Fit probes of a step's four properties and of the run's outcome."""
    check_output(output, *runs, *list_model_files(model))
    import latentcode
    from latentcode import agents

    loaded, engine = agents.load_runs(*runs), latentcode.Engine(model or DEFAULT_MODEL, device=device, dtype=dtype)
    monitor = agents.fit_monitor(loaded, engine, layers=layer or (), first_tokens=first_tokens, loss=loss, seed=seed)
    monitor.save(output)
    print_table(monitor.card.held_out, "On held-out tasks (`study horizon` has the controls):")
    if monitor.card.stopping:
        print_table(monitor.card.stopping, f"\nStopping, set to lose {loss:.0%} of resolved validation runs:")
    print_status(f"Wrote {output}.")


def watch_runs(
    runs: Annotated[list[Path], Argument(help="Finished runs, in any format that `agent import` reads.")],
    probe: Annotated[Path, Option(metavar="FILE", help="From `agent fit`.")],
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the timeline as a page.")] = None,
    first_tokens: FirstTokens = None,
    output: options.Output = None,
    model: options.ProbeModel = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a run's probabilities step by step."""
    from latentcode.agents.importers import list_input_files

    inputs = list_input_files(*runs)
    for path in (output, html):
        check_output(path, probe, *inputs, *list_model_files(model))
    from latentcode.agents import Monitor, import_runs
    from latentcode.agents.monitor import build_timeline_report

    monitor, imported = Monitor.load(probe), import_runs(*runs)
    if imported.problems or not imported.runs:
        raise InputError(next(iter(imported.problems), f"No run was found in {runs[0]}. Check the path."))
    rows = monitor.watch(imported.runs, monitor.card.model.load_engine(model, device, dtype), first_tokens)
    emit_rows(rows, output, as_json)
    if html:
        build_timeline_report(rows).write_html(html)
        print_status(f"Wrote {html}.")
    if not as_json:
        print_table(rows, max_rows=250)


def monitor_runs(
    runs: RunPaths,
    monitor: MonitorFile = None,
    output: options.Output = None,
    model: options.ProbeModel = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.AsJson = False,
) -> None:
    """Show where the run monitor would stop any agent's runs."""
    from latentcode.agents import RunMonitor

    loaded, imported = RunMonitor.load(monitor), _import_runs(runs, output, monitor, *list_model_files(model))
    rows = loaded.score_runs(imported, loaded.load_engine(model, device, dtype))
    emit_rows(rows, output, as_json)
    # Each run's row at its stop, or else at its highest score.
    peaks = {row["run"]: row for row in sorted(rows, key=lambda row: row["score"])}
    stops = {row["run"]: row for row in reversed(rows) if row["stop"]}
    if len(peaks) == 1 and not as_json:
        print_table(rows, max_rows=250)
    elif not as_json:
        summary = sorted((peaks | stops).values(), key=lambda row: (not row["stop"], -row["score"]))
        print_table(summary, "Each run at its stop, or else at its highest score:")
    if loaded.card.threshold is None:
        print_status("This monitor has no threshold. Set one for your agent with `latentcode agent calibrate`.")
    else:
        print_status(f"The monitor stops {len(stops)} of {format_count(len(peaks), 'run')}.")


def calibrate_monitor(
    runs: RunPaths,
    output: MonitorOutput,
    monitor: MonitorFile = None,
    loss: Loss = 0.05,
    model: options.ProbeModel = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Set a run monitor's threshold for one agent, from its runs. Outcomes are optional."""
    from latentcode.agents import RunMonitor, calibrate_run_monitor

    loaded, imported = RunMonitor.load(monitor), _import_runs(runs, output, monitor, *list_model_files(model))
    _save_monitor(calibrate_run_monitor(loaded, imported, loaded.load_engine(model, device, dtype), loss=loss), output)


def fit_run_monitor(
    runs: RunPaths,
    output: MonitorOutput,
    loss: Loss = 0.05,
    probe: Annotated[bool, Option(help="Join a model's activations with the transcript signals.")] = True,
    model: options.Model = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Fit a run monitor on one agent's runs and their outcomes."""
    if model and not probe:
        raise InputError("--no-probe uses no model. Remove it or --model.")
    import latentcode
    from latentcode import agents

    imported = _import_runs(runs, output, *list_model_files(model))
    engine = latentcode.Engine(model or DEFAULT_MODEL, device=device, dtype=dtype or FASTEST_DTYPE) if probe else None
    _save_monitor(agents.fit_run_monitor(imported, engine, loss=loss), output)


def _import_runs(paths: list[Path], output: Path | None, *other_inputs: Path | None) -> list[AgentRun]:
    """Return the runs in `paths` and print their problems, after checking that `output` overwrites no input."""
    from latentcode.agents import import_runs
    from latentcode.agents.importers import list_input_files

    check_output(output, *list_input_files(*paths), *other_inputs)
    imported = import_runs(*paths)
    for problem in imported.problems:
        print_status(problem)
    if not imported.runs:
        raise InputError(f"No run was found in {paths[0]}. Give mini-swe-agent, SWE-agent, ATIF or OpenAI-style files.")
    return imported.runs


def _save_monitor(monitor: RunMonitor, output: Path) -> None:
    monitor.save(output)
    if results := monitor.card.held_out:
        title = f"Characters saved and resolved runs lost on held-out tasks, at a loss of {monitor.card.loss:g}:"
        print_table([result.format_row() for result in results], title)
    print_status(f"Wrote {output}, with the threshold {monitor.card.threshold:.3f}.")
