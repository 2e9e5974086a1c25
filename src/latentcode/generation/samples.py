"""Seeded, resumable generation of samples for tasks."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace

from latentcode.backends.base import Completion, GenerationBackend, GenerationRequest, Sampling
from latentcode.backends.local import LocalAuthor
from latentcode.data.io import Row
from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.errors import InputError
from latentcode.jobs.digest import compute_digest
from latentcode.jobs.runner import Job
from latentcode.languages import describe_language, extract_code
from latentcode.languages.detection import assign_task_language
from latentcode.languages.prompts import REWRITE_PROMPT, format_generation_prompt, localize_template

SampleRequest = tuple[Task, int, str]  # the task, the sample index, and a hint to append to the prompt

_SAMPLING_TEMPERATURE = 0.8


def get_default_temperature(sample_count: int) -> float:
    """Return 0 (greedy) if `sample_count` is 1, and 0.8 otherwise."""
    return _SAMPLING_TEMPERATURE if sample_count > 1 else 0.0


def generate(
    tasks: Iterable[Task], author: GenerationBackend, n: int = 1, sampling: Sampling | None = None, seed: int = 0
) -> list[Sample]:
    """Return `n` samples from the backend `author` for each of `tasks`, in task order.

    A sample depends only on its prompt, its index, `sampling` and `seed`, so a larger `n` or more tasks reuse the
    cached samples. Raises `InputError` if `n` is below 1, or above 1 at temperature 0.
    """
    sampling = sampling or Sampling(get_default_temperature(n))
    if n < 1 or (n > 1 and sampling.temperature == 0):
        raise InputError(f"n must be at least 1, and exactly 1 at temperature 0, got {n}.")
    return generate_samples([(task, index, "") for task in tasks for index in range(n)], author, sampling, seed)


def generate_samples(
    requests: Sequence[SampleRequest], backend: GenerationBackend, sampling: Sampling, seed: int
) -> list[Sample]:
    """Return one sample from `backend` for each of `requests`. Its row records `sampling` and `seed`.

    If `backend` has a prompt probe, the row's `steered` is the probe's decision.
    """
    if not (isinstance(backend, LocalAuthor) and backend.prompt_probe):
        return _generate_samples(requests, backend, sampling, seed)
    # The routed backends have no probe, so their cached completions are shared with every other probe and with none.
    samples = {}
    for routed, indexes in backend.route_prompts([_format_prompt(task, hint) for task, _, hint in requests]):
        batch = _generate_samples([requests[index] for index in indexes], routed, sampling, seed)
        for index, sample in zip(indexes, batch, strict=True):
            samples[index] = replace(sample, row={**sample.row, "steered": bool(routed.steering)})
    return [samples[index] for index in range(len(requests))]


def _format_prompt(task: Task, hint: str) -> str:
    return format_generation_prompt(assign_task_language(task)) + (hint and f"\n\n{hint}")


def _generate_samples(
    requests: Sequence[SampleRequest], backend: GenerationBackend, sampling: Sampling, seed: int
) -> list[Sample]:
    requests = [(assign_task_language(task), index, hint) for task, index, hint in requests]
    prompts = [_build_request(_format_prompt(task, hint), index, seed) for task, index, hint in requests]
    samples = []
    for (task, index, _), reply in zip(requests, generate_completions(prompts, backend, sampling), strict=True):
        code = extract_code(reply.text, task)
        row: Row = {"task_id": task.task_id, "solution": code, "reply": reply.text, "stopped": reply.stopped}
        row |= {"tokens": reply.tokens, "sample": index, "model": backend.name, "seed": seed, **asdict(sampling)}
        row |= describe_language(task)
        samples.append(Sample(task, code, author=backend.name, row=row, stop_reason=reply.stopped, sample_index=index))
    return samples


def rewrite_programs(programs: Sequence[tuple[Task, str]], backend: GenerationBackend) -> list[str]:
    """Return each (task, code) in `programs` as refactored by `backend`. The caller must test for equivalence."""
    requests = [
        _build_request(localize_template(REWRITE_PROMPT, task).replace("{code}", code.strip()), 0, 0)
        for task, code in programs
    ]
    replies = generate_completions(requests, backend, Sampling(_SAMPLING_TEMPERATURE))
    return [extract_code(reply.text, task) for (task, _), reply in zip(programs, replies, strict=True)]


def generate_completions(
    requests: list[GenerationRequest], backend: GenerationBackend, sampling: Sampling
) -> list[Completion]:
    """Return the completions of `requests` in order. Only those absent from the cache are sent to `backend`."""
    identity = backend.identity
    return Job[GenerationRequest, Completion](
        label="Generating",
        get_key=lambda request: compute_digest("reply", identity, asdict(request), asdict(sampling)),
        compute_batch=lambda uncached: backend.generate_completions(uncached, sampling),
        encode=lambda completion: json.dumps(asdict(completion)).encode(),
        decode=lambda data: Completion(**json.loads(data)),
        # Endpoint jobs are not distributed, so that the API key never reaches a worker.
        get_group=(lambda request: request.prompt) if backend.engine else None,
    ).run(requests)


def _build_request(prompt: str, sample_index: int, seed: int) -> GenerationRequest:
    # Servers accept only signed 32-bit seeds.
    return GenerationRequest(prompt, int(compute_digest(prompt, sample_index, seed)[:8], 16) >> 1)
