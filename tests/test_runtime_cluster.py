"""Workers that cannot run a job, Dask's annotations, and kernels that kill their worker."""

import importlib
import os
import signal
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import KilledWorker, get_task_stream
from matrices import create_positive_definite, start_local_cluster
from stored_jobs import make_diagonal_program

import lambdapack as lp
from lambdapack.runtime import compatibility
from lambdapack.runtime.executors import worker_failures

HIDE_LAMBDAPACK = """
import sys

class Finder:
    def find_spec(name, *_):
        if name == "lambdapack":
            raise ModuleNotFoundError("No module named 'lambdapack'", name=name)

sys.meta_path.insert(0, Finder)
"""


@pytest.fixture(autouse=True)
def small_tasks():
    with dask.config.set({"lambdapack.task-seconds": 0}):
        yield


def test_workers_without_lambdapack_are_named_and_survive(tmp_path):
    small_input = lp.from_function(lambda i, j: np.eye(8)[i, j], (8, 8))
    with start_local_cluster(2) as client:
        broken, intact = workers = sorted(client.nthreads())
        client.run(exec, HIDE_LAMBDAPACK, {}, workers=[broken])
        with pytest.raises(lp.ClusterError, match=f"worker {broken}: lacks"):
            lp.save(da.ones((8, 8), chunks=2), tmp_path / "a.zarr")
        for a, tile in (small_input, None), (np.eye(8), 2):
            with (
                dask.config.set({"lambdapack.task-seconds": 0 if tile else 1}),
                pytest.raises(lp.ClusterError, match=f"worker {broken}: lacks") as caught,
            ):
                lp.linalg.cholesky(a, tile=tile)
            assert intact not in str(caught.value)
        with dask.annotate(workers=[intact]):
            np.testing.assert_array_equal(lp.linalg.cholesky(np.eye(8), tile=2), np.eye(8))
        with pytest.raises(lp.ClusterError, match=f"worker {broken}: lacks"):
            lp.save(da.ones((8, 8), chunks=2), tmp_path / "a.zarr")
        assert sorted(client.nthreads()) == workers


def test_workers_with_other_source_are_named(client, monkeypatch):
    monkeypatch.setattr(compatibility, "_get_verified", lambda *_: set())
    monkeypatch.setattr(compatibility, "_hash_own_source", lambda: "edited")
    with pytest.raises(lp.ClusterError, match=r"has lambdapack .* client has .*edited") as caught:
        lp.linalg.cholesky(np.eye(8), tile=2)
    assert all(address in str(caught.value) for address in client.nthreads())


def test_missing_or_outdated_kernel_module_is_named(client, tmp_path, monkeypatch):
    (tmp_path / "client_only.py").write_text("__version__ = '1'\ndef negate(a): return -a")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("client_only")
    program = make_diagonal_program(module.negate)
    with pytest.raises(lp.ClusterError, match=r"worker tcp.*cannot import client_only"):
        program(np.eye(4), tile=2)
    client.run(exec, f"import sys; sys.path.append({str(tmp_path)!r})")
    module.__version__ = "2"
    with pytest.raises(lp.ClusterError, match="has client_only 1, but the client has 2"):
        program(np.eye(4), tile=2)
    module.__version__ = "1"
    np.testing.assert_array_equal(program(np.eye(4), tile=2), -np.eye(4))
    monkeypatch.setattr(client, "run", None)  # The result of the check is cached.
    np.testing.assert_array_equal(program(np.eye(4), tile=2), -np.eye(4))
    del sys.modules["client_only"]


def test_import_inside_a_kernel_names_the_worker(client):
    with pytest.raises(ModuleNotFoundError, match="on worker tcp"):
        make_diagonal_program(lambda tile: __import__("absent_module"))(np.eye(4), tile=2)


@pytest.fixture(scope="module")
def named_cluster():
    with start_local_cluster(3, processes=False, set_as_default=False) as client:
        for name in 1, 2:
            client.sync(client.cluster.workers[name].set_resources, special=1)
        yield client


@pytest.fixture
def named_client(named_cluster):
    with named_cluster.as_current(), dask.config.set(scheduler=named_cluster):
        yield named_cluster


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ({"workers": [2]}, {2}),
        ({"workers": [0, 1], "resources": {"special": 1}}, {1}),
        ({"resources": {"special": 1}}, {1, 2}),
        ({"workers": lambda key: [0]}, {0}),
        ({"workers": "127.0.0.1"}, {0, 1, 2}),
        ({"workers": ["absent"], "allow_other_workers": True}, {0, 1, 2}),
    ],
)
def test_annotations_restrict_tasks(named_client, annotations, expected):
    a = create_positive_definite(24)
    with get_task_stream(named_client) as stream, dask.annotate(**annotations):
        factor = lp.linalg.cholesky(a, tile=4)
        worker_count = lp.algorithms.cholesky.plan(a).job.machine.workers
    np.testing.assert_allclose(factor, np.linalg.cholesky(a), atol=1e-12)
    allowed = {named_client.cluster.workers[name].address for name in expected}
    assert {task["worker"] for task in stream.data} <= allowed
    assert callable(annotations.get("workers")) or worker_count == len(expected)


@pytest.mark.parametrize("annotations", [{"workers": ["absent"]}, {"resources": {"special": 2}}])
def test_unsatisfiable_annotations_are_refused(named_client, annotations):
    with dask.annotate(**annotations), pytest.raises(lp.ClusterError, match="no worker satisfies"):
        lp.linalg.cholesky(np.eye(8), tile=2)


def test_priority_and_retries_annotations_reach_tasks(named_client):
    with dask.annotate(priority=-7, retries=2):
        factor = lp.linalg.cholesky(da.from_array(np.eye(8)), tile=2)
    tasks = named_client.cluster.scheduler.tasks
    annotations = [tasks[future.key].annotations for future in named_client.futures_of(factor)]
    assert {(round(entry["priority"]), entry["retries"]) for entry in annotations} == {(-7, 2)}


def test_only_running_adaptive_scaling_counts(named_client):
    adaptive = named_client.cluster.adapt(minimum=3, maximum=9, interval="1h")
    assert lp.algorithms.cholesky.plan((99, 99)).job.machine.workers == 9
    adaptive.stop()
    assert lp.algorithms.cholesky.plan((99, 99)).job.machine.workers == 3


def test_plan_can_be_printed_after_its_cluster_closes():
    with start_local_cluster(1, processes=False):
        plan = lp.algorithms.cholesky.plan((99, 99))
    assert "on 1 worker" in str(plan)


def make_killing_program():
    return make_diagonal_program(lambda tile: os.kill(os.getpid(), signal.SIGKILL))


def test_killing_kernel_raises_and_leaves_the_cluster_usable(monkeypatch):
    """With this timeout, Dask would close the nanny during each restart."""
    monkeypatch.setattr(worker_failures, "MAX_CONSECUTIVE_RETRIES", 1)
    settings = {"deploy.lost-worker-timeout": "1ms", "scheduler.allowed-failures": 0}
    with (
        dask.config.set({f"distributed.{name}": value for name, value in settings.items()}),
        start_local_cluster(1, silence_logs="CRITICAL") as client,
    ):
        with pytest.raises(KilledWorker):
            make_killing_program()(np.eye(4), tile=2)
        np.testing.assert_array_equal(lp.linalg.cholesky(np.eye(8), tile=2), np.eye(8))
        with dask.annotate(workers=[0]), pytest.raises((lp.ClusterError, KilledWorker)):
            make_killing_program()(np.eye(4), tile=2)
        client.wait_for_workers(1, timeout=60)


def test_killing_kernel_raises_if_no_nanny_restarts_the_worker(monkeypatch):
    monkeypatch.setattr(worker_failures, "NO_WORKERS_TIMEOUT_SECONDS", 0.1)
    with start_local_cluster(0) as client:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", client.scheduler.address]
        options = ["--no-nanny", "--no-dashboard", "--nthreads=1", "--host=127.0.0.1"]
        options += ["--dashboard-address=127.0.0.1:0"]
        with subprocess.Popen([*command, *options]) as worker:
            try:
                with pytest.raises(lp.ClusterError, match="all workers have died"):
                    make_killing_program()(np.eye(4), tile=2)
            finally:
                worker.kill()
