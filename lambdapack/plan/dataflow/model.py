"""Predicts the time, traffic and memory of a dataflow plan, and selects its placement."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from lambdapack.analysis import END, START, Page
from lambdapack.plan import memory
from lambdapack.plan.dataflow.balancing import Cell, Owners, balance_partitions, get_cell
from lambdapack.plan.dataflow.profile import CallProfile, Flow, Lifetime, Position
from lambdapack.plan.placement import assign_worker
from lambdapack.plan.tiled_job import TiledJob

#: The messages to and from the scheduler that start and end a run, one after another.
SERIAL_SCHEDULER_STEPS = 12
#: Beyond what a run needs, a worker may keep this many times its part of the job's data.
SPARE_MEMORY_FACTOR = 2
#: Messages also queue on links and in event loops, for up to this many times their own cost.
QUEUEING_FACTOR = 3


class DataflowModel:
    """`homes` gives the worker of each input tile. Without it, every one has to be transferred."""

    def __init__(
        self,
        tiled: TiledJob,
        profile: CallProfile,
        owners: Owners,
        homes: Mapping[Page, int] | None = None,
    ) -> None:
        self._tiled, self._machine, self.profile = tiled, tiled.machine, profile
        self.owners, self._homes = owners, homes or {}
        #: The seconds of each worker's kernel calls, on one thread of speed 1.
        self.loads = [0.0] * tiled.machine.workers
        for key, weight in profile.weights.items():
            self.loads[owners[key]] += weight
        self._active_count = max(1, sum(map(bool, self.loads)))

    @cached_property
    def seconds(self) -> float:
        return self.predict_seconds()

    def predict_seconds(self, load_factor: float = 1.0) -> float:
        """Return the time if each worker's work and traffic are multiplied by `load_factor`.

        Arithmetic, transfers and the critical path overlap, the less so the closer they are.
        """
        machine, worker_count = self._machine, self._active_count
        message_seconds = self._message_seconds
        thread_seconds = max(load / speed for load, speed in zip(self.loads, machine.speeds))
        # Only one of a worker's threads runs Python at a time.
        python_seconds = machine.expansion_seconds * self._tiled.call_count / worker_count
        compute_seconds = max(
            (thread_seconds + message_seconds) / machine.threads, python_seconds + message_seconds
        )
        # Little can be computed until each input tile has reached one of its readers.
        moved_inputs = (f for f, count in self._transfer_counts if count and f.writer is None)
        input_bytes = sum(flow.weight * flow.byte_count for flow in moved_inputs)
        input_seconds, transfer_seconds = (
            byte_count / worker_count / machine.network_rate
            for byte_count in (input_bytes, self.network_bytes - input_bytes)
        )
        scheduler_seconds = machine.task_overhead * (SERIAL_SCHEDULER_STEPS + worker_count)
        parallel_seconds = load_factor * math.hypot(compute_seconds, transfer_seconds)
        overlapped_seconds = math.hypot(parallel_seconds, self.critical_seconds)
        return input_seconds + overlapped_seconds + scheduler_seconds + self._tiled.planning_seconds

    @property
    def pessimistic_seconds(self) -> float:
        """`seconds` with the delays that it omits: those of many messages, and of long calls."""
        long_call_seconds = 2 * self.profile.mean_remaining_seconds
        return self.seconds + QUEUEING_FACTOR * self._message_seconds + long_call_seconds

    @property
    def ideal_seconds(self) -> float:
        """The time if every thread were always busy."""
        return self.profile.work / (self._machine.threads * sum(self._machine.speeds))

    @cached_property
    def critical_seconds(self) -> float:
        machine, profile, speeds = self._machine, self.profile, self._machine.speeds
        delay = machine.network_latency + 2 * machine.message_seconds
        lengths = [max(profile.weights.values(), default=0.0)]
        for path in profile.critical_paths:
            workers = [Counter(map(self.owners.__getitem__, stage.keys)) for stage in path]
            length = 0.0
            for stage, counts, sources in zip(path, workers, [*workers[1:], {}]):
                rounds = (-(-n // machine.threads) / speeds[w] for w, n in counts.items())
                length += stage.seconds * max(rounds)
                if len(counts.keys() | sources) > 1:
                    length += delay + stage.input_bytes / machine.network_rate
            lengths.append(length)
        return max(lengths)

    @cached_property
    def network_bytes(self) -> float:
        return sum(flow.weight * flow.byte_count * count for flow, count in self._transfer_counts)

    @cached_property
    def required_bytes(self) -> float:
        """One worker's peak memory if calls run in sequential order, as they do when it is low."""
        input_bytes = memory.count_input_bytes(self._tiled) / self._machine.workers
        call_bytes = self._machine.threads * self.profile.written_bytes
        return input_bytes + self._sequential_bytes + call_bytes

    @cached_property
    def value_limit_bytes(self) -> float:
        """What a worker may hold besides its input chunks, before it must follow that order."""
        tiled = self._tiled
        input_bytes = tiled.sum_matrix_bytes(range(len(tiled.job.operands)))
        data_bytes = max(self._sequential_bytes, input_bytes / self._active_count)
        useful_bytes = SPARE_MEMORY_FACTOR * data_bytes
        budget_bytes = memory.get_memory_budget(self._machine, math.inf)
        return self._sequential_bytes + max(
            0, min(useful_bytes, budget_bytes - self.required_bytes)
        )

    @property
    def peak_bytes(self) -> float:
        return self.required_bytes - self._sequential_bytes + self.value_limit_bytes

    @cached_property
    def _sequential_bytes(self) -> float:
        fraction = max(self.loads) / (self.profile.work or 1)
        written = (x._replace(byte_count=fraction * x.byte_count) for x in self.profile.lifetimes)
        return _find_peak_bytes(itertools.chain(written, self._iter_replica_lifetimes()))

    def _iter_replica_lifetimes(self) -> Iterator[Lifetime]:
        """Yield the mean worker's part of each replica that outlives an iteration."""
        for flow in self.profile.flows:
            spans: dict[int, list[Position]] = defaultdict(list)
            for key, span in flow.readers.items():
                spans[self.owners[key]] += span
            spans.pop(self._get_source(flow), None)
            byte_count = flow.weight * flow.byte_count / self._active_count
            for positions in spans.values():
                if len(positions) > 2 or positions[0] != positions[1]:
                    nest, iteration = max(positions)
                    yield Lifetime(min(positions), (nest, iteration + 1), byte_count)

    @cached_property
    def _message_seconds(self) -> float:
        """The time that one worker spends on sending and receiving."""
        message_count = sum(flow.weight * count for flow, count in self._transfer_counts)
        return 2 * self._machine.message_seconds * message_count / self._active_count

    @cached_property
    def _transfer_counts(self) -> list[tuple[Flow, int]]:
        counts = []
        for flow in self.profile.flows:
            workers = {self.owners[key] for key in flow.readers} - {self._get_source(flow)}
            is_read_in_place = flow.writer is None and self._is_file_tile(flow.page)
            counts.append((flow, len(workers) - is_read_in_place))
        return counts

    def _is_file_tile(self, page: Page) -> bool:
        return self._tiled.job.operands[page[0]].kind == "files"

    def _get_source(self, flow: Flow) -> int:
        return self.owners[flow.writer] if flow.writer else self._homes.get(flow.page, -1)

    def adapt_to_inputs(self, homes: Mapping[Page, int]) -> DataflowModel:
        """Return the fastest placement, given the worker that holds each input tile."""
        placements = [self.owners]
        if homes and self._tiled.program.schedule.distribution == "auto":
            transfer_seconds = self.network_bytes / self._active_count / self._machine.network_rate
            # The search takes less time than the transfers that it may save.
            if transfer_seconds > self._tiled.planning_seconds:
                placements.append(self._follow_inputs(homes))
        models = (DataflowModel(self._tiled, self.profile, owners, homes) for owners in placements)
        return min(models, key=lambda model: model.seconds)

    def _follow_inputs(self, homes: Mapping[Page, int]) -> Owners:
        """Put each cell with the largest input tile that its partitions read first or last."""
        dependences, partitions = self._tiled.dependences, self.profile.partitions
        layout = self._tiled.layout
        largest: dict[Cell, tuple[int, int]] = {}  # its size and its home
        for key in self.owners:
            for call in next(partitions.iter_calls(key)), partitions.find_deadline(key, END):
                for page in dependences.describe_call(call)[1]:
                    if page in homes and dependences.find_last_write(page, call) is START:
                        size = math.prod(layout.get_tile_shape(page))
                        if size > largest.get(get_cell(key), (0,))[0]:
                            largest[get_cell(key)] = size, homes[page]
        return {key: largest.get(get_cell(key), (0, w))[1] for key, w in self.owners.items()}


def create_model(tiled: TiledJob) -> DataflowModel:
    """Return the model of the recipe's placement, or by default of the fastest balanced one."""
    profile, machine, schedule = CallProfile(tiled), tiled.machine, tiled.program.schedule
    if schedule.distribution != "auto":
        owners = {key: assign_worker(key, machine.workers, schedule) for key in profile.weights}
        return DataflowModel(tiled, profile, owners)
    # One group suits a grid of cells that is much longer than it is wide.
    square, linear = (
        DataflowModel(tiled, profile, balance_partitions(profile.weights, machine.speeds, count))
        for count in (None, 1)
    )
    is_better = linear.network_bytes < square.network_bytes and linear.seconds < square.seconds
    return linear if is_better else square


def _find_peak_bytes(lifetimes: Iterable[Lifetime]) -> float:
    changes: dict[Position, float] = defaultdict(float)
    for start, stop, byte_count in lifetimes:
        changes[start] += byte_count
        changes[stop] -= byte_count
    return max(itertools.accumulate(changes[position] for position in sorted(changes)), default=0.0)
