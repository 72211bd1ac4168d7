"""The result of `program.graph()`: the graph of kernel calls, with summaries and drawings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from lambdapack.analysis import Dependences, Graph, GraphNode
from lambdapack.plan import Machine, Plan
from lambdapack.report import exports, page, svg
from lambdapack.report.calls import compute_depth, compute_width
from lambdapack.report.formatting import (
    SummaryFields,
    format_count,
    format_html,
    format_quantity,
    format_shape,
    format_summary,
)
from lambdapack.report.graph_drawing import (
    GraphDrawing,
    build_call_graph,
    build_neighbourhood,
    build_task_graph,
    check_node_count,
)
from lambdapack.report.scaling import GraphMetrics
from lambdapack.report.symbolic import SymbolicGraph

#: A notebook shows kernel calls up to this count, and otherwise the graph of statements.
MAX_NOTEBOOK_CALLS = 1000


class GraphView(Graph):
    def __init__(self, dependences: Dependences, planner: Callable[[Any], Plan]) -> None:
        """`planner` maps a recipe to its plan on this grid."""
        super().__init__(dependences)
        self._planner, self._program = planner, dependences.program
        self._colours = svg.assign_colours(s.kernel.name for s in self._program.statements)

    @cached_property
    def symbolic(self) -> SymbolicGraph:
        """The graph with one node for each statement, whose size is independent of the grid."""
        return SymbolicGraph(self.dependences)

    def ssa(self) -> str:
        """Return the program in static single assignment form."""
        return self.symbolic.ssa()

    def summary(self, recipe: Any = None) -> str:
        """Return the call count, flops, critical path and width, also after `recipe` if given."""
        task_graph = None if recipe is None else self._build_task_graph(recipe)
        return format_summary(self._title, self._summary_fields | _summarize_task_graph(task_graph))

    def describe_neighbours(self, task: GraphNode) -> str:
        """Describe the source line, tiles, parents and children of the kernel call `task`."""
        around = build_neighbourhood(self, task, 1)
        names, (index,) = [node.name for node in around.nodes], around.highlighted
        details = around.nodes[index].details
        fields = {"source": "{file}:{line}: {text}".format(**details["source"][0])}
        fields |= {side: "  ".join(details[side]) for side in ("reads", "writes")}
        for side, side_names in ("parents", names[:index]), ("children", names[index + 1 :]):
            if f"{side} shown" in details:
                side_names.append("… and more")
            fields[side] = "\n".join(side_names) or "none"
        return format_summary(names[index], fields)

    def save(
        self,
        path: exports.FilePath,
        *,
        around: GraphNode | None = None,
        depth: int = 2,
        symbolic: bool = False,
        recipe: Any = None,
    ) -> None:
        """Write the graph to `path` as .html, .svg, .dot or .json.

        `around` restricts it to `depth` generations on each side of one kernel call. `symbolic`
        draws statements, and `recipe` draws Dask tasks. An HTML page has both calls and tasks.
        """
        file = exports.validate_output_path(path, exports.GRAPH_SUFFIXES)
        suffix = file.suffix.lower()
        if (around is not None) + symbolic + (recipe is not None) > 1:
            raise ValueError(f"choose one of {around=}, {symbolic=} and {recipe=}")
        if not isinstance(around, GraphNode | None):
            raise TypeError(f"around must be a result of graph.task(), not {around!r}")
        if symbolic:
            text = self._render_statements(suffix)
        elif around is not None:
            text = self._render_drawing(suffix, build_neighbourhood(self, around, depth))
        else:
            check_node_count(self.count(), is_drawn=suffix in (".html", ".svg"))
            if suffix == ".html":
                drawings = [build_call_graph(self.dependences), self._build_task_graph(recipe)]
                text = self._render_page(drawings)
            elif recipe is None:
                text = self._render_drawing(suffix, build_call_graph(self.dependences))
            else:
                text = self._render_drawing(suffix, self._build_task_graph(recipe))
        file.write_text(text, encoding="utf-8")

    def render_symbolic_html(self) -> str:
        """Return the graph of statements and the SSA form as HTML for a notebook."""
        return _add_scroll_bars(self._render_statements(".svg")) + format_html(self.ssa())

    def __repr__(self) -> str:
        return f"<graph of {self._title}>"

    def _repr_html_(self) -> str:
        if self.count() > MAX_NOTEBOOK_CALLS:
            svg_text = self._render_statements(".svg")
        else:
            svg_text = self._render_drawing(".svg", build_call_graph(self.dependences))
        return format_html(self.summary()) + _add_scroll_bars(svg_text)

    @property
    def _title(self) -> str:
        environment = self.dependences.environment
        grids = (
            f"{m.name}: {format_shape(environment[axis.count.code] for axis in m.axes)} tiles"
            for m in self._program.inputs
        )
        return f"{self._program.name}({', '.join(grids)})"

    @cached_property
    def _summary_fields(self) -> SummaryFields:
        metrics = GraphMetrics(self.dependences, Machine())
        about = "about " * metrics.is_scaled
        by_kernel = dict.fromkeys(self._colours, 0)
        for statement, count in zip(self._program.statements, metrics.counts):
            by_kernel[statement.kernel.name] += count
        kernels = ", ".join(f"{count:,} {name}" for name, count in by_kernel.items() if count)
        flops = format_quantity(sum(metrics.flops), "FLOP")
        environment = self.dependences.environment
        tiles = (environment[axis.tile.code] for m in self._program.inputs for axis in m.axes)
        depth = metrics.evaluate_metric(lambda calls: compute_depth([c.parents for c in calls]))
        width = metrics.evaluate_metric(lambda calls: compute_width([c.parents for c in calls]))
        fields = {
            "tasks": f"{sum(metrics.counts):,}" + f" ({kernels})" * bool(kernels),
            "flops": f"{about}{flops}, on tiles of {max(tiles, default=0)}",
            "critical path": about + format_count(depth, "task"),
            "width": about + format_count(width, "task"),
        }
        if metrics.is_scaled:
            fields["note"] = 'figures marked "about" are scaled up from smaller grids'
        return fields

    def _build_task_graph(self, recipe: Any) -> GraphDrawing:
        check_node_count(self.count(), is_drawn=False)
        plan = self._planner(recipe)
        if plan.is_dataflow:
            return replace(build_call_graph(plan.dependences), title="Calls after the recipe")
        return build_task_graph(plan, list(plan.iter_tasks()))

    def _render_drawing(self, suffix: str, drawing: GraphDrawing) -> str:
        name, colours = self._program.name, self._get_colours([drawing])
        if suffix == ".html":
            return self._render_page([drawing])
        if suffix == ".svg":
            return svg.draw_graph(drawing, f"{self._title}. {drawing.title}", colours)
        if suffix == ".dot":
            return exports.export_drawing_dot(drawing, name, colours)
        return exports.export_drawing_json(drawing, name)

    def _render_statements(self, suffix: str) -> str:
        if suffix == ".html":
            return self._render_page([])
        if suffix == ".svg":
            return svg.draw_statements(self.symbolic, self._colours)
        if suffix == ".dot":
            return exports.export_statements_dot(self.symbolic, self._colours)
        return exports.export_statements_json(self.symbolic)

    def _render_page(self, drawings: list[GraphDrawing]) -> str:
        """Return an HTML page. The optional second drawing is the graph of Dask tasks."""
        colours = self._get_colours(drawings)
        tabs = [page.build_graph_tab(drawing) for drawing in drawings]
        tabs.append(page.build_program_tab(self.symbolic, colours))
        fields = self._summary_fields | _summarize_task_graph(drawings[1] if drawings[1:] else None)
        return page.render_page(self._title, fields, colours, tabs)

    def _get_colours(self, drawings: list[GraphDrawing]) -> dict[str, str]:
        """Return a colour for each kernel, including those that a recipe introduces."""
        return svg.assign_colours([*self._colours, *(n.kernel for p in drawings for n in p.nodes)])


def _add_scroll_bars(svg_text: str) -> str:
    return f'<div style="overflow: auto">{svg_text}</div>'


def _summarize_task_graph(task_graph: GraphDrawing | None) -> SummaryFields:
    if task_graph is None:
        return {}
    width = compute_width([node.parents for node in task_graph.nodes])
    tasks = format_count(len(task_graph.nodes), task_graph.node_noun)
    depth = len(task_graph.highlighted)
    return {"after the recipe": f"{tasks}, critical path {depth:,}, width {width:,}"}
