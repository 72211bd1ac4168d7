"""Sends requests and values between ranks, by priority, over the workers' own connections."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distributed import Worker
from distributed.protocol.serialize import ToPickle

from lambdapack.analysis import Version
from lambdapack.runtime.dataflow.job import SharedJob
from lambdapack.runtime.dataflow.recovery import Epoch
from lambdapack.runtime.dataflow.values import Subscriber, Value
from lambdapack.runtime.recording import Transfer
from lambdapack.runtime.worker.loaders import DependencyValues, TileLoader
from lambdapack.runtime.worker.task_output import TaskOutput

#: Enough messages to fill a link. More would wait in the socket buffers, which ignore priorities.
MAX_MESSAGES_IN_FLIGHT = 3


@dataclass
class Message:
    source: int
    #: Versions that the source needs, with their priorities.
    requests: list[tuple[Version, tuple]] = field(default_factory=list)
    #: For each value in `payload`, its version and the ranks to which the receiver forwards it.
    routes: list[tuple[Version, list[Subscriber]]] = field(default_factory=list)
    payload: TaskOutput = field(default_factory=TaskOutput)

    def __sizeof__(self) -> int:
        """Dask serializes a large message outside its event loop."""
        return self.payload.__sizeof__()


class _Delivery(NamedTuple):
    priority: tuple
    sequence: int
    version: Version
    forwarded: list[Subscriber]
    byte_count: int
    data: Any
    loader: TileLoader | None  # if there is no data


class Transport:
    """Any thread may queue a message. The worker's event loop sends them."""

    def __init__(
        self,
        worker: Worker,
        job: SharedJob,
        epoch: Epoch,
        rank: int,
        dependencies: DependencyValues,
        before_delivery: Callable[[], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._worker, self._job, self.epoch, self._rank = worker, job, epoch, rank
        self._dependencies = dependencies
        self._before_delivery, self._on_error = before_delivery, on_error
        self._lock, self._sequence = threading.Lock(), itertools.count()
        self._is_scheduled = self._is_closed = False
        self.transfers: list[Transfer] = []
        self._input_queue: list[tuple[tuple, int, Value]] = []
        self._requested_input_bytes = 0
        # By destination:
        self._requests: dict[int, list[tuple[Version, tuple]]] = defaultdict(list)
        self._deliveries: dict[int, list[_Delivery]] = defaultdict(list)
        self._requesting: dict[int, asyncio.Task] = {}
        self._delivering: dict[int, asyncio.Task] = {}

    def send_request(self, rank: int, version: Version, priority: tuple) -> None:
        with self._lock:
            self._requests[rank].append((version, priority))
            self._schedule_sends()

    def request_input(self, value: Value, priority: tuple) -> None:
        """All input tiles exist at the start, so those not yet needed could fill the link."""
        with self._lock:
            heapq.heappush(self._input_queue, (priority, next(self._sequence), value))
            self._schedule_sends()

    def acknowledge_input(self, byte_count: int) -> None:
        with self._lock:
            self._requested_input_bytes -= byte_count
            if self._input_queue:
                self._schedule_sends()

    def broadcast_value(self, value: Value, subscribers: list[Subscriber], is_source: bool) -> None:
        """Send `value` down a binomial tree of `subscribers`, which are in order of priority."""
        page, data = value.version[0], value.data
        byte_count = self._job.layout.get_tile_bytes(page) if value.loader else value.byte_count
        with self._lock:
            if self._is_closed:
                return
            # The owner of a panel has many values to send, so it sends each of them only once.
            step = 1 if is_source and (self._deliveries or self._delivering) else 2
            while subscribers:
                (priority, rank), forwarded = subscribers[0], subscribers[step::step]
                subscribers = subscribers[1::2] if step == 2 else []
                fields = value.version, forwarded, byte_count, data, value.loader
                delivery = _Delivery(priority, next(self._sequence), *fields)
                heapq.heappush(self._deliveries[rank], delivery)
            self._schedule_sends()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._deliveries.clear()
            self._input_queue.clear()

    def cancel_sends(self) -> None:
        """A send to a dead worker would keep the rank's memory until the connection times out."""
        for task in *self._requesting.values(), *self._delivering.values():
            task.cancel()
        self._requesting.clear()
        self._delivering.clear()

    def _schedule_sends(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self._worker.loop.add_callback(self._start_sends)

    def _start_sends(self) -> None:
        with self._lock:
            self._is_scheduled = False
            if self._is_closed:
                return
            self._request_queued_inputs()
            for rank in self._requests.keys() - self._requesting.keys():
                message = Message(self._rank, self._requests.pop(rank))
                sending = self._send_message(rank, message, [], self._requesting)
                self._requesting[rank] = asyncio.create_task(sending)
            while len(self._delivering) < MAX_MESSAGES_IN_FLIGHT and (
                ranks := self._deliveries.keys() - self._delivering.keys()
            ):
                rank = min(ranks, key=lambda rank: self._deliveries[rank][0][:2])
                batch = self._take_batch(rank)
                sending = self._send_message(rank, Message(self._rank), batch, self._delivering)
                self._delivering[rank] = asyncio.create_task(sending)

    def _request_queued_inputs(self) -> None:
        """Fill the window once it is half empty, so that requests go in batches."""
        window_bytes = self._job.input_window_bytes
        if self._requested_input_bytes > window_bytes / 2:
            return
        while self._input_queue and self._requested_input_bytes < window_bytes:
            priority, _, value = heapq.heappop(self._input_queue)
            self._requested_input_bytes += value.byte_count
            self._requests[value.source].append((value.version, priority))

    def _take_batch(self, rank: int) -> list[_Delivery]:
        queue = self._deliveries[rank]
        batch = [heapq.heappop(queue)]
        available_bytes = self._job.message_bytes - batch[0].byte_count
        while queue and queue[0].byte_count <= available_bytes:
            available_bytes -= queue[0].byte_count
            batch.append(heapq.heappop(queue))
        if not queue:
            del self._deliveries[rank]
        return batch

    async def _send_message(
        self,
        rank: int,
        message: Message,
        batch: list[_Delivery],
        in_flight: dict[int, asyncio.Task],
    ) -> None:
        try:
            if batch:
                message.routes = [(delivery.version, delivery.forwarded) for delivery in batch]
                if any(delivery.data is None for delivery in batch):
                    message.payload = await asyncio.to_thread(self._load_payload, batch)
                else:
                    message.payload = self._load_payload(batch)
                self._before_delivery()
            address, start = self.epoch.addresses[rank], time.time()
            try:
                await self._worker.rpc(address).lambdapack_deliver(
                    run_id=self._job.run_id,
                    rank=rank,
                    epoch=self.epoch.number,
                    message=ToPickle(message),
                )
            except OSError as error:
                raise PeerError(address) from error
            if batch and self._job.is_recorded:
                self.transfers.append(Transfer(address, self._worker.address, start, time.time()))
        except Exception as error:
            if not self._is_closed:
                self._on_error(error)
        else:
            del in_flight[rank]
            self._start_sends()

    def _load_payload(self, batch: list[_Delivery]) -> TaskOutput:
        values = (
            x.loader.load(self._dependencies)[0] if x.loader and x.data is None else x.data
            for x in batch
        )
        return TaskOutput(dict(enumerate(values)))


class PeerError(Exception):
    """The connection to the worker at this address has failed."""
