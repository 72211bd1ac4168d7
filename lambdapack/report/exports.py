"""Exports graphs as DOT and JSON."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from pathlib import Path

from lambdapack.report.graph_drawing import GraphDrawing
from lambdapack.report.svg import HIGHLIGHT_COLOUR
from lambdapack.report.symbolic import SymbolicGraph

FORMAT_VERSION = 1
GRAPH_SUFFIXES = (".html", ".svg", ".dot", ".json")

FilePath = str | os.PathLike[str]


def validate_output_path(path: FilePath, suffixes: tuple[str, ...]) -> Path:
    """Return `path` if it has one of `suffixes` and its directory exists, and raise otherwise."""
    file = Path(path).expanduser()
    if file.suffix.lower() not in suffixes:
        raise ValueError(f"path {path} must end in one of {', '.join(suffixes)}")
    if not file.absolute().parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no directory {file.parent}")
    return file


def export_drawing_json(drawing: GraphDrawing, name: str) -> str:
    tasks = [
        {"id": index, "kernel": node.kernel, "parents": node.parents, **node.details}
        for index, node in enumerate(drawing.nodes)
    ]
    highlighted = {drawing.highlight_label.replace(" ", "_"): drawing.highlighted}
    return _format_json("lambdapack-tasks", program=name, tasks=tasks, **highlighted)


def export_statements_json(graph: SymbolicGraph) -> str:
    statements = [asdict(node) for node in graph.nodes]
    content = {"program": graph.name, "sizes": graph.legend, "statements": statements}
    return _format_json("lambdapack-statements", **content)


def export_drawing_dot(drawing: GraphDrawing, name: str, colours: dict[str, str]) -> str:
    highlighted, style = set(drawing.highlighted), f'color="{HIGHLIGHT_COLOUR}" penwidth=2.5'
    lines = []
    for index, node in enumerate(drawing.nodes):
        label, outline = [node.kernel, node.label], style * (index in highlighted)
        lines.append(_format_dot_node(index, label, colours[node.kernel], outline))
    for edge in drawing.edges:
        lines.append("{} -> {}".format(*edge) + f" [{style}]" * (edge in drawing.highlighted_edges))
    return _format_dot(name, lines)


def export_statements_dot(graph: SymbolicGraph, colours: dict[str, str]) -> str:
    nodes = []
    for node in graph.nodes:
        label = [f"{node.defines} = {node.kernel}", f"tasks: {node.formula}"]
        nodes.append(_format_dot_node(node.number, label, colours[node.kernel]))
    edges = [
        f"{edge.writer} -> {node.number} [label={_quote_lines(f'{edge.tile} ← {edge.value}')}]"
        for node in graph.nodes
        for edge in node.flows
        if edge.writer is not None
    ]
    return _format_dot(graph.name, [f"label={_quote_lines(*graph.legend)}", *nodes, *edges])


def _format_json(kind: str, **content: object) -> str:
    return json.dumps({"format": kind, "version": FORMAT_VERSION, **content})


def _format_dot(name: str, lines: list[str]) -> str:
    style = 'node [shape=box style="rounded,filled" fontname=Helvetica]'
    return "\n  ".join([f"digraph {_quote_lines(name)} {{", style, *lines]) + "\n}\n"


def _format_dot_node(number: int, lines: list[str], colour: str, style: str = "") -> str:
    return f'{number} [label={_quote_lines(*lines)} fillcolor="{colour}80" {style}]'


def _quote_lines(*lines: str) -> str:
    # Graphviz reads backslash escapes and HTML entities inside quotes.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})
    return '"' + "\n".join(lines).translate(escapes) + '"'
