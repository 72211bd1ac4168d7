"""QR of a tall matrix from its Gram matrix: CholeskyQR, repeated or shifted as needed.

A pass divides the matrix by the Cholesky factor of its Gram matrix. That is backward stable, and
loses orthogonality in proportion to the Gram matrix's condition number. So the last pass is one
whose Gram matrix was measured to be almost perfectly conditioned. If no pass qualifies, the caller
falls back to Householder QR.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from lambdapack.algorithms import cholesky_qr, elementwise, matmul, reductions, solve_triangular
from lambdapack.errors import MemoryLimitError
from lambdapack.kernels.blas.policy import is_accelerated
from lambdapack.kernels.summation import is_single
from lambdapack.kernels.tiles import is_on_gpu, like, to_host
from lambdapack.linalg.arrays import to_view
from lambdapack.linalg.context import RoutineContext
from lambdapack.plan.rules import choose_row_chunk_tile
from lambdapack.runtime import MatrixView
from lambdapack.storage import get_source

#: The maximum condition number of the last Gram matrix, with its diagonal scaled to one.
MAX_LAST_CONDITION = 4
#: Eigenvalues below this many multiples of ε times the largest are noise, and require a shift.
SHIFT_EPSILONS = 16
#: The minimum cost of a pass that is replaced by one over a sample of the rows.
MIN_SAMPLED_FLOPS = 4e9
#: The division relies on a factor's column norms, so a sample's may be wrong by at most this ratio.
MAX_NORM_SPREAD = 2


class ImplicitQR(NamedTuple):
    """Q = w t⁻¹, or w if t is None. The triangle t is well conditioned with its columns scaled."""

    w: Any
    t: Any
    r: Any


class _CholeskyPass(NamedTuple):
    factor: Any
    is_last: bool
    is_shifted: bool


def _is_applicable(context: RoutineContext, a: MatrixView) -> bool:
    """Whether the passes outweigh their overhead and the client's work on the Gram matrices."""
    rows, cols = a.shape
    tile_width = np.ravel(context.options.tile or cols)[-1]
    return rows >= 16 * cols and rows * cols >= 2**16 and cols <= min(2048, tile_width)


def choose_cholesky_qr_tile(context: RoutineContext, a: MatrixView) -> Any:
    """Return the caller's tile, or one that keeps the row chunks of `a` through every pass."""
    if context.options.tile or a.is_local:
        return context.options.tile
    triangle = np.broadcast_to(np.zeros((), a.dtype), (a.shape[1],) * 2)
    job = context.fork_steps(None).describe_job(cholesky_qr.divide_and_compute_gram, a, triangle)
    return choose_row_chunk_tile(job)


def try_cholesky_qr(context: RoutineContext, a: MatrixView, with_q: bool) -> ImplicitQR | None:
    """Return the factors, or None if Householder QR is needed.

    Without `with_q` only R is valid, and no third pass is made, since Householder QR costs less.
    """
    if not _is_applicable(context, a):
        return None
    if get_source(a.array) is None:
        a = context.materialize_input(a)
    # Householder QR needs less memory, since it can also split the columns.
    with suppress(MemoryLimitError):
        run = partial(context.run_program, tile=choose_cholesky_qr_tile(context, a))
        if factors := _factor_from_sample(run, a, with_q):
            return factors
        first_pass = _factor_gram(run(cholesky_qr.compute_gram, a))
        return _run_passes(run, a, first_pass, 2 if with_q else 1, with_q)
    return None


def project_onto_q(
    context: RoutineContext, a: MatrixView, b: MatrixView
) -> tuple[Any, Any, Any] | None:
    """Return R, Qᴴ b and the norms of b − Q Qᴴ b for GPU arrays, or None to use Householder QR.

    On a GPU, Householder panels are memory-bound and these passes are compute-bound.
    """
    if (
        not (is_accelerated(a.array) and is_on_gpu(b.array) and context.on_gpu)
        or context.options.checkpoint
    ):
        return None
    # Long sums in single precision would lose digits that Householder QR keeps.
    if is_single(a.dtype) or not _is_applicable(context, a):
        return None
    # Wᴴ b could overflow or underflow where Qᴴ b does not.
    norms, limit = context.run_to_host(reductions.reduce_column_norms, b), 2.0**256
    is_in_range = (norms == 0) | ((1 / limit < norms) & (norms < limit))
    if not (is_in_range.all() and (factors := try_cholesky_qr(context, a, with_q=True))):
        return None
    run, w = context.run_program, to_view(factors.w)
    products = run(matmul, w.T, MatrixView(b.array.conj(), b.dtype)).conj()
    c = run(solve_triangular, factors.t, products, lower=False, trans="C", finite=False)
    y = run(solve_triangular, factors.t, c, lower=False, finite=False)
    residual = run(elementwise.add_matrices, run(matmul, w, y), b, alpha=-1.0)
    return factors.r, c, run(reductions.reduce_column_norms, residual)


def _factor_from_sample(run: Callable[..., Any], a: MatrixView, with_q: bool) -> ImplicitQR | None:
    """Make two passes, the first over a sample of rows. None if that is slower or inaccurate."""
    rows, cols = a.shape
    # A sample of this size predicts the Gram matrix to within a condition number of about 2.
    stride = rows // max(32 * cols, 4096)
    # Sampling a file would read all of it.
    if stride < 8 or rows * cols**2 < MIN_SAMPLED_FLOPS or get_source(a.array) is not None:
        return None
    # An odd stride is less likely to match a pattern in the data.
    sample = _factor_gram(run(cholesky_qr.compute_gram, a, stride | 1))
    # A poor estimate would also increase the residual, so one more pass must suffice.
    if not sample or sample.is_last or not (factors := _run_passes(run, a, sample, 1, with_q)):
        return None
    norms, estimates = (np.hypot.reduce(abs(to_host(r)), 0) for r in (factors.r, sample.factor))
    ratios = norms / estimates
    return factors if ratios.max() <= MAX_NORM_SPREAD * ratios.min() else None


def _run_passes(
    run: Callable[..., Any],
    a: MatrixView,
    current: _CholeskyPass | None,
    remaining: int,
    with_q: bool,
) -> ImplicitQR | None:
    """Apply the `current` pass and at most `remaining` others. A shifted one needs two after it."""
    q, r = a, None
    while current is not None:
        # Adding zero turns each -0.0 below the diagonal into 0.0.
        r = current.factor if r is None else current.factor @ r + 0
        if current.is_last:
            return ImplicitQR(q, current.factor, r)
        if remaining < (2 if current.is_shifted else 1):
            break
        if with_q:
            q, gram = run(cholesky_qr.divide_and_compute_gram, q, current.factor)
        else:
            gram = run(cholesky_qr.compute_quotient_gram, q, current.factor)
        current, remaining = _factor_gram(gram), remaining - 1
    return None


def _factor_gram(gram: Any) -> _CholeskyPass | None:
    """Return the next pass, or None if squares left the range or a column is zero or not finite."""
    limits = np.finfo(gram.dtype)
    upper = to_host(gram).astype(np.promote_types(gram.dtype, float))
    squares = upper.diagonal().real
    if not np.isfinite(upper).all() or squares.min() < limits.tiny / limits.eps**2:
        return None
    # The factorization and the division are invariant under column scaling, so the test is too.
    norms = np.sqrt(squares)
    values = scipy.linalg.eigvalsh(upper / norms / norms[:, None], lower=False)
    noise = SHIFT_EPSILONS * limits.eps * values[-1]
    is_last, is_shifted = values[-1] <= MAX_LAST_CONDITION * values[0], values[0] < noise
    if is_shifted:
        upper += np.diag((noise - min(values[0], 0)) * squares)
    try:
        factor = scipy.linalg.cholesky(upper, check_finite=False).astype(gram.dtype)
    except np.linalg.LinAlgError:
        return None
    return _CholeskyPass(like(gram, factor), is_last, is_shifted)
