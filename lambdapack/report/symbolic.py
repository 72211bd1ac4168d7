"""A program in SSA form, and as a graph of statements whose size does not depend on the grid."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from lambdapack.analysis import Dependences
from lambdapack.analysis.rewriting import map_expressions
from lambdapack.analysis.ssa_construction import build_ssa
from lambdapack.analysis.ssa_ir import Definition, Phi, SSAStatement, VersionReference
from lambdapack.ir import Expr, Loop
from lambdapack.report.formulas import derive_count_formula
from lambdapack.report.grids import count_statement_calls
from lambdapack.report.notation import Notation

#: Longer scalar arguments are elided, so that the tile arguments stay readable.
MAX_SCALAR_LENGTH = 32


@dataclass(frozen=True)
class StatementEdge:
    """One source of a tile argument. Its field names are keys of the JSON export."""

    tile: str  # as the program names it
    value: str  # its SSA name, with the index relation and its condition
    writer: int | None  # a statement's number, or None for an initial value


@dataclass(frozen=True)
class StatementNode:
    """A statement as a graph node. Its field names are keys of the JSON export."""

    number: int
    kernel: str
    defines: str
    count: int
    formula: str
    flows: list[StatementEdge]


class SymbolicGraph:
    """The graph of statements, without those that the scalar parameters' values disable."""

    def __init__(self, dependences: Dependences) -> None:
        self._program, self._notation = dependences.program, Notation(dependences)
        self._ssa = build_ssa(map_expressions(self._notation.simplify_expression, self._program))
        self.name, self.legend = self._program.name, self._notation.legend
        counts = count_statement_calls(dependences)
        self.nodes = [
            StatementNode(
                item.number,
                item.statement.kernel.name,
                self._format_targets(item),
                counts[item.number],
                derive_count_formula(dependences, item.number, self._notation),
                list(dict.fromkeys(edge for phi in item.reads for edge in self._list_edges(phi))),
            )
            for item in self._ssa.statements
        ]

    def ssa(self) -> str:
        """Return the SSA form. `A_3[k, i]` is what statement 3 writes to A in that iteration."""
        program, notation = self._program, self._notation
        lines = [f"def {self.name}({', '.join(matrix.name for matrix in program.inputs)}):"]
        lines += [f"    {line}" for line in self.legend]
        open_scope: list = []
        for node, item in zip(self.nodes, self._ssa.statements):
            scope = [level for level in item.statement.scope if not notation.is_always_true(level)]
            for depth, level in enumerate(scope, 1):
                if scope[:depth] != open_scope[:depth]:
                    lines.append(f"{'    ' * depth}{notation.format_header(level)}:")
            open_scope, indent = scope, "    " * (len(scope) + 1)
            comment = ", ".join(map(notation.format_access, item.statement.targets))
            if not node.formula.startswith(("sum(", "1 if")):
                comment += f"; tasks: {node.formula}"
            lines.append(f"{indent}# {comment}")
            lines.append(f"{indent}{node.defines} = {self._format_call(item)}")
        results = (self._format_phi(r) if isinstance(r, Phi) else r.name for r in self._ssa.results)
        return "\n".join([*lines, f"    return {', '.join(results)}"])

    def _format_call(self, item: SSAStatement) -> str:
        arguments, reads = [], iter(item.reads)
        for argument in item.statement.arguments:
            if isinstance(argument.value, Expr):
                text = self._notation.format_expression(argument.value)
                text = text if len(text) <= MAX_SCALAR_LENGTH else "…"
            else:
                text = self._format_phi(next(reads))
            arguments.append(f"{argument.parameter}={text}" if argument.by_keyword else text)
        return f"{item.statement.kernel.name}({', '.join(arguments)})"

    def _format_phi(self, phi: Phi) -> str:
        values = [edge.value for edge in self._list_edges(phi)]
        is_plain = len(values) == 1 and not any(v.loops or v.conditions for v in phi.versions)
        text = values[0] if is_plain else f"φ({', '.join(values)})"
        if (loop := phi.access.slice_loop) and not _is_printable_as_slice(phi, loop):
            return f"[{text} {self._notation.format_header(loop)}]"
        return text

    def _list_edges(self, phi: Phi) -> list[StatementEdge]:
        loop = phi.access.slice_loop
        loop = loop if loop and _is_printable_as_slice(phi, loop) else None
        tile = self._notation.format_access(replace(phi.access, slice_loop=loop))
        return [StatementEdge(tile, tile, None)] * phi.may_be_initial + [
            StatementEdge(tile, self._format_version(version, loop), version.definition.statement)
            for version in phi.versions
        ]

    def _format_version(self, version: VersionReference, slice_loop: Loop | None) -> str:
        notation = self._notation
        index = notation.format_indices(version.index, slice_loop)
        clauses = [self._format_name(version.definition) + index]
        clauses += map(notation.format_header, version.loops)
        if version.conditions:
            clauses.append(f"if {notation.format_inequalities(version.conditions)}")
        return " ".join(clauses)

    def _format_targets(self, item: SSAStatement) -> str:
        statement, names = item.statement, []
        for target_index, target in enumerate(statement.targets):
            loops = (*statement.loops, target.slice_loop) if target.slice_loop else statement.loops
            index = tuple(loop.variable.expr for loop in loops)
            version = VersionReference(Definition(item.number, target_index), index)
            names.append(self._format_version(version, target.slice_loop))
        return ", ".join(names)

    def _format_name(self, definition: Definition) -> str:
        number, index = definition
        names = [target.matrix.name for target in self._program.statements[number].targets]
        name = re.sub(r"^\(|\)$", "", names[index]).replace(", ", "_")  # `(t, u)` names a temporary
        return f"{name}_{number}" + f"_{index}" * (names.count(names[index]) > 1)


def _is_printable_as_slice(phi: Phi, slice_loop: Loop) -> bool:
    """Return whether each version of a tile slice is a slice too, under one condition for all."""
    variable = slice_loop.variable
    for version in phi.versions:
        varying = [e.split_linear(variable) for e in version.index if variable in e.symbols]
        is_slice = len(varying) == 1 and varying[0] and varying[0][0].constant
        if not is_slice or version.loops or any(variable in e.symbols for e in version.conditions):
            return False
    return True
