"""Removes the zero fill of a tile that is already zero."""

from dataclasses import dataclass

from lambdapack.ir import ProgramIR
from lambdapack.ir.nodes import COMMON_DTYPE
from lambdapack.transforms.dataflow import get_dataflow
from lambdapack.transforms.editing import get_family, is_same_tile, replace_statement
from lambdapack.transforms.semantics import get_semantics
from lambdapack.transforms.step import Rewrite, register, require


@register
@dataclass(frozen=True)
class DropZeroFills(Rewrite):
    name = "drop_zero_fills"

    def rewrite(self, program: ProgramIR, number: int) -> ProgramIR:
        statement = program.statements[number]
        (source,), (target,) = get_semantics(program, statement, "zero").tiles, statement.targets
        dataflow, matrix = get_dataflow(program), target.matrix
        require(matrix.kind == "zeros", f"{matrix.name} does not start as zeros")
        if not is_same_tile(source, target):
            same_index = source.index[-2:] == target.index[-2:] and dataflow.is_constant(source)
            same_tiling = all(map(dataflow.have_equal_tiling, source.matrix.axes, matrix.axes))
            require(same_index and same_tiling, "the fill may change the tile's shape")
            # Declared computations promote the fill to the common dtype themselves.
            readers = map(dataflow.get_statement, dataflow.reads[get_family(target)])
            widens = matrix.dtype.atom == COMMON_DTYPE and all(r.kernel.computes for r in readers)
            require(source.matrix.dtype == matrix.dtype or widens, "the fill may change the type")
        is_unwritten = dataflow.is_unwritten(dataflow.create_use(number, target))
        require(is_unwritten, "the tile may be written earlier")
        return replace_statement(program, number)
