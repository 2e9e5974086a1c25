"""Fit the large probe's weights in the calibration: python training/calibrate_large_probe.py DATA WORK_DIRECTORY.

It uses the out-of-fold scores of fit_large_probe.py, and the runs that fit_selection.py left in WORK_DIRECTORY. Only a
few programs of a group were scored, and they were chosen by their verdicts. So the weights are fitted on pairs within
a group, and the levels of the probabilities stay those without a probe.
"""

import gzip
import json
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import selection_groups
from fit_large_probe import SCORES_PATH, compute_program_key
from fit_selection import add_signals, observe_group
from sklearn.linear_model import LogisticRegression

from latentcode import Probe
from latentcode.languages import normalize_sample
from latentcode.scorers import calibration
from latentcode.scorers.execution_model import compute_execution_logits


def build_pairs(group, scores):
    """Return the features of the passing program, less those of the failing one, for each scored pair of `group`."""
    group.logits = compute_execution_logits(group.features, group.programs, group.program_features)
    add_signals(group, None)
    rows = {True: {}, False: {}}
    for sample, row in zip(group.samples, group.rows, strict=True):
        if (key := compute_program_key(sample.task, normalize_sample(sample).code)) in scores:
            rows[sample.passed][key] = row | {"probe.deviation": scores[key]}
    pairs = product(rows[True].values(), rows[False].values())
    return [{name: passing[name] - failing[name] for name in passing} for passing, failing in pairs]


def compute_logit(pair, weights):
    return round(sum(weight * pair[name] for name, weight in weights.items()), 9)


def fit_tier(groups_by_source, weights):
    """Return `weights` with a term for the probe. The other terms of the order may shrink, and never grow."""
    groups = [pairs for groups in groups_by_source.values() for pairs in groups]
    features = np.array([[compute_logit(pair, weights), pair["probe.deviation"]] for pairs in groups for pair in pairs])
    pair_weights = [1 / len(pairs) for pairs in groups for _ in pairs]
    labels = np.repeat([1, 0], len(features))
    model = LogisticRegression(fit_intercept=False, alpha=0.1)
    coefficients = model.fit(np.concatenate([features, -features]), labels, np.tile(pair_weights, 2)).coef_[0]
    scale, slope = coefficients / max(coefficients[0], 1)
    scaled = {name: weight * (scale if name.endswith("deviation") else 1) for name, weight in weights.items()}
    return {name: round(float(weight), 4) for name, weight in (scaled | {"probe.deviation": slope}).items()}


def format_aucs(groups_by_source, weights):
    def compute_auc(pairs):
        return np.mean([(1 + np.sign(compute_logit(pair, weights))) / 2 for pair in pairs])

    return ", ".join(
        f"{source} {np.mean(list(map(compute_auc, groups))):.3f} of {len(groups)}"
        for source, groups in groups_by_source.items()
    )


def main(data_directory, work_directory):
    with gzip.open(SCORES_PATH) as lines:
        scores = {row["key"]: row["activations"] for row in map(json.loads, lines)}
    groups_by_source = defaultdict(list)
    for source, groups in selection_groups.read_training_groups(data_directory).items():
        for samples in filter(selection_groups.has_both_verdicts, groups):
            if any(compute_program_key(sample.task, normalize_sample(sample).code) in scores for sample in samples):
                for group in observe_group(samples, source, None, work_directory)[:1]:
                    groups_by_source[source] += filter(None, [build_pairs(group, scores)])
    tiers = json.loads(calibration.WEIGHTS_PATH.read_text())
    tiers["large"] = {"probe_digest": calibration.compute_probe_digest(Probe.load("large"))}
    print("AUC of the probe:", format_aucs(groups_by_source, {"probe.deviation": 1}))
    for tier, weights in tiers["without probe"].items():
        static_weight = {"static checks.any": tiers["small"][tier]["static checks.any"]}
        tiers["large"][tier] = fit_tier(groups_by_source, weights) | static_weight
        print(f"{tier} without it:", format_aucs(groups_by_source, weights))
        print(f"{tier} with it:", format_aucs(groups_by_source, tiers["large"][tier]))
    calibration.WEIGHTS_PATH.write_text(json.dumps(tiers, indent=2) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
