"""The `generate` command."""

import sys
from collections import Counter
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from latentcode.cli import evidence, options
from latentcode.cli.output import check_output, emit_rows, escape_control_characters, print_status
from latentcode.cli.output_checks import list_model_files
from latentcode.errors import InputError, LatentcodeError
from latentcode.settings import FASTEST_DTYPE
from latentcode.steering.bundled import resolve_vectors_path


def generate_programs(
    spec: options.Spec = None,
    tasks: options.OptionalTasks = None,
    n: Annotated[int, Option("-n", "--n", min=1, max=10_000, help="Samples per task.")] = 1,
    best_of: Annotated[int | None, Option(min=1, max=10_000, help="Keep the best of this many per task.")] = None,
    output: options.Output = None,
    model: options.Model = None,
    endpoint: options.Endpoint = None,
    vllm: Annotated[str | None, Option(metavar="PYTHON", help="Generate with the vLLM of this interpreter.")] = None,
    temperature: Annotated[float | None, Option(help="Default: 0 (greedy) for one sample, 0.8 for several.")] = None,
    top_p: float = 0.95,
    max_tokens: Annotated[int, Option(help="A longer reply is truncated and marked 'cut off'.")] = 1024,
    thinking: Annotated[bool, Option("--thinking", help="Let the model think first.")] = False,
    seed: options.Seed = 0,
    safe: Annotated[bool, Option("--safe", help="Avoid weaknesses, by steering and regeneration.")] = False,
    steer: Annotated[
        str | None, Option(metavar="bundled|FILE", help="Steer with the bundled vectors, or those of `steer fit`.")
    ] = None,
    probe: options.ProbeFile = None,
    run: evidence.Run = False,
    expect: evidence.Expect = None,
    model_inputs: Annotated[bool, Option("--model-inputs", help="With --run: the model also writes inputs.")] = False,
    tests: options.Tests = None,
    min_probability: evidence.MinProbability = None,
    python: options.Python = None,
    allow_read: options.AllowRead = None,
    language: options.Language = None,
    build_command: options.BuildCommand = None,
    run_command: options.RunCommand = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.AsJson = False,
) -> None:
    """Generate programs for a task or a benchmark."""
    if bool(spec) == bool(tasks):
        raise InputError("Give either --spec FILE or --tasks.")
    if best_of and n > 1:
        raise InputError("Give either -n, to keep every sample, or --best-of, to keep one.")
    if (probe or run or min_probability) and not best_of:
        option = "--probe" if probe else "--run" if run else "--min-probability"
        raise InputError(f"{option} needs --best-of. Add it, as in --best-of 8.")
    evidence.check_run_options(run, bool(spec), expect=expect, model_inputs=model_inputs)
    if tests and not (best_of and spec):
        raise InputError("--tests needs both --best-of and --spec. Add them, or use `latentcode grade` afterwards.")
    if tasks and not (output or as_json):
        raise InputError("Say where the samples go: add -o FILE or --json.")
    vectors_path = None if steer is None else resolve_vectors_path(steer)
    check_output(output, spec, tests, probe, vectors_path, *(tasks or ()), *list_model_files(model))
    import latentcode
    from latentcode.backends.factory import BackendConfig
    from latentcode.generation.samples import get_default_temperature
    from latentcode.pipelines.loading import load_generator
    from latentcode.ranking.ranker import require_winners

    selected_tasks = [options.load_spec_task(spec, tests)] if spec else list(latentcode.load_tasks(*(tasks or ())))
    selected_tasks = [replace(task, language=task.language or language) for task in selected_tasks]
    temperature = get_default_temperature(best_of or n) if temperature is None else temperature
    sampling = latentcode.Sampling(temperature, top_p, max_tokens, thinking)
    config = BackendConfig(model, endpoint, device, dtype, vllm_python=vllm)
    backend, safeguard = load_generator(config, vectors_path, safe)
    rows: list[dict[str, Any]]
    if best_of:
        scoring_engine = backend.engine and backend.engine.select_dtype(dtype or FASTEST_DTYPE)
        ranker = latentcode.Ranker.load(probe, device=device, dtype=dtype, share=scoring_engine)
        with options.open_sandbox(tests or run, python, allow_read, build_command, run_command) as sandbox:
            run_options = evidence.build_run_options(run, sandbox, backend if model_inputs else None, expect, seed)
            winners = latentcode.best_of(
                selected_tasks,
                backend,
                ranker,
                best_of,
                sampling,
                seed,
                sandbox if tests else None,
                safeguard,
                run_options,
            )
        rows = [winner.to_row() | {"best_of": best_of} for winner in winners]
    elif safeguard:
        rows = [sample.to_row() for sample in safeguard.generate(selected_tasks, n, sampling, seed)]
    else:
        rows = [sample.to_row() for sample in latentcode.generate(selected_tasks, backend, n, sampling, seed)]
    rows = [row | {"steer": vectors_path.name} for row in rows] if vectors_path else rows

    emit_rows(rows, output, as_json)
    stop_counts = Counter(row["stopped"] for row in rows)
    if stop_counts["cut off"]:
        print_status(f"{stop_counts['cut off']} of {len(rows)} replies were cut off. Raise --max-tokens.")
    if stop_counts["prompt too long"]:
        print_status(f"{stop_counts['prompt too long']} of {len(rows)} prompts were too long for the model's context.")
    if flagged := [row["findings"][0] for row in rows if row.get("findings")]:
        first = f"CWE-{flagged[0]['cwe']}, line {flagged[0]['line']}: {flagged[0]['message']}"
        print_status(f"{len(flagged)} of {len(rows)} programs still have a weakness ({first}). Try --best-of 8.")
    if unchecked := sum(row.get("parses") is False for row in rows):
        print_status(f"{unchecked} of {len(rows)} programs do not parse, so they could not be checked for weaknesses.")
    if best_of:
        require_winners(winners)
    if spec:
        programs = "\n\n# ---\n\n".join(_select_programs(rows))
        if best_of:
            print_status(evidence.format_evidence(winners).strip())
        if not as_json:
            print(escape_control_characters(programs) if sys.stdout.isatty() else programs)
    if best_of:
        evidence.enforce_gates(winners, min_probability)


def _select_programs(rows: list[dict[str, Any]]) -> list[str]:
    """Return the `solution` of each row that is a program, of any length. Raise `LatentcodeError` if none is."""
    from latentcode.languages import load_language
    from latentcode.languages.base import FailureReason

    programs, problems = [], []
    for row in rows:
        normalized = load_language(row.get("language", "python")).normalize_code(row["solution"])
        if normalized.failure not in (None, FailureReason.TOO_LONG):
            problems.append(f"{normalized.error}; the reply begins {row['reply'][:200]!r}")
        else:
            programs.append(row["solution"].strip("\n"))
    if not programs:
        raise LatentcodeError(f"No reply holds a program ({problems[0]}). Reword the task, or use another --model.")
    if problems:
        print_status(f"{len(problems)} of {len(rows)} replies hold no program ({problems[0]}).")
    return programs
