"""Where programs behave differently, grouped by how an input splits them."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from latentcode.differential.observation import CHANNELS, RAISES, TIMEOUT, Observation, Trial, get_outcome
from latentcode.differential.steps import format_input

type OutcomeKind = Literal["value", "none", "empty", "deliberate", "accidental", "type error", "timeout"]

_TYPE_ERRORS = {"TypeError", "AttributeError"}
_EMPTY_OUTCOMES = {"", "[]", "()", "{}", "''", "set()"}
_SEQUENCE_BRACKETS = str.maketrans("(){}", "[][]", ",' ")


@dataclass(frozen=True, eq=False)
class Disagreement:
    """One step on which at least two programs have different outcomes in one channel."""

    trial: Trial
    step_index: int
    channel: str
    outcomes: dict[int, str]  # by program; those that had already diverged are absent

    @property
    def source(self) -> str:
        """The input, up to the step that differs."""
        return format_input(self.trial.steps[: self.step_index + 1])

    def get_observation(self, program: int) -> Observation:
        """Return what `program` did in the step."""
        return self.trial.observations[program][self.step_index]

    def get_outcome_kind(self, program: int) -> OutcomeKind:
        """Return the coarse class of the outcome of `program`."""
        outcome = self.outcomes[program]
        if outcome == RAISES:
            return classify_error(self.get_observation(program))
        if outcome in (TIMEOUT, "None", "null", "undefined"):
            return "timeout" if outcome == TIMEOUT else "none"
        return "empty" if outcome in _EMPTY_OUTCOMES else "value"

    @property
    def difference(self) -> Literal["content", "type", "order"]:
        """ "type" or "order" if nothing else differs, as between a list and a tuple, or two orders of one list."""
        texts = {
            outcome.replace("True", "1").replace("False", "0").translate(_SEQUENCE_BRACKETS)
            if outcome[:1] != "'"
            else outcome.strip("'")
            for outcome in self.outcomes.values()
        }
        if len(texts) == 1:
            return "type"
        are_sequences = all(outcome[:1] in ("[", "(") for outcome in self.outcomes.values())
        return "order" if are_sequences and len({"".join(sorted(text)) for text in texts}) == 1 else "content"

    @property
    def partition(self) -> tuple[object, ...]:
        """Equal for disagreements that split the programs in the same way, for the same kind of reason."""
        labels = {outcome: label for label, outcome in enumerate(dict.fromkeys(self.outcomes.values()))}
        members = [(program, labels[text], self.get_outcome_kind(program)) for program, text in self.outcomes.items()]
        return self.channel, self.difference, *members


def classify_error(observation: Observation) -> OutcomeKind:
    """Return whether a step's exception was raised on purpose, suggests an ill-typed input, or is neither."""
    if observation.get("is_deliberate"):
        return "deliberate"
    return "type error" if observation.get("error") in _TYPE_ERRORS else "accidental"


def count_valid_steps(trial: Trial) -> int:
    """Return how many leading steps of `trial` are well-formed: a third of the programs get through without a crash."""
    for index in range(len(trial.steps)):
        observations = [own[index] for own in trial.observations if index < len(own)]
        accepted = [item for item in observations if "value" in item or item.get("is_deliberate")]
        if not observations or 3 * len(accepted) < len(observations):
            return index
    return len(trial.steps)


def find_disagreements(trial: Trial, ignored: Collection[tuple[int, str]] = ()) -> Iterator[Disagreement]:
    """Yield the disagreements of `trial`, leaving out the (program, channel) pairs in `ignored`.

    Once a program has diverged from the largest group, its later steps say nothing new and are not compared.
    """
    active = list(range(len(trial.observations)))
    for index in range(len(trial.steps) if trial.is_example else count_valid_steps(trial)):
        active = [program for program in active if index < len(trial.observations[program])]
        steps = {program: trial.observations[program][index] for program in active}
        if all(observation == steps[active[0]] for observation in steps.values()):
            continue
        for channel in CHANNELS:
            compared = [program for program in active if (program, channel) not in ignored]
            outcomes = {program: get_outcome(steps[program], channel) for program in compared}
            if len(counts := Counter(outcomes.values())) > 1:
                yield Disagreement(trial, index, channel, outcomes)
                if channel == "result":
                    plurality = counts.most_common(1)[0][0]
                    active = [program for program in active if outcomes.get(program) == plurality]


def group_disagreements(trials: Iterable[Trial], ignored: Collection[tuple[int, str]] = ()) -> list[list[Disagreement]]:
    """Return the disagreements by partition. Each group starts with its most ordinary and shortest input."""
    groups: dict[tuple[object, ...], list[Disagreement]] = {}
    for trial in trials:
        for disagreement in find_disagreements(trial, ignored):
            groups.setdefault(disagreement.partition, []).append(disagreement)
    return [sorted(group, key=lambda item: (item.trial.distance, len(item.source))) for group in groups.values()]
