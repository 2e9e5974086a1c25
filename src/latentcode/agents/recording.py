"""mini-swe-agent environments: one that runs in the sandbox, and one that records snapshots of any other."""

import logging
import weakref
from functools import cache
from typing import Any

from minisweagent.environments import get_environment
from minisweagent.environments.local import LocalEnvironment
from minisweagent.exceptions import Submitted

from latentcode.agents.snapshots import Shell, SnapshotStore
from latentcode.agents.trajectories import DIFF_FIELD, START_FIELD
from latentcode.errors import LatentcodeError
from latentcode.sandbox.pool import Sandbox
from latentcode.sandbox.shell import SandboxShell

log = logging.getLogger(__name__)


class Sandboxed(LocalEnvironment):
    """Commands run on a copy of `cwd`, with no network, and without the user's files or environment variables."""

    def __init__(self, python: str | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self._shell = SandboxShell(_get_shared_sandbox(python), self.config.cwd or ".", self.config.timeout)

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        exit_status, text = self._shell.run_command(action.get("command", ""))
        output = {"output": text, "returncode": exit_status, "exception_info": ""}
        self._check_finished(output)
        return output


class Recorded:
    """Records a workspace snapshot after each command, hidden from the model.

    `inner` names the environment to record, which receives the other `settings`.
    """

    def __init__(self, inner: str = "sandbox", **settings: Any) -> None:
        inner_settings = settings | {"environment_class": inner}
        self._inner = Sandboxed(**settings) if inner == "sandbox" else get_environment(inner_settings)
        self.config, self._snapshots, self._last_diff = self._inner.config, SnapshotStore(create_shell(self._inner)), ""
        self._start_tree: str | None = self._snapshots.start_tree
        if inner == "local":  # other environments delete the snapshots when they end
            weakref.finalize(self, self._snapshots.close)

    def execute(self, action: dict[str, Any], *args: Any, **options: Any) -> dict[str, Any]:
        try:
            output = self._inner.execute(action, *args, **options)
        except Submitted as submitted:
            self._record_diff(submitted.messages[-1])
            raise
        self._record_diff(output)
        return output

    def get_template_vars(self, **variables: Any) -> dict[str, Any]:
        return self._inner.get_template_vars(**variables)

    def serialize(self) -> dict[str, Any]:
        serialized = self._inner.serialize()
        return {**serialized, "info": {**serialized.get("info", {}), START_FIELD: self._start_tree or False}}

    def _record_diff(self, result: dict[str, Any]) -> None:
        try:
            diff = self._snapshots.compute_diff()
        except LatentcodeError as error:  # the run continues, but cannot be labeled with a snapshot missing
            log.warning("%s", error)
            self._start_tree = None
            return
        if diff != self._last_diff:
            result["extra"], self._last_diff = {**result.get("extra", {}), DIFF_FIELD: diff}, diff


def create_shell(environment: Any) -> Shell:
    """Return a `Shell` that runs commands in the mini-swe-agent `environment`."""

    def run_command(command: str) -> tuple[int, str]:
        output = environment.execute({"command": command})
        return output["returncode"], output["output"]

    return run_command


@cache
def _get_shared_sandbox(python: str | None) -> Sandbox:
    """Return this process's sandbox for the interpreter `python`. Its supervisors exit with the process."""
    return Sandbox(python).__enter__()
