"""Extrapolates metrics of a large graph from three small graphs with the same tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lambdapack.analysis import Dependences
from lambdapack.errors import LimitError
from lambdapack.plan import FusedTask, Machine, SlotRef
from lambdapack.plan.simulation import assign_priorities, simulate_makespan
from lambdapack.report.calls import ListedCall, compute_finish_times, list_calls
from lambdapack.report.grids import (
    count_statement_calls,
    get_input_grid,
    is_enumerable,
    replace_grid,
)

#: The maximum number of kernel calls in a fully enumerated graph, and in a model of a larger one.
MAX_LISTED_CALLS, MAX_MODEL_CALLS = 25_000, 7000
#: An axis with no more tiles than this is not scaled, unless it is the longest.
MAX_UNSCALED_AXIS = 8


class GraphMetrics:
    """Metrics of a graph of any size. They are exact unless `is_scaled`."""

    def __init__(self, dependences: Dependences, machine: Machine) -> None:
        self.counts = count_statement_calls(dependences)
        is_small = sum(self.counts) <= MAX_LISTED_CALLS
        self.is_scaled = not (is_small and is_enumerable(dependences, MAX_LISTED_CALLS))
        models = _build_models(dependences) if self.is_scaled else [dependences]
        *self._sides, self._side = map(_get_longest_side, (*models, dependences))
        self._call_lists = [list_calls(model, machine) for model in models]
        #: The largest enumerated graph, and its kernel calls.
        self.model, self.calls = models[-1], self._call_lists[-1]

    @property
    def flops(self) -> list[float]:
        """The total flops of each statement."""
        return self.sum_by_statement(lambda call: call.cost.flops)

    def evaluate_metric(self, metric: Callable[[list[ListedCall]], float]) -> float:
        """Return the value of `metric` on the whole graph."""
        values = [metric(calls) for calls in self._call_lists]
        return _extrapolate_metric(self._sides, values, self._side) if self.is_scaled else values[0]

    def sum_by_statement(self, weight: Callable[[ListedCall], float]) -> list[float]:
        """Return the sum of `weight` over each statement's calls: exact count times mean."""

        def estimate_mean(number: int) -> float:
            def metric(calls: list[ListedCall]) -> float:
                weights = [weight(call) for call in calls if call.statement == number]
                return math.fsum(weights) / len(weights) if weights else 0.0

            return self.evaluate_metric(metric)

        return [count and count * estimate_mean(n) for n, count in enumerate(self.counts)]


class SpeedupModel:
    """The time of a graph as a function of the thread count.

    It depends only on the ratio of the thread count to the mean parallelism, so a small graph
    models a large one of the same shape.
    """

    def __init__(self, calls: Sequence[ListedCall]) -> None:
        seconds = [call.cost.seconds for call in calls]
        self._ends = np.array(compute_finish_times([call.parents for call in calls], seconds))
        self._starts = self._ends - seconds
        work, span = sum(seconds), self._ends.max(initial=0.0)
        #: Work over the critical path.
        self.parallelism = work / span if span else 1.0
        tasks = [
            FusedTask(
                (), n, seconds=seconds[n], imports={p: SlotRef(p, 0, False) for p in call.parents}
            )
            for n, call in enumerate(calls)
        ]
        assign_priorities(tasks)
        # The ratio of the time to Graham's bound, by thread count over parallelism.
        self._bound_ratios, thread_count, time = {0.0: 1.0}, 1, math.inf
        # No call waits once the thread count reaches the maximum concurrency.
        started = np.arange(1, len(calls) + 1)
        ended = np.searchsorted(np.sort(self._ends), np.sort(self._starts) * (1 + 1e-9), "right")
        max_concurrency = int((started - ended).max(initial=0))
        while time > span * 1.001 and span:
            time = simulate_makespan(tasks, thread_count)
            graham_bound = work / thread_count + span
            self._bound_ratios[thread_count / self.parallelism] = time / graham_bound
            doubled = 2 * thread_count
            thread_count = max_concurrency if thread_count < max_concurrency < doubled else doubled

    def predict_seconds(self, work: float, span: float, thread_count: float) -> float:
        """Return the time of a graph with total time `work` and critical path `span`."""
        load = thread_count * span / work if work else 0.0
        if load >= max(self._bound_ratios) * (1 - 1e-9):
            return span
        ratio = np.interp(load, list(self._bound_ratios), list(self._bound_ratios.values()))
        return max(float(ratio) * (work / thread_count + span), work / thread_count, span)

    def compute_profile(self, bins: int) -> list[float]:
        """Return the mean concurrency in each of `bins` intervals, with unlimited threads."""
        span = self._ends.max(initial=0.0)
        boundaries = np.linspace(0, span, bins + 1)
        done = [(np.clip(t, self._starts, self._ends) - self._starts).sum() for t in boundaries]
        return (np.diff(done) * bins / (span or 1)).tolist()


def _get_longest_side(dependences: Dependences) -> int:
    return max(get_input_grid(dependences).values(), default=0)


def iter_smaller_grids(dependences: Dependences) -> Iterator[Dependences]:
    """Yield grids of the same proportions, whose longest sides are ascending powers of two."""
    grid, longest = get_input_grid(dependences), _get_longest_side(dependences)
    scaled = [a for a, n in grid.items() if n > MAX_UNSCALED_AXIS or n == longest]
    for side in (2**power for power in range(1, (longest - 1).bit_length())):
        counts = {axis: max(2, round(grid[axis] * side / longest)) for axis in scaled}
        yield replace_grid(dependences, counts)


def _build_models(dependences: Dependences) -> list[Dependences]:
    """Return three models whose longest sides are consecutive powers of two."""
    for budget in MAX_MODEL_CALLS, 8 * MAX_MODEL_CALLS:
        models: list[Dependences] = []
        for candidate in iter_smaller_grids(dependences):
            if is_enumerable(candidate, budget):
                models.append(candidate)
            elif models:
                break
        if len(models) >= 3:
            return models[-3:]
    raise LimitError(
        f"{dependences.program.name} is too large to enumerate, and no smaller grid can model "
        "this one: use smaller tiles or smaller integer parameters"
    )


def _extrapolate_metric(sides: Sequence[int], values: Sequence[float], side: int) -> float:
    """Extrapolate `values` to `side` as a constant, logarithm, line, parabola or power law."""
    first, second = values[1] - values[0], values[2] - values[1]
    if not (first > 0 and second > 1e-9 * values[-1]):
        return values[-1]
    doublings, ratio = math.log2(side / sides[-1]), second / first
    if ratio < 1.5:
        return values[-1] + second * doublings
    if ratio <= 2:
        return values[-1] + second * 2 * (2**doublings - 1)
    if ratio < 6:
        return float(np.polyval(np.polyfit(sides, values, 2), side))
    return values[-1] * (values[-1] / values[-2]) ** doublings
