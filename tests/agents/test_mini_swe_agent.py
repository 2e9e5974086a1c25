"""The documented mini-swe-agent configurations, run with the real library."""

import json
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import tiny
import yaml

from latentcode.agents import fit_monitor
from latentcode.agents.formats import parse_run


def load_documented_model(marker):
    blocks = re.findall(r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/agents.md").read_text(), re.DOTALL)
    return yaml.safe_load(next(block for block in blocks if marker in block))["model"]


def run_agent(create_mini_swe_agent, model_config, directory, **settings):
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models import get_model

    agent = create_mini_swe_agent(get_model(config=model_config), LocalEnvironment(cwd=str(directory)), **settings)
    agent.run("Finish.")
    return agent


@pytest.fixture
def watched_config(engine, tiny_model_directory, tmp_path):
    logs = [[{"role": "user", "content": "Go."}, {"role": "assistant", "content": text * 9}] for text in "ab" * 15]
    runs = [parse_run({"messages": log, "resolved": bool(index % 2)}, str(index)) for index, log in enumerate(logs)]
    fit_monitor(runs, engine).save(tmp_path / "agent.probe")
    overrides = {"model_name": tiny_model_directory, "probe": str(tmp_path / "agent.probe"), "max_tokens": 8}
    return load_documented_model("Watched") | overrides


def test_watched_model_compacts_and_keeps_its_running_score(create_mini_swe_agent, watched_config, tmp_path):
    config = watched_config | {"context_window": 150, "opening": "true", "action_regex": "^(true)..."}
    agent = run_agent(create_mini_swe_agent, config, tmp_path, step_limit=8, context={"prompt_template": "Summarize."})
    run = parse_run(agent.serialize(), "task")
    summaries = [entry["extra"]["compaction"] for entry in agent.messages if "compaction" in entry.get("extra", {})]
    assert summaries and not summaries[0]["response"]["content"].startswith("true")
    assert len(agent.model._logits) == len(run.steps) == agent.n_calls - len(summaries)
    assert agent.model._dropped_token_count > 0 and run.steps[-1].context


def test_watched_model_renders_the_bundled_format_error_template(create_mini_swe_agent, watched_config, tmp_path):
    from minisweagent.config import get_config_from_spec

    agent = run_agent(
        create_mini_swe_agent,
        get_config_from_spec("mini_textbased.yaml")["model"] | watched_config,
        tmp_path,
        step_limit=1,
    )
    assert agent.messages[3]["role"] == "user" and not re.search("{{|{%", agent.messages[3]["content"])


@pytest.mark.parametrize("context_class", ["compact", "truncate"])
def test_imported_history_is_what_the_agent_sent(create_mini_swe_agent, tmp_path, context_class):
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.exceptions import FormatError
    from minisweagent.models.test_models import DeterministicModel, make_output

    sent_histories = []

    class ReportingModel(DeterministicModel):
        def query(self, messages):
            sent_histories.append([message["content"] for message in messages])
            if len(sent_histories) % 5 == 0:
                extra = {"interrupt_type": "FormatError", "model_response": "malformed"}
                raise FormatError({"role": "user", "content": "Retry.", "extra": extra})
            reply = make_output(f"Turn {len(sent_histories)}.", [{"command": "true"}], cost=0)
            reply["extra"]["response"] = {"usage": {"total_tokens": 20 * len(messages)}}
            return reply

    model = ReportingModel(outputs=[], context_window=200, query_text_output="Summary.")
    agent = create_mini_swe_agent(
        model, LocalEnvironment(cwd=str(tmp_path)), step_limit=20, context={"context_class": context_class}
    )
    agent.run("Finish.")
    run = parse_run(json.loads(json.dumps(agent.serialize())), "task")
    assert [[run.messages[index].text for index in step.get_history()] for step in run.steps] == sent_histories
    assert max(map(len, sent_histories)) < 12


def test_served_model_answers_compaction_requests(
    create_mini_swe_agent, tiny_model_directory, tiny_probe, tmp_path, monkeypatch
):
    from latentcode.server.app import build_app, create_server
    from latentcode.server.middleware import AccessPolicy
    from latentcode.server.service import Service

    monkeypatch.setenv("MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT", "1")
    model_directory = shutil.copytree(tiny_model_directory, tmp_path / "tiny")
    (model_directory / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE + "{% if tools %}<tool_call>{% endif %}")
    policy = AccessPolicy()
    listener, server = (
        policy.create_listener(0),
        create_server(build_app(Service.load(str(model_directory), probe=tiny_probe), policy)),
    )
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    try:
        from minisweagent.environments.local import LocalEnvironment
        from minisweagent.models import get_model

        config = load_documented_model("api_base") | {"model_name": "openai/tiny"}
        config["model_kwargs"] |= {"api_base": policy.format_url(listener), "max_tokens": 8, "temperature": 0}
        agent = create_mini_swe_agent(get_model(config=config), LocalEnvironment(cwd=str(tmp_path)), step_limit=1)
        assert agent.run("Finish.")["exit_status"] == "LimitsExceeded"
        # A random model calls no tool, so the turn that fills the context is supplied here.
        assert agent.messages[2]["extra"]["response"]["usage"]["total_tokens"] > 0
        usage = {"usage": {"total_tokens": config["context_window"]}}
        agent.messages[2:] = [{"role": "assistant", "content": "Done.", "extra": {"response": usage}}]
        assert "compaction" in agent.context(agent)[-1]["extra"]
    finally:
        server.should_exit = True
        thread.join()


def test_plugins_do_not_import_litellm(create_mini_swe_agent):
    # A None entry makes an import raise, so a regression cannot send litellm's request.
    code = "import sys; sys.modules['litellm'] = None; from latentcode.agents import live, monitored, recording"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
