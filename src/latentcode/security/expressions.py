"""Abstract evaluation of expressions."""

import ast
import builtins
import sys
from abc import ABC, abstractmethod
from functools import reduce

from latentcode.languages.python.syntax import Definition
from latentcode.security.guards import evaluate_comparison, negate_condition
from latentcode.security.hazards import CODE, DATA, HAZARDS
from latentcode.security.lattice import create_literal, create_source, join_values, merge_values
from latentcode.security.library_models import get_attribute, get_element, resolve_import
from latentcode.security.scopes import Scope, State
from latentcode.security.strings import concatenate_strings, evaluate_division, format_template, is_numeric_format
from latentcode.security.taint_values import CLEAN, EMPTY_VALUE, UNKNOWN, Origin, Taint, TaintValue

_STDLIB_NAMES = sys.stdlib_module_names | set(dir(builtins))
_CONVENTIONAL_IMPORTS = {"request": "flask.request", "np": "numpy", "pd": "pandas"}
Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


def get_variable_name(node: ast.AST) -> str:
    """Return "a" or "a.b" if `node` is such a name or attribute, else ""."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def get_loop_item(value: TaintValue) -> TaintValue:
    """Return an item of the iterable `value`. It keeps its origin, so a guard on each item clears the iterable."""
    flags = value.flags - {"collection", "split", "listing", "json"} | ({"characters"} if value.text else set())
    flags |= {"segment"} if "split" in value.flags else set()
    return TaintValue(value.taint, value.name, literals=value.literals, flags=flags)


class ExpressionAnalyzer(ABC):
    """Evaluates expressions to `TaintValue`s. Subclasses add statements and calls."""

    def __init__(self) -> None:
        self.scope = Scope(State())
        self.base_origins: set[Origin] = set()
        self.star_import_module = ""  # the module of the last `import *`

    @abstractmethod
    def evaluate_call(self, node: ast.Call) -> TaintValue: ...

    @abstractmethod
    def get_member(self, owner: TaintValue, name: str) -> TaintValue: ...

    @abstractmethod
    def assign_target(self, target: ast.expr, value: TaintValue) -> None: ...

    @abstractmethod
    def evaluate_definition(self, node: ast.Lambda | Definition) -> TaintValue: ...

    def evaluate(self, node: ast.AST | None) -> TaintValue:
        """Return the value of `node`, without the taint that the guards on the current path have cleared."""
        return self._evaluate_node(node).apply_guards(self.scope.state.cleared)

    def _evaluate_node(self, node: ast.AST | None) -> TaintValue:
        match node:
            case ast.Name():
                return self.resolve_name(node.id)
            case ast.Constant():
                return create_literal(node.value)
            case ast.Call():
                return self.evaluate_call(node)
            case ast.Attribute():
                variable = self.scope.state.variables.get(get_variable_name(node))
                return variable or self.evaluate_attribute(self.evaluate(node.value), node.attr)
            case ast.JoinedStr():
                return concatenate_strings([self.evaluate(part) for part in node.values], self.base_origins)
            case ast.FormattedValue() if is_numeric_format(f"{{:{self.evaluate(node.format_spec).text}}}"):
                return self.evaluate(node.value).drop_hazards(HAZARDS)
            case ast.FormattedValue() if node.conversion == ord("r"):
                return self.evaluate(node.value).drop_hazards(CODE)
            case ast.FormattedValue() | ast.Await() | ast.Starred():
                return self.evaluate(node.value)
            case ast.BinOp():
                return self._evaluate_binary_op(node)
            case ast.Compare():
                left, right, *others = [self.evaluate(operand) for operand in (node.left, *node.comparators)]
                return EMPTY_VALUE if others else evaluate_comparison(left, node.ops[0], right, self.base_origins)
            case ast.BoolOp():
                return self._evaluate_bool_op(node)
            case ast.UnaryOp():
                operand = self.evaluate(node.operand)
                if isinstance(node.op, ast.USub) and isinstance(operand.constant, int):
                    return create_literal(-operand.constant)
                return negate_condition(operand) if isinstance(node.op, ast.Not) else EMPTY_VALUE
            case ast.Subscript():
                return get_element(self.evaluate(node.value), self.evaluate(node.slice))
            case ast.Tuple() | ast.List() | ast.Set():
                values = [self.evaluate(element) for element in node.elts]
                is_ordered = not any(isinstance(element, ast.Starred) for element in node.elts)
                types = frozenset(value.name for value in values) & {"int", "float", "str", "list", "dict"}
                collection = merge_values([*values, TaintValue(literals=types)]).add_flags("collection")
                if all("separator" in value.flags for value in values):
                    collection = collection.add_flags("separator")
                return collection._replace(items=dict(enumerate(values)) if is_ordered else None)
            case ast.Dict():
                return self._evaluate_dict(node)
            case ast.IfExp():
                test = self.evaluate(node.test)
                body = self._evaluate_guarded(test.if_true, node.body)
                return join_values(body, self._evaluate_guarded(test.if_false, node.orelse))
            case ast.NamedExpr():
                self.assign_target(node.target, value := self.evaluate(node.value))
                return value
            case ast.Lambda():
                return self.evaluate_definition(node)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._evaluate_comprehension(node)
            case ast.Yield() | ast.YieldFrom():
                self.scope.returns.append((self.evaluate(node.value), self.scope.state.cleared, node.lineno))
            case ast.Slice():
                return merge_values(self.evaluate_children(node))
            case ast.expr():  # t-strings, and any later syntax. A t-string is not HTML until it is rendered.
                return TaintValue(merge_values(self.evaluate_children(node)).taint)
        return EMPTY_VALUE

    def evaluate_children(self, node: ast.AST) -> list[TaintValue]:
        """Evaluate the outermost expressions below `node`, except those in nested statements, and return them."""
        values = []
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                values.append(self.evaluate(child))
            elif not isinstance(child, ast.stmt):
                values += self.evaluate_children(child)
        return values

    def resolve_name(self, name: str) -> TaintValue:
        """Return the value of the variable, module or built-in `name`."""
        if scope := self.scope.find_defining_scope(name):
            return scope.state.variables[name]
        if name in _STDLIB_NAMES or name in _CONVENTIONAL_IMPORTS or not name.islower():
            return resolve_import(_CONVENTIONAL_IMPORTS.get(name, name))
        if self.star_import_module and name.startswith(("load", "unsafe_load")):
            return resolve_import(f"{self.star_import_module}.{name}")
        # A name that this file never defines is untrusted for evaluation and deserialization.
        return create_source("unknown", name, hazards=CODE | DATA)._replace(name=name)

    def evaluate_attribute(self, owner: TaintValue, name: str) -> TaintValue:
        """Return the attribute `name` of `owner`."""
        if owner.definition or "self" in owner.flags:
            return self.get_member(owner, name)
        return get_attribute(owner, name)

    def _evaluate_guarded(self, cleared: Taint, node: ast.expr) -> TaintValue:
        before = self.scope.state.cleared
        self.scope.state.cleared |= cleared
        value = self.evaluate(node)
        self.scope.state.cleared = before
        return value

    def _evaluate_bool_op(self, node: ast.BoolOp) -> TaintValue:
        is_and, passed, values, exit_guards = isinstance(node.op, ast.And), CLEAN, [], []
        for operand in node.values:
            values.append(value := self._evaluate_guarded(passed, operand))
            on_continue, on_exit = (value.if_true, value.if_false) if is_and else (value.if_false, value.if_true)
            exit_guards.append(passed | on_exit)
            passed |= on_continue
        exited = frozenset.intersection(*exit_guards)
        result = values[-1] if is_and else reduce(join_values, values)
        true, false = (passed, exited) if is_and else (exited, passed)
        return result._replace(constant=UNKNOWN, if_true=true, if_false=false)

    def _evaluate_binary_op(self, node: ast.BinOp) -> TaintValue:
        operator, operands = type(node.op), []
        left: ast.expr = node
        while isinstance(left, ast.BinOp) and type(left.op) is operator:  # a long sum must not recurse
            operands.append(left.right)
            left = left.left
        values = [self.evaluate(operand) for operand in (left, *reversed(operands))]
        if operator is ast.Add:
            return concatenate_strings(values, self.base_origins)
        if operator is ast.Div:
            return evaluate_division(values, self.base_origins)
        if operator is ast.Mod and len(values) == 2:
            return format_template(values[0], values[1].items or {0: values[1]}, self.base_origins)
        if operator is ast.Sub and "collection" in values[0].flags:  # the set difference with an allow-list
            membership = evaluate_comparison(values[0], ast.In(), values[1], self.base_origins)
            return merge_values(values)._replace(if_false=membership.if_true)
        return merge_values(values)

    def _evaluate_dict(self, node: ast.Dict) -> TaintValue:
        pairs = [(self.evaluate(key), self.evaluate(value)) for key, value in zip(node.keys, node.values, strict=True)]
        items = {key.constant: value for key, value in pairs if key.constant is not UNKNOWN}
        mapping = merge_values(value for pair in pairs for value in pair).add_flags("collection", "json")
        builtins_table = items.get("__builtins__")
        if builtins_table and (builtins_table.is_falsy or "collection" in builtins_table.flags):
            mapping = mapping.add_flags("no builtins")
        return mapping._replace(items=items if len(items) == len(pairs) else None)

    def _evaluate_comprehension(self, node: Comprehension) -> TaintValue:
        outer_state = self.scope.state
        self.scope.state = outer_state.fork_branch()
        for generator in node.generators:
            self.assign_target(generator.target, get_loop_item(source := self.evaluate(generator.iter)))
            for condition in generator.ifs:
                self.scope.state.cleared |= self.evaluate(condition).if_true
        value = self.evaluate(node.key if isinstance(node, ast.DictComp) else node.elt)
        if isinstance(node, ast.DictComp) and node.value:  # `{**item for ...}` has only a key
            value = self.evaluate(node.value)
        if "archive" in value.flags and has_checked_members(value, self.scope.state.cleared):
            value = EMPTY_VALUE
        self.scope.state = outer_state
        collection = merge_values([value]).add_flags("collection", *value.flags & {"separator"})
        return collection._replace(if_true=value.if_true, if_false=value.if_false, owner=source)


def has_checked_members(archive: TaintValue, cleared: Taint) -> bool:
    """Return whether `cleared` has a path guard on the member names of `archive`, an archive or one of its members."""
    sources = {origin[:2] for origin, _ in archive.taint}
    return any(hazard == "traversal" and origin[:2] in sources for origin, hazard in cleared)
