"""A fused task: the kernel calls that form one Dask task."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lambdapack.analysis import Page

#: A tag for a family of partitions, followed by indices.
PartitionKey = tuple[int, ...]


class Operation(NamedTuple):
    """A kernel call on a task's slots. Each slot holds one SSA value."""

    statement: int
    values: tuple[int, ...]  # of the loop variables
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    layout: tuple  # the argument layout, from `Dependences`


class OperationList(Sequence[Operation]):
    """Stored as plain tuples, which the garbage collector ignores and which pickle fast."""

    def __init__(self) -> None:
        self._rows: list[tuple] = []

    def append_fields(self, *fields: Any) -> None:
        self._rows.append(fields)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Operation]:
        return map(_to_operation, self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        return list(map(_to_operation, rows)) if isinstance(index, slice) else _to_operation(rows)


_to_operation: Callable[[tuple], Operation] = functools.partial(tuple.__new__, Operation)


class SlotRef(NamedTuple):
    """An output slot of another task."""

    task_number: int
    slot: int
    is_result: bool


@dataclass(eq=False)
class FusedTask:
    partition_key: PartitionKey
    number: int = -1  # in topological order
    name: str = "read"  # of the kernel that takes most of its time
    operations: OperationList = field(default_factory=OperationList)

    # By slot:
    use_counts: list[int] = field(default_factory=list)  # the number of reads within this task
    slot_bytes: list[int] = field(default_factory=list)  # in bytes
    imports: dict[int, SlotRef] = field(default_factory=dict)
    initial_pages: dict[int, Page] = field(default_factory=dict)  # input tiles and zeros
    temporaries: dict[int, Page] = field(default_factory=dict)  # that later tasks read
    results: dict[int, Page] = field(default_factory=dict)  # that the program returns

    #: The tasks whose temporaries no later task reads.
    released_tasks: list[int] = field(default_factory=list)
    flops: float = 0.0
    seconds: float = 0.0
    priority: float = 0.0  # the highest runs first

    @property
    def parents(self) -> set[int]:
        return {source.task_number for source in self.imports.values()}

    @property
    def temporary_parents(self) -> set[int]:
        """The parents whose temporaries this task reads."""
        return {source.task_number for source in self.imports.values() if not source.is_result}

    @property
    def store_bytes(self) -> int:
        """The bytes that the task loads and saves if its plan is out-of-core."""
        slots = *self.imports, *self.initial_pages, *self.temporaries, *self.results
        return self.sum_bytes(slots)

    def add_slot(self, size: int) -> int:
        self.use_counts.append(0)
        self.slot_bytes.append(size)
        return len(self.use_counts) - 1

    def sum_bytes(self, slots: Iterable[int]) -> int:
        return sum(self.slot_bytes[slot] for slot in slots)
