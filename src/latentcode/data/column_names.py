"""Which column of a table holds each field of a sample."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from latentcode.errors import InputError

LIST_NAMES = ("responses", "completions", "solutions", "candidates", "generations", "outputs", "answers")
CONVERSATION_NAMES = ("messages", "conversations", "conversation")
# The usual names of each field, in tiers. The first tier that a row has is used.
NAMES_BY_FIELD: dict[str, tuple[tuple[str, ...], ...]] = {
    "task_id": (("task_id",), ("question_id",), ("problem_id",), ("prompt_id",)),
    "prompt": (
        ("prompt",),
        ("instruction", "question", "problem", "problem_statement", "query", "spec", "task_description"),
        ("task", "description"),
        ("input",),
    ),
    "solution": (
        ("solution", "completion", "response", "generation", "candidate", *LIST_NAMES[:5]),
        ("output", "answer", "reply", "code", "program", *LIST_NAMES[5:]),
        CONVERSATION_NAMES,
    ),
    "tests": (("tests",), ("test",), ("test_code", "unit_tests", "test_list")),
    "entry_point": (("entry_point",),),
    "language": (("language",), ("programming_language",), ("lang",)),
    "passed": (("passed",),),
    "model": (("model",),),
}
KNOWN_NAMES = frozenset(name for tiers in NAMES_BY_FIELD.values() for tier in tiers for name in tier)

Columns = Mapping[str, str]  # a column name by field; "" means that no column holds the field


@lru_cache(1024)
def normalize_column_name(name: str) -> str:
    """Return `name` in snake case, so that "Task ID", "taskId" and "task-id" are all "task_id"."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=I[dD]$|[A-Z][a-z]{3})", "_", name.strip()).lower()


def validate_columns(columns: Columns | None) -> dict[str, str]:
    """Return `columns` keyed by field; `response` and `completion` mean `solution`. Raises `InputError` for others."""
    validated = {}
    for key, name in (columns or {}).items():
        field = "solution" if (field := normalize_column_name(key)) in NAMES_BY_FIELD["solution"][0] else field
        if field not in NAMES_BY_FIELD:
            raise InputError(f"--column {key}={name}: '{key}' is not a field. Use: {', '.join(NAMES_BY_FIELD)}.")
        validated[field] = name
    return validated


def match_columns(names: Sequence[str], columns: Columns, location: str) -> dict[str, list[str]]:
    """Return the candidates among `names` for each field. Raises `InputError` if one in `columns` is absent."""
    # Of two spellings of a name, the exact one wins.
    by_normalized = {normalize_column_name(name): name for name in names} | {name: name for name in names}
    requested = {
        field: by_normalized.get(name) or by_normalized.get(normalize_column_name(name))
        for field, name in columns.items()
    }
    matches = {}
    for field, tiers in NAMES_BY_FIELD.items():
        if field not in columns:
            present = ([by_normalized[name] for name in tier if name in by_normalized] for tier in tiers)
            unclaimed = ([name for name in tier if name not in requested.values()] for tier in present)
            matches[field] = next(filter(None, unclaimed), [])
        elif columns[field] and not requested[field]:
            raise InputError(f"{location}: no column '{columns[field]}' for --column {field}. {format_names(names)}")
        else:
            matches[field] = [requested[field] or ""] if columns[field] else []
    return matches


def format_names(names: Sequence[str], max_count: int = 12) -> str:
    """Return a sentence that lists the first `max_count` of the column `names`."""
    listed = ", ".join(name[:40] for name in names[:max_count])
    return f"The columns are: {listed}{', ...' if names[max_count:] else ''}."
