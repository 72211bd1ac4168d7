"""A tiled job with its Dask tasks, their predicted time and their peak memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cached_property

from lambdapack.plan import gpu, memory
from lambdapack.plan.dataflow.model import DataflowModel, create_model
from lambdapack.plan.fused_task import FusedTask
from lambdapack.plan.fusion import fuse_in_batches
from lambdapack.plan.job import CompletedWork, StorageTier
from lambdapack.plan.simulation import predict_seconds
from lambdapack.plan.tiled_job import BATCH_CALLS, TiledJob

#: Up to this many kernel calls, computing the exact peak memory is as cheap as estimating it.
MAX_EXACT_PEAK_CALLS = 300
#: The fraction of a job's time that optional planning may take.
MAX_PLANNING_FRACTION = 0.02


class Plan(TiledJob):
    def iter_batches(self, progress: CompletedWork | None = None) -> Iterator[list[FusedTask]]:
        """Yield the tasks that `progress` leaves to do, in topological order, with priorities."""
        if progress is None and self.call_count <= BATCH_CALLS:
            return iter(self._cached_batches)
        return fuse_in_batches(self, self.task_bytes, progress or CompletedWork())

    def iter_tasks(self) -> Iterator[FusedTask]:
        return itertools.chain.from_iterable(self.iter_batches())

    @cached_property
    def _cached_batches(self) -> list[list[FusedTask]]:
        return list(fuse_in_batches(self, self.task_bytes, CompletedWork()))

    @cached_property
    def dataflow(self) -> DataflowModel:
        """The placement and the predictions of a plan that `is_dataflow`."""
        self.validate_program()
        return create_model(self)

    @cached_property
    def seconds(self) -> float:
        """The predicted time. This creates every fused task."""
        if self.is_dataflow:
            return self.dataflow.seconds
        return predict_seconds(self, list(self.iter_tasks()), self.machine)

    @cached_property
    def task_bytes(self) -> float:
        """The memory budget of one task, which is infinite unless the plan is out-of-core."""
        if not self.is_out_of_core:
            return math.inf
        host_bytes = memory.get_out_of_core_budget(self.machine) / self.machine.threads
        return min(host_bytes, gpu.get_task_budget(self)) if self.streamed else host_bytes

    @cached_property
    def peak_bytes(self) -> float:
        """The peak memory of tiles on one worker."""
        if self.is_dataflow:
            return self.dataflow.peak_bytes
        if self.tier is StorageTier.DISK:
            if self.call_count > BATCH_CALLS:
                return self.machine.threads * max(self.call_bytes, self.task_bytes)
            task_peaks = map(memory.compute_task_peak_bytes, self.iter_tasks())
            return self.machine.threads * max(task_peaks, default=0)
        if self.call_count <= BATCH_CALLS:
            return memory.simulate_peak_bytes(self, list(self.iter_tasks()))
        bound = memory.compute_upper_bound_bytes(self)
        # Short-lived pages make the bound far too high. A long job can afford a better estimate.
        is_cheap = (
            self.planning_seconds
            < MAX_PLANNING_FRACTION * self.work / self.machine.total_thread_count
        )
        if is_cheap and bound > memory.get_memory_budget(self.machine, bound):
            return min(bound, memory.estimate_batched_peak_bytes(self, self.iter_tasks()))
        return bound

    @cached_property
    def device_bytes(self) -> float:
        """The peak memory that the run adds to one GPU, excluding evictable tiles."""
        return self.device_tile_bytes + gpu.count_running_tasks(self) * self.workspace_bytes

    @cached_property
    def device_tile_bytes(self) -> float:
        """The part of `device_bytes` that is not optional workspace."""
        if self.tier is StorageTier.DEVICE:
            return gpu.compute_resident_bytes(self, self.peak_bytes)
        return gpu.compute_streamed_bytes(self, self.task_bytes) if self.streamed else 0

    @cached_property
    def workspace_bytes(self) -> float:
        """The device memory that each running kernel call may use for emulated products."""
        return gpu.compute_workspace_bytes(self, self.device_tile_bytes)

    def fits_in_memory(self) -> bool:
        if self.call_bytes > self.task_bytes:
            return False
        if self.tier is StorageTier.DISK:
            return True
        machine = self.machine
        if self.tier is StorageTier.DEVICE:
            capacity = machine.device_memory or 0
            # The first test often decides without creating any task.
            if (
                self.min_result_bytes / machine.workers > capacity
                or self.device_tile_bytes > capacity
            ):
                return False
            if self.job.has_gpu_results and not machine.cluster:
                return True  # No tile is on the host.
        safe_bytes = memory.PEAK_SAFETY_FACTOR * memory.compute_upper_bound_bytes(self)
        budget_bytes = memory.get_memory_budget(machine, safe_bytes)
        if safe_bytes <= budget_bytes:
            return True
        min_bytes: float = memory.count_input_bytes(self)
        if self.is_dataflow:
            min_bytes = (min_bytes + self.min_result_bytes) / machine.workers
            return min_bytes <= budget_bytes and self.dataflow.required_bytes <= budget_bytes
        if self.call_count > MAX_EXACT_PEAK_CALLS:
            min_bytes += self.min_result_bytes
        return (
            memory.get_worker_fraction(self) * min_bytes <= budget_bytes
            and self.peak_bytes <= budget_bytes
        )
