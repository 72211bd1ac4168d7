"""Expands one rank's kernel calls from the symbolic program, and runs them as their inputs arrive.

Only the next few calls of each partition exist at a time. They find their inputs by template
matching, and request those of other ranks before they are written.
"""

from __future__ import annotations

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lambdapack.analysis import END, START, Page, StatementInstance, Version
from lambdapack.plan import Operation
from lambdapack.plan.dataflow.profile import get_position
from lambdapack.plan.fused_task import PartitionKey
from lambdapack.plan.partitions import get_call_priority
from lambdapack.runtime.dataflow.job import RankSpec, SharedJob
from lambdapack.runtime.dataflow.recovery import Cursor, Epoch
from lambdapack.runtime.dataflow.transport import Message, Transport
from lambdapack.runtime.dataflow.values import Subscriber, Value, ValueTable
from lambdapack.runtime.recording import CallRecord, TaskTiming
from lambdapack.runtime.worker.loaders import DependencyValues
from lambdapack.runtime.worker.task import ResultTypes, SlotTable, TaskSpec
from lambdapack.runtime.worker.task_output import TaskOutput

#: The calls of each partition whose inputs are requested.
EXPANDED_CALLS = 3
#: At most this many partitions are expanded before a call that is ready starts.
EXPANSION_BATCH = 32


@dataclass(slots=True, eq=False)
class _Partition:
    key: PartitionKey
    calls: Iterator[StatementInstance]
    #: The first call that is not in `expanded`.
    next_call: StatementInstance
    completed_count: int
    expanded: deque[_Call] = field(default_factory=deque)
    deadline: StatementInstance = START
    is_queued: bool = False

    @property
    def first_pending(self) -> StatementInstance:
        return self.expanded[0].instance if self.expanded else self.next_call


@dataclass(slots=True, eq=False)
class _Call:
    instance: StatementInstance
    partition: _Partition
    priority: tuple
    loop_values: tuple[int, ...]
    layout: tuple
    reads: list[Value]
    targets: list[Page]
    #: The inputs that are not here, and 1 if an earlier call of the partition is pending.
    missing_count: int


class Engine:
    """One epoch of one rank. Each compute thread calls `run_calls`."""

    def __init__(
        self,
        job: SharedJob,
        spec: RankSpec,
        epoch: Epoch,
        held: dict[Version, Any],
        transport: Transport,
        on_complete: Callable[[], None],
    ) -> None:
        """Calls `on_complete` when this rank has run its calls and holds its results."""
        self._job, self._rank, self._transport = job, spec.rank, transport
        self._on_complete = on_complete
        self.values = ValueTable(job, epoch, spec, held)
        self.records: list[CallRecord] = []
        self._condition, self._is_stopped = threading.Condition(threading.Lock()), False
        self._sequence = itertools.count()
        self._ready_queue: list[tuple[tuple, int, _Call]] = []
        self._expansion_queue: list[tuple[tuple, int, _Partition]] = []
        self._partitions = []
        for key in (key for key, rank in epoch.owners.items() if rank == spec.rank):
            first, completed_count = epoch.cursors.get(key, Cursor())
            calls = job.partitions.iter_calls(key, first)
            self._partitions.append(_Partition(key, calls, next(calls, END), completed_count))
            self._enqueue_expansion(self._partitions[-1])
        self._unfinished = {p for p in self._partitions if p.next_call is not END}
        chunks = itertools.chain(*spec.outputs)
        results = (self.values.get_value(v) for chunk in chunks for v in chunk.versions)
        self._missing_results = {value for value in results if not value.is_available}
        for value in self._missing_results:
            self._request_value(value, (END[0],))
        self._check_completion()

    @property
    def completed_count(self) -> int:
        return sum(partition.completed_count for partition in self._partitions)

    def list_cursors(self) -> dict[PartitionKey, Cursor]:
        return {p.key: Cursor(p.first_pending, p.completed_count) for p in self._partitions}

    def stop(self) -> None:
        """Let the running calls finish, and start no other."""
        with self._condition:
            self._is_stopped = True
            self._condition.notify_all()

    def set_value_limit(self, byte_count: float) -> None:
        with self._condition:
            self.values.set_limit(byte_count)
            self._condition.notify()

    def run_calls(self, dependencies: DependencyValues, address: str) -> None:
        while True:
            with self._condition:
                while not self._is_stopped and not (call := self._take_call()):
                    if self._expansion_queue and not self.values.is_full:
                        break  # Messages are received between batches.
                    self._condition.wait()
                if self._is_stopped:
                    return
                if self._ready_queue:  # Other threads may have left these calls for lack of memory.
                    self._condition.notify()
            if call:
                timing = TaskTiming(address)
                output = self._run_call(call, dependencies, timing)
                with self._condition:
                    self._finish_call(call, output, timing)
                del call, output  # An idle thread must not keep pages alive.

    def receive_message(self, message: Message) -> None:
        with self._condition:
            if self._is_stopped:
                return
            was_full = self.values.is_full
            for index, (version, subscribers) in enumerate(message.routes):
                value = self.values.get_value(version)
                value.subscribers += subscribers
                if version[1] == START:
                    self._transport.acknowledge_input(value.byte_count)
                self._publish_value(value, message.payload[index], is_owned=False)
            for version, priority in message.requests:
                value = self.values.get_value(version)
                value.subscribers.append((priority, message.source))
                if value.is_available:
                    self._serve_subscribers(value)
                    self.values.release_if_unused(value)
            if was_full and not self.values.is_full:
                self._condition.notify()

    def _take_call(self) -> _Call | None:
        if self.values.is_full:
            return self._take_earliest_call()
        for _ in range(EXPANSION_BATCH):
            if self._expansion_queue and not self.values.is_full:
                partition = heapq.heappop(self._expansion_queue)[-1]
                partition.is_queued = False
                while len(partition.expanded) < EXPANDED_CALLS and partition.next_call is not END:
                    self._expand_call(partition)
        if self._ready_queue:
            return heapq.heappop(self._ready_queue)[-1]
        return self._take_earliest_call() if self.values.is_full else None

    def _take_earliest_call(self) -> _Call | None:
        """Follow sequential order, which frees memory soonest and never waits for a later call."""
        positions = {p: get_position(p.first_pending) for p in self._unfinished}
        earliest = min(positions.values(), default=None)
        partitions = [p for p, position in positions.items() if position == earliest]
        # An iteration may read many inputs, so only its first calls request theirs.
        for partition in heapq.nsmallest(EXPANSION_BATCH, partitions, lambda p: p.first_pending):
            if not partition.expanded:
                self._expand_call(partition)
        entries = (e for e in self._ready_queue if positions[e[-1].partition] == earliest)
        if entry := min(entries, default=None):
            self._ready_queue.remove(entry)
            heapq.heapify(self._ready_queue)
        return entry[-1] if entry else None

    def _get_priority(self, partition: _Partition) -> tuple:
        """Return the priority of the partition's `next_call`."""
        call = partition.next_call
        if partition.deadline < call:
            partition.deadline = self._job.partitions.find_deadline(partition.key, call)
        schedule = self._job.schedule
        if schedule.priority == "in_order":
            return call
        return get_call_priority(call, partition.deadline, schedule.lookahead)

    def _enqueue_expansion(self, partition: _Partition) -> None:
        if partition.next_call is not END and not partition.is_queued:
            partition.is_queued = True
            entry = self._get_priority(partition), next(self._sequence), partition
            heapq.heappush(self._expansion_queue, entry)

    def _expand_call(self, partition: _Partition) -> None:
        versions, instance = self._job.versions, partition.next_call
        priority = self._get_priority(partition)
        loop_values, pages, targets, layout = versions.describe_call(instance)
        reads = [self.values.get_value((p, versions.find_last_write(p, instance))) for p in pages]
        partition.next_call = next(partition.calls, END)
        if partition.next_call is not END and all(value.version[1] == START for value in reads):
            # It waits for no other call, so it is urgent only when its successor is.
            priority = self._get_priority(partition)
        is_blocked = bool(partition.expanded)
        call = _Call(instance, partition, priority, loop_values, layout, reads, targets, is_blocked)
        partition.expanded.append(call)
        for value in reads:
            if not value.is_available:
                call.missing_count += 1
                value.waiters.append(call)
                self._request_value(value, priority)
        if not call.missing_count:
            self._enqueue_call(call)

    def _request_value(self, value: Value, priority: tuple) -> None:
        if value.source != self._rank and not value.is_requested:
            value.is_requested = True
            if value.version[1] == START:
                self.values.reserve_input(value)
                self._transport.request_input(value, priority)
            else:
                self._transport.send_request(value.source, value.version, priority)

    def _enqueue_call(self, call: _Call) -> None:
        heapq.heappush(self._ready_queue, (call.priority, next(self._sequence), call))
        self._condition.notify()

    def _unblock_calls(self, calls: Iterable[_Call]) -> None:
        for call in calls:
            call.missing_count -= 1
            if not call.missing_count:
                self._enqueue_call(call)

    def _run_call(
        self, call: _Call, dependencies: DependencyValues, timing: TaskTiming
    ) -> TaskOutput:
        """Run `call` as a task of one operation, whose first slots are its targets."""
        job, target_count = self._job, len(call.targets)
        slots: dict[Value, int] = {}
        reads = tuple([slots.setdefault(v, target_count + len(slots)) for v in call.reads])
        use_counts = [0] * (target_count + len(slots))
        for slot in reads:
            use_counts[slot] += 1
        results: ResultTypes = {
            slot: (job.layout.get_tile_shape(page), job.layout.dtypes[page[0]])
            for slot, page in enumerate(call.targets)
            if page[0] in job.returned_matrices and (page, call.instance) in job.results
        }
        writes = tuple(range(target_count))
        operation = Operation(call.instance[-1], call.loop_values, reads, writes, call.layout)
        loaders: dict[int, Any] = {slot: value for value, slot in slots.items()}
        spec = TaskSpec(0, [operation], use_counts, loaders, list(writes), results)
        return SlotTable(spec, loaders, dependencies, timing).run_operations(job.sites, bool)

    def _finish_call(self, call: _Call, output: TaskOutput, timing: TaskTiming) -> None:
        partition, values = call.partition, self.values
        if self._job.is_recorded:
            self.records.append(timing.to_call_record(call.instance, partition.key))
        for value in call.reads:
            value.local_read_count -= 1
            values.release_if_unused(value)
        # Of two writes to one page, the later takes effect.
        for page, slot in {page: slot for slot, page in enumerate(call.targets)}.items():
            self._write_version((page, call.instance), output[slot], slot in output.owned_slots)
        partition.expanded.popleft()
        partition.completed_count += 1
        self._unblock_calls(itertools.islice(partition.expanded, 1))
        self._enqueue_expansion(partition)
        if partition.first_pending is END:
            self._unfinished.remove(partition)
            self._check_completion()

    def _write_version(self, version: Version, data: Any, is_owned: bool) -> None:
        # A call that is repeated after a failure may write a version that a rank has kept.
        if version not in self._transport.epoch.holders:
            self._publish_value(self.values.get_value(version), data, is_owned)

    def _publish_value(self, value: Value, data: Any, is_owned: bool) -> None:
        self.values.store_data(value, data, is_owned)
        if value.waiters:
            self._unblock_calls(value.waiters)
            value.waiters = []
        if value.subscribers:
            self._serve_subscribers(value)
        self.values.release_if_unused(value)
        if value in self._missing_results:
            self._missing_results.remove(value)
            self._check_completion()

    def _serve_subscribers(self, value: Value) -> None:
        subscribers: list[Subscriber] = sorted(value.subscribers)
        value.subscribers = []
        value.unserved_ranks.difference_update(rank for _, rank in subscribers)
        self._transport.broadcast_value(value, subscribers, is_source=value.source == self._rank)

    def _check_completion(self) -> None:
        if not (self._unfinished or self._missing_results):
            self._on_complete()
