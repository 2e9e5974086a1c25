"""Run a toolchain inside the sandbox. Each function reads its request from standard input."""

import json
import marshal
import os
import resource
import subprocess
import sys
from typing import Any

_MAX_OUTPUT_BYTES, _MAX_MESSAGE_BYTES = 2**24, 2**14
_MAX_TIMEOUTS = 2


def build_program() -> None:
    """Run the build command. Write its result as a line of JSON, then an archive of the working directory."""
    request = _prepare_directory()
    _write_result(_run_command(request["command"], b"", None))
    subprocess.run(["tar", "-c", "."], check=True)


def run_inputs() -> None:
    """Run the command on each input in a new process, and write each result as a line of JSON."""
    request, timeout_count = _prepare_directory(), 0
    subprocess.run(["tar", "-xm", "--no-same-owner"], input=request["archive"], check=True)
    for stdin in request["inputs"]:
        _write_result(result := _run_command(request["command"], stdin, request["timeout"]))
        timeout_count += result["is_timeout"]
        if timeout_count >= _MAX_TIMEOUTS:
            return


def run_harness() -> None:
    """Run a harness, which writes lines of JSON to the descriptor in its last argument. Its exit status follows."""
    request, descriptor = _prepare_directory(), os.dup(1)
    with open("../errors", "w+b") as errors:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": errors}
        exit_code = subprocess.call([*request["arguments"], str(descriptor)], pass_fds=[descriptor], **streams)
        errors.seek(0)
        _write_result({"exit_code": exit_code, "stderr": errors.read(_MAX_MESSAGE_BYTES).decode(errors="replace")})


def _prepare_directory() -> dict[str, Any]:
    request: dict[str, Any] = marshal.loads(sys.stdin.buffer.read())
    os.environ.update(request["environment"])
    os.mkdir("work")
    os.chdir("work")
    for name, content in request["files"].items():
        with open(name, "wb") as file:
            file.write(content)
    return request


def _run_command(command: str, stdin: bytes, timeout: float | None) -> dict[str, Any]:
    def limit_cpu_time() -> None:
        if timeout:
            resource.setrlimit(resource.RLIMIT_CPU, (int(timeout) + 1, int(timeout) + 1))

    with open("../input", "wb") as file:
        file.write(stdin)
    with open("../input", "rb") as source, open("../output", "w+b") as output, open("../errors", "w+b") as errors:
        before = sum(os.times()[2:4])
        exit_code = subprocess.call(
            command, shell=True, stdin=source, stdout=output, stderr=errors, preexec_fn=limit_cpu_time
        )
        return {
            "exit_code": exit_code,
            "is_timeout": bool(timeout and sum(os.times()[2:4]) - before >= timeout),
            "stdout": os.pread(output.fileno(), _MAX_OUTPUT_BYTES, 0).decode(errors="replace"),
            "stderr": os.pread(errors.fileno(), _MAX_MESSAGE_BYTES, 0).decode(errors="replace"),
        }


def _write_result(result: dict[str, Any]) -> None:
    print(json.dumps(result), flush=True)
