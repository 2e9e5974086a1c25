"""The HTTP routes and error handlers."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from latentcode.backends.chat_client import RequestError
from latentcode.errors import InputError, LatentcodeError
from latentcode.server.middleware import AccessPolicy, APIError, RequestMiddleware
from latentcode.server.ranking import RunNotAllowedError
from latentcode.server.responses import ResponseBuilder
from latentcode.server.responses_events import ResponseTranslator
from latentcode.server.responses_request import ResponsesRequest
from latentcode.server.reward_routes import build_reward_router
from latentcode.server.schemas import ChatRequest, RankRequest, convert_validation_error, parse_request
from latentcode.server.service import Service
from latentcode.server.upstream import convert_upstream_error

_EVENT_STREAM_TYPE = "text/event-stream"


def build_app(service: Service, policy: AccessPolicy) -> ASGIApp:
    """Return the ASGI application that exposes `service` to the clients that `policy` admits."""

    @asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
        # Text is tokenized on one thread: each thread's allocator would keep the peak of its largest request.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        yield
        await service.provider.close()

    handlers: Any = dict.fromkeys(
        (APIError, LatentcodeError, HTTPException, RequestValidationError, Exception), _handle_error
    )
    app = FastAPI(openapi_url=None, lifespan=manage_lifespan, exception_handlers=handlers)

    @app.get("/health")
    async def get_health() -> Response:
        if fault := await service.provider.get_fault():
            return JSONResponse({"status": "unhealthy", "reason": fault}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": await service.list_models()})

    @app.get("/v1/models/{model_id:path}")
    async def get_model(model_id: str) -> Response:
        return JSONResponse(await service.get_model(model_id))

    @app.post("/v1/rank")
    async def rank_candidates(request: Request) -> Response:
        return JSONResponse(await service.rank_candidates(parse_request(RankRequest, await request.body())))

    @app.post("/v1/chat/completions")
    async def create_completion(request: Request) -> Response:
        service.validate_request(chat := parse_request(ChatRequest, await request.body()))
        if chat.stream:
            return StreamingResponse(await service.stream_completion(chat), media_type=_EVENT_STREAM_TYPE)
        return JSONResponse(ResponseBuilder(chat).build_completion(await service.create_completion(chat)))

    @app.post("/v1/responses")
    async def create_response(request: Request) -> Response:
        body = parse_request(ResponsesRequest, await request.body())
        service.validate_request(chat := body.to_chat_request())
        if chat.stream:
            events = ResponseTranslator(body).translate_stream(await service.stream_completion(chat))
            return StreamingResponse(events, media_type=_EVENT_STREAM_TYPE)
        completion = ResponseBuilder(chat).build_completion(await service.create_completion(chat))
        return JSONResponse(ResponseTranslator(body).translate_completion(completion))

    app.include_router(build_reward_router(service.ranking))
    return RequestMiddleware(app, policy)


def create_server(app: ASGIApp) -> uvicorn.Server:
    """Return a uvicorn server for `app` that has not been started."""
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5))


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case APIError():
            return error.to_response()
        case RequestError():
            return convert_upstream_error(error).to_response()
        case HTTPException():
            return APIError(error.status_code, error.detail).to_response()
        case RequestValidationError():  # of a query parameter
            return convert_validation_error(error.errors()[0]).to_response()
        case RunNotAllowedError():
            return APIError(400, str(error), "run_not_allowed", error.parameter).to_response()
        case InputError():
            return APIError(400, str(error)).to_response()
    message = str(error) if isinstance(error, LatentcodeError) else "The server's log has the cause."
    return APIError(500, message).to_response()
