"""Derives a generated kernel's result shapes and flops, by running its code on shapes alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from lambdapack.kernels.definition import Kernel
from lambdapack.kernels.generated.tuned import get_library_name

Shape = tuple[int, ...]

#: The rates of NumPy's elementwise operations and of LAPACK's drivers, as fractions of GEMM's.
ELEMENTWISE_EFFICIENCY, LAPACK_EFFICIENCY = 0.05, 0.5


@dataclass
class FlopCount:
    flops: float = 0.0
    #: The flops that GEMM does in the same time.
    weighted_flops: float = 0.0


current_count: ContextVar[FlopCount] = ContextVar("current_count")


def _count_flops(flops: float, efficiency: float) -> None:
    count = current_count.get()
    count.flops += flops
    count.weighted_flops += flops / efficiency


class ArrayShape(np.lib.mixins.NDArrayOperatorsMixin):
    """An array without values. An operation that has no rule here raises an exception."""

    dtype = np.dtype(float)

    def __init__(self, shape: Shape) -> None:
        self.shape, self.ndim, self.size = tuple(shape), len(shape), math.prod(shape)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__" or ufunc.nout != 1:
            return NotImplemented
        return _infer_product(*args) if ufunc is np.matmul else _infer_elementwise(*args)

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "mT"):
            return ArrayShape(self.shape[::-1])
        if name in ("real", "imag"):
            return self
        if name not in _RULES:
            raise AttributeError(name)
        return functools.partial(_RULES[name], self)

    def __getitem__(self, key: Any) -> ArrayShape:
        return ArrayShape(_create_empty(self)[key].shape)

    def __setitem__(self, key: Any, value: Any) -> None:
        """A store keeps the shape."""

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        """An estimate may follow either branch of a condition."""
        return True


def get_shape(value: Any) -> Any:
    """Return a shape, or a list of shapes for a list."""
    if isinstance(value, list):
        return list(map(get_shape, value))
    return tuple(getattr(value, "shape", ()))


def create_array_shapes(shape: Shape | list[Shape]) -> Any:
    return list(map(ArrayShape, shape)) if isinstance(shape, list) else ArrayShape(shape)


def remove_values(value: Any) -> Any:
    return ArrayShape(value.shape) if isinstance(value, np.ndarray) else value


def _create_empty(value: Any) -> Any:
    """Return an array of elements of size zero, which NumPy can rearrange at no cost."""
    if isinstance(value, list | tuple):
        return list(map(_create_empty, value))
    return np.empty(get_shape(value), np.dtype([]))


def _infer_elementwise(*args: Any, **_: Any) -> ArrayShape:
    result = ArrayShape(np.broadcast_shapes(*map(get_shape, args)))
    _count_flops(result.size, ELEMENTWISE_EFFICIENCY)
    return result


def _infer_product(a: ArrayShape, b: ArrayShape) -> ArrayShape:
    result = ArrayShape(a.shape[:-1] + b.shape[:-2] + b.shape[1:][-1:])
    _count_flops(2.0 * result.size * a.shape[-1], 0.9)
    return result


def _infer_reduction(a: Any, axis: Any = None, *, keepdims: bool = False, **_: Any) -> ArrayShape:
    shape = _infer_elementwise(a).shape
    axes = range(len(shape)) if axis is None else np.atleast_1d(axis) % len(shape)
    kept = [1 if n in axes else size for n, size in enumerate(shape) if keepdims or n not in axes]
    return ArrayShape(tuple(kept))


def _infer_rearrangement(name: str, a: Any, *args: Any, **kwargs: Any) -> ArrayShape:
    empty = _create_empty(a)
    function = getattr(empty, name, None) or functools.partial(getattr(np, name), empty)
    return ArrayShape(function(*args, **kwargs).shape)


def _infer_concatenation(arrays: Any, axis: int = 0) -> ArrayShape:
    shape = list(arrays[0].shape)
    shape[axis] = sum(array.shape[axis] for array in arrays)
    return ArrayShape(tuple(shape))


def _infer_factorization(cubes: float, a: ArrayShape, *_: Any, **__: Any) -> ArrayShape:
    _count_flops(cubes * a.size * min(a.shape), LAPACK_EFFICIENCY)
    return a


def _infer_solution(is_triangular: bool, a: ArrayShape, b: ArrayShape, *_: Any, **__: Any) -> Any:
    flops = len(a) * b.size if is_triangular else 2 * len(a) * (b.size + a.size / 3)
    _count_flops(flops, LAPACK_EFFICIENCY)
    return b


def _infer_qr(a: ArrayShape, mode: str) -> Any:
    (rows, cols), count = a.shape, min(a.shape)
    _infer_factorization((2 if mode == "r" else 4) * (1 - count / max(a.shape) / 3), a)
    inner = {"r": count, "reduced": count, "economic": count, "complete": rows}[mode]
    q, r = ArrayShape((rows, inner)), ArrayShape((inner, cols))
    return r if mode == "r" else (q, r)


def _infer_declared_kernel(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    def to_argument(value: Any) -> Any:
        return get_shape(value) if isinstance(value, ArrayShape | list) else value

    if not (kernel.flops and kernel.shapes):
        raise NotImplementedError(kernel.name)
    args, kwargs = tuple(map(to_argument, args)), {k: to_argument(v) for k, v in kwargs.items()}
    _count_flops(kernel.flops(*args, **kwargs), kernel.efficiency)
    shapes = kernel.shapes(*args, **kwargs)
    has_several = isinstance(shapes, tuple) and any(isinstance(x, tuple | list) for x in shapes)
    return tuple(map(create_array_shapes, shapes)) if has_several else create_array_shapes(shapes)


def _make_rules(names: str, rule: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), rule)


#: By the name of a NumPy or SciPy function, or of an array's method.
_RULES: dict[str, Callable[..., Any]] = {
    **_make_rules("conj conjugate real imag asarray", lambda a: a),
    **_make_rules(
        "astype copy array round triu tril zeros_like ones_like full_like nan_to_num",
        lambda a, *_, **__: _infer_elementwise(a),
    ),
    **_make_rules("clip where", _infer_elementwise),
    **_make_rules("sum prod mean std var min max any all count_nonzero", _infer_reduction),
    **_make_rules("zeros ones full", lambda shape, *_, **__: ArrayShape(np.atleast_1d(shape))),
    **_make_rules("eye identity", lambda n, m=None, *_, **__: ArrayShape((n, m or n))),
    **{
        name: functools.partial(_infer_rearrangement, name)
        for name in ("diagonal", "flatten", "ravel", "reshape", "squeeze", "transpose")
    },
    "cholesky": functools.partial(_infer_factorization, 1 / 3),
    "concatenate": _infer_concatenation,
    "diag": lambda a: ArrayShape(a.shape * 2 if a.ndim == 1 else (min(a.shape),)),
    "dot": _infer_product,
    "hstack": lambda arrays: _infer_concatenation(arrays, -1),
    "inv": functools.partial(_infer_factorization, 2),
    "norm": lambda a, ord=None, *args, **kwargs: _infer_reduction(a, *args, **kwargs),
    "outer": lambda a, b: _infer_elementwise(ArrayShape((a.size, b.size))),
    "solve": functools.partial(_infer_solution, False),
    "solve_triangular": functools.partial(_infer_solution, True),
    "trace": lambda a: _infer_reduction(ArrayShape(a.shape[:1])),
    "vdot": lambda a, b: _infer_reduction(a),
    "vstack": lambda arrays: _infer_concatenation([x[None] if x.ndim < 2 else x for x in arrays]),
}
_QUALIFIED_RULES: dict[str, Callable[..., Any]] = {
    **_make_rules("builtins.float builtins.complex", lambda _: 1.0),
    **{f"builtins.{f.__name__}": f for f in (abs, len, max, min, range, sum)},
    "numpy.linalg.qr": lambda a, mode="reduced": _infer_qr(a, mode),
    "scipy.linalg.qr": lambda a, *, mode: _infer_qr(a, {"economic": "reduced"}[mode]),
}


def infer_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return the result of a call on `ArrayShape`s. `function` itself is never called."""
    module, _, name = (qualified_name := get_library_name(function)).rpartition(".")
    if isinstance(function, Kernel):
        return _infer_declared_kernel(function, *args, **kwargs)
    if isinstance(function, np.ufunc):
        return ArrayShape(()).__array_ufunc__(function, "__call__", *args)
    if qualified_name in _QUALIFIED_RULES:
        return _QUALIFIED_RULES[qualified_name](*args, **kwargs)
    if module == "math":
        return 1
    if module in ("numpy", "numpy.linalg", "scipy.linalg"):
        return _RULES[name](*args, **kwargs)
    raise NotImplementedError(qualified_name)
