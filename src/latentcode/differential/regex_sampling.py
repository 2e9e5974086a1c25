"""Short strings that match a regular expression. No untrusted pattern is ever matched, so none can hang."""

import random
import re
import string
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

_CHARACTERS = "abcxyzABZ0123459 -_.,"
_CHARACTERS_BY_CATEGORY = {"DIGIT": string.digits, "SPACE": "   \t", "WORD": "abcxyAB019_"}
_SET_OPERATION = re.compile(r"\[\[|\[[^]]*(--|&&|~~|\|\|)")  # the parser would print a warning
_MAX_OPERATIONS = 300


def sample_regex(pattern: str, rng: random.Random) -> str:
    """Return a string that matches `pattern`, apart from its lookarounds. An invalid pattern gives an empty one."""
    output: list[str] = []
    pending = list(reversed(_parse_pattern(pattern)))
    for _ in range(_MAX_OPERATIONS):
        if not pending:
            break
        operation, argument = pending.pop()
        match operation.name:
            case "LITERAL":
                output.append(chr(argument))
            case "ANY" | "NOT_LITERAL":
                output.append(rng.choice("abcx1 "))
            case "IN":
                output.append(_sample_character_class(argument, rng))
            case "BRANCH":
                pending += reversed(list(rng.choice(argument[1])))
            case "SUBPATTERN":
                pending += reversed(list(argument[3]))
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                minimum, maximum, body = argument
                count = rng.randint(minimum, min(maximum, minimum + 2))
                pending += list(reversed(list(body))) * min(count, 40)
    return "".join(output)


@lru_cache(256)
def _parse_pattern(pattern: str) -> list[Any]:
    try:
        return [] if _SET_OPERATION.search(pattern[:2000]) else list(_parser.parse(pattern[:2000]))
    except _parser.error, OverflowError, RecursionError, ValueError:
        return []


def _sample_character_class(members: list[Any], rng: random.Random) -> str:
    is_negated = members[0][0].name == "NEGATE"
    groups = [_expand_member(operation.name, argument) for operation, argument in members[is_negated:]]
    if is_negated:
        groups = ["".join(character for character in _CHARACTERS if not any(character in group for group in groups))]
    return rng.choice(rng.choice(groups) or "?")


def _expand_member(operation: str, argument: Any) -> str:
    if operation == "LITERAL":
        return chr(argument)
    if operation == "RANGE":
        return "".join(map(chr, range(argument[0], min(argument[1], argument[0] + 60) + 1)))
    characters = _CHARACTERS_BY_CATEGORY.get(argument.name.rpartition("_")[2], "a")
    return "".join(sorted(set(_CHARACTERS) - set(characters))) if "NOT" in argument.name else characters
