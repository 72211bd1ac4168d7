"""The functions that the client calls on a cluster's workers."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from dask.system import CPU_COUNT
from dask.typing import Key

from lambdapack.kernels.threads import blas_threads, raise_blas_threads
from lambdapack.runtime.recording import TaskTiming
from lambdapack.runtime.serialization import unpack_value
from lambdapack.runtime.worker.task import run_task
from lambdapack.runtime.worker.task_output import TaskOutput


@dataclass(frozen=True)
class RunContext:
    """What all tasks of a run share."""

    sites: bytes  # a compressed pickle of the list of `CallSite`s
    host_threads: dict[str, int]
    #: Whether the job is one long task, which may use every core of its host.
    uses_all_cores: bool
    #: The key under which to keep timings, if the run is recorded.
    record_id: str | None


_timings: dict[str, dict[int, TaskTiming]] = {}


def limit_blas_threads(worker: Any, host_threads: dict[str, int]) -> AbstractContextManager[None]:
    """Share the host's cores among the threads of all its workers."""
    thread_count = max(worker.state.nthreads, host_threads.get(worker.ip, 1))
    return blas_threads(max(1, CPU_COUNT // thread_count))


def run_packed_task(context: bytes, spec: bytes, keys: list[Key], *dependencies: Any) -> TaskOutput:
    from distributed import get_worker

    worker, run = get_worker(), unpack_value(context)
    try:
        with (
            limit_blas_threads(worker, run.host_threads),
            raise_blas_threads(CPU_COUNT if run.uses_all_cores else 1),
        ):
            task, timing = unpack_value(spec), TaskTiming(worker.address)
            output = run_task(unpack_value(run.sites), task, dict(zip(keys, dependencies)), timing)
    except ImportError as error:
        error.add_note(f"on worker {worker.address}")
        raise
    if run.record_id:
        _timings.setdefault(run.record_id, {})[task.number] = timing
    return output


def pop_timings(record_id: str) -> dict[int, TaskTiming]:
    return _timings.pop(record_id, {})


def find_missing_paths(paths: list[str]) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]
