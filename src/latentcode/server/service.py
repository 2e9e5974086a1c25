"""Ranking, best-of-N and safe generation on top of a chat provider."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from latentcode.backends.factory import BackendConfig
from latentcode.backends.local import LocalAuthor
from latentcode.backends.streaming import StreamingBackend
from latentcode.data.io import PathLike
from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.errors import InputError, LatentcodeError
from latentcode.languages import extract_code
from latentcode.languages.code_blocks import find_python_blocks, strip_reasoning
from latentcode.languages.detection import assign_languages
from latentcode.languages.python.syntax import Definition, parse_source
from latentcode.pipelines.loading import load_generator
from latentcode.ranking.ranked import Ranked
from latentcode.ranking.ranker import Ranker
from latentcode.sandbox.pool import Sandbox
from latentcode.server.local import LocalChatProvider
from latentcode.server.middleware import APIError
from latentcode.server.ranking import RankingService
from latentcode.server.responses import ChatProvider, ChatResult, Choice, add_usage, stream_result
from latentcode.server.schemas import ChatRequest, RankRequest, build_unsupported_error
from latentcode.server.tool_code import find_tool_code
from latentcode.server.upstream import UpstreamChatProvider
from latentcode.settings import FASTEST_DTYPE
from latentcode.steering.safe_generation import MitigationLoop, MitigationPolicy

_AUDIT_FIELDS = ("findings", "checked", "safe", "remedy")


@dataclass(frozen=True)
class Service:
    """The operations behind the routes. A client's code runs only if there is a `sandbox`, which must be open."""

    provider: ChatProvider
    ranker: Ranker
    mitigation_policy: MitigationPolicy = field(default_factory=dict)
    can_steer: bool = False
    sandbox: Sandbox | None = None

    @cached_property
    def ranking(self) -> RankingService:
        return RankingService(self.ranker, self.sandbox)

    @classmethod
    def load(
        cls,
        model: str | None = None,
        upstream: str | None = None,
        probe: PathLike | None = None,
        steer: PathLike | None = None,
        device: str | None = None,
        dtype: str | None = None,
        sandbox: Sandbox | None = None,
    ) -> Service:
        """Load the service for the options of `latentcode serve`. Raise `InputError` for an invalid one."""
        if upstream:
            if steer:
                raise InputError("--steer needs a local model. Serve the output of `latentcode steer export` upstream.")
            service = cls(UpstreamChatProvider(upstream, model), Ranker.load(probe, device=device, dtype=dtype))
        else:
            backend, safeguard = load_generator(BackendConfig(model, None, device, dtype), steer, safe=True)
            assert safeguard and isinstance(backend, LocalAuthor)
            ranker = Ranker.load(
                probe, device=device, dtype=dtype, share=backend.engine.select_dtype(dtype or FASTEST_DTYPE)
            )
            provider = LocalChatProvider(StreamingBackend(steered := safeguard.steered or backend))
            service = cls(provider, ranker, safeguard.policy, bool(steered.steering))
        service.ranker.scorer.preload_model()
        return replace(service, sandbox=sandbox)

    def validate_request(self, chat: ChatRequest) -> None:
        """Raise `APIError` or `InputError` if `chat` names another model, or needs vectors or a sandbox it lacks."""
        if (name := self.provider.name) not in (None, chat.model):
            raise APIError(404, f"That model is not served here. Request '{name}'.", "model_not_found", "model")
        if chat.steer and not self.can_steer:
            raise build_unsupported_error("steer", ", as this server was started without --steer")
        self.ranking.build_run_options(chat.run, chat.expectations)  # before any reply is generated

    async def list_models(self) -> list[dict[str, Any]]:
        """Return the model objects that a chat request may name."""
        models = await self.provider.list_models()
        if self.provider.name is None:
            return models
        # llama.cpp serves its model under any name, so the configured one may not be listed.
        default = {"id": self.provider.name, "object": "model", "created": 0, "owned_by": "latentcode"}
        return [next((model for model in models if model.get("id") == self.provider.name), default)]

    async def get_model(self, model_id: str) -> dict[str, Any]:
        """Return the model object for `model_id`, or raise a 404 `APIError`."""
        for model in await self.list_models():
            if model.get("id") == model_id:
                return model
        raise APIError(404, "That model is not served here. GET /v1/models lists the ids.", "model_not_found", "model")

    async def rank_candidates(self, request: RankRequest) -> dict[str, Any]:
        """Return the response to `request`. Raise a 422 `APIError` if no candidate can be scored."""
        run = self.ranking.build_run_options(request.run, request.expectations)
        results = await self.ranking.rank_samples(request.build_samples(), explain=request.explain, run=run)
        try:
            return self.ranking.build_response(results)
        except LatentcodeError as error:
            raise APIError(422, str(error), "no_scorable_candidate", "candidates") from None

    async def stream_completion(self, chat: ChatRequest) -> AsyncIterator[bytes]:
        """Return the server-sent events for `chat`. With `best_of` or `safe`, they start once the reply is chosen."""
        if chat.best_of or chat.safe:
            return stream_result(chat, await self.create_completion(chat))
        return await self.provider.stream_completion(chat)

    async def create_completion(self, chat: ChatRequest) -> ChatResult:
        """Return `chat.n` choices. With `best_of` or `safe`, they are selected or regenerated, and annotated."""
        result = await self.provider.create_completion(chat, chat.best_of or chat.n, chat.steer)
        if not (chat.best_of or chat.safe):
            return result
        task = Task("chat", "\n\n".join(message.text for message in chat.messages if message.role == "user"))
        samples = await asyncio.to_thread(_extract_samples, task, result.choices)
        annotations: dict[int, dict[str, Any]] = {index: {} for index in samples}
        if chat.safe or chat.steer:
            steered = samples.keys() if result.is_steered else ()
            loop = await asyncio.to_thread(MitigationLoop, samples, self.mitigation_policy, steered, bool(chat.steer))
            if chat.safe:
                result = await self._regenerate_flagged(chat, result, loop)
            for index, audited in loop.results.items():
                samples[index] = audited.to_sample()
                annotations[index] = {name: samples[index].row[name] for name in _AUDIT_FIELDS}
        order = list(range(len(result.choices)))
        if chat.best_of and result.choices[0].message.get("tool_calls"):
            samples = await asyncio.to_thread(_extract_tool_samples, task, result.choices)
        if chat.best_of and samples:
            run = self.ranking.build_run_options(chat.run, chat.expectations)
            ranked, indices = await self.ranking.rank_samples(list(samples.values()), run=run), list(samples)
            order = [indices[entry.index] for entry in ranked] + [index for index in order if index not in samples]
            for index, entry in zip(order, ranked, strict=False):
                annotations[index] = annotations.get(index, {}) | _build_annotations(entry, ranked)
        default = {"ranked": False, "reason": "the reply holds no program"} if chat.best_of else {"checked": []}
        choices = [replace(result.choices[index], annotations=annotations.get(index) or default) for index in order]
        return replace(result, choices=choices[: chat.n])

    async def _regenerate_flagged(self, chat: ChatRequest, result: ChatResult, loop: MitigationLoop) -> ChatResult:
        """Run the rounds of `loop`, and return `result` with the accepted retries and the total usage."""
        choices, usage = list(result.choices), result.usage
        for mitigations in loop.plan_rounds():
            for mitigation in dict.fromkeys(mitigations.values()):
                indices = [index for index in mitigations if mitigations[index] == mitigation]
                request = chat.append_hint(mitigation.hint) if mitigation.hint else chat
                retries = await self.provider.create_completion(request, len(indices), mitigation.steer)
                usage, task = add_usage(usage, retries.usage), loop.results[indices[0]].sample.task
                applied = replace(mitigation, steer=mitigation.steer and retries.is_steered)
                for position, retry in (await asyncio.to_thread(_extract_samples, task, retries.choices)).items():
                    if await asyncio.to_thread(loop.submit_retry, indices[position], applied, retry):
                        choices[indices[position]] = retries.choices[position]
        return replace(result, choices=choices, usage=usage)


def _build_annotations(result: Ranked, results: Sequence[Ranked]) -> dict[str, Any]:
    return {
        "ranked": result.score is not None,
        "rank": result.rank,
        "reason": result.reason,
        "score": result.score,
        "scores": [other.score for other in results],
        "probability": result.probability,
        "evidence": result.evidence.to_dict(),
        "confidence": result.confidence,
    }


def _extract_tool_samples(task: Task, choices: Sequence[Choice]) -> dict[int, Sample]:
    """Return, by index, the code of the `choices` that call the same tools on the same files as the first.

    The first choice decides an agent's next action. Ranking selects only the code, or it would favor writing over
    reading or testing.
    """
    if (first := find_tool_code(choices[0].message)) is None:
        return {}
    codes = {index: find_tool_code(choice.message) for index, choice in enumerate(choices)}
    return {index: Sample(task, item.code) for index, item in codes.items() if item and item.action == first.action}


def _extract_samples(task: Task, choices: Sequence[Choice]) -> dict[int, Sample]:
    """Return, by index, the `choices` with a definition or a code block. Parsing alone would accept one-word prose."""
    samples = {}
    task = next((sample.task for sample in assign_languages([Sample(task, choice.text) for choice in choices])), task)
    for index, choice in enumerate(choices):
        if _has_program(strip_reasoning(choice.text), task) and not choice.message.get("tool_calls"):
            stop_reason = "cut off" if choice.finish_reason == "length" else "end"
            samples[index] = Sample(task, extract_code(choice.text, task), stop_reason=stop_reason)
    return samples


def _has_program(answer: str, task: Task) -> bool:
    if task.language:
        return "```" in answer or answer.rstrip().endswith(("}", ";"))
    has_definition = any(isinstance(node, Definition) for node in getattr(parse_source(answer), "body", ()))
    return has_definition or bool(find_python_blocks(answer))
