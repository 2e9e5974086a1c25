"""Prompt templates. Generation and activation capture use the same ones."""

import re

from latentcode.data.tasks import Task
from latentcode.languages import get_language, get_starter_code
from latentcode.languages.base import normalize_newlines
from latentcode.languages.names import get_fence_tag

OPENING_FENCE = "```python\n"
GENERATION_PROMPT = "Write Python code for this task. Reply with the whole code in one block.\n\n{task}"
REWRITE_PROMPT = (
    "Rewrite this Python code with other local names and another structure. Keep the functions' names, and keep "
    "exactly what the code does, bugs included. Reply with the whole code in one block.\n\n```python\n{code}\n```"
)
_REQUESTED_LANGUAGE = re.compile(re.escape(GENERATION_PROMPT.removesuffix("{task}")).replace("Python", r"(\S+)"))


def format_task(task: Task) -> str:
    """Return the prompt of `task` with normalized whitespace, inside a fenced block if it is code."""
    prompt = normalize_newlines(task.prompt).strip()
    text = "\n".join(line.rstrip() for line in prompt.split("\n"))
    is_code = task.starter is None and get_starter_code(task).strip() == prompt
    if is_code or (task.benchmark.is_calibrated and text.endswith(('"""', "'''"))):
        return f"```{get_language(task).fence_tag}\n{text}\n```"
    return text


def format_generation_prompt(task: Task) -> str:
    """Return the user message that asks a model to solve `task`."""
    return localize_template(GENERATION_PROMPT, task).replace("{task}", format_task(task))


def strip_generation_instruction(prompt: str) -> str:
    """Return `prompt` without the instruction that `format_generation_prompt` puts before a task, if it has one."""
    return prompt[request.end() :] if (request := _REQUESTED_LANGUAGE.match(prompt)) else prompt


def localize_template(template: str, task: Task) -> str:
    """Return `template`, which is written for Python, with the name and the fence tag of the language of `task`."""
    language = get_language(task)
    return template.replace("Python", language.title).replace("```python", f"```{language.fence_tag}")


def get_opening_fence(prompt: str) -> str:
    """Return the fence that starts the reply to `prompt`: that of the language which a generation prompt requests."""
    request = _REQUESTED_LANGUAGE.match(prompt)
    return f"```{get_fence_tag(request[1])}\n" if request else OPENING_FENCE
