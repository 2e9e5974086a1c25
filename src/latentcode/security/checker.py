"""Audit one program."""

from collections.abc import Collection, Iterable

from latentcode.errors import InputError
from latentcode.languages.base import normalize_newlines
from latentcode.languages.python.recursion import allow_deep_recursion
from latentcode.languages.python.syntax import Import, check_syntax, is_no_op, is_stub, parse_source
from latentcode.security.entry_points import TaintAnalyzer
from latentcode.security.findings import CWES, AuditResult, Finding, parse_cwes

__all__ = ["CWES", "AuditResult", "Finding", "audit"]


def audit(code: str, cwes: Collection[int | str] = CWES) -> AuditResult:
    """Return the weaknesses in `code` among `cwes`, such as 94 or "CWE-94". Nothing is run; comments are ignored.

    Raises InputError for a CWE that has no check.
    """
    return _audit_code(code, parse_cwes(cwes))


@allow_deep_recursion
def _audit_code(code: str, cwes: Collection[int]) -> AuditResult:
    if unknown := set(cwes) - set(CWES):
        raise InputError(f"There is no check for CWE-{min(map(repr, unknown))}. Choose from {str(CWES)[1:-1]}.")
    code = normalize_newlines(code)
    if (tree := parse_source(code)) is None:
        return AuditResult(False, (), (), reason=check_syntax(code) or "nested too deeply")
    findings = TaintAnalyzer().analyze_module(tree)
    is_empty = all(is_no_op(node) or is_stub(node) or isinstance(node, Import) for node in tree.body)
    requested = sort_findings(finding for finding in findings if finding.cwe in cwes)
    return AuditResult(True, requested, tuple(sorted(set(cwes))), is_empty)


def sort_findings(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Return the distinct `findings`, ordered by line, CWE and message."""
    return tuple(sorted(set(findings), key=lambda finding: (finding.line, finding.cwe, finding.message)))
