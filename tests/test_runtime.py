"""Running programs: array types, purity, dtypes, errors and interruption."""

import _thread
import errno
import gc
import signal
import threading
import time

import dask
import dask.array as da
import numpy as np
import pytest
from chaos import wait_until
from distributed import futures_of
from matrices import assert_small_error, create_positive_definite, create_random_array
from threadpoolctl import threadpool_info

import lambdapack as lp
from lambdapack.runtime.executors import local
from lambdapack.runtime.recording import TaskTiming, record_runs
from lambdapack.storage import zarr_arrays


def create_map_program(function, **declarations):
    tile_kernel = lp.kernel(function, **declarations)

    @lp.program
    def program(A: lp.Tiles):
        for i in range(A.grid[0]):
            for j in range(A.grid[1]):
                A[i, j] = tile_kernel(A[i, j])
        return A

    return program


def test_dask_results_are_finished_and_stay_on_the_workers(client):
    a = create_positive_definite(12)
    factor = lp.linalg.cholesky(da.from_array(a, chunks=((5, 0, 7), (1, 11))), tile=4)
    assert factor.chunks == ((4, 4, 4),) * 2
    assert {future.status for future in futures_of(factor)} == {"finished"}
    x = lp.linalg.solve_triangular(factor, np.ones(12), lower=True, tile=5)
    assert_small_error(factor.compute() @ x.compute() - 1, a)
    del factor, x
    gc.collect()
    wait_until(lambda: not any(client.has_what().values()))


def test_temporaries_are_dropped_after_their_last_reader():
    live_ids, live_counts = set(), []

    class Tracked(np.ndarray):
        def __del__(self):
            live_ids.discard(id(self))

    @lp.kernel
    def step(a, b):
        result = Tracked(a.shape)
        result[...] = a + b
        live_ids.add(id(result))
        live_counts.append(len(live_ids))
        return result

    @lp.program
    def chain(A: lp.Tiles):
        S = lp.pages()
        S[0] = step(A[0, 0], A[0, 0])
        for k in range(50):
            S[k + 1] = step(S[k], A[0, 0])
        return S[50]

    for recipe in None, []:
        assert chain(np.ones((1, 1)), recipe=recipe) == 52
    assert max(live_counts) <= 4


def test_a_run_of_too_many_calls_is_refused():
    @lp.program
    def long_loop(A: lp.Tiles):
        for _ in range(10**15):
            A[0, 0] = lp.kernels.copy(A[0, 0])
        return A

    for program, size in (long_loop, 1), (lp.algorithms.cholesky, 2000):
        with pytest.raises(lp.LimitError, match="use larger tiles"):
            program(np.eye(size), tile=1)


def test_out_is_refused_where_no_array_is_returned(tmp_path):
    with pytest.raises(ValueError, match="returns no array"):
        lp.linalg.det(np.eye(2), out=tmp_path / "d.npy")


def test_every_task_may_run_twice(monkeypatch):
    run_task = local.run_task

    def run_twice(sites, spec, dependencies, *rest):
        run_task(sites, spec, dependencies, TaskTiming())
        return run_task(sites, spec, dependencies, *rest)

    monkeypatch.setattr(local, "run_task", run_twice)
    a = create_positive_definite(20)
    for memory in None, 4000:
        with dask.config.set({"lambdapack.task-seconds": 0, "lambdapack.memory": memory}):
            factor = lp.linalg.cholesky(da.from_array(a, chunks=4), tile=4).compute()
        assert_small_error(factor @ factor.T - a, a)


def test_a_result_that_a_kernel_keeps_is_never_overwritten(scheduler):
    constant = np.ones((2, 2))
    cached = lp.kernel(lambda a: constant)

    @lp.program
    def program(A: lp.Tiles):
        for i in range(A.grid[0]):
            A[i, 0] = cached(A[i, 0])
            A[i, 0] = lp.kernels.gemm(A[i, 0], A[i, 1], A[i, 1])
        return A

    np.testing.assert_array_equal(program(np.ones((4, 4)), tile=2)[:, :2], 3)
    np.testing.assert_array_equal(constant, 1)


@pytest.mark.parametrize("tile", [2, 4])
def test_results_never_share_memory_with_inputs(tile):
    a = np.ones((4, 4))
    result = create_map_program(lambda t: t)(a, tile=tile)
    assert result.flags.writeable and not np.shares_memory(result, a)


@pytest.mark.parametrize("to_array", [np.asarray, da.from_array])
def test_wider_tiles_widen_the_result(scheduler, to_array):
    a = np.arange(16).reshape(4, 4)
    result = create_map_program(lambda t: t / 2 if t[0, 0] == 10 else t)(to_array(a), tile=2)
    expected = a.astype(float)
    expected[2:, 2:] /= 2
    assert result.dtype == float
    np.testing.assert_array_equal(np.asarray(result), expected, strict=True)


def test_a_failing_kernel_raises_its_own_exception_with_its_location(scheduler):
    def raise_error(tile):
        if tile[0, 0] == 8:
            raise KeyError("user key")
        return tile

    with pytest.raises(KeyError, match="user key") as caught:
        create_map_program(raise_error)(np.arange(16).reshape(4, 4), tile=2)
    (note,) = caught.value.__notes__
    assert (
        "statement 0 (raise_error) at i=1, j=0" in note and "A[i, j] = tile_kernel(A[i, j])" in note
    )


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda t: None, "returned None"),
        (lambda t: t[:1], r"shape \(2, 2\)"),
        (lambda t: 1.0, "gave a float"),
    ],
)
def test_a_result_of_the_wrong_type_or_shape_is_reported(function, message):
    with pytest.raises(lp.ProgramError, match=message):
        create_map_program(function)(np.eye(4), tile=2)


def test_a_failing_lazy_input_raises_its_own_exception(scheduler):
    a = da.ones((4, 4), chunks=2).map_blocks(lambda block: 1 // 0, dtype=float)
    with pytest.raises(ZeroDivisionError):
        lp.linalg.gram(a, tile=2)


def test_ctrl_c_cancels_the_work(scheduler, request):
    # A process that a shell starts in the background ignores SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    threading.Timer(0.7, _thread.interrupt_main).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        create_map_program(lambda t: time.sleep(0.1) or t)(np.eye(40), tile=2)
    if scheduler == "cluster":
        client = request.getfixturevalue("client")
        wait_until(lambda: not any(client.processing().values()))
    np.testing.assert_array_equal(create_map_program(lambda t: -t)(np.eye(4), tile=2), -np.eye(4))
    assert time.monotonic() - start < 12


def test_blas_threads_are_divided_and_restored():
    def get_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    lp.linalg.cholesky(np.eye(2))
    before = get_thread_counts()
    with dask.config.set(num_workers=1024):
        during = create_map_program(lambda t: t * max(get_thread_counts()))(np.ones((2, 2)), tile=1)
    assert (during == 1).all() and get_thread_counts() == before


def test_a_plan_of_one_task_runs_inline(client):
    result = create_map_program(
        lambda t: t * (threading.current_thread() is threading.main_thread())
    )(np.ones((3, 3)))
    assert result.all()


def test_a_call_from_inside_a_task_stays_there(client):
    a = create_positive_definite(8)
    factors = client.gather(client.map(lambda tile: lp.linalg.cholesky(a, tile=tile), [2, 3]))
    assert_small_error(factors[0] - factors[1], a)


def test_progress_is_shown_when_requested_and_not_in_logs(capsys):
    lp.linalg.cholesky(np.eye(8), tile=2)
    assert capsys.readouterr().err == ""
    lp.linalg.cholesky(np.eye(8), tile=2, progress=True)
    assert "20/20" in capsys.readouterr().err


def test_defaults_come_from_dask_config():
    with dask.config.set({"lambdapack.tile": 3}):
        assert lp.linalg.gram(da.ones((7, 7))).chunksize == (3, 3)


@pytest.mark.parametrize("annotations", [{}, {"priority": 1}])
def test_recording_times_every_task(scheduler, annotations):
    with dask.annotate(**annotations), record_runs() as runs:
        lp.linalg.gram(create_random_array((8, 8)), tile=4)
    (run,) = runs
    assert run.plan.is_dataflow == (scheduler == "cluster" and not annotations)
    run.convert_calls()
    assert run.timings.keys() == run.tasks.keys() and len(run.tasks) > 1
    assert sum(len(task.operations) for task in run.tasks.values()) == run.plan.call_count


def test_no_target_changes_unless_all_are_written(tmp_path, monkeypatch):
    first, second = tmp_path / "first.npy", tmp_path / "second.zarr"
    np.save(first, np.eye(4))

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(zarr_arrays, "write_array", raise_disk_full)
    with pytest.raises(lp.StoreError, match=r"second\.zarr: No space"):
        lp.linalg.qr(2 * np.ones((4, 4)), out=(first, second), overwrite=True)
    assert list(tmp_path.iterdir()) == [first] and (np.load(first) == np.eye(4)).all()
    with pytest.raises(ValueError, match="must be outside out="):
        lp.linalg.cholesky(np.eye(4), out=second, checkpoint=second)


def test_two_results_go_to_one_hdf5_file(tmp_path):
    pytest.importorskip("h5py")
    q, r = lp.linalg.qr(2 * np.eye(4), out=(tmp_path / "both.h5/q", tmp_path / "both.h5/r"))
    np.testing.assert_allclose(q @ r, 2 * np.eye(4))


def test_out_takes_paths_and_may_name_the_input(scheduler, tmp_path):
    a, path = create_positive_definite(10), tmp_path / "a.zarr"
    lp.save(a, path)
    with pytest.raises(FileExistsError):
        lp.linalg.cholesky(path, out=path)
    with pytest.raises(np.linalg.LinAlgError):
        lp.linalg.cholesky(-lp.open(path), tile=4, out=path, overwrite=True)
    np.testing.assert_array_equal(lp.open(path), a)
    factor = lp.linalg.cholesky(path, tile=4, out=path, overwrite=True).compute()
    assert_small_error(factor @ factor.T - a, a)
    create_map_program(lambda t: -t)(a, tile=4, out=tmp_path / "b.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "b.npy"), -a)
