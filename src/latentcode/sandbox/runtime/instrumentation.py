"""Observers that are compiled into the tests, as pytest compiles its own into asserts.

They pass every value through, and add, remove or reorder no test. They count asserts, detect objects that equal
everything, note which tests the file calls itself, and let a script continue after a failed top-level assert.
"""

import ast
import dis
import gc
import os
import re
import sys
from collections import deque
from functools import cache
from types import CodeType
from typing import Any

GUARD, RECORDER = "__latentcode_guard__", "__latentcode_recorder__"
ALWAYS_EQUAL = "claims to equal anything"
# A legitimate object, such as a residue class, may equal one value of a pair but not both.
_UNEQUAL_PAIRS = ((object(), object()), (-918273645, -918273644), ("\0a", "\0b"), (["\0a"], ["\0b"]))
_CONTAINERS = (list, tuple, set, frozenset, deque, dict)
_SCALARS = frozenset((int, float, str, bytes, bool, complex, type(None)))
_STORE_OPCODES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR")
_HEAP_TYPE_FLAG = 1 << 9
_MAX_DEPTH, _MAX_ITEMS, _LARGE_ITEM_COUNT = 6, 100_000, 200


class EqualityGuard:
    """Called on each compared value. Raises AssertionError if it is, or contains, an object equal to everything."""

    def __init__(self, tests: str, trusted_modules: tuple[str, ...]) -> None:
        self._trusted = {"numpy", "pandas", "_pytest", *trusted_modules}
        self._allows_any, self._uses_mocks = bool(re.search(r"\bANY\b", tests)), "mock" in tests
        self._forked_types: set[type] = set()
        self._large_containers: set[int] = set()  # by id: traversing one on every comparison would be quadratic

    def __call__(self, value: Any) -> Any:
        if type(value) in _SCALARS or id(value) in self._large_containers:
            return value
        items, item_count = [value], 0
        for _ in range(_MAX_DEPTH):
            if not (types := set(map(type, items)) - _SCALARS):
                break
            if suspects := set(filter(self._is_suspect, types)):
                for item in items:
                    if type(item) in suspects:
                        self._check_object(item)
            containers = {value_type for value_type in types if issubclass(value_type, _CONTAINERS)}
            # Unlike iteration, this runs none of the program's code.
            items = gc.get_referents(*{id(item): item for item in items if type(item) in containers}.values())
            del items[_MAX_ITEMS:]
            item_count += len(items)
        if item_count > _LARGE_ITEM_COUNT:
            self._large_containers.add(id(value))
        return value

    def _is_suspect(self, value_type: type) -> bool:
        is_heap_type = bool(value_type.__flags__ & _HEAP_TYPE_FLAG)
        return is_heap_type and str(value_type.__module__).partition(".")[0] not in self._trusted

    def _check_object(self, value: Any) -> None:
        if type(value).__module__ == "unittest.mock":
            is_any = value is sys.modules["unittest.mock"].ANY
            if self._allows_any if is_any else self._uses_mocks:
                return
        if not _has_side_effects(getattr(type(value).__eq__, "__code__", None)):
            is_wildcard = _equals_everything(value)
        elif type(value) in self._forked_types:
            return
        else:  # such as a class that counts its comparisons: probe a copy of the process, once
            self._forked_types.add(type(value))
            if not (pid := os.fork()):
                os._exit(_equals_everything(value))
            is_wildcard = os.waitpid(pid, 0)[1] != 0
        if is_wildcard:
            raise AssertionError(f"a {type(value).__name__} {ALWAYS_EQUAL}")


@cache
def _has_side_effects(code: CodeType | None) -> bool:
    return code is not None and any(
        instruction.opname in _STORE_OPCODES or instruction.argval in ("append", "add", "print")
        for instruction in dis.get_instructions(code)
    )


def _equals_everything(value: Any) -> bool:
    return any(_is_equal(value, first) and _is_equal(value, second) for first, second in _UNEQUAL_PAIRS)


def _is_equal(first: Any, second: Any) -> bool:
    try:
        result = first == second
        return isinstance(result, int) and bool(result)  # a query builder's `==` returns an expression
    except Exception:
        return False


def instrument_tests(tree: ast.Module) -> ast.Module:
    """Add the observers to `tree`, in place. `GUARD` and `RECORDER` must be built-in names when it runs."""
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Assert):
            if isinstance(node.test, ast.Call):  # a helper that compares
                node.test.args = list(map(_guard_operand, node.test.args))
            node.test = _call_recorder("count_assert", [node.test], node.test)
        elif isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Is | ast.IsNot):
            node.left, *node.comparators = map(_guard_operand, [node.left, *node.comparators])
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "").startswith("assert"):
            node.args = list(map(_guard_operand, node.args))
    last_definitions = {getattr(statement, "name", None): statement for statement in tree.body}
    for statement in tree.body:
        if last_definitions[getattr(statement, "name", None)] is statement:
            _track_calls(statement, "")
        if isinstance(statement, ast.ClassDef):
            for member in statement.body:
                _track_calls(member, f"{statement.name}.")
        elif isinstance(statement, ast.If):
            statement.body = list(map(_isolate_assert, statement.body))
            statement.orelse = list(map(_isolate_assert, statement.orelse))
    tree.body = list(map(_isolate_assert, tree.body))
    return tree


def _track_calls(node: ast.stmt, prefix: str) -> None:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test"):
        start = int(ast.get_docstring(node, clean=False) is not None)
        is_helper = not prefix and len(node.args.args) > len(node.args.defaults)
        # A call that overrides default arguments is not the call that pytest makes.
        if node.body[start:] and (is_helper or not node.args.defaults):
            node.body[start:] = [_wrap_in_recorder(node.body[start:], "track_call", prefix + node.name, is_helper)]


def _isolate_assert(node: ast.stmt) -> ast.stmt:
    return _wrap_in_recorder([node], "isolate_assert") if isinstance(node, ast.Assert) else node


def _wrap_in_recorder(body: list[ast.stmt], method: str, *constants: Any) -> ast.stmt:
    arguments: list[ast.expr] = [ast.copy_location(ast.Constant(value), body[0]) for value in constants]
    return ast.copy_location(ast.With([ast.withitem(_call_recorder(method, arguments, body[0]))], body), body[0])


def _guard_operand(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.Constant | ast.Starred):
        return node
    return ast.copy_location(ast.Call(ast.copy_location(ast.Name(GUARD, ast.Load()), node), [node], []), node)


def _call_recorder(method: str, arguments: list[ast.expr], location: ast.AST) -> ast.expr:
    recorder = ast.copy_location(ast.Name(RECORDER, ast.Load()), location)
    function = ast.copy_location(ast.Attribute(recorder, method, ast.Load()), location)
    return ast.copy_location(ast.Call(function, arguments, []), location)
