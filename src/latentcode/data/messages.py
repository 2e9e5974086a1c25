"""A chat message, in the OpenAI format."""

from typing import Any, Literal

from pydantic import BaseModel


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class FunctionCall(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(BaseModel):
    """Other fields are dropped: clients send back whatever they attached to an earlier reply."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content or ())

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are set, with `content` as one string."""
        return self.model_dump(exclude_none=True) | {"content": self.text}
