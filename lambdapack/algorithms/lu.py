"""LU factorizations, with LAPACK's storage: L below the diagonal, and U on and above it.

Each returns that matrix, the pivots (row i was swapped with row pivots[i], in turn) and U's
diagonal, where a singular matrix has a zero. The matrix must not be empty.
"""

from typing import Any

import lambdapack as lp
from lambdapack.algorithms.reductions import concatenate_pages
from lambdapack.kernels import gemm, tournament
from lambdapack.kernels.pivoting import apply_later_swaps, factor_panel, update_column
from lambdapack.programs import shipped_program


@shipped_program("lu", version=1)
def lu(A: lp.Tiles) -> Any:
    """Factor with partial pivoting. A call holds up to two columns of tiles."""
    m, n = A.grid
    height, width = A.rows.tile, A.cols.tile
    assert height == width or n == 1 or (m == 1 and height < width), "needs square tiles"
    steps = min(m, n)
    P, D = lp.pages(), lp.pages()
    for k in range(steps):
        A[k:m, k], P[k], D[k] = factor_panel(A[k:m, k], k * height)
        for j in range(k + 1, n):
            A[k:m, j] = update_column(A[k:m, j], A[k:m, k], P[k], k * height)
    pivots = concatenate_pages(P, steps)
    diagonal = concatenate_pages(D, steps)
    for k in range(steps - 1):
        A[k:m, k] = apply_later_swaps(A[k:m, k], pivots, k * height)
    return A, pivots, diagonal


@shipped_program("lu.tournament_lu", version=1)
def tournament_lu(A: lp.Tiles) -> Any:
    """Factor with tournament pivoting. A call holds a few tiles, however tall the matrix is."""
    m, n = A.grid
    height, width = A.rows.tile, A.cols.tile
    assert height == width or (n == 1 and height > width) or (m == 1 and height < width), (
        "needs square tiles"
    )
    steps = min(m, n)
    P, D, factors, moves = lp.pages(), lp.pages(), lp.pages(), lp.pages()
    for k in range(steps):
        # A binary tree, numbered as a heap: node 1 is the root, and the leaves come last.
        rows, row_indices, leaf_count = lp.pages(), lp.pages(), m - k
        for i in range(leaf_count):
            rows[leaf_count + i], row_indices[leaf_count + i] = tournament.select_pivot_candidates(
                A[k + i, k], i * height
            )
        for node in range(leaf_count - 1, 0, -1):
            rows[node], row_indices[node] = tournament.merge_pivot_candidates(
                rows[2 * node], row_indices[2 * node], rows[2 * node + 1], row_indices[2 * node + 1]
            )
        factors[k], P[k], D[k], moves[k] = tournament.finalize_pivots(
            rows[1], row_indices[1], height, k * height
        )
        for j in range(n):
            for i in range(k + 1, m):
                A[k, j], A[i, j] = tournament.exchange_rows(
                    A[k, j], A[i, j], moves[k], (i - k) * height
                )
            A[k, j] = tournament.permute_top_tile(A[k, j], moves[k])
            if j == k:
                A[k, k] = tournament.write_panel_factors(A[k, k], factors[k])
                for i in range(k + 1, m):
                    A[i, k] = tournament.compute_multipliers(A[i, k], factors[k])
            elif j > k:
                A[k, j] = tournament.solve_u_tile(A[k, j], factors[k])
                for i in range(k + 1, m):
                    A[i, j] = gemm(A[i, j], A[i, k], A[k, j], alpha=-1)
    pivots = concatenate_pages(P, steps)
    diagonal = concatenate_pages(D, steps)
    return A, pivots, diagonal
