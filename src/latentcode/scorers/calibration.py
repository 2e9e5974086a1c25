"""One logistic model that joins the evidence that is present into the probability that a program is correct."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from statistics import NormalDist, fmean, pstdev
from typing import Any, NamedTuple

from latentcode.jobs.digest import compute_digest
from latentcode.probes.probe import Probe
from latentcode.scorers.base import Score
from latentcode.settings import BUNDLED_DIRECTORY

WEIGHTS_PATH = BUNDLED_DIRECTORY / "calibration.json"
STATIC_CHECKS = ("undefined_name", "no_entry_point", "no_result")
_MIN_LOGPROB, _TYPICAL_LOG_SIZE = -3.0, 4.0
_TIE_MARGIN = 0.3  # in log-odds
_AUC_RANGE = (0.65, 0.95)


class Signals(NamedTuple):
    """One candidate's evidence."""

    probe: Score
    consensus: Score
    execution: float | None = None  # its logit, if the candidates were run


def compute_features(group: Sequence[Signals]) -> list[dict[str, float]]:
    """Return the features of a task's candidates, named "scorer.feature".

    A signal enters as its task's mean, which sets the level of the probabilities, and as the candidate's deviation
    from it, which sets the order.
    """
    columns = {
        "probe.": [signals.probe.value or 0 for signals in group],
        "log-probability.": [max(signals.probe.components.get("mean_logprob", 0), _MIN_LOGPROB) for signals in group],
        "consensus.": [signals.consensus.value or 0 for signals in group],
        "consensus.frequency_": [math.log(signals.consensus.components["frequency"] * len(group)) for signals in group],
        "length.": [math.log(signals.consensus.components["size"]) - _TYPICAL_LOG_SIZE for signals in group],
    }
    if logits := [signals.execution for signals in group if signals.execution is not None]:
        columns["execution."] = logits
    rows: list[dict[str, float]] = [{"bias.constant": 1.0, "bias.is_alone": len(group) == 1} for _ in group]
    for prefix, values in columns.items():
        mean = max(values) if prefix == "execution." else fmean(values)
        for row, value in zip(rows, values, strict=True):
            row |= {f"{prefix}level": mean, f"{prefix}deviation": value - mean}
    if logits:
        # The more differently the programs are written, the likelier it is that a tie hides a bug that no input showed.
        tied_share = fmean(logit > max(logits) - _TIE_MARGIN for logit in logits)
        diverse_ties = tied_share * (0.5 - rows[0]["consensus.level"])
        for row in rows:
            row |= {"execution.spread": max(logits) - fmean(logits), "execution.diverse_ties": diverse_ties}
    for row, signals in zip(rows, group, strict=True):
        row["static checks.any"] = any(signals.probe.components.get(name) for name in STATIC_CHECKS)
    return rows


def compute_logit_terms(group: Sequence[Signals], probe: Probe, is_python: bool = True) -> list[dict[str, float]]:
    """Return each scorer's term of the log-odds that each of a task's candidates is correct.

    Each bundled probe has its own weights. For another `probe`, or unless `is_python`, its terms are replaced
    by one that follows from the probe's own held-out AUC.
    """
    calibration = _load_calibration()
    tier = "default" if group[0].execution is None else "run"
    digest = compute_probe_digest(probe) if is_python else ""
    bundled = next((tiers for tiers in calibration.values() if tiers.get("probe_digest") == digest), None)
    weights = (bundled or calibration["without probe"])[tier]
    rows = []
    for features in compute_features(group):
        terms = defaultdict[str, float](float)
        for name, weight in weights.items():
            terms[name.partition(".")[0]] += weight * features[name]
        rows.append(dict(terms))
    if not bundled:
        scores = [signals.probe.value or 0 for signals in group]
        mean, slope = fmean(scores), _estimate_slope(probe.card.held_out) / (pstdev(scores) or 1)
        for row, score in zip(rows, scores, strict=True):
            row["probe"] = slope * (score - mean)
    return rows


def compute_probability(terms: Mapping[str, float]) -> float:
    """Return the probability whose log-odds is the sum of `terms`."""
    return (1 + math.tanh(sum(terms.values()) / 2)) / 2


def _estimate_slope(held_out: Mapping[str, Any]) -> float:
    """Return the log-odds per standard deviation of a score, if each class's scores are normal with one variance."""
    metrics = next((value for value in held_out.values() if isinstance(value, dict)), {})
    auc = min(max(metrics.get("auc") or 0, _AUC_RANGE[0]), _AUC_RANGE[1])
    return math.sqrt(2) * NormalDist().inv_cdf(auc)


@cache
def compute_probe_digest(probe: Probe) -> str:
    """Return the digest by which the calibration recognizes `probe`."""
    return compute_digest(probe.weights.tobytes())


@cache
def _load_calibration() -> dict[str, Any]:
    return json.loads(WEIGHTS_PATH.read_text(encoding="utf-8"))
