"""Compiles the assignments of values and of kernel results to tiles, pages and local names.

A local name's value is a page, or a variable where a loop or a branch needs one. A name never
refers to a tile or to another name's variable, which could be assigned later: it gets a copy.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lambdapack import kernels
from lambdapack.frontend import lowering, properties, tables
from lambdapack.frontend.builder import IRBuilder
from lambdapack.frontend.definition import Definition
from lambdapack.frontend.expressions import ExpressionCompiler
from lambdapack.frontend.kernel_writer import KernelWriter, load_parameter
from lambdapack.frontend.sharing import CAPTURED_BUFFER, get_buffers
from lambdapack.frontend.syntax import has_starred, make_assignment, make_temporary_name
from lambdapack.frontend.values import CapturedValue, Local, NotStaticError, TableRow
from lambdapack.ir import Access, Argument, Expr, Matrix, Statement
from lambdapack.kernels import Kernel
from lambdapack.kernels.generated.assembly import is_device_scalar, require_array


class StoreCompiler(ExpressionCompiler):
    def __init__(self, definition: Definition, builder: IRBuilder, names: dict[str, Any]) -> None:
        super().__init__(definition, builder, names)
        #: The variable of each name that an enclosing loop or branch keeps in one.
        self.variables: dict[str, Access] = {}

    def create_page(self, node: ast.AST, name: str, kind: str = "pages") -> Access:
        matrix = self.builder.add_matrix(name.partition("'")[0], kind)
        return Access(matrix, matrix.leading, self.definition.get_span(node))

    def add_statement(
        self,
        node: ast.AST,
        kernel: Kernel,
        arguments: tuple[Argument, ...],
        targets: list[Access],
        unpacks: bool = False,
    ) -> None:
        scope, span = self.builder.scope, self.definition.get_span(node)
        self.builder.add_statement(Statement(kernel, arguments, (*targets,), scope, span, unpacks))

    def store_value(self, node: ast.AST, target: Access, value: Any) -> frozenset[int]:
        """Add a statement that copies any compile-time value to `target`. Return its buffers."""
        source = value.access if isinstance(value, Local) else value
        if isinstance(source, Access) and not (source.slice_loop or target.slice_loop):
            self.add_statement(node, kernels.copy, (Argument(source, "a", False),), [target])
            return get_buffers(value)
        if self.is_none(value):
            raise self.make_error(
                node, "None cannot be stored or carried through a loop: test the loop variable"
            )
        writer = KernelWriter(self, node)
        code = writer.load_value(node, value)
        result = (
            ast.List([ast.Starred(code, ast.Load())], ast.Load()) if target.slice_loop else code
        )
        target_count = None if target.slice_loop else 0
        self.add_statement(
            node, *writer.create_kernel("copy", [ast.Return(result)], target_count), [target]
        )
        return writer.buffers

    def take_snapshot(self, node: ast.AST, value: Any, name: str) -> Any:
        """Return `value` in a form that no later assignment changes."""
        if isinstance(value, tuple):
            return type(value)(self.take_snapshot(node, item, name) for item in value)
        if isinstance(value, Access):
            value = Local(value, self.builder.buffers.create_buffer())
        if not isinstance(value, Local) or value.access.matrix.kind == "pages":
            return value
        page = self.create_page(node, name)
        if loop := value.access.slice_loop:
            page = replace(page, index=(*page.index, loop.variable.expr), slice_loop=loop)
            page = self.rename_slice_loop(page)
        self.store_value(node, page, value)
        return Local(page, value.buffers)

    def bind_target(self, node: ast.AST, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Subscript | ast.Attribute):
            self.store_value(node, self._compile_tile_target(target), value)
            return
        value = self.take_snapshot(node, value, ast.unparse(target))
        if isinstance(target, ast.Name):
            self.names[target.id] = value
            return
        if isinstance(value, Local):
            self.names[(name := make_temporary_name("value", target)).id] = value
            self.generate_assignment(make_assignment(node, target, name))
            return
        items, parts = getattr(target, "elts", ()), self.unpack_value(value)
        if parts is None or len(items) != len(parts) or has_starred(items):
            raise self.make_error(target, "assign one name for each value")
        for item, part in zip(items, parts):
            self.bind_target(node, item, part)

    def unpack_value(self, value: Any) -> tuple | None:
        """Return the items of a sequence whose length is known, or None."""
        match value:
            case tuple():
                return value
            case CapturedValue(_, list() | tuple() as sequence):
                return self.list_items(sequence)
            case TableRow() if (
                length := tables.get_row_length(self.builder, value).constant
            ) is not None:
                indices = map(Expr.from_value, range(length))
                return tuple(tables.index_row(self.builder, value, index) for index in indices)
        return None

    def try_kernel_call(self, node: ast.Assign, call: ast.Call, kernel: Kernel) -> bool:
        """Add a statement that calls `kernel`, unless an argument or the target needs more code."""
        (target,) = node.targets
        items = target.elts if isinstance(target, ast.Tuple) else [target]
        if not items or not all(isinstance(item, ast.Name | ast.Subscript) for item in items):
            return False
        arguments, buffers = [], frozenset[int]()
        try:
            with self.builder.undo_on_error():
                for parameter, arg, by_keyword in self.bind_arguments(call, kernel.function):
                    value = self.compile_value(arg)
                    if isinstance(value, Local):
                        buffers |= value.buffers
                        value = value.access
                    if not isinstance(value, Access):
                        value = self.to_argument_expression(arg, value)
                    arguments.append(Argument(value, parameter, by_keyword))
        except NotStaticError:
            return False
        targets = list(map(self._compile_target, items))
        self.add_statement(node, kernel, tuple(arguments), targets, isinstance(target, ast.Tuple))
        self._bind_results(items, targets, None if kernel.fresh else buffers)
        return True

    def generate_assignment(self, node: ast.Assign) -> None:
        """Add a statement whose generated kernel evaluates the right-hand side."""
        (target,), writer = node.targets, KernelWriter(self, node)
        unpacks = isinstance(target, ast.Tuple | ast.List)
        code, items = writer.rewrite(node.value), list(_iter_target_items(target))
        targets = list(map(self._compile_target, items))
        has_slice = any(access.slice_loop for access in targets)
        body: list[ast.stmt] = [ast.Return(code)]
        if unpacks or has_slice:
            body = _write_unpacking(target, code, items, targets)
        # The items of a new sequence may be one array.
        is_fresh = properties.is_fresh(writer, node.value) and not (
            (unpacks or has_slice) and isinstance(node.value, ast.BinOp)
        )
        self._add_generated_statement(
            node,
            writer,
            None if unpacks or has_slice else node.value,
            body,
            targets,
            unpacks,
            is_fresh,
        )
        self._bind_results(items, targets, None if is_fresh else writer.buffers)

    def generate_update(self, node: ast.Assign | ast.AugAssign, operand: ast.expr) -> None:
        """Add a statement that runs `node`, which changes the tile or local `operand` in place."""
        writer, changed = KernelWriter(self, node), self.compile_value(operand)
        if CAPTURED_BUFFER in get_buffers(changed) or not isinstance(changed, Access | Local):
            raise self.make_error(
                operand,
                "this may be a list, or an array from outside the program, which cannot change: "
                "assign `np.array(...)` of it first, or write `x = x + y` for `x += y`",
            )
        if (changed.access if isinstance(changed, Local) else changed).slice_loop:
            raise self.make_error(operand, "a tile slice is a list: loop over its tiles")
        position = writer.get_position(operand)
        body, expression = _write_update(writer, node, operand), None
        if isinstance(node, ast.AugAssign) and node.target is operand:
            expression = ast.copy_location(ast.BinOp(operand, node.op, node.value), node)
            is_scalar = writer.call_helper(is_device_scalar, load_parameter(position))
            body.insert(0, ast.If(is_scalar, [ast.Return(writer.rewrite(expression))], []))
        targets = [self._compile_target(operand)]
        self._add_generated_statement(node, writer, expression, body, targets, overwritten=position)
        self.builder.buffers.record_change(get_buffers(changed), self.definition.get_span(node))
        self._bind_results([operand], targets, None)

    def _add_generated_statement(
        self,
        node: ast.Assign | ast.AugAssign,
        writer: KernelWriter,
        expression: ast.expr | None,
        body: list[ast.stmt],
        targets: list[Access],
        unpacks: bool = False,
        is_fresh: bool = False,
        overwritten: int | None = None,
    ) -> None:
        """`expression`, if given, has the value that `body` returns, and may be a tuned form."""
        name, declarations = _get_kernel_name(node), dict[str, Any](fresh=is_fresh)
        positions = set() if overwritten is None else {overwritten}
        call = expression and lowering.match_tuned_call(writer, expression)
        if call:
            body = [lowering.write_attempt(writer, call), *body]
            positions |= {writer.get_position(call.tiles[p]) for p in call.kernel.overwrites}
            name, declarations["efficiency"] = call.kernel.name, call.kernel.efficiency
        kernel, arguments = writer.create_kernel(
            name,
            body,
            None if any(target.slice_loop for target in targets) else len(targets) * unpacks,
            overwrites=tuple(load_parameter(position).id for position in sorted(positions)),
            **declarations,
        )
        self.add_statement(node, kernel, arguments, targets, unpacks)
        if call and (direct_call := lowering.create_direct_call(writer, call)):
            self.builder.direct_calls.calls[kernel] = direct_call
        # An update in place keeps the shape and type of its operand.
        is_kept = overwritten is not None or (
            expression and properties.preserves_type(writer, expression)
        )
        if is_kept:
            self.builder.direct_calls.type_preserving.add(kernel)

    def _compile_target(self, target: ast.expr) -> Access:
        if not isinstance(target, ast.Name):
            return self._compile_tile_target(target)
        if target.id in self.variables:
            return replace(self.variables[target.id], span=self.definition.get_span(target))
        return self.create_page(target, target.id)

    def _compile_tile_target(self, target: ast.expr) -> Access:
        if isinstance(target, ast.Starred):
            raise self.make_error(target, "assign one name for each value")
        owner = self.try_compile_value(target.value) if isinstance(target, ast.Subscript) else None
        if isinstance(owner, Matrix):
            return self.compile_value(target)
        raise self.make_error(
            target,
            "assign a name, a tile or a page. To change part of a tile, write "
            "`t = A[i, j]`, then `t[0, 0] = x`, then `A[i, j] = t`",
        )

    def _bind_results(
        self, items: list[ast.expr], targets: list[Access], shared: frozenset[int] | None
    ) -> None:
        """The results may be views of the `shared` buffers and of each other, unless it is None."""
        create_buffer = self.builder.buffers.create_buffer
        shared = None if shared is None else shared | create_buffer()
        for item, target in zip(items, targets):
            if isinstance(item, ast.Name):
                self.names[item.id] = Local(target, shared or create_buffer())


def _write_update(
    writer: KernelWriter, node: ast.Assign | ast.AugAssign, operand: ast.expr
) -> list[ast.stmt]:
    """Return code that runs `node`, and returns the array `operand` that it has changed."""
    parameter, value = writer.rewrite(operand), writer.rewrite(node.value)
    if isinstance(node, ast.Assign):
        update: ast.stmt = ast.Assign([writer.rewrite(node.targets[0])], value)
    elif node.target is operand:
        update = ast.AugAssign(ast.Name(parameter.id, ast.Store()), node.op, value)
    else:
        update = ast.AugAssign(writer.rewrite(node.target), node.op, value)
    check = ast.Expr(writer.call_helper(require_array, parameter))
    return [check, ast.copy_location(update, node), ast.Return(parameter)]


def _iter_target_items(target: ast.expr) -> Iterator[ast.expr]:
    if isinstance(target, ast.Tuple | ast.List):
        for item in target.elts:
            yield from _iter_target_items(item)
    else:
        yield target


def _write_unpacking(
    target: ast.expr, value: ast.expr, items: list[ast.expr], accesses: list[Access]
) -> list[ast.stmt]:
    """Return code that unpacks `value` as Python does, and returns a result for each item."""

    def write_pattern(node: ast.expr) -> str:
        if isinstance(node, ast.Tuple | ast.List):
            return f"({''.join(f'{write_pattern(item)}, ' for item in node.elts)})"
        return f"_result{items.index(node)}"

    results = [f"[*_result{n}]" if x.slice_loop else f"_result{n}" for n, x in enumerate(accesses)]
    returned = results[0] if items == [target] else f"({''.join(f'{x}, ' for x in results)})"
    body: Any = ast.parse(f"{write_pattern(target)} = None; return {returned}").body
    for node in (node for statement in body for node in ast.walk(statement)):
        ast.copy_location(node, target)
    body[0].value = value
    return body


def _get_kernel_name(node: ast.Assign | ast.AugAssign) -> str:
    match node:
        case ast.Assign(_, ast.Call(ast.Name(name) | ast.Attribute(_, name))):
            return name
    return "expression"
