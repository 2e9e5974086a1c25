"""The command line: parse, call the library, print.

Commands import what they need when they run, so `--help` and the torch-free ones start at once.
"""

import io
import logging
import os
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from latentcode.cli import agents, audit, cache, capture, generate, grading, ranking, serving, steering, studies
from latentcode.cli.output import escape_control_characters
from latentcode.cli.workers import add_worker_options
from latentcode.data.overwrite import guard_files
from latentcode.errors import InputError, LatentcodeError

_TYPER_OPTIONS: dict[str, Any] = {"rich_markup_mode": None, "no_args_is_help": True}
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, **_TYPER_OPTIONS)


def _add_commands(parent: typer.Typer, commands: dict[str, Any], distributed: bool = False) -> None:
    """Register `commands` by name under `parent`. Those that are `distributed` also take `--workers` and `--ray`."""
    for name, command in commands.items():
        parent.command(name)(add_worker_options(command) if distributed else command)


def _add_group(name: str, description: str) -> typer.Typer:
    app.add_typer(group := typer.Typer(description=description, **_TYPER_OPTIONS), name=name)
    return group


_add_commands(app, {"demo": ranking.run_demo})
_add_commands(app, {"rank": ranking.rank_candidates, "fit": ranking.fit_probe}, distributed=True)
_add_commands(app, {"evaluate": ranking.evaluate_probe, "generate": generate.generate_programs}, distributed=True)
_add_commands(app, {"grade": grading.grade_samples, "mutate": grading.generate_mutants}, distributed=True)
_add_commands(app, {"capture": capture.capture_samples}, distributed=True)
_add_commands(app, {"compare": grading.compare_runs, "audit": audit.audit_programs, "serve": serving.run_server})
_add_commands(app, {"mcp": serving.run_mcp_server})
_study = _add_group("study", "Run a study on your own models and tasks.")
_add_commands(_study, studies.COMMANDS, distributed=True)
_steer = _add_group("steer", "Build and evaluate steering vectors for safe code.")
_add_commands(_steer, steering.LONG_COMMANDS, distributed=True)
_add_commands(_steer, {"export": steering.export_model})
_agent = _add_group("agent", "Probe and watch coding agents.")
_add_commands(_agent, {"import": agents.import_trajectories, "label": agents.label_steps})
_add_commands(_agent, {"fit": agents.fit_agent_probe}, distributed=True)
_add_commands(_agent, {"watch": agents.watch_runs, "monitor": agents.monitor_runs})
_add_commands(_agent, {"calibrate": agents.calibrate_monitor, "fit-monitor": agents.fit_run_monitor}, distributed=True)
_cache = _add_group("cache", "Show or clear the cache.")
_add_commands(_cache, {"info": cache.show_cache_info, "clear": cache.clear_cache})


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("latentcode"))
        raise typer.Exit


@app.callback()
def _parse_root_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Pick the correct program among candidates, from a code model's hidden states and other evidence."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (by default `sys.argv`), and raise `SystemExit` with its exit status."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's tensors on huge pages: weights load twice as fast
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may lack a user's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("latentcode"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with guard_files(), redirect_stdout(sys.stdout):  # `check_output` may rebind sys.stdout
            app(arguments, prog_name="latentcode")
    except (LatentcodeError, OSError) as error:
        print(f"Error: {escape_control_characters(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        log.removeHandler(handler)
