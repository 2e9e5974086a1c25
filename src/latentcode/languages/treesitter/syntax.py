"""The syntax check, and the names that a program defines.

Grammars lag behind their languages, and know neither macros nor every SQL dialect. A program is therefore invalid only
if its grammar reports an error and a lexical rule, which holds in every dialect, confirms one.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from tree_sitter import Node

from latentcode.languages.treesitter.grammars import Grammar, get_text, parse_code, walk_tree

_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_SHELL_BLOCKS = {"if": "fi", "case": "esac", "do": "done"}
_BINARY_OPERATORS = {"=", "==", "===", "!=", "!==", "+=", "-=", "*=", "/=", "<=", "+", "-", "/", "%", "||"}
_SQL_STATEMENT = re.compile(
    r"\W|select|with|insert|update|delete|merge|upsert|replace|create|alter|drop|truncate|rename|comment|grant|revoke"
    r"|begin|start|commit|rollback|savepoint|release|set|reset|use|show|desc|explain|analyze|vacuum|pragma|attach|copy"
    r"|declare|do|call|exec|prepare|delimiter|values|table|from|lock|load|if|while|print|refresh|reindex|(un)?pivot",
    re.IGNORECASE,
)
_SQL_CLAUSES = {"FROM", "WHERE", "HAVING", ";", ""}
_SQL_INCOMPLETE = {"WHERE", "AND", "OR", "BY", "JOIN", "FROM", "HAVING", ",", "=", "<", ">"}
_DEFINITION = re.compile(r"(function|method|class|struct|enum|interface|record|trait|type)\w*_(decl|def|item|spec)\w*")
_FUNCTION_VALUES = {"arrow_function", "function_expression", "generator_function", "class"}


class Lexeme(NamedTuple):
    """A token that was found without the grammar."""

    text: str
    line: int  # from 1


def split_lexemes(grammar: Grammar, code: str) -> list[Lexeme]:
    """Return the tokens of `code`, without its comments."""
    lexemes, line, position = [], 1, 0
    for match in _compile_lexer(grammar).finditer(code):
        line, position = line + code.count("\n", position, match.start()), match.start()
        if match["comment"] is None:
            lexemes.append(Lexeme(match[0].strip(), line))
    return lexemes


def count_open_braces(grammar: Grammar, code: str) -> int:
    """Return how many more braces `code` opens than it closes."""
    counts = Counter(lexeme.text for lexeme in split_lexemes(grammar, code))
    return counts["{"] - counts["}"]


def check_syntax(grammar: Grammar, code: str) -> str | None:
    """Return the confirmed syntax error in `code` with its line number, or None."""
    root = parse_code(grammar, code)
    if not root.has_error or not (lexemes := split_lexemes(grammar, code)):
        return None
    if grammar.style == "shell":
        return _check_shell(lexemes, code)
    if grammar.style == "sql":
        return _check_brackets(lexemes, _BRACKETS) or _check_sql(lexemes)
    # Conditional compilation and macros can leave the text unbalanced.
    if re.search(r"^[ \t]*#[ \t]*(?:else|elif|if\s+0|define.*(?:\{[^}\n]*|\\)$)", code, re.MULTILINE):
        return None
    leaves = [
        Lexeme(node.type, node.start_point.row + 1) for node in walk_tree(root) if node.end_byte > node.start_byte
    ]
    # `split_lexemes` can misread a regular expression or JSX, and the grammar the text after an error.
    error = _check_brackets(leaves, _BRACKETS) and _check_brackets(lexemes, _BRACKETS)
    return error or _check_error_lines(root, lexemes, code)


def find_definitions(root: Node) -> Iterator[tuple[str, Node]]:
    """Yield (name, node) for each function, method and type under `root` that is not local to a function."""
    pending = [root]
    while pending:
        node = pending.pop()
        value = node.child_by_field_name("value") if node.type == "variable_declarator" else None
        is_function = value.type in _FUNCTION_VALUES if value else node.type.startswith(("function", "method"))
        is_definition = is_function if value else _DEFINITION.search(node.type) and node.type != "function_declarator"
        if is_definition and (name := _get_declared_name(node)):
            yield name, node
        if not (is_definition and is_function):
            pending += reversed(node.named_children)


def _get_declared_name(node: Node) -> str:
    while not (name := node.child_by_field_name("name")):
        is_reference = node.type == "reference_declarator"  # its child has no field name
        if not (inner := node.named_children[-1] if is_reference else node.child_by_field_name("declarator")):
            return get_text(node) if node.type.endswith("identifier") else ""
        node = inner
    return get_text(name)


@cache
def _compile_lexer(grammar: Grammar) -> re.Pattern[str]:
    word = {
        "braces": r"[\w$]+|\+\+|--|&&|\|\||[-=]>|[-+*/%&|^<>!=]==?",
        "shell": r"[^\s;&|()<>'\"\\]+",
        "sql": r"\d*\.\d+(?:[eE][-+]?\d+)?|::|(?:[@#$]+|(?<![\w\]]):)?\w[\w$]*|\$\$|%\(\w+\)s|%s\b"
        r"|[-#]>>?|[<>!:]=|<>|\|\||=>|@>|<@",
    }[grammar.style]
    return re.compile(rf"(?P<comment>{grammar.comment})|{grammar.literal}|{word}|\S", re.DOTALL | re.MULTILINE)


def _check_brackets(lexemes: list[Lexeme], pairs: dict[str, str]) -> str | None:
    stack, closers = list[Lexeme](), set(pairs.values())
    for lexeme in lexemes:
        text = "{" if lexeme.text == "${" else lexeme.text
        if text in pairs:
            stack.append(Lexeme(text, lexeme.line))
        elif text in closers and (not stack or pairs[stack.pop().text] != text):
            return f"line {lexeme.line}: unmatched '{text}'"
    return f"line {stack[-1].line}: '{stack[-1].text}' is never closed" if stack else None


def _check_error_lines(root: Node, lexemes: list[Lexeme], code: str) -> str | None:
    """Look for an operator without an operand, or an unterminated string, on the lines of the grammar's errors."""
    errors = [node for node in walk_tree(root) if node.is_error or node.is_missing]
    lines = {point.row + 1 for node in errors for point in (node.start_point, node.end_point)}
    if re.search(r"#\s*define|macro_rules|</\w|/>", code):  # macro arguments and JSX text may be any tokens
        return None
    for previous, (lexeme, following) in zip([None, *lexemes], pairwise([*lexemes, Lexeme("", 0)]), strict=False):
        is_dangling = lexeme.text in _BINARY_OPERATORS and following.text in (";", ")", "}", "")
        if lexeme.line in lines and is_dangling and previous and previous.text not in ("operator", "(", ","):
            return f"line {lexeme.line}: '{lexeme.text}' has no right operand"
        if lexeme.line in lines and lexeme.text == '"':
            return f"line {lexeme.line}: unterminated string"
    return None


def _check_sql(lexemes: list[Lexeme]) -> str | None:
    if not _SQL_STATEMENT.match(lexemes[0].text):
        return f"line {lexemes[0].line}: no statement starts with {lexemes[0].text[:30]!r}"
    for lexeme, following in pairwise([*lexemes, Lexeme("", 0)]):
        if lexeme.text == "'":
            return f"line {lexeme.line}: unterminated string"
        is_trailing_comma = lexeme.text == "," and following.text.upper() == "FROM"  # valid in BigQuery and DuckDB
        if lexeme.text.upper() in _SQL_INCOMPLETE and following.text.upper() in _SQL_CLAUSES and not is_trailing_comma:
            return f"line {lexeme.line}: nothing follows '{lexeme.text}'"
    return None


def _check_shell(lexemes: list[Lexeme], code: str) -> str | None:
    # A reserved word is one only at the start of a command.
    starts = {";", "&", "|", "(", ")", "{", "}", "!", "then", "else", "do", "fi", "done", "esac", "time"}
    words = [
        lexeme
        for previous, lexeme in pairwise([Lexeme(";", 0), *lexemes])
        if previous.text in starts or previous.line < lexeme.line or lexeme.text == "do"
    ]
    # Quotes nest inside a command substitution, which `split_lexemes` does not follow.
    quotes = [] if re.search(r"\$[({][^\n)}]*[\"']", code) else [item for item in lexemes if item.text in ("'", '"')]
    if quotes:
        return f"line {quotes[0].line}: unterminated string"
    return _check_brackets(words, _SHELL_BLOCKS)
