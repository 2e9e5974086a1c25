import json
import time

import numpy as np
import pytest
from scripted_runs import PROMPT, build_runs, build_step

from latentcode.agents.formats import parse_run
from latentcode.agents.stopping.events import EventDetector
from latentcode.agents.stopping.features import RunFeatures
from latentcode.agents.stopping.signals import SIGNALS
from latentcode.agents.stopping.turns import Turn
from latentcode.agents.stopping.windows import WINDOW_TOKENS, capture_windows, format_turn_window

TRACEBACK = "Traceback (most recent call last):\nKeyError: 'name'"


def detect_last_events(*steps):
    detector = EventDetector()
    for command, output in steps:
        events = detector.detect_events(Turn("", (command,) if command else (), output, 0, 0))
    return {name for name, occurred in events.items() if occurred}


def format_call(name, **arguments):
    return f"{name} {json.dumps(arguments)}"


@pytest.mark.parametrize(
    ("command", "output", "expected"),
    [
        ("", "Format error.", {"no_action"}),
        ("cat src/app.py", "", {"read", "repeated_command"}),
        ("grep -n Error src/app.py", "ValueError: in a docstring", {"read"}),
        ("sed -i 's/a/b/' /repo/src/app.py", "", {"edit"}),
        ("cat <<'EOF' > src/app.py\npass\nEOF", "", {"edit"}),
        ("cat > check.py <<EOF\n# see src/app.py\nEOF", "", {"scratch_write"}),
        ("python - <<EOF\nopen('src/app.py', 'w').write('')\nEOF", "", {"edit"}),
        ("cat > check.py <<EOF\npass\nEOF\npython check.py", "", {"scratch_write", "test_passed"}),
        ("git checkout src/app.py", "", {"revert"}),
        ("pytest -q", "3 passed, 0 failed", {"test_passed"}),
        ("cargo test", "test result: FAILED. 1 failed", {"test_failed"}),
        ("python check.py", TRACEBACK, {"error", "test_failed"}),
        ("make", '{"returncode": 2, "output": ""}', {"error"}),
        (format_call("bash", command=["bash", "-lc", "pytest -q"]), "Exit code: 1", {"error", "test_failed"}),
        (format_call("editor", command="str_replace", path="src/app.py", old_str="a"), "", {"edit"}),
        (format_call("Read", file_path="src/other.py"), "", {"read"}),
        ("bash {not json}", "", set()),
    ],
)
def test_events_are_detected_after_a_file_was_read(command, output, expected):
    assert detect_last_events(("cat src/app.py", ""), (command, output)) == expected


def test_error_is_repeated_only_if_its_message_is():
    first = ("python a.py", TRACEBACK)
    assert "repeated_error" in detect_last_events(first, ("python b.py", TRACEBACK))
    assert "repeated_error" not in detect_last_events(first, ("python b.py", TRACEBACK.replace("name", "age")))


def test_change_to_a_scratch_file_is_not_an_edit():
    steps = [("echo 1 > check.py", ""), ("cat check.py", ""), ("sed -i s/1/2/ check.py", "")]
    assert detect_last_events(*steps) == {"scratch_write"}


def test_signals_and_windows_do_not_depend_on_later_steps():
    [run] = build_runs(1)
    prefix = run.model_copy(update={"steps": run.steps[:5], "messages": run.messages[: run.steps[5].message]})
    whole, start = RunFeatures.from_run(run), RunFeatures.from_run(prefix)
    assert start.signals.shape == (5, len(SIGNALS)) and np.array_equal(start.signals, whole.signals[:5])
    assert start.windows == whole.windows[:2] and start.window_indexes.tolist() == [0, 0, 0, 1, 1]


def test_costs_follow_compaction_and_exclude_the_last_output():
    def build_message(role, length, **fields):
        return {"role": role, "content": "x" * length, **fields}

    summary = build_message("user", 5, extra={"compaction": {"replaced_messages": [1, 3]}})
    messages = [build_message("user", 10), build_message("assistant", 20, reasoning_content="yy")]
    messages += [build_message("user", 100), summary, build_message("assistant", 30), build_message("user", 999)]
    features = RunFeatures.from_run(parse_run({"messages": messages}, "task"))
    assert features.cumulative_costs["transcript"].tolist() == [137, 167]
    assert features.cumulative_costs["context"].tolist() == [32, 32 + 10 + 5 + 30]


@pytest.mark.parametrize("text", ["a" * 10**6, "open(" * 10**5, "> " * 10**6, "```" * 10**5], ids=range(4))
def test_huge_step_is_scanned_in_bounded_time(text):
    run = parse_run({"messages": PROMPT + build_step(text, text) * 4}, "task")
    start_time = time.process_time()
    features = RunFeatures.from_run(run)
    assert time.process_time() - start_time < 1 and np.isfinite(features.signals).all()
    assert len(features.windows[1]) < 600


def test_window_shows_the_command_of_a_reply_without_text():
    turns = [
        Turn("THOUGHT: It fails.\n```bash\nls\n```", ("ls",), "", 0, 0),
        Turn("", ("pwd",), "<output>/</output>", 0, 0),
    ]
    assert format_turn_window(turns) == "Agent: It fails.\nAgent: pwd\nOutput: /"


def test_window_is_cut_at_its_token_limit_and_may_hold_a_lone_surrogate(engine):
    text = "Task: \ud800 " + "a b " * WINDOW_TOKENS
    short, long = capture_windows([text, text + "c" * 5000], engine, 1)
    assert np.array_equal(short, long)
