"""Find the Python code that an agent's tool calls write or run."""

import re
import shlex
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic_core import from_json

from latentcode.languages.python.syntax import Definition, check_syntax, parse_source

_PATH_KEY = re.compile(r"path|file_?name|^(?:target_)?file$", re.IGNORECASE)
_REPLACED_TEXT_KEY = re.compile(r"old|search|original|pattern", re.IGNORECASE)
_HEREDOC_START = re.compile(r"(?<!<)<<-?\s*+\\?['\"]?(\w++)")
_PYTHON_COMMAND = re.compile(r"\bpython[\d.]*+ -c ")
_PYTHON_PATH = re.compile(r"(?<![\w./-])[\w./-]{1,255}\.py\b")
_ADDED_FILE = re.compile(r"^\*\*\* Add File: (.*+)\n((?:\+.*+\n)++)", re.MULTILINE)


class ToolCode(NamedTuple):
    """The code in one message's tool calls. Only messages with equal `action` are alternatives to one another."""

    action: tuple[tuple[str, ...], ...]  # for each call, the tool's name and the paths of its code
    code: str


def find_tool_code(message: dict[str, Any]) -> ToolCode | None:
    """Return the Python code in the tool calls of `message`, or None if there is none."""
    action, programs = [], []
    for call in message.get("tool_calls") or ():
        match call:
            case {"function": {"name": name, "arguments": str(arguments)}}:
                try:
                    sources = list(_find_sources(from_json(arguments), "", ""))
                except ValueError:
                    return None  # a client cannot run this message
                action.append((str(name), *dict.fromkeys(path for path, _ in sources)))
                programs += [code for _, code in sources]
            case _:
                return None
    return ToolCode(tuple(action), "\n".join(programs)) if programs else None


def _find_sources(value: Any, key: str, path: str) -> Iterator[tuple[str, str]]:
    """Yield the path, or "", and the code of each program in the argument `value`."""
    if isinstance(value, dict):
        paths = {name: item for name, item in value.items() if isinstance(item, str) and _PATH_KEY.search(name)}
        for name, item in value.items():
            if name not in paths and not _REPLACED_TEXT_KEY.match(name):
                yield from _find_sources(item, name, next(iter(paths.values()), path))
    elif isinstance(value, list):
        for item in value:
            yield from _find_sources(item, key, path)
    elif isinstance(value, str):
        if _is_python(code := textwrap.dedent(value), path, is_declared=key == "code"):
            yield path, code
        elif not path:
            yield from _find_embedded_sources(value)


def _find_embedded_sources(command: str) -> Iterator[tuple[str, str]]:
    """Yield the code in a patch's new files, in here-documents and in a `python -c` command."""
    for path, lines in _ADDED_FILE.findall(command):
        if _is_python(code := re.sub(r"(?m)^\+", "", lines), path):
            yield path, code
    remaining_lines = iter(command.split("\n"))
    for line in remaining_lines:
        if heredoc := _HEREDOC_START.search(line):
            body = []
            while (text := next(remaining_lines, heredoc[1])).strip() != heredoc[1]:
                body.append(text)
            path = match[0] if (match := _PYTHON_PATH.search(line)) else ""
            if _is_python(code := "\n".join(body), path, is_declared="python" in line):
                yield path, code
    if match := _PYTHON_COMMAND.search(command):
        try:
            code = shlex.shlex(command[match.end() :], posix=True).get_token() or ""
        except ValueError:
            return
        if _is_python(code, ""):
            yield "", code


def _is_python(text: str, path: str, is_declared: bool = False) -> bool:
    """Parsing alone would accept a word such as "create". Code for a .py file counts even with a syntax error."""
    if path and not path.endswith(".py"):
        return False
    if path and re.search(r"^[ \t]*+(?:async def|def|class) \w", text, re.MULTILINE):
        return True
    if is_declared or (path and "\n" in text.strip()):
        return check_syntax(text) is None
    return any(isinstance(node, Definition) for node in getattr(parse_source(text), "body", ()))
