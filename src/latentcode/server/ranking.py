"""Ranking and rewards for concurrent clients, over HTTP or MCP."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from latentcode.data.samples import Sample
from latentcode.errors import InputError
from latentcode.languages.detection import assign_languages
from latentcode.ranking.ranked import Ranked
from latentcode.ranking.ranker import Ranker, require_winners, sort_by_rank
from latentcode.rewards.batching import BatchQueue
from latentcode.rewards.scoring import compute_rewards, has_tests
from latentcode.sandbox.pool import Sandbox
from latentcode.scorers.execution import Execution, ExecutionScorer
from latentcode.scorers.run_options import RunOptions

_BATCH_SIZE = 32


class RunNotAllowedError(InputError):
    """A client asked to run code, and the server has no sandbox."""

    def __init__(self, parameter: str) -> None:
        super().__init__(f"'{parameter}' runs the candidates, and this server was started without --allow-run.")
        self.parameter = parameter


class RankingService:
    """Shares one `ranker` among requests. Code runs only if there is a `sandbox`, which must be open."""

    def __init__(self, ranker: Ranker, sandbox: Sandbox | None = None) -> None:
        self.ranker, self._sandbox = ranker, sandbox
        # The search for inputs has its own thread, so that it does not delay the requests that need only the model.
        self._model_executor, self._sandbox_executor = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        compute_batch = partial(compute_rewards, ranker=ranker, sandbox=sandbox)
        self._reward_queues = {
            run: BatchQueue(partial(compute_batch, run=run), self._model_executor, _BATCH_SIZE) for run in (False, True)
        }

    def load_model(self) -> None:
        """Start to load the ranker's weights and tokenizer. If that fails, the first request reports the cause."""
        self._model_executor.submit(self.ranker.scorer.preload_model)

    def get_sandbox(self, parameter: str) -> Sandbox:
        """Return the sandbox that the request's `parameter` needs, or raise `RunNotAllowedError`."""
        if self._sandbox is None:
            raise RunNotAllowedError(parameter)
        return self._sandbox

    def build_run_options(self, run: bool, expectations: Sequence[str]) -> RunOptions | None:
        """Return the options of a request that runs its candidates, else None. `expectations` imply `run`.

        Raises `InputError` if running is not allowed, or an expectation checks nothing.
        """
        if not (run or expectations):
            return None
        return RunOptions(self.get_sandbox("run" if run else "expect"), expectations=tuple(expectations))

    async def execute_samples(self, samples: Sequence[Sample], run: RunOptions | None = None) -> list[Execution | None]:
        """Run `samples` without the model. Raises `RunNotAllowedError` if there is no sandbox."""
        scorer = ExecutionScorer(run or RunOptions(self.get_sandbox("find_distinguishing_inputs")))
        future = self._sandbox_executor.submit(lambda: scorer.execute_samples(assign_languages(samples)))
        return await asyncio.wrap_future(future)

    async def rank_samples(
        self, samples: Sequence[Sample], *, explain: bool = False, run: RunOptions | None = None
    ) -> list[Ranked]:
        """Return one task's `samples` ranked, best first. Its tests are run if it has some.

        Ranks depend on the whole group, but the probe's scores do not. They are first computed into the cache in
        batches, so that other requests and cancellation can interleave.
        """
        loop, sandbox = asyncio.get_running_loop(), self.get_sandbox("tests") if samples[0].task.tests else None
        samples = await asyncio.to_thread(assign_languages, samples)  # from all candidates, not from each batch
        if run and not sandbox:
            await self.execute_samples(samples, run)
        score = partial(self.ranker.rank_samples, explain=True) if explain else self.ranker.scorer.score_samples
        for start in range(_BATCH_SIZE, len(samples), _BATCH_SIZE):
            await loop.run_in_executor(self._model_executor, score, samples[start : start + _BATCH_SIZE])
        rank = partial(self.ranker.rank_samples, samples, explain=explain, sandbox=sandbox, run=run or False)
        return sort_by_rank(await loop.run_in_executor(self._model_executor, rank))

    async def compute_rewards(self, samples: Sequence[Sample], run: bool = False) -> list[float]:
        """Return the reward of each of `samples`, in a batch with those of concurrent requests.

        Raises `RunNotAllowedError` if `run` or a task's tests need a sandbox.
        """
        if run or any(has_tests(sample.task) for sample in samples):
            self.get_sandbox("run" if run else "labels")
        return await asyncio.gather(*map(asyncio.wrap_future, self._reward_queues[run].submit_items(samples)))

    @staticmethod
    def build_response(results: Sequence[Ranked]) -> dict[str, Any]:
        """Return the body for one task's `results`, best first. Raises `LatentcodeError` if none has a rank."""
        require_winners(results)
        rows = ({"index": result.index, **result.to_row()} for result in results)
        data = [{name: value for name, value in row.items() if name not in ("task_id", "solution")} for row in rows]
        return {"object": "list", "data": data, "confidence": results[0].confidence}
