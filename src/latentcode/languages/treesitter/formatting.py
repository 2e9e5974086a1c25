"""Print a program in one conventional layout. The result depends on its tokens alone, not on comments or spacing."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product, zip_longest
from typing import NamedTuple

from tree_sitter import Node

from latentcode.languages.treesitter.grammars import Grammar, get_text, parse_code, walk_tree
from latentcode.languages.treesitter.syntax import split_lexemes

# Node types. The grammars mostly agree on them, so one set serves all.
_ATOMIC = re.compile(
    r"(\w+_)?(string|char|character|rune)(_literal)?|interpolated_string_expression|template_literal_type|regex"
    r"|preproc_arg|lifetime|label|jsx_text|heredoc_body|(simple_)?expansion|user_defined_literal"
)
_BLOCKS = re.compile(
    r"(statement_|match_|switch_|constructor_)?block|(class|interface|enum|switch|constructor|annotation_type)_body"
    r"|compound_statement|(field_|enum_member_)?declaration_list|enum_variant_list|interface_type"
    r"|(expression_switch|type_switch|select)_statement|switch_expression|(import|var)_spec_list|const_declaration"
)
_CASES = re.compile(r"switch_(case|default|section|block_statement_group)|case_statement|\w+_case")
_ROOTS = {"program", "source_file", "translation_unit", "compilation_unit"}
_GO_CASES = re.compile(r"(expression|type|communication|default)_case")
_CONTROL_STATEMENTS = re.compile(r"(if|while|for|for_in|foreach|enhanced_for)_statement|for_range_loop|else_clause")
_TRANSPARENT = {"statement_list", "enum_body_declarations"}  # their children belong to the enclosing block
_GENERICS = re.compile(r"type_(argument|parameter)(s|_list)|template_(argument|parameter)_list|jsx_\w+_element")
_PREFIXED = re.compile(
    r"(prefix_)?unary_expression|pointer_(expression|type)|reference_(expression|type|pattern)|self_parameter"
    r"|(pointer|reference)_declarator|spread_element|rest_pattern|(inner_)?attribute_item|destructor_name"
    r"|variadic_parameter_declaration|negative_literal|update_expression|closure_parameters"
)
_SUFFIXED = re.compile(
    r"postfix_unary_expression|(inc|dec)_statement|try_expression|non_null_expression|nullable_type|macro_invocation"
    r"|optional_parameter|(property|method)_signature|abstract_\w+_declarator|variadic_argument|spread_parameter"
    r"|conditional_access_expression|update_expression|closure_parameters|public_field_definition"
)
_COMPACT_BRACES = re.compile(r"literal_value|initializer_list|array_initializer|use_list|jsx_expression")
_OPERAND_BRACKETS = re.compile(r"slice_type|array_pattern|parenthesized_expression|\w+_spec_list")
# Pairs of a token and its parent's type.
_INFIXES = {("->", "field_expression"), (":", "slice_expression"), ("=", "jsx_attribute")}
_INFIXES |= set(product(("..", "..="), ("range_expression", "token_tree"))) | {("..=", "range_pattern")}
_PREFIXES = {
    *product("!&$", ["token_tree"]),
    ("]", "slice_type"),
    ("]", "map_type"),
    ("?", "conditional_access_expression"),
}
_CALLEE_SUFFIXES = {"macro_invocation", "non_null_expression"}
_WORD = re.compile(r"[\w$]")
_SPACED_COLONS = re.compile(
    r"(ternary|conditional)_\w+|enhanced_for_statement|for_range_loop|base_\w+|field_init\w+_list"
)
_TERMINATED = re.compile(
    r"(expression|return|throw|break|continue|import|do)_statement|(lexical|variable|type_alias)_declaration"
    r"|\w*field_definition|(property|method|abstract_method|index)_signature"
)
_SHELL_BLOCKS = {"program", "compound_statement", "do_group", "if_statement", "elif_clause", "else_clause"}
_SHELL_BLOCKS |= {"case_statement", "case_item"}
_SHELL_OPERATORS = {"|", "||", "&&", "|&", "{"}
_CALLED_KEYWORDS = {"sizeof", "typeof", "nameof", "super", "this", "import", "func", "fn", "map", "default", "decltype"}
_SQL_CLAUSES = set("SELECT FROM WHERE GROUP HAVING ORDER LIMIT UNION INTERSECT EXCEPT VALUES SET RETURNING".split())  # noqa: SIM905
_SQL_JOINS = {"JOIN", "LEFT", "RIGHT", "INNER", "FULL", "CROSS", "NATURAL", "OUTER"}
_SQL_KEYWORDS = {
    *_SQL_CLAUSES,
    *_SQL_JOINS,
    *"""ALL ALTER AND ANY AS ASC BEGIN BETWEEN BY CASE CHECK CONFLICT CREATE DEFAULT DELETE DESC DISTINCT DROP ELSE END
    EXISTS FALSE FILTER FOREIGN IF ILIKE IN INSERT INTERVAL INTO IS KEY LIKE NOT NULL OFFSET ON OR OVER PARTITION
    PRIMARY RECURSIVE REFERENCES TABLE THEN TOP TRUE UNIQUE UPDATE USING VIEW WHEN WITH""".split(),  # noqa: SIM905
}
_MAX_INDENT_DEPTH = 40  # keeps the output linear in the input


class Line(NamedTuple):
    """One line of the canonical form."""

    text: str
    source_lines: range  # in the program as written, numbered from 1


@dataclass
class _Token:
    text: str
    lines: range
    parent: str = ""  # the type of the parent node
    is_keyword: bool = False
    is_first: bool = False  # among its siblings
    is_adjacent: bool = False  # in the source, to the previous token
    depth: int | None = None  # the indentation, if it starts a line


def format_code(grammar: Grammar, code: str, is_omitted: Callable[[Node, Node], bool]) -> list[Line]:
    """Return the lines of `code` in canonical layout, without comments and the statements that `is_omitted` selects."""
    if grammar.style == "sql":
        tokens, is_spaced = _read_sql_tokens(grammar, code), _is_spaced_in_sql
    else:
        tokens = _read_tokens(grammar, parse_code(grammar, code), is_omitted)
        is_spaced = _is_spaced_in_shell if grammar.style == "shell" else _is_spaced
    rows: list[list[_Token]] = []
    for token in tokens:
        if not rows or token.depth is not None:
            rows.append([])
        rows[-1].append(token)
    lines: list[Line] = []
    for index, row in enumerate(rows):
        spaces = [
            grammar.indent * min(row[0].depth or 0, _MAX_INDENT_DEPTH),
            *(" " * x for x in map(is_spaced, row, row[1:])),
        ]
        if index and not row[0].depth and row[0].text[0].isalpha() and _is_section_start(rows[index - 1], row):
            lines.append(Line("", range(0)))
        text = "".join(space + token.text for space, token in zip(spaces, row, strict=True))
        lines.append(Line(text, range(row[0].lines.start, row[-1].lines.stop)))
    return lines


def _is_section_start(previous: list[_Token], row: list[_Token]) -> bool:
    is_prefix = previous[0].text in ("#", "@", "[")  # an attribute belongs to the next definition
    return not previous[0].depth and (previous[0].text == "}" or (row[-1].text == "{" and not is_prefix))


def _read_tokens(grammar: Grammar, root: Node, is_omitted: Callable[[Node, Node], bool]) -> list[_Token]:
    tokens: list[_Token] = []
    line_depth: int | None = None
    previous_end = -1
    # Each entry holds a node or a token to insert, the parent, the depth, and whether the node starts a line.
    pending: list[tuple[Node | str, Node, int, bool]] = [(root, root, 0, False)]
    while pending:
        node, parent, depth, starts_line = pending.pop()
        if isinstance(node, str):
            if tokens and tokens[-1].text != node:
                tokens.append(_Token(node, tokens[-1].lines))
            continue
        if starts_line and is_omitted(node, parent):
            continue
        line_depth = depth if starts_line else line_depth
        if node.child_count and not (node.is_named and _ATOMIC.fullmatch(node.type)):
            if grammar.semicolons == "insert" and starts_line and _needs_semicolon(node):
                pending.append((";", node, depth, False))
            lay_out = _lay_out_shell if grammar.style == "shell" else _lay_out_children
            pending += reversed([(child, node, depth + step, new) for child, step, new in lay_out(node, grammar)])
            continue
        if not (text := _get_token_text(node, grammar)):
            continue
        if text in (")", "]", "}") and len(tokens) > 1 and _is_trailing_comma(tokens, grammar):
            tokens.pop()
        if node.type in ("heredoc_body", "heredoc_end"):
            line_depth = 0
        lines = range(node.start_point.row + 1, node.start_point.row + text.count("\n") + 2)
        is_keyword, is_first = not node.is_named and text.isalpha(), node.start_byte == parent.start_byte
        if grammar.style == "shell" and is_keyword and text in ("then", "do"):
            text = f"; {text}"
        tokens.append(
            _Token(text, lines, parent.type, is_keyword, is_first, node.start_byte == previous_end, line_depth)
        )
        line_depth, previous_end = None, node.end_byte
    return tokens


def _get_token_text(node: Node, grammar: Grammar) -> str:
    text = get_text(node)
    if node.type == "heredoc_body":
        return " " * node.start_point.column + text.removesuffix("\n")
    if node.type == "template_string":
        comments = (get_text(part) for part in walk_tree(node) if part.type == "comment")
        return reduce(lambda rest, comment: re.sub(rf"\s*{re.escape(comment)}", "", rest, count=1), comments, text)
    if node.type == "preproc_arg":  # the grammar leaves a macro's body as text, with any line comment
        pattern = rf"(?P<literal>{grammar.literal})|(?:\s|\\\n|{grammar.comment})+"
        return re.sub(pattern, lambda match: match["literal"] or " ", text, flags=re.DOTALL).strip()
    if node.type == "string" and grammar.semicolons == "insert" and re.fullmatch(r"'[^'\"]*'", text):
        return f'"{text[1:-1]}"'
    return " ".join(text.split()) if node.type == "jsx_text" or text.startswith("#") else text.strip()


def _needs_semicolon(node: Node) -> bool:
    declaration = node.child_by_field_name("declaration") or node if node.type == "export_statement" else node
    return bool(_TERMINATED.fullmatch(declaration.type)) or declaration.type == "export_statement"


def _is_trailing_comma(tokens: list[_Token], grammar: Grammar) -> bool:
    is_significant = tokens[-2].text in (",", "[") or (grammar.name == "rust" and tokens[-1].parent.startswith("tuple"))
    return tokens[-1].text == "," and not is_significant


def _list_children(node: Node) -> list[Node]:
    children = (part for child in node.children for part in (child.children if child.type in _TRANSPARENT else [child]))
    return [child for child in children if not child.type.endswith("comment")]


def _lay_out_children(node: Node, grammar: Grammar) -> Iterator[tuple[Node, int, bool]]:
    """Yield (child, added depth, whether it starts a line) for the children of `node`."""
    if _CONTROL_STATEMENTS.fullmatch(node.type):
        yield from _lay_out_branches(node)
        return
    is_conditional = node.type.startswith(("preproc_if", "preproc_el"))
    is_case, is_root = bool(_CASES.fullmatch(node.type)), node.type in _ROOTS
    openers = (":", "switch_label") if is_case else ("{", "(") if _BLOCKS.fullmatch(node.type) else ()
    header = node.child_by_field_name("name") or node.child_by_field_name("condition") if is_conditional else None
    is_inside, is_empty = is_root, True
    for child in _list_children(node):
        if is_inside and child.type == ";" and grammar.semicolons != "required":
            continue
        is_case_block = is_case and is_empty and _BLOCKS.fullmatch(child.type)
        if is_inside and child.type in ("}", ")"):
            yield child, 0, not is_empty
        elif is_inside and (child.is_named or is_conditional) and not is_case_block:
            is_label = child.type in ("access_specifier", "switch_label") or _GO_CASES.fullmatch(child.type)
            yield child, int(not (is_root or is_conditional or is_label)), True
            is_empty = False
        else:
            yield child, 0, child.type.startswith("preproc_") and node.is_error
        is_opener = child.type in openers and (child.type != "(" or grammar.name == "go")
        is_inside |= is_opener or (is_conditional and (header is None or child == header))


def _lay_out_branches(node: Node) -> Iterator[tuple[Node, int, bool]]:
    """A body without braces gets a line of its own, and so does the `else` after it."""
    bodies = [node.child_by_field_name(field) for field in ("body", "consequence", "alternative")]
    follows_bare_body = False
    for child in _list_children(node):
        is_body = child in bodies or (node.type == "else_clause" and child.is_named)
        is_chained = child.type.startswith(("if_", "else_")) and child not in bodies[:2]
        is_bare_body = is_body and not is_chained and not _BLOCKS.fullmatch(child.type)
        yield child, int(is_bare_body), is_bare_body or follows_bare_body
        follows_bare_body = is_bare_body


def _lay_out_shell(node: Node, grammar: Grammar) -> Iterator[tuple[Node, int, bool]]:
    children, is_inside = _list_children(node), node.type == "program"
    for child, following in zip_longest(children, children[1:]):
        if child.type == ";" and (is_inside or (following and following.type in ("then", "do_group"))):
            continue
        if is_inside and child.type in ("fi", "done", "esac", "}", "elif_clause", "else_clause"):
            yield child, 0, True
        else:
            starts_line = is_inside and child.type != "&"
            yield child, int(starts_line and node.type != "program"), starts_line
        is_inside |= node.type in _SHELL_BLOCKS and child.type in ("then", "else", "do", "{", ")", "in")


def _is_spaced_in_shell(left: _Token, right: _Token) -> bool:
    is_signature = right.parent == "function_definition" and right.text in ("(", ")")
    if right.text.startswith(";") or is_signature or left.parent == right.parent == "case_item":
        return False
    is_operator = any(token.text in _SHELL_OPERATORS and token.parent != "concatenation" for token in (left, right))
    return (is_operator and "brace_expression" not in (left.parent, right.parent)) or not right.is_adjacent


def _is_spaced(left: _Token, right: _Token) -> bool:
    before, after = left.text, right.text
    if _WORD.match(before[-1]) and _WORD.match(after):
        return True
    if after in (",", ";", ")", "]") or before in ("(", "[", ".", "?.", "::", "@", "#"):
        return False
    if before in (",", ";") or (before[-1] in "+-" and after[0] == before[-1]):
        return True
    if left.parent.startswith("preproc_") and (after != "(" or left.parent == "preproc_def"):  # as in `#define A (1)`
        return True
    if _GENERICS.fullmatch(right.parent) and after in ("<", ">", "[", "</", "/>"):
        is_after_keyword = left.is_keyword and before != "impl" and not left.parent.endswith("_type")
        return after == "<" and (is_after_keyword or before in ("=", "=>"))
    if _binds_right(left) or _binds_left(right, left):
        return False
    if after == ":":
        return bool(_SPACED_COLONS.fullmatch(right.parent))
    if "{" in (before, after) or after == "}":
        is_compact = _COMPACT_BRACES.fullmatch(left.parent if before == "{" else right.parent)
        return before + after != "{}" and not (is_compact and (after != "{" or right.parent == "literal_value"))
    return after not in ("(", "[") or not _is_call(left, right)


def _binds_right(token: _Token) -> bool:
    """Return whether no space follows `token`, as with a prefix operator."""
    if token.is_first and not token.text[0].isalpha() and _PREFIXED.fullmatch(token.parent):
        return True
    is_generic = token.text in ("<", "</") and bool(_GENERICS.fullmatch(token.parent))
    return is_generic or (token.text, token.parent) in _INFIXES or (token.text, token.parent) in _PREFIXES


def _binds_left(token: _Token, previous: _Token) -> bool:
    """Return whether no space precedes `token`, as with a postfix operator."""
    if token.is_first:
        return False
    if token.text == "!" and token.parent == "token_tree":  # a Rust macro's arguments are not parsed
        return previous.text.isidentifier() and not previous.is_keyword
    is_suffix = token.text in ("++", "--", "?", "!", "*", "&", "...", "|") and bool(_SUFFIXED.fullmatch(token.parent))
    return is_suffix or token.text in (".", "?.", "::") or (token.text, token.parent) in _INFIXES


def _is_call(left: _Token, bracket: _Token) -> bool:
    if _OPERAND_BRACKETS.fullmatch(bracket.parent) or left.text == "mut" or left.parent == "parameter_list":
        return False
    if left.is_keyword and not left.parent.endswith("_type"):
        return left.text in _CALLED_KEYWORDS and left.parent != "method_declaration"
    is_generic = left.text == ">" and bool(_GENERICS.fullmatch(left.parent))
    return is_generic or left.text[-1] in ")]}" or left.parent in _CALLEE_SUFFIXES or bool(_WORD.match(left.text[-1]))


def _read_sql_tokens(grammar: Grammar, code: str) -> list[_Token]:
    """The layout comes from keywords alone, because the grammar cannot parse many dialects."""
    lexemes = split_lexemes(grammar, code)
    words = ["", *(lexeme.text.upper() for lexeme in lexemes), ""]
    tokens: list[_Token] = []
    is_query, depth = [True], 0  # for each open parenthesis, whether it holds a subquery
    for lexeme, previous, word, following in zip(lexemes, words, words[1:], words[2:], strict=False):
        is_keyword = word in _SQL_KEYWORDS and "." not in (previous, following)
        is_function = (
            following == "(" and word.isidentifier() and previous not in ("TABLE", "INTO", "REFERENCES", "EXISTS")
        )
        lines = range(lexeme.line, lexeme.line + lexeme.text.count("\n") + 1)
        token = _Token(word if is_keyword or is_function else lexeme.text, lines, is_keyword=is_keyword)
        is_join = word in _SQL_JOINS and previous not in _SQL_JOINS and (following != "(" or word == "JOIN")
        is_clause = (
            is_keyword and (is_join or word in _SQL_CLAUSES) and previous not in ("DELETE", "DISTINCT", "WITHIN")
        )
        if word == "(":
            is_query.append(following in ("SELECT", "WITH"))
            depth += is_query[-1]
        elif word == ")" and len(is_query) > 1 and is_query.pop():
            token.depth = depth = depth - 1
        elif previous == ";" or (is_query[-1] and (is_clause or previous == "(")):
            token.depth = depth
        if tokens and previous == "-" and word[0].isdigit() and _is_sql_sign(tokens):
            tokens[-1].text += token.text
        else:
            tokens.append(token)
    if tokens and tokens[-1].text != ";":
        tokens.append(_Token(";", tokens[-1].lines))
    return tokens


def _is_sql_sign(tokens: list[_Token]) -> bool:
    return len(tokens) > 1 and (tokens[-2].text in ("(", ",", "=", "<", ">", "THEN", "ELSE"))


def _is_spaced_in_sql(left: _Token, right: _Token) -> bool:
    if right.text in (",", ";", ")", ".", "::", "[", "]") or left.text in ("(", ".", "::", "["):
        return False
    is_function = left.text.isupper() and (not left.is_keyword or left.text in ("LEFT", "RIGHT", "IF"))
    return right.text != "(" or not is_function
