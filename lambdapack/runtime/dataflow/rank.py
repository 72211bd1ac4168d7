"""The Dask tasks of a run: its ranks, the barrier after them, and those that hold its results.

A result's lineage passes through the barrier to every rank and its inputs. So if one is lost
later, Dask repeats the whole run once.
"""

from __future__ import annotations

import pickle
import queue
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from dask.typing import Key
from distributed import Reschedule, Status, Worker, get_worker, secede
from distributed.protocol.serialize import ToPickle
from distributed.utils import thread_state

from lambdapack.analysis import Version
from lambdapack.errors import ClusterError
from lambdapack.kernels.threads import raise_blas_threads
from lambdapack.runtime.dataflow.coordinator import CONTROL_OPERATION
from lambdapack.runtime.dataflow.engine import Engine
from lambdapack.runtime.dataflow.job import RankSpec, SharedJob
from lambdapack.runtime.dataflow.outputs import Chunk, assemble_chunk
from lambdapack.runtime.dataflow.recovery import Cursor, Epoch, RankReport, plan_epoch
from lambdapack.runtime.dataflow.transport import Message, PeerError, Transport
from lambdapack.runtime.recording import CallRecord, Transfer
from lambdapack.runtime.serialization import unpack_value
from lambdapack.runtime.worker.entry_points import limit_blas_threads
from lambdapack.runtime.worker.input_checksums import CHECKSUMS_KEY
from lambdapack.runtime.worker.loaders import DependencyValues
from lambdapack.runtime.worker.task_output import TaskOutput, WidenedTaskOutput

#: A rank reports its progress, and checks its worker's status, at this interval.
REPORT_INTERVAL_SECONDS = 0.5
#: The ranks together send at most this many such reports a second.
MAX_REPORT_RATE = 50
#: A run fails if the scheduler still lists a worker after this many failures to reach it.
MAX_PEER_FAILURES = 5


def run_rank(job: bytes, spec: bytes, keys: list[Key], *chunks: Any) -> str:
    """Return the address of the worker that holds the rank's results."""
    worker = get_worker()
    # Ranks wait for each other, so they must not keep other tasks from the worker's threads.
    secede()
    try:
        shared_job, rank_spec = unpack_value(job), unpack_value(spec)
        ranks = _get_host(worker).ranks
        rank = ranks.setdefault((shared_job.run_id, rank_spec.rank), _Rank(worker))
        try:
            rank.run_epochs(shared_job, rank_spec, dict(zip(keys, chunks)))
        except BaseException as error:
            ranks.pop((shared_job.run_id, rank_spec.rank), None)
            # Dask keeps the traceback in a reference cycle, and with it these frames' tiles.
            traceback.clear_frames(error.__traceback__)
            rank.held_values.clear()
            _send_control(worker, "leave", shared_job.run_id, rank_spec.rank)
            raise
    except ImportError as error:
        error.add_note(f"on worker {worker.address}")
        raise
    return worker.address


def list_addresses(ranks: list[int], *addresses: str) -> dict[int, str]:
    return dict(zip(ranks, addresses))


def take_records(run_id: str, dask_worker: Worker) -> bytes:
    """Return the pickled kernel calls and transfers of each epoch so far, even of a failed run."""
    epochs = _get_host(dask_worker).records.pop(run_id, [])
    return pickle.dumps([(list(calls), list(transfers)) for calls, transfers in epochs])


async def take_output(addresses: dict[int, str], run_id: str, rank: int, index: int) -> TaskOutput:
    worker, address = get_worker(), addresses[rank]
    output: TaskOutput | None = None
    if address == worker.address:
        output = _get_host(worker).get_output(run_id, rank, index)
    elif address in await worker.scheduler.ncores():
        try:
            output = await worker.rpc(address).lambdapack_output(
                run_id=run_id, rank=rank, index=index
            )
        except OSError:
            output = None
    if output is None:
        _send_control(worker, "recompute", run_id, rank)
        raise Reschedule
    return output


def _send_control(worker: Worker, event: str, run_id: str, rank: int, **fields: Any) -> None:
    """From any thread, send to the coordinator, in order with the worker's other messages."""
    message = {"op": CONTROL_OPERATION, "event": event, "run_id": run_id, "rank": rank, **fields}
    worker.loop.add_callback(worker.batched_send, message)


class _Host:
    """Routes a worker's messages to its ranks."""

    def __init__(self, worker: Worker) -> None:
        #: By run ID and rank. A rank stays until the tasks that hold its results have run.
        self.ranks: dict[tuple[str, int], _Rank] = {}
        #: By the ID of a traced run, the lists to which its epochs append.
        self.records: dict[str, list[tuple[list[CallRecord], list[Transfer]]]] = {}
        worker.stream_handlers[CONTROL_OPERATION] = self._handle_control
        worker.handlers["lambdapack_deliver"] = self._deliver_message
        worker.handlers["lambdapack_output"] = self._send_output

    def get_output(self, run_id: str, rank: int, index: int) -> TaskOutput | None:
        state = self.ranks.get((run_id, rank))
        return state.outputs[index] if state and state.outputs else None

    def _send_output(self, run_id: str, rank: int, index: int) -> ToPickle:
        return ToPickle(self.get_output(run_id, rank, index))

    def _handle_control(self, event: str, run_id: str, rank: int, **fields: Any) -> None:
        if state := (self.ranks.pop if event == "drop" else self.ranks.get)((run_id, rank), None):
            state.events.put((event, fields))

    def _deliver_message(self, run_id: str, rank: int, epoch: int, message: Message) -> None:
        if state := self.ranks.get((run_id, rank)):
            state.receive_message(epoch, message)


_host_lock = threading.Lock()


def _get_host(worker: Worker) -> _Host:
    with _host_lock:
        if CONTROL_OPERATION not in worker.extensions:
            worker.extensions[CONTROL_OPERATION] = _Host(worker)
        return worker.extensions[CONTROL_OPERATION]


class _Rank:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        #: From the coordinator, and from this rank's threads.
        self.events: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self.outputs: list[TaskOutput] = []
        self._lock = threading.Lock()
        self._engine: Engine | None = None
        #: Messages from ranks that have started an epoch sooner than this one.
        self._early_messages: list[tuple[int, Message]] = []
        self._peer_failures: Counter[str] = Counter()
        # What the last epoch left:
        self._epoch_number = 0
        self._cursors: dict[Any, Cursor] = {}
        self.held_values: dict[Version, Any] = {}

    def receive_message(self, epoch_number: int, message: Message) -> None:
        with self._lock:
            if epoch_number > self._epoch_number:
                self._early_messages.append((epoch_number, message))
            elif epoch_number == self._epoch_number and self._engine:
                self._engine.receive_message(message)

    def run_epochs(self, job: SharedJob, spec: RankSpec, dependencies: DependencyValues) -> None:
        self.outputs, is_finished = [], False
        while not is_finished:
            report = RankReport(self._epoch_number, self._cursors, list(self.held_values))
            fields = {"name": job.name, "ranks": job.ranks, "has_state": bool(report.epoch)}
            self._send_control(job, spec, "join", report=pickle.dumps(report), **fields)
            while (event := self._wait_for_event())[0] != "start":
                pass
            start = event[1]
            addresses = dict(zip(job.ranks, start["addresses"]))
            reports = dict(zip(job.ranks, map(pickle.loads, start["reports"])))
            epoch = plan_epoch(job, start["epoch"], addresses, reports)
            is_finished = self._run_epoch(job, spec, epoch, dependencies)

    def _send_control(self, job: SharedJob, spec: RankSpec, event: str, **fields: Any) -> None:
        _send_control(self._worker, event, job.run_id, spec.rank, **fields)

    def _wait_for_event(self) -> tuple[str, Any]:
        try:
            event, details = self.events.get(timeout=REPORT_INTERVAL_SECONDS)
        except queue.Empty:
            event, details = "timeout", None
        if event == "drop" or self._worker.status in (Status.closing, Status.closed):
            raise Reschedule  # Dask runs the task again only if it is still needed.
        return event, details

    def _run_epoch(
        self, job: SharedJob, spec: RankSpec, epoch: Epoch, dependencies: DependencyValues
    ) -> bool:
        """Return whether all ranks have finished, or False if the coordinator stops the epoch."""
        worker, number = self._worker, epoch.number

        def put_error(error: BaseException) -> None:
            self.events.put(("error", (number, error)))

        send_checksums = self._create_checksum_sender(job, spec)
        transport = Transport(
            worker, job, epoch, spec.rank, dependencies, send_checksums, put_error
        )
        on_complete = partial(self.events.put, ("complete", (number,)))
        engine = Engine(job, spec, epoch, self.held_values, transport, on_complete)
        if job.is_recorded:
            epochs = _get_host(worker).records.setdefault(job.run_id, [])
            epochs.append((engine.records, transport.transfers))
        blas_count = min(job.kernel_threads, worker.state.nthreads)
        task_state = vars(thread_state).copy()

        def run_thread() -> None:
            vars(thread_state).update(task_state)  # so that kernels can call `get_worker`
            try:
                with limit_blas_threads(worker, job.host_threads), raise_blas_threads(blas_count):
                    engine.run_calls(dependencies, worker.address)
            except BaseException as error:
                put_error(error)

        with ExitStack() as cleanup:
            cleanup.callback(self._end_epoch, engine)
            self._begin_epoch(number, engine)
            for _ in range(1 if job.kernel_threads > 1 else worker.state.nthreads):
                thread = threading.Thread(target=run_thread, name="lambdapack", daemon=True)
                thread.start()
                cleanup.callback(thread.join)
            cleanup.callback(transport.close)
            cleanup.callback(engine.stop)
            report_time = 0.0
            while (event := self._wait_for_event())[0] not in ("stop", "finish"):
                if event[0] == "timeout" and time.monotonic() > report_time:
                    report_time = time.monotonic() + len(job.ranks) / MAX_REPORT_RATE
                    self._send_control(job, spec, "progress", count=engine.completed_count)
                    # Dask pauses a worker that is low on memory, but cannot spill a rank's values.
                    is_paused = worker.status == Status.paused
                    engine.set_value_limit(0 if is_paused else job.value_limit_bytes)
                elif event == ("complete", (number,)):
                    outputs = [_create_output(job, engine, c, dependencies) for c in spec.outputs]
                    self._send_control(job, spec, "complete", epoch=number)
                elif event[0] == "error" and event[1][0] == number:
                    self._raise_unless_recoverable(event[1][1])
                    self._send_control(job, spec, "interrupt", epoch=number)
        if event[0] == "finish":
            self.outputs = outputs
            # Other values could keep the worker paused, and so the output tasks from running.
            self.held_values = {v: x for v, x in self.held_values.items() if v in job.results}
        else:
            worker.loop.add_callback(transport.cancel_sends)
        return event[0] == "finish"

    def _begin_epoch(self, number: int, engine: Engine) -> None:
        with self._lock:
            messages, self._early_messages = self._early_messages, []
            self._epoch_number, self._engine, self.held_values = number, engine, {}
        for message in messages:
            self.receive_message(*message)

    def _end_epoch(self, engine: Engine) -> None:
        with self._lock:
            self._engine = None
        self._cursors, self.held_values = engine.list_cursors(), engine.values.take_held()

    def _raise_unless_recoverable(self, error: BaseException) -> None:
        if not isinstance(error, PeerError):
            raise error
        self._peer_failures[address := error.args[0]] += 1
        if self._peer_failures[address] > MAX_PEER_FAILURES:
            raise ClusterError(
                f"worker {self._worker.address} cannot send to worker {address}: {error.__cause__}"
            )

    def _create_checksum_sender(self, job: SharedJob, spec: RankSpec) -> Callable[[], None]:
        """Others keep what this rank has sent, so its successor must read the same inputs."""
        metadata = self._worker.state.tasks[self._worker.get_current_task()].metadata
        sent_count = 0

        def send_checksums() -> None:
            nonlocal sent_count
            if len(checksums := metadata.get(CHECKSUMS_KEY, ())) > sent_count:
                entries = list(checksums.items())[sent_count:]
                sent_count += len(entries)
                self._send_control(job, spec, "checksums", checksums=dict(entries))

        return send_checksums


def _create_output(
    job: SharedJob, engine: Engine, chunks: list[Chunk], dependencies: DependencyValues
) -> TaskOutput:
    values = []
    for chunk in chunks:
        tiles = list(map(engine.values.get_value, chunk.versions))
        array, views = assemble_chunk(job.layout, chunk, [x.load(dependencies)[0] for x in tiles])
        for tile, view in zip(tiles, views):
            tile.data = view  # This frees its own memory.
        values.append(array)
    number = chunks[0].page[0]
    dtype = job.layout.dtypes[number]
    is_widened = number in job.returned_matrices and any(
        np.result_type(tile.dtype, dtype) != dtype for tile in values
    )
    return (WidenedTaskOutput if is_widened else TaskOutput)(dict(enumerate(values)))
