"""The names, fence tags and file extensions by which a language is recognized."""

import re

# The first word of each value is the fence tag. All are aliases, and most are file extensions too.
_ALIASES_BY_TITLE = {
    "Python": "python py python3 python2 py3 pyi pyw ipython pycon",
    "JavaScript": "javascript js mjs cjs jsx node nodejs node.js ecmascript",
    "TypeScript": "typescript ts mts cts tsx",
    "Java": "java",
    "Go": "go golang",
    "Rust": "rust rs",
    "C": "c h",
    "C++": "cpp c++ cc cxx hpp hh hxx",
    "C#": "csharp c# cs c_sharp c-sharp",
    "SQL": "sql mysql postgres postgresql psql pgsql plpgsql plsql sqlite tsql t-sql",
    "shell": "bash shell sh zsh ksh shellscript",
    # These have no grammar. They are listed so that an extension and a fence give the same name.
    "Ruby": "ruby rb",
    "PHP": "php",
    "Kotlin": "kotlin kt kts",
    "Swift": "swift",
    "Scala": "scala",
    "Haskell": "haskell hs",
    "Lua": "lua",
    "Perl": "perl pl pm",
    "Julia": "julia jl",
    "R": "r",
    "Dart": "dart",
    "Elixir": "elixir ex exs",
    "Erlang": "erlang erl",
    "Clojure": "clojure clj",
    "OCaml": "ocaml ml",
    "Zig": "zig",
    "PowerShell": "powershell ps1",
}
_TITLE_BY_ALIAS = {alias: title for title, aliases in _ALIASES_BY_TITLE.items() for alias in aliases.split()}
_EXTENSIONS = {
    "python": "py", "javascript": "js", "typescript": "ts", "rust": "rs", "csharp": "cs", "shell": "sh", "ruby": "rb",
    "kotlin": "kt", "haskell": "hs", "perl": "pl", "julia": "jl", "elixir": "exs", "erlang": "erl", "clojure": "clj",
    "ocaml": "ml", "powershell": "ps1",
}  # fmt: skip
TITLES = tuple(_ALIASES_BY_TITLE)
# Extensions and fence tags of replies, data and output, which say nothing about a program's language.
NEUTRAL_TAG = re.compile(
    r"|\d+|te?xt|plain(text)?|md|markdown|rst|out(put)?|log|console|terminal|json[lc5]?|csv|diff|patch|code|none"
    r"|reply|response|answer|bak|orig|tmp"
)


def get_title(alias: str) -> str:
    """Return the name by which prompts call the language `alias`. An unknown one keeps its letters and digits."""
    tag = re.sub(r"[^\w+#.-]", "", alias.lower()).strip(".")[:30]
    return _TITLE_BY_ALIAS.get(tag) or _TITLE_BY_ALIAS.get(tag.rstrip("0123456789.")) or tag or "text"


def get_name(alias: str) -> str:
    """Return the canonical name of the language `alias`, such as "cpp" for "C++" or "cc"."""
    return "shell" if (tag := get_fence_tag(alias)) == "bash" else tag


def get_fence_tag(alias: str) -> str:
    """Return the info string of a Markdown code block in the language `alias`."""
    title = get_title(alias)
    return _ALIASES_BY_TITLE.get(title, title).split()[0]


def get_extension(alias: str) -> str:
    """Return the usual file extension of the language `alias`, without its dot."""
    name = get_name(alias)
    return _EXTENSIONS.get(name, name)


def is_known_language(alias: str) -> bool:
    """Return whether `alias` is a listed name, fence tag or extension."""
    return get_title(alias) in _ALIASES_BY_TITLE
