"""Fuses a product whose only reader is a sum into an accumulating GEMM."""

from dataclasses import dataclass, replace

from lambdapack.ir import Access, Guard, ProgramIR, Statement
from lambdapack.ir.expr import NOT, ZERO, apply_operation
from lambdapack.kernels import add, gemm
from lambdapack.transforms.dataflow import AccessInstance, DataFlow, get_dataflow
from lambdapack.transforms.editing import (
    add_guard,
    build_nonnegative_test,
    get_family,
    is_injective,
    is_same_tile,
    list_loop_variables,
    rename_loop_variables,
    replace_call,
    replace_statement,
)
from lambdapack.transforms.semantics import get_semantics
from lambdapack.transforms.step import Rewrite, register, require


@register
@dataclass(frozen=True)
class AccumulateProducts(Rewrite):
    """`statements` are the products. Each is computed at the position of its sum."""

    name = "accumulate_products"

    def rewrite(self, program: ProgramIR, number: int) -> ProgramIR:
        get_semantics(program, program.statements[number], "multiply")
        dataflow = get_dataflow(program)
        readers = dataflow.find_readers(number)
        require(len(readers) == 1, f"the product has {len(readers)} reads, expected 1")
        (read,) = readers
        sum_statement = program.statements[read.statement_index]
        terms = get_semantics(program, sum_statement, "add").tiles
        other_terms = [term for term in terms if term is not read.access]
        is_read_once = is_injective(list_loop_variables(read.scope), read.access.index)
        require(is_read_once, "several sums read one product")
        starts_with_tile = not other_terms or _is_tile_operand(dataflow, other_terms[0])
        require(starts_with_tile, "the sum's first term may not be a tile")
        product = replace(dataflow.relocate_producer(number, read), targets=sum_statement.targets)
        product = replace(
            product, scope=sum_statement.scope, partition_key=sum_statement.partition_key
        )
        if len(other_terms) == 1 and not read.access.slice_loop:
            fused = [_build_gemm(program, product, other_terms[0])]
        else:
            fused = _accumulate_in_target(program, read, product, other_terms)
        if loop := read.access.slice_loop:
            renamed = {loop.variable: replace(loop.variable, label=f"term'{number}")}
            origin = sum_statement.origin
            fused = [s if s.origin == origin else rename_loop_variables(s, renamed) for s in fused]
        sum_index = read.statement_index - (number < read.statement_index)
        return replace_statement(replace_statement(program, number), sum_index, *fused)


def _is_tile_operand(dataflow: DataFlow, access: Access) -> bool:
    """Whether `access` always reads a tile. A page may hold any value, such as the number 0."""
    writers = map(dataflow.get_statement, dataflow.writes[get_family(access)])
    return not access.slice_loop and (
        bool(access.matrix.axes) or all(w.kernel.computes for w in writers)
    )


def _build_gemm(program: ProgramIR, product: Statement, accumulator: Access) -> Statement:
    semantics = get_semantics(program, product, "multiply")
    return semantics.build_statement(gemm, accumulator, *semantics.tiles)


def _accumulate_in_target(
    program: ProgramIR, read: AccessInstance, product: Statement, other_terms: list[Access]
) -> list[Statement]:
    """Store the sum of `other_terms` in the sum's target, and accumulate the products there."""
    sum_statement, loop = program.statements[read.statement_index], read.access.slice_loop
    (target,) = sum_statement.targets
    require(target.matrix.axes, "the sum's target is a page, which is written only once")
    require(all(t.matrix != target.matrix for t in product.reads), "the sum overwrites a factor")
    if loop is None and not other_terms:
        return [product]
    update = _build_gemm(program, product, target)
    scope = (*sum_statement.scope, loop) if loop else sum_statement.scope
    if other_terms:
        is_in_target = len(other_terms) == 1 and is_same_tile(other_terms[0], target)
        initial = [] if is_in_target else [replace_call(sum_statement, add, *other_terms)]
        return [*initial, replace(update, scope=scope)]
    assert loop is not None
    require(loop.step.constant == 1, "the slice of products has a step")
    is_first = apply_operation(ZERO, loop.variable.expr - loop.start)
    return [
        replace(product, scope=(*scope, Guard(is_first, loop.span))),
        replace(update, scope=(*scope, Guard(apply_operation(NOT, is_first), loop.span))),
        # An empty sum must still raise its error.
        add_guard(sum_statement, build_nonnegative_test(loop.start - loop.stop)),
    ]
