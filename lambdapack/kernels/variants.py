"""The kernels that transformations substitute for plain products."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lambdapack.kernels import blas
from lambdapack.kernels.blas.options import Shape, apply_trans, get_product_sizes, require_shape
from lambdapack.kernels.blas.policy import override_policy
from lambdapack.kernels.definition import Kernel, kernel
from lambdapack.kernels.dense import gemm, get_product_shape, multiply, syrk
from lambdapack.kernels.elementwise import hermitian
from lambdapack.kernels.promotion import get_working_dtype, promote_tile, to_scalar
from lambdapack.kernels.tiles import Tile, get_memory_order, is_on_gpu, is_tile, namespace

#: With a shorter inner axis, mirroring a triangle costs more than computing it.
MIN_SYMMETRIC_INNER_SIZE = 384
#: On the host, stacking tiles of more elements than this costs more than it saves.
MAX_STACKED_TILE_SIZE = 64 * 64


def _declare_variant(base: Kernel, time_ratio: float) -> Callable[[Callable[..., Any]], Kernel]:
    """Return a decorator with the declarations of `base`, and `time_ratio` times its time.

    It omits `computes`, so that no later step substitutes `base` again.
    """
    costs = {"flops": base.flops, "shapes": base.shapes, "efficiency": base.efficiency / time_ratio}
    return kernel(overwrites=base.overwrites, fresh=True, **costs)


def _get_zeros_shape(a: Shape, b: Shape | None = None, trans: str = "N", **options: Any) -> Shape:
    return (apply_trans(a, trans)[0],) * 2 if b is None else get_product_shape(a, b, **options)


@kernel(flops=lambda *_, **__: 0, shapes=_get_zeros_shape, fresh=True)
def allocate_accumulator(*factors: Tile, dtype: Any, **flags: Any) -> Tile:
    """Return zeros of at least `dtype`, to which `gemm` or `syrk` can add the factors' product."""
    shape = _get_zeros_shape(*(factor.shape for factor in factors), **flags)
    dtype = get_working_dtype(np.dtype(dtype), *(factor.dtype for factor in factors))
    return namespace(factors[0]).zeros(shape, dtype, order=get_memory_order(factors[0]))


def _should_use_syrk(a: Tile, alpha: Any = 1, trans_a: str = "N", trans_b: str = "N") -> bool:
    is_hermitian = a.dtype.kind != "c" or "C" in (trans_a, trans_b)
    is_long = apply_trans(a.shape, trans_a)[1] >= MIN_SYMMETRIC_INNER_SIZE
    return is_hermitian and is_long and not isinstance(to_scalar(alpha), complex)


def _multiply_by_adjoint(
    a: Tile, dtype: Any, order: str, alpha: Any = 1, trans_a: str = "N", **_: Any
) -> Tile:
    product = namespace(a).zeros((apply_trans(a.shape, trans_a)[0],) * 2, dtype, order=order)
    blas.syrk(product, a, alpha=to_scalar(alpha), beta=0, trans="N" if trans_a == "N" else "C")
    return hermitian.function(product)


@_declare_variant(multiply, 0.6)
def symmetric_multiply(a: Tile, b: Tile, **options: Any) -> Tile:
    """As `multiply`, where b is a and one of them is transposed."""
    if not _should_use_syrk(a, **options):
        return multiply.function(a, b, **options)
    return _multiply_by_adjoint(a, get_working_dtype(a.dtype), get_memory_order(a), **options)


@_declare_variant(gemm, 0.7)
def symmetric_gemm(c: Tile, a: Tile, b: Tile, *, beta: Any = 1, **options: Any) -> Tile:
    """As `gemm`, where b is a and one of them is transposed. c need not be symmetric."""
    if not _should_use_syrk(a, **options):
        return gemm.function(c, a, b, beta=beta, **options)
    dtype = get_working_dtype(c.dtype, a.dtype)
    product = _multiply_by_adjoint(a, dtype, get_memory_order(c), **options)
    return _add_product(c, beta, product, dtype)


def _add_product(c: Tile, beta: Any, product: Tile, dtype: np.dtype) -> Tile:
    require_shape(c.shape, product.shape, "c")
    beta = to_scalar(beta)
    c = promote_tile(c, get_working_dtype(c.dtype, dtype, type(beta)))
    if beta != 1:
        c[...] = beta * c if beta else 0
    c += product
    return c


def _to_single_precision(tile: Tile) -> Tile:
    return promote_tile(tile, np.dtype(np.complex64 if tile.dtype.kind == "c" else np.float32))


@_declare_variant(multiply, 0.6)
def single_multiply(a: Tile, b: Tile, **options: Any) -> Tile:
    """As `multiply`, in single precision."""
    product = multiply.function(_to_single_precision(a), _to_single_precision(b), **options)
    return promote_tile(product, get_working_dtype(a.dtype, b.dtype, product.dtype))


@_declare_variant(gemm, 0.6)
def single_gemm(c: Tile, a: Tile, b: Tile, *, beta: Any = 1, **options: Any) -> Tile:
    """As `gemm`, with the product in single precision."""
    product = multiply.function(_to_single_precision(a), _to_single_precision(b), **options)
    return _add_product(c, beta, product, get_working_dtype(a.dtype, b.dtype, product.dtype))


@_declare_variant(syrk, 0.6)
def single_syrk(c: Tile, a: Tile, *, beta: Any = 1, **options: Any) -> Tile:
    """As `syrk`, with the product in single precision."""
    factor = _to_single_precision(a)
    product = namespace(c).zeros(c.shape, factor.dtype, order=get_memory_order(c))
    if beta != 1:  # with alpha 0 it only scales its triangle
        c = syrk.function(c, a, beta=beta, **{**options, "alpha": 0})
    return _add_product(c, 1, syrk.function(product, factor, **options), get_working_dtype(a.dtype))


@_declare_variant(multiply, 1)
def emulated_multiply(a: Tile, b: Tile, **options: Any) -> Tile:
    """As `multiply`, on a GPU's int8 tensor cores."""
    with override_policy(is_forced=True):
        return multiply.function(a, b, **options)


@_declare_variant(gemm, 1)
def emulated_gemm(c: Tile, a: Tile, b: Tile, **options: Any) -> Tile:
    """As `gemm`, on a GPU's int8 tensor cores."""
    with override_policy(is_forced=True):
        return gemm.function(c, a, b, **options)


@_declare_variant(syrk, 1)
def emulated_syrk(c: Tile, a: Tile, **options: Any) -> Tile:
    """As `syrk`, on a GPU's int8 tensor cores."""
    with override_policy(is_forced=True):
        return syrk.function(c, a, **options)


def make_batched_kernel(base: Kernel) -> Kernel:
    """Return a kernel that maps `base` over tile slices, and returns a slice of results."""

    def run_batch(*args: Any, **kwargs: Any) -> list[Any]:
        if base in (gemm, multiply) and _can_stack(args, kwargs):
            return list(_multiply_stacked(*args, **kwargs))
        return _map_over_slices(base, args, kwargs)

    def count_flops(*args: Any, **kwargs: Any) -> float:
        return float(sum(_map_over_slices(base.flops, args, kwargs)))

    def get_shapes(*args: Any, **kwargs: Any) -> list[Any]:
        return _map_over_slices(base.shapes, args, kwargs)

    run_batch.__name__ = f"batch_of_{base.name}"
    return Kernel(
        run_batch,
        base.flops and count_flops,
        base.shapes and get_shapes,
        fresh=base.fresh,
        efficiency=base.efficiency,
        on_host=base.on_host,
    )


def _map_over_slices(function: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    values = [*args, *kwargs.values()]
    size = max(len(value) for value in values if isinstance(value, list))
    calls = zip(*(value if isinstance(value, list) else [value] * size for value in values))
    return [function(*call[: len(args)], **dict(zip(kwargs, call[len(args) :]))) for call in calls]


def _to_slices(operands: tuple) -> Iterator[list[Any]]:
    return (operand if isinstance(operand, list) else [operand] for operand in operands)


def _can_stack(operands: tuple, options: dict[str, Any]) -> bool:
    """Whether one matmul suffices: tiles are small, of one dtype, and of one shape per operand."""
    tiles = [tile for items in _to_slices(operands) for tile in items]
    return (
        all(is_tile(t) and (is_on_gpu(t) or t.size <= MAX_STACKED_TILE_SIZE) for t in tiles)
        and {tile.dtype for tile in tiles} == {get_working_dtype(tiles[0].dtype)}
        and all(len({tile.shape for tile in items}) == 1 for items in _to_slices(operands))
        and any(isinstance(factor, list) for factor in operands[-2:])
        and all(key in ("alpha", "trans_a", "trans_b") for key in options)
    )


def _multiply_stacked(
    *operands: Any, alpha: Any = 1, trans_a: str = "N", trans_b: str = "N"
) -> Tile:
    *c, a, b = (namespace(items[0]).stack(items) for items in _to_slices(operands))
    shape = get_product_sizes(a.shape[1:], b.shape[1:], trans_a, trans_b)[:2]
    a, b = (
        x if trans == "N" else (x.conj() if trans == "C" else x).swapaxes(1, 2)
        for x, trans in ((a, trans_a), (b, trans_b))
    )
    product = a @ b if alpha == 1 else to_scalar(alpha) * (a @ b)
    for addend in c:
        require_shape(addend.shape[1:], shape, "c")
        product += addend
    return product
