"""The steps of the eigenvalue and singular value decompositions with vectors."""

from typing import Any

import lambdapack as lp
from lambdapack import kernels
from lambdapack.algorithms import elementwise, reductions
from lambdapack.algorithms.cholesky import cholesky
from lambdapack.algorithms.products import matmul
from lambdapack.algorithms.triangular import cho_solve
from lambdapack.kernels import gemm, norms, spectra, syrk
from lambdapack.programs import shipped_program


@shipped_program("spectra.whole_eigvalsh", version=1)
def run_single_tile_eigvalsh(A: lp.Tiles) -> Any:
    assert A.grid[0] == 1 and A.grid[1] == 1
    values = lp.pages()
    values[0] = spectra.eigvalsh(A[0, 0])
    return values[0]


@shipped_program("spectra.whole_eigh", version=1)
def run_single_tile_eigh(A: lp.Tiles) -> tuple[Any, lp.Tiles]:
    assert A.grid[0] == 1 and A.grid[1] == 1
    values = lp.pages()
    values[0], A[0, 0] = spectra.eigh(A[0, 0])
    return values[0], A


@shipped_program("spectra.whole_svdvals", version=1)
def run_single_tile_svdvals(A: lp.Tiles) -> Any:
    assert A.grid[0] == 1 and A.grid[1] == 1
    values = lp.pages()
    values[0] = spectra.svdvals(A[0, 0])
    return values[0]


@shipped_program("spectra.whole_svd", version=1)
def run_single_tile_svd(A: lp.Tiles) -> tuple[lp.Tiles, Any, lp.Tiles]:
    assert A.grid[0] == 1 and A.grid[1] == 1
    U, values, V = lp.zeros_like(A), lp.pages(), lp.zeros(A.cols, A.cols)
    U[0, 0], values[0], V[0, 0] = spectra.svd(A[0, 0])
    return U, values[0], V


@shipped_program("spectra.triangle_max_abs", version=1)
def compute_triangle_max_abs(A: lp.Tiles, lower: bool) -> Any:
    T = elementwise.extract_triangle(A, lower)
    return reductions.reduce_entrywise_norm(T, reductions.INFINITY)


@shipped_program("spectra.scaled_hermitian", version=1)
def make_scaled_hermitian(A: lp.Tiles, lower: bool, exponent: int) -> lp.Tiles:
    """Return the Hermitian matrix with this triangle of A, times a power of two."""
    H = elementwise.mirror_triangle(A, lower)
    if exponent != 0:
        elementwise.ldexp(H, exponent)
    return H


@shipped_program("spectra.perturb", version=1)
def perturb_matrix(A: lp.Tiles, size: float, seed: int, alpha: float = 1.0) -> lp.Tiles:
    """Return alpha A plus normal noise with deviation `size`, in place."""
    for i in range(A.grid[0]):
        for j in range(A.grid[1]):
            A[i, j] = spectra.add_noise(A[i, j], alpha, size, seed, i, j)
    return A


@shipped_program("spectra.times_adjoint", version=1)
def multiply_by_adjoint(A: lp.Tiles, B: lp.Tiles) -> lp.Tiles:
    """Return A Bᴴ."""
    Bh = elementwise.transpose(B, True)
    return matmul(A, Bh)


@shipped_program("spectra.hermitian_product", version=1)
def compute_hermitian_product(A: lp.Tiles, B: lp.Tiles, alpha: float = 1.0) -> lp.Tiles:
    """Return alpha Aᴴ B, which must be Hermitian, by mirroring its lower triangle."""
    assert A.rows == B.rows and A.cols == B.cols
    P = lp.zeros(A.cols, A.cols)
    for i in range(A.grid[1]):
        for j in range(i + 1):
            for k in range(A.grid[0]):
                P[i, j] = gemm(P[i, j], A[k, i], B[k, j], alpha=alpha, trans_a="C")
    return elementwise.mirror_triangle(P, True)


@shipped_program("spectra.thin_product", version=1)
def multiply_thin(A: lp.Tiles, X: lp.Tiles) -> lp.Tiles:
    """Return A X for an X of few columns. Each tile of A is read once, on its worker."""
    assert A.cols == X.rows and X.grid[1] == 1
    Y, parts = lp.zeros(A.rows, X.cols), lp.pages()
    for i in range(A.grid[0]):
        for j in range(A.grid[1]):
            parts[i, j] = spectra.multiply_thin(A[i, j], X[j, 0], False)
        Y[i, 0] = kernels.add(parts[i, 0 : A.grid[1]])
    return Y


@shipped_program("spectra.thin_adjoint_product", version=1)
def multiply_adjoint_thin(A: lp.Tiles, X: lp.Tiles) -> lp.Tiles:
    """Return Aᴴ X for an X of few columns. Each tile of A is read once, on its worker."""
    assert A.rows == X.rows and X.grid[1] == 1
    Y, parts = lp.zeros(A.cols, X.cols), lp.pages()
    for j in range(A.grid[1]):
        for i in range(A.grid[0]):
            parts[i, j] = spectra.multiply_thin(A[i, j], X[i, 0], True)
        Y[j, 0] = kernels.add(parts[0 : A.grid[0], j])
    return Y


@shipped_program("spectra.subtract_product", version=1)
def subtract_product(C: lp.Tiles, A: lp.Tiles, B: lp.Tiles) -> lp.Tiles:
    """Return C − A B, in place."""
    assert C.rows == A.rows and A.cols == B.rows and B.cols == C.cols
    for i in range(C.grid[0]):
        for j in range(C.grid[1]):
            for k in range(A.grid[1]):
                C[i, j] = gemm(C[i, j], A[i, k], B[k, j], alpha=-1)
    return C


@shipped_program("spectra.project_out", version=1)
def remove_projection(W: lp.Tiles, Q: lp.Tiles) -> lp.Tiles:
    """Return W − Q Qᴴ W, in place."""
    H = multiply_adjoint_thin(Q, W)
    return subtract_product(W, Q, H)


@shipped_program("spectra.starting_iterate", version=1)
def make_initial_iterate(
    A: lp.Tiles, alpha: float, noise: float, seed: int, hermitian: bool
) -> lp.Tiles:
    """Return alpha A plus noise, in place."""
    perturb_matrix(A, noise, seed, alpha)
    if hermitian:
        elementwise.mirror_triangle(A, True)
    return A


@shipped_program("spectra.halley_step", version=1)
def run_halley_step(
    X: lp.Tiles, P: lp.Tiles, c: float, keep: float, add: float, hermitian: bool
) -> tuple[lp.Tiles, lp.Tiles, Any]:
    """Return Y = keep X + add Z⁻¹ X, Z⁻¹ P and Y's column norms, for Z = I + c X Xᴴ."""
    assert X.rows == X.cols == P.rows
    n, Z = X.grid[0], lp.zeros_like(X)
    for i in range(n):
        for k in range(n):
            Z[i, i] = syrk(Z[i, i], X[i, k], alpha=c)
            for j in range(i):
                Z[i, j] = gemm(Z[i, j], X[i, k], X[j, k], alpha=c, trans_b="C")
    elementwise.shift_diagonal(Z, 1.0)
    L = cholesky(Z)
    Y = elementwise.copy_matrix(X)
    cho_solve(L, Y, True, False)
    elementwise.add_matrices(Y, X, add, keep)
    if hermitian:
        Yh = elementwise.transpose(Y, True)
        elementwise.add_matrices(Y, Yh, 0.5, 0.5)
    cho_solve(L, P, True, False)
    return Y, P, reductions.reduce_column_norms(Y)


@shipped_program("spectra.pseudo_inverse", version=1)
def form_pseudo_inverse(U: lp.Tiles, D: lp.Tiles, Vh: lp.Tiles) -> lp.Tiles:
    """Return V diag(D) Uᴴ."""
    elementwise.scale_rows(Vh, D)
    V = elementwise.transpose(Vh, True)
    return multiply_by_adjoint(V, U)


@shipped_program("spectra.project", version=1)
def apply_spectral_projector(S: lp.Tiles, W: lp.Tiles, side: float) -> lp.Tiles:
    """Return (I + side S) W: twice the part of W on which the sign matrix S acts as `side`."""
    Y = matmul(S, W)
    return elementwise.add_matrices(Y, W, side, 1.0)


@shipped_program("spectra.compress", version=1)
def compute_rayleigh_quotient(A: lp.Tiles, Q: lp.Tiles) -> lp.Tiles:
    """Return Qᴴ A Q, for a Hermitian A."""
    Y = matmul(A, Q)
    return compute_hermitian_product(Q, Y)


@lp.program
def compute_sign_factors(V: lp.Tiles) -> lp.Pages:
    """Return the factors that make each column's leading entry positive, by tile column."""
    m, n = V.grid
    maxima, column_maxima, entries, factors = lp.pages(), lp.pages(), lp.pages(), lp.pages()
    for j in range(n):
        for i in range(m):
            maxima[i, j] = norms.compute_column_norms(V[i, j], reductions.INFINITY)
        column_maxima[j] = spectra.merge_maxima(maxima[0:m, j])
        for i in range(m):
            entries[i, j] = spectra.find_leading_entries(V[i, j], column_maxima[j])
        factors[j] = spectra.compute_phases(entries[0:m, j])
    return factors


@lp.program
def scale_columns(V: lp.Tiles, factors: lp.Pages) -> lp.Tiles:
    for j in range(V.grid[1]):
        for i in range(V.grid[0]):
            V[i, j] = spectra.scale_columns(V[i, j], factors[j])
    return V


@shipped_program("spectra.fix_signs", version=1)
def normalize_signs(V: lp.Tiles) -> lp.Tiles:
    """Return V with the leading entry of each column real and positive."""
    factors = compute_sign_factors(V)
    return scale_columns(V, factors)


@shipped_program("spectra.fix_paired_signs", version=1)
def normalize_paired_signs(V: lp.Tiles, U: lp.Tiles) -> tuple[lp.Tiles, lp.Tiles]:
    """Return Vᴴ with V's signs fixed, and U with the same factors."""
    assert U.cols == V.cols
    factors = compute_sign_factors(V)
    scale_columns(V, factors)
    scale_columns(U, factors)
    Vh = elementwise.transpose(V, True)
    return Vh, U
