"""Rewards over HTTP, in the request and response formats of vLLM's scoring routes and of OpenRLHF."""

import asyncio
import secrets
import time
from collections.abc import Iterable
from typing import Annotated, Any, Self

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from latentcode.data.samples import Sample
from latentcode.rewards.rollouts import build_sample, find_tests, remove_prompt
from latentcode.server.ranking import RankingService
from latentcode.server.schemas import StrictModel, parse_request

MAX_PAIRS = 1024
_Texts = Annotated[
    list[str],
    Field(min_length=1, max_length=MAX_PAIRS),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
_USAGE = {"prompt_tokens": 0, "total_tokens": 0}  # clients require the field, but tokens are not counted


class _RewardRequest(StrictModel):
    model: str | None = None  # clients name a reranker here; there is only the probe
    user: str | None = None
    run: bool = False


class _RerankRequest(_RewardRequest):
    query: str
    documents: _Texts
    top_n: int = Field(0, ge=0)
    return_documents: bool = True  # as in vLLM, documents are always returned


class _ScoreRequest(_RewardRequest):
    queries: _Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: _Texts = Field(validation_alias=AliasChoices("documents", "items", "text_2", "data_2"))
    encoding_format: str = "float"

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if len(self.queries) not in (1, len(self.documents)):
            raise ValueError(f"queries must hold 1 or {len(self.documents)} texts, got {len(self.queries)}")
        return self


class _OpenRLHFRequest(StrictModel):
    query: _Texts
    prompts: _Texts
    labels: tuple[Any, ...] = ()

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if len(self.prompts) != len(self.query) or len(self.labels) not in (0, len(self.query)):
            raise ValueError("query, prompts and labels must have the same length")
        return self


def build_reward_router(service: RankingService) -> APIRouter:
    """Return the routes that give `service`'s rewards."""
    router, model_name = APIRouter(), service.ranker.probe.card.model.name

    async def compute_rewards(samples: Iterable[Sample], run: bool) -> list[float]:
        return await service.compute_rewards(await asyncio.to_thread(lambda: list(samples)), run)

    @router.post("/rerank")
    @router.post("/v1/rerank")
    @router.post("/v2/rerank")
    async def rerank_documents(request: Request) -> Response:
        body = parse_request(_RerankRequest, await request.body())
        rewards = await compute_rewards((build_sample(body.query, text) for text in body.documents), body.run)
        results = [
            {"index": index, "document": {"text": body.documents[index]}, "relevance_score": rewards[index]}
            for index in sorted(range(len(rewards)), key=lambda index: -rewards[index])[: body.top_n or None]
        ]
        fields = {"id": f"rerank-{secrets.token_hex(12)}", "model": body.model or model_name, "usage": _USAGE}
        return JSONResponse(fields | {"results": results})

    @router.post("/score")
    @router.post("/v1/score")
    async def score_pairs(request: Request) -> Response:
        body = parse_request(_ScoreRequest, await request.body())
        queries = body.queries * (len(body.documents) // len(body.queries))
        rewards = await compute_rewards(map(build_sample, queries, body.documents, strict=True), body.run)
        data = [{"index": index, "object": "score", "score": reward} for index, reward in enumerate(rewards)]
        fields = {"id": f"score-{secrets.token_hex(12)}", "model": body.model or model_name, "usage": _USAGE}
        return JSONResponse(fields | {"object": "list", "created": int(time.time()), "data": data})

    @router.post("/get_reward")
    async def get_rewards(request: Request, run: bool = False) -> Response:
        body = parse_request(_OpenRLHFRequest, await request.body())
        rows = zip(body.query, body.prompts, body.labels or [None] * len(body.query), strict=True)
        samples = (
            build_sample(prompt, remove_prompt(query, prompt), find_tests(label)) for query, prompt, label in rows
        )
        rewards = await compute_rewards(samples, run)
        return JSONResponse({"rewards": rewards, "scores": rewards, "extra_logs": {}})

    return router
