"""The programs behind `lp.linalg`, in the same language that users have."""

from lambdapack.algorithms.bands import eigvalsh, svdvals
from lambdapack.algorithms.cholesky import cholesky
from lambdapack.algorithms.householder import qr
from lambdapack.algorithms.lu import lu, tournament_lu
from lambdapack.algorithms.products import gram, matmul
from lambdapack.algorithms.triangular import cho_solve, solve_triangular

__all__ = [
    "cho_solve",
    "cholesky",
    "eigvalsh",
    "gram",
    "lu",
    "matmul",
    "qr",
    "solve_triangular",
    "svdvals",
    "tournament_lu",
]
