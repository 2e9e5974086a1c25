"""Scope resolution and alpha-renaming, which make a program's reward independent of its identifiers."""

import ast
import re
from collections.abc import Collection, Iterator
from itertools import chain, count

from latentcode.languages.python.syntax import Definition, Function, Import, find_bound_names, parse_source

_SCOPE_SEPARATOR = "@"  # no identifier contains it
_MAX_CONVENTIONAL_ALIAS_LENGTH = 3  # np, pd, plt
_NAME_FIELDS = ("id", "arg", "name", "asname", "rest")


def qualify_local_names(tree: ast.Module) -> None:
    """Give each function's local names a suffix, in place, so that equal names in `tree` mean the same variable."""
    keywords, scope_ids = {node.arg for node in ast.walk(tree) if isinstance(node, ast.keyword)}, count()
    pending: list[tuple[ast.AST, dict[str, str], bool]] = [(tree, {}, False)]
    while pending:
        node, names, is_member = pending.pop()
        if not (is_member and isinstance(node, Definition)):
            _replace_names(node, names)
        inner_names, inner_nodes = names, set[ast.AST]()
        if isinstance(node, Function | ast.Lambda):
            parameters = [child for child in ast.iter_child_nodes(node.args) if isinstance(child, ast.arg)]
            body = node.body if isinstance(node.body, list) else [node.body]
            suffix = f"{_SCOPE_SEPARATOR}{next(scope_ids)}"
            # A caller may pass a parameter by keyword, so that name stays.
            inner_names = names | {name: name + suffix for name in _find_local_names(body)}
            inner_names |= {item.arg: item.arg + suffix * (item.arg not in keywords) for item in parameters}
            inner_nodes = set(body)
            pending += ((parameter, inner_names, False) for parameter in parameters)
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.arg):
                pending.append((child, inner_names if child in inner_nodes else names, isinstance(node, ast.ClassDef)))


def rename_identifiers(tree: ast.Module, required_names: Collection[str], prompt: str) -> None:
    """Rename, in place, what the qualified `tree` binds, in order of appearance.

    `required_names` and class members keep their names. A function whose signature is in `prompt` takes the
    parameter names of that signature.
    """
    nodes = list(_walk_in_order(tree))
    members = {member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body}
    keywords = {node.arg for node in nodes if isinstance(node, ast.keyword)}
    fixed = {*required_names, *keywords, *(name for member in members for name in find_bound_names(member))}
    names: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, Function):
            parameters = [item.arg for item in (*node.args.posonlyargs, *node.args.args)]
            is_bound = node in members and "staticmethod" not in map(ast.unparse, node.decorator_list)
            stated = ["self"] * is_bound + (_find_stated_parameters(node.name, prompt) if node.name in fixed else [])
            names |= {old: new for old, new in zip(parameters, stated, strict=False) if old not in fixed}
    bound = [(node, name) for node in nodes if (name := _get_bound_name(node)) and name not in fixed]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    taken = fixed | set(names.values()) | (used - {name for _, name in bound})
    variables = (name for name in chain("abcdeghkmnpqrstuvwyz", map("v{}".format, count())) if name not in taken)
    functions = (name for name in map("function_{}".format, count(1)) if name not in taken)
    for node, name in bound:
        if name not in names:
            names[name] = next(functions if isinstance(node, Definition) else variables)
    names |= {name: name.partition(_SCOPE_SEPARATOR)[0] for name in (used | fixed) - names.keys() if name}
    for node in nodes:
        _replace_names(node, names)


def _walk_in_order(tree: ast.AST) -> Iterator[ast.AST]:
    pending = [tree]
    while pending:
        yield (node := pending.pop())
        pending += reversed(list(ast.iter_child_nodes(node)))


def _find_local_names(body: Collection[ast.AST]) -> set[str]:
    names, excluded, pending = set[str](), set[str](), list(body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Global | ast.Nonlocal):
            excluded.update(node.names)
        elif isinstance(node, Import):
            excluded |= find_bound_names(node)
        elif name := _get_bound_name(node):
            names.add(name)
        if not isinstance(node, Definition | ast.Lambda):
            pending += ast.iter_child_nodes(node)
    return names - excluded


def _get_bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return name
        case ast.alias(asname=str(name)) if len(name) > _MAX_CONVENTIONAL_ALIAS_LENGTH:
            return name
        case ast.MatchMapping():
            return node.rest
    return node.name if isinstance(node, Definition | ast.ExceptHandler | ast.MatchAs | ast.MatchStar) else None


def _replace_names(node: ast.AST, names: dict[str, str]) -> None:
    if isinstance(node, ast.Global | ast.Nonlocal):
        node.names = [names.get(name, name) for name in node.names]
    elif not isinstance(node, ast.keyword):
        for field in ("asname",) if isinstance(node, ast.alias) else _NAME_FIELDS:
            if (name := getattr(node, field, None)) in names:
                setattr(node, field, names[name])


def _find_stated_parameters(function_name: str, prompt: str) -> list[str]:
    for match in re.finditer(rf"\b{re.escape(function_name)}\((?:[^()]|\([^()]{{0,80}}\)){{0,400}}\)", prompt):
        if (tree := parse_source(f"def {match[0]}: pass")) and isinstance(function := tree.body[0], Function):
            return [item.arg for item in (*function.args.posonlyargs, *function.args.args) if item.arg != "self"]
    return []
