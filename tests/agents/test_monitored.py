"""The `Monitored` plug-in, run with the real mini-swe-agent around its scripted models."""

import json
import re
from pathlib import Path

import pytest
import yaml
from scripted_runs import build_runs, save_signal_monitor

from latentcode.agents import RunMonitor, RunTracker, fit_run_monitor
from latentcode.agents.formats import parse_run
from latentcode.errors import InputError

MODELS = "minisweagent.models.test_models."
COMMANDS = [*(f"echo {n}; test {n % 3} = 0" for n in range(9)), "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]


@pytest.fixture
def create_agent(create_mini_swe_agent, tmp_path):
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models import get_model

    page = (Path(__file__).parents[2] / "docs/run-monitor.md").read_text()
    documented = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])["model"]

    def create_agent(threshold=1e9, agent_settings=None, **settings):
        defaults = {"monitor": str(save_signal_monitor(tmp_path / "monitor", threshold)), "inner": "deterministic"}
        model = get_model(config=documented | defaults | {"outputs": build_outputs("Model")} | settings)
        return create_mini_swe_agent(model, LocalEnvironment(cwd=str(tmp_path)), cost_limit=0, **agent_settings or {})

    return create_agent


def build_outputs(kind):
    from minisweagent.models import test_models

    outputs = []
    for index, command in enumerate(COMMANDS):
        actions = [{"command": command, "tool_call_id": str(index)}]
        call = {"id": str(index), "function": {"name": "bash", "arguments": json.dumps({"command": command})}}
        outputs.append(
            {
                "Model": test_models.make_output("Next.", actions),
                "ToolcallModel": test_models.make_toolcall_output(None, [call], actions),
                "ResponseAPIToolcallModel": test_models.make_response_api_output("Next.", actions),
            }[kind]
        )
    return outputs


def assert_live_scores_match_imported(agent, monitor_path, engine=None):
    trajectory = json.loads(json.dumps(agent.serialize(), default=str))
    imported = RunMonitor.load(monitor_path).score_runs([parse_run(trajectory, "task")], engine)[:-1]
    live = trajectory["info"]["latentcode_monitor"]["steps"]
    assert len(live) == len(COMMANDS) - 1
    assert [row["score"] for row in live] == pytest.approx([row["score"] for row in imported], abs=1e-4)


@pytest.mark.parametrize("kind", ["Model", "ToolcallModel", "ResponseAPIToolcallModel"])
def test_live_scores_match_the_imported_run(create_agent, tmp_path, kind):
    agent = create_agent(inner=f"{MODELS}Deterministic{kind}", outputs=build_outputs(kind))
    assert agent.run("Finish.")["exit_status"] == "Submitted" and agent.cost == len(COMMANDS)
    assert agent.messages[4]["extra"]["latentcode_monitor"]["step"] == 1
    assert_live_scores_match_imported(agent, tmp_path / "monitor")


@pytest.mark.parametrize("context_class", ["compact", "truncate"])
def test_scores_continue_across_format_errors_and_compaction(create_agent, tmp_path, context_class):
    from minisweagent.exceptions import FormatError

    outputs = build_outputs("Model")
    for output in outputs[3::3]:
        output["extra"]["response"] = {"usage": {"total_tokens": 100}}
    agent = create_agent(
        outputs=outputs, context_window=100, agent_settings={"context": {"context_class": context_class}}
    )
    error = {"role": "user", "content": "Retry.", "extra": {"interrupt_type": "FormatError", "model_response": "bad"}}
    query = agent.model._inner.query

    def query_with_errors(messages):
        if (reply := query(messages))["extra"]["actions"][0]["command"] in (COMMANDS[0], COMMANDS[4]):
            raise FormatError(dict(error))
        return reply

    agent.model._inner.query = query_with_errors
    assert agent.run("Finish.")["exit_status"] == "Submitted" and agent.context.start > 2
    assert_live_scores_match_imported(agent, tmp_path / "monitor")


def test_probe_reads_live_windows_without_caching_them(create_agent, engine, tmp_path, monkeypatch):
    fit_run_monitor(build_runs(30), engine).save(path := tmp_path / "probed.monitor")
    monkeypatch.setenv("LATENTCODE_CACHE", str(tmp_path / "cache"))
    agent = create_agent(monitor=str(path), stop=False, probe_device="cpu")
    agent.run("Finish.")
    assert not list((tmp_path / "cache").glob("activations*"))
    assert_live_scores_match_imported(agent, path, agent.model._engine)


@pytest.mark.parametrize(("stop", "status", "cost"), [(True, "StoppedByMonitor", 1), (False, "Submitted", 10)])
def test_run_above_the_threshold_ends_before_its_next_request_only_with_stop(create_agent, stop, status, cost):
    agent = create_agent(threshold=-1e9, stop=stop)
    assert agent.run("Finish.")["exit_status"] == status and agent.cost == cost
    assert agent.serialize()["info"]["latentcode_monitor"]["steps"][0]["stop"]


def test_second_run_of_one_model_starts_from_step_one(create_agent):
    agent = create_agent(outputs=build_outputs("Model") * 2)
    first, second = (agent.run("Finish.") and agent.serialize()["info"]["latentcode_monitor"] for _ in range(2))
    assert first == second and len(second["steps"]) == len(COMMANDS) - 1


def test_run_continues_if_the_monitor_fails(create_agent, monkeypatch, caplog):
    def raise_error(*_):
        raise InputError("A message is malformed.")

    monkeypatch.setattr(RunTracker, "add_step", raise_error)
    assert create_agent(threshold=-1e9).run("Finish.")["exit_status"] == "Submitted"
    assert caplog.text.count("continues without the monitor") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"threshold": None}, "agent calibrate"), ({"stop": "false"}, "true or false"), ({"monitor": "x"}, "no such run")],
)
def test_bad_settings_are_refused_before_the_run(create_agent, settings, message):
    with pytest.raises(InputError, match=message):
        create_agent(**settings)
