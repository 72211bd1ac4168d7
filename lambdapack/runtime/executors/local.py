"""Runs tasks in this process: on a thread pool, or in the caller's thread if one runs at a time."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any

from dask.system import CPU_COUNT
from dask.typing import Key

from lambdapack.kernels.threads import blas_threads
from lambdapack.plan import FusedTask, Plan
from lambdapack.runtime.arrays import is_future
from lambdapack.runtime.executors.base import Executor, Submission
from lambdapack.runtime.recording import RunRecord, TaskTiming
from lambdapack.runtime.worker.task import run_task
from lambdapack.runtime.worker.task_output import WidenedTaskOutput


class LocalExecutor(Executor):
    run_id, waits_for_dependencies = "local", False

    def __init__(self, plan: Plan, record: RunRecord | None) -> None:
        self.dependencies: dict[Key, Any] = {}
        self.capacity = thread_count = 1 if plan.is_one_task else plan.machine.threads
        self._sites, self._record, self._is_cancelled = plan.sites, record, False
        self._pool = ThreadPoolExecutor(thread_count, "lambdapack") if thread_count > 1 else None
        self._running: set[Future] = set()
        self._finished: list[FusedTask] = []

    def add_dependency(self, key: Key, value: Any) -> None:
        if is_future(value):
            raise ValueError(
                f"the input chunk {key} is held by a cluster, but this call runs on threads: "
                "make that cluster's client the scheduler, or pass the input's .compute()"
            )
        self.dependencies[key] = value

    def submit_tasks(self, submissions: list[Submission]) -> None:
        for submission in submissions:
            if self._pool:
                future = self._pool.submit(copy_context().run, self._run_in_pool, submission)
                self._running.add(future)
            else:
                self._finished.append(self._run_submission(submission))

    def wait_for_tasks(self) -> list[FusedTask]:
        finished, self._finished = self._finished, []
        if self._running:
            futures, self._running = wait(self._running, return_when=FIRST_COMPLETED)
            finished += [future.result() for future in futures]
        return finished

    def release_key(self, key: Key) -> None:
        del self.dependencies[key]

    def fetch_values(self, keys: Iterable[Key]) -> dict[Key, Any]:
        return {key: self.dependencies[key] for key in keys}

    def fetch_widened_dtypes(self, keys: Iterable[Key]) -> dict[Key, dict[int, Any]]:
        outputs = self.fetch_values(keys).items()
        return {key: x.get_dtypes() for key, x in outputs if isinstance(x, WidenedTaskOutput)}

    def cancel_tasks(self) -> None:
        self._is_cancelled = True

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self.dependencies.clear()

    def _run_in_pool(self, submission: Submission) -> FusedTask:
        with blas_threads(max(1, int(CPU_COUNT // self.capacity))):
            return self._run_submission(submission)

    def _run_submission(self, submission: Submission) -> FusedTask:
        spec, timing = submission.spec, TaskTiming()
        output = run_task(self._sites, spec, self.dependencies, timing, lambda: self._is_cancelled)
        if self._record:
            self._record.timings[spec.number] = timing
        self.dependencies[submission.key] = output
        if submission.results_key != submission.key:
            self.dependencies[submission.results_key] = output.select_slots(spec.results)
        return submission.task
