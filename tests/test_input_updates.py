"""A finished result keeps its value, or raises, when its input changes and a worker dies."""

import os
import signal

import dask
import dask.array as da
import fake_cupy
import numpy as np
import pytest
import zarr
from chaos import wait_until
from matrices import create_positive_definite, start_local_cluster
from numpy.testing import assert_allclose

import lambdapack as lp
from lambdapack.kernels.tiles import to_gpu
from lambdapack.runtime import results
from lambdapack.transforms import Prefetch

h5py = pytest.importorskip("h5py")

A = create_positive_definite(8, "float64")


@pytest.fixture(scope="module")
def single_worker_client():
    with start_local_cluster(1) as client:
        yield client


@pytest.fixture
def kill_worker(single_worker_client):
    client = single_worker_client

    def kill_worker():
        ((address, process_id),) = client.run(os.getpid).items()
        os.kill(process_id, signal.SIGKILL)
        wait_until(lambda: client.nthreads().keys() - {address})

    with dask.config.set({"lambdapack.task-seconds": 0}):
        yield kill_worker


def test_a_lost_result_is_recomputed_only_from_the_same_values(tmp_path, kill_worker):
    np.save(tmp_path / "a.npy", A)
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r+")
    stored = zarr.create_array(tmp_path / "a.zarr", data=A, chunks=(3, 3))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = file["constant"] = A
        inputs = [
            mapped,
            stored,
            file["a"],
            da.from_zarr(stored) + 0,
            da.from_zarr(stored).map_blocks(np.ma.masked_invalid, meta=A[:0, :0]),
            lp.open(tmp_path / "a.zarr").T,
        ]
        factors = [lp.linalg.cholesky(x, tile=4) for x in inputs]
        factors.append(lp.linalg.gram(lp.linalg.cholesky(stored, tile=4), tile=4))
        factors.append(lp.algorithms.cholesky(stored, tile=4, recipe=[Prefetch()]))
        constant = file["constant"]
        unchanged = [
            lp.linalg.cholesky(x, tile=4) for x in (constant, lp.open(tmp_path / "a.h5/constant").T)
        ]
        for array in mapped, stored, file["a"]:
            array[7, 7] += 1e-9
    kill_worker()
    for factor in factors:
        with pytest.raises(lp.StoreError, match="has changed since it was read"):
            factor.compute()
    for factor in unchanged:
        assert_allclose(factor.compute(), np.linalg.cholesky(A))


def test_results_survive_an_output_that_replaces_their_input(tmp_path, kill_worker, monkeypatch):
    paths = [tmp_path / name for name in ("a.zarr", "a.npy", "a.h5/a")]
    for path in paths:
        lp.save(A, path)
    factorizations = []
    for target in *paths, zarr.create_array(tmp_path / "open.zarr", data=A):
        factorizations.append(lp.linalg.qr(target, tile=4, out=(None, target), overwrite=True))
        # The other results go to the scratch directory.
        monkeypatch.setattr(results, "SMALL_RESULT_BYTES", 0)
    kill_worker()
    for q, r in factorizations:
        assert_allclose(q.compute() @ r.compute(), A, atol=1e-12)


def test_changed_cupy_chunks_are_detected(tmp_path, fake_gpu, single_worker_client, kill_worker):
    single_worker_client.register_worker_callbacks(fake_cupy.install)
    stored = zarr.create_array(tmp_path / "a.zarr", data=A, chunks=(3, 3))
    chunks = da.from_zarr(stored).map_blocks(to_gpu, meta=to_gpu(A[:0, :0]))
    factor = lp.linalg.cholesky(chunks, tile=4)
    stored[7, 7] += 1e-9
    kill_worker()
    with pytest.raises(lp.StoreError, match="has changed since it was read"):
        factor.compute()
