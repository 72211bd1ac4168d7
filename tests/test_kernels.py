"""`lp.kernels`: results, declarations, promotion and errors, on each device."""

import pickle

import numpy as np
import pytest
from tile_cases import (
    assert_near,
    each_dtype,
    make_positive_definite_tile,
    make_random_tile,
    mask_other_triangle,
)

from lambdapack import kernels
from lambdapack.kernels.tiles import is_tile

#: A kernel, its tiles' names in `operands`, its options, and a NumPy reference.
CASES = [
    (kernels.potrf, "s", {}, np.linalg.cholesky),
    (kernels.potrf, "s", {"lower": False}, lambda s: np.linalg.cholesky(s, upper=True)),
    (kernels.trsm, "sa", {"alpha": 2}, lambda s, a: np.linalg.solve(np.tril(s), 2 * a)),
    (
        kernels.trsm,
        "sb",
        {"side": "right", "trans": "C"},
        lambda s, b: b @ np.linalg.inv(np.tril(s)).conj().T,
    ),
    (kernels.syrk, "sa", {"alpha": -1}, lambda s, a: s - np.tril(a @ a.conj().T)),
    (kernels.syrk, "sb", {"trans": "C"}, lambda s, b: s + np.tril(b.conj().T @ b)),
    (kernels.gemm, "sab", {"alpha": -1, "beta": 2}, lambda s, a, b: 2 * s - a @ b),
    (kernels.multiply, "as", {"trans_a": "C"}, lambda a, s: a.conj().T @ s),
    (kernels.multiply, "sb", {"trans_b": "T", "alpha": 3}, lambda s, b: 3 * s @ b.T),
    (kernels.add, "aaa", {}, lambda a, *_: 3 * a),
    (kernels.scale, "a", {"alpha": np.float64(0.5)}, lambda a: a / 2),
    (kernels.transpose, "a", {}, np.transpose),
    (kernels.transpose, "a", {"conjugate": True}, lambda a: a.conj().T),
    (kernels.copy, "a", {}, np.copy),
    (kernels.zero, "a", {}, np.zeros_like),
    (kernels.hermitian, "s", {}, np.copy),
]


@each_dtype
@pytest.mark.parametrize(("n", "k", "order"), [(0, 2, "C"), (1, 1, "C"), (6, 0, "F"), (6, 4, "C")])
def test_results_and_declarations(device, dtype, n, k, order):
    rng = np.random.default_rng(0)
    operands = {
        "s": make_positive_definite_tile(rng, n, dtype),
        "a": make_random_tile(rng, (n, k), dtype),
        "b": make_random_tile(rng, (k, n), dtype),
    }
    for kernel, names, options, reference in CASES:
        arrays = [np.asarray(operands[name], order=order) for name in names]
        tiles = [device.put(array) for array in arrays]
        result = device.get(kernel(*tiles, **options))
        assert result.dtype == dtype
        assert_near(result, reference(*arrays))
        assert all((device.get(tile) == array).all() for tile, array in zip(tiles, arrays))

        shapes = [array.shape for array in arrays]
        assert kernel.shapes(*shapes, **options) == result.shape
        assert kernel.flops(*shapes, **options) >= result.size / 3 * min(k, 1)

        result = kernel.function(*tiles, **options)
        if kernel.overwrites:
            assert result is tiles[kernel.function.__code__.co_varnames.index(*kernel.overwrites)]
        else:
            result[...] = 9
            assert all((device.get(tile) == array).all() for tile, array in zip(tiles, arrays))


def test_flops():
    assert kernels.gemm.flops((2, 3), (5, 2), (5, 3), trans_a="T", alpha=-1) == 60
    assert kernels.syrk.flops((2, 2), (5, 2), trans="C") == 20
    assert kernels.trsm.flops((2, 2), (5, 2), side="right") == 20
    assert kernels.potrf.flops((6, 6), offset=3) == 72
    assert kernels.add.shapes([(2, 3), (2, 3)], (2, 3)) == (2, 3)


@each_dtype
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("order", "CF")
def test_potrf_names_the_failing_minor(device, dtype, lower, order):
    for index, value in [((3, 3), -1), ((3, 3), np.nan), ((3, 3), np.inf), ((3, 1), np.nan)]:
        a = np.asarray(make_positive_definite_tile(np.random.default_rng(0), 6, dtype), order=order)
        a[index] = a[index[::-1]] = value
        a[5, 5] = -1
        with pytest.raises(np.linalg.LinAlgError, match="order 104 "):
            kernels.potrf(device.put(a), lower=lower, offset=100)


@pytest.mark.parametrize("lower", [True, False])
def test_hermitian_reads_one_triangle(device, lower):
    a = make_positive_definite_tile(np.random.default_rng(0), 300, complex)
    given = mask_other_triangle(a + 1j * np.eye(300), lower)
    assert (device.get(kernels.hermitian(device.put(given), lower=lower)) == a).all()


@pytest.mark.parametrize(
    ("first", "second", "alpha", "expected"),
    [
        ("int8", "int8", 1, "float64"),
        ("bool", "bool", 0.5, "float64"),
        ("int64", "float32", 1, "float64"),
        ("float16", "float16", 1, "float32"),
        ("float32", "float64", 1, "float64"),
        ("float32", "float32", np.float64(2), "float32"),
        ("float32", "float32", 2j, "complex64"),
        ("float64", "complex64", 1, "complex128"),
    ],
)
def test_types_are_promoted(device, first, second, alpha, expected):
    a, b = np.full((2, 2), 100).astype(first), np.full((2, 2), 100).astype(second)
    x, y, wide_a, wide_b = device.put(a), device.put(b), a.astype(expected), b.astype(expected)
    for result, value in [
        (kernels.gemm(x, y, y, alpha=alpha), wide_a + alpha * wide_b @ wide_b),
        (kernels.multiply(x, y, alpha=alpha), alpha * wide_a @ wide_b),
        (kernels.trsm(y, x, alpha=alpha), np.linalg.solve(np.tril(wide_b), alpha * wide_a)),
        (kernels.scale(kernels.add(x, [y, x]), alpha), alpha * (2 * wide_a + wide_b)),
    ]:
        assert result.dtype == expected
        assert_near(device.get(result), value)


def test_types_that_blas_would_truncate_are_rejected():
    for dtype in (object, "U1", "timedelta64[s]"):
        with pytest.raises(TypeError, match="do not fit"):
            kernels.potrf(np.ones((1, 1), dtype))


def test_scalar_pages(device):
    a, two = device.put(np.ones((2, 2), "float32")), device.put(np.array(2.0))
    assert kernels.add(1, [2, 3.5]) == 6.5
    assert kernels.copy(3) == 3
    for result in (kernels.add(a, 1), kernels.scale(a, two), kernels.multiply(a, a / 2, alpha=two)):
        assert is_tile(result)
        assert result.dtype == "float32"
        assert (device.get(result) == 2).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: kernels.gemm(a, a, a, trans_b="t"), 'trans_b must be "N", "T" or "C"'),
        (lambda a: kernels.gemm(a, a[:2], a), r"c has shape \(3, 3\).*\(2, 3\)"),
        (lambda a: kernels.multiply(a, a[:2]), r"cannot multiply shapes \(3, 3\) and \(2, 3\)"),
        (lambda a: kernels.multiply(a, a[0]), "two dimensions"),
        (lambda a: kernels.trsm(a, a, side="L"), 'side must be "left" or "right"'),
        (lambda a: kernels.trsm(a, a, lower="U"), "lower must be True or False"),
        (lambda a: kernels.trsm(a, a, trans=True), "trans must be"),
        (lambda a: kernels.trsm(a, a[:2]), r"b has shape \(2, 3\)"),
        (lambda a: kernels.syrk(a, a * 1j, trans="T"), 'use trans="C"'),
        (lambda a: kernels.syrk(a, a, alpha=1j), "must be real"),
        (lambda a: kernels.potrf(a[:2]), "potrf needs a square tile"),
        (lambda a: kernels.hermitian(a[:2]), "hermitian needs a square tile"),
        (lambda a: kernels.add(a, a[:1]), "cannot add tiles of shapes"),
        (lambda a: kernels.add([]), "at least one tile"),
    ],
)
def test_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.eye(3))


def test_shipped_kernels_are_pickled_by_reference():
    assert pickle.loads(pickle.dumps(kernels.gemm)) is kernels.gemm
