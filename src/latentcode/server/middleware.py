"""Access control, request limits and cancellation on disconnect."""

import asyncio
import ipaddress
import secrets
import socket
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentcode.errors import InputError

MAX_BODY_BYTES = 2 * 2**20
_BODY_TIMEOUT_SECONDS = 30


class APIError(Exception):
    """An error response in the format of OpenAI's API."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        error_type = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body: dict[str, Any] = {"error": {"message": message, "type": error_type, "param": param, "code": code}}
        self.headers = {"Retry-After": "1"} if status == 429 else {}

    def to_response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self.headers)


@dataclass(frozen=True)
class AccessPolicy:
    """Which clients may connect. Construction raises `InputError` for a non-loopback `host` with no `api_key`."""

    host: str = "127.0.0.1"
    api_key: str = ""
    allowed_hosts: tuple[str, ...] = ()
    max_requests: int = 64

    def __post_init__(self) -> None:
        if not self.api_key and not _is_loopback(self.host):
            raise InputError(f"Other machines could reach {self.host}. Put an API key in LATENTCODE_SERVER_KEY.")

    def create_listener(self, port: int) -> socket.socket:
        """Return a socket that listens on `port` (0 for any free port), or raise `InputError`."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, port), family=family)
        except OSError as error:
            raise InputError(f"Cannot listen on {self.host}, port {port} ({error.strerror}). Choose another.") from None

    def format_url(self, listener: socket.socket) -> str:
        """Return the API's base URL on `listener`."""
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{listener.getsockname()[1]}/v1"

    def authorize_request(self, headers: Headers, path: str) -> None:
        """Raise `APIError` unless the Host, Origin and Authorization in `headers` permit a request to `path`."""
        # A web page can reach loopback under its own name (DNS rebinding) or from its own origin.
        authority = headers.get("host", "").lower()
        hostname = (authority.rpartition(":")[0] if authority.rpartition(":")[2].isdigit() else authority).strip("[]")
        is_allowed = hostname in (host.lower() for host in (self.host, *self.allowed_hosts))
        if not (is_allowed or _is_loopback(hostname) or (_parse_ip_address(hostname) and not _is_loopback(self.host))):
            raise APIError(403, "This Host is not served here. Start the server with --allow-host NAME.")
        if headers.get("origin", f"://{authority}").lower().partition("://")[2] != authority:
            raise APIError(403, "Requests from another origin are refused.")
        authorization, expected = headers.get("authorization", "").encode("latin-1"), f"Bearer {self.api_key}".encode()
        if self.api_key and path != "/health" and not secrets.compare_digest(authorization, expected):
            raise APIError(401, "The API key is missing or wrong.", "invalid_api_key")


class RequestMiddleware:
    """Enforces an `AccessPolicy`. It buffers the body, so that it can detect a disconnect and cancel the handler."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app, self._policy, self._active_count = app, policy, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_counted = scope["path"] != "/health"  # it needs no key, so it must not fill the queue
        self._active_count += is_counted
        try:
            self._policy.authorize_request(Headers(scope=scope), scope["path"])
            if is_counted and self._active_count > self._policy.max_requests:
                raise APIError(429, "The queue is full. Try again shortly.", "rate_limit_exceeded")
            if (body := await _read_body(receive)) is not None:
                await self._run_app(scope, body, receive, send)
        except APIError as error:
            await error.to_response()(scope, receive, send)
        finally:
            self._active_count -= is_counted

    async def _run_app(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        replay = asyncio.Queue[Message]()
        replay.put_nowait({"type": "http.request", "body": body})
        handler = asyncio.ensure_future(self._app(scope, replay.get, send))
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([handler, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            handler.cancel()
            disconnect.cancel()
        await asyncio.wait([handler])
        if not handler.cancelled():
            handler.result()


async def _read_body(receive: Receive) -> bytes | None:
    """Return the request body, or None if the client disconnects first."""
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > MAX_BODY_BYTES:
                    raise APIError(413, f"A request may hold {MAX_BODY_BYTES // 2**20} MiB.", "request_too_large")
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise APIError(408, f"The request did not arrive within {_BODY_TIMEOUT_SECONDS} seconds.") from None
    return None


def _parse_ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _parse_ip_address(name)) and address.is_loopback)
