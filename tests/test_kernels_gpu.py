"""What is particular to kernels on a GPU: transfers, late checks and errors."""

import ctypes
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import fake_cupy
import numpy as np
import pytest
from distributed import Client

from lambdapack import kernels
from lambdapack.errors import DeviceError
from lambdapack.kernels import blas
from lambdapack.kernels.checks import check, deferred_checks
from lambdapack.kernels.device import require_cuda
from lambdapack.kernels.tiles import to_host


@pytest.fixture
def cupy(fake_gpu):
    return require_cuda()


def test_a_task_waits_once(cupy, fake_gpu):
    a = cupy.eye(8, dtype=complex) * 4
    with deferred_checks():
        for _ in range(3):
            factor = kernels.potrf(a)
            b = kernels.gemm(kernels.trsm(factor, a), a, kernels.transpose(a, conjugate=True))
            b = kernels.hermitian(kernels.syrk(kernels.add(b, kernels.zero(b)), a))
            b = kernels.scale(kernels.multiply(a, b), a[0, 0])
            blas.laswp(b, blas.getrf(factor)[0])
            blas.gemqrt(factor, blas.geqrt(factor, block=3), b)
            blas.tpmqrt(b, blas.tpqrt(factor, b, trapezoid=8), a.copy(), a.copy(), trapezoid=8)
        assert fake_gpu.synchronisations == 0
    assert (fake_gpu.uploads, fake_gpu.downloads, fake_gpu.synchronisations) == (0, 1, 1)


def test_the_first_failure_is_raised_with_its_note(cupy):
    good, bad = cupy.eye(3), cupy.asarray(np.diag([1, np.nan, 1]))
    with pytest.raises(np.linalg.LinAlgError, match="order 5 ") as caught:  # noqa: SIM117
        with deferred_checks() as pending:
            for k, tile in enumerate([good, bad, -good]):
                pending.annotate = lambda error, k=k: error.add_note(f"k={k}")
                kernels.potrf(tile, offset=3 * k)[...] = 0
            raise KeyError("a consequence of the bad factor")
    assert caught.value.__notes__ == ["k=1"]


def test_checks_get_their_own_values(cupy):
    seen = []
    with deferred_checks():
        check(seen.append, cupy.ones((), bool))
        check(seen.append, cupy.arange(6.0).reshape(2, 3).T * 1j)
        check(seen.append, np.int8(7))
        assert seen == [7]
    assert [value.tolist() for value in seen] == [7, True, [[0, 3j], [1j, 4j], [2j, 5j]]]


def test_each_thread_and_stream_has_its_own_calls_and_checks(cupy):
    def task(sign):
        with cupy.cuda.Stream(), deferred_checks():
            return kernels.potrf(kernels.multiply(cupy.eye(2), cupy.eye(2), alpha=4 * sign))

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(task, sign) for sign in [1, -1] * 10]
    assert all((future.result().get() == 2 * np.eye(2)).all() for future in futures[::2])
    assert all(isinstance(future.exception(), np.linalg.LinAlgError) for future in futures[1::2])


def test_a_gpu_version_is_used_for_gpu_tiles(cupy):
    where = kernels.kernel(lambda tiles: "host")
    where.gpu(lambda tiles: "gpu")
    assert (where(np.eye(1)), where(cupy.eye(1)), where([cupy.eye(1)])) == ("host", "gpu", "gpu")


def test_mixed_operands_are_refused(cupy):
    with pytest.raises(TypeError, match="cannot be mixed"):
        kernels.gemm(cupy.eye(2), np.eye(2), cupy.eye(2))


def test_no_device_memory(cupy, fake_gpu):
    a = cupy.eye(50)
    fake_gpu.capacity = fake_gpu.used + a.nbytes // 2
    with pytest.raises(DeviceError, match="GPU is out of memory"), deferred_checks():
        kernels.multiply(a, a)
    with pytest.raises(MemoryError, match="host"), deferred_checks():
        raise MemoryError("host")


def test_no_gpu(cupy, monkeypatch):
    def fail():
        raise cupy.cuda.runtime.CUDARuntimeError(100)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", fail)
    with pytest.raises(DeviceError, match="no usable GPU"):
        require_cuda()


def test_no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r"\[cuda12\]"):
        require_cuda()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_row_swap_source_matches_its_twin(cupy, tmp_path):
    from lambdapack.kernels.blas.cuda.copies import _trace_row

    header = "long long trace(long long start, long long *pivots, long long count)"
    source = f"{header} {{ long long end; {_trace_row.operation} return end; }}"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "trace.so"]
    subprocess.run(command, input=source, text=True, check=True)
    trace = ctypes.CDLL(tmp_path / "trace.so").trace
    trace.argtypes = [ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64]
    pivots = np.random.default_rng(0).integers(30, size=20)
    expected = fake_cupy.cupy.trace_swaps(np.arange(30), pivots, 20)
    assert [trace(row, pivots.ctypes.data, 20) for row in range(30)] == list(expected)


def test_the_fake_cupy_is_strict(cupy, fake_gpu):
    a = cupy.asarray(np.eye(2))
    for misuse in (np.asarray, lambda a: a + np.eye(2), lambda a: np.eye(2) @ a):
        with pytest.raises(TypeError):
            misuse(a)
    assert float(pickle.loads(pickle.dumps(a)).sum()) == 2
    assert (fake_gpu.uploads, fake_gpu.downloads, fake_gpu.synchronisations) == (2, 2, 2)


def test_device_tiles_on_a_worker_process(cupy):
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, threads_per_worker=1, **options) as client:
        client.run(fake_cupy.install)
        tiles = da.from_array(4 * cupy.eye(3), chunks=3, asarray=False)
        factors = tiles.map_blocks(kernels.potrf, meta=tiles._meta)
        factor = factors.map_blocks(to_host, meta=np.eye(0)).compute()
    assert (factor == 2 * np.eye(3)).all()
