"""Find the examples in a task's text: doctests, asserts, usage with comments, arrows, prose, and input and output."""

import ast
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress

from latentcode.differential.steps import Input, Step, make_script_input, make_step
from latentcode.languages.python.recursion import allow_deep_recursion
from latentcode.languages.python.syntax import parse_source

_VERB = r"(?:(?:should|must|will|would) (?:return|give|be|equal|yield|produce|output)|returns?|gives?|yields?|produces|equals|evaluates to|results in|becomes|is)"  # noqa: E501
_ARROW = r"(?:={1,2}>|-{1,2}>|[→➞⇒⟶➜]|={1,3})"
_CONNECTOR = re.compile(rf"[`*,]*\s*(?:#+\s*(?:{_ARROW}|{_VERB}\b|output|result)?|{_ARROW}|{_VERB}\b|:)[:\s`*]*", re.I)
_RAISES = re.compile(
    rf"[`*,]*+\s*+#*+\s*+{_ARROW}?\s*+(?:(?:should|must) )?(?:raises? (?:an? )?)?`?(\w*(?:Error|Exception))\b"
)
# A bug report says what a call does now, which is not what it should do.
_SYMPTOM = re.compile(r"`? (currently |now |still )?(returns|gives|raises|yields|is)\b")
_CORRECTION = re.compile(
    r"[^\n]{1,120}?(?<![.!?]) (instead of|rather than|(but|when|where) it should (be|return|give)) `?"
)
_PRECONDITION = re.compile(r"\s*(If|With|After|When)\b")
_CHANGED_VARIABLE = re.compile(r"\b(\w+) (?:is now|is|becomes|==|now holds|->) ")
_LABEL = r"^[ \t>*#-]{{0,40}}+(?:sample |example )?{}(?: #?\d+)?\**(?::\**|[ \t]*$)"
_INPUT_OUTPUT = re.compile(
    _LABEL.format("input")
    + r"(.{0,3000}?)"
    + _LABEL.format("output").replace("^", r"(?:^|(?<=\s))")
    + r"\s*(.*?)(?=\n\s*\n|\n```|\n[^\w\n]{0,40}(?:explanation|example|input|note|sample|constraints)\b|\Z)",
    re.I | re.M | re.S,
)
_ASSIGNMENTS = re.compile(
    r"\b(?:for|given|with|if|when) (\w+ ?= ?.{1,300}?),?\s+(?:then )?(?:the (?:output|result|answer|function)|it)\b"
    rf"\s*{_VERB}[:\s]*",
    re.I,
)
_STRING = r"""'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*\""""
# After these, the value is only the start of an expression, a list or a range, or one of several valid results.
_CONTINUATION = re.compile(
    r"""%|\.\.\.|…|\^| ?(\*\*?|//?|\+) ?[\w(\['"]| +-?\d|`? +or +`?[-\d(\[{'"]|`? *-+>"""
    r"|`?,? *\(?(in )?any order|`? +(items|elements|rows|values|times|entries)\b"
)
# After these, a bare value is a bound or a part of an argument, as in "less than 0 raises ValueError".
_QUALIFIER = re.compile(
    r"([<>≤≥]|[<>!]=|\b(than|below|above|under|over|least|most|to|by|except|not|without|contain(s|ing)|length|"
    r"(start|end|begin)(s|n?ing) (with|in)|exceed(s|ing)))[ `]*\Z"
)
_FORMAT_DESCRIPTION = re.compile(
    r"\b(the (first|only|next) line|(one|single) line|input (is|cons|cont)|you are given)", re.I
)
_OUTPUT_TERMINATORS = (">>>", "```", '"""', "'''", "*/")
_CONSTANTS = {"true": "True", "false": "False", "null": "None", "none": "None"}
_VALUE_NAMES = {"set", "frozenset", "dict", "list", "tuple", "float", "range", "Decimal", "Fraction", "Path", "math"}
_VALUE_NAMES |= {
    "date",
    "datetime",
    "time",
    "timedelta",
    "timezone",
    "Counter",
    "OrderedDict",
    "pd",
    "len",
    "str",
    "abs",
}
_MAX_TEXT_CHARACTERS, _MAX_EXPRESSION_CHARACTERS, _MAX_EXAMPLES = 20_000, 1500, 40


@allow_deep_recursion
def find_examples(text: str, entry_point: str, required_count: int = 1) -> list[Input]:
    """Return the examples in `text` as inputs, in which the steps that have a known result carry it.

    Args:
        text: The task.
        entry_point: The function or class that the examples call; empty if the programs are scripts.
        required_count: How many arguments `entry_point` needs.
    """
    text = text.replace("\r\n", "\n")[:_MAX_TEXT_CHARACTERS].encode(errors="replace").decode()
    if not entry_point:
        return list(_find_script_examples(text))[:_MAX_EXAMPLES]
    sessions, prose = _find_sessions(text, entry_point)
    calls = [*_find_inline_calls(prose, entry_point), *_find_labelled_values(prose, entry_point)]
    if required_count == 1:
        calls += _find_bare_arguments(prose, entry_point)
    examples = sessions + [(make_step(ast.Expr(call), expected),) for call, expected in calls]
    return list(dict.fromkeys(examples))[:_MAX_EXAMPLES]


def parse_expectation(source: str, language: str = "python") -> Input:
    """Return the input for statements such as `f([]) == 0` or `f(-1) raises ValueError`, or none if it has no check."""
    if language != "python":
        from latentcode.differential.javascript import translate_examples  # this imports tree-sitter

        source = translate_examples(source)
    raised = re.search(r" raises (\w+)\s*$", source)
    module = _parse_source(source[: raised.start()] if raised else source)
    if not module or not module.body:
        return ()
    *setup, last = module.body
    checked = _make_checked_step(last, raised and f"!{raised[1]}", is_asserted=True)
    return (*map(make_step, setup), checked) if checked.expected is not None else ()


def _find_script_examples(text: str) -> Iterator[Input]:
    """Read sample input and output. The sections that describe their formats have the same headings."""
    position = 0
    while match := _INPUT_OUTPUT.search(text, position):
        stdin, stdout = map(_strip_block, match.groups())
        is_output_empty = re.match(r"\W*(sample|example) input", stdout, re.IGNORECASE)
        position = match.start(2) if is_output_empty else match.end()
        if stdin and stdout and not is_output_empty and not _FORMAT_DESCRIPTION.search(stdin):
            yield make_script_input(f"{stdin}\n", stdout)


def _find_sessions(text: str, entry_point: str) -> tuple[list[Input], str]:
    """Return the examples that are lines of code, and the text without those lines."""
    lines, prose = text.split("\n"), []
    steps: list[Step] = []
    index = 0
    while index < len(lines):
        found, end = _read_statements(lines, index)
        steps += found
        prose += [] if found else [lines[index]]
        index = max(end, index + 1)
    uses = re.compile(rf"\b{re.escape(entry_point)}\b")
    checked = [index for index, step in enumerate(steps) if step.expected is not None]
    if all(step.source.startswith(("import ", "from ")) or index in checked for index, step in enumerate(steps)):
        imports = tuple(step for step in steps if step.expected is None)
        sessions = [(*imports, steps[index]) for index in checked]
    else:  # variables carry state from line to line
        sessions = [tuple(steps[: checked[-1] + 1])] if checked else []
    return [steps for steps in sessions if any(uses.search(step.source) for step in steps)], "\n".join(prose)


def _read_statements(lines: list[str], index: int) -> tuple[list[Step], int]:
    """Read consecutive statements from `lines[index]` on. Returns their steps, and the index of the next line."""
    steps: list[Step] = []
    while index < len(lines) and len(steps) < 4 * _MAX_EXAMPLES:
        line = lines[index].strip()
        found, end = _read_doctest(lines, index) if line.startswith(">>>") else _read_code_line(lines, index)
        if not found:
            break
        steps, index = steps + found, end
    return steps, index


def _read_doctest(lines: list[str], index: int) -> tuple[list[Step], int]:
    source, end = [lines[index].strip()[3:].strip()], index + 1
    while end < len(lines) and lines[end].strip().startswith("..."):
        source.append(lines[end].strip()[4:])
        end += 1
    output = []
    while end < len(lines) and (line := lines[end].strip()) and not line.startswith(_OUTPUT_TERMINATORS):
        output.append(
            line.removesuffix('"""').removesuffix("'''") if line.count('"""') + line.count("'''") == 1 else line
        )
        end += 1
    module = _parse_source("\n".join(source))
    if not module or not module.body:
        return _read_code_line(source, 0)[0], index + 1
    *setup, last = module.body
    printed = "\n".join(output)
    if raised := re.match(r"(?:Traceback(?s:.*?)\n(?:\w+\.)*(\w+)(?::|$)|(\w+Error)(?::|$))", printed, re.MULTILINE):
        expected = f"!{raised[1] or raised[2]}"
    elif not isinstance(last, ast.Expr) or not output:
        return [*map(make_step, setup), *_read_code_line(source if len(source) == 1 and not setup else [], 0)[0]] or [
            make_step(last)
        ], end - len(output)
    elif isinstance(last.value, ast.Compare) and output[0] not in ("True", "False"):
        return [_make_checked_step(last, None)], end - len(output)
    else:
        expected = _read_value(printed, is_whole=True) or printed
    return [*map(make_step, setup), _make_checked_step(last, expected)], end


def _read_code_line(lines: list[str], index: int) -> tuple[list[Step], int]:
    """Read one statement, which may span lines and may be followed by its result."""
    first = re.sub(r"^([-*•]|\d+[.)]) +", "", lines[index].strip()) if index < len(lines) else ""
    if not re.match(
        r"assert\b|import |from \w|await |del |[\w.\[\]'\", ]+ = |[\w.]+[(\[]|\w+\.\w+|\w+ +(#|==)|\S+ in \w+", first
    ):
        return [], index
    text = "\n".join([first, *lines[index + 1 : index + 30]])
    length = _find_statement_end(text)
    end = index + 1 + text.count("\n", 0, length)
    rest = text[length:].partition("\n")[0]
    module = _parse_source(text[:length])
    if not module or not module.body:
        return [], index
    *setup, last = module.body
    if not rest.strip() and end < len(lines) and re.match(rf"\s*(#|{_ARROW})", lines[end]):
        rest, end = lines[end], end + 1
    expected = _read_result(rest + "\n" + "\n".join(lines[end : end + 30])) if rest.strip() else None
    is_prose = (
        _SYMPTOM.match(rest) and isinstance(last, ast.Expr) and isinstance(getattr(last.value, "func", None), ast.Name)
    )
    if is_prose or (rest.strip(" .,;`") and expected is None and "#" not in rest):
        return [], index  # a sentence that starts with a call
    if isinstance(last, ast.Expr) and expected is not None and not _has_known_names(last.value):
        return [], index
    steps = [*map(make_step, setup), _make_checked_step(last, expected if isinstance(last, ast.Expr) else None)]
    if (changed := _CHANGED_VARIABLE.search(rest)) and (value := _read_value(rest[changed.end() :])):
        steps.append(Step(changed[1], "eval", changed[1], expected=value))
    return steps, end


def _has_known_names(expression: ast.expr) -> bool:
    """A call whose arguments are all variables, as in `f(a, b) returns None if ...`, is a signature."""
    arguments = expression.args if isinstance(expression, ast.Call) and isinstance(expression.func, ast.Name) else []
    return len(arguments) < 2 or not all(isinstance(argument, ast.Name) for argument in arguments)


def _make_checked_step(statement: ast.stmt, expected: str | None, is_asserted: bool = False) -> Step:
    if expected is None:
        match statement:
            case ast.Assert(test) | ast.Expr(ast.Compare() as test):
                match test:
                    case ast.Compare(left, [ast.Eq() | ast.Is()], [right]) if _is_value(right):
                        return make_step(ast.Expr(left), ast.unparse(right))
                    case ast.Compare(ast.Call() as left, [ast.Eq()], [right]) if not _is_value(left):
                        return make_step(ast.Expr(test), "True")
                if isinstance(statement, ast.Assert) or is_asserted:
                    return make_step(ast.Expr(ast.Call(ast.Name("bool"), [test])), "True")
            case ast.Expr(value) if is_asserted:
                return make_step(ast.Expr(ast.Call(ast.Name("bool"), [value])), "True")
    return make_step(statement, expected)


def _find_inline_calls(text: str, entry_point: str) -> Iterator[tuple[ast.expr, str]]:
    is_bug_report = (
        bool(re.search(r"\b(fix|bug|buggy|wrong|broken|crashes)\b", text, re.I)) and f"def {entry_point}" in text
    )
    for match in re.finditer(
        rf"(?<!def )(?<!class )\b((?:list|sorted|set|dict|len)\()?{re.escape(entry_point)} ?\(", text
    ):
        rest = text[match.start() : match.start() + _MAX_EXPRESSION_CHARACTERS]
        length = _find_bracket_end(rest, rest.index("("))
        call = _parse_expression(rest[:length])
        is_signature = any(isinstance(argument, ast.Name) for argument in getattr(call, "args", ()))
        expected = _read_result(rest[length:]) if call and _is_value(call, entry_point) and not is_signature else None
        sentence = re.split(r"[.!?:]\s|\n", text[max(0, match.start() - 200) : match.start()])[-1]
        if re.search(r"[\d)] ?[+*/] ?$|\) - $", sentence):
            continue  # the last operand of an expression
        if corrected := _CORRECTION.match(rest, length):
            expected = _read_value(rest[corrected.end() :]) if expected is not None else None
        elif _PRECONDITION.match(sentence) or (is_bug_report and _SYMPTOM.match(rest, length)):
            continue
        if call and expected is not None:
            yield call, expected


def _find_labelled_values(text: str, entry_point: str) -> Iterator[tuple[ast.expr, str]]:
    """Read "Input: ... Output: ..." and "For x = 1, y = 2 the output should be 3"."""
    pairs = [(match[1], match[2]) for match in _INPUT_OUTPUT.finditer(text.replace("`", ""))]
    pairs += [(match[1], text[match.end() : match.end() + 500]) for match in _ASSIGNMENTS.finditer(text)]
    for arguments, output in pairs:
        arguments = _remove_argument_names(arguments.strip(" \n,"))
        is_call = arguments.startswith(f"{entry_point}(")
        call = _parse_expression(arguments if is_call else f"{entry_point}({arguments})")
        expected = _read_result(f"-> {output}")
        if isinstance(call, ast.Call) and call.args and all(map(_is_value, call.args)) and expected is not None:
            yield call, expected


def _remove_argument_names(arguments: str) -> str:
    """Turn "a = 1 and b = 'c = 2'" into "1, 'c = 2'"."""
    if not (first := re.match(r"\s*\w+ ?[=:] ?", arguments)):
        return arguments
    pattern = rf"({_STRING})|(?:,|\s|\band\b){{1,40}}\w+ ?[=:] ?(?!=)"
    return re.sub(pattern, lambda match: match[1] or ", ", arguments[first.end() :])


def _find_bare_arguments(text: str, entry_point: str) -> Iterator[tuple[ast.expr, str]]:
    """Read "'1-3' -> [1, 2, 3]" and "'5-2' raises ValueError", where the function's name is left out."""
    position = 0
    for match in re.finditer(r"""(?:^|(?<=[\s:`]))(?:['"\[({]|-?\d)""", text):
        if match.start() < position:
            continue
        rest = text[match.start() : match.start() + 300]
        argument = re.match(r"""-?\d+(\.\d+)?|'[^'\n]*'|"[^"\n]*\"""", rest)
        length = argument.end() if argument else _find_bracket_end(rest, 0)
        position = match.start() + length
        is_in_call = text.rfind("(", 0, match.start()) > text.rfind(")", 0, match.start())
        has_connector = re.match(
            r"`? *(=+>|-+>|[→➞⇒]|(gives|returns|becomes|raises|should return|yields)\b)", rest[length:]
        )
        is_qualified = _QUALIFIER.search(text, max(0, match.start() - 20), match.start())
        value = _parse_expression(rest[:length]) if has_connector and not (is_in_call or is_qualified) else None
        if value and _is_value(value) and (expected := _read_result(rest[length:])) is not None:
            yield ast.Call(ast.Name(entry_point), [value]), expected


def _read_result(text: str) -> str | None:
    """Read what follows a call: a connector and a value, or the name of an exception."""
    if raised := _RAISES.match(text):
        return f"!{raised[1]}"
    connector = _CONNECTOR.match(text)
    return _read_value(text[connector.end() :]) if connector else None


def _read_value(text: str, is_whole: bool = False) -> str | None:
    """Return the source of the value that `text` starts with. With `is_whole`, only prose lines may follow."""
    text = text[:_MAX_EXPRESSION_CHARACTERS].lstrip()
    text = re.sub(r"(?i)\A(true|false|null|none)\b(?! of )", lambda word: _CONSTANTS[word[1].lower()], text)
    if arithmetic := re.match(r"[-\d\s+*/()]+ = (?=-?\d)", text):  # "2 + 3 = 5"
        text = text[arithmetic.end() :]
    opening = re.match(r"[\w.]*[(\[{]", text)
    scalar = re.match(
        rf"(True|False|None)\b(?! of )|-?\d+(\.\d+)?(e-?\d+)?(?![\w-]|[.:/,]\d| [-+*/] )|b?(?:{_STRING})", text
    )
    length = _find_bracket_end(text, opening.end() - 1) if opening else scalar.end() if scalar else 0
    value = _parse_expression(text[:length]) if length else None
    if value is None or not _is_value(value) or _CONTINUATION.match(text, length):
        return None
    if any(isinstance(part, ast.Subscript) or getattr(part, "value", None) is ... for part in ast.walk(value)):
        return None  # a type such as `list[str]`, or an abbreviated value
    line = text[length:].partition("\n")[0].partition("#")[0].strip(" .")
    if line.startswith(",") and isinstance(items := _parse_expression(text[:length] + line), ast.Tuple):
        value, line = (items, "") if _is_value(items) else (value, line)
    following = text[length:].partition("\n")[2].lstrip()
    if is_whole and (line or (following and not re.match(r"[#:@]|[^\W\d]\w*(:|,? \w)", following))):
        return None
    return ast.unparse(value)


def _is_value(node: ast.AST, *known_names: str) -> bool:
    """Whether `node` uses no name but those of common types and `known_names`."""
    bound = {part.arg for part in ast.walk(node) if isinstance(part, ast.arg)} | set(known_names)
    return all(part.id in _VALUE_NAMES or part.id in bound for part in ast.walk(node) if isinstance(part, ast.Name))


def _find_bracket_end(text: str, start: int) -> int:
    """Return the index after the bracket that closes the one at `start`, or 0."""
    depth = 0
    for token in re.finditer(r"""'(\\.|[^'\\\n])*'|"(\\.|[^"\\\n])*"|[][(){}]""", text[start:]):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if not depth:
            return start + token.end()
    return 0


def _find_statement_end(text: str) -> int:
    """Return the length of the code that `text` starts with: up to a comment, an arrow, a verb or the line's end."""
    depth = 0
    pattern = rf"""'(\\.|[^'\\\n])*'|"(\\.|[^"\\\n])*"|[][(){{}}\n#`]|[=-]+>|[→➞⇒⟶➜]|(?<=\)) *=(?!=)| (?!is (not )?(None|True|False)){_VERB} | raises? |\.(?=\s|$)"""  # noqa: E501
    for token in re.finditer(pattern, text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth <= 0 and token[0][0] not in "'\"()[]{}":
            return token.start()
    return len(text)


def _parse_source(source: str) -> ast.Module | None:
    """Parse `source`, in which `await` may stand outside a function."""
    module = parse_source(f"async def example():\n{textwrap.indent(source.strip(), ' ')}\n pass")
    with suppress(RecursionError):
        return _ConstantReplacer().visit(ast.Module(module.body[0].body[:-1])) if module else None  # type: ignore[attr-defined]
    return None


def _parse_expression(source: str) -> ast.expr | None:
    match _parse_source(source):
        case ast.Module([ast.Expr(value)]):
            return value
    return None


class _ConstantReplacer(ast.NodeTransformer):
    """Reads JSON's `true`, `false` and `null` as Python's constants."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(ast.literal_eval(_CONSTANTS[node.id])) if node.id in _CONSTANTS else node


def _strip_block(text: str) -> str:
    return textwrap.dedent(re.sub(r"```\w*", "", text)).strip()
