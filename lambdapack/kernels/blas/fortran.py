"""`lapack`: any LAPACK routine, on tiles of any layout."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lambdapack.kernels.blas.capsules import load_routine
from lambdapack.kernels.blas.layout import get_layout
from lambdapack.kernels.tiles import Tile, copy_as, copy_into, get_address, like, to_host


class LapackMatrix(NamedTuple):
    tile: Tile
    is_written: bool


def reads(tile: Tile) -> LapackMatrix:
    """Mark an input matrix of `lapack`. It replaces the pointer and the leading dimension."""
    return LapackMatrix(tile, is_written=False)


def writes(tile: Tile) -> LapackMatrix:
    """Mark an output matrix of `lapack`. It replaces the pointer and the leading dimension."""
    return LapackMatrix(tile, is_written=True)


def lapack(name: str, dtype: Any, *arguments: Any) -> Any:
    """Call a routine with LAPACK's own arguments, in LAPACK's order.

    `name` has no type letter, and `he…` and `un…` become `sy…` and `or…` for real types. Wrap
    matrices in `reads` or `writes`: one that is not column-major, or is on a GPU, is copied to the
    host and back. Vectors, workspace and scalar outputs are contiguous NumPy arrays. Leave out a
    final `info` to have it returned. Sizes are not validated.
    """
    dtype = np.dtype(dtype)
    target = load_routine(name, dtype)

    values: list[Any] = []
    copies = []
    for argument in arguments:
        if isinstance(argument, LapackMatrix):
            matrix, leading = _to_column_major(argument, dtype)
            values += [matrix, leading]
            if argument.is_written and matrix is not argument.tile:
                copies.append((argument.tile, matrix))
        elif not isinstance(argument, np.ndarray):
            values.append(argument)
        elif not argument.flags.behaved:
            values.append(argument.copy(order="F"))
        elif argument.flags.f_contiguous:
            values.append(argument)
        else:
            raise ValueError(f"{target.name} needs contiguous vectors")
    info = None
    if len(values) == len(target.parameters) - 1:
        info = np.zeros((), target.parameters[-1])
        values.append(info)
    references = target.create_references(values)
    result = target.function(
        *[get_address(x) if isinstance(x, np.ndarray) else x for x in references]
    )
    if info is not None and (result := int(info)) < 0:
        raise ValueError(f"argument {-result} of {target.name} is illegal")
    for tile, matrix in copies:
        copy_into(tile, like(tile, matrix))
    return result


def _to_column_major(matrix: LapackMatrix, dtype: np.dtype) -> tuple[np.ndarray, int]:
    tile = matrix.tile
    if type(tile) is np.ndarray and tile.ndim == 2 and tile.dtype == dtype:
        flags = tile.flags
        if flags.f_contiguous and flags.behaved:
            return tile, max(1, len(tile))
    if matrix.is_written:
        get_layout(matrix.tile).describe_output(0)
        if matrix.tile.dtype != dtype:
            raise TypeError(f"a {matrix.tile.dtype} tile cannot take a {dtype} result")
    tile = to_host(matrix.tile)
    operand = get_layout(tile).describe_input(0, dtype, "F")
    return copy_as(tile, dtype, "F") if operand.is_copied else tile, operand.leading
