"""Run functions on given inputs, and collect their return values as text."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from latentcode.data.tasks import Task
from latentcode.grading.function_oracle import FunctionOracle
from latentcode.jobs.digest import compute_digest
from latentcode.jobs.runner import Job
from latentcode.sandbox.pool import Sandbox
from latentcode.sandbox.runtime import protocol


@dataclass(frozen=True)
class CallBatch:
    """Calls of the expression `function` in `program`, one for each argument list in `inputs`."""

    task: Task
    program: str
    function: str
    inputs: list[list[Any]]
    timeout: float = 5  # CPU seconds for each input


def collect_outputs(batches: Sequence[CallBatch], sandbox: Sandbox) -> list[list[str]]:
    """Return the `repr` of every result of each batch; "" where a call fails or returns no built-in value."""

    def compute_key(batch: CallBatch) -> str:
        call = (batch.task.kind, batch.program, batch.function, repr(batch.inputs), batch.timeout)
        return compute_digest("outputs", sandbox.get_identity(batch.program), *call)

    return Job[CallBatch, list[str]](
        label="Running",
        get_key=compute_key,
        compute_batch=lambda pending: sandbox.map(lambda batch: _run_batch(batch, sandbox), pending),
        should_cache=any,  # if all fail, the user may be about to fix the environment
        get_group=lambda batch: batch.task,
    ).run(batches)


def _run_batch(batch: CallBatch, sandbox: Sandbox) -> list[str]:
    outputs: list[str] = []
    while inputs := batch.inputs[len(outputs) :]:  # a run ends at its first failure, so the next starts after it
        timeouts = [batch.timeout] * len(inputs)
        oracle = FunctionOracle(batch.task, sandbox, batch.function, inputs, timeouts, encoding="text")
        frames = protocol.read_frames(io.BytesIO(oracle.run_program(batch.program, b"")[1].recorded_frames))
        outputs += [*(payload.decode(errors="replace") for _, _, payload in frames), ""][: len(inputs)]
    return outputs
