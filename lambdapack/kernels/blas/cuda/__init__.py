"""A GPU's BLAS calls, and the CUDA kernels for copies and sums. None waits for the device."""

from lambdapack.kernels.blas.cuda.batches import split_long_syrk
from lambdapack.kernels.blas.cuda.calls import bind_call
from lambdapack.kernels.blas.cuda.copies import mirror_triangle
from lambdapack.kernels.blas.cuda.sums import compute_row_norms

__all__ = ["bind_call", "compute_row_norms", "mirror_triangle", "split_long_syrk"]
