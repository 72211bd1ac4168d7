"""Assembles the pages that a program returns into NumPy or CuPy arrays."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from lambdapack.analysis import Page
from lambdapack.kernels.tiles import (
    copy_as,
    copy_into,
    get_address,
    get_memory_order,
    is_on_gpu,
    namespace,
    private_copy,
)
from lambdapack.plan import Plan
from lambdapack.runtime.worker.task_output import TaskOutput


class ResultAssembler:
    """Each tile is written into its array once, and later tasks read it from there."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._layout, self._returned = plan, plan.layout, plan.returned_matrices
        #: The values of the pages that are returned singly.
        self.page_values: dict[Page, Any] = {}
        self.added_pages: set[Page] = set()
        self._arrays: dict[int, Any] = {}
        self._lock = threading.Lock()

    def write_results(self, pages: dict[int, Page], output: TaskOutput) -> TaskOutput:
        """Add a task's results, except tiles of another dtype, which might reallocate an array."""
        for slot, page in pages.items():
            value = output.values[slot]
            if page[0] not in self._returned or value.dtype == self._layout.dtypes[page[0]]:
                output.values[slot] = self.add_page(page, value, slot in output.owned_slots)
                output.owned_slots.discard(slot)
        return output

    def add_page(self, page: Page, value: Any, is_owned: bool) -> Any:
        """Add a returned page or tile, and return its value in the result."""
        self.added_pages.add(page)
        number = page[0]
        if page in self._plan.result_pages:
            is_adopted = is_owned and number not in self._returned
            self.page_values[page] = value if is_adopted else copy_value(value)
        if number not in self._returned:
            return value
        if value.shape == self._layout.shapes[number] and number not in self._arrays:
            dtype = np.promote_types(self._layout.dtypes[number], value.dtype)
            is_adopted = is_owned and value.dtype == dtype
            self._arrays[number] = array = value if is_adopted else copy_as(value, dtype)
            return array
        target = self.get_target_region(page, value)
        if get_address(target) != get_address(value) or target.strides != value.strides:
            copy_into(target, value)
        return target

    def get_array(self, number: int) -> Any:
        if (array := self._arrays.get(number)) is None:
            return np.zeros(self._layout.shapes[number], self._layout.dtypes[number])
        return array

    def get_target_region(self, page: Page, tile: Any) -> Any:
        """Return the view for `page` of its array, which takes the order of its first `tile`."""
        number = page[0]
        with self._lock:
            array = self._arrays.get(number)
            old_dtype = self._layout.dtypes[number] if array is None else array.dtype
            dtype = np.promote_types(old_dtype, tile.dtype)
            if array is None:
                module = namespace(tile) if self._plan.job.has_gpu_results else np
                array = module.zeros(self._layout.shapes[number], dtype, get_memory_order(tile))
                if is_on_gpu(array):  # Other streams write into it next.
                    module.cuda.get_current_stream().synchronize()
            array = self._arrays[number] = array.astype(dtype, copy=False)
        return array[self._layout.get_tile_region(page)]


def copy_value(value: Any) -> Any:
    """Return a page's value in a form that shares no mutable memory."""
    return value if isinstance(value, float | int | np.number) else private_copy(value)
