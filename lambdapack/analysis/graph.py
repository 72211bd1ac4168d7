"""The public interface to a program's graph, in which a task is one kernel call."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lambdapack.analysis.check import check_calls, format_indices
from lambdapack.analysis.count import count_calls
from lambdapack.analysis.queries import GraphQueries
from lambdapack.analysis.ssa import Dependences
from lambdapack.analysis.template_search import END, StatementInstance
from lambdapack.errors import LimitError

if TYPE_CHECKING:
    import networkx

MAX_LISTED_TASKS = 1_000_000
#: Building a graph checks only this many loop iterations for errors, which bounds its cost.
_CHECKED_STEPS = 2000


@dataclass(frozen=True, order=True, slots=True)
class GraphNode:
    """One kernel call. Tasks sort in sequential order."""

    call: StatementInstance
    _dependences: Dependences = field(compare=False)

    @property
    def statement(self) -> int:
        return self.call[-1]

    @property
    def kernel(self) -> str:
        return self._dependences.program.statements[self.statement].kernel.name

    @property
    def indices(self) -> dict[str, int]:
        return self._dependences.get_indices(self.call)

    def __repr__(self) -> str:
        return f"<statement {self.statement} ({self.kernel}){format_indices(self.indices)}>"


class Graph:
    """A program's tasks at given sizes. Edges are solved for, never stored."""

    def __init__(self, dependences: Dependences) -> None:
        self.dependences = dependences
        self._queries = GraphQueries(dependences)
        check_calls(dependences, _CHECKED_STEPS)

    def count(self, statement: int | None = None) -> int:
        """Return the number of tasks, in all or of one statement."""
        numbers = range(len(self.dependences.program.statements))
        selected = numbers if statement is None else [numbers[statement]]
        return sum(count_calls(self.dependences, number) for number in selected)

    def task(self, statement: int, /, **indices: int) -> GraphNode:
        """Return the call of a statement, numbered from 0 in source order, at these loop values."""
        statements = self.dependences.program.statements
        if not 0 <= statement < len(statements):
            raise ValueError(
                f"there is no statement {statement}: the program has {len(statements)}"
            )
        labels = [loop.variable.label for loop in statements[statement].loops]
        if set(labels) != set(indices):
            raise ValueError(
                f"statement {statement} has the loop variables {labels}, not {list(indices)}"
            )
        values = {label: operator.index(value) for label, value in indices.items()}
        call = self.dependences.find_call(statement, values)
        if call is None:
            raise ValueError(f"statement {statement} does not run{format_indices(values)}")
        return GraphNode(call, self.dependences)

    def tasks(self) -> Iterator[GraphNode]:
        """Yield every task, lazily, in sequential order."""
        return (GraphNode(call, self.dependences) for call in self.dependences.iter_calls())

    def parents(self, task: GraphNode) -> list[GraphNode]:
        """Return the tasks that wrote what this one reads."""
        return self._to_tasks(self._queries.find_parents(task.call))

    def children(self, task: GraphNode) -> list[GraphNode]:
        """Return the tasks that read what this one wrote."""
        return self._to_tasks(self._queries.find_children(task.call))

    def find_first_children(self, task: GraphNode, count: int) -> list[GraphNode]:
        """Return the earliest `count` children, in a time independent of their total number."""
        dependences, found = self.dependences, set()
        for page in dependences.describe_call(task.call)[2]:
            reader, overwriter = task.call, dependences.find_next_write(page, task.call)
            for _ in range(count):
                reader = dependences.find_next_read(page, reader)
                if reader is END or reader > overwriter:
                    break
                found.add(reader)
        return self._to_tasks(found)[:count]

    def to_networkx(self) -> networkx.DiGraph:
        import networkx

        if (count := self.count()) > MAX_LISTED_TASKS:
            raise LimitError(
                f"the graph has {count:,} tasks, and at most {MAX_LISTED_TASKS:,} can be listed: "
                "use a smaller grid, or ask for parents() and children()"
            )
        check_calls(self.dependences)
        graph = networkx.DiGraph()
        for task in self.tasks():
            graph.add_node(task)
            graph.add_edges_from((parent, task) for parent in self.parents(task))
        return graph

    def _to_tasks(self, calls: Iterable[StatementInstance]) -> list[GraphNode]:
        return [GraphNode(call, self.dependences) for call in sorted(calls)]
