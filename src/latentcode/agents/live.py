"""A mini-swe-agent model that generates with a local model and probes its activations during decoding."""

import re
import threading
from functools import cache
from typing import Any

import numpy as np
from jinja2 import Template
from minisweagent.exceptions import FormatError
from minisweagent.models.utils.actions_text import format_observation_messages
from pydantic import BaseModel, PositiveInt

from latentcode.agents.agent_flow import create_exit, is_first_query
from latentcode.agents.monitor import Monitor
from latentcode.agents.replay import STRIDE
from latentcode.backends.base import Sampling
from latentcode.backends.local import LocalAuthor
from latentcode.backends.streaming import DecodedSequence, StreamingBackend
from latentcode.engine.engine import Engine
from latentcode.engine.trie import count_shared_tokens
from latentcode.errors import InputError
from latentcode.jobs.digest import compute_digest
from latentcode.settings import DEFAULT_MODEL

_LOAD_LOCK = threading.Lock()


class WatchedConfig(BaseModel):
    """The settings of `Watched`, from the `model` section of mini-swe-agent's configuration."""

    model_name: str = DEFAULT_MODEL
    probe: str | None = None  # from `agent fit`
    stop: bool = False  # end a run when its score falls below the probe's threshold
    opening: str = ""  # prefilled at the start of every reply, which helps a small model follow the format
    temperature: float = 0
    seed: int = 0
    max_tokens: int = 1024
    context_window: PositiveInt | None = None  # input tokens; by default, the model's context less `max_tokens`
    device: str | None = None
    dtype: str | None = None
    action_regex: str = r"```(?:mswea_bash_command|bash)\s*\n(.*?)\n```"
    format_error_template: str = "Reply with exactly one command, in a bash block."
    observation_template: str = "<returncode>{{output.returncode}}</returncode>\n<output>\n{{output.output}}</output>"


class Watched:
    """The model of one run. It keeps its KV cache between turns, and shares batches with runs in other threads.

    `settings` are the fields of `WatchedConfig`. Raises `InputError` if the probe does not suit the model or `stop`.
    """

    def __init__(self, **settings: Any) -> None:
        self.config = config = WatchedConfig(**settings)
        self._monitor = Monitor.load(config.probe) if config.probe else None
        if config.stop and not (self._monitor and self._monitor.card.threshold is not None):
            raise InputError("'stop' needs a 'probe' that was fitted on runs with outcomes.")
        with _LOAD_LOCK:
            self._backend = _get_shared_backend(config.model_name, config.device, config.dtype)
        self._engine, self._sampling = self._backend.engine, Sampling(config.temperature, 0.95, config.max_tokens)
        if self._monitor:
            self._monitor.card.model.require_match(self._engine, "this agent probe", "agent fit")
        self._opening = self._engine.chat.tokenizer.encode(config.opening, add_special_tokens=False)
        self._cached_prefix: Any = None  # the KV cache of the last turn
        self._logits: list[np.ndarray] = []
        self._should_stop = False
        self._last_sequence: DecodedSequence | None = None
        self._dropped_token_count = 0  # tokens of this run that compaction has removed from the context

    @property
    def context_window(self) -> int:
        """The input token limit, near which mini-swe-agent compacts the history."""
        context = self._engine.context_length
        return min(self.config.context_window or max(context - self.config.max_tokens, context // 2), context)

    def query(self, messages: list[dict[str, Any]], **_: Any) -> dict[str, Any]:
        """Return the reply to `messages`, with its action and the probe's probabilities in `extra`.

        Raises:
            FormatError: The reply has no action.
            InterruptAgentFlow: The probe stopped the run, or `messages` fill the context.
        """
        if is_first_query(messages):
            self._logits, self._should_stop, self._last_sequence, self._dropped_token_count = [], False, None, 0
        sequence = self._generate_reply(messages, is_step=True)
        token_count = self._update_token_count(sequence)
        text, extra = self.config.opening + self._engine.chat.decode(sequence.tokens), _build_usage(sequence)
        if self._monitor and sequence.trace:
            start = (STRIDE - 1 - len(self._opening)) % STRIDE  # as in fitting, count from the opening
            activations = np.array(sequence.trace[start::STRIDE] or sequence.trace[-1:])
            self._logits.append(self._monitor.compute_logits(activations))
            extra["latentcode"] = self._monitor.compute_prediction(self._logits)
            # The threshold applies only to the steps within the token limit of its calibration.
            is_calibrated = token_count <= (self._monitor.card.first_tokens or np.inf)
            self._should_stop = self.config.stop and is_calibrated and extra["latentcode"]["stop"]
        actions = [{"command": command.strip()} for command in re.findall(self.config.action_regex, text, re.DOTALL)]
        reply = {"role": "assistant", "content": text, "extra": extra | {"actions": actions[:1]}}
        if not actions:  # the malformed reply stays in the run, as a step with no command
            feedback = Template(self.config.format_error_template).render(
                error="Expected exactly 1 action, found 0.", actions=[], finish_reason=sequence.finish_reason
            )
            raise FormatError(reply, {"role": "user", "content": feedback})
        return reply

    def query_text(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        """Return a plain reply to `messages`, for compaction. It has no `opening`, and the probe does not score it."""
        sequence = self._generate_reply(messages, is_step=False)
        text = self._engine.chat.decode(sequence.tokens)
        return {"role": "assistant", "content": text, "extra": _build_usage(sequence)}

    def format_message(self, **fields: Any) -> dict[str, Any]:
        return fields

    def format_observation_messages(self, message: Any, outputs: list[Any], template_vars: Any = None) -> list[Any]:
        template = self.config.observation_template
        return format_observation_messages(outputs, observation_template=template, template_vars=template_vars)

    def get_template_vars(self, **_: Any) -> dict[str, Any]:
        return self.config.model_dump()

    def serialize(self) -> dict[str, Any]:
        settings = self.config.model_dump() | {"context_window": self.context_window}
        return {"info": {"config": {"model": settings, "model_type": f"{__name__}.Watched"}}}

    def _update_token_count(self, sequence: DecodedSequence) -> int:
        """Return the run's length in tokens up to the end of `sequence`, as `first_tokens` counts it."""
        if previous := self._last_sequence:
            shared_count = count_shared_tokens(previous.request.prompt, sequence.request.prompt)
            if shared_count < len(previous.request.prompt) - len(self._opening):
                self._dropped_token_count += len(previous.request.prompt) + len(previous.tokens) - shared_count
        self._last_sequence = sequence
        return self._dropped_token_count + len(sequence.request.prompt) + len(sequence.tokens)

    def _generate_reply(self, messages: list[dict[str, Any]], *, is_step: bool) -> DecodedSequence:
        if self._should_stop:  # one turn late, as the threshold was calibrated with the last step's command already run
            raise create_exit("StoppedByProbe")
        chat, config = self._engine.chat, self.config
        turns = [{"role": message["role"], "content": message["content"]} for message in messages]
        prompt = (*chat.encode_messages(turns).tolist(), *(self._opening if is_step else ()))

        def has_action(tokens: list[int]) -> bool:
            return bool(re.search(config.action_regex, config.opening + chat.decode(tokens), re.DOTALL))

        sequence = self._backend.generate_sequence(
            prompt,
            self._sampling,
            int(compute_digest(config.seed, prompt)[:16], 16),
            should_stop=has_action if is_step else None,
            cached_prefix=self._cached_prefix,
            keep_kv_cache=True,
            trace_layers=self._monitor.layers if self._monitor and is_step else (),
        )
        if sequence is None:
            raise create_exit("ContextWindowExceeded")
        self._cached_prefix = sequence.cached_prefix
        return sequence


@cache
def _get_shared_backend(model: str, device: str | None, dtype: str | None) -> StreamingBackend:
    return StreamingBackend(LocalAuthor(Engine(model, device=device, dtype=dtype)))


def _build_usage(sequence: DecodedSequence) -> dict[str, Any]:
    """mini-swe-agent compacts only if the last reply reports `total_tokens`."""
    prompt_tokens, completion_tokens = len(sequence.request.prompt), len(sequence.tokens)
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return {"cost": 0.0, "response": {"usage": usage | {"total_tokens": prompt_tokens + completion_tokens}}}
