"""Eigenvalues and singular values in two stages: to a narrow band, then LAPACK on the band.

A column of tiles is reduced in panels as wide as the band. Each panel costs a product with the
rest of the matrix, which only reads it. The rest is rewritten once for each column of tiles.
"""

from typing import Any

import lambdapack as lp
from lambdapack.kernels import bands
from lambdapack.programs import shipped_program

#: A wider band makes the first stage's products faster, and the serial second stage slower.
DEFAULT_BANDWIDTH = 48


@lp.program
def _finish_column(
    A: lp.Tiles,
    C: lp.Pages,
    L: lp.Pages,
    R: lp.Pages,
    B: lp.Pages,
    band_columns: lp.Pages,
    k: int,
    panel_count: int,
) -> None:
    """Join column k's parts of the band, and apply its pending updates to the later columns."""
    n, all_L, all_R = A.grid[1], lp.pages(), lp.pages()
    band_columns[k] = bands.concatenate(B[k, 0:panel_count])
    if k + 1 < n:
        all_L[k] = bands.merge_pending(L[k, 0:panel_count])
        all_R[k] = bands.merge_pending(R[k, 0:panel_count])
    for j in range(k + 1, n):
        remaining = A.cols.size - j * A.cols.tile
        C[k + 1, j] = bands.apply_pending(C[k, j], all_L[k], all_R[k], remaining)


@shipped_program("bands.eigvalsh", version=1)
def eigvalsh(A: lp.Tiles, widest: int = DEFAULT_BANDWIDTH) -> Any:
    """Return the ascending eigenvalues of the Hermitian matrix with A's lower triangle."""
    assert A.rows == A.cols
    n, size, tile = A.grid[0], A.cols.size, A.cols.tile
    band = max(1, min(widest, tile // 4))
    C, L, R, B = lp.pages(), lp.pages(), lp.pages(), lp.pages()
    V, Y, parts, pending = lp.pages(), lp.pages(), lp.pages(), lp.pages()
    band_columns = lp.pages()
    for j in range(n):
        C[0, j] = bands.stack_column(A[j:n, j], mirrored=True)
    for k in range(n):
        length = min(tile, size - k * tile)
        panel_count = (length + band - 1) // band
        for s in range(panel_count):
            width = min(band, length - s * band)
            rest = size - k * tile - s * band - width
            V[k, s], Y[k, s], B[k, s] = bands.reflect_hermitian(
                C[k, k], L[k, 0:s], R[k, 0:s], s * band, width, band
            )
            pending[k, s] = bands.multiply_pending(L[k, 0:s], R[k, 0:s], Y[k, s], rest)
            for j in range(k, n):
                parts[k, s, j] = bands.multiply_hermitian_column(C[k, j], Y[k, s])
            L[k, s], R[k, s] = bands.form_hermitian_pair(
                V[k, s], Y[k, s], parts[k, s, k:n], pending[k, s]
            )
        _finish_column(A, C, L, R, B, band_columns, k, panel_count)
    values = lp.pages()
    values[0] = bands.compute_band_eigenvalues(band_columns[0:n])
    return values[0]


@shipped_program("bands.svdvals", version=1)
def svdvals(A: lp.Tiles, widest: int = DEFAULT_BANDWIDTH) -> Any:
    """Return descending singular values, by alternating QR and LQ steps (LAmbdaPACK's BDFAC)."""
    assert A.rows.size >= A.cols.size
    n, size, tile = A.grid[1], A.cols.size, A.cols.tile
    band = max(1, min(widest, tile // 4))
    C, L, R, B = lp.pages(), lp.pages(), lp.pages(), lp.pages()
    U, X, top, Y = lp.pages(), lp.pages(), lp.pages(), lp.pages()
    rows, rows_pending, parts, pending = lp.pages(), lp.pages(), lp.pages(), lp.pages()
    band_columns = lp.pages()
    for j in range(n):
        C[0, j] = bands.stack_column(A[:, j])
    for k in range(n):
        length = min(tile, size - k * tile)
        panel_count = (length + band - 1) // band
        for s in range(panel_count):
            width = min(band, length - s * band)
            offset = s * band + width
            rest = size - k * tile - offset
            below = A.rows.size - k * tile - offset
            U[k, s], X[k, s], top[k, s] = bands.reflect_columns(
                C[k, k], L[k, 0:s], R[k, 0:s], s * band, width, rest + width
            )
            rows_pending[k, s] = bands.multiply_pending(R[k, 0:s], L[k, 0:s], X[k, s], rest)
            for j in range(k, n):
                rows[k, s, j] = bands.multiply_adjoint_column(
                    C[k, j], X[k, s], offset if j == k else 0
                )
            R[k, s], Y[k, s], B[k, s] = bands.reflect_rows(
                U[k, s], top[k, s], rows[k, s, k:n], rows_pending[k, s], band
            )
            pending[k, s] = bands.multiply_pending(L[k, 0:s], R[k, 0:s], Y[k, s], below)
            for j in range(k, n):
                parts[k, s, j] = bands.multiply_column(
                    C[k, j], Y[k, s], below, offset if j == k else 0, size - j * tile
                )
            L[k, s] = bands.form_left_factor(
                U[k, s], R[k, s], Y[k, s], parts[k, s, k:n], pending[k, s]
            )
        _finish_column(A, C, L, R, B, band_columns, k, panel_count)
    values = lp.pages()
    values[0] = bands.compute_band_singular_values(band_columns[0:n])
    return values[0]
