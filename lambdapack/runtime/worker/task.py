"""Runs one task's kernel calls. A task never modifies its inputs, so it is safe to run twice."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
from dask.typing import Key

from lambdapack.errors import ProgramError
from lambdapack.kernels import Kernel
from lambdapack.kernels.checks import PendingChecks, deferred_checks
from lambdapack.kernels.tiles import get_memory_order, is_tile, namespace, private_copy
from lambdapack.plan import CallSite, Operation
from lambdapack.runtime.recording import TaskTiming
from lambdapack.runtime.worker.loaders import DependencyValues, TileLoader
from lambdapack.runtime.worker.prefetch import prefetch_tiles
from lambdapack.runtime.worker.task_output import TaskOutput, WidenedTaskOutput

#: By slot.
SlotLoaders = dict[int, TileLoader]
#: By slot, the shape and dtype of each returned tile, or None for a page, which may be anything.
ResultTypes = dict[int, tuple[tuple[int, int], np.dtype] | None]


@dataclass
class TaskSpec:
    """A fused task in executable form, with a loader for each value that it reads."""

    number: int
    operations: Sequence[Operation]
    use_counts: list[int]
    loaders: SlotLoaders
    temporaries: list[int]
    results: ResultTypes
    #: Writes the outputs to files or result arrays, and returns what Dask is to hold.
    write_outputs: Callable[[TaskOutput], TaskOutput] | None = None
    #: Opens the slots of a task that uses a GPU.
    open_gpu_slots: (
        Callable[
            [TaskSpec, SlotLoaders, DependencyValues, TaskTiming], AbstractContextManager[SlotTable]
        ]
        | None
    ) = None

    def get_dependency_keys(self) -> list[Key]:
        return list({key: None for x in self.loaders.values() for key in x.get_dependency_keys()})


def run_task(
    sites: list[CallSite],
    spec: TaskSpec,
    dependencies: DependencyValues,
    timing: TaskTiming,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> TaskOutput:
    prefetch_distances = [site.prefetch for site in sites]
    # Entering the contexts would take as long as a small kernel.
    if spec.open_gpu_slots or any(prefetch_distances):
        with (
            prefetch_tiles(prefetch_distances, spec.operations, spec.loaders) as loaders,
            (spec.open_gpu_slots or SlotTable)(spec, loaders, dependencies, timing) as slots,
        ):
            with deferred_checks() as checks:
                output = slots.run_operations(sites, is_cancelled, checks)
            write_start, output = time.time(), slots.write_outputs(output)
    else:
        slots = SlotTable(spec, spec.loaders, dependencies, timing)
        output = slots.run_operations(sites, is_cancelled)
        write_start, output = time.time(), slots.write_outputs(output)
    timing.stop = time.time()
    timing.write_seconds = timing.stop - write_start
    return output


def _add_location(site: CallSite, loop_values: tuple[int, ...], error: Exception) -> None:
    error.add_note(site.describe_location(loop_values))


class SlotTable(AbstractContextManager):
    """A task's values. Each is loaded at its first use and freed after its last."""

    def __init__(
        self,
        spec: TaskSpec,
        loaders: SlotLoaders,
        dependencies: DependencyValues,
        timing: TaskTiming,
    ) -> None:
        self._spec, self._loaders = spec, loaders
        self._dependencies, self._timing = dependencies, timing
        self._values: dict[int, Any] = {}
        self._owned_slots: set[int] = set()
        self._use_counts = list(spec.use_counts)
        for slot in (*spec.temporaries, *spec.results):
            self._use_counts[slot] += 1
        self._is_widened = False
        # For the current kernel call:
        self._kernel: Kernel
        self._donated: dict[int, Any] = {}  # by id
        self._borrowed_slots: list[int] = []  # the owned slots among its read-only arguments

    def __exit__(self, *_: object) -> None:
        """On the host, kernel calls are synchronous, so there is nothing to wait for."""

    def call_kernel(self, site: CallSite, operation: Operation) -> None:
        self._kernel, self._donated, self._borrowed_slots = site.kernel, {}, []
        args, kwargs = site.build_arguments(
            operation.layout, operation.reads, self._get_kernel_argument
        )
        function = site.kernel.function
        if site.kernel.gpu_function:
            function = site.kernel.select_implementation([*args, *kwargs.values()])
        start = perf_counter()
        outputs = site.flatten_result(operation.layout, function(*args, **kwargs))
        self._timing.kernel_seconds[site.number] += perf_counter() - start
        owned = [True] * len(outputs) if site.kernel.fresh else self._find_owned_outputs(outputs)
        for slot in operation.reads:
            self._use_counts[slot] -= 1
            if not self._use_counts[slot]:
                del self._values[slot]
        for slot, value, is_owned in zip(operation.writes, outputs, owned):
            if value is None:
                raise ProgramError(f"{site.kernel.name} returned None: a kernel returns its result")
            if expected := self._spec.results.get(slot):
                self._check_result(value, *expected)
            if self._use_counts[slot]:
                self._set_value(slot, value, is_owned)

    def run_operations(
        self,
        sites: list[CallSite],
        is_cancelled: Callable[[], bool],
        checks: PendingChecks | None = None,
    ) -> TaskOutput:
        for operation in self._spec.operations:
            if is_cancelled():
                raise CancelledError
            site = sites[operation.statement]
            if checks:
                checks.annotate = functools.partial(_add_location, site, operation.values)
            try:
                self.call_kernel(site, operation)
            except Exception as error:
                _add_location(site, operation.values, error)
                raise
        slots = (*self._spec.temporaries, *self._spec.results)
        values = {slot: self._get_value(slot) for slot in slots}
        output_type = WidenedTaskOutput if self._is_widened else TaskOutput
        return output_type(values, self._owned_slots.intersection(slots))

    def write_outputs(self, output: TaskOutput) -> TaskOutput:
        return self._spec.write_outputs(output) if self._spec.write_outputs else output

    def _get_value(self, slot: int) -> Any:
        if slot not in self._values:
            start = perf_counter()
            value, is_owned = self._loaders[slot].load(self._dependencies)
            if isinstance(value, np.ndarray) and not value.flags.aligned:
                value, is_owned = private_copy(value), True
            elif isinstance(value, np.ndarray) and not is_owned:
                value = self._make_read_only(value)  # once, and not for each call that reads it
            self._set_value(slot, value, is_owned)
            self._timing.load_seconds += perf_counter() - start
        return self._values[slot]

    #: Returns a value on the device of the current kernel call.
    _get_device_value = _get_value

    def _set_value(self, slot: int, value: Any, is_owned: bool) -> None:
        self._values[slot] = value
        if is_owned:
            self._owned_slots.add(slot)

    def _get_kernel_argument(self, read: int | list[int], is_overwritten: bool) -> Any:
        """Return an argument: one slot's value, or a list of values for a tile slice."""
        if isinstance(read, int):
            return (
                self._donate_slots([read], False)[0]
                if is_overwritten
                else self._borrow_read_only(read)
            )
        return (
            self._donate_slots(read, True)
            if is_overwritten
            else list(map(self._borrow_read_only, read))
        )

    def _borrow_read_only(self, slot: int) -> Any:
        value = self._get_device_value(slot)
        if slot in self._owned_slots:
            self._borrowed_slots.append(slot)
        return self._make_read_only(value)

    def _donate_slots(self, slots: list[int], is_slice: bool) -> list[Any]:
        values = list(map(self._get_device_value, slots))
        if not all(map(self._can_donate, slots)):
            order, start = self._kernel.order, perf_counter()
            values = private_copy(values, order) if is_slice else [private_copy(values[0], order)]
            self._timing.copy_seconds += perf_counter() - start
        for value in values:
            self._donated[id(value)] = value
        return values

    def _make_read_only(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.flags.writeable:
                value = value.view()
                value.setflags(write=False)
            return value
        # Pages may hold other objects, which have no `writeable` flag.
        return value if is_tile(value) or np.isscalar(value) else copy.deepcopy(value)

    def _can_donate(self, slot: int) -> bool:
        value, order = self._values[slot], self._kernel.order
        return (
            slot in self._owned_slots
            and self._use_counts[slot] == 1
            and is_tile(value)
            and (order == "K" or get_memory_order(value) == order or 1 in value.shape)
        )

    def _find_owned_outputs(self, outputs: list[Any]) -> list[bool]:
        """Return which `outputs` are owned. A kernel may return views, or arrays that it keeps."""
        owned = [self._donated.pop(id(output), None) is not None for output in outputs]
        unknown = [output for output, is_owned in zip(outputs, owned) if not is_owned]
        for slot in self._borrowed_slots:
            if any(_may_share_memory(self._values[slot], output) for output in unknown):
                self._owned_slots.discard(slot)
        return [
            is_owned and not any(_may_share_memory(output, other) for other in unknown)
            for output, is_owned in zip(outputs, owned)
        ]

    def _check_result(self, tile: Any, shape: tuple[int, int], dtype: np.dtype) -> None:
        if not is_tile(tile) or tile.shape != shape:
            actual = f"shape {tile.shape}" if is_tile(tile) else f"a {type(tile).__name__}"
            raise ProgramError(
                f"a returned matrix needs a tile of shape {shape} here, and the kernel gave "
                f"{actual}; lp.pages() holds values of any shape"
            )
        # A wider result widens the whole matrix: nothing is ever truncated. A narrower one keeps
        # its dtype for the calls that read it, and is cast when it is written to the result.
        if tile.dtype != dtype:
            self._is_widened |= np.result_type(tile.dtype, dtype) != dtype


def _may_share_memory(a: Any, b: Any) -> bool:
    if is_tile(a) and is_tile(b):
        return namespace(a) is namespace(b) and bool(namespace(a).may_share_memory(a, b))
    return not (np.isscalar(a) or np.isscalar(b))
