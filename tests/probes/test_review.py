import json
from dataclasses import replace

import numpy as np
import planted
import pytest
import tiny

from latentcode import Engine, Probe, Ranker, Sample, evaluate, fit
from latentcode.engine.passages import Passage
from latentcode.probes.corpus import load_corpus
from latentcode.probes.edits import find_edit, get_trace_window, truncate_passage
from latentcode.probes.probe import BUNDLED_PROBES, load_probe_for_model, prefer_small_probe
from latentcode.probes.training import _assign_split_keys, _select_programs

LINES = ["a = x + 1", "b = a + 2", "c = b + 3", "d = c + 4"]


def build_program(faulty_index=None):
    lines = [line.replace("+", "%") if index == faulty_index else line for index, line in enumerate(LINES)]
    return "def f(x):\n" + "".join(f"    {line}\n" for line in lines) + "    return d\n"


def create_edited_samples(count, prefix="t"):
    return [
        Sample(task, build_program(index), index is None)
        for task in planted.create_tasks(count, prefix)
        for index in (None, *range(len(LINES)))
    ]


@pytest.fixture(scope="module")
def review_probe(tiny_model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("review")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LATENTCODE_CACHE", str(directory))
        fit(create_edited_samples(12), Engine(tiny_model_directory), method="review").save(directory / "review.probe")
    return directory / "review.probe"


def test_review_probe_ranks_the_unedited_program_first_and_locates_each_edit(review_probe):
    candidates = [build_program(index) for index in (*range(len(LINES)), None)]
    pick, *others = Ranker.load(review_probe).rank("Add ten to x.", candidates, explain=True)
    assert pick.index == len(LINES)
    assert all(max(result.doubts, key=result.doubts.get) == result.index + 2 for result in others)
    assert max(pick.doubts.values()) < min(max(result.doubts.values()) for result in others)


def test_review_score_does_not_depend_on_the_other_candidates(review_probe, monkeypatch, tmp_path):
    together = Ranker.load(review_probe).rank("Add ten.", [build_program(0), build_program()])
    monkeypatch.setenv("LATENTCODE_CACHE", str(tmp_path))
    assert Ranker.load(review_probe).rank("Add ten.", [build_program()])[0].score == pytest.approx(
        together[0].score, abs=1e-3
    )


@pytest.mark.parametrize("name", ["hybrid", "gemma4"])
def test_review_method_fits_unrelated_programs_on_a_model_with_irregular_heads(tmp_path, name):
    probe = fit(planted.create_samples(12), engine := Engine(tiny.save_model(tmp_path, name)), method="review")
    assert evaluate(planted.create_samples(6, "new"), Ranker(probe, engine)).result().auc.value > 0.8


def test_fit_without_samples_reviews_the_bundled_corpus(engine, monkeypatch):
    contrasts = [sample for sample in load_corpus() if sample.author == "contrast"]
    tasks = list(dict.fromkeys(sample.task for sample in contrasts))[:24]
    samples = [sample for sample in contrasts if sample.task in tasks]
    monkeypatch.setattr("latentcode.probes.training.load_corpus", lambda: samples)
    card = fit(engine=engine).card
    assert (card.method, card.sources) == ("review", {"contrast": len(samples)})


def test_the_two_tasks_of_a_contrast_share_a_fold():
    programs = _select_programs([sample for sample in load_corpus() if sample.author == "contrast"][:40], "model")
    pair_ids = [program.sample.task.task_id.rpartition("/")[0] for program in programs]
    assert len(set(zip(pair_ids, _assign_split_keys(programs), strict=True))) == len(set(pair_ids)) > 3


@pytest.mark.parametrize(
    ("tokens", "span", "parent_span"),
    [([1, 2, 9, 4, 5], (2, 3), (2, 3)), ([1, 2, 5], (2, 3), (2, 4)), ([1, 2, 2, 3, 4, 5], (2, 3), (2, 3))],
)
def test_edit_covers_the_differing_tokens_of_the_nearest_parent(tokens, span, parent_span):
    passages = [Passage(np.array(row), traced=(1, len(row))) for row in ([7, 8, 6, 6, 6, 6], [1, 2, 3, 4, 5], tokens)]
    assert find_edit(passages, 2, [0, 1]) == (1, span, parent_span)


def test_unrelated_program_has_no_edit():
    assert find_edit([Passage(np.full(50, token), traced=(1, 50)) for token in (1, 2)], 1, [0]) is None


@pytest.mark.parametrize("span", [(0, 1), (4, 5), (10, 45), (39, 41), (44, 45)])
def test_truncated_passage_traces_the_same_tokens_as_the_whole_one(span):
    whole = Passage(np.arange(50), ((49, 50),), traced=(5, 40))
    truncated = truncate_passage(whole, span)
    windows = [
        passage.tokens[slice(*passage.traced)][slice(*get_trace_window(passage, span))]
        for passage in (whole, truncated)
    ]
    assert len(windows[0]) and np.array_equal(*windows) and len(truncated.tokens) == truncated.traced[1]


def test_default_probe_is_the_large_one(monkeypatch):
    monkeypatch.delenv("LATENTCODE_PROBE")
    assert Probe.load().card == Probe.load("large").card != Probe.load("small").card


@pytest.mark.parametrize("name", BUNDLED_PROBES)
def test_model_name_selects_its_bundled_probe(name):
    card = Probe.load(name).card
    assert load_probe_for_model(card.model.name).card == card


def test_model_directory_selects_the_bundled_probe_with_its_weights(tiny_probe, tiny_model_directory, monkeypatch):
    probe = Probe.load(tiny_probe)
    card = probe.card.model_copy(update={"model": probe.card.model.model_copy(update={"name": "hub/name"})})
    replace(probe, card=card).save(path := tiny_probe.with_name("renamed.probe"))
    monkeypatch.setitem(BUNDLED_PROBES, "large", path)
    assert Ranker.load(model=str(tiny_model_directory)).probe.card == card


def test_shared_local_engine_selects_its_bundled_probe(tiny_probe, engine, monkeypatch):
    monkeypatch.setitem(BUNDLED_PROBES, "large", tiny_probe)
    assert Ranker.load(share=engine).engine is engine


def test_small_probe_is_preferred_only_if_nothing_selects_another(monkeypatch):
    assert prefer_small_probe(None, None) is None
    monkeypatch.delenv("LATENTCODE_PROBE")
    choices = [prefer_small_probe(*arguments) for arguments in ((None, None), ("large", None), (None, "model"))]
    assert choices == [BUNDLED_PROBES["small"], "large", None]


def test_file_named_like_a_bundled_probe_takes_precedence(tiny_probe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "large").write_bytes(tiny_probe.read_bytes())
    assert Probe.load("large").card == Probe.load(tiny_probe).card


@pytest.mark.parametrize("name", BUNDLED_PROBES)
def test_bundled_probe_was_fitted_on_no_humaneval_task(name):
    card = Probe.load(name).card
    assert any(key.startswith("Mbpp/") for key in card.task_marks)
    assert "humaneval" not in json.dumps(card.model_dump()).lower()
