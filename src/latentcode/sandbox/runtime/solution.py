"""The program as the file `solution.py`, and the names that a user's tests get from it without an import."""

import builtins
import importlib
import importlib.util
import inspect
import re
import sys
import types
from typing import Any


def import_solution(job: dict[str, Any], path: str) -> types.ModuleType:
    """Run the job's preamble and the file at `path` as the module `solution`, also named by `job["modules"]`."""
    spec: Any = importlib.util.spec_from_file_location("solution", path)
    module = sys.modules["solution"] = importlib.util.module_from_spec(spec)
    module.__package__ = max(job["modules"], key=lambda name: name.count(".")).rpartition(".")[0]
    exec(compile(job["preamble"], "<preamble>", "exec", dont_inherit=True), vars(module))
    spec.loader.exec_module(module)
    for name in job["modules"]:
        _register_module(name, module)
    return module


def _register_module(name: str, module: types.ModuleType) -> None:
    """Make `module` importable as `name`. A parent package that cannot be read becomes an empty one."""
    sys.modules[name] = module
    package, _, last = name.rpartition(".")
    if package:
        try:
            importlib.import_module(package)
        except ModuleNotFoundError:
            _register_module(package, types.ModuleType(package))
        setattr(sys.modules[package], last, module)


class _LiveBuiltins(dict[str, Any]):
    """Built-ins that fall back on the current values of the program's globals."""

    def __init__(self, program: dict[str, Any]) -> None:
        super().__init__(vars(builtins))
        self._program = program

    def __missing__(self, name: str) -> Any:
        return self._program[name]


def get_implicit_names(job: dict[str, Any], solution: types.ModuleType) -> dict[str, Any]:
    """Return the tests' initial globals: the program's names that they mention, and standard modules that they use.

    Raises NameError if the tests are about a function named like a built-in, and the program does not define it.
    """
    program, free_names = vars(solution), job["free_names"]
    mentioned = set(re.findall(r"\w+", job["tests"])) - vars(builtins).keys()
    names = {name: program[name] for name in mentioned & program.keys() if not name.startswith("__")}
    if "global " in job["program"]:
        variables = [name for name in free_names if not callable(program.get(name))]
        if rebound := [name for name in variables if re.search(rf"global .*\b{name}\b", job["program"])]:
            names = {name: value for name, value in names.items() if name not in rebound}
            names["__builtins__"] = _LiveBuiltins(program)
    for name in free_names:  # tests often rely on the program's imports
        if name not in program and (name in sys.stdlib_module_names or name == "solution"):
            names[name] = importlib.import_module(name)
    if builtin_names := job["builtin_entry_points"]:
        if not (defined := {name: program[name] for name in builtin_names if name in program}):
            raise NameError(f"the program does not define {' or '.join(builtin_names)}")
        names |= defined
    return names


def find_entry_point(job: dict[str, Any], solution: types.ModuleType) -> Any:
    """Return the argument for `check(candidate)`. Raises NameError if the program has none."""
    if job["entry_point"]:
        return eval(job["entry_point"], vars(solution))
    functions = {
        name: value
        for name, value in vars(solution).items()
        if callable(value) and getattr(value, "__module__", None) == solution.__name__
    }
    if not functions:
        raise NameError("the program defines no function to pass to check(candidate)")
    helpers = {
        used
        for name, value in functions.items()
        if inspect.isfunction(value) and name != "main"
        for used in value.__code__.co_names
        if used != name
    }

    def get_priority(name: str) -> tuple[bool, ...]:
        is_public = not name.startswith(("_", "test")) and name != "main"
        return is_public, name not in helpers, name in job["prompt_words"]

    return functions[max(reversed(functions), key=get_priority)]
