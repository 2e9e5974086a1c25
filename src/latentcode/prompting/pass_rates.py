"""Pass rates by condition, paired contrasts between conditions, and the conclusion that they support."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace

from latentcode.data.io import Row
from latentcode.data.tasks import Task
from latentcode.prompting.completions import Answer
from latentcode.prompting.conditions import BASELINE, CONDITION_NAMES, IRRELEVANT, MAIN, SHUFFLED, TESTS, Condition
from latentcode.stats.bootstrap import Estimate
from latentcode.stats.paired import (
    apply_holm_correction,
    compute_mcnemar_p_value,
    compute_newcombe_interval,
    compute_wilson_interval,
)

USES_TESTS, ONLY_REACTS, INCONCLUSIVE = "uses the tests' meaning", "only reacts to their presence", "too small to tell"
_ALPHA = 0.05
AnswersByCondition = dict[Condition, dict[Task, Answer]]


@dataclass(frozen=True)
class Contrast:
    """The change in pass rate from `control` to `treatment`, on the judged tasks whose two prompts differ."""

    control: Condition
    treatment: Condition
    difficulty: str | None
    task_count: int
    solved_count: int  # tasks that pass in either condition
    gains: int
    losses: int
    difference: Estimate
    p: float
    p_holm: float = 1

    @property
    def family(self) -> str:
        """The family of hypotheses within which Holm's correction is applied."""
        return "strata" if self.difficulty else "planned" if self.treatment == Condition(MAIN, TESTS) else "other"

    @property
    def is_improvement(self) -> bool:
        """Whether `treatment` is significantly better after Holm's correction."""
        return self.p_holm < _ALPHA and self.gains > self.losses

    def __str__(self) -> str:
        value, low, high = (f"{100 * number:+.1f}" for number in astuple(self.difference))
        p = "< 0.001" if self.p_holm < 0.001 else f"= {self.p_holm:.3f}"
        return f"{value} points (95% interval {low} to {high}; Holm p {p}; {self.task_count} tasks)"

    def to_row(self) -> Row:
        """Return the row of contrasts.csv or strata.csv."""
        stratum = {"difficulty": self.difficulty} if self.difficulty else {}
        labels = {"from": str(self.control), "to": str(self.treatment), **stratum}
        counts = {"tasks": self.task_count, "gains": self.gains, "losses": self.losses}
        return {**labels, **counts, "difference": self.difference, "p": self.p, "p_holm": self.p_holm}


def group_by_condition(answers: Sequence[Answer]) -> AnswersByCondition:
    """Return `answers` by condition, in report order, and then by task."""
    groups: AnswersByCondition = defaultdict(dict)
    for answer in answers:
        groups[answer.prompt.condition][answer.prompt.task] = answer
    order = sorted(groups, key=lambda key: (key.selection != MAIN, key.selection, CONDITION_NAMES.index(key.name)))
    return {condition: groups[condition] for condition in order}


def build_pass_rate_rows(groups: AnswersByCondition) -> Iterator[Row]:
    """Yield the row of pass_rates.csv for each condition in `groups`."""
    for condition, answers in groups.items():
        judged = [answer.passed for answer in answers.values() if answer.passed is not None]
        hidden = [answer.passed_hidden for answer in answers.values() if answer.passed_hidden is not None]
        yield {
            **condition.to_row(),
            "tasks": len(judged),
            "tests shown": sum(answer.prompt.test_count for answer in answers.values()) / len(answers),
            "pass rate": compute_wilson_interval(sum(judged), len(judged)) if judged else None,
            "without the shown tests": compute_wilson_interval(sum(hidden), len(hidden)) if hidden else None,
            "cut off": sum(answer.completion.stopped == "cut off" for answer in answers.values()),
            "not judged": len(answers) - len(judged),
        }


def compute_contrasts(groups: AnswersByCondition) -> list[Contrast]:
    """Return the Holm-corrected contrasts of `groups`: with the baseline, with the controls, and by difficulty."""
    pairs = [(BASELINE, condition) for condition in groups if condition != BASELINE]
    pairs += [(key, Condition(key.selection, TESTS)) for key in groups if key.name in (SHUFFLED, IRRELEVANT)]
    contrasts = [_compute_contrast(groups, control, treatment) for control, treatment in pairs]
    difficulties = sorted({task.difficulty for task in groups[BASELINE] if task.difficulty})
    contrasts += [_compute_contrast(groups, BASELINE, Condition(MAIN, TESTS), level) for level in difficulties]
    families = [[c for c in contrasts if c and c.family == name] for name in ("planned", "other", "strata")]
    return [
        replace(contrast, p_holm=p_holm)
        for family in families
        for contrast, p_holm in zip(family, apply_holm_correction([member.p for member in family]), strict=True)
    ]


def derive_conclusion(contrasts: Sequence[Contrast], margin: float) -> tuple[str, str]:
    """Return the conclusion that `contrasts` support, and a paragraph that explains it.

    The shuffled-outputs contrast decides, because it changes only the tests' meaning. `margin` is the equivalence
    margin, as a fraction.
    """
    planned = {contrast.control.name: contrast for contrast in contrasts if contrast.family == "planned"}
    if (decisive := planned.get(SHUFFLED)) is None:
        return INCONCLUSIVE, "The run is too small to tell: no judged task has two tests with different outputs."
    evidence = f"Right outputs against shuffled ones change the pass rate by {decisive}."
    if decisive.is_improvement:
        conclusion, text = USES_TESTS, f"The model uses the tests' meaning. {evidence}"
    elif decisive.solved_count < 2 * margin * decisive.task_count:  # a floor effect would look like equivalence
        conclusion, text = INCONCLUSIVE, f"The run is too small to tell: the model solves too few tasks. {evidence}"
    elif -margin < decisive.difference.low and decisive.difference.high < margin:
        conclusion = ONLY_REACTS
        text = f"The model only reacts to the tests' presence, within {100 * margin:g} points. {evidence}"
    else:
        conclusion = INCONCLUSIVE
        text = (
            f"The run is too small to tell whether the model uses the tests' meaning. {evidence} That shows no gain, "
            f"and does not rule out a change of {100 * margin:g} points."
        )
    if decisive.p_holm < _ALPHA and decisive.losses > decisive.gains:
        text += " Shuffled outputs even do better than right ones."
    if conclusion == ONLY_REACTS and (added := planned.get(BASELINE.name)):
        text += f" Adding tests to the description changes {added.gains + added.losses} of {added.task_count} outcomes."
    if (irrelevant := planned.get(IRRELEVANT)) and irrelevant.is_improvement:
        text += f" The form of the calls does matter: its own tests beat another task's by {irrelevant}."
    return conclusion, text


def format_recommendation(contrasts: Sequence[Contrast]) -> str:
    """Return a sentence on which test selection in `contrasts`, if any, improves on the description alone."""
    options = [c for c in contrasts if c.control == BASELINE and c.treatment.name == TESTS and not c.difficulty]
    if not options:
        return ""
    best = max(options, key=lambda contrast: (contrast.is_improvement, contrast.difference.value))
    name = "three of the task's own" if best.treatment.selection == MAIN else best.treatment.selection
    if not best.is_improvement:
        return f"No tests are shown to be worth adding to the description. The best ({name}) give {best}."
    caveat = " The best of several is an optimistic figure." if len(options) > 1 else ""
    return f"Tests worth adding to the description: {name}, which give {best}.{caveat}"


def _compute_contrast(
    groups: AnswersByCondition, control: Condition, treatment: Condition, difficulty: str | None = None
) -> Contrast | None:
    outcomes = [
        (before.passed, after.passed)
        for task, after in groups[treatment].items()
        if (before := groups[control].get(task))
        and None not in (before.passed, after.passed)
        and before.prompt.text != after.prompt.text
        and difficulty in (None, task.difficulty)
    ]
    if not outcomes:
        return None
    gains, losses, total = outcomes.count((False, True)), outcomes.count((True, False)), len(outcomes)
    difference, p = compute_newcombe_interval(gains, losses, total), compute_mcnemar_p_value(gains, losses)
    return Contrast(control, treatment, difficulty, total, sum(map(any, outcomes)), gains, losses, difference, p)
