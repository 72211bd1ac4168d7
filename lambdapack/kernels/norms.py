"""Kernels that reduce a tile to a vector. Squares neither overflow nor underflow.

A norm's `power` is 0 for the count of nonzeros, ±inf for the largest or smallest magnitude, and
otherwise p in (Σ|a|ᵖ)^(1/p). Results are in float64.
"""

from __future__ import annotations

import math

import numpy as np

from lambdapack.kernels.blas.backends import load_cuda
from lambdapack.kernels.blas.policy import is_accelerated
from lambdapack.kernels.definition import kernel
from lambdapack.kernels.tiles import Tile, get_memory_order, get_stacked_shape, is_on_gpu, namespace

#: Magnitudes are taken this many at a time on the host, so that they stay in cache.
_SLAB_ELEMENTS = 2**16
#: On a GPU the slab size only bounds the memory of a temporary.
_GPU_SLAB_ELEMENTS = 2**26
#: By real dtype character: a sum of squares above this has lost no digits to underflow.
_MIN_SAFE_SQUARE = {"f": 1e-18, "d": 1e-270}
#: BLAS sums this many squares in single precision, and those sums are added in double.
_SINGLE_BLOCK_LENGTH = 2048
#: The norms that a GPU computes in one pass.
_GPU_POWERS = (1, 2, math.inf)


def list_slabs(a: Tile) -> list[slice]:
    """Return slices of a's rows that fit the cache."""
    step = max(1, (_GPU_SLAB_ELEMENTS if is_on_gpu(a) else _SLAB_ELEMENTS) // max(1, a.shape[1]))
    return [slice(start, start + step) for start in range(0, len(a), step)]


def compute_vector_norms(a: Tile, power: float, axis: int) -> Tile:
    """Return the norms along `axis` of a nonempty array."""
    if power in _GPU_POWERS and is_accelerated(a):
        return load_cuda().compute_row_norms(a if axis else a.T, power)
    xp = namespace(a)
    a = xp.abs(a)
    if power == 0:
        return (a != 0).sum(axis, dtype=float)
    with np.errstate(all="ignore"):
        if power == 1:
            return a.sum(axis, dtype=float)
        extreme = (a.max if power > 0 else a.min)(axis, keepdims=True).astype(float)
        if math.isinf(power):
            return extreme.squeeze(axis)
        scale = xp.where((extreme > 0) & xp.isfinite(extreme), extreme, 1.0)
        ratios = a / scale
        ratios **= power
        return ratios.sum(axis) ** (1 / power) * scale.squeeze(axis)


@kernel(flops=lambda parts, _: 20.0 * len(parts), shapes=lambda parts, _: parts[0], fresh=True)
def merge_norm_list(parts: list[Tile], power: float) -> Tile:
    """Return the norms of whole vectors, given the norms of their `parts`."""
    if len(parts) == 1:
        return parts[0].copy()
    return compute_vector_norms(namespace(parts[0]).stack(parts), power or 1, 0)


@kernel(flops=lambda a, _: 20.0 * math.prod(a), shapes=lambda a, _: (a[1],), fresh=True)
def compute_column_norms(a: Tile, power: float) -> Tile:
    if is_on_gpu(a):
        return compute_vector_norms(a, power, 0)
    if power == 2 and a.dtype.kind in "fc":
        parts = (a.real, a.imag) if a.dtype.kind == "c" else (a,)
        with np.errstate(all="ignore"):
            squares = np.sum([np.einsum("ij,ij->j", x, x, dtype=float) for x in parts], axis=0)
        if np.all((squares > _MIN_SAFE_SQUARE["d"]) & (squares < np.inf)):
            return np.sqrt(squares)
    if get_memory_order(a) == "F":
        return np.concatenate(
            [compute_vector_norms(a.T[part], power, 1) for part in list_slabs(a.T)]
        )
    return merge_norm_list.function(
        [compute_vector_norms(a[part], power, 0) for part in list_slabs(a)], power
    )


def compute_blas_norm(a: np.ndarray) -> float | None:
    """Return the Frobenius norm by BLAS, or None for an unsupported array or unsafe range."""
    real = a.dtype.char.lower()
    if real not in _MIN_SAFE_SQUARE or not a.flags.forc:
        return None
    elements = a.ravel("K").view(real)
    with np.errstate(all="ignore"):
        if real == "d":
            square = float(elements.dot(elements))
        else:
            rest = elements[: len(elements) % _SINGLE_BLOCK_LENGTH]
            rows = elements[len(rest) :].reshape(-1, _SINGLE_BLOCK_LENGTH)
            square = sum(np.vecdot(rows, rows).tolist(), float(rest.dot(rest)))
    return math.sqrt(square) if _MIN_SAFE_SQUARE[real] < square < math.inf else None


@kernel(flops=lambda a, _: 4.0 * math.prod(a), shapes=lambda a, _: (1,), fresh=True)
def compute_entrywise_norm(a: Tile, power: float) -> Tile:
    if power == 2 and not is_on_gpu(a) and (norm := compute_blas_norm(a)):
        return np.array([norm])
    if power == math.inf and a.dtype.kind == "f" and not is_on_gpu(a):
        return np.array([np.maximum(abs(a.max()), abs(a.min()))], float)
    if is_on_gpu(a) and a.flags.forc:
        return compute_vector_norms((a if a.flags.c_contiguous else a.T).reshape(1, -1), power, 1)
    tall = a if a.shape[0] >= a.shape[1] else a.T
    return compute_vector_norms(compute_column_norms.function(tall, power)[:, None], power or 1, 0)


@kernel(flops=lambda a, *_: 20.0 * a[0], shapes=lambda a, *_: a[:1], fresh=True)
def merge_norms(a: Tile, b: Tile, power: float) -> Tile:
    return merge_norm_list.function([a, b], power)


@kernel(flops=lambda a, *_: min(a), shapes=lambda a, *_: (min(a),), fresh=True)
def extract_diagonal(a: Tile) -> Tile:
    return a.diagonal().copy()


@kernel(
    flops=lambda *vectors: get_stacked_shape(vectors)[0],
    shapes=lambda *vectors: get_stacked_shape(vectors),
    fresh=True,
)
def concatenate_vectors(*vectors: Tile) -> Tile:
    """Concatenate `vectors`."""
    return namespace(vectors[0]).concatenate(vectors)
