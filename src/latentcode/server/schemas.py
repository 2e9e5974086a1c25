"""Request bodies and their validation."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from latentcode.data.messages import Message
from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.server.middleware import APIError

MAX_SAMPLES, MAX_CANDIDATES = 64, 256
StopSequence = Annotated[str, Field(min_length=1, max_length=200)]


class StrictModel(BaseModel):
    """Refuses unknown fields, and treats null as absent."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, body: Any) -> Any:
        return {key: value for key, value in body.items() if value is not None} if isinstance(body, dict) else body


class _StreamOptions(StrictModel):
    include_usage: bool = False


class _TemplateOptions(StrictModel):
    enable_thinking: bool = False


class _ForwardedStreamOptions(_StreamOptions):
    model_config = ConfigDict(extra="allow")


class ChatMessage(BaseModel):
    """A message with all its fields and content parts, as an upstream may need them."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: str | list[dict[str, Any]] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(text for part in self.content or () if isinstance(text := part.get("text"), str))


class LocalChatRequest(StrictModel):
    """The fields that a local model implements. Any other field or value is refused."""

    model: str
    messages: list[Message]
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, gt=0, le=1)
    n: int = 1
    stop: StopSequence | Annotated[list[StopSequence], Field(max_length=4)] = []
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    tools: list[dict[str, Any]] = Field([], max_length=128)
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    # Labels, which do not affect the reply.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    # Accepted only at their defaults.
    parallel_tool_calls: bool = True
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logprobs: bool = False
    store: bool = False
    response_format: dict[str, Any] = {"type": "text"}

    @property
    def stop_sequences(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def enabled_tools(self) -> list[dict[str, Any]]:
        """The tools to put in the prompt: none if `tool_choice` is "none"."""
        return [] if self.tool_choice == "none" else self.tools


class _RunFields(StrictModel):
    run: bool = False
    expect: Annotated[list[Annotated[str, Field(max_length=10_000)]], Field(max_length=64)] | str = []

    @property
    def expectations(self) -> list[str]:
        return [self.expect] if isinstance(self.expect, str) else self.expect


class Extensions(_RunFields):
    """The fields that this server adds to OpenAI's APIs. They are never forwarded."""

    best_of: int | None = Field(None, ge=1, le=MAX_SAMPLES)
    safe: bool = False
    steer: bool = False


class ChatRequest(Extensions):
    """The fields that the server itself reads. The others are kept for the provider to forward or validate."""

    model_config = ConfigDict(extra="allow")

    model: str
    messages: list[ChatMessage] = Field(min_length=1, max_length=2000)
    temperature: float = 1
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    seed: int | None = None
    stream: bool = False
    stream_options: _ForwardedStreamOptions = _ForwardedStreamOptions()

    @model_validator(mode="after")
    def _validate_best_of(self) -> Self:
        if self.best_of and (self.best_of < self.n or (self.best_of > 1 and not self.temperature)):
            raise ValueError("best_of must be at least n, and needs a temperature above 0")
        if (self.run or self.expect) and not self.best_of:
            raise ValueError("run and expect apply to ranking, so they need best_of")
        return self

    def to_json(self, *excluded: str) -> str:
        """Serialize the fields that the client sent, without the extensions and the `excluded` names."""
        return self.model_dump_json(exclude_unset=True, exclude={*Extensions.model_fields, *excluded})

    def to_body(self, *excluded: str) -> dict[str, Any]:
        """Return `to_json(*excluded)` as a dictionary, in which NaN and infinity have become None."""
        return json.loads(self.to_json(*excluded))

    def append_hint(self, hint: str) -> Self:
        """Return a copy with `hint` appended to the final user message, or in a new one after any other role."""
        last = self.messages[-1]
        if last.role != "user":
            return self.model_copy(update={"messages": [*self.messages, ChatMessage(role="user", content=hint)]})
        if isinstance(last.content, list):
            hinted = last.model_copy(update={"content": [*last.content, {"type": "text", "text": f"\n\n{hint}"}]})
        else:
            hinted = last.model_copy(update={"content": f"{last.text}\n\n{hint}"})
        return self.model_copy(update={"messages": [*self.messages[:-1], hinted]})


def _require_nonblank(text: str) -> str:
    if not text.strip():
        raise ValueError("it is blank; describe the task")
    return text


class RankRequest(_RunFields):
    """The body of `POST /v1/rank`."""

    task: Annotated[str, AfterValidator(_require_nonblank)]
    candidates: list[str] = Field(min_length=1, max_length=MAX_CANDIDATES)
    entry_point: str | None = None
    language: str | None = None
    explain: bool = False

    def build_samples(self, tests: str | None = None) -> list[Sample]:
        """Return the candidates as samples of the task, which has `tests` if they are given."""
        task = Task("task", self.task, tests, self.entry_point, language=self.language)
        return [Sample(task, text) for text in self.candidates]


def parse_request[Schema: BaseModel](schema: type[Schema], body: bytes | str) -> Schema:
    """Return the JSON `body` as an instance of `schema`, or raise a 400 `APIError` that names the parameter."""
    try:
        return schema.model_validate_json(body)
    except ValidationError as error:
        raise convert_validation_error(error.errors()[0]) from None


def convert_validation_error(details: Mapping[str, Any]) -> APIError:
    """Return the 400 error for the `details` of one of pydantic's errors."""
    param = ".".join(map(str, details["loc"]))[:200]
    if details["type"] == "extra_forbidden":
        return build_unsupported_error(param)
    return APIError(400, f"{param or 'The request'}: {details['msg']}.", param=param or None)


def build_unsupported_error(param: str, detail: str = "") -> APIError:
    """Return the 400 error for the unsupported parameter `param`. `detail` continues its first sentence."""
    return APIError(400, f"'{param}' is not supported{detail}. Leave it out.", "unsupported_parameter", param)
