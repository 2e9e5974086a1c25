"""A reward from 0 to 1 that depends only on a task and one program.

Ranking's evidence from the other candidates (consensus, frequency, agreement of outputs) is left out, because a policy
raises it by repeating itself. So is the mean log-probability, which rises with any predictable text.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.grading.runner import judge_programs
from latentcode.grading.verdict import Verdict
from latentcode.languages import extract_sample_code, normalize_sample
from latentcode.ranking.ranker import Ranker
from latentcode.rewards.canonical import build_canonical_programs
from latentcode.sandbox.pool import Sandbox
from latentcode.scorers.run_options import RunOptions

_log = logging.getLogger(__name__)
_MAX_FAILING_REWARD = 0.5


def compute_rewards(
    samples: Sequence[Sample], ranker: Ranker, *, sandbox: Sandbox | None = None, run: bool | RunOptions = False
) -> list[float]:
    """Return a reward from 0 to 1 for each of `samples`, in order. A sample with no valid program gets 0.

    Args:
        samples: Replies to any tasks. They share forward passes, but do not affect one another's rewards.
        ranker: Supplies the probe and its model.
        sandbox: Run the tests of the tasks that have some. A pass gets 1. Any other program gets less than 0.5,
            by the number of checks that it passed and then by the probe.
        run: Run the examples in the prompts of the other tasks. More passed examples always give a higher reward.
    """
    verdicts = _run_tests(samples, sandbox) if sandbox else {}
    pending = {
        index: sample for index, sample in enumerate(samples) if not verdicts.get(index, Verdict("error")).passed
    }
    rewards = dict.fromkeys(range(len(samples)), 1.0) | _compute_probe_rewards(pending, ranker)
    for index in verdicts.keys() & pending.keys():
        rewards[index] = _MAX_FAILING_REWARD * _combine_evidence(verdicts[index].passed_check_count, rewards[index])
    if run and (untested := {index: pending[index] for index in pending if index not in verdicts and rewards[index]}):
        options = run if isinstance(run, RunOptions) else RunOptions()
        for index, passed_count in _count_passed_examples(untested, options, sandbox).items():
            rewards[index] = _combine_evidence(passed_count, rewards[index])
    return list(rewards.values())


def has_tests(task: Task) -> bool:
    """Return whether `task` has a test suite, or a benchmark's inputs and outputs."""
    return bool(task.tests) or task.benchmark.is_official


def _compute_probe_rewards(samples: dict[int, Sample], ranker: Ranker) -> dict[int, float]:
    """Each sample gets the lowest reward of its slices, so that another definition can never raise it."""
    slices = [(index, code) for index, sample in samples.items() for code in build_canonical_programs(sample)]
    scores = ranker.scorer.score_samples([Sample(samples[index].task, code) for index, code in slices])
    logprob_weight, rewards = ranker.probe.card.signal_weights.get("mean_logprob", 0), dict[int, float]()
    for (index, _), score in zip(slices, scores, strict=True):
        logit = -math.inf if score.value is None else score.value
        logit -= logprob_weight * score.components.get("mean_logprob", 0)
        rewards[index] = min(rewards.get(index, 1), (1 + math.tanh(logit / 2)) / 2)
    return {index: rewards.get(index, 0.0) for index in samples}


def _run_tests(samples: Sequence[Sample], sandbox: Sandbox) -> dict[int, Verdict]:
    tested = {
        index: (sample.task, extract_sample_code(sample))
        for index, sample in enumerate(samples)
        if has_tests(sample.task) and normalize_sample(sample).code
    }
    verdicts = dict(zip(tested, judge_programs(list(tested.values()), sandbox), strict=True))
    # Such a program counts as failing: a policy must not gain by making its tests unusable.
    if unjudged := [index for index, verdict in verdicts.items() if verdict.passed is None]:
        prompt, detail = samples[unjudged[0]].task.prompt, verdicts[unjudged[0]].detail
        _log.warning(
            "The tests cannot judge %d programs, which count as failing. %.60r: %s", len(unjudged), prompt, detail
        )
    return verdicts


def _count_passed_examples(samples: dict[int, Sample], options: RunOptions, sandbox: Sandbox | None) -> dict[int, int]:
    """A share would reward crashing, since the total leaves out the examples on which every program raises."""
    from latentcode.scorers.execution import ExecutionScorer

    scorer = ExecutionScorer(replace(options, sandbox=options.sandbox or sandbox, input_backend=None))
    return {
        index: execution.report.programs[execution.program].passed_example_count if execution else 0
        for index, execution in zip(samples, scorer.execute_samples(list(samples.values())), strict=True)
    }


def _combine_evidence(passed_count: int, probe_reward: float) -> float:
    """Return a value in [0, 1) that orders programs by `passed_count` and then by `probe_reward`."""
    return 1 - 1 / (1 + passed_count + probe_reward)
