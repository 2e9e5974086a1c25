"""The text that the probe reads for a reward: a program without the parts that a policy can change at no cost."""

import ast
import builtins
import re
from collections.abc import Collection

from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.languages import PYTHON, get_entry_point, get_language, normalize_sample
from latentcode.languages.python.recursion import allow_deep_recursion
from latentcode.languages.python.syntax import Definition, Function, Import, find_bound_names, parse_source
from latentcode.rewards.dead_code import remove_dead_code
from latentcode.rewards.names import qualify_local_names, rename_identifiers

MAX_SLICES = 8
_CODE_MENTION = re.compile(r"\b(\w++)[(`]|(?:function|class|named|called) (?=(\w+))")
_REQUESTS_OUTPUT = re.compile(r"\b(?:print|stdout|standard (?:in|out)put|stdin|script|logg|warn)", re.IGNORECASE)
_READS_INPUT = re.compile(r"\binput\(|\bstdin\b|\bopen\(0")


def build_canonical_programs(sample: Sample) -> list[str]:
    """Return the canonical form of the program in `sample`, or [] if it has no valid program.

    If the task does not name its function, any top-level definition may be the answer. The result then has one
    slice for each, or is empty if there are more than `MAX_SLICES`.
    """
    if not (code := normalize_sample(sample).code):
        return []
    return _slice_python_program(code, sample.task) if get_language(sample.task) is PYTHON else [code]


@allow_deep_recursion
def _slice_python_program(code: str, task: Task) -> list[str]:
    if (tree := parse_source(code)) is None:
        return []
    mentions = {name for match in _CODE_MENTION.findall(task.prompt) for name in match} - set(dir(builtins))
    defined = {name for node in tree.body if not isinstance(node, Import) for name in find_bound_names(node)}
    definitions = {node.name: node for node in tree.body if isinstance(node, Definition)}
    has_statements = not all(isinstance(node, Definition | Import | ast.Assign) for node in tree.body)
    if required := ({get_entry_point(task)} & defined) | (mentions & definitions.keys()):
        root_sets = [set(filter(None, required))]
    elif has_statements and (not definitions or _REQUESTS_OUTPUT.search(task.prompt) or _READS_INPUT.search(code)):
        root_sets = [set()]
    else:
        root_sets = [{name} for name in _find_uncalled_names(definitions) or defined]
    if len(root_sets) > MAX_SLICES:
        return []
    return sorted({_build_slice(code, task, roots, keeps_roots=bool(required)) for roots in root_sets})


def _find_uncalled_names(definitions: dict[str, Definition]) -> Collection[str]:
    """Return the definitions that no other one uses. Functions with no parameter are demos if there are others."""
    answers = {name: node for name, node in definitions.items() if not isinstance(node, Function) or node.args.args}
    used = {
        node.id
        for name, definition in (answers or definitions).items()
        for node in ast.walk(definition)
        if isinstance(node, ast.Name) and node.id != name
    }
    return (answers or definitions).keys() - used or answers or definitions


def _build_slice(code: str, task: Task, roots: set[str], keeps_roots: bool) -> str:
    tree = _MessageRemover(task.prompt).visit(parse_source(code) or ast.Module([]))
    words, methods = set(re.findall(r"\w+", task.prompt)), set[str]()
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name in roots:
            public = {member.name for member in node.body if isinstance(member, Function) and member.name[0] != "_"}
            methods |= {f".{name}" for name in (public & words) or public}
    qualify_local_names(tree)
    keeps_output = bool(_REQUESTS_OUTPUT.search(task.prompt) or (not roots and _READS_INPUT.search(code)))
    remove_dead_code(tree, roots | methods, is_script=not roots, keeps_output=keeps_output)
    rename_identifiers(tree, roots if keeps_roots else (), task.prompt)
    return ast.unparse(ast.fix_missing_locations(tree))


class _MessageRemover(ast.NodeTransformer):
    """Removes free text that rarely affects a result: annotations, assertions and error messages."""

    def __init__(self, prompt: str) -> None:
        self._prompt = prompt

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        return ast.Assert(node.test) if "AssertionError" in self._prompt else ast.Pass()

    def visit_Raise(self, node: ast.Raise) -> ast.Raise:
        if isinstance(node.exc, ast.Call):
            texts = (child.value for child in ast.walk(node.exc) if isinstance(child, ast.Constant))
            if any(isinstance(text, str) and text not in self._prompt for text in texts):
                node.exc = node.exc.func
        return node

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: Function) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if node.value:
            return ast.Assign([node.target], self.visit(node.value))
        return ast.AnnAssign(node.target, ast.Name("object"), simple=node.simple)  # it may declare a dataclass's field

    def visit_Import(self, node: Import) -> list[Import]:
        """Split the statement, so that each unused name is removed. A star import binds no name that is used."""
        if isinstance(node, ast.Import):
            return [ast.Import([alias]) for alias in node.names]
        return [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]

    visit_ImportFrom = visit_Import
