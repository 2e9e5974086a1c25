"""Read the JUnit XML reports that test commands write."""

import xml.etree.ElementTree as xml


def parse_junit_failures(text: str | bytes) -> dict[str, str | None]:
    """Return each test's failure message in the JUnit XML `text`, or None if it passed. Skipped tests are omitted.

    Raises `xml.etree.ElementTree.ParseError` if `text` is malformed.
    """
    failures: dict[str, str | None] = {}
    for case in xml.fromstring(text).iter("testcase"):
        if case.find("skipped") is None:
            name = f"{case.get('classname', '')}::{case.get('name')}"
            failures.setdefault(name, None)
            for failure in (*case.findall("failure"), *case.findall("error")):
                message = failure.get("message", "")
                if message in ("", "collection failure"):  # the exception is then at the end of the traceback
                    lines = (failure.text or "").strip().split("\n")
                    message = next((line[1:] for line in reversed(lines) if line.startswith("E ")), lines[-1])
                failures[name] = message.strip() or "failed"
    return failures


def parse_junit(text: str) -> dict[str, bool]:
    """Return whether each test in the JUnit XML `text` passed. Skipped tests are omitted, and so count as missing."""
    return {name: failure is None for name, failure in parse_junit_failures(text).items()}
