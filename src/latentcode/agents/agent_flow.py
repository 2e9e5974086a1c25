"""What the mini-swe-agent model plug-ins share."""

from collections.abc import Sequence

from minisweagent.exceptions import InterruptAgentFlow

from latentcode.data.io import Row


def is_first_query(messages: Sequence[Row]) -> bool:
    """Return whether `messages` start a run: they hold no reply, no format error and no summary of earlier steps."""
    return not any(
        message.get("role") == "assistant"
        or message.get("object") == "response"
        or {"compaction", "interrupt_type"} & (message.get("extra") or {}).keys()
        for message in messages
    )


def create_exit(status: str) -> Exception:
    """Return the exception that ends a run with the exit status `status` and no submission."""
    return InterruptAgentFlow({"role": "exit", "content": status, "extra": {"exit_status": status, "submission": ""}})
