"""Small inputs run locally or on fast paths, with the same results as the programs."""

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import futures_of
from matrices import (
    DTYPES,
    assert_small_error,
    create_positive_definite,
    create_random_array,
    start_local_cluster,
)

import lambdapack as lp
from lambdapack.linalg import context
from lambdapack.plan import rules
from lambdapack.runtime.recording import record_runs

la = lp.linalg


def to_unaligned(x):
    copy = np.frombuffer(bytearray(x.nbytes + 1), x.dtype, offset=1).reshape(x.shape)
    copy[...] = x
    return copy


LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "unaligned": to_unaligned,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "dask": lambda x: da.from_array(x, chunks=3),
}
ROUTINES = {
    "qr": lambda a, b, **options: la.qr(a, **options),
    "complete": lambda a, b, **options: la.qr(a, "complete", **options)[1:],
    "r": lambda a, b, **options: [la.qr(a, "r", **options)],
    "lstsq": la.lstsq,
    "norm": lambda a, b, **options: [la.norm(a, **options), la.norm(b, **options)],
}


def apply_layout(x, layout):
    x = LAYOUTS[layout](x)
    if isinstance(x, np.ndarray):
        x.flags.writeable = False
    return x


def get_program_names(runs):
    return [run.plan.program.name for run in runs]


def get_locality(runs):
    return [run.plan.job.is_local for run in runs]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (4, 1), (7, 7), (9, 4), (4, 9), (150, 140)])
def test_fast_paths_agree_with_their_programs(shape, dtype):
    a, b = (
        create_random_array(shape, dtype) + 30 * np.eye(*shape, dtype=dtype),
        create_random_array(shape[:1], dtype),
    )
    for routine in ROUTINES.values():
        expected = routine(a, b, tile=max(shape))
        for layout in LAYOUTS if max(shape) < 10 else ["rows"]:
            results = dask.compute(*routine(apply_layout(a, layout), apply_layout(b, layout)))
            for pair in zip(results, expected, strict=True):
                actual, reference = map(np.asarray, pair)
                assert (actual.shape, actual.dtype) == (reference.shape, reference.dtype)
                if actual.dtype.kind == "i" or not actual.size:
                    assert (actual == reference).all()
                else:
                    assert_small_error(actual - reference, np.atleast_1d(reference))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("rhs_shape", [(6,), (6, 1), (6, 3)])
def test_solving_with_factors(layout, dtype, rhs_shape):
    a, b = create_random_array((6, 6), dtype), create_random_array(rhs_shape, dtype)
    factors = [apply_layout(x, layout) for x in la.lu_factor(a)]
    triangle = apply_layout(np.tril(a), layout)
    for trans, op in enumerate([np.asarray, np.transpose, lambda x: x.conj().T]):
        x = np.asarray(la.lu_solve(factors, apply_layout(b, layout), trans))
        y = np.asarray(la.solve_triangular(triangle, apply_layout(b, layout), trans, lower=True))
        assert x.shape == y.shape == rhs_shape and x.dtype == y.dtype == dtype
        assert_small_error(op(a) @ x - b, a, x)
        assert_small_error(op(np.tril(a)) @ y - b, a, y)
    a = create_positive_definite(6, dtype)
    for lower in True, False:
        factor = la.cholesky(a, lower) + np.where(np.tri(6, k=lower - 1) == lower, 0, np.nan)
        x = np.asarray(la.cho_solve((apply_layout(factor.astype(dtype), layout), lower), b))
        assert x.shape == rhs_shape and x.dtype == dtype
        assert_small_error(a @ x - b, a, x)


def test_integers_are_converted():
    a = np.array([[2, 1], [1, 3], [0, 127]], np.int8)
    q, r = la.qr(a)
    assert_small_error(q @ r - a, r)
    assert la.norm(a) == pytest.approx(np.linalg.norm(a.astype(float)), rel=1e-15)
    assert la.lu_solve((a[:2], [0, 1]), [2, 5]).tolist() == [0.5, 1]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_errors_keep_their_messages(value):
    a, pivots = np.triu(create_positive_definite(5)), np.arange(5)
    a[3, 3] = value
    for x in a, da.from_array(a, chunks=2):
        with pytest.raises(ValueError, match=rf"lu\[3, 3\] is {value}"):
            la.lu_solve((x, pivots), np.ones(5))
        with pytest.raises(ValueError, match=rf"c\[3, 3\] is {value}"):
            la.cho_solve((x, False), np.ones(5))
        for routine in la.qr, lambda x: la.lstsq(x, np.ones(5)):
            with pytest.raises(ValueError, match=rf"a\[3, 3\] is {value}"):
                routine(x)
    a[3, 3] = 0
    with pytest.raises(la.LinAlgError, match="zero in row 3"):
        la.lu_solve((a, pivots), np.zeros(5))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_norm_fast_path_is_accurate_at_any_scale(dtype):
    limits = np.finfo(dtype)
    for size in limits.tiny, limits.tiny**0.5, 0.1, limits.max**0.5, limits.max / 1024:
        x = np.full((601, 601), size, dtype)
        expected = 601 * float(x[0, 0].real)
        assert abs(la.norm(x) / expected - 1) < (1e-5 if limits.bits == 32 else 1e-11)


def test_execution_options_disable_the_fast_paths(tmp_path):
    a = create_random_array((8, 8))
    with record_runs() as runs:
        for options in {"tile": 8}, {"recipe": []}, {"checkpoint": tmp_path}, {"progress": True}:
            la.qr(a, **options)
        for settings in {"lambdapack.tile": 4}, {"lambdapack.memory": "1GB"}:
            with dask.config.set(settings):
                la.qr(a), la.norm(a)
    assert get_program_names(runs) == ["qr"] * 4 + ["qr", "reduce_entrywise_norm"] * 2


@pytest.mark.parametrize("layout", ["rows", "dask"])
def test_a_trace_shows_the_code_that_runs_without_it(layout, monkeypatch, tmp_path):
    names, run_program = [], context.run_program
    monkeypatch.setattr(
        context, "run_program", lambda ir, *args: names.append(ir.name) or run_program(ir, *args)
    )
    a = apply_layout(create_positive_definite(8), layout)

    def run_routines():
        names.clear()
        la.qr(a), la.lu_solve((a, np.arange(8)), a), la.cho_solve((a, True), a), la.cholesky(a)
        la.norm(np.ones(3))
        return list(names)

    untraced_names = run_routines()
    with lp.trace() as trace:
        assert run_routines() == untraced_names == ["cholesky"]
    assert "direct_qr, direct_getrs, direct_potrs, cholesky, direct_nrm2" in repr(trace)
    assert trace.kernels["direct_qr"].calls == 1
    assert 0 < trace.kernels["direct_qr"].seconds < trace.seconds
    trace.save(tmp_path / "trace.html")


def test_a_small_lazy_array_is_computed_once():
    computed = []
    a = da.from_array(create_positive_definite(8), chunks=4)
    lazy = a.map_blocks(lambda x: computed.append(1) or x, meta=np.eye(0))
    with record_runs() as runs:
        values, vectors = la.eigh(lazy)
    assert len(computed) == 4 and set(get_locality(runs)) == {True}
    assert isinstance(values, da.Array) and isinstance(vectors, da.Array)
    assert_small_error((a @ vectors - vectors * values).compute(), a.compute())


def test_a_job_with_a_large_result_is_not_small():
    x = da.ones((1, 400))
    with dask.config.set({"lambdapack.task-seconds": 1e-3}), record_runs() as runs:
        la.gram(x), la.matmul(x.T, x), la.qr(x.T, "complete"), la.gram(x.T)
    assert get_locality(runs) == [False, False, False, True]


def test_results_are_persisted_on_the_cluster(client):
    a = create_positive_definite(8)
    with dask.config.set({"lambdapack.task-seconds": 0.03}), record_runs() as runs:
        factor = la.cholesky(da.from_array(a, chunks=3).persist())
        product = la.einsum("ij,kj", factor, factor)
        trace = la.einsum("ii", product)
        la.norm(a)
    assert set(get_locality(runs)) == {True}
    assert futures_of(factor) and futures_of(product)
    assert_small_error(product.compute() - a, a)
    assert trace.compute() == pytest.approx(np.trace(a))


def test_a_lost_scheduler_is_a_cluster_error():
    with start_local_cluster(1, processes=False):
        persisted = da.from_array(create_positive_definite(6), chunks=3).persist()
    with pytest.raises(lp.ClusterError):
        la.cholesky(persisted)


def test_a_tall_gram_matrix_is_distributed_by_rows(monkeypatch):
    monkeypatch.setattr(rules, "SLAB_BYTES", range(2**10, 2**14))
    x = create_random_array((1001, 5), "complex128")
    assert_small_error(la.gram(x) - x.conj().T @ x, x, x)
