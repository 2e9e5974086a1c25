"""`study tests` against a plain script on the same prompts, and its analysis of a run of full size."""

import sys

import numpy as np
import peers
import torch
from common import parse_arguments, time_call, use_empty_cache
from generation import build_stop_options, run_generate
from grading import run_evalplus
from transformers import GenerationConfig

from latentcode import Engine, Task, load_samples, load_tasks, write_rows
from latentcode.backends.base import Completion
from latentcode.data.io import read_rows
from latentcode.engine.passages import create_last_token_passage
from latentcode.grading.verdict import Verdict
from latentcode.languages.prompts import OPENING_FENCE
from latentcode.prompting import PromptSettings, study_tests
from latentcode.prompting.completions import Answer
from latentcode.prompting.conditions import CONDITION_NAMES, MAIN, Condition, Prompt
from latentcode.prompting.report import StudyRun, build_report

MAX_TOKENS = 200


@torch.no_grad()
def run_baseline_script(engine, rows, tasks, directory, options):
    """Batched `generate`, a second pass for the activations, and EvalPlus. It builds no prompts and no report."""
    model = peers.load_plain_model(engine)
    prompts = [engine.chat.encode(row["prompt"], OPENING_FENCE).tokens.tolist() for row in rows]
    config = GenerationConfig(do_sample=False, **build_stop_options(engine.chat.tokenizer, MAX_TOKENS))
    order, completions = sorted(range(len(rows)), key=lambda index: len(prompts[index])), {}
    for start in range(0, len(order), options.batch):
        batch = order[start : start + options.batch]
        completions.update(zip(batch, run_generate(model, [prompts[index] for index in batch], config), strict=True))
    peers.capture_with_hooks(model, [create_last_token_passage(np.array(prompt)) for prompt in prompts])
    programs = [engine.chat.decode(completions[index]).partition("```")[0] for index in range(len(rows))]
    samples = [{"task_id": row["task_id"], "solution": code} for row, code in zip(rows, programs, strict=True)]
    write_rows(directory / "samples.jsonl", samples)
    run_evalplus(options.evalplus_python, "mbpp", tasks, directory)
    return programs


def benchmark_study(options):
    with use_empty_cache() as directory:
        all_rows = [row for _, row in read_rows(options.data / "tasks/MbppPlus-v0.2.0.jsonl.gz")]
        write_rows(tasks := directory / "tasks.jsonl", all_rows[11::37][: options.tasks])
        settings = PromptSettings(tasks=[str(tasks)], max_tokens=MAX_TOKENS, device="cpu")
        seconds, _ = time_call(lambda: study_tests(settings).write_folder(directory / "report"))
        rows = study_tests(settings).data["answers"]
        print(
            f"latentcode: {len(rows)} prompts in {seconds:.0f} s; {sum(row['passed'] for row in rows)} pass", flush=True
        )
        baseline_seconds, programs = time_call(
            lambda: run_baseline_script(Engine(device="cpu"), rows, tasks, directory, options)
        )
        passing = sum(
            sample.passed for sample in load_samples(directory / "samples_eval_results.json", load_tasks(tasks))
        )
    match_count = sum(row["solution"].strip() == code.strip() for row, code in zip(rows, programs, strict=True))
    print(
        f"the plain script: {baseline_seconds:.0f} s, {baseline_seconds / seconds:.1f}x; "
        f"{passing} pass; {match_count} programs are the same"
    )


def time_analysis(tasks=378, layers=28, width=1024):
    """On random activations and verdicts, which take as long as real ones."""
    rng, answers = np.random.default_rng(0), []
    for task in (Task(str(number), str(number)) for number in range(tasks)):
        for condition in CONDITION_NAMES:
            length, verdict = int(rng.integers(50, 200)), Verdict(rng.choice(["pass", "error"]))
            prompt = Prompt(task, Condition(MAIN, condition), 3, condition + "x" * length)
            activations = rng.standard_normal((layers, width), np.float32)
            answers.append(Answer(prompt, Completion("", "end", 1), "", verdict, verdict.passed, activations, length))
    seconds, _ = time_call(lambda: build_report([StudyRun("model", "tasks", answers)], 0.05, 0, {}).render_html())
    print(
        f"analysis and report of {len(answers)} answers, {layers} layers of width {width}: {seconds:.0f} s", flush=True
    )


if __name__ == "__main__":
    options = parse_arguments(__doc__, tasks=10, batch=32, evalplus_python=sys.executable)
    time_analysis()
    benchmark_study(options)
