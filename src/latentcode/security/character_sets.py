"""Derive the characters that a regular expression accepts, and the hazards that excludes, without running it."""

import re
import string
import warnings
from collections.abc import Iterable
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from latentcode.security.hazards import CODE, DATA, PATH, SCRIPT, UNQUOTED, URL

ASCII = frozenset(map(chr, range(128)))
_CATEGORIES = {"DIGIT": string.digits, "SPACE": string.whitespace, "WORD": string.ascii_letters + string.digits + "_"}
_LETTERS = frozenset(string.ascii_letters)
_REQUIRED: dict[str, Iterable[str]] = {  # hazards, by the characters of which they need at least one
    "/": PATH,
    ".": {"traversal"},
    ":": URL,
    "<": {"tags", "markup"},
    '"': {"quotes"},
    "\"'`\\(=": SCRIPT,
    " \t\n\r\f": UNQUOTED,
    "(": CODE,
}


def find_excluded_hazards(allowed: Iterable[str]) -> frozenset[str]:
    """Return the hazards that a string cannot have if it consists of the `allowed` characters."""
    allowed = set(allowed)
    hazards = {hazard for characters, group in _REQUIRED.items() if allowed.isdisjoint(characters) for hazard in group}
    if len(allowed & _LETTERS) <= 3:  # up to three letters, for exponents and variables
        hazards |= CODE
    if allowed <= set(string.digits):
        hazards |= DATA
    return frozenset(hazards)


def find_allowed_characters(pattern: str, method: str) -> frozenset[str]:
    """Return the characters that a string can contain if `pattern` accepts it under `method`, such as "fullmatch"."""
    nodes = _parse_pattern(pattern)
    is_full_match = method == "fullmatch" or (_is_anchored(nodes, -1) and (method == "match" or _is_anchored(nodes, 0)))
    return _collect_characters(nodes) if nodes and is_full_match else ASCII


def find_matched_characters(pattern: str) -> frozenset[str]:
    """Return the characters that `pattern` matches at any position, which `re.sub` therefore removes completely."""
    return _find_single_characters(_parse_pattern(pattern))


def find_prefixes(pattern: str, method: str) -> set[str]:
    """Return literal prefixes, one of which starts every text that `method` accepts for `pattern`."""
    nodes = _parse_pattern(pattern)
    return _expand_prefixes(nodes) if method in ("match", "fullmatch") or _is_anchored(nodes, 0) else {""}


def _expand_prefixes(nodes: Any) -> set[str]:
    prefix = ""
    for kind, value in nodes:
        if kind.name == "LITERAL":
            prefix += chr(value)
        elif kind.name in ("BRANCH", "SUBPATTERN"):
            branches = value[1] if kind.name == "BRANCH" else [value[-1]]
            return {prefix + suffix for branch in branches for suffix in _expand_prefixes(branch)}
        elif kind.name != "AT":
            break
    return {prefix}


@lru_cache(1024)
def _parse_pattern(pattern: str) -> list[Any]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(_parser.parse(pattern))
    except re.error, OverflowError, RecursionError, ValueError:
        return []


def _is_anchored(nodes: Any, end: int) -> bool:
    if not nodes:
        return False
    kind, value = nodes[end]
    if kind.name == "BRANCH":
        return all(_is_anchored(branch, end) for branch in value[1])
    if kind.name == "SUBPATTERN":
        return _is_anchored(value[-1], end)
    return kind.name == "AT" and ("END" if end else "BEGINNING") in value.name


def _find_single_characters(nodes: Any) -> frozenset[str]:
    if len(nodes) != 1:
        return frozenset()
    kind, value = nodes[0]
    if kind.name == "BRANCH":
        return frozenset().union(*map(_find_single_characters, value[1]))
    if kind.name == "SUBPATTERN" or (kind.name.endswith("REPEAT") and value[0] <= 1):
        return _find_single_characters(value[-1])
    return _collect_characters(nodes) if kind.name in ("LITERAL", "NOT_LITERAL", "IN") else frozenset()


def _collect_characters(nodes: Any) -> frozenset[str]:
    characters = set[str]()
    for kind, value in nodes:
        match kind.name:
            case "LITERAL":
                characters.add(chr(value))
            case "NOT_LITERAL":
                characters |= ASCII - {chr(value)}
            case "RANGE":
                characters.update(map(chr, range(value[0], min(value[1], 127) + 1)))
            case "CATEGORY":
                members = frozenset(_CATEGORIES[value.name.rpartition("_")[2]])
                characters |= ASCII - members if "_NOT_" in value.name else members
            case "IN":
                is_negated = value[0][0].name == "NEGATE"
                characters |= ASCII - _collect_characters(value[1:]) if is_negated else _collect_characters(value)
            case "BRANCH":
                characters.update(*map(_collect_characters, value[1]))
            case "SUBPATTERN" | "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                characters |= _collect_characters(value[-1])
            case "AT" | "ASSERT" | "ASSERT_NOT":
                pass
            case _:
                return ASCII
    return frozenset(characters)
