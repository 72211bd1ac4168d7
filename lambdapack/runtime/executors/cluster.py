"""Runs tasks on a Dask cluster."""

from __future__ import annotations

import math
import queue
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from uuid import uuid4

from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed import Future, KilledWorker, wait

from lambdapack.kernels.tiles import to_host
from lambdapack.plan import FusedTask, Plan, StorageTier
from lambdapack.plan.placement import assign_worker, has_placement
from lambdapack.runtime.annotations import combine_priorities, get_restrictions
from lambdapack.runtime.execution_context import ExecutionContext, require_scheduler
from lambdapack.runtime.executors.base import Executor, Submission
from lambdapack.runtime.executors.worker_failures import WorkerFailures
from lambdapack.runtime.recording import RunRecord
from lambdapack.runtime.serialization import pack_value
from lambdapack.runtime.submission import submit_nodes
from lambdapack.runtime.uploads import upload_blocks
from lambdapack.runtime.worker.entry_points import RunContext, pop_timings, run_packed_task
from lambdapack.runtime.worker.task_output import TaskOutput, WidenedTaskOutput

#: While no task finishes, the connection and the workers are checked at this interval.
POLL_TIMEOUT_SECONDS = 1


class ClusterExecutor(Executor):
    capacity, waits_for_dependencies = math.inf, True

    def __init__(
        self, plan: Plan, context: ExecutionContext, sites: bytes, record: RunRecord | None
    ) -> None:
        """`sites` is the pickle of `plan.sites`."""
        assert context.client is not None
        self.dependencies: dict[Key, Any] = {}
        self.run_id = uuid4().hex
        self._client, self._schedule, self._record = context.client, plan.program.schedule, record
        is_assigned = has_placement(
            self._schedule, len(context.workers), plan.tier is StorageTier.DISK
        )
        # The plan's loose restrictions would replace the caller's.
        restrictions = get_restrictions()
        is_strict = restrictions.get("allow_other_workers") is not True
        is_restricted = restrictions and (is_strict or any(map(callable, restrictions.values())))
        self._addresses = sorted(context.workers) if is_assigned and not is_restricted else []
        uses_all_cores = plan.is_one_task and plan.work > plan.machine.task_seconds
        self._run_context = pack_value(
            RunContext(sites, context.host_threads, uses_all_cores, self.run_id if record else None)
        )
        self._unsent: dict[Key, Any] = {}
        self._owned_keys: set[Key] = set()
        self._running: dict[Key, FusedTask] = {}
        self._done_keys: queue.SimpleQueue[Key] = queue.SimpleQueue()
        self.failures = WorkerFailures(context.client, context.workers)

    def add_dependency(self, key: Key, value: Any) -> None:
        if isinstance(value, Future):
            self.dependencies[key] = value
        elif key not in self.dependencies and key not in self._unsent:
            self._unsent[key] = to_host(value)

    def submit_tasks(self, submissions: list[Submission]) -> None:
        nodes, priorities, workers = {}, {}, {}
        for submission in submissions:
            key, spec, task = submission.key, submission.spec, submission.task
            keys = spec.get_dependency_keys()
            nodes[key] = Task(
                key, run_packed_task, self._run_context, pack_value(spec), keys, *map(TaskRef, keys)
            )
            priorities[key] = task.priority
            if self._addresses:
                index = assign_worker(task.partition_key, len(self._addresses), self._schedule)
                workers[key] = self._addresses[index]
            if (results_key := submission.results_key) != key:
                nodes[results_key] = Task(
                    results_key, TaskOutput.select_slots, TaskRef(key), [*spec.results]
                )
                priorities[results_key] = 1 + task.priority
        self.submit_graph(nodes, priorities, workers)
        for submission in submissions:
            self._running[submission.results_key] = submission.task
            self._watch_key(submission.results_key)

    def submit_graph(
        self, nodes: Mapping[Key, Task], priorities: dict[Key, float], workers: dict[Key, str]
    ) -> None:
        """Submit `nodes`. Each local block that they read goes to its first reader's worker."""
        require_scheduler(self._client)
        blocks, self._unsent = self._unsent, {}
        first_readers: dict[Key, Key] = {}
        for key, node in nodes.items() if blocks else ():
            for dependency in blocks.keys() & node.dependencies:
                first_readers.setdefault(dependency, key)
        self.dependencies |= upload_blocks(
            self._client,
            blocks,
            {block: workers[key] for block, key in first_readers.items() if key in workers},
            {block: priorities[key] for block, key in first_readers.items()},
        )
        self._owned_keys.update(blocks)
        priorities = combine_priorities(priorities)
        self.dependencies |= submit_nodes(self._client, nodes, priorities, workers)
        self._owned_keys.update(nodes)

    def wait_for_tasks(self) -> list[FusedTask]:
        return list(map(self._running.pop, self._wait_for_watched_keys()))

    def wait_for_keys(self, keys: Iterable[Key], on_timeout: Callable[[], Any] = bool) -> None:
        """Wait for all of `keys`, or raise an exception of one. No fused task may be running."""
        pending = set(keys)
        for key in pending:
            self._watch_key(key)
        while pending:
            pending.difference_update(self._wait_for_watched_keys(on_timeout))

    def _wait_for_watched_keys(self, on_timeout: Callable[[], Any] = bool) -> list[Key]:
        finished: list[Key] = []
        while not finished or not self._done_keys.empty():
            try:
                key = self._done_keys.get(timeout=POLL_TIMEOUT_SECONDS)
            except queue.Empty:
                require_scheduler(self._client)
                self.failures.require_workers()
                on_timeout()
                continue
            if self._has_finished(self.dependencies[key]):
                finished.append(key)
                self.failures.record_progress()
            else:
                self._watch_key(key)
        return finished

    def release_key(self, key: Key) -> None:
        self._owned_keys.discard(key)
        self.dependencies.pop(key).release()

    def fetch_values(self, keys: Iterable[Key]) -> dict[Key, Any]:
        return self._gather_with_retries({key: self.dependencies[key] for key in keys})

    def fetch_widened_dtypes(self, keys: Iterable[Key]) -> dict[Key, dict[int, Any]]:
        futures = [self.dependencies[key] for key in keys]
        while not all(self._has_finished(future) and future.done() for future in futures):
            wait(futures)
        dtypes = {
            future.key: self._client.submit(TaskOutput.get_dtypes, future, pure=False)
            for future in futures
            if future.type is WidenedTaskOutput
        }
        return self._gather_with_retries(dtypes) if dtypes else {}

    def cancel_tasks(self) -> None:
        # Releasing cancels what has not run. `Client.cancel` fails on a graph with shared parents.
        for key in self._owned_keys:
            self.dependencies[key].release()

    def close(self) -> None:
        self.dependencies.clear()
        if self._record and self._client.status == "running":
            for timings in self._client.run(pop_timings, self.run_id, on_error="ignore").values():
                self._record.timings.update(timings)

    def _watch_key(self, key: Key) -> None:
        done_keys = self._done_keys
        self.dependencies[key].add_done_callback(lambda future: done_keys.put(future.key))

    def _has_finished(self, future: Future) -> bool:
        """Raise the task's exception. A lost result counts as finished: Dask recomputes it."""
        if future.status in ("error", "cancelled"):
            require_scheduler(self._client)  # A closing client would never answer.
            try:
                future.result()
            except KilledWorker as error:
                self._retry_futures([future], error)
        return bool(future.status in ("finished", "lost"))

    def _gather_with_retries(self, futures: dict[Key, Future]) -> dict[Key, Any]:
        while True:
            try:
                return dict(self._client.gather(futures))
            except KilledWorker as error:
                self._retry_futures([f for f in futures.values() if f.status == "error"], error)

    def _retry_futures(self, futures: list[Future], error: KilledWorker) -> None:
        self.failures.record_death(error)
        self._client.retry(futures)
