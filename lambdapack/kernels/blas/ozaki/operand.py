"""One factor of an emulated product, with the residues of the columns converted so far."""

from __future__ import annotations

from typing import Any

import cupy

from lambdapack.kernels.blas.cuda.copies import RowMoves, move_rows
from lambdapack.kernels.blas.cuda.launch import (
    count_parts,
    get_kernel,
    get_real_strides,
    launch_flat,
    round_up,
)
from lambdapack.kernels.blas.cuda.sums import compute_partial_sums
from lambdapack.kernels.blas.ozaki.moduli import build_macros
from lambdapack.kernels.tiles import Tile

#: cuBLAS's tensor core kernels need sizes that are a multiple of this.
SIZE_ALIGNMENT = 16
#: `accumulate_row_sums` scales a cosine by this.
COSINE_UNIT = 2**30

_ROW_ALIGNMENT = 128
_THREAD_COLUMNS = 8


class ResidueOperand:
    """A matrix whose columns are the product's inner dimension.

    A factorization finishes those columns from left to right, and needs ever fewer of the rows. So
    `start` never decreases from one call to the next, and nor does `column_count`. A column is
    converted once, unless its row's norm passes a power of two and so changes the row's scale.
    """

    def __init__(self, matrix: Tile, is_conjugated: bool, is_expanded: bool) -> None:
        self.matrix, self.is_conjugated = matrix, is_conjugated
        self._parts = count_parts(matrix.dtype)
        #: The rows of a plane for each row of the matrix. See `residues.cu`.
        self.expansion = self._parts if is_expanded else 1
        #: Each row's sum of magnitudes and sum of squares.
        self._sums = cupy.zeros((len(matrix), 2), "float64")
        self.scales = cupy.zeros(len(matrix), "float64")
        #: The residues, by modulus, row and column.
        self.planes: Tile = None
        self._measured_columns = self._converted_columns = 0

    def measure_rows(self, start: int, column_count: int, min_cosine: Tile) -> None:
        """Extend the sums of the rows from `start`, and lower the int32 `min_cosine` by them."""
        partials = compute_partial_sums(self.matrix[start:, self._measured_columns : column_count])
        _, lane_count, rows = partials.shape
        kernel = get_kernel("row_sums.cu", "accumulate_row_sums", self.matrix.dtype)
        length = column_count * self._parts
        launch_flat(
            kernel, rows, partials, rows, lane_count, length, self._sums[start:], min_cosine
        )
        self._measured_columns = column_count

    def convert_rows(self, start: int, modulus_count: int) -> None:
        """Bring the residues of the rows from `start` up to the measured columns."""
        if self.planes is None or len(self.planes) != modulus_count:
            self.release_planes()
            rows, cols = self.matrix.shape
            shape = (
                rows * self.expansion + SIZE_ALIGNMENT,
                round_up(cols * self._parts, _ROW_ALIGNMENT),
            )
            self.planes = cupy.empty((modulus_count, *shape), "int8")
        matrix, scales = self.matrix[start:, : self._measured_columns], self.scales[start:]
        starts, converted = cupy.empty(len(matrix), "int32"), self._converted_columns * self._parts
        select = get_kernel(
            "residues.cu", "select_scales", matrix.dtype, build_macros(modulus_count)
        )
        launch_flat(select, len(matrix), self._sums[start:], len(matrix), converted, scales, starts)
        planes = self.planes[:, start * self.expansion :]
        arguments = scales, starts, planes, *planes.strides[:2]
        rows = len(matrix) * self.expansion
        self._launch("convert_to_residues", modulus_count, matrix, rows, arguments)
        self._converted_columns = self._measured_columns

    def compute_magnitudes(self, rows: slice, modulus_count: int) -> Tile:
        """These rows' magnitudes over their norms, as bfloat16 in a padded uint16 array."""
        matrix, sums = self.matrix[rows, : self._measured_columns], self._sums[rows]
        shape = len(matrix) * self.expansion, matrix.shape[1] * self._parts
        magnitudes = cupy.empty([round_up(size, SIZE_ALIGNMENT) for size in shape], "uint16")
        arguments = len(magnitudes), sums, sums.strides[0] // sums.itemsize, magnitudes
        self._launch("convert_to_magnitudes", modulus_count, matrix, len(magnitudes), arguments)
        return magnitudes

    def move_rows(self, start: int, moves: RowMoves) -> None:
        """Follow a permutation of the rows from `start`. They are converted again, which is faster
        than moving their residues."""
        move_rows(self._sums[start:], moves)
        self.scales[start:][moves.targets] *= moves.sources == moves.targets

    def release_planes(self) -> None:
        self.planes, self._converted_columns = None, 0

    def _launch(
        self,
        name: str,
        modulus_count: int,
        matrix: Tile,
        row_count: int,
        arguments: tuple[Any, ...],
    ) -> None:
        """Queue a conversion kernel on threads for `row_count` rows."""
        strides, cols = get_real_strides(matrix), matrix.shape[1] * self._parts
        padded = round_up(cols, SIZE_ALIGNMENT)
        # In either memory order, a warp reads and writes whole 32-byte sectors.
        block = (32, 8) if strides[1] < strides[0] else (8, 32)
        grid = -(-padded // (block[0] * _THREAD_COLUMNS)) * -(-row_count // block[1])
        flags = int(self.expansion > 1), int(self.is_conjugated)
        sizes = len(matrix) * self.expansion, cols, padded
        kernel = get_kernel("residues.cu", name, matrix.dtype, build_macros(modulus_count))
        kernel((grid,), block, (matrix, *strides, *flags, *sizes, *arguments))
