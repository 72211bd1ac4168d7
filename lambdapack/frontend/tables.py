"""Captured arrays and sequences of numbers that decide indices, loop bounds and conditions."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lambdapack.frontend.builder import IRBuilder
from lambdapack.frontend.values import Scalar, TableRow, iter_leaves
from lambdapack.ir import Expr
from lambdapack.ir.arithmetic import lookup
from lambdapack.ir.expr import apply_operation

_SEQUENCE_TYPES = (list, tuple, range, set, frozenset, np.ndarray)


@dataclass(frozen=True, repr=False)
class ConstantTable:
    """An immutable copy: the bytes of an array, or nested tuples, or a set of them."""

    values: Any
    dtype: str | None = None
    shape: tuple[int, ...] = ()

    @staticmethod
    def from_object(table: Any) -> ConstantTable:
        if _is_array(table):
            array = table.toarray() if hasattr(table, "toarray") else table
            return ConstantTable(array.tobytes(), array.dtype.str, array.shape)
        return ConstantTable(to_tuples(table))

    @cached_property
    def _array(self) -> np.ndarray:
        return np.frombuffer(self.values, self.dtype).reshape(self.shape)

    def to_tuples(self) -> tuple:
        return to_tuples(self._array) if self.dtype else self.values

    def __getitem__(self, indices: tuple[int, ...]) -> Any:
        if self.dtype is None:
            return lookup(self.values, *indices)
        return self._array.item(indices) if self.dtype[1] in "biu" else self._array[indices]

    def __contains__(self, item: Any) -> bool:
        return item in self.values

    def __reduce__(self) -> tuple[Any, ...]:
        return ConstantTable, (self.values, self.dtype, self.shape)

    def __repr__(self) -> str:
        return "table"


def _is_array(table: Any) -> bool:
    return type(table) is np.ndarray or type(table).__module__.startswith("scipy.sparse.")


def to_tuples(value: Any) -> Any:
    """Convert nested sequences to tuples, and NumPy's integers and booleans to Python's."""
    if isinstance(value, _SEQUENCE_TYPES):
        return tuple(map(to_tuples, value))
    return value.item() if isinstance(value, np.integer | np.bool_) else value


def count_axes(table: Any) -> int | None:
    """Return the number of indices that select a number, or None if `table` holds other values."""
    if _is_array(table):
        return table.ndim if table.dtype.kind in "biufc" else None
    if isinstance(table, _SEQUENCE_TYPES):
        # An empty row has any depth.
        rows = [row for row in table if not (isinstance(row, list | tuple) and not row)]
        depths = set(map(count_axes, rows)) or {int(len(table) > 0)}
        return None if len(depths) > 1 or (depth := depths.pop()) is None else depth + 1
    return 0 if isinstance(table, numbers.Number | np.bool_) else None


def is_integer_table(table: Any) -> bool:
    if _is_array(table):
        return table.ndim > 0 and table.dtype.kind in "iu"
    is_numeric = count_axes(table) is not None
    return is_numeric and all(type(item) is int for item in iter_leaves(to_tuples(table)))


def add_table(builder: IRBuilder, table: Any) -> tuple[Expr, ConstantTable]:
    """Return a constant for the present contents of `table`. A change recompiles the program."""
    constant = ConstantTable.from_object(table)
    builder.content_checks.append(lambda: ConstantTable.from_object(table) == constant)
    return builder.add_constant(constant), constant


def build_lookup(table: Expr, *indices: Expr) -> Expr:
    return apply_operation(f"lookup({{}}{', {}' * len(indices)})", table, *indices)


def index_row(builder: IRBuilder, row: TableRow, *indices: Expr) -> TableRow | Scalar:
    indices = row.indices + indices
    if len(indices) < (count_axes(row.table) or 0):
        return TableRow(row.table, indices)
    table, constant = add_table(builder, row.table)
    if constant.dtype:
        is_boolean, is_integer = constant.dtype[1] == "b", constant.dtype[1] in "biu"
    else:
        types = set(map(type, iter_leaves(constant.values)))
        is_boolean, is_integer = types == {bool}, types <= {bool, int}
    return Scalar(build_lookup(table, *indices), is_integer, is_boolean)


def get_row_length(builder: IRBuilder, row: TableRow) -> Expr:
    """Return the length of `row`, which may depend on its indices in nested lists."""
    _, constant = add_table(builder, row.table)
    if constant.dtype:
        return Expr.from_value(constant.shape[len(row.indices)])

    def get_lengths(values: tuple, depth: int) -> Any:
        return tuple(get_lengths(item, depth - 1) for item in values) if depth else len(values)

    lengths = get_lengths(constant.values, len(row.indices))
    if len(distinct := set(iter_leaves(lengths))) == 1:
        return Expr.from_value(distinct.pop())
    return build_lookup(builder.add_constant(ConstantTable(lengths)), *row.indices)


def build_membership_test(builder: IRBuilder, item: Expr, collection: Any) -> Expr:
    members = ConstantTable(frozenset(add_table(builder, collection)[1].values))
    return apply_operation("({} in {})", item, builder.add_constant(members))
