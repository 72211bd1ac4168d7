"""Summarizes a job's kernel calls, independently of where they run.

A group is the calls of one statement in one iteration of its outermost loop. They are assumed to
have the shapes of the first, so costs are evaluated once for each group.
"""

from __future__ import annotations

import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lambdapack.analysis import END, START, Page, StatementInstance
from lambdapack.analysis.ssa import TemplateSearch
from lambdapack.plan.fused_task import PartitionKey
from lambdapack.plan.kernel_costs import Shape
from lambdapack.plan.partitions import PartitionCode, PartitionSearch
from lambdapack.plan.tiled_job import TiledJob

#: A statement with more iterations than this has several in each group.
MAX_GROUPS = 512
#: The number of calls sampled from each statement, and of pages from each of those calls.
SAMPLED_CALLS, SAMPLED_READS = 24, 4
#: The readers of a page are thinned to about this many.
MAX_READERS = 1000
#: A longer chain of dependences is cut off, since one partition's total time then bounds it.
MAX_PATH_STAGES = 4000
#: At most this many calls of a stage are followed.
MAX_STAGE_CALLS = 16

#: A point in sequential order: a top-level loop nest, and an iteration of it.
Position = tuple[int, ...]


@dataclass
class CallGroup:
    first: StatementInstance
    seconds: float
    #: By matrix number, the shape and the item size of a page that the first call writes.
    outputs: dict[int, tuple[Shape, int]]
    written_bytes: int
    last: StatementInstance = START
    call_count: int = 0


class Flow(NamedTuple):
    """A sampled version, which represents `weight` of them."""

    page: Page
    weight: float
    byte_count: int
    #: None for an input tile.
    writer: PartitionKey | None
    #: For each partition that reads it, the positions of the first and last reads.
    readers: dict[PartitionKey, tuple[Position, Position]]


class PathStage(NamedTuple):
    """Calls of one group that the next stage of a chain waits for."""

    keys: list[PartitionKey]
    seconds: float  # of each
    input_bytes: float  # from a call of the stage before


class Lifetime(NamedTuple):
    start: Position
    stop: Position  # exclusive
    byte_count: float


def get_position(call: StatementInstance, offset: int = 0) -> Position:
    return call[0], (call[1] if len(call) > 1 else 0) + offset


class CallProfile:
    def __init__(self, tiled: TiledJob) -> None:
        self._tiled, self._dependences = tiled, tiled.dependences
        code = PartitionCode.generate(tiled.dependences, tiled.program.block or 1)
        self.partitions = PartitionSearch(code, tiled.dependences.namespace)
        self._random = random.Random(0)
        self._strides: dict[int, int] = {}
        self._groups: dict[tuple[int, int], CallGroup] = {}
        numbers = [number for number, count in enumerate(tiled.call_counts) if count]
        for call in sorted(call for n in numbers for call in self._iter_first_calls(n)):
            self._groups[self._get_group_key(call)] = self._create_group(call)
        self.written_bytes = max((x.written_bytes for x in self._groups.values()), default=0)
        #: The seconds of each partition's kernel calls, on one thread.
        self.weights: dict[PartitionKey, float] = defaultdict(float)
        self.flows: list[Flow] = []
        for number in numbers:
            self._count_statement(number)
        self.work = sum(self.weights.values())

    @cached_property
    def lifetimes(self) -> list[Lifetime]:
        """The memory of the versions that calls write, if they run in sequential order."""
        return [x for group in self._groups.values() for x in self._iter_lifetimes(group)]

    @cached_property
    def mean_remaining_seconds(self) -> float:
        """The expected time until the end of the call that a busy thread is running."""
        squares = sum(group.call_count * group.seconds**2 for group in self._groups.values())
        return squares / (2 * self.work) if self.work else 0.0

    @cached_property
    def critical_paths(self) -> list[list[PathStage]]:
        """Long chains of dependences, each backward from the last call of a top-level loop nest."""
        last_calls = sorted(map(self._dependences.find_last_call, self._strides), reverse=True)
        visited_nests: set[int] = set()
        paths = []
        for last in last_calls:
            calls, path = [] if last[0] in visited_nests else [last], list[PathStage]()
            while calls and len(path) < MAX_PATH_STAGES:
                visited_nests.add(calls[0][0])
                keys, seconds = (
                    list(map(self.partitions.get_key, calls)),
                    self._get_seconds(calls[0]),
                )
                calls, byte_count = self._find_latest_parents(calls)
                path.append(PathStage(keys, seconds, byte_count))
            paths.append(path)
        return paths

    def _find_latest_parents(
        self, calls: list[StatementInstance]
    ) -> tuple[list[StatementInstance], float]:
        """Return the parents in the group of the latest, and the bytes that one passes on."""
        dependences, versions, step = self._dependences, set(), 1
        for call in calls:
            pages = dependences.describe_call(call)[1]
            # A long tile slice is sampled from its end, which is usually written last.
            step = 1 + len(pages) // MAX_STAGE_CALLS
            versions |= {(dependences.find_last_write(p, call), p) for p in pages[::-step]}
        latest = max(versions, default=(START,))[0]
        if latest is START:
            return [], 0
        group = latest[:2], latest[-1]
        parents = sorted({w for w, _ in versions if (w[:2], w[-1]) == group}, reverse=True)
        byte_count = step * sum(self._get_bytes(p, w) for w, p in versions if w == latest)
        return parents[:MAX_STAGE_CALLS], byte_count

    def _get_group_key(self, call: StatementInstance) -> tuple[int, int]:
        return call[-1], get_position(call)[1] // self._strides[call[-1]]

    def _get_seconds(self, call: StatementInstance) -> float:
        return self._groups[self._get_group_key(call)].seconds

    def _iter_first_calls(self, number: int) -> Iterator[StatementInstance]:
        dependences = self._dependences
        call, last = dependences.find_first_call(number), dependences.find_last_call(number)
        span = get_position(last)[1] - get_position(call)[1]
        stride = self._strides[number] = 1 + span // MAX_GROUPS
        search = TemplateSearch([dependences.templates.domains[number]], dependences.namespace)
        while call is not END:
            yield call
            next_start = (call[0], (get_position(call)[1] // stride + 1) * stride)
            call = search.find_first((), next_start) if next_start < last else END

    def _get_page_type(self, page: Page, writer: StatementInstance) -> tuple[Shape, int]:
        """Return the shape and the item size of a version."""
        layout, costs = self._tiled.layout, self._tiled.costs
        group = None if writer is START else self._groups.get(self._get_group_key(writer))
        # Only the tiles of a result must have the shapes of their matrix.
        if group and page[0] in group.outputs:
            return group.outputs[page[0]]
        if layout.tilings[page[0]]:
            return layout.get_tile_shape(page), layout.dtypes[page[0]].itemsize
        return costs.largest_tile, costs.itemsize

    def _get_bytes(self, page: Page, writer: StatementInstance) -> int:
        shape, itemsize = self._get_page_type(page, writer)
        return math.prod(shape) * itemsize

    def _create_group(self, call: StatementInstance) -> CallGroup:
        costs = self._tiled.costs
        _, reads, writes, layout = self._dependences.describe_call(call)
        find_writer = self._dependences.find_last_write
        types = [self._get_page_type(page, find_writer(page, call)) for page in reads]
        cost = costs.estimate_call(call[-1], layout, tuple(shape for shape, _ in types), writes)
        # A kernel computes in the precision of its largest argument.
        itemsize = max(types, key=lambda x: math.prod(x[0]), default=((), costs.itemsize))[1]
        itemsize = min(max(itemsize, 4), costs.itemsize)
        outputs = {p[0]: (shape, itemsize) for p, shape in zip(writes[::-1], cost.shapes[::-1])}
        seconds = cost.seconds * itemsize / costs.itemsize + self._tiled.machine.expansion_seconds
        return CallGroup(call, seconds, outputs, sum(map(math.prod, cost.shapes)) * itemsize)

    def _count_statement(self, number: int) -> None:
        get_key, call_count = self.partitions.key_functions[number], self._tiled.call_counts[number]
        sample_count, stride = min(call_count, SAMPLED_CALLS), self._strides[number]
        # One random call from each of `sample_count` equal ranges.
        spacing = call_count / sample_count
        samples = [int((i + self._random.random()) * spacing) for i in range(sample_count)]
        all_calls, offset = self._dependences.iter_calls(number), 0
        is_looped = bool(self._tiled.program.statements[number].loops)
        for index, grouped in itertools.groupby(all_calls, lambda c: is_looped and c[1] // stride):
            group, start = self._groups[number, index], offset
            while calls := list(itertools.islice(grouped, 2**16)):
                for key, count in Counter(map(get_key, calls)).items():
                    self.weights[key] += count * group.seconds
                while samples and samples[0] < offset + len(calls):
                    self._add_flows(calls[samples.pop(0) - offset], spacing)
                group.last, offset = calls[-1], offset + len(calls)
            group.call_count = offset - start

    def _add_flows(self, call: StatementInstance, weight: float) -> None:
        """Sample the versions that `call` reads. Each is shared among its readers."""
        dependences, get_key = self._dependences, self.partitions.get_key
        reads = dependences.describe_call(call)[1]
        pages = self._random.sample(reads, min(len(reads), SAMPLED_READS))
        for page in pages:
            writer = dependences.find_last_write(page, call)
            if writer is START and page[0] >= len(self._tiled.job.operands):
                continue  # Its reader creates a zero tile.
            calls = sorted(dependences.find_readers(page, writer))
            count = weight * len(reads) / len(pages) / len(calls)
            if len(calls) > MAX_READERS:
                calls = sorted(self._random.sample(calls, MAX_READERS))
            readers: dict[PartitionKey, tuple[Position, Position]] = {}
            for key, position in zip(map(get_key, calls), map(get_position, calls)):
                readers[key] = readers.get(key, (position,))[0], position
            source = None if writer is START else get_key(writer)
            self.flows.append(Flow(page, count, self._get_bytes(page, writer), source, readers))

    def _iter_lifetimes(self, group: CallGroup) -> Iterator[Lifetime]:
        """Assume that the group's outputs live as long as those of its last call."""
        tiled, dependences, last = self._tiled, self._dependences, group.last
        writes = dependences.describe_call(last)[2]
        counts = Counter(page[0] for page in writes)
        for page in {page[0]: page for page in writes}.values():
            overwriter = dependences.find_next_write(page, last)
            reader = max(dependences.find_readers(page, last, overwriter), default=last)
            if overwriter is END and page[0] in tiled.returned_matrices:
                reader = END
            elif len(last) > 4 and reader[:4] == last[:4]:
                continue  # It is freed within one iteration of an inner loop.
            writers = dependences.get_searches(True, page[0], len(page))
            repeats = sum(w[-1] == last[-1] for w in writers.find_all(page, group.first, last))
            repeats += 1 + (
                group.first != last and page in dependences.describe_call(group.first)[2]
            )
            shape, itemsize = group.outputs.get(page[0], (tiled.costs.largest_tile, 8))
            byte_count = group.call_count / repeats * counts[page[0]] * math.prod(shape) * itemsize
            # A call that overwrites a page reuses its memory.
            stop = get_position(reader, reader != overwriter)
            # A later loop nest frees them one by one, perhaps much sooner than the last call's.
            early = END if reader is END else self._find_last_reader(group.first, page[0])
            if last[0] < early[0] <= reader[0] < END[0]:
                byte_count /= 2
                yield Lifetime(get_position(last), get_position(early), byte_count)
            yield Lifetime(get_position(last), stop, byte_count)

    def _find_last_reader(self, call: StatementInstance, matrix: int) -> StatementInstance:
        """Return the last reader of the first page of `matrix` that `call` writes, or START."""
        pages = [page for page in self._dependences.describe_call(call)[2] if page[0] == matrix]
        return max(self._dependences.find_readers(pages[0], call) if pages else (), default=START)
