"""`study tests`: whether a model uses the tests in its prompt, and which tests improve its pass rate."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field, StringConstraints

from latentcode.backends.base import GenerationBackend, Sampling
from latentcode.backends.factory import BackendConfig, create_backend
from latentcode.backends.local import LocalAuthor
from latentcode.backends.openai import Endpoint
from latentcode.data.tasks import Task
from latentcode.engine.engine import Engine
from latentcode.errors import InputError
from latentcode.generation.test_cases import ExamplesByTask, GeneratedTests, generate_tests
from latentcode.prompting.benchmark_tests import extract_examples, infer_entry_point, remove_tests
from latentcode.prompting.completions import add_activations, generate_answers
from latentcode.prompting.conditions import MAIN, build_prompts
from latentcode.prompting.descriptions import format_description
from latentcode.prompting.report import StudyRun, build_report
from latentcode.prompting.selection import SELECTION_PATTERN, compute_kill_matrices, select_examples
from latentcode.reporting.document import Report
from latentcode.sandbox.pool import Sandbox
from latentcode.study_settings import TaskStudySettings, get_source_name, sample_tasks

log = logging.getLogger(__name__)


class PromptSettings(TaskStudySettings):
    """Settings of `study tests`."""

    selections: list[Annotated[str, StringConstraints(pattern=SELECTION_PATTERN)]] = Field([])  # besides original3
    test_writer: str | None = None  # by default, each model generates its own synthetic tests
    reader: str | None = None  # a local copy of the endpoint's model, for its activations
    margin: float = Field(5, gt=0, le=25)  # the equivalence margin, in percentage points
    max_tokens: int = Field(1024, ge=1)
    thinking: bool = False
    # Never reported, because a URL may contain a key.
    endpoint: str | None = Field(None, exclude=True)
    test_endpoint: str | None = Field(None, exclude=True)
    python: str | None = Field(None, exclude=True)

    @property
    def sampling(self) -> Sampling:
        """The parameters for greedy decoding."""
        return Sampling(max_tokens=self.max_tokens, thinking=self.thinking)


def study_tests(settings: PromptSettings) -> Report:
    """Run each model in `settings` on each benchmark in every condition, and return the report.

    Raises:
        InputError: A setting is invalid, or a benchmark has no task that can be judged and has a test to show.
        LatentcodeError: An endpoint failed. Finished answers are cached.
    """
    task_set, models, test_backend = settings.load_tasks(), _create_models(settings), _create_test_backend(settings)
    tasks = {s: sample_tasks(task_set.list_from_source(s), settings.max_tasks, settings.seed) for s in task_set.sources}
    runs = []
    with Sandbox(settings.python) as sandbox:
        originals = {source: _require_examples(source, tasks[source], sandbox) for source in tasks}
        for backend, engine in models:
            for source, examples in originals.items():
                selections, generated = _select_tests(examples, test_backend or backend, sandbox, settings)
                if isinstance(test_backend, LocalAuthor):
                    test_backend.engine.unload_weights()
                prompts, name = build_prompts(selections, settings.seed), get_source_name(source)
                message = "%s answers %d prompts for %d tasks of %s, including any that are cached."
                log.info(message, backend.name, len(prompts), len(examples), name)
                hidden = {task: remove_tests(task, _get_shown_inputs(task, selections)) for task in examples}
                answers = generate_answers(prompts, backend, settings.sampling, sandbox, hidden)
                if all(answer.passed is None for answer in answers):
                    raise InputError(f"No task of {name} can be judged here: {answers[0].verdict.detail}.")
                answers = add_activations(answers, backend, engine, settings.thinking) if engine else answers
                skipped_count = len(tasks[source]) - len(examples)
                runs.append(StudyRun(backend.name, name, answers, skipped_count, generated, bool(engine)))
            if engine:
                engine.unload_weights()
    return build_report(runs, settings.margin / 100, settings.seed, settings.to_report_dict())


def _create_models(settings: PromptSettings) -> list[tuple[GenerationBackend, Engine | None]]:
    """Return each backend with the engine for its activations. All are resolved up front, so a typo fails early."""

    def create_engine(name: str) -> Engine:
        return Engine(name, device=settings.device, dtype=settings.dtype)

    if settings.reader and (not settings.endpoint or len(settings.models) > 1):
        raise InputError("--reader is a local copy of the one model at --endpoint. Give both, or neither.")
    if not settings.endpoint:
        return [(LocalAuthor(e, cache_prompt_activations=True), e) for e in map(create_engine, settings.models)]
    if "models" not in settings.model_fields_set:
        raise InputError("An endpoint needs the name of a model that it serves. Add --model NAME.")
    engine = create_engine(settings.reader) if settings.reader else None
    return [(Endpoint(settings.endpoint, name, token_ids=bool(engine)), engine) for name in settings.models]


def _create_test_backend(settings: PromptSettings) -> GenerationBackend | None:
    if not (settings.test_writer or settings.test_endpoint):
        return None
    if not any(map(_is_synthetic, settings.selections)):
        raise InputError("--test-writer needs a selection of synthetic tests. Add, for example, --select high3.")
    if not settings.test_writer:
        raise InputError("--test-endpoint needs the name of a model that it serves. Add --test-writer NAME.")
    return create_backend(BackendConfig(settings.test_writer, settings.test_endpoint, settings.device, settings.dtype))


def _require_examples(source: str, tasks: Sequence[Task], sandbox: Sandbox) -> ExamplesByTask:
    examples_by_task = extract_examples(list(map(infer_entry_point, tasks)), sandbox)
    if not any(examples_by_task.values()):
        raise InputError(
            f"{source}: no task has a test that a prompt could show. Give each at least two "
            "of the form `assert name(literals) == literal` in 'tests'."
        )
    return {task: examples for task, examples in examples_by_task.items() if examples}


def _get_shown_inputs(task: Task, selections: dict[str, ExamplesByTask]) -> set[str]:
    return {example.input for examples in selections.values() for example in examples.get(task, ())}


def _is_synthetic(selection: str) -> bool:
    return not selection.startswith("original")


def _select_tests(
    originals: ExamplesByTask, backend: GenerationBackend, sandbox: Sandbox, settings: PromptSettings
) -> tuple[dict[str, ExamplesByTask], GeneratedTests]:
    generated = GeneratedTests()
    if any(map(_is_synthetic, settings.selections)):
        log.info("%s first generates tests for %d tasks.", backend.name, len(originals))
        backend = replace(backend, cache_prompt_activations=False) if isinstance(backend, LocalAuthor) else backend
        generated = generate_tests(originals, format_description, backend, settings.sampling, sandbox)
    needs_kills = any("mutants" in name for name in settings.selections)
    kills = compute_kill_matrices(generated.examples, sandbox) if needs_kills else {}
    selections: dict[str, ExamplesByTask] = {
        name: {
            task: select_examples(name, examples, kills.get(task, {}), settings.seed)
            for task, examples in (generated.examples if _is_synthetic(name) else originals).items()
            if examples and (task in kills or "mutants" not in name)
        }
        for name in dict.fromkeys([MAIN, *settings.selections])
    }
    return selections, generated
