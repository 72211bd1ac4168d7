"""Applies the planner's cost model to a plan, with given or measured rates."""

from __future__ import annotations

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from lambdapack.plan import FusedTask, Machine, Plan, StorageTier
from lambdapack.plan.simulation import (
    predict_seconds,
    predict_task_overhead,
    simulate_list_scheduling,
)
from lambdapack.report.calls import ListedCall, compute_finish_times
from lambdapack.report.rates import Rates
from lambdapack.report.scaling import GraphMetrics, SpeedupModel
from lambdapack.report.traffic import estimate_network_bytes, iter_transfers

if TYPE_CHECKING:
    from distributed import Client

#: More workers do not help once the time is within this factor of that on unlimited workers.
CRITICAL_PATH_TOLERANCE = 1.1
PROFILE_BINS = 200


class Prediction(ABC):
    """What is predicted in the same way for every executor. Rates are measured on first use."""

    def __init__(self, plan: Plan, rates: Rates, client: Client | None) -> None:
        self._plan, self._rates, self._client = plan, rates, client

    @property
    @abstractmethod
    def work(self) -> float:
        """The total seconds for which threads are busy."""

    @property
    @abstractmethod
    def critical_seconds(self) -> float:
        """The time of the critical path, on these tiles."""

    @abstractmethod
    def seconds_on(self, workers: float) -> float:
        """Return the time on `workers` workers, with the same tiles and the same traffic."""

    @cached_property
    def machine(self) -> Machine:
        """The plan's machine, with the given or measured rates."""
        tile_size = max(map(min, self._plan.tiles), default=0)
        return self._rates.calibrate_machine(self._plan.machine, tile_size, self._client)

    @property
    def is_scaled(self) -> bool:
        return self._metrics.is_scaled

    @cached_property
    def flops(self) -> float:
        return sum(self._metrics.flops)

    @cached_property
    def seconds(self) -> float:
        return self.seconds_on(self.machine.workers)

    @property
    def peak_bytes(self) -> float:
        return self._plan.peak_bytes

    @cached_property
    def network_bytes(self) -> float:
        read_bytes = self._metrics.sum_by_statement(lambda call: call.read_bytes)
        return estimate_network_bytes(self._plan, read_bytes)

    @property
    def store_bytes(self) -> float:
        return 0.0

    @cached_property
    def timeline(self) -> list[tuple[float, FusedTask, int]]:
        """The finish time and the thread of each simulated task."""
        return []

    @cached_property
    def useful_workers(self) -> int:
        """The worker count past which more workers save under a tenth of the time."""
        target = CRITICAL_PATH_TOLERANCE * self.seconds_on(math.inf)
        worker_counts = range(1, self._plan.call_count + 1)
        return 1 + bisect.bisect(worker_counts, False, key=lambda n: self.seconds_on(n) <= target)

    @cached_property
    def profile(self) -> list[float]:
        """The number of concurrent kernel calls in each equal interval of `critical_seconds`."""
        parallelism = self.work / self.critical_seconds if self.critical_seconds else 1.0
        scale = parallelism / self._speed_up.parallelism
        return [scale * count for count in self._speed_up.compute_profile(PROFILE_BINS)]

    @cached_property
    def _metrics(self) -> GraphMetrics:
        return GraphMetrics(self._plan.dependences, self.machine)

    @cached_property
    def _speed_up(self) -> SpeedupModel:
        return SpeedupModel(self._metrics.calls)

    @cached_property
    def _kernel_seconds(self) -> float:
        return sum(self._metrics.sum_by_statement(lambda call: call.cost.seconds))

    def _compute_span(self, get_seconds: Callable[[ListedCall], float]) -> float:
        """Return the longest sum of `get_seconds` along a chain of kernel calls."""

        def metric(calls: list[ListedCall]) -> float:
            parents, seconds = [call.parents for call in calls], list(map(get_seconds, calls))
            return max(compute_finish_times(parents, seconds), default=0.0)

        return self._metrics.evaluate_metric(metric)


class FusedPrediction(Prediction):
    """Simulates each task of a small plan, and extrapolates a large one from small grids."""

    @cached_property
    def seconds(self) -> float:
        if self.is_scaled:
            return super().seconds
        return predict_seconds(self._plan, self._timed_tasks, self.machine)

    @cached_property
    def work(self) -> float:
        """The total seconds of all tasks, including copies and transfers."""
        plan, machine = self._plan, self.machine
        if not self.is_scaled:
            return sum(task.seconds for task in self._timed_tasks)
        overhead = sum(predict_task_overhead(plan, task, machine) for task in self._tasks)
        message_count = self.network_bytes / (max(map(math.prod, plan.tiles)) * plan.costs.itemsize)
        transfer_seconds = machine.predict_transfer_seconds(self.network_bytes, message_count)
        return self._kernel_seconds + self._scale_factor * overhead + transfer_seconds

    @cached_property
    def critical_seconds(self) -> float:
        span = self._compute_span(lambda call: call.cost.seconds)
        return span * self.work / (self._kernel_seconds or 1)

    @cached_property
    def network_bytes(self) -> float:
        plan = self._plan
        if not self.is_scaled or plan.tier is StorageTier.DISK or plan.machine.workers == 1:
            return sum(map(sum, iter_transfers(plan, self._tasks)))
        return super().network_bytes

    @property
    def store_bytes(self) -> float:
        tasks = self._tasks if self._plan.tier is StorageTier.DISK else ()
        return self._scale_factor * sum(task.store_bytes for task in tasks)

    def seconds_on(self, workers: float) -> float:
        thread_count = workers * self.machine.threads
        return self._speed_up.predict_seconds(self.work, self.critical_seconds, thread_count)

    @cached_property
    def timeline(self) -> list[tuple[float, FusedTask, int]]:
        tasks = [] if self.is_scaled else self._timed_tasks
        return list(simulate_list_scheduling(tasks, self.machine.total_thread_count))

    @cached_property
    def _tasks(self) -> list[FusedTask]:
        """The tasks of the plan, or of its model on a proportionally smaller machine."""
        plan = self._plan
        if self.is_scaled:
            fraction = math.sqrt(len(self._metrics.calls) / plan.call_count)
            workers = math.ceil(plan.machine.workers * fraction)
            job = replace(plan.job, machine=replace(plan.machine, workers=workers))
            plan = Plan(job, plan.program, self._metrics.model.environment, plan.tier)
        return list(plan.iter_tasks())

    @cached_property
    def _timed_tasks(self) -> list[FusedTask]:
        """The tasks with their times on `machine`. A thread waits for its task's transfers."""
        plan, machine, tasks = self._plan, self.machine, []
        call_seconds = {(c.statement, c.values): c.cost.seconds for c in self._metrics.calls}
        for task, sizes in zip(self._tasks, iter_transfers(plan, self._tasks)):
            seconds = sum(call_seconds[o.statement, o.values] for o in task.operations)
            seconds += predict_task_overhead(plan, task, machine)
            seconds += machine.predict_transfer_seconds(sum(sizes), len(sizes))
            tasks.append(replace(task, seconds=seconds))
        return tasks

    @property
    def _scale_factor(self) -> float:
        """The ratio of the plan's work to that of the simulated graph."""
        simulated_seconds = sum(call.cost.seconds for call in self._metrics.calls)
        return self._kernel_seconds / simulated_seconds if self.is_scaled else 1.0
