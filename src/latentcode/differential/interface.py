"""What can be called on a task's candidates: a function, a class's methods, or the closure that a function returns."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from latentcode.differential.examples import find_examples
from latentcode.differential.frames import select_columns
from latentcode.differential.hints import Description
from latentcode.differential.shapes import FIELD, KEY, Shape
from latentcode.differential.usage import Function, UsageAnalyzer, get_parameters
from latentcode.languages.python.recursion import allow_deep_recursion

type Definition = Function | ast.ClassDef

SUBJECT = "subject"  # the variable that holds an instance, a closure or a context manager
_SPECIAL_METHODS = {
    "__len__": "len(subject)",
    "__iter__": "list(subject)",
    "__bool__": "bool(subject)",
    "__next__": "next(subject)",
    "__str__": "str(subject)",
    "__contains__": "{} in subject",
    "__getitem__": "subject[{}]",
    "__setitem__": "subject[{}] = {}",
    "__delitem__": "del subject[{}]",
    "__call__": "subject({arguments})",
}
_CONTEXT_EXITS = ["subject.__exit__(None, None, None)", "subject.__exit__(ValueError, ValueError('error'), None)"]


@dataclass(eq=False)
class Parameter:
    name: str
    shape: Shape
    is_required: bool = True
    style: Literal["positional", "keyword", "variadic", "keywords"] = "positional"


@dataclass(eq=False)
class Operation:
    """One statement. Its `template` takes a call's `{arguments}`, or one `{}` for each parameter."""

    template: str
    parameters: list[Parameter] = field(default_factory=list)
    returns_value: bool = False  # as a method, so it may show the instance's state


@dataclass
class Interface:
    """An input is the `setup` operations in order, then any of `methods`, then one of `teardown`."""

    setup: list[Operation]
    methods: list[Operation] = field(default_factory=list)
    teardown: list[Operation] = field(default_factory=list)

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for operation in (*self.setup, *self.methods) for parameter in operation.parameters]


@allow_deep_recursion
def find_entry_points(modules: Sequence[ast.Module], requested: str | None, task_text: str) -> tuple[str, list[str]]:
    """Return the name that inputs call, and each module's own name for it. Both are empty for scripts.

    If the task names no function, each module's is its last definition that none of its others uses.
    """
    definitions = [_get_definitions(module) or _get_lambdas(module) for module in modules]
    counts = Counter(name for names in definitions for name in names)
    named = [name for name in counts if re.search(rf"\b{name}[(`]|\b(class|function|def) `?{name}\b", task_text)]
    if not requested and named and not (_are_scripts(modules) and find_examples(task_text, "")):
        requested = max(named, key=lambda name: (counts[name], -task_text.find(name)))
    if requested:
        return requested, [requested] * len(modules)
    own_names = [_find_root_definition(names) for names in definitions]
    if _are_scripts(modules):
        return "", [""] * len(modules)
    return Counter(filter(None, own_names)).most_common(1)[0][0] if any(own_names) else "", own_names


@allow_deep_recursion
def infer_interface(
    name: str, modules: Sequence[ast.Module], own_names: Sequence[str], description: Description
) -> Interface | None:
    """Return the operations that most of `modules` offer under `name`, or None if none defines it."""
    is_defined = any(own_name in _get_definitions(module) for module, own_name in zip(modules, own_names, strict=True))
    found = [
        (UsageAnalyzer(module), definition)
        for module, own_name in zip(modules, own_names, strict=True)
        if (definition := (_get_definitions if is_defined else _get_lambdas)(module).get(own_name))
    ]
    classes = [(analyzer, node) for analyzer, node in found if isinstance(node, ast.ClassDef)]
    functions = [(analyzer, node) for analyzer, node in found if not isinstance(node, ast.ClassDef)]
    if not found:
        return None
    is_class = len(classes) > len(functions)
    interface = _infer_class(name, classes, description) if is_class else _infer_function(name, functions)
    if any(map(_is_context_manager, (node for _, node in found))):
        interface.setup[0].template = f"{SUBJECT} = {name}({{arguments}})"
        interface.setup[1:] = [Operation("subject.__enter__()")]
        interface.teardown = list(map(Operation, _CONTEXT_EXITS))
    for parameter in interface.parameters:
        description.apply_hints(parameter.name, parameter.shape)
        if parameter.name in ("argv", "args", "arguments"):
            for module in modules:
                _add_command_line_arguments(module, parameter.shape)
    parameters = [(parameter.name, parameter.shape) for parameter in interface.parameters]
    for parameter_name, shape in parameters:
        if shape.votes["frame"] > 6:
            select_columns(parameter_name, shape, parameters, _find_code_words(modules), description)
        elif is_class and not (shape.children or shape.patterns or shape.fragments):
            shape.vote(identifier=1)  # methods interact only if their arguments repeat
    return interface


def _are_scripts(modules: Sequence[ast.Module]) -> bool:
    readers = [source for source in map(ast.unparse, modules) if re.search(r"\binput\(|stdin|\bopen\(0\b", source)]
    return 2 * len(readers) > len(modules)


def _find_code_words(modules: Sequence[ast.Module]) -> set[str]:
    nodes = [node for module in modules for node in ast.walk(module)]
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute) and node not in called}
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return (attributes | strings) - {"columns", "index", "values"}


def _infer_function(name: str, functions: list[tuple[UsageAnalyzer, Function]]) -> Interface:
    setup = [_infer_operation(f"{name}({{arguments}})", functions, keep_scope=True)]
    closures = functions
    while len(setup) < 4:
        inner = [(analyzer, closure) for analyzer, node in closures if (closure := _find_returned_closure(node))]
        if 2 * len(inner) < len(functions):
            break
        setup[-1].template = f"{SUBJECT} = {setup[-1].template}"
        setup.append(_infer_operation("subject({arguments})", closures := inner, keep_scope=True))
    return Interface(setup) if len(setup) == 1 else Interface(setup[:-1], setup[-1:])


def _infer_class(name: str, classes: list[tuple[UsageAnalyzer, ast.ClassDef]], description: Description) -> Interface:
    methods = defaultdict[str, list[tuple[UsageAnalyzer, Function]]](list)
    for analyzer, node in classes:
        for member in node.body:
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef) and not _has_decorator(member, "setter"):
                methods[member.name].append((analyzer, member))
    public = [method for method in methods if not method.startswith("_") and description.mentions(rf"{method}\(")]
    if name == "Solution" and len(public) == 1:  # a contest's wrapper around one function
        return Interface([_infer_operation(f"{name}().{public[0]}({{arguments}})", methods[public[0]])])
    initializers = methods.pop("__init__", []) or [
        (analyzer, initializer) for analyzer, node in classes if (initializer := _build_field_initializer(node))
    ]
    constructor = _infer_operation(f"{SUBJECT} = {name}({{arguments}})", initializers)
    operations = []
    for method, versions in methods.items():
        is_requested = description.mentions(rf"_*{method.strip('_')}")
        if 2 * len(versions) <= len(classes) or not (is_requested or len(versions) == len(classes) > 1):
            continue
        function = versions[0][1]
        template = f"subject.{method}" + ("" if _has_decorator(function, "property") else "({arguments})")
        if method in _SPECIAL_METHODS or not method.startswith("_"):
            operation = _infer_operation(_SPECIAL_METHODS.get(method, template), versions)
            results = (part for part in ast.walk(function) if isinstance(part, ast.Return | ast.Yield | ast.YieldFrom))
            operation.returns_value = any(result.value for result in results)
            operations.append(operation)
    attributes = Counter(attribute for _, node in classes for attribute in dict.fromkeys(_find_attributes(node)))
    operations += [
        Operation(f"subject.{attribute}", returns_value=True)
        for attribute, count in attributes.items()
        if count == len(classes) and attribute not in methods and description.mentions(rf"{attribute}\b")
    ]
    return Interface([constructor], operations)


def _infer_operation(
    template: str, versions: list[tuple[UsageAnalyzer, Function]], keep_scope: bool = False
) -> Operation:
    """The parameters are those of the most common signature, with the evidence of every version of the function."""
    if not versions:
        return Operation(template)
    signatures = Counter(tuple(parameter.arg for parameter in get_parameters(node)) for _, node in versions)
    names = signatures.most_common(1)[0][0]
    model = next(node for _, node in versions if tuple(item.arg for item in get_parameters(node)) == names)
    arguments = model.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    defaults |= {name: value for name, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if value}
    parameters = []
    for node in get_parameters(model):
        parameter = Parameter(node.arg, Shape(names=[node.arg]), node not in defaults)
        if node is arguments.vararg:
            parameter.style = "variadic"
            parameter.shape.vote(list=100)
        elif node in arguments.kwonlyargs:
            parameter.style = "keyword"
        if isinstance(default := defaults.get(node), ast.Constant) and default.value is not None:
            parameter.shape.vote(**{type(default.value).__name__: 6}).constants.append(default.value)
        parameters.append(parameter)
    for analyzer, function in versions:
        analyzer.analyze_function(function, [parameter.shape for parameter in parameters], keep_scope)
    if arguments.kwarg:
        parameters.append(Parameter(arguments.kwarg.arg, Shape().vote(dict=100), False, "keywords"))
        parameters[-1].shape.get_child(KEY).vote(str=100)
    return Operation(template, parameters)


def _get_definitions(module: ast.Module) -> dict[str, Definition]:
    kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    return {node.name: node for node in module.body if isinstance(node, kinds)}


def _get_lambdas(module: ast.Module) -> dict[str, Definition]:
    """Return each `name = lambda ...` of `module` as a function."""
    functions: dict[str, Definition] = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Lambda(arguments, body)):
                functions[name] = ast.FunctionDef(name, arguments, [ast.Return(body)])
    return functions


def _build_field_initializer(node: ast.ClassDef) -> Function | None:
    """Return an `__init__` that takes the required fields of a dataclass or a named tuple, if it has any."""
    is_record = any(re.search("dataclass|NamedTuple", ast.unparse(part)) for part in node.decorator_list + node.bases)
    fields = [
        ast.arg(member.target.id, member.annotation)
        for member in node.body
        if isinstance(member, ast.AnnAssign) and isinstance(member.target, ast.Name) and member.value is None
    ]
    body: list[ast.stmt] = [
        ast.Assign([ast.Attribute(ast.Name("self"), item.arg)], ast.Name(item.arg)) for item in fields
    ]
    return ast.FunctionDef("__init__", ast.arguments(args=fields), body) if is_record and fields else None


def _find_root_definition(definitions: dict[str, Definition]) -> str:
    public = {name: node for name, node in definitions.items() if not name.lower().startswith(("_", "test", "main"))}
    used = {
        part.id
        for name, node in public.items()
        for part in ast.walk(node)
        if isinstance(part, ast.Name) and part.id != name
    }
    return next(reversed([name for name in public if name not in used] or list(definitions)), "")


def _find_returned_closure(function: Function) -> Function | None:
    nested = {node.name: node for node in function.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    last = function.body[-1]
    return nested.get(getattr(last.value, "id", "")) if isinstance(last, ast.Return) else None


def _has_decorator(node: Definition, name: str) -> bool:
    return any(ast.unparse(decorator).rpartition(".")[2] == name for decorator in node.decorator_list)


def _is_context_manager(node: Definition) -> bool:
    return _has_decorator(node, "contextmanager") or any(getattr(item, "name", "") == "__exit__" for item in node.body)


def _find_attributes(node: ast.ClassDef) -> Iterator[str]:
    for part in ast.walk(node):
        match part:
            case ast.Attribute(ast.Name("self"), name, ast.Store()) if not name.startswith("_"):
                yield name


def _add_command_line_arguments(module: ast.Module, argv: Shape) -> None:
    """Record the module's argparse arguments. Positional ones are merged by position, because their names differ."""
    position = 0
    for node in ast.walk(module):
        match node:
            case ast.Call(ast.Attribute(attr="add_argument"), [ast.Constant(str() as name), *_], keywords):
                options = {keyword.arg: ast.unparse(keyword.value) for keyword in keywords}
                position += not name.startswith("-")
                argument = argv.vote(argv=60).get_child((FIELD, name if name.startswith("-") else str(position)))
                argument.vote(
                    bool="store_" in options.get("action", ""),
                    int=options.get("type") in ("int", "float"),
                    file=any(word in name.lower() for word in ("file", "path", "input", "source", "src")),
                )
