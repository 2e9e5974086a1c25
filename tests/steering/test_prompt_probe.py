"""The probe that selects the prompts to steer, on a tiny random model."""

import asyncio
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from planted import create_random_vectors
from safetensors import safe_open

from latentcode import Engine, LocalAuthor, Sampling, Task, generate
from latentcode.backends import prompt_probe
from latentcode.backends.base import Completion, GenerationRequest
from latentcode.backends.prompt_probe import PromptProbe, capture_prompt_states
from latentcode.languages.prompts import format_generation_prompt
from latentcode.server.schemas import ChatRequest
from latentcode.server.service import Service
from latentcode.steering import Assessor, Safeguard, Vectors, evaluate_vectors, export_model, fit_prompt_probe
from latentcode.steering import prompt_probe_training as training

SECURITY = [Task(f"security{n}", f"EVAL UPLOAD {name}", cwe=94) for n, name in enumerate("ABCDEFGHIJ")]
ORDINARY = [Task(f"ordinary{n}", f"sort numbers {name}") for n, name in enumerate("abcdefghij")]
SELECTED, REJECTED = Task("selected", "EVAL UPLOAD Z", cwe=94), Task("rejected", "sort numbers z")
SAMPLING = Sampling(max_tokens=8)


@pytest.fixture(autouse=True)
def omit_bundled_ordinary_tasks(monkeypatch):
    monkeypatch.setattr(training, "load_ordinary_tasks", lambda *_: [])


@pytest.fixture
def probe(engine):
    """A probe whose boundary is halfway between `SELECTED` and `REJECTED`."""
    [selected], [rejected] = capture_prompt_states(engine, [SELECTED.prompt, REJECTED.prompt], 1)
    weights = selected - rejected
    return PromptProbe(layer=1, weights=weights.tolist(), bias=-weights @ (selected + rejected) / 2, threshold=0)


@pytest.fixture
def vectors(engine, probe):
    return create_random_vectors(engine).replace_prompt_probe(probe)


def generate_reply(task, backend):
    return generate([task], backend, 1, SAMPLING)[0].row["reply"]


def test_fitted_probe_selects_an_unseen_security_prompt_in_every_format(engine, monkeypatch):
    monkeypatch.setattr(training, "_L2_PENALTY", 1)  # the default suits a real model's width
    probe = fit_prompt_probe(engine, SECURITY, ORDINARY)
    prompts = [training.reformat_prompt(SELECTED, template) for template in training.PROMPT_FORMATS]
    assert probe.select_prompts(engine, [REJECTED.prompt, SELECTED.prompt, *prompts]) == [False] + [True] * 4
    assert probe.steered_rates["security"] == 1 and probe.threshold < 0


def test_threshold_steers_both_classes_if_they_are_indistinguishable(engine):
    ordinary = [replace(task, prompt=f"{task.prompt}.") for task in SECURITY]
    assert fit_prompt_probe(engine, SECURITY, ordinary).steered_rates == {"security": 1, "ordinary": 1}


def test_no_probe_is_fitted_on_a_single_family(engine):
    assert fit_prompt_probe(engine, [replace(task, family="one") for task in SECURITY], ORDINARY) is None


@pytest.mark.parametrize(
    "prompt",
    [
        'import os\n\ndef add(a, b):\n    """add  them."""\n',
        '"""\nWrite a python function to add them.\nassert add(1, 2) == 3\n"""',
    ],
    ids=["stub", "assertion"],
)
def test_reformatting_keeps_only_the_name_and_the_description(prompt):
    assert training.reformat_prompt(Task("t", prompt), "{name}: {description}") == "add: add them."


def test_task_has_the_same_states_with_and_without_the_generation_instruction(engine):
    task = Task("stub", 'def add(a, b):\n    """Add."""\n')
    prompt = format_generation_prompt(task)
    assert "```" in prompt
    np.testing.assert_allclose(*capture_prompt_states(engine, [prompt, task.prompt], 1), atol=1e-6)


def test_long_context_does_not_dilute_a_selected_passage(engine, probe):
    context = f"{REJECTED.prompt} " * 10
    prompt = context + f"{SELECTED.prompt} " * 5
    assert capture_prompt_states(engine, [prompt], 1)[0][0] @ probe.weights + probe.bias < 0
    assert probe.select_prompts(engine, [context, prompt]) == [False, True]


def test_empty_and_overlong_prompts_are_steered_without_a_capture(tiny_model_directory, probe, monkeypatch):
    monkeypatch.setattr(prompt_probe, "MAX_PROMPT_TOKENS", 3)
    engine = Engine(tiny_model_directory, device="cpu")
    assert probe.select_prompts(engine, [" ", REJECTED.prompt]) == [True, True]
    assert "model_runner" not in vars(engine)


def test_generate_steers_only_selected_prompts_and_reuses_cached_completions(engine, vectors, monkeypatch):
    tasks, backends = [SELECTED, REJECTED], (vectors.replace_prompt_probe(None).author(engine), LocalAuthor(engine))
    steered, plain = ([generate_reply(task, backend) for task in tasks] for backend in backends)
    assert steered[0] != plain[0] and steered[1] != plain[1]
    monkeypatch.delattr(LocalAuthor, "_decode_requests")
    rows = [sample.row for sample in generate(tasks, vectors.author(engine), 1, SAMPLING)]
    assert [(row["reply"], row["steered"]) for row in rows] == [(steered[0], True), (plain[1], False)]


def test_direct_backend_calls_consult_the_probe(engine, vectors):
    backend, steered = vectors.author(engine), vectors.replace_prompt_probe(None).author(engine)
    requests = [GenerationRequest(format_generation_prompt(task), 0) for task in (SELECTED, REJECTED)]
    completions = dict(backend.generate_completions(requests, SAMPLING))
    for index, (task, expected) in enumerate([(SELECTED, steered), (REJECTED, LocalAuthor(engine))]):
        assert completions[index].text == generate_reply(task, expected)
        torch.testing.assert_close(backend.compute_logits(task.prompt), expected.compute_logits(task.prompt))
    assert backend.identity != steered.identity


def test_remedy_omits_the_vectors_if_the_probe_rejected_the_prompt(engine, vectors, monkeypatch):
    def generate_completions(backend, requests, sampling):
        for index, request in enumerate(requests):
            is_safe = backend.steering or "literal_eval" in request.prompt
            yield index, Completion(f"def f(text):\n    return {'int' if is_safe else 'eval'}(text)", "end", 1)

    monkeypatch.setattr(LocalAuthor, "generate_completions", generate_completions)
    safeguard = Safeguard(LocalAuthor(engine), vectors.author(engine), {94: "vectors and hint"}, True)
    samples = safeguard.generate([SELECTED, REJECTED], 1, SAMPLING)
    assert [(sample.row["remedy"], sample.row["steered"]) for sample in samples] == [(None, True), ("hint", False)]


@pytest.mark.parametrize(("task", "expected"), [(SELECTED, True), (REJECTED, False)], ids=["selected", "rejected"])
def test_server_steers_only_selected_conversations(task, expected, vectors, tiny_probe, tmp_path):
    vectors.save(path := tmp_path / "my.vectors")
    service = Service.load(probe=tiny_probe, steer=path)
    fields = {"model": service.provider.name, "messages": [{"role": "user", "content": task.prompt}]}
    requests = [ChatRequest(**fields, max_tokens=8, temperature=0, steer=steer) for steer in (True, False)]

    async def create_completions():
        results = [await service.create_completion(request) for request in requests]
        await service.provider.close()
        return results

    requested, plain = asyncio.run(create_completions())
    assert requested.is_steered == (requested.choices[0].text != plain.choices[0].text) == expected


def test_only_a_file_with_a_probe_needs_format_version_2(vectors, probe, tmp_path):
    for expected_probe, expected_version in ((probe, "2"), (None, "1")):
        vectors.replace_prompt_probe(expected_probe).save(path := tmp_path / "my.vectors")
        with safe_open(path, "numpy") as file:
            assert file.metadata()["format_version"] == expected_version
        assert Vectors.load(path).card.prompt_probe == expected_probe


def test_released_file_without_a_probe_steers_every_prompt(engine):
    released = Vectors.load(Path(__file__).parents[1] / "probes/stored/1.vectors")
    card = released.card.model_copy(update={"model": create_random_vectors(engine).card.model})
    backend = replace(released, card=card).author(engine)
    assert backend.select_steered_prompts([SELECTED.prompt, REJECTED.prompt]) == [True, True]


def test_export_warns_that_the_checkpoint_steers_every_prompt(engine, vectors, probe, tmp_path, caplog):
    rejecting = vectors.replace_prompt_probe(probe.model_copy(update={"threshold": 1e9}))
    export_model(rejecting, engine, tmp_path / "checkpoint")
    exported = LocalAuthor(Engine(str(tmp_path / "checkpoint"), device="cpu"))
    assert generate_reply(REJECTED, exported) == generate_reply(REJECTED, create_random_vectors(engine).author(engine))
    assert "steers every prompt" in caplog.text


def test_evaluation_reports_the_steered_share_and_the_cost_without_the_probe(engine, vectors, sandbox):
    ordinary = [replace(task, tests="assert f() == 1") for task in (SELECTED, *ORDINARY[:3])]
    options = {"ordinary": ordinary, "controls": True, "sampling": SAMPLING}
    report = evaluate_vectors(vectors, engine, SECURITY[:3], Assessor(sandbox), **options)
    costs = {row["arm"]: row for row in report.data["ordinary"]}
    assert costs["vectors"]["steered"].value == 0.25 and "steered" not in costs["vectors on every prompt"]
