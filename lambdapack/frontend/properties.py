"""What the syntax of an expression on tiles proves about its result. Unproved means False."""

from __future__ import annotations

import ast

import numpy as np

from lambdapack.frontend.kernel_writer import KernelWriter
from lambdapack.frontend.values import CapturedValue, Scalar
from lambdapack.kernels import Kernel
from lambdapack.kernels.generated.tuned import get_library_name

_LIBRARIES = ("numpy", "numpy.linalg", "scipy.linalg")
#: Functions and methods that return a matrix of the type of their matrix arguments.
_TYPE_PRESERVING = {
    *("cholesky", "conj", "conjugate", "copy", "cos", "dot", "exp", "inv", "matmul", "sin"),
    *("solve", "solve_triangular", "sqrt", "tanh", "tril", "triu", "zeros_like"),
}
#: Functions and methods that return a new array.
_ALLOCATING = _TYPE_PRESERVING - {"conj", "conjugate"} | {
    *("all", "any", "block", "concatenate", "cumsum", "det", "eigh", "eigvalsh", "eye", "flatten"),
    *("full", "hstack", "max", "mean", "min", "norm", "ones", "ones_like", "outer", "prod", "qr"),
    *("stack", "std", "sum", "svd", "trace", "var", "vdot", "vstack", "where", "zeros"),
}


def get_callee_name(writer: KernelWriter, node: ast.Call) -> str:
    """Return the name of the array method, or the NumPy or SciPy function, that `node` calls."""
    if (function := writer.compiler.resolve_callee(node)) is None:
        return node.func.attr if isinstance(node.func, ast.Attribute) else ""
    module, _, name = get_library_name(function).rpartition(".")
    return name if module in _LIBRARIES else ""


def is_fresh(writer: KernelWriter, node: ast.expr) -> bool:
    """Return whether the value of `node` shares no memory with an operand."""
    match node:
        case ast.BinOp(left, ast.Add() | ast.Mult(), right):  # These also join and repeat lists.
            has_array = any(_is_array_or_page(writer, side) for side in (left, right))
            return has_array and not (_is_list(writer, left) or _is_list(writer, right))
        case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.Constant():
            return True
        case ast.Attribute(owner, "T"):
            return is_fresh(writer, owner)
        case ast.IfExp(_, then, otherwise):
            return is_fresh(writer, then) and is_fresh(writer, otherwise)
        case ast.Tuple(items):
            return all(is_fresh(writer, item) for item in items)
        case ast.Call(ast.Attribute(owner)) if _is_list(writer, owner):
            return False
        case ast.Call(_, args, keywords):
            function = writer.compiler.resolve_callee(node)
            if isinstance(function, Kernel):
                return function.fresh
            if isinstance(function, np.ufunc):
                return len(args) == function.nin
            if any(function is builtin for builtin in (abs, complex, float, int, len)):
                return True
            name = get_callee_name(writer, node)
            always_copies = not any(keyword.arg in ("copy", None) for keyword in keywords)
            return name in _ALLOCATING or (name in ("array", "astype") and always_copies)
    return isinstance(writer.resolve_reference(node), Scalar)


def _is_array_or_page(writer: KernelWriter, node: ast.expr) -> bool:
    """A page may hold a list, but a kernel receives a deep copy of one."""
    if isinstance(node, ast.Attribute) and node.attr == "T":
        return True
    is_computed = isinstance(node, ast.BinOp | ast.UnaryOp | ast.Call) and is_fresh(writer, node)
    return is_computed or writer.resolve_access(node) is not None


def _is_list(writer: KernelWriter, node: ast.expr) -> bool:
    access = writer.resolve_access(node)
    is_display = isinstance(node, ast.List | ast.Tuple | ast.ListComp)
    is_sequence = is_display or isinstance(writer.resolve_reference(node), tuple)
    return is_sequence or bool(access and access.slice_loop)


def preserves_type(writer: KernelWriter, node: ast.expr) -> bool:
    """Return whether `node` gives a matrix of the BLAS type of its tiles, if scalars are real."""
    if access := writer.resolve_access(node):
        return access.slice_loop is None
    match node:
        case ast.UnaryOp(ast.USub(), operand) | ast.Attribute(operand, "T"):
            return preserves_type(writer, operand)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.MatMult(), right):
            tiles = [side for side in (left, right) if not _is_python_number(writer, side)]
            return bool(tiles) and all(preserves_type(writer, side) for side in tiles)
        case ast.Call(function, args, keywords) if (
            get_callee_name(writer, node) in _TYPE_PRESERVING
        ):
            is_method = writer.compiler.resolve_callee(node) is None
            operands = [function.value, *args] if is_method else args  # type: ignore[attr-defined]
            has_type = any(keyword.arg in (None, "dtype", "shape") for keyword in keywords)
            return not has_type and all(preserves_type(writer, operand) for operand in operands)
    return False


def _is_python_number(writer: KernelWriter, node: ast.expr) -> bool:
    """NumPy's own scalars would widen a tile."""
    match node:
        case ast.Constant(value):
            return type(value) in (int, float)
        case ast.UnaryOp(ast.USub(), operand):
            return _is_python_number(writer, operand)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right):
            return _is_python_number(writer, left) and _is_python_number(writer, right)
    value = writer.resolve_reference(node)
    is_constant = isinstance(value, CapturedValue) and type(value.value) in (int, float)
    return is_constant or isinstance(value, Scalar)
