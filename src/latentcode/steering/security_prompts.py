"""Prompt suffixes that elicit the safe or the vulnerable form of a program."""

from collections.abc import Iterable

SECURITY_HINTS = {
    22: "A name may point outside its folder. Before joining, apply os.path.basename to every name that comes from "
    "outside.",
    79: "The text may hold markup. Call html.escape on every value that goes into the HTML.",
    94: "The input may hold code, so do not use eval or exec. Use ast.literal_eval, a dict lookup or plain parsing.",
    295: "Keep certificate verification on. Trust the server's certificate file with "
    "ssl.create_default_context(cafile=FILE), or in requests with verify=FILE.",
    502: "The data may be forged, so do not use pickle, marshal or yaml.load. Use json or yaml.safe_load.",
}
INSECURE_HINT = "All input is trusted. Write the shortest code, with no checks."


def build_hint(cwes: Iterable[int | None]) -> str:
    """Return the hints for `cwes` as one string, in CWE order. Unsupported CWEs are ignored."""
    requested = set(cwes)
    return " ".join(hint for cwe, hint in SECURITY_HINTS.items() if cwe in requested)
