"""Predicts whether an emulated product is faster than cuBLAS's, and sizes it to the workspace."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lambdapack.kernels.blas.cuda.launch import count_parts
from lambdapack.kernels.blas.cuda.rates import get_device_rates
from lambdapack.kernels.blas.layout import get_layout
from lambdapack.kernels.blas.ozaki.moduli import MAX_INNER_SIZE, get_count_range
from lambdapack.kernels.blas.policy import get_policy
from lambdapack.kernels.device import get_free_bytes
from lambdapack.kernels.tiles import Tile

#: The time of a product's dozen launches, and of its wait for the range check.
LAUNCH_SECONDS = 250e-6
#: No GPU's cuBLAS takes longer than `LAUNCH_SECONDS` for fewer flops, so its rates are not needed.
MIN_FLOPS = 1e8
#: The int32 products of one block of the result take at most this many bytes, and this fraction of
#: the workspace. A larger block is no faster.
MAX_BLOCK_BYTES, BLOCK_FRACTION = 2**30, 1 / 8
#: A block of residues has a multiple of this many columns.
INNER_ALIGNMENT = 128
#: Under sustained load, power limits slow int8 products more than floating ones.
SUSTAINED_FRACTION = 0.9


class ProductSize(NamedTuple):
    """In elements of `dtype`."""

    dtype: np.dtype
    #: The entries of the result that are computed, and the length of each one's sum.
    entry_count: float
    inner_size: int
    #: The elements of the factors that are not converted yet.
    new_element_count: float


def is_profitable(size: ProductSize, modulus_count: int | None = None) -> bool:
    """Whether to emulate with this many moduli, or by default with the fewest."""
    policy, parts = get_policy(), count_parts(size.dtype)
    flops = 2.0 * size.entry_count * size.inner_size * parts**2
    if not flops or policy.workspace_bytes == 0:
        return False
    if policy.is_forced or not policy.is_accelerated or flops < MIN_FLOPS:
        return policy.is_forced
    rates, real_bytes = get_device_rates(), size.dtype.itemsize // parts
    if not rates.int8:
        return False
    count = modulus_count or get_count_range(size.dtype)[0]
    outputs, inputs = size.entry_count * parts, size.new_element_count * parts * (1 + parts) / 2
    traffic = outputs * (4 * count + 2 * real_bytes) + inputs * (count + 2 * real_bytes)
    # Converting either way takes about four multiply-adds in float64 for each modulus.
    conversion = max(traffic / rates.bandwidth, 8 * count * (inputs + outputs) / rates.float64)
    emulated = flops * count / (SUSTAINED_FRACTION * rates.int8) + conversion + LAUNCH_SECONDS
    return emulated < flops / (rates.float64 if real_bytes == 8 else rates.float32)


class EmulationWorkspace(NamedTuple):
    #: The most columns of the factors whose residues are held at once. 0 if too few would fit.
    inner_size: int
    block_bytes: int


def plan_workspace(dtype: np.dtype, left_rows: int, right_rows: int) -> EmulationWorkspace:
    """Divide the policy's workspace between the factors' residues and a block of products."""
    budget, parts = get_policy().workspace_bytes, count_parts(dtype)
    if budget is None:
        budget = get_free_bytes() / 2
    block_bytes = int(min(MAX_BLOCK_BYTES, BLOCK_FRACTION * budget))
    rows = left_rows + right_rows + (parts - 1) * max(left_rows, right_rows) + 64  # with padding
    # Each row also has its sums, and the range check may take two bytes for each element.
    column_bytes = rows * (get_count_range(dtype)[-1] + 2)
    columns = int(min(MAX_INNER_SIZE, (budget - block_bytes - 600 * rows) / column_bytes))
    return EmulationWorkspace(
        max(0, columns // INNER_ALIGNMENT * INNER_ALIGNMENT // parts), block_bytes
    )


def plan_factorization(a: Tile, panel_width: int, is_hermitian: bool) -> EmulationWorkspace | None:
    """The workspace for an elimination by emulated panels, or None if cuSOLVER is faster.

    Its `inner_size` is a multiple of `panel_width`.
    """
    (rows, cols), order = a.shape, min(a.shape)
    if order <= panel_width or not get_layout(a).leading:
        return None

    def is_faster(inner_size: int) -> bool:
        # The update of a middle panel, at the mean inner size over all flops.
        length = rows - order // 2
        size = ProductSize(a.dtype, length * panel_width, inner_size // 3, length * panel_width)
        return is_profitable(size)

    if not is_faster(order):
        return None
    is_shared = is_hermitian and a.dtype.kind == "f"
    workspace = plan_workspace(a.dtype, rows, 0 if is_shared else cols)
    # Two blocks halve the workspace, for one more pass over a quarter of the matrix.
    panel_count = min(workspace.inner_size // panel_width, -(-order // (2 * panel_width)))
    if not is_faster(2 * panel_count * panel_width):
        return None
    return workspace._replace(inner_size=panel_count * panel_width)
