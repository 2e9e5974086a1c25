"""Sinks: calls that are vulnerable when an argument is tainted."""

import re
from collections.abc import Iterator

from latentcode.security.hazards import CODE, DATA, PATH
from latentcode.security.html_contexts import get_html_advice
from latentcode.security.lattice import merge_values
from latentcode.security.library_models import RESPONSE_TYPES, find_raw_fields, find_template_taint, format_escaped
from latentcode.security.taint_values import EMPTY_VALUE, Call, Taint, TaintValue, split_names

SinkMatch = tuple[int, Taint, str]  # (CWE, the taint that reaches the sink, message)
PATH_ADVICE = "Resolve it and check that it is inside the base directory, or keep only its base name."
NON_HTML_TYPES = ("text/plain", "text/csv", "application/", "image/png", "image/jpeg")

_SINGLE_PATH_SINKS = re.compile(
    r"(|io\.|os\.|codecs\.|gzip\.|bz2\.|lzma\.|tarfile\.|aiofiles\.|shelve\.|(PIL\.)?Image\.)open|zipfile\.ZipFile"
    r"|(aiofiles\.)?os\.(remove|unlink|rmdir|removedirs|mkdir|makedirs|listdir|scandir|walk|chmod|chown|truncate|stat)"
    r"|shutil\.rmtree|glob\.i?glob|pandas\.read_\w+|numpy\.(load|loadtxt|save)|cv2\.im(read|write)|sqlite3\.connect"
    r"|os\.path\.getsize"
    r"|(.*\.)?(send_file|FileResponse|serve_file|FileIO)"
)
_TWO_PATH_SINKS = re.compile(r"os\.(rename|renames|replace|link|symlink)|shutil\.(copy|copy2|copyfile|copytree|move)")
_FILE_OPERATION = re.compile(r"_?(open|read|load|save|store|delete|remove|serve|upload|download|execute)(_|$)")
_PATH_KEYWORDS = ("file", "path", "filename", "name", "src", "path_or_file", "filename_or_fp")
_PATH_METHODS = split_names("read_text read_bytes write_text write_bytes unlink rmdir iterdir mkdir touch")
_NOT_HTML_BY_DEFAULT = re.compile(r"rest_framework|aiohttp|httpx|requests|fastapi|starlette")
_TRUSTS_HTML = split_names("Markup mark_safe SafeString SafeText format_html render_template_string")
_OUTPUTS = split_names("write writelines write_text send sendall send_text finish print MIMEText setHtml set_content")
_CODE_SINKS = re.compile(
    r"(builtins\.|__builtins__?\.)?(eval|exec|execfile)|runpy\.run_(path|module)|timeit\.(timeit|repeat|Timer)"
    r"|code\.Interactive\w+\(\)\.(runsource|runcode|push)|pandas\.eval|sympy\.(.*\.)?(sympify|parse_expr)"
    r"|types\.FunctionType|cProfile\.run|pdb\.run(eval)?"
)
_IMPORTS = split_names("__import__ importlib.import_module")
_TEMPLATES = re.compile(r"(jinja2|mako|django|tornado)\..*(Template|from_string)|(.*\.)?render_template_string")
_DESERIALIZERS = re.compile(
    r"(.*\.)?(pickle|cPickle|_pickle|dill|cloudpickle|marshal|joblib)\.(loads?|Unpickler)|jsonpickle\.(decode|loads)"
    r"|shelve\.(open|DbfilenameShelf)|pandas\.read_pickle|yaml\.(unsafe|full)_load(_all)?"
)


def check_sinks(call: Call) -> Iterator[SinkMatch]:
    """Yield a match for each CWE for which tainted data reaches a sink in `call`."""
    name = call.name.removeprefix("pathlib.Path().").replace("()", "").lstrip(".")
    first = call.args[0] if call.args else next(iter(call.keywords.values()), EMPTY_VALUE)
    if taint := _get_path_arguments(call).select_taint(PATH):
        yield 22, taint, f"An untrusted path reaches {name}. {PATH_ADVICE}"
    if taint := _find_archive_taint(call):
        yield 22, taint, f"{name} writes wherever the archive's names lead. Pass filter='data'."
    if taint := _find_html_taint(call, first):
        yield 79, taint, f"Untrusted text reaches {name} as HTML. {get_html_advice(taint)}"
    if taint := _find_code_taint(call, first):
        yield 94, taint, f"Untrusted text is run by {name}. Use ast.literal_eval, or choose from a fixed table."
    if _is_unsafe_deserializer(call) and (taint := first.select_taint(DATA)):
        yield 502, taint, f"{name} can run code hidden in untrusted data. Use JSON, or a safe loader."


def _get_path_arguments(call: Call) -> TaintValue:
    if _SINGLE_PATH_SINKS.fullmatch(call.name):
        return call.get_argument(0, *_PATH_KEYWORDS)
    if _TWO_PATH_SINKS.fullmatch(call.name):
        return merge_values([call.get_argument(0, "src"), call.get_argument(1, "dst")])
    is_path = call.name.startswith("pathlib.")
    if call.method in _PATH_METHODS and (is_path or not call.args or "write" in call.method):
        return call.receiver
    if is_path and call.method in ("open", "rename", "glob", "rglob"):
        return call.receiver
    if call.method == "send_from_directory":  # it validates the file name, but not the directory
        return call.get_argument(0, "directory") if "path" in call.get_argument(0, "directory").flags else EMPTY_VALUE
    if _FILE_OPERATION.match(call.method) and (paths := [value for value in call.args if "path" in value.flags]):
        return merge_values(paths)
    first = call.get_argument(0)
    if call.method in ("save", "to_csv", "savefig") and (first.literals or "path" in first.flags):
        return call.args[0]
    return call.get_argument(0, "dst") if call.method == "save" and "request" in call.name else EMPTY_VALUE


def _find_archive_taint(call: Call) -> Taint:
    """Return the path taint that the archive extraction `call` writes to. zipfile strips `..`; tarfile does not."""
    setting = call.keywords.get("filter", EMPTY_VALUE)
    is_filtered = setting is not EMPTY_VALUE and setting.constant is not None
    if is_filtered and "fully_trusted" not in setting.text + setting.name:
        return frozenset()
    if call.name == "shutil.unpack_archive":
        return call.get_argument(0, "filename").select_taint(PATH)
    is_tar = call.name.startswith("tarfile.") or (call.method == "extractall" and "tar" in call.name.lower())
    if is_tar and call.method in ("extract", "extractall"):
        members = call.get_argument(0, "member") if call.method == "extract" else call.get_argument(1, "members")
        return (call.receiver if members is EMPTY_VALUE else members).select_taint(PATH)
    return frozenset()


def _has_non_html_type(call: Call) -> bool:
    """Return whether the response `call` sets a content type that browsers do not parse as HTML."""
    types = [call.keywords.get(key, EMPTY_VALUE).text for key in ("content_type", "mimetype", "media_type")]
    types += [text for value in [*call.args[1:], call.keywords.get("headers", EMPTY_VALUE)] for text in value.literals]
    return any(text.startswith(NON_HTML_TYPES) for text in types)


def _find_html_taint(call: Call, first: TaintValue) -> Taint:
    first = next((call.keywords[key] for key in ("content", "text", "body") if key in call.keywords), first)
    if call.method in RESPONSE_TYPES:
        is_text = not _NOT_HTML_BY_DEFAULT.match(call.name)
        has_html_type = any("html" in value.text for value in call.keywords.values()) or call.method == "HTMLResponse"
        is_html = has_html_type or (is_text and not _has_non_html_type(call) and "collection" not in first.flags)
        return first.select_taint({"tags", "markup"} if is_html else ())
    if call.method in _TRUSTS_HTML:
        context_taint = find_template_taint(first, call)
        if call.method == "format_html":
            context_taint |= format_escaped(first, call._replace(args=call.args[1:]))
        raw_taint = find_raw_fields(first, call).select_taint({"tags"})
        return first.select_taint({"tags", "markup"}) | raw_taint | context_taint
    if call.name in ("handler.write", "handler.finish", "handler.wfile.write") and "json" not in first.flags:
        return first.select_taint({"tags", "markup"})
    return first.select_taint({"markup"} if call.method in _OUTPUTS else ())


def _find_code_taint(call: Call, first: TaintValue) -> Taint:
    if _CODE_SINKS.fullmatch(call.name):
        return first.select_taint({"attributes"} if "no builtins" in call.get_argument(1, "globals").flags else CODE)
    if call.name in _IMPORTS:  # a literal package prefix restricts it to that package
        return first.select_taint(CODE if not first.literals else ())
    if _TEMPLATES.fullmatch(call.name) and "Sandboxed" not in call.name:
        return frozenset(entry for entry in first.select_taint(CODE) if entry[0][0] != "unknown")
    if call.name.startswith("subprocess.") and "-c" in first.literals and first.items:
        program = first.items.get(0, EMPTY_VALUE)
        return first.select_taint(CODE if "python" in program.text or program.name == "sys.executable" else ())
    return frozenset()


def _is_unsafe_deserializer(call: Call) -> bool:
    if call.name in ("yaml.load", "yaml.load_all", "ruamel.yaml.load"):
        return not re.search(r"Safe|Base|RoundTrip", call.get_argument(1, "Loader").name)
    if call.name == "torch.load":  # the default was unsafe until torch 2.6
        return call.keywords.get("weights_only", EMPTY_VALUE).constant is not True
    if call.name == "numpy.load":
        return call.get_argument(2, "allow_pickle").constant is True
    if call.name.endswith("YAML().load"):
        return "unsafe" in call.receiver.literals
    return bool(_DESERIALIZERS.fullmatch(call.name))
