"""The k largest eigenvalues or singular values, by block Lanczos with thick restarts.

V is an orthonormal basis. For singular values U is one of A V, and for eigenvalues it is V. With
the projected matrix T = Uᴴ A V, the iteration maintains Aᴴ U = V Tᴴ + W C, where the pending block
W is orthogonal to V, and moves vectors from W to V. The residuals are read from the coupling C, as
in ARPACK. Explicit ones would stagnate at ε ‖A‖, long before the smaller values converge.
"""

import numbers
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from lambdapack.algorithms import matmul, spectra
from lambdapack.kernels.summation import get_double_type
from lambdapack.kernels.threads import blas_threads
from lambdapack.linalg.arrays import fetch_array, fetch_to_host, join_columns, to_view
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.dispatch import fetch_small_inputs
from lambdapack.linalg.orthogonal import compute_qr
from lambdapack.linalg.spectral.convergence import StoppingTest
from lambdapack.plan.rules import choose_slab_tile
from lambdapack.programs import Program
from lambdapack.runtime import MatrixView, describe_input

#: Without `maxiter`, the full decomposition takes over after this many matrix-vector products for
#: each column of the matrix, which cost about as much, but not before this many iterations.
MAX_VECTORS_PER_COLUMN, MIN_ITERATIONS = 3, 200
#: Values that are this many times smaller than the matrix's norm are recomputed at the end.
MAX_DOMINANCE = 100
#: The basis is restarted when it has this many blocks and this many columns.
BASIS_BLOCKS, BASIS_COLUMNS = 10, 240
#: Blocks of up to this many bytes are kept in the calling process, and others on the workers.
MAX_LOCAL_BLOCK_BYTES = 2**24


class LanczosOptions(NamedTuple):
    k: int
    block_size: int
    tol: float | None
    maxiter: int | None
    rng: np.random.Generator


def parse_lanczos_options(
    n: int, k: Any, tol: Any, maxiter: Any, rng: Any
) -> LanczosOptions | None:
    """Validate the arguments for a matrix with `n` values. None means the full decomposition."""
    if k is None:
        if not (tol is None and maxiter is None and rng is None):
            raise TypeError(f"{tol=}, {maxiter=} and {rng=} apply only together with k=")
        return None
    for name, value in ("k", k), ("maxiter", 1 if maxiter is None else maxiter):
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            raise TypeError(f"{name} must be an integer, not {value!r}")
    if not 1 <= k <= n:
        raise ValueError(f"k must be from 1 to {n} for this matrix, not {k}")
    if maxiter is not None and maxiter < 1:
        raise ValueError(f"maxiter must be at least 1, not {maxiter}")
    if tol is not None and not (isinstance(tol, numbers.Real) and 0 < float(tol) < np.inf):
        raise ValueError(f"tol must be a positive number, not {tol!r}")
    tol = None if tol is None else float(tol)
    k, rng = int(k), np.random.default_rng(0 if rng is None else rng)
    block_size = min(_round_up_columns(k + max(4, k // 5)), n // 3)
    if block_size < k + 2:  # The full decomposition is faster.
        return None
    return LanczosOptions(k, block_size, tol, maxiter and int(maxiter), rng)


class BlockLanczos:
    """The iteration on a matrix that is not wide. A Hermitian one must have both triangles."""

    def __init__(
        self, context: RoutineContext, a: MatrixView, options: LanczosOptions, hermitian: bool
    ) -> None:
        (a,) = fetch_small_inputs([a], context.local_byte_limit, is_reread=True)
        self.context, self.a, self.options, self.hermitian = context, a, options, hermitian
        capacity = max(BASIS_BLOCKS * options.block_size, BASIS_COLUMNS)
        # A basis that is restarted must leave enough dimensions for W.
        self._capacity = capacity if capacity + options.block_size <= a.shape[1] else a.shape[1]
        tile = context.options.tile or choose_slab_tile(describe_input(a), context.machine)
        # A pair keeps the block of vectors in one column of tiles.
        self._tile = (tile, tile) if isinstance(tile, int) else tile
        start = self._to_operand(options.rng.standard_normal((a.shape[1], options.block_size)))
        # The caller checks for NaN and overflow in the first product.
        with self._limit_threads(), np.errstate(all="ignore"):
            self._start = self._orthonormalize_block(start, None)
            self.first_product = self._multiply_matrix(self._start)

    def solve(self) -> tuple[Any, np.ndarray, Any] | None:
        """Return U, the descending values and V, or None if the full decomposition is needed.

        Later programs must run on `self.context`.
        """
        # Checkpoints of version 0.1 have the steps of a different iteration at the top level.
        self.context = self.context.fork_steps("lanczos")
        with self._limit_threads():
            return self._run_iterations()

    def _limit_threads(self) -> AbstractContextManager[None]:
        """Use one BLAS thread where idle ones would spin after each short step on the basis."""
        passes_dominate = self._tile is not None and 8 * self._capacity <= self.a.shape[1]
        is_short = self.context.runs_locally(self.a) and self._capacity <= BASIS_COLUMNS
        return blas_threads(1) if passes_dominate or is_short else nullcontext()

    def _run_iterations(self) -> tuple[Any, np.ndarray, Any] | None:
        (k, block_size, tol, maxiter, _), order = self.options, self.a.shape[1]
        u = v = deferred = None
        block = self._start
        projected = coupling = np.zeros((0, 0), get_double_type(self.a.dtype))
        test = StoppingTest(k, block_size, order, self.context.real_dtype, tol)
        maxiter = maxiter or max(MIN_ITERATIONS, MAX_VECTORS_PER_COLUMN * order // block_size)
        for iteration in range(maxiter):
            product = self._multiply_matrix(block) if iteration else self.first_product
            width, v = block.shape[1], join_columns(v, block)
            left = block if self.hermitian else self._orthonormalize_block(product, u)
            u = v if self.hermitian else join_columns(u, left)
            projected = np.pad(projected, (0, width))
            projected[:, -width:] = self._project_block(u, product)
            if not self.hermitian:
                product = self._multiply_matrix(left, adjoint=True)
            pending = self._extend_pending(deferred, product, v)
            pending_count = 0 if pending is None else pending.shape[1]
            coupling = np.pad(coupling, [(0, pending_count - len(coupling)), (0, width)])
            if pending is not None:
                coupling[:, -width:] = self._project_block(pending, product)

            x, values, y = self._decompose_projection(projected)
            result = test.check_convergence(values, coupling @ x, iteration + 1)
            if result.is_converged:
                v = self._combine_columns(v, y @ result.rotation[:, :k])
                u = v if self.hermitian else self._combine_columns(u, x @ result.rotation[:, :k])
                is_dominated = test.norm > MAX_DOMINANCE * np.abs(values[:k]).min()
                values = self._recompute_values(u, v) if is_dominated else values[:k]
                return u, values.astype(self.context.real_dtype), v
            if self._capacity < order and len(values) + block_size > self._capacity:
                kept = max(block_size, self._capacity // 3)
                v, coupling = self._combine_columns(v, y[:, :kept]), coupling @ x[:, :kept]
                u = v if self.hermitian else self._combine_columns(u, x[:, :kept])
                projected = np.diag(values[:kept]).astype(projected.dtype)
            block, deferred, coupling = self._select_block(pending, coupling, result.residuals)
        if self.options.maxiter is None:
            return None
        excess = np.linalg.norm(result.residuals, axis=0)[:k].max()
        raise np.linalg.LinAlgError(
            f"the {k} largest values did not converge in {maxiter} iterations: a residual is "
            f"{excess:.1e} times its limit. Raise maxiter= or tol=, or leave out k="
        )

    def _recompute_values(self, u: Any, v: Any) -> np.ndarray:
        """Return the descending Rayleigh quotients, from one more pass.

        T has errors of ε ‖A‖ from the first products, which all contained the dominant direction.
        """
        quotients = self._project_block(u, self._multiply_matrix(v)).diagonal().real
        return -np.sort(-(quotients if self.hermitian else np.abs(quotients)))

    def _extend_pending(self, deferred: Any, product: Any, v: Any) -> Any:
        """Return W: `deferred`, and what `product` adds to the span of it and V. None if empty."""
        basis = join_columns(v, deferred)
        order, available = basis.shape[0], basis.shape[0] - basis.shape[1]
        if not available:
            return deferred
        if available < product.shape[1]:  # Any vectors that complete the space suffice.
            product = self._to_operand(self.options.rng.standard_normal((order, available)))
        return join_columns(deferred, self._orthonormalize_block(product, basis))

    def _select_block(
        self, pending: Any, coupling: np.ndarray, residuals: np.ndarray
    ) -> tuple[Any, Any, np.ndarray]:
        """Split W into the vectors to multiply next and the others, and return the others' C.

        `residuals` are in W's coordinates and in units of their limits. Directions that only
        converged vectors need are deferred, which makes the later passes narrower.
        """
        count = _round_up_columns(int(np.count_nonzero(np.linalg.norm(residuals, axis=0) > 0.1)))
        if not count or count >= pending.shape[1]:
            return pending, None, coupling[:0]
        parts = np.hsplit(np.linalg.svd(residuals)[0], [count])
        block, deferred = (self._combine_columns(pending, part) for part in parts)
        return block, deferred, parts[1].conj().T @ coupling

    def _project_block(self, basis: Any, block: Any) -> np.ndarray:
        return fetch_to_host(self._run_program(spectra.multiply_adjoint_thin, basis, block))

    def _decompose_projection(self, projected: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the SVD or eigendecomposition of T, of which only the upper blocks are stored."""
        if self.hermitian:
            values, y = np.linalg.eigh(projected, "U")
            return y[:, ::-1], values[::-1], y[:, ::-1]
        x, values, yh = np.linalg.svd(projected)
        return x, values, yh.conj().T

    def _orthonormalize_block(self, block: Any, basis: Any) -> Any:
        """Return orthonormal columns that are orthogonal to `basis`, and with it span `block`."""
        is_normalized = False
        while True:
            if basis is not None:
                block = self._run_program(spectra.remove_projection, block, basis)
            with self.context.override_options(tile=None):
                block, r = compute_qr(self.context, to_view(block))
            block = self._fetch_if_small(block)
            if basis is None or (is_normalized and np.linalg.svdvals(fetch_to_host(r))[-1] > 0.5):
                return block
            if is_normalized:
                # Some columns were in the span of the basis. A perturbation moves them out of it.
                size = float(np.finfo(block.dtype).eps) / block.shape[0] ** 0.5
                seed = int(self.options.rng.integers(99))
                block = self._run_program(spectra.perturb_matrix, block, size, seed)
            is_normalized = True

    def _multiply_matrix(self, vectors: Any, adjoint: bool = False) -> Any:
        program = spectra.multiply_adjoint_thin if adjoint else spectra.multiply_thin
        return self._run_program(program, self.a, vectors, tile=self._tile)

    def _run_program(self, program: Program, *args: Any, tile: Any = None) -> Any:
        return self._fetch_if_small(self.context.run_program(program, *args, tile=tile))

    def _combine_columns(self, basis: Any, weights: np.ndarray) -> Any:
        return self._run_program(matmul, basis, self._to_operand(weights))

    def _to_operand(self, array: np.ndarray) -> Any:
        return self.context.to_input_device(np.ascontiguousarray(array, self.a.dtype))

    def _fetch_if_small(self, array: Any) -> Any:
        block_bytes = array.shape[0] * self.options.block_size * array.dtype.itemsize
        return fetch_array(array) if block_bytes <= MAX_LOCAL_BLOCK_BYTES else array


def _round_up_columns(count: int) -> int:
    """Round `count` up to a multiple of 8. BLAS multiplies by that many columns as fast."""
    return -(-count // 8) * 8
