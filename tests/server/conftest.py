import threading
from contextlib import ExitStack

import pytest

from latentcode.server.app import build_app, create_server
from latentcode.server.middleware import AccessPolicy


@pytest.fixture
def start_server():
    """Return a function that serves a `Service` on loopback and returns its base URL."""
    with ExitStack() as stack:

        def start_service(service, **options):
            policy = AccessPolicy(**options)
            listener, server = policy.create_listener(0), create_server(build_app(service, policy))
            (thread := threading.Thread(target=server.run, args=([listener],))).start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return policy.format_url(listener)

        yield start_service
