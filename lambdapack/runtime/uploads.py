"""Sends blocks of NumPy arrays to the workers, so that the scheduler does not store them.

Each block is the value of a Dask task that requests it from the client. So it has lineage, and a
lost block is requested again. The client opens every connection, and listens on no port.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
import math
import threading
from collections.abc import Coroutine, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.typing import Key

from lambdapack.plan import Machine
from lambdapack.runtime.annotations import combine_priorities
from lambdapack.runtime.execution_context import get_known_machine

if TYPE_CHECKING:
    from distributed import Client, Future

#: The number of blocks in transit. More would delay those of the highest priority.
MAX_CONCURRENT_SENDS = 8
#: After this long, blocks are relayed by the scheduler until a connection to their worker succeeds.
CONNECT_TIMEOUT_SECONDS = 2

_borrowed_arrays: ContextVar[tuple[np.ndarray, ...]] = ContextVar("borrowed_arrays", default=())
_registration_lock = threading.Lock()


@contextmanager
def borrow_arrays(arrays: Iterable[Any]) -> Iterator[None]:
    """In a `with` block, upload `arrays` with no snapshot.

    They must not change while any result that is computed from them is in use on the workers.
    """
    token = _borrowed_arrays.set(tuple(a for a in arrays if isinstance(a, np.ndarray)))
    try:
        yield
    finally:
        _borrowed_arrays.reset(token)


def upload_blocks(
    client: Client,
    blocks: Mapping[Key, np.ndarray],
    workers: Mapping[Key, str] | None = None,
    priorities: Mapping[Key, float] | None = None,
) -> dict[Key, Future]:
    """Return a future of each block without waiting. The keys must be new to the scheduler.

    A block goes to the address in `workers` if possible, and higher `priorities` are sent first.
    The client keeps a copy until the scheduler forgets the key, except under `borrow_arrays`.
    """
    from dask.task_spec import DataNode, Task

    from lambdapack.runtime.submission import submit_nodes
    from lambdapack.runtime.worker.upload_requests import receive_block

    if not blocks:
        return {}
    byte_limit, borrowed = _get_graph_byte_limit(), _borrowed_arrays.get()
    ranks = {key: (priorities or {}).get(key, 0.0) for key in blocks}
    nodes: dict[Key, Any] = {}
    for key, block in blocks.items():
        if block.nbytes <= byte_limit:
            nodes[key] = DataNode(key, block.copy("K"))  # Serialization may share its memory.
        else:
            is_borrowed = any(np.may_share_memory(block, array) for array in borrowed)
            block_id = _get_sender(client).add_block(
                block if is_borrowed else block.copy("K"), ranks[key]
            )
            nodes[key] = Task(key, receive_block, client.id, block_id, key)
    # These tasks use no thread, so they start before any other of the same call.
    ranks = {key: rank + 1 for key, rank in combine_priorities(ranks).items()}
    return submit_nodes(client, nodes, ranks, workers)


def _get_graph_byte_limit() -> float:
    """Return the size up to which the graph carries a block faster than a request is answered."""
    machine = get_known_machine() or Machine(cluster=True)
    is_measured = math.isfinite(machine.network_rate)
    # A graph is pickled, stored and sent again, at about a tenth of the link's rate.
    return machine.task_overhead * (machine.network_rate if is_measured else machine.copy_rate) / 10


def _get_sender(client: Client) -> _BlockSender:
    from lambdapack.runtime.worker.upload_requests import TOPIC, UploadPlugin

    with _registration_lock:
        sender = client.extensions.get(TOPIC)
        # After a reconnection, the scheduler has forgotten every key and may lack the plugin.
        if sender is None or sender.scheduler_comm is not client.scheduler_comm:
            client.register_plugin(UploadPlugin())
            sender = client.extensions[TOPIC] = _BlockSender(client)
            client.subscribe_topic(TOPIC, sender.handle_event)
        return sender


class _BlockSender:
    """Holds a client's blocks, and answers requests for them in the client's event loop."""

    #: Shared, so that a request from before a reconnection matches no new block.
    _block_ids = itertools.count()

    def __init__(self, client: Client) -> None:
        self._client, self.scheduler_comm = client, client.scheduler_comm
        #: The priority and the values of each block, by its ID.
        self.blocks: dict[int, tuple[float, np.ndarray]] = {}
        #: The block ID and the worker's address of each request that is queued or in transit.
        self._requests: set[tuple[int, str]] = set()
        self._queue: list[tuple[float, int, str]] = []
        self._send_count = 0
        #: For each worker's address, whether a direct connection reaches it.
        self._reachability: dict[str, asyncio.Task[bool]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        # Dask has no hook for the closing of a client, which ends this task.
        assert client.loop
        client.loop.add_callback(
            client._handle_report_task.add_done_callback, lambda _: self.blocks.clear()
        )

    def add_block(self, block: np.ndarray, priority: float) -> int:
        block_id = next(self._block_ids)
        self.blocks[block_id] = priority, block
        return block_id

    def handle_event(self, event: dict[str, Any]) -> None:
        if "forgotten" in event:
            self.blocks.pop(event["forgotten"], None)
        else:
            self._start_task(self._enqueue_requests(**event))

    def _start_task(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _enqueue_requests(self, address: str, server_id: str, block_ids: list[int]) -> None:
        if address not in self._reachability:
            self._reachability[address] = self._start_task(self._is_reachable(address, server_id))
        await asyncio.wait([self._reachability[address]], timeout=CONNECT_TIMEOUT_SECONDS)
        for block_id in block_ids:
            if (block_id, address) not in self._requests:
                self._requests.add((block_id, address))
                priority, _ = self.blocks.get(block_id, (0, None))
                heapq.heappush(self._queue, (-priority, block_id, address))
        for _ in range(min(len(self._queue), MAX_CONCURRENT_SENDS - self._send_count)):
            self._send_count += 1
            self._start_task(self._send_queued_blocks())

    async def _is_reachable(self, address: str, server_id: str) -> bool:
        """On the client's network, a worker's address may be that of another server."""
        if self._client.direct_to_workers is False:
            return False
        try:
            return bool((await self._client.rpc(address).identity())["id"] == server_id)
        except Exception:
            return False

    async def _send_queued_blocks(self) -> None:
        try:
            while self._queue and self._client.status == "running":
                _, block_id, address = heapq.heappop(self._queue)
                try:
                    with suppress(OSError):  # A worker that is still alive repeats its request.
                        await self._send_block(block_id, address)
                finally:
                    self._requests.remove((block_id, address))
        finally:
            self._send_count -= 1

    async def _send_block(self, block_id: int, address: str) -> None:
        """Send the block, or None if it was forgotten, which ends a cancelled task."""
        from distributed.protocol import to_serialize

        _, block = self.blocks.get(block_id, (0, None))
        # An in-process comm passes the array itself, and Dask would make a view row-major.
        if block is not None and (address.startswith("inproc:") or not block.flags.forc):
            block = await asyncio.to_thread(block.copy, "K")
        client, reachability = self._client, self._reachability.get(address)
        message = {"client_id": client.id, "block_id": block_id, "block": to_serialize(block)}
        if not (reachability and reachability.done() and reachability.result()):
            await client.scheduler.lambdapack_relay_block(address=address, message=message)
            return
        try:
            await client.rpc(address).lambdapack_deliver_block(**message)
        except OSError:
            # Otherwise each queued block of a dead worker would wait for Dask's connect timeout.
            self._reachability.pop(address, None)
            raise
