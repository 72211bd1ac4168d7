"""LAPACK's factorizations on a GPU, with the functions of `blas.host`."""

from lambdapack.kernels.blas.cuda.copies import laswp, zero_triangle
from lambdapack.kernels.blas.cuda_factors.cholesky import potrf
from lambdapack.kernels.blas.cuda_factors.lu import getrf
from lambdapack.kernels.blas.cuda_factors.qr import QR_BLOCK, gemqrt, geqrt, tpmqrt, tpqrt

__all__ = [
    "QR_BLOCK",
    "gemqrt",
    "geqrt",
    "getrf",
    "laswp",
    "potrf",
    "tpmqrt",
    "tpqrt",
    "zero_triangle",
]
