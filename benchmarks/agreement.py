"""Our verdicts against the published ones, with every difference listed."""

import ast
import sys
from collections import Counter

from common import parse_arguments, use_empty_cache

from latentcode import grade, load_samples, load_tasks
from latentcode.data.io import read_rows


def report_agreement(title, samples):
    graded = grade(samples)
    judged = [
        (sample, result.verdict)
        for sample, result in zip(samples, graded, strict=True)
        if result.verdict.passed is not None
    ]
    differing = [(sample, verdict) for sample, verdict in judged if sample.passed != verdict.passed]
    print(f"\n{title}: {len(judged) - len(differing)} of {len(judged)} agree; {len(samples) - len(judged)} not judged")
    for sample, verdict in differing:
        published = sample.row.get("plus_fail_tests") or sample.row.get("details") or ""
        print(f"  {sample.task.task_id} by {sample.author}: published {sample.passed} {str(published)[:90]};", end=" ")
        print(f"ours {verdict.status} {verdict.detail[:80]} {str(verdict.to_fields()['failing_tests'])[:60]}")
    causes = Counter(result.verdict.detail[:70] for result in graded if result.verdict.passed is None)
    for cause, count in causes.most_common(8):
        print(f"  not judged, {count}: {cause}")
    sys.stdout.flush()


def load_published_samples(data, directory, tasks):
    return [
        sample for path in sorted(data.glob(f"samples/{directory}/*_eval_*")) for sample in load_samples(path, tasks)
    ]


def check_evalplus(data):
    for directory, pattern in (("humaneval", "HumanEvalPlus*"), ("mbpp", "MbppPlus*")):
        samples = load_published_samples(data, directory, load_tasks(next(data.glob(f"tasks/{pattern}"))))
        # EvalPlus 0.3.1 fails every answer to this task, through a bug.
        report_agreement(directory + "+", [sample for sample in samples if sample.task.task_id != "HumanEval/32"])


def check_bigcodebench(data):
    path = data / "tasks/BigCodeBench.jsonl.gz"
    standard = {
        row["task_id"] for _, row in read_rows(path) if set(ast.literal_eval(row["libs"])) <= sys.stdlib_module_names
    }
    samples = load_published_samples(data, "bigcodebench", load_tasks(path))
    report_agreement(
        f"BigCodeBench, {len(standard)} standard-library tasks",
        [sample for sample in samples if sample.task.task_id in standard],
    )


def check_livecodebench(data):
    tasks = load_tasks(data / "tasks/LiveCodeBench-v6new-public.jsonl.gz")
    by_id, path = {task.task_id: task for task in tasks}, next(data.glob("samples/livecodebench/*"))
    passing = [
        sample for sample in load_samples(path, load_tasks(path)) if sample.passed and sample.task.task_id in by_id
    ]
    samples = [type(sample)(by_id[sample.task.task_id], sample.text, True, sample.author) for sample in passing]
    report_agreement("LiveCodeBench answers published as passing, on the public tests", samples)


if __name__ == "__main__":
    options = parse_arguments(__doc__, only="")
    with use_empty_cache():
        for check_benchmark in (check_evalplus, check_bigcodebench, check_livecodebench):
            if options.only in ("", check_benchmark.__name__.removeprefix("check_")):
                check_benchmark(options.data)
