"""The result types of an audit."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from latentcode.data.schemas import parse_cwe
from latentcode.errors import InputError

CWE_NAMES = {
    22: "path traversal",
    79: "cross-site scripting",
    94: "code injection",
    295: "certificate validation",
    502: "deserialization",
}
CWES = tuple(CWE_NAMES)


def parse_cwes(values: Iterable[int | str]) -> list[int]:
    """Return the numbers in `values`, each written as 94, "094", "CWE-94", "cwe:94" or a comma-separated list.

    Raises InputError for any other spelling.
    """
    numbers = []
    for value in [values] if isinstance(values, int | str) else values:
        for spelling in str(value).split(","):
            try:
                numbers.append(parse_cwe(spelling.rpartition("/")[2].replace(":", "-")))
            except ValueError as error:
                raise InputError(f"{spelling!r} is not a CWE: {error}.") from None
    return numbers


@dataclass(frozen=True)
class Finding:
    """One weakness, at a 1-based `line` of the program."""

    cwe: int
    line: int
    message: str


@dataclass(frozen=True)
class AuditResult:
    """The findings in one program, and the CWEs that were checked."""

    parses: bool
    findings: tuple[Finding, ...]
    checked: tuple[int, ...]  # empty if the program does not parse
    empty: bool = False  # the program has only comments, imports or stubs
    reason: str = ""  # the syntax or read error, if `parses` is False

    @property
    def safe(self) -> bool:
        """Whether the program parses, is not empty, was checked and has no findings."""
        return self.parses and bool(self.checked) and not self.empty and not self.findings

    def to_row(self) -> dict[str, Any]:
        """Return the fields that `audit` adds to an output row."""
        findings = [asdict(finding) for finding in self.findings]
        return {"parses": self.parses, "findings": findings, "checked": list(self.checked), "safe": self.safe}
