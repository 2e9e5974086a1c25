import json
import os
import signal
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import settings

# A shell starts background jobs with SIGINT ignored, which the commands that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LATENTCODE_CACHE", str(directory))
    return directory


@pytest.fixture(autouse=True)
def small_default_probe(monkeypatch):
    """No test may download the large probe's model."""
    monkeypatch.setenv("LATENTCODE_PROBE", "small")


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    import tiny

    return tiny.save_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def engine(tiny_model_directory):
    from latentcode import Engine

    return Engine(tiny_model_directory, device="cpu")


@pytest.fixture(scope="session")
def sandbox():
    from latentcode import Sandbox

    if sys.platform != "linux":
        pytest.skip("the sandbox needs Linux")
    with Sandbox() as pool:
        yield pool


@pytest.fixture(scope="session")
def external_data_directory():
    if not (directory := os.environ.get("LATENTCODE_TEST_DATA")):
        pytest.skip("LATENTCODE_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture
def write_jsonl(tmp_path):
    def write_file(name, rows):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write_file


@pytest.fixture
def start_http_server():
    """Start a loopback server that answers with `respond(request) -> (status, body, headers)`."""
    servers = []

    def start_server(respond):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
                status, body, headers = respond(self)
                data = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(status)
                for name, value in {"Content-Length": len(data), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data * (self.command != "HEAD"))

            do_POST = do_HEAD = do_GET

            def log_message(self, *args):
                pass

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="session")
def tiny_probe(tiny_model_directory, tmp_path_factory):
    import planted

    from latentcode import Engine, fit

    directory = tmp_path_factory.mktemp("probe")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LATENTCODE_CACHE", str(directory))
        fit(planted.create_samples(20), Engine(tiny_model_directory, device="cpu")).save(directory / "tiny.probe")
    return directory / "tiny.probe"


@pytest.fixture
def create_mini_swe_agent(tmp_path, monkeypatch):
    """Return a mini-swe-agent factory that prints no banner, stays offline and writes only under `tmp_path`."""
    settings = {"MSWEA_SILENT_STARTUP": 1, "MSWEA_GLOBAL_CONFIG_DIR": tmp_path, "LITELLM_LOCAL_MODEL_COST_MAP": True}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    from minisweagent.agents.default import DefaultAgent

    return partial(DefaultAgent, system_template="Act.", instance_template="{{task}}")
