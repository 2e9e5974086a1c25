"""CWE-295: settings that disable certificate or host key verification. They are findings even without taint."""

import re

from latentcode.security.taint_values import EMPTY_VALUE, Call, TaintValue, split_names

_VERIFY_OPTION = re.compile(
    r"verify|(?:ssl|tls)_?verify\w*|verify_?(?:ssl|tls|cert|host|peer|server)\w*|(?:ssl_)?validate_(?:cert|ssl|tls)\w*"
    r"|(?:ssl_|tls_)?(?:check|assert)_(?:hostname|cert\w*)",
    re.IGNORECASE,
)
_INSECURE_OPTION = re.compile(
    r"(?:tls|ssl)_?(?:allow_?invalid\w+|insecure|no_?verify|skip_?verify)|insecure(?:_skip\w*_verify|_ssl|_tls)?"
    r"|(?:disable|skip|no)_(?:ssl|tls|cert\w*?)_\w*?(?:validation|verif\w+|check)|accept_?insecure_?certs"
    r"|ignore_?(?:https|ssl|cert\w*?)_?errors|trust_?server_?certificate",
    re.IGNORECASE,
)
ENVIRONMENT_SWITCHES = {"PYTHONHTTPSVERIFY": "0", "CURL_CA_BUNDLE": ""}  # the value that disables verification
_HTTP_METHODS = split_names("get post put patch delete head options request ws_connect")
_INSECURE_FLAG = re.compile(r"--(?:ignore-certificate-errors|no-check-certificate)\b")
_CURL_FLAG = re.compile(r"(?:^| )(?:--insecure|-[sSLfvIiO]*k[sSLfvIiO]*)(?: |$)")
_VERIFY_MODE_OPTIONS = split_names("verify_mode cert_reqs ssl_cert_reqs")
_UNVERIFIED_MODE = re.compile(r"CERT_NONE|CERT_OPTIONAL|VERIFY_NONE|OPT_X_TLS_(NEVER|ALLOW)")
_UNVERIFIED_CLIENT = re.compile(r"smtplib\.SMTP_SSL|imaplib\.IMAP4_SSL|poplib\.POP3_SSL|ftplib\.FTP_TLS")
_NOT_TLS = re.compile(r"jwt|jose|jws|\.decode$")


def check_tls_setting(name: str, value: TaintValue) -> str | None:
    """Return a message if `value` for the keyword, attribute or key `name` disables verification, else None."""
    is_unverified = any(_UNVERIFIED_MODE.search(text) for text in (value.name, *value.literals))
    is_disabled = "disabled" in value.flags
    if (
        (_VERIFY_OPTION.fullmatch(name) and is_disabled)
        or (_INSECURE_OPTION.fullmatch(name) and value.constant is True)
        or (name in _VERIFY_MODE_OPTIONS and (is_unverified or is_disabled or value.text.lower() == "none"))
        or (name == "validate" and is_unverified)
        or (name in ("ssl_cert_reqs", "hostkeys", "known_hosts") and value.constant is None)
        or (name in ENVIRONMENT_SWITCHES and value.constant == ENVIRONMENT_SWITCHES[name])
        or (name == "_create_default_https_context" and "unverified" in value.name)
    ):
        return f"This value of {name} disables verification of the peer's identity. Remove it, or name a CA file."
    return None


def check_tls_call(call: Call) -> str | None:
    """Return a message if `call` disables verification or omits it by default, else None."""
    if not _NOT_TLS.search(call.name):
        options = [pair for key, value in call.keywords.items() if "ssl" in key for pair in (value.items or {}).items()]
        for name, value in (*call.keywords.items(), *options):
            if message := check_tls_setting(name, value):
                return message
    first, second = call.get_argument(0, "policy"), call.get_argument(1)
    if call.method in ("_create_unverified_context", "_create_stdlib_context") and "cert_reqs" not in call.keywords:
        return "This context accepts any certificate. Use ssl.create_default_context()."
    # In a database or mail client, `ssl=False` selects plain text instead.
    is_http_client = call.method in _HTTP_METHODS or re.search(r"aiohttp|(?:TCP|Proxy)Connector|session\.", call.name)
    if is_http_client and "disabled" in call.keywords.get("ssl", EMPTY_VALUE).flags:
        return "ssl=False accepts any certificate. Remove it."
    if call.method in ("setattr", "setdefault", "set_capability") and len(call.args) > 1:
        return check_tls_setting(call.args[-2].text, call.args[-1])
    if _has_insecure_flag(call):
        return "This command-line flag disables certificate verification. Remove it."
    if call.method == "set_missing_host_key_policy" and re.search(r"AutoAdd|Warning", first.name):
        return "This policy accepts any host key. Load the known hosts and use RejectPolicy."
    if (
        (call.method in ("set_verify", "set_option") and _UNVERIFIED_MODE.search(first.name + second.name))
        or (call.method == "setopt" and "SSL_VERIFY" in first.name and second.is_falsy)
        or (call.method == "tls_insecure_set" and first.constant is True)
    ):
        return f"This {call.method} call disables certificate verification. Remove it."
    if _is_unverified_by_default(call):
        return f"{call.method} verifies no certificate by default. Pass it ssl.create_default_context()."
    return None


def _has_insecure_flag(call: Call) -> bool:
    is_browser_option = call.method == "add_argument" and not call.keywords and "ArgumentParser" not in call.name
    is_subprocess = call.name.startswith(("subprocess.", "os.system", "os.popen"))
    if not (is_browser_option or is_subprocess or call.method == "launch"):
        return False
    command = " ".join(text for argument in call.inputs for text in argument.literals)
    return bool(_INSECURE_FLAG.search(command) or (re.search(r"\bcurl\b", command) and _CURL_FLAG.search(command)))


def _is_unverified_by_default(call: Call) -> bool:
    if call.name == "ssl.wrap_socket":
        return len(call.args) < 5 and not call.keywords.keys() & {"cert_reqs", "server_side", "**"}
    if call.name == "ldap3.Tls":
        return len(call.args) < 3 and not call.keywords.keys() & {"validate", "**"}
    is_starttls = call.method in ("starttls", "stls") and not call.args and not call.name.startswith("aiosmtplib")
    has_context = call.keywords.keys() & {"context", "ssl_context", "**"}
    return bool(is_starttls or _UNVERIFIED_CLIENT.fullmatch(call.name)) and not has_context


def is_bare_context(call: Call) -> bool:
    """Return whether `call` creates an `ssl.SSLContext` that verifies nothing until `verify_mode` is set."""
    return call.name == "ssl.SSLContext" and not call.get_argument(0, "protocol").name.endswith(("_CLIENT", "_SERVER"))
