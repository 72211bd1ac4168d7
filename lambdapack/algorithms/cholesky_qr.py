"""The passes of Gram-based QR over a matrix that is one column of tiles.

A Gram matrix is a single page that holds its upper triangle. It is summed pairwise, so that
its rounding error does not grow with the number of rows.
"""

from typing import Any

import numpy as np

import lambdapack as lp
from lambdapack.kernels import add, blas
from lambdapack.kernels.blas.policy import is_accelerated
from lambdapack.kernels.division import divide_by_r, make_divider
from lambdapack.kernels.norms import compute_vector_norms
from lambdapack.kernels.tiles import Tile, get_memory_order, is_on_gpu, namespace
from lambdapack.programs import shipped_program

#: On the host, rows are processed in strips that fit in cache. A sum has at most MAX_STRIPS.
STRIP_ROWS, STRIP_ELEMENTS, MAX_STRIPS = 512, 2**15, 32
#: On a GPU a strip only bounds the memory of a quotient.
GPU_STRIP_ELEMENTS = 2**27
#: The number of squares that are summed sequentially before pairwise summation.
SEQUENTIAL_SUM_LENGTH = 16


@lp.kernel(
    flops=lambda a, r=None, stride=1: a[0] / stride * a[1] ** 2 * (1 if r is None else 2),
    shapes=lambda a, *_, **__: (a[1], a[1]),
    fresh=True,
    efficiency=0.8,
)
def compute_partial_gram(a: Tile, r: Tile | None = None, stride: int = 1) -> Tile:
    """Return the upper triangle of xᴴx, for x = a[::stride] r⁻¹. r is upper triangular or None."""
    with np.errstate(all="ignore"):  # The caller checks the result.
        return _compute_gram(a[::stride], r)


def _compute_gram(a: Tile, r: Tile | None) -> Tile:
    xp, (rows, cols), order = namespace(a), a.shape, get_memory_order(a)
    height = min(
        rows, max(STRIP_ROWS, (GPU_STRIP_ELEMENTS if is_on_gpu(a) else STRIP_ELEMENTS) // cols)
    )
    if rows > MAX_STRIPS * height:
        return _compute_gram(a[: rows // 2], r) + _compute_gram(a[rows // 2 :], r)
    total, squares = xp.zeros((cols, cols), a.dtype, order=order), []
    buffer = xp.empty((height * (r is not None), cols), a.dtype, order=order)
    divide_strip = None if r is None else make_divider(r, rows)
    for start in range(0, rows, height):
        strip = a[start : start + height]
        if divide_strip:
            buffer[: len(strip)] = strip
            strip = buffer[: len(strip)]
            divide_strip(strip)
        blas.syrk(total, strip, trans="C", lower=False)
        squares.append(_sum_squares(strip))
    xp.fill_diagonal(total, _sum_pairwise(xp.stack(squares)))
    return total


def _sum_squares(a: Tile) -> Tile:
    """Return each column's sum of squares. BLAS sums a repeated value with a biased error."""
    if is_accelerated(a):  # Each thread sums few squares, and those sums are added in a tree.
        return compute_vector_norms(a, 2, 0) ** 2
    if a.dtype.kind == "c":
        return _sum_squares(a.real) + _sum_squares(a.imag)
    xp, rest = namespace(a), len(a) % SEQUENTIAL_SUM_LENGTH
    layers = a[rest:].reshape(SEQUENTIAL_SUM_LENGTH, len(a) // SEQUENTIAL_SUM_LENGTH, a.shape[1])
    sums = xp.einsum("ijk,ijk->jk", layers, layers)
    return _sum_pairwise(xp.concatenate([sums, a[:rest] ** 2]) if rest else sums)


def _sum_pairwise(rows: Tile) -> Tile:
    """Return the sum of `rows`, which it overwrites."""
    while (count := len(rows)) > 1:
        half = (count + 1) // 2
        rows[: count - half] += rows[half:]
        rows = rows[:half]
    return rows[0].copy()


@lp.program
def _sum_pages(Part: lp.Pages, count: int) -> Any:
    """Return the sum of Part[:count, 0]. Each partial sum is appended to Part."""
    for p in range(count - 1):
        Part[count + p, 0] = add(Part[2 * p, 0], Part[2 * p + 1, 0])
    return Part[2 * count - 2, 0]


@shipped_program("cholesky_qr.gram", version=1)
def compute_gram(A: lp.Tiles, stride: int = 1) -> Any:
    """Return Aᴴ A, or that of one row in every `stride`."""
    assert A.grid[1] == 1
    Part = lp.pages()
    for i in range(A.grid[0]):
        Part[i, 0] = compute_partial_gram(A[i, 0], stride=stride)
    return _sum_pages(Part, A.grid[0])


@shipped_program("cholesky_qr.gram_of_quotient", version=1)
def compute_quotient_gram(A: lp.Tiles, R: lp.Tiles) -> Any:
    """Return the Gram matrix of A R⁻¹, without storing the quotient."""
    assert A.grid[1] == 1 and A.cols == R.rows == R.cols
    Part = lp.pages()
    for i in range(A.grid[0]):
        Part[i, 0] = compute_partial_gram(A[i, 0], R[0, 0])
    return _sum_pages(Part, A.grid[0])


@shipped_program("cholesky_qr.quotient", version=1)
def divide_by_triangle(A: lp.Tiles, R: lp.Tiles) -> lp.Tiles:
    """Return A R⁻¹, in place."""
    assert A.grid[1] == 1 and A.cols == R.rows == R.cols
    for i in range(A.grid[0]):
        A[i, 0] = divide_by_r(A[i, 0], R[0, 0])
    return A


@shipped_program("cholesky_qr.quotient_and_gram", version=1)
def divide_and_compute_gram(A: lp.Tiles, R: lp.Tiles) -> tuple[lp.Tiles, Any]:
    """Return A R⁻¹ in place, and its Gram matrix."""
    divide_by_triangle(A, R)
    return A, compute_gram(A)
