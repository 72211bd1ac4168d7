"""Emulates a large product, in blocks of its inner dimension that fit the workspace."""

from __future__ import annotations

from collections.abc import Callable

from lambdapack.kernels.blas.cuda.launch import round_up
from lambdapack.kernels.blas.layout import get_layout
from lambdapack.kernels.blas.ozaki.contraction import Contraction, Part, is_same_real_matrix
from lambdapack.kernels.blas.ozaki.costs import ProductSize, is_profitable, plan_workspace
from lambdapack.kernels.tiles import Tile


def emulate_product(
    c: Tile,
    factors: tuple[Tile, Tile],
    conjugated: tuple[bool, bool],
    alpha: complex,
    beta: complex,
    part: Part,
    multiply_natively: Callable[[slice, complex], None],
) -> bool:
    """`part` of c ← alpha left rightᵀ + beta c. False, with c unchanged, if cuBLAS is faster.

    `multiply_natively(inner, beta)` is called for each range of the inner dimension that fails the
    range check.
    """
    (rows, cols), inner_size = c.shape, factors[0].shape[1]
    entry_count = rows * cols / (1 if part == "whole" else 2)
    is_shared = is_same_real_matrix(*factors)
    converted_rows = rows if is_shared else rows + cols

    def is_faster(length: int) -> bool:
        return is_profitable(ProductSize(c.dtype, entry_count, length, converted_rows * length))

    layouts = [get_layout(tile) for tile in (c, *factors)]
    if not (
        alpha and is_faster(inner_size) and all(x.leading and x.dtype == c.dtype for x in layouts)
    ):
        return False
    workspace = plan_workspace(c.dtype, rows, converted_rows - rows)
    if not is_faster(min(inner_size, workspace.inner_size)):
        return False
    step = -(-inner_size // -(-inner_size // workspace.inner_size))
    step = min(round_up(step, 64), workspace.inner_size)
    for start in range(0, inner_size, step):
        inner, scale = slice(start, start + step), 1 if start else beta
        left, right = (factor[:, inner] for factor in factors)
        contraction = Contraction(
            left, right, layouts[0].orders[-1], workspace.block_bytes, *conjugated
        )
        if not contraction.update(c, 0, 0, left.shape[1], alpha, scale, part):
            multiply_natively(inner, scale)
        del contraction  # Its residues go before the next are made.
    return True


def is_split_faster(b: Tile, order: int) -> bool:
    """Whether halving a triangular solve of this order would leave a product worth emulating."""
    half, vector_count = order // 2, b.size // order
    return is_profitable(
        ProductSize(b.dtype, half * vector_count, half, half * (half + vector_count))
    )
