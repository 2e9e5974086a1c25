"""Code extraction, normalization and static checks. These functions dispatch to the language of the task."""

from functools import lru_cache

from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.languages.base import Language, NormalizedCode
from latentcode.languages.names import get_name
from latentcode.languages.plain_text import PlainTextLanguage
from latentcode.languages.python.language import PythonLanguage

PYTHON: Language = PythonLanguage()


def get_language(task: Task) -> Language:
    """Return the language of the solutions to `task`: Python, unless `task.language` names another."""
    return load_language(task.language) if task.language else PYTHON


@lru_cache(256)
def load_language(alias: str) -> Language:
    """Return the language that `alias` names, as in "C++" or "cpp". One without a grammar is treated as plain text."""
    if (name := get_name(alias)) == PYTHON.name:
        return PYTHON
    from latentcode.languages.treesitter.grammars import GRAMMARS  # Python alone never imports tree-sitter
    from latentcode.languages.treesitter.language import TreeSitterLanguage

    return TreeSitterLanguage(name) if name in GRAMMARS else PlainTextLanguage(name)


def describe_language(task: Task) -> dict[str, str | bool]:
    """Return the fields of an output row for `task`: `language` unless it is Python, and `plain_text` if it applies."""
    language = get_language(task)
    if language is PYTHON:
        return {}
    return {"language": language.name} if language.has_grammar else {"language": language.name, "plain_text": True}


def extract_code(reply: str, task: Task) -> str:
    """Return the program in a model's `reply` to `task`, or "" if there is none."""
    return get_language(task).extract_code(reply, task)


def extract_sample_code(sample: Sample) -> str:
    """Return the program in `sample` that is ranked and graded, or "" if there is none."""
    return get_language(sample.task).extract_sample_code(sample)


def normalize_sample(sample: Sample) -> NormalizedCode:
    """Return the canonical form of the program in `sample`, or the reason that it has none."""
    return get_language(sample.task).normalize_code(extract_sample_code(sample), get_entry_point(sample.task))


def get_starter_code(task: Task) -> str:
    """Return the code of `task` that ends in the signature to complete, or "" if there is none."""
    return get_language(task).get_starter_code(task)


def get_entry_point(task: Task) -> str | None:
    """Return the name of the function that `task` requests, or None if it names none."""
    return get_language(task).get_entry_point(task)


def get_reference_solution(task: Task) -> str | None:
    """Return the reference solution of `task` as a complete program, or None if it has none."""
    return get_language(task).get_reference_solution(task)
