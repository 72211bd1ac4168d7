"""For each routine of `lp.linalg`: its inputs, its peers and a check of its result.

Calls are source text, so that a fresh process can make them without importing this file.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg as sl
from harness import make_probe


@dataclass(frozen=True)
class RoutineCase:
    #: The kinds of the inputs `a`, `b` and `c`, as `make_input` names them.
    inputs: str
    #: The relative error of a result, given it and the inputs.
    error: Callable[..., float]
    #: The calls of NumPy (`np`) and SciPy (`sl`) that do the same job, and that of dask.array.
    peers: tuple[str, ...]
    dask: str | None = None
    #: lambdapack's call, where it is not the routine's name applied to the inputs.
    ours: str | None = None
    #: The arguments that the command line needs beside the files.
    flags: str = ""

    @property
    def needs_square(self) -> bool:
        return self.inputs.split()[0] != "general"


def make_input(kind: str, shape: tuple[int, int], dtype: str, seed: int) -> np.ndarray:
    rows, cols = shape
    if kind == "pivots":
        return sl.lu_factor(make_input("square", shape, dtype, 0))[1]
    sizes = {"vector": (rows,), "right": (cols, min(shape))}.get(kind, shape)
    normal = np.random.default_rng(seed).standard_normal
    x = (normal(sizes) + 1j * normal(sizes) if "complex" in dtype else normal(sizes)).astype(dtype)
    if kind == "unit":  # Its rank is full and its determinant in range, in any type.
        return np.eye(rows, dtype=dtype) + x / rows
    if kind in ("definite", "lower"):
        x[np.diag_indices(rows)] = 2 * rows
    if kind in ("definite", "hermitian"):
        return x + x.conj().T
    return np.tril(x) if kind == "lower" else sl.lu_factor(x)[0] if kind == "factors" else x


def _measure_error(actual: Any, expected: Any) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _multiply_chain(factors: list[Any], vector: Any) -> Any:
    for factor in reversed(factors):
        vector = factor @ vector
    return vector


def _compare_products(left: list[Any], right: list[Any]) -> float:
    """Return the relative difference of two matrix products, applied to a probe vector."""
    vector = make_probe(left[-1].shape[1])
    return _measure_error(_multiply_chain(left, vector), _multiply_chain(right, vector))


def _measure_backward_error(factors: list[Any], x: Any, b: Any) -> float:
    """Return the backward error of x, for the product of `factors`."""
    norm = np.linalg.norm(_multiply_chain(factors, make_probe(len(x)))) / len(x) ** 0.5
    return float(np.linalg.norm(_multiply_chain(factors, x) - b) / (norm * np.linalg.norm(x)))


def _adjoint(a: Any) -> Any:
    return a.conj().T


def _check_orthonormal(q: Any) -> float:
    return _measure_error(
        _multiply_chain([_adjoint(q), q], vector := make_probe(q.shape[1])), vector
    )


def _unpack_lu(lu: Any, pivots: Any) -> list[Any]:
    order, rank = np.arange(len(lu)), min(lu.shape)
    for i, j in enumerate(pivots):
        order[[i, j]] = order[[j, i]]
    lower = np.tril(lu[:, :rank], -1) + np.eye(len(lu), rank)
    return [lower[np.argsort(order)], np.triu(lu[:rank])]


def _check_lstsq(result: Any, a: Any, b: Any) -> float:
    x, norm = result[0], np.linalg.norm(a) / min(a.shape) ** 0.5
    return float(np.linalg.norm(_adjoint(a) @ (a @ x - b)) / (norm**2 * np.linalg.norm(x)))


def _check_spectrum(values: Any, a: Any) -> float:
    """Compare the second and fourth moments with the squared Frobenius norms of a and aᴴ a."""
    gram = _adjoint(a) @ a if len(a) >= a.shape[1] else a @ _adjoint(a)
    norms = [sl.norm(x.ravel()) for x in (a, gram, values, values**2)]
    return max(_measure_error(norms[2], norms[0]), _measure_error(norms[3], norms[1]))


def _check_slogdet(result: Any, a: Any) -> float:
    sign, logarithm = np.linalg.slogdet(a)
    return max(_measure_error(result[0], sign) / len(a), _measure_error(result[1], logarithm))


def _check_cond(value: Any, a: Any) -> float:
    return abs(1 / value - 1 / np.linalg.cond(a))


def _list_peers(call: str) -> tuple[str, str]:
    return f"np.linalg.{call}", f"sl.{call}"


# SciPy's check_finite stays on, as is its default, since lambdapack also detects NaN.
CASES = {
    "cholesky": RoutineCase(
        "definite",
        lambda f, a: _compare_products([f, _adjoint(f)], [a]),
        ("np.linalg.cholesky(a)", "sl.cholesky(a, lower=True)"),
        "da.linalg.cholesky(a, lower=True)",
    ),
    "cho_factor": RoutineCase(
        "definite",
        lambda r, a: _compare_products([_adjoint(np.triu(r[0])), np.triu(r[0])], [a]),
        ("sl.cho_factor(a)",),
        "(da.linalg.cholesky(a), False)",
    ),
    "cho_solve": RoutineCase(
        "lower vector",
        lambda x, a, b: _measure_backward_error([a, _adjoint(a)], x, b),
        ("sl.cho_solve((a, True), b)",),
        "da.linalg.solve_triangular(a.conj().T, da.linalg.solve_triangular(a, b, lower=True))",
        "cho_solve((a, True), b)",
        "--set lower=True",
    ),
    "solve_triangular": RoutineCase(
        "lower right",
        lambda x, a, b: _compare_products([a, x], [b]),
        ("sl.solve_triangular(a, b, lower=True)",),
        "da.linalg.solve_triangular(a, b, lower=True)",
        "solve_triangular(a, b, lower=True)",
        "--set lower=True",
    ),
    "matmul": RoutineCase(
        "general right", lambda c, a, b: _compare_products([c], [a, b]), ("a @ b",), "a @ b"
    ),
    "einsum": RoutineCase(
        "general right",
        lambda c, a, b: _compare_products([c], [a, b]),
        ("np.einsum('ij,jk', a, b, optimize=True)",),
        "da.einsum('ij,jk', a, b, optimize=True)",
        "einsum('ij,jk', a, b)",
        "--set subscripts=ij,jk",
    ),
    "gram": RoutineCase(
        "general",
        lambda g, a: _compare_products([g], [_adjoint(a), a]),
        ("a.conj().T @ a",),
        "a.conj().T @ a",
    ),
    "lu": RoutineCase(
        "general", lambda r, a: _compare_products(list(r), [a]), ("sl.lu(a)",), "da.linalg.lu(a)"
    ),
    "lu_factor": RoutineCase(
        "general", lambda r, a: _compare_products(_unpack_lu(*r), [a]), ("sl.lu_factor(a)",)
    ),
    "lu_solve": RoutineCase(
        "factors pivots vector",
        lambda x, a, b, c: _measure_backward_error(_unpack_lu(a, b), x, c),
        ("sl.lu_solve((a, b), c)",),
        ours="lu_solve((a, b), c)",
    ),
    "solve": RoutineCase(
        "square vector",
        lambda x, a, b: _measure_backward_error([a], x, b),
        _list_peers("solve(a, b)"),
        "da.linalg.solve(a, b)",
    ),
    "inv": RoutineCase(
        "square",
        lambda x, a: _measure_backward_error([a], x @ make_probe(len(a)), make_probe(len(a))),
        _list_peers("inv(a)"),
        "da.linalg.inv(a)",
    ),
    "det": RoutineCase(
        "unit", lambda d, a: _measure_error(d, np.linalg.det(a)), _list_peers("det(a)")
    ),
    "slogdet": RoutineCase("square", _check_slogdet, ("np.linalg.slogdet(a)",)),
    "norm": RoutineCase(
        "general",
        lambda x, a: _measure_error(x, sl.norm(a.ravel())),
        _list_peers("norm(a)"),
        "da.linalg.norm(a)",
    ),
    "qr": RoutineCase(
        "general",
        lambda r, a: max(_compare_products(list(r), [a]), _check_orthonormal(r[0])),
        ("np.linalg.qr(a)", "sl.qr(a, mode='economic')"),
        "da.linalg.qr(a)",
    ),
    "lstsq": RoutineCase(
        "general vector", _check_lstsq, _list_peers("lstsq(a, b)"), "da.linalg.lstsq(a, b)"
    ),
    "eigvalsh": RoutineCase("hermitian", _check_spectrum, _list_peers("eigvalsh(a)")),
    "eigh": RoutineCase(
        "hermitian",
        lambda r, a: max(
            _compare_products([r[1] * r[0], _adjoint(r[1])], [a]), _check_orthonormal(r[1])
        ),
        _list_peers("eigh(a)"),
    ),
    "svdvals": RoutineCase(
        "general", _check_spectrum, _list_peers("svdvals(a)"), "da.linalg.svd(a)[1]"
    ),
    "svd": RoutineCase(
        "general",
        lambda r, a: max(_compare_products([r[0] * r[1], r[2]], [a]), _check_orthonormal(r[0])),
        _list_peers("svd(a, full_matrices=False)"),
        "da.linalg.svd(a)",
    ),
    "polar": RoutineCase(
        "general",
        lambda r, a: max(
            _compare_products(list(r), [a]), _compare_products([r[1]], [_adjoint(r[1])])
        ),
        ("sl.polar(a)",),
    ),
    "pinv": RoutineCase(
        "general", lambda x, a: _compare_products([a, x, a], [a]), _list_peers("pinv(a)")
    ),
    "matrix_rank": RoutineCase(
        "unit", lambda rank, a: _measure_error(rank, min(a.shape)), ("np.linalg.matrix_rank(a)",)
    ),
    "cond": RoutineCase("general", _check_cond, ("np.linalg.cond(a)",)),
}
