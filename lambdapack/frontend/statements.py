"""Compiles the statements of one function, inlining the programs that it calls."""

from __future__ import annotations

import ast
import functools
import itertools
from dataclasses import replace
from typing import Any

from lambdapack.errors import LimitError
from lambdapack.frontend import language, syntax
from lambdapack.frontend.builder import MAX_NESTING, MAX_STATEMENTS
from lambdapack.frontend.control_flow import ControlFlowCompiler
from lambdapack.frontend.definition import Definition, get_inlined_form, list_assigned_names
from lambdapack.frontend.iterables import LoopSource, UnrolledRange, compile_iterable
from lambdapack.frontend.parameters import get_annotated_types
from lambdapack.frontend.values import (
    CapturedValue,
    ListValue,
    Local,
    NotStaticError,
    Scalar,
    iter_leaves,
)
from lambdapack.ir import Access, Axis, Guard, Loop, Matrix, Requirement
from lambdapack.ir.expr import NOT, OR, TRIPS, apply_operation
from lambdapack.kernels import Kernel

_CONSTRUCTORS = (language.zeros, language.zeros_like, language.pages)
_SUGGESTIONS: dict[type, str] = {
    ast.While: "write `for i in range(...)`, or iterate in plain Python around the program",
    ast.For: "remove the loop's `else`",
    ast.Break: "put the rest of the loop under an `if`",
    ast.Return: "return once, on the program's last line",
    ast.FunctionDef: "define functions and programs outside this one",
    ast.Import: "import outside the program",
    ast.ImportFrom: "import outside the program",
    ast.Raise: "write `assert`",
}


class FunctionCompiler(ControlFlowCompiler):
    def compile_body(self) -> Any:
        """Add the function's statements to the builder, and return the value that it returns."""
        *statements, last = self.definition.tree.body
        if not isinstance(last, ast.Return) or last.value is None:
            self._compile_block(statements if isinstance(last, ast.Return) else [*statements, last])
            return None
        self._compile_block(statements)
        return self._evaluate(last.value, ast.Name("result"))

    def _compile_block(self, nodes: list[ast.stmt]) -> None:
        for node in nodes:
            try:
                self._compile_statement(node)
            except LimitError as error:
                raise self.make_error(node, str(error)) from None

    def _defer_block(self, nodes: list[ast.stmt]) -> Any:
        return functools.partial(self._compile_block, nodes)

    def _compile_statement(self, node: ast.stmt) -> None:
        match node:
            case ast.For(target, iterable, body, []):
                source = compile_iterable(self, iterable, target)
                self.compile_loops(node, source, self._defer_block(syntax.remove_continue(body)))
            case ast.If(test, body, orelse):
                blocks = map(self._defer_block, (body, orelse))
                self.compile_branch(test, self.compile_condition(test), *blocks)
            case ast.Assert(test, message):
                self._compile_assertion(test, message)
            case ast.Assign([_]):
                self._compile_assignment(node)
            case ast.Assign(targets, value):
                result = self.take_snapshot(node, self._evaluate(value, targets[0]), "value")
                for target in targets:
                    self.bind_target(node, target, result)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._compile_assignment(syntax.make_assignment(node, target, value))
            case ast.AugAssign():
                self._compile_augmented_assignment(node)
            case ast.Expr(ast.Call() as call) if isinstance(self.resolve_callee(call), Definition):
                self._inline_program(call, self.resolve_callee(call))
            case ast.Expr(ast.Call()):
                raise self.make_error(
                    node,
                    "a call has no effect unless its result is assigned, as in `A[i, j] = f(...)`. "
                    "To collect values, assign them to the pages of `S = lp.pages()`",
                )
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case _:
                suggestion = _SUGGESTIONS.get(type(node), "use for, if, assert and assignments")
                raise self.make_error(
                    node, f"this statement is not part of the language: {suggestion}"
                )

    def _compile_assertion(self, test: ast.expr, message: ast.expr | None) -> None:
        variables = {loop.variable for loop in self.builder.loops}
        condition = self.compile_condition(test)
        for level in reversed(self.builder.scope):
            if isinstance(level, Guard):
                entered = level.condition
            elif (entered := apply_operation(TRIPS, *level.bounds)).symbols & variables:
                continue
            condition = apply_operation(OR, apply_operation(NOT, entered), condition)
        if condition.symbols & variables:
            raise self.make_error(
                test, "an assertion cannot depend on loop variables: assert on sizes"
            )
        equal_axes = [
            pair
            for node in ast.walk(test)
            if isinstance(node, ast.Compare)
            for op, left, right in zip(node.ops, [node.left, *node.comparators], node.comparators)
            if isinstance(op, ast.Eq)
            for pair in [(self.compile_value(left), self.compile_value(right))]
            if isinstance(pair[0], Axis)
        ]
        text = str(message.value) if isinstance(message, ast.Constant) else None
        span = self.definition.get_span(test)
        self.builder.requirements.append(Requirement(condition, tuple(equal_axes), text, span))

    def _compile_assignment(self, node: ast.Assign) -> None:
        (target,), value = node.targets, node.value
        if (operand := self._find_updated_local(target)) is not None:
            self._compile_computation(node, operand)
            return
        function = self.resolve_callee(value)
        if isinstance(function, Kernel) and self.try_kernel_call(node, value, function):  # type: ignore[arg-type]
            return
        # Several tiles are assigned by one statement.
        assigns_tiles = all(isinstance(x, ast.Subscript) for x in getattr(target, "elts", [target]))
        is_display = isinstance(value, ast.Tuple | ast.List)
        result = None if assigns_tiles and is_display else self._try_evaluate(value, target)
        if result is None:
            self._compile_computation(node)
        elif isinstance(target, ast.Tuple | ast.List) and self.unpack_value(result) is None:
            self._compile_computation(self._replace_by_name(node, value, result))
        else:
            self.bind_target(node, target, result)

    def _compile_augmented_assignment(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Name):
            value = self.compile_value(target)
            is_immutable = isinstance(value, Scalar | Matrix) or type(value) is tuple
            if is_immutable or (isinstance(value, CapturedValue) and value.value.__hash__):
                operation = ast.copy_location(ast.BinOp(target, node.op, node.value), node)
                self._compile_assignment(syntax.make_assignment(node, target, operation))
                return
        self._compile_computation(node, self._find_updated_local(target) or target)

    def _find_updated_local(self, target: ast.expr) -> ast.expr | None:
        """Return the name whose array `target` is a part of, as in `t[0, 0]`."""
        root = syntax.get_root(target)
        if root is target or not isinstance(root, ast.Name):
            return None
        leaves = iter_leaves(self.compile_value(root))
        return None if any(isinstance(leaf, Matrix) for leaf in leaves) else root

    def _evaluate(self, node: ast.expr, target: ast.expr) -> Any:
        """Return the value of any expression. `target` names the matrices that it creates."""
        if (value := self._try_evaluate(node, target)) is not None:
            return value
        name = syntax.make_temporary_name(getattr(target, "id", "value"), node)
        self._compile_computation(syntax.make_assignment(node, name, node))
        value = self.compile_value(name)
        del self.names[name.id]
        return value

    def _try_evaluate(self, node: ast.expr, target: ast.expr) -> Any:
        """Return the value of `node`, or None if it needs a generated kernel of its own."""
        if isinstance(node, ast.Tuple | ast.List) and not syntax.has_starred(node.elts):
            targets = itertools.chain(getattr(target, "elts", ()), itertools.repeat(target))
            items = self._evaluate_in_order(list(zip(node.elts, targets)))
            return tuple(items) if isinstance(node, ast.Tuple) else ListValue(items)
        if isinstance(node, ast.Call):
            if program := self._find_inlined_program(node):
                if (result := self._inline_program(node, program)) is None:
                    raise self.make_error(node, "the program called here returns nothing")
                return result
            if any((function := self.resolve_callee(node)) is f for f in _CONSTRUCTORS):
                return self._create_matrix(node, function, ast.unparse(target))
        return self.try_compile_value(node)

    def _evaluate_in_order(self, items: list[tuple[ast.expr, ast.expr]]) -> list[Any]:
        """Evaluate each node for its target. A later program may assign the tiles read earlier."""
        values: list[Any] = []
        for node, target in items:
            if values and self._find_program_call(node):
                values = [self.take_snapshot(node, value, "value") for value in values]
            values.append(self._evaluate(node, target))
        return values

    def _compile_computation(
        self, node: ast.Assign | ast.AugAssign, updated: ast.expr | None = None
    ) -> None:
        """Compile a statement that needs a generated kernel, which changes `updated` in place.

        First, each part that no single kernel call can compute is compiled on its own.
        """
        if choice := syntax.find_node(node.value, self._is_static_choice):
            blocks = (
                self._defer_block([syntax.replace_node(node, choice, alternative)])
                for alternative in (choice.body, choice.orelse)
            )
            self.compile_branch(choice.test, self.compile_condition(choice.test), *blocks)
        elif operation := syntax.find_node(node.value, self._is_static_short_circuit):
            expanded = syntax.expand_short_circuit(operation)
            self._compile_statement(syntax.replace_node(node, operation, expanded))
        elif call := self._find_program_call(node.value):
            self._check_nested_call(node, call)
            result = self._try_evaluate(call, ast.Name("result"))
            self._compile_statement(self._replace_by_name(node, call, result))
        elif (loop := syntax.find_node(node.value, self._is_static_comprehension)) is not None:
            self._compile_with_comprehension(node, loop)
        elif updated:
            self.generate_update(node, updated)
        else:
            assert isinstance(node, ast.Assign)
            self.generate_assignment(node)

    def _compile_with_comprehension(self, node: ast.stmt, comprehension: ast.expr) -> None:
        result = self._compile_comprehension(comprehension)
        match node:
            case ast.Assign([ast.Name()], ast.GeneratorExp()):
                raise self.make_error(comprehension, "a generator runs later: write a list here")
            case ast.Assign([ast.Name(name)], value) if value is comprehension:
                self.names[name] = result  # No other name has it, so it needs no copy.
            case _:
                self._compile_statement(self._replace_by_name(node, comprehension, result))

    def _replace_by_name(self, statement: Any, node: ast.expr, value: Any) -> Any:
        name = syntax.make_temporary_name("value", node)
        self.names[name.id] = value
        return syntax.replace_node(statement, node, name)

    def _is_static_choice(self, node: ast.AST) -> bool:
        """A tile that only one alternative reads may not exist when the other is chosen."""
        if not isinstance(node, ast.IfExp) or self.try_compile_value(node) is not None:
            return False
        test = self.try_compile_value(node.test)
        return isinstance(test, Scalar) or (
            isinstance(test, CapturedValue) and bool(test.value.__hash__)
        )

    def _is_static_short_circuit(self, node: ast.AST) -> bool:
        return isinstance(node, ast.BoolOp) and self._is_static_choice(
            syntax.expand_short_circuit(node)
        )

    def _find_program_call(self, node: ast.expr) -> Any:
        return syntax.find_node(node, lambda part: bool(self._find_inlined_program(part)))

    def _find_inlined_program(self, node: Any) -> Definition | None:
        function = self.resolve_callee(node)
        if isinstance(function, Definition):
            return function
        if form := get_inlined_form(function):
            for argument in [*node.args, *(keyword.value for keyword in node.keywords)]:
                first = getattr(argument, "elts", [argument])[:1]
                if any(
                    self._find_inlined_program(x) or isinstance(self.try_compile_value(x), Matrix)
                    for x in first
                ):
                    return form
        return None

    def _check_nested_call(self, statement: ast.Assign | ast.AugAssign, call: ast.Call) -> None:
        """The call is inlined first, so it must always run, and before any tile is read."""

        def is_obstacle(node: ast.AST) -> bool:
            if isinstance(node, ast.Subscript) and (node.lineno, node.col_offset) < (
                call.lineno,
                call.col_offset,
            ):
                return not isinstance(node.ctx, ast.Store) or isinstance(statement, ast.AugAssign)
            return isinstance(node, ast.IfExp | ast.BoolOp) and call in ast.walk(node)

        if syntax.find_node(statement, is_obstacle):
            raise self.make_error(
                call, f"assign this program's result first: `result = {ast.unparse(call)}`"
            )

    def _is_static_comprehension(self, node: ast.AST) -> bool:
        """Return whether `node` is a comprehension, or its sum, whose first loop is known."""
        if self._is_sum(node):
            node = node.args[0]  # type: ignore[attr-defined]
        if not isinstance(node, ast.GeneratorExp | ast.ListComp):
            return False
        try:
            compile_iterable(self, node.generators[0].iter, node.generators[0].target)
        except NotStaticError:
            return False
        return True

    def _is_sum(self, node: Any) -> bool:
        is_sum = self.resolve_callee(node) is sum and not node.keywords and len(node.args) in (1, 2)
        return is_sum and isinstance(node.args[0], ast.GeneratorExp | ast.ListComp)

    def _compile_comprehension(self, node: Any) -> Any:
        comprehension: Any = node.args[0] if isinstance(node, ast.Call) else node
        scoped = list_assigned_names(clause.target for clause in comprehension.generators)
        names, variables = dict(self.names), self.variables
        self.variables = {name: x for name, x in variables.items() if name not in scoped}
        if isinstance(node, ast.Call):
            total = syntax.make_temporary_name("sum", node)
            self._compile_block(syntax.expand_sum(node, total))
            result = self.compile_value(total)
        else:
            result = self._compile_list(node)
        self.names, self.variables = names, variables
        return result

    def _compile_list(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        """Return the elements as a tuple of values, or as a slice of new pages."""
        (clause, *others), items = node.generators, []
        source: LoopSource = compile_iterable(self, clause.iter, clause.target, False)
        if others or clause.ifs or len(source.ranges) > 1:
            raise self.make_error(
                node, "outside `sum`, a comprehension has one `for` and no `if`: nest two of them"
            )
        (values,), loop = source.ranges, syntax.make_loop(clause, [])
        if isinstance(values, UnrolledRange):

            def append_item() -> None:
                items.append(self.take_snapshot(node, self._evaluate(node.elt, node), "item"))

            self.compile_loops(loop, source, append_item)
            return ListValue(items)
        pages = self.create_page(node, "items")

        def store_item() -> None:
            page = replace(pages, index=self.builder.leading)
            items.append(self._compute_page(node.elt, page))

        self.compile_loops(loop, source, store_item)
        variable = self.builder.add_symbol("_")
        slice_loop = Loop(variable, values.start, values.stop, values.step, pages.span)
        return Local(
            replace(pages, index=(*pages.index, variable.expr), slice_loop=slice_loop), items[0]
        )

    def _compute_page(self, node: ast.expr, page: Access) -> frozenset[int]:
        """Evaluate `node` into `page`, and return its buffers."""
        name = syntax.make_temporary_name("item", node)
        self.variables = self.variables | {name.id: page}
        self._compile_assignment(syntax.make_assignment(node, name, node))
        return self.store_variable(node, name.id) | self.builder.buffers.create_buffer()

    def _create_matrix(self, node: ast.Call, function: Any, name: str) -> Matrix:
        if function is language.pages:
            self.bind_arguments(node, function)
            return self.builder.add_matrix(name, "pages")
        arguments = {parameter: arg for parameter, arg, _ in self.bind_arguments(node, function)}
        dtype_node = arguments.pop("dtype", ast.Constant(None))
        is_default = isinstance(dtype_node, ast.Constant) and dtype_node.value is None
        dtype = None if is_default else self.compile_scalar(dtype_node).expr
        if dtype and dtype.symbols & {loop.variable for loop in self.builder.loops}:
            raise self.make_error(node, "a matrix's type cannot depend on loop variables")
        match {parameter: self.compile_value(arg) for parameter, arg in arguments.items()}:
            case {"matrix": Matrix(axes=(_, _)) as like}:
                for attribute in ["tilings"] + ["types"] * is_default:
                    self.builder.aliases.record_query(
                        like, attribute, self.definition.get_span(node)
                    )
                return self.builder.add_matrix(name, "zeros", like.axes, dtype or like.dtype)
            case {"rows": Axis() as rows, "cols": Axis() as cols}:
                return self.builder.add_matrix(name, "zeros", (rows, cols), dtype)
        raise self.make_error(node, "write `lp.zeros_like(A)` or `lp.zeros(A.rows, B.cols)`")

    def _inline_program(self, call: ast.Call, inner: Definition) -> Any:
        if inner in self.builder.inlining:
            raise self.make_error(
                call, "a program cannot call itself: write the recursion as loops"
            )
        if (
            len(self.builder.inlining) >= MAX_NESTING
            or len(self.builder.captured) > 100 * MAX_STATEMENTS
        ):
            raise LimitError(f"too many programs are inlined: the limit is {MAX_NESTING} deep")
        bound = self.bind_arguments(call, inner.function)
        values = self._evaluate_in_order([(arg, ast.Name(name)) for name, arg, _ in bound])
        arguments = {name: (arg, value) for (name, arg, _), value in zip(bound, values)}
        leaves = list(iter_leaves(tuple(values)))
        if not any(isinstance(leaf, Matrix) for leaf in leaves) and any(
            isinstance(leaf, Access | Local) for leaf in leaves
        ):
            raise self.make_error(
                call, "a program takes whole matrices: for work on tiles, remove its @lp.program"
            )
        names: dict[str, Any] = {}
        for name, kind in get_annotated_types(inner).items():
            default = CapturedValue((), inner.signature.parameters[name].default)
            node, value = arguments.get(name, (call, default))
            value = self._convert_argument(node, name, kind, value)
            names[name] = self.take_snapshot(node, value, name)
        self.builder.inlining.append(inner)
        result = FunctionCompiler(inner, self.builder, names).compile_body()
        self.builder.inlining.pop()
        return result

    def _convert_argument(self, node: ast.expr, name: str, kind: type | None, value: Any) -> Any:
        if kind is None:
            return value
        if issubclass(kind, language.Pages):
            is_page_set = isinstance(value, CapturedValue) and type(value.value) is kind
            if not (isinstance(value, Matrix) or is_page_set):
                raise self.make_error(
                    node, f"`{name}` takes a whole matrix, not a tile or a number"
                )
            return value
        if isinstance(value, Access | Local):
            return value
        value = self.to_scalar(node, value)
        if kind in (int, bool) and not value.integer:
            raise self.make_error(node, f"`{name}` takes an integer")
        return value
