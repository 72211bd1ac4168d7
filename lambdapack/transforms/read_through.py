"""Copy propagation: the readers of a copy or a transpose read its source instead."""

from dataclasses import dataclass, replace

from lambdapack import kernels
from lambdapack.ir import Access, ProgramIR, Statement
from lambdapack.transforms.dataflow import get_dataflow
from lambdapack.transforms.editing import (
    is_injective,
    replace_call,
    replace_read,
    replace_statement,
)
from lambdapack.transforms.semantics import get_semantics
from lambdapack.transforms.step import Rewrite, register, require

#: For each computation, the option that transposes each of its tiles.
_TRANSPOSE_OPTIONS = {
    "gemm": {1: "trans_a", 2: "trans_b"},
    "multiply": {0: "trans_a", 1: "trans_b"},
    "syrk": {1: "trans"},
}


@register
@dataclass(frozen=True)
class ReadThrough(Rewrite):
    """The index map is composed into each reader, and a transposition becomes a BLAS flag."""

    name = "read_through"

    def rewrite(self, program: ProgramIR, number: int) -> ProgramIR:
        semantics = get_semantics(program, program.statements[number], "copy", "transpose")
        dataflow, edited = get_dataflow(program), list(program.statements)
        readers = dataflow.find_readers(number)
        require(all(r.statement_index != number for r in readers), "it may read its own results")
        for read in readers:
            source = dataflow.relocate_producer(number, read).reads[0]
            source = replace(source, slice_loop=read.access.slice_loop)
            variables = [source.slice_loop.variable] if source.slice_loop else []
            require(is_injective(variables, source.index), "a tile slice would repeat a tile")
            index = read.statement_index
            if semantics.name == "copy":
                edited[index] = replace_read(edited[index], read.access, source)
            else:
                flag = "C" if _is_conjugate(semantics.get_constant("conjugate")) else "T"
                edited[index] = _fold_transpose(program, edited[index], read.access, source, flag)
        return replace_statement(replace(program, statements=tuple(edited)), number)


def _is_conjugate(value: object) -> bool:
    require(value in (True, False), "its conjugate is neither True nor False")
    return bool(value)


def _fold_transpose(
    program: ProgramIR, reader: Statement, old: Access, new: Access, flag: str
) -> Statement:
    semantics = get_semantics(program, reader, *_TRANSPOSE_OPTIONS, "copy", "transpose")
    index = next(index for index, tile in enumerate(semantics.tiles) if tile is old)
    line = f"line {reader.span.line}"
    no_flag_reason = f"{line} would have to conjugate without transposing, which BLAS cannot"
    if semantics.name == "copy":
        return semantics.build_statement(kernels.transpose, new, conjugate=flag == "C")
    if semantics.name == "transpose":
        require(_is_conjugate(semantics.get_constant("conjugate")) == (flag == "C"), no_flag_reason)
        return replace_call(reader, kernels.copy, new)
    require(index in _TRANSPOSE_OPTIONS[semantics.name], f"{line} updates the transposed tile")
    option = _TRANSPOSE_OPTIONS[semantics.name][index]
    current = semantics.get_constant(option)
    require(current in ("N", flag) and (semantics.name != "syrk" or flag == "C"), no_flag_reason)
    tiles = (*semantics.tiles[:index], new, *semantics.tiles[index + 1 :])
    options = {option: flag if current == "N" else "N"}
    return semantics.build_statement(getattr(kernels, semantics.name), *tiles, **options)
