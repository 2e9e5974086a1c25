"""What differs between the tree-sitter languages. A grammar's package is imported when it first parses."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal

from tree_sitter import Language, Node, Parser

_C_COMMENT = r"//[^\n]*|/\*.*?(?:\*/|\Z)"
_DOUBLE_QUOTED = r'"(?:\\.|[^"\\\n])*+"'
_SINGLE_QUOTED = r"'(?:\\.|[^'\\\n])*+'"
_CHARACTER = r"'(?:\\[^\n]{1,9}?|[^'\\\n])'"
_C_LITERAL = rf'R"(?P<delimiter>\w*)\(.*?(?:\)(?P=delimiter)"|\Z)|{_DOUBLE_QUOTED}|{_CHARACTER}'
_C_DEMO = r"(?:int|void|auto)\s+main\s*\("


@dataclass(frozen=True)
class Grammar:
    """One language's parser, and the lexical rules that are applied independently of it."""

    name: str
    loaders: tuple[str, ...]  # "module:function"; a later one is tried if the earlier ones report an error
    literal: str  # a regular expression, as are `comment` and `demo`
    comment: str = _C_COMMENT
    demo: str = r"(?!)"  # the start of a statement that only demonstrates or exports the entry point
    style: Literal["braces", "shell", "sql"] = "braces"
    indent: str = "    "
    semicolons: Literal["required", "insert", "remove"] = "required"  # the canonical form where they are optional
    is_reliable: bool = True  # an error that the grammar reports is more often the program's than the grammar's


_JAVASCRIPT_RULES: dict[str, Any] = {
    "literal": rf"{_DOUBLE_QUOTED}|{_SINGLE_QUOTED}|`(?:\\.|[^`\\])*+`"
    r"|(?<=[(,=:!&|?]) ?/(?![/*])(?:\\.|\[(?:\\.|[^\]\\\n]){0,200}+\]|[^/\\\n\[]){1,500}+/",
    "demo": r"console\s*\.|module\s*\.\s*exports\s*=\s*(?:\{[\w\s,:]*\}|\w+)\s*;?$|export\s*(?:\{|default\s+\w+\s*;?$)"
    r"|if\s*\(\s*(?:require\.main|import\.meta\.main|typeof\s+module)",
    "indent": "  ",
    "semicolons": "insert",
}
GRAMMARS = {
    grammar.name: grammar
    for grammar in (
        Grammar("javascript", ("tree_sitter_javascript:language",), **_JAVASCRIPT_RULES),
        Grammar(
            "typescript",
            ("tree_sitter_typescript:language_typescript", "tree_sitter_typescript:language_tsx"),
            **_JAVASCRIPT_RULES,
        ),
        Grammar(
            "go",
            ("tree_sitter_go:language",),
            rf"{_DOUBLE_QUOTED}|{_CHARACTER}|`[^`]*`",
            demo=r"func\s+main\s*\(",
            indent="\t",
            semicolons="remove",
        ),
        Grammar(
            "rust",
            ("tree_sitter_rust:language",),
            rf'\bb?r(?P<hashes>#*)".*?(?:"(?P=hashes)|\Z)|"(?:\\.|[^"\\])*+"|{_CHARACTER}',
            demo=r"fn\s+main\s*\(|#\[cfg\(test\)\]|mod\s+tests?\b",
        ),
        Grammar(
            "java",
            ("tree_sitter_java:language",),
            rf'""".*?"""|{_DOUBLE_QUOTED}|{_CHARACTER}',
            demo=r"(?:public\s+)?static\s+void\s+main\s*\(",
        ),
        Grammar(
            "csharp",
            ("tree_sitter_c_sharp:language",),
            rf'""".*?"""|@\$?"(?:""|[^"])*+"|{_DOUBLE_QUOTED}|{_CHARACTER}',
            demo=r"(?:public\s+)?static\s+void\s+Main\s*\(",
        ),
        Grammar("cpp", ("tree_sitter_cpp:language",), _C_LITERAL, demo=_C_DEMO, is_reliable=False),
        Grammar("c", ("tree_sitter_c:language",), _C_LITERAL, demo=_C_DEMO, is_reliable=False),
        Grammar(
            "sql",
            ("tree_sitter_sql:language",),
            # A backslash escapes a quote only in some dialects, so it does here only inside a word.
            r"""(?:\b[NEXBnexb])?'(?:''|\\\\|\\'(?=\w|')|[^'])*+'|"(?:""|[^"])*+"|`[^`]*`|(?<![\w\])])\[[\w ]+\]""",
            comment=r"--[^\n]*|/\*.*?(?:\*/|\Z)|^[ \t]*#[ \t][^\n]*",
            style="sql",
            indent="  ",
            is_reliable=False,
        ),
        Grammar(
            "shell",
            ("tree_sitter_bash:language",),
            r"""<<<|<<-?[ \t]*['"\\]?(?P<tag>\w++)(?![^\n]{0,200}\)\)).*?(?:^[ \t]*(?P=tag)$|\Z)"""
            r"""|\\.|\$'(?:\\.|[^'\\])*+'|'[^']*'|"(?:\\.|[^"\\])*+\"""",
            comment=r"(?<![^\s;])#[^\n]*",
            style="shell",
            indent="  ",
            is_reliable=False,
        ),
    )
}


@lru_cache(64)
def parse_code(grammar: Grammar, code: str) -> Node:
    """Return the root of the syntax tree of `code`, which may hold error nodes."""
    roots = []
    for loader in grammar.loaders:
        # Go and the C preprocessor need a final newline.
        roots.append(Parser(_load_language(loader)).parse(code.encode(errors="replace") + b"\n").root_node)
        if not roots[-1].has_error:
            return roots[-1]
    return roots[0]


def get_text(node: Node | None) -> str:
    """Return the source of `node`, or "" for None."""
    return (node.text or b"").decode(errors="replace") if node else ""


def walk_tree(root: Node) -> Iterator[Node]:
    """Yield `root` and its descendants in source order, at any depth of nesting."""
    pending = [root]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.children)


@cache
def _load_language(loader: str) -> Language:
    module, _, function = loader.partition(":")
    return Language(getattr(importlib.import_module(module), function)())
