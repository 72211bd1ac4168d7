"""Workers that die, join and leave, and a scheduler that dies."""

import os
import signal
import subprocess
import sys
import threading

import dask
import numpy as np
import pytest
from chaos import run_with_kills, slow_cholesky, wait_until
from distributed import Client
from matrices import assert_small_error, create_positive_definite, start_local_cluster

import lambdapack as lp


def test_killed_workers_lose_nothing(tmp_path):
    with start_local_cluster() as client:
        assert all(run_with_kills(client, seed, tmp_path) for seed in range(4))


def test_a_task_outlives_more_deaths_than_dask_allows(tmp_path):
    @lp.kernel
    def kill_worker_twice(a):
        if (deaths := len(list(tmp_path.iterdir()))) < 2:
            (tmp_path / str(deaths)).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return a + 1

    @lp.program
    def program(A: lp.Tiles):
        A[0, 0] = kill_worker_twice(A[0, 0])
        A[1, 0] = lp.kernels.add(A[0, 0], A[1, 0])
        return A

    with dask.config.set({"distributed.scheduler.allowed-failures": 0}), start_local_cluster(1):
        np.testing.assert_array_equal(program(np.ones((2, 1)), tile=1), [[2], [3]])


SCHEDULER_WITH_A_WORKER = """
import time
from distributed import LocalCluster
cluster = LocalCluster(
    1, threads_per_worker=1, processes=False, host="127.0.0.1", protocol="tcp://",
    dashboard_address="127.0.0.1:0",
)
print(cluster.scheduler_address, flush=True)
time.sleep(120)
"""


def test_a_call_that_loses_its_scheduler_raises_and_can_resume(tmp_path):
    command = [sys.executable, "-c", SCHEDULER_WITH_A_WORKER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as scheduler:
        scheduler_pid = scheduler.pid

        @lp.kernel
        def kill_scheduler(a):
            if a[0, 0] == 2 and os.getpid() == scheduler_pid:
                os.kill(scheduler_pid, signal.SIGKILL)
            return a + 1

        @lp.program
        def program(A: lp.Tiles):
            for i in range(A.grid[0]):
                A[i, 0] = kill_scheduler(A[i, 0])
            return A

        a = np.arange(5.0)
        try:
            with Client(scheduler.stdout.readline().strip(), timeout=5):
                for checkpoint in tmp_path, None:  # The second call finds it already dead.
                    with pytest.raises(lp.ClusterError, match="lost its scheduler"):
                        program(a, tile=1, recipe=[], checkpoint=checkpoint)
        finally:
            scheduler.kill()
    np.testing.assert_array_equal(program(a, tile=1, recipe=[], checkpoint=tmp_path), a + 1)


def test_an_adaptive_cluster_follows_the_work():
    a, sizes, done = create_positive_definite(240), [], threading.Event()
    with start_local_cluster(0, processes=False) as client:
        client.cluster.adapt(
            minimum=0, maximum=4, interval="50ms", target_duration="200ms", wait_count=2
        )

        def record_sizes():
            while not done.wait(0.05):
                sizes.append(len(client.cluster.scheduler.workers))

        watcher = threading.Thread(target=record_sizes)
        watcher.start()
        try:
            factor = slow_cholesky(a, tile=16)
            wait_until(lambda: not sizes[-1])
        finally:
            done.set()
            watcher.join()
    assert_small_error(factor @ factor.T - a, a)
    assert max(sizes) >= 3 and sizes[-1] == 0
