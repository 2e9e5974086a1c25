"""Models of library calls and attributes: taint sources, sanitizers and functions that propagate taint."""

import re
import string

from latentcode.security.character_sets import ASCII, find_excluded_hazards, find_matched_characters
from latentcode.security.guards import get_characters, record_base_directory
from latentcode.security.hazards import CODE, DATA, ESCAPED, HAZARDS, HTML, PATH, SCRIPT, SOURCE_HAZARDS, UNQUOTED, URL
from latentcode.security.html_contexts import find_context_taint, split_template
from latentcode.security.lattice import create_literal, create_source, join_values, merge_values
from latentcode.security.strings import concatenate_strings, format_template, is_html, join_path, mark_as_html
from latentcode.security.taint_values import EMPTY_VALUE, UNKNOWN, Call, Origin, Taint, TaintValue, split_names

_CONSTANTS = {
    **{f"string.{name}": getattr(string, name) for name in string.__all__ if isinstance(getattr(string, name), str)},
    "os.sep": "/",
    "os.path.sep": "/",
    "os.pardir": "..",
    "os.path.pardir": "..",
}
_SOURCES = split_names("flask.request quart.request bottle.request cherrypy.request sys.argv sys.stdin")
_SOURCE_CALLS = split_names("input raw_input cgi.FieldStorage web.input web.data fileinput.input")
_SOURCE_METHODS = split_names(
    "recv recvfrom recv_bytes receive_text receive_bytes parse_args get_argument get_arguments get_query_argument "
    "get_body_argument get_cookie"
)
_DOWNLOAD = re.compile(r"(requests|httpx|aiohttp)\.(\w+\(\)\.)?(get|post|request)$|urllib.*urlopen$|redis\..*get$")
_ARCHIVES = re.compile(r"(tarfile\.(open|TarFile(\.open)?)|zipfile\.ZipFile)$")
_SAFE_RESULT_FUNCTIONS = split_names(
    "int float bool len round abs ord hash id complex Decimal UUID uuid4 uuid5 hexdigest hex strftime isoformat count "
    "index find exists isfile isdir getsize token_hex slugify url_for reverse ip_address"
)
_SANITIZERS = {
    **dict.fromkeys(split_names("basename secure_filename safe_join get_valid_filename sanitize_filename"), PATH),
    **dict.fromkeys(split_names("escapejs htmlsafe_json_dumps format_html format_html_join tostring"), HTML),
    **dict.fromkeys(split_names("render_template render_to_string render_template_string"), HTML),
    **dict.fromkeys(split_names("jsonify JsonResponse JSONResponse PlainTextResponse TemplateResponse redirect"), HTML),
    **dict.fromkeys(("quote_plus", "urlencode", "urlsafe_b64encode"), HTML | PATH | URL),
    **dict.fromkeys(("quote", "b64encode"), HTML | URL),
    **dict.fromkeys(split_names("escape html_escape xhtml_escape escape_html escapeHtml escape_silent"), ESCAPED),
    **dict.fromkeys(split_names("conditional_escape force_escape sanitize_html"), ESCAPED),
    "quoteattr": ESCAPED | UNQUOTED,
    "repr": CODE,
    **dict.fromkeys(split_names("open read_text read_bytes send_file send_from_directory FileResponse"), HTML | PATH),
    **dict.fromkeys(split_names("mkstemp mkdtemp NamedTemporaryFile TemporaryDirectory"), HAZARDS),
}
# These preserve the origin of their input, so a guard on the result also clears the input.
_PASS_THROUGH_FUNCTIONS = split_names(
    "str bytes fspath fsdecode strip rstrip lstrip lower upper casefold encode decode as_posix expanduser absolute "
    "normcase copy deepcopy BytesIO StringIO read getvalue dedent sorted reversed iter keys values items closing "
    "_ gettext"
)
RESPONSE_TYPES = split_names(
    "make_response Response HTMLResponse HttpResponse HttpResponseBadRequest HttpResponseNotFound "
    "HttpResponseForbidden HttpResponseServerError StreamingHttpResponse"
)
# These are also tracked in `literals`, because a dispatch table or a branch can hold several callees.
INDIRECT_SINKS = split_names(
    "eval exec pickle.load pickle.loads marshal.load marshal.loads dill.load dill.loads yaml.unsafe_load"
)
_COLLECTION_TYPES = split_names("set frozenset list tuple")
_PATH_TYPES = split_names("Path PurePath PosixPath PurePosixPath WindowsPath")


def resolve_import(name: str) -> TaintValue:
    """Return the value of the imported module or member with the dotted `name`."""
    if name in _SOURCES:
        return create_source("request", name)._replace(name=name)
    if name in _CONSTANTS:
        return create_literal(_CONSTANTS[name])
    if name in ("os.environ", "os.getenv"):
        return create_source("unknown", name, hazards=CODE | DATA)._replace(name=name)
    is_tracked = name.startswith(("ast.", "ssl.")) or name in INDIRECT_SINKS
    return TaintValue(name=name[-120:], literals=frozenset({name} if is_tracked else ()))


def get_attribute(value: TaintValue, attribute: str) -> TaintValue:
    """Return `attribute` of `value`, which is not a class or an instance defined in this file."""
    name = f"{value.name}.{attribute}"
    if not (value.taint or value.literals):
        return resolve_import(name)
    if attribute in ("parent", "parents"):
        return value._replace(name="pathlib.Path()").add_flags("ancestor")
    if attribute == "scheme" and "parsed URL" in value.flags:  # a relative URL has an empty scheme
        cleared = (value.owner or EMPTY_VALUE).select_taint(URL)
        return value.derive_value(attribute)._replace(owner=value.owner, if_false=cleared).add_flags("scheme")
    if attribute == "parts":
        return value.add_flags("split")
    part = value.derive_value(attribute)._replace(name=name[-120:])
    is_path = value.name.startswith("pathlib.")
    return part.drop_hazards(PATH) if is_path and attribute in ("name", "stem", "suffix") else part


def get_element(value: TaintValue, key: TaintValue) -> TaintValue:
    """Return the value of the subscript `value[key]`."""
    if value.items and key.constant in value.items:
        return value.items[key.constant]
    part = value.derive_value(str(key.constant) if key.text or isinstance(key.constant, int) else "[]")
    return part.drop_hazards(PATH) if "split" in value.flags and key.constant == -1 else part


def model_call(call: Call, bases: set[Origin]) -> TaintValue:
    """Return the result of the library `call`, and add any base directory that it uses to `bases`."""
    if call.name == "getattr" and call.get_argument(1).text:
        return get_attribute(call.args[0], call.args[1].text)
    value = _model_source_call(call) or _model_path_call(call, bases) or _model_string_call(call, bases)
    value = value or _model_other_call(call)
    return value if value.name.startswith("pathlib.") else value._replace(name=f"{call.name[-120:]}()")


def _model_source_call(call: Call) -> TaintValue | None:
    if call.name in _SOURCE_CALLS or call.method in _SOURCE_METHODS:
        return create_source("request", f"{call.method}:{call.line}")
    if _DOWNLOAD.match(call.name):
        return create_source("request", f"download:{call.line}")
    if _ARCHIVES.match(call.name):
        return create_source("request", f"archive:{call.line}").add_flags("archive")
    return None


def _model_path_call(call: Call, bases: set[Origin]) -> TaintValue | None:
    method, first = call.method, call.get_argument(0, "path")
    subject = first if call.args else call.receiver
    if method in _PATH_TYPES:
        return join_path(call.args, bases)
    if call.name.endswith("path.join") or call.name == "join":
        last = call.args[-1] if call.args else EMPTY_VALUE
        parts = call.args[:-1] if last.constant == "" else call.args
        return join_path(parts, bases).add_flags(*["separator"] * (last.constant == "" or "separator" in last.flags))
    if method in ("joinpath", "with_name", "with_suffix"):
        return join_path([call.receiver, *call.args], bases)
    if method == "resolve":
        return call.receiver._replace(name="pathlib.Path()").add_flags("resolved")
    if method in ("realpath", "abspath", "normpath"):
        is_rooted = method == "normpath" and first.literals == {"/"} and "path" not in first.flags
        return (subject.drop_hazards({"traversal"}) if is_rooted else subject).drop_separator().add_flags("resolved")
    if method == "relpath":
        record_base_directory(call.get_argument(1, "start"), bases)
        return first.add_flags("resolved", "relative")
    if method in ("commonpath", "commonprefix"):
        paths = [path for path in (first.items or {0: first}).values() if path.select_taint(PATH)]
        joined_paths = [path for path in paths if "path" in path.flags] or paths
        is_resolved = any("resolved" in path.flags for path in joined_paths)
        by_character = method == "commonprefix" and not all("split" in path.flags for path in paths)
        flags = {"string prefix" if by_character else "ancestor", *["resolved"] * is_resolved}
        return TaintValue(first.taint, flags=frozenset(flags))
    if method == "dirname":
        return first.drop_separator().add_flags("ancestor")._replace(if_false=first.select_taint(PATH))
    if call.name.endswith("path.split") or method == "splitext":
        tail = first.derive_value("1").drop_hazards(PATH)
        return TaintValue(first.taint, items={0: first.derive_value("0"), 1: tail, -1: tail})
    if method in ("listdir", "iterdir", "scandir"):
        return merge_values([subject]).add_flags("listing")
    if method in ("split", "rsplit", "rpartition") and first.text == "/":
        return merge_values([call.receiver]).add_flags("split")
    if method in ("rstrip", "removesuffix") and "/" in first.text:
        return call.receiver.drop_separator()
    if method in ("strip", "lstrip") and "/" in first.text:
        strips_parents = "." in first.text and "resolved" in subject.flags
        return call.receiver.drop_hazards(PATH if strips_parents else {"absolute"})
    return None


def _model_string_call(call: Call, bases: set[Origin]) -> TaintValue | None:
    receiver, first = call.receiver, call.get_argument(0)
    match call.method:
        case "format" | "format_map" | "substitute" | "safe_substitute" if call.name != "format":
            if "markupsafe" in receiver.flags:
                return receiver._replace(taint=format_escaped(receiver, call), constant=UNKNOWN)
            mapping = first.items if call.method != "format" else None
            return format_template(receiver, mapping or _get_arguments(call), bases)
        case "urlparse" | "urlsplit" | "parse_url":
            return first.derive_value(call.method)._replace(owner=first).add_flags("parsed URL")
        case "quote" | "quote_plus" if ":" in call.get_argument(1, "safe").text:
            return TaintValue(first.derive_value(call.method).taint).drop_hazards(HTML)
        case "join":
            joined = merge_values([receiver, first])
            if first.items and not receiver.taint:
                parts = [part for item in first.items.values() for part in (receiver, item)]
                return concatenate_strings(parts[1:], bases)
            return mark_as_html(joined) if is_html(joined) else joined
        case "replace" if len(call.args) > 1:
            return _model_replacement(receiver, get_characters(first), call.args[1], len(call.args) > 2)
        case "sub" if "re." in call.name:
            pattern, replacement, text, *rest = [receiver] * bool(receiver.text) + call.inputs + [EMPTY_VALUE] * 3
            has_count = "count" in call.keywords or isinstance(rest[0].constant, int)
            return _model_replacement(text, set(find_matched_characters(pattern.text)), replacement, has_count)
        case "translate" | "get" if "&lt;" in (first if call.method == "translate" else receiver).literals:
            return merge_values([receiver, *call.args]).drop_hazards(ESCAPED)._replace(literals=frozenset())
        case "escape" if call.name == "re.escape":
            return merge_values(call.args)
        case "escape" if call.get_argument(1, "quote").is_falsy or (len(call.args) < 2 and "saxutils" in call.name):
            return first.derive_value("escape").drop_hazards(ESCAPED - {"quotes"})
        case "clean" | "clean_html" | "linkify" if call.name.startswith(("bleach", "nh3", "lxml", "html_sanitizer")):
            return merge_values(call.inputs[:1]).drop_hazards(() if call.method == "linkify" else ESCAPED)
        case "unquote" | "unquote_plus" | "unescape":  # decoding undoes the checks made before it
            origins = {(*origin[:1], "decoded", *origin[1:4]) for origin, _ in first.select_taint({"input"})}
            return TaintValue(frozenset((origin, hazard) for origin in origins for hazard in SOURCE_HAZARDS))
        case "Markup":
            # Markup() is checked as a sink. Its methods escape their arguments.
            return TaintValue(constant=first.text or UNKNOWN, flags=frozenset({"markupsafe"}))
        case "Template" | "Environment" | "from_string" | "get_template":
            setting = call.keywords.get("autoescape")
            is_escaping = not setting.is_falsy if setting else "escaping" in receiver.flags or "django" in call.name
            template = first if call.method != "Environment" else EMPTY_VALUE
            return template._replace(flags=frozenset({"escaping"} if is_escaping else ()))
        case "render" | "render_async":
            page = _model_render_call(call)
            return page._replace(taint=page.taint | find_template_taint(receiver, call))
        case "markdown" | "markdown2":
            return mark_as_html(merge_values(call.args[:1]))
    return None


def _model_replacement(text: TaintValue, removed: set[str], replacement: TaintValue, has_count: bool) -> TaintValue:
    remaining = ASCII - removed | set(replacement.text)
    escaped = ESCAPED if "&lt;" in replacement.literals and not replacement.text else set()
    hazards = frozenset() if has_count else find_excluded_hazards(remaining) | escaped
    if not has_count and "\\" in removed and replacement.text.startswith("\\"):  # a JavaScript string escaper
        hazards |= SCRIPT
    if replacement.taint:
        merged = merge_values([text, replacement])
        return mark_as_html(merged) if is_html(text) and "html" not in replacement.flags else merged
    # Removing only these characters preserves the origin: a later character check still holds for the input.
    result = text if removed <= set(string.whitespace + ".-_+*,") and removed else text.derive_value("replace")
    return TaintValue(result.taint, flags=text.flags & {"html", "path"}).drop_hazards(hazards)


def _get_arguments(call: Call) -> dict[int | str, TaintValue]:
    return dict([*enumerate(call.args), *call.keywords.items()])


def _get_template_variables(call: Call) -> dict[str, TaintValue]:
    return {key: item for argument in call.args for key, item in (argument.items or {}).items()} | call.keywords


def format_escaped(template: TaintValue, call: Call) -> Taint:
    """Return the markup taint that remains when `template` is formatted with the escaped arguments of `call`."""
    arguments = {key: value.drop_hazards(ESCAPED) for key, value in _get_arguments(call).items()}
    return format_template(create_literal(template.text), arguments, set()).select_taint({"markup"})


def find_template_taint(template: TaintValue, call: Call) -> Taint:
    """Return markup taint if `call` renders a variable of `template` where escaping is not enough."""
    return find_context_taint(list(split_template(template.text, _get_template_variables(call))))


def find_raw_fields(template: TaintValue, call: Call) -> TaintValue:
    """Return the merged arguments of `call` that the autoescaping `template` inserts unescaped, as with `|safe`."""
    if re.search(r"autoescape (false|off)", template.text):
        return merge_values(call.inputs)
    names = re.findall(r"\{\{-?\s*(\w+)[^{}|]*\|\s*safe\b", template.text)
    variables = _get_template_variables(call)
    return merge_values(variables[name] for name in names if name in variables)


def _model_render_call(call: Call) -> TaintValue:
    template, fields = call.receiver, merge_values(call.inputs)
    if "escaping" in template.flags:
        return mark_as_html(find_raw_fields(template, call))
    has_raw_field = any(not re.search(r"\|\s*e(scape)?\b", tag) for tag in re.findall(r"\{\{[^{}]*\}\}", template.text))
    is_page = any(text.endswith((".html", ".htm")) for text in template.literals) and "Environment()" in call.name
    is_unescaped = is_page or (is_html(template) and (has_raw_field or "${" in template.text))
    return mark_as_html(fields) if is_unescaped else fields.drop_hazards(HTML)


def _model_other_call(call: Call) -> TaintValue:
    method, receiver, first = call.method, call.receiver, call.get_argument(0)
    inputs = merge_values([receiver, *call.inputs])
    if method in _SAFE_RESULT_FUNCTIONS or call.name == "hmac.new().digest":
        return receiver if "signature" in receiver.flags else TaintValue(inputs.select_taint({"input"}))
    if call.name in ("hmac.new", "hmac.digest", "hmac.HMAC"):
        return TaintValue(call.get_argument(1, "msg").select_taint(DATA), flags=frozenset({"signature"}))
    if method in ("decrypt", "unsign") or call.name in ("pickle.dumps", "marshal.dumps", "dill.dumps"):
        return inputs.drop_hazards(DATA)
    if method == "open" and "archive" in receiver.flags:
        return receiver.drop_hazards(HTML | PATH)
    if method in RESPONSE_TYPES:  # checked as a sink; the flag lets a later content type retract the finding
        return TaintValue(flags=frozenset({f"response {call.line}"}))
    if method in _SANITIZERS:
        return TaintValue(inputs.derive_value(method).drop_hazards(_SANITIZERS[method]).taint)
    if call.name in ("ast.parse", "compile"):
        return TaintValue(call.get_argument(0, "source").taint, flags=frozenset({"syntax"}))
    if call.name == "re.compile":
        return first
    if "syntax" in first.flags:
        flag = {"ast.walk": "walked", "type": "type"}.get(call.name, "syntax")
        return TaintValue(first.taint, flags=first.flags).add_flags(flag)
    if method in _COLLECTION_TYPES:
        flags = {"collection", *["characters"] * bool(first.text)}
        return TaintValue(first.taint, literals=first.literals, flags=first.flags | flags)
    if call.name == "dict":
        return inputs._replace(items=call.keywords or None).add_flags("collection", "json")
    if method in _PASS_THROUGH_FUNCTIONS:
        return first if first is not EMPTY_VALUE and not (receiver.taint or receiver.literals) else receiver
    if method in ("get", "pop", "getlist", "getfirst") and (receiver.taint or "collection" in receiver.flags):
        element = get_element(receiver, first)
        return join_values(element, call.args[1]) if len(call.args) > 1 else element
    if call.name == "json.dumps":
        return inputs.derive_value(method).drop_hazards(SCRIPT)._replace(flags=frozenset({"json"}))
    return inputs.derive_value(method)
