"""Counts the memory of a routine's intermediate results, which later programs cannot use."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from lambdapack.plan import Machine
from lambdapack.runtime import MatrixView
from lambdapack.storage import get_source


class HeldResults:
    """Refers weakly to results in host memory, so each counts until the routine releases it."""

    def __init__(self) -> None:
        #: A reference to the owner of each result's memory, and its size in bytes.
        self._entries: list[tuple[weakref.ref[Any], int]] = []

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add_results(self, results: Iterable[Any]) -> None:
        for result in results:
            if (owner := _get_owner(result)) is not None:
                self._entries.append((weakref.ref(owner), result.nbytes))

    def count_bytes(self, machine: Machine, inputs: Iterable[MatrixView] = ()) -> tuple[int, int]:
        """Return one worker's bytes of live results outside and among the Dask `inputs`."""
        self._entries[:] = [entry for entry in self._entries if entry[0]() is not None]
        input_owners = {id(_get_owner(view.array)) for view in inputs if not view.is_local}
        totals = [0, 0]
        for reference, byte_count in self._entries:
            owner = reference()
            if not (machine.cluster and isinstance(owner, np.ndarray)):  # That is on the client.
                totals[id(owner) in input_owners] += byte_count // machine.workers
        return totals[0], totals[1]


def _get_owner(array: Any) -> Any:
    """Return an object that lives as long as `array` or a view of it, if it is in host memory."""
    if isinstance(array, np.ndarray):
        return array.base if isinstance(array.base, np.ndarray) else array
    is_in_memory = isinstance(getattr(array, "_meta", None), np.ndarray) and not get_source(array)
    # Arrays that are derived from a Dask array share the layers of its graph.
    layers = getattr(array.dask, "layers", {}) if is_in_memory else {}
    return layers.get(array.name) if layers else None
