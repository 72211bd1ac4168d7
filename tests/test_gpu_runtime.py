"""Runs on a GPU: kinds of result, transfers, memory, streams, host steps and errors."""

import runpy
import subprocess
import sys
import threading
from pathlib import Path

import dask
import dask.array as da
import fake_cupy
import numpy as np
import pytest
import scipy.linalg
from click.testing import CliRunner
from distributed.protocol import deserialize, serialize
from fake_cupy.streams import Race
from matrices import (
    assert_small_error,
    create_positive_definite,
    create_random_array,
    start_local_cluster,
)
from numpy.linalg import LinAlgError

import lambdapack as lp
from lambdapack.algorithms import cholesky, matmul
from lambdapack.cli import main
from lambdapack.errors import DeviceError
from lambdapack.kernels.device import require_cuda
from lambdapack.kernels.tiles import is_on_gpu, to_host
from lambdapack.plan import rules
from lambdapack.runtime import create_input_view
from lambdapack.runtime.gpu import streams, tile_cache
from lambdapack.runtime.gpu.workers import enable_gpu_transfers
from lambdapack.runtime.recording import record_runs
from lambdapack.runtime.worker.task_output import TaskOutput
from lambdapack.transforms import DEFAULT_RECIPE, SetDevice

N, TILE = 96, 8
A = create_positive_definite(N)


@pytest.fixture(autouse=True)
def force_small_tasks():
    with dask.config.set({"lambdapack.task-seconds": 0}):
        yield


def limit_device_memory(size):
    return dask.config.set({"lambdapack.device-memory": size})


def assert_factors(factor):
    assert_small_error(factor @ factor.T - A, A)


def create_tilewise_program(kernel):
    @lp.program
    def apply(X: lp.Tiles) -> lp.Tiles:
        Y = lp.zeros_like(X)
        for i in range(X.grid[0]):
            for j in range(X.grid[1]):
                Y[i, j] = kernel(X[i, j])
                Y[i, j] = lp.kernels.add(Y[i, j], X[i, j])
        return Y

    return apply


@pytest.mark.parametrize("tile", [None, 40])
@pytest.mark.parametrize("on", [None, "cpu", "cuda"])
def test_results_are_of_the_inputs_kind(gpu, scheduler, on, tile):
    options = {"device": on, "tile": tile}
    assert_factors(gpu.get(cholesky(gpu.put(A), **options)))
    factor = cholesky(A, **options)
    assert type(factor) is np.ndarray
    assert_factors(factor)
    for given in A, gpu.put(A):
        lazy = cholesky(da.from_array(given, chunks=(50, 70)), **options)
        assert type(lazy._meta) is type(given)
        assert_small_error(to_host(matmul(lazy, lazy.T, tile=60, device=on).compute()) - A, A)
        # Its chunks of zeros meet the others in one tile.
        assert_factors(to_host(matmul(lazy, np.eye(N), tile=60, device=on).compute()))
        assert type(lazy.blocks[0, -1].compute()) is type(given)


def test_chunks_move_between_new_plain_workers_before_any_run(gpu):
    with start_local_cluster() as client:
        if fake_cupy.MODULES["cupy"] is gpu.xp:
            client.run(fake_cupy.install)
        chunks = da.from_array(gpu.put(A), chunks=50)
        create_input_view(chunks, "a")
        first, second = client.nthreads()
        made = client.submit(lambda: require_cuda().arange(3), workers=first)
        assert client.submit(is_on_gpu, made, workers=second).result(timeout=20)
        assert gpu.get(made.result(timeout=20)).tolist() == [0, 1, 2]


def test_mixed_inputs_give_cupy(gpu):
    assert_small_error(gpu.get(matmul(A, gpu.put(A), tile=40)) - A @ A, A, A)


def test_tiles_on_the_gpu_never_leave_it(fake_gpu):
    given = sys.modules["cupy"].asarray(A)
    tasks = len(list(cholesky.plan(given, tile=TILE).iter_tasks()))
    fake_gpu.reset()
    cholesky(given, tile=TILE)
    assert fake_gpu.uploads == 0 and fake_gpu.downloaded_bytes < 2 * A[0].nbytes  # diagonals
    # One wait ends each task, and one fetches the status of those that factor.
    assert fake_gpu.synchronisations <= tasks + N // TILE + 3


def test_host_tiles_cross_once_each_way(any_acceleration, fake_gpu):
    with dask.config.set(num_workers=1):
        assert_small_error(matmul(A, A.copy(), tile=32, device="cuda") - A @ A, A, A)
        assert (fake_gpu.uploaded_bytes, fake_gpu.downloaded_bytes) == (2 * A.nbytes, A.nbytes)
        fake_gpu.reset()
        assert_factors(cholesky(A, tile=32, device="cuda"))
        assert fake_gpu.uploaded_bytes == A.nbytes * 6 / 9
    assert not tile_cache._caches


@pytest.mark.parametrize("program, copies", [(cholesky, 1), (matmul, 2)])
@pytest.mark.parametrize("fraction", [1 / 4, 1, 2, 4, 8])
def test_a_run_keeps_within_the_cap(any_acceleration, fake_gpu, program, copies, fraction):
    cap, inputs = int(fraction * A.nbytes), [A] * copies
    fake_gpu.capacity = fake_gpu.used + cap
    with limit_device_memory(cap):
        plan = program.plan(*inputs, tile=TILE, device="cuda")
        result = program(*inputs, tile=TILE, device="cuda")
    assert plan.device_bytes <= cap and (plan.streamed or fraction >= 1)
    assert not (plan.streamed and fraction == 8)
    assert_small_error(result - program(*inputs), result)


@pytest.mark.parametrize("name", ["lu_factor", "inv", "qr", "gram"])
def test_routines_stream_within_the_cap(fake_gpu, name):
    routine, cap = getattr(lp.linalg, name), A.nbytes
    # As by default, the cap is 85% of what is free: the plan only estimates workspaces.
    fake_gpu.capacity = fake_gpu.used + cap / 0.85
    with limit_device_memory(cap):
        results = routine(A, tile=12, device="cuda")
    for result, expected in zip(results, routine(A, tile=12), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-9)


def test_free_memory_is_the_default_cap(fake_gpu):
    a = create_positive_definite(600)
    fake_gpu.capacity = fake_gpu.used + a.nbytes // 2
    factor = lp.linalg.cholesky(a, device="cuda")
    assert_small_error(factor @ factor.T - a, a)


def test_streaming_on_workers(any_acceleration, gpu, scheduler):
    with limit_device_memory(A.nbytes * 3 // 4):
        assert matmul.plan(A, A, tile=16, device="cuda").streamed
        assert_small_error(matmul(A, A, tile=16, device="cuda") - A @ A, A, A)


def test_plans_for_a_large_gpu_need_none():
    a = np.broadcast_to(0.0, (32768, 32768))
    with dask.config.set({"lambdapack.task-seconds": 0.03, "lambdapack.memory": "200GB"}):
        for cap, streamed in (70e9, False), (a.nbytes / 4, True):
            with limit_device_memory(cap):
                plan = cholesky.plan(a, device="cuda")
            assert plan.streamed == streamed and plan.device_bytes <= cap
            assert plan.tiles[0][0] >= 1024


@pytest.mark.parametrize("shape", [(0, 3), (5,), (40, 30), (3, 700), (2, 3, 200)])
@pytest.mark.parametrize("order", "CF")
def test_copies_in_pieces_through_pinned_buffers(gpu, monkeypatch, shape, order):
    monkeypatch.setattr(streams, "BUFFER_BYTES", 1024)
    monkeypatch.setattr(streams, "_PARALLEL_COPY_BYTES", 512)
    host, context = (
        np.array(create_random_array(shape, "complex64"), order=order)[::-1],
        streams.StreamContext(),
    )
    with context.compute_stream:
        tile, event = context.upload(host)
        context.compute_stream.wait_event(event)
        np.testing.assert_array_equal(context.download(2 * tile[::-1]), 2 * host[::-1], strict=True)


def test_results_are_downloaded_while_their_task_goes_on(acceleration, gpu, monkeypatch):
    monkeypatch.setattr(streams, "_PARALLEL_COPY_BYTES", 512)
    downloaded, download = threading.Event(), streams.StreamContext.download
    monkeypatch.setattr(
        streams.StreamContext, "download", lambda *args: (download(*args), downloaded.set())[0]
    )
    wait_for_download = lp.kernel(
        lambda a, b: b + downloaded.wait(timeout=20), flops=lambda a, b: 1
    )
    double = lp.kernel(lambda a: 2 * a, flops=lambda a: 1)

    @lp.program
    def compute_both(X: lp.Tiles):
        Y = lp.zeros_like(X)
        Y[0, 0] = double(X[0, 0])
        Y[1, 0] = wait_for_download(Y[0, 0], X[1, 0])
        return Y

    x = A[:, :48]
    with dask.config.set({"lambdapack.task-seconds": 10}):
        assert len(list(compute_both.plan(x, tile=48, device="cuda").iter_tasks())) == 1
        result = compute_both(x, tile=48, device="cuda")
    np.testing.assert_array_equal(result, np.vstack([2 * x[:48], x[48:] + 1]))


def test_tiles_are_serialized_as_device_frames_for_ucx(acceleration, gpu, client):
    enable_gpu_transfers(client, with_client=True)
    values = {0: gpu.put(A)[3:9, 5:], 1: gpu.put(A[:7] * 1j).T, 2: gpu.put(A)[0, 0], 3: A[0], 4: 2}
    header, frames = serialize(TaskOutput(values), serializers=["cuda", "pickle"])
    assert [is_on_gpu(frame) for frame in frames] == [False, True, True, True]
    received = deserialize(header, frames)
    for slot, value in values.items():
        assert type(received[slot]) is type(value)
        np.testing.assert_array_equal(to_host(received[slot]), to_host(value), strict=True)
    assert received[1].flags.f_contiguous
    assert (
        serialize(TaskOutput({0: A}), serializers=["cuda", "pickle"])[0]["serializer"] == "pickle"
    )


def test_a_triangle_is_zeroed(gpu, any_acceleration, monkeypatch):
    from lambdapack.kernels.blas.cuda import copies

    monkeypatch.setattr(copies, "_MASKED_ROWS", 4)
    for shape in (9, 9), (6, 11), (11, 6), (3, 2100), (1100, 1030):
        for lower, kept in (True, np.triu), (False, np.tril):
            tile = gpu.put(create_random_array(shape))
            lp.kernels.blas.zero_triangle(tile, lower=lower)
            np.testing.assert_array_equal(gpu.get(tile), kept(create_random_array(shape)))


@pytest.mark.parametrize("name", ["eigvalsh", "svdvals"])
def test_values_take_one_call_if_the_gpu_has_room(gpu, monkeypatch, name):
    monkeypatch.setitem(rules.DECOMPOSITION_COSTS, name, rules.DecompositionCost(crossover_order=1))
    a = create_positive_definite(300)
    for cap, last in (None, f"run_single_tile_{name}"), (3 * a.nbytes, name):
        with limit_device_memory(cap), record_runs() as runs:
            values = getattr(lp.linalg, name)(a, device="cuda")
        assert runs[-1].plan.program.name == last
        assert_small_error(values - getattr(np.linalg, name)(a), a)


def test_svd_takes_one_call_where_the_tiled_route_would_need_more(gpu):
    a = create_random_array((300, 300))
    with limit_device_memory(6 * a.nbytes), record_runs() as runs:
        u, s, vh = map(gpu.get, lp.linalg.svd(gpu.put(a)))
    assert "run_single_tile_svd" in [run.plan.program.name for run in runs]
    assert_small_error(u * s @ vh - a, a)


def test_cache_evicts_the_oldest_tile_with_no_readers():
    tiles = tile_cache.TileCache(24, task_count=1)
    assert all(tiles.try_insert(name, tile_cache.CacheEntry(np.ones(1))) for name in "abc")
    read = [tiles.acquire("a")]
    assert not tiles.try_insert("large", tile_cache.CacheEntry(np.ones(3)))
    assert tiles.try_insert("d", tile_cache.CacheEntry(np.ones(1))) and not tiles.acquire("b")
    tiles.release(read)
    assert tiles.try_insert("large", tile_cache.CacheEntry(np.ones(3))) and not tiles.acquire("a")


def test_the_fake_cupy_sees_a_task_that_does_not_wait(fake_gpu, monkeypatch):
    monkeypatch.setattr(streams.StreamContext, "synchronize", lambda context: None)
    with streams.borrow_streams():
        tile = sys.modules["cupy"].zeros(3)
    with pytest.raises(Race), sys.modules["cupy"].cuda.Stream():
        tile.sum()


def test_a_caller_on_its_own_stream(any_acceleration, gpu):
    with gpu.xp.cuda.Stream():
        factor = cholesky(gpu.put(A / 2) * 2, tile=32)
    with gpu.xp.cuda.Stream():
        assert_factors(gpu.get(factor))


def test_a_kernel_on_numpy_functions_cannot_harm_its_tiles(any_acceleration, gpu):
    @lp.kernel
    def modify_input(a):
        assert is_on_gpu(a)
        a *= 2
        return np.sin(a)

    given = gpu.put(A)
    np.testing.assert_allclose(
        gpu.get(create_tilewise_program(modify_input)(given, tile=40)), np.sin(2 * A) + A
    )
    np.testing.assert_array_equal(gpu.get(given), A)


def test_a_gpu_version_is_used(gpu):
    kernel = lp.kernel(lambda a: a + 1)
    kernel.gpu(lambda a: a + 2)
    for on, step in ("cpu", 1), ("cuda", 2):
        np.testing.assert_allclose(
            create_tilewise_program(kernel)(A, tile=40, device=on), 2 * A + step
        )


def test_host_steps_get_numpy_tiles_and_show_in_the_plan(gpu):
    @lp.kernel(on_host=True)
    def exponential(a):
        return scipy.linalg.expm(a)

    program, x = create_tilewise_program(exponential), create_random_array((8, 8))
    assert [site.kernel for site in program.plan(gpu.put(x)).host_steps] == [exponential]
    np.testing.assert_allclose(gpu.get(program(gpu.put(x), tile=4)), program(x, tile=4))


@pytest.mark.parametrize("on, other", [("cpu", "gpu"), ("cuda", "cpu")])
def test_a_recipe_moves_a_statement(gpu, on, other):
    where = lp.kernel(lambda a: a * 0 + is_on_gpu(a))
    recipe = [SetDevice(statements=[0], device=other), *DEFAULT_RECIPE.steps]
    result = create_tilewise_program(where)(A, tile=40, device=on, recipe=recipe)
    np.testing.assert_allclose(result, A + (other == "gpu"))


def test_single_pages_are_of_the_inputs_kind(any_acceleration, gpu):
    summary = lp.kernel(lambda a: [a.sum(), a[0]])

    @lp.program
    def describe(X: lp.Tiles):
        S = lp.pages()
        S[0] = summary(X[0, 0])
        return S[0]

    total, row = describe(A, tile=N, device="cuda")
    assert (type(total), type(row)) == (np.float64, np.ndarray) and np.isclose(total, A.sum())
    assert all(map(is_on_gpu, describe(gpu.put(A), tile=N)))


def test_stores_and_files(gpu, scheduler, tmp_path):
    given, chunked = gpu.put(A), da.from_array(gpu.put(A), chunks=50)
    assert_factors(gpu.get(cholesky(given, tile=40, checkpoint=tmp_path / "a")))
    assert_factors(gpu.get(cholesky(chunked, tile=40, checkpoint=tmp_path / "b").compute()))
    assert_factors(cholesky(A, tile=40, checkpoint=tmp_path / "a"))
    cholesky(chunked, tile=40, out=tmp_path / "l.npy")
    assert_factors(np.load(tmp_path / "l.npy"))
    assert_small_error(
        matmul(tmp_path / "l.npy", A, device="cuda").compute() - cholesky(A) @ A, A, A
    )


def test_errors_are_the_cpus(gpu, scheduler):
    a = A.copy()
    a[70, 70] = -1
    caught = []
    for on in "cpu", "cuda":
        with pytest.raises(LinAlgError, match="order 71 ") as error:
            cholesky(a, tile=32, device=on)
        caught.append((str(error.value), error.value.__notes__))
    assert caught[0] == caught[1]
    assert_factors(cholesky(A, tile=32, device="cuda"))


def test_insufficient_device_memory_is_a_device_error(fake_gpu):
    with (
        limit_device_memory("1kB"),
        pytest.raises(DeviceError, match=r"does not fit in GPU memory.*device-memory"),
    ):
        cholesky(A, device="cuda")
    fake_gpu.capacity = fake_gpu.used + 1000
    with limit_device_memory("1GB"), pytest.raises(DeviceError, match="out of memory"):
        cholesky(A, tile=32, device="cuda")


def test_no_gpu_is_never_a_run_on_the_cpu(scheduler, monkeypatch, shared_cluster):
    def hide():
        sys.modules["cupy"] = None

    monkeypatch.setitem(sys.modules, "cupy", None)
    shared_cluster.run(hide)
    try:
        for cap in None, "1GB":
            with limit_device_memory(cap), pytest.raises(DeviceError, match=r"\[cuda12\]"):
                lp.linalg.cholesky(A, device="cuda")
    finally:
        shared_cluster.run(lambda: sys.modules.pop("cupy"))
    with pytest.raises(DeviceError, match="'tpu'"):
        cholesky(A, device="tpu")


def test_a_run_on_the_cpu_does_not_import_cupy(tmp_path):
    (tmp_path / "cupy.py").write_text("raise SystemExit(1)")
    code = "import lambdapack as lp; lp.linalg.cholesky([[1.0]])"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


def test_the_command_line(gpu):
    line = "run cholesky --random 64 --tile 32 --device cuda --scheduler threads"
    with record_runs() as runs:
        outcome = CliRunner().invoke(main, line.split())
    assert outcome.exit_code == 0 and "residual" in outcome.output
    assert runs[0].plan.job.device == "gpu"


def test_the_benchmark_runs_and_checks_its_results(gpu, monkeypatch, capsys):
    directory = Path(__file__).parent.parent / "benchmarks"
    monkeypatch.syspath_prepend(directory)
    options = "--size 512 --tall 300 20 --orders 24 --seconds 1e-9 --no-gesv"
    monkeypatch.setattr(sys, "argv", f"gpu.py {options}".split())
    script = runpy.run_path(str(directory / "gpu.py"), run_name="__main__")
    rows = capsys.readouterr().out
    assert rows.count("× |") == 9 + len(script["SWEEP_JOBS"]) and "× the rate" in rows
    assert {name.split(",")[0] for name in script["CASES"]} == set(lp.linalg.__all__) - {
        "LinAlgError"
    }
