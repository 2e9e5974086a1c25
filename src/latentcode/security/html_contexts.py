"""CWE-079 where HTML escaping is not enough: URL attributes, scripts, event handlers and unquoted attributes."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product

from latentcode.security.hazards import URL
from latentcode.security.taint_values import Taint, TaintValue

_SCRIPT_SCHEMES = ("javascript:", "vbscript:", "data:")
# The source of an image, video or audio element runs no script.
_URL_ATTRIBUTE = re.compile(
    r"""(?:<(?!img|video|audio|source|track|input)\w+\s(?:[^<>]*\s)?(?:src|data)|[\s:](?:href|(?:form)?action))"""
    r"""\s*=\s*["']?\s*$""",
    re.IGNORECASE,
)
_TEMPLATE_VARIABLE = re.compile(r"\{\{-?\s*(\w+)((?:\.\w+)*)\s*(?:\|\s*(?:e|escape|safe|trim)\s*)*-?\}\}")
_CONTEXT_LENGTH = 300
# `_find_contexts` writes "\0INDEX\0" for each non-literal part, and "\x01" where the parser state becomes unknown.
_PLACEHOLDER = re.compile(r"\0(\d+)\0")
_START_TAG = re.compile(
    r"""<!--.*?(?:-->|\Z)|<(?=[a-z])(?P<is_script>script(?![\w-]))?"""
    r"""(?P<attributes>(?:=\s*+"[^"\x01]*+"?|=\s*+'[^'\x01]*+'?|[^>\x01])*+)"""
    r"""(?(is_script)(?P<script>.*?)(?:</script|\x01|\Z))""",
    re.IGNORECASE | re.DOTALL,
)
_ATTRIBUTE = re.compile(r"""(?<=[\s"'/])([^\s="'/]++)\s*+=\s*+("[^"]*+"?|'[^']*+'?|\S*+)""")
_DATA_SCRIPT = re.compile(r"""\stype\s*=\s*["']?(?:application/(?:ld\+)?json|text/(?:plain|html|[\w-]*template))""")
_ADVICE = {
    "script": "HTML escaping does not protect a script or an event handler. Pass the value in a quoted data attribute.",
    "unquoted": "HTML escaping does not protect an unquoted attribute. Quote the attribute and escape its value.",
    "scheme": "Escaping does not stop a javascript: URL. Check that its scheme is http or https.",
}
_CONTEXT_ORIGIN = "HTML context"


def are_safe_prefixes(prefixes: Collection[str]) -> bool:
    """Return whether no URL that starts with one of `prefixes` can have a scheme that runs a script."""
    lowered = [prefix.strip().lower() for prefix in prefixes]
    pairs = product(lowered, _SCRIPT_SCHEMES)
    return bool(lowered) and not any(scheme.startswith(prefix) or prefix.startswith(scheme) for prefix, scheme in pairs)


def find_context_taint(parts: Sequence[TaintValue]) -> Taint:
    """Return markup taint if one of the concatenated `parts` has a hazard that its position in the HTML exposes."""
    hazards = {hazard for part, hazard in _find_contexts(parts) if part.select_taint({hazard})}
    # A separate origin, so that a guard against `<` does not clear it.
    return frozenset(((_CONTEXT_ORIGIN, hazard), "markup") for hazard in hazards)


def _find_contexts(parts: Sequence[TaintValue]) -> Iterator[tuple[TaintValue, str]]:
    """Yield (part, hazard) for each of `parts` that starts a URL, or is inside a script or an unquoted attribute."""
    prefix, pieces = "", []
    for index, part in enumerate(parts):
        if part.select_taint(URL) and _URL_ATTRIBUTE.search(prefix):
            yield part, "scheme"
        prefix = (prefix + (part.text or "_"))[-_CONTEXT_LENGTH:]
        # A nested HTML fragment may close the current tag or script.
        pieces.append(part.text.replace("\0", "_") or f"\0{index}\0" + "\x01" * ("html" in part.flags))
    spans = []
    for tag in _START_TAG.finditer("".join(pieces)):
        if tag["script"] and not _DATA_SCRIPT.search(tag["attributes"].lower()):
            spans.append((tag["script"], "script"))
        for name, value in _ATTRIBUTE.findall(tag["attributes"] or ""):
            if name.lower().startswith("on"):
                spans.append((value, "script"))
            if not value.startswith(('"', "'")):
                spans.append((value, "unquoted"))
    for text, hazard in spans:
        yield from ((parts[int(index)], hazard) for index in _PLACEHOLDER.findall(text))


def split_template(template: str, variables: Mapping[str, TaintValue]) -> Iterator[TaintValue]:
    """Yield the literal text of a Jinja or Django `template` and the `variables` that it inserts, in order."""
    position = 0
    for match in _TEMPLATE_VARIABLE.finditer(template):
        value = variables.get(match[1], TaintValue())
        for attribute in match[2].split(".")[1:]:
            value = (value.items or {}).get(attribute) or value.derive_value(attribute)
        yield from (TaintValue(constant=template[position : match.start()]), value)
        position = match.end()


def get_html_advice(taint: Taint) -> str:
    """Return the fix for HTML that has `taint`."""
    hazards = {origin[1] if origin[0] == _CONTEXT_ORIGIN else None for origin, _ in taint}
    if hazards != {None, "scheme"} and hazards & _ADVICE.keys():  # unescaped text takes priority over a URL
        return next(advice for hazard, advice in _ADVICE.items() if hazard in hazards)
    return "Escape it with html.escape, or use a template that escapes."
