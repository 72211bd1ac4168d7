"""Scalar expressions, kept as integer polynomials over symbols and other operations.

The normal form makes equal index expressions compare equal, and lets the analysis read off a
loop variable's coefficient. Everything that is not a sum or product is an `Apply`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import Any

from lambdapack.errors import LimitError
from lambdapack.ir.arithmetic import STRICT_FUNCTIONS

MAX_EXPRESSION_LENGTH = 20_000

# An operation is named by the format that prints it. These are part of stored hashes.
FLOORDIV = "({} // {})"
MOD = "({} % {})"
POWER = "({} ** {})"
MIN = "min({}, {})"
MAX = "max({}, {})"
CEIL_LOG = "ceil_log({}, {})"
TRIPS = "trips({}, {}, {})"
SELECT = "({1} if {0} else {2})"
NONNEGATIVE = "({} >= 0)"
ZERO = "({} == 0)"
AND = "({} and {})"
OR = "({} or {})"
NOT = "(not {})"

_PARTIAL = {FLOORDIV: "floordiv({}, {})", MOD: "mod({}, {})", POWER: "power({}, {})"}


@dataclass(frozen=True)
class Symbol:
    """A named value. Generated code uses `code`, and messages use the source's `label`."""

    code: str
    label: str
    positive: bool = False

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset([self])

    @property
    def expr(self) -> Expr:
        return Expr([((self,), 1)])

    def __hash__(self) -> int:
        return hash(self.code)

    def __str__(self) -> str:
        return self.label


@dataclass(frozen=True)
class Apply:
    operation: str
    args: tuple[Expr, ...]

    @cached_property
    def code(self) -> str:
        form = self.operation
        if form == POWER or (form in _PARTIAL and not self.args[1].constant):
            form = _PARTIAL[form]
        return form.format(*(_format_operand(arg, arg.code) for arg in self.args))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(arg.symbols for arg in self.args))

    @property
    def positive(self) -> bool:
        return self.operation == POWER and self.args[0].sign > 0

    def __hash__(self) -> int:
        return hash(self.code)

    def __str__(self) -> str:
        return self.operation.format(*(_format_operand(arg, str(arg)) for arg in self.args))


Atom = Symbol | Apply
Monomial = tuple[Atom, ...]


class Expr:
    """A sum of integer multiples of products of atoms. Immutable."""

    def __init__(self, terms: Iterable[tuple[Monomial, int]]) -> None:
        totals: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            totals[monomial] = totals.get(monomial, 0) + coefficient
        ordered = sorted(totals, key=_get_sort_key) if len(totals) > 1 else totals
        self.terms = {monomial: totals[monomial] for monomial in ordered if totals[monomial]}
        self.code = self._format_terms(_get_code)
        if len(self.code) > MAX_EXPRESSION_LENGTH:
            raise LimitError(
                f"an expression expands to more than {MAX_EXPRESSION_LENGTH} characters"
            )

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*[atom.symbols for atom in self.iter_atoms()])

    @cached_property
    def primitive(self) -> tuple[Expr, int]:
        """The part that is not constant, as a multiple of one with coprime coefficients."""
        terms = [(monomial, c) for monomial, c in self.terms.items() if monomial]
        common = math.gcd(*(c for _, c in terms)) or 1
        if common == 1 and not self.offset:
            return self, 1
        return Expr((monomial, c // common) for monomial, c in terms), common

    @staticmethod
    def from_value(value: Expr | Atom | int) -> Expr:
        if isinstance(value, Expr):
            return value
        return Expr([((), int(value))] if isinstance(value, int) else [((value,), 1)])

    def iter_atoms(self) -> Iterator[Atom]:
        return (atom for monomial in self.terms for atom in monomial)

    @property
    def offset(self) -> int:
        return self.terms.get((), 0)

    @property
    def constant(self) -> int | None:
        return None if any(self.terms) else self.offset

    @cached_property
    def atom(self) -> Atom | None:
        """The atom that this expression is, if it is just one."""
        match list(self.terms.items()):
            case [((atom,), 1)]:
                return atom
        return None

    @property
    def sign(self) -> int:
        """1 if certainly positive, -1 if certainly negative, else 0."""
        signs = {1 if coefficient > 0 else -1 for coefficient in self.terms.values()}
        return signs.pop() if len(signs) == 1 and all(a.positive for a in self.iter_atoms()) else 0

    def split_linear(self, atom: Atom) -> tuple[Expr, Expr] | None:
        """Return `(a, b)` with `self == a * atom + b` and `atom` in neither, or None."""
        slope: list[tuple[Monomial, int]] = []
        rest: list[tuple[Monomial, int]] = []
        for monomial, coefficient in self.terms.items():
            others = tuple(other for other in monomial if other != atom)
            if len(monomial) - len(others) > 1 or any(atom in o.symbols for o in others):
                return None
            (rest if others == monomial else slope).append((others, coefficient))
        return Expr(slope), Expr(rest)

    def substitute(self, values: Mapping[Any, Expr]) -> Expr:
        """Replace atoms, all at once."""
        if not any(
            atom.symbols <= self.symbols and new.atom != atom for atom, new in values.items()
        ):
            return self

        def replace_atom(atom: Atom) -> Expr:
            if isinstance(atom, Symbol) or atom in values:
                return Expr.from_value(values.get(atom, atom))
            args = tuple(arg.substitute(values) for arg in atom.args)
            if args == atom.args:
                return Expr.from_value(atom)
            return apply_operation(atom.operation, *args)

        terms: list[tuple[Monomial, int]] = []
        for monomial, coefficient in self.terms.items():
            if any(atom in values or isinstance(atom, Apply) for atom in monomial):
                product = functools.reduce(operator.mul, map(replace_atom, monomial))
                terms += [(m, c * coefficient) for m, c in product.terms.items()]
            else:
                terms.append((monomial, coefficient))
        return Expr(terms)

    def evaluate(self, environment: Mapping[str, Any]) -> Any:
        """Return the value. `environment` maps each symbol's `code` to its value."""
        return eval(_compile_expression(self.code), STRICT_FUNCTIONS, environment)

    def __add__(self, other: Expr | int) -> Expr:
        return Expr([*self.terms.items(), *Expr.from_value(other).terms.items()])

    def __neg__(self) -> Expr:
        return self._negation

    @cached_property
    def _negation(self) -> Expr:
        return Expr((monomial, -coefficient) for monomial, coefficient in self.terms.items())

    def __sub__(self, other: Expr | int) -> Expr:
        negated = ((monomial, -c) for monomial, c in Expr.from_value(other).terms.items())
        return Expr([*self.terms.items(), *negated])

    def __mul__(self, other: Expr | int) -> Expr:
        if (factor := other if isinstance(other, int) else other.constant) in (1, -1):
            return self if factor == 1 else -self
        return Expr(
            (tuple(sorted(left + right, key=_get_code)), a * b)
            for left, a in self.terms.items()
            for right, b in Expr.from_value(other).terms.items()
        )

    def __floordiv__(self, other: Expr | int) -> Expr:
        return apply_operation(FLOORDIV, self, other)

    def __mod__(self, other: Expr | int) -> Expr:
        return apply_operation(MOD, self, other)

    def __eq__(self, other: object) -> bool:
        # Two programs may give one code to different symbols.
        return isinstance(other, Expr) and self.code == other.code and self.symbols == other.symbols

    def __hash__(self) -> int:
        return hash(self.code)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (list(self.terms.items()),)

    def __str__(self) -> str:
        return self._format_terms(str)

    def __repr__(self) -> str:
        return f"Expr({self})"

    def _format_terms(self, format_atom: Callable[[Atom], str]) -> str:
        text = ""
        for monomial, coefficient in self.terms.items():
            factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
            sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
            text += sign + "*".join([*factors, *map(format_atom, monomial)])
        return text or "0"


def apply_operation(operation: str, *operands: Expr | int) -> Expr:
    """Return an operation on expressions, simplified where the arguments allow."""
    args = tuple(map(Expr.from_value, operands))
    first = args[0].constant
    if first is not None and operation in (SELECT, AND, OR):
        return args[{SELECT: (2, 1), AND: (0, 1), OR: (1, 0)}[operation][bool(first)]]
    if operation in (FLOORDIV, MOD) and (divisor := args[1].constant or 0) > 0:
        return _simplify_division(operation, args[0], divisor)
    if operation == POWER and first is None and args[1].constant in range(4):
        return math.prod([args[0]] * args[1].offset, start=Expr.from_value(1))
    result = Expr.from_value(Apply(operation, args))
    if result.symbols:
        return result
    try:
        value = result.evaluate({})
    except (ArithmeticError, ValueError):
        return result  # It is an error only if the program reaches it.
    return Expr.from_value(value) if isinstance(value, int) else result


def make_conjunction(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(functools.partial(apply_operation, AND), conditions)


def split_condition(condition: Expr, *operations: str) -> Iterator[Expr]:
    """Yield the leaves of a tree of these logical operations."""
    if isinstance(atom := condition.atom, Apply) and atom.operation in operations:
        for operand in atom.args:
            yield from split_condition(operand, *operations)
    else:
        yield condition


def _simplify_division(operation: str, dividend: Expr, divisor: int) -> Expr:
    """Take whole multiples of the divisor out of a division or a remainder."""
    whole = Expr((m, c // divisor) for m, c in dividend.terms.items() if not m or c % divisor == 0)
    rest = dividend - whole * divisor
    if rest.constant is not None:
        return whole if operation == FLOORDIV else rest
    common = math.gcd(rest.primitive[1], divisor)
    if operation == FLOORDIV and common > 1:
        return whole + rest // common // (divisor // common)
    remainder = Expr.from_value(Apply(operation, (rest, Expr.from_value(divisor))))
    return whole + remainder if operation == FLOORDIV else remainder


_get_code = operator.attrgetter("code")


def _get_sort_key(monomial: Monomial) -> tuple[bool, list[str]]:
    """Terms are sorted by their atoms, with the constant last."""
    return not monomial, list(map(_get_code, monomial))


def _format_operand(expr: Expr, text: str) -> str:
    return text if expr.atom or text.isdigit() else f"({text})"


@functools.lru_cache(maxsize=4096)
def _compile_expression(code: str) -> CodeType:
    return compile(code, "<lambdapack>", "eval")
