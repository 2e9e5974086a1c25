"""Recover the history of a mini-swe-agent run that used the `truncate` context class.

The log records only the last truncation point. The policy is deterministic, so the others are recomputed.
"""

import json
import logging
from collections.abc import Sequence

from latentcode.data.io import Row

log = logging.getLogger(__name__)
_PRESERVED_COUNT = 2  # the system prompt and the task
_CHARACTERS_PER_TOKEN = 4


def mark_truncations(entries: Sequence[Row], info: Row, task_id: str) -> Sequence[Row]:
    """Return `entries` with each truncation marked as a compaction that has no summary.

    If the result disagrees with the run's `info`, warn about `task_id` and return `entries` unchanged.
    """
    recorded = info.get("context") or {}
    if not recorded.get("n_truncations"):
        return entries
    config = info.get("config") or {}
    window = (config.get("model") or {}).get("context_window") or float("inf")
    policy = (config.get("agent") or {}).get("context") or {}
    sizes, marked, start = list(map(_estimate_tokens, entries)), list(entries), _PRESERVED_COUNT
    reply_indexes: list[int] = []
    for index, entry in enumerate(entries):
        extra = entry.get("extra") or {}
        is_reply = entry.get("role") == "assistant" or entry.get("object") == "response"
        if reply_indexes and (is_reply or extra.get("interrupt_type") == "FormatError"):
            last = reply_indexes[-1]
            total = _get_total_tokens(entries[last])
            if total is not None and total + sum(sizes[last + 1 : index]) >= policy.get("threshold", 0.9) * window:
                budget = policy.get("keep_ratio", 0.5) * window
                start = next((cut for cut in reply_indexes if cut >= start and sum(sizes[cut:index]) <= budget), last)
                compaction = {"replaced_messages": [_PRESERVED_COUNT, start]}
                marked[index] = entry | {"extra": extra | {"compaction": compaction}}
        if is_reply:
            reply_indexes.append(index)
    if start == recorded.get("start"):
        return marked
    log.warning(
        "%s: the truncated history cannot be recovered, so each step is read with all earlier messages. Set "
        "info.config.model.context_window in the file to the model's input token limit.",
        task_id,
    )
    return entries


def _get_total_tokens(entry: Row) -> int | None:
    response = entry if entry.get("object") == "response" else (entry.get("extra") or {}).get("response")
    return (response.get("usage") or {}).get("total_tokens") if isinstance(response, dict) else None


def _estimate_tokens(entry: Row) -> int:
    fields = {name: value for name, value in entry.items() if name != "extra"}
    payload = entry["output"] if entry.get("object") == "response" else fields
    return len(json.dumps(payload)) // _CHARACTERS_PER_TOKEN
