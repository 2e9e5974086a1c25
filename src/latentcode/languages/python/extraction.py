"""Extract a Python program from a function body, a complete program or a chat reply."""

import ast
import json
import re
import sys
import textwrap
from contextlib import suppress
from functools import lru_cache
from itertools import compress

from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.languages.base import MAX_PROGRAM_CHARACTERS, normalize_newlines
from latentcode.languages.code_blocks import find_code_blocks, find_python_blocks
from latentcode.languages.markers import parse_answer
from latentcode.languages.python.recursion import allow_deep_recursion
from latentcode.languages.python.syntax import (
    Definition,
    Function,
    Import,
    find_bound_names,
    find_free_names,
    is_no_op,
    is_stub,
    parse_source,
)
from latentcode.languages.python.trimming import find_modified_names, remove_demo, remove_invalid_tail, remove_overrun
from latentcode.languages.python.unfenced import find_unfenced_blocks, is_prose, remove_indent, split_chunks

_READS_INPUT = re.compile(r"\binput\(|\bstdin\b|\bopen\(0")
_MOCKS_INPUT = re.compile(r"stdin = (?:io\.)?StringIO\((?!sys|open)|\bpatch\(.(?:builtins\.input|sys\.stdin)")
_WRITES_OUTPUT = re.compile(r"\bprint\b|\bstdout\b|\bwrite\(")
_CALL_OR_ASSIGNMENT = re.compile(r"\w\(|\w ?= ?\S")
_SCRIPT_PROMPT = re.compile(r"\b(?:stdin|stdout|standard (?:in|out)put|script|command.line|prints?)\b", re.IGNORECASE)
_SCRIPT_TESTS = re.compile(r"\b(?:subprocess|runpy)\b")
_NOT_PROGRAMS = frozenset({"bash", "sh", "shell", "console", "text", "txt", "plaintext", "output", "markdown", "md"})
_Assignment = ast.Assign | ast.AnnAssign
_STAR_IMPORT_MODULES = sys.stdlib_module_names | {"numpy", "sympy"}  # unlike the program's own module
_JSON_KEYS = ("code", "solution", "program", "answer")
_JSON_REPLY = re.compile(r"\s*+(?:```json\s*+)?(\{.*\})\s*+(?:```\s*+)?", re.DOTALL)
_MAX_SCRIPT_VERSIONS = 20  # each is compared with all earlier blocks


def extract_sample_code(sample: Sample) -> str:
    """Return the program in `sample` that is ranked and graded, or "" if it holds none.

    A `solution` that is already a whole program keeps every statement, so it gets the verdict that Python gives it.
    """
    task, text, starter = sample.task, normalize_newlines(sample.text), get_starter_code(sample.task)
    if len(text) > MAX_PROGRAM_CHARACTERS:
        return text
    text = _unwrap_json(text)
    if sample.is_completion:
        return _continue_starter(text, task)
    program = text if _is_program(text, task) else _remove_demo(_find_program(text, task), task)
    # A benchmark's `solution` stands alone, as in its own harness; a user's may depend on the task's code.
    return program if task.benchmark.is_official else _add_missing_definitions(program, [starter])


def extract_code(reply: str, task: Task) -> str:
    """Return the program in `reply`, or "" if it holds none, with the imports and helpers of `task` that it uses."""
    program = _find_program(_unwrap_json(normalize_newlines(reply)), task, may_overrun=True)
    return _add_missing_definitions(_remove_demo(program, task), [get_starter_code(task)])


def get_reference_solution(task: Task) -> str | None:
    """Return the reference solution of `task` as a whole program, or None if it has none."""
    if not task.canonical_solution:
        return None
    program = get_starter_code(task) + normalize_newlines(task.canonical_solution)
    return program if parse_source(program) else _continue_starter(normalize_newlines(task.canonical_solution), task)


def get_starter_code(task: Task) -> str:
    """Return the code of `task` that ends in the signature to complete, or "" if there is none."""
    return _find_starter(task.prompt) if task.starter is None else task.starter


def get_entry_point(task: Task) -> str | None:
    """Return the entry point of `task`, else the last function in its starter code, else None."""
    return task.entry_point or next(reversed(re.findall(r"(?m)^(?:async )?def (\w+)", get_starter_code(task))), None)


def _unwrap_json(reply: str) -> str:
    """Return the program's field if `reply` is structured output such as {"code": ...}, else `reply`."""
    with suppress(ValueError, RecursionError):
        fields = json.loads(match[1]) if (match := _JSON_REPLY.fullmatch(reply)) else {}
        return next((normalize_newlines(fields[key]) for key in _JSON_KEYS if isinstance(fields.get(key), str)), reply)
    return reply


@lru_cache(4096)
def _find_starter(prompt: str) -> str:
    prompt = normalize_newlines(prompt)
    for code in (prompt, *find_python_blocks(prompt)):
        code = code.rstrip() + "\n"
        tree = parse_source(code) or parse_source(code + "    pass")
        if tree and tree.body and isinstance(function := tree.body[-1], Function):
            function.body = [node for node in function.body if not isinstance(node, Import)]
            if is_stub(function):  # imports aside: HumanEval/115 has one before its docstring
                return code
    return ""


def _continue_starter(completion: str, task: Task) -> str:
    starter, entry_point = get_starter_code(task), get_entry_point(task)
    if not starter and _is_program(completion, task):
        return _remove_demo(completion, task)
    if completion.strip() and _is_indented(completion) and parse_source(starter + completion):
        program = starter + completion
    else:
        program = _find_program(completion, task, may_overrun=True)
    if starter and entry_point and program.startswith(starter) and _is_indented(program[len(starter) :]):
        return remove_overrun(program, entry_point, _find_tested_names(task.tests))
    program = _remove_demo(program, task)
    if not program.strip() or program.startswith(starter):
        return program
    if not parse_source(starter + program):
        return _add_missing_definitions(program, [starter])
    # The completion replaces the starter's function, and with it any import in that function's body.
    local_imports = "".join(re.findall(r"(?<=\n    )(?:import|from \S+ import) .*\n", starter))
    return starter + _add_missing_definitions(program, [local_imports])


def _is_indented(text: str) -> bool:
    return remove_indent(text) != text


def _is_program(text: str, task: Task) -> bool:
    """Return whether `text` compiles and is neither a function body nor a word of prose such as `Sorry`."""
    if (tree := parse_source(text)) is None or not _is_complete_program(tree, task):
        return False
    first_line = text.lstrip().partition("\n")[0]
    may_be_prose = bool(tree.body) and isinstance(tree.body[0], ast.Expr | ast.AnnAssign)
    return not (may_be_prose and is_prose(first_line) and (len(tree.body) == 1 or first_line.startswith("python")))


def _find_program(reply: str, task: Task, may_overrun: bool = False) -> str:
    """Return the program in `reply`. If nothing compiles, return the likeliest attempt, so that its error is shown."""
    if _is_program(reply, task):
        return reply
    answer = parse_answer(reply)
    if body := _find_leading_body(answer.text, task):
        return body
    # A bare `solution` with a syntax error is invalid as a whole, as in Python; a reply may have been cut off.
    may_overrun |= answer.text.strip() != reply.strip()
    block_groups = [
        _split_blocks(blocks, task, may_overrun or is_fenced)
        for text in dict.fromkeys(filter(None, (answer.tagged_text, answer.text)))
        for blocks, is_fenced in ((find_python_blocks(text), True), (find_unfenced_blocks(text), False))
    ]
    all_programs = [remove_indent(block) for blocks in reversed(block_groups) for block in blocks]
    entry_point = get_entry_point(task)
    for blocks in block_groups:
        programs = list(map(remove_indent, blocks))
        if entry_point:
            program = _find_implementation(programs, entry_point)
        else:
            program = _find_script(programs, task) or _join_latest_definitions(programs)
        if program:
            return _add_missing_definitions(program, [*all_programs, *programs])
        if body := next(filter(None, (_complete_body(block, task) for block in blocks if "return" in block)), None):
            return body
        if not entry_point and any(map(_CALL_OR_ASSIGNMENT.search, programs)):
            return _select_likeliest_program(programs)
    if stubs := [code for code in all_programs if _has_signature(code, entry_point)]:
        return stubs[-1]
    if not find_python_blocks(answer.text):
        for block in find_code_blocks(answer.text):
            if block.language not in _NOT_PROGRAMS:
                return block.code  # in another language
    programs = list(map(remove_indent, next(filter(None, block_groups), [])))
    return _select_likeliest_program(programs) if programs else ""


def _find_leading_body(text: str, task: Task) -> str | None:
    """Return the starter and the function body that `text` starts with, without any prose or invalid code after it."""
    first_line = text.lstrip().partition("\n")[0]
    if not first_line or is_prose(first_line):
        return None
    if body := _complete_body(text, task):
        return body
    starter, entry_point = get_starter_code(task), get_entry_point(task)
    if not (starter and entry_point and _is_indented(text)):
        return None
    if not (body := _complete_body(split_chunks(text)[0].text, task)):
        return None
    program = remove_invalid_tail(starter + text, entry_point)
    return program if program.startswith(body.rstrip()) else body


def _split_blocks(blocks: list[str], task: Task, may_overrun: bool) -> list[str]:
    """Return `blocks` without the prose inside them and, if `may_overrun`, without invalid code after the function."""
    entry_point, result = get_entry_point(task), list[str]()
    for block in map(_convert_pasted_code, blocks) if may_overrun else blocks:
        code = remove_indent(block)
        if parse_source(code) or _complete_body(block, task):
            result.append(block)
            continue
        parts = find_unfenced_blocks(code if re.match(r"\s*+(?:(?:async|def|class|import|from) |@\w)", code) else block)
        for part in parts:
            head = remove_invalid_tail(part, entry_point) if entry_point and not parse_source(part) else part
            is_definition = part[len(head) :].lstrip().startswith(("def ", "async def ", "class "))
            starts_next_problem = task.benchmark.is_official and is_definition
            result.append(head if may_overrun or starts_next_problem else part)
    return result


def _convert_pasted_code(block: str) -> str:
    """Return `block` without the prompts and output of a REPL session, or without no-break spaces in its indents."""
    if re.search(r"^>>> (?:async def|def|class) ", block, re.MULTILINE) and block.lstrip().startswith(">>> "):
        return "".join(re.findall(r"^(?:>>>|\.\.\.) ?(.*\n)", block, re.MULTILINE))
    if "\xa0" not in block or parse_source(block):
        return block
    return re.sub(r"^[ \xa0]+", lambda indent: " " * len(indent[0]), block, flags=re.MULTILINE)


def _has_signature(code: str, name: str | None) -> bool:
    return f"def {name}(" in code or f"def {name}[" in code


def _select_likeliest_program(programs: list[str]) -> str:
    # A block of example output may be longer than the program, and may even parse, but it calls nothing.
    return max(programs, key=lambda code: (bool(_CALL_OR_ASSIGNMENT.search(code)), bool(parse_source(code)), len(code)))


def _remove_demo(program: str, task: Task) -> str:
    """Remove the demo from `program` if `task` asks for a function. In a script, such code is the program."""
    if entry_point := get_entry_point(task):
        names = {entry_point}
    elif task.benchmark.is_contest or _SCRIPT_TESTS.search(task.tests or ""):
        return program
    elif task.tests:
        names = set(_find_implemented_names(program)) & _find_tested_names(task.tests)
    elif _SCRIPT_PROMPT.search(task.prompt):
        return program
    else:
        mentions = re.findall(r"\b(\w++)[(`]|(?:function|class|named|called) (?=(\w+))", task.prompt)
        names = set(_find_implemented_names(program)) & {name for mention in mentions for name in mention}
    return remove_demo(program, names - {"main"}, _find_tested_names(task.tests))


@lru_cache(256)
def _find_tested_names(tests: str | None) -> frozenset[str]:
    """Return the names that `tests` may take from the program."""
    if not tests or (tree := parse_source(tests)) is None:
        return frozenset()
    names = find_free_names(tree)
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(module="solution"):
                names.update(alias.name for alias in node.names)
            case ast.Attribute(value=ast.Name(id="solution")):
                names.add(node.attr)
    return frozenset(names)


def _is_complete_program(tree: ast.Module, task: Task) -> bool:
    """Return whether `tree` is a complete program for `task` rather than an unindented function body."""
    if not get_starter_code(task) or all(map(is_no_op, tree.body)):
        return True
    return get_entry_point(task) in find_bound_names(tree) or any(isinstance(node, Definition) for node in tree.body)


def _complete_body(text: str, task: Task) -> str | None:
    """Return the starter code of `task` followed by `text` if `text` is a function body, else None."""
    entry_point = get_entry_point(task)
    name = re.escape(entry_point or "")
    if name and re.search(rf"^[ \t]*+(async def|def|class) {name}\b|^{name} = lambda\b", text, re.MULTILINE):
        return None
    starter = get_starter_code(task)
    if not starter:
        if not _is_indented(text) or parse_source(remove_indent(text)):
            return None
        starter = f"def {entry_point or 'solution'}(*args):\n"
    # Try the body unchanged, then fully indented, then with only its first line indented.
    indent = task.benchmark.body_indent
    for body in (text, textwrap.indent(textwrap.dedent(text), indent), indent + text.lstrip()):
        if body.lstrip("\n")[:1] in (" ", "\t") and parse_source(starter + body):
            return starter + body
    return None


def _find_implemented_names(code: str) -> list[str]:
    statements = tree.body if (tree := parse_source(code)) else []
    return [node.name for node in statements if isinstance(node, Definition) and not is_stub(node)]


def _find_implementation(programs: list[str], entry_point: str) -> str | None:
    """Return the last block that implements `entry_point`: a later version corrects an earlier one."""
    mentions = [code for code in programs if entry_point in code]
    valid = [code for code in mentions if entry_point in _find_implemented_names(code)]
    assigned = [code for code in mentions if re.search(rf"^{re.escape(entry_point)} = ", code, re.MULTILINE)]
    invalid = [code for code in mentions if _has_signature(code, entry_point) and not parse_source(code)]
    unabridged = [code for code in valid if not re.search(r"^[ \t]++\.\.\.[ \t]*+(#|$)", code, re.MULTILINE)]
    is_outline = bool(unabridged) and "..." in valid[-1] and ">>>" not in valid[-1]
    return next(reversed(unabridged if is_outline else valid or invalid or assigned), None)


def _find_script(programs: list[str], task: Task) -> str | None:
    """Return the last block that reads input and writes output, or else the steps of a script given in parts."""
    trees = {code: tree for code in programs if _CALL_OR_ASSIGNMENT.search(code) and (tree := parse_source(code))}
    trees = {code: tree for code, tree in trees.items() if not _MOCKS_INPUT.search(code)}
    blocks, is_contest = list(trees), task.benchmark.is_contest
    reads_input = [_READS_INPUT.search(code) and (is_contest or not find_free_names(trees[code])) for code in blocks]
    input_indices = list(compress(range(len(blocks)), reads_input))
    complete_indices = [index for index in input_indices if _WRITES_OUTPUT.search(blocks[index])]
    for index in reversed(complete_indices[-_MAX_SCRIPT_VERSIONS:]):
        code = blocks[index]
        excerpt = " ".join(code.split())
        if any(excerpt in " ".join(earlier_block.split()) for earlier_block in blocks[:index]):
            continue  # the explanation quotes part of the program
        definitions = set(_find_implemented_names(code))
        has_call = not all(isinstance(node, Definition | Import) for node in trees[code].body)
        for later_block in blocks[index + 1 :]:
            if later_block.strip()[:-2] in definitions or (not has_call and later_block.startswith("if __name__")):
                return code + later_block
        return code
    if not input_indices or any(_READS_INPUT.search(code) and not parse_source(code) for code in programs):
        return None
    return "".join(blocks) if any(map(_WRITES_OUTPUT.search, blocks)) else blocks[input_indices[-1]]


def _join_latest_definitions(programs: list[str]) -> str | None:
    """Join the blocks that hold the last version of each definition, except tests and usage examples."""
    block_indices: dict[str, int] = {}
    for index, code in enumerate(programs):
        names = {name for name in _find_implemented_names(code) if not name.lower().startswith("test")}
        block_indices |= dict.fromkeys(names - {"main"} if block_indices else names, index)
    return "".join(programs[index] for index in sorted(set(block_indices.values()))) or None


def _find_provided_names(statement: ast.stmt) -> set[str]:
    """Return the names that `statement` binds if it is a definition, an assignment or an import, guarded or not."""
    is_binding = isinstance(statement, Import | _Assignment | ast.TypeAlias | Definition)
    is_binding |= isinstance(statement, ast.Try) and isinstance(statement.body[0], Import)
    return find_bound_names(statement) if is_binding and not is_stub(statement) else set()


@allow_deep_recursion
def _add_missing_definitions(program: str, sources: list[str]) -> str:
    """Prepend the imports, constants and helpers that `program` uses and `sources` define; the last source wins."""
    if not any(sources) or (tree := parse_source(program)) is None:
        return program
    missing_names, defined_names, parts = find_free_names(tree), find_bound_names(tree), list[str]()
    for source in dict.fromkeys(reversed(sources)):
        if not missing_names or source == program:
            continue
        source_tree = parse_source(source) or parse_source(source + "    pass")
        statements = source_tree.body if source_tree else []
        variables = {name for node in statements if isinstance(node, _Assignment) for name in find_bound_names(node)}
        is_setup = not any(find_free_names(node) & defined_names for node in statements if isinstance(node, ast.Expr))
        for statement in reversed(statements):
            names = _find_provided_names(statement)
            changed = (
                set(find_modified_names(statement)) if is_setup and not isinstance(statement, Definition) else set()
            )
            is_star_import = "*" in names and getattr(statement, "module", "") in _STAR_IMPORT_MODULES
            if (names | changed & variables) & missing_names or (is_star_import and missing_names):
                parts.append(ast.unparse(statement) + "\n")
                missing_names |= find_free_names(statement) - defined_names
                missing_names -= names
    future_imports = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    header_length = (future_imports[-1].end_lineno or 0) if future_imports else 0
    *header, rest = program.split("\n", header_length)
    joined = "\n".join([*header, "".join(reversed(parts)) + rest])
    return joined if parts and parse_source(joined) else program
