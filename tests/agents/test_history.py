"""Each step keeps its reply and the history that the model saw, in every log format."""

import json

import numpy as np
import pytest
import tiny

from latentcode import InputError, write_rows
from latentcode.agents import import_runs, load_runs
from latentcode.agents.activations import capture_steps
from latentcode.agents.formats import parse_run
from latentcode.cli import main

CALL = {"type": "function_call", "call_id": "c1", "name": "bash", "arguments": '{"command": "ls"}'}
OUTPUT_ITEMS = [
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "why"}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
    CALL,
]


def make_user(text, **extra):
    return {"role": "user", "content": text, "extra": extra}


def make_reply(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def make_run(*entries):
    return parse_run({"messages": [make_user("task"), *entries]}, "task")


def get_histories(run):
    return [[run.messages[index].text for index in step.get_history()] for step in run.steps]


def write_atif(path, steps, continuation=None):
    """A step is a dict, or its text: upper case for the agent, and with a trailing * for copied context."""
    rows = [
        step
        if isinstance(step, dict)
        else {"source": "agent" if step.isupper() else "user", "message": step[0], "is_copied_context": "*" in step}
        for step in steps
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps({"schema_version": "ATIF-v1.7", "continued_trajectory_ref": continuation, "steps": rows})
    )


@pytest.fixture
def compacted_run():
    return make_run(
        make_reply("first reply"),
        make_user("x" * 1500),
        make_reply("second reply"),
        make_user("summary", compaction={"replaced_messages": [1, 4]}),
        make_reply("third reply"),
        make_user("y" * 1500),
        make_reply("fourth reply"),
    )


@pytest.mark.parametrize("entries", [[{"object": "response", "output": OUTPUT_ITEMS}], OUTPUT_ITEMS])
def test_responses_output_items_form_one_step(entries):
    run = make_run(*entries, {"type": "function_call_output", "call_id": "c1", "output": "a.py"})
    _, reply, observation = run.messages
    assert [step.actions for step in run.steps] == [['bash {"command": "ls"}']]
    assert (reply.text, reply.reasoning_content, reply.tool_calls[0].id) == ("a", "why", "c1")
    assert (observation.role, observation.tool_call_id, observation.text) == ("tool", "c1", "a.py")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "why", "thinking_blocks": [{"type": "thinking", "thinking": "why"}]},
        {"reasoning": "why"},
        {"thinking_blocks": [{"type": "thinking", "thinking": "why"}, {"type": "redacted_thinking", "data": "x"}]},
        {"provider_specific_fields": {"reasoning_details": [{"type": "reasoning.text", "text": "why"}]}},
        {"content": [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "a"}]},
    ],
)
def test_reasoning_is_kept_once_whichever_field_holds_it(fields):
    reply = make_run(make_reply("a", **fields)).messages[1]
    assert (reply.text, reply.reasoning_content) == ("a", "why")


@pytest.mark.parametrize(
    ("extra", "expected_content"),
    [
        ({"model_response": "a"}, "a"),
        ({"response": {"choices": [{"message": {"content": "a", "tool_calls": None}}]}}, "a"),
        ({"response": {"output": OUTPUT_ITEMS}}, "a"),
        ({"response": "a repr"}, None),
    ],
)
def test_malformed_reply_is_a_step_that_later_steps_do_not_see(extra, expected_content):
    run = make_run(make_user("error", interrupt_type="FormatError", **extra), make_reply("b"))
    assert run.messages[run.steps[0].message].content == expected_content and not run.steps[0].actions
    assert get_histories(run) == [["task"], ["task", "error"]]


def test_malformed_reply_is_not_repeated_when_the_log_keeps_it():
    run = make_run(make_reply("a"), make_user("error", interrupt_type="FormatError", model_response="a"))
    assert len(run.steps) == 1


def test_malformed_reply_without_text_is_not_probed(engine):
    with capture_steps([make_run(make_user("error", interrupt_type="FormatError"), make_reply("b"))], engine) as steps:
        assert steps.step_indexes.tolist() == [1]


def test_compacted_steps_have_the_activations_of_the_compacted_history(compacted_run, engine):
    suffix_run = make_run(*(message.to_dict() for message in compacted_run.messages[4:]))
    with capture_steps([compacted_run, suffix_run], engine, [2]) as steps:
        assert steps.step_indexes.tolist() == [0, 1, 2, 3, 0, 1] and steps.run_token_counts[0] > engine.context_length
        assert steps.remaining_tokens[2:4].tolist() == steps.remaining_tokens[4:].tolist()
        states = steps.store.read_block(0)
        compacted, expected = (states[np.isin(steps.token_steps, rows)] for rows in ((2, 3), (4, 5)))
        np.testing.assert_allclose(compacted, expected, atol=1e-4)


def test_first_tokens_counts_compacted_tokens(compacted_run, engine):
    with capture_steps([compacted_run], engine, first_tokens=2000) as steps:
        assert steps.step_indexes.tolist() == [0, 1, 2]


@pytest.mark.parametrize(("condition", "is_read"), [("true", True), ("loop.last", False)])
def test_reasoning_is_read_unless_the_template_drops_it_from_earlier_turns(engine, condition, is_read, caplog):
    content = f"{{{{ m.reasoning_content if {condition} }}}}{{{{ m.content }}}}"
    engine.chat.tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("{{ m.content }}", content)
    with capture_steps(
        [make_run(make_reply("a", reasoning="r" * 50), make_user("b"), make_reply("c"))], engine
    ) as steps:
        assert (len(steps.token_steps) > 10) == is_read
    assert ("without its reasoning" in caplog.text) != is_read


def test_context_survives_saving_and_is_validated(compacted_run, tmp_path):
    write_rows(path := tmp_path / "runs.jsonl", [row := compacted_run.to_row()])
    assert load_runs(path) == [compacted_run]
    row["steps"][0]["context"] = [[0, 99]]
    write_rows(path, [row])
    with pytest.raises(InputError, match="context"):
        load_runs(path)


def test_atif_continuations_join_their_parent(tmp_path):
    directory = tmp_path / "fix__Ab12Cd3/agent"
    handoff = {"subagent_trajectory_ref": [{"trajectory_path": "summary.json"}]}
    system_step = {"source": "system", "message": "h", "observation": {"results": [handoff]}}
    write_atif(directory / "trajectory.json", ["t", "A", "u", "B", system_step], "trajectory.cont-1.json")
    write_atif(directory / "trajectory.cont-1.json", ["t*", "B*", "Q*", "s*", "C"], "trajectory.cont-2.json")
    write_atif(directory / "trajectory.cont-2.json", ["v", "D"])
    write_atif(directory / "summary.json", ["t*", "S"])
    for path in (tmp_path, directory / "trajectory.json"):
        imported = import_runs(path)
        [run] = imported.runs
        assert run.task_id == "fix" and not imported.problems
        assert "".join(message.text for message in run.messages) == "tAuBhQsCvD"
        assert ["".join(history) for history in get_histories(run)] == ["t", "tAu", "tBQs", "tBQsCv"]
    write_rows(tmp_path / "runs.jsonl", [run.to_row()])
    assert load_runs(tmp_path / "runs.jsonl") == [run]


@pytest.mark.parametrize(("output_name", "exit_status"), [("runs.jsonl", 0), ("next.json", 2)])
def test_import_command_writes_its_output_unless_it_is_a_continuation(tmp_path, output_name, exit_status):
    write_atif(tmp_path / "first.json", ["t", "A"], "next.json")
    write_atif(continuation := tmp_path / "next.json", ["u", "B"])
    expected = continuation.read_text()
    with pytest.raises(SystemExit) as exit_info:
        main(["agent", "import", str(tmp_path / "first.json"), "-o", str(tmp_path / output_name)])
    assert exit_info.value.code == exit_status and continuation.read_text() == expected
    assert (tmp_path / "runs.jsonl").exists() == (exit_status == 0)


def test_atif_replace_boundary_resets_the_history(tmp_path):
    boundary = {"source": "system", "extra": {"context_management": {"boundary": "replace"}}}
    write_atif(tmp_path / "a.json", ["t", "A", boundary | {"observation": {"results": [{"content": "s"}]}}, "B"])
    assert get_histories(import_runs(tmp_path).runs[0]) == [["t"], ["s"]]


@pytest.mark.parametrize(
    ("reference", "run_count", "problem"),
    [("missing.json", 1, "not a file in"), ("../outside.json", 1, "not a file in"), ("a.json", 0, "cycle")],
)
def test_bad_atif_continuation_is_reported(tmp_path, reference, run_count, problem):
    write_atif(tmp_path / "outside.json", ["B"])
    write_atif(tmp_path / "runs/a.json", ["t", "A"], reference)
    imported = import_runs(tmp_path / "runs")
    assert [len(run.steps) for run in imported.runs] == [1] * run_count and problem in imported.problems[0]
