"""Audit files, directories and samples files, and merge the findings of other analyzers."""

import logging
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from latentcode.data.column_names import Columns
from latentcode.data.input_file import has_rows_extension
from latentcode.data.io import PathLike, Row, read_text
from latentcode.data.output_columns import AUDIT_COLUMNS
from latentcode.data.samples import Sample, load_samples
from latentcode.data.tasks import TaskSet
from latentcode.errors import InputError
from latentcode.languages import extract_sample_code
from latentcode.languages.python.syntax import find_free_names, parse_source
from latentcode.security.checker import audit, sort_findings
from latentcode.security.findings import CWES, AuditResult, Finding, parse_cwes
from latentcode.security.sarif import read_sarif, resolve_result_path

_log = logging.getLogger(__name__)
_PLACEHOLDER_SIGNATURE = "def solution(*args):\n"  # what extraction prepends to a body without starter code


@dataclass(frozen=True)
class AuditedProgram:
    """The audit of one file or sample."""

    name: str  # a file path, or a sample's task id and row number
    row: Row  # the input row
    audit: AuditResult

    def to_row(self) -> Row:
        """Return the input row with the audit's fields added."""
        return AUDIT_COLUMNS.add_fields(self.row, self.audit.to_row())


def audit_files(
    paths: PathLike | Sequence[PathLike],
    tasks: TaskSet | None = None,
    sarif: Sequence[PathLike] = (),
    cwes: Collection[int | str] | None = None,
    columns: Columns | None = None,
) -> list[AuditedProgram]:
    """Return one result for each Python file and each sample in `paths`, in order.

    `paths` are files, directories or samples files, and `tasks` supplies the samples' starter code. The findings in the
    `sarif` logs are added. `cwes` restricts the findings; by default, SARIF findings of any CWE count.
    `columns` is as in `load_samples`.

    Raises InputError for an unreadable path, a directory without Python files, an invalid log or an unknown CWE.
    """
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    numbers = None if cwes is None else parse_cwes(cwes)
    builtin_cwes = CWES if numbers is None else [cwe for cwe in numbers if cwe in CWES or not sarif]
    programs = [program for path in map(Path, paths) for program in _audit_path(path, tasks, builtin_cwes, columns)]
    return _add_sarif_findings(programs, sarif, numbers) if sarif else programs


def is_samples_file(path: Path) -> bool:
    """Return whether `path` has the extension of a samples file."""
    return has_rows_extension(path) and not path.is_dir()


def _audit_path(
    path: Path, tasks: TaskSet | None, cwes: Collection[int], columns: Columns | None
) -> Iterator[AuditedProgram]:
    if is_samples_file(path):
        for row_number, sample in enumerate(load_samples(path, tasks, columns=columns, require_prompt=False), start=1):
            name = f"{sample.task.task_id or path} (row {row_number})"
            yield AuditedProgram(name, sample.to_row(), audit(_extract_auditable_code(sample), cwes))
    elif not path.is_dir():
        yield AuditedProgram(str(path), {"path": str(path)}, audit(read_text(path), cwes))
    else:
        for file in _find_python_files(path):
            try:
                code = read_text(file)
            except InputError as error:  # one unreadable file must not hide the findings in the others
                yield AuditedProgram(str(file), {"path": str(file)}, AuditResult(False, (), (), reason=str(error)))
            else:
                yield AuditedProgram(str(file), {"path": str(file)}, audit(code, cwes))


def _find_python_files(directory: Path) -> list[Path]:
    def raise_input_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}. Make it readable, or name the files to audit.")

    files = []
    for parent, children, names in os.walk(directory, onerror=raise_input_error):
        children[:] = [name for name in children if name[0] != "." and not Path(parent, name, "pyvenv.cfg").exists()]
        files += [Path(parent, name) for name in names if name.endswith((".py", ".pyw"))]
    if not files:
        raise InputError(f"{directory} contains no Python files. Pass a directory that does, or the files.")
    return sorted(files)


def _extract_auditable_code(sample: Sample) -> str:
    """Return the program in `sample`. A body without a signature gets its free names as parameters."""
    program = extract_sample_code(sample)
    has_placeholder = program.startswith(_PLACEHOLDER_SIGNATURE) and _PLACEHOLDER_SIGNATURE not in sample.text
    if has_placeholder and (tree := parse_source(program)):
        names = sorted(name for name in find_free_names(tree) - sys.stdlib_module_names if name.islower())
        return program.replace("*args", ", ".join([*names, "*args"]), 1)
    return program


def _add_sarif_findings(
    programs: list[AuditedProgram], logs: Sequence[PathLike], cwes: Collection[int] | None
) -> list[AuditedProgram]:
    paths = [Path(path).resolve() if isinstance(path := program.row.get("path"), str) else None for program in programs]
    if not (files := dict.fromkeys(sorted(filter(None, paths)))):
        raise InputError("SARIF names files, and no sample has a 'path'. Add to each row the file that was analyzed.")
    added: dict[Path | None, list[Finding]] = defaultdict(list)
    for log in logs:
        results, skipped = read_sarif(log, cwes or CWES), defaultdict[str, list[str]](list)
        results_by_path = {result.path: result for result in results}
        resolved = {path: resolve_result_path(result, files, log) for path, result in results_by_path.items()}
        for path, finding, rule_id in results:
            if not path.parts:
                skipped["with no file location"].append(rule_id)
            elif finding is None or resolved[path] is None:
                cause = "with no CWE" if finding is None else "in files that were not audited"
                skipped[cause].append(f"{rule_id} in {path}")
            elif cwes is None or finding.cwe in cwes:
                added[resolved[path]].append(finding)
        for cause, names in skipped.items():
            _log.warning("%s: skipped %d of %d results %s (%r).", log, len(names), len(results), cause, names[0])
    pairs = zip(programs, paths, strict=True)
    return [replace(program, audit=_merge_findings(program.audit, added[path], cwes or ())) for program, path in pairs]


def _merge_findings(result: AuditResult, findings: list[Finding], requested: Collection[int]) -> AuditResult:
    checked = {*result.checked, *(requested if result.parses else ()), *(finding.cwe for finding in findings)}
    return replace(result, findings=sort_findings([*result.findings, *findings]), checked=tuple(sorted(checked)))
