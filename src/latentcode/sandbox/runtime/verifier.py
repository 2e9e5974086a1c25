"""The confined child that holds the expected values and reads the executor's reports."""

import json
import marshal
import reprlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from . import protocol
from .comparators import Comparator


def main(report_pipe: int, expected_file: int, result_file: int) -> None:
    """Write a JSON summary line to `result_file`, followed by the value frames if `expected_file` is empty."""
    with open(report_pipe, "rb") as reports, open(expected_file, "rb") as file, open(result_file, "wb") as result:
        expected = protocol.read_frames(file)
        rules = next(expected, None)
        recorded: list[bytes] = []
        comparator = Comparator(marshal.loads(rules[2])) if rules else None
        summary = _read_reports(reports, comparator, expected, recorded)
        result.write(json.dumps(summary).encode() + b"\n")
        result.writelines(recorded)


def summarize_reports(reports: BinaryIO) -> dict[str, Any]:
    """Summarize the `reports` of a job that returns no values. It unmarshals nothing, so the host may call it."""
    try:
        return _read_reports(reports, None, iter(()), [])
    except (ValueError, RecursionError):
        return {}


def _read_reports(
    reports: BinaryIO,
    comparator: Comparator | None,
    expected: Iterator[tuple[int, float, bytes]],
    recorded: list[bytes],
) -> dict[str, Any]:
    summary: dict[str, Any] = {"seconds": [], "failures": [], "end": None, "mismatch": None, "digest_mismatches": []}
    for kind, seconds, payload in protocol.read_frames(reports):
        if kind == protocol.END:
            summary["end"] = json.loads(payload)
            break
        if kind == protocol.EVENT:
            if len(summary["failures"]) < protocol.MAX_FAILURES:
                summary["failures"].append(json.loads(payload))
            continue
        if comparator is None:
            recorded.append(protocol.pack_frame(protocol.VALUE, payload))
        elif not comparator.is_match(index := len(summary["seconds"]), payload, expected_payload := next(expected)[2]):
            if protocol.DIGEST_PREFIX not in (payload[:1], expected_payload[:1]):
                summary["mismatch"] = f"got {_format_value(payload)}, expected {_format_value(expected_payload)}"
                break
            summary["digest_mismatches"].append(index)  # unequal bytes may still be equal values
        summary["seconds"].append(seconds)
    return summary


def _format_value(payload: bytes) -> str:
    return reprlib.repr(marshal.loads(payload)) if len(payload) < 2000 else "a long value"
