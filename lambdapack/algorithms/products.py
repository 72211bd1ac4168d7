"""Matrix products."""

import math

import lambdapack as lp
from lambdapack.kernels import gemm, hermitian, multiply, syrk, transpose
from lambdapack.kernels.definition import updating_kernel
from lambdapack.kernels.summation import sum_row_products
from lambdapack.kernels.tiles import Tile
from lambdapack.programs import shipped_program


@shipped_program("products.matmul", version=1)
def matmul(A: lp.Tiles, B: lp.Tiles) -> lp.Tiles:
    """Return A B."""
    assert A.cols == B.rows
    C = lp.zeros(A.rows, B.cols)
    for i in range(A.grid[0]):
        for j in range(B.grid[1]):
            for k in range(A.grid[1]):
                if k == 0:
                    C[i, j] = multiply(A[i, k], B[k, j])
                else:
                    C[i, j] = gemm(C[i, j], A[i, k], B[k, j])
    return C


@shipped_program("products.gram", version=1)
def gram(X: lp.Tiles) -> lp.Tiles:
    """Return Xᴴ X, at half the cost of a general product."""
    m, n = X.grid
    G = lp.zeros(X.cols, X.cols)
    for i in range(n):
        for j in range(i):
            for k in range(m):
                G[i, j] = gemm(G[i, j], X[k, i], X[k, j], trans_a="C")
            G[j, i] = transpose(G[i, j], conjugate=True)
        # OpenBLAS fills the upper triangle of a row-major tile about 10% faster.
        for k in range(m):
            G[i, i] = syrk(G[i, i], X[k, i], trans="C", lower=False)
        G[i, i] = hermitian(G[i, i], lower=False)
    return G


@lp.kernel(flops=lambda a, b: math.prod(a), shapes=lambda a, b: a, fresh=True)
def _multiply_elements(a: Tile, b: Tile) -> Tile:
    return a * b


@shipped_program("products.hadamard", version=1)
def multiply_elementwise(A: lp.Tiles, B: lp.Tiles) -> lp.Tiles:
    """Return the elementwise product."""
    assert A.rows == B.rows and A.cols == B.cols
    C = lp.zeros(A.rows, A.cols)
    for i in range(A.grid[0]):
        for j in range(A.grid[1]):
            C[i, j] = _multiply_elements(A[i, j], B[i, j])
    return C


@updating_kernel("d", flops=lambda d, a, b: 2.0 * math.prod(a))
def _add_row_products(d: Tile, a: Tile, b: Tile) -> Tile:
    d[:, 0] += sum_row_products(a, b)
    return d


@shipped_program("products.row_products", version=1)
def add_row_products(A: lp.Tiles, B: lp.Tiles, D: lp.Tiles) -> lp.Tiles:
    """Return the vector D plus each row's sum of elementwise products, in place."""
    assert A.rows == B.rows == D.rows and A.cols == B.cols and D.shape[1] == 1
    for i in range(A.grid[0]):
        for j in range(A.grid[1]):
            D[i, 0] = _add_row_products(D[i, 0], A[i, j], B[i, j])
    return D
