"""Products of two factors' leading columns, emulated wherever that is accurate and faster."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import cupy

from lambdapack.kernels.blas.cuda.calls import multiply_planes
from lambdapack.kernels.blas.cuda.launch import BLOCK_THREADS, count_parts, get_kernel, round_up
from lambdapack.kernels.blas.ozaki import moduli
from lambdapack.kernels.blas.ozaki.costs import ProductSize, is_profitable
from lambdapack.kernels.blas.ozaki.operand import COSINE_UNIT, SIZE_ALIGNMENT, ResidueOperand
from lambdapack.kernels.tiles import Tile, get_address

type Part = Literal["whole", "lower", "upper"]

#: The height of a block of the result. A triangle wastes half a square of its height in each.
BLOCK_ROWS, TRIANGLE_BLOCK_ROWS = 4096, 1024
#: The rows of each factor in the sample that rules out a costly range check early.
SAMPLE_ROWS = 128
#: Measuring the overlap takes as long as this many moduli.
MEASUREMENT_MODULI = 3
_UNBOUNDED = 2**62


class Contraction:
    """Products left[rows, :k] right[cols, :k]ᵀ, with either factor optionally conjugated.

    From one `update` to the next, k and the first rows never decrease, and the columns up to k do
    not change. Their residues are kept.
    """

    def __init__(
        self,
        left: Tile,
        right: Tile,
        order: str,
        block_bytes: int,
        conjugate_left: bool = False,
        conjugate_right: bool = False,
    ) -> None:
        """`order` is the memory order of the results, and `block_bytes` bounds their workspace.

        With none, every update is left to cuBLAS.
        """
        self._dtype, self._order, self._block_bytes = left.dtype, order, block_bytes
        self._parts = count_parts(left.dtype)
        self.left = ResidueOperand(left, conjugate_left, is_expanded=order == "F")
        self.right = (
            self.left
            if is_same_real_matrix(left, right)
            else ResidueOperand(right, conjugate_right, is_expanded=order == "C")
        )
        self._modulus_count = self._converted_size = 0
        # An inner size at which a check has failed. It is not repeated until that has doubled.
        self._rejected_size = 0

    def update(
        self,
        c: Tile,
        first_row: int,
        first_col: int,
        inner_size: int,
        alpha: complex = -1,
        beta: complex = 1,
        part: Part = "whole",
    ) -> bool:
        """c ← alpha product + beta c, from these rows of each factor. False if c is unchanged.

        A triangle of `c` is taken to be Hermitian.
        """
        if not self._block_bytes:
            return False
        rows, cols = c.shape
        short = min(rows, cols)
        entry_count = (
            rows * cols - (part != "whole") * short * max(0, short - TRIANGLE_BLOCK_ROWS) / 2
        )
        starts = {self.left: first_row}
        starts[self.right] = min(first_col, starts.get(self.right, first_col))
        active_rows = sum(len(operand.matrix) - start for operand, start in starts.items())
        # A factorization converts its earlier columns once for all later updates.
        new_element_count = active_rows * (inner_size - self._converted_size)
        size = ProductSize(c.dtype, entry_count, inner_size, new_element_count)
        if inner_size < 2 * self._rejected_size or not is_profitable(size, self._modulus_count):
            return False
        ranges = slice(first_row, first_row + rows), slice(first_col, first_col + cols)
        count = self._select_modulus_count(starts, ranges, size, part)
        if count is None:
            self._rejected_size = inner_size
            return False
        self._modulus_count, self._converted_size = count, inner_size
        for operand, start in starts.items():
            operand.convert_rows(start, count)
        left, right = (self.left, first_row), (self.right, first_col)
        if self._order == "F":
            c, left, right, part = c.T, right, left, _TRANSPOSED[part]
        self._multiply(c, left, right, inner_size, complex(alpha), complex(beta), part)
        return True

    def _select_modulus_count(
        self,
        starts: dict[ResidueOperand, int],
        ranges: tuple[slice, slice],
        size: ProductSize,
        part: Part,
    ) -> int | None:
        """The range check. It waits for the device, and gives None for cuBLAS to be used."""
        min_cosines = cupy.full(len(starts), COSINE_UNIT, "int32")
        for index, (operand, start) in enumerate(starts.items()):
            operand.measure_rows(start, size.inner_size, min_cosines[index:])
        cosines = min_cosines.get() / COSINE_UNIT
        if cosines.min() < 0:
            return None

        def select(overlap: float, added_cost: int = 0) -> int | None:
            count = moduli.select_modulus_count(overlap, self._dtype)
            # Fewer moduli than before would need every column to be converted again.
            count = count and max(count, self._modulus_count)
            return count if count and is_profitable(size, count + added_cost) else None

        if count := select(moduli.bound_overlap(cosines[0], cosines[-1])):
            return count
        rows, cols = (slice(r.start, r.stop, -(-(r.stop - r.start) // SAMPLE_ROWS)) for r in ranges)
        if not select(self._measure_overlap(rows, cols, "whole"), MEASUREMENT_MODULI):
            return None
        return select(self._measure_overlap(*ranges, part))

    def _measure_overlap(self, rows: slice, cols: slice, part: Part) -> float:
        """The least entry of |left| |right|ᵀ over the rows' norms, from a product in bfloat16."""
        count = moduli.get_count_range(self._dtype)[0]
        left, right = (
            self.left.compute_magnitudes(rows, count),
            self.right.compute_magnitudes(cols, count),
        )
        minima = []
        for block_rows, block_cols in self._split_blocks(len(left), len(right), 1, part):
            factors = left[None, block_rows], right[None, block_cols]
            products = cupy.empty((1, *(factor.shape[1] for factor in factors)), "float32")
            multiply_planes(products, *factors)
            minima.append(products.min())
            del products
        return float(cupy.stack(minima).min())

    def _multiply(
        self,
        c: Tile,
        left: tuple[ResidueOperand, int],
        right: tuple[ResidueOperand, int],
        inner_size: int,
        alpha: complex,
        beta: complex,
        part: Part,
    ) -> None:
        count, parts = self._modulus_count, self._parts
        kernel = get_kernel(
            "residues.cu", "reconstruct_product", c.dtype, moduli.build_macros(count)
        )
        inner = slice(round_up(inner_size * parts, SIZE_ALIGNMENT))
        left_planes, right_planes = (
            x.planes[:, i * x.expansion :, inner] for x, i in (left, right)
        )
        left_scales, right_scales = (x.scales[i:] for x, i in (left, right))
        row_stride = c.strides[0] // c.itemsize * parts
        blocks = list(self._split_blocks(len(c), c.shape[1] * parts, count, part))
        shapes = [[round_up(s.stop - s.start, SIZE_ALIGNMENT) for s in block] for block in blocks]
        buffer = cupy.empty(count * max(height * width for height, width in shapes), "int32")
        for (rows, cols), (height, width) in zip(blocks, shapes):
            products = buffer[: count * height * width].reshape(count, height, width)
            multiply_planes(
                products,
                left_planes[:, rows.start : rows.start + height],
                right_planes[:, cols.start : cols.start + width],
            )
            first_col, col_count = cols.start // parts, cols.stop - cols.start
            diagonal = rows.start - first_col
            arguments = (
                *(products, height * width, width, col_count),
                *(left_scales[rows.start :], right_scales[first_col:]),
                *(alpha.real, alpha.imag, beta.real, beta.imag),
                diagonal if part == "upper" else -_UNBOUNDED,
                diagonal if part == "lower" else _UNBOUNDED,
                *(int(part != "whole"), c[rows.start :, first_col:], row_stride),
            )
            grid = -(-col_count // (2 * BLOCK_THREADS)), rows.stop - rows.start
            kernel(grid, (BLOCK_THREADS,), arguments)

    def _split_blocks(
        self, rows: int, cols: int, plane_count: int, part: Part
    ) -> Iterator[tuple[slice, slice]]:
        """Blocks of real components that cover `part` of the result, each within `block_bytes`."""
        capacity = self._block_bytes // (4 * plane_count)
        top = 0
        while top < rows:
            crosses_diagonal = part != "whole" and top * self._parts < cols
            start = top * self._parts if part == "upper" else 0
            height = TRIANGLE_BLOCK_ROWS if crosses_diagonal else max(BLOCK_ROWS, capacity // cols)
            height = _divide_evenly(rows - top, min(height, capacity // 256, 2**15))
            bottom = min(rows, top + height)
            stop = min(cols, bottom * self._parts) if part == "lower" else cols
            width = _divide_evenly(stop - start, capacity // height)
            for left in range(start, stop, width):
                yield slice(top, bottom), slice(left, min(stop, left + width))
            top = bottom


_TRANSPOSED: dict[Part, Part] = {"whole": "whole", "lower": "upper", "upper": "lower"}


def is_same_real_matrix(a: Tile, b: Tile) -> bool:
    """Whether one set of residues serves both factors."""
    return a.dtype.kind == "f" and (get_address(a), a.shape, a.strides) == (
        get_address(b),
        b.shape,
        b.strides,
    )


def _divide_evenly(length: int, limit: int) -> int:
    """An aligned step of at most about `limit`, which leaves no short remainder."""
    alignment = 256 if limit >= 256 else SIZE_ALIGNMENT
    limit = max(alignment, limit // alignment * alignment)
    return max(alignment, round_up(-(-length // max(1, -(-length // limit))), alignment))
