"""Builds a fused task call by call: assigns each SSA value a slot and tracks its last reader."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from lambdapack.analysis import END, START, Page, StatementInstance, Version
from lambdapack.plan.fused_task import FusedTask, SlotRef
from lambdapack.plan.job import CompletedWork
from lambdapack.plan.kernel_costs import Shape
from lambdapack.plan.simulation import predict_task_overhead
from lambdapack.plan.tiled_job import BATCH_CALLS, TiledJob


@dataclass(slots=True, eq=False)
class LiveValue:
    """A version that has been written, and is a result or has readers left."""

    page: Page
    writer: StatementInstance
    #: The last kernel call that can read it.
    overwriter: StatementInstance
    task_number: int
    slot: int
    shape: Shape
    is_result: bool
    reader_count: int  # not counted for a result, which is always kept


class LiveValueTable:
    def __init__(self, tiled: TiledJob, progress: CompletedWork) -> None:
        self._tiled, self._dependences, self._completed = tiled, tiled.dependences, progress.calls
        #: The latest value of each page. Most reads are of that one, and so need no search.
        self._newest: dict[Page, LiveValue] = {}
        self._older: dict[Version, LiveValue] = {}
        #: The tasks that have been created but have not finished in the simulation.
        self.running_tasks: set[int] = set()
        #: For each task, the number of its temporaries that have readers left.
        self.temporary_counts: Counter[int] = Counter()
        for version, (source, shape) in progress.values.items():
            if value := self.add_value(*version, source.task_number, source.slot, shape):
                self.temporary_counts[source.task_number] += not value.is_result

    def add_value(
        self, page: Page, writer: StatementInstance, task_number: int, slot: int, shape: Shape
    ) -> LiveValue | None:
        """Record and return a new version, or return None if it is dead."""
        tiled, overwriter = self._tiled, self._dependences.find_next_write(page, writer)
        is_result = overwriter is END and (
            page[0] in tiled.returned_matrices or page in tiled.result_pages
        )
        readers = [] if is_result else self._dependences.find_readers(page, writer, overwriter)
        count = sum(r not in self._completed for r in readers) if self._completed else len(readers)
        if not (is_result or count):
            return None
        if previous := self._newest.get(page):
            self._older[page, previous.writer] = previous
        value = LiveValue(page, writer, overwriter, task_number, slot, shape, is_result, count)
        self._newest[page] = value
        return value

    def find_values(
        self, pages: list[Page], reader: StatementInstance
    ) -> list[LiveValue | None] | Version:
        """Return what `reader` reads (None for initial contents), or the last missing version."""
        values: list[LiveValue | None] = []
        for page in reversed(pages):
            value = self._newest.get(page)
            if value is None or not value.writer < reader <= value.overwriter:
                writer = self._dependences.find_last_write(page, reader)
                value = self._older.get((page, writer))
                if value is None and writer is not START:
                    return page, writer
            if value and value.task_number in self.running_tasks:
                return page, value.writer
            values.append(value)
        return values[::-1]

    def remove_value(self, value: LiveValue) -> None:
        if self._newest.get(value.page) is value:
            del self._newest[value.page]
        else:
            del self._older[value.page, value.writer]


class TaskBuilder:
    def __init__(
        self, tiled: TiledJob, live: LiveValueTable, task: FusedTask, budget_bytes: float
    ) -> None:
        """`budget_bytes` limits the values that the task keeps between two kernel calls."""
        self._tiled, self._live, self.task, self._budget_bytes = tiled, live, task, budget_bytes
        #: The live values that the task writes, by slot.
        self.outputs: dict[int, LiveValue] = {}
        #: Slots, least recently used first. Calls come in order, so a page has one version here.
        self._loaded: dict[Page, tuple[int, LiveValue | None]] = {}
        self._shapes: list[Shape] = []
        self._statement_seconds: dict[int, float] = defaultdict(float)
        self._output_bytes = self._loaded_bytes = 0

    def add_call(self, call: StatementInstance) -> Version | None:
        """Add `call`, or return a version that it must wait for."""
        task, shapes, statement = self.task, self._shapes, call[-1]
        loop_values, pages, targets, layout = self._tiled.dependences.describe_call(call)
        sources = self._live.find_values(pages, call)
        if isinstance(sources, tuple):
            return sources
        reads = tuple(map(self._read_page, pages, sources))
        read_shapes = tuple([shapes[slot] for slot in reads])
        cost = self._tiled.costs.predict_call(statement, layout, read_shapes, targets)
        writes = tuple(map(self._add_slot, cost.shapes))
        # Of two writes to one page, the later takes effect.
        for page, slot in dict(zip(targets, writes)).items():
            if page in self._loaded:
                self._evict_page(page)
            if value := self._live.add_value(page, call, task.number, slot, shapes[slot]):
                self.outputs[slot] = value
                self._output_bytes += task.slot_bytes[slot]
        task.operations.append_fields(statement, loop_values, reads, writes, layout)
        task.flops += cost.flops
        self._statement_seconds[statement] += cost.seconds
        return None

    def reserve_next_call(self) -> bool:
        """Evict loaded values, which can be read again, and return whether another call fits."""
        available_bytes = self._budget_bytes - self._output_bytes
        while self._loaded and self._loaded_bytes > available_bytes:
            self._evict_page(next(iter(self._loaded)))
        return available_bytes >= 0 and len(self.task.operations) < BATCH_CALLS

    def finalize_task(self) -> FusedTask:
        task, machine, seconds = self.task, self._tiled.machine, self._statement_seconds
        for slot, value in self.outputs.items():
            (task.results if value.is_result else task.temporaries)[slot] = value.page
        if task.temporaries:
            self._live.temporary_counts[task.number] = len(task.temporaries)
        task.seconds = sum(seconds.values()) + predict_task_overhead(self._tiled, task, machine)
        task.name = self._tiled.sites[max(seconds, key=seconds.__getitem__)].kernel.name
        return task

    def _add_slot(self, shape: Shape) -> int:
        self._shapes.append(shape)
        return self.task.add_slot(math.prod(shape) * self._tiled.costs.itemsize)

    def _read_page(self, page: Page, value: LiveValue | None) -> int:
        task = self.task
        is_own = value is not None and value.task_number == task.number
        slot = value.slot if value and is_own else self._load_page(page, value)
        task.use_counts[slot] += 1
        if value and not value.is_result:
            value.reader_count -= 1
            if not value.reader_count:
                self._live.remove_value(value)
                if is_own:
                    del self.outputs[slot]
                    self._output_bytes -= task.slot_bytes[slot]
                else:
                    self._evict_page(page)
                    self._release_temporary(value.task_number)
        return slot

    def _load_page(self, page: Page, value: LiveValue | None) -> int:
        if (entry := self._loaded.get(page)) and entry[1] is value:
            self._loaded[page] = self._loaded.pop(page)
            return entry[0]
        if entry:
            self._evict_page(page)
        slot = self._add_slot(value.shape if value else self._tiled.layout.get_tile_shape(page))
        self._loaded[page] = slot, value
        self._loaded_bytes += self.task.slot_bytes[slot]
        if value:
            self.task.imports[slot] = SlotRef(value.task_number, value.slot, value.is_result)
        else:
            self.task.initial_pages[slot] = page
        return slot

    def _evict_page(self, page: Page) -> None:
        self._loaded_bytes -= self.task.slot_bytes[self._loaded.pop(page)[0]]

    def _release_temporary(self, producer: int) -> None:
        """Record that a temporary of task `producer` has had its last reader."""
        self._live.temporary_counts[producer] -= 1
        if not self._live.temporary_counts[producer]:
            del self._live.temporary_counts[producer]
            self.task.released_tasks.append(producer)
