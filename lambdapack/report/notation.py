"""Formats expressions for display, with names for grid dimensions and values for scalars."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from numbers import Number

from lambdapack.analysis import Dependences
from lambdapack.analysis.feasibility import unwrap_condition
from lambdapack.ir import Access, Apply, Expr, Guard, Loop, Symbol
from lambdapack.ir.expr import AND, FLOORDIV, MAX, MIN, MOD, NONNEGATIVE, NOT, ZERO, apply_operation
from lambdapack.report.grids import group_equal_axes

#: By operation and by whether it is negated: the operator, and the one for swapped operands.
_COMPARISONS = {
    (NONNEGATIVE, False): (">=", "<="),
    (NONNEGATIVE, True): ("<", ">"),
    (ZERO, False): ("==", "=="),
    (ZERO, True): ("!=", "!="),
}
#: A constant with a longer `repr`, such as a mask, is printed by its name.
MAX_CONSTANT_LENGTH = 32


class Notation:
    """Formats the expressions of a program on any grid with the same tile sizes."""

    def __init__(self, dependences: Dependences) -> None:
        program, self._environment = dependences.program, dependences.environment
        loops = [loop for statement in program.statements for loop in statement.loops]
        used_names = {loop.variable.label for loop in loops} | {m.name for m in program.matrices}
        classes = group_equal_axes(program)
        preferred = ("n" if len(classes) == 1 else "mn") + "pqr"
        numbered = (f"n{number}" for number in itertools.count(1))
        names = (x for x in itertools.chain(preferred, numbered) if x not in used_names)
        #: The axes whose tile count each name denotes.
        self.axes = dict(zip(names, classes))
        self._sizes: dict[Symbol, Expr] = {}
        for name, axes in self.axes.items():
            count = Expr.from_value(Symbol(axes[0].count.code, name))
            for axis in axes:
                tile = self._environment[axis.tile.code]
                padding = -self._environment[axis.size.code] % tile
                self._sizes |= {axis.count: count, axis.size: count * tile - padding}
                self._sizes[axis.tile] = Expr.from_value(tile)
        slice_label = next(x for x in itertools.chain("tuvw", numbered) if x not in used_names)
        slices = (a.slice_loop for s in program.statements for a in s.accesses if a.slice_loop)
        self._labels = {x.variable: Symbol(x.variable.code, slice_label).expr for x in slices}
        self._named_constants: dict[str, list[object]] = {}
        self._fixed = set(self._environment) - {symbol.code for symbol in self._sizes}

    @property
    def legend(self) -> list[str]:
        return [" = ".join([x, *(a.count.label for a in axes)]) for x, axes in self.axes.items()]

    def simplify_expression(self, expr: Expr) -> Expr:
        """Fold the subexpressions that depend on neither loop variables nor sizes."""
        expr, values = expr.substitute(self._sizes), {}
        for atom in expr.iter_atoms():
            if all(symbol.code in self._fixed for symbol in atom.symbols):
                values[atom] = self._fold_constant(Expr.from_value(atom))
            elif isinstance(atom, Apply):
                arguments = map(self.simplify_expression, atom.args)
                values[atom] = _factor_out_gcd(atom.operation, *arguments)
        return expr.substitute(values)

    def format_expression(self, expr: Expr) -> str:
        expr = self.simplify_expression(expr).substitute(self._labels)
        is_division = isinstance(expr.atom, Apply) and expr.atom.operation in (FLOORDIV, MOD)
        text = str(expr)[1:-1] if is_division else str(expr)
        # `n - k - 1` reads better than `-k + n - 1`.
        return re.sub(r"^-(\w+) \+ ([\w*]+)(?= [+-]|$)", r"\2 - \1", text)

    def format_condition(self, expr: Expr) -> str:
        inner, negated = self.simplify_expression(expr), False
        while isinstance(atom := inner.atom, Apply) and atom.operation == NOT:
            inner, negated = atom.args[0], not negated
        if isinstance(atom, Apply) and atom.operation == AND and not negated:
            conjuncts = [e for e in atom.args if not e.constant] or atom.args[:1]
            return " and ".join(map(self.format_condition, conjuncts))
        if isinstance(atom, Apply) and (signs := _COMPARISONS.get((atom.operation, negated))):
            left = Expr(term for term in atom.args[0].terms.items() if term[1] > 0)
            operands, is_swapped = [left, left - atom.args[0]], not left.symbols
            texts = map(self.format_expression, operands[::-1] if is_swapped else operands)
            return f" {signs[is_swapped]} ".join(texts)
        return "not " * negated + self.format_expression(inner)

    def format_inequalities(self, inequalities: Sequence[Expr]) -> str:
        """Format the condition that all `inequalities` are `>= 0`."""
        conditions = []
        for index, inequality in enumerate(inequalities):
            atom = (negation := -inequality).atom
            if opaque := unwrap_condition(inequality):
                conditions.append(opaque[0] if opaque[1] else apply_operation(NOT, opaque[0]))
            elif negation in inequalities[:index]:
                continue
            elif isinstance(atom, Apply) and atom.operation == MOD and atom.args[1].sign > 0:
                conditions.append(apply_operation(ZERO, negation))
            else:
                operation = ZERO if negation in inequalities else NONNEGATIVE
                conditions.append(apply_operation(operation, inequality))
        return " and ".join(map(self.format_condition, conditions))

    def format_header(self, level: Loop | Guard) -> str:
        if isinstance(level, Guard):
            return f"if {self.format_condition(level.condition)}"
        bounds = [self.format_expression(e) for e in (level.start, level.stop, level.step)]
        if bounds[2] == "1":
            bounds = bounds[1:2] if bounds[0] == "0" else bounds[:2]
        return f"for {self.format_expression(level.variable.expr)} in range({', '.join(bounds)})"

    def format_indices(self, index: Sequence[Expr], slice_loop: Loop | None = None) -> str:
        """Format `index`. The variable of `slice_loop` prints as a slice."""

        def format_entry(expr: Expr) -> str:
            if slice_loop is None or slice_loop.variable not in expr.symbols:
                return self.format_expression(expr)
            bounds = slice_loop.start, slice_loop.stop, slice_loop.start + slice_loop.step
            start, stop, second = (expr.substitute({slice_loop.variable: e}) for e in bounds)
            step = [] if (second - start).constant == 1 else [second - start]
            return ":".join(map(self.format_expression, [start, stop, *step]))

        return f"[{', '.join(map(format_entry, index))}]" if index else ""

    def is_always_true(self, level: Loop | Guard) -> bool:
        return isinstance(level, Guard) and bool(self.simplify_expression(level.condition).constant)

    def format_access(self, access: Access) -> str:
        return access.matrix.name + self.format_indices(access.index, access.slice_loop)

    def _fold_constant(self, expr: Expr) -> Expr:
        try:
            value = expr.evaluate(self._environment)
        except (ArithmeticError, ValueError):  # a condition guards against this value
            return expr
        if isinstance(value, int):
            return Expr.from_value(value)
        text = getattr(value, "__name__", None) or repr(value)
        if text.isidentifier() and not isinstance(value, Number):  # Tables all have one `repr`.
            namesakes = self._named_constants.setdefault(text, [])
            if value not in namesakes:
                namesakes.append(value)
            text += str(namesakes.index(value) or "")
        return Symbol(expr.code, text).expr if len(text) <= MAX_CONSTANT_LENGTH else expr


def _factor_out_gcd(operation: str, *args: Expr) -> Expr:
    """Apply `operation` with the arguments' GCD factored out, which cancels tile sizes."""
    if operation in (MIN, MAX) and (difference := (args[0] - args[1]).constant) is not None:
        return args[(difference > 0) == (operation == MIN)]
    factor = math.gcd(*(c for arg in args for c in arg.terms.values()))
    if operation not in (MIN, MAX, ZERO, NONNEGATIVE) or factor < 2:
        return apply_operation(operation, *args)
    reduced = apply_operation(operation, *(arg // factor for arg in args))
    return reduced * factor if operation in (MIN, MAX) else reduced
