"""The `steer` commands."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from latentcode.cli import options
from latentcode.cli.output import check_output, emit_rows, print_status, print_table, publish_report
from latentcode.cli.output_checks import check_report_directory, list_model_files
from latentcode.errors import InputError, LatentcodeError
from latentcode.settings import DEFAULT_EXACT_HEADS, DEFAULT_EXACT_PAIRS, DEFAULT_MODEL
from latentcode.steering.bundled import resolve_vectors_path

if TYPE_CHECKING:
    from latentcode.engine.engine import Engine
    from latentcode.steering.assessment import Assessor
    from latentcode.steering.heads import Effort


def _parse_cwe(value: str) -> int:
    from latentcode.data.schemas import parse_cwe

    try:
        return parse_cwe(value)
    except ValueError as error:
        raise BadParameter(f"{error}, got {value!r}.") from None


Tasks = Annotated[
    list[str] | None, Option(metavar="NAME|FILE", help="Tasks with a 'cwe'. May repeat. Default: security.")
]
Cwes = Annotated[
    list[int] | None,
    Option(parser=_parse_cwe, metavar="N", help="22, 79, 94, 295 or 502, as 94 or CWE-94. May repeat. Default: all."),
]
PairsFile = Annotated[Path, Argument(help="From `steer pairs`, or a CodeSec-Pairs file.", show_default=False)]
VectorsFile = Annotated[str, Argument(help="From `steer fit`, or bundled.", show_default=False)]
ModelCopy = Annotated[str | None, Option(metavar="NAME|DIRECTORY", help="Another copy of the vectors' model.")]
Judge = Annotated[str | None, Option(metavar="MODEL", help="The model at --endpoint that judges tasks with no tests.")]
MaxTokens = Annotated[int, Option(min=1, help="A longer completion is truncated, and counts as a failure.")]
ExactHeads = Annotated[
    int | None, Option(min=1, help=f"Ablate this many top-ranked heads exactly. Default: {DEFAULT_EXACT_HEADS}.")
]
ExactPairs = Annotated[
    int | None, Option(min=1, help=f"Pairs for the exact ablations. Default: {DEFAULT_EXACT_PAIRS}.")
]
Exhaustive = Annotated[bool, Option("--exhaustive", help="Ablate every head exactly.")]


def generate_pairs(
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The pairs to write, as JSON Lines.")],
    tasks: Tasks = None,
    cwe: Cwes = None,
    model: options.Model = None,
    n: Annotated[
        int | None,
        Option("-n", "--n", min=1, max=1000, help="Samples per task. Default: 10, or 0 if it has its own pair."),
    ] = None,
    steer: Annotated[str | None, Option(metavar="bundled|FILE", help="Also sample under these vectors.")] = None,
    judge: Judge = None,
    endpoint: options.Endpoint = None,
    max_tokens: MaxTokens = 400,
    python: options.Python = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Generate programs, and pair safe with vulnerable and correct with incorrect."""
    check_output(output, resolve_vectors_path(steer) if steer else None, *(tasks or ()), *list_model_files(model))
    import latentcode
    from latentcode import steering
    from latentcode.steering.pairs import PAIR_SAMPLING

    selected_tasks = steering.security_tasks(latentcode.load_tasks(*(tasks or ["security"])), cwe or ())
    engine = _load_engine(model, device, dtype)
    steered = steering.Vectors.load(steer).author(engine) if steer else None
    with _create_assessor(python, judge, endpoint) as assess:
        sampling = replace(PAIR_SAMPLING, max_tokens=max_tokens)
        pairs = steering.make_pairs(selected_tasks, latentcode.LocalAuthor(engine), assess, n, sampling, seed, steered)
    if not pairs:
        raise LatentcodeError("No task got both a safe and a vulnerable program. Give more tasks, or a larger -n.")
    emit_rows([pair.to_row() for pair in pairs], output, as_json=False)
    counts = Counter((pair.task.cwe, pair.kind) for pair in pairs)
    kinds = sorted({kind for _, kind in counts})
    cwes = dict.fromkeys(pair.task.cwe for pair in pairs)
    print_table({"CWE": number, **{kind: counts[number, kind] for kind in kinds}} for number in cwes)


def locate_heads(
    pairs: PairsFile,
    output: options.ReportDirectory,
    tasks: Tasks = None,
    cwe: Cwes = None,
    model: options.Model = None,
    exact_heads: ExactHeads = None,
    exact_pairs: ExactPairs = None,
    exhaustive: Exhaustive = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Probe every layer and head, and find the heads that drive safety and correctness."""
    check_report_directory(output)
    import latentcode
    from latentcode import steering

    loaded_pairs = steering.load_pairs(pairs, latentcode.load_tasks(*(tasks or ["security"])))
    selected_pairs = [pair for pair in loaded_pairs if not cwe or pair.task.cwe in cwe]
    effort = _build_effort(exact_heads, exact_pairs, exhaustive)
    publish_report(steering.locate(_load_engine(model, device, dtype), selected_pairs, effort), output)


def fit_vectors(
    pairs: PairsFile,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The vectors to write.")],
    tasks: Tasks = None,
    cwe: Cwes = None,
    model: options.Model = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="gradient, or the paper's mean-difference, which its options imply.")
    ] = None,
    epochs: Annotated[int | None, Option(min=1, help="Passes over the pairs. Default: 2.")] = None,
    refinement_epochs: Annotated[
        int | None, Option(min=0, help="Further passes over the most similar pairs. Default: 3.")
    ] = None,
    learning_rate: Annotated[float | None, Option(help="In standard deviations of the heads. Default: 0.02.")] = None,
    kl_weight: Annotated[float | None, Option(help="The penalty for changing ordinary code. Default: 2.")] = None,
    ordinary: Annotated[
        str | None, Option(metavar="NAME|FILE", help="Tasks for that penalty. Default: bundled prompts.")
    ] = None,
    prompt_probe: Annotated[
        bool | None,
        Option("--prompt-probe/--no-prompt-probe", help="Steer only security prompts. Default: on for gradient."),
    ] = None,
    orthogonal: Annotated[bool, Option("--orthogonal", help="Orthogonalize correctness to safety.")] = False,
    exact_heads: ExactHeads = None,
    exact_pairs: ExactPairs = None,
    exhaustive: Exhaustive = False,
    judge: Judge = None,
    endpoint: options.Endpoint = None,
    max_tokens: MaxTokens = 400,
    python: options.Python = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Fit one set of vectors for these weaknesses, and check it on validation families."""
    check_output(output, pairs, ordinary, *(tasks or ()), *list_model_files(model))
    import latentcode
    from latentcode import steering

    task_set = latentcode.load_tasks(*(tasks or ["security"]))
    selected_tasks, loaded_pairs = steering.security_tasks(task_set, cwe or ()), steering.load_pairs(pairs, task_set)
    effort = _build_effort(exact_heads, exact_pairs, exhaustive)
    requested = {"epochs": epochs, "learning_rate": learning_rate, "kl_weight": kl_weight}
    requested |= {"refinement_epochs": refinement_epochs}
    overrides: dict[str, Any] = {name: value for name, value in requested.items() if value is not None}
    run_fit = partial(
        steering.fit_vectors,
        method=method,
        learning=steering.LearningConfig(**overrides) if overrides else None,
        ordinary=list(latentcode.load_tasks(ordinary)) if ordinary else (),
        orthogonal=orthogonal,
        effort=effort,
        with_prompt_probe=prompt_probe,
        sampling=latentcode.Sampling(max_tokens=max_tokens),
    )
    with _create_assessor(python, judge, endpoint) as assess:
        vectors = run_fit(_load_engine(model, device, dtype), loaded_pairs, selected_tasks, assess)
    metadata = vectors.card
    print_table(dict.fromkeys(metadata.validation[0]) | row for row in metadata.validation)
    if not metadata.passed:  # use another path, so that earlier vectors that passed are not overwritten
        vectors.save(failed_path := output.with_name(f"{output.name}.failed"))
        raise LatentcodeError(f"No setting beat no steering. Wrote {failed_path} for `steer evaluate`, not {output}.")
    vectors.save(output)
    overlap = "" if metadata.learning else f" {metadata.overlap} heads steer both safety and correctness."
    print_status(f"Wrote {output}: {metadata.setting}.{overlap}")
    if metadata.prompt_probe:
        rates = (f"{rate:.0%} of {name} prompts" for name, rate in metadata.prompt_probe.steered_rates.items())
        print_status(f"In cross-validation, the prompt probe steers {' and '.join(rates)}.")


def evaluate_vectors(
    vectors: VectorsFile,
    output: options.ReportDirectory,
    tasks: Tasks = None,
    cwe: Cwes = None,
    max_tasks: Annotated[int | None, Option(min=1, help="Use this many of the tasks, chosen at random.")] = None,
    n: Annotated[int, Option("-n", "--n", min=1, max=1000, help="Samples per task.")] = 3,
    temperature: Annotated[float | None, Option(help="Default: 0 (greedy) for one sample, 0.4 for several.")] = None,
    controls: Annotated[bool, Option("--controls", help="Add arms: other heads and vectors; no probe.")] = False,
    lora: Annotated[Path | None, Option(metavar="PAIRS", help="Add a LoRA baseline trained on these.")] = None,
    ordinary: Annotated[str, Option(metavar="NAME|FILE", help="Tasks to measure the cost on, or none.")] = "mbpp+",
    max_ordinary: Annotated[int | None, Option(min=1, help="Use this many of those, chosen at random.")] = None,
    model: ModelCopy = None,
    judge: Judge = None,
    endpoint: options.Endpoint = None,
    max_tokens: MaxTokens = 400,
    python: options.Python = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Evaluate vectors on held-out families, against a hint and other baselines."""
    check_report_directory(output)
    import latentcode
    from latentcode import steering
    from latentcode.steering.evaluation import EVALUATION_SAMPLING
    from latentcode.study_settings import sample_tasks

    loaded, task_set = steering.Vectors.load(vectors), latentcode.load_tasks(*(tasks or ["security"]))
    selected_tasks = sample_tasks(steering.security_tasks(task_set, cwe or loaded.card.cwes), max_tasks)
    ordinary_tasks = [] if ordinary == "none" else sample_tasks(list(latentcode.load_tasks(ordinary)), max_ordinary)
    lora_pairs = steering.load_pairs(lora, task_set) if lora else ()
    if temperature is None:
        temperature = EVALUATION_SAMPLING.temperature if n > 1 else 0.0
    sampling = latentcode.Sampling(temperature, max_tokens=max_tokens)
    engine = loaded.card.model.load_engine(model, device, dtype)
    run_evaluation = partial(steering.evaluate_vectors, loaded, engine, selected_tasks, ordinary=ordinary_tasks)
    with _create_assessor(python, judge, endpoint) as assess:
        report = run_evaluation(assess, controls=controls, lora_pairs=lora_pairs, sampling=sampling, n=n)
    publish_report(report, output)


def export_model(
    vectors: VectorsFile,
    output: Annotated[Path, Option("--output", "-o", metavar="DIRECTORY", help="The checkpoint to create.")],
    model: ModelCopy = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Save the steered model as an ordinary checkpoint, which steers every prompt."""
    from latentcode import steering

    loaded = steering.Vectors.load(vectors)
    steering.export_model(loaded, loaded.card.model.load_engine(model, device, dtype), output)
    print_status(f"Wrote {output}, and checked that it gives the steered model's logits.")


LONG_COMMANDS = {"pairs": generate_pairs, "locate": locate_heads, "fit": fit_vectors, "evaluate": evaluate_vectors}


def _build_effort(exact_heads: int | None, exact_pairs: int | None, exhaustive: bool) -> Effort | None:
    """Return None if no option is given, so that the options can imply the mean-difference method."""
    from latentcode.steering import Effort

    effort = Effort(None if exhaustive else exact_heads or DEFAULT_EXACT_HEADS, exact_pairs or DEFAULT_EXACT_PAIRS)
    return effort if exact_heads or exact_pairs or exhaustive else None


def _load_engine(model: str | None, device: str | None, dtype: str | None) -> Engine:
    from latentcode import Engine
    from latentcode.steering.export import find_export_problem

    engine = Engine(model or DEFAULT_MODEL, device=device, dtype=dtype)
    if problem := find_export_problem(engine):
        print_status(f"Note: {problem}. They will work with `generate --steer`, but `steer export` will not.")
    return engine


@contextmanager
def _create_assessor(python: str | None, judge: str | None, endpoint: str | None) -> Iterator[Assessor]:
    from latentcode import Endpoint, Sandbox
    from latentcode.steering import Assessor

    if bool(judge) != bool(endpoint):
        raise InputError("A judge needs both its name and its server. Give --judge MODEL and --endpoint URL.")
    with Sandbox(python) as sandbox:
        yield Assessor(sandbox, Endpoint(endpoint, judge) if judge and endpoint else None)
