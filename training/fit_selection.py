"""Fit the bundled execution model and calibration: python training/fit_selection.py DATA WORK_DIRECTORY.

It runs every training group's programs and scores a part of them with the small probe, which takes about half an
hour of one core and continues if it is run again. No HumanEval task and no test task of the everyday corpus is used.
Run calibrate_large_probe.py afterwards.
"""

import argparse
import gc
import json
import pickle
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import selection_groups
from execution_network import fit_ensemble, predict_out_of_fold
from safetensors.numpy import save_file
from scipy.optimize import minimize
from scipy.special import expit

from latentcode import Ranker, Sandbox
from latentcode.differential.disagreement import group_disagreements
from latentcode.differential.features import check_examples, compute_disagreement_features, compute_program_features
from latentcode.differential.hints import Description
from latentcode.jobs.digest import compute_digest
from latentcode.scorers import ConsensusScorer, Score, calibration, execution_model
from latentcode.scorers.execution import build_program_group, search_group
from latentcode.stats.metrics import compute_top1_accuracy
from latentcode.stats.splits import assign_folds

FOLD_COUNT, PENALTY = 4, 0.002
SMALL_GROUP_SHARE = 0.5
AMBIGUOUS_WEIGHT = 0.2  # in the network's loss; the calibration counts every group in full
REQUIRED_FEATURES = {
    "default": ["bias.constant"],
    "run": ["bias.constant", *(f"execution.{name}" for name in ("level", "deviation", "spread", "diverse_ties"))],
}
GROUP_FEATURES = [f"consensus.{name}" for name in ("deviation", "level", "frequency_deviation", "frequency_level")]
GROUP_FEATURES += ["bias.is_alone", "length.level"]
PROBE_FEATURES = [f"{signal}.{part}" for signal in ("probe", "log-probability") for part in ("deviation", "level")]
PROBE_FEATURES.insert(0, "static checks.any")


def observe_group(samples, source, sandbox, work_directory):
    """Return the labels and features of a group and, for some, of one to three of its candidates alone.

    Without a `sandbox`, a group that has not been run gives nothing.
    """
    group, indices = build_program_group(samples[0].task, samples)
    path = work_directory / compute_digest(group.task.prompt, group.programs)[:20]
    if not group.programs or not (sandbox or path.exists()):
        return []
    if not path.exists():
        path.with_suffix(".partial").write_bytes(pickle.dumps(search_group(group, sandbox)))
        path.with_suffix(".partial").replace(path)
    result, rng = pickle.loads(path.read_bytes()), random.Random(path.name)
    valid = [(sample, index) for sample, index in zip(samples, indices, strict=True) if index is not None]
    records = [build_record(result, valid, source)]
    if len(valid) > 3 and rng.random() < SMALL_GROUP_SHARE:
        subset = rng.sample(valid, rng.randint(1, 3))
        kept = sorted({index for _, index in subset})
        trials = [replace(trial, observations=[trial.observations[index] for index in kept]) for trial in result.trials]
        reduced = replace(result, trials=trials, groups=group_disagreements(trials))
        records.append(
            build_record(reduced, [(sample, kept.index(index)) for sample, index in subset], "1 to 3 candidates")
        )
    return records


def build_record(result, indexed_samples, source):
    samples, indices = map(list, zip(*indexed_samples, strict=True))
    counts, passed = np.bincount(indices), np.array([sample.passed for sample in samples])
    examples = check_examples(result.trials, len(counts))
    features, programs = compute_disagreement_features(result, examples, counts, Description(samples[0].task.prompt))
    return SimpleNamespace(
        source=source,
        samples=samples,
        indices=indices,
        passed=passed,
        labels=np.bincount(indices, passed) / counts,
        counts=counts,
        features=features,
        programs=programs,
        program_features=compute_program_features(result, examples, counts),
    )


def add_signals(group, ranker):
    """The small probe was fitted on most MBPP tasks. Their activations would earn too much weight, and count as 0."""
    scores = ranker.scorer.score_samples(group.samples) if ranker else [Score()] * len(group.samples)
    if ranker and not ranker.probe.filter_unseen_tasks([group.samples[0].task]):
        scores = [replace(score, value=score.value - score.components["activations"]) for score in scores]
    consensus = ConsensusScorer().score_samples(group.samples)
    signals = list(map(calibration.Signals, scores, consensus, group.logits[group.indices].tolist(), strict=True))
    group.rows, group.has_probe = calibration.compute_features(signals), bool(ranker)


def build_arrays(groups, names):
    """Return features [groups, candidates, names], verdicts, and a mask of the candidates that are not padding."""
    size = max(len(group.rows) for group in groups)
    features, passed, mask = np.zeros((len(groups), size, len(names))), *np.zeros((2, len(groups), size), bool)
    for index, group in enumerate(groups):
        features[index, : len(group.rows)] = [[row[name] for name in names] for row in group.rows]
        passed[index, : len(group.rows)], mask[index, : len(group.rows)] = group.passed, True
    return features, passed, mask


def compute_losses(logits, passed, mask, names):
    """Return each group's log loss, of its probabilities and of its pick, and the gradient."""
    masked = np.where(mask, logits, -np.inf)
    is_pick = masked >= masked.max(1, keepdims=True) - 1e-9
    shares, odds = mask / mask.sum(1, keepdims=True), np.exp(logits.clip(-30, 30)) * mask
    # Users act on the pick's probability, so it counts as much as all the others together. Without execution the pick
    # moves with the weights, which would make this loss discontinuous.
    weights = shares + is_pick / is_pick.sum(1, keepdims=True) * ("execution.level" in names)
    is_mixed = (passed.any(1) & (mask & ~passed).any(1))[:, None]
    total, correct = odds.sum(1, keepdims=True), (odds * passed).sum(1, keepdims=True) + 1e-30
    losses = weights * (np.logaddexp(0, logits) - passed * logits) + shares * is_mixed * np.log(total / correct) / 2
    return losses.sum(1), weights * (expit(logits) - passed) + is_mixed * odds * (1 / total - passed / correct) / 2


def fit_weights(groups, names, prior):
    """Return the weights of the features `names`, shrunk toward `prior`."""
    features, passed, mask = build_arrays(groups, names)
    start = np.array([prior.get(name, 0.0) for name in names])
    # What orders candidates was fitted on three times as many groups, so it is held almost fixed.
    strengths = [1 if name not in prior else 1000 if name.endswith("deviation") else 10 for name in names]
    penalties = PENALTY * features[mask].var(0) * strengths

    def compute_objective(weights):
        losses, gradient = compute_losses(features @ weights, passed, mask, names)
        shift = weights - start
        return losses.mean() + penalties @ shift**2, np.tensordot(gradient, features) / len(
            groups
        ) + 2 * penalties * shift

    return dict(zip(names, minimize(compute_objective, start, jac=True).x.round(4).tolist(), strict=True))


def select_features(groups, required, optional, prior):
    """Add each of `optional` only if it lowers the cross-validated loss by more than one standard error."""

    def cross_validate(names):
        fits = [
            fit_weights([group for group in groups if group.fold != fold], names, prior) for fold in range(FOLD_COUNT)
        ]
        features, passed, mask = build_arrays(groups, names)
        logits = np.einsum("gcn,gn->gc", features, [list(fits[group.fold].values()) for group in groups])
        return compute_losses(logits, passed, mask, names)[0], format_gaps(groups, logits)

    names, (losses, gaps) = list(required), cross_validate(required)
    print(f"  at first: {gaps}")
    for name in optional:
        new_losses, gaps = cross_validate([*names, name])
        gains = losses - new_losses
        if is_kept := gains.mean() > gains.std() / np.sqrt(len(gains)):
            names, losses = [*names, name], new_losses
        print(f"  {'kept' if is_kept else 'dropped'} {name} (loss {-gains.mean():+.4f}): {gaps}")
    return names


def format_gaps(groups, logits):
    rates = {}
    for group, own in zip(groups, logits, strict=True):
        if 0 < group.passed.sum() < len(group.passed):
            rates.setdefault(group.source, []).append(
                (compute_top1_accuracy(own[: len(group.passed)], group.passed), group.passed.mean())
            )
    means = {source: np.mean(pairs, 0) for source, pairs in rates.items()}
    return ", ".join(
        f"{source} {(picked - chance) / (1 - chance):.0%} of {len(rates[source])}"
        for source, (picked, chance) in means.items()
    )


def fit_calibration(groups):
    """The weights without the probe use every group. Those of the probe's signals use the groups that it scored."""
    scored, tiers = [group for group in groups if group.has_probe], {"without probe": {}, "small": {}}
    for tier, required in REQUIRED_FEATURES.items():
        print(f"Gap closed in cross-validation, {tier} tier:")
        names = select_features(groups, required, [name for name in GROUP_FEATURES if name not in required], {})
        prior = tiers["small"][tier] = tiers["without probe"][tier] = fit_weights(groups, names, {})
        if scored and (extended := select_features(scored, names, PROBE_FEATURES, prior)) != names:
            tiers["small"][tier] = fit_weights(scored, extended, prior)
    return tiers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--probe-groups", type=int, default=90, help="of each source, scored by the probe")
    parser.add_argument("--finished-only", action="store_true", help="fit on the groups that have already been run")
    options = parser.parse_args()
    options.work_directory.mkdir(parents=True, exist_ok=True)
    gc.set_threshold(200_000)  # a search result holds tens of thousands of objects
    with Sandbox() as sandbox:
        observed = {
            source: [
                observe_group(samples, source, None if options.finished_only else sandbox, options.work_directory)
                for samples in groups
            ]
            for source, groups in selection_groups.read_training_groups(options.data_directory).items()
        }
    groups = [group for source_groups in observed.values() for records in source_groups for group in records]
    ambiguous = selection_groups.find_ambiguous_tasks()
    for group, fold in zip(
        groups, assign_folds([group.samples[0].task.task_id for group in groups], FOLD_COUNT), strict=True
    ):
        group.fold, group.weight = fold, AMBIGUOUS_WEIGHT if group.samples[0].task.task_id in ambiguous else 1
    for group, logits in zip(groups, predict_out_of_fold(groups), strict=True):
        group.logits = logits
    save_file(fit_ensemble(groups), execution_model.WEIGHTS_PATH)

    ranker = Ranker.load("small")
    for source_groups in observed.values():
        for position, records in enumerate(source_groups):
            for group in records:
                add_signals(group, ranker if position < options.probe_groups else None)
    weights = fit_calibration(groups)
    weights["small"]["probe_digest"] = calibration.compute_probe_digest(ranker.probe)
    calibration.WEIGHTS_PATH.write_text(json.dumps(weights, indent=2) + "\n")


if __name__ == "__main__":
    main()
