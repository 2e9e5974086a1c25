"""Ray runs here only in a new network namespace, which has no route out."""

import ipaddress
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import pytest

from latentcode import Cluster, InputError

NODE_ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for documentation, and assigned to the namespace's own interface
DRIVER = """
import sys, time
from latentcode import Cluster
from latentcode.jobs.runner import Job
with Cluster(2, *sys.argv[1:]):
    print(Job("Squaring", str, lambda rows: enumerate(row * row for row in rows), get_group=str).run([1, 2, 3]))
    time.sleep(2)  # for requests that Ray's background processes send after they start
"""
START_NODE = '"$0" -m latentcode.jobs.ray_node --num-cpus 1 --object-store-memory 100000000 --node-ip-address'


@pytest.fixture
def trace_addresses(tmp_path):
    """Run a shell script, in which $0 is Python and $1 is DRIVER, and return its non-loopback addresses."""
    # The PID namespace ends every Ray process when the script exits.
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    if not (find_spec("ray") and all(map(shutil.which, ("unshare", "ip", "strace")))):
        pytest.skip("needs Ray, unshare, ip and strace")
    if subprocess.run([*unshare, "strace", "true"], capture_output=True, check=False).returncode:
        pytest.skip("cannot trace a process in a network namespace")

    def run_script(script):
        log_path = tmp_path / "strace.log"
        strace = ["strace", "-DfqI1", "--seccomp-bpf", "-e", "trace=connect,bind,sendto,sendmsg,sendmmsg", "-s0"]
        setup = f"ip link set lo up; export RAY_TMPDIR={ray_directory} RAY_AUTH_MODE=token RAY_AUTH_TOKEN=test"
        command = [*unshare, *strace, "-o", log_path, "sh", "-ec", f"{setup}; {script}", sys.executable, DRIVER]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        assert result.stdout.endswith("[1, 4, 9]\n"), result.stdout + result.stderr
        endpoints = set()
        for line in log_path.read_text().splitlines():
            for port, host in re.findall(r'port=htons\((\d+)\)[^"]*"([^"]+)"', line):
                address = ipaddress.ip_address(host)
                endpoints.add((" bind(" in line, getattr(address, "ipv4_mapped", None) or address, int(port)))
        assert endpoints and not [port for _, _, port in endpoints if port == 53]
        return {(is_bind, str(address)) for is_bind, address, _ in endpoints if not address.is_loopback}

    with tempfile.TemporaryDirectory() as ray_directory:  # `tmp_path` is too long for Ray's socket paths
        yield run_script


def test_local_cluster_uses_only_loopback(trace_addresses):
    assert trace_addresses('"$0" -c "$1"') == set()


def test_started_nodes_and_their_driver_contact_only_each_other(trace_addresses):
    head, worker = NODE_ADDRESSES
    endpoints = trace_addresses(
        f"ip address add {head} dev lo; ip address add {worker} dev lo; {START_NODE} {head} --head --port 6379; "
        f'{START_NODE} {worker} --address {head}:6379; "$0" -c "$1" localhost:6379'
    )
    assert {address for is_bind, address in endpoints if not is_bind} == set(NODE_ADDRESSES)


def test_cluster_names_python_3_14_when_ray_has_no_build(monkeypatch):
    monkeypatch.setattr("latentcode.jobs.ray_node.find_spec", lambda name: None)
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    with pytest.raises(InputError, match=r"need Python 3\.14 and the 'cluster' extra"):
        Cluster(2)
