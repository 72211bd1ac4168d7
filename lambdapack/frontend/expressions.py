"""Compiles the expressions that are known before any kernel runs: scalars, axes and templates.

Any other expression raises `NotStaticError`.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Sized
from numbers import Integral
from typing import Any

import numpy as np

from lambdapack.frontend import tables
from lambdapack.frontend.definition import MISSING
from lambdapack.frontend.names import NameResolver
from lambdapack.frontend.values import (
    CapturedValue,
    ListValue,
    Local,
    NotStaticError,
    Range,
    Scalar,
    TableRow,
    select_scalar,
)
from lambdapack.ir import Access, Apply, Axis, Expr, Loop, Matrix
from lambdapack.ir import expr as ops
from lambdapack.ir.arithmetic import ceil_log
from lambdapack.ir.expr import apply_operation, make_conjunction
from lambdapack.kernels.definition import get_signature

# For each operator: how it acts on integers, and its format for other scalars.
_BINARY: dict[type, tuple[Any, str]] = {
    ast.Add: (operator.add, "({} + {})"),
    ast.Sub: (operator.sub, "({} - {})"),
    ast.Mult: (operator.mul, "({} * {})"),
    ast.Div: (None, "({} / {})"),
    ast.FloorDiv: (operator.floordiv, "({}//{})"),
    ast.Mod: (operator.mod, "({}%{})"),
    ast.Pow: (functools.partial(apply_operation, ops.POWER), "({}**{})"),
}
_COMPARISONS: dict[type, tuple[Any, str]] = {
    ast.Eq: (lambda a, b: apply_operation(ops.ZERO, a - b), "({} == {})"),
    ast.NotEq: (
        lambda a, b: apply_operation(ops.NOT, apply_operation(ops.ZERO, a - b)),
        "({} != {})",
    ),
    ast.Lt: (lambda a, b: apply_operation(ops.NONNEGATIVE, b - a - 1), "({} < {})"),
    ast.LtE: (lambda a, b: apply_operation(ops.NONNEGATIVE, b - a), "({} <= {})"),
    ast.Gt: (lambda a, b: apply_operation(ops.NONNEGATIVE, a - b - 1), "({} > {})"),
    ast.GtE: (lambda a, b: apply_operation(ops.NONNEGATIVE, a - b), "({} >= {})"),
}
TRUTH = "bool({})"
#: The functions on numbers that return an integer when they are given no optional argument.
_INTEGER_FUNCTIONS = {int, round, math.ceil, math.comb, math.factorial, math.floor, math.gcd}
_INTEGER_FUNCTIONS |= {math.isqrt, math.lcm, math.perm, math.trunc}


class ExpressionCompiler(NameResolver):
    def try_compile_value(self, node: ast.expr) -> Any:
        """Return the value of `node`, or None if a kernel must compute it."""
        try:
            with self.builder.undo_on_error():
                return self.compile_value(node)
        except NotStaticError:
            return None

    def compile_value(self, node: ast.expr) -> Any:
        """Return a Matrix, an Axis, an Access, a value from `values.py`, or a tuple of them."""
        match node:
            case ast.Constant(value):
                return self._compile_constant(node, value)
            case ast.Name(name):
                return self._compile_name(node, name)
            case ast.Tuple(items):
                return tuple(map(self.compile_value, items))
            case ast.List(items):
                return ListValue(map(self.compile_value, items))
            case ast.Attribute(owner, name):
                return self._compile_attribute(node, self.compile_value(owner), name)
            case ast.Subscript(owner):
                return self._compile_subscript(node, self.compile_value(owner))
            case ast.BinOp(left, op, right) if type(op) in _BINARY:
                return self._apply_rule(_BINARY[type(op)], *map(self.compile_scalar, (left, right)))
            case ast.UnaryOp(ast.USub(), operand):
                return self._apply_rule((operator.neg, "(-{})"), self.compile_scalar(operand))
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.compile_scalar(operand)
            case ast.UnaryOp(ast.Not(), operand):
                negation = apply_operation(ops.NOT, self.compile_condition(operand))
                return Scalar(negation, boolean=True)
            case ast.BoolOp(op, operands):
                return self._fold_operands(ops.AND if isinstance(op, ast.And) else ops.OR, operands)
            case ast.Compare(left, comparisons, rest):
                pairs = zip(comparisons, [left, *rest], rest)
                parts = [self._compile_comparison(node, *pair) for pair in pairs]
                return Scalar(make_conjunction(parts), boolean=True)
            case ast.IfExp(test, then, otherwise):
                return self._compile_conditional(self.compile_condition(test), then, otherwise)
            case ast.Call():
                return self._compile_call(node)
            case ast.BinOp(left, ast.LShift() | ast.RShift() as op, right):
                factor = apply_operation(ops.POWER, 2, self.compile_integer(right))
                shift = operator.mul if isinstance(op, ast.LShift) else operator.floordiv
                return Scalar(shift(self.compile_integer(left), factor))
        raise self.make_dynamic_error(node)

    def _compile_conditional(self, condition: Expr, then: ast.expr, otherwise: ast.expr) -> Any:
        values = []
        for node in then, otherwise:
            value = self.compile_value(node)
            values.append(value if isinstance(value, Matrix) else self.to_scalar(node, value))
        if (selected := self.select_value(condition, *values)) is None:
            raise self.make_error(then, "both alternatives must be matrices, or neither")
        return selected

    def select_value(self, condition: Expr, then: Any, otherwise: Any) -> Scalar | Matrix | None:
        """Return `then if condition else otherwise` for two scalars or two matrices."""
        match then, otherwise:
            case Scalar(), Scalar():
                return select_scalar(condition, then, otherwise)
            case Matrix(), Matrix() if bool(then.axes) == bool(otherwise.axes):
                leading = self.builder.leading
                return self.builder.aliases.select_matrix(condition, then, otherwise, leading)
        return None

    def compile_scalar(self, node: ast.expr) -> Scalar:
        return self.to_scalar(node, self.compile_value(node))

    def to_scalar(self, node: ast.expr, value: Any) -> Scalar:
        match value:
            case Scalar():
                return value
            case CapturedValue(_, constant):
                return self._compile_constant(node, constant)
            case Local(Access(Matrix(name=name, kind="variable"))):
                raise self.make_dynamic_error(
                    node,
                    f"`{name}` changes from one iteration to the next, or depends on the branch "
                    "taken, so it is known only when a kernel runs. Compute an index from the loop "
                    "variables, and choose by value in an assignment: `A[i, j] = x if c else y`",
                )
            case Access() | Local():
                raise self.make_dynamic_error(node)
            case Matrix():
                raise self.make_matrix_error(node)
            case Axis():
                raise self.make_error(node, f"this is an axis: its tile count is `{value.count}`")
        raise self.make_dynamic_error(node, "expected one number: index this, as in `A.grid[0]`")

    def compile_integer(self, node: ast.expr) -> Expr:
        scalar = self.compile_scalar(node)
        if not scalar.integer:
            raise self.make_error(node, "expected an integer: divide with //, or use `int(...)`")
        return scalar.expr

    def compile_condition(self, node: ast.expr) -> Expr:
        scalar = self.compile_scalar(node)
        return scalar.expr if scalar.integer else apply_operation(TRUTH, scalar.expr)

    def to_argument_expression(self, node: ast.expr, value: Any) -> Expr:
        """Return an expression whose value is the Python object, such as a tuple or a boolean."""
        if type(value) is tuple:
            parts = tuple(self.to_argument_expression(node, part) for part in value)
            return Expr.from_value(Apply("(" + "{}, " * len(parts) + ")", parts))
        scalar = self.to_scalar(node, value)
        return Expr.from_value(Apply(TRUTH, (scalar.expr,))) if scalar.boolean else scalar.expr

    def resolve_callee(self, node: ast.expr) -> Any:
        """Return the object that `node` calls, or None if it is no call of a captured object."""
        root = node.func if isinstance(node, ast.Call) else None
        while isinstance(root, ast.Attribute):
            root = root.value
        if not (isinstance(node, ast.Call) and isinstance(root, ast.Name)):
            return None
        if not isinstance(self.compile_value(root), CapturedValue):
            return None
        return self.compile_value(node.func).value

    def _compile_constant(self, node: ast.expr, value: Any) -> Scalar:
        if isinstance(value, Integral):
            return Scalar(Expr.from_value(int(value)), boolean=isinstance(value, bool))
        try:
            hash(value)
        except TypeError:
            message = f"expected one number, not a {type(value).__name__}: index it"
            raise self.make_dynamic_error(node, message) from None
        return Scalar(self.builder.add_constant(value), integer=False)

    def _compile_attribute(self, node: ast.expr, owner: Any, name: str) -> Any:
        if isinstance(owner, Matrix):
            attribute = "types" if name == "dtype" else "tilings"
            self.builder.aliases.record_query(owner, attribute, self.definition.get_span(node))
        match owner, name:
            case CapturedValue((), value), "grid" | "rows" | "cols" if not hasattr(value, name):
                raise self.make_error(
                    node, "this is not a matrix: annotate its parameter as lp.Tiles"
                )
            case Scalar(expr, False), "kind" | "itemsize":
                function, key = map(self.builder.add_constant, (getattr, name))
                result = apply_operation("invoke({}, {}, {})", function, expr, key)
                return Scalar(result, integer=name == "itemsize")
            case CapturedValue((), value), _ if hasattr(value, name):
                return self.capture_part(functools.partial(getattr, value, name, MISSING))
            case CapturedValue(path), _ if path:
                return self._capture_name(node, (*path, name))
            case Matrix(axes=(rows, cols)), "rows" | "cols":
                return rows if name == "rows" else cols
            case Matrix(axes=(_, _) as axes), "grid" | "shape":
                return tuple(Scalar((a.count if name == "grid" else a.size).expr) for a in axes)
            case Matrix(axes=(_, _)), "dtype":
                return Scalar(owner.dtype, integer=False)
            case Axis(), "count" | "size" | "tile":
                return Scalar(Expr.from_value(getattr(owner, name)))
            case Matrix() | Axis(), _:
                raise self.make_error(
                    node,
                    f"`.{name}` is not available: tiled matrices have grid, shape, dtype, rows and "
                    f"cols, and an axis has count, size and tile. A tile has it: `A[i, j].{name}`",
                )
        raise self.make_dynamic_error(node)

    def _compile_subscript(self, node: ast.Subscript, owner: Any) -> Any:
        if isinstance(owner, Matrix):
            return self._compile_access(node, owner)
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if not isinstance(owner, tuple | CapturedValue | TableRow):
            raise self.make_dynamic_error(node)
        indices = [self.compile_scalar(part) for part in parts]
        if not indices or not all(index.integer and not index.boolean for index in indices):
            raise self.make_dynamic_error(node, "expected integer indices")
        index = indices[0].expr if len(indices) == 1 else None
        if isinstance(owner, CapturedValue):
            if isinstance(owner.value, list | tuple) and index and index.constant is not None:
                owner = self.list_items(owner.value)
            else:
                owner = TableRow(owner.value)
        if isinstance(owner, TableRow):
            if len(owner.indices) + len(indices) > (tables.count_axes(owner.table) or 0):
                raise self.make_dynamic_error(node, "expected an array or a sequence of numbers")
            return tables.index_row(self.builder, owner, *(index.expr for index in indices))
        if index is None or not -len(owner) <= (index.constant or 0) < len(owner):
            raise self.make_error(node.slice, f"write a number from 0 to {len(owner) - 1} here")
        if index.constant is not None:
            return owner[index.constant]
        items = tuple(self.to_scalar(node.value, item) for item in owner)
        selected = tables.build_lookup(self.to_argument_expression(node, items), index)
        return Scalar(selected, all(x.integer for x in items), all(x.boolean for x in items))

    def _compile_access(self, node: ast.Subscript, matrix: Matrix) -> Access:
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if matrix.axes and len(parts) != 2:
            name = matrix.name
            raise self.make_error(
                node, f"a tile has two indices: `{name}[i, j]`, or `{name}[i, 0]` in a vector"
            )
        index, slice_loop = list(matrix.leading), None
        for axis, part in enumerate(parts):
            if not isinstance(part, ast.Slice):
                index.append(self.compile_integer(part))
            elif slice_loop:
                raise self.make_error(
                    part, "a tile slice extends along one axis: loop over the other"
                )
            else:
                if matrix.axes and not part.upper:
                    span = self.definition.get_span(node)
                    self.builder.aliases.record_query(matrix, "tilings", span)
                slice_loop = self._compile_slice(part, matrix.axes[axis] if matrix.axes else None)
                index.append(slice_loop.variable.expr)
        return Access(matrix, tuple(index), self.definition.get_span(node), slice_loop)

    def _compile_slice(self, node: ast.Slice, axis: Axis | None) -> Loop:
        start = self.compile_integer(node.lower) if node.lower else Expr.from_value(0)
        step = self.compile_integer(node.step) if node.step else Expr.from_value(1)
        stop = self.compile_integer(node.upper) if node.upper else axis.count.expr if axis else None
        if stop is None or (step.sign < 0 and not (node.lower and node.upper)):
            raise self.make_error(node, "give this slice both ends, as in `[k:n]`")
        return Loop(self.builder.add_symbol("_"), start, stop, step, self.definition.get_span(node))

    def _apply_rule(self, rule: tuple[Any, str], *operands: Scalar) -> Scalar:
        on_integers, form = rule
        exprs = [operand.expr for operand in operands]
        if on_integers and all(operand.integer for operand in operands):
            return Scalar(on_integers(*exprs))
        return Scalar(apply_operation(form, *exprs), integer=False)

    def _fold_operands(self, operation: str, nodes: list[ast.expr]) -> Scalar:
        rule, operands = _make_fold_rule(operation), map(self.compile_scalar, nodes)
        return functools.reduce(functools.partial(self._apply_rule, rule), operands)

    def _compile_comparison(
        self, node: ast.expr, op: ast.cmpop, left: ast.expr, right: ast.expr
    ) -> Expr:
        a, b = self.compile_value(left), self.compile_value(right)
        if type(op) not in _COMPARISONS:
            is_identity = isinstance(op, ast.Is | ast.IsNot)
            holds = (self._test_none if is_identity else self._test_membership)(node, a, b)
            return holds if isinstance(op, ast.Is | ast.In) else apply_operation(ops.NOT, holds)
        if isinstance(a, Axis) and isinstance(b, Axis) and isinstance(op, ast.Eq | ast.NotEq):
            a, b = ((Scalar(axis.size.expr), Scalar(axis.tile.expr)) for axis in (a, b))
        tuples = isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b) > 0
        if tuples and isinstance(op, ast.Eq | ast.NotEq):
            pairs = ((self.to_scalar(left, x), self.to_scalar(right, y)) for x, y in zip(a, b))
            equal = make_conjunction(self._apply_rule(_COMPARISONS[ast.Eq], *p).expr for p in pairs)
            return equal if isinstance(op, ast.Eq) else apply_operation(ops.NOT, equal)
        rule = _COMPARISONS[type(op)]
        return self._apply_rule(rule, self.to_scalar(left, a), self.to_scalar(right, b)).expr

    def _test_none(self, node: ast.expr, a: Any, b: Any) -> Expr:
        if isinstance(a, Access | Local) or not self.is_none(b):
            raise self.make_dynamic_error(node)
        if isinstance(a, Scalar) and not a.integer and not self.is_none(a):
            return apply_operation("({} is {})", a.expr, self.builder.add_constant(None))
        return Expr.from_value(self.is_none(a))

    def _test_membership(self, node: ast.expr, item: Any, collection: Any) -> Expr:
        if isinstance(collection, tuple) and not isinstance(item, tuple):
            scalars = [self.to_scalar(node, value) for value in (item, *collection)]
            tests = (self._apply_rule(_COMPARISONS[ast.Eq], scalars[0], x) for x in scalars[1:])
            either = functools.partial(apply_operation, ops.OR)
            return functools.reduce(either, (test.expr for test in tests), Expr.from_value(0))
        item = self.to_argument_expression(node, item)
        match collection:
            case tuple():
                members = self.to_argument_expression(node, tuple(collection))
                return apply_operation("({} in {})", item, members)
            case CapturedValue(_, list() | tuple() | set() | frozenset() | range() as members):
                return tables.build_membership_test(self.builder, item, members)
        raise self.make_dynamic_error(node, "`in` takes a tuple, a list or a set here")

    def _compile_call(self, node: ast.Call) -> Any:
        function, count = self.resolve_callee(node), len(node.args)
        if function is ceil_log:
            bound = self.bind_arguments(node, ceil_log)
            arguments = {name: self.compile_integer(arg) for name, arg, _ in bound}
            return Scalar(apply_operation(ops.CEIL_LOG, arguments["n"], arguments.get("base", 2)))
        if node.keywords or not isinstance(function, type | type(len) | np.ufunc):
            raise self.make_dynamic_error(node)
        if function in (min, max) and count > 1:
            return self._fold_operands(ops.MIN if function is min else ops.MAX, node.args)
        if (
            function in (min, max)
            and count
            and isinstance(items := self.compile_value(node.args[0]), tuple)
            and items
        ):
            rule = _make_fold_rule(ops.MIN if function is min else ops.MAX)
            scalars = (self.to_scalar(node, item) for item in items)
            return functools.reduce(functools.partial(self._apply_rule, rule), scalars)
        if function is divmod and count == 2:
            a, b = map(self.compile_scalar, node.args)
            return tuple(self._apply_rule(_BINARY[op], a, b) for op in (ast.FloorDiv, ast.Mod))
        if function is range and 1 <= count <= 3:
            bounds = [self.compile_integer(arg) for arg in node.args]
            start, stop, step, *_ = *[Expr.from_value(0)] * (count == 1), *bounds, 1
            return Range(*map(Expr.from_value, (start, stop, step)))
        if function is len and count == 1:
            return Scalar(self._compile_length(node.args[0]))
        if isinstance(function, np.ufunc):
            is_scalar_function = (function.nin, function.nout) == (
                count,
                1,
            ) and not function.signature
        else:
            is_math = function.__module__ in ("math", "math.integer")
            is_scalar_function = is_math or function in (abs, bool, complex, float, int, round)
        if not (is_scalar_function and count) or function in (math.frexp, math.modf):
            raise self.make_dynamic_error(node)
        values = list(map(self.compile_value, node.args))
        if any(isinstance(x, CapturedValue) and not np.isscalar(x.value) for x in values):
            raise self.make_dynamic_error(node)
        return self._compile_number_function(function, list(map(self.to_scalar, node.args, values)))

    def _compile_length(self, node: ast.expr) -> Expr:
        match value := self.compile_value(node):
            case tuple():
                return Expr.from_value(len(value))
            case Range():
                return value.count
            case TableRow():
                return tables.get_row_length(self.builder, value)
            case CapturedValue(_, Sized() as sized):
                return Expr.from_value(self.capture_part(functools.partial(len, sized)).value)
            case Matrix():
                raise self.make_error(node, f"a matrix's tile count is `{value.name}.grid[0]`")
        raise self.make_dynamic_error(node)

    def _compile_number_function(self, function: Any, arguments: list[Scalar]) -> Scalar:
        first, *others = arguments
        if first.integer and not others and function in (abs, int):
            absolute = apply_operation(ops.MAX, first.expr, -first.expr)
            return Scalar(absolute if function is abs else first.expr)
        symbol = self.builder.add_constant(function, function.__name__)
        if not (function is complex or isinstance(function, np.ufunc)):
            self.builder.widening_symbols -= symbol.symbols
        operation = f"invoke({{}}{', {}' * len(arguments)})"
        result = apply_operation(operation, symbol, *(x.expr for x in arguments))
        is_integer = function in _INTEGER_FUNCTIONS and not (function is round and others)
        return Scalar(result, is_integer or function is bool, function is bool)

    def bind_arguments(self, node: ast.Call, function: Any) -> list[tuple[str, ast.expr, bool]]:
        """Return each argument's parameter name, its node, and whether it is a keyword."""
        is_starred = any(isinstance(argument, ast.Starred) for argument in node.args)
        if is_starred or not all(keyword.arg for keyword in node.keywords):
            raise self.make_dynamic_error(node, "write the arguments out, without * or **")
        keywords = {str(keyword.arg): keyword.value for keyword in node.keywords}
        try:
            signature = get_signature(function)
        except ValueError:  # some compiled functions do not publish one
            signature = get_signature(lambda *args, **kwargs: None)
        try:
            signature.bind(*node.args, **keywords)
        except TypeError as error:
            raise self.make_error(node, f"this call does not fit {signature}: {error}") from None
        # Arguments past the named ones belong to *args.
        named = list(signature.bind_partial(*node.args).arguments)
        positional = [(named[min(i, len(named) - 1)], a, False) for i, a in enumerate(node.args)]
        return positional + [(name, value, True) for name, value in keywords.items()]


def _make_fold_rule(operation: str) -> tuple[Any, str]:
    """A different format prevents the analysis from treating other scalars as integers."""
    return functools.partial(apply_operation, operation), f"({operation})"
