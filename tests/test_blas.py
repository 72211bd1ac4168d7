"""The BLAS layer on random sizes, layouts and options, on each device."""

import itertools
import threading
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from numpy.linalg import norm
from tile_cases import (
    LayoutRandomizer,
    apply_transpose,
    assert_near,
    each_dtype,
    extract_triangle,
    make_positive_definite_tile,
    make_random_tile,
    mask_other_triangle,
    pick_random,
)

from lambdapack.kernels import blas
from lambdapack.kernels.blas import recursive

SIZES = (0, 1, 1, 2, 5, 12)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def with_layout(device, rng, capfd):
    placer = LayoutRandomizer(device, rng)
    yield placer
    placer.assert_borders_intact()
    assert capfd.readouterr() == ("", ""), "BLAS complained of an argument"


def scalars(rng, dtype):
    return pick_random(rng, 1, -1, 0, 0.5, 2 - 1j if "complex" in dtype else 2)


@each_dtype
def test_gemm(device, with_layout, rng, dtype):
    for trans_a, trans_b, _ in itertools.product("NTC", "NTC", range(30)):
        m, n, k = (pick_random(rng, *SIZES) for _ in range(3))
        a = apply_transpose(
            make_random_tile(rng, (m, k), pick_random(rng, dtype, dtype, "float32")), trans_a
        )
        b, c = (
            apply_transpose(make_random_tile(rng, (k, n), dtype), trans_b),
            make_random_tile(rng, (m, n), dtype),
        )
        alpha, beta = scalars(rng, dtype), scalars(rng, dtype)
        out = with_layout(c if beta else c * np.nan)
        blas.gemm(
            out,
            with_layout(a),
            with_layout(b),
            alpha=alpha,
            beta=beta,
            trans_a=trans_a,
            trans_b=trans_b,
        )
        expected = alpha * (apply_transpose(a, trans_a) @ apply_transpose(b, trans_b)) + beta * c
        assert_near(device.get(out), expected, norm(a) * norm(b) + norm(c))


@each_dtype
def test_syrk_changes_one_triangle(device, with_layout, rng, dtype):
    for trans, lower, _ in itertools.product("NC", (True, False), range(30)):
        n, k = pick_random(rng, *SIZES), pick_random(rng, *SIZES)
        x, c = (
            make_random_tile(rng, (n, k), pick_random(rng, dtype, "float32")),
            make_positive_definite_tile(rng, n, dtype),
        )
        out = with_layout(c)
        blas.syrk(
            out,
            with_layout(apply_transpose(x, trans)),
            alpha=-2,
            beta=0.5,
            trans=trans,
            lower=lower,
        )
        x = x.astype(dtype)
        expected = extract_triangle(0.5 * c - 2 * x @ x.conj().T, lower) + extract_triangle(
            c, not lower, 1
        )
        assert_near(device.get(out), expected, norm(x) ** 2 + norm(c))


@each_dtype
def test_trsm_and_trmm_read_one_triangle(
    device, any_acceleration, with_layout, rng, dtype, monkeypatch
):
    monkeypatch.setattr(recursive, "_LEAF", 16)
    cases = itertools.product(("left", "right"), (True, False), "NTC", (True, False), range(5))
    for side, lower, trans, unit, _ in cases:
        n, k = pick_random(rng, 0, 1, 4, 17, 50), pick_random(rng, 0, 1, 3, 20, 20)
        a = make_random_tile(rng, (n, n), dtype) / 4 + 2 * np.eye(n, dtype=dtype)
        b = make_random_tile(rng, (n, k) if side == "left" else (k, n), dtype)
        full = apply_transpose(
            extract_triangle(a, lower, unit) + unit * np.eye(n, dtype=dtype), trans
        )
        alpha, given = scalars(rng, dtype), with_layout(mask_other_triangle(a, lower, unit))
        solved, multiplied = with_layout(b), with_layout(b)
        options = {"side": side, "lower": lower, "trans": trans, "unit_diagonal": unit}
        blas.trsm(given, solved, alpha=alpha, **options)
        blas.trmm(given, multiplied, alpha=alpha, **options)
        x = device.get(solved)
        assert_near(full @ x if side == "left" else x @ full, alpha * b, norm(full) * norm(x))
        product = full @ b if side == "left" else b @ full
        assert_near(device.get(multiplied), alpha * product, norm(full) * norm(b))


def test_trsm_is_backward_stable_on_an_ill_conditioned_triangle(device, rng):
    a = np.linalg.qr(rng.normal(size=(300, 300)) * np.logspace(0, -14, 300) @ np.tri(300))[1]
    b = a @ rng.normal(size=(300, 200))
    x = device.put(b)
    blas.trsm(device.put(a), x, lower=False)
    x = device.get(x)
    assert (abs(a @ x - b) <= 300 * np.finfo(float).eps * (abs(a) @ abs(x))).all()


@each_dtype
def test_potrf(device, with_layout, rng, dtype):
    for lower, n, _ in itertools.product((True, False), SIZES, range(5)):
        a = make_positive_definite_tile(rng, n, dtype)
        out = with_layout(mask_other_triangle(a, lower))
        assert int(blas.potrf(out, lower=lower)) == 0
        blas.zero_triangle(out, lower=not lower)
        factor = apply_transpose(device.get(out), "N" if lower else "C")
        assert_near(factor @ factor.conj().T, a)


def test_zero_triangle_of_a_rectangle(device, with_layout, rng):
    for m, n, lower in itertools.product(SIZES, SIZES, (True, False)):
        a = make_random_tile(rng, (m, n), float)
        out = with_layout(a)
        blas.zero_triangle(out, lower=lower)
        assert (device.get(out) == extract_triangle(a, not lower)).all()


@each_dtype
def test_getrf(device, with_layout, rng, dtype):
    for m, n in itertools.product(SIZES, SIZES):
        a = make_random_tile(rng, (m, n), dtype)
        out, swapped = with_layout(a), with_layout(a)
        pivots, status = blas.getrf(out)
        blas.laswp(swapped, pivots)
        lu, k = device.get(out), min(m, n)
        lower = np.tril(lu, -1)[:, :k] + np.eye(m, k, dtype=dtype)
        assert int(status) == 0
        assert_near(lower @ np.triu(lu)[:k], device.get(swapped))
    assert int(blas.getrf(with_layout(np.diag([1, 0, 1]).astype(dtype)))[1]) == 2


def test_laswp_takes_any_swaps(device, any_acceleration, with_layout, rng):
    for _ in range(200):
        a = make_random_tile(
            rng,
            (pick_random(rng, 1, 3, 9), pick_random(rng, 1, 2, 7)),
            pick_random(rng, float, "complex64"),
        )
        pivots = rng.integers(len(a), size=rng.integers(len(a) + 1))
        out, expected = with_layout(a), a.copy()
        for row, pivot in enumerate(pivots):
            expected[[row, pivot]] = expected[[pivot, row]]
        blas.laswp(out, device.put(pivots))
        assert (device.get(out) == expected).all()
        blas.laswp(out, device.put(pivots), reverse=True)
        assert (device.get(out) == a).all()
    with pytest.raises(ValueError, match="outside the tile's 2 rows"):
        blas.laswp(with_layout(np.eye(2)), device.put(np.array([2])))


@each_dtype
def test_geqrt_and_gemqrt(device, with_layout, rng, dtype):
    for m, n, block in itertools.product((0, 1, 5, 12), (0, 1, 5, 12), (None, 1, 3)):
        a = make_random_tile(rng, (m, n), dtype)
        a[:, : pick_random(rng, 0, 1)] = 0  # Its reflector is the identity.
        v = with_layout(a)
        t = blas.geqrt(v, block=block)
        # LAPACK builds Q from the factors, whichever device made them.
        q = np.eye(m, dtype=dtype, order="F")
        blas.gemqrt(device.get(v), device.get(t), q)
        assert_near(q @ np.triu(device.get(v)), a)
        assert_near(q.conj().T @ q, np.eye(m))
        for side, trans in itertools.product(("left", "right"), "NC"):
            c = make_random_tile(rng, (m, 4) if side == "left" else (4, m), dtype)
            out = with_layout(c)
            blas.gemqrt(v, t, out, side=side, trans=trans)
            assert_near(
                device.get(out),
                apply_transpose(q, trans) @ c if side == "left" else c @ apply_transpose(q, trans),
            )


@each_dtype
def test_tpqrt_and_tpmqrt(device, with_layout, rng, dtype):
    for m, n, block in itertools.product((0, 1, 4, 9), (0, 1, 7), (None, 3, 3)):
        trapezoid = pick_random(rng, 0, min(m, n), min(m, n) // 2)
        a, b = make_random_tile(rng, (n, n), dtype), make_random_tile(rng, (m, n), dtype)
        r, v = (
            with_layout(mask_other_triangle(a, False)),
            with_layout(mask_other_triangle(b, False, trapezoid - m)),
        )
        t = blas.tpqrt(r, v, trapezoid=trapezoid, block=block)
        assert np.isnan(device.get(r)[np.tril_indices(n, -1)]).all()
        q = np.eye(n + m, dtype=dtype)
        blas.tpmqrt(device.get(v), device.get(t), q[:n], q[n:], trapezoid=trapezoid)
        stacked = np.vstack([np.triu(a), np.triu(b, trapezoid - m)])
        assert_near(q[:, :n] @ np.triu(device.get(r)), stacked)
        assert_near(q.conj().T @ q, np.eye(n + m))
        for (axis, side), trans in itertools.product(enumerate(("left", "right")), "NC"):
            c = make_random_tile(rng, (3, n + m) if axis else (n + m, 3), dtype)
            parts = [with_layout(part) for part in np.split(c, [n], axis)]
            blas.tpmqrt(v, t, *parts, trapezoid=trapezoid, side=side, trans=trans)
            actual = np.concatenate([device.get(part) for part in parts], axis)
            assert_near(
                actual, c @ apply_transpose(q, trans) if axis else apply_transpose(q, trans) @ c
            )


@each_dtype
def test_any_lapack_routine(device, with_layout, rng, dtype):
    for _ in range(10):
        a = make_positive_definite_tile(rng, 5, dtype)
        out = with_layout(a)
        assert blas.lapack("trtri", dtype, "L", "N", 5, blas.writes(out)) == 0
        assert_near(np.tril(device.get(out)), scipy.linalg.inv(np.tril(a)))
    work = np.empty(5, a.real.dtype)
    largest = blas.lapack("lange", dtype, "M", 5, 5, blas.reads(with_layout(a)), work)
    assert largest == pytest.approx(abs(a).max())


def test_lapack_refuses_wrong_arguments():
    a = np.eye(2)
    with pytest.raises(ValueError, match="no BLAS or LAPACK routine dnone"):
        blas.lapack("none", float)
    with pytest.raises(TypeError, match="dgetrf takes 6 arguments"):
        blas.lapack("getrf", float, 2, blas.writes(a))
    with pytest.raises(TypeError, match="array of int32, not int8"):
        blas.lapack("getrf", float, 2, 2, blas.writes(a), np.zeros(2, "int8"))
    with pytest.raises(ValueError, match="argument 1 of dtrtri"):
        blas.lapack("trtri", float, "X", "N", 2, blas.writes(a))


def test_unaligned_and_byte_swapped_tiles(rng):
    a = make_random_tile(rng, (6, 6), float)
    unaligned = np.zeros(a.nbytes + 1, "uint8")[1:].view(float).reshape(6, 6)
    unaligned[...] = a
    c = np.zeros((6, 6))
    blas.gemm(c, unaligned, a.astype(a.dtype.newbyteorder()))
    assert_near(c, a @ a)
    blas.gemm(unaligned, a, np.broadcast_to(a[0], (6, 6)), beta=0)
    assert_near(unaligned, a @ np.broadcast_to(a[0], (6, 6)))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [float, complex])
def test_blocks_are_not_copied(order, dtype):
    a, b, c = (np.eye(210, dtype=dtype, order=order)[5:205, 5:205] for _ in range(3))

    def run():
        for trans in "NTC":
            blas.gemm(c, a, b, trans_a=trans, trans_b=trans)
            blas.gemm(c[:, :1], a, b[:, :1], trans_a=trans)
            blas.trsm(a, c, trans=trans, side="right")
            blas.trmm(a, c, trans=trans)
        blas.syrk(c, a, trans="C")
        blas.potrf(c)

    def peak():
        tracemalloc.start()
        run()
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    # Other threads, such as a cluster's, allocate too.
    assert min(peak() for _ in range(5)) < c.nbytes / 8


def test_other_threads_run_during_a_call():
    a, c = np.ones((900, 900)), np.zeros((900, 900))
    worker = threading.Thread(target=blas.gemm, args=(c, a, a))
    worker.start()
    partly_done = False
    while worker.is_alive():
        partly_done |= c[0, 0] > 0 and c[-1, -1] < 900
    assert partly_done


def test_read_only_outputs_are_refused():
    a, frozen = np.eye(3), np.eye(3)
    frozen.flags.writeable = False
    for call in (
        lambda: blas.gemm(frozen, a, a),
        lambda: blas.syrk(frozen, a),
        lambda: blas.trsm(a, frozen),
        lambda: blas.potrf(frozen),
        lambda: blas.laswp(frozen, np.array([1])),
        lambda: blas.tpqrt(a, frozen),
        lambda: blas.lapack("potrf", float, "L", 3, blas.writes(frozen)),
    ):
        with pytest.raises(ValueError, match="read-only"):
            call()
    assert (frozen == np.eye(3)).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: blas.gemm(a, a + 0j, a), TypeError, "complex128 operand does not fit"),
        (lambda a: blas.gemm(a, a, a, alpha=1j), ValueError, "real scalar"),
        (lambda a: blas.gemm(a, a, [[1]]), TypeError, "not list"),
        (lambda a: blas.potrf(a.astype(int)), TypeError, "not int64"),
        (lambda a: blas.geqrt(a, block=0), ValueError, "at least 1"),
        (lambda a: blas.gemqrt(a, a, a[:2]), ValueError, r"c has shape \(2, 3\)"),
        (lambda a: blas.gemqrt(a[:, :2], a, a), ValueError, "does not belong"),
        (lambda a: blas.gemqrt(a + 0j, a, a + 0j, trans="T"), ValueError, "complex Q"),
        (lambda a: blas.tpqrt(a, a, trapezoid=4), ValueError, "from 0 to 3"),
        (lambda a: blas.tpqrt(a, a.astype("float32")), TypeError, "cannot overwrite both"),
        (lambda a: blas.laswp(a, a[0]), ValueError, "integers"),
    ],
)
def test_bad_arguments(device, call, error, message):
    with pytest.raises(error, match=message):
        call(device.put(np.eye(3)))
