"""The short texts that the monitor's probe reads, and their activations. Their size does not depend on the run's."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from latentcode.agents.stopping.turns import Prompt, Turn, clip_text
from latentcode.engine.passages import Passage, Taps, require_finite

if TYPE_CHECKING:
    from latentcode.engine.engine import Engine

WINDOW_TOKENS, WINDOW_TURNS = 128, 3
_REPLY_LENGTH, _OUTPUT_LENGTH, _SCAN_LENGTH = 140, 100, 2000
_MARKUP = re.compile(r"```.*?(?:```|\Z)|</?[a-z_]+>|^THOUGHT:|\x1b\[[\d;]*m", re.DOTALL)


def is_probed_step(step_count: int) -> bool:
    """Return whether the probe reads a window after `step_count` steps: 4, 8, 16, and every multiple of 32."""
    return step_count in (4, 8, 16) or step_count % 32 == 0


def select_probe_layer(layer_count: int) -> int:
    """Return the layer that the probe reads in a model of `layer_count` layers. Later layers are not computed."""
    return max(1, round(0.4 * layer_count))


def format_task_window(prompt: Prompt) -> str:
    """Return the start of the task in `prompt`."""
    return f"Task: {' '.join(prompt.task[:_SCAN_LENGTH].split())}"


def format_turn_window(turns: Sequence[Turn]) -> str:
    """Return the start of each of the last replies in `turns`, and the end of the last output.

    A reply's first sentence usually summarizes the output before it, so few tokens cover several steps.
    """
    replies = [
        _strip_markup(turn.reply) or _strip_markup(turn.actions[0] if turn.actions else "")
        for turn in turns[-WINDOW_TURNS:]
    ]
    lines = [f"Agent: {reply[:_REPLY_LENGTH]}" for reply in replies]
    return "\n".join([*lines, f"Output: {_strip_markup(turns[-1].output)[-_OUTPUT_LENGTH:]}"])


def capture_windows(windows: Sequence[str], engine: Engine, layer: int, *, use_cache: bool = True) -> np.ndarray:
    """Return the mean activation at `layer` over the first `WINDOW_TOKENS` of each of `windows`, [windows, width].

    Without `use_cache`, nothing is stored on disk and no progress is shown.
    """
    passages = []
    for window in windows:
        text = window.encode(errors="replace").decode()  # tokenizers reject lone surrogates
        tokens = engine.chat.tokenizer.encode(text, split_special_tokens=True, verbose=False)[:WINDOW_TOKENS]
        passages.append(Passage(tokens, ((1, len(tokens)),)))  # the first token's activation is an outlier
    captures = dict(engine.capture(passages, Taps((layer,)), use_cache=use_cache))
    activations = np.array([captures[index].layers[0, 0] for index in range(len(passages))])
    require_finite(activations)
    return activations


def _strip_markup(text: str) -> str:
    return " ".join(_MARKUP.sub(" ", clip_text(text, _SCAN_LENGTH)).split())
