"""Generate and grade one greedy completion per prompt, and capture the activations at the prompt's last token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from latentcode.backends.base import Completion, GenerationBackend, GenerationRequest, Sampling, compute_token_digest
from latentcode.backends.local import LocalAuthor
from latentcode.data.io import Row
from latentcode.data.tasks import Task
from latentcode.engine.engine import Engine
from latentcode.engine.passages import create_last_token_passage
from latentcode.generation.samples import generate_completions
from latentcode.grading.runner import judge_programs
from latentcode.grading.verdict import Verdict
from latentcode.languages import extract_code
from latentcode.prompting.conditions import Prompt
from latentcode.sandbox.pool import Sandbox


@dataclass(frozen=True, eq=False)
class Answer:
    """The graded completion of one prompt."""

    prompt: Prompt
    completion: Completion
    code: str
    verdict: Verdict
    passed_hidden: bool | None  # on the tests that no prompt shows
    activations: np.ndarray | None = None  # [layers, width]
    prompt_token_count: int = 0

    @property
    def passed(self) -> bool | None:
        """Whether the code passes all tests, or None if it cannot be judged."""
        return self.verdict.passed

    def to_row(self) -> Row:
        """Return the row of answers.csv."""
        return {
            "task_id": self.prompt.task.task_id,
            **self.prompt.condition.to_row(),
            "tests": self.prompt.test_count,
            "status": self.verdict.status,
            "passed": self.passed,
            "passed_unshown": self.passed_hidden,
            "stopped": self.completion.stopped,
            "prompt": self.prompt.text,
            "solution": self.code,
        }


def generate_answers(
    prompts: Sequence[Prompt],
    backend: GenerationBackend,
    sampling: Sampling,
    sandbox: Sandbox,
    hidden: Mapping[Task, Task],
) -> list[Answer]:
    """Return the answer of `backend` to each of `prompts`, generated with `sampling` and graded in `sandbox`.

    `hidden` maps each task to a copy without the tests that prompts show. A backend error is raised, not graded.
    """
    completions = generate_completions([GenerationRequest(prompt.text, 0) for prompt in prompts], backend, sampling)
    programs = [(p.task, extract_code(c.text, p.task)) for p, c in zip(prompts, completions, strict=True)]
    verdicts = [
        Verdict("cannot judge", "the prompt is too long") if completion.stopped == "prompt too long" else verdict
        for completion, verdict in zip(completions, judge_programs(programs, sandbox), strict=True)
    ]
    # A program that passes all tests passes any subset, so only failures are graded again.
    failures = {i: (hidden[task], code) for i, (task, code) in enumerate(programs) if verdicts[i].passed is False}
    hidden_verdicts = dict(zip(failures, judge_programs(list(failures.values()), sandbox), strict=True))
    return [
        Answer(prompts[i], completions[i], programs[i][1], verdict, hidden_verdicts.get(i, verdict).passed)
        for i, verdict in enumerate(verdicts)
    ]


def add_activations(
    answers: Sequence[Answer], backend: GenerationBackend, engine: Engine, thinking: bool
) -> list[Answer]:
    """Return `answers` with the activations of `engine` at each prompt's last token, encoded with `thinking`.

    A local `backend` cached them during prefill. For a remote one, a prompt is skipped unless the server's token ids
    equal those of `engine`. Prompts that are too long or whose activations overflow are skipped too.
    """
    passages = {}
    for index, answer in enumerate(answers):
        if isinstance(backend, LocalAuthor):
            passage, tokens_match = backend.encode_prompt(answer.prompt.text, thinking), True
        else:
            passage = create_last_token_passage(engine.chat.encode(answer.prompt.text, thinking=thinking).tokens)
            tokens_match = answer.completion.prompt_mark == compute_token_digest(passage.tokens)
        if tokens_match and len(passage.tokens) <= engine.context_length:
            passages[index] = passage
    result, indices = list(answers), list(passages)
    for passage_index, capture in engine.capture(list(passages.values()), engine.all_layer_taps):
        if np.isfinite(capture.layers).all():
            i = indices[passage_index]
            result[i] = replace(answers[i], activations=capture.layers[0], prompt_token_count=len(passages[i].tokens))
    return result
