"""Derives the number of calls of a statement as a formula in the grid dimensions."""

from __future__ import annotations

import itertools
import math
from typing import Any

from lambdapack.analysis import Dependences, count_calls
from lambdapack.analysis.factors import get_symbols
from lambdapack.ir import Guard
from lambdapack.report.grids import get_input_grid, replace_grid
from lambdapack.report.notation import Notation

#: The smallest grid on which a polynomial is fitted: smaller ones are often special cases.
FIRST_GRID = 4
#: Offsets from the fitted grids at which it is verified: remainders and tree depths differ there.
CHECKED_OFFSETS = (7, 12, 29)
MAX_FITTED_TERMS = 130


def derive_count_formula(dependences: Dependences, number: int, notation: Notation) -> str:
    """Return a polynomial if one fits grids of this shape, and otherwise a sum expression."""
    polynomial = _fit_polynomial(dependences, number, notation)
    if polynomial is not None:
        return str(polynomial).replace("**2", "²").replace("**3", "³")
    statement = dependences.program.statements[number]
    guards = (level.condition for level in statement.scope if isinstance(level, Guard))
    conditions = [text for text in map(notation.format_condition, guards) if text != "1"]
    if not statement.loops:
        return f"1 if {' and '.join(conditions) or 1} else 0"
    clauses = [notation.format_header(loop) for loop in statement.loops]
    clauses += [f"if {text}" for text in conditions]
    return f"sum(1 {' '.join(clauses)})"


def _fit_polynomial(dependences: Dependences, number: int, notation: Notation) -> Any:
    """Interpolate exact counts by Newton's forward differences. Return None if none fits."""
    import sympy

    statement, grid = dependences.program.statements[number], get_input_grid(dependences)
    used = set().union(*map(get_symbols, statement.scope))
    actual_grid = {x: grid[axes[0]] for x, axes in notation.axes.items()}
    names = [x for x, axes in notation.axes.items() if any({a.count, a.size} & used for a in axes)]
    degree = len(statement.loops)
    if math.comb(degree + len(names), degree) > MAX_FITTED_TERMS:
        return None
    # The dimensions keep their order, so that each min() and max() selects the same argument.
    order = sorted(names, key=lambda x: (actual_grid[x], -names.index(x)))
    origin = {x: FIRST_GRID + order.index(x) * (degree + 1) for x in names}

    def count_at(point: dict[str, int]) -> int:
        counts = {axis: n for x, n in point.items() for axis in notation.axes[x]}
        return count_calls(replace_grid(dependences, counts), number)

    steps = itertools.product(range(degree + 1), repeat=len(names))
    table = {
        s: count_at({x: origin[x] + n for x, n in zip(names, s)}) for s in steps if sum(s) <= degree
    }
    ring, *variables = sympy.ring(names or ["n"], sympy.QQ)
    polynomial = ring.zero
    for step in table:
        difference = sum(
            (-1) ** (sum(step) - sum(lower)) * math.prod(map(math.comb, step, lower)) * table[lower]
            for lower in itertools.product(*(range(n + 1) for n in step))
        )
        term = ring(difference)
        for x, variable, n in zip(names, variables, step):
            term *= math.prod((variable - origin[x] - i for i in range(n)), start=ring.one)
            term /= math.factorial(n)
        polynomial += term
    points = [{x: origin[x] + offset for x in names} for offset in CHECKED_OFFSETS]
    points.append({x: actual_grid[x] for x in names})
    if any(polynomial(*point.values() or [0]) != count_at(point) for point in points):
        return None
    return sympy.factor(polynomial.as_expr())
