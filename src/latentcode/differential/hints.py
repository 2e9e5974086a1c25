"""Evidence about inputs from words: the names of variables, and the task's description."""

import ast
import re
from dataclasses import dataclass
from functools import cached_property

from latentcode.differential.shapes import ELEMENT, KEY, POSITION, VALUE, Shape
from latentcode.differential.usage_rules import Votes

_VOTES_BY_NAME: dict[str, Votes] = {
    r"(is|has|allow|include|ignore|keep|use)_.*|strict|reverse|descending|ascending|inclusive|overwrite": {"bool": 4},
    r".*_(at|time)|now|dt|timestamp|when": {"datetime": 1.5, "int": 1},
    r"(.*_)?(date|day)|today|born|due|deadline": {"date": 2},
    r"(.*_)?(dir|directory|folder|root)": {"directory": 3},
    r"(.*_)?(path|file|filename)|src|dst": {"file": 0.5, "str": 1},
    r"df|(.*_)?frame|.*_df": {"frame": 5},
    r"clock|(now|time)_(fn|func)": {"clock": 60},
    r"f|fn|func|function|callback|predicate|pred|handler|listener|.*_(fn|func)|on_.*": {"callable": 2},
    r"(.*_)?(exceptions?|errors)": {"exception": 1},
    r"s\d?|(.*_)?(text|txt|str|string|word|line|name|sentence|prefix|suffix|sep|char|url|email)\d?": {"str": 2},
    r"key|tag|title|label|user|customer|status|category|sku|node": {"str": 0.7},
    r"shop|store|dept|department|region|product|symbol|team|city|group|employee|item|.*_id|id": {"str": 0.7},
    r"n|k|m|(.*_)?(num|number|count|size|index|limit|width|cents|capacity|quantity|qty|age|page)\d?": {"int": 1.5},
    r"(.*_)?(price|rate|amount|sales|salary|value|revenue|weight|score|total|threshold|delay|timeout|ttl|percent)": {
        "float": 1,
        "int": 0.9,
    },
    r"arr\d?|array\d?|l\d?|lst\d?|(.*_)?list\d?|nums\d?|numbers|items|values|seq|xs|rows|records|iterable": {"list": 2},
    r"(.*_)?(tup|tuple)\d?": {"tuple": 5},
    r"(.*_)?(dict|map|mapping|config|graph|settings)\d?": {"dict": 2},
}
_KIND_BY_NOUN = {
    r"datetime\.time|times? of day": "time",
    r"timedelta": "timedelta",
    r"datetime(?!\.date\b)": "datetime",
    r"date": "date",
    r"Decimal": "decimal",
    r"DataFrame": "frame",
    r"Series": "series",
    r"string|str|word|text|name": "str",
    r"integer|int": "int",
    r"float": "float",
    r"list|array": "list",
    r"tuple": "tuple",
    r"set": "set",
    r"dict|dictionary|dictionarie|mapping": "dict",
}
_QUOTED = re.compile(r"""(?<![\w'"])(?:'(?:[^'\\\n]|\\.){1,80}'|"(?:[^"\\\n]|\\.){1,80}")(?![\w'"])""")
_MAX_DESCRIPTION_CHARACTERS = 20_000
_DESCRIPTION_VOTES = 12


@dataclass(frozen=True)
class Description:
    """A task's text, as a source of constants and of statements about its domain."""

    text: str

    def mentions(self, pattern: str) -> bool:
        """Return whether the text has a word that starts with a match of `pattern`, in any letter case."""
        if pattern not in self._mentions:
            self._mentions[pattern] = bool(re.search(rf"\b(?:{pattern})", self.head, re.IGNORECASE))
        return self._mentions[pattern]

    @cached_property
    def strings(self) -> list[str]:
        """The quoted strings."""
        strings = []
        for literal in _QUOTED.findall(self.head):
            try:
                strings.append(ast.literal_eval(re.sub(r"\\(?![nrt\\'\"])", r"\\\\", literal)))
            except ValueError, SyntaxError:
                continue
        return list(dict.fromkeys(strings))

    @cached_property
    def error_names(self) -> list[str]:
        """The exceptions that the text names."""
        return sorted(set(re.findall(r"\b[A-Z]\w*Error\b", self.head)))

    @cached_property
    def numbers(self) -> list[int]:
        """The integers below a million."""
        return list(dict.fromkeys(map(int, re.findall(r"(?<![\w.])\d{1,6}(?!\w|\.\d)", self.head))))

    def apply_hints(self, name: str, shape: Shape) -> None:
        """Add to `shape` what the text says about the parameter `name`, and what its parts' names suggest."""
        subject = rf"(?<![\w'])`?{re.escape(name)}`?(?: and `?\w+`?)?"
        for match in re.finditer(rf"{subject}(?:,| \(| is| are| holds| has)(?: an?)? ([^.;\n]{{0,90}})", self.head):
            if match[0].count(")") <= match[0].count("("):  # otherwise it is part of a signature
                apply_noun_phrase(shape, match[1])
        if re.search(rf"{subject} maps\b", self.head):
            shape.vote(dict=_DESCRIPTION_VOTES)
        for part in shape.walk():
            apply_name_hints(part)
            self._apply_structure_hints(part)

    def _apply_structure_hints(self, shape: Shape) -> None:
        element = shape.children.get(ELEMENT)
        characters = [text for text in element.get_constants() if isinstance(text, str)] if element else []
        if element and (element.votes["character"] or (characters and max(map(len, characters)) == 1)):
            shape.vote(str=shape.votes["list"] / 2 + 2)
        if KEY in shape.children:
            shape.children[KEY].vote(str=0.5)
        if not shape.votes["dict"] and VALUE in shape.children and element:
            element.link(shape.children[VALUE])
        for kind in ("decimal", "datetime", "date"):  # a type that the task names beats one that merely works
            if shape.votes[kind] and self.mentions(rf"{kind}s?\b"):
                shape.votes[kind] *= 2

    @cached_property
    def head(self) -> str:
        """As much of the text as is searched."""
        return self.text[:_MAX_DESCRIPTION_CHARACTERS]

    @cached_property
    def _mentions(self) -> dict[str, bool]:
        return {}


def apply_name_hints(shape: Shape) -> None:
    """Add to `shape` the votes that its names suggest."""
    for name in dict.fromkeys(shape.names[:12]):
        shape.vote(
            **next((votes for pattern, votes in _VOTES_BY_NAME.items() if re.fullmatch(pattern, name.lower())), {})
        )


def apply_noun_phrase(shape: Shape, phrase: str) -> None:
    """Read a phrase such as "a list of (name, price) pairs" or "a sorted list of integers"."""
    if fields := re.match(r"(?:\w+ ){0,2}\((\w+(?:, \w+)+)\)", phrase.partition(" of ")[0]):
        shape.vote(row=_DESCRIPTION_VOTES)
        for index, name in enumerate(fields[1].split(", ")):
            shape.get_child((POSITION, index)).names.insert(0, name)
        return
    for noun, kind in _KIND_BY_NOUN.items():
        if match := re.match(rf"(?:(?!of |to )[\w-]+ ){{0,2}}?`?(?:{noun})s?\b`?( of (.*))?", phrase):
            shape.vote(**{kind: _DESCRIPTION_VOTES})
            if match[2] and kind in ("list", "tuple", "set"):
                apply_noun_phrase(shape.get_child(ELEMENT), match[2])
            return
