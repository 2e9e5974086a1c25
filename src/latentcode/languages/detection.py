"""Infer the language of a task that names none, from its candidates and its prompt."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePath

from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.errors import InputError
from latentcode.languages import PYTHON, get_language
from latentcode.languages.base import MAX_PROGRAM_CHARACTERS
from latentcode.languages.code_blocks import find_code_blocks
from latentcode.languages.names import NEUTRAL_TAG, TITLES, get_name, is_known_language
from latentcode.languages.python.syntax import parse_source

_SUPERSETS = {"javascript": "typescript", "c": "cpp"}
_AUXILIARY_LANGUAGES = {"python", "shell", "sql"}  # a reply in Python may also hold blocks in these
_PYTHON_CODE = re.compile(
    r"```py|^[ \t]*+(?:(?:async )?def \w+\(.*(?::|[(,])|from [\w.]+ import .*)[ \t]*+$", re.MULTILINE
)
_NAME = "|".join(map(re.escape, sorted([*TITLES, "Bash", "Golang", "Node.js", "SQLite", "PostgreSQL"], key=len)[::-1]))
_LANGUAGE = rf"((?-i:Go|C|R)|(?!(?:go|c|r)\b(?![+#]))(?:{_NAME}))(?![\w+#-])"
_PROGRAM = (
    r"(?:function|class|program|script|query|method|module|code|solution|struct)\b"
    r"(?! (?:builder|parser|runner|generator|formatter|string|in Python))"
)
# The language must be that of the requested program: "a function that builds a SQL query" names none.
_REQUEST = re.compile(
    rf"\b(?:write|implement|create|complete|fix|need) (?:(?:an?|the|this|some) (?:\w+ )?)?{_LANGUAGE} {_PROGRAM}"
    rf"|(?:^|(?<=[.!?] ))(?:in|using) {_LANGUAGE}[,:]"
    rf"|\b(?:write|implement|create|solve)(?: [\w`]+){{0,4}}?(?:\([^()\n]{{0,200}}\)`?)? in {_LANGUAGE}",
    re.IGNORECASE | re.MULTILINE,
)
# Text that is typical of a language, for bare code that several grammars would accept. The first match decides.
_SIGNATURES = {
    "shell": r"\A#!.*\b(?:ba|z|k)?sh\b",
    "cpp": r"\bstd::(?:vector|string|cout|cin)\b|using namespace \w+;|^#include ?<\w+>|\bvector<",
    "c": r"^#include ?[<\"]",
    "rust": r"^[ \t]*(?:pub )?fn \w+[(<]",
    "go": r"^package \w+$|^func (?:\([^()]*\) )?\w+[(\[]",
    "csharp": r"^using System|^[ \t]*(?:public|private) (?:static )?[\w<>\[\]]+ [A-Z]\w*\(",
    "java": r"^import java|^[ \t]*(?:public|private) (?:static )?[\w<>\[\]]+ [a-z]\w*\(",
    "typescript": r"\w\??: (?:number|string|boolean|any|unknown)\b|^(?:export )?interface \w+ \{",
    "javascript": r"\bfunction\b[ *\w]*\(|^(?:export )?(?:const|let) \w+ =|^(?:export )?class \w+ (?:extends \w+ )?\{",
    "sql": r"(?i)\A\s*(?:select\b(?s:.*)\bfrom\b|with \w+ as|insert into|update \w+\s+set|delete from|create \w+ )",
}


def assign_languages(samples: Sequence[Sample], language: str | None = None) -> list[Sample]:
    """Return `samples` in order, with `language` set on each task that names none and is not in Python.

    If `language` is None, the evidence is, in order: the extensions of the rows' `path`, the fences, the prompt, and
    the code itself.

    Raises:
        InputError: The files of one task have the extensions of unrelated languages.
    """
    groups: dict[Task, list[Sample]] = {}
    for sample in samples:
        if _is_undecided(sample.task):
            groups.setdefault(sample.task, []).append(sample)
    names = {task: language or _detect_language(task, group) for task, group in groups.items()}
    tasks = {task: replace(task, language=name) for task, name in names.items() if language or name != PYTHON.name}
    return [replace(sample, task=tasks[sample.task]) if sample.task in tasks else sample for sample in samples]


def assign_task_language(task: Task) -> Task:
    """Return `task` with `language` set, if it names none and its prompt asks for one other than Python."""
    name = _find_requested_language(task.task_id, task.prompt) if _is_undecided(task) else None
    return task if name in (None, PYTHON.name) else replace(task, language=name)


def list_plain_text_languages(samples: Sequence[Sample]) -> list[str]:
    """Return the titles of the languages of `samples` that have no grammar."""
    languages = (get_language(sample.task) for sample in samples)
    return list(dict.fromkeys(language.title for language in languages if not language.has_grammar))


def _is_undecided(task: Task) -> bool:
    """The named benchmarks and the security tasks are in Python, whatever their prompts say."""
    return not (task.language or task.benchmark.is_official or task.cwe)


def _detect_language(task: Task, samples: list[Sample]) -> str:
    extensions = _merge_related(Counter(filter(None, map(_read_extension, samples))))
    if len(known := sorted(filter(is_known_language, extensions))) > 1:
        raise InputError(
            f"The files of task '{task.task_id}' are in several languages ({', '.join(known)}). "
            "Rank each language apart, or name one with --language."
        )
    if known:
        return known[0]
    requested = _find_requested_language(task.task_id, task.prompt)
    texts = [sample.text for sample in samples if len(sample.text) <= MAX_PROGRAM_CHARACTERS]
    votes = _merge_related(Counter(filter(None, map(_read_fence, texts))))
    if requested == PYTHON.name or (votes and votes[PYTHON.name] == max(votes.values())):
        return PYTHON.name
    if votes:
        return max(votes, key=lambda name: (name == requested, votes[name], name))
    # One line of another language can be valid Python too, as in `ls -l` and `f(1);`.
    python_count = sum(bool(text.strip() and parse_source(text)) for text in texts)
    if requested and python_count < len(texts):
        return requested
    if python_count or not texts:
        return PYTHON.name
    votes = extensions or _merge_related(Counter(filter(None, map(_match_signature, texts))))
    return max(votes, key=lambda name: (votes[name], name), default=PYTHON.name)


def _merge_related(votes: Counter[str]) -> Counter[str]:
    for name, superset in _SUPERSETS.items():
        if name in votes and superset in votes:
            votes[superset] += votes.pop(name)
    return votes


def _read_extension(sample: Sample) -> str | None:
    path = sample.row.get("path")
    extension = PurePath(path).suffix[1:].lower() if isinstance(path, str) else ""
    return None if NEUTRAL_TAG.fullmatch(extension) else get_name(extension)


def _read_fence(text: str) -> str | None:
    """Return the language of the longest tagged block. Shell counts last, because it often only shows the usage."""
    if "```" not in text and "~~~" not in text:
        return PYTHON.name if _PYTHON_CODE.search(text) else None
    if _PYTHON_CODE.search(text) and not re.search(r"```(?!py)\w", text):  # the usual case needs no block scan
        return PYTHON.name
    blocks = [block for block in find_code_blocks(text) if block.code.strip()]
    tagged = [(get_name(tag), code) for tag, code in blocks if not NEUTRAL_TAG.fullmatch(tag)]
    has_python = _PYTHON_CODE.search(text) or any(
        not tag and "(" in code and parse_source(code) for tag, code in blocks
    )
    if has_python and all(name in _AUXILIARY_LANGUAGES or not is_known_language(name) for name, _ in tagged):
        return PYTHON.name
    ranked = sorted(tagged, key=lambda block: (block[0] != "shell", is_known_language(block[0]), len(block[1])))
    return ranked[-1][0] if ranked else None


def _match_signature(code: str) -> str | None:
    return next(
        (name for name, pattern in _SIGNATURES.items() if re.search(pattern, code[:20_000], re.MULTILINE)), None
    )


@lru_cache(4096)
def _find_requested_language(task_id: str, prompt: str) -> str | None:
    prefix, has_prefix, _ = task_id.partition("/")
    if has_prefix and is_known_language(prefix) and _match_signature(prompt) and not _PYTHON_CODE.search(prompt):
        return get_name(prefix)
    if request := _REQUEST.search(prompt):
        return get_name(next(filter(None, request.groups())))
    if _PYTHON_CODE.search(prompt):
        return PYTHON.name
    if re.search(r"\bpython\b", prompt, re.IGNORECASE):
        return None
    if re.search(r"\{\s*(?:```\s*)?\Z", prompt[-200:]):  # starter code
        return _read_fence(prompt) or _match_signature(prompt)
    return None
