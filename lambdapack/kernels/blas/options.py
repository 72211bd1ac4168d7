"""Validates options and shapes, for which BLAS itself would only print a message."""

from __future__ import annotations

type Shape = tuple[int, ...]


def is_transposed(trans: str, name: str = "trans") -> bool:
    if trans not in ("N", "T", "C"):
        raise ValueError(f'{name} must be "N", "T" or "C", not {trans!r}')
    return trans != "N"


def is_left(side: str) -> bool:
    if side not in ("left", "right"):
        raise ValueError(f'side must be "left" or "right", not {side!r}')
    return side == "left"


def is_set(flag: object, name: str) -> bool:
    """Validate a Boolean option. BLAS's letters are rejected: `lower="U"` would count as true."""
    if flag not in (True, False):
        raise ValueError(f"{name} must be True or False, not {flag!r}")
    return bool(flag)


def apply_trans(shape: Shape, trans: str, name: str = "trans") -> Shape:
    """Return the shape after applying `trans`."""
    if len(shape) != 2:
        raise ValueError(f"a tile must have two dimensions, not shape {shape}")
    return shape[::-1] if is_transposed(trans, name) else shape


def get_product_sizes(a: Shape, b: Shape, trans_a: str, trans_b: str) -> tuple[int, int, int]:
    """Return the rows, columns and inner size of op(a) op(b)."""
    a, b = apply_trans(a, trans_a, "trans_a"), apply_trans(b, trans_b, "trans_b")
    if a[1] != b[0]:
        raise ValueError(f"cannot multiply shapes {a} and {b}")
    return a[0], b[1], a[1]


def get_square_size(shape: Shape, routine: str) -> int:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"{routine} needs a square tile, not shape {shape}")
    return shape[0]


def require_shape(actual: Shape, expected: Shape, name: str) -> None:
    if actual != expected:
        raise ValueError(f"{name} has shape {actual}, but the other operands need {expected}")
