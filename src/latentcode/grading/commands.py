"""Build and run programs that read standard input, with the commands of a `Sandbox`."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from latentcode.data.tasks import Task
from latentcode.grading.livecodebench import is_same_output
from latentcode.grading.verdict import CannotJudgeError, Failure, Verdict
from latentcode.languages import get_language, get_reference_solution
from latentcode.languages.names import get_extension, get_name
from latentcode.languages.treesitter.node_source import NODE_LANGUAGES, prepare_source
from latentcode.sandbox.pool import Limits, Sandbox
from latentcode.sandbox.toolchain import find_toolchain, parse_reports

_BUILD_LIMITS = Limits(cpu_seconds=120, idle_seconds=20, file_bytes=256 * 2**20, disk_bytes=2**30)
_TOOLCHAIN_FAULT = re.compile(r"Permission denied|Operation not permitted|rustup could not")
_MISSING_COMMAND = re.compile(r"^/bin/sh: .*(?:not found|Permission denied)$", re.MULTILINE)  # not a script's own
_JAVA_CLASS = re.compile(r"^(public\s+)?(?:final\s+)?class\s+(\w+)", re.MULTILINE)


@dataclass(frozen=True)
class CommandResult:
    """One run of a command."""

    exit_code: int
    is_timeout: bool
    stdout: str = ""
    stderr: str = ""

    @property
    def message(self) -> str:
        """The exit status, and the first line of output that reports an error."""
        lines = [line.strip() for line in f"{self.stderr}\n{self.stdout}".split("\n") if "JAVA_TOOL" not in line]
        errors = (line for line in lines if re.search(r"error|exception|panic|denied|not found", line, re.IGNORECASE))
        return f"status {self.exit_code}: {next(errors, self.stderr.strip()[-200:])[:200]}".removesuffix(": ")


@dataclass(frozen=True)
class Build:
    """A built program: its working directory as an archive, which is never opened outside the sandbox."""

    archive: bytes
    run_command: str
    error: str = ""  # why the build failed


class CommandRunner:
    """Runs programs in `language`. Raises `CannotJudgeError` if `sandbox` has no run command and none is implied."""

    def __init__(self, sandbox: Sandbox, language: str) -> None:
        self._sandbox, self._language = sandbox, language
        self._run_command = sandbox.run_command or ("node --no-warnings {file}" if language in NODE_LANGUAGES else "")
        if not self._run_command:
            raise CannotJudgeError(
                f"{language} programs run only if they read standard input. Give --run-command, and any --build-command"
            )
        self._toolchain = find_toolchain(sandbox.build_command, self._run_command)

    def build_program(self, program: str) -> Build:
        """Return the build of `program`. Raises `CannotJudgeError` if the compiler is missing or is denied access."""
        file_name = self._get_file_name(program)
        build_command, run_command = (
            command.replace("{file}", file_name).replace("{name}", file_name.rpartition(".")[0])
            for command in (self._sandbox.build_command or "true", self._run_command)
        )
        is_node = self._language in NODE_LANGUAGES
        source = prepare_source(program, self._language) if is_node else program.encode(errors="replace")
        files = {file_name: source} | ({"package.json": b"{}"} if is_node else {})
        job = self._toolchain.run(
            self._sandbox, "build_program", {"files": files, "command": build_command}, _BUILD_LIMITS
        )
        line, _, archive = job.output.partition(b"\n")
        results = _parse_results(line)
        if job.exceeded_limit or not results:
            return Build(b"", "", f"the build passed the limit on {job.exceeded_limit or 'resources'}")
        if results[0].exit_code and (_is_missing_command(results[0]) or _TOOLCHAIN_FAULT.search(results[0].stderr)):
            raise CannotJudgeError(f"the build command does not work here ({results[0].message}). See --allow-read")
        return Build(archive, run_command, f"the build failed ({results[0].message})" if results[0].exit_code else "")

    def run_inputs(self, build: Build, inputs: Sequence[str], timeout: float) -> list[CommandResult]:
        """Run `build` on each of `inputs`, with `timeout` CPU seconds each. The list ends early after a hang.

        Raises:
            CannotJudgeError: The run command's executable is missing.
        """
        request = {"archive": build.archive, "command": build.run_command, "timeout": timeout}
        request["inputs"] = [text.encode(errors="replace") for text in inputs]
        limits = Limits((timeout + 1) * (len(inputs) + 1), max(timeout, 3) + len(inputs) / 10, file_bytes=2**28)
        job = self._toolchain.run(self._sandbox, "run_inputs", request, limits)
        results = _parse_results(job.output)[: len(inputs)]
        if results and _is_missing_command(results[0]):
            raise CannotJudgeError(f"the run command does not work here ({results[0].message})")
        is_timeout = (job.exceeded_limit or "").endswith("time")
        last = CommandResult(1, is_timeout, stderr=f"passed the limit on {job.exceeded_limit}")
        return [*results, last][: len(inputs)] if job.exceeded_limit else results

    def _get_file_name(self, program: str) -> str:
        """Return the source file that the commands name, or else a default. Java's is named after its class."""
        commands = f"{self._sandbox.build_command or ''} {self._run_command}"
        for name, extension in re.findall(r"(?<![\w.-])(\w[\w-]*\.(\w+))\b", commands):
            if get_name(extension) == self._language and "{file}" not in commands:
                return name
        if self._language == "java" and (classes := list(_JAVA_CLASS.finditer(program))):
            main_start = program.find("void main")
            return (
                max(classes, key=lambda match: (bool(match[1]), match.start() < main_start, match.start()))[2] + ".java"
            )
        return f"solution.{get_extension(self._language)}"


class CommandOracle:
    """Judges by pairs of input and output. Raises `CannotJudgeError` if they cannot run or fail the reference."""

    def __init__(self, task: Task, sandbox: Sandbox, timeout: float) -> None:
        self._runner, self._timeout = CommandRunner(sandbox, get_language(task).name), timeout
        self._cases = parse_cases(task.tests or "")
        if not self._cases:
            raise CannotJudgeError('the tests must be JSON: a list or lines of {"input": "...", "output": "..."}')
        if (reference := get_reference_solution(task)) and not (verdict := self.judge_program(reference)).passed:
            raise CannotJudgeError(f"the task's reference fails here ({verdict.detail})")

    def judge_program(self, program: str) -> Verdict:
        """Return the verdict of `program`. Its status is that of the first case that fails."""
        build = self._runner.build_program(program)
        if build.error:
            return Verdict("error", build.error, (Failure("", build.error),))
        results = self._runner.run_inputs(build, [stdin for stdin, _ in self._cases], self._timeout)
        failures, statuses = [], []
        for number, ((stdin, expected), result) in enumerate(zip(self._cases, results, strict=False), start=1):
            if result.is_timeout:
                verdict = Verdict("timeout", "passed the limit on time")
            elif result.exit_code:
                verdict = Verdict("error", f"ended with {result.message}")
            elif not is_same_output(result.stdout, expected):
                verdict = Verdict("wrong answer", f"printed {result.stdout[:60]!r}, expected {expected[:60]!r}")
            else:
                continue
            statuses.append(verdict.status)
            failures.append(Failure(f"input {number}: {stdin[:60]!r}", verdict.detail))
        if failures:
            return Verdict(statuses[0], failures[0].error, tuple(failures), len(results) - len(failures))
        return (
            Verdict("pass", "", (), len(results))
            if len(results) == len(self._cases)
            else Verdict("error", "ended early")
        )


def parse_cases(tests: str) -> list[tuple[str, str]]:
    """Return (input, output) for each object in `tests`, which is a JSON list or JSON Lines, or [] if it is neither."""
    try:
        is_list = tests.lstrip().startswith("[")
        rows = json.loads(tests) if is_list else [json.loads(line) for line in tests.split("\n") if line.strip()]
        return [(row["input"] + "", row["output"] + "") for row in rows]
    except ValueError, KeyError, TypeError, RecursionError:
        return []


def _parse_results(output: bytes) -> list[CommandResult]:
    return [CommandResult(**row) for row in parse_reports(output) if row.keys() == CommandResult.__annotations__.keys()]


def _is_missing_command(result: CommandResult) -> bool:
    return result.exit_code in (126, 127) and bool(_MISSING_COMMAND.search(result.stderr))
