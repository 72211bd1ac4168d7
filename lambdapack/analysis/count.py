"""Counts a statement's calls, in closed form where its loops and conditions are affine."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from lambdapack.analysis.domain import compute_domain, is_affine, tighten_inequalities
from lambdapack.analysis.factors import factor_scope
from lambdapack.analysis.ssa import Dependences
from lambdapack.analysis.template_search import END, MAX_SEARCH, START
from lambdapack.errors import LimitError
from lambdapack.ir import Apply, Expr, Guard, Loop, Scope, Symbol
from lambdapack.ir.expr import FLOORDIV, MOD

#: Listing this many calls is faster than summing.
MAX_ENUMERATED_CALLS = 20_000
#: A loop this short, such as the levels of a tree, is summed value by value if it is not affine.
MAX_UNROLLED_ITERATIONS = 128
#: Splitting by remainders may visit this many systems of constraints.
MAX_CASES = 20_000


class _NoClosedForm(Exception):
    pass


def count_calls(dependences: Dependences, number: int) -> int:
    """Return the number of calls of statement `number`."""
    if not dependences.solved:
        return sum(1 for _ in dependences.iter_calls(number))
    statement = dependences.templates.program.statements[number]
    if _is_small(statement.loops, dependences.environment):
        return _count_by_enumeration(dependences, number)
    try:
        factors = factor_scope(_substitute_sizes(statement.scope, dependences.namespace))
        return math.prod(_count_iterations(factor, iter(range(MAX_CASES))) for factor in factors)
    except _NoClosedForm:
        return _count_by_enumeration(dependences, number)


def _is_small(loops: tuple[Loop, ...], environment: dict[str, Any]) -> bool:
    """Return whether the loops, without their conditions, end within a few steps."""
    remaining = MAX_ENUMERATED_CALLS

    def visit_loop(depth: int, values: dict[str, Any]) -> bool:
        nonlocal remaining
        loop, innermost = loops[depth], depth + 1 == len(loops)
        indices = loop.evaluate_range(values)
        # An outer iteration is evaluated here too, which is slower than listing a call.
        remaining -= len(indices[: MAX_ENUMERATED_CALLS + 1]) * (1 if innermost else 20)
        return remaining >= 0 and (
            innermost
            or all(visit_loop(depth + 1, {**values, loop.variable.code: v}) for v in indices)
        )

    try:
        return not loops or visit_loop(0, environment)
    except (ArithmeticError, ValueError):  # A condition may make this loop unreachable.
        return False


def _count_by_enumeration(dependences: Dependences, number: int) -> int:
    domain = dependences.templates.domains[number]
    searches = domain.make_searches("every", dependences.namespace, "1")
    ones = itertools.chain.from_iterable(search((), START, END) for search in searches)
    total = sum(itertools.islice(ones, MAX_SEARCH + 1))
    if total > MAX_SEARCH:
        raise LimitError(
            f"the calls of statement {number} have no closed form, and number over {MAX_SEARCH:,}"
        )
    return total


def _substitute_sizes(scope: Scope, environment: dict[str, Any]) -> Scope:
    """Replace all that does not depend on loop variables by its value."""
    variables = {level.variable for level in scope if isinstance(level, Loop)}
    values = {}

    def collect_values(expr: Expr) -> None:
        for atom in expr.iter_atoms():
            if isinstance(atom, Apply) and atom.symbols & variables:
                for arg in atom.args:
                    collect_values(arg)
            elif not atom.symbols & variables:
                value = eval(atom.code, environment)
                if not isinstance(value, int):
                    raise _NoClosedForm
                values[atom] = Expr.from_value(value)

    for level in scope:
        for expr in [level.condition] if isinstance(level, Guard) else level.bounds:
            collect_values(expr)
    return tuple(level.substitute(values) for level in scope)


def _count_iterations(scope: Scope, budget: Iterator[int]) -> int:
    domain = compute_domain(scope)
    try:
        ring, *generators = _get_polynomial_ring(len(domain.counters))
        summation = _PolynomialSummation(dict(zip(domain.counters, generators)), budget)
        return sum(int(summation.sum_points(s.to_inequalities(), ring.one)) for s in domain.systems)
    except _NoClosedForm:
        outer = next((level for level in scope if isinstance(level, Loop)), None)
        if outer is None or any(e.constant is None for e in outer.bounds) or not outer.step.offset:
            raise
        values = outer.evaluate_range({})
        if values[MAX_UNROLLED_ITERATIONS:]:
            raise
    rest = [level for level in scope if level is not outer]
    bindings = ({outer.variable: Expr.from_value(value)} for value in values)
    return sum(_count_iterations(tuple(x.substitute(b) for x in rest), budget) for b in bindings)


@functools.cache
def _get_polynomial_ring(size: int) -> tuple[Any, ...]:
    import sympy

    return sympy.ring([f"c{index}" for index in range(size + 1)], sympy.QQ)


@functools.cache
def _get_power_sum(exponent: int) -> list[Any]:
    """Return the coefficients, highest first, of the sum of `i ** exponent` over i < n."""
    import sympy

    n = sympy.Symbol("n")
    power_sum = sympy.bernoulli(exponent + 1, n) / (exponent + 1)
    return sympy.Poly(power_sum, n, domain="QQ").rep.to_list()


class _PolynomialSummation:
    """Sums a polynomial over the integer points that satisfy inequalities."""

    def __init__(self, generators: dict[Symbol, Any], budget: Iterator[int]) -> None:
        self.generators, self.budget = generators, budget
        self.counters = frozenset(generators)

    def sum_points(self, inequalities: list[Expr], weight: Any) -> Any:
        constraints = tighten_inequalities(inequalities)
        if constraints is None:
            return 0
        if not constraints:
            return weight.coeff(1)
        if next(self.budget, None) is None:
            raise _NoClosedForm
        for constraint in constraints:
            if not constraint.symbols or not is_affine(constraint, self.counters):
                return self._sum_by_remainder(constraints, weight, *self._find_period(constraint))

        def get_largest_slope(counter: Symbol) -> int:
            return max(abs(e.terms.get((counter,), 0)) for e in constraints)

        present = [c for c in reversed(self.generators) if get_largest_slope(c)]
        counter = min(present, key=get_largest_slope)
        lower, upper, others = [], [], []
        for constraint in constraints:
            slope = constraint.terms.get((counter,), 0)
            rest = constraint - counter.expr * slope
            if slope == 0:
                others.append(constraint)
            elif not is_affine(bound := rest // abs(slope), self.counters):
                return self._sum_by_remainder(constraints, weight, *self._find_period(bound))
            elif slope > 0:
                lower.append(-bound)
            else:
                upper.append(bound)
        # One case for each pair of bounds that can be the tightest. Ties go to the earlier.
        return sum(
            self.sum_points(
                [
                    *others,
                    high - low,
                    *(low - other - int(n < i) for n, other in enumerate(lower)),
                    *(other - high - int(n < j) for n, other in enumerate(upper)),
                ],
                self._sum_over_counter(weight, counter, low, high),
            )
            for i, low in enumerate(lower)
            for j, high in enumerate(upper)
        )

    def _find_period(self, expr: Expr) -> tuple[Symbol, int]:
        """Return a counter that is divided by a constant somewhere in `expr`, and that constant."""
        for atom in expr.iter_atoms():
            if isinstance(atom, Apply) and atom.symbols:
                dividend = atom.args[0]
                divisor = atom.operation in (FLOORDIV, MOD) and atom.args[1].constant
                if divisor and 1 < divisor < MAX_CASES and is_affine(dividend, self.counters):
                    return min(dividend.symbols, key=lambda symbol: symbol.code), divisor
                return self._find_period(dividend)
        raise _NoClosedForm

    def _sum_by_remainder(
        self, constraints: list[Expr], weight: Any, counter: Symbol, period: int
    ) -> Any:
        values = (counter.expr * period + remainder for remainder in range(period))
        return sum(
            self.sum_points(
                [e.substitute({counter: value}) for e in constraints],
                weight.compose(self.generators[counter], self._to_polynomial(value, weight.ring)),
            )
            for value in values
        )

    def _sum_over_counter(self, weight: Any, counter: Symbol, low: Expr, high: Expr) -> Any:
        x, ring = self.generators[counter], weight.ring
        below = ring.zero
        for exponent in range(max(weight.degree(x), 0) + 1):
            power_sum = functools.reduce(
                lambda p, c: p * x + c, _get_power_sum(exponent), ring.zero
            )
            below += weight.coeff_wrt(x, exponent) * power_sum
        first, past = (self._to_polynomial(e, ring) for e in (low, high + 1))
        return below.compose(x, past) - below.compose(x, first)

    def _to_polynomial(self, expr: Expr, ring: Any) -> Any:
        terms = (x * expr.terms.get((counter,), 0) for counter, x in self.generators.items())
        return sum(terms, ring(expr.offset))
