"""Long sums in single precision: short blocks are summed in single, and their sums in double.

gemv may add all terms to one accumulator, which loses three digits in a million terms. gemm
already sums by blocks.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lambdapack.kernels.blas.options import apply_trans
from lambdapack.kernels.tiles import Tile, is_on_gpu, namespace

#: The number of terms that are added in single precision.
BLOCK_LENGTH = 512
#: Products with more than this many results are blocked only from this inner dimension. Below it
#: they are as accurate as NumPy's, and faster in one call.
MAX_THIN_SIZE, MIN_WIDE_LENGTH = 64, 2**15


def is_single(dtype: np.dtype) -> bool:
    return dtype.char in "fF"


def get_double_type(dtype: np.dtype) -> np.dtype:
    return np.promote_types(dtype, np.float64)


def is_long_vector_product(c: Tile, a: Tile, b: Tile, trans_a: str, trans_b: str) -> bool:
    """Whether c is a single-precision vector that needs `multiply_by_blocks` for op(a) op(b)."""
    if not is_single(c.dtype) or c.ndim != 2 or min(c.shape) != 1 or a.ndim != 2 or b.ndim != 2:
        return False
    is_on_one_device = is_on_gpu(a) == is_on_gpu(b) == is_on_gpu(c)
    if not (is_on_one_device and (is_single(a.dtype) or is_single(b.dtype))):
        return False
    (m, k), (inner, n) = apply_trans(a.shape, trans_a), apply_trans(b.shape, trans_b)
    if inner != k or c.shape != (m, n):  # `blas.gemm` reports this.
        return False
    if c.size <= MAX_THIN_SIZE:
        return k > BLOCK_LENGTH
    # CuPy's batched product would copy the matrix.
    return k >= MIN_WIDE_LENGTH and not is_on_gpu(a)


def multiply_by_blocks(a: Tile, b: Tile, trans_a: str, trans_b: str) -> Tile:
    """Return op(a) op(b) in double precision. One of the factors is a vector."""
    left, right = a if trans_a == "N" else a.T, b.T if trans_b == "N" else b
    is_row = len(left) < len(right)
    (matrix, trans_matrix), (vector, trans_vector) = (
        ((right, trans_b), (left, trans_a)) if is_row else ((left, trans_a), (right, trans_b))
    )
    # conj(M) v = conj(M conj(v)), which avoids a copy of the matrix.
    is_conjugated = trans_matrix == "C"
    if is_conjugated != (trans_vector == "C"):
        vector = vector.conj()
    product = _sum_blocks(_multiply_blocks, matrix, vector)
    product = product.conj() if is_conjugated else product
    return product[None, :] if is_row else product[:, None]


def sum_row_products(a: Tile, b: Tile) -> Tile:
    """Return the sum of a[i, j] b[i, j] over j."""
    einsum = namespace(a).einsum
    if not is_single(a.dtype) or a.shape[1] <= BLOCK_LENGTH:
        return einsum("ij,ij->i", a, b)
    return _sum_blocks(lambda x, y: einsum("bij,bij->bi", x, y), a, b)


def _multiply_blocks(matrices: Tile, vectors: Tile) -> Tile:
    return (matrices @ vectors.swapaxes(1, 2))[:, :, 0]


def _sum_blocks(reduce: Callable[[Tile, Tile], Tile], a: Tile, b: Tile) -> Tile:
    """Sum `reduce` over blocks of columns. It maps (block, row, column) arrays to (block, row)."""
    count = a.shape[1] // BLOCK_LENGTH
    stop = count * BLOCK_LENGTH
    blocks = [x[:, :stop].reshape(len(x), count, BLOCK_LENGTH).swapaxes(0, 1) for x in (a, b)]
    with np.errstate(all="ignore"):  # As BLAS, propagate NaN and infinity with no warning.
        total = reduce(*blocks).sum(axis=0, dtype=get_double_type(np.result_type(a.dtype, b.dtype)))
        if stop < a.shape[1]:
            total += reduce(a[None, :, stop:], b[None, :, stop:])[0]
    return total
