"""Proves that integer inequalities have no solution, at any sizes.

Each monomial is an unknown. Divisions add linear constraints, and `min`, `max` and conditions add
disjunctions, which are split only when a sample point violates them. What is not disproved counts
as feasible, so a caller may keep a redundant case but never drops a real one.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from lambdapack.analysis.domain import make_opaque_constraint
from lambdapack.ir import Apply, Expr
from lambdapack.ir import expr as ops

#: A proof gives up after this many cases, or at this many inequalities in one elimination.
MAX_CASES, MAX_ROWS = 40, 120

#: Inequalities that all hold, each `>= 0`.
Conjunction = Sequence[Expr]
#: Conjunctions of which at least one holds.
Cases = list[list[Expr]]
#: The coefficients of an inequality, with the names of their unknowns.
Slopes = frozenset[tuple[str, int]]
#: An inequality's slopes and its constant term.
Row = tuple[Slopes, int]
#: At least one of the lists of rows holds.
Disjunction = list[list[Row]]


def is_feasible(constraints: Conjunction, excluded: Sequence[Conjunction] = ()) -> bool:
    """Return whether all `constraints` may hold at a point where none of `excluded` does."""
    rows = list(map(_to_row, constraints))
    disjunctions = [[[_to_row(-e - 1)] for e in conjunction] for conjunction in excluded]
    for cases in _iter_definitions(itertools.chain(constraints, *excluded)):
        if len(cases) == 1:
            rows += map(_to_row, cases[0])
        else:
            disjunctions.append([list(map(_to_row, case)) for case in cases])
    return _search_cases(rows, disjunctions, iter(range(MAX_CASES)))


def is_implied(inequality: Expr, facts: Conjunction) -> bool:
    return inequality in facts or not is_feasible([*facts, -inequality - 1])


def drop_implied(constraints: Conjunction, facts: Conjunction) -> list[Expr]:
    """Return `constraints` without those that `facts` and the others imply, the longest first."""
    kept = list(dict.fromkeys(constraints))
    for constraint in sorted(kept, key=lambda e: -len(str(e))):
        others = [e for e in kept if e is not constraint]
        if is_implied(constraint, [*facts, *others]):
            kept = others
    return kept


def to_inequalities(condition: Expr, truth: bool = True) -> list[Expr]:
    """Return inequalities that all hold exactly where `condition` has this truth value."""
    if condition.constant is not None:
        return [] if bool(condition.constant) == truth else [Expr.from_value(-1)]
    match condition.atom, truth:
        case Apply(ops.NOT | ops.ZERO, (operand,)), _:
            return to_inequalities(operand, not truth)
        case Apply(ops.NONNEGATIVE, (operand,)), _:
            return [operand if truth else -operand - 1]
        case (Apply(ops.AND, operands), True) | (Apply(ops.OR, operands), False):
            return [e for operand in operands for e in to_inequalities(operand, truth)]
        case (Apply(ops.AND | ops.OR), _) | (_, True):
            return list(make_opaque_constraint(condition, truth).inequalities)
    return [condition, -condition]


def unwrap_condition(inequality: Expr) -> tuple[Expr, bool] | None:
    """Return the condition and the truth value of a result of `make_opaque_constraint`."""
    for atom, truth in ((-inequality).atom, True), ((inequality + 1).atom, False):
        if isinstance(atom, Apply) and atom.operation == ops.NOT:
            return atom.args[0], truth
    return None


def equate(left: Expr, right: Expr | int) -> list[Expr]:
    return [left - right, -left + right]


def _iter_definitions(expressions: Iterable[Expr]) -> Iterator[Cases]:
    """Yield what is known of each product and operation in `expressions`, recursively."""
    pending, seen = list(expressions), set()
    powers: list[Apply] = []
    while pending:
        for monomial in pending.pop().terms:
            if not monomial or monomial in seen:
                continue
            seen.add(monomial)
            atom = monomial[0]
            cases = _define_product(monomial) if monomial[1:] else _define_atom(atom)
            pending += itertools.chain(*cases)
            yield cases
            if isinstance(atom, Apply) and atom.positive and not monomial[1:]:
                yield from (_compare_powers(atom, x) for x in powers if x.args[0] == atom.args[0])
                powers.append(atom)


@functools.lru_cache(maxsize=4096)
def _define_product(monomial: ops.Monomial) -> Cases:
    """A product with a positive factor has the other factor's sign, and is at least as large."""
    atoms = sorted(monomial, key=lambda atom: not atom.positive)
    if not atoms[0].positive:
        return [[]]
    product, positive = Expr([(monomial, 1)]), Expr.from_value(atoms[0])
    other = math.prod(map(Expr.from_value, atoms[1:]), start=Expr.from_value(1))
    nonzero = [[other * s - 1, (product - other) * s, product * s - positive] for s in (1, -1)]
    return [*nonzero, equate(other, 0) + equate(product, 0)]


@functools.lru_cache(maxsize=4096)
def _compare_powers(first: Apply, second: Apply) -> Cases:
    """Order two powers of one base by their exponents. A negative exponent is unreachable."""
    (base, i), j = first.args, second.args[1]
    x, y = Expr.from_value(first), Expr.from_value(second)
    base = base if base.constant else Expr.from_value(1)
    ordered = [[i - j - 1, x - base * y], [j - i - 1, y - base * x], equate(i, j) + equate(x, y)]
    return [*ordered, [-i - 1], [-j - 1]]


@functools.lru_cache(maxsize=4096)
def _define_atom(atom: ops.Atom) -> Cases:
    value = Expr.from_value(atom)
    match atom:
        case Apply(ops.FLOORDIV, (dividend, divisor)) if sign := divisor.sign:
            remainder = (dividend - divisor * value) * sign
            return [[remainder, divisor * sign - remainder - 1]]
        case Apply(ops.MOD, (dividend, divisor)) if divisor.sign:
            return [equate(value, dividend - divisor * (dividend // divisor))]
        case Apply(ops.MIN | ops.MAX as operation, (a, b)):
            order = b - a if operation == ops.MIN else a - b
            return [[order, *equate(value, a)], [-order - 1, *equate(value, b)]]
        case Apply(ops.NONNEGATIVE, (operand,)):
            return [[operand, *equate(value, 1)], [-operand - 1, *equate(value, 0)]]
        case Apply(ops.NOT | ops.ZERO, (operand,)):
            return _define_selection(value, operand, 0, 1)
        case Apply(ops.SELECT, (condition, a, b)):
            return _define_selection(value, condition, a, b)
        case Apply(ops.AND, (a, b)):
            return _define_selection(value, a, b, 0)
        case Apply(ops.OR, (a, b)):
            return _define_selection(value, a, a, b)
        case Apply(ops.TRIPS | ops.CEIL_LOG):
            return [[value]]
        case Apply(ops.POWER, (base, exponent)) if atom.positive:
            at_zero = equate(exponent, 0) + equate(value, 1)
            return [[exponent - 1, value - base], at_zero, [-exponent - 1, value - 1]]
    return [[value - 1] if atom.positive else []]


def _define_selection(
    value: Expr, condition: Expr, if_true: Expr | int, if_false: Expr | int
) -> Cases:
    nonzero = [[e - 1, *equate(value, if_true)] for e in (condition, -condition)]
    return [[*equate(condition, 0), *equate(value, if_false)], *nonzero]


@functools.lru_cache(maxsize=16384)
def _to_row(inequality: Expr) -> Row:
    slopes: dict[str, int] = defaultdict(int)
    for monomial, coefficient in inequality.terms.items():
        slopes["*".join(atom.code for atom in monomial)] += coefficient
    offset = slopes.pop("", 0)
    return _reduce_row(slopes, offset)


def _reduce_row(slopes: dict[str, int], offset: int) -> Row:
    """Divide by the slopes' GCD, rounding the constant down since the unknowns are integers."""
    common = math.gcd(*slopes.values()) or 1
    return frozenset((name, c // common) for name, c in slopes.items() if c), offset // common


def _search_cases(rows: list[Row], disjunctions: list[Disjunction], budget: Iterator[int]) -> bool:
    if next(budget, None) is None:
        return True
    if (point := _find_sample_point(rows)) is None:
        return False
    for violated in disjunctions:
        if not any(all(_evaluate_row(row, point) >= 0 for row in case) for case in violated):
            others = [disjunction for disjunction in disjunctions if disjunction is not violated]
            return any(_search_cases(rows + case, others, budget) for case in violated)
    return True


def _evaluate_row(row: Row, point: dict[str, int]) -> int:
    return sum(c * point.get(name, 0) for name, c in row[0]) + row[1]


def _find_sample_point(rows: Iterable[Row]) -> dict[str, int] | None:
    """Return None if Fourier-Motzkin elimination refutes `rows`, and else a likely solution."""
    tightest: dict[Slopes, int] = {}
    eliminated = []
    while True:
        for slopes, offset in rows:
            if slopes:
                tightest[slopes] = min(offset, tightest.get(slopes, offset))
            elif offset < 0:
                return None
        if not 0 < len(tightest) <= MAX_ROWS:
            break
        # For each unknown, its lower and its upper bounds, each with the size of its slope.
        bounds: dict[str, tuple[list, list]] = defaultdict(lambda: ([], []))
        for row in tightest.items():
            for name, slope in row[0]:
                bounds[name][slope < 0].append((abs(slope), row))
        name, equation = _find_unit_equation(tightest) or (
            min(bounds, key=lambda name: (_estimate_elimination(*bounds[name]), name)),
            None,
        )
        lower, upper = bounds[name]
        eliminated.append((name, lower, upper))
        for _, (slopes, _) in lower + upper:
            del tightest[slopes]
        # An equation substitutes for its unknown, so the other pairs of bounds are redundant.
        rows = [
            _add_rows(low, b, high, a)
            for a, low in lower
            for b, high in upper
            if equation is None or low[0] in equation or high[0] in equation
        ]
    point: dict[str, int] = {}
    for name, lower, upper in reversed(eliminated):
        highest = min((_evaluate_row(row, point) // b for b, row in upper), default=0)
        point[name] = max((-(_evaluate_row(row, point) // a) for a, row in lower), default=highest)
    return point


def _find_unit_equation(rows: dict[Slopes, int]) -> tuple[str, tuple[Slopes, Slopes]] | None:
    """Return an unknown with a slope of 1 in an equation, and the equation's two inequalities."""
    for slopes, offset in rows.items():
        negation = _negate_slopes(slopes)
        if rows.get(negation) == -offset and (names := [x for x, c in slopes if c == 1]):
            return min(names), (slopes, negation)
    return None


@functools.lru_cache(maxsize=4096)
def _negate_slopes(slopes: Slopes) -> Slopes:
    return frozenset((name, -c) for name, c in slopes)


def _estimate_elimination(lower: list, upper: list) -> tuple[bool, int]:
    """Return whether eliminating an unknown loses its integrality, and how many rows it adds."""
    is_inexact = any(a > 1 for a, _ in lower) and any(b > 1 for b, _ in upper)
    return is_inexact, len(lower) * len(upper) - len(lower) - len(upper)


def _add_rows(first: Row, first_weight: int, second: Row, second_weight: int) -> Row:
    slopes = {name: c * first_weight for name, c in first[0]}
    for name, c in second[0]:
        slopes[name] = slopes.get(name, 0) + c * second_weight
    return _reduce_row(slopes, first[1] * first_weight + second[1] * second_weight)
