"""Kernels that access each element once."""

from __future__ import annotations

import math
from typing import Any

from lambdapack.kernels.blas.backends import load_cuda
from lambdapack.kernels.blas.options import get_square_size, is_set
from lambdapack.kernels.blas.policy import is_accelerated
from lambdapack.kernels.definition import kernel, updating_kernel
from lambdapack.kernels.promotion import get_working_dtype, promote_tile, to_scalar
from lambdapack.kernels.summation import get_double_type
from lambdapack.kernels.tiles import (
    Tile,
    copy_as,
    copy_into,
    get_memory_order,
    is_on_gpu,
    is_tile,
    namespace,
    private_copy,
)

#: Rows mirrored at a time on the host, so that the columns written stay in cache.
_MIRROR_BLOCK = 64
#: A sum of more tiles than this is accumulated in double precision.
_MAX_SINGLE_TERMS = 64

_ONE_PASS: dict[str, Any] = {
    "flops": lambda a, *_, **__: math.prod(a),
    "shapes": lambda a, *_, **__: a,
    "fresh": True,
}


def _list_summands(terms: tuple[Any, ...]) -> list[Any]:
    tiles = [tile for term in terms for tile in (term if isinstance(term, list) else [term])]
    if not tiles:
        raise ValueError("add needs at least one tile")
    return tiles


def _list_summand_shapes(*terms: Any) -> list[tuple[int, ...]]:
    return [term if isinstance(term, tuple) else () for term in _list_summands(terms)]


@kernel(
    flops=lambda *terms: sum(map(math.prod, _list_summand_shapes(*terms))),
    shapes=lambda *terms: max(_list_summand_shapes(*terms), key=len),
    fresh=True,
    computes="add",
)
def add(*terms: Any) -> Tile:
    """Return the sum of any number of tiles of one shape, tile slices and numbers."""
    summands = _list_summands(terms)
    tiles = [term for term in summands if is_tile(term)]
    numbers = [to_scalar(term) for term in summands if not is_tile(term)]
    if not tiles:
        return sum(numbers)
    if len({tile.shape for tile in tiles}) > 1:
        raise ValueError(f"cannot add tiles of shapes {sorted({tile.shape for tile in tiles})}")
    dtype = get_working_dtype(*{tile.dtype for tile in tiles}, type(sum(numbers)))
    total = copy_as(tiles[0], get_double_type(dtype) if len(tiles) > _MAX_SINGLE_TERMS else dtype)
    for term in tiles[1:] + numbers:
        total += term
    return promote_tile(total, dtype)


@updating_kernel("a")
def scale(a: Tile, alpha: Any) -> Tile:
    """Return alpha a."""
    if is_on_gpu(alpha):  # Reading it would synchronize the device.
        alpha = alpha.reshape(())
        scalar_type = complex if alpha.dtype.kind == "c" else float
    else:
        alpha = to_scalar(alpha)
        scalar_type = type(alpha)
    a = promote_tile(a, get_working_dtype(a.dtype, scalar_type))
    a *= alpha
    return a


@kernel(flops=_ONE_PASS["flops"], shapes=lambda a, **_: a[::-1], fresh=True, computes="transpose")
def transpose(a: Tile, *, conjugate: bool = False) -> Tile:
    """Return aᵀ or aᴴ, in the opposite memory order so that the copy is contiguous."""
    if is_set(conjugate, "conjugate") and a.dtype.kind == "c":
        return a.conj().T
    return private_copy(a).T


@kernel(computes="copy", **_ONE_PASS)
def copy(a: Tile) -> Tile:
    """Return a copy with the same values and dtype."""
    return private_copy(a)


@kernel(computes="zero", **_ONE_PASS)
def zero(a: Tile) -> Tile:
    """Return zeros with the shape and dtype of a."""
    return namespace(a).zeros(a.shape, a.dtype, order=get_memory_order(a))


@updating_kernel("a")
def hermitian(a: Tile, *, lower: bool = True) -> Tile:
    """Return the Hermitian matrix that has one triangle of a. Its diagonal is real."""
    xp, size = namespace(a), get_square_size(a.shape, "hermitian")
    source = a if is_set(lower, "lower") else a.T
    if is_accelerated(a):
        load_cuda().mirror_triangle(source)
        return a
    block = max(1, size) if is_on_gpu(a) else _MIRROR_BLOCK
    is_given = xp.tri(min(block, size), dtype=bool)
    for start in range(0, size, block):
        stop = min(start + block, size)
        square = source[start:stop, start:stop]
        square[...] = xp.where(is_given[: len(square), : len(square)], square, square.conj().T)
        copy_into(source[start:stop, stop:], source[stop:, start:stop].conj().T)
    if a.dtype.kind == "c":
        diagonal = xp.arange(size)
        a.imag[diagonal, diagonal] = 0
    return a
