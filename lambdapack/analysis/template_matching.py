"""Solves a template's index equations, with sizes and the page's indices left symbolic.

The result gives, for each loop from the outside in, either its counter's value or its bounds.
sympy finds the values. It cannot decide integer inequalities, so those are projected outward here
(Fourier-Motzkin), and a free loop skips the values at which nothing inside it would match.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from lambdapack.analysis.domain import (
    ConstraintSystem,
    make_opaque_constraint,
    normalize_scope,
    tighten_inequalities,
)
from lambdapack.ir import Apply, Expr, Scope, Symbol
from lambdapack.ir.expr import FLOORDIV, Monomial

#: Projection only prunes the search, so it may stop before the constraints grow quadratically.
MAX_PROJECTED = 64
#: With at most this many loop iterations per statement, searching is faster than solving.
MAX_UNSOLVED_ITERATIONS = 4
#: Up to this many loop iterations, it is cheap to list a job's calls to see if it is one task.
MAX_ONE_TASK_ITERATIONS = 20_000
#: The time to import sympy, and for unsolved searches to compare one pair of loop iterations.
SYMPY_IMPORT_SECONDS, UNSOLVED_PAIR_SECONDS = 0.25, 40e-9

#: `(a, b)` with `a * counter + b >= 0`.
Linear = tuple[Expr, Expr]


@dataclass
class LoopSolution:
    counter: Symbol
    value: Expr | None = None  # if it is solved
    lower: list[Expr] = field(default_factory=list)
    upper: list[Expr] = field(default_factory=list)
    unsigned: list[Linear] = field(default_factory=list)  # whose slope may have either sign
    checks: list[Expr] = field(default_factory=list)  # each >= 0, with no closed form

    def list_constraints(self) -> list[Expr]:
        """Return the bounds and checks as inequalities, each `>= 0`."""
        counter = self.counter.expr
        bounds = [counter - low for low in self.lower] + [high - counter for high in self.upper]
        return bounds + [slope * counter + rest for slope, rest in self.unsigned] + self.checks


@dataclass
class Solution:
    checks: list[Expr]  # on sizes and the page alone
    levels: list[LoopSolution]
    #: Each is zero at a match, and is tested as soon as its counters have values.
    equations: list[Expr] = field(default_factory=list)


def is_worth_solving(
    iteration_count: float, statement_count: int, is_one_task: Callable[[], bool]
) -> bool:
    """Return whether solving a job's templates costs less than searching its loops unsolved.

    A job of one task does not import sympy: it is too short to repay that.
    """
    if "sympy" not in sys.modules and iteration_count <= MAX_ONE_TASK_ITERATIONS:
        search_seconds = UNSOLVED_PAIR_SECONDS * iteration_count**2
        return search_seconds > SYMPY_IMPORT_SECONDS and not is_one_task()
    return iteration_count > MAX_UNSOLVED_ITERATIONS * statement_count


def solve_system(counters: tuple[Symbol, ...], system: ConstraintSystem) -> Solution | None:
    """Return the solution of `system`, or None if it is certainly infeasible."""
    solved = solve_equations(counters, system.equations)
    constraints = tighten_inequalities(system.to_inequalities())
    levels = [LoopSolution(counter) for counter in counters]
    for level in reversed(levels):
        if constraints is None:
            break
        relevant = [e for e in constraints if level.counter in e.symbols]
        others = [e for e in constraints if level.counter not in e.symbols]
        if level.counter in solved:
            implied = _substitute_counter(level, relevant, *solved[level.counter])
        else:
            implied = _project_bounds(*set_bounds(level, relevant))
        constraints = tighten_inequalities(others + implied)
    return None if constraints is None else Solution(constraints, levels)


def make_unsolved_solution(scope: Scope, equations: list[Expr]) -> Solution:
    """Return the loops as written, with every condition and equation left to be evaluated."""
    levels, checks = _make_unsolved_levels(scope)
    variables = normalize_scope(scope).variables
    differences = [equation.substitute(variables) for equation in equations]
    return Solution(checks, levels, differences)


@functools.lru_cache(maxsize=1024)
def _make_unsolved_levels(scope: Scope) -> tuple[list[LoopSolution], list[Expr]]:
    variables, bounds, conditions = normalize_scope(scope)
    levels = [LoopSolution(counter) for counter in variables]
    for depth, level in enumerate(levels):
        set_bounds(level, bounds[2 * depth : 2 * depth + 2])
    outermost: list[Expr] = []
    for condition in conditions:
        inside = (level.checks for level in reversed(levels) if level.counter in condition.symbols)
        next(inside, outermost).extend(make_opaque_constraint(condition, True).inequalities)
    return levels, outermost


def solve_equations(
    counters: tuple[Symbol, ...], equations: tuple[Expr, ...]
) -> dict[Symbol, tuple[Expr, Expr]]:
    """Return each determined counter as a numerator over a positive denominator, in outer counters.

    An unknown is a counter, or its product with a positive stride such as `2 ** level`. An equation
    whose innermost counter is in none, such as `i // 2 == p`, is left to the bounds.
    """
    linear = []
    unknowns: dict[Monomial, Symbol] = {}  # each with its counter
    for equation in equations:
        present = [counter for counter in counters if counter in equation.symbols]
        parts = equation.split_linear(present[-1]) if present else None
        if parts and parts[0].sign and len(parts[0].terms) == 1:
            linear.append(equation)
            unknowns |= {(c,): c for c in present if (c,) in equation.terms}
            unknowns |= dict.fromkeys((parts[0] * present[-1].expr).terms, present[-1])
    if not linear:
        return {}
    monomials = sorted(unknowns, key=lambda monomial: -counters.index(unknowns[monomial]))
    slopes = tuple(tuple(e.terms.get(m, 0) for m in monomials) for e in linear)
    operands = [Expr([(monomial, 1)]) for monomial in monomials]
    operands += [Expr(term for term in e.terms.items() if term[0] not in unknowns) for e in linear]
    solved = {}
    for column, (weights, denominator) in _solve_linear_form(slopes).items():
        numerator = Expr((m, c * w) for e, w in zip(operands, weights) for m, c in e.terms.items())
        counter = unknowns[monomials[column]]
        stride = tuple(atom for atom in monomials[column] if atom != counter)
        # An intercept may hold other counters, inside a product or a division.
        if numerator.symbols.isdisjoint(counters[counters.index(counter) :]):
            solved[counter] = numerator, Expr([(stride, denominator)])
    return solved


@functools.cache
def _solve_linear_form(slopes: tuple[tuple[int, ...], ...]) -> dict[int, tuple[list[int], int]]:
    """Solve `slopes @ x + b == 0` with sympy, once for all templates that have these slopes.

    Return, for each determined entry of `x`, the integer weights of `[*x, *b]` in its numerator,
    and its positive denominator. An entry depends only on later ones that are free.
    """
    import sympy

    x, b = sympy.symbols(f"x:{len(slopes[0])}"), sympy.symbols(f"b:{len(slopes)}")
    # With `b` among the unknowns, `k == p, k == q` gives `k == p` and `q == p`, not the empty set.
    (values,) = sympy.linsolve(
        sympy.Matrix(slopes) @ sympy.Matrix(x) + sympy.Matrix(b), *x, *b[::-1]
    )
    solved = {}
    for column, (unknown, value) in enumerate(zip(x, values)):
        if value != unknown:
            denominator, numerator = sympy.Poly(value, *x, *b).clear_denoms()
            solved[column] = [int(numerator.coeff_monomial(s)) for s in x + b], int(denominator)
    return solved


def _substitute_counter(
    level: LoopSolution, relevant: list[Expr], numerator: Expr, denominator: Expr
) -> list[Expr]:
    """Set the level's value, and restate its constraints on the outer counters."""
    level.value = numerator // denominator
    restated = [-(numerator % denominator)]
    for inequality in relevant:
        linear = inequality.split_linear(level.counter)
        if linear is None:
            restated.append(inequality.substitute({level.counter: level.value}))
        elif linear[0] in (denominator, -denominator):
            restated.append(numerator * linear[0].sign + linear[1])
        else:
            restated.append(linear[0] * numerator + linear[1] * denominator)
    return restated


def set_bounds(level: LoopSolution, relevant: list[Expr]) -> tuple[list[Linear], list[Linear]]:
    """Set the level's bounds, and return the lower and the upper constraints."""
    below, above = [], []
    for inequality in relevant:
        linear = eliminate_division(inequality, level.counter).split_linear(level.counter)
        if linear is None:
            level.checks.append(inequality)
        elif linear[0].sign > 0:
            below.append(linear)
            level.lower.append(-(linear[1] // linear[0]))
        elif linear[0].sign < 0:
            above.append(linear)
            level.upper.append(linear[1] // -linear[0])
        else:
            level.unsigned.append(linear)
    return below, above


def _project_bounds(below: list[Linear], above: list[Linear]) -> list[Expr]:
    """Return the constraints that a counter's bounds imply for the outer counters."""
    pairs = [(low, high) for low in below for high in above][:MAX_PROJECTED]
    return [a * d - c * b for (a, b), (c, d) in pairs]


def eliminate_division(inequality: Expr, counter: Symbol) -> Expr:
    """`x // d >= q` is `x >= d * q`, and `x // d <= q` is `x < d * (q + 1)`, for positive `d`."""
    for atom in inequality.iter_atoms():
        if isinstance(atom, Apply) and atom.operation == FLOORDIV and counter in atom.symbols:
            (dividend, divisor), linear = atom.args, inequality.split_linear(atom)
            if divisor.sign > 0 and linear and linear[0].constant == 1:
                return eliminate_division(dividend + divisor * linear[1], counter)
            if divisor.sign > 0 and linear and linear[0].constant == -1:
                return eliminate_division(divisor * (linear[1] + 1) - 1 - dividend, counter)
    return inequality
