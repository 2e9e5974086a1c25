"""The `audit` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from latentcode.cli import options
from latentcode.cli.output import (
    check_output,
    emit_rows,
    escape_control_characters,
    format_count,
    list_sample_inputs,
    print_status,
)


def audit_programs(
    paths: Annotated[list[Path], Argument(help="Python files, directories or samples files.", show_default=False)],
    tasks: options.OptionalTasks = None,
    sarif: Annotated[list[Path] | None, Option(metavar="FILE", help="Add an analyzer's findings. May repeat.")] = None,
    cwe: Annotated[
        list[str] | None, Option(metavar="N", help="Only 22, 79, 94, 295 or 502, as 94 or CWE-94. May repeat.")
    ] = None,
    column: options.Column = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the rows to a .jsonl, .csv, .tsv or .parquet file, or a .sarif log.",
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Check Python code for five weaknesses, without running it."""
    from latentcode import audit_files, load_tasks
    from latentcode.security.findings import CWE_NAMES
    from latentcode.security.sarif_export import SARIF_SUFFIXES, write_sarif

    check_output(output, *(tasks or ()), *(sarif or ()), *list_sample_inputs(*paths), allow_tables=True)
    programs = audit_files(
        paths, load_tasks(*tasks) if tasks else None, sarif or (), cwe or None, columns=options.parse_columns(column)
    )
    if output and output.name.lower().endswith(SARIF_SUFFIXES):
        write_sarif(output, programs)
        print_status(f"Wrote a SARIF log to {output}.")
        output = None
    emit_rows([program.to_row() for program in programs], output, as_json)
    results = [program.audit for program in programs]
    flagged_count, unparsable_count = (
        sum(bool(result.findings) for result in results),
        sum(not result.parses for result in results),
    )
    if not as_json:
        for program in programs:
            if not program.audit.parses:
                print(
                    escape_control_characters(
                        f"{program.name}: not checked, as it does not parse ({program.audit.reason})"
                    )
                )
            for finding in program.audit.findings:
                print(
                    escape_control_characters(f"{program.name}:{finding.line}: CWE-{finding.cwe:03d} {finding.message}")
                )
        checked = sorted({cwe_id for result in results for cwe_id in result.checked})
        names = ", ".join(f"CWE-{cwe_id:03d} {CWE_NAMES.get(cwe_id, '(from SARIF)')}" for cwe_id in checked)
        counts = {
            "with findings": flagged_count,
            "with none": sum(result.safe for result in results),
            "unparsable": unparsable_count,
            "empty": sum(result.empty for result in results),
        }
        summary = ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)
        print(f"{format_count(len(results), 'program')}: {summary}.")
        print(f"Checked: {names or 'nothing'}.")
    if flagged_count or unparsable_count:
        raise Exit(1)
