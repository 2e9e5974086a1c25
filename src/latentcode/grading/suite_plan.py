"""Static analysis of a task's tests: how the sandbox runs them, and what they need from the program."""

import ast
import builtins
import re
import symtable
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from latentcode.data.tasks import Task
from latentcode.languages import get_entry_point, get_starter_code
from latentcode.languages.python.syntax import PARSER_LOCK, Definition, Function, find_bound_names, parse_source

_BUILTIN_NAMES = frozenset(dir(builtins)) | {"exit", "quit"}
_BUILTIN_MARKS = {"parametrize", "skip", "skipif", "xfail", "usefixtures", "filterwarnings"}
_XUNIT_FIXTURES = [f"{phase}_{scope}" for phase in ("setup", "teardown") for scope in ("module", "function", "method")]
# pytest features that work without a pytest session.
_STANDALONE_PYTEST = re.compile(r"\bimport pytest\s*$|\bpytest\.(approx|raises|fail|warns|main)\b", re.MULTILINE)
_SCRIPT_ONLY_RUNNERS = re.compile(r"\b(unittest\.main|doctest)\b|from unittest import .*\bmain\b|[\"']__main__\.")
_CHECK_WORDS = re.compile(r"assert|raise|exit|quit|fail|test|check|verify|expect|validate", re.IGNORECASE)


class SuitePlan:
    """`source` is the tests of `task`, and `tree` their syntax tree."""

    def __init__(self, task: Task, source: str, tree: ast.Module) -> None:
        self._task, self._source, self._tree = task, source, tree
        self._nodes = list(ast.walk(tree))
        self._modules = ["solution", *task.oracle.module_names]  # the names that tests may import it by
        self._definitions = {node.name: node for node in tree.body if isinstance(node, Definition)}
        self._imported_names = {
            alias.name
            for node in self._nodes
            if isinstance(node, ast.ImportFrom) and node.module in self._modules
            for alias in node.names
        } - {"*"}
        self.has_checks = bool(_CHECK_WORDS.search(source))
        self.run_modes = [True] if task.benchmark.is_official else self._choose_run_modes()
        self.job_fields = self._build_job_fields()

    def build_stub(self, body: str = "pass") -> str:
        """Return a program that defines every function the tests use, each with the statement `body`."""
        fields = self.job_fields
        names = {*fields["free_names"], *self._imported_names} - (sys.stdlib_module_names - self._imported_names)
        names |= {fields["entry_point"] or "candidate", *fields["builtin_entry_points"]}
        aliases = {name.rpartition(".")[2] for name in self._modules}
        imports = (node for node in self._nodes if isinstance(node, ast.alias) and node.name in self._modules)
        aliases |= {node.asname for node in imports if node.asname}
        attributes = (node for node in self._nodes if isinstance(node, ast.Attribute))
        names |= {node.attr for node in attributes if getattr(node.value, "id", "") in aliases}
        names = {name for name in names if name.isidentifier() and not name.startswith("__")}
        return "".join(f"def {name}(*args, **kwargs): {body}\n" for name in sorted(names))

    def list_required_modules(self) -> list[str]:
        """Return the top-level modules that the tests, or the code in the prompt, import unconditionally."""
        if re.search(r"\bsys\.(path|modules)\b", self._source):  # the tests provide modules themselves
            return []
        trees = filter(None, (self._tree, parse_source(get_starter_code(self._task))))
        names = {name.partition(".")[0] for tree in trees for name in _find_unconditional_imports(tree)}
        names -= {name.partition(".")[0] for name in self._modules}
        return sorted(name for name in names if f"{name}.py" not in self._source)

    def _build_job_fields(self) -> dict[str, Any]:
        entry_point = get_entry_point(self._task)
        calls_check = self._has_uncalled_check(entry_point)
        fields: dict[str, Any] = {"tests": self._source, "entry_point": entry_point, "calls_check": calls_check}
        fields["prompt_words"] = []
        if self._task.benchmark.is_official:
            return fields
        source, free_names = self._source, _find_free_names(self._source) | _find_wrapped_names(self._tree)
        mentions_module = re.search(r"\bsolution\b", source) or len(self._modules) > 1
        builtin_entry_points = [entry_point] if entry_point in _BUILTIN_NAMES else []
        if not (entry_point or mentions_module or calls_check or free_names - sys.stdlib_module_names):
            # Nothing else refers to the program, so the function under test is named like a built-in.
            calls = (node for node in self._nodes if isinstance(node, ast.Call))
            builtin_entry_points = sorted({getattr(call.func, "id", "") for call in calls} & _BUILTIN_NAMES)
        if calls_check and not entry_point:
            fields["prompt_words"] = sorted(set(re.findall(r"\w+", self._task.prompt)))
            if len(self._imported_names) == 1:
                fields["entry_point"] = next(iter(self._imported_names))
        may_need_pytest = "pytest" in source or any(map(_suggests_pytest, self._definitions.values()))
        needs_program_names = free_names or builtin_entry_points or not mentions_module
        uses_marks = "pytest" in _STANDALONE_PYTEST.sub("", source)
        return fields | {
            "modules": self._modules,
            "free_names": sorted(free_names),
            "builtin_entry_points": builtin_entry_points,
            # Otherwise the tests import the program when they choose to, or only run it as a script.
            "imports_eagerly": bool(needs_program_names or len(self._modules) > 1 or self._task.oracle.preamble),
            "uses_marks": uses_marks,
            "has_implicit_fixtures": "autouse" in source
            or any(len(re.findall(rf"\b{name}\b", source)) == 1 for name in _XUNIT_FIXTURES),
            "calls_pytest": "pytest.main" in source or bool(re.search(r"from pytest import .*\bmain\b", source)),
            "loads_plugins": bool(set(re.findall(r"\bmark\.(\w+)", source)) - _BUILTIN_MARKS) or "pytest_" in source,
            "preload": ["pytest"] if may_need_pytest else [],
            "required_modules": [],
        }

    def _has_uncalled_check(self, entry_point: str | None) -> bool:
        check = self._definitions.get("check")
        if not isinstance(check, Function) or any(getattr(node, "id", "") == "check" for node in self._nodes):
            return False
        parameters = [*check.args.posonlyargs, *check.args.args]
        if not parameters or len(parameters) - len(check.args.defaults) > 1:
            return False
        called = {getattr(node.func, "id", "") for node in ast.walk(check) if isinstance(node, ast.Call)}
        return bool(entry_point) or parameters[0].arg in {"candidate", *called}

    def _choose_run_modes(self) -> list[bool]:
        """Return `as_main` for each run of the file: True runs it as a script, and False imports it as pytest does.

        A file of tests runs both ways only if both branches of its main guard check something.
        """
        main_branches, import_branches = _split_main_guards(self._tree)
        import_nodes = [node for branch in import_branches for node in branch]
        names = [*self._definitions, *(node.name for node in import_nodes if isinstance(node, Definition))]
        has_test_case = any(_get_identifier(node).endswith("TestCase") for node in import_nodes)
        if not (has_test_case or any(name.startswith(("test", "Test")) for name in names)):
            return [True]
        if not (_SCRIPT_ONLY_RUNNERS.search(self._source) or any(map(self._has_check, main_branches))):
            return [False]
        return [True, False] if any(map(self._has_check, import_branches)) else [True]

    def _has_check(self, nodes: list[ast.AST]) -> bool:
        """Return whether `nodes` check something or define a test. Starting pytest does not count."""
        if any(isinstance(node, ast.Assert) for node in nodes):
            return True
        return not any(_is_pytest_main(node) for node in nodes) and any(
            isinstance(node, ast.Raise)
            or getattr(node, "id", "") in {*self._definitions, "globals"}
            or _CHECK_WORDS.match(_get_identifier(node))
            for node in nodes
        )


def _split_main_guards(tree: ast.Module) -> tuple[list[list[ast.AST]], list[list[ast.AST]]]:
    """Return the main-guard branches that run only in a script, and those that run only on import, as node lists."""
    main_branches, import_branches = [], []
    for guard in tree.body:
        if isinstance(guard, ast.If) and "__name__" in map(_get_identifier, condition := list(ast.walk(guard.test))):
            is_negated = sum(isinstance(node, ast.Not | ast.NotEq | ast.NotIn) for node in condition) % 2
            as_main, on_import = (guard.orelse, guard.body) if is_negated else (guard.body, guard.orelse)
            if any(map(_is_unconditional_exit, on_import)):  # the file refuses to be imported
                as_main, on_import = as_main + on_import, []
            main_branches.append([node for statement in as_main for node in ast.walk(statement)])
            import_branches.append([node for statement in on_import for node in ast.walk(statement)])
    return main_branches, import_branches


def _is_unconditional_exit(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return _get_identifier(statement.value.func) in ("exit", "quit")
    return isinstance(statement, ast.Raise) or isinstance(getattr(statement, "test", None), ast.Constant)


def _is_pytest_main(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and (_get_identifier(node.value), node.attr) == ("pytest", "main")


def _get_identifier(node: ast.AST) -> str:
    return getattr(node, "attr", "") or getattr(node, "id", "") or getattr(node, "name", None) or ""


def _suggests_pytest(node: ast.AST) -> bool:
    if isinstance(node, ast.ClassDef):
        return node.name.startswith("Test") and not node.bases
    return isinstance(node, Function) and node.name.startswith(("test", "setup_", "teardown_")) and bool(node.args.args)


def _find_free_names(source: str) -> set[str]:
    """Return the global names that `source` reads and never binds, built-ins aside."""
    with PARSER_LOCK, warnings.catch_warnings(action="ignore"):
        tables = [symtable.symtable(source, "<tests>", "exec")]
    referenced, bound = set[str](), set[str]()
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is tables[0] or symbol.is_global():
                (bound if symbol.is_assigned() or symbol.is_imported() else referenced).add(symbol.get_name())
    return {name for name in referenced - bound - _BUILTIN_NAMES if name.isidentifier() and not name.startswith("__")}


def _find_wrapped_names(tree: ast.Module) -> set[str]:
    """Return the names that are first bound by an assignment that reads them, as in `f = cache(f)`."""
    wrapped, bound = set[str](), set[str]()
    for statement in tree.body:
        targets = find_bound_names(statement) if not isinstance(statement, ast.Expr | ast.Assert) else set()
        if isinstance(statement, ast.Assign):
            names = {node.id for node in ast.walk(statement.value) if isinstance(node, ast.Name)}
            wrapped |= (targets & names) - bound - find_bound_names(statement.value) - _BUILTIN_NAMES
        bound |= targets
    return wrapped


def _find_unconditional_imports(node: ast.Module | Definition) -> Iterator[str]:
    for statement in node.body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            yield statement.module
        elif isinstance(statement, Definition) and not statement.decorator_list and "skip" not in ast.dump(statement):
            yield from _find_unconditional_imports(statement)
