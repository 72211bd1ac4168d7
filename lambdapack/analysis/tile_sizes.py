"""Substitutes a large job's tile sizes into its loops and indices.

A program for tiles of any shape finds its diagonal as `k * A.cols.tile // A.rows.tile`. That has
no closed form while the sizes are symbols, and is affine once they are numbers.
"""

import functools
from dataclasses import replace
from typing import Any

from lambdapack.analysis.environment import Environment
from lambdapack.ir import Access, Expr, Guard, Loop, ProgramIR, Statement, Symbol

#: On smaller grids, searching costs less than solving the templates again.
MIN_SUBSTITUTED_GRID = 48


def substitute_tile_sizes(program: ProgramIR, environment: Environment) -> ProgramIR:
    """Return a program with the same calls at these sizes."""
    axes = [axis for matrix in program.inputs for axis in matrix.axes]
    if all(environment[axis.count.code] < MIN_SUBSTITUTED_GRID for axis in axes):
        return program
    sizes = tuple((axis.tile, environment[axis.tile.code]) for axis in axes)
    return _substitute_symbols(program, sizes)


@functools.lru_cache(maxsize=64)
def _substitute_symbols(program: ProgramIR, sizes: tuple[tuple[Symbol, int], ...]) -> ProgramIR:
    values = {symbol: Expr.from_value(size) for symbol, size in sizes}

    def substitute_level(old: Any) -> Loop | Guard:
        # A loop's counter depends on the form of its step, so the step stays symbolic.
        new = old.substitute(values)
        return replace(new, step=old.step) if isinstance(old, Loop) else new

    def substitute_statement(old: Statement) -> Statement:
        new = old.substitute(values)
        # Scalar arguments need no solving, so they must not make the program differ.
        pairs = zip(new.arguments, old.arguments)
        arguments = tuple(a if isinstance(a.value, Access) else b for a, b in pairs)
        scope = tuple(map(substitute_level, old.scope))
        return replace(new, scope=scope, arguments=arguments, origin=old.origin)

    statements = tuple(map(substitute_statement, program.statements))
    return program if statements == program.statements else replace(program, statements=statements)
