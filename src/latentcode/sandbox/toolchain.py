"""Find the compilers and interpreters that a command names, and run them in the sandbox."""

import json
import marshal
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latentcode.jobs.digest import compute_digest
from latentcode.sandbox.pool import ExecutionResult, Limits, Sandbox

_SYSTEM_PATHS = ("/usr/include", "/usr/libexec", "/usr/local/include", "/usr/local/libexec", "/etc/mono")
# Not the prefix itself or its `share`, because it can be a home directory or `~/.local`.
_PREFIX_DIRECTORIES = ("bin", "lib", "lib64", "libexec", "include")
_DEDICATED_PREFIX_MARKERS = ("lib/jvm.cfg", "pkg/tool", "host/fxr")  # of a JDK, Go and .NET
_ENVIRONMENT = {
    "OPENSSL_CONF": os.devnull,
    "JAVA_TOOL_OPTIONS": "-XX:+UseSerialGC -XX:-UsePerfData -XX:TieredStopAtLevel=1 -Xms32m -Xmx2g",
    "GOTOOLCHAIN": "local",
    "RUSTUP_AUTO_INSTALL": "0",
}


@dataclass(frozen=True)
class Toolchain:
    """The executables that some commands name, and what they need in the sandbox."""

    executables: tuple[str, ...]
    readable_paths: tuple[str, ...]
    environment: dict[str, str]

    def run(self, sandbox: Sandbox, function: str, request: dict[str, Any], limits: Limits) -> ExecutionResult:
        """Call `function` of `runtime.commands` on `request` in `sandbox`, with this toolchain readable."""
        job = {
            "mode": "script",
            "preload": [".commands"],
            "program": f"from latentcode_runtime import commands; commands.{function}()",
            "toolchain_paths": self.readable_paths,
        }
        stdin = marshal.dumps({"files": {}, "environment": self.environment, **request}, 2)
        return sandbox.run_job(job, limits, stdin=stdin)


def find_toolchain(*commands: str | None) -> Toolchain:
    """Return the toolchain of the words in `commands` that are absolute paths of executables, or are on PATH."""
    words = re.findall(r"[^\s;&|()<>'\"]+", " ".join(filter(None, commands)))
    found = (shutil.which(word) for word in words if word.startswith("/") or "/" not in word)
    executables = tuple(dict.fromkeys(os.path.abspath(path) for path in found if path))
    directories = dict.fromkeys([*map(os.path.dirname, executables), "/usr/local/bin", "/usr/bin", "/bin"])
    environment, paths = _ENVIRONMENT | {"PATH": ":".join(directories)}, list(map(Path, _SYSTEM_PATHS))
    for executable in map(Path, executables):
        paths += _list_installation_paths(executable.resolve())
        if (rustup := executable.with_name("rustup")).exists() and rustup.samefile(executable):  # a proxy
            environment["RUSTUP_HOME"] = home = os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup")
            paths += [Path(home), *Path(home).glob("toolchains/*/bin")]
    return Toolchain(executables, tuple(sorted({str(path) for path in paths if path.exists()})), environment)


def compute_toolchain_identity(sandbox: Sandbox) -> str:
    """Return a cache key that changes with `sandbox`, its commands, their executables and `node`."""
    commands = (sandbox.build_command, sandbox.run_command)
    paths = find_toolchain("node", *commands).readable_paths
    return compute_digest(sandbox.get_identity(), commands, [(path, os.stat(path).st_mtime_ns) for path in paths])


def parse_reports(output: bytes) -> list[dict[str, Any]]:
    """Return the JSON objects on the lines of `output`. Other lines, which a program may have written, are skipped."""
    reports = []
    for line in output.split(b"\n"):
        with suppress(ValueError, RecursionError):
            reports.append(json.loads(line))
    return [report for report in reports if isinstance(report, dict)]


def _list_installation_paths(executable: Path) -> Iterator[Path]:
    yield executable
    prefix = executable.parents[1] if executable.parent.name == "bin" else executable.parent
    if any((prefix / marker).exists() or (prefix / marker).is_symlink() for marker in _DEDICATED_PREFIX_MARKERS):
        yield prefix
        yield from Path("/etc").glob("java*")  # distributions link a JDK's configuration here
    elif executable.parent.name == "bin":
        yield from (prefix / name for name in _PREFIX_DIRECTORIES)
