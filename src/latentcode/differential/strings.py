"""Sample and mutate strings, from the task's examples, the programs' constants and the parameter's name."""

import random
import re
from datetime import datetime

from latentcode.differential.hints import Description
from latentcode.differential.regex_sampling import sample_regex
from latentcode.differential.shapes import ELEMENT, PART, Shape

_IDENTIFIERS = ["a", "b", "c", "d", "e", "f"]
_NAMES = ["bob", "ann", "Cy", "dan", "Bob", "eve"]
_WORDS = "the a cat dog The and of Hello world apple it's is banana API level x1 42 to well-known Cat I go".split()  # noqa: SIM905
_BOUNDARY_NUMBERS = "0 1 2 5 7 9 00 01 08 10 11 12 13 23 24 29 30 31 59 60 99 100 255 256 1000 1.5 0.25 -1".split()  # noqa: SIM905
_SEEDS_BY_NAME = {
    r"e?mail|address": ["ann@example.com", "Bob.Lee+news@Mail.Example.org", "a@b.co"],
    r"url|uri|link": ["https://example.com/a/b?x=1&y=2#top", "http://www.Example.com:8080/", "https://a.org/p?x=&x=2"],
    r"query": ["a=1&b=2", "a=1&a=2&b=", "q=x+y%21"],
    r"path": ["/a/b/c.txt", "a/../b/./c", "/", "src/main.py", "a/b/"],
    r"file": ["report.txt", "archive.tar.gz", ".profile", "README", "photo.JPG"],
    r"version": ["1.2.3", "1.10.0", "1.9", "2", "1.2.0", "0.9.12"],
    r"ipv4|\bip\b": ["192.168.0.1", "10.0.0.255", "0.0.0.0"],
    r"phone": ["(555) 123-4567", "+1 555 123 4567", "5551234567"],
    r"colou?r": ["#ff8800", "#0A3", "12ab9F"],
    r"camel|snake|identifier": ["parseHTTPResponse", "user_id", "XmlParser2", "_private_name", "simple"],
    r"time|clock": ["09:30", "23:59", "00:00", "12:05"],
    r"date|day": ["2024-02-29", "2023-12-31", "2024-01-01", "2024-03-09"],
}
_TEXT_NAMES = re.compile(r"s\d?|.*(text|txt|str|string|sentence|line|title|message|content|body|source|raw|phrase)\d?")
_TOKENS = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)
_MAX_LENGTH = 300


class StringSampler:
    """Strings for the shapes of one task."""

    def __init__(self, description: Description, rng: random.Random) -> None:
        self._description, self._rng = description, rng

    def sample_string(self, shape: Shape, is_argument: bool, spread: int, moment: datetime) -> str:
        """Return a string for `shape`.

        Args:
            shape: What is known about the string.
            is_argument: Whether it is a whole argument, which is more often free text than a part of one is.
            spread: How many distinct values to draw from. A small one gives repeats and ties.
            moment: The time to format, if the programs parse the string as one.
        """
        rng = self._rng
        examples = [example for example in shape.examples if isinstance(example, str)]
        constants = [constant for constant in shape.get_constants() if isinstance(constant, str) and constant]
        if examples and rng.random() < 0.85:
            return self._vary_examples(shape, examples, constants)
        if shape.time_formats:
            return _format_time(moment, rng.choice(shape.time_formats))
        if constants and rng.random() < (0.3 if shape.patterns or shape.get_children(PART) else 0.8):
            return rng.choice(constants)
        is_text = (
            is_argument
            and not shape.votes["identifier"]
            and (
                bool(shape.patterns or shape.fragments or shape.children)
                or any(map(_TEXT_NAMES.fullmatch, shape.names))
            )
        )
        seeds = self._find_seeds(shape, is_text)
        if seeds and rng.random() < (0.3 if shape.names == ["line"] else 0.7 if len(seeds) > 1 else 0.4):
            seed = rng.choice(seeds)
            return self.mutate_string(shape, seed) if rng.random() < 0.4 else seed
        if shape.patterns and rng.random() < 0.6:
            matched = sample_regex(rng.choice(shape.patterns), rng)
            return matched if rng.random() < 0.6 else " ".join([rng.choice(_WORDS), matched, rng.choice(_WORDS)])
        if shape.get_children(PART) and rng.random() < 0.8:
            return self._join_parts(shape, spread, moment)
        if (alphabet := _get_alphabet(shape)) and rng.random() < 0.6:
            return "".join(rng.choices(alphabet + ["a"] * (rng.random() < 0.3), k=rng.randint(1, 8)))
        if {"1", "1.5"} & set(shape.fragments):
            return rng.choice(_BOUNDARY_NUMBERS[: -1 if "1.5" in shape.fragments else -3])
        if is_text or (shape.fragments and rng.random() < 0.4):
            return self._sample_text(shape, spread)
        is_name = any("name" in name or "word" in name for name in shape.names)
        return rng.choice((_NAMES if is_name else _IDENTIFIERS)[: max(3, spread)])

    def mutate_string(self, shape: Shape, text: str) -> str:
        """Return `text` with one small change."""
        rng, tokens = self._rng, _TOKENS.findall(text) or [""]
        index = rng.randrange(len(tokens))
        token, numbers = tokens[index], [i for i, token in enumerate(tokens) if token.isdecimal()]
        fragments = shape.fragments + _get_alphabet(shape) + list(shape.get_children(PART))
        match rng.randrange(14):
            case 0 | 1 | 2 | 3 if numbers:
                limits = [str(max(0, number + rng.randint(-1, 1))) for number in self._description.numbers]
                tokens[rng.choice(numbers)] = rng.choice(_BOUNDARY_NUMBERS + limits)
            case 0 | 4:
                del tokens[index : index + rng.randint(1, 2)]
            case 1 | 5:
                tokens[index:index] = tokens[index : index + rng.randint(1, 4)]
            case 2 | 6:
                tokens[index] = rng.choice([token.upper(), token.lower(), token.capitalize(), rng.choice(tokens)])
            case 7:
                return rng.choice([text.upper(), text.lower(), f" {text}", f"{text} ", f"{text}\n", text[:-1], ""])
            case 8 if fragments:
                tokens.insert(rng.choice([0, index, len(tokens)]), rng.choice(fragments))
            case 9:
                other = _TOKENS.findall(rng.choice([text, *self._find_seeds(shape, True)]))
                tokens[index:] = other[rng.randint(0, len(other)) :]
            case 10 if fragments:
                tokens[index] = rng.choice(fragments)
            case 11:
                tokens.insert(index, rng.choice(" -.,_2" if rng.random() < 0.5 else text or "a"))
            case 12:
                tokens = tokens[: index + 1] if rng.random() < 0.5 else tokens[index:]
            case _:
                position = rng.randint(0, len(token))
                inserted = rng.choice([*text[:12], "", *"2" * self._description.mentions("digit|number")])
                tokens[index] = token[:position] + inserted + token[position + rng.randint(0, 1) :]
        return "".join(tokens)[: max(_MAX_LENGTH, len(text))]

    def _vary_examples(self, shape: Shape, examples: list[str], constants: list[str]) -> str:
        rng, text, choice = self._rng, self._rng.choice(examples), self._rng.random()
        if constants and set(examples) & set(constants):  # an enumeration
            return rng.choice(examples + constants)
        if choice < 0.35:
            return text
        if choice < 0.5 and (alphabet := sorted(set("".join(examples)))):
            return "".join(rng.choices(rng.choices(alphabet, k=4), k=rng.randint(1, max(map(len, examples)) + 1)))
        if choice < 0.6 and " " in text:
            return " ".join(rng.choices(" ".join(examples).split(" "), k=rng.randint(1, 6)))
        if choice < 0.7 and (seeds := self._find_seeds(shape, True)):
            return rng.choice(seeds)
        return self.mutate_string(shape, text)

    def _find_seeds(self, shape: Shape, is_text: bool) -> list[str]:
        """Return whole sample strings: the examples, the task's quoted strings, and the usual forms for the name."""
        seeds = [example for example in shape.examples if isinstance(example, str)]
        if is_text:
            seeds += [text for text in self._description.strings if len(text) > 2]
        for pattern, usual in _SEEDS_BY_NAME.items():
            is_named = any(re.search(rf"(^|_)({pattern})", name) for name in shape.names[:6])
            if is_named or (is_text and not seeds and self._description.mentions(pattern)):
                return seeds + usual
        return seeds

    def _join_parts(self, shape: Shape, spread: int, moment: datetime) -> str:
        separator, parts = self._rng.choice(list(shape.get_children(PART).items()))
        positions = [child for key, child in parts.children.items() if isinstance(key, tuple)]
        is_fixed = bool(positions) and (parts.votes["row"] >= 3 or self._rng.random() < 0.5)
        members = positions if is_fixed else [parts.get_child(ELEMENT)] * self._rng.randint(1, 5)
        return separator.join(
            self._rng.choice(_WORDS[: 3 * spread])
            if separator == " " and not (member.constants or member.fragments)
            else self.sample_string(member, separator == "\n", spread, moment)
            for member in members
        )

    def _sample_text(self, shape: Shape, spread: int) -> str:
        rng = self._rng
        if rng.random() < 0.2:
            return "".join(rng.choices(rng.choice(["ab", "abc", "aAbB", "abe1 "]), k=rng.randint(1, 8)))
        words = rng.sample(_WORDS, min(spread, 10)) + shape.fragments[:4] + self._description.strings[:4]
        separators = [" "] * 6 + rng.choice([[], [], [", ", ". "], ["  ", "\n"], ["\n", "\n\n", "! "], ["-", "_"]])
        text = "".join(rng.choice(words) + rng.choice(separators) for _ in range(rng.randint(1, 7)))
        return text if rng.random() < 0.15 else text.rstrip(" ")


def _get_alphabet(shape: Shape) -> list[str]:
    constants = shape.children[ELEMENT].get_constants() if ELEMENT in shape.children else []
    return [constant for constant in constants if isinstance(constant, str)]


def _format_time(moment: datetime, time_format: str) -> str:
    return re.sub(r"%[a-zA-Z]", lambda directive: moment.strftime(directive[0]), time_format)
