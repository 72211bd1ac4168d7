"""Recognises the expressions that one tuned kernel computes in place."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lambdapack import kernels
from lambdapack.frontend.direct_calls import DirectCall
from lambdapack.frontend.kernel_writer import KernelWriter
from lambdapack.frontend.properties import get_callee_name
from lambdapack.frontend.values import CapturedValue, Local, NotStaticError, Scalar
from lambdapack.ir import Expr
from lambdapack.kernels import Kernel
from lambdapack.kernels.generated import tuned

_UNKNOWN: Any = object()
#: By whether it transposes and whether it conjugates. BLAS cannot only conjugate.
_FLAGS = {(False, False): "N", (True, False): "T", (True, True): "C"}


@dataclass
class TunedCall:
    """A call of a `try_` function from `tuned.py`, whose tiles and options are the user's nodes."""

    helper: Callable[..., Any]
    #: Its name and declarations describe the call.
    kernel: Kernel
    tiles: dict[str, ast.expr]
    #: A list holds the factors of a scale.
    options: dict[str, ast.expr | list[ast.expr]]


class _Operand(NamedTuple):
    node: ast.expr
    is_transposed: bool = False
    is_conjugated: bool = False

    @property
    def flag(self) -> str | None:
        return _FLAGS.get(self[1:])


def match_tuned_call(writer: KernelWriter, node: ast.expr) -> TunedCall | None:
    matcher = _Matcher(writer)
    return (
        matcher.match_product(node)
        or matcher.match_accumulation(node)
        or matcher.match_cholesky(node)
        or matcher.match_triangular_solve(node)
    )


def write_attempt(writer: KernelWriter, call: TunedCall) -> ast.stmt:
    """Return code that returns the tuned kernel's result, unless that kernel declines."""

    def rewrite_option(value: ast.expr | list[ast.expr]) -> ast.expr:
        is_list = isinstance(value, list)
        return writer.rewrite(ast.Tuple(value, ast.Load()) if is_list else value)  # type: ignore[arg-type]

    options = {name: rewrite_option(value) for name, value in call.options.items()}
    attempt = writer.call_helper(call.helper, *map(writer.rewrite, call.tiles.values()), **options)
    result = ast.NamedExpr(ast.Name("_result", ast.Store()), attempt)
    is_accepted = ast.Compare(result, [ast.IsNot()], [ast.Constant(None)])
    return ast.If(is_accepted, [ast.Return(ast.Name("_result", ast.Load()))], [])


def create_direct_call(writer: KernelWriter, call: TunedCall) -> DirectCall | None:
    """Return the equivalent call of the tuned kernel, if there is one and options are constant."""
    if call.kernel not in (kernels.gemm, kernels.multiply, tuned.potrf):
        return None
    matcher, builder = _Matcher(writer), writer.compiler.builder
    options: dict[str, Expr] = {}
    real_options = {}
    for name, nodes in call.options.items():
        values = list(map(matcher.get_constant, nodes if isinstance(nodes, list) else [nodes]))
        if name.startswith("trans"):
            if values != ["N"]:
                options[name] = builder.add_constant(values[0])
                real_options[name] = builder.add_constant("C")
        elif not all(type(value) in (int, float) and math.isfinite(value) for value in values):
            return None
        elif not isinstance(nodes, list):
            options[name] = builder.add_constant(bool(values[0]))
        elif not (scale := math.prod(values)):
            return None
        elif scale != 1:
            is_integer = isinstance(scale, int)
            options[name] = Expr.from_value(scale) if is_integer else builder.add_constant(scale)
    positions = {name: writer.get_position(node) for name, node in call.tiles.items()}
    return DirectCall(call.kernel, positions, options, real_options)


class _Matcher:
    def __init__(self, writer: KernelWriter) -> None:
        self._writer, self._compiler = writer, writer.compiler

    def get_constant(self, node: ast.expr) -> Any:
        """Return the value of `node`, with booleans as integers, or `_UNKNOWN`."""
        match self._compiler.try_compile_value(node):
            case CapturedValue(_, value):
                return int(value) if isinstance(value, bool) else value
            case Scalar(expr):
                try:
                    return self._compiler.builder.evaluate_constant(expr)
                except (NameError, ArithmeticError, TypeError, ValueError):
                    return _UNKNOWN
        return _UNKNOWN

    def match_product(self, node: ast.expr) -> TunedCall | None:
        factors, core = self._split_scale(node)
        match core:
            case ast.BinOp(left, ast.MatMult(), right):
                pass
            case ast.Call(function, args, []) if self._is_product_call(core):
                left, right = args if len(args) == 2 else (function.value, *args)  # type: ignore[attr-defined]
            case _:
                return None
        (left_factors, left), (right_factors, right) = map(self._split_scale, (left, right))
        a, b = self._match_tile(left), self._match_tile(right)
        if not (a and b and a.flag and b.flag):
            return None
        options: dict[str, Any] = {"alpha": factors + left_factors + right_factors}
        options |= {"trans_a": ast.Constant(a.flag), "trans_b": ast.Constant(b.flag)}
        return TunedCall(tuned.try_multiply, kernels.multiply, {"a": a.node, "b": b.node}, options)

    def match_accumulation(self, node: ast.expr) -> TunedCall | None:
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)):
            return None
        sign: list[ast.expr] = [ast.Constant(-1)] if isinstance(node.op, ast.Sub) else []
        terms: list[tuple[ast.expr, list[ast.expr]]] = [(node.left, []), (node.right, sign)]
        for (addend, addend_sign), (other, product_sign) in terms, terms[::-1]:
            beta, core = self._split_scale(addend)
            c, product = self._match_tile(core), self.match_product(other)
            if c and c.flag == "N" and product:
                alpha = product_sign + product.options["alpha"]  # type: ignore[operator]
                options = product.options | {"alpha": alpha, "beta": addend_sign + beta}
                return TunedCall(
                    tuned.try_gemm, kernels.gemm, {"c": c.node} | product.tiles, options
                )
        return None

    def match_cholesky(self, node: ast.expr) -> TunedCall | None:
        if arguments := self._bind_call(node, "numpy.linalg.cholesky"):
            upper = arguments.get("upper", ast.Constant(False))
            lower: ast.expr = ast.copy_location(ast.UnaryOp(ast.Not(), upper), node)
            check_finite: ast.expr = ast.Constant(False)
        elif arguments := self._bind_call(node, "scipy.linalg.cholesky"):
            lower = arguments.get("lower", ast.Constant(False))
            check_finite = arguments.get("check_finite", ast.Constant(True))
        else:
            return None
        if not ((a := self._match_tile(arguments["a"])) and a.flag == "N"):
            return None
        options: dict[str, Any] = {"lower": lower, "check_finite": check_finite}
        return TunedCall(tuned.try_potrf, tuned.potrf, {"a": a.node}, options)

    def match_triangular_solve(self, node: ast.expr) -> TunedCall | None:
        """The transpose of a solve for the transpose of b is a solve on the right."""
        result = self._strip_transposes(node)
        if not (arguments := self._bind_call(result.node, "scipy.linalg.solve_triangular")):
            return None
        a, b = self._match_tile(arguments["a"]), self._match_tile(arguments["b"])
        trans = self.get_constant(arguments.get("trans", ast.Constant(0)))
        if not (a and b and b[1:] == result[1:] and type(trans) in (int, str)):
            return None
        if (flag := tuned.TRANS_FLAGS.get(trans)) is None:
            return None
        is_transposed = a.is_transposed ^ (flag != "N") ^ b.is_transposed
        is_conjugated = a.is_conjugated ^ (flag == "C") ^ b.is_conjugated
        if (is_transposed, is_conjugated) not in _FLAGS:
            return None
        lower = arguments.get("lower", ast.Constant(False))
        options: dict[str, Any] = {
            "side": ast.Constant("right" if b.is_transposed else "left"),
            "lower": ast.UnaryOp(ast.Not(), lower) if a.is_transposed else lower,
            "trans": ast.Constant(_FLAGS[is_transposed, is_conjugated]),
            "unit_diagonal": arguments.get("unit_diagonal", ast.Constant(False)),
            "check_finite": arguments.get("check_finite", ast.Constant(True)),
        }
        return TunedCall(tuned.try_trsm, kernels.trsm, {"a": a.node, "b": b.node}, options)

    def _bind_call(self, node: ast.expr, library_name: str) -> dict[str, ast.expr] | None:
        function = self._compiler.resolve_callee(node)
        if not (isinstance(node, ast.Call) and tuned.get_library_name(function) == library_name):
            return None
        try:
            return {name: arg for name, arg, _ in self._compiler.bind_arguments(node, function)}
        except NotStaticError:
            return None

    def _is_product_call(self, node: ast.Call) -> bool:
        is_method = self._compiler.resolve_callee(node) is None
        is_product = get_callee_name(self._writer, node) in ("dot", "matmul")
        return is_product and len(node.args) + is_method == 2

    def _strip_transposes(self, node: ast.expr) -> _Operand:
        match node:
            case ast.Attribute(inner, "T" | "mT"):
                name = "transpose"
            case ast.Call(function, args, []):
                is_method = self._compiler.resolve_callee(node) is None
                name = get_callee_name(self._writer, node) * (len(args) + is_method == 1)
                if name not in ("transpose", "conj", "conjugate"):
                    return _Operand(node)
                inner = function.value if is_method else args[0]  # type: ignore[attr-defined]
            case _:
                return _Operand(node)
        core, is_transposed, is_conjugated = self._strip_transposes(inner)
        transposes = name == "transpose"
        return _Operand(core, is_transposed ^ transposes, is_conjugated ^ (not transposes))

    def _match_tile(self, node: ast.expr) -> _Operand | None:
        operand = self._strip_transposes(node)
        access = self._writer.resolve_access(operand.node)
        return operand if access and not access.slice_loop else None

    def _split_scale(self, node: ast.expr) -> tuple[list[ast.expr], ast.expr]:
        """Return the factors that may be numbers, and what they multiply."""
        match node:
            case ast.UnaryOp(ast.USub(), operand):
                factor: ast.expr = ast.Constant(-1)
            case ast.BinOp(left, ast.Mult(), right) if any(map(self._rank_scale, (left, right))):
                factor, operand = sorted((left, right), key=self._rank_scale, reverse=True)
            case _:
                return [], node
        factors, core = self._split_scale(operand)
        return [factor, *factors], core

    def _rank_scale(self, node: ast.expr) -> int:
        """Return 2 for a scalar, 1 for a value that may be a number at run time, and else 0."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return self._rank_scale(node.operand)
        value = self._compiler.try_compile_value(node)
        return 2 if isinstance(value, Scalar | CapturedValue) else int(isinstance(value, Local))
