"""Infers which axes need the same tile size, from how indices and kernels use them.

`A[k, k]` is a diagonal block only if tile k starts at the same element on both axes. In general,
two axes are related if a chain of index expressions, loop bounds, conditions and operands of
products connects them. An expression in the tile sizes of two axes converts between them, and so
relates nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import NamedTuple

from lambdapack.ir import Access, Apply, Axis, Expr, Guard, Loop, ProgramIR, Statement, Symbol
from lambdapack.ir.expr import AND, NOT, OR, ZERO, split_condition
from lambdapack.kernels import hermitian, potrf, scale, trsm
from lambdapack.kernels.definition import get_signature

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
#: For a kernel or its `computes`: subscripts of its tile arguments and its result, as in einsum.
#: An elementwise kernel has none.
_SUBSCRIPTS: dict[Hashable, str] = {
    **dict.fromkeys(("add", "copy", "zero", scale), ""),
    "gemm": "ij ik kj ij",
    "multiply": "ik kj ij",
    "syrk": "ii ik ii",
    "transpose": "ij ji",
    potrf: "ii ii",
    hermitian: "ii ii",
    trsm: "ii ij ij",
}
#: For each option that transposes an operand: that operand's index, and the option's default.
_TRANSPOSING_OPTIONS: dict[Hashable, dict[str, tuple[int, str]]] = {
    "gemm": {"trans_a": (1, "N"), "trans_b": (2, "N")},
    "multiply": {"trans_a": (0, "N"), "trans_b": (1, "N")},
    "syrk": {"trans": (1, "N")},
    trsm: {"side": (1, "left")},
}


class AxisGroups(NamedTuple):
    """Two partitions of the inputs' axes, and the assertions that can override them."""

    #: Unequal tile sizes within a group would change what the program computes.
    required: list[list[Axis]]
    #: Also joins all axes of each statement, since its kernel may assume square tiles. The shipped
    #: programs are exempt: they are tested on tiles of any shape.
    preferred: list[list[Axis]]
    #: Pairs of axes whose tile counts are asserted to be equal.
    equal_counts: list[tuple[Axis, ...]]
    #: Whether an assertion compares the tile sizes of axes that are not asserted equal.
    asserts_tile_ratio: bool


@functools.lru_cache(maxsize=256)
def group_related_axes(program: ProgramIR) -> AxisGroups:
    relations = _AxisRelations(program)
    for statement in program.statements:
        relations.add_indices(statement)
        relations.add_operands(statement)
    required = relations.list_groups()
    for statement in program.statements:
        if not Path(statement.span.file).is_relative_to(_PACKAGE_DIRECTORY):
            relations.merge_sets(axis for a in statement.accesses for axis in _get_axes(a))
    conditions = [requirement.condition for requirement in program.requirements]
    equated = [
        tuple(axis for axis in relations.axes if axis.count in part.symbols)
        for condition in conditions
        for part in split_condition(condition, AND)
        if isinstance(part.atom, Apply) and part.atom.operation == ZERO
    ]
    comparisons = (part for c in conditions for part in split_condition(c, AND, OR, NOT))
    return AxisGroups(
        required,
        relations.list_groups(),
        [pair for pair in equated if len(pair) == 2],
        any(map(relations.mixes_tile_sizes, comparisons)),
    )


class _AxisRelations:
    """Disjoint sets of axes, loop variables and index positions of pages."""

    def __init__(self, program: ProgramIR) -> None:
        self._constants: dict[Hashable, object] = dict(program.constants)
        self.axes = [axis for matrix in program.inputs for axis in matrix.axes]
        self._parents: dict[Hashable, Hashable] = {}
        for requirement in program.requirements:
            for pair in requirement.equal_axes:
                self.merge_sets(pair)
        self._asserted_classes = {axis: self._find_root(axis) for axis in self.axes}
        self._nodes: dict[Symbol, Hashable] = {axis.count: axis for axis in self.axes}

    def merge_sets(self, nodes: Iterable[Hashable]) -> None:
        roots = [self._find_root(node) for node in nodes]
        self._parents.update({root: roots[0] for root in roots if root != roots[0]})

    def list_groups(self) -> list[list[Axis]]:
        groups: dict[Hashable, list[Axis]] = {}
        for axis in self.axes:
            groups.setdefault(self._find_root(axis), []).append(axis)
        return list(groups.values())

    def mixes_tile_sizes(self, expression: Expr) -> bool:
        axes = (axis for axis in self.axes if axis.tile in expression.symbols)
        return len({self._asserted_classes[axis] for axis in axes}) > 1

    def add_indices(self, statement: Statement) -> None:
        for level in statement.scope:
            if isinstance(level, Guard):
                for comparison in split_condition(level.condition, AND, OR, NOT):
                    self.merge_sets(self._list_nodes(comparison))
            else:
                self._add_loop(level)
        for access in statement.accesses:
            if access.slice_loop:
                self._add_loop(access.slice_loop)
            matrix = access.matrix
            for position, index in enumerate(access.index, -len(matrix.leading)):
                is_axis = matrix.axes and position >= 0
                node = matrix.axes[position] if is_axis else (matrix.number, position)
                self.merge_sets([node, *self._list_nodes(index)])
        for scalar in statement.scalars:
            self.merge_sets(self._list_nodes(scalar))

    def add_operands(self, statement: Statement) -> None:
        kernel = statement.kernel.computes or statement.kernel
        if kernel not in _SUBSCRIPTS:
            return
        order = list(get_signature(statement.kernel.function).parameters)
        arguments = [a for name in order for a in statement.arguments if a.parameter == name]
        accesses = [a.value for a in arguments if isinstance(a.value, Access)]
        operands = [_get_axes(access) for access in (*accesses, *statement.targets)]
        subscripts = _SUBSCRIPTS[kernel].split() or ["ij"] * len(operands)
        options = {a.parameter: a.value for a in arguments if isinstance(a.value, Expr)}
        for name, (index, default) in _TRANSPOSING_OPTIONS.get(kernel, {}).items():
            if name not in options:
                continue
            if (symbol := options[name].atom) not in self._constants:
                subscripts[index] = ""  # It may be either way.
            elif self._constants[symbol] != default:
                subscripts[index] = subscripts[index][::-1]
        if kernel is trsm:
            subscripts[2] = subscripts[1]
        labelled = [pair for pairs in map(zip, subscripts, operands) for pair in pairs]
        for letter in "ijk":
            self.merge_sets(axis for label, axis in labelled if label == letter)

    def _add_loop(self, loop: Loop) -> None:
        self._nodes[loop.variable] = loop.variable
        for bound in loop.bounds:
            self.merge_sets([loop.variable, *self._list_nodes(bound)])

    def _list_nodes(self, expression: Expr) -> list[Hashable]:
        symbols = () if self.mixes_tile_sizes(expression) else expression.symbols
        return [self._nodes[symbol] for symbol in symbols if symbol in self._nodes]

    def _find_root(self, node: Hashable) -> Hashable:
        while node in self._parents:
            node = self._parents[node]
        return node


def _get_axes(access: Access) -> tuple[Hashable, ...]:
    """Pages have no axes, but pass on those of the tiles that they hold."""
    return access.matrix.axes or ((access.matrix.number, "rows"), (access.matrix.number, "cols"))
