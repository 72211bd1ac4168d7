"""Programs that access each element once."""

import lambdapack as lp
from lambdapack import kernels
from lambdapack.kernels import masks
from lambdapack.programs import shipped_program


@shipped_program("elementwise.copy", version=1)
def copy_matrix(A: lp.Tiles) -> lp.Tiles:
    """Return a copy of A that is stored where programs run."""
    C = lp.zeros_like(A)
    for i in range(A.grid[0]):
        for j in range(A.grid[1]):
            C[i, j] = kernels.copy(A[i, j])
    return C


@shipped_program("elementwise.ldexp", version=1)
def ldexp(A: lp.Tiles, exponent: int) -> lp.Tiles:
    """Return A times 2 ** exponent, in place. It is exact within the normal range."""
    for i in range(A.grid[0]):
        for j in range(A.grid[1]):
            A[i, j] = masks.ldexp(A[i, j], exponent)
    return A


@shipped_program("elementwise.add", version=1)
def add_matrices(A: lp.Tiles, B: lp.Tiles, alpha: float = 1.0, beta: float = 1.0) -> lp.Tiles:
    """Return alpha A + beta B, in place of A."""
    assert A.rows == B.rows and A.cols == B.cols
    for i in range(A.grid[0]):
        for j in range(A.grid[1]):
            A[i, j] = masks.axpby(A[i, j], B[i, j], alpha, beta)
    return A


@shipped_program("elementwise.shift", version=1)
def shift_diagonal(A: lp.Tiles, alpha: float) -> lp.Tiles:
    """Return A + alpha I, in place."""
    assert A.rows == A.cols
    for k in range(A.grid[0]):
        A[k, k] = masks.add_to_diagonal(A[k, k], alpha)
    return A


@shipped_program("elementwise.identity", version=1)
def identity(A: lp.Tiles) -> lp.Tiles:
    """Return the identity with as many rows as A, of which only the shape and type matter."""
    Z = lp.zeros(A.rows, A.rows, dtype=A.dtype)
    return shift_diagonal(Z, 1.0)


@shipped_program("elementwise.scale_rows", version=1)
def scale_rows(A: lp.Tiles, D: lp.Tiles, divide: bool = False) -> lp.Tiles:
    """Return diag(D) A or diag(D)⁻¹ A for a vector D, in place."""
    assert A.rows == D.rows and D.shape[1] == 1
    for i in range(A.grid[0]):
        for j in range(A.grid[1]):
            A[i, j] = masks.scale_along_axis(A[i, j], D[i, 0], axis=0, divide=divide)
    return A


@shipped_program("elementwise.transpose", version=1)
def transpose(A: lp.Tiles, conjugate: bool = False) -> lp.Tiles:
    """Return Aᵀ, or Aᴴ."""
    T = lp.zeros(A.cols, A.rows, dtype=A.dtype)
    for i in range(A.grid[0]):
        for j in range(A.grid[1]):
            T[j, i] = kernels.transpose(A[i, j], conjugate=conjugate)
    return T


@shipped_program("elementwise.triangle", version=1)
def extract_triangle(A: lp.Tiles, lower: bool, unit_diagonal: bool = False) -> lp.Tiles:
    """Return one triangle of a matrix of any shape, and zeros."""
    T = lp.zeros_like(A)
    height, width = A.rows.tile, A.cols.tile
    for i in range(A.grid[0]):
        for j in range(A.grid[1]):
            diagonal = i * height - j * width
            if (diagonal > -height) if lower else (diagonal < width):
                T[i, j] = masks.keep_triangle(
                    A[i, j], diagonal, lower=lower, unit_diagonal=unit_diagonal
                )
    return T


@shipped_program("elementwise.symmetrize", version=1)
def mirror_triangle(A: lp.Tiles, lower: bool, conjugate: bool = True) -> lp.Tiles:
    """Return the Hermitian or symmetric matrix that has this triangle of A, in place."""
    assert A.rows == A.cols
    for i in range(A.grid[0]):
        A[i, i] = masks.mirror_triangle(A[i, i], lower=lower, conjugate=conjugate)
        for j in range(i):
            if lower:
                A[j, i] = kernels.transpose(A[i, j], conjugate=conjugate)
            else:
                A[i, j] = kernels.transpose(A[j, i], conjugate=conjugate)
    return A


@shipped_program("elementwise.take_rows", version=1)
def take_rows(A: lp.Tiles, R: lp.Tiles) -> lp.Tiles:
    """Return A[R], for a vector R of row indices. A call holds at most two matrix tiles."""
    assert R.shape[1] == 1
    T = lp.zeros(R.rows, A.cols, dtype=A.dtype)
    for j in range(A.grid[1]):
        for i in range(R.grid[0]):
            for k in range(A.grid[0]):
                T[i, j] = masks.gather_rows(T[i, j], A[k, j], R[i, 0], k * A.rows.tile)
    return T
