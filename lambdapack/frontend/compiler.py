"""Compiles a whole program: its parameters, its body and its results."""

from __future__ import annotations

import ast
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

from lambdapack.errors import ProgramError
from lambdapack.frontend.aliases import is_placeholder, to_condition
from lambdapack.frontend.builder import MAX_STATEMENTS, IRBuilder, Restart
from lambdapack.frontend.definition import Definition, is_same_object
from lambdapack.frontend.direct_calls import DirectCalls
from lambdapack.frontend.language import Pages, Tiles
from lambdapack.frontend.parameters import ConstantArgument, ParameterKind
from lambdapack.frontend.statements import FunctionCompiler
from lambdapack.frontend.values import CapturedValue, Local, NotStaticError, Scalar, VariableRequest
from lambdapack.ir import Access, Axis, Expr, Loop, Matrix, Parameter, ProgramIR, Symbol
from lambdapack.ir.expr import SELECT, apply_operation, make_conjunction


@dataclass(frozen=True)
class CompiledProgram:
    #: It is correct for inputs of any types. Its results omit `page_results`.
    ir: ProgramIR
    #: The sets of pages that the program returns, by position among its results.
    page_results: dict[int, Matrix]
    #: For the program and each inlined one: code that evaluates its captured names, and their
    #: values at compile time.
    captured: list[tuple[Definition, CodeType, list[Any]]]
    content_checks: list[Callable[[], bool]]
    direct_calls: DirectCalls
    widening_symbols: set[Symbol]
    _specialized: dict[Hashable, ProgramIR] = field(default_factory=dict)

    def is_current(self) -> bool:
        """Return whether everything that was captured is unchanged. Every call checks this."""
        try:
            for owner, names, values in self.captured:
                current = owner.evaluate(names)
                is_identical = all(map(operator.is_, current, values))
                if not (is_identical or all(map(is_same_object, current, values))):
                    return False
        except (NameError, AttributeError):
            return False
        return not self.content_checks or all(check() for check in self.content_checks)

    def specialize_ir(self, inputs: Sequence[Any]) -> ProgramIR:
        """Return the IR for the `dtype` and `shape` of each input, with direct calls."""
        if not self.direct_calls.calls or len({x.dtype for x in inputs}) != 1:
            return self.ir
        pairs = (p for matrix, x in zip(self.ir.inputs, inputs) for p in zip(matrix.axes, x.shape))
        key = inputs[0].dtype, frozenset(axis for axis, size in pairs if size == 1)
        if key not in self._specialized:
            uniform = self.direct_calls.find_uniform_matrices(self.ir, self.widening_symbols)
            self._specialized[key] = self.direct_calls.rewrite_program(self.ir, uniform, *key)
        return self._specialized[key]


def compile_program(definition: Definition, kinds: Mapping[str, ParameterKind]) -> CompiledProgram:
    """`kinds` has an entry for each parameter, in order."""
    variable_requests: dict[VariableRequest, set[str]] = {}
    while True:
        try:
            with suppress(Restart):
                builder = IRBuilder(variable_requests, inlining=[definition])
                return _compile_once(definition, kinds, builder)
        except NotStaticError as error:
            raise ProgramError(*error.args) from None


def _compile_once(
    definition: Definition, kinds: Mapping[str, ParameterKind], builder: IRBuilder
) -> CompiledProgram:
    parameters = []
    names: dict[str, Any] = {}
    for name, kind in kinds.items():
        if isinstance(kind, ConstantArgument):
            names[name] = CapturedValue((), kind.value)
        elif kind is Pages:
            raise definition.get_span(definition.tree).make_error(
                f"`{name}` takes pages: call this program with those that another one returned"
            )
        elif kind is Tiles:
            axes = tuple(_make_axis(builder, name, index) for index in range(2))
            dtype = builder.add_symbol(f"{name}.dtype").expr
            names[name] = builder.add_matrix(name, "input", axes, dtype)
            parameters.append(Parameter(name, None, names[name]))
        else:
            symbol = builder.add_symbol(name)
            names[name] = Scalar(symbol.expr, integer=kind in (int, bool))
            parameters.append(Parameter(name, kind, symbol))
            if kind is complex:
                builder.widening_symbols.add(symbol)

    compiler, last = FunctionCompiler(definition, builder, names), definition.tree.body[-1]
    returned = compiler.compile_body()
    values = returned if type(returned) is tuple else (returned,)
    results = [_compile_result(compiler, last, value) for value in values or (None,)]
    page_results = {n: x for n, x in enumerate(results) if isinstance(x, Matrix) and not x.axes}
    statements = [
        new for old in builder.statements for new in builder.aliases.expand_statement(old)
    ]
    if len(statements) > MAX_STATEMENTS:
        raise compiler.make_error(
            definition.tree, f"a program is limited to {MAX_STATEMENTS} kernel calls in its source"
        )
    ir = ProgramIR(
        name=definition.function.__name__,
        parameters=tuple(parameters),
        matrices=tuple(builder.matrices),
        constants=tuple(builder.constants),
        requirements=(*builder.requirements, *builder.aliases.list_requirements()),
        statements=tuple(statements),
        results=tuple(x for n, x in enumerate(results) if n not in page_results),
        returns_tuple=type(returned) is tuple,
        identity=definition.identity,
    )
    named: dict[Definition, dict[str, Any]] = defaultdict(dict)
    for owner, capture in builder.captured:
        named[owner][".".join(capture.path)] = capture.value
    captured = [
        (owner, compile(f"[{', '.join(values)}]", "<lambdapack>", "eval"), [*values.values()])
        for owner, values in named.items()
    ]
    return CompiledProgram(
        ir,
        page_results,
        captured,
        builder.content_checks,
        builder.direct_calls,
        builder.widening_symbols,
    )


def _make_axis(builder: IRBuilder, matrix: str, index: int) -> Axis:
    label = f"{matrix}.{('rows', 'cols')[index]}"
    return Axis(
        label,
        count=builder.add_symbol(f"{matrix}.grid[{index}]"),
        size=builder.add_symbol(f"{matrix}.shape[{index}]"),
        tile=builder.add_symbol(f"{label}.tile", positive=True),
    )


def _compile_result(compiler: FunctionCompiler, node: ast.stmt, value: Any) -> Matrix | Access:
    """Return a matrix or a page that no loop variable or condition selects."""
    value = value.access if isinstance(value, Local) else value
    if isinstance(value, Matrix) and not is_placeholder(value):
        return value
    if isinstance(value, Matrix) and value.axes:
        return _copy_placeholder(compiler, node, value)
    is_constant = not (isinstance(value, Access) or compiler.builder.statements)
    if value is None or is_constant or compiler.is_none(value) or isinstance(value, Matrix | Axis):
        raise compiler.make_error(
            node, "a program ends by returning matrices, pages or values: `return L, S, total`"
        )
    if isinstance(value, Access) and not (value.slice_loop or is_placeholder(value.matrix)):
        return value
    compiler.store_value(node, page := compiler.create_page(node, "result"), value)
    return page


def _copy_placeholder(compiler: FunctionCompiler, node: ast.stmt, placeholder: Matrix) -> Matrix:
    builder, span = compiler.builder, compiler.definition.get_span(node)
    *cases, last = builder.aliases.list_cases(placeholder, ())
    if not (cases or last.leading):
        return last.matrix
    dtype = last.matrix.dtype
    for case in (case for case in cases if case.matrix.dtype != last.matrix.dtype):
        condition = make_conjunction(map(to_condition, case.tests))
        dtype = apply_operation(SELECT, condition, case.matrix.dtype, dtype)
    builder.aliases.record_query(placeholder, "tilings", span)
    result = builder.add_matrix("result", "zeros", placeholder.axes, dtype)
    rows, cols = (
        Loop(
            builder.add_symbol(label), Expr.from_value(0), axis.count.expr, Expr.from_value(1), span
        )
        for label, axis in zip("ij", placeholder.axes)
    )
    with builder.enter_scope(rows), builder.enter_scope(cols):
        source = Access(placeholder, builder.leading, span)
        compiler.store_value(node, replace(source, matrix=result), source)
    return result
