import csv
import json
import logging
from contextlib import ExitStack

import numpy as np
import planted
import pytest
import safetensors.numpy
import tiny

from latentcode import InputError, Sample
from latentcode.engine import capture as capture_module
from latentcode.probes.activation_store import ActivationStore
from latentcode.ranking.studies import DirectionSettings, MutantSettings, study_directions, study_mutants
from latentcode.ranking.studies.candidate_sets import (
    CandidateSet,
    assign_task_folds,
    build_candidate_sets,
    build_nested_splits,
    build_outer_splits,
    truncate_sets,
)
from latentcode.ranking.studies.corpus import Corpus
from latentcode.ranking.studies.summary import Summary
from latentcode.ranking.studies.sweep import SweepConfig, sweep_corpora


def create_candidate_sets(count, prefix="t"):
    return tuple(CandidateSet(task, "aaaa", ("bbbb", "cccc", "dddd")) for task in planted.create_tasks(count, prefix))


def build_splits(sets):
    return build_outer_splits(truncate_sets(sets), truncate_sets(sets), sets, assign_task_folds(sets, 0))


def run_synthetic_sweep(strengths, shuffle=False):
    """Sweep random activations in which one program per task has an offset of `strengths[layer]`."""
    sets, rng = create_candidate_sets(200), np.random.default_rng(0)
    keys = [
        ((candidates.task, code), code == candidates.correct)
        for candidates in sets
        for code in (candidates.correct, *candidates.wrong)
    ]
    has_signal = np.array([correct for _, correct in keys]).reshape(-1, 4)
    has_signal = (rng.permuted(has_signal, axis=1) if shuffle else has_signal).ravel()
    with ExitStack() as stack:
        store = stack.enter_context(ActivationStore(len(keys)))
        for row in range(len(keys)):
            store.write_row(row, rng.normal(size=(6, 16)) + has_signal[row] * np.outer(strengths * 2, np.eye(16)[0]))
        corpus = Corpus({key: row for row, key in enumerate(keys)}, store, np.zeros(len(keys)))
        return Summary({}, sweep_corpora({"neutral": corpus}, {"": build_splits(sets)}, ["neutral"])[""])


def test_sweep_selects_layer_with_injected_direction():
    rows = list(run_synthetic_sweep([0, 9, 0]).build_configuration_rows())
    assert len(rows) == 4 and all(row["accuracy"] > 0.99 and row["median_layer"] == 2 for row in rows)


def test_tied_layers_resolve_to_deepest():
    summary = run_synthetic_sweep([50, 50, 0])
    assert {trial.layer for trial in summary.result.directions[SweepConfig("pca", "last", "neutral", "neutral")]} == {2}


def test_tied_scores_count_as_chance():
    summary = run_synthetic_sweep([50, 50, 0])
    assert {
        (row["accuracy"], row["pairwise"]) for row in summary.build_baseline_rows() if row["control"] == "length"
    } == {(0.25, 0.5)}


def test_shuffled_labels_give_chance_accuracy():
    summary = run_synthetic_sweep([0, 9, 0], shuffle=True)
    assert all(
        abs(row["accuracy"] - 0.25) < 0.07 and row["best_layer_accuracy"] >= row["accuracy"]
        for row in summary.build_configuration_rows()
    )
    assert "does worse than the n-grams control" in summary.format_finding("Here")


def test_split_parts_share_no_task():
    outer = build_splits(sets := create_candidate_sets(50))
    inner = build_nested_splits(create_candidate_sets(120, "other") + sets, outer, 0)
    assert {tuple(map(len, split)) for split in outer} == {(5, 5, 40)}
    assert len(inner) == 40 and {tuple(map(len, split)) for split in inner} == {(24, 24, 40)}
    for split in outer + inner:
        tasks = [candidates.task for part in split for candidates in part]
        assert len(set(tasks)) == len(tasks)


def test_protocols_differ_only_in_correct_program():
    [task] = planted.create_tasks(1)
    samples = [Sample(task, f"x = {n}", n == 0, "own" if n < 4 else "other") for n in range(9)]
    [model], [paper] = build_candidate_sets(samples, "model"), build_candidate_sets(samples, "paper")
    assert (model.correct, paper.correct) == ("x = 0", task.canonical_solution.strip())
    assert sorted(model.wrong) == sorted(paper.wrong) == ["x = 1", "x = 2", "x = 3"]


def test_direction_study_captures_each_program_once_across_runs(
    tiny_model_directory, tmp_path, write_jsonl, monkeypatch, caplog
):
    captured, capture = [], capture_module.capture_activations
    monkeypatch.setattr(
        capture_module,
        "capture_activations",
        lambda runner, passages, taps: captured.extend(passages) or capture(runner, passages, taps),
    )
    settings = DirectionSettings(
        tasks=[str(write_jsonl("sums.jsonl", planted.build_task_rows(planted.create_tasks(20))))],
        samples=[str(write_jsonl("samples.jsonl", planted.build_sample_rows(planted.create_samples(20))))],
        models=[tiny_model_directory, tiny.save_model(tmp_path / "second", "gpt2")],
        sources=["synthetic"],
    )
    with caplog.at_level(logging.INFO, "latentcode"):
        report = study_directions(settings)
    # A task has 5 programs, 3 of which are used for training; the synthetic tasks give a pair each.
    assert len(captured) == 2 * (20 * (5 + 5 + 3) + 24 * 2 * 3) and "distinct tokens" in caplog.text
    assert len(report.data["sweep"]) == 2 * 2 * 2 * 24  # models, protocols, sources, configurations
    assert "does no better than the n-grams control" in report.findings[0] or "does worse" in report.findings[0]
    report.write_folder(tmp_path / "out")
    assert {row["panel"] for row in csv.DictReader((tmp_path / "out/anova.csv").read_text().splitlines())} == set("124")
    assert {row["source"] for row in report.data["sources"]} == {"in-distribution", "synthetic"}
    assert not any("benchmark" in row["term"] for row in report.data["anova"])  # it has one level
    tensors = safetensors.numpy.load_file(tmp_path / "out/directions.safetensors")
    for row in report.data["directions"]:
        assert np.linalg.norm(tensors[row["tensor"]][row["index"], row["layer"] - 1]) == pytest.approx(1, abs=1e-3)
    assert json.loads((tmp_path / "out/settings.json").read_text())["tasks"] == ["sums.jsonl"]
    captured.clear()
    assert study_directions(settings).data == report.data and not captured


def test_mutant_study_covers_every_design(tiny_model_directory, write_jsonl, sandbox):
    task_file = str(write_jsonl("sums.jsonl", planted.build_task_rows(planted.create_tasks(20))))
    samples = str(write_jsonl("samples.jsonl", planted.build_sample_rows(planted.create_samples(20))))
    options = {"models": [tiny_model_directory], "protocols": ["model"], "framings": ["neutral"], "max_mutants": 3}
    rows = study_mutants(MutantSettings(tasks=["synthetic", task_file], samples=[samples], **options)).data["sweep"]
    designs = {
        tuple(row[name] for name in ("fitted_on", "pairs", "sampling", "tested_on", "layer_from")) for row in rows
    }
    assert len(designs) == 2 * 4 * (1 + 2 * 2) + 2
    assert {
        ("sums", "MC", "paired", "synthetic", "benchmark"),
        ("sums", "M-Only", "weighted", "held-out pairs", "pairs"),
    } < designs


def test_flags_override_toml_settings(tmp_path):
    (file := tmp_path / "study.toml").write_text('tasks = ["synthetic"]\nseed = 3\nmax_tasks = 12')
    settings = DirectionSettings.load(file, seed=4, models=None)
    assert (settings.seed, settings.max_tasks, settings.training_sources) == (4, 12, [])


def test_settings_reject_unknown_key(tmp_path):
    (file := tmp_path / "study.toml").write_text('tasks = ["synthetic"]\nsede = 3')
    with pytest.raises(InputError, match="'sede' is unknown"):
        DirectionSettings.load(file)
