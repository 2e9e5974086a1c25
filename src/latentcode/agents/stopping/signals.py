"""Numbers that summarize a transcript so far. Each step updates them without reading earlier steps again."""

import numpy as np

from latentcode.agents.stopping.events import EVENTS, EventDetector
from latentcode.agents.stopping.turns import Prompt, Turn

_LENGTHS = ("reply", "command", "output")
SIGNALS = (
    "steps", "length", "task_length", "longest_reply",
    *(f"mean_{name}_length" for name in _LENGTHS), *(f"recent_{name}_length" for name in _LENGTHS),
    *(f"{name}_rate" for name in EVENTS), *(f"recent_{name}_rate" for name in EVENTS),
    "files_read", "files_edited", "has_edited", "steps_since_first_edit", "passed_since_edit",
)  # fmt: skip
# A mean starts from `_PRIOR_STEPS` steps of typical length and no events, so that the first steps cannot dominate it.
_PRIOR_STEPS, _PRIOR_LENGTHS = 4, np.array([400.0, 100.0, 1000.0])
_RECENT_WEIGHT = 0.2  # of the latest step, in an exponential moving average


class SignalTracker:
    """The `SIGNALS` of one run, which starts with `prompt`. Counts and lengths are on a logarithmic scale."""

    def __init__(self, prompt: Prompt) -> None:
        self.step_count, self.length = 0, prompt.length
        self._task_length, self._detector = len(prompt.task), EventDetector()
        self._length_sums, self._recent_lengths = _PRIOR_STEPS * _PRIOR_LENGTHS, np.log1p(_PRIOR_LENGTHS)
        self._event_counts, self._recent_events = np.zeros(len(EVENTS)), np.zeros(len(EVENTS))
        self._longest_reply, self._steps_since_first_edit, self._has_passed_since_edit = _PRIOR_LENGTHS[0], 0, False

    def add_turn(self, turn: Turn) -> np.ndarray:
        """Return the value of each of `SIGNALS` after `turn`, the next step."""
        detected = self._detector.detect_events(turn)
        events = np.array([detected[name] for name in EVENTS], float)
        lengths = np.array([turn.reply_length, sum(map(len, turn.actions)), turn.output_length])
        self.step_count += 1
        self.length += turn.reply_length + turn.output_length
        self._length_sums += lengths
        self._recent_lengths += _RECENT_WEIGHT * (np.log1p(lengths) - self._recent_lengths)
        self._event_counts += events
        self._recent_events += _RECENT_WEIGHT * (events - self._recent_events)
        self._longest_reply = max(self._longest_reply, turn.reply_length)
        self._steps_since_first_edit += bool(self._steps_since_first_edit or detected["edit"])
        if detected["edit"] or detected["test_passed"] or detected["test_failed"]:
            self._has_passed_since_edit = detected["test_passed"] and self._steps_since_first_edit > 0
        smoothed_count = self.step_count + _PRIOR_STEPS
        return np.concatenate(
            [
                np.log1p([self.step_count, self.length, self._task_length, self._longest_reply]),
                np.log1p(self._length_sums / smoothed_count),
                self._recent_lengths,
                self._event_counts / smoothed_count,
                self._recent_events,
                np.log1p([len(self._detector.read_files), len(self._detector.edited_files)]),
                [self._steps_since_first_edit > 0, np.log1p(self._steps_since_first_edit), self._has_passed_since_edit],
            ]
        )
