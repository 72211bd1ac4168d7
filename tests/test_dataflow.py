"""The dataflow executor, on clusters in this process, so that tests can inspect each rank."""

import _thread
import gc
import itertools
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
from chaos import wait_until
from distributed import Client, SchedulerPlugin, Status, futures_of
from matrices import assert_small_error, create_positive_definite, create_random_array
from numpy.testing import assert_array_equal
from random_programs import GRID, random_program

import lambdapack as lp
from lambdapack import programs
from lambdapack.algorithms.cholesky import cholesky
from lambdapack.algorithms.stacked import stacked_lu
from lambdapack.plan import Machine
from lambdapack.plan.dataflow.model import DataflowModel
from lambdapack.runtime.dataflow import launch
from lambdapack.runtime.dataflow.coordinator import CONTROL_OPERATION
from lambdapack.runtime.dataflow.engine import Engine
from lambdapack.runtime.dataflow.values import ValueTable
from lambdapack.runtime.run import run_program

TILE = 4
MATRIX = create_positive_definite(12 * TILE)


@contextmanager
def start_cluster(worker_count=3, thread_count=1, protocol="tcp://"):
    host = {"host": "127.0.0.1"} if protocol == "tcp://" else {}
    with Client(
        n_workers=worker_count,
        threads_per_worker=thread_count,
        processes=False,
        protocol=protocol,
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        set_as_default=False,
        memory_limit=0,
        silence_logs="CRITICAL",
        **host,
    ) as client:
        yield client


@contextmanager
def use_cluster(client):
    with client.as_current(), dask.config.set({"scheduler": client, "lambdapack.task-seconds": 0}):
        yield client


@pytest.fixture(scope="module")
def threaded_cluster():
    with start_cluster(thread_count=2) as client:
        yield client


@pytest.fixture
def client(threaded_cluster):
    """Three workers of two threads, which the test must leave running and empty."""
    with use_cluster(threaded_cluster):
        yield threaded_cluster
    wait_until_idle(threaded_cluster.cluster)


@pytest.fixture
def own_client():
    """Four workers of one thread, which the test may kill."""
    with start_cluster(4) as client, use_cluster(client):
        yield client
        wait_until_idle(client.cluster)


class RunMonitor:
    """Observes the kernel calls and the values of every rank."""

    def __init__(self, monkeypatch):
        self.calls, self.value_references = [], []
        self.peak_bytes = Counter()  # by table
        #: By the number of earlier calls, a function of the worker's address to run before a call.
        self.actions = {}
        run_call, store_data, lock = Engine._run_call, ValueTable.store_data, threading.Lock()

        def record_call(engine, call, *args):
            with lock:
                action = self.actions.pop(len(self.calls), None)
                self.calls.append(call.instance)
            if action:
                action(engine._transport.epoch.addresses[engine._rank])
            return run_call(engine, call, *args)

        def record_value(table, value, data, is_owned):
            store_data(table, value, data, is_owned)
            self.peak_bytes[table] = max(self.peak_bytes[table], table.live_bytes)
            if isinstance(data, np.ndarray):
                self.value_references.append(weakref.ref(data))

        monkeypatch.setattr(Engine, "_run_call", record_call)
        monkeypatch.setattr(ValueTable, "store_data", record_value)

    def count_live_values(self):
        return sum(reference() is not None for reference in self.value_references)


@pytest.fixture
def monitor(monkeypatch):
    return RunMonitor(monkeypatch)


@pytest.fixture
def disabled_collector():
    """Tiles must be freed by reference counting, since a full collection may be far off."""
    gc.disable()
    yield
    gc.enable()


def wait_until_idle(cluster):
    def list_run_state():
        coordinator = cluster.scheduler.plugins.get(CONTROL_OPERATION)
        hosts = (w.extensions.get(CONTROL_OPERATION) for w in list_running_workers(cluster))
        return [
            *(coordinator._runs | coordinator._runs_by_key if coordinator else ()),
            *(key for host in hosts if host for key in list(host.ranks)),
            *(thread for thread in threading.enumerate() if thread.name == "lambdapack"),
        ]

    wait_until(lambda: not list_run_state(), 20)


def list_running_workers(cluster):
    return [w for w in cluster.workers.values() if w.address in cluster.scheduler.workers]


def kill_worker(client, address):
    """Close the worker with no transfer of its data, and wait until the scheduler has noticed."""
    (worker,) = (w for w in client.cluster.workers.values() if w.address == address)
    worker.loop.add_callback(worker.close, executor_wait=False)
    wait_until(lambda: address not in client.cluster.scheduler.workers)


def set_value_limit(monkeypatch, byte_count):
    monkeypatch.setattr(DataflowModel, "value_limit_bytes", byte_count)


def assert_cholesky_factor(factor, a=MATRIX):
    factor = np.asarray(factor)
    assert_small_error(factor @ factor.T - a, a)


def check_random_program(seed):
    program, a = random_program(seed), create_random_array((2 * GRID, 2 * GRID), seed=seed)
    original = a.copy()
    argument = da.from_array(a, chunks=2 + seed % 4).persist() if seed % 2 else a
    actual = program(argument, 2, tile=2)
    assert_array_equal(dask.compute(actual)[0], program.sequential(a, 2, tile=2))
    assert_array_equal(np.asarray(argument), original)


@pytest.mark.parametrize("seed", range(4000, 4018))
def test_random_programs_equal_the_sequential_run(client, monitor, monkeypatch, seed):
    if seed % 3 == 0:
        set_value_limit(monkeypatch, 32 * (seed % 4))
    if seed % 4 < 2:  # One input tile is requested at a time.
        monkeypatch.setattr(launch, "INPUT_WINDOW_SECONDS", 1e-12)
    check_random_program(seed)
    assert len(monitor.calls) == len(set(monitor.calls))


def test_workers_that_share_messages_by_reference(monitor):
    with start_cluster(protocol="inproc://") as client, use_cluster(client):
        for seed in range(4000, 4004):
            check_random_program(seed)
        assert_cholesky_factor(cholesky(MATRIX, tile=TILE))
    assert monitor.calls


@pytest.mark.parametrize(("kill_indices", "value_limit"), [([200], 0), ([120, 260], 2**30)])
def test_a_death_repeats_part_of_the_calls(
    own_client, monitor, monkeypatch, kill_indices, value_limit
):
    set_value_limit(monkeypatch, value_limit)
    monitor.actions = dict.fromkeys(kill_indices, lambda address: kill_worker(own_client, address))
    assert_cholesky_factor(cholesky(MATRIX, tile=TILE))
    assert not monitor.actions
    repeated_count = len(monitor.calls) - len(set(monitor.calls))
    assert 0 < repeated_count <= 0.6 * sum(kill_indices)


def test_the_stacked_lu_survives_two_deaths(own_client, monitor):
    a = create_random_array((12 * TILE, 12 * TILE))
    expected = stacked_lu(a, 2, tile=TILE)
    call_count, monitor.calls = len(monitor.calls), []
    kill_indices = call_count // 3, 2 * call_count // 3
    monitor.actions = dict.fromkeys(kill_indices, lambda address: kill_worker(own_client, address))
    packed, pivots, _ = stacked_lu(a, 2, tile=TILE)
    assert_array_equal(pivots, expected[1])
    assert_small_error(packed - expected[0], expected[0])
    assert not monitor.actions and call_count < len(monitor.calls) < call_count + sum(kill_indices)


def test_a_retired_worker_is_replaced(own_client, monitor):
    monitor.actions[150] = lambda address: own_client.retire_workers([address])
    assert_cholesky_factor(cholesky(da.from_array(MATRIX, chunks=10).persist(), tile=TILE))
    assert len(own_client.nthreads()) == 3


def test_results_that_are_lost_after_the_call_are_recomputed(own_client, monitor):
    factor = cholesky(da.from_array(MATRIX, chunks=12), tile=12)
    product = lp.linalg.matmul(factor, factor.T, tile=12)
    del factor
    for _ in range(2):
        wait_until(lambda: all(own_client.who_has(futures_of(product)).values()))
        (address,) = min(own_client.who_has(futures_of(product)).values(), key=len)
        monitor.calls.clear()
        kill_worker(own_client, address)
        wait_until(lambda: monitor.calls)
    assert_small_error(product.compute() - MATRIX, MATRIX)


@pytest.mark.parametrize("holds_barrier", [False, True])
def test_a_death_between_the_ranks_and_the_outputs(own_client, monitor, holds_barrier):
    scheduler, killed = own_client.cluster.scheduler, []

    class KillAfterBarrier(SchedulerPlugin):
        def transition(self, key, start, finish, *args, **kwargs):
            if finish == "memory" and str(key).startswith("finish-") and not killed:
                (holder,) = scheduler.tasks[key].who_has
                workers = own_client.cluster.workers.values()
                killed.append(
                    next(w for w in workers if (w.address == holder.address) == holds_barrier)
                )
                killed[0].extensions[CONTROL_OPERATION].ranks.clear()  # It dies before any output.
                scheduler.loop.add_callback(killed[0].close, executor_wait=False)

    scheduler.add_plugin(KillAfterBarrier())
    assert_cholesky_factor(cholesky(MATRIX, tile=TILE))
    assert killed and len(set(monitor.calls)) < len(monitor.calls)


@pytest.mark.parametrize("limit_tiles", [0, 50])
def test_live_bytes_stay_near_the_limit(client, monitor, monkeypatch, limit_tiles):
    count, tile_bytes = 16, 8 * TILE**2
    a = create_positive_definite(count * TILE)
    set_value_limit(monkeypatch, limit_tiles * tile_bytes)
    assert_cholesky_factor(cholesky(a, tile=TILE), a)
    own_tiles = count * (count + 1) / 2 / 3
    # Sequential order needs a rank's own tiles, and replicas of about one column.
    assert max(monitor.peak_bytes.values()) <= (1.2 * own_tiles + count) * tile_bytes
    # Every replica has been freed, and only the results remain.
    assert sum(t.live_bytes for t in monitor.peak_bytes) == 3 * own_tiles * tile_bytes


def test_a_paused_worker_frees_the_values_that_it_keeps_for_recovery(
    own_client, monitor, monkeypatch
):
    def count_logged_values():
        return sum(len(table._log) for table in list(monitor.peak_bytes))

    def set_status(status):
        for worker in own_client.cluster.workers.values():
            worker.loop.add_callback(setattr, worker, "status", status)

    def pause_workers(address):
        assert count_logged_values()
        set_status(Status.paused)
        wait_until(lambda: not count_logged_values(), 20)
        set_status(Status.running)

    set_value_limit(monkeypatch, 2**30)
    monitor.actions[150] = pause_workers
    a = create_random_array((8 * TILE, 8 * TILE))
    expected = stacked_lu.sequential(a, 2, tile=TILE)[0]
    assert_small_error(stacked_lu(a, 2, tile=TILE)[0] - expected, expected)
    assert not monitor.actions


def raise_error(address):
    raise ArithmeticError("injected")


@pytest.mark.parametrize("cause", ["none", "error", "interrupt", "closed client"])
@pytest.mark.usefixtures("disabled_collector")
def test_a_run_leaves_nothing_behind(client, monitor, cause):
    scheduler = client.cluster.scheduler

    def has_rank_tasks():
        return any(str(key).startswith("finish-") for key in list(scheduler.tasks))

    with Client(scheduler.address, set_as_default=False) as caller, use_cluster(caller):

        def stop_caller(address):
            _thread.interrupt_main() if cause == "interrupt" else caller.close()
            wait_until(lambda: not has_rank_tasks(), 20)

        if cause == "none":
            cholesky(MATRIX, tile=TILE)
        else:
            monitor.actions[100] = raise_error if cause == "error" else stop_caller
            errors = {"error": ArithmeticError, "interrupt": KeyboardInterrupt}
            with pytest.raises(errors.get(cause, lp.ClusterError)):
                cholesky(MATRIX, tile=TILE)
        wait_until_idle(client.cluster)
        wait_until(lambda: not has_rank_tasks(), 20)
        monitor.peak_bytes.clear()
        assert monitor.value_references
        wait_until(lambda: not monitor.count_live_values(), 10)
    assert_cholesky_factor(cholesky(MATRIX, tile=12))


def test_concurrent_jobs_share_single_threaded_workers(own_client, monitor):
    barrier, matrices = threading.Barrier(2), [MATRIX, 2 * MATRIX]
    # All other calls of a job depend on its first, so these two belong to different jobs.
    monitor.actions = dict.fromkeys([0, 1], lambda address: barrier.wait(60))
    with ThreadPoolExecutor(2) as pool:
        factors = list(pool.map(lambda a: cholesky(a, tile=8), matrices))
    for factor, a in zip(factors, matrices):
        assert_cholesky_factor(factor, a)


def test_tiles_from_files_count_while_they_are_kept(client, monkeypatch, tmp_path):
    saved, counts = lp.save(MATRIX, tmp_path / "a.npy"), []
    release_if_unused = ValueTable.release_if_unused

    def record_count(table, value):
        release_if_unused(table, value)
        if value.loader:
            counts.append((value.byte_count, getattr(value.data, "nbytes", 0)))

    monkeypatch.setattr(ValueTable, "release_if_unused", record_count)
    product = lp.linalg.matmul(saved, saved, tile=8).compute()
    assert_small_error(product - MATRIX @ MATRIX, MATRIX, MATRIX)
    assert (8 * 8**2,) * 2 in counts and (0, 0) in counts


@lp.kernel
def widen_tile(a):
    return a * 1j


@lp.program
def fill_lower_triangle(A: lp.Tiles, X: lp.Tiles):
    L, W = lp.zeros_like(A), lp.zeros_like(A)
    for i in range(A.grid[0]):
        for j in range(min(i // 2 + 1, A.grid[1])):
            L[i, j] = -A[i, j]
    W[0, 1] = widen_tile(A[0, 1])
    W[1, 1] = -A[1, 1]
    for i in range(0, X.grid[0], 2):
        X[i, 0] = -X[i, 0]
    return A, L, W, X


@pytest.mark.parametrize("factors", [(2, 2), (3, 1), (9, 9)])
def test_merged_chunks(client, monkeypatch, factors):
    monkeypatch.setattr(launch, "choose_factors", lambda *_: factors)
    monkeypatch.setattr(
        programs, "run_program", lambda *args, **_: run_program(*args[:4], may_merge=True)
    )
    a, x = create_random_array((14, 11), "float32"), np.arange(14.0, dtype="float32")
    results = fill_lower_triangle(da.from_array(a, chunks=5), da.from_array(x, chunks=4), tile=2)
    assert results[1].chunksize == (min(14, 2 * factors[0]), min(11, 2 * factors[1]))
    for result, expected in zip(results, fill_lower_triangle.sequential(a, x, tile=2)):
        assert result.dtype == expected.dtype
        assert_array_equal(result.compute(), expected, strict=True)
        blocks = dask.compute(*result.to_delayed().flat)
        assert [block.shape for block in blocks] == list(itertools.product(*result.chunks))
        assert {block.dtype for block in blocks} == {result.dtype}


def test_pages_hold_python_objects_that_readers_cannot_modify(client, monitor):
    @lp.kernel
    def describe_tile(a):
        return {"sums": [a.sum()], "view": a[::-1], "function": lambda x: -x}

    @lp.kernel(overwrites="a")
    def consume_page(a, page):
        page["sums"].append(1)
        a += page["function"](sum(page["sums"])) + page["view"]
        return a

    @lp.program
    def program(A: lp.Tiles):
        S = lp.pages()
        for i in range(A.grid[0]):
            A[i, 0] = -A[i, 0]
            S[i] = describe_tile(A[i, 0])
            for j in range(A.grid[0]):
                A[j, 0] = consume_page(A[j, 0], S[i])
        return A, S[0]

    a = np.arange(12.0)[:, None]
    (actual, page), (expected, _) = program(a, tile=2), program.sequential(a, tile=2)
    assert_array_equal(actual, expected)
    assert page["sums"] == [-1] and monitor.calls


def test_a_page_that_cannot_be_sent_raises(client):
    @lp.kernel
    def create_lock(a):
        return threading.Lock().acquire

    @lp.kernel
    def count_pages(a, pages):
        return a + len(pages)

    @lp.program
    def program(A: lp.Tiles):
        S = lp.pages()
        for i in range(A.grid[0]):
            S[i] = create_lock(A[i, 0])
        for i in range(A.grid[0]):
            A[i, 0] = count_pages(A[i, 0], S[0 : A.grid[0]])
        return A

    with pytest.raises(Exception, match="pickle"):
        program(np.ones((6, 1)), tile=1)


def test_one_call_may_use_all_threads_of_a_worker(client, monkeypatch):
    merge_threads, run_call, threads = Machine.merge_threads, Engine._run_call, set()

    def record_thread(engine, *args):
        threads.add((engine._job.kernel_threads, threading.get_ident()))
        return run_call(engine, *args)

    # Without the cost of a call, the merged machine is predicted to be the faster.
    monkeypatch.setattr(
        Machine, "merge_threads", lambda m: replace(merge_threads(m), expansion_seconds=0)
    )
    monkeypatch.setattr(Engine, "_run_call", record_thread)
    assert_cholesky_factor(cholesky(MATRIX, tile=5))
    assert [count for count, _ in threads] == [2, 2, 2]


def test_inputs_arrive_through_a_window_smaller_than_a_tile(client, monkeypatch):
    monkeypatch.setattr(launch, "INPUT_WINDOW_SECONDS", 1e-12)
    a = da.from_array(MATRIX, chunks=18).persist()
    assert_small_error(np.asarray(lp.algorithms.matmul(a, a, tile=8)) - MATRIX @ MATRIX, MATRIX**2)
