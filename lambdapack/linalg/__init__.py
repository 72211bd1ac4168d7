"""Routines with NumPy's and SciPy's names and conventions."""

from numpy.linalg import LinAlgError

from lambdapack.linalg.inlined import (
    cho_factor,
    cho_solve,
    cholesky,
    gram,
    matmul,
    qr,
    solve_triangular,
)
from lambdapack.linalg.least_squares import lstsq
from lambdapack.linalg.norms import norm
from lambdapack.linalg.pivoted import det, lu, lu_factor, lu_solve, slogdet
from lambdapack.linalg.rank import cond, matrix_rank, pinv
from lambdapack.linalg.solvers import inv, solve
from lambdapack.linalg.spectral.hermitian import eigh, eigvalsh
from lambdapack.linalg.spectral.singular import polar, svd, svdvals
from lambdapack.linalg.subscripts import einsum

__all__ = [
    "LinAlgError",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "cond",
    "det",
    "eigh",
    "eigvalsh",
    "einsum",
    "gram",
    "inv",
    "lstsq",
    "lu",
    "lu_factor",
    "lu_solve",
    "matmul",
    "matrix_rank",
    "norm",
    "pinv",
    "polar",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
]
