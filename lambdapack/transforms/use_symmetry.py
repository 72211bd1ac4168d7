"""Computes the product of a tile with its own transpose by SYRK, at half the flops."""

import contextlib
from dataclasses import dataclass
from typing import Any

from lambdapack.errors import RecipeError
from lambdapack.ir import ProgramIR
from lambdapack.ir.expr import NOT, apply_operation
from lambdapack.kernels import syrk
from lambdapack.kernels.generated import tuned
from lambdapack.kernels.variants import symmetric_gemm, symmetric_multiply
from lambdapack.transforms.dataflow import build_equalities, get_dataflow
from lambdapack.transforms.editing import (
    add_guard,
    build_nonnegative_test,
    get_family,
    replace_call,
    replace_statement,
)
from lambdapack.transforms.semantics import KernelSemantics, get_semantics
from lambdapack.transforms.step import Rewrite, register, require

_KERNELS = {"gemm": symmetric_gemm, "multiply": symmetric_multiply}


@register
@dataclass(frozen=True)
class UseSymmetry(Rewrite):
    """If the factors are the same tile in only some calls, those become a separate statement."""

    name = "use_symmetry"

    def rewrite(self, program: ProgramIR, number: int) -> ProgramIR:
        statement = program.statements[number]
        semantics = get_semantics(program, statement, *_KERNELS)
        a, b = semantics.tiles[-2:]
        require(get_family(a) == get_family(b), "its factors are tiles of different matrices")
        flags = {semantics.get_constant("trans_a"), semantics.get_constant("trans_b")}
        require(flags in ({"N", "T"}, {"N", "C"}), "exactly one factor must be transposed")
        same_index = build_equalities(a.index, b.index)
        may_be_equal = get_dataflow(program).is_possible(statement.scope, [same_index])
        require(may_be_equal, "its factors always differ")
        symmetric = semantics.build_statement(_KERNELS[semantics.name])
        if not same_index:
            return _update_one_triangle(
                replace_statement(program, number, symmetric), number, semantics
            )
        condition = build_nonnegative_test(*same_index)
        general = add_guard(statement, apply_operation(NOT, condition))
        program = replace_statement(program, number, add_guard(symmetric, condition), general)
        return _update_one_triangle(program, number, semantics)


def _update_one_triangle(program: ProgramIR, number: int, semantics: KernelSemantics) -> ProgramIR:
    """Use SYRK in place, if the result reaches only Cholesky factorizations of one triangle."""
    statement, options = program.statements[number], semantics.options
    has_factorization = any(other.kernel is tuned.potrf for other in program.statements)
    if not (has_factorization and semantics.name == "gemm"):
        return program
    with contextlib.suppress(RecipeError):
        flags = semantics.get_constant("trans_a"), semantics.get_constant("trans_b")
        scales = {name: options[name] for name in ("alpha", "beta") if name in options}
        require("C" in flags, "the product may not be Hermitian")
        require(
            all(type(semantics.get_constant(x)) in (int, float) for x in scales), "it is complex"
        )
        dataflow, triangles = get_dataflow(program), set[Any]()
        for read in dataflow.find_readers(number):
            if not (read.statement_index == number and read.access is statement.reads[0]):
                reader = dataflow.get_statement(read)
                require(reader.kernel is tuned.potrf, "the whole tile is read")
                triangles.add(next(a.value for a in reader.arguments if a.parameter == "lower"))
        require(len(triangles) == 1, "both triangles are read")
        trans = {"trans": options["trans_a"]} if flags[0] == "C" else {}
        update = replace_call(
            statement, syrk, *statement.reads[:2], **scales, **trans, lower=triangles.pop()
        )
        return replace_statement(program, number, update)
    return program
