"""Strassen's algorithm: seven half-size products instead of eight."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lambdapack.ir import Access, Axis, Expr, Guard, Loop, ProgramIR, Statement
from lambdapack.ir.expr import NOT, SELECT, apply_operation
from lambdapack.kernels.strassen import SCHEME, Terms, add_signed, strassen_gemm
from lambdapack.transforms.dataflow import get_dataflow
from lambdapack.transforms.editing import (
    ProgramEditor,
    add_guard,
    build_literal,
    build_max,
    build_min,
    build_nonnegative_test,
    find_statements_in_loop,
    is_same_tile,
    list_loop_variables,
    replace_call,
)
from lambdapack.transforms.reductions import Reduction, match_reduction
from lambdapack.transforms.semantics import get_semantics
from lambdapack.transforms.step import Positive, Rewrite, register, require


@register
@dataclass(frozen=True)
class Strassen(Rewrite):
    """The first level halves the grid of tiles. Further ones halve tiles that are large enough.

    The error is bounded in norm only: a small entry of the product may lose all its digits.
    """

    name = "strassen"
    keeps_accuracy = False
    levels: Positive = 2

    def rewrite(self, program: ProgramIR, number: int) -> ProgramIR:
        return _StrassenExpander(program, number, self.levels).build_program()


class _StrassenExpander:
    """Covers an even number of full tiles on each axis. The original loops compute the fringe."""

    def __init__(self, program: ProgramIR, number: int, levels: int) -> None:
        self._program, self._levels = program, levels
        reduction = match_reduction(program, number, "gemm")
        self._update, self._semantics = reduction.update, reduction.semantics
        self._statement_indices = reduction.statement_indices
        self._outer, nest = self._update.scope[:-3], self._update.scope[-3:]
        self._loops = self._match_loops(reduction, nest)
        self._overwrites = _overwrites_target(program, number, reduction)
        self._editor = ProgramEditor(program, self._update.span)
        (rows, inner), (_, cols) = (
            self._apply_transpose(side, self._get_factor(side).matrix.axes) for side in (0, 1)
        )
        self._axes: tuple[Axis, ...] = rows, cols
        halves = list(map(_count_half_tiles, self._loops, (rows, cols, inner)))
        exists = build_nonnegative_test(*(half - 1 for half in halves))
        self._guard = Guard(exists, self._update.span)
        self._halves = [apply_operation(SELECT, exists, half, 0) for half in halves]

    def _match_loops(self, reduction: Reduction, nest: tuple) -> list[Loop]:
        """Return the loops over rows, columns and the inner axis, or raise RecipeError."""
        reason = "it is not C[i, j] += A[i, k] B[k, j], alone in three loops with fixed ranges"
        by_variable = {x.variable.expr: x for x in nest if isinstance(x, Loop)}
        indices = [*self._update.targets[0].index[-2:], reduction.loop.variable.expr]
        require(len(by_variable) == 3 and set(indices) == by_variable.keys(), reason)
        require(find_statements_in_loop(self._program, nest[0]) == self._statement_indices, reason)
        scalars = [*self._semantics.options.values(), *(e for x in nest for e in (x.start, x.stop))]
        require(not any(e.symbols.intersection(list_loop_variables(nest)) for e in scalars), reason)
        require(all(loop.step.constant == 1 for loop in nest), reason)
        (i, j, k), dataflow = indices, get_dataflow(self._program)
        for side, expected in enumerate([(i, k), (k, j)]):
            factor = self._get_factor(side)
            require(self._apply_transpose(side, factor.index) == expected, reason)
            require(dataflow.is_constant(factor), f"the program writes {factor.matrix.name}")
        return [by_variable[index] for index in indices]

    def build_program(self) -> ProgramIR:
        statements: list[Statement] = []
        products = []
        for left, right, _ in SCHEME:
            (a, sum_a), (b, sum_b) = self._emit_operand(0, left), self._emit_operand(1, right)
            products.append(self._allocate_temporary(self._update.targets[0], self._axes))
            options = {"levels": self._levels - 1}
            product = self._semantics.build_statement(strassen_gemm, products[-1], a, b, **options)
            statements += [*sum_a, *sum_b, self._nest_statement(product, products[-1], 0, 1, 2)]
        statements += [*self._emit_quadrants(products), *self._emit_fringe()]
        return self._editor.splice_statements(self._statement_indices, statements)

    def _emit_operand(self, side: int, terms: Terms) -> tuple[Access, list[Statement]]:
        """Return a sum of quadrants of one factor, and its statement if it has two terms."""
        factor, axes = self._get_factor(side), [(0, 2), (2, 1)][side]
        tiles = [self._shift_to_quadrant(factor, axes, quadrant) for quadrant, _ in terms]
        if len(tiles) == 1:
            return tiles[0], []
        total = self._allocate_temporary(factor, factor.matrix.axes)
        signs = tuple(sign for _, sign in terms)
        return total, [self._emit_sum(tiles, signs, total, *axes)]

    def _emit_quadrants(self, products: list[Access]) -> Iterator[Statement]:
        for quadrant in (0, 0), (0, 1), (1, 0), (1, 1):
            target = self._shift_to_quadrant(self._update.targets[0], (0, 1), quadrant)
            terms = [] if self._overwrites else [(target, 1)]
            for product, (*_, uses) in zip(products, SCHEME):
                terms += [(product, sign) for position, sign in uses if position == quadrant]
            tiles, signs = zip(*terms)
            yield self._emit_sum(tiles, signs, target, 0, 1)

    def _emit_sum(
        self, tiles: Sequence[Access], signs: tuple, target: Access, *axes: int
    ) -> Statement:
        statement = replace_call(self._update, add_signed, *tiles, signs=build_literal(signs))
        return self._nest_statement(statement, target, *axes)

    def _emit_fringe(self) -> Iterator[Statement]:
        pairs = zip(self._loops, self._halves)
        margins = (loop.start + half * 2 - 1 - loop.variable.expr for loop, half in pairs)
        is_fringe = apply_operation(NOT, build_nonnegative_test(*margins))
        return (add_guard(self._program.statements[i], is_fringe) for i in self._statement_indices)

    def _get_factor(self, side: int) -> Access:
        return self._semantics.tiles[1 + side]

    def _apply_transpose(self, side: int, pair: tuple) -> tuple:
        trans = self._semantics.get_constant(("trans_a", "trans_b")[side])
        return pair if trans == "N" else pair[::-1]

    def _shift_to_quadrant(self, tile: Access, axes: tuple, quadrant: tuple[int, int]) -> Access:
        shifts = {self._loops[a].variable: self._halves[a] * n for a, n in zip(axes, quadrant)}
        return tile.substitute({v: v.expr + shift for v, shift in shifts.items()})

    def _allocate_temporary(self, template: Access, axes: tuple[Axis, ...]) -> Access:
        """Allocate zeros for each outer iteration. The leading index marks them as temporary."""
        leading = (Expr.from_value(0), *map(Expr.from_value, list_loop_variables(self._outer)))
        matrix = self._editor.create_matrix(
            template.matrix, name="Strassen's term", axes=axes, leading=leading
        )
        return replace(template, matrix=matrix, index=(*leading, *template.index[-2:]))

    def _nest_statement(self, statement: Statement, target: Access, *axes: int) -> Statement:
        """Nest `statement` in new loops over the first half of `axes`."""
        loops = (replace(self._loops[a], stop=self._loops[a].start + self._halves[a]) for a in axes)
        scope = (*self._outer, self._guard, *loops)
        nested = replace(statement, targets=(target,), scope=scope, partition_key=None)
        return self._editor.detach_statement(nested, len(self._outer))


def _count_half_tiles(loop: Loop, axis: Axis) -> Expr:
    full = axis.size.expr // axis.tile.expr
    return build_max(build_min(loop.stop, full) - loop.start, 0) // 2


def _overwrites_target(program: ProgramIR, number: int, reduction: Reduction) -> bool:
    """Whether the first iteration stores its product instead of accumulating it."""
    start = {reduction.loop.variable: reduction.loop.start}

    def evaluate_guards(statement: Statement) -> list[int | None]:
        added = [level for level in statement.scope if level not in reduction.update.scope]
        return [
            x.condition.substitute(start).constant if isinstance(x, Guard) else None for x in added
        ]

    reason = "its first iteration is not the same product as the others"
    update = program.statements[number]
    if len(reduction.statement_indices) == 1:
        require(not evaluate_guards(update), reason)
        return False
    (first,) = (program.statements[i] for i in reduction.statement_indices if i != number)
    require(first.loops == update.loops, reason)
    require(evaluate_guards(first) == [1] and evaluate_guards(update) == [0], reason)
    update_semantics = get_semantics(program, update.substitute(start), "gemm")
    first_semantics = get_semantics(program, first.substitute(start), "multiply")
    require(update_semantics.options == first_semantics.options, reason)
    require(all(map(is_same_tile, update_semantics.tiles[1:], first_semantics.tiles)), reason)
    return True
