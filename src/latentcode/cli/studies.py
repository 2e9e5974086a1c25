"""The `study` commands. Each option sets the field of the study's settings that has its parameter's name."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from latentcode.cli import options
from latentcode.cli.agents import FirstTokens, Layers
from latentcode.cli.output import publish_report
from latentcode.cli.output_checks import check_report_directory
from latentcode.cli.workers import add_parameters

Names = list[str] | None
Config = Annotated[Path | None, Option(metavar="FILE", help="Settings in TOML. Flags override them.")]
_SAMPLES = "Samples for the tasks. May repeat. Default: each model generates them."
_SOURCES = "Other tasks to fit on, or none. May repeat. Default: mbpp+ and synthetic."
_READER = "A local copy of the endpoint's model, for its activations."
_SELECTIONS = (
    "More tests to try: original, high, low, random, diverse or mutants, then 1 to 5, as in high3. May repeat."
)
_TEST_WRITER = "Generates the synthetic tests. Default: the model studied."

_SHARED_OPTIONS = {
    "seed": Annotated[int | None, Option(help="The seed of the task split. Default: 0.")],
    "device": options.Device,
    "dtype": options.Dtype,
}
_TASK_OPTIONS = {
    "tasks": options.OptionalTasks,
    "models": Annotated[Names, Option("--model", metavar="NAME|DIRECTORY", help="A model to study. May repeat.")],
    "max_tasks": Annotated[int | None, Option(help="Use this many tasks of each benchmark, chosen at random.")],
}
_RANKING_OPTIONS = _TASK_OPTIONS | {
    "samples": Annotated[Names, Option(metavar="FILE", help=_SAMPLES)],
    "protocols": Annotated[Names, Option("--protocol", metavar="NAME", help="model or paper. Default: both.")],
    "framings": Annotated[Names, Option("--framing", metavar="NAME", help="neutral, concept, function. Default: all.")],
}
_DIRECTION_OPTIONS = _RANKING_OPTIONS | {
    "sources": Annotated[Names, Option("--source", metavar="NAME|FILE", help=_SOURCES)],
}
_MUTANT_OPTIONS = _RANKING_OPTIONS | {
    "max_mutants": Annotated[int | None, Option(help="Try at most this many mutants per task.")],
    "max_confounds": Annotated[int | None, Option(help="Mutants per task to rewrite. Default: 8.")],
    "rewriter": Annotated[str | None, Option(metavar="MODEL", help="A model to generate confounds. Default: rules.")],
    "endpoint": options.Endpoint,
    "python": options.Python,
}
_PROMPT_OPTIONS = _TASK_OPTIONS | {
    "endpoint": options.Endpoint,
    "reader": Annotated[str | None, Option(metavar="NAME|DIRECTORY", help=_READER)],
    "selections": Annotated[Names, Option("--select", metavar="NAME", help=_SELECTIONS)],
    "test_writer": Annotated[str | None, Option(metavar="MODEL", help=_TEST_WRITER)],
    "test_endpoint": Annotated[str | None, Option(metavar="URL", help="Serves the --test-writer model.")],
    "margin": Annotated[float | None, Option(help="Equivalence margin, in percentage points. Default: 5.")],
    "max_tokens": Annotated[int | None, Option(help="A longer answer is truncated. Default: 1024.")],
    "thinking": Annotated[bool | None, Option("--thinking", help="Let the model think first.")],
    "python": options.Python,
}
_HORIZON_OPTIONS = {
    "runs": Annotated[Names, Argument(help="From `agent import` or `agent label`.", show_default=False)],
    "transfer": Annotated[Names, Option(metavar="FILE", help="Other runs to test on. May repeat.")],
    "model": options.Model,
    "layers": Layers,
    "max_k": Annotated[int | None, Option(help="The most steps to look ahead. Default: 50.")],
    "first_tokens": FirstTokens,
}


def run_direction_study(output: options.ReportDirectory, config: Config = None, **flags: Any) -> None:
    """Sweep the ways to fit a correctness direction."""
    check_report_directory(output)
    from latentcode.ranking.studies import DirectionSettings, study_directions

    publish_report(study_directions(DirectionSettings.load(config, **flags)), output)


def run_mutant_study(output: options.ReportDirectory, config: Config = None, **flags: Any) -> None:
    """Fit directions on mutants, and see whether they transfer."""
    check_report_directory(output)
    from latentcode.ranking.studies import MutantSettings, study_mutants

    publish_report(study_mutants(MutantSettings.load(config, **flags)), output)


def run_prompt_study(output: options.ReportDirectory, config: Config = None, **flags: Any) -> None:
    """See whether a model uses the tests in its prompt."""
    check_report_directory(output)
    from latentcode.prompting import PromptSettings, study_tests

    publish_report(study_tests(PromptSettings.load(config, **flags)), output)


def run_horizon_study(output: options.ReportDirectory, config: Config = None, **flags: Any) -> None:
    """Measure how many steps ahead an agent's activations predict its program's properties."""
    check_report_directory(output)
    from latentcode.agents import HorizonSettings, study_horizon

    publish_report(study_horizon(HorizonSettings.load(config, **flags)), output)


COMMANDS = {
    "directions": add_parameters(run_direction_study, _DIRECTION_OPTIONS | _SHARED_OPTIONS),
    "mutants": add_parameters(run_mutant_study, _MUTANT_OPTIONS | _SHARED_OPTIONS),
    "tests": add_parameters(run_prompt_study, _PROMPT_OPTIONS | _SHARED_OPTIONS),
    "horizon": add_parameters(run_horizon_study, _HORIZON_OPTIONS | _SHARED_OPTIONS),
}
