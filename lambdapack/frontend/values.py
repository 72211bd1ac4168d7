"""The compile-time values of names and expressions."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from lambdapack.errors import ProgramError
from lambdapack.ir import Access, Expr
from lambdapack.ir.expr import SELECT, TRIPS, apply_operation

#: A loop or a branch that could keep a name in a variable, and the name.
VariableRequest = tuple[Hashable, str]


class NotStaticError(ProgramError):
    """A value is known only at run time. Where that is allowed, a kernel computes it instead."""


@dataclass(frozen=True)
class Scalar:
    """Integers may index and bound loops. Other scalars are only for kernels and comparisons."""

    expr: Expr
    integer: bool = True
    #: True and False are 1 and 0 in an expression, but a kernel receives them as booleans.
    boolean: bool = False


@dataclass(frozen=True)
class CapturedValue:
    """An object from an enclosing scope: a module, a kernel, a constant.

    `path` is empty if no dotted name refers to it, as for an argument or a tuple's item.
    """

    path: tuple[str, ...]
    value: Any


@dataclass(frozen=True)
class TableRow:
    """A captured array or nested sequence, with fewer indices than it has axes."""

    table: Any
    indices: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Range:
    start: Expr
    stop: Expr
    step: Expr

    @classmethod
    def from_count(cls, count: Expr | int) -> Range:
        return cls(Expr.from_value(0), Expr.from_value(count), Expr.from_value(1))

    @property
    def count(self) -> Expr:
        return apply_operation(TRIPS, self.start, self.stop, self.step)

    def get_position(self, value: Expr) -> Expr:
        """Return the number of iterations before the one with this value."""
        offset = value - self.start
        return offset * self.step if self.step.constant in (1, -1) else offset // self.step


class ListValue(tuple):
    """A list display. Statements that would change it are refused, so it is like a tuple."""


@dataclass(frozen=True)
class Local:
    """A value that a kernel computes, and that a local name can refer to."""

    access: Access
    #: The arrays of a sequential run with which it may share memory. See `sharing.py`.
    buffers: frozenset[int]


@dataclass(frozen=True)
class UnknownValue:
    """A name whose value cannot be known here."""

    reason: str
    request: VariableRequest | None = None
    #: False if the name was unassigned before the loop that makes it unknown.
    may_be_assigned: bool = True


def select_scalar(condition: Expr, then: Scalar, otherwise: Scalar) -> Scalar:
    integer = then.integer and otherwise.integer
    selected = apply_operation(SELECT, condition, then.expr, otherwise.expr)
    return Scalar(selected, integer, then.boolean and otherwise.boolean)


def iter_leaves(value: Any) -> Iterator[Any]:
    """Yield the values in nested tuples."""
    if isinstance(value, tuple):
        for item in value:
            yield from iter_leaves(item)
    else:
        yield value
