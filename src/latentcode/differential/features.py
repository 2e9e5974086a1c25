"""The numbers by which a search's result is weighed: a row for each program, and one for each of its disagreements."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from latentcode.differential.disagreement import Disagreement, OutcomeKind, count_valid_steps
from latentcode.differential.hints import Description
from latentcode.differential.observation import CHANNELS, Trial
from latentcode.differential.search import SearchResult

# A difference in a channel, or only in order, counts for more if the task has one of these words.
_TOPICS = {
    "result": r"raise|\w*Error\b|invalid|exception",
    "error": r"\w+Error\b",
    "arguments": r"in[ -]place|mutat|modif|unchanged|untouched|alter|chang|new (list|dict)|as it is|copy",
    "aliasing": r"in[ -]place|new (list|dict|data)|cop(y|ies)|same (list|dict|object)|shar|independent|alias",
    "output": r"print|stdout|standard output",
    "calls": r"call|sleep|concurrent|at a time|lazi?l?y|retr|once|await",
    "files": r"writ(es|ten|ing)|creat|delet|remov|renam|mov|cop(y|ie)|append|sav",
    "order": r"order|sort|stable|first|ascending|descending",
    "type": r"tuple|list of|as an? (int|str|bool)",
}
_OUTCOME_KINDS = get_args(OutcomeKind.__value__)


@dataclass(frozen=True)
class ExampleResults:
    """How many of the task's examples each program passed. Examples that no program can even run are left out."""

    passed: np.ndarray  # [programs, checks], boolean
    checks: list[tuple[Trial, int]]  # each check's trial and step index


def is_relevant(disagreement: Disagreement, description: Description) -> bool:
    """Return whether `disagreement` is in results, or in an effect that the task speaks of."""
    return disagreement.channel == "result" or description.mentions(_TOPICS[disagreement.channel])


def check_examples(trials: Sequence[Trial], program_count: int) -> ExampleResults:
    """Return which programs gave the expected result in each step of `trials` that has one."""
    checks, columns = [], []
    for trial in trials:
        for index, step in enumerate(trial.steps):
            observations = [own[index] if index < len(own) else {} for own in trial.observations]
            column = [bool(observation.get("is_expected")) for observation in observations]
            if step.expected is not None and (any(column) or any("value" in item for item in observations)):
                checks.append((trial, index))
                columns.append(column)
    return ExampleResults(np.array(columns, bool).reshape(-1, program_count).T, checks)


def find_hanging_programs(result: SearchResult) -> np.ndarray:
    """Return a mask of the programs that finish on almost no valid input, if another program finishes on most."""
    valid = [trial for trial in result.trials if count_valid_steps(trial) == len(trial.steps)]
    unfinished = [[not own or "timeout" in own[-1] for own in trial.observations] for trial in valid]
    shares = np.mean(unfinished, 0) if valid else np.zeros(1)
    return (shares > 0.9) & (shares.min() < 0.5)


def compute_program_features(result: SearchResult, examples: ExampleResults, counts: np.ndarray) -> np.ndarray:
    """Return [programs, features]. `counts` holds how many candidates each program stands for."""
    failures = (~examples.passed).sum(1)
    valid = [trial for trial in result.trials if trial.distance < 1 and count_valid_steps(trial) == len(trial.steps)]
    crashes = [
        sum(not own or any("value" not in step and not step.get("is_deliberate") for step in own) for own in runs)
        for runs in zip(*(trial.observations for trial in valid), strict=True)
    ] or [0] * len(counts)
    ordinary = [group for group in result.groups if group[0].trial.distance < 1 and group[0].channel == "result"]
    columns = [
        len(examples.checks) > 0,
        np.log1p(len(examples.checks)) * (failures == 0),
        failures > 0,
        failures > failures.min(),
        failures / max(len(examples.checks), 1),
        np.array(crashes) / max(len(valid), 1),
        np.log1p(len(valid)) / 5,
        np.log1p(len(ordinary)),
        np.log(counts),
        np.log(len(counts)),
    ]
    return np.stack(np.broadcast_arrays(*columns), 1).astype(np.float32)


def compute_disagreement_features(
    result: SearchResult, examples: ExampleResults, counts: np.ndarray, description: Description
) -> tuple[np.ndarray, np.ndarray]:
    """Return [rows, features] with a row for each program in each group of disagreements, and each row's program."""
    failures = (~examples.passed).sum(1)
    votes = np.sqrt(counts) * np.where(failures > failures.min(), 0.1, 1)
    rows, programs = [], []
    for group in result.groups:
        first, distances = group[0], np.array([disagreement.trial.distance for disagreement in group])
        difference = first.difference
        shared = [
            *(first.channel == channel for channel in CHANNELS),
            description.mentions(_TOPICS[first.channel]) and first.channel != "result",
            description.mentions(_TOPICS["result"]),
            *(difference == name for name in ("order", "type")),
            difference != "content" and description.mentions(_TOPICS[difference]),
            min(distances[0], 4) / 2,
            distances[0] == 0,
            np.log1p((distances < 1).sum()) / 2,
            np.log(len(group)) / 2,
            len(first.outcomes) / len(counts),
            np.log(len(first.outcomes)),
        ]
        for program, row in _describe_outcomes(first, votes).items():
            rows.append(shared + row)
            programs.append(program)
    return np.array(rows, np.float32).reshape(len(rows), -1 if rows else 0), np.array(programs, int)


def _describe_outcomes(disagreement: Disagreement, votes: np.ndarray) -> dict[int, list[float]]:
    support = Counter[str]()
    for program, outcome in disagreement.outcomes.items():
        support[outcome] += votes[program]
    sizes, total = Counter(disagreement.outcomes.values()), support.total()
    kinds = {outcome: disagreement.get_outcome_kind(program) for program, outcome in disagreement.outcomes.items()}
    rows = {}
    for outcome in support:
        other = next(other for other, _ in support.most_common(2) if other != outcome)
        rows[outcome] = [
            support[outcome] / total,
            support[other] / total,
            np.sign(round(support[outcome] - support[other], 6)),
            sizes[outcome] == 1,
            sizes[other] == 1,
            len(support) / len(disagreement.outcomes),
            *(kinds[outcome] == kind for kind in _OUTCOME_KINDS),
            *(kinds[other] == kind for kind in _OUTCOME_KINDS),
        ]
    return {program: rows[outcome] for program, outcome in disagreement.outcomes.items()}
