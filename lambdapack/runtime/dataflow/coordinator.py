"""A scheduler plugin that starts, stops and finishes the ranks of each run together.

It knows nothing of the program. Dask itself reruns the task of a lost rank, with its inputs, and an
epoch starts when every rank has joined.
"""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin

from lambdapack.runtime.dataflow.job import get_barrier_key, get_rank_key
from lambdapack.runtime.worker.input_checksums import add_checksums

#: The name of the messages between the coordinator and the ranks.
CONTROL_OPERATION = "lambdapack-dataflow"


@dataclass(eq=False)
class _Run:
    run_id: str
    rank_keys: dict[int, Key]
    phase: Literal["joining", "running", "finished"] = "joining"
    epoch: int = 0
    #: For each rank that has joined this epoch or the next, its worker and its pickled report.
    members: dict[int, tuple[str, bytes]] = field(default_factory=dict)
    has_state: bool = False
    completed_ranks: set[int] = field(default_factory=set)
    #: Every rank and worker that may hold values of the run.
    holders: set[tuple[int, str]] = field(default_factory=set)
    call_counts: dict[int, int] = field(default_factory=dict)
    is_review_pending: bool = False


class Coordinator(SchedulerPlugin):
    name = CONTROL_OPERATION
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._runs: dict[str, _Run] = {}
        self._runs_by_key: dict[Key, _Run] = {}
        scheduler.stream_handlers[CONTROL_OPERATION] = self._handle_control
        scheduler.handlers["lambdapack_progress"] = self._count_completed_calls

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if run := self._runs_by_key.get(key):
            self._schedule_review(run)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        for run in self._runs.values():
            for rank in list(run.members):
                self._remove_member(run, rank, worker)

    def restart(self, scheduler: Scheduler) -> None:
        self._runs.clear()
        self._runs_by_key.clear()

    def _count_completed_calls(self, run_id: str) -> int:
        return sum(self._runs[run_id].call_counts.values()) if run_id in self._runs else 0

    def _handle_control(
        self, worker: str, event: str, run_id: str, rank: int, **fields: Any
    ) -> None:
        if worker not in self._scheduler.workers:
            return
        if event == "join":
            self._add_member(worker, run_id, rank, **fields)
        elif not (run := self._runs.get(run_id)):
            return
        elif event == "leave":
            self._remove_member(run, rank, worker)
        elif event == "progress":
            run.call_counts[rank] = fields["count"]
        elif event == "checksums" and (task := self._scheduler.tasks.get(run.rank_keys[rank])):
            add_checksums(task, fields["checksums"])
        elif event == "recompute" and run.phase == "finished":
            self._stop_epoch(run)
        elif run.phase == "running" and fields.get("epoch") == run.epoch:
            if event == "interrupt":
                self._stop_epoch(run)
            elif event == "complete":
                self._complete_rank(run, rank)

    def _add_member(
        self,
        worker: str,
        run_id: str,
        rank: int,
        name: str,
        ranks: list[int],
        report: bytes,
        has_state: bool,
    ) -> None:
        if not (run := self._runs.get(run_id)):
            keys: dict[int, Key] = {r: get_rank_key(name, run_id, r) for r in ranks}
            run = self._runs[run_id] = _Run(run_id, keys)
            self._runs_by_key |= dict.fromkeys([*keys.values(), get_barrier_key(run_id)], run)
        task = self._scheduler.tasks.get(run.rank_keys[rank])
        self._schedule_review(run)
        # Dask may have given the task to another worker since it started on this one.
        if not (task and task.processing_on and task.processing_on.address == worker):
            self._send_control(run, rank, worker, "drop")
            return
        if run.phase != "joining":
            self._stop_epoch(run)
        if rank in run.members and (previous := run.members[rank][0]) != worker:
            self._send_control(run, rank, previous, "drop")
        run.members[rank] = worker, report
        run.holders.add((rank, worker))
        run.has_state |= has_state
        if len(run.members) == len(run.rank_keys):
            run.phase, run.epoch = "running", run.epoch + 1
            addresses, reports = zip(*map(run.members.__getitem__, run.rank_keys))
            reports = reports if run.has_state else ()
            self._notify_members(
                run, "start", epoch=run.epoch, addresses=addresses, reports=reports
            )

    def _remove_member(self, run: _Run, rank: int, worker: str) -> None:
        if rank in run.members and run.members[rank][0] == worker and run.phase != "finished":
            del run.members[rank]
            if run.phase == "running":
                self._stop_epoch(run)

    def _complete_rank(self, run: _Run, rank: int) -> None:
        run.completed_ranks.add(rank)
        if len(run.completed_ranks) == len(run.rank_keys):
            run.phase = "finished"
            self._notify_members(run, "finish")

    def _stop_epoch(self, run: _Run) -> None:
        if run.phase == "running":
            self._notify_members(run, "stop")
        run.phase, run.members, run.completed_ranks, run.call_counts = "joining", {}, set(), {}
        self._schedule_review(run)

    def _notify_members(self, run: _Run, event: str, **fields: Any) -> None:
        for rank, (worker, _) in run.members.items():
            self._send_control(run, rank, worker, event, **fields)

    def _send_control(self, run: _Run, rank: int, worker: str, event: str, **fields: Any) -> None:
        if worker in self._scheduler.workers:
            message = {"op": CONTROL_OPERATION, "event": event, "run_id": run.run_id, "rank": rank}
            self._scheduler.worker_send(worker, message | fields)

    def _schedule_review(self, run: _Run) -> None:
        """A task that Dask reruns passes through "released", so states are read afterwards."""
        if not run.is_review_pending:
            run.is_review_pending = True
            asyncio.get_running_loop().call_soon(self._review_tasks, run)

    def _review_tasks(self, run: _Run) -> None:
        """Rerun the finished tasks of an unfinished run, and drop a run that nothing needs."""
        scheduler, run.is_review_pending = self._scheduler, False
        if self._runs.get(run.run_id) is not run:
            return
        keys: list[Key] = [get_barrier_key(run.run_id)]
        keys += run.rank_keys.values() if run.phase != "finished" else ()
        states = {k: scheduler.tasks[k].state if k in scheduler.tasks else "released" for k in keys}
        is_needed = states[keys[0]] != "released"
        finished = [key for key, state in states.items() if state == "memory"]
        if is_needed and finished and run.phase == "joining":
            stimulus_id = f"{CONTROL_OPERATION}-{time.time()}"
            scheduler.transitions(dict.fromkeys(finished, "released"), stimulus_id)
            scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)
        elif "released" in states.values():
            del self._runs[run.run_id]
            for key in [keys[0], *run.rank_keys.values()]:
                del self._runs_by_key[key]
            for rank, worker in run.holders:
                self._send_control(run, rank, worker, "drop")
