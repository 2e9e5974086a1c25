"""Convert a trainer's prompts, completions and labels to samples."""

import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from latentcode.data.cells import get_prompt_text, get_reply_text
from latentcode.data.samples import Sample
from latentcode.data.tasks import OracleData, Task
from latentcode.errors import InputError
from latentcode.languages import get_starter_code
from latentcode.languages.detection import assign_task_language

# A user's turn in the chat templates of Qwen, Llama, Granite, Gemma, Mistral, DeepSeek, Phi and gpt-oss.
_USER_TURN = re.compile(
    r"(?:(?:<\|im_start\|>|<\|start_header_id\|>|<\|start_of_role\|>|<start_of_turn>|<\|turn>|<\|start\|>)user"
    r"(?:<\|(?:end_header_id|end_of_role|message|im_sep)\|>)?|\[INST\]|<[|\uff5c]user[|\uff5c]>)"
    r"(.*?)(?=<[|\uff5c][\w▁]{1,40}[|\uff5c]>|<end_of_turn>|<turn\|>|\[/INST\]|</s>|\Z)",
    re.DOTALL | re.IGNORECASE,
)
_TEST_STATEMENT = re.compile(
    r"^(?:assert\b|(?:async )?def (?:test|check\()|class (?:Test|\w+\(.*TestCase))", re.MULTILINE
)
_PROMPT_SUFFIX_LENGTH = 64


def build_sample(prompt: Any, completion: Any, tests: Any = None, entry_point: Any = None) -> Sample:
    """Return `completion` as a sample of the task in `prompt`.

    Args:
        prompt: Text, with or without a chat template, or messages, of which the user's count.
        completion: Text, or messages, of which the assistant's last counts.
        tests: Python source, a list of statements, or a mapping or JSON object with `inputs` and `outputs`.
        entry_point: The name of the requested function.

    Raises:
        InputError: `prompt` is blank, or a value has another form.
    """
    try:
        text, reply = get_prompt_text(prompt), get_reply_text(completion)
    except ValueError as error:
        raise InputError(f"A prompt or a completion is unusable: {error}.") from None
    if turns := _USER_TURN.findall(text):
        text = "\n\n".join(turn.strip("\n") for turn in turns)
    if not text.strip():
        raise InputError(f"The prompt must hold the task's text, got {reprlib.repr(prompt)}.")
    task = Task("task", text, entry_point=entry_point if isinstance(entry_point, str) else None, **_parse_tests(tests))
    task = assign_task_language(task)  # never from the reply, or a policy could choose a language with no parser
    return Sample(
        task, reply, is_completion=reply.lstrip("\n").startswith((" ", "\t")) and bool(get_starter_code(task))
    )


def find_tests(label: Any) -> Any:
    """Return `label` if it holds tests, and None if it holds something else, such as a reference solution."""
    if _parse_cases(label) is not None:
        return label
    return label if _TEST_STATEMENT.search(_join_statements(label) or "") else None


def remove_prompt(query: str, prompt: str) -> str:
    """Return the response in `query`, which is `prompt` followed by it. Raises `InputError` if `prompt` is absent.

    A query is decoded from tokens, so its start may be truncated or have another special token.
    """
    if query.startswith(prompt):
        return query.removeprefix(prompt)
    _, suffix, response = query.partition(prompt if prompt in query else prompt[-_PROMPT_SUFFIX_LENGTH:])
    if not suffix:
        raise InputError(f"A query must be its prompt followed by the response, got {reprlib.repr(query)}.")
    return response


def _join_statements(value: Any) -> str | None:
    if isinstance(value, str):
        return value
    is_list = isinstance(value, Iterable) and not isinstance(value, Mapping)
    return "\n".join(value) if is_list and all(isinstance(item, str) for item in value) else None


def _parse_cases(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except ValueError, RecursionError:
            return None
    return value if isinstance(value, Mapping) and {"inputs", "outputs"} <= value.keys() else None


def _parse_tests(tests: Any) -> dict[str, Any]:
    """Return the `Task` fields for `tests`."""
    if (cases := _parse_cases(tests)) is not None:
        inputs, outputs = cases["inputs"], cases["outputs"]
        is_paired = _join_statements(inputs) is not None and _join_statements(outputs) is not None
        if cases.get("fn_name") or not is_paired or len(inputs) != len(outputs):
            raise InputError("inputs and outputs must be lists of standard input and output. Write calls as asserts.")
        pairs = [{"input": stdin, "output": stdout} for stdin, stdout in zip(inputs, outputs, strict=True)]
        return {"kind": "livecodebench", "starter": "", "oracle": OracleData(public_tests=json.dumps(pairs))}
    if (source := "" if tests is None else _join_statements(tests)) is None:
        raise InputError(f"tests must be Python source or a list of statements, got {reprlib.repr(tests)}.")
    return {"tests": source} if source.strip() else {}
