"""Write the results of an audit as a SARIF 2.1 log."""

import json
import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

from latentcode.data.io import PathLike, Row, write_bytes
from latentcode.security.file_audit import AuditedProgram
from latentcode.security.findings import CWE_NAMES

SARIF_SUFFIXES = (".sarif", ".sarif.json")
_SCHEMA_URL = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def write_sarif(path: PathLike, programs: Sequence[AuditedProgram]) -> None:
    """Write the findings of `programs`, as `audit_files` returns them, to `path` as a SARIF 2.1 log.

    Files below the working directory get relative URIs. A program that does not parse is a notification, not a
    result. Raises `InputError` if `path` cannot be written.
    """
    cwes = sorted({cwe for program in programs for cwe in program.audit.checked})
    results = [
        {
            "ruleId": _format_rule_id(finding.cwe),
            "ruleIndex": cwes.index(finding.cwe),
            "level": "error",
            "message": _build_message(finding.message),
            "locations": [_build_location(program, finding.line)],
        }
        for program in programs
        for finding in program.audit.findings
    ]
    notifications = [
        {
            "level": "error",
            "message": _build_message(f"Not checked, as it does not parse ({program.audit.reason})."),
            "locations": [_build_location(program, 1)],
        }
        for program in programs
        if not program.audit.parses
    ]
    run = {
        "tool": {
            "driver": {"name": "latentcode", "version": version("latentcode"), "rules": [*map(_build_rule, cwes)]}
        },
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notifications}],
        "results": results,
    }
    log = {"$schema": _SCHEMA_URL, "version": "2.1.0", "runs": [run]}
    write_bytes(path, f"{json.dumps(log, indent=2)}\n".encode())


def _format_rule_id(cwe: int) -> str:
    return f"CWE-{cwe:03d}"


def _build_rule(cwe: int) -> Row:
    return {
        "id": _format_rule_id(cwe),
        "shortDescription": {"text": CWE_NAMES.get(cwe, "reported by another analyzer").capitalize()},
        "helpUri": f"https://cwe.mitre.org/data/definitions/{cwe}.html",
        "properties": {"tags": ["security", f"external/cwe/cwe-{cwe:03d}"]},
    }


def _build_message(text: str) -> Row:
    """Messages quote source code, and viewers would render `table[key](argument)` as an embedded link."""
    return {"text": text.replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]") if "](" in text else text}


def _build_location(program: AuditedProgram, line: int) -> Row:
    if not isinstance(name := program.row.get("path"), str):  # a sample, whose lines count in its extracted program
        return {"logicalLocations": [{"name": program.name, "kind": "module"}], "properties": {"line": line}}
    path, root = Path(os.path.abspath(name)), Path.cwd()
    uri = quote(os.fsencode(path.relative_to(root).as_posix())) if path.is_relative_to(root) else path.as_uri()
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": max(line, 1)}}}
