"""`serve` and `mcp`."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from latentcode.cli import options
from latentcode.cli.output import print_status
from latentcode.errors import InputError, require_extra

if TYPE_CHECKING:
    from latentcode.sandbox.pool import Sandbox
    from latentcode.server.ranking import RankingService

AllowRun = Annotated[bool, Option("--allow-run", help="Let clients run candidates and tests in the sandbox.")]


def run_server(
    host: Annotated[str, Option(help="A non-loopback address needs a key in LATENTCODE_SERVER_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="An additional accepted Host header. May repeat.")
    ] = None,
    model: options.Model = None,
    upstream: Annotated[str | None, Option(metavar="URL", help="Generate there; rank locally.")] = None,
    probe: options.ProbeFile = None,
    steer: Annotated[
        str | None, Option(metavar="bundled|FILE", help="Vectors for requests with safe or steer.")
    ] = None,
    max_requests: Annotated[int, Option(min=1, help="Concurrent requests; others get status 429.")] = 64,
    allow_run: AllowRun = False,
    python: options.Python = None,
    allow_read: options.AllowRead = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Serve OpenAI's chat and Responses APIs, with best-of-N, safe generation, ranking and rewards."""
    require_extra("serve", "Serving", "fastapi", "uvicorn")
    from latentcode.server.middleware import AccessPolicy

    api_key = os.environ.get("LATENTCODE_SERVER_KEY", "").strip()
    policy = AccessPolicy(host, api_key, tuple(allow_host or ()), max_requests)
    # Before the model loads, so that a port in use or a sandbox that does not work is known at once.
    with policy.create_listener(port) as listener, _open_sandbox(allow_run, python, allow_read) as sandbox:
        from latentcode.server.app import build_app, create_server
        from latentcode.server.service import Service

        service = Service.load(model, upstream, probe, steer, device, dtype, sandbox)
        print_status(f"Serving {service.provider.name or 'the upstream models'} at {policy.format_url(listener)}")
        create_server(build_app(service, policy)).run([listener])


def run_mcp_server(
    probe: options.ProbeFile = None,
    model: options.ProbeModel = None,
    allow_run: AllowRun = False,
    python: options.Python = None,
    allow_read: options.AllowRead = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Offer ranking, distinguishing inputs and audits to an agent, by MCP on standard input and output."""
    require_extra("mcp", "The MCP server", "mcp")
    from latentcode.server.mcp_server import build_mcp_server

    def load_service(sandbox: Sandbox | None) -> RankingService:
        from latentcode.ranking.ranker import Ranker
        from latentcode.server.ranking import RankingService

        service = RankingService(Ranker.load(probe, model=model, device=device, dtype=dtype), sandbox)
        service.load_model()
        return service

    # Clients allow only seconds for the handshake, so torch and the model load meanwhile.
    with _open_sandbox(allow_run, python, allow_read) as sandbox, ThreadPoolExecutor(1) as loader:
        build_mcp_server(loader.submit(load_service, sandbox), allow_run).run("stdio")


def _open_sandbox(
    allow_run: bool, python: str | None, allow_read: list[Path] | None
) -> AbstractContextManager[Sandbox | None]:
    from latentcode.sandbox.pool import Sandbox

    if (python or allow_read) and not allow_run:
        raise InputError("--python and --allow-read configure the sandbox, so they need --allow-run.")
    return Sandbox(python, allow_read or ()) if allow_run else nullcontext()
