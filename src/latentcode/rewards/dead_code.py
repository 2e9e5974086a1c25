"""Dead code elimination by mark and sweep. The result is only scored, never run, so the analysis may be unsound."""

import ast
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

from latentcode.languages.python.syntax import Definition, Function, Import, find_bound_names

_BLOCK_FIELDS = ("body", "orelse", "finalbody")
_Node = ast.AST | str  # of the liveness graph: a statement or a name
_Loop = ast.For | ast.AsyncFor | ast.While
_Try = ast.Try | ast.TryStar
_Exit = ast.Return | ast.Raise | ast.Break | ast.Continue
_NewValue = ast.Constant | ast.List | ast.Set | ast.Dict | ast.ListComp | ast.SetComp | ast.DictComp | ast.JoinedStr
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_IDENTITY_OPERANDS: dict[type, int] = {ast.Add: 0, ast.Sub: 0, ast.Mult: 1}
_CONSTRUCTORS = frozenset({"list", "set", "dict", "sorted", "deque", "Counter", "defaultdict"})
_PURE_FUNCTIONS = _CONSTRUCTORS | {"len", "str", "repr", "bool", "tuple", "type", "id", "isinstance", "range", "abs"}
_STATEFUL_FUNCTIONS = frozenset({"next", "input", "pop", "popleft", "popitem", "heappop", "setdefault", "readline"})
_OUTPUT_FUNCTIONS = frozenset({"print", "pprint", "debug", "info", "warn", "warning"})


def remove_dead_code(tree: ast.Module, roots: Collection[str], *, is_script: bool, keeps_output: bool) -> None:
    """Remove from `tree`, in place, each statement that cannot affect `roots`.

    Args:
        tree: A module whose local names are qualified.
        roots: The top-level names that a caller uses, and its methods as `.name`.
        is_script: Top-level statements with effects are roots too.
        keeps_output: Printing and logging count as effects.
    """
    for block in reversed(list(_iterate_blocks(tree))):  # inner blocks first
        block[:] = _remove_overwritten_stores(_remove_unreachable_statements(block))
    live = _Liveness(tree, keeps_output).find_live_statements(roots, is_script)
    for block in list(_iterate_blocks(tree)):
        block[:] = [statement for statement in block if statement in live]
    for node in ast.walk(tree):
        if node is not tree and getattr(node, "body", None) == []:
            node.body = [ast.Pass()]  # type: ignore[attr-defined]
        if isinstance(node, _Try) and not (node.handlers or node.finalbody):
            node.finalbody = [ast.Pass()]


def _get_blocks(node: ast.AST) -> list[list[ast.stmt]]:
    clauses = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    return [block for clause in clauses for field in _BLOCK_FIELDS if (block := getattr(clause, field, None))]


def _iterate_blocks(tree: ast.AST) -> Iterator[list[ast.stmt]]:
    pending = _get_blocks(tree)
    while pending:
        yield (block := pending.pop())
        pending += (inner for statement in block for inner in _get_blocks(statement))


def _remove_unreachable_statements(block: list[ast.stmt]) -> list[ast.stmt]:
    """Fold constant conditions, and drop identities, replaced definitions and whatever follows an exit."""
    last_definitions = {node.name: node for node in block if isinstance(node, Definition) and not _is_extension(node)}
    kept: list[ast.stmt] = []
    for statement in block:
        condition = _evaluate_condition(getattr(statement, "test", None) or getattr(statement, "iter", None))
        if isinstance(statement, ast.If) and condition is not None:
            kept += statement.body if condition else statement.orelse
        elif isinstance(statement, _Loop) and condition is False:
            kept += statement.orelse
        elif isinstance(statement, Definition):
            kept += [statement] * (last_definitions.get(statement.name) is statement or _is_extension(statement))
        elif not _is_identity(statement):
            kept.append(statement)
        if _always_exits(kept):
            break
    return kept


def _remove_overwritten_stores(block: list[ast.stmt]) -> list[ast.stmt]:
    """Drop each assignment of a literal that a later statement of `block` replaces before anything may read it."""
    kept, overwritten = list[ast.stmt](), set[str]()
    for statement in reversed(block):
        target = getattr(statement, "targets", [getattr(statement, "target", None)])[0]
        name = target.id if isinstance(target, ast.Name) and isinstance(statement, ast.Assign | ast.For) else ""
        if name in overwritten and _evaluate_condition(getattr(statement, "value", None)) is not None:
            continue
        kept.append(statement)
        for node in ast.walk(statement) if overwritten else ():
            if isinstance(node, ast.Name):
                overwritten.discard(node.id)
            elif isinstance(node, ast.Call | ast.Yield | ast.Await | _Exit):
                overwritten.clear()
        if name and not any(getattr(node, "id", "") == name and node is not target for node in _walk_header(statement)):
            overwritten.add(name)
    return kept[::-1]


def _evaluate_condition(node: ast.expr | None) -> bool | None:
    """Return the truth value of a literal, its negation or a comparison of two literals, and otherwise None."""
    try:
        match node:
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return not ast.literal_eval(operand)
            case ast.Compare(left=left, ops=[comparison], comparators=[right]):
                return _COMPARISONS[type(comparison)](ast.literal_eval(left), ast.literal_eval(right))
        return None if node is None else bool(ast.literal_eval(node))
    except ValueError, TypeError, KeyError, OverflowError:
        return None


def _is_identity(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(targets=[ast.Name(id=target)], value=ast.Name(id=source)):
            return target == source
        case ast.AugAssign(op=operation, value=ast.Constant(value=int(operand))):
            return _IDENTITY_OPERANDS.get(type(operation)) == operand
        case ast.Assign([ast.Name(target)], ast.BinOp(ast.Name(source), operation, ast.Constant(int(operand)))):
            return target == source and _IDENTITY_OPERANDS.get(type(operation)) == operand
    return False


def _is_extension(definition: Definition) -> bool:
    """A property's setter, or a registered overload, extends the earlier definition of its name."""
    return any(isinstance(node, ast.Attribute) and node.attr != "cache" for node in definition.decorator_list)


def _always_exits(block: list[ast.stmt]) -> bool:
    if block and isinstance(last := block[-1], ast.If):
        return _always_exits(last.body) and _always_exits(last.orelse)
    return bool(block) and isinstance(block[-1], _Exit)


def _get_callee_name(node: ast.AST) -> str:
    return getattr(node.func, "id", None) or getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""


def _walk_header(statement: ast.stmt) -> Iterator[ast.AST]:
    """Yield the nodes of `statement` that belong to no nested statement."""
    pending: list[ast.AST] = [statement]
    while pending:
        yield (node := pending.pop())
        pending += (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.stmt))


class _Liveness:
    """The graph in which a live name or statement makes others live. It ignores the order of statements.

    An attribute's name starts with a period.
    """

    def __init__(self, tree: ast.Module, keeps_output: bool) -> None:
        self._tree, self._keeps_output = tree, keeps_output
        self._edges = defaultdict[_Node, list[_Node]](list)
        self._scopes: dict[_Node, ast.AST] = {}
        nodes = list(ast.walk(tree))
        self._loop_variables = {variable for node in nodes for variable in _find_loop_variables(node)}
        new_targets = {
            target
            for node in nodes
            if isinstance(node, ast.Assign)
            and (isinstance(node.value, _NewValue) or _get_callee_name(node.value) in _CONSTRUCTORS)
            for target in node.targets
        }
        stores = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        self._variables = {node.id for node in stores}
        # A mutation through a name that may alias another object is an effect, whether or not the name is read.
        self._unaliased = self._variables - {node.id for node in stores if node not in new_targets}
        self._unaliased -= {node.arg for node in nodes if isinstance(node, ast.arg)}
        functions = [node for node in nodes if isinstance(node, Function)]
        self._functions = {function.name: function for function in functions}
        self._stateful = _STATEFUL_FUNCTIONS | {item.name for item in functions if self._has_effects(item)}
        self._add_block(tree, tree, tree)

    def find_live_statements(self, roots: Collection[str], is_script: bool) -> set[_Node]:
        """Return the names and statements that `roots` and, if `is_script`, the module's effects depend on."""
        live, pending = set[_Node](), list[_Node]([*roots, *[self._tree] * is_script])
        while pending:
            item = pending.pop()
            if (scope := self._scopes.get(item, self._tree)) is not self._tree and scope not in live:
                self._edges[scope].append(item)  # it is live once its function or class is
            elif item not in live:
                live.add(item)
                pending += self._edges[item]
        return live

    def _add_block(self, parent: ast.AST, scope: ast.AST, loop: ast.AST) -> None:
        for block in _get_blocks(parent):
            for statement in block:
                header, self._scopes[statement] = list(_walk_header(statement)), scope
                self._edges[statement] += self._find_reads(header)
                self._edges[statement] += [parent] * (parent is not scope)
                if isinstance(parent, ast.ClassDef):
                    causes = _find_member_causes(statement, parent)
                elif isinstance(statement, ast.Break | ast.Continue):
                    causes = list[_Node]([loop])
                else:
                    causes = list(self._find_causes(statement, header, scope))
                if isinstance(parent, _Try) and block is parent.body:  # a handler may catch its exception
                    causes += [parent] * any(isinstance(node, ast.Call | ast.Subscript | ast.BinOp) for node in header)
                if self._tree in causes:
                    causes += self._find_initialized_names(header)
                for cause in causes:
                    self._edges[cause].append(statement)
                inner_scope = statement if isinstance(statement, Definition) else scope
                self._add_block(statement, inner_scope, statement if isinstance(statement, _Loop) else loop)

    def _find_reads(self, header: list[ast.AST]) -> Iterator[str]:
        for node in header:
            if isinstance(node, ast.Attribute):
                yield f".{node.attr}"
            elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
                yield node.id
                if node not in self._loop_variables:
                    yield f"{node.id} after its loop"

    def _find_initialized_names(self, header: list[ast.AST]) -> set[str]:
        """Return the variables that a top-level statement, such as `build_table()`, may set up."""
        callees = [self._functions.get(_get_callee_name(node)) for node in header if not getattr(node, "args", None)]
        nodes = [*header, *(node for callee in callees if callee for node in ast.walk(callee))]
        return {node.id for node in nodes if isinstance(node, ast.Name)} & self._variables

    def _find_causes(self, statement: ast.stmt, header: list[ast.AST], scope: ast.AST) -> Iterator[_Node]:
        """Yield the names that `statement` writes, and `scope` if it has an effect."""
        if isinstance(statement, Definition | Import):
            yield from find_bound_names(statement)
            return
        if isinstance(statement, ast.Global | ast.Nonlocal):
            yield from statement.names
        if isinstance(statement, ast.Return | ast.Raise | ast.Assert | ast.With | ast.AsyncWith):
            yield scope
        for node in header:
            match node:
                case ast.Name(ctx=ast.Store()) if node in self._loop_variables and isinstance(statement, _Loop):
                    yield f"{node.id} after its loop"
                case ast.Name(ctx=ast.Store() | ast.Del()) if node not in self._loop_variables:
                    yield node.id
                    if isinstance(statement, ast.AugAssign) and not isinstance(statement.value, ast.Constant):
                        yield from self._find_mutation_causes(node, scope)  # `items += other` may extend an argument
                case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                    yield from self._find_mutation_causes(node.value, scope)
                case ast.Yield() | ast.YieldFrom() | ast.Await():
                    yield scope
                case ast.Call(func=callee) if self._is_effect(node, isinstance(statement, ast.Expr)):
                    yield from self._find_mutation_causes(getattr(callee, "value", None), scope)

    def _find_mutation_causes(self, target: ast.expr | None, scope: ast.AST) -> list[_Node]:
        if isinstance(target, ast.Name) and target.id in self._unaliased:
            return [target.id]
        return [] if isinstance(target, _NewValue) else [scope]

    def _is_effect(self, call: ast.Call, is_discarded: bool) -> bool:
        """A call of an unknown function is assumed to have an effect only if its result is discarded."""
        if (name := _get_callee_name(call)) in _OUTPUT_FUNCTIONS:
            return self._keeps_output
        is_pure = isinstance(call.func, ast.Name) and (name in _PURE_FUNCTIONS or name in self._functions)
        return name in self._stateful or (is_discarded and not is_pure)

    def _has_effects(self, function: Function) -> bool:
        """Return whether `function` may do more than compute its result."""
        for node in ast.walk(function):
            match node:
                case ast.Raise() | ast.Global() | ast.Nonlocal() | ast.Yield() | ast.Await():
                    return True
                case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                    return True
                case ast.Expr() if self._keeps_output or _get_callee_name(node.value) not in _OUTPUT_FUNCTIONS:
                    return True
                case ast.Call() if (name := _get_callee_name(node)) in _STATEFUL_FUNCTIONS or name in self._functions:
                    return True
        return False


def _find_loop_variables(loop: ast.AST) -> list[ast.Name]:
    """Return the targets of a `for` statement or a comprehension, and the reads of them inside it."""
    clauses = [loop] if isinstance(loop, ast.For | ast.AsyncFor) else getattr(loop, "generators", ())
    targets = [node for clause in clauses for node in ast.walk(clause.target) if isinstance(node, ast.Name)]
    names = {target.id for target in targets}
    uses = (node for node in ast.walk(loop) if isinstance(node, ast.Name) and node.id in names) if names else ()
    return [*targets, *(node for node in uses if isinstance(node.ctx, ast.Load))]


def _find_member_causes(member: ast.stmt, owner: ast.ClassDef) -> list[_Node]:
    """A field, a special method or a possible override is live with its class; any other method, by its name."""
    if isinstance(member, Function) and not (member.name.endswith("__") or owner.bases):
        return [f".{member.name}"]
    return [] if isinstance(member, ast.Pass) else [owner]
