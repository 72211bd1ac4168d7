"""Builds a self-contained HTML page with a tab for each view. `page.js` draws them with Plotly."""

from __future__ import annotations

import html
import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from lambdapack.plan import FusedTask, Plan
from lambdapack.report.formatting import SummaryFields
from lambdapack.report.graph_drawing import MAX_DRAWN_NODES, GraphDrawing, build_task_graph
from lambdapack.report.graph_layout import compute_layout
from lambdapack.report.svg import EDGE_COLOUR, HIGHLIGHT_COLOUR, MAX_LABELLED_NODES, draw_statements
from lambdapack.report.symbolic import SymbolicGraph
from lambdapack.report.timeline import Interval, downsample_intervals, group_by_thread

Tab = dict[str, Any]


def render_page(
    title: str, fields: SummaryFields, colours: dict[str, str], tabs: Sequence[Tab]
) -> str:
    from plotly.offline import get_plotlyjs

    data: dict[str, Any] = {"fields": list(fields.items()), "tabs": tabs}
    data |= {"colours": list(colours.items()), "maxLabelled": MAX_LABELLED_NODES}
    data |= {"edge": EDGE_COLOUR, "highlight": HIGHLIGHT_COLOUR}
    template, script = (
        (files(__package__) / name).read_text(encoding="utf-8") for name in ("page.html", "page.js")
    )
    # Escaping "<" prevents the data from closing its script element.
    return Template(template).substitute(
        title=html.escape(title),
        data=json.dumps(data).replace("<", "\\u003c"),
        plotly=get_plotlyjs(),
        script=script,
    )


def build_graph_tab(drawing: GraphDrawing) -> Tab:
    columns, rows = compute_layout([node.parents for node in drawing.nodes])
    nodes = [vars(node) | {"x": x, "y": y} for node, x, y in zip(drawing.nodes, columns, rows)]
    tab = {"kind": "tasks", "title": drawing.title, "nodes": nodes}
    return tab | {"highlighted": drawing.highlighted, "highlightLabel": drawing.highlight_label}


def build_task_tabs(title: str, plan: Plan, tasks: Sequence[FusedTask]) -> list[Tab]:
    """Return a tab for the graph of `tasks`, or none if it is empty or too large to draw."""
    is_drawn = 0 < len(tasks) <= MAX_DRAWN_NODES
    return [build_graph_tab(build_task_graph(plan, tasks)) | {"title": title}] if is_drawn else []


def build_program_tab(graph: SymbolicGraph, colours: dict[str, str]) -> Tab:
    svg = draw_statements(graph, colours)
    return {"kind": "program", "title": "Program", "svg": svg, "ssa": graph.ssa()}


def build_timeline_tab(title: str, intervals: Sequence[Interval]) -> Tab:
    by_thread = group_by_thread(downsample_intervals(intervals, MAX_DRAWN_NODES))
    bars = [
        {"row": row, "start": i.start, "stop": i.stop, "kernel": i.name, "details": i.details()}
        for row, thread_intervals in enumerate(by_thread.values())
        for i in thread_intervals
    ]
    return {"kind": "timeline", "title": title, "rows": [*map(", ".join, by_thread)], "bars": bars}


def build_curve_tab(
    title: str, labels: tuple[str, str], points: Sequence[tuple[float, float]], **options: Any
) -> Tab:
    """Describe a line plot. `options` are `logarithmic`, and `level`: a y value and its label."""
    return {"kind": "curve", "title": title, "labels": labels, "points": points, **options}
