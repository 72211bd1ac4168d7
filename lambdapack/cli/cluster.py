"""Where a command runs: in its own process, on a cluster that it starts, or on an existing one."""

from __future__ import annotations

import importlib
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import click
import dask.config
from dask.system import CPU_COUNT
from dask.utils import format_bytes

from lambdapack.config import get_setting
from lambdapack.plan import Machine
from lambdapack.plan.memory import get_memory_budget, get_required_limit
from lambdapack.runtime import query_execution_context
from lambdapack.runtime.execution_context import guard_submission
from lambdapack.storage import gather_array

#: Threads share tiles without copying them, but more than this many contend for the GIL.
MAX_THREADS = 16
#: A job under this size takes about as long as a cluster takes to start.
SMALL_JOB_BYTES = 2**26
#: Inputs may be computed before the clock starts, if they take under this fraction of memory.
MAX_PERSISTED_FRACTION = 1 / 3


@dataclass(frozen=True)
class ClusterOptions:
    """The values of `--scheduler`, `--workers`, `--threads` and `--memory`."""

    scheduler: str | None = None
    workers: int | None = None
    threads: int | None = None
    memory: int | None = None

    def __post_init__(self) -> None:
        if self.address and ":" not in self.address:
            raise click.UsageError(f"--scheduler {self.address} is not threads or tcp://HOST:PORT")
        if self.scheduler and self.workers:
            raise click.UsageError("--workers starts a cluster, so omit --scheduler")
        if self.address and (self.threads or self.memory):
            raise click.UsageError("an existing cluster has its own --threads and --memory")

    @property
    def address(self) -> str | None:
        return None if self.scheduler == "threads" else self.scheduler

    @classmethod
    def pop_from(cls, options: dict[str, Any]) -> ClusterOptions:
        return cls(*(options.pop(field.name) for field in fields(cls)))

    @contextmanager
    def activate(self, inputs: list[Any], job_bytes: int, persist: bool) -> Iterator[list[Any]]:
        """Run the body on these resources. Yield the inputs, computed if `persist` and they fit.

        A small job gets NumPy arrays, and no cluster unless one is requested.
        """
        is_small = job_bytes < SMALL_JOB_BYTES
        if self.scheduler == "threads" or (is_small and not (self.scheduler or self.workers)):
            threads = self.threads or dask.config.get("num_workers", None)
            memory = get_setting("memory", self.memory)
            with dask.config.set({"num_workers": threads, "lambdapack.memory": memory}):
                fits = fits_in_memory(inputs, query_execution_context().machine)
                if is_small and fits:
                    inputs = [gather_array(array) for array in inputs]
                elif persist and fits:
                    inputs = list(dask.persist(*inputs))
                yield inputs
            return
        from distributed import wait

        with self.create_client() as client, guard_submission(client):
            client.run(_prepare_worker, ignore_interrupts=not self.scheduler)
            if persist and fits_in_memory(inputs, query_execution_context().machine):
                wait(inputs := list(dask.persist(*inputs)))
            yield inputs

    def create_client(self) -> Any:
        """Connect to the existing cluster, or start one on loopback."""
        from distributed import Client

        if self.scheduler:
            return Client(self.scheduler)
        if self.memory and self.memory < (minimum := get_required_limit(Machine(cluster=True), 0)):
            raise click.UsageError(
                f"a worker needs a --memory of over {format_bytes(int(minimum))}, not "
                f"{format_bytes(self.memory)}. For less, use --scheduler threads"
            )
        workers = self.workers or -(-CPU_COUNT // (self.threads or MAX_THREADS))
        return Client(
            n_workers=workers,
            threads_per_worker=self.threads or max(1, CPU_COUNT // workers),
            memory_limit=self.memory or "auto",
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            # Tasks' errors come back to the command, which reports each once.
            silence_logs=logging.CRITICAL,
        )


def _prepare_worker(ignore_interrupts: bool) -> None:
    """Import before the clock starts."""
    for module in "lambdapack.runtime.worker", "scipy.linalg":
        importlib.import_module(module)
    if ignore_interrupts:
        # A terminal sends Ctrl-C to the workers too, but the command must stop them.
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def fits_in_memory(arrays: list[Any], machine: Machine) -> bool:
    required = sum(array.nbytes for array in arrays) / MAX_PERSISTED_FRACTION
    return required <= machine.workers * get_memory_budget(machine, required)
