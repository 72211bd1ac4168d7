"""The loop values at which a statement runs, as disjoint systems of constraints.

Each loop variable is replaced by a counter that goes up by one, so sequential order is the
lexicographic order of counters. A counter reuses its variable's symbol.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lambdapack.ir import Apply, Expr, Guard, Loop, Scope, Symbol
from lambdapack.ir import expr as ops
from lambdapack.ir.expr import apply_operation

#: Beyond this many constraint systems, a condition is evaluated by the search instead of solved.
MAX_SYSTEMS = 48


@dataclass(frozen=True)
class ConstraintSystem:
    inequalities: tuple[Expr, ...] = ()  # each >= 0
    equations: tuple[Expr, ...] = ()  # each == 0

    def __and__(self, other: ConstraintSystem) -> ConstraintSystem:
        return ConstraintSystem(
            self.inequalities + other.inequalities, self.equations + other.equations
        )

    def substitute(self, values: Mapping[Any, Expr]) -> ConstraintSystem:
        parts = self.inequalities, self.equations
        return ConstraintSystem(*(tuple(e.substitute(values) for e in part) for part in parts))

    def to_inequalities(self) -> list[Expr]:
        """Return all constraints, with each equation as two inequalities."""
        return [*self.inequalities, *self.equations, *(-e for e in self.equations)]


@dataclass(frozen=True)
class Domain:
    counters: tuple[Symbol, ...]  # outermost first
    variables: dict[Symbol, Expr]  # each loop variable in terms of counters
    systems: tuple[ConstraintSystem, ...]


class NormalizedScope(NamedTuple):
    """A scope in terms of counters."""

    variables: dict[Symbol, Expr]
    bounds: list[Expr]  # two for each loop, each >= 0
    conditions: list[Expr]


def compute_domain(scope: Scope, equations: Iterable[Expr] = ()) -> Domain:
    """Return the counter values at which `scope` is entered and all `equations` are zero."""
    variables, bounds, conditions = normalize_scope(scope)
    equations = tuple(equation.substitute(variables) for equation in equations)
    splitter = _CaseSplitter(frozenset(variables))
    systems = [ConstraintSystem(tuple(bounds), equations)]
    for condition in conditions:
        cases = splitter.split_condition(condition, True)
        if len(systems) * len(cases) > MAX_SYSTEMS:
            cases = [make_opaque_constraint(condition, True)]
        systems = _drop_infeasible(system & case for system in systems for case in cases)
    return Domain(tuple(variables), variables, tuple(splitter.split_choices(systems)))


@functools.lru_cache(maxsize=1024)
def normalize_scope(scope: Scope) -> NormalizedScope:
    variables: dict[Symbol, Expr] = {}
    bounds: list[Expr] = []
    conditions: list[Expr] = []
    for level in scope:
        level = level.substitute(variables)
        if isinstance(level, Guard):
            conditions.append(level.condition)
        else:
            variables[level.variable], limits = _normalize_loop(level)
            bounds += limits
    return NormalizedScope(variables, bounds, conditions)


def tighten_inequalities(inequalities: Iterable[Expr]) -> list[Expr] | None:
    """Remove redundant inequalities. Return None if they are evidently infeasible."""
    tightest: dict[Expr, Expr] = {}
    for inequality in inequalities:
        slope, common = inequality.primitive
        if slope.terms:
            reduced = inequality if common == 1 else slope + inequality.offset // common
            if reduced.offset <= tightest.get(slope, reduced).offset:
                tightest[slope] = reduced
        elif inequality.offset < 0:
            return None
    opposite_pairs = ((e, tightest[-slope]) for slope, e in tightest.items() if -slope in tightest)
    is_infeasible = any(a.offset + b.offset < 0 for a, b in opposite_pairs)
    return None if is_infeasible else list(tightest.values())


def is_affine(expr: Expr, counters: frozenset[Symbol]) -> bool:
    return all(
        len(monomial) == 1 and isinstance(monomial[0], Symbol)
        for monomial in expr.terms
        if any(atom.symbols & counters for atom in monomial)
    )


def _normalize_loop(loop: Loop) -> tuple[Expr, list[Expr]]:
    """Return the loop's variable in terms of its counter, and the counter's bounds."""
    counter, sign = loop.variable.expr, loop.step.sign
    if loop.step.constant in (1, -1):
        value, lower = counter * sign, counter - loop.start * sign
    else:
        value, lower = loop.start + loop.step * counter, counter
    end = (loop.stop - value) * sign if sign else apply_operation(ops.TRIPS, *loop.bounds) - counter
    return value, [lower, end - 1]


def make_opaque_constraint(condition: Expr, truth: bool) -> ConstraintSystem:
    """Return `condition == truth` as a constraint that can be evaluated but not solved."""
    false = apply_operation(ops.NOT, condition)
    return ConstraintSystem((-false if truth else false - 1,))


def _drop_infeasible(systems: Iterable[ConstraintSystem]) -> list[ConstraintSystem]:
    return [
        ConstraintSystem(tuple(inequalities), system.equations)
        for system in systems
        if (inequalities := tighten_inequalities(system.inequalities)) is not None
        and not any(equation.constant for equation in system.equations)
    ]


@dataclass(frozen=True)
class _CaseSplitter:
    """Turns what is not a conjunction of constraints on counters into separate cases."""

    counters: frozenset[Symbol]

    def split_condition(self, condition: Expr, truth: bool) -> list[ConstraintSystem]:
        """Return disjoint systems that cover where `condition` has this truth value."""
        if condition.symbols & self.counters:
            cases = self._split_operation(condition, truth)
            if cases is not None and len(cases) <= MAX_SYSTEMS:
                return cases
        return [make_opaque_constraint(condition, truth)]

    def _split_operation(self, condition: Expr, truth: bool) -> list[ConstraintSystem] | None:
        atom = condition.atom
        operation, args = (atom.operation, atom.args) if isinstance(atom, Apply) else (None, ())
        if operation in (ops.NOT, ops.ZERO):
            return self.split_condition(args[0], not truth)
        if operation == ops.NONNEGATIVE:
            return [ConstraintSystem((args[0] if truth else -args[0] - 1,))]
        if operation in (ops.AND, ops.OR):
            # The second operand is evaluated only if the first has this value.
            continuing = operation == ops.AND
            both = [
                a & b
                for a in self.split_condition(args[0], continuing)
                for b in self.split_condition(args[1], truth)
            ]
            return both if truth == continuing else self.split_condition(args[0], truth) + both
        if not truth:
            return [ConstraintSystem(equations=(condition,))]
        if is_affine(condition, self.counters) or any(self._find_choices(condition)):
            return [ConstraintSystem((condition - 1,)), ConstraintSystem((-condition - 1,))]
        return None

    def split_choices(self, systems: list[ConstraintSystem]) -> list[ConstraintSystem]:
        """Split on each min, max and conditional value that depends on counters."""
        done: list[ConstraintSystem] = []
        pending = _drop_infeasible(systems)
        while pending:
            system = pending.pop()
            inequalities = tuple(self._expand_conjuncts(system.inequalities))
            system = ConstraintSystem(inequalities, system.equations)
            choices = (a for e in inequalities + system.equations for a in self._find_choices(e))
            choice = next(choices, None)
            if choice is None or len(done) + len(pending) >= MAX_SYSTEMS:
                done.append(system)
                continue
            *conditions, first, second = choice.args  # Only SELECT has a condition.
            order = second - first if choice.operation == ops.MIN else first - second
            (condition,) = conditions or [apply_operation(ops.NONNEGATIVE, order)]
            for truth, value in (True, first), (False, second):
                chosen = system.substitute({choice: value})
                cases = self.split_condition(condition, truth)
                pending += _drop_infeasible(chosen & case for case in cases)
        return _drop_infeasible(done)

    def _find_choices(self, expr: Expr) -> Iterable[Apply]:
        for atom in expr.iter_atoms():
            varies = atom.symbols & self.counters
            if (
                varies
                and isinstance(atom, Apply)
                and atom.operation in (ops.MIN, ops.MAX, ops.SELECT)
            ):
                yield atom
            elif varies and isinstance(atom, Apply) and atom.operation == ops.FLOORDIV:
                yield from self._find_choices(atom.args[0]) if atom.args[1].constant else ()

    def _expand_conjuncts(self, inequalities: Iterable[Expr]) -> Iterable[Expr]:
        """`min(a, b) >= c` needs no split: it is `a >= c and b >= c`."""
        for inequality in inequalities:
            for choice in self._find_choices(inequality):
                slope, rest = inequality.split_linear(choice) or (Expr.from_value(0), inequality)
                if (choice.operation, slope.sign) in ((ops.MIN, 1), (ops.MAX, -1)):
                    yield from self._expand_conjuncts(slope * arg + rest for arg in choice.args)
                    break
            else:
                yield inequality
