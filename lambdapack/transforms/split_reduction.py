"""Splits a long sum of products into parallel partial sums, which are added in a tree."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from lambdapack.ir import Access, Expr, Guard, Loop, ProgramIR, Statement
from lambdapack.ir.arithmetic import ceil_log
from lambdapack.kernels import add
from lambdapack.kernels.variants import allocate_accumulator
from lambdapack.transforms.editing import (
    ProgramEditor,
    build_ceil_div,
    build_max,
    build_min,
    build_nonnegative_test,
    list_loop_variables,
    replace_call,
    replace_read,
)
from lambdapack.transforms.reductions import Reduction, match_reduction
from lambdapack.transforms.step import Positive, Rewrite, register, require

CHAINS_PER_THREAD = 4
#: The width when the thread count is unknown.
DEFAULT_WIDTH = 64
FAN_IN = 8


@register
@dataclass(frozen=True)
class SplitReduction(Rewrite):
    """Aim for `width` independent chains, by default `CHAINS_PER_THREAD` for each thread.

    A part has at least as many tiles as an axis of the result, so square products stay whole.
    """

    name = "split_reduction"
    width: Positive | None = None

    def resolve_defaults(self, thread_count: int) -> SplitReduction:
        default = CHAINS_PER_THREAD * thread_count if thread_count > 1 else 1
        return replace(self, width=self.width or default)

    def rewrite(self, program: ProgramIR, number: int) -> ProgramIR:
        reduction = match_reduction(program, number, "gemm", "syrk")
        require(reduction.update.targets[0].matrix.axes, "it adds to a page")
        if (width := self.width or DEFAULT_WIDTH) == 1:
            return program
        return _ReductionSplitter(program, reduction, width).build_program()


class _ReductionSplitter:
    """The first part stays in the original loop. The others accumulate in a new matrix."""

    def __init__(self, program: ProgramIR, reduction: Reduction, width: int) -> None:
        self._program, self._reduction, self._width = program, reduction, width
        self._update, loop = reduction.update, reduction.loop
        self._editor = ProgramEditor(program, self._update.span)
        (self._target,) = self._update.targets
        matrix, variables = self._target.matrix, set(list_loop_variables(self._update.scope))
        rows, cols = (
            build_max(axis.count.expr if index.symbols & variables else 1, 1)
            for index, axis in zip(self._target.index[-2:], matrix.axes)
        )
        trip_count, max_parts = loop.stop - loop.start, Expr.from_value(width) // (rows * cols)
        parts = build_max(build_min(trip_count // build_max(rows, cols), max_parts), 1)
        # The parts' lengths differ by at most one, which balances the threads.
        self._part_length, self._remainder = trip_count // parts, trip_count % parts
        self._extra_part_count = parts - 1
        name, leading = f"parts of {matrix.name}", (Expr.from_value(0), *matrix.leading)
        self._sums = self._editor.create_matrix(matrix, name=name, leading=leading)

    def build_program(self) -> ProgramIR:
        statements = [*self._emit_first_part(), *self._emit_other_parts(), *self._emit_sum_tree()]
        return self._editor.splice_statements(self._reduction.statement_indices, statements)

    def _get_part_start(self, part: Expr) -> Expr:
        offset = part * self._part_length + build_min(part, self._remainder)
        return self._reduction.loop.start + offset

    def _emit_first_part(self) -> Iterator[Statement]:
        loop = self._reduction.loop
        shorter = replace(loop, stop=self._get_part_start(Expr.from_value(1)))
        for index in self._reduction.statement_indices:
            statement = self._program.statements[index]
            scope = tuple(shorter if level == loop else level for level in statement.scope)
            yield replace(statement, scope=scope)

    def _emit_other_parts(self) -> Iterator[Statement]:
        loop, semantics = self._reduction.loop, self._reduction.semantics
        parts, part = self._editor.create_loop("part", 0, self._extra_part_count)
        start, partial = self._get_part_start(part + 1), self._get_partial_sum(part)
        flags = {key: value for key, value in semantics.options.items() if key.startswith("trans")}
        factors = semantics.tiles[1:]
        zeros = replace_call(
            self._update, allocate_accumulator, *factors, dtype=self._sums.dtype, **flags
        )
        yield self._nest_statement(zeros.substitute({loop.variable: start}), partial, parts)
        steps = replace(loop, start=start, stop=self._get_part_start(part + 2))
        update = replace_read(self._update, semantics.tiles[0], partial)
        yield self._nest_statement(update, partial, parts, steps)

    def _emit_sum_tree(self) -> Iterator[Statement]:
        for stride in (FAN_IN**level for level in range(ceil_log(self._width - 1, FAN_IN))):
            group_count = build_ceil_div(self._extra_part_count, FAN_IN * stride)
            groups, group = self._editor.create_loop("group", 0, group_count)
            end = build_min((group + 1) * FAN_IN, build_ceil_div(self._extra_part_count, stride))
            members, member = self._editor.create_loop("member", group * FAN_IN + 1, end)
            total = self._get_partial_sum(group * (FAN_IN * stride))
            merge = replace_call(self._update, add, total, self._get_partial_sum(member * stride))
            yield self._nest_statement(merge, total, groups, members)
        total = self._get_partial_sum(Expr.from_value(0))
        last = replace_call(self._update, add, self._target, total)
        yield self._nest_statement(last, self._target)

    def _get_partial_sum(self, part: Expr) -> Access:
        return replace(self._target, matrix=self._sums, index=(part, *self._target.index))

    def _nest_statement(self, statement: Statement, target: Access, *loops: Loop) -> Statement:
        """Nest `statement` in `loops` instead of the reduction loop, if there are extra parts."""
        depth, scope = self._reduction.depth, self._update.scope
        guard = Guard(build_nonnegative_test(self._extra_part_count - 1), self._update.span)
        scope = (*scope[:depth], guard, *loops, *scope[depth + 1 :])
        partition_key = self._update.partition_key if target is self._target else None
        nested = replace(statement, targets=(target,), scope=scope, partition_key=partition_key)
        return self._editor.detach_statement(nested, depth)
