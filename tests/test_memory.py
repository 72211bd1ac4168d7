"""Out-of-core jobs."""

import functools
import gc
import re
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from matrices import (
    assert_small_error,
    create_positive_definite,
    create_random_array,
    start_local_cluster,
)

import lambdapack as lp
from lambdapack.linalg.context import RoutineContext
from lambdapack.plan import InputSpec, Machine, StorageTier
from lambdapack.plan.memory import fits_copies
from lambdapack.runtime import run
from lambdapack.runtime.recording import record_runs


@pytest.fixture
def scratch(tmp_path):
    directory = tmp_path / "scratch"
    directory.mkdir()
    with dask.config.set({"lambdapack.scratch": str(directory)}):
        yield directory


def create_covariance(n):
    def compute_block(rows, cols):
        i, j = np.ogrid[rows, cols]
        return np.exp(-abs(i - j) / 50.0)

    return lp.from_function(compute_block, (n, n), chunks=256)


@pytest.mark.parametrize("memory", [None, 2**23])
def test_measured_peaks_are_within_the_prediction(scratch, tmp_path, memory):
    a = lp.save(create_covariance(2048), tmp_path / "a.npy")
    lp.linalg.cholesky(a, tile=2048)
    with dask.config.set({"lambdapack.memory": memory, "num_workers": 2}):
        plan = lp.algorithms.cholesky.plan(a, tile=256)
        tracemalloc.start()
        factor = lp.linalg.cholesky(a, tile=256)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert plan.tier is (StorageTier.DISK if memory else StorageTier.HOST)
    assert peak <= plan.peak_bytes + 2**20 and plan.peak_bytes <= (memory or a.nbytes)
    factor, a = dask.compute(factor, a)
    assert_small_error(factor @ factor[0] - a[0], a)


BINARY_ROUTINES = {
    "cho_solve": lambda a, **options: lp.linalg.cho_solve((a, True), a, **options),
    "einsum": lambda a, **options: lp.linalg.einsum("ij,kj->ik", a, a, **options),
    "lstsq": lambda a, **options: lp.linalg.lstsq(a, a, **options),
    "lu_solve": lambda a, **options: lp.linalg.lu_solve((a, np.arange(len(a))), a, **options),
    "matmul": lambda a, **options: lp.linalg.matmul(a, a, **options),
    "solve": lambda a, **options: lp.linalg.solve(a, a, **options),
    "solve_triangular": lambda a, **options: lp.linalg.solve_triangular(
        a, a, lower=True, **options
    ),
}


# `pinv` is slow to trace, and has the peak of its `svd`.
@pytest.mark.parametrize("name", sorted({*lp.linalg.__all__} - {"LinAlgError", "pinv"}))
def test_a_routine_stays_within_its_budget(scratch, tmp_path, monkeypatch, name):
    # Two distinct eigenvalues, so that the eigensolver splits the spectrum only once.
    basis = np.linalg.qr(create_random_array((512, 256)))[0]
    a = lp.save(np.eye(512) + basis @ basis.T, tmp_path / "a.npy")
    routine = BINARY_ROUTINES.get(name) or getattr(lp.linalg, name)
    budget_bytes = (5 if name in ("eigh", "svd") else 3) * a.nbytes
    # The first call creates all plans, whose Python objects are as large as so small a matrix.
    monkeypatch.setattr(run, "make_plan", functools.cache(run.make_plan))
    with dask.config.set({"lambdapack.memory": budget_bytes, "num_workers": 2}):
        routine(a, tile=128)
        tracemalloc.start()
        try:
            routine(a, tile=128)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak_bytes <= budget_bytes + 2**20


@pytest.mark.parametrize("convert", [np.asarray, da.from_array])
def test_an_intermediate_result_is_reserved_while_a_view_of_it_lives(convert):
    a = convert(np.ones((256, 256)))
    with dask.config.set({"lambdapack.memory": 32 * a.nbytes}):
        context = RoutineContext({"tile": 128}, a=a)
        view = context.run_program(lp.algorithms.matmul, a, a)[:200].T
        assert context.machine.held_bytes == a.nbytes
        del view
        assert context.machine.held_bytes == 0


def test_a_small_matrix_fits_when_earlier_results_fill_the_budget():
    machine, operand = (
        Machine(memory=2**20, held_bytes=3 * 2**18),
        InputSpec((64, 64), np.dtype(float)),
    )
    assert fits_copies(operand, 8, machine) and not fits_copies(operand, 9, machine)


def test_a_large_result_stays_on_disk_until_it_is_released(scratch):
    with dask.config.set({"lambdapack.memory": "1MB"}):
        factor = lp.linalg.cholesky(create_covariance(600) * 4)
        column = factor[:, 0]
        x = lp.linalg.solve_triangular(factor, column, lower=True)
    assert {path.suffix for path in scratch.glob("*/*")} == {".results"}
    del factor
    gc.collect()
    np.testing.assert_allclose(column, 2 * np.exp(-np.arange(600) / 50))
    del column
    gc.collect()
    assert not list(scratch.iterdir())
    np.testing.assert_allclose(x, np.eye(600)[0], atol=1e-13)


def test_scratch_data_is_deleted_after_a_failure_and_after_a_numpy_result(scratch):
    a = create_positive_definite(300)
    with dask.config.set({"lambdapack.memory": "400kB"}):
        factor = lp.linalg.cholesky(a)
        assert_small_error(factor @ factor.T - a, a)
        a[299, 299] = -1
        with pytest.raises(np.linalg.LinAlgError, match="300"):
            lp.linalg.cholesky(da.from_array(a))
    assert not list(scratch.iterdir())


def test_a_job_that_cannot_fit_is_refused_with_a_setting_that_works(scratch):
    a = create_covariance(512)
    with (
        dask.config.set({"lambdapack.memory": "1MB"}),
        pytest.raises(lp.MemoryLimitError) as caught,
    ):
        lp.linalg.cholesky(a, tile=256)
    (setting,) = re.findall(r'lambdapack.memory to at least "(\w+)"', str(caught.value))
    with dask.config.set({"lambdapack.memory": setting}):
        assert lp.linalg.cholesky(a, tile=256)[0, 0].compute() == 1


def test_a_job_too_large_for_the_disk_is_refused(scratch):
    with pytest.raises(lp.StoreError, match=r"lambdapack\.scratch"):
        lp.linalg.gram(lp.from_function(print, (1, 3_000_000)), tile=(1, 12_000))


def test_workers_must_see_the_scratch_directory_and_the_inputs(client, scratch, tmp_path):
    lp.save(np.eye(8), tmp_path / "a.npy")

    def hide_paths(prefix):
        import os.path

        exists = getattr(os.path.exists, "original", os.path.exists)
        os.path.exists = lambda path: not (prefix and str(path).startswith(prefix)) and exists(path)
        os.path.exists.original = exists

    try:
        client.run(hide_paths, str(tmp_path / "a.npy"))
        with pytest.raises(lp.StoreError, match=r"does not see .*a\.npy"):
            lp.linalg.cholesky(tmp_path / "a.npy", tile=4)
        client.run(hide_paths, str(scratch))
        with pytest.raises(lp.StoreError, match=r"set lambdapack\.scratch"):
            lp.linalg.cholesky(np.eye(8), tile=4, checkpoint=tmp_path / "checkpoint")
    finally:
        client.run(hide_paths, None)


def test_a_matrix_larger_than_the_workers(scratch):
    def get_peak_megabytes():
        with open("/proc/self/status") as status:
            return int(re.findall(r"VmHWM:\s*(\d+)", status.read())[0]) / 1024

    n = 6144
    with start_local_cluster(1, memory_limit="256MiB") as client, record_runs() as runs:
        factor = lp.linalg.cholesky(create_covariance(n))
        assert runs[0].plan.tier is StorageTier.DISK
        assert max(client.run(get_peak_megabytes).values()) < 0.8 * 256
        # After its first column, the factor is a scaled copy of the lower triangle.
        expected = np.exp(-np.arange(n - 2, -1, -1) / 50) * np.sqrt(1 - np.exp(-2 / 50))
        np.testing.assert_allclose(factor[-1, 1:].compute(), expected, atol=1e-12)
