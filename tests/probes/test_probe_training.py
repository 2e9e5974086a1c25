from dataclasses import replace

import numpy as np
import planted
import pytest
import safetensors.numpy
import tiny

from latentcode import Engine, InputError, Probe, Ranker, evaluate, fit


@pytest.mark.parametrize(("method", "name"), [("ridge", "hybrid"), ("mean-difference", "gpt2"), ("pca", "qwen3")])
def test_fit_saves_a_probe_that_ranks_unseen_tasks(tmp_path, method, name):
    samples, engine = planted.create_samples(15), Engine(tiny.save_model(tmp_path, name))
    samples += [replace(samples[0], text=text, passed=False) for text in ("", "def f(:")]
    fit(samples, engine, method=method, unseen_authors=["author1"]).save(tmp_path / "probe")
    metadata = (ranker := Ranker.load(tmp_path / "probe")).probe.card
    assert sum(metadata.sources.values()) == 15 * 6 and metadata.held_out["new_tasks_and_authors"]["tasks"] == 3
    assert evaluate(planted.create_samples(8, "new"), ranker).result().auc.value > 0.8


def test_paper_protocol_contrasts_references_with_failing_samples(engine):
    probe = fit(planted.create_samples(15), engine, method="mean-difference", protocol="paper")
    assert probe.card.sources == {"reference": 15, "author0": 30, "author1": 30}


def test_pca_probe_does_not_depend_on_the_order_of_a_tasks_samples(engine):
    samples = planted.create_samples(12)
    reordered = sorted(samples, key=lambda sample: (int(sample.task.task_id[1:]), sample.author, sample.text))
    first, second = (fit(order, engine, method="pca").weights for order in (samples, reordered))
    np.testing.assert_allclose(first, second, atol=1e-5)


def test_fit_rejects_too_few_tasks(engine):
    with pytest.raises(InputError, match="Only 3 tasks have both"):
        fit(planted.create_samples(3), engine)


def test_fit_rejects_an_unknown_author(engine):
    with pytest.raises(InputError, match="The authors are: author0, author1"):
        fit(planted.create_samples(12), engine, unseen_authors=["nobody"])


def test_load_rejects_a_damaged_probe(tiny_probe, tmp_path):
    data = tiny_probe.read_bytes()
    for damaged in (b"", data[:-9], data[:-1] + bytes([data[-1] ^ 1]), safetensors.numpy.save({})):
        (tmp_path / "bad").write_bytes(damaged)
        with pytest.raises(InputError, match=r"bad (is damaged|holds tensors but no metadata)"):
            Probe.load(tmp_path / "bad")


def test_load_rejects_a_newer_format_version(tiny_probe, tmp_path):
    (tmp_path / "new").write_bytes(tiny_probe.read_bytes().replace(b'"format_version":"1"', b'"format_version":"9"'))
    with pytest.raises(InputError, match="Upgrade"):
        Probe.load(tmp_path / "new")


def test_fit_excludes_a_last_program_that_exceeds_the_context_length(engine):
    samples = planted.create_samples(12)
    overlong = replace(samples[-1], text="def f(x):\n" + "    x -= 1\n" * engine.context_length + "    return x")
    assert sum(fit([*samples, overlong], engine).card.sources.values()) == len(samples)
