"""Householder QR on a grid of tiles, with a reduction tree in each panel (TSQR, CAQR).

Panel (k, d) is the segment of the diagonal that lies in tile (d, k), so tiles may have any shape.
Each of its `count` tiles is factored alone, and the triangles are merged in pairs. The tree is
numbered as a heap, which suits any count: the leaves are count to 2 count - 1, node p merges 2p and
2p + 1, and 1 is the root. In the other columns, node p passes the upper head on and leaves the
lower one in tile d + p. The one leaf that may be short is the last, and so gets its own rows back.
"""

import lambdapack as lp
from lambdapack.kernels.definition import updating_kernel
from lambdapack.kernels.householder import (
    apply_pair,
    apply_pair_adjoint,
    apply_panel,
    apply_panel_adjoint,
    factor_pair,
    factor_panel,
    finish_triangle,
    take_rows,
    write_block,
)
from lambdapack.kernels.tiles import Tile, namespace
from lambdapack.programs import shipped_program

MAX_SUM_LENGTH = 2**15


@lp.program
def _count_panel_columns(A: lp.Tiles) -> int:
    return (min(A.rows.size, A.cols.size) + A.cols.tile - 1) // A.cols.tile


@lp.program
def _get_diagonal_rows(A: lp.Tiles, k: int) -> tuple[int, int]:
    """Return the range of tile rows in which the diagonal crosses tile column k."""
    stop = min((k + 1) * A.cols.tile, A.rows.size, A.cols.size)
    return k * A.cols.tile // A.rows.tile, (stop - 1) // A.rows.tile + 1


@lp.program
def _locate_panel(A: lp.Tiles, k: int, d: int) -> tuple[int, int, int]:
    """Return the panel's first row and column in tile (d, k), and its width."""
    start = max(k * A.cols.tile, d * A.rows.tile)
    stop = min((k + 1) * A.cols.tile, (d + 1) * A.rows.tile, A.rows.size, A.cols.size)
    return start - d * A.rows.tile, start - k * A.cols.tile, stop - start


@lp.program
def _reflect_column(
    V: lp.Pages, T: lp.Pages, B: lp.Tiles, k: int, d: int, j: int, top: int, left: int
) -> None:
    """Apply the Qᴴ of panel (k, d) to tile column j."""
    count = B.grid[0] - d
    Head, Rest = lp.pages(), lp.pages()
    for i in range(d, B.grid[0]):
        leaf = count + i - d
        B[i, j], Head[leaf] = apply_panel_adjoint(
            V[k, d, leaf], T[k, d, leaf], B[i, j], top if i == d else 0, left
        )
    for p in range(count - 1, 0, -1):
        Head[p], Rest[p] = apply_pair_adjoint(V[k, d, p], T[k, d, p], Head[2 * p], Head[2 * p + 1])
    if count > 1:
        B[d, j] = write_block(B[d, j], Head[1], top, left)
    for i in range(d + 1, B.grid[0]):
        B[i, j] = write_block(B[i, j], Rest[i - d], 0, left)


@lp.program
def factor_qr(A: lp.Tiles, aspect: int = 0) -> tuple[lp.Pages, lp.Pages]:
    """Overwrite the upper triangle of A with R, and return Q as pages V and T.

    `aspect` requires tiles that many times as high as they are wide, since the tree is the slower
    part. It also excludes much taller ones, whose long sums are less accurate than the tree's.
    """
    assert A.rows.tile >= min(A.rows.size, aspect * A.cols.tile)
    assert aspect == 0 or A.rows.tile <= max(MAX_SUM_LENGTH, 4 * aspect * A.cols.tile)
    V, T, Triangle = lp.pages(), lp.pages(), lp.pages()
    columns = _count_panel_columns(A)
    for k in range(columns):
        first, last = _get_diagonal_rows(A, k)
        for d in range(first, last):
            top, left, width = _locate_panel(A, k, d)
            count = A.grid[0] - d
            for i in range(d, A.grid[0]):
                leaf = count + i - d
                V[k, d, leaf], T[k, d, leaf], Triangle[k, d, leaf] = factor_panel(
                    A[i, k], top if i == d else 0, left, width
                )
            for p in range(count - 1, 0, -1):
                V[k, d, p], T[k, d, p], Triangle[k, d, p] = factor_pair(
                    Triangle[k, d, 2 * p], Triangle[k, d, 2 * p + 1]
                )
            A[d, k] = write_block(A[d, k], Triangle[k, d, 1], top, left)
            ends_tile = left + width == min(A.cols.tile, A.cols.size - k * A.cols.tile)
            for j in range(k + 1 if ends_tile else k, A.grid[1]):
                _reflect_column(V, T, A, k, d, j, top, left + width if j == k else 0)
    return V, T


@lp.program
def apply_q_adjoint(A: lp.Tiles, V: lp.Pages, T: lp.Pages, B: lp.Tiles) -> None:
    """B ← Qᴴ B, for the square Q from `factor_qr(A)`."""
    assert A.rows == B.rows
    columns = _count_panel_columns(A)
    for k in range(columns):
        first, last = _get_diagonal_rows(A, k)
        for d in range(first, last):
            top, _, _ = _locate_panel(A, k, d)
            for j in range(B.grid[1]):
                _reflect_column(V, T, B, k, d, j, top, 0)


@lp.program
def apply_q(A: lp.Tiles, V: lp.Pages, T: lp.Pages, B: lp.Tiles, upper: bool = False) -> None:
    """B ← Q B, for the square Q from `factor_qr(A)`. With `upper`, B is upper triangular."""
    assert A.rows == B.rows
    columns = _count_panel_columns(A)
    for k in range(columns - 1, -1, -1):
        first, last = _get_diagonal_rows(A, k)
        for d in range(last - 1, first - 1, -1):
            top, _, width = _locate_panel(A, k, d)
            count = A.grid[0] - d
            for j in range((d * A.rows.tile + top) // B.cols.tile if upper else 0, B.grid[1]):
                Head = lp.pages()
                Head[1] = take_rows(B[d : d + 1, j], top, width)
                for p in range(1, count):
                    Head[2 * p], Head[2 * p + 1] = apply_pair(
                        V[k, d, p], T[k, d, p], Head[p], B[d + p, j]
                    )
                for i in range(d, A.grid[0]):
                    leaf = count + i - d
                    B[i, j] = apply_panel(
                        V[k, d, leaf], T[k, d, leaf], B[i, j], Head[leaf], top if i == d else 0
                    )


@updating_kernel("a", flops=lambda a, _: min(a))
def set_unit_diagonal(a: Tile, diagonal: int) -> Tile:
    """Set the diagonal that starts in row `diagonal` to 1."""
    namespace(a).fill_diagonal(a[max(diagonal, 0) :, max(-diagonal, 0) :], 1)
    return a


@lp.program
def set_identity(Q: lp.Tiles) -> None:
    """Set the diagonal of a zero matrix to 1."""
    for j in range(Q.grid[1]):
        first, last = _get_diagonal_rows(Q, j)
        for i in range(first, last):
            Q[i, j] = set_unit_diagonal(Q[i, j], j * Q.cols.tile - i * Q.rows.tile)


@shipped_program("householder.trapezoid", version=1)
def _extract_trapezoid(A: lp.Tiles) -> lp.Tiles:
    """Return R with as many rows as A."""
    R = lp.zeros_like(A)
    for j in range(A.grid[1]):
        _, last = _get_diagonal_rows(A, j)
        for i in range(last):
            R[i, j] = finish_triangle(A[i, j], j * A.cols.tile - i * A.rows.tile)
    return R


@lp.program
def copy_leading_rows(A: lp.Tiles, B: lp.Tiles, C: lp.Tiles, k: int, j: int) -> None:
    """Fill C[k, j] from the same rows of B. B is tiled like A's rows, and C like A's columns."""
    first, last = _get_diagonal_rows(A, k)
    start = k * A.cols.tile
    count = min(A.cols.tile, A.cols.size - start)
    C[k, j] = take_rows(B[first:last, j], start - first * A.rows.tile, count)


@shipped_program("householder.triangle", version=1)
def extract_r(A: lp.Tiles) -> lp.Tiles:
    """Return the square R that `factor_qr(A)` left in A."""
    assert A.rows.size >= A.cols.size, "a wide matrix needs the complete factorization"
    R = lp.zeros(A.cols, A.cols)
    for j in range(A.grid[1]):
        for k in range(j + 1):
            copy_leading_rows(A, A, R, k, j)
            R[k, j] = finish_triangle(R[k, j], (j - k) * A.cols.tile)
    return R


@shipped_program("householder.qr", version=1)
def qr(A: lp.Tiles, aspect: int = 0) -> tuple[lp.Tiles, lp.Tiles]:
    """Return Q with the shape of a tall or square A, and a square R."""
    V, T = factor_qr(A, aspect)
    R = extract_r(A)
    Q = lp.zeros_like(A)
    set_identity(Q)
    apply_q(A, V, T, Q, upper=True)
    return Q, R


@shipped_program("householder.qr_complete", version=1)
def compute_complete_qr(A: lp.Tiles, aspect: int = 0) -> tuple[lp.Tiles, lp.Tiles]:
    """Return a square Q, and R with the shape of A."""
    V, T = factor_qr(A, aspect)
    R = _extract_trapezoid(A)
    Q = lp.zeros(A.rows, A.rows)
    set_identity(Q)
    apply_q(A, V, T, Q, upper=True)
    return Q, R


@shipped_program("householder.r_factor", version=1)
def r_factor(A: lp.Tiles, aspect: int = 0) -> lp.Tiles:
    """Return the R of `qr`."""
    factor_qr(A, aspect)
    return extract_r(A)


@shipped_program("householder.r_complete", version=1)
def compute_complete_r(A: lp.Tiles, aspect: int = 0) -> lp.Tiles:
    """Return the R of `compute_complete_qr`."""
    factor_qr(A, aspect)
    return _extract_trapezoid(A)
