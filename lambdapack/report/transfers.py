"""Reads the transfers between workers, and their clock offsets, from Dask during a trace."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from lambdapack.runtime.recording import Transfer

if TYPE_CHECKING:
    from distributed import Client


class ClusterLog:
    """Follows the scheduler's task stream inside a `with` block."""

    def __init__(self, client: Client) -> None:
        self._client, self._start = client, 0.0
        self._final: tuple[dict[str, float], list[Transfer]] | None = None

    def __enter__(self) -> ClusterLog:
        self._start = time.time()
        self._client.get_task_stream(count=0)  # The scheduler keeps no stream until it is asked.
        return self

    def __exit__(self, *_: object) -> None:
        self._final = self.read_transfers()

    def read_transfers(self) -> tuple[dict[str, float], list[Transfer]]:
        """Return the offset from each worker's clock to the client's, and the transfers on that."""
        if self._final or self._client.status != "running":
            return self._final or ({}, [])
        before = time.time()
        clocks = self._client.run(_read_clock, on_error="ignore")
        after = time.time()
        # The smallest offset consistent with each reading, which is 0 where the clocks agree.
        offsets = {name: min(max(now, before), after) - now for name, (now, _) in clocks.items()}
        # The stream is on the scheduler's clock, as each worker estimates it.
        scheduler_offsets = {name: delay - offsets[name] for name, (_, delay) in clocks.items()}
        start = self._start + min(scheduler_offsets.values(), default=0)
        transfers = [
            Transfer(task["worker"], span["source"], span["start"] - shift, span["stop"] - shift)
            for task in self._client.get_task_stream(start)
            if (shift := scheduler_offsets.get(task["worker"])) is not None
            for span in task["startstops"]
            if span["action"] == "transfer"
        ]
        return offsets, transfers


def _read_clock(dask_worker: Any) -> tuple[float, float]:
    return time.time(), dask_worker.scheduler_delay
