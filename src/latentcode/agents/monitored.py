"""A mini-swe-agent model that wraps any other, and follows its run with a run monitor."""

import logging
import threading
from collections.abc import Sequence
from typing import Any

from minisweagent.exceptions import FormatError
from minisweagent.models import get_model_class

from latentcode.agents.agent_flow import create_exit, is_first_query
from latentcode.agents.stopping.run_monitor import RunMonitor, RunTracker
from latentcode.data.io import Row
from latentcode.engine.engine import Engine
from latentcode.errors import InputError, LatentcodeError

log = logging.getLogger(__name__)
_FIELD = "latentcode_monitor"
_LOAD_LOCK = threading.Lock()
_ENGINES: dict[tuple[str, str | None, str | None], Engine | None] = {}  # shared by the runs of a batch


class Monitored:
    """The model of one run. Its requests, replies and costs are those of the wrapped model.

    Args:
        inner: The wrapped model's `model_class`, which receives the other `settings`. By default, litellm's.
        monitor: The path of a run monitor. By default, the bundled one.
        stop: End the run, with the status `StoppedByMonitor`, when its score exceeds the threshold.
        probe_model: Another copy of the probe's model.
        probe_device: The device of the probe's model.

    Raises:
        InputError: The monitor or its model does not load, or `stop` is set and the monitor has no threshold.
    """

    def __init__(
        self,
        *,
        inner: str = "",
        monitor: str | None = None,
        stop: bool = False,
        probe_model: str | None = None,
        probe_device: str | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(stop, bool):
            raise InputError(f"'stop' must be true or false, got {stop!r}. Put stop sequences in 'model_kwargs'.")
        self._monitor, self._should_stop = RunMonitor.load(monitor), stop
        if stop and self._monitor.card.threshold is None:
            raise InputError(
                "'stop' needs a 'monitor' with a threshold for this agent. Make one from its runs with "
                "`latentcode agent calibrate RUNS -o FILE`."
            )
        self._engine = _get_shared_engine(self._monitor, probe_model, probe_device)
        self._inner = get_model_class(settings.get("model_name", ""), inner)(**settings)
        self._tracker: RunTracker | None = None
        self._step_entries: list[Row] = []  # the last reply and what followed it, until the next query
        self._decisions: list[Row] = []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `copy` and `pickle` look up attributes before `_inner` exists
            raise AttributeError(name)
        return getattr(self._inner, name)

    def query(self, messages: list[Row], **options: Any) -> Row:
        """Return the wrapped model's reply to `messages`, with the decision before it in `extra.latentcode_monitor`.

        Raises:
            InterruptAgentFlow: The monitor stopped the run. The wrapped model is not called.
        """
        decision = self._update_tracker(messages)
        if decision and decision["stop"] and self._should_stop:
            raise create_exit("StoppedByMonitor")
        try:
            reply = self._inner.query(messages, **options)
        except FormatError as error:
            self._step_entries = _mark_format_error(error.messages)
            raise
        self._step_entries = [reply]
        return reply | {"extra": reply.get("extra", {}) | {_FIELD: decision}} if decision else reply

    def format_observation_messages(self, *args: Any, **options: Any) -> list[Row]:
        observations = self._inner.format_observation_messages(*args, **options)
        self._step_entries += observations
        return observations

    def serialize(self) -> Row:
        serialized = self._inner.serialize()
        record = {"threshold": self._monitor.card.threshold, "steps": self._decisions}
        return serialized | {"info": serialized.get("info", {}) | {_FIELD: record}}

    def _update_tracker(self, messages: list[Row]) -> Row | None:
        """Return the decision after the last step, or None if there is none. `messages` are the next request."""
        entries, self._step_entries = self._step_entries, []
        try:
            if is_first_query(messages):
                self._decisions, self._tracker = [], RunTracker(self._monitor, messages, self._engine)
            elif self._tracker and entries:
                if "compaction" in (messages[-1].get("extra") or {}):
                    entries.append(messages[-1])
                self._decisions.append(self._tracker.add_step(entries))
                return self._decisions[-1]
        except LatentcodeError as error:  # the run has already cost money, so a fault here must not end it
            log.warning("The run continues without the monitor. %s", error)
            self._tracker = None
        return None


def _mark_format_error(entries: Sequence[Row]) -> list[Row]:
    """Return the `entries` of a `FormatError` with the marker by which `parse_conversation` counts it as a step."""
    *others, last = entries
    return [*others, last | {"extra": (last.get("extra") or {}) | {"interrupt_type": "FormatError"}}]


def _get_shared_engine(monitor: RunMonitor, model: str | None, device: str | None) -> Engine | None:
    if not monitor.card.probe:
        return None
    with _LOAD_LOCK:
        if (key := (monitor.card.probe.model.weights_digest, model, device)) not in _ENGINES:
            engine = monitor.load_engine(model, device)
            RunTracker(monitor, [], engine)  # loads the weights, so that a fault is raised before any run starts
            _ENGINES[key] = engine
        return _ENGINES[key]
