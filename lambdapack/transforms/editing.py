"""Helpers that build and replace statements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lambdapack.ir import (
    Access,
    Apply,
    Argument,
    Expr,
    Guard,
    Loop,
    Matrix,
    ProgramIR,
    Scope,
    Span,
    Statement,
    Symbol,
)
from lambdapack.ir.expr import MAX, MIN, NONNEGATIVE, NOT, apply_operation, make_conjunction
from lambdapack.kernels import Kernel

#: A matrix's number and the rank of its index.
PageFamily = tuple[int, int]

build_min = functools.partial(apply_operation, MIN)
build_max = functools.partial(apply_operation, MAX)


def get_family(access: Access) -> PageFamily:
    return access.matrix.number, len(access.index)


def is_same_tile(a: Access, b: Access) -> bool:
    return (a.matrix, a.index, a.slice_loop) == (b.matrix, b.index, b.slice_loop)


def list_loop_variables(scope: Scope) -> list[Symbol]:
    return [level.variable for level in scope if isinstance(level, Loop)]


def find_statements_in_loop(program: ProgramIR, loop: Loop) -> list[int]:
    statements = enumerate(program.statements)
    return [index for index, s in statements if loop.variable in list_loop_variables(s.scope)]


def get_result_matrices(program: ProgramIR) -> list[Matrix]:
    return [result.matrix if isinstance(result, Access) else result for result in program.results]


def find_representatives[T](items: Iterable[T], pairs: Iterable[tuple[T, T]]) -> dict[T, T]:
    """Map each item to the representative of its equivalence class under `pairs`."""
    roots = {item: item for item in items}
    for a, b in pairs:
        kept, merged = roots.setdefault(a, a), roots.setdefault(b, b)
        roots = {item: kept if root == merged else root for item, root in roots.items()}
    return roots


def build_literal(value: Any) -> Expr:
    """Return a constant as an expression. Its repr is evaluated, so never pass a user's value."""
    return Expr.from_value(value if type(value) is int else Apply(repr(value), ()))


def build_ceil_div(a: Expr, b: Expr | int) -> Expr:
    return -(-a // b)


def build_nonnegative_test(*values: Expr) -> Expr:
    return make_conjunction(apply_operation(NONNEGATIVE, value) for value in values)


def solve_unit_equations(
    unknowns: Iterable[Symbol], pattern: Sequence[Expr], target_index: Sequence[Expr]
) -> dict[Symbol, Expr]:
    """Return the `unknowns` that `pattern == target_index` determines with a slope of ±1."""
    pending, values = set(unknowns), dict[Symbol, Expr]()
    for left, right in list(zip(pattern, target_index)) * len(pattern):
        if len(unsolved := left.symbols & pending) == 1:
            (unknown,) = unsolved
            slope, rest = left.split_linear(unknown) or (left, left)
            if slope.constant in (1, -1):
                values[unknown] = (right - rest.substitute(values)) * slope
                pending.remove(unknown)
    return values


def is_injective(variables: Sequence[Symbol], index: Sequence[Expr]) -> bool:
    """Whether `index` provably differs for all different values of `variables`."""
    return len(solve_unit_equations(variables, index, index)) == len(variables)


def build_negated_guard(guard: Guard) -> Guard:
    return replace(guard, condition=apply_operation(NOT, guard.condition))


def add_guard(statement: Statement, condition: Expr) -> Statement:
    return replace(statement, scope=(*statement.scope, Guard(condition, statement.span)))


def replace_call(
    statement: Statement, kernel: Kernel, *tiles: Access, **options: Expr
) -> Statement:
    """Return `statement` with a call of `kernel` as its right-hand side."""
    code = kernel.function.__code__
    names = itertools.chain(code.co_varnames[: code.co_argcount], itertools.repeat("*"))
    arguments = [Argument(tile, name, False) for tile, name in zip(tiles, names)]
    arguments += [Argument(value, name, True) for name, value in options.items()]
    return replace(statement, kernel=kernel, arguments=tuple(arguments))


def replace_read(reader: Statement, old: Access, new: Access) -> Statement:
    arguments = (replace(a, value=new) if a.value is old else a for a in reader.arguments)
    return replace(reader, arguments=tuple(arguments))


def rename_loop_variables(statement: Statement, replacements: dict[Symbol, Symbol]) -> Statement:
    """Return `statement` with renamed loop variables, which gives it separate loops."""
    renamed = statement.substitute({old: new.expr for old, new in replacements.items()})
    scope = (
        replace(x, variable=replacements.get(x.variable, x.variable)) if isinstance(x, Loop) else x
        for x in renamed.scope
    )
    return replace(renamed, scope=tuple(scope))


class ProgramEditor:
    """Creates new loops and matrices for a program, and builds the edited program."""

    def __init__(self, program: ProgramIR, span: Span) -> None:
        self._program, self._span = program, span
        self._matrices = list(program.matrices)
        slice_loops = (a.slice_loop for s in program.statements for a in s.accesses if a.slice_loop)
        loops = itertools.chain(slice_loops, *(s.loops for s in program.statements))
        used_codes = {loop.variable.code for loop in loops}
        self._codes = (code for n in itertools.count() if (code := f"v_{n}") not in used_codes)

    def create_loop(self, name: str, start: Expr | int, stop: Expr) -> tuple[Loop, Expr]:
        """Return a new loop and its variable, whose label cannot collide with a Python name."""
        code = next(self._codes)
        variable = Symbol(code, f"{name}'{code[2:]}")
        loop = Loop(variable, Expr.from_value(start), stop, Expr.from_value(1), self._span)
        return loop, variable.expr

    def create_matrix(self, template: Matrix, **changes: Any) -> Matrix:
        matrix = replace(template, number=len(self._matrices), kind="zeros", **changes)
        self._matrices.append(matrix)
        return matrix

    def detach_statement(self, statement: Statement, depth: int) -> Statement:
        """Return `statement` with fresh loop variables from level `depth` of its scope inward."""
        inner = list_loop_variables(statement.scope[depth:])
        replacements = {v: Symbol(next(self._codes), v.label) for v in inner}
        return rename_loop_variables(statement, replacements)

    def splice_statements(
        self, indices: Sequence[int], statements: Iterable[Statement]
    ) -> ProgramIR:
        """Replace the consecutive statements at `indices`. If they had partitions, new ones do."""
        old, program = self._program.statements, self._program

        def assign_partition(statement: Statement) -> Statement:
            if statement.partition_key or not old[indices[0]].partition_key:
                return statement
            target = statement.targets[0]
            tag = get_unused_tag(program) + target.matrix.number
            return replace(statement, partition_key=(tag, *target.index))

        spliced = (*old[: indices[0]], *map(assign_partition, statements), *old[indices[-1] + 1 :])
        return replace(program, statements=spliced, matrices=tuple(self._matrices))


def get_unused_tag(program: ProgramIR) -> Expr:
    """Return a partition tag above all those that `program` uses."""
    tags = (s.partition_key[0].offset for s in program.statements if s.partition_key)
    return Expr.from_value(1 + max(tags, default=0))


def update_statement(program: ProgramIR, index: int, **changes: Any) -> ProgramIR:
    return replace_statement(program, index, replace(program.statements[index], **changes))


def replace_statement(program: ProgramIR, index: int, *statements: Statement) -> ProgramIR:
    old = program.statements
    return replace(program, statements=(*old[:index], *statements, *old[index + 1 :]))
