"""Solvers for a square matrix of each structure that `assume_a` names."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import LinAlgError

from lambdapack.algorithms import cho_solve, cholesky, elementwise, reductions, systems
from lambdapack.algorithms.factored import invert_factored
from lambdapack.algorithms.triangular import solve_triangular
from lambdapack.kernels.stacks import require_nonzero_pivots
from lambdapack.kernels.tiles import Tile, is_on_gpu
from lambdapack.linalg.arrays import fetch_array, fetch_to_host, to_view
from lambdapack.linalg.condition import estimate_rcond
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.pivoted import factor_lu, permute_rows
from lambdapack.runtime import MatrixView


@dataclass
class LinearSystem(ABC):
    """The constructor factors `a` where that is needed, and raises LinAlgError if that fails."""

    context: RoutineContext
    a: MatrixView
    lower: bool
    stored_part = "whole"

    def __post_init__(self) -> None:  # noqa: B027
        """Factor `a`."""

    @abstractmethod
    def compute_column_sums(self) -> Any:
        """Return the sum of the magnitudes in each column of `a`."""

    @abstractmethod
    def solve(
        self, b: MatrixView, trans: str = "N", finite: bool = True, is_last: bool = False
    ) -> Any:
        """Return a⁻¹ b, or a⁻ᴴ b if `trans` is "C". With `finite`, overflow is an error."""

    def get_factors(self) -> tuple[MatrixView, np.ndarray]:
        """Return the factors of a general or definite `a`, and the index there of each row."""
        raise NotImplementedError

    def compute_inverse(self) -> Any:
        return self.solve(self.context.run_to_view(elementwise.identity, self.a), is_last=True)

    def solve_vectors(self, b: Tile, adjoint: bool = False) -> Tile:
        """As `solve`, for a local array of a few vectors. The result is on the device of `b`."""
        view = to_view(self.context.to_input_device(b))
        x = self.solve(view, "C" if adjoint else "N", finite=False)
        return fetch_array(x) if is_on_gpu(b) else fetch_to_host(x)

    def compute_residual(self, a: MatrixView, x: Tile, b: Tile, absolute: bool = False) -> Tile:
        """Return b − a x or b − |a| x, for a general or definite matrix `a` in any precision."""
        context, part = self.context, self.stored_part
        vectors = (to_view(context.to_input_device(v.astype(a.dtype))) for v in (x, b))
        residual = context.run_program(systems.compute_residual, a, *vectors, part, absolute)
        return fetch_array(residual) if is_on_gpu(x) else fetch_to_host(residual)

    def estimate_rcond(self) -> float | None:
        """Return the reciprocal condition number, or None if one solve shows it to exceed ε."""
        norm = float(self.compute_column_sums().max())
        return estimate_rcond(self.solve_vectors, norm, self.a.shape[0], self.a.dtype)


class GeneralSystem(LinearSystem):
    def __post_init__(self) -> None:
        # The routines that use this class have already tried the programs on stacks.
        self.factors, diagonal = factor_lu(self.context, self.a, allow_stacks=False)
        require_nonzero_pivots(diagonal)

    def compute_column_sums(self) -> Any:
        return self.context.run_program(reductions.reduce_column_norms, self.a, 1.0)

    def solve(
        self, b: MatrixView, trans: str = "N", finite: bool = True, is_last: bool = False
    ) -> Any:
        return self.factors.solve(b, trans, finite, is_last)

    def get_factors(self) -> tuple[MatrixView, np.ndarray]:
        return self.factors.lu, np.argsort(self.factors.permutation)

    def compute_inverse(self) -> Any:
        lu, rows = self.get_factors()
        permuted = self.context.run_to_view(invert_factored, lu)
        return permute_rows(self.context, permuted.T, rows, is_last=True).T


class DefiniteSystem(LinearSystem):
    def __post_init__(self) -> None:
        self.stored_part = "lower" if self.lower else "upper"
        # The transpose of a Hermitian matrix is its conjugate, whose lower factor is Uᵀ.
        factor = self.context.run_to_view(cholesky, self.a if self.lower else self.a.T)
        self.factor = factor if self.lower else factor.T

    def get_factors(self) -> tuple[MatrixView, np.ndarray]:
        return self.factor, np.arange(self.a.shape[0])

    def compute_column_sums(self) -> Any:
        ones = np.ones((self.a.shape[0], 1))
        return self.compute_residual(self.a, -ones, 0 * ones, absolute=True).real

    def solve(
        self, b: MatrixView, trans: str = "N", finite: bool = True, is_last: bool = False
    ) -> Any:
        arguments = self.factor, b, self.lower, finite
        return self.context.run_program(cho_solve, *arguments, is_last=is_last)


class TriangularSystem(LinearSystem):
    def compute_column_sums(self) -> Any:
        return self.context.run_program(systems.compute_triangle_column_sums, self.a, self.lower)

    def solve(
        self, b: MatrixView, trans: str = "N", finite: bool = True, is_last: bool = False
    ) -> Any:
        arguments = self.a, b, self.lower, trans, False, finite
        return self.context.run_program(solve_triangular, *arguments, is_last=is_last)


class TridiagonalSystem(LinearSystem):
    """Each row of `bands` has the entries left of, on and right of the diagonal."""

    def __post_init__(self) -> None:
        self.bands = self._read_bands()
        if not np.isfinite(self.bands).all():
            raise LinAlgError("the matrix is not finite")

    def _read_bands(self) -> np.ndarray:
        return self.context.run_to_host(systems.gather_tridiagonal, self.a)

    def _get_adjoint_bands(self) -> np.ndarray:
        left, diagonal, right = self.bands.conj().T
        return np.column_stack([np.roll(right, 1), diagonal, np.roll(left, -1)])

    def compute_column_sums(self) -> Any:
        return np.abs(self._get_adjoint_bands()).sum(1, dtype=float)

    def solve(
        self, b: MatrixView, trans: str = "N", finite: bool = True, is_last: bool = False
    ) -> Any:
        context, program = self.context, systems.solve_tridiagonal
        bands = context.to_input_device(self.bands if trans == "N" else self._get_adjoint_bands())
        return context.run_program(program, bands, b, finite, tile=None, is_last=is_last)


class DiagonalSystem(TridiagonalSystem):
    def _read_bands(self) -> np.ndarray:
        diagonal = self.context.run_to_host(reductions.gather_diagonal, self.a)
        return np.pad(diagonal[:, None], [(0, 0), (1, 1)])
