"""Score graded samples of unseen tasks with a scorer and its baselines, and compare them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from latentcode.data.samples import Sample
from latentcode.errors import InputError
from latentcode.languages import extract_sample_code, get_entry_point, normalize_sample
from latentcode.languages.base import FailureReason
from latentcode.languages.python.normalization import returns_constant
from latentcode.probes.config import AS_WRITTEN
from latentcode.probes.grouping import compute_group_aucs
from latentcode.ranking.filtering import find_distinct_programs, select_unseen_groups
from latentcode.ranking.metrics import compute_best_of_n_curve, compute_scorer_metrics
from latentcode.ranking.ranker import Ranker
from latentcode.ranking.results import ALL_PROGRAMS, ALL_SAMPLES, NO_STUBS, Evaluation, ScorerMetrics
from latentcode.scorers.base import Score, Scorer, score_samples
from latentcode.scorers.baselines import LengthScorer, LogprobScorer, NgramScorer
from latentcode.scorers.consensus import ConsensusScorer
from latentcode.scorers.probe import ProbeScorer
from latentcode.scorers.run_options import RunOptions

_RESERVED_NAMES = {"probe", "scorer", "hidden states alone", "n-grams", "length", "random", "best possible"}
_RESERVED_NAMES |= {"rank", "consensus", "examples", "majority vote"}


def evaluate(
    samples: Sequence[Sample],
    ranker: Ranker | Scorer,
    against: Mapping[str, Ranker | Scorer] | None = None,
    *,
    run: bool | RunOptions = False,
) -> Evaluation:
    """Measure how well a scorer orders each task's programs, beside the baselines.

    Args:
        samples: Graded samples. Tasks that any of the probes was fitted on are excluded.
        ranker: What is evaluated. Its rows are named "probe" for a `Ranker` or a `ProbeScorer`, which also get the
            baseline "log-probability", and "scorer" otherwise. The rows "rank" are a `Ranker`'s order, which joins
            all the evidence.
        against: Further scorers to compare it with, by name.
        run: As in `Ranker.rank_samples`. It adds the baselines "examples" and "majority vote".

    Returns:
        Each scorer's within-task AUC, top-1 accuracy and gap closed, the evaluated scorer's lead, and best-of-N curves.

    Raises:
        InputError: No unseen task has both a passing and a failing sample, or `against` uses a baseline's name.
    """
    scorer, other_scorers = _get_scorer(ranker), {name: _get_scorer(other) for name, other in (against or {}).items()}
    name = "probe" if isinstance(scorer, ProbeScorer) else "scorer"
    if taken := other_scorers.keys() & (_RESERVED_NAMES | ({"log-probability"} if name == "probe" else set())):
        raise InputError(f"against uses the name '{min(taken)}', which a baseline has. Choose another.")
    probes = [member.probe for member in (scorer, *other_scorers.values()) if isinstance(member, ProbeScorer)]
    unseen = select_unseen_groups(samples, probes)
    if not (mixed := [group for group in unseen if _has_both_verdicts(group)]):
        raise InputError("No unseen task has both a passing and a failing sample. Generate and grade several per task.")
    samples = [sample for group in mixed for sample in group]
    codes = [normalize_sample(sample).code for sample in samples]
    passed = np.array([bool(sample.passed) for sample in samples])
    groups = np.repeat(np.arange(len(mixed)), list(map(len, mixed)))
    scores = score_samples(scorer, samples)
    is_scorable = np.array(list(map(bool, codes))) & [score.failure is not FailureReason.TOO_LONG for score in scores]
    is_distinct = find_distinct_programs(samples, codes)
    is_stub = np.array([returns_constant(code, get_entry_point(samples[row].task)) for row, code in enumerate(codes)])

    # Each scorer's variants. A baseline with two gets whichever does better on the evaluated tasks themselves.
    variants: dict[str, list[Iterable[float | None]]] = {name: [[score.value for score in scores]]}
    settings: dict[str, object] = {}
    if isinstance(ranker, Ranker):
        variants["rank"] = [[sum(result.evidence.terms.values()) for result in ranker.rank_samples(samples, run=run)]]
    if run:
        from latentcode.scorers.execution import ExecutionScorer

        executed = ExecutionScorer(RunOptions() if run is True else run).score_samples(samples)
        for baseline, component in (("examples", "examples"), ("majority vote", "majority")):
            variants[baseline] = [[score.components.get(component) for score in executed]]
    if isinstance(scorer, ProbeScorer):
        variants["hidden states alone"] = [[score.components.get("activations") for score in scores]]
    for other_name, other in other_scorers.items():
        variants[other_name] = [[score.value for score in score_samples(other, samples)]]
    if isinstance(scorer, ProbeScorer):
        variants["log-probability"] = _score_logprobs(scorer, samples, codes, scores)
        engine, method = scorer.engine, scorer.probe.card.method
        settings = {"model": engine.checkpoint.short_name, "dtype": str(engine.dtype), "method": method}
    variants |= _score_model_free_baselines(samples, codes, is_distinct & is_scorable)
    arrays = {name: [_mask_unscorable(values, is_scorable) for values in options] for name, options in variants.items()}
    arrays["best possible"] = [passed.astype(float)]

    def select_variant(name: str, rows: np.ndarray) -> np.ndarray:
        return max(arrays[name], key=lambda values: compute_group_aucs(values[rows], passed[rows], groups[rows]).sum())

    results: list[ScorerMetrics] = []
    subsets = {ALL_PROGRAMS: is_distinct, NO_STUBS: is_distinct & is_scorable & ~is_stub, ALL_SAMPLES: groups >= 0}
    for subset, rows in subsets.items():
        selected = {name: select_variant(name, rows)[rows] for name in arrays}
        results += compute_scorer_metrics(subset, selected, passed[rows], groups[rows])
    uniform_verdicts = [float(bool(group[0].passed)) for group in unseen if not _has_both_verdicts(group)]
    curves = {
        curve_name: compute_best_of_n_curve(select_variant(curve_name, is_distinct), passed, groups, uniform_verdicts)
        for curve_name in (name, "rank", "log-probability", "random", "best possible")
        if curve_name in arrays
    }
    return Evaluation(results, curves, {**settings, "tasks": len(unseen), "samples": sum(map(len, unseen))})


def _get_scorer(ranker: Ranker | Scorer) -> Scorer:
    return ranker.scorer if isinstance(ranker, Ranker) else ranker


def _has_both_verdicts(samples: Iterable[Sample]) -> bool:
    return len({sample.passed for sample in samples}) == 2


def _mask_unscorable(values: Iterable[float | None], is_scorable: np.ndarray) -> np.ndarray:
    """Return `values` with -inf for each missing value and unscorable program, which every scorer ranks last."""
    return np.where(is_scorable, np.nan_to_num(np.array(list(values), float), nan=-np.inf), -np.inf)


def _score_logprobs(
    scorer: ProbeScorer, samples: Sequence[Sample], codes: Sequence[str], scores: Sequence[Score]
) -> list[Iterable[float | None]]:
    """Return the mean log-probabilities of the normalized `codes`, and of the programs as written."""
    is_scored, config = [score.value is not None for score in scores], scorer.probe.card.recipe

    def score_code(texts: Iterable[str]) -> list[float | None]:
        scored_samples, scored_texts = list(compress(samples, is_scored)), list(compress(texts, is_scored))
        values = iter(LogprobScorer(scorer.engine).score_code(scored_samples, scored_texts))
        return [next(values) if has_score else None for has_score in is_scored]

    is_captured = config.logprobs and config.framing == AS_WRITTEN  # by the probe, so no forward pass is needed
    normalized = [score.components.get("mean_logprob") for score in scores] if is_captured else score_code(codes)
    return [normalized, score_code(extract_sample_code(sample).strip("\n") for sample in samples)]


def _score_model_free_baselines(
    samples: Sequence[Sample], codes: Sequence[str], is_training: np.ndarray
) -> dict[str, list[Iterable[float | None]]]:
    """Return the variants of each baseline. The n-gram model is trained on the rows of the mask `is_training`."""
    masked = [sample if is_training[row] else replace(sample, passed=None) for row, sample in enumerate(samples)]
    shorter_first = np.array(LengthScorer().score_code(samples, codes))
    ngram_scores = NgramScorer().score_code(masked, codes)
    consensus = [score.value for score in ConsensusScorer().score_samples(samples)]
    return {
        "consensus": [consensus],
        "n-grams": [ngram_scores],
        "length": [-shorter_first, shorter_first],
        "random": [np.zeros(len(codes))],
    }
