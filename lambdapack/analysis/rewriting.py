"""Rewrites the expressions of IR nodes, and simplifies them under known inequalities."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lambdapack.analysis.feasibility import Conjunction, equate, is_feasible, is_implied
from lambdapack.ir import (
    Access,
    Apply,
    Argument,
    Expr,
    Guard,
    Loop,
    ProgramIR,
    Requirement,
    Statement,
)
from lambdapack.ir import expr as ops

#: A remainder by at most this divisor is compared with each of its possible values.
MAX_TRIED_REMAINDERS = 8

_ZERO = Expr.from_value(0)
_CHILDREN = {
    ProgramIR: ("requirements", "statements", "results"),
    Requirement: ("condition",),
    Statement: ("scope", "arguments", "targets"),
    Loop: ("start", "stop", "step"),
    Guard: ("condition",),
    Argument: ("value",),
    Access: ("index", "slice_loop"),
}


def map_expressions[Node](function: Callable[[Expr], Expr], node: Node) -> Node:
    """Return `node`, or a tuple of nodes, with its bounds, conditions and arguments rewritten."""
    result: Any = node
    if isinstance(node, Expr):
        result = function(node)
    elif isinstance(node, tuple):
        result = tuple(map_expressions(function, item) for item in node)
    elif names := _CHILDREN.get(type(node)):
        result = replace(result, **{x: map_expressions(function, getattr(node, x)) for x in names})
    return result


def simplify_expression(expr: Expr, facts: Conjunction) -> Expr:
    """Replace each `min`, `max`, conditional value and remainder that `facts` decide."""
    operations = (atom for atom in expr.iter_atoms() if isinstance(atom, Apply))
    return expr.substitute({atom: _simplify_operation(atom, facts) for atom in operations})


def _simplify_operation(atom: Apply, facts: Conjunction) -> Expr:
    if atom.operation == ops.POWER:  # Its exponent must stay non-negative where `facts` fail too.
        return Expr.from_value(atom)
    args = [simplify_expression(arg, facts) for arg in atom.args]
    value, cases = ops.apply_operation(atom.operation, *args), []
    match atom.operation, args:
        case ops.MIN | ops.MAX | ops.SELECT, _:
            cases = args[-2:]
        case ops.FLOORDIV, [dividend, divisor] if divisor.sign > 0 and divisor.atom:
            quotient, rest = dividend.split_linear(divisor.atom) or (_ZERO, dividend)
            value = quotient + rest // divisor if rest.terms else quotient
        case ops.MOD, [dividend, divisor] if divisor.sign > 0:
            rest = _reduce_dividend(dividend, divisor, facts)
            value = rest % divisor if rest.terms else _ZERO
            count = divisor.offset if divisor.constant in range(MAX_TRIED_REMAINDERS + 1) else 1
            cases = list(map(Expr.from_value, range(count)))
    return next((case for case in cases if not is_feasible(facts, [equate(value, case)])), value)


def _reduce_dividend(dividend: Expr, divisor: Expr, facts: Conjunction) -> Expr:
    """Return a simpler dividend with the same remainder by `divisor`."""

    def is_multiple(atom: ops.Atom) -> bool:
        match atom, divisor.atom:
            case Apply(ops.POWER, (base, i)), Apply(ops.POWER, (other_base, j)):
                return base == other_base and is_implied(i - j, facts)
        return atom == divisor.atom

    remainders: dict[ops.Atom, Expr] = {
        atom: atom.args[0]
        for atom in dividend.iter_atoms()
        if isinstance(atom, Apply) and atom.operation == ops.MOD and atom.args[1] == divisor
    }
    total = _ZERO
    for monomial, coefficient in dividend.terms.items():
        if not any(map(is_multiple, monomial)):
            factors = (Expr.from_value(remainders.get(atom, atom)) for atom in monomial)
            total += math.prod(factors, start=Expr.from_value(coefficient))
    return total
