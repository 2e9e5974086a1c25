"""Reward functions with the signatures that TRL and verl call."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from typing import Any

from latentcode.data.io import PathLike
from latentcode.data.samples import Sample
from latentcode.errors import InputError
from latentcode.probes.probe import Probe, prefer_small_probe
from latentcode.ranking.ranker import Ranker
from latentcode.rewards.batching import BatchQueue
from latentcode.rewards.rollouts import build_sample, find_tests
from latentcode.rewards.scoring import compute_rewards, has_tests
from latentcode.sandbox.pool import Sandbox
from latentcode.scorers.run_options import RunOptions

_MAX_BATCH_SIZE = 1024
_VERL_PROMPT_KEYS = ("prompt", "question", "raw_prompt")
_VERL_LOCK = threading.Lock()


class _RewardModel:
    """Keeps a ranker and, once a program must run, a sandbox."""

    def __init__(self, ranker: Ranker, run: bool | RunOptions, python: PathLike | None, allow_read: Sequence[PathLike]):
        self._ranker, self._run, self._unopened_sandbox = ranker, run, Sandbox(python, allow_read)

    @cached_property
    def _sandbox(self) -> Sandbox:
        if isinstance(self._run, RunOptions) and self._run.sandbox:
            return self._run.sandbox
        sandbox = self._unopened_sandbox.__enter__()
        weakref.finalize(self, sandbox.__exit__)
        return sandbox

    def compute_rewards(self, samples: Sequence[Sample]) -> list[float]:
        needs_sandbox = self._run or any(has_tests(sample.task) for sample in samples)
        return compute_rewards(samples, self._ranker, sandbox=self._sandbox if needs_sandbox else None, run=self._run)


def make_trl_reward(
    probe: Probe | PathLike | None = None,
    *,
    model: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    run: bool | RunOptions = False,
    tests_column: str | None = "tests",
    python: PathLike | None = None,
    allow_read: Sequence[PathLike] = (),
) -> Callable[..., list[float]]:
    """Return a function for the `reward_funcs` of TRL's trainers, which gives the rewards of `compute_rewards`.

    Args:
        probe: As in `Ranker.load`, but by default the small probe, which takes little memory from the policy.
        model: As in `Ranker.load`. It is the probe's model, not the policy.
        device: As in `Ranker.load`.
        dtype: As in `Ranker.load`.
        run: Run the examples in the prompts of the rows that have no tests.
        tests_column: The dataset's column of tests, which run in the sandbox. Only the default may be absent.
            With None, no tests are run. An `entry_point` column is used too, if there is one.
        python: As in `Sandbox`.
        allow_read: As in `Sandbox`.

    Raises:
        InputError: An option is invalid. The function raises it for a missing column or an unusable row.
    """
    reward_model = _RewardModel(
        Ranker.load(prefer_small_probe(probe, model), model=model, device=device, dtype=dtype), run, python, allow_read
    )

    def latentcode_reward(prompts: Sequence[Any], completions: Sequence[Any], *_: Any, **columns: Any) -> list[float]:
        if tests_column not in (None, "tests", *columns):
            raise InputError(f"tests_column is {tests_column!r}, but the dataset has no such column.")
        optional = (columns.get(name or "", [None] * len(prompts)) for name in (tests_column, "entry_point"))
        return reward_model.compute_rewards(_build_rows(build_sample, prompts, completions, *optional))

    return latentcode_reward  # TRL's logs name a reward after its function


def compute_score(
    data_source: Any, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None, **options: Any
) -> float:
    """Return verl's reward for the reply `solution_str`. Calls from concurrent threads are scored in one batch.

    Args:
        data_source: Unused.
        solution_str: The policy's reply.
        ground_truth: Tests, which run in the sandbox. Anything else, such as a reference solution, is ignored.
        extra_info: Holds the task as `prompt` or `question`, and optionally `tests` and `entry_point`.
        **options: verl's `reward_kwargs`: `probe`, `model`, `device`, `dtype`, `run`, `python` and `allow_read`,
            as in `make_trl_reward`.

    Raises:
        InputError: `extra_info` has no task, or an option is invalid.
    """
    return compute_score_batch([data_source], [solution_str], [ground_truth], [extra_info], **options)[0]


def compute_score_batch(
    data_sources: Sequence[Any],
    solution_strs: Sequence[str],
    ground_truths: Sequence[Any],
    extra_infos: Sequence[Mapping[str, Any] | None],
    **options: Any,
) -> list[float]:
    """Return `compute_score` for each row of the four lists, with its `options` and errors, in verl's batch form."""
    samples = _build_rows(_build_verl_sample, solution_strs, ground_truths, extra_infos)
    # verl adds these two if it also serves a reward model.
    options = {name: options[name] for name in options.keys() - {"reward_router_address", "reward_model_tokenizer"}}
    options["allow_read"] = tuple(options.get("allow_read", ()))
    with _VERL_LOCK:  # `cache` alone would let concurrent first calls each load a model
        queue = _load_verl_queue(**dict(sorted(options.items())))
    return [future.result() for future in queue.submit_items(samples)]


@cache
def _load_verl_queue(
    run: bool = False, python: str | None = None, allow_read: Sequence[str] = (), **ranker_options: Any
) -> BatchQueue[Sample, float]:
    if unknown := ranker_options.keys() - {"probe", "model", "device", "dtype"}:
        raise InputError(
            f"{min(unknown)!r} is not an option. Use probe, model, device, dtype, run, python or allow_read."
        )
    ranker_options["probe"] = prefer_small_probe(ranker_options.get("probe"), ranker_options.get("model"))
    reward_model = _RewardModel(Ranker.load(**ranker_options), run, python, allow_read)
    return BatchQueue(reward_model.compute_rewards, ThreadPoolExecutor(1), _MAX_BATCH_SIZE)


def _build_verl_sample(reply: str, ground_truth: Any, extra_info: Mapping[str, Any] | None) -> Sample:
    fields = {name: value for name, value in (extra_info or {}).items() if value is not None}
    if (key := next((key for key in _VERL_PROMPT_KEYS if key in fields), None)) is None:
        raise InputError("verl does not pass the prompt. Put the task's text in each row's extra_info['prompt'].")
    return build_sample(fields[key], reply, fields.get("tests", find_tests(ground_truth)), fields.get("entry_point"))


def _build_rows(build_row: Callable[..., Sample], *columns: Sequence[Any]) -> list[Sample]:
    if len(lengths := {len(column) for column in columns}) > 1:
        raise InputError(f"The prompts, completions and other columns must have one length, got {sorted(lengths)}.")
    return list(map(build_row, *columns, strict=True))
