"""The polar factor by dynamically weighted Halley steps, and eigenvectors by spectral splitting.

The method is Nakatsukasa and Higham's QDWH, whose first steps need a pivoted QR factorization.
Here the steps are shorter, so all are stable with a Cholesky factor, at the same total cost.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lambdapack.algorithms import elementwise, matmul, reductions, spectra
from lambdapack.linalg.arrays import fetch_to_host, join_columns, to_view
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.orthogonal import compute_qr
from lambdapack.linalg.spectral.selection import fits_one_lapack_call, should_call_lapack

#: The smallest singular value that a step targets, so that it factors a matrix of condition < 100.
MIN_LOWER_BOUND = 0.05
#: A singular value of ε / n² needs 25 steps.
MAX_HALLEY_STEPS = 60
#: With `tile=`, LAPACK solves a subproblem of at most this many tiles a side and this fraction of
#: the order.
MAX_LEAF_TILES, MAX_LEAF_FRACTION = 4, 0.7


class HalleyStep(NamedTuple):
    """x ↦ x (a + b x²) / (1 + c x²)."""

    a: float
    b: float
    c: float

    def __call__(self, x: float) -> float:
        return min(1.0, x * (self.a + self.b * x * x) / (1 + self.c * x * x))


def _find_optimal_step(lower_bound: float) -> HalleyStep:
    """Return the step that maps [lower_bound, 1] closest to 1."""
    square = lower_bound * lower_bound
    d = (4 * (1 - square) / square**2) ** (1 / 3)
    root = math.sqrt(1 + d)
    a = root + math.sqrt(2 - d + 2 * (2 - square) / (square * root))
    b = (a - 1) ** 2 / 4
    return HalleyStep(a, b, a + b - 1)


def compute_polar_factor(
    context: RoutineContext, a: Any, hermitian: bool = False, seed: int = 0
) -> Any:
    """Return the unitary U with a = U H. For a Hermitian matrix this is its matrix sign."""
    n, eps, run = a.shape[0], float(np.finfo(a.dtype).eps), context.run_program
    if not (norm := _compute_norm(context, a)):
        return run(elementwise.identity, a)
    # A perturbation at the level of rounding makes a singular matrix converge.
    x = run(spectra.make_initial_iterate, a, 1 / norm, eps / (2 * n), seed, hermitian)
    probe = np.random.default_rng(seed).standard_normal((n, 1)).astype(a.dtype)
    del a  # The caller may hold no other reference.
    # Lower bounds on the singular values of x.
    assumed, proven = MIN_LOWER_BOUND, 0.0
    for _ in range(MAX_HALLEY_STEPS):
        step = _find_optimal_step(assumed)
        scalars = (step.c, step.b / step.c, step.a - step.b / step.c, hermitian)
        x, solution, norms = run(
            spectra.run_halley_step, x, context.to_input_device(probe), *scalars
        )
        # No singular value exceeds 1, so n minus the sum of their squares bounds all of them.
        deficit = float(np.sum(1 - fetch_to_host(norms) ** 2)) + 4 * n * eps
        proven = max(step(proven) if assumed <= proven else 0.0, math.sqrt(max(0.0, 1 - deficit)))
        if 1 - proven <= 4 * eps:
            return x
        # The iterates share singular vectors, so the probe converges to that of the smallest value.
        solution = fetch_to_host(solution)
        rayleigh = float(np.vdot(solution, probe).real / np.vdot(solution, solution).real)
        smallest = math.sqrt(max(0.0, rayleigh - 1) / step.c)
        probe = solution / np.linalg.norm(solution)
        estimate = step(assumed) if smallest >= assumed else 0.7 * step(smallest)
        assumed = proven if proven > 0.5 else max(MIN_LOWER_BOUND, estimate)
    raise np.linalg.LinAlgError(f"the polar iteration did not converge in {MAX_HALLEY_STEPS} steps")


def compute_eigenpairs(context: RoutineContext, a: Any) -> tuple[np.ndarray, Any]:
    """Return the ascending eigenvalues and their vectors. Splitting reads both triangles."""
    if should_call_lapack(context, to_view(a), "eigh"):
        return _run_eigh(context, a)
    tolerance = 2 * float(np.finfo(a.dtype).eps) * _compute_norm(context, a)
    values, vectors = _SpectrumSplitter(context, a.shape[0], tolerance).solve(a)
    # Adjacent values of different subproblems can be out of order only by rounding errors.
    return np.sort(values).astype(np.finfo(a.dtype).dtype), vectors


def _run_eigh(context: RoutineContext, a: Any) -> tuple[np.ndarray, Any]:
    values, vectors = context.run_program(spectra.run_single_tile_eigh, a, tile=a.shape[0])
    return fetch_to_host(values), vectors


def _compute_norm(context: RoutineContext, a: Any) -> float:
    return float(context.run_to_host(reductions.reduce_entrywise_norm, a)[0])


@dataclass
class _SpectrumSplitter:
    context: RoutineContext
    order: int
    #: A subproblem that is this close to a multiple of the identity is treated as one.
    tolerance: float
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def solve(self, a: Any) -> tuple[np.ndarray, Any]:
        run, n = self.context.run_program, a.shape[0]
        if self._is_leaf(a):
            leaf_values, leaf_vectors = _run_eigh(self.context, a)
            return leaf_values.astype(float), leaf_vectors
        # After centering, a tight cluster is split at its own scale.
        center = float(self._get_diagonal(a).mean(dtype=float).astype(np.finfo(a.dtype).dtype))
        a = run(elementwise.shift_diagonal, a, -center)
        diagonal, spread = self._get_diagonal(a), _compute_norm(self.context, a)
        if spread <= self.tolerance:
            return center + diagonal.astype(float), run(elementwise.identity, a)
        # There are eigenvalues at least spread / n to each side of their mean, and none at a
        # random point between.
        shift = diagonal.mean(dtype=float) + self.rng.uniform(0.25, 0.75) * spread / n
        values, vectors = [], []
        bases = self._compute_bases(a, shift)
        while bases:
            basis = bases.pop(0)
            part_values, part_vectors = self.solve(run(spectra.compute_rayleigh_quotient, a, basis))
            values.append(center + part_values)
            vectors.append(run(matmul, basis, part_vectors))
            del basis, part_vectors
        return np.concatenate(values), join_columns(*vectors)

    def _compute_bases(self, a: Any, shift: float) -> list[Any]:
        """Return orthonormal bases of the eigenspaces below `shift` and above it."""
        context, run, n = self.context, self.context.run_program, a.shape[0]
        seed = self._draw_seed()
        sign = compute_polar_factor(context, run(elementwise.shift_diagonal, a, -shift), True, seed)
        count_above = round((n + self._get_diagonal(sign).sum(dtype=float)) / 2)
        bases = []
        for side, count in (-1.0, n - count_above), (1.0, count_above):
            if count:
                basis = run(spectra.perturb_matrix, sign[:, :count], 1.0, self._draw_seed())
                # A random start loses a few digits, which the second projection restores.
                for _ in range(2):
                    basis = run(spectra.apply_spectral_projector, sign, basis, side)
                    basis = compute_qr(context, to_view(basis))[0]
                bases.append(basis)
        return bases

    def _is_leaf(self, a: Any) -> bool:
        context, view, n = self.context, to_view(a), a.shape[0]
        if n == 1 or should_call_lapack(context, view, "eigh"):
            return True
        max_order = min(MAX_LEAF_TILES * (context.tile_size or 0), MAX_LEAF_FRACTION * self.order)
        return n <= max_order and fits_one_lapack_call(context, view, "eigh")

    def _get_diagonal(self, a: Any) -> np.ndarray:
        return self.context.run_to_host(reductions.gather_diagonal, a).real

    def _draw_seed(self) -> int:
        return int(self.rng.integers(2**31))
