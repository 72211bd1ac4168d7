"""Builds the nodes and edges of a graph for drawing or export."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lambdapack.analysis import Dependences, Graph, GraphNode, Page, StatementInstance
from lambdapack.errors import LimitError
from lambdapack.ir import ProgramIR, Statement
from lambdapack.plan import FusedTask, Machine, Plan
from lambdapack.report.calls import find_critical_path, list_calls
from lambdapack.report.formatting import format_count

#: The maximum number of nodes in a drawing, and in a DOT or JSON file.
MAX_DRAWN_NODES, MAX_EXPORTED_NODES = 20_000, 200_000
#: A neighbourhood shows at most this many parents, and this many children, of each node.
MAX_NEIGHBOURS = 16
#: A node's details list at most this many tiles or kernel calls.
MAX_LISTED_ITEMS = 16


@dataclass(frozen=True)
class DrawingNode:
    kernel: str
    #: Distinguishes it from the other nodes of its kernel.
    label: str
    parents: list[int]  # indices of earlier nodes of the drawing
    details: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.kernel}({self.label})"


@dataclass(frozen=True)
class GraphDrawing:
    title: str
    nodes: list[DrawingNode]
    #: The highlighted nodes, parents first, and their label in the legend.
    highlighted: list[int]
    highlight_label: str = "critical path"
    #: What a summary calls one node.
    node_noun: str = "kernel call"

    @cached_property
    def highlighted_edges(self) -> set[tuple[int, int]]:
        return set(zip(self.highlighted, self.highlighted[1:]))

    @property
    def edges(self) -> list[tuple[int, int]]:
        return [(p, child) for child, node in enumerate(self.nodes) for p in node.parents]


def check_node_count(count: int, *, is_drawn: bool) -> None:
    if count > (MAX_DRAWN_NODES if is_drawn else MAX_EXPORTED_NODES):
        raise LimitError(
            f"the graph has {count:,} tasks. At most {MAX_DRAWN_NODES:,} are drawn as .html or "
            f".svg, and {MAX_EXPORTED_NODES:,} written as .dot or .json. These views work at any "
            "size: the summary, the SSA form (--ssa), the graph of statements (--symbolic) and one "
            "task's neighbourhood (--around)"
        )


def build_call_graph(dependences: Dependences) -> GraphDrawing:
    calls = list_calls(dependences, Machine())
    nodes = [_make_node(dependences, c.call, c.parents, flops=c.cost.flops) for c in calls]
    path = find_critical_path([c.parents for c in calls], [c.cost.flops for c in calls])
    return GraphDrawing("Tasks as written", nodes, sorted(path))


def build_neighbourhood(graph: Graph, centre: GraphNode, depth: int) -> GraphDrawing:
    """Return `centre` with `depth` generations of its ancestors and of its descendants."""
    parents = functools.cache(graph.parents)
    children = functools.partial(graph.find_first_children, count=MAX_NEIGHBOURS + 1)
    shown = {centre}
    truncated: dict[GraphNode, dict[str, str]] = defaultdict(dict)
    for side, find_neighbours in ("parents", parents), ("children", children):
        generation = {centre}
        for _ in range(min(depth, MAX_DRAWN_NODES)):
            tasks, generation = generation, set()
            for task in tasks:
                neighbours = find_neighbours(task)
                if len(neighbours) > MAX_NEIGHBOURS:
                    truncated[task][f"{side} shown"] = f"the first {MAX_NEIGHBOURS}"
                generation.update(set(neighbours[:MAX_NEIGHBOURS]) - shown)
                shown.update(neighbours[:MAX_NEIGHBOURS])
                if len(shown) > MAX_DRAWN_NODES:
                    raise LimitError(f"{depth=} selects over {MAX_DRAWN_NODES:,} tasks: lower it")
    indices = {task: number for number, task in enumerate(sorted(shown))}
    nodes = []
    for task in indices:
        visible = [indices[parent] for parent in parents(task) if parent in indices]
        nodes.append(_make_node(graph.dependences, task.call, visible, **truncated.get(task, {})))
    title = f"Around {nodes[indices[centre]].name}"
    if truncated:
        title += f", with at most {MAX_NEIGHBOURS} neighbours a side"
    return GraphDrawing(title, nodes, [indices[centre]], "chosen task")


def build_task_graph(plan: Plan, tasks: Sequence[FusedTask]) -> GraphDrawing:
    nodes = []
    for task in tasks:
        label = format_count(len(task.operations), "call")
        nodes.append(DrawingNode(task.name, label, sorted(task.parents), describe_task(plan, task)))
    path = find_critical_path([node.parents for node in nodes], [task.flops for task in tasks])
    return GraphDrawing("Dask tasks after the recipe", nodes, sorted(path), node_noun="Dask task")


def describe_task(plan: Plan, task: FusedTask) -> dict[str, Any]:
    statements, operations = plan.program.statements, task.operations
    numbers = sorted({operation.statement for operation in operations})
    written = [*task.temporaries.values(), *task.results.values()]
    return {
        "source": [_describe_source(statements[number]) for number in numbers],
        "calls": _abridge(operations, lambda o: _format_call(statements[o.statement], o.values)),
        "writes": _format_tiles(plan.program, written),
        "flops": task.flops,
    }


def _make_node(
    dependences: Dependences, call: StatementInstance, parents: list[int], **extra: Any
) -> DrawingNode:
    program, (values, reads, writes, _) = dependences.program, dependences.describe_call(call)
    statement = program.statements[call[-1]]
    indices = _get_loop_values(statement, values)
    details = {
        "source": [_describe_source(statement)],
        "statement": call[-1],
        "indices": indices,
        "reads": _format_tiles(program, reads),
        "writes": _format_tiles(program, writes),
    }
    return DrawingNode(statement.kernel.name, _format_label(indices), parents, details | extra)


def _format_call(statement: Statement, values: tuple[int, ...]) -> str:
    return f"{statement.kernel.name}({_format_label(_get_loop_values(statement, values))})"


def _get_loop_values(statement: Statement, values: tuple[int, ...]) -> dict[str, int]:
    return {loop.variable.label: value for loop, value in zip(statement.loops, values)}


def _format_label(indices: dict[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in indices.items())


def _format_tiles(program: ProgramIR, pages: list[Page]) -> list[str]:
    return _abridge(pages, lambda page: f"{program.matrices[page[0]].name}{list(page[1:])}")


def _abridge(items: Sequence[Any], format_item: Callable[[Any], str]) -> list[str]:
    if len(items) <= MAX_LISTED_ITEMS:
        return [*map(format_item, items)]
    omitted = f"… {len(items) - MAX_LISTED_ITEMS + 1:,} more"
    return [*map(format_item, items[: MAX_LISTED_ITEMS - 2]), omitted, format_item(items[-1])]


def _describe_source(statement: Statement) -> dict[str, Any]:
    # Omit the directory, because drawings are often shared.
    span = statement.span
    return {"file": os.path.basename(span.file), "line": span.line, "text": span.source.strip()}
