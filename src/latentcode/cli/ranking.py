"""The commands `demo`, `rank`, `fit` and `evaluate`."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import latentcode
from latentcode.cli import evidence, options, patches
from latentcode.cli.candidates import expand_paths, load_shared_task, open_candidates
from latentcode.cli.languages import resolve_languages
from latentcode.cli.output import emit_rows, emit_table, escape_control_characters, print_status, print_table
from latentcode.cli.output_checks import (
    check_new_file,
    check_output,
    check_stdout_free,
    list_model_files,
    list_sample_inputs,
)
from latentcode.cli.rank_summary import RankSummary
from latentcode.errors import InputError, LatentcodeError
from latentcode.settings import BUNDLED_DIRECTORY, DEFAULT_MODEL, FASTEST_DTYPE

if TYPE_CHECKING:
    from latentcode import Ranked, Sample
    from latentcode.backends.base import GenerationBackend

GradedFiles = Annotated[list[Path], Argument(help="Graded samples, or a harness's result files.", show_default=False)]


def run_demo() -> None:
    """Rank a bundled example."""
    probe, directory = latentcode.Probe.load("small"), BUNDLED_DIRECTORY / "demo"
    print_status(
        f"This scores with {probe.card.model.name}: a 0.7 GB download from huggingface.co, the first time only."
    )
    task, paths = options.load_spec_task(directory / "task.md"), sorted(directory.glob("*.txt"))
    samples = [latentcode.Sample(task, path.read_text("utf-8"), row={"path": f"{path.stem}.py"}) for path in paths]
    print(f"Task: {samples[0].task.prompt}")
    with ExitStack() as stack:
        try:
            run: latentcode.RunOptions | bool = latentcode.RunOptions(stack.enter_context(latentcode.Sandbox()))
        except LatentcodeError as error:
            print_status(f"{error} The candidates are ranked without being run.")
            run = False
        results = sorted(latentcode.Ranker.load(probe).rank_samples(samples, run=run), key=lambda item: item.rank or 0)
    for sample in samples:
        print(f"# {sample.row['path']}\n{sample.text}")
    print_table({"rank": item.rank, **item.sample.row, "probability": item.probability} for item in results)
    print(evidence.format_evidence(results))
    print("\nNo test was written. Rank your own programs with: latentcode rank a.py b.py --spec task.md --run")


def rank_candidates(
    candidates: Annotated[
        list[Path] | None,
        Argument(help="Tables; or programs or patches, with --task or --spec. Also directories, and - for stdin."),
    ] = None,
    task: Annotated[str | None, Option(metavar="TEXT", help="The task, in words or as a function to complete.")] = None,
    spec: options.Spec = None,
    tasks: options.OptionalTasks = None,
    repo: patches.Repo = None,
    base: patches.Base = None,
    test_command: patches.TestCommand = None,
    column: options.Column = None,
    output: options.TableOutput = None,
    explain: Annotated[bool, Option("--explain", help="Shade each line by how much it lowers the score.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the shaded programs as a page.")] = None,
    run: evidence.Run = False,
    expect: evidence.Expect = None,
    save_tests: evidence.SaveTests = None,
    input_model: evidence.InputModel = None,
    endpoint: options.Endpoint = None,
    seed: options.Seed = 0,
    tests: options.Tests = None,
    run_tests: Annotated[bool, Option("--run-tests", help="For a table: run each task's own tests first.")] = False,
    min_probability: evidence.MinProbability = None,
    probe: options.ProbeFile = None,
    model: options.ProbeModel = None,
    python: options.Python = None,
    allow_read: options.AllowRead = None,
    language: options.Language = None,
    build_command: options.BuildCommand = None,
    run_command: options.RunCommand = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.AsJson = False,
) -> None:
    """Order candidate programs, likeliest to be correct first."""
    has_task = task is not None or spec is not None
    if (task is not None) + bool(spec) + bool(tasks) > 1:
        raise InputError("Give only one of --task TEXT, --spec FILE and --tasks.")
    if tests and not has_task:
        raise InputError("--tests needs --task TEXT or --spec FILE. To run each task's own tests, use --run-tests.")
    if run_tests and has_task and not tests:
        raise InputError("--run-tests runs the tests of a table's own tasks. With --task or --spec, use --tests FILE.")
    check_stdout_free(html, as_json)
    if patches.is_patch_ranking(candidates or [], patch_options := patches.PatchOptions(repo, base, test_command)):
        patches.reject_program_options(column=column, expect=expect, save_tests=save_tests, input_model=input_model)
        patches.reject_program_options(endpoint=endpoint, tests=tests, run_tests=run_tests, language=language)
        patches.reject_program_options(min_probability=min_probability, run_command=run_command or build_command)
        from latentcode.probes.probe import prefer_small_probe

        patch_probe = prefer_small_probe(probe, model)  # no bundled probe was fitted on diffs, so speed decides
        return patches.rank_patch_candidates(
            candidates or [],
            spec or task,
            tasks or [],
            patch_options,
            load_ranker=partial(latentcode.Ranker.load, patch_probe, model=model, device=device, dtype=dtype),
            sandbox=latentcode.Sandbox(python, allow_read or ()) if run else None,
            model_files=[probe, *list_model_files(model)],
            output=output,
            html=html,
            explain=explain,
            as_json=as_json,
        )
    paths = expand_paths(candidates, has_task, spec, tests, save_tests)
    inputs = [spec, tests, probe, *(tasks or ()), *list_model_files(model)]
    check_output(output, *inputs, *list_sample_inputs(*paths), allow_tables=True)
    check_output(html, *inputs, *paths)
    check_new_file(save_tests)

    from latentcode.ranking.tables import add_ranks, create_sample_table

    summary, run_tests = RankSummary(html, min_probability), run_tests or bool(tests)
    with ExitStack() as stack:
        programs, tables = open_candidates(paths, has_task, stack)
        shared_task = load_shared_task(task, spec, tests, [path for path, _ in programs])
        task_source = latentcode.load_tasks(*tasks) if tasks else shared_task
        table = stack.enter_context(create_sample_table(task_source, options.parse_columns(column), run_tests))
        for file in tables:
            table.add_file(file)
        dependent = {"expect": expect, "save_tests": save_tests, "input_model": input_model, "endpoint": endpoint}
        evidence.check_run_options(run, has_task or table.count_tasks() == 1, **dependent)
        loaded_probe = probe and latentcode.Probe.load(probe)  # before any model is downloaded
        sandbox = stack.enter_context(
            options.open_sandbox(run_tests or run, python, allow_read, build_command, run_command)
        )
        input_backend = _load_input_backend(input_model, endpoint, device)
        run_options = evidence.build_run_options(run, sandbox, input_backend, expect, seed)
        ranker = latentcode.Ranker.load(loaded_probe, model=model, device=device, dtype=dtype)

        def rank_samples(samples: list[Sample]) -> list[Ranked]:
            samples, test_sandbox = resolve_languages(samples, language), sandbox if run_tests else None
            return ranker.rank_samples(samples, explain=explain or bool(html), sandbox=test_sandbox, run=run_options)

        if programs and shared_task:
            results = rank_samples(
                [latentcode.Sample(shared_task, text, row={"path": str(path)}) for path, text in programs]
            )
            summary.add_results(results)
            emit_rows([result.to_row() for result in results], output, as_json)
        else:
            add_ranks(table, rank_samples, summary.add_results)
            emit_table(table, output, as_json)
    summary.publish(explain, as_json)
    summary.require_winners()
    if save_tests:
        evidence.save_distinguishing_tests(summary.results[0], save_tests)
    summary.enforce_gates()


def fit_probe(
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The probe to write.")],
    graded: Annotated[
        list[Path] | None, Argument(help="Graded samples, or a harness's result files. Default: the bundled corpus.")
    ] = None,
    tasks: options.OptionalTasks = None,
    column: options.Column = None,
    model: options.Model = None,
    method: Annotated[
        str | None,
        Option(metavar="NAME", help="ridge (default with samples), review (default without), mean-difference or pca."),
    ] = None,
    protocol: Annotated[
        str, Option(metavar="NAME", help="model: passing against failing samples. paper: references against failing.")
    ] = "model",
    unseen_author: Annotated[
        list[str] | None, Option(metavar="NAME", help="Also check a fit that never saw this author. May repeat.")
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.AsJson = False,
) -> None:
    """Fit a probe on graded samples, or on the bundled corpus."""
    if not graded and (tasks or column):
        raise InputError("--tasks and --column describe files of graded samples. Name those files, or omit both.")
    check_stdout_free(output, as_json)
    check_output(output, *(graded or ()), *(tasks or ()), *list_model_files(model))
    samples, authors = _load_graded_samples(graded, tasks, column) if graded else None, unseen_author or ()
    engine = latentcode.Engine(model or DEFAULT_MODEL, device=device, dtype=dtype or FASTEST_DTYPE)
    probe = latentcode.fit(samples, engine, method=method, protocol=protocol, unseen_authors=authors, seed=seed)
    probe.save(output)
    print_status(f"Wrote {output}, fitted on {sum(probe.card.sources.values()):,} programs.")
    rows = [{"held_out": name, **metrics} for name, metrics in probe.card.held_out.items() if isinstance(metrics, dict)]
    emit_rows(rows, None, as_json)
    if not as_json:
        print_table(rows)


def evaluate_probe(
    graded: GradedFiles,
    tasks: options.OptionalTasks = None,
    column: options.Column = None,
    probe: options.ProbeFile = None,
    against: Annotated[list[Path] | None, Option(metavar="FILE", help="A probe to compare with. May repeat.")] = None,
    output: options.TableOutput = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a report with the best-of-N curve.")] = None,
    run: evidence.Run = False,
    model: options.ProbeModel = None,
    python: options.Python = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure a probe on unseen tasks, beside the baselines."""
    check_stdout_free(html, as_json)
    inputs = [probe, *graded, *(tasks or ()), *(against or ()), *list_model_files(model)]
    check_output(output, *inputs, allow_tables=True)
    check_output(html, *inputs)
    samples = _load_graded_samples(graded, tasks, column)
    probes = {str(path): latentcode.Probe.load(path) for path in against or ()}  # before any model is downloaded
    ranker = latentcode.Ranker.load(probe, model=model, device=device, dtype=dtype)
    load_ranker = partial(latentcode.Ranker.load, device=device, dtype=dtype, share=ranker.engine)
    with options.open_sandbox(run, python, None) as sandbox:
        baselines = {name: load_ranker(probes[name]) for name in probes}
        evaluation = latentcode.evaluate(samples, ranker, baselines, run=run and latentcode.RunOptions(sandbox))
    emit_rows(evaluation.to_rows(), output, as_json)
    if html:
        evaluation.report().write_html(html)
        print_status(f"Wrote {html}.")
    if not as_json:
        print(escape_control_characters(evaluation.summary))
        for table in evaluation.build_tables():
            print_table(table.rows, f"\n{table.title}")
        title = f"\nPass rate over all {evaluation.settings['tasks']} tasks, best of {len(evaluation.curves['probe'])}"
        print_table([{name: f"{curve[-1].value:.3f}" for name, curve in evaluation.curves.items()}], title)


def _load_input_backend(model: str | None, endpoint: str | None, device: str | None) -> GenerationBackend | None:
    if not (model or endpoint):
        return None
    if not model:
        raise InputError("--endpoint needs the name of a model that it serves. Add --input-model NAME.")
    from latentcode.backends.factory import BackendConfig, create_backend

    return create_backend(BackendConfig(model, endpoint, device))


def _load_graded_samples(paths: list[Path], task_sources: list[str] | None, column: list[str] | None) -> list[Sample]:
    tasks, samples = latentcode.load_tasks(*task_sources) if task_sources else None, []
    for path in paths:
        samples += (file_samples := latentcode.load_samples(path, tasks, columns=options.parse_columns(column)))
        if all(sample.passed is None for sample in file_samples):
            raise InputError(
                f"{path}: no row has a verdict in 'passed'. Run `latentcode grade` on it first, "
                "or name the column of verdicts with --column passed=NAME."
            )
    return samples
