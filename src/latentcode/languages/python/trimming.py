"""Remove what follows the requested function: a demo, or the text that a base model generates past its end."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from latentcode.languages.python.syntax import (
    Definition,
    Function,
    Import,
    check_syntax,
    find_bound_names,
    find_free_names,
    is_main_guard,
    is_stub,
    parse_source,
)
from latentcode.languages.python.unfenced import split_chunks

_DEMO_CALLS = frozenset({"print", "pprint", "input", "testmod", "unittest.main", "pytest.main"})


def remove_demo(program: str, function_names: Collection[str], tested_names: Collection[str]) -> str:
    """Return `program` without the top-level code that demonstrates `function_names`.

    Statements that these functions or `tested_names` depend on are kept, as are all definitions and imports.
    """
    statements = tree.body if (tree := parse_source(program)) else []
    start = next((index for index, node in enumerate(statements) if _implements_any(node, function_names)), None)
    if start is None or all(isinstance(node, Definition | Import) for node in statements[start + 1 :]):
        return program
    required = _find_required(statements, {*function_names, *tested_names})
    drivers = {*function_names, *_DEMO_CALLS}  # calling one of these is a demo
    for index, node in enumerate(statements):
        if isinstance(node, Definition) and index not in required and _is_demo(node, drivers):
            drivers.add(node.name)
    helpers = {node.name for node in statements if isinstance(node, Function)} - drivers
    removed: list[ast.stmt] = []
    demo_names, has_demo = set[str](), False
    for index, node in enumerate(statements):
        if index in required or isinstance(node, Definition | Import):
            continue
        input_calls = {"input", "open"} if isinstance(node, ast.Assign) else {"input"}
        if index < start and not (input_calls & set(_find_called_names(node)) or find_free_names(node) & demo_names):
            continue  # of the code above the function, only the demo's input is removed
        is_demo = _is_demo(node, drivers)
        if is_main_guard(node) and not (has_demo or _is_demo(node, _DEMO_CALLS)):
            continue  # it starts the program, and does not run on import
        has_demo |= is_demo
        is_demo |= bool(find_bound_names(node) or find_free_names(node) & demo_names)
        if is_demo or (has_demo and helpers.isdisjoint(_find_called_names(node))):
            removed.append(node)
            demo_names |= find_bound_names(node)
    return _remove_statements(program, removed) if has_demo else program


def remove_overrun(program: str, entry_point: str, tested_names: Collection[str]) -> str:
    """Return `program` up to its first implementation of `entry_point`, plus the later statements that it needs."""
    statements = tree.body if (tree := parse_source(program)) else []
    end = next((index + 1 for index, node in enumerate(statements) if _implements_any(node, [entry_point])), None)
    if end is None or end == len(statements):
        return program
    defined = {name for node in statements[:end] for name in find_bound_names(node)}
    tail = statements[end:]
    repeats = {node for node in tail if isinstance(node, Definition | Import) and find_bound_names(node) <= defined}
    originals = [node for node in statements if node not in repeats]
    required = {originals[index] for index in _find_required(originals, {entry_point, *tested_names})}
    return _remove_statements(program, [node for node in tail if node not in required])


def remove_invalid_tail(code: str, entry_point: str) -> str:
    """Return `code` up to its first invalid top-level statement if `entry_point` is complete by then, else `code`."""
    chunks = split_chunks(code)
    end = next((index for index, chunk in enumerate(chunks) if chunk.is_prose or check_syntax(chunk.text)), 0)
    head, tail = ("".join(chunk.text for chunk in part) for part in (chunks[:end], chunks[end:]))
    tree = parse_source(head)
    if not tree or not any(_implements_any(node, [entry_point]) for node in tree.body):
        return code
    tail_names = re.findall(r"^(?:(?:async )?def|class) (\w+)|^(\w+) =", tail, re.MULTILINE)
    is_needed = not find_free_names(tree).isdisjoint(name for pair in tail_names for name in pair)
    lost_indent = not chunks[end].is_prose and re.match(r"(?:return|yield|else|elif|for|while)\b", tail)
    return code if is_needed or lost_indent else head.rstrip() + "\n"


def _implements_any(statement: ast.stmt, names: Collection[str]) -> bool:
    if isinstance(statement, ast.Assign):
        return any(name in names for name in find_bound_names(statement))
    return isinstance(statement, Definition) and statement.name in names and not is_stub(statement)


def _find_required(statements: list[ast.stmt], root_names: Iterable[str]) -> set[int]:
    """Return the indices of the statements that bind or modify `root_names`, or any name that those statements use."""
    imported = {name for node in statements if isinstance(node, Import) for name in find_bound_names(node)}
    modified_by = {node.name: set(find_modified_names(node)) for node in statements if isinstance(node, Function)}
    assignments_by_name = defaultdict[str, list[int]](list)
    for index, node in enumerate(statements):
        names = find_bound_names(node)
        if not isinstance(node, Definition) and not _is_demo(node, _DEMO_CALLS):
            names |= set(find_modified_names(node)) - imported
            for callee in set(_find_called_names(node)) - set(root_names):  # such as `build_table()`
                names |= modified_by.get(callee, set()) - imported
        for name in names if not is_main_guard(node) else ():
            assignments_by_name[name].append(index)
    required, pending = set[int](), [*root_names, "*"]
    while pending:
        for index in assignments_by_name.pop(pending.pop(), ()):
            if index not in required:
                required.add(index)
                pending += _find_global_reads(statements[index])
    return required


def _find_global_reads(statement: ast.stmt) -> set[str]:
    """Return the module-level names that `statement` may read. A parameter or local of a function hides its name."""
    names = set[str]()
    pending: list[tuple[ast.AST, frozenset[str]]] = [(statement, frozenset())]
    while pending:
        node, local_names = pending.pop()
        if isinstance(node, ast.Global):
            names.update(node.names)
        elif isinstance(node, ast.Name) and node.id not in local_names:
            names.add(node.id)
        inner_names, body = local_names, set[ast.AST]()
        if isinstance(node, Function):
            parameters = (child.arg for child in ast.walk(node.args) if isinstance(child, ast.arg))
            inner_names, body = local_names.union(parameters, *map(find_bound_names, node.body)), set(node.body)
        elif generators := getattr(node, "generators", None):
            local_names = local_names.union(*(find_bound_names(generator.target) for generator in generators))
        pending += ((child, inner_names if child in body else local_names) for child in ast.iter_child_nodes(node))
    return names


def find_modified_names(statement: ast.stmt) -> Iterator[str]:
    """Yield the names whose objects `statement` may change, and those that it declares global."""
    for node in ast.walk(statement):
        match node:
            case ast.Global():
                yield from node.names
            case (
                ast.Attribute(ctx=ast.Store(), value=target)
                | ast.Subscript(ctx=ast.Store(), value=target)
                | ast.Expr(value=ast.Call(func=ast.Attribute(value=target)))
            ):
                while isinstance(target, ast.Attribute | ast.Subscript):
                    target = target.value
                if isinstance(target, ast.Name):
                    yield target.id


def _find_called_names(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Call(func=ast.Name(id=name)):
                yield name
            case ast.Call(func=ast.Attribute(value=ast.Name(id=owner), attr=name)):
                yield name if owner in ("doctest", "pprint") else f"{owner}.{name}"
            case ast.Attribute(attr="stdin" | "argv"):
                yield "input"


def _is_demo(statement: ast.stmt, drivers: Collection[str]) -> bool:
    has_assert = any(isinstance(node, ast.Assert) for node in ast.walk(statement))
    return has_assert or any(name in drivers for name in _find_called_names(statement))


def _remove_statements(program: str, statements: list[ast.stmt]) -> str:
    """Remove the lines of `statements` and the comments above them. A line shared with another statement stays."""
    tree, lines = parse_source(program), program.split("\n")
    positions = {(node.lineno, node.col_offset) for node in statements}
    kept_lines, removed_lines, previous_end = set[int](), set[int](), 0
    for node in tree.body if tree else ():
        end = node.end_lineno or node.lineno
        target = removed_lines if (node.lineno, node.col_offset) in positions else kept_lines
        target.update(range(min(previous_end, node.lineno - 1), end))
        previous_end = end
    if previous_end - 1 in removed_lines:
        removed_lines.update(range(previous_end, len(lines)))
    removed_lines -= kept_lines
    trimmed = "\n".join(line for index, line in enumerate(lines) if index not in removed_lines).rstrip() + "\n"
    return trimmed if removed_lines and not check_syntax(trimmed) else program
