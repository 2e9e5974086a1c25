"""The bundled vectors, and their name in each interface. A tiny model's vectors stand in where a model runs."""

import json
from dataclasses import replace

import pytest
from planted import create_random_vectors

from latentcode import LocalAuthor, Sampling, Task, generate, load_tasks
from latentcode.cli import main
from latentcode.server.service import Service
from latentcode.settings import DEFAULT_MODEL, DEFAULT_REVISION
from latentcode.steering import Safeguard, Vectors, bundled
from latentcode.steering.splits import get_task_keys, select_splits


@pytest.fixture
def tiny_vectors(engine, tmp_path, monkeypatch):
    vectors = create_random_vectors(engine)
    vectors = replace(
        vectors, card=vectors.card.model_copy(update={"remedies": {94: "vectors"}, "steers_drafts": True})
    )
    vectors.save(path := tmp_path / "tiny.vectors")
    monkeypatch.setattr(bundled, "BUNDLED_VECTORS", path)
    return vectors


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    return exit_info.value.code


def test_bundled_vectors_passed_validation_and_never_saw_a_test_family():
    metadata, tasks = Vectors.load("bundled").card, list(load_tasks("security"))
    assert metadata.passed and (metadata.model.name, metadata.model.revision) == (DEFAULT_MODEL, DEFAULT_REVISION)
    assert [task for task in tasks if not get_task_keys(task) & set(metadata.marks)] == select_splits(tasks, "test")


def test_bundled_prompt_probe_favors_steering():
    probe = Vectors.load("bundled").card.prompt_probe
    assert probe.threshold < 0 and probe.steered_rates["security"] >= 0.99 > 0.2 > probe.steered_rates["ordinary"]


def test_safeguard_of_another_model_uses_only_hints(engine):
    assert Safeguard.of(author := LocalAuthor(engine)) == Safeguard(author)


@pytest.mark.parametrize("options", [["--steer", "bundled"], ["--safe"]], ids=" ".join)
def test_generate_steers_with_the_bundled_vectors(
    options, tiny_vectors, engine, tiny_model_directory, write_jsonl, capsys
):
    tasks = write_jsonl("tasks.jsonl", [{"task_id": "add", "prompt": "Add."}])
    options = [*options, "--model", tiny_model_directory, "--max-tokens", 8, "--json"]
    assert run_command("generate", "--tasks", tasks, *options) == 0
    steered, plain = (
        generate([Task("add", "Add.")], backend, 1, Sampling(max_tokens=8))[0].row["reply"]
        for backend in (tiny_vectors.author(engine), LocalAuthor(engine))
    )
    assert json.loads(capsys.readouterr().out)["reply"] == steered != plain


def test_bundled_vectors_are_refused_for_another_model(tiny_model_directory, capsys):
    options = ["--steer", "bundled", "--model", tiny_model_directory, "--json"]
    assert run_command("generate", "--tasks", "synthetic", *options) == 2
    assert "latentcode steer fit" in capsys.readouterr().err


def test_file_named_bundled_is_selected_by_its_path(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_random_vectors(engine).save("bundled")
    assert [Vectors.load(name).card.model.matches_engine(engine) for name in ("./bundled", "bundled")] == [True, False]


@pytest.mark.parametrize("steer", ["bundled", None])
def test_server_offers_the_bundled_vectors_of_its_model(steer, tiny_vectors, tiny_model_directory, tiny_probe):
    service = Service.load(tiny_model_directory, probe=tiny_probe, steer=steer)
    assert service.can_steer and service.mitigation_policy == {94: "vectors"}


def test_export_accepts_the_bundled_vectors(tiny_vectors, tmp_path):
    assert run_command("steer", "export", "bundled", "-o", tmp_path / "checkpoint") == 0
    assert json.loads((tmp_path / "checkpoint/config.json").read_text())["attention_bias"]
