from contextlib import contextmanager

import numpy as np
import pytest
import tiny
import torch
from sklearn.linear_model import LogisticRegression

from latentcode import Engine, InputError, write_rows
from latentcode.agents import Monitor, fit_monitor
from latentcode.agents.activations import StepActivations, capture_steps
from latentcode.agents.formats import parse_run
from latentcode.agents.horizon import build_horizon_report
from latentcode.agents.monitor import calibrate_stop_rules
from latentcode.agents.probing import StepSplit
from latentcode.agents.trajectories import Labels
from latentcode.cli import main
from latentcode.engine.decoder import Decoder
from latentcode.engine.requests import DecodeRequest
from latentcode.probes.activation_store import ActivationStore
from latentcode.probes.logistic import L2_PENALTY, fit_logistic


def create_run(name, replies, correct=None, resolved=None):
    turns = [
        {"role": role, "content": text}
        for reply in replies
        for role, text in (("user", "Go on."), ("assistant", reply))
    ]
    run = parse_run({"messages": turns, "resolved": resolved}, str(name))
    if correct is not None:
        run.start_labels, *after = (Labels(correct=bool(item)) for item in [*correct, correct[-1]])
        for step, labels in zip(run.steps, after, strict=True):
            step.labels = labels
    return run


def test_chunked_capture_matches_transformers_at_every_fifth_assistant_token(engine):
    run, tokenizer = create_run("t", ["abcdefghijklm", "nopqrstuvw", ""]), tiny.create_tokenizer()
    tokens = tokenizer.apply_chat_template([item.to_dict() for item in run.messages])["input_ids"]
    text = tokenizer.convert_ids_to_tokens(tokens)
    positions = [text.index("j") - 5, text.index("j"), text.index("w") - 5, text.index("w"), len(tokens) - 1]
    expected = tiny.create_model("llama")(torch.tensor([tokens]), output_hidden_states=True).hidden_states[2][
        0, positions
    ]
    engine.model_runner.memory_budget.max_pass_tokens = 16
    with capture_steps([run], engine, [2]) as steps:
        np.testing.assert_allclose(steps.store.read_block(0), expected.detach(), atol=1e-4)
        assert steps.token_steps.tolist() == [0, 0, 1, 1, 2] and steps.run_token_counts.tolist() == [len(tokens)]


def test_run_longer_than_the_context_is_excluded_and_not_truncated(engine):
    runs = [create_run("long", ["short", "x" * 3000]), create_run("fine", ["short"])]
    with capture_steps(runs, engine) as steps:
        assert steps.task_ids.tolist() == ["fine"] and steps.exclusions[0].startswith("long: its 3,0")
    with capture_steps(runs, engine, first_tokens=100) as steps:
        assert steps.task_ids.tolist() == ["long", "fine"]


def test_a_template_that_rewrites_turns_is_an_error(engine):
    engine.chat.tokenizer.chat_template = "{{ messages | length }}" + tiny.CHAT_TEMPLATE
    with (
        pytest.raises(InputError, match="rewrites earlier turns"),
        capture_steps([create_run("t", ["a", "b"])], engine),
    ):
        pass


def test_logistic_solver_matches_scikit_learn():
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(600, 12)) @ rng.normal(size=(12, 12)) + 50).astype(np.float32)
    labels = (features[:, :3] - 50 + rng.normal(size=(600, 3)) > [0, 5, -2]).astype(np.float32)
    labels[::4, 2] = np.nan
    weights = fit_logistic(lambda: [(features[part], labels[part]) for part in (slice(250), slice(250, None))])
    scaled = (features - features.mean(0)) / features.std(0)
    for column, target in enumerate(labels.T):
        known = ~np.isnan(target)
        reference = LogisticRegression(alpha=L2_PENALTY * known.sum(), tol=1e-8).fit(scaled[known], target[known])
        np.testing.assert_allclose(
            features @ weights[:-1, column] + weights[-1, column], reference.decision_function(scaled), atol=0.03
        )


@contextmanager
def create_planted_steps(encodes_future, count=140, length=12):
    """Labels flip at random. Layer 2 encodes the current label and, with `encodes_future`, the next three."""
    rng = np.random.default_rng(0)
    labels = (rng.random((count, length)) < np.r_[0.5, [0.2] * (length - 1)]).cumsum(1) % 2
    runs = [create_run(n, ["a"] * length, target, bool(target[-1])) for n, target in enumerate(labels)]
    states = rng.normal(size=(count, length, 2, 6)).astype(np.float32)
    for ahead in range(1 + 3 * encodes_future):
        states[:, : length - ahead, 1, ahead] += 6 * labels[:, ahead:]
    run, step_indexes = np.divmod(np.arange(count * length), length)
    with ActivationStore(len(run)) as store:
        for row, item in enumerate(states.reshape(-1, 2, 6)):
            store.write_row(row, item)
        prompts, tokens = rng.normal(size=(count, 2, 6)).astype(np.float32), np.full(count, length)
        yield StepActivations(
            runs, (1, 2), store, run, step_indexes, length - 1 - step_indexes, np.arange(len(run)), prompts, tokens, []
        )


@pytest.mark.parametrize("encodes_future", [True, False])
def test_horizon_is_reported_only_if_activations_encode_future_labels(encodes_future):
    with create_planted_steps(encodes_future) as steps:
        report = build_horizon_report([steps, steps], 50, 0, {})
    assert ("It has a horizon" if encodes_future else "It has no horizon") in report.findings[1]
    assert "'parses' is not scored" in report.findings[0]
    held_out, transferred = (row for row in report.data["horizon"] if (row["property"], row["k"]) == ("correct", 2))
    assert held_out["layer"] == 2 and held_out["probe"].value > 0.6 and held_out["probe"] == transferred["probe"]
    assert (held_out["where it changes"].value > 0.9) == encodes_future


def test_stopping_saves_the_remaining_tokens_of_unresolved_runs():
    with create_planted_steps(False) as steps:
        threshold, (probe, limit) = calibrate_stop_rules(
            steps, steps.get_labels("resolved"), StepSplit.from_steps(steps, 0), 0.2
        )
        assert calibrate_stop_rules(steps, steps.get_labels("resolved"), StepSplit.from_steps(steps, 0), 0.05) == (
            None,
            [],
        )
    unresolved_fraction = 1 - probe["good ones"] / probe["test runs"]
    assert threshold == 1 and probe["good runs lost"] == limit["good runs lost"] == limit["tokens saved"] == 0
    assert probe["tokens saved"] == pytest.approx(unresolved_fraction * 11 / 12) and limit["threshold"] == 12


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_activations_traced_during_decoding_match_transformers(name, tmp_path):
    decoder = Decoder(Engine(tiny.save_model(tmp_path, name), device="cpu").model_runner, ())
    for _, row in decoder.run_requests([DecodeRequest((5, 6, n), 4, trace_layers=(1, 2)[: n - 6]) for n in (7, 8)]):
        tokens = torch.tensor([[*row.request.prompt, *row.tokens[:-1]]])
        expected = tiny.create_model(name)(tokens, output_hidden_states=True).hidden_states[
            row.request.trace_layers[-1]
        ]
        np.testing.assert_allclose(np.array(row.trace)[:, -1], expected[0, 3:].detach(), atol=1e-4)


def test_probe_fitted_by_the_cli_stops_a_live_run(
    tiny_model_directory, tmp_path, create_mini_swe_agent, capsys, monkeypatch
):
    runs = [create_run(n, ["fine " * 4 if n % 3 else "WRONG" * 4] * 3, [n % 3] * 3, bool(n % 3)) for n in range(120)]
    write_rows(file := tmp_path / "runs.jsonl", [run.to_row() for run in runs])
    write_rows(single_run := tmp_path / "one.jsonl", [runs[0].to_row()])
    probe, page = tmp_path / "agent.probe", tmp_path / "timeline.html"
    for command in (
        ["agent", "fit", file, "--model", tiny_model_directory, "--loss", 0.2, "-o", probe],
        ["agent", "watch", single_run, "--probe", probe, "--html", page],
        ["study", "horizon", file, "--model", tiny_model_directory, "-o", tmp_path / "study"],
    ):
        with pytest.raises(SystemExit, match="0"):
            main(list(map(str, command)))
    monitor = Monitor.load(probe)
    assert list(monitor.card.layers) == ["correct", "resolved"] and "stopped 1 of 1" in page.read_text()
    assert "step limit" in capsys.readouterr().out

    from latentcode.agents.live import Watched, _get_shared_backend
    from latentcode.agents.recording import Sandboxed

    monitor.card.threshold = 1e6
    monitor.save(probe)
    (tmp_path / "empty").mkdir()
    pass_sizes = []
    settings = {"model_name": tiny_model_directory, "probe": str(probe), "max_tokens": 12}
    for stop, status, turns in ((False, "LimitsExceeded", 2), (True, "StoppedByProbe", 1)):
        agent = create_mini_swe_agent(
            Watched(**settings, stop=stop), Sandboxed(cwd=str(tmp_path / "empty")), step_limit=2
        )
        with (
            _get_shared_backend(tiny_model_directory, None, None)
            .engine.model_runner.architecture.blocks[0]
            .register_forward_pre_hook(lambda _, inputs: pass_sizes.append(inputs[0].shape[1]))
        ):
            assert agent.run("A long task. " * 20)["exit_status"] == status
        predictions = [item["extra"]["latentcode"] for item in agent.messages if item["role"] == "assistant"]
        assert len(predictions) == turns and 0 <= predictions[0]["correct"] <= 1
    assert sum(count > 200 for count in pass_sizes) == 1  # the task is prefilled once, not in every turn


def test_live_prediction_matches_that_of_the_finished_run(
    engine, tiny_model_directory, create_mini_swe_agent, tmp_path, monkeypatch
):
    from latentcode.agents.live import Watched

    fit_monitor([create_run(n, ["ab"[n % 2] * 9], resolved=bool(n % 2)) for n in range(30)], engine).save(
        tmp_path / "p"
    )
    scripted_tokens = iter(engine.chat.tokenizer.encode("defghijklm", add_special_tokens=False))
    monkeypatch.setattr("latentcode.engine.batch_sampling.sample_tokens", lambda *_: [next(scripted_tokens)])
    model = Watched(model_name=tiny_model_directory, probe=str(tmp_path / "p"), opening="abc", action_regex="(m)")
    reply = model.query([{"role": "user", "content": "Go on."}])
    [finished] = Monitor.load(tmp_path / "p").watch([create_run("new", [reply["content"]])], engine)
    assert reply["extra"]["latentcode"]["resolved"] == pytest.approx(finished["resolved"], abs=1e-4)
