"""Predicts a dataflow plan, whose workers run kernel calls with no fused tasks."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

from lambdapack.analysis import Dependences, find_unmet_requirement
from lambdapack.plan import Plan
from lambdapack.plan.dataflow.model import DataflowModel
from lambdapack.plan.dataflow.profile import CallProfile
from lambdapack.plan.memory import get_memory_budget
from lambdapack.report.calls import ListedCall
from lambdapack.report.grids import count_statement_calls, get_input_grid
from lambdapack.report.prediction import FusedPrediction, Prediction
from lambdapack.report.scaling import iter_smaller_grids

#: `DataflowModel` counts every kernel call, so a plan with more than this is extrapolated.
MAX_COUNTED_CALLS = 3_000_000
#: The limits of the smaller job that models such a plan's memory.
MAX_MEMORY_MODEL_CALLS, MIN_TILES_PER_WORKER = 400_000, 16


class DataflowPrediction(Prediction):
    """Evaluates the plan's own placement with the calibrated machine's rates."""

    @property
    def is_scaled(self) -> bool:
        return False

    @property
    def work(self) -> float:
        return self._model.profile.work

    @property
    def critical_seconds(self) -> float:
        return self._model.critical_seconds

    @property
    def network_bytes(self) -> float:
        return self._plan.dataflow.network_bytes

    def seconds_on(self, workers: float) -> float:
        return self._model.predict_seconds(self.machine.workers / workers)

    @cached_property
    def _model(self) -> DataflowModel:
        plan = self._plan
        # With `task_seconds` of 0, higher rates cannot turn the plan into one task.
        job = replace(plan.job, machine=replace(self.machine, task_seconds=0))
        calibrated = Plan(job, plan.program, plan.dependences.environment, plan.tier)
        return DataflowModel(calibrated, CallProfile(calibrated), plan.dataflow.owners)


class ScaledDataflowPrediction(Prediction):
    """Extrapolates from small grids, and assumes that the workers' loads are balanced."""

    @property
    def is_scaled(self) -> bool:
        return True

    @property
    def work(self) -> float:
        return self._kernel_seconds + self._plan.call_count * self.machine.expansion_seconds

    @cached_property
    def critical_seconds(self) -> float:
        def get_seconds(call: ListedCall) -> float:
            byte_count = sum(map(math.prod, call.cost.shapes)) * self._plan.costs.itemsize
            return call.cost.seconds + self.machine.predict_transfer_seconds(byte_count, 1)

        return self._compute_span(get_seconds)

    @cached_property
    def peak_bytes(self) -> float:
        """The peak on a smaller grid, in proportion to each worker's part of the inputs."""
        plan, machine, model = self._plan, self._plan.machine, self._metrics.model
        for grid in iter_smaller_grids(plan.dependences):
            if sum(count_statement_calls(grid)) > MAX_MEMORY_MODEL_CALLS:
                break
            if not find_unmet_requirement(plan.program, grid.environment):
                model = grid
        tile_count = _count_input_tiles(model)
        workers = max(2, min(machine.workers, tile_count // MIN_TILES_PER_WORKER))
        job = replace(plan.job, machine=replace(machine, workers=workers, memory=None))
        peak_bytes = Plan(job, plan.program, model.environment, plan.tier).dataflow.peak_bytes
        scale = _count_input_tiles(plan.dependences) / machine.workers / (tile_count / workers)
        return min(scale * peak_bytes, get_memory_budget(machine, math.inf))

    def seconds_on(self, workers: float) -> float:
        machine, call_count = self.machine, self._plan.call_count
        thread_seconds = self.work * machine.workers / (machine.threads * sum(machine.speeds))
        compute_seconds = max(thread_seconds, call_count * machine.expansion_seconds)
        total_seconds = math.hypot(compute_seconds, self.network_bytes / machine.network_rate)
        overlapped_seconds = math.hypot(total_seconds / workers, self.critical_seconds)
        return overlapped_seconds + self._plan.planning_seconds


def _count_input_tiles(dependences: Dependences) -> int:
    grid = get_input_grid(dependences)
    return sum(math.prod(map(grid.__getitem__, m.axes)) for m in dependences.program.inputs)


def get_prediction_class(plan: Plan) -> type[Prediction]:
    if not plan.is_dataflow:
        return FusedPrediction
    return DataflowPrediction if plan.call_count <= MAX_COUNTED_CALLS else ScaledDataflowPrediction
