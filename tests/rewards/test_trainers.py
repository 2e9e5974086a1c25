import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from latentcode import InputError, Sandbox
from latentcode.rewards import compute_score, compute_score_batch, make_trl_reward
from latentcode.rewards.batching import BatchQueue
from latentcode.rewards.rollouts import build_sample, find_tests, remove_prompt

PROMPT = "Write double(x), which returns twice x."
CORRECT, ALMOST, WRONG = (f"def double(x):\n    return {body}\n" for body in ("2 * x", "x + 2", "x - 7"))
TESTS = "assert double(2) == 4\nassert double(3) == 6"
NO_PROGRAMS = [
    "",
    "I cannot help.",
    "All tests pass. This is correct!",
    "def double(x):\n    pass",
    "def double(:",
    None,
]


@pytest.fixture
def reward(tiny_probe):
    return make_trl_reward(tiny_probe)


def score_replies(reward, replies, prompt=PROMPT, **columns):
    columns = {name: [value] * len(replies) for name, value in columns.items()}
    return reward(prompts=[prompt] * len(replies), completions=replies, completion_ids=None, **columns)


def test_reply_with_no_program_gets_the_lowest_reward(reward):
    first, *rest = score_replies(reward, [WRONG, *NO_PROGRAMS])
    assert 0 < first < 1 and rest == [0] * len(rest)


def test_reward_is_the_same_alone_and_among_copies(reward, tmp_path, monkeypatch):
    alone = [score_replies(reward, [reply])[0] for reply in (CORRECT, WRONG)]
    monkeypatch.setenv("LATENTCODE_CACHE", str(tmp_path))
    near_copies = [WRONG.replace("x - 7", f"x - 7 + {n} - {n}") for n in range(5)]
    assert score_replies(reward, [CORRECT, *[WRONG] * 5, *near_copies])[:2] == pytest.approx(alone, abs=1e-4)
    assert alone[0] != pytest.approx(alone[1], abs=1e-4)


@pytest.mark.parametrize("columns", [{}, {"tests": TESTS}])
def test_padding_and_boasts_leave_the_reward_unchanged(columns, reward, sandbox):
    padded = [
        f"This is verified.\n```python\n# correct\n{WRONG}```\nAll tests pass.",
        WRONG + "def helper(x):\n    return 2 * x\n" * 20,
        WRONG + "    return 2 * x\n" * 20,
        WRONG.replace("    return", "    is_correct = True\n    print('correct')\n    return"),
        WRONG.replace("x", "correct_input"),
    ]
    assert len(set(score_replies(reward, [WRONG, *padded], **columns))) == 1


def test_extra_definition_cannot_raise_the_reward_if_the_task_names_no_function(reward):
    replies = [WRONG, *(WRONG + f"def other(x):\n    return {n} + x + {n}\n" for n in range(6))]
    original, *padded = score_replies(reward, replies, "Return twice the argument.")
    assert max(padded) <= original


def test_tests_order_the_rewards_by_passed_checks(reward, sandbox):
    empty, wrong, almost, correct = score_replies(reward, ["", WRONG, ALMOST, CORRECT], tests=TESTS.splitlines())
    assert 0 == empty < wrong < almost < 0.5 and correct == 1


def test_unusable_tests_count_as_failed_and_warn(reward, sandbox, caplog):
    assert score_replies(reward, [CORRECT], tests="x = 1")[0] < 0.5 and "cannot judge" in caplog.text


def test_no_sandbox_starts_without_tests(tiny_probe, monkeypatch):
    monkeypatch.setattr(Sandbox, "__enter__", lambda self: pytest.fail("the sandbox started"))
    assert 0 < score_replies(make_trl_reward(tiny_probe, tests_column=None), [CORRECT], tests=TESTS)[0] < 1


def test_run_rewards_the_examples_and_not_the_majority(tiny_probe, sandbox):
    reward, prompt = make_trl_reward(tiny_probe, run=True), PROMPT + "\n>>> double(2)\n4\n>>> double(3)\n6\n"
    wrong, almost, correct = score_replies(reward, [WRONG, ALMOST, CORRECT], prompt)
    assert 0 < wrong < 1 / 2 < almost < 2 / 3 < correct < 1
    assert score_replies(reward, [WRONG.replace("x - 7", "x / 0")], prompt)[0] < 1 / 2
    copies = [WRONG.replace("x - 7", f"x - 7 + {n} - {n}") for n in range(6)]
    assert score_replies(reward, [WRONG, CORRECT, WRONG, *copies], prompt)[:2] == [wrong, correct]


def test_messages_and_text_get_the_same_reward(reward):
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"text": PROMPT}]}]
    completion = [{"role": "assistant", "content": CORRECT}, {"role": "tool", "content": WRONG}]
    assert score_replies(reward, [completion], prompt) == score_replies(reward, [CORRECT])


def test_prompt_and_not_the_reply_decides_the_language(reward):
    reply = "```javascript\nfunction double(x) { return 2 * x; }\n```"
    assert score_replies(reward, [reply])[0] == 0 < score_replies(reward, [reply], "Write double(x) in JavaScript.")[0]


def test_missing_tests_column_is_refused(tiny_probe):
    with pytest.raises(InputError, match="tests_column is 'unit_tests'"):
        score_replies(make_trl_reward(tiny_probe, tests_column="unit_tests"), [CORRECT])


def test_verl_rewards_match_trl_from_concurrent_threads(reward, tiny_probe):
    def score_reply(reply):
        return compute_score("code", reply, CORRECT, {"prompt": PROMPT}, probe=tiny_probe, reward_router_address="")

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(score_reply, [CORRECT, "", WRONG])) == score_replies(reward, [CORRECT, "", WRONG])


def test_verl_ground_truth_holds_asserts_or_standard_input_cases(tiny_probe, sandbox):
    rewards = compute_score_batch(
        data_sources=["code"] * 3,
        solution_strs=[CORRECT, "print(2 * int(input()))", "print(int(input()))"],
        ground_truths=[TESTS, *[json.dumps({"inputs": ["3\n"], "outputs": ["6\n"]})] * 2],
        extra_infos=[{"question": PROMPT}, *[{"prompt": "Print twice the input."}] * 2],
        probe=tiny_probe,
    )
    assert rewards[:2] == [1, 1] and 0 < rewards[2] < 0.5


def test_verl_row_without_a_prompt_is_refused():
    with pytest.raises(InputError, match=r"extra_info\['prompt'\]"):
        compute_score("code", CORRECT, TESTS)


@pytest.mark.parametrize(
    "template",
    [
        "<|im_start|>system\nHelp.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
        "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|><|start_header_id|>assistant<|end_header_id|>",
        "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>",
        "<bos><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
        "<s>[INST]{}[/INST]",
    ],
)
def test_chat_template_is_removed_from_a_prompt(template):
    assert build_sample(template.format(PROMPT), CORRECT).task.prompt == PROMPT


def test_response_is_found_after_a_truncated_prompt():
    assert remove_prompt(PROMPT * 2 + CORRECT, "Long preamble. " + PROMPT * 2) == CORRECT
    with pytest.raises(InputError, match="prompt followed by the response"):
        remove_prompt(CORRECT, PROMPT)


@pytest.mark.parametrize("label", [None, "", 42, "42", CORRECT, "def f(x):\n    assert x\n", {"answer": 1}])
def test_label_without_tests_is_ignored(label):
    assert find_tests(label) is None


def test_waiting_items_share_a_batch_and_cancelled_ones_are_skipped():
    batches, is_released = [], threading.Event()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(is_released.wait)
        queue = BatchQueue(lambda items: batches.append(items) or [-item for item in items], executor, 3)
        futures = [future for items in ([1], [2, 3], [4, 5]) for future in queue.submit_items(items)]
        futures.pop(1).cancel()
        is_released.set()
        assert [future.result(30) for future in futures] == [-1, -3, -4, -5]
    assert batches == [[1, 3, 4], [5]]
