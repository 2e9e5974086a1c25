"""Start Ray without its requests to cloud metadata services and its usage collector.

`python -m latentcode.jobs.ray_node --node-ip-address ADDRESS ...` is `ray start` with those requests disabled.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch

from latentcode.errors import InputError, require_extra


def require_ray() -> None:
    """Raise `InputError`, with the command to install Ray, if it cannot be imported."""
    if sys.version_info >= (3, 15) and not find_spec("ray"):
        raise InputError(
            "--workers and --ray need Python 3.14 and the 'cluster' extra, because Ray has no build for Python "
            f"{sys.version_info[0]}.{sys.version_info[1]}. In Python 3.14, run: pip install 'latentcode[cluster]'"
        )
    require_extra("cluster", "Running on workers", "ray")


def disable_address_discovery() -> None:
    """Make Ray use loopback wherever it is given no address. Call this before Ray is imported.

    By default, Ray's processes find their address by connecting a UDP socket to a public DNS server.
    """
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


@contextmanager
def disable_ray_telemetry() -> Iterator[None]:
    """Make a Ray node that starts in this context send no metadata request and no usage report.

    Ray has no option for either. Its API server process queries the Azure, GCP and AWS metadata services even with
    the dashboard and usage statistics disabled, and under `ray start` it also reports that they are disabled. Tasks
    and actors do not use that process, so it is not started. TPU detection is the other metadata client.

    Raises:
        AttributeError: This Ray release lacks a patched method. Nothing has been started.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with (
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.accelerators.tpu._get_tpu_metadata", return_value=None),
    ):
        yield


def main() -> None:
    """Run `ray start` with this process's arguments."""
    parser = argparse.ArgumentParser(
        prog="python -m latentcode.jobs.ray_node", epilog="Other arguments go to `ray start`.", allow_abbrev=False
    )
    parser.add_argument("--node-ip-address", required=True, help="The address at which other nodes reach this one.")
    address = parser.parse_known_args()[0].node_ip_address
    try:
        require_ray()
    except InputError as error:
        parser.error(str(error))
    disable_address_discovery()  # child processes get their address from this one
    with (
        disable_ray_telemetry(),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", new=True),
        patch("ray._private.services.node_ip_address_from_perspective", return_value=address),
    ):
        from ray.scripts.scripts import start

        start(prog_name=parser.prog)


if __name__ == "__main__":
    main()
