"""Programs that reduce a matrix to a vector or a number, which they return as a single page.

The matrix must not be empty. Vectors are merged two at a time, so that no call holds many.
"""

from typing import Any

import lambdapack as lp
from lambdapack.kernels.norms import (
    compute_column_norms,
    compute_entrywise_norm,
    concatenate_vectors,
    extract_diagonal,
    merge_norm_list,
    merge_norms,
)
from lambdapack.programs import shipped_program

INFINITY = float("inf")


@lp.program
def concatenate_pages(parts: lp.Pages, count: int) -> Any:
    """Return the concatenation of the first `count` pages."""
    prefix = lp.pages()
    prefix[0] = concatenate_vectors(parts[0])
    for k in range(1, count):
        prefix[k] = concatenate_vectors(prefix[k - 1], parts[k])
    return prefix[count - 1]


@shipped_program("reductions.column_norms", version=1)
def reduce_column_norms(A: lp.Tiles, power: float = 2.0) -> Any:
    """Return each column's norm in float64, for any `ord` that NumPy takes for vectors."""
    m, n = A.grid
    part, merged, total = lp.pages(), lp.pages(), lp.pages()
    for j in range(n):
        merged[0, j] = compute_column_norms(A[0, j], power)
        for i in range(1, m):
            part[i, j] = compute_column_norms(A[i, j], power)
            merged[i, j] = merge_norms(merged[i - 1, j], part[i, j], power)
        total[j] = concatenate_vectors(merged[m - 1, j])
    return concatenate_pages(total, n)


@shipped_program("reductions.overall_norm", version=1)
def reduce_entrywise_norm(A: lp.Tiles, power: float = 2.0) -> Any:
    """Return the norm of all elements as a float64 vector of length 1. NaN propagates."""
    m, n = A.grid
    part, column, total = lp.pages(), lp.pages(), lp.pages()
    for j in range(n):
        for i in range(m):
            part[i, j] = compute_entrywise_norm(A[i, j], power)
        column[j] = merge_norm_list(part[0:m, j], power)
    total[0] = merge_norm_list(column[0:n], power)
    return total[0]


@shipped_program("reductions.diagonal", version=1)
def gather_diagonal(A: lp.Tiles) -> Any:
    """Return the diagonal of a square matrix."""
    assert A.rows == A.cols
    n = A.grid[0]
    part = lp.pages()
    for k in range(n):
        part[k] = extract_diagonal(A[k, k])
    return concatenate_pages(part, n)
