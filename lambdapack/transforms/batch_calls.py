"""Batches the small, independent kernel calls of a loop into one call."""

from dataclasses import dataclass, replace

from lambdapack.ir import Access, Expr, Loop, ProgramIR
from lambdapack.kernels.variants import make_batched_kernel
from lambdapack.transforms.dataflow import build_equalities, get_dataflow
from lambdapack.transforms.editing import (
    ProgramEditor,
    build_ceil_div,
    build_min,
    find_statements_in_loop,
    get_family,
    list_loop_variables,
)
from lambdapack.transforms.step import Positive, Rewrite, register, require


@register
@dataclass(frozen=True)
class BatchCalls(Rewrite):
    """Run the innermost loop `size` iterations at a time. Small products become one matmul."""

    name = "batch_calls"
    size: Positive = 16

    def rewrite(self, program: ProgramIR, number: int) -> ProgramIR:
        statement = program.statements[number]
        loop = _require_independent_loop(program, number)
        editor = ProgramEditor(program, statement.span)
        batch_count = build_ceil_div(loop.stop - loop.start, self.size)
        batches, batch = editor.create_loop("batch", 0, batch_count)
        first = loop.start + batch * self.size
        slice_loop = replace(loop, start=first, stop=build_min(loop.stop, first + self.size))

        def to_slice(access: Access) -> Access:
            return replace(access, slice_loop=slice_loop) if _depends_on(access, loop) else access

        arguments = (
            replace(a, value=to_slice(a.value)) if isinstance(a.value, Access) else a
            for a in statement.arguments
        )
        batched_statement = replace(
            statement,
            kernel=make_batched_kernel(statement.kernel),
            arguments=tuple(arguments),
            targets=tuple(map(to_slice, statement.targets)),
            scope=(*statement.scope[:-1], batches),
            partition_key=statement.substitute({loop.variable: first}).partition_key,
        )
        return editor.splice_statements([number], [batched_statement])


def _depends_on(access: Access, loop: Loop) -> bool:
    return any(loop.variable in e.symbols for e in access.index)


def _require_independent_loop(program: ProgramIR, number: int) -> Loop:
    statement, dataflow = program.statements[number], get_dataflow(program)
    loop = statement.scope[-1] if statement.scope else None
    require(isinstance(loop, Loop), "it is not directly inside a loop")
    assert isinstance(loop, Loop)
    variable, target = loop.variable, statement.targets[0]
    is_alone = find_statements_in_loop(program, loop) == [number]
    require(is_alone, f"the loop over {variable} has other work in it")
    require(loop.step.constant == 1, f"the loop over {variable} has a step")
    has_slices = any(access.slice_loop for access in statement.accesses)
    require(not (statement.unpacks or has_slices), "it has tile slices or several results")
    is_passed = any(variable in scalar.symbols for scalar in statement.scalars)
    require(not is_passed, f"it passes {variable} to its kernel")
    require(_depends_on(target, loop), f"every iteration over {variable} writes one tile")
    require(any(_depends_on(r, loop) for r in statement.reads), f"no operand depends on {variable}")
    write = dataflow.create_use(number, target).prime_variables()
    outer = list_loop_variables(statement.scope[:-1])
    same_iteration = build_equalities([write.values[v] for v in outer], map(Expr.from_value, outer))
    for access in (a for a in statement.accesses if get_family(a) == get_family(target)):
        conflict = dataflow.may_flow(write, dataflow.create_use(number, access), same_iteration)
        require(not conflict, f"an earlier iteration over {variable} may write {access.span.text}")
    return loop
