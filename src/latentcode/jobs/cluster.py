"""Run jobs on Ray. Only the driver caches results, so workers need no shared disk and may fail at any time."""

import logging
import os
import pickle
import secrets
from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from typing import Any, Self

from latentcode.errors import InputError, LatentcodeError
from latentcode.jobs.ray_node import disable_address_discovery, disable_ray_telemetry, require_ray
from latentcode.jobs.runner import DISPATCHER, BatchFunction
from latentcode.settings import count_usable_cores

log = logging.getLogger(__name__)
_MAX_SHARD_ROWS = 256  # enough to fill a worker's batches, and little to recompute if it fails
_SHARDS_PER_WORKER = 2
_MAX_RETRIES, _START_TIMEOUT_SECONDS = 3, 120
_OBJECT_STORE_BYTES = 2**29  # Ray's default reserves a third of the machine's memory


class Cluster:
    """A context manager that runs activation capture, generation, grading and ablation on Ray workers.

    Nothing starts until a job has uncached rows.

    Args:
        workers: The number of workers. By default one per GPU or, without GPUs, one per node.
        address: The address of a running Ray head. By default a private Ray is started on loopback.

    Raises:
        InputError: Ray is not installed, or `workers` is less than 1.
    """

    def __init__(self, workers: int | None = None, address: str | None = None) -> None:
        require_ray()
        if workers is not None and workers < 1:
            raise InputError(f"workers must be at least 1, got {workers}.")
        self._worker_count, self._address, self._stack = workers, address, ExitStack()
        self.workers: list[Any] = []

    def __enter__(self) -> Self:
        self._stack.callback(DISPATCHER.reset, DISPATCHER.set(self._dispatch_rows))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        self.workers = []

    def _dispatch_rows(self, function: BatchFunction, rows: list[Any], groups: list[Hashable]) -> Iterator[Any]:
        self.workers = self.workers or self._start_workers()
        import ray

        shards, idle, running = _split_into_shards(groups, len(self.workers)), list(self.workers), dict[Any, Any]()
        while shards or running:
            while shards and idle:
                shard, worker = shards.pop(), idle.pop()
                # Pickled here, so that a worker that cannot unpickle the model reports an ordinary error.
                payload = ray.cloudpickle.dumps((function, [rows[index] for index in shard]))
                running[worker.run_shard.remote(payload)] = shard, worker
            [finished], _ = ray.wait(list(running))
            shard, worker = running.pop(finished)
            try:
                results = pickle.loads(ray.get(finished))
            except ray.exceptions.RayActorError:
                raise LatentcodeError(
                    f"A worker died {_MAX_RETRIES + 1} times on the same rows, most likely for lack of memory. "
                    "Finished rows are saved; run this again with fewer --workers."
                ) from None
            if isinstance(results, LatentcodeError):
                raise results
            idle.append(worker)
            yield from ((shard[index], result) for index, result in results)

    def _start_workers(self) -> list[Any]:
        disable_address_discovery()
        options: dict[str, Any] = {"address": self._address}
        if self._address is None:
            os.environ["RAY_AUTH_MODE"] = "token"  # denies access to the machine's other users
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
            options = {"address": "local", "include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
            options["num_cpus"] = max(count_usable_cores(), self._worker_count or 0)
        import ray

        if not ray.is_initialized():
            if self._address is None and ray._private.ray_constants.ENABLE_RAY_CLUSTER:
                raise InputError(
                    "Ray was imported too early to be bound to loopback. Start it yourself, and give its address."
                )
            try:
                with disable_ray_telemetry():
                    ray.init(**options, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                cause = str(error).partition("\n")[0]
                raise InputError(
                    f"Ray could not be reached ({cause}). Check --ray, and that its head is running."
                ) from None
            self._stack.callback(ray.shutdown)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        workers: list[Any] = [
            ray.remote(_Worker).options(**resources, max_restarts=-1, max_task_retries=_MAX_RETRIES).remote()
            for resources in _allocate_resources(nodes, self._worker_count)
        ]
        for worker in workers:
            self._stack.callback(ray.kill, worker)
        # A worker whose cores another job holds never starts, and would block any shard assigned to it.
        pings = {worker.ping.remote(): worker for worker in workers}
        ready = ray.wait(list(pings), num_returns=len(pings), timeout=_START_TIMEOUT_SECONDS)[0] if pings else []
        if not ready:
            raise InputError("No worker could start on that Ray cluster. Check that it has idle nodes.")
        log.info("Running on %d of %d workers.", len(ready), len(workers))
        return [pings[ping] for ping in ready]


class _Worker:
    def ping(self) -> None:
        pass

    def run_shard(self, payload: bytes) -> bytes:
        try:
            compute_batch, rows = pickle.loads(payload)
            return pickle.dumps(list(compute_batch(rows)))
        except LatentcodeError as error:
            return pickle.dumps(error)


def _allocate_resources(nodes: list[dict[str, float]], worker_count: int | None) -> Iterator[dict[str, Any]]:
    """Yield each worker's CPUs and GPUs. By default there is one worker per GPU or, without GPUs, one per node."""
    nodes = [node for node in nodes if node.get("GPU")] or [node for node in nodes if node.get("CPU")]
    counts = [0 if worker_count else int(node.get("GPU", 1)) for node in nodes]
    for _ in range(worker_count if worker_count and nodes else 0):
        capacities = [node.get("GPU", node["CPU"]) / (count + 1) for node, count in zip(nodes, counts, strict=True)]
        counts[capacities.index(max(capacities))] += 1

    for node, count in zip(nodes, counts, strict=True):
        for _ in range(count):
            cpus, gpus = (_divide_resource(node.get(name, 0), count) for name in ("CPU", "GPU"))
            yield {"num_cpus": cpus, "num_gpus": gpus}


def _divide_resource(amount: float, worker_count: int) -> float:
    """Return one worker's part of `amount`. Ray allocates whole devices, or a fraction of a single one."""
    return amount // worker_count or (amount and 1000 // -(-worker_count // amount) / 1000)


def _split_into_shards(groups: list[Hashable], worker_count: int) -> list[list[int]]:
    """Return lists of row indices, last shard first. Rows with equal `groups` are in the same shard."""
    indices_by_group: dict[Hashable, list[int]] = {}
    for index, group in enumerate(groups):
        indices_by_group.setdefault(group, []).append(index)
    size, shards = min(_MAX_SHARD_ROWS, len(groups) / (_SHARDS_PER_WORKER * worker_count)), [list[int]()]
    for indices in indices_by_group.values():
        if len(shards[-1]) >= size:
            shards.append([])
        shards[-1] += indices
    return shards[::-1]
