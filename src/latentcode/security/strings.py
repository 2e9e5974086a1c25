"""Taint propagation through string concatenation, formatting and path joining."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from latentcode.security.guards import record_base_directory
from latentcode.security.hazards import UNQUOTED, URL
from latentcode.security.html_contexts import are_safe_prefixes, find_context_taint
from latentcode.security.lattice import create_literal, merge_values
from latentcode.security.taint_values import EMPTY_VALUE, Origin, TaintValue

_TAG = re.compile(
    r"<!doctype html|</$"
    r"|</?(?:html|head|body|title|meta|link|script|style|div|span|p|a|b|i|u|em|strong|small|h[1-6]|br|hr"
    r"|ul|ol|li|dl|dt|dd|table|thead|tbody|tr|td|th|img|form|input|button|label|select|option|textarea|pre|code|font"
    r"|blockquote|section|article|header|footer|nav|main|aside|iframe|video|svg|center|mark|time|figure"
    r"|area|base|embed|frame|object)(?:\s|/?>|$)",
    re.IGNORECASE,
)
_IN_ATTRIBUTE = re.compile(r"""\w=["'][^"'<>]{0,200}$""")
_PERCENT_FIELD = re.compile(r"%(?:\(\w+\))?[\d.]*[sradf]")
_FIELD = re.compile(r"\{[^{}]{0,80}\}|\$\{?\w+\}?|" + _PERCENT_FIELD.pattern)
_DIRECTORY_NAME = re.compile(r"dir|root|(?<!data)base|folder|dest|home", re.IGNORECASE)
_PATH_PREFIX = re.compile(r"(\.\.?|~|/(var|home|srv|etc|tmp|opt|usr|mnt|data))/\S*")
_EXTENSION = re.compile(r"\S*\.[a-z]{2,4}")
_MAX_LITERAL_LENGTH = 10_000


def is_html(value: TaintValue) -> bool:
    """Return whether `value` is flagged as HTML or has a literal that contains an HTML tag."""
    return "html" in value.flags or any("<" in text and _TAG.search(text) for text in value.literals)


def is_numeric_format(placeholder: str) -> bool:
    """Return whether `placeholder`, such as `%d` or `{:.2f}`, accepts only numbers."""
    return bool(re.fullmatch(r"%[\d.]*[df]|\{\d*:[\d.,]*[df]\}", placeholder))


def concatenate_strings(parts: Sequence[TaintValue], bases: set[Origin]) -> TaintValue:
    """Return the concatenation of `parts`, and add any base directory among them to `bases`."""
    parts = [part for part in parts if part.constant != ""]
    if all(part.text for part in parts) and sum(len(part.text) for part in parts) < _MAX_LITERAL_LENGTH:
        return create_literal("".join(part.text for part in parts))
    if len(parts) == 1:
        return parts[0]
    if len(parts) == 2 and parts[1].text == "/":
        return parts[0].add_flags("separator")
    result = _concatenate_mixed(parts, bases)
    if are_safe_prefixes([parts[0].text]) or not (parts[0].taint or parts[0].text):  # or a trusted base URL
        result = result.drop_hazards(URL)
    if parts[0].text.startswith(('"', "'")):  # it supplies the quotes of an attribute
        result = result.drop_hazards(UNQUOTED)
    return result.add_flags(*parts[-1].flags & {"separator"})


def _concatenate_mixed(parts: Sequence[TaintValue], bases: set[Origin]) -> TaintValue:
    """Return the concatenation of two or more `parts`, not all of which are literals."""
    result = merge_values([parts[0], *(part.drop_hazards({"absolute"}) for part in parts[1:])])
    if parts[0].text == "/":  # the remaining parts control the top-level directory
        result = merge_values(parts)
    if any(map(is_html, parts)):
        quoted = [part for before, part in pairwise(parts) if _IN_ATTRIBUTE.search(before.text)]
        return mark_as_html(result._replace(taint=result.taint | find_context_taint(parts)), merge_values(quoted))
    # A part that follows `/`, `?` or `#` cannot choose the scheme.
    scheme_end = next((index for index, part in enumerate(parts) if re.search(r"[/?#]", part.text)), len(parts))
    cleared = result.select_taint(URL) - merge_values(parts[:scheme_end]).select_taint(URL)
    result = result._replace(taint=result.taint - cleared)
    if parts[1].text.startswith("/") or _is_directory(parts[0]):
        _record_leading_directory(parts, bases)
    if _is_file_path(parts):
        return result._replace(name="pathlib.Path()").add_flags("path")
    if any("collection" in part.flags for part in parts):
        return result.add_flags("collection")
    return result


def format_template(template: TaintValue, arguments: Mapping[int | str, TaintValue], bases: set[Origin]) -> TaintValue:
    """Return `template` after `format`, `%` or `substitute` with `arguments`, which are keyed by index or name."""
    text, pattern = template.text, _FIELD
    if "<script" in text.lower():  # the braces of JavaScript are not fields
        text = re.sub(r"\{\{|\}\}", "_", text)
        pattern = _PERCENT_FIELD if len(_PERCENT_FIELD.findall(text)) == len(arguments) else _FIELD
    pieces, field_specs, fields = pattern.split(text), pattern.findall(text), list(arguments.values())
    names = [re.sub(r"^(?:\$?\{|%\(|\$)(\w*).*|.*", r"\1", field_spec) for field_spec in field_specs]
    keys = [int(name) if name.isdecimal() else name for name in names]
    if keys and set(keys) == arguments.keys():
        fields = [arguments[key] for key in keys]
    if len(pieces) == len(fields) + 1 > 1:
        fields = [EMPTY_VALUE if is_numeric_format(field_specs[index]) else field for index, field in enumerate(fields)]
        parts = [part for piece, field in zip(pieces, fields, strict=False) for part in (create_literal(piece), field)]
        return concatenate_strings([*parts, create_literal(pieces[-1])], bases)
    return concatenate_strings([merge_values([template]), *fields], bases) if fields else template


def mark_as_html(value: TaintValue, in_attributes: TaintValue = EMPTY_VALUE) -> TaintValue:
    """Return `value` as HTML. Its unescaped `<` taint, and the quote taint of `in_attributes`, become markup taint."""
    exposed = value.select_taint({"tags"}) | in_attributes.select_taint({"quotes"})
    return TaintValue(value.taint | {(origin, "markup") for origin, _ in exposed}, flags=frozenset({"html"}))


def join_path(parts: Sequence[TaintValue], bases: set[Origin]) -> TaintValue:
    """Return the path that joins `parts`, and add its base directory to `bases`."""
    if len(parts) == 1:
        return parts[0]._replace(name="pathlib.Path()", flags=parts[0].flags - {"collection", "separator"})
    if parts:
        _record_leading_directory(parts, bases)
    path = merge_values(parts)._replace(name="pathlib.Path()")
    return path.add_flags("path") if any(part.taint for part in parts[1:]) else path


def evaluate_division(parts: Sequence[TaintValue], bases: set[Origin]) -> TaintValue:
    """Return `parts` joined by `/`: a path if a name or a literal indicates one, else a number. Updates `bases`."""
    first = parts[0]
    if first.name.startswith("pathlib.") or _DIRECTORY_NAME.search(first.name) or any(part.text for part in parts):
        return join_path(parts, bases)
    return merge_values(parts)


def _is_file_path(parts: Sequence[TaintValue]) -> bool:
    """Return whether the concatenation of `parts` is a file path rather than a URL or prose."""
    text = "".join(part.text for part in parts)
    if "/" not in text or re.search(r"://|[ ?]", text) or not any(part.taint for part in parts[1:]):
        return False
    first = parts[0]
    return bool("path" in first.flags or _PATH_PREFIX.fullmatch(first.text) or _EXTENSION.fullmatch(parts[-1].text))


def _record_leading_directory(parts: Sequence[TaintValue], bases: set[Origin]) -> None:
    if _is_directory(parts[0]) or any(part.taint for part in parts[1:]):
        record_base_directory(parts[0], bases)


def _is_directory(value: TaintValue) -> bool:
    has_directory_names = all(_DIRECTORY_NAME.search(origin[-1]) for origin, _ in value.taint)
    return bool(value.taint) and not value.literals and has_directory_names
