"""The return value of a task."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from dask.sizeof import sizeof

from lambdapack.kernels.tiles import (
    is_on_gpu,
    is_view_of_larger_array,
    private_copy,
    to_gpu,
    to_host,
)


class TaskOutput:
    """The values that a task leaves for other tasks and the caller, by slot."""

    def __init__(
        self, values: dict[int, Any] | None = None, owned_slots: Iterable[int] = ()
    ) -> None:
        self.values = values or {}
        #: The slots that share no memory with any input.
        self.owned_slots = set(owned_slots)

    def __getitem__(self, slot: int) -> Any:
        return self.values[slot]

    def select_slots(self, slots: Iterable[int]) -> TaskOutput:
        """Return an output with only `slots`, which keeps none of the other slots' memory alive."""
        values = {slot: self.values[slot] for slot in slots}
        private = self.owned_slots.intersection(values)
        views = {s: private_copy(values[s]) for s in private if is_view_of_larger_array(values[s])}
        return type(self)(values | views, private)

    def get_dtypes(self) -> dict[int, Any]:
        return {slot: getattr(value, "dtype", None) for slot, value in self.values.items()}

    def __sizeof__(self) -> int:
        return sum(map(sizeof, self.values.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickled by itself, a CuPy array would arrive row-major.
        host_copies = {
            slot: to_host(value) for slot, value in self.values.items() if is_on_gpu(value)
        }
        return _restore_output, (type(self), self.values | host_copies, list(host_copies))


class WidenedTaskOutput(TaskOutput):
    """An output in which a returned tile has a wider dtype than its matrix declares.

    Dask reports each result's class, so the client needs no extra message.
    """


def _restore_output(
    cls: type[TaskOutput], values: dict[int, Any], gpu_slots: list[int]
) -> TaskOutput:
    values |= {slot: to_gpu(values[slot]) for slot in gpu_slots}
    # Received tiles are often unaligned. They are copied once here, and not by each reader.
    unaligned = (s for s, v in values.items() if isinstance(v, np.ndarray) and not v.flags.aligned)
    return cls(values | {slot: private_copy(values[slot]) for slot in unaligned})
