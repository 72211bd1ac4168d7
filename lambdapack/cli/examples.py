"""For each routine: the inputs that `--random` generates, its flops, and a residual check."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

import lambdapack as lp


@dataclass(frozen=True)
class RoutineExample:
    #: The kind of each input: "general", "hermitian", "definite", "vector" or "transposed".
    inputs: tuple[str, ...]
    #: Maps the inputs' shapes to the flop count in real arithmetic.
    flops: Callable[..., float] | None = None
    #: Maps the result and the inputs to two vectors that should be equal.
    compare: Callable[..., tuple[Any, Any]] | None = None
    #: Whether the error scales with the size of the result, as in a solve.
    is_solve: bool = False
    settings: dict[str, Any] = field(default_factory=dict)


def create_random_matrix(kind: str, shape: tuple[int, int], dtype: str, seed: int) -> Any:
    sizes = {"vector": shape[:1], "transposed": shape[::-1]}.get(kind, shape)
    is_symmetric = kind in ("hermitian", "definite") and shape[0] == shape[1]
    shift = shape[0] if is_symmetric and kind == "definite" else 0
    block = partial(_generate_block, seed, is_symmetric, shift, np.dtype(dtype).kind == "c")
    return lp.from_function(block, sizes, dtype)


def _generate_block(
    seed: int, is_symmetric: bool, shift: int, is_complex: bool, rows: slice, cols: slice
) -> Any:
    i, j = np.ogrid[rows, cols]
    first, second = (np.maximum(i, j), np.minimum(i, j)) if is_symmetric else (i, j)
    indices = ((first << 32) + second).astype(np.uint64)
    block = _hash_to_uniform(indices, 2 * seed)
    if is_complex:
        block = block + 1j * _hash_to_uniform(indices, 2 * seed + 1) * (
            np.sign(i - j) if is_symmetric else 1
        )
    block[i == j] += shift
    return block


def _hash_to_uniform(indices: np.ndarray, stream: int) -> np.ndarray:
    """Hash `indices` to values in [-1/2, 1/2), so that any worker can generate any block."""
    bits = indices + np.uint64((stream + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for multiplier in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
        bits ^= bits >> np.uint64(31)
        bits *= np.uint64(multiplier)
    return bits.view(np.int64) * 2.0**-64


def _probe_products(left: list[Any], right: list[Any]) -> tuple[Any, Any]:
    """Multiply both products of matrices by the same random vector."""

    def multiply_vector(factors: list[Any]) -> Any:
        vector = np.random.default_rng(0).standard_normal(factors[-1].shape[-1])
        for factor in reversed(factors):
            vector = (factor * vector).sum(axis=-1)
        return vector

    return multiply_vector(left), multiply_vector(right)


def _count_qr_flops(a: tuple[int, ...]) -> float:
    return 2 * (2 * max(a) * min(a) ** 2 - 2 * min(a) ** 3 / 3)


def _count_lu_flops(a: tuple[int, ...]) -> float:
    return max(a) * min(a) ** 2 - min(a) ** 3 / 3


def _probe_equation(a: Any, x: Any, b: Any) -> tuple[Any, Any]:
    """Return two vectors that are equal if a x = b."""
    return ((a * x).sum(axis=1), b) if b.ndim == 1 else _probe_products([a, x], [b])


def _mask_upper_triangle(a: Any) -> Any:
    """Dask's `tril` warns about complex arrays."""
    return a * np.tril(np.ones_like(a, dtype=bool))


_GENERAL, _DEFINITE, _HERMITIAN = ("general",), ("definite",), ("hermitian",)

EXAMPLES = {
    "cholesky": RoutineExample(
        _DEFINITE, lambda a: a[0] ** 3 / 3, lambda f, a: _probe_products([f, f.conj().T], [a])
    ),
    "cho_factor": RoutineExample(
        _DEFINITE, lambda a: a[0] ** 3 / 3, lambda r, a: _probe_products([r[0].conj().T, r[0]], [a])
    ),
    "cho_solve": RoutineExample(("definite", "vector"), settings={"lower": True}),
    "solve_triangular": RoutineExample(
        ("definite", "vector"),
        lambda a, b: a[0] * np.prod(b, dtype=float),
        lambda x, a, b: _probe_equation(_mask_upper_triangle(a), x, b),
        settings={"lower": True},
    ),
    "matmul": RoutineExample(
        ("general", "transposed"),
        lambda a, b: 2 * np.prod([*a, *b[1:]], dtype=float),
        lambda c, a, b: _probe_equation(a, b, c),
    ),
    "gram": RoutineExample(
        _GENERAL, lambda x: x[0] * x[1] ** 2, lambda g, x: _probe_products([g], [x.conj().T, x])
    ),
    "lu": RoutineExample(_GENERAL, _count_lu_flops, lambda r, a: _probe_products(list(r), [a])),
    **dict.fromkeys(("lu_factor", "det", "slogdet"), RoutineExample(_GENERAL, _count_lu_flops)),
    "lu_solve": RoutineExample(("general", "vector")),
    "solve": RoutineExample(
        ("general", "vector"),
        lambda a, b: _count_lu_flops(a),
        lambda x, a, b: _probe_equation(a, x, b),
        is_solve=True,
    ),
    "inv": RoutineExample(
        _GENERAL,
        lambda a: 2 * a[0] ** 3,
        lambda x, a: _probe_products([a, a, x], [a]),
        is_solve=True,
    ),
    "qr": RoutineExample(_GENERAL, _count_qr_flops, lambda r, a: _probe_products(list(r), [a])),
    "lstsq": RoutineExample(("general", "vector"), lambda a, b: _count_qr_flops(a) / 2),
    "eigvalsh": RoutineExample(_HERMITIAN, lambda a: 4 * a[0] ** 3 / 3),
    "eigh": RoutineExample(
        _HERMITIAN, None, lambda r, a: _probe_products([r[1] * r[0], r[1].conj().T], [a])
    ),
    "svdvals": RoutineExample(_GENERAL, _count_qr_flops),
    "svd": RoutineExample(_GENERAL, None, lambda r, a: _probe_products([r[0] * r[1], r[2]], [a])),
    "polar": RoutineExample(_GENERAL, None, lambda r, a: _probe_products(list(r), [a])),
    "pinv": RoutineExample(
        _GENERAL, None, lambda x, a: _probe_products([a, x, a], [a]), is_solve=True
    ),
    "einsum": RoutineExample(("general", "transposed"), settings={"subscripts": "ij,jk->ik"}),
}
