"""The tuned tile kernels, and the `kernel` decorator."""

from lambdapack.kernels.definition import Kernel, kernel
from lambdapack.kernels.dense import gemm, multiply, potrf, syrk, trsm
from lambdapack.kernels.elementwise import add, copy, hermitian, scale, transpose, zero

__all__ = [
    "Kernel",
    "add",
    "copy",
    "gemm",
    "hermitian",
    "kernel",
    "multiply",
    "potrf",
    "scale",
    "syrk",
    "transpose",
    "trsm",
    "zero",
]
