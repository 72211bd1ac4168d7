"""The measurement of a cluster's rates, and their effect on plans and on small calls."""

import asyncio
import itertools
import math

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Event
from matrices import start_local_cluster

import lambdapack as lp
from lambdapack.linalg.context import RoutineContext
from lambdapack.plan import Machine
from lambdapack.runtime import probes, rates
from lambdapack.runtime.execution_context import list_workers, query_cluster_context


@pytest.fixture
def new_client(monkeypatch):
    """Two workers in this process, so that a test can replace their probes."""
    # On a busy host, a probe that times out would be repeated.
    monkeypatch.setattr(rates, "REPLY_TIMEOUT_SECONDS", 60)
    settings = {"lambdapack.measure-rates": True}
    with start_local_cluster(processes=False) as client, dask.config.set(settings):
        yield client


def get_measurements(client):
    return [w.get(rates.MEASUREMENT_KEY) for _, w in sorted(list_workers(client).items())]


def describe_worker(host, flop_rate, thread_count=2, is_exact=True, **other_rates):
    measurement = {"rates": {"flop_rate": flop_rate, **other_rates}, "is_exact": is_exact}
    return {"host": host, "nthreads": thread_count, rates.MEASUREMENT_KEY: measurement}


@pytest.mark.parametrize("rate", [5e6, 5e7, 1e9, 8e10])
@pytest.mark.parametrize("preempted_sample", range(12))
def test_the_size_adapts_to_the_rate_despite_a_preempted_sample(rate, preempted_sample):
    sample_numbers, times = itertools.count(), []

    def run_sample(size):
        delay = 0.05 if next(sample_numbers) == preempted_sample else 0
        times.append(size / rate + 1e-4)  # Each call has an overhead.
        return times[-1] + delay

    measured = probes.measure_rate(lambda size: (size, lambda: run_sample(size)), 2e9, 0.04)
    assert measured == pytest.approx(rate, rel=0.03)
    assert sum(times) < 0.08


def test_speeds_are_relative_to_the_median_worker():
    workers = {
        "f": describe_worker("busy", 1e9, is_exact=False),
        "e": describe_worker("slow", 5e9),
        "d": describe_worker("small", 10.1e9, thread_count=1),
        "c": describe_worker("noisy", 8.5e9),
        "b": describe_worker("shared", 10e9, network_rate=1e9),
        "a": describe_worker("shared", 11e9),
        "g": {"host": "new", "nthreads": 2},
    }
    machine = rates.apply_measurements(Machine(7, 2, cluster=True), workers)
    assert machine.worker_speeds == pytest.approx((1, 1, 1, 0.5, 0.5, 1, 1), rel=0.05)
    assert machine.worker_speeds.count(1) == 5
    assert (machine.flop_rate, machine.network_rate) == pytest.approx((10e9, 1e9), rel=0.07)
    assert machine.read_rate == Machine.read_rate


def test_noise_leaves_the_machine_unchanged():
    machines = {
        rates.apply_measurements(
            Machine(2, 2), {"a": describe_worker("a", rate), "b": describe_worker("a", rate / 2)}
        )
        for rate in (1.1**240 * 0.98, 1.1**240 * 1.02)
    }
    assert [machine.worker_speeds for machine in machines] == [()]


def test_worker_processes_report_every_rate(client):
    assert query_cluster_context(client).machine.flop_rate == Machine.flop_rate
    with dask.config.set({"lambdapack.measure-rates": True}):
        machine = query_cluster_context(client).machine
    assert 1e6 < machine.flop_rate < 1e13
    assert all(1e4 < r < 1e13 for r in (machine.read_rate, machine.copy_rate, machine.network_rate))
    assert 0 < machine.network_latency < 1
    assert query_cluster_context(client).machine.network_rate == math.inf


def test_only_a_large_call_measures_and_only_new_workers(new_client, monkeypatch):
    a = np.eye(8)
    with lp.trace():
        for x in a, da.from_array(a, chunks=4):
            lp.linalg.solve(x, x), lp.linalg.qr(x), lp.linalg.eigh(x), lp.linalg.lu_factor(x)
    assert get_measurements(new_client) == [None, None]

    lp.linalg.cholesky(da.from_array(a), tile=4)
    measurements = get_measurements(new_client)
    assert [m["attempts"] for m in measurements] == [1, 1]
    assert all(m["is_exact"] for m in measurements), measurements

    new_client.cluster.scale(3)
    new_client.wait_for_workers(3)
    query_cluster_context(new_client)
    assert [m in measurements for m in get_measurements(new_client)].count(False) == 1
    with type(new_client)(new_client.scheduler.address, set_as_default=False) as second:
        monkeypatch.setattr(second, "run_on_scheduler", None)
        assert query_cluster_context(second).machine == query_cluster_context(new_client).machine


def test_a_busy_worker_is_measured_again_when_idle(new_client):
    def block_thread():
        Event("started").set()
        Event("released").wait()

    future = new_client.submit(block_thread, workers=[min(list_workers(new_client))])
    Event("started").wait()
    for _ in range(2):
        assert query_cluster_context(new_client).machine.worker_speeds == ()
    states = [(m["is_exact"], m["attempts"]) for m in get_measurements(new_client)]
    assert states == [(False, 1), (True, 1)]
    Event("released").set()
    future.result()
    query_cluster_context(new_client)
    states = [(m["is_exact"], m["attempts"]) for m in get_measurements(new_client)]
    assert states == [(True, 2), (True, 1)]


@pytest.mark.parametrize("failure", ["hangs", "closes"])
def test_a_failing_worker_does_not_stall_the_query(new_client, monkeypatch, failure):
    failing = min(list_workers(new_client))

    async def load_blas(dask_worker):
        if dask_worker.address == failing:
            if failure == "closes":
                dask_worker.loop.add_callback(dask_worker.close)
            await asyncio.sleep(3600)
        return {}

    monkeypatch.setattr(probes, "load_blas", load_blas)
    monkeypatch.setattr(rates, "REPLY_TIMEOUT_SECONDS", 1)
    context = query_cluster_context(new_client)
    assert not context.workers[failing][rates.MEASUREMENT_KEY]["is_exact"]
    assert context.machine.worker_speeds == ()


@pytest.mark.parametrize(
    "slow_rates, runs_tasks",
    [({}, False), ({"network_rate": 1e5}, True), ({"read_rate": 1e5}, True)],
)
def test_the_limit_of_small_inputs_follows_the_rates(new_client, slow_rates, runs_tasks):
    values = {"flop_rate": 8e10, "read_rate": 1e10, "network_rate": 1e9} | slow_rates
    for state in new_client.cluster.scheduler.workers.values():
        state.extra[rates.MEASUREMENT_KEY] = {"rates": values, "is_exact": True, "attempts": 1}
    query_cluster_context(new_client)
    context = RoutineContext({}, a=da.ones((32, 32), chunks=16))
    assert context.prepare_inputs((32, 32))[0].is_local != runs_tasks
