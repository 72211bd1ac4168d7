"""Finds the parents and children of a kernel call.

For a tile slice, the time does not depend on the slice's length. One search finds the nearest call
that writes anywhere in a range of pages, and the search then continues over the unwritten pages.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lambdapack.analysis.ssa import Dependences, Page, TemplateSearch, evaluate_page
from lambdapack.analysis.template_search import END, START, StatementInstance

#: A tile slice of at most this length is faster to query page by page.
MAX_ENUMERATED_SLICE = 32


class IndexRange(NamedTuple):
    """The pages from `first` to the one whose entry at `position` is `last`."""

    first: Page
    position: int
    last: int

    def make_subrange(self, low: int, high: int) -> IndexRange:
        first = (*self.first[: self.position], low, *self.first[self.position + 1 :])
        return IndexRange(first, self.position, high)


class GraphQueries:
    def __init__(self, dependences: Dependences) -> None:
        self._dependences = dependences
        statements = enumerate(dependences.program.statements)
        self._with_slices = {n for n, s in statements if any(a.slice_loop for a in s.accesses)}

    def find_parents(self, call: StatementInstance) -> set[StatementInstance]:
        """Return the calls that wrote the versions that `call` reads."""
        writers: set[StatementInstance] = set()
        for read in self._list_pages(call, writes=False):
            if isinstance(read, IndexRange):
                writers.update(self._find_writers(read, call))
            else:
                writers.add(self._dependences.find_last_write(read, call))
        return writers - {START}

    def find_children(self, call: StatementInstance) -> set[StatementInstance]:
        """Return the calls that read the versions that `call` writes."""
        readers: set[StatementInstance] = set()
        for written in self._list_pages(call, writes=True):
            if isinstance(written, IndexRange):
                readers.update(self._find_readers(written, call))
            else:
                readers.update(self._dependences.find_readers(written, call))
        return readers

    def _list_pages(self, call: StatementInstance, writes: bool) -> Iterable[Page | IndexRange]:
        """Return the pages that `call` reads or writes, with long contiguous slices as ranges."""
        if call[-1] not in self._with_slices:
            _, read, written, _ = self._dependences.describe_call(call)
            return written if writes else read
        statement = self._dependences.program.statements[call[-1]]
        loop_values = self._dependences.get_loop_values(call)
        values = self._dependences.environment | {v.code: n for v, n in loop_values.items()}
        pages: list[Page | IndexRange] = []
        for access in statement.targets if writes else statement.reads:
            if (loop := access.slice_loop) is None:
                pages.append(evaluate_page(access, values))
                continue
            code, indices = loop.variable.code, loop.evaluate_range(values)
            if abs(indices.step) == 1 and indices[MAX_ENUMERATED_SLICE:]:
                position = 1 + [loop.variable in e.symbols for e in access.index].index(True)
                low, high = sorted((indices[0], indices[-1]))
                first = evaluate_page(access, values | {code: low})
                pages.append(IndexRange(first, position, high))
            else:
                pages += (evaluate_page(access, values | {code: index}) for index in indices)
        return pages

    def _find_writers(
        self, pages: IndexRange, before: StatementInstance
    ) -> Iterator[StatementInstance]:
        pending = [(pages, before)]
        while pending:
            part, before = pending.pop()
            key = (*part.first, part.last)
            writer = self._get_searches(part, writes=True).find_last(key, before)
            if writer is not START:
                yield writer
                pending += [(rest, writer) for rest in self._subtract_writes(part, writer)]

    def _find_readers(
        self, pages: IndexRange, writer: StatementInstance
    ) -> Iterator[StatementInstance]:
        pending = [(pages, writer)]
        while pending:
            part, after = pending.pop()
            key = (*part.first, part.last)
            overwriter = self._get_searches(part, writes=True).find_first(key, after)
            # The call that overwrites a page reads it first.
            yield from self._get_searches(part, writes=False).find_all(key, after, (*overwriter, 0))
            if overwriter is not END:
                pending += [(rest, overwriter) for rest in self._subtract_writes(part, overwriter)]

    def _subtract_writes(self, pages: IndexRange, call: StatementInstance) -> Iterator[IndexRange]:
        """Yield the subranges of `pages` that `call` does not write."""
        first, position, last = pages
        covered = []
        for written in self._list_pages(call, writes=True):
            page, axis, end = (
                written if isinstance(written, IndexRange) else (written, 0, written[0])
            )
            ends = [end if n == axis else entry for n, entry in enumerate(page)]
            others = (n for n in range(len(first)) if n != position)
            if len(page) == len(first) and all(page[n] <= first[n] <= ends[n] for n in others):
                covered.append((page[position], ends[position]))
        low = first[position]
        for start, stop in [*sorted(covered), (last + 1, last)]:
            if low < min(start, last + 1):
                yield pages.make_subrange(low, min(start - 1, last))
            low = max(low, stop + 1)

    def _get_searches(self, pages: IndexRange, writes: bool) -> TemplateSearch:
        first, position, _ = pages
        return self._dependences.get_searches(writes, first[0], len(first), position - 1)
