"""The stopping test of block Lanczos, evaluated on the projected matrices."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

#: The default maximum residual, relative to its own value.
DEFAULT_TOLERANCES = {"float32": 1e-5, "float64": 1e-10}
#: The default maximum residual, relative to the gap between its value and the others.
MAX_RESIDUAL_TO_GAP = 1e-3
#: Ritz values that differ by at most this many multiples of ε are one repeated value.
CLUSTER_EPSILONS = 16
#: The number of iterations after which a value just above a large cluster has appeared.
MIN_CLUSTER_ITERATIONS = 3


class ConvergenceResult(NamedTuple):
    is_converged: bool
    #: The block's vectors as combinations of the Ritz vectors.
    rotation: np.ndarray
    #: Their residuals in the coordinates of the pending block, each divided by its limit.
    residuals: np.ndarray


@dataclass
class StoppingTest:
    k: int
    block_size: int
    #: The number of columns of the matrix.
    order: int
    #: The real type of the matrix.
    dtype: np.dtype
    tol: float | None
    #: The largest Ritz value so far, in magnitude.
    norm: float = 0.0

    def check_convergence(
        self, values: np.ndarray, residuals: np.ndarray, iterations: int
    ) -> ConvergenceResult:
        """Test the descending Ritz `values`, whose residuals are the columns of `residuals`."""
        self.norm = max(self.norm, float(np.abs(values).max()))
        widths = CLUSTER_EPSILONS * float(np.finfo(self.dtype).eps) * np.abs(values)
        rotation = _rotate_clusters(values, widths, residuals, self.block_size)
        residuals = residuals @ rotation
        norms = np.linalg.norm(residuals, axis=0)
        limits = self._find_limits(values[: self.block_size], norms)
        is_within_limit = norms <= limits
        if values[self.k - 1] - values[self.block_size - 1] > widths[self.k - 1]:
            is_converged = is_within_limit[: self.k].all()
        else:
            # The whole block lies in a cluster, and any of its vectors may hide a larger value.
            is_explored = iterations >= MIN_CLUSTER_ITERATIONS or len(values) == self.order
            is_converged = is_within_limit.all() and is_explored
        return ConvergenceResult(bool(is_converged), rotation, residuals / limits)

    def _find_limits(self, values: np.ndarray, norms: np.ndarray) -> np.ndarray:
        """Return the residual norm at which each of the block's values has converged."""
        magnitudes, eps = np.abs(values), float(np.finfo(self.dtype).eps)
        if self.tol is not None:
            limits = self.tol * magnitudes
        else:
            # The error of a value is its residual squared over its distance to the values outside
            # the block. The vectors beyond the k-th use the distance of the k-th.
            tol = DEFAULT_TOLERANCES[self.dtype.name]
            gaps = np.maximum(values, values[self.k - 1]) - (values[-1] + norms[-1])
            limits = np.minimum(tol * magnitudes, min(eps / tol, MAX_RESIDUAL_TO_GAP) * gaps)
        # The rounding error of one product limits the accuracy of a value near 0.
        floor = max(eps * self.norm / self.order**0.5, float(np.finfo(float).tiny))
        return np.maximum(limits, np.maximum(eps * magnitudes, floor))


def _rotate_clusters(
    values: np.ndarray, widths: np.ndarray, residuals: np.ndarray, count: int
) -> np.ndarray:
    """Return `count` combinations of Ritz vectors, with minimal residuals for a repeated value.

    Rounding errors keep adding copies of such a value, whose unconverged vectors would otherwise
    mix with the converged ones in every iteration.
    """
    rotation, start = np.eye(len(values), count, dtype=residuals.dtype), 0
    while start < count:
        stop = int(np.count_nonzero(values >= values[start] - widths[start]))
        if stop > start + 1 and len(residuals):
            ascending = np.linalg.svd(residuals[:, start:stop])[2][::-1].conj().T
            rotation[start:stop, start:stop] = ascending[:, : count - start]
        start = stop
    return rotation
