"""Best-of-N for tasks: generate several programs for each, and keep the top-ranked one."""

from collections.abc import Iterable
from dataclasses import replace

from latentcode.backends.base import GenerationBackend, Sampling
from latentcode.data.tasks import Task
from latentcode.generation.samples import generate, get_default_temperature
from latentcode.ranking.ranked import Ranked
from latentcode.ranking.ranker import Ranker, sort_by_rank
from latentcode.sandbox.pool import Sandbox
from latentcode.scorers.run_options import RunOptions
from latentcode.security.checker import audit
from latentcode.steering.safe_generation import AuditedSample, Safeguard


def best_of(
    tasks: Iterable[Task],
    author: GenerationBackend,
    ranker: Ranker,
    n: int = 8,
    sampling: Sampling | None = None,
    seed: int = 0,
    sandbox: Sandbox | None = None,
    safeguard: Safeguard | None = None,
    run: bool | RunOptions = False,
) -> list[Ranked]:
    """Generate `n` samples for each of `tasks` with the backend `author`, and return the best by `ranker`.

    With a `sandbox`, the tasks' tests take precedence. `run` is as in `Ranker.rank_samples`.
    With a `safeguard` or a steered `author`, programs with findings rank last.
    If no sample of a task can be scored, its record has `rank` None, empty `code` and the
    first sample's `reason`; the row keeps that sample's `reply`. Raises `InputError` as `generate` does.
    """
    sampling = sampling or Sampling(get_default_temperature(n))
    if safeguard and safeguard.author is author:
        samples = safeguard.generate(tasks, n, sampling, seed)
    else:
        samples = generate(tasks, author, n, sampling, seed)
        if safeguard:
            samples = safeguard.mend(samples, sampling, seed)
        elif author.steering:
            samples = [AuditedSample(sample, audit(sample.text)).to_sample() for sample in samples]
    winners: dict[Task, Ranked] = {}
    for result in sort_by_rank(ranker.rank_samples(samples, sandbox=sandbox, run=run)):
        if result.rank is None:  # the task keeps a row, because omitting it would inflate the output's pass rate
            result = replace(result, sample=replace(result.sample, text="", row=result.sample.to_row(solution="")))
        winners.setdefault(result.sample.task, result)
    return list(winners.values())
