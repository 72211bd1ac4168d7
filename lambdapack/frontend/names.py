"""Looks up one function's names, and records what it captures from enclosing scopes."""

from __future__ import annotations

import ast
import functools
from dataclasses import replace
from typing import Any

from lambdapack.errors import ProgramError
from lambdapack.frontend.builder import IRBuilder
from lambdapack.frontend.definition import MISSING, Definition, is_same_object
from lambdapack.frontend.values import (
    CapturedValue,
    Local,
    NotStaticError,
    Scalar,
    UnknownValue,
    iter_leaves,
)
from lambdapack.ir import Access, Matrix

#: The value of a name that a comprehension or a lambda binds inside a generated kernel.
KERNEL_LOCAL: Any = object()

_RUN_TIME_VALUE = (
    "this value is known only when a kernel runs, and no control flow or index may depend on it. "
    "Choose inside an assignment, as in `A[i, j] = x if condition else y`, or return the value "
    "and test it in plain Python around the program"
)
_UNSUPPORTED_VALUE = (
    "an index, a loop or a condition cannot use this expression: write it with integer arithmetic, "
    "`math` functions and `range`, or compute it outside the program and pass it as an argument"
)


class NameResolver:
    def __init__(self, definition: Definition, builder: IRBuilder, names: dict[str, Any]) -> None:
        self.definition, self.builder, self.names = definition, builder, names

    def make_error(self, node: ast.AST, message: str) -> ProgramError:
        return self.definition.get_span(node).make_error(message)

    def make_dynamic_error(self, node: ast.AST, message: str | None = None) -> NotStaticError:
        message = message or (_RUN_TIME_VALUE if self.reads_tile(node) else _UNSUPPORTED_VALUE)
        return NotStaticError(*self.make_error(node, message).args)

    def reads_tile(self, node: ast.AST) -> bool:
        """Return whether the value of `node` may depend on a kernel's result."""
        match node:
            case ast.Attribute(ast.Name(name)) if isinstance(self.names.get(name), Matrix):
                return False
            case ast.Name(name):
                leaves = iter_leaves(self.names.get(name))
                return any(x is KERNEL_LOCAL or isinstance(x, Local | Matrix) for x in leaves)
        return any(map(self.reads_tile, ast.iter_child_nodes(node)))

    def make_matrix_error(self, node: ast.expr) -> ProgramError:
        return self.make_error(
            node,
            f"expressions work on tiles, such as `{ast.unparse(node)}[i, j]`. A whole matrix can "
            "be passed only to an @lp.program, or to lp.linalg's cholesky, cho_factor, cho_solve, "
            "gram, matmul, qr and solve_triangular. Call any other routine outside the program",
        )

    def _compile_name(self, node: ast.expr, name: str) -> Any:
        if name not in self.names:
            if name in self.definition.local_names:
                raise self.make_error(node, f"`{name}` is used before it is defined")
            return self._capture_name(node, (name,))
        value = self.names[name]
        if isinstance(value, UnknownValue):
            if value.request:
                self.builder.request_variable(value.request, set())
            raise self.make_error(node, f"`{name}` {value.reason}")
        if change := self.builder.buffers.find_change(value):
            raise self.make_error(
                node,
                f"`{name}` may share memory with the array that line {change.line} changes in "
                "place: give one of the names a `.copy()`, or write `x = x + y` for `x += y`",
            )
        if isinstance(value, Local) and value.access.slice_loop:
            return replace(value, access=self.rename_slice_loop(value.access))
        return value

    def rename_slice_loop(self, access: Access) -> Access:
        """Return the same tile slice with its own loop variable."""
        assert access.slice_loop
        variable = self.builder.add_symbol("_")
        index = tuple(
            e.substitute({access.slice_loop.variable: variable.expr}) for e in access.index
        )
        return replace(
            access, index=index, slice_loop=replace(access.slice_loop, variable=variable)
        )

    def _capture_name(self, node: ast.expr, path: tuple[str, ...]) -> CapturedValue:
        found = CapturedValue(path, self.definition.look_up_name(path))
        if found.value is MISSING:
            raise self.make_error(node, f"`{'.'.join(path)}` is not defined")
        self.builder.captured.append((self.definition, found))
        return found

    def capture_part(self, get_part: Any) -> CapturedValue:
        """Return an attribute or an item of a captured object, which may later be replaced."""
        part = get_part()
        self.builder.content_checks.append(lambda: is_same_object(get_part(), part))
        return CapturedValue((), part)

    def list_items(self, sequence: Any) -> tuple[CapturedValue, ...]:
        """Return the items of a captured tuple, list, range or set."""
        items = self.capture_part(functools.partial(tuple, sequence)).value
        return tuple(CapturedValue((), item) for item in items)

    def is_none(self, value: Any) -> bool:
        if isinstance(value, Scalar):
            return any(x.expr == value.expr and v is None for x, v in self.builder.constants)
        return isinstance(value, CapturedValue) and value.value is None
