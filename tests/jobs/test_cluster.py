"""Two real Ray workers on loopback. They have a separate cache directory, like nodes without a shared disk."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

import numpy as np
import psutil
import pytest

import latentcode
from latentcode import Cluster, InputError, LocalAuthor, Passage, Ranker, Sample, Sampling, load_tasks
from latentcode.engine.ablation import Head, PreferencePair, compute_ablations, estimate_ablations
from latentcode.jobs.cache import DiskCache
from latentcode.jobs.cluster import _allocate_resources, _split_into_shards
from latentcode.jobs.runner import DISPATCHER, Job


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not find_spec("ray"):  # an import would fix Ray's address before `Cluster` can set it
        pytest.skip("Ray is not installed")
    cluster = Cluster(2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LATENTCODE_CACHE", str(tmp_path_factory.mktemp("workers")))
        cluster.workers = cluster._start_workers()
    yield cluster
    cluster.__exit__()


def run_on_cluster(cluster, function):
    token = DISPATCHER.set(cluster._dispatch_rows)
    try:
        return function()
    finally:
        DISPATCHER.reset(token)


def test_cluster_results_match_single_process(cluster, tiny_model_directory, tiny_probe, tmp_path, monkeypatch):
    tasks = list(load_tasks("synthetic"))[:4]
    programs = [Sample(task, code) for task in tasks for code in (task.canonical_solution, "def f(): return 1")]
    pairs = [PreferencePair(*(Passage([5, n, 7, 8, end], scored=(2, 5)) for end in (9, 10))) for n in (11, 12)]

    def run_all_jobs():
        ranker = Ranker.load(tiny_probe)
        rows = [
            sample.row
            for sample in latentcode.generate(tasks, LocalAuthor(ranker.engine), 2, Sampling(1, max_tokens=8))
        ]
        rows += [result.sample.row for result in latentcode.grade(programs)]
        numbers = [
            [ranked.score for ranked in ranker.rank_samples(programs)],
            np.ravel(estimate_ablations(ranker.engine, pairs)),
        ]
        numbers.append(compute_ablations(ranker.engine, pairs, [Head(1, 0), Head(3, 2)]).ravel())
        return rows, np.concatenate(numbers), "model_runner" in vars(ranker.engine)

    rows, numbers, is_loaded_on_driver = run_on_cluster(cluster, run_all_jobs)
    monkeypatch.setenv("LATENTCODE_CACHE", str(tmp_path))
    expected = run_all_jobs()
    assert rows == expected[0] and not is_loaded_on_driver
    np.testing.assert_allclose(numbers, expected[1], atol=1e-4)


def test_ray_listens_on_loopback_only(cluster):
    sockets = [socket for child in psutil.Process().children(recursive=True) for socket in child.net_connections()]
    listening = [ipaddress.ip_address(socket.laddr.ip) for socket in sockets if socket.status == psutil.CONN_LISTEN]
    assert listening and all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in listening)
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"


def test_job_yields_each_row_once_when_worker_is_killed(cluster, tmp_path):
    def compute_batch(rows):
        for index, row in enumerate(rows):
            if row == 13 and not (marker_path := tmp_path / "died").exists():
                marker_path.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            yield index, row * row

    job = Job("Squaring", str, compute_batch, get_group=lambda row: row // 2)
    assert sorted(run_on_cluster(cluster, lambda: list(job.stream_results(range(20))))) == [
        (row, row * row) for row in range(20)
    ]
    assert (tmp_path / "died").exists()


def test_worker_input_error_is_raised_on_driver(cluster):
    def compute_batch(rows):
        raise InputError("The model is missing here.")

    with pytest.raises(InputError, match="missing here"):
        run_on_cluster(cluster, lambda: Job("Failing", str, compute_batch, get_group=str).run([1]))


def test_command_resumes_after_driver_is_killed(cluster, write_jsonl):
    import ray

    task = {"prompt": "Wait.", "tests": "assert f()", "entry_point": "f"}
    tasks = write_jsonl(
        "tasks.jsonl", [task | {"task_id": number, "prompt": f"Wait {number}."} for number in range(12)]
    )
    code = "import time\ndef f():\n    time.sleep(0.3)\n    return {} % 2"
    samples = write_jsonl("samples.jsonl", [{"task_id": n, "solution": code.format(n)} for n in range(12)])
    command = [sys.executable, "-m", "latentcode", "grade", samples, "--tasks", tasks, "--json"]
    command += ["--ray", ray.get_runtime_context().gcs_address, "--workers", "2"]
    for worker in cluster.workers:  # they hold all the cores
        ray.kill(worker)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as driver:
        while not len(DiskCache("results")) and driver.poll() is None:
            time.sleep(0.02)
        driver.kill()
    assert 0 < len(DiskCache("results")) < 12
    rows = map(json.loads, subprocess.check_output(command, timeout=120).splitlines())
    assert [(row["task_id"], row["passed"]) for row in rows] == [(n, n % 2 == 1) for n in range(12)]


def test_shards_never_split_a_group():
    groups = [row % 7 for row in range(70)]
    shards = _split_into_shards(groups, 2)
    assert sorted(row for shard in shards for row in shard) == list(range(70)) and len(shards) == 4
    assert sum(len({groups[row] for row in shard}) for shard in shards) == 7


def test_allocated_resources_fit_their_nodes():
    nodes = [{"CPU": 4}, {"CPU": 16, "GPU": 4}, {"CPU": 8, "GPU": 2}]
    assert list(_allocate_resources(nodes, None)) == [{"num_cpus": 4, "num_gpus": 1}] * 6
    assert list(_allocate_resources(nodes, 3)) == [{"num_cpus": 8, "num_gpus": 2}] * 3
    assert list(_allocate_resources([{"CPU": 3, "GPU": 1}], 3)) == [{"num_cpus": 1, "num_gpus": 0.333}] * 3
