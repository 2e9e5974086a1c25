"""Hazards: the ways in which untrusted data is dangerous. Each is tracked separately, as a guard clears only some."""

PATH = frozenset({"traversal", "absolute"})  # may contain `..`; may start at the root
ESCAPED = frozenset({"tags", "quotes", "markup"})  # may contain `<`; may end an attribute; is already injected
SCRIPT = frozenset({"script"})  # may change the syntax of JavaScript
UNQUOTED = frozenset({"unquoted"})  # may contain whitespace, which ends an unquoted attribute
HTML = ESCAPED | SCRIPT | UNQUOTED  # HTML escaping clears only ESCAPED
CODE = frozenset({"builtins", "attributes"})  # the two ways to escape from an evaluated expression
DATA = frozenset({"objects"})  # may deserialize to arbitrary objects
URL = frozenset({"scheme"})  # may start with `javascript:`, which escaping does not change
HAZARDS = PATH | HTML | CODE | DATA | URL
SOURCE_HAZARDS = HAZARDS - {"markup"} | {"input"}  # no guard clears "input"
