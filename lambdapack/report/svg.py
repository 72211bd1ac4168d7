"""Draws graphs as SVG. ElementTree escapes all names and source lines."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable
from typing import Any
from xml.etree import ElementTree

from lambdapack.report.graph_drawing import GraphDrawing
from lambdapack.report.graph_layout import compute_layout
from lambdapack.report.symbolic import StatementNode, SymbolicGraph

# No red, which marks the critical path.
PALETTE = (
    *("#f2a93b", "#2fa37c", "#9a6fd0", "#3f88d4", "#e884b4", "#8fb339"),
    *("#45bfd0", "#a67c52", "#5c6bc0", "#d4c23f", "#78909c", "#1f6f66"),
)
TEXT_COLOUR, MUTED_COLOUR = "#1f2733", "#667085"
EDGE_COLOUR, HIGHLIGHT_COLOUR = "#7c8ba1", "#d92d3a"
SANS, MONO = "system-ui, Helvetica, Arial, sans-serif", "Menlo, 'DejaVu Sans Mono', monospace"
#: The width of a character of 12-pixel monospace.
CHARACTER_WIDTH = 7.25
MARGIN, HEADER_HEIGHT, LINE_HEIGHT = 24, 76, 19
#: Graphs of up to this many nodes have labelled boxes, and larger ones have dots.
MAX_LABELLED_NODES = 60


class _SvgElement(ElementTree.Element):
    def add(self, tag: str, text: str | None = None, /, **attributes: Any) -> _SvgElement:
        """Append a child element and return it."""
        self.append(child := _SvgElement(tag, _format_attributes(**attributes)))
        child.text = text
        return child


def assign_colours(kernels: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(kernels), itertools.cycle(PALETTE)))


def draw_graph(drawing: GraphDrawing, title: str, colours: dict[str, str]) -> str:
    nodes = drawing.nodes
    columns, rows = compute_layout([node.parents for node in nodes])
    depth, height = max(columns, default=0), max(rows, default=0)
    is_labelled = len(nodes) <= MAX_LABELLED_NODES
    if is_labelled:
        longest = max((max(1.2 * len(n.kernel), len(n.label)) for n in nodes), default=0)
        half_width, dy = longest * 3.1 + 7, 52.0
        dx, half_height = 2 * half_width + 30, 18.0
    else:
        dx, dy = min(60, max(5, 1150 / (depth + 1))), min(24, max(1.2, 520 / (height + 1)))
        half_width = half_height = max(1.6, min(5.5, dx / 3, dy / 2))
    xs = [round(MARGIN + half_width + dx * column, 1) for column in columns]
    ys = [round(HEADER_HEIGHT + half_height + dy * row, 1) for row in rows]
    width = 2 * (MARGIN + half_width) + dx * depth
    root = _create_canvas(title, width, HEADER_HEIGHT + 2 * half_height + dy * height)
    legend, present = root.add("text", x=MARGIN, y=56), {node.kernel for node in nodes}
    entries = [(name, colour) for name, colour in colours.items() if name in present]
    for name, colour in *entries, (drawing.highlight_label, HIGHLIGHT_COLOUR):
        legend.add("tspan", "● ", fill=colour).tail = name + "\xa0" * 4

    def add_edges(edges: Iterable[tuple[int, int]], **style: Any) -> None:
        inset = half_width if is_labelled else 0
        parts = []
        for a, b in edges:
            left, right = xs[b] - dx + inset, xs[b] - inset
            middle = (left + right) / 2
            turn = f"C{middle:g} {ys[a]} {middle:g} {ys[b]} {right:g} {ys[b]}"
            parts.append(f"M{xs[a] + inset:g} {ys[a]}H{left:g}{turn}")
        root.add("path", d="".join(parts), fill="none", **style)

    opacity = min(0.8, max(0.12, 9 / (1 + len(nodes)) ** 0.5))
    line_width = 1 if is_labelled else 0.6
    add_edges(drawing.edges, stroke=EDGE_COLOUR, stroke_opacity=opacity, stroke_width=line_width)
    add_edges(sorted(drawing.highlighted_edges), stroke=HIGHLIGHT_COLOUR, stroke_width=2)
    highlighted = set(drawing.highlighted)
    highlight = {"stroke": HIGHLIGHT_COLOUR, "stroke_width": min(2.5, half_width / 2)}
    size = {"width": 2 * half_width, "height": 2 * half_height, "rx": 7}
    for index, (node, x, y) in enumerate(zip(nodes, xs, ys)):
        group = root.add("g")
        group.add("title", node.name)
        outline = highlight if index in highlighted else {}
        if not is_labelled:
            group.add("circle", cx=x, cy=y, r=half_width, fill=colours[node.kernel], **outline)
            continue
        box = {"x": x - half_width, "y": y - half_height, **size}
        group.add("rect", fill="white", **box)
        group.add("rect", fill=colours[node.kernel], fill_opacity=0.5, **box, **outline)
        group.add("text", node.kernel, x=x, y=y - 2, text_anchor="middle", font_weight=600)
        group.add("text", node.label, x=x, y=y + 12, text_anchor="middle", font_size=10)
    return ElementTree.tostring(root, "unicode")


def draw_statements(graph: SymbolicGraph, colours: dict[str, str]) -> str:
    """Draw a box for each statement, with a line of text for each incoming edge."""
    tile_width = max((len(edge.tile) for node in graph.nodes for edge in node.flows), default=0)
    texts = {node.number: _format_lines(node, tile_width) for node in graph.nodes}
    column_count = max((len(line) for lines in texts.values() for line in lines), default=0)
    width = 28 + CHARACTER_WIDTH * column_count
    heights = [LINE_HEIGHT * len(lines) + 14 for lines in texts.values()]
    tops = dict(zip(texts, itertools.accumulate([h + 14 for h in heights], initial=HEADER_HEIGHT)))

    def get_line_y(number: int, line: int) -> float:
        return tops[number] + LINE_HEIGHT * (line + 0.5) + 4 + 6 * (line > 0)

    arrivals: dict[int, list[float]] = {}
    for node in graph.nodes:
        for line, edge in enumerate(node.flows, len(texts[node.number]) - len(node.flows)):
            if edge.writer is not None:
                arrivals.setdefault(edge.writer, []).append(get_line_y(node.number, line))
    tracks = _assign_tracks({n: [get_line_y(n, 0), *ends] for n, ends in arrivals.items()})
    left = MARGIN + 26 + 14 * max(tracks.values(), default=0)
    bottom = HEADER_HEIGHT + sum(heights) + 14 * (len(heights) - 1)
    title = f"{graph.name}: statements and their dependences"
    root = _create_canvas(title, left + width + MARGIN, bottom)
    root.add("text", ",  ".join(graph.legend), x=MARGIN, y=56, font_family=MONO, fill=MUTED_COLOUR)
    for node, height in zip(graph.nodes, heights):
        number, colour = node.number, colours[node.kernel]
        box = {"x": left, "y": tops[number], "width": width, "rx": 6}
        root.add("rect", height=height, fill="white", stroke=colour, **box)
        root.add("rect", height=LINE_HEIGHT + 8, fill=colour, fill_opacity=0.4, **box)
        for line, text in enumerate(texts[number]):
            is_count = 0 < line < len(texts[number]) - len(node.flows)
            fill = MUTED_COLOUR if is_count else TEXT_COLOUR
            style = {"font_weight": 400 if line else 700, "fill": fill}
            y = get_line_y(number, line) + 4
            root.add("text", text.replace(" ", "\xa0"), x=left + 12, y=y, font_family=MONO, **style)
        for end in arrivals.get(number, ()):
            start, x = get_line_y(number, 0), left - 26 - 14 * tracks[number]
            turn = 8 if end > start else -8
            path = f"M{left} {start}H{x + 8}q-8 0 -8 {turn}V{end - turn}q0 {turn} 8 {turn}"
            path += f"H{left - 7}"
            root.add("path", d=path, fill="none", stroke=colour, stroke_width=1.8)
            root.add("path", d=f"M{left} {end}l-8 -4v8z", fill=colour)
    return ElementTree.tostring(root, "unicode")


def _format_lines(node: StatementNode, tile_width: int) -> list[str]:
    count = f"tasks: {node.formula}" + f" = {node.count:,}" * (node.formula != str(node.count))
    lines = [f"{node.number}  {node.defines} = {node.kernel}", *textwrap.wrap(count, 90)]
    for edge in node.flows:
        source = "initial" if edge.writer is None else edge.value
        lines.append(f"{edge.tile:{tile_width}}  ← {source}")
    return lines


def _assign_tracks(ends: dict[int, list[float]]) -> dict[int, int]:
    """Assign a vertical track to each writer's edges, with no overlap and the shortest inside."""
    tracks: dict[int, int] = {}
    for writer, span in sorted(ends.items(), key=lambda item: max(item[1]) - min(item[1])):
        used_tracks = {
            t for w, t in tracks.items() if min(ends[w]) < max(span) and min(span) < max(ends[w])
        }
        tracks[writer] = next(track for track in itertools.count() if track not in used_tracks)
    return tracks


def _create_canvas(title: str, width: float, bottom: float) -> _SvgElement:
    width, height = round(max(width, 2 * MARGIN + 9 * len(title), 640)), round(bottom + MARGIN)
    root = _SvgElement("svg", xmlns="http://www.w3.org/2000/svg")
    root.attrib |= _format_attributes(width=width, height=height, viewBox=f"0 0 {width} {height}")
    root.attrib |= _format_attributes(font_family=SANS, font_size=12, fill=TEXT_COLOUR)
    root.add("rect", width=width, height=height, fill="white")
    root.add("text", title, x=MARGIN, y=32, font_size=16, font_weight=600)
    return root


def _format_attributes(**values: Any) -> dict[str, str]:
    return {
        name.replace("_", "-"): f"{value:g}" if isinstance(value, float) else str(value)
        for name, value in values.items()
    }
