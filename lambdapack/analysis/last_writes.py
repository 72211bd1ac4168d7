"""Finds, in closed form, the last call of a write template that precedes a read of its page.

The template's solution gives the calls that write a symbolic page. Substituting the read's index
leaves some counters free, and each of those takes its upper bound, from the outside in.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from lambdapack.analysis.domain import is_affine, normalize_scope, tighten_inequalities
from lambdapack.analysis.feasibility import (
    drop_implied,
    equate,
    is_feasible,
    is_implied,
    to_inequalities,
    unwrap_condition,
)
from lambdapack.analysis.rewriting import simplify_expression
from lambdapack.analysis.ssa_ir import Definition, VersionReference
from lambdapack.analysis.template_matching import LoopSolution, Solution, set_bounds
from lambdapack.analysis.template_search import Template, get_call_pattern
from lambdapack.ir import Apply, Expr, Loop, ProgramIR, Span, Symbol
from lambdapack.ir import expr as ops


class Reader(NamedTuple):
    """A read by any call of a statement, in terms of that call's counters."""

    positions: list[int]  # the entries of the call that are not counters
    counters: list[Symbol]
    page: list[Expr]
    facts: list[Expr]  # each >= 0 wherever the read runs


class LastWrite(NamedTuple):
    version: VersionReference
    #: The writer's call and then its target's index, which compare in sequential order.
    call: list[Expr]


class _Calls(NamedTuple):
    """The calls whose counters have `values`, for all `free` symbols that meet `constraints`."""

    values: dict[Symbol, Expr]
    free: list[Symbol]  # outermost first
    constraints: list[Expr]


def find_last_writes(
    program: ProgramIR, definition: Definition, template: Template, reader: Reader
) -> Iterator[LastWrite]:
    """Yield the last write for each solution of `template` and each way to precede `reader`."""
    statement = program.statements[definition.statement]
    target = statement.targets[definition.target]
    loops = (*statement.loops, target.slice_loop) if target.slice_loop else statement.loops
    variables = normalize_scope(loops).variables
    positions = list(map(int, get_call_pattern(program, definition.statement)[::2]))
    page = dict(zip(template.page_symbols, reader.page))
    # A variable that is itself an index equals the read's index, whatever its loop's step.
    indexed = {index.atom: value for index, value in zip(target.index, reader.page)}
    # A page that is written once is written before all of its reads.
    orders = [(0, False)] if target.matrix.kind == "pages" else _list_orders(positions, reader)
    for order in orders:
        for solution in template.solutions:
            calls = _restrict_solution(solution, page, reader, *order)
            if calls is None:
                continue
            values, search_loops, conditions = _maximize_counters(calls, reader.facts, target.span)
            known = reader.facts + conditions
            index = tuple(
                simplify_expression(indexed.get(v) or value.substitute(values), known)
                for v, value in variables.items()
            )
            call = [e for pair in zip(positions[:-1], values.values()) for e in pair]
            yield LastWrite(
                VersionReference(definition, index, tuple(conditions), search_loops),
                list(map(Expr.from_value, [*call, positions[-1], definition.target])),
            )


def _list_orders(positions: list[int], reader: Reader) -> list[tuple[int, bool]]:
    """Return how a writer may come first: its count of equal counters, and if the next is less."""
    pairs = zip(positions[:-1], reader.positions[:-1])
    shared_count = sum(a == b for a, b in pairs)
    orders = [(depth, True) for depth in range(shared_count)]
    return orders + [(shared_count, False)] * (positions[-1] < reader.positions[-1])


def _restrict_solution(
    solution: Solution, page: dict[Symbol, Expr], reader: Reader, equal_count: int, is_less: bool
) -> _Calls | None:
    """Return the calls of `solution` that write `page` in this order, or None if there are none."""
    values: dict[Symbol, Expr] = {}
    free, constraints = [], [e.substitute(page) for e in solution.checks]
    for depth, level in enumerate(solution.levels):
        if level.value is not None:
            value = level.value.substitute(page | values)
        elif depth < equal_count:
            value = reader.counters[depth].expr
        else:
            free.append(Symbol(f"{level.counter.code}_writer", f"{level.counter.label}'"))
            value = free[-1].expr
        values[level.counter] = value
        constraints += [e.substitute(page | values) for e in level.list_constraints()]
        if depth < equal_count:
            constraints += equate(value, reader.counters[depth].expr)
        elif depth == equal_count and is_less:
            constraints.append(reader.counters[depth].expr - value - 1)
    expanded = tighten_inequalities(e for c in constraints for e in _expand_constraint(c))
    if expanded is None or not is_feasible(reader.facts + expanded):
        return None
    # Affine constraints stay as they are, so they may justify the simplification of the others.
    known = reader.facts + [e for e in expanded if is_affine(e, e.symbols)]
    simplified = tighten_inequalities(simplify_expression(e, known) for e in expanded)
    if simplified is None or (
        simplified != expanded and not is_feasible(reader.facts + simplified)
    ):
        return None
    return _Calls(values, free, simplified)


def _expand_constraint(constraint: Expr) -> list[Expr]:
    """Return an opaque condition as plain inequalities, if it is a conjunction of them."""
    opaque = unwrap_condition(constraint)
    return to_inequalities(*opaque) if opaque else [constraint]


def _maximize_counters(
    calls: _Calls, facts: list[Expr], span: Span
) -> tuple[dict[Symbol, Expr], tuple[Loop, ...], list[Expr]]:
    """Return the last call's counters, loops over those with no closed form, and its conditions.

    A counter is projected out only where that is exact on integers: it has nothing but bounds,
    and no loop inside it depends on it.
    """
    constraints, levels = calls.constraints, []
    searched: dict[Symbol, list[Expr]] = {}  # the constraints of each counter that keeps its loop
    for counter in reversed(calls.free):
        level, relevant = LoopSolution(counter), [e for e in constraints if counter in e.symbols]
        constraints = [e for e in constraints if counter not in e.symbols]
        set_bounds(level, relevant)
        bounds = LoopSolution(counter, None, level.lower, level.upper).list_constraints()
        known = facts + constraints + bounds
        checks = drop_implied([e for e in level.list_constraints() if e not in bounds], known)
        if upper := _round_to_stride(level, checks):
            level.upper, checks = upper, []
        if checks or any(counter in e.symbols for inner in searched.values() for e in inner):
            searched[counter] = relevant
        else:
            gaps = [high - low for low in level.lower for high in level.upper]
            constraints += [e for e in gaps if not is_implied(e, facts + constraints)]
        levels.append(level)
    maxima: dict[Symbol, Expr] = {}
    loops = []
    for level in reversed(levels):
        high = _combine_bounds(ops.MIN, level.upper, maxima, facts + constraints)
        if level.counter in searched:
            low = _combine_bounds(ops.MAX, level.lower, maxima, facts + constraints)
            loops.append(Loop(level.counter, low, high + 1, Expr.from_value(1), span))
            constraints += [e.substitute(maxima) for e in searched[level.counter]]
        else:
            maxima[level.counter] = high
    values = {counter: value.substitute(maxima) for counter, value in calls.values.items()}
    return values, tuple(loops), list(dict.fromkeys(constraints))


def _round_to_stride(level: LoopSolution, checks: list[Expr]) -> list[Expr] | None:
    """If `checks` only fix a remainder of the counter, return the upper bounds that meet them."""
    remainders = {atom for check in checks for atom in check.iter_atoms()}
    match list(remainders):
        case [Apply(ops.MOD, (dividend, stride)) as atom] if stride.sign > 0:
            remainder, linear = Expr.from_value(atom), dividend.split_linear(level.counter)
        case _:
            return None
    if not linear or linear[0].constant not in (1, -1) or level.counter in stride.symbols:
        return None
    for residue in {abs(check.offset) for check in checks}:
        equation = equate(remainder, residue)
        is_equivalent = not (is_feasible(checks, [equation]) or is_feasible(equation, [checks]))
        if is_equivalent and is_implied(stride - residue - 1, []):
            offset = (linear[1] - residue) * linear[0]
            return [high - (high + offset) % stride for high in level.upper]
    return None


def _combine_bounds(
    operation: str, bounds: list[Expr], values: dict[Symbol, Expr], facts: list[Expr]
) -> Expr:
    """Return the `MIN` or `MAX` of `bounds` at `values`, without those that are never tightest."""
    kept = list(dict.fromkeys(bound.substitute(values) for bound in bounds))
    sign = 1 if operation == ops.MIN else -1
    for bound in sorted(kept, key=lambda e: -len(str(e))):
        others = [e for e in kept if e is not bound]
        if others and not is_feasible([*facts, *((e - bound) * sign - 1 for e in others)]):
            kept = others
    return functools.reduce(functools.partial(ops.apply_operation, operation), kept)
