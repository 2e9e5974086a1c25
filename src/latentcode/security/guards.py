"""Guards: conditions that exclude hazards. A result's `if_true` and `if_false` hold the taint that it clears."""

import ast
import string

from latentcode.security import character_sets
from latentcode.security.character_sets import ASCII, find_excluded_hazards, find_matched_characters
from latentcode.security.hazards import CODE, DATA, HAZARDS, PATH, URL
from latentcode.security.html_contexts import are_safe_prefixes
from latentcode.security.lattice import merge_values
from latentcode.security.taint_values import CLEAN, EMPTY_VALUE, UNKNOWN, Call, Origin, Taint, TaintValue, split_names

_CHARACTER_TESTS = {
    **dict.fromkeys(("isdigit", "isdecimal", "isnumeric"), string.digits),
    **dict.fromkeys(("isalnum", "isalpha", "isidentifier"), string.ascii_letters + string.digits + "_"),
    "isspace": " ",
}
_NUMERIC_TYPES = split_names("int float bool complex decimal.Decimal numbers.Number uuid.UUID")
_EXECUTING_NODES = split_names("ast.Call ast.Import ast.ImportFrom ast.AST ast.expr ast.stmt")


def negate_condition(value: TaintValue) -> TaintValue:
    """Return the logical negation of the condition `value`."""
    return TaintValue(if_true=value.if_false, if_false=value.if_true)


def record_base_directory(directory: TaintValue, bases: set[Origin]) -> None:
    """Add the origins of `directory` to `bases`: a parameter that is used as a base directory is a trusted path."""
    if "path" not in directory.flags:
        bases.update(origin for origin, _ in directory.taint if origin[0] != "request")


def evaluate_comparison(left: TaintValue, operator: ast.cmpop, right: TaintValue, bases: set[Origin]) -> TaintValue:
    """Return the condition `left operator right`, and add any base directory in it to `bases`."""
    match operator:
        case ast.Eq() | ast.Is():
            return _evaluate_equality(left, right, bases)
        case ast.NotEq() | ast.IsNot():
            return negate_condition(_evaluate_equality(left, right, bases))
        case ast.In():
            return _evaluate_membership(left, right, bases)
        case ast.NotIn():
            return negate_condition(_evaluate_membership(left, right, bases))
        case ast.LtE() if "collection" in left.flags:
            return _evaluate_membership(left, right, bases)
        case ast.GtE() if "collection" in right.flags:
            return _evaluate_membership(right, left, bases)
    return EMPTY_VALUE


def evaluate_predicate(call: Call, bases: set[Origin]) -> TaintValue | None:
    """Return the condition that `call` tests, or None if it is not a known predicate. Updates `bases`."""
    subject, first = call.receiver, call.get_argument(0)
    match call.method:
        case "startswith" if first.literals and all(text.startswith("..") or text == "/" for text in first.literals):
            has_traversal = "resolved" in subject.flags and first.literals != {"/"}
            is_relative = "/" in first.literals or "relative" in subject.flags
            hazards = ["traversal"] * has_traversal + ["absolute"] * is_relative
            return TaintValue(if_true=subject.select_taint(URL), if_false=subject.select_taint(hazards))
        case "startswith":
            has_safe_scheme = not first.taint and are_safe_prefixes(first.literals)
            cleared = subject.select_taint(URL if has_safe_scheme else ())
            return TaintValue(if_true=cleared | _check_prefix(subject, first, bases))
        case "is_relative_to" if first.text not in ("/", "."):
            return TaintValue(if_true=check_containment(subject, first, bases))
        case "url_has_allowed_host_and_scheme" | "is_safe_url":
            return TaintValue(if_true=call.get_argument(0, "url").select_taint(URL))
        case "url" if call.name == "validators.url":
            return TaintValue(if_true=first.select_taint(URL))
        case "isabs" | "is_absolute":
            return TaintValue(if_false=(first if call.args else subject).select_taint({"absolute"}))
        case "match" | "fullmatch" | "search" | "findall" if "re." in call.name or "regex" in call.name:
            is_compiled = subject.literals and subject.text
            pattern, text = (subject, first) if is_compiled else (first, call.get_argument(1, "string"))
            if not pattern.text:
                return EMPTY_VALUE
            matched = find_matched_characters(pattern.text) if call.method in ("search", "findall") else frozenset()
            excluded = find_excluded_hazards(character_sets.find_allowed_characters(pattern.text, call.method))
            if are_safe_prefixes(character_sets.find_prefixes(pattern.text, call.method)):
                excluded |= URL
            match = merge_values([text]).drop_hazards(excluded)
            if_false = text.select_taint(find_excluded_hazards(ASCII - matched))
            return match._replace(if_true=text.select_taint(excluded), if_false=if_false)
        case "issubset":
            return _evaluate_membership(subject, first, bases)
        case "issuperset":
            return _evaluate_membership(first, subject, bases)
        case "isinstance":
            return _evaluate_isinstance(first, call.get_argument(1))
        case "any" | "all" | "bool":
            # A guard on one item does not clear the other items.
            sources = {origin[0] for origin, _ in (first.owner or EMPTY_VALUE).taint}
            true, false = (
                frozenset(entry for entry in guards if call.method != weak_method or entry[0][0] not in sources)
                for guards, weak_method in ((first.if_true, "any"), (first.if_false, "all"))
            )
            return TaintValue(if_true=true, if_false=false)
        case "compare_digest":
            signatures = [side for side in call.args if "signature" in side.flags]
            return TaintValue(if_true=merge_values(signatures).select_taint(DATA))
        case method if method in _CHARACTER_TESTS:
            return TaintValue(if_true=subject.select_taint(find_excluded_hazards(_CHARACTER_TESTS[method])))
    return None


def check_containment(path: TaintValue, directory: TaintValue, bases: set[Origin]) -> Taint:
    """Return the taint cleared if `path` is inside `directory`, and update `bases`. `..` requires a normalized path."""
    record_base_directory(directory, bases)
    return path.select_taint(PATH if "resolved" in path.flags else {"absolute"})


def _check_prefix(path: TaintValue, prefix: TaintValue, bases: set[Origin]) -> Taint:
    """Return the taint that `prefix` clears: none without a separator, as `/srv/app-old` starts with `/srv/app`."""
    cleared = check_containment(path, prefix, bases)
    return cleared if "separator" in prefix.flags else CLEAN


def _check_scheme(scheme: TaintValue, allowed: TaintValue) -> TaintValue:
    is_safe = are_safe_prefixes([f"{text}:" for text in allowed.literals])
    return TaintValue(if_true=(scheme.owner or EMPTY_VALUE).select_taint(URL if is_safe else ()))


def _evaluate_equality(left: TaintValue, right: TaintValue, bases: set[Origin]) -> TaintValue:
    cleared = CLEAN
    if len(right.taint) > len(left.taint):
        left, right = right, left
    if "segment" in left.flags and right.text == "..":
        return TaintValue(if_false=left.select_taint({"traversal"}))
    for value, other in ((left, right), (right, left)):
        if "scheme" in value.flags:
            return _check_scheme(value, other)
        if "string prefix" in value.flags:
            return TaintValue(if_true=_check_prefix(value, other, bases))
        is_base = {"resolved", "path"} <= value.flags and "path" not in other.flags and bool(other.taint)
        if "ancestor" in value.flags or is_base:
            return TaintValue(if_true=check_containment(value, other, bases))
        if other.constant is None or other.constant is False:
            return negate_condition(value) if other.constant is False else TaintValue(if_false=value.if_true)
        if other.constant is True:
            return TaintValue(if_true=value.if_true, if_false=value.if_false)
        if "signature" in value.flags:
            return TaintValue(if_true=value.select_taint(DATA))
        if "syntax" in value.flags:
            return _evaluate_isinstance(value, other) if "type" in value.flags else EMPTY_VALUE
        cleared |= value.select_taint(HAZARDS - {hazard for _, hazard in other.taint})
    return TaintValue(if_true=cleared)


def _evaluate_membership(item: TaintValue, container: TaintValue, bases: set[Origin]) -> TaintValue:
    if "scheme" in item.flags:
        return _check_scheme(item, container)
    if "ancestor" in container.flags:
        return TaintValue(if_true=check_containment(container, item, bases))
    if "segment" in item.flags and ".." in container.literals:
        return TaintValue(if_false=item.select_taint({"traversal"}))
    if item.literals and not item.taint:  # a deny-list check
        hazards = find_excluded_hazards(ASCII - get_characters(item))
        hazards |= {"traversal"} if item.literals & {"..", "../"} else set()
        return TaintValue(if_false=container.select_taint(hazards))
    if {"syntax", "type"} <= item.flags:
        return _evaluate_isinstance(item, container)
    sources = {origin[0] for origin, _ in item.taint} | {"request"}
    if any(origin[0] in sources for origin, _ in container.select_taint(PATH)) and "listing" not in container.flags:
        return EMPTY_VALUE  # the same source controls the item and the container
    if container.text or "characters" in container.flags or set(map(len, container.literals)) == {1}:
        return TaintValue(if_true=item.select_taint(find_excluded_hazards("".join(container.literals))))
    if "syntax" in item.flags:
        return TaintValue(if_true=item.select_taint(CODE))
    return TaintValue(if_true=item.select_taint(PATH if "listing" in container.flags else HAZARDS))


def get_characters(value: TaintValue) -> set[str]:
    """Return the single characters that `value` may equal."""
    is_character = "characters" in value.flags and value.constant is UNKNOWN
    return {character for text in value.literals if is_character or len(text) == 1 for character in text}


def _evaluate_isinstance(value: TaintValue, types: TaintValue) -> TaintValue:
    names = types.literals or {types.name}
    if "walked" not in value.flags:
        return TaintValue(if_true=value.select_taint(HAZARDS) if names <= _NUMERIC_TYPES else CLEAN)
    allowed = CODE if not names & _EXECUTING_NODES else set() if "ast.Attribute" in names else {"attributes"}
    denied = CODE if "ast.Call" in names else {"attributes"} if "ast.Attribute" in names else set()
    return TaintValue(if_true=value.select_taint(allowed), if_false=value.select_taint(denied))
