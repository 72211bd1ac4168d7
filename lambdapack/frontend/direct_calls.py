"""Replaces generated kernels by the tuned kernels that they would call, where types allow.

A recognised expression is compiled to a kernel that tests its operands, and calls a tuned kernel
if they qualify. Once a call's input types are known, the test can often be proved to pass. The
statement then calls the tuned kernel itself, so that recipe steps recognise it.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from lambdapack import kernels
from lambdapack.ir import Access, Argument, Axis, Expr, Matrix, ProgramIR, Statement, Symbol
from lambdapack.ir.nodes import COMMON_DTYPE
from lambdapack.kernels import Kernel
from lambdapack.kernels.blas.layout import PREFIXES

#: Given matrices of one BLAS type and real scalars, these return a matrix of that type.
_TYPE_PRESERVING_KERNELS = {getattr(kernels, name) for name in kernels.__all__} - {kernels.add}


@dataclass(frozen=True)
class DirectCall:
    kernel: Kernel
    #: For each tile parameter of `kernel`, the position of its argument in the generated kernel.
    positions: dict[str, int]
    options: dict[str, Expr]
    #: These replace `options` for a real type. Recipe steps need "C" for a transposed real tile.
    real_options: dict[str, Expr] = field(default_factory=dict)


@dataclass
class DirectCalls:
    #: By generated kernel.
    calls: dict[Kernel, DirectCall] = field(default_factory=dict)
    #: The generated kernels that are like those in `_TYPE_PRESERVING_KERNELS`.
    type_preserving: set[Kernel] = field(default_factory=set)

    def find_uniform_matrices(self, program: ProgramIR, widening: set[Symbol]) -> set[Matrix]:
        """Return the matrices that hold only 2-D tiles of the inputs' type, if those have one."""
        dtypes = {COMMON_DTYPE.expr, *(matrix.dtype for matrix in program.inputs)}
        uniform = {matrix for matrix in program.matrices if matrix.dtype in dtypes}

        def is_uniform(statement: Statement) -> bool:
            return (
                statement.kernel in self.type_preserving | _TYPE_PRESERVING_KERNELS
                and all(read.matrix in uniform for read in statement.reads)
                and not any(scalar.symbols & widening for scalar in statement.scalars)
            )

        while others := uniform.intersection(
            target.matrix for s in program.statements if not is_uniform(s) for target in s.targets
        ):
            uniform -= others
        return uniform

    def rewrite_program(
        self, program: ProgramIR, uniform: set[Matrix], dtype: np.dtype, unit_axes: frozenset[Axis]
    ) -> ProgramIR:
        """All inputs have `dtype`. NumPy would broadcast along `unit_axes`, which have size 1."""

        def rewrite_statement(statement: Statement) -> Statement:
            call = self.calls.get(statement.kernel)
            if not (call and all(read.matrix in uniform for read in statement.reads)):
                return statement
            tiles = {name: statement.arguments[n].value for name, n in call.positions.items()}
            if call.kernel is kernels.gemm and _may_broadcast(call, tiles, unit_axes):
                return statement
            options = call.options | (call.real_options if dtype.kind == "f" else {})
            arguments = [Argument(tile, name, False) for name, tile in tiles.items()]
            arguments += [Argument(value, name, True) for name, value in options.items()]
            return replace(statement, kernel=call.kernel, arguments=tuple(arguments))

        if dtype not in PREFIXES:
            return program
        return replace(program, statements=tuple(map(rewrite_statement, program.statements)))


def _may_broadcast(call: DirectCall, tiles: dict, unit_axes: frozenset[Axis]) -> bool:
    def is_unit(access: Access, axis: int, default: bool) -> bool:
        return access.matrix.axes[axis] in unit_axes if access.matrix.axes else default

    row_axis, column_axis = "trans_a" in call.options, "trans_b" not in call.options
    return any(
        is_unit(tiles[name], factor_axis, bool(unit_axes)) and not is_unit(tiles["c"], axis, False)
        for axis, (name, factor_axis) in enumerate([("a", row_axis), ("b", column_axis)])
    )
