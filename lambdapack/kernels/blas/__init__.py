"""One thin layer over BLAS and LAPACK, in place on NumPy or CuPy tiles and their sub-blocks."""

from lambdapack.kernels.blas.factors import (
    gemqrt,
    geqrt,
    getrf,
    laswp,
    potrf,
    tpmqrt,
    tpqrt,
    zero_triangle,
)
from lambdapack.kernels.blas.fortran import lapack, reads, writes
from lambdapack.kernels.blas.products import gemm, syrk, trmm
from lambdapack.kernels.blas.recursive import trsm

__all__ = [
    "gemm",
    "gemqrt",
    "geqrt",
    "getrf",
    "lapack",
    "laswp",
    "potrf",
    "reads",
    "syrk",
    "tpmqrt",
    "tpqrt",
    "trmm",
    "trsm",
    "writes",
    "zero_triangle",
]
