"""Run a harness of `sandbox/runtime/node` on a JavaScript or TypeScript program."""

import json
from pathlib import Path
from typing import Any

from latentcode.grading.verdict import CannotJudgeError
from latentcode.languages.names import get_extension
from latentcode.sandbox import runtime
from latentcode.sandbox.pool import ExecutionResult, Limits, Sandbox
from latentcode.sandbox.toolchain import find_toolchain, parse_reports

_HARNESS_DIRECTORY = Path(runtime.__file__).with_name("node")
_OPTIONS = ("--no-warnings", "--v8-pool-size=1", "--test-reporter=./reporter.mjs")


class NodeRunner:
    """Runs programs in `language` with the `node` on PATH. Raises `CannotJudgeError` if there is none."""

    def __init__(self, sandbox: Sandbox, language: str) -> None:
        self._sandbox, self._toolchain = sandbox, find_toolchain("node")
        if not self._toolchain.executables:
            raise CannotJudgeError("'node' is not on PATH. Install Node.js 26")
        self._program_file = f"solution.{get_extension(language)}"
        self._files = {path.name: path.read_bytes() for path in _HARNESS_DIRECTORY.glob("*.mjs")}
        self._files["package.json"] = b"{}"  # with no "type", each file's syntax decides its module system

    def run_harness(
        self,
        harness: str,
        source: bytes,
        request: dict[str, Any],
        limits: Limits,
        files: dict[str, bytes] | None = None,
    ) -> tuple[ExecutionResult, list[dict[str, Any]]]:
        """Return the result and the reports of the file `harness`, for the program `source` and any other `files`.

        Raises:
            CannotJudgeError: Node.js does not start in the sandbox.
        """
        encoded = json.dumps({"programFile": self._program_file, **request}).encode()
        job = {
            "files": self._files | (files or {}) | {self._program_file: source, "request.json": encoded},
            "arguments": [self._toolchain.executables[0], *_OPTIONS, harness],
        }
        result = self._toolchain.run(self._sandbox, "run_harness", job, limits)
        reports = parse_reports(result.output)
        if not reports or "started" not in reports[0]:
            lines = str(reports[-1].get("stderr", "")).strip().splitlines() if reports else []
            cause = next((line for line in lines if "Error" in line), lines[0] if lines else "no message")
            raise CannotJudgeError(f"'node' does not start in the sandbox ({cause[:200]}). It must be Node.js 26")
        return result, reports[1:]
