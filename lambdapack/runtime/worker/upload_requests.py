"""The workers' and the scheduler's side of `runtime.uploads`."""

from __future__ import annotations

import asyncio
import weakref
from contextlib import suppress
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin, Worker, get_worker
from distributed.worker_state_machine import SecedeEvent

from lambdapack.errors import ClusterError

TOPIC = "lambdapack-uploads"
#: Unanswered requests are repeated at this interval, which also detects that a client is gone.
RETRY_SECONDS = 2

#: Each worker's pending requests, by client ID.
_inboxes: weakref.WeakKeyDictionary[Worker, dict[str, _Inbox]] = weakref.WeakKeyDictionary()


async def receive_block(client_id: str, block_id: int, key: Key) -> Any:
    """The Dask task `key`, whose value is a block that a client holds."""
    worker = get_worker()
    # Waiting occupies none of the worker's threads. `secede` does this only for a synchronous task.
    worker.handle_stimulus(SecedeEvent(key=key, compute_duration=0, stimulus_id=f"upload-{key}"))
    if worker not in _inboxes:
        inboxes = _inboxes[worker] = {}

        def deliver_block(client_id: str, block_id: int, block: Any) -> None:
            if inbox := inboxes.get(client_id):
                inbox.resolve_request(block_id, block)

        worker.handlers["lambdapack_deliver_block"] = deliver_block
    if client_id not in _inboxes[worker]:
        _inboxes[worker][client_id] = _Inbox(worker, client_id)
    if (block := await _inboxes[worker][client_id].request_block(block_id)) is None:
        raise ClusterError(
            f"cannot load block {key} of a NumPy input: {client_id}, which made the call, has "
            "disconnected or released it. Repeat the call, and pass the input as a path or save "
            "the result with out= if it must outlive its client"
        )
    return block


class _Inbox:
    """One worker's requests to one client. It exists while any is unanswered."""

    def __init__(self, worker: Worker, client_id: str) -> None:
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._unsent: list[int] = []
        self._has_changed = asyncio.Event()
        self._sender = asyncio.create_task(self._send_requests(worker, client_id))

    def request_block(self, block_id: int) -> asyncio.Future[Any]:
        """Return a future of the block, or of None if it is not available."""
        future = self._pending[block_id] = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda _: self._remove_request(block_id))
        self._unsent.append(block_id)
        self._has_changed.set()
        return future

    def resolve_request(self, block_id: int, block: Any) -> None:
        if (future := self._pending.get(block_id)) and not future.done():
            future.set_result(block)

    def _remove_request(self, block_id: int) -> None:
        self._pending.pop(block_id, None)
        self._has_changed.set()

    async def _send_requests(self, worker: Worker, client_id: str) -> None:
        try:
            while self._pending:
                block_ids, self._unsent = self._unsent, []
                self._has_changed.clear()
                with suppress(OSError):
                    if block_ids and not await worker.scheduler.lambdapack_request_blocks(
                        client_id=client_id, address=worker.address, block_ids=block_ids
                    ):
                        return
                try:
                    await asyncio.wait_for(self._has_changed.wait(), RETRY_SECONDS)
                except TimeoutError:
                    self._unsent = list(self._pending)
        finally:
            del _inboxes[worker][client_id]
            for block_id in self._pending:
                self.resolve_request(block_id, None)


class UploadPlugin(SchedulerPlugin):
    """Forwards requests to clients, and tells them which blocks can never be requested again."""

    name = TOPIC
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        scheduler.handlers["lambdapack_request_blocks"] = self._request_blocks
        scheduler.handlers["lambdapack_relay_block"] = self._relay_block

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish == "forgotten":
            task: Any = self._scheduler.tasks[key].run_spec
            if getattr(task, "func", None) is receive_block:
                client_id, block_id, _ = task.args
                self._send_event(client_id, {"forgotten": block_id})

    def _request_blocks(self, client_id: str, address: str, block_ids: list[int]) -> bool:
        """Return whether the client is connected."""
        if worker := self._scheduler.workers.get(address):
            request = {"address": address, "server_id": worker.server_id, "block_ids": block_ids}
            self._send_event(client_id, request)
        return client_id in self._scheduler.clients

    async def _relay_block(self, address: str, message: dict[str, Any]) -> None:
        """Forward a block, which stays serialized, for a client that cannot reach the worker."""
        if address in self._scheduler.workers:
            with suppress(OSError):
                await self._scheduler.rpc(address).lambdapack_deliver_block(**message)

    def _send_event(self, client_id: str, event: dict[str, Any]) -> None:
        # `log_event` would store the event, and send it to every client.
        self._scheduler.client_send(client_id, {"op": "event", "topic": TOPIC, "event": event})
