"""Translates an expression on tiles to the code of a kernel.

Tiles and scalars become parameters, and captured objects become globals. The rest of the syntax
tree is kept with its positions, so a traceback shows the user's line.
"""

from __future__ import annotations

import ast
import copy
import random
from collections.abc import Iterable
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from lambdapack.frontend.definition import MISSING, Definition, list_assigned_names
from lambdapack.frontend.expressions import ExpressionCompiler
from lambdapack.frontend.names import KERNEL_LOCAL
from lambdapack.frontend.sharing import CAPTURED_BUFFER
from lambdapack.frontend.values import (
    CapturedValue,
    ListValue,
    Local,
    Range,
    Scalar,
    TableRow,
)
from lambdapack.ir import Access, Argument, Axis, Expr, Matrix
from lambdapack.kernels import Kernel
from lambdapack.kernels.generated import assembly

_COMPREHENSIONS = (ast.DictComp, ast.GeneratorExp, ast.ListComp, ast.SetComp)
#: These cannot be wrapped in a call, or gain nothing from it.
_STRUCTURE = (ast.Constant, ast.List, ast.Slice, ast.Starred, ast.Tuple, ast.FormattedValue)


class KernelWriter:
    def __init__(self, compiler: ExpressionCompiler, statement: ast.AST) -> None:
        self.compiler, self._statement = compiler, statement
        self.arguments: list[Access | Expr] = []
        #: The buffers of all operands.
        self.buffers: frozenset[int] = frozenset()
        self._positions: dict[ast.expr, int] = {}
        self._globals = assembly.KernelGlobals()
        lambdas = {node.arg for node in ast.walk(statement) if isinstance(node, ast.arg)}
        targets = (x.target for x in ast.walk(statement) if isinstance(x, ast.comprehension))
        self._used_names = lambdas | list_assigned_names(targets) | {assembly.TO_DEVICE}

    def resolve_reference(self, node: ast.AST) -> Any:
        """Return the compile-time value that `node` names, or None if it computes something."""
        compiler = self.compiler
        match node:
            case ast.Name(name) if compiler.names.get(name) is not KERNEL_LOCAL:
                return compiler.compile_value(node)
            case ast.Attribute(owner):
                match self.resolve_reference(owner):
                    case Matrix() | Axis() | CapturedValue(_, ModuleType() | type()):
                        return compiler.compile_value(node)
            case ast.Subscript(owner):
                match self.resolve_reference(owner):
                    case Matrix():
                        return compiler.compile_value(node)
                    case tuple():
                        return compiler.try_compile_value(node)
            case ast.IfExp() if isinstance(matrix := compiler.try_compile_value(node), Matrix):
                return matrix
        return None

    def resolve_access(self, node: ast.AST) -> Access | None:
        value = self.resolve_reference(node)
        value = value.access if isinstance(value, Local) else value
        return value if isinstance(value, Access) else None

    def get_position(self, node: ast.expr) -> int:
        """Return the position of the argument for `node`, which names a tile."""
        self.rewrite(node)
        return self._positions[node]

    def rewrite(self, node: Any, on_host: bool = False) -> Any:
        """Return the kernel's code for `node`. With `on_host`, it depends on no tile."""
        if node in self._positions:
            return ast.copy_location(load_parameter(self._positions[node]), node)
        if isinstance(node, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom):
            raise self.compiler.make_error(node, "give this value its own assignment")
        value = self.resolve_reference(node)
        is_operation = value is None and isinstance(node, ast.expr)
        may_be_array = is_operation or isinstance(value, CapturedValue | TableRow | tuple)
        is_wrapped = may_be_array and not isinstance(node, _STRUCTURE)
        code: Any
        if is_wrapped and not on_host and not self.compiler.reads_tile(node):
            code = call_name(assembly.TO_DEVICE, self.rewrite(node, on_host=True))
        elif value is not None:
            code = self.load_value(node, value)
            if isinstance(value, Access | Local | Scalar):
                self._positions[node] = len(self.arguments) - 1
        elif isinstance(node, (*_COMPREHENSIONS, ast.Lambda)):
            code = self._rewrite_scope(node, on_host)
        elif isinstance(node, ast.Call) and (function := self._resolve_function(node)):
            table = self._globals.host_functions if on_host else self._globals.functions
            code = self._rewrite_fields(node, on_host, skip="func")
            code.func = self._add_global(table, function)
        else:
            code = self._rewrite_fields(node, on_host)
        return ast.copy_location(code, node)

    def call_helper(self, helper: Any, *args: ast.expr, **options: ast.expr) -> ast.Call:
        keywords = [ast.keyword(name, value) for name, value in options.items()]
        return ast.Call(self._add_global(self._globals.helpers, helper), list(args), keywords)

    def create_kernel(
        self, name: str, body: list[ast.stmt], target_count: int | None, **declarations: Any
    ) -> tuple[Kernel, tuple[Argument, ...]]:
        """Return the kernel with this body, and the arguments of its statement."""
        parameters = [load_parameter(n).id for n in range(len(self.arguments))]
        module: Any = ast.parse(f"def kernel({', '.join(parameters)}): pass")
        for node in ast.walk(module):
            ast.copy_location(node, self._statement)
        module.body[0].name, module.body[0].body = name, body
        file = self.compiler.definition.file
        compiled = compile(ast.fix_missing_locations(module), file, "exec", dont_inherit=True)
        code = next(constant for constant in compiled.co_consts if isinstance(constant, CodeType))
        tiles = frozenset(n for n, x in enumerate(self.arguments) if isinstance(x, Access))
        samples = list(map(self._create_sample, self.arguments))
        kernel = assembly.create_kernel(
            code, self._globals, samples, tiles, target_count, **declarations
        )
        return kernel, tuple(Argument(x, p, False) for x, p in zip(self.arguments, parameters))

    def _create_sample(self, argument: Access | Expr) -> Any:
        if isinstance(argument, Access):
            return [assembly.SAMPLE_SHAPE] * 2 if argument.slice_loop else assembly.SAMPLE_SHAPE
        try:
            return self.compiler.builder.evaluate_constant(argument)
        except (NameError, ArithmeticError, TypeError, ValueError):
            is_size = any(symbol.positive for symbol in argument.symbols)
            return assembly.SAMPLE_SHAPE[0] if is_size else 1

    def _rewrite_fields(self, node: Any, on_host: bool, skip: str = "") -> Any:
        def rewrite_field(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(rewrite_field, value))
            is_code = isinstance(value, ast.expr | ast.keyword | ast.arguments)
            return self.rewrite(value, on_host) if is_code else value

        code = copy.copy(node)
        for name, value in ast.iter_fields(node):
            if name != skip:
                setattr(code, name, rewrite_field(value))
        return code

    def _rewrite_scope(self, node: Any, on_host: bool) -> Any:
        outer = self.compiler.names

        def bind_names(names: Iterable[str]) -> None:
            self.compiler.names = self.compiler.names | dict.fromkeys(names, KERNEL_LOCAL)

        try:
            if isinstance(node, ast.Lambda):
                arguments = self.rewrite(node.args, on_host)
                bind_names(arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg))
                return ast.Lambda(arguments, self.rewrite(node.body, on_host))
            clauses = []
            for clause in node.generators:
                iterable = self.rewrite(clause.iter, on_host)
                bind_names(list_assigned_names([clause.target]))
                tests = [self.rewrite(test, on_host) for test in clause.ifs]
                clauses.append(ast.comprehension(clause.target, iterable, tests, 0))
            code = self._rewrite_fields(node, on_host)
            code.generators = clauses
            return code
        finally:
            self.compiler.names = outer

    def _resolve_function(self, node: ast.Call) -> Any:
        """Return the captured function that `node` calls, or None, after checking its purity."""
        for keyword in node.keywords:
            is_off = isinstance(keyword.value, ast.Constant) and not keyword.value.value
            if (keyword.arg == "out" or str(keyword.arg).startswith("overwrite_")) and not is_off:
                raise self.compiler.make_error(
                    keyword, "an expression cannot change its operands: remove this argument"
                )
        function = self.compiler.resolve_callee(node)
        if isinstance(function, Definition):
            raise self.compiler.make_error(
                node, f"assign this program's result first: `result = {ast.unparse(node)}`"
            )
        generators = (np.random.Generator, np.random.RandomState, random.Random)
        if isinstance(getattr(function, "__self__", None), generators):
            raise self.compiler.make_error(
                node,
                "kernel calls run in any order, so they cannot share a random state: "
                "seed each one, as in `np.random.default_rng([i, j]).random(shape)`",
            )
        return function

    def load_value(self, node: Any, value: Any) -> ast.expr:
        match value:
            case Local(access, buffers):
                self.buffers |= buffers
                return self.load_value(node, access)
            case Access() | Scalar():
                convert = self.compiler.to_argument_expression
                self.arguments.append(value if isinstance(value, Access) else convert(node, value))
                return load_parameter(len(self.arguments) - 1)
            case CapturedValue(_, constant):
                if not (np.isscalar(constant) or constant is None):
                    self.buffers |= {CAPTURED_BUFFER}
                return self._add_global(self._globals.constants, constant)
            case TableRow(table, indices):
                code = self.load_value(node, CapturedValue((), table))
                for index in indices:
                    code = ast.Subscript(code, self.load_value(node, Scalar(index)), ast.Load())
                return code
            case Range(start, stop, step):
                bounds = [self.load_value(node, Scalar(e)) for e in (start, stop, step)]
                return ast.Call(self._add_global(self._globals.constants, range), bounds, [])
            case tuple():
                display = ast.List if isinstance(value, ListValue) else ast.Tuple
                return display([self.load_value(node, item) for item in value], ast.Load())
            case Axis():
                raise self.compiler.make_error(node, "an axis has `.count`, `.size` and `.tile`")
        raise self.compiler.make_matrix_error(node)

    def _add_global(self, table: dict[str, Any], value: Any) -> ast.Name:
        """A function keeps its name, by which a checkpoint recognises one that reads a file."""
        name = getattr(value, "__name__", None)
        name = name if isinstance(name, str) and name.isidentifier() else "constant"
        while name in self._used_names and table.get(name, MISSING) is not value:
            name += "_"
        self._used_names.add(name)
        table[name] = value
        return ast.Name(name, ast.Load())


def load_parameter(position: int) -> ast.Name:
    return ast.Name(f"_operand{position}", ast.Load())


def call_name(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])
