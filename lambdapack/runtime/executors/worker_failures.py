"""Decides whether a run retries, waits or fails after its workers die."""

from __future__ import annotations

import asyncio
import functools
import time
from collections import defaultdict
from typing import Any

import dask.config
from dask.typing import Key
from dask.utils import parse_timedelta
from distributed import Client, KilledWorker, LocalCluster, Status
from distributed.deploy import Cluster

from lambdapack.errors import ClusterError
from lambdapack.runtime.annotations import WorkerInfo, get_restrictions, is_pinned
from lambdapack.runtime.execution_context import get_adaptive_size, list_workers

#: Maximum number of retries of a task that fails with `KilledWorker`, which it may not have caused.
MAX_KILLED_WORKER_RETRIES = 10
#: The same, while no other task finishes.
MAX_CONSECUTIVE_RETRIES = 3
#: How long a run waits for a new worker, if there is reason to expect none.
NO_WORKERS_TIMEOUT_SECONDS = 30


class WorkerFailures:
    def __init__(self, client: Client, workers: WorkerInfo) -> None:
        self._client, self._workers = client, workers
        # The addresses of the workers that died while running each task.
        self._deaths: dict[Key, set[str]] = defaultdict(set)
        self._consecutive_deaths: dict[Key, set[str]] = defaultdict(set)
        self._last_worker_time = time.monotonic()
        _keep_restarting_workers(client)

    def record_progress(self) -> None:
        self._consecutive_deaths.clear()
        self._last_worker_time = time.monotonic()

    def forget_deaths(self) -> None:
        """Restore the retries of tasks that keep their progress when their workers die."""
        self._deaths.clear()
        self.record_progress()

    def record_death(self, error: KilledWorker) -> None:
        """Raise `error` if its task has no retries left. Each dependent reports the same death."""
        limits = MAX_KILLED_WORKER_RETRIES, MAX_CONSECUTIVE_RETRIES
        for deaths, limit in zip((self._deaths, self._consecutive_deaths), limits):
            deaths[error.task].add(error.last_worker.address)
            if len(deaths[error.task]) > limit:
                error.add_note("A kernel of this task may crash or exceed the worker's memory.")
                raise error

    def require_workers(self) -> None:
        """Raise `ClusterError` if the run would otherwise wait indefinitely."""
        # Describing every worker of a large cluster would keep the scheduler busy.
        workers = list_workers(self._client) if get_restrictions() else self._client.nthreads()
        addresses = ", ".join(self._workers)
        if is_pinned(self._workers) and not workers.keys() & self._workers.keys():
            raise ClusterError(f"all workers that dask.annotate allows have died: {addresses}")
        is_restartable = any(worker["nanny"] for worker in self._workers.values())
        if workers or get_adaptive_size(self._client) or (is_restartable and not self._deaths):
            self._last_worker_time = time.monotonic()
        elif time.monotonic() - self._last_worker_time > NO_WORKERS_TIMEOUT_SECONDS:
            raise ClusterError(
                f"all workers have died or left ({addresses}), and none has joined for "
                f"{NO_WORKERS_TIMEOUT_SECONDS} s. A kernel may crash or exceed their memory"
            )


def _keep_restarting_workers(client: Client) -> None:
    """A `LocalCluster` closes a nanny whose worker is down `lost-worker-timeout` after any death.

    Under repeated deaths, that permanently removes workers in the middle of their restart.
    """
    for cluster in list(LocalCluster._instances):
        is_client_cluster = (
            cluster.status == Status.running
            and cluster.scheduler_address == client.scheduler.address
        )
        if is_client_cluster and isinstance(cluster, LocalCluster):
            vars(cluster)["_update_worker_status"] = functools.partial(
                _update_worker_status, cluster
            )


def _update_worker_status(cluster: LocalCluster, operation: str, message: Any) -> None:
    """Like `SpecCluster`'s method, but it removes only workers that have closed."""

    def remove_closed_workers() -> None:
        for name, worker in list(cluster.workers.items()):
            if worker.status == Status.closed:
                del cluster.workers[name]

    if operation == "remove":
        timeout = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
        asyncio.get_running_loop().call_later(timeout, remove_closed_workers)
    Cluster._update_worker_status(cluster, operation, message)
