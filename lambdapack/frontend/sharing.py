"""Tracks which local names may share memory in a sequential run.

In the graph each name has its own value. That differs from Python only if one name changes an
array in place, as `t += 1` does, and another name for that array is read afterwards. So each value
carries the numbers of the buffers that it may refer to, a change invalidates those, and reading a
value with an invalid buffer is an error.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from lambdapack.frontend.values import Local, iter_leaves
from lambdapack.ir import Span

#: The buffer of every array from an enclosing scope, which no statement may change.
CAPTURED_BUFFER = -1


class BufferTracker:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        #: For each invalid buffer, the statement that changes it.
        self.changes: dict[int, Span] = {}

    def create_buffer(self) -> frozenset[int]:
        return frozenset([next(self._numbers)])

    def record_change(self, buffers: frozenset[int], span: Span) -> None:
        self.changes = self.changes | dict.fromkeys(buffers - {CAPTURED_BUFFER}, span)

    def find_change(self, value: Any) -> Span | None:
        return next((self.changes[b] for b in get_buffers(value) if b in self.changes), None)

    def create_renamer(self) -> Callable[[frozenset[int]], frozenset[int]]:
        """Return a function that gives invalid buffers new numbers, the same for each value.

        Where two paths join, a name stays valid even if the other path changed its buffer.
        """
        renamed: dict[int, int] = defaultdict(self._numbers.__next__)
        return lambda buffers: frozenset(renamed[b] if b in self.changes else b for b in buffers)


def get_buffers(value: Any) -> frozenset[int]:
    return frozenset().union(*(x.buffers for x in iter_leaves(value) if isinstance(x, Local)))
