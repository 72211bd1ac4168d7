"""Kills a cluster's workers at seeded moments while it factors a matrix.

`python tests/chaos.py KILLS SEED` runs until KILLS workers have died during a job.
"""

import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
from matrices import assert_small_error, create_positive_definite, start_local_cluster

import lambdapack as lp


@lp.kernel(overwrites="c")
def slow_update(c, a, b):
    time.sleep(0.01)
    c -= a @ b.T
    return c


@lp.program
def slow_cholesky(A: lp.Tiles):
    assert A.rows == A.cols
    L = lp.zeros_like(A)
    for k in range(A.grid[0]):
        L[k, k] = lp.kernels.potrf(A[k, k])
        for i in range(k + 1, A.grid[0]):
            L[i, k] = lp.kernels.trsm(L[k, k], A[i, k], side="right", trans="T")
            for j in range(k + 1, i + 1):
                A[i, j] = slow_update(A[i, j], L[i, k], L[j, k])
    return L


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run_with_kills(client, seed, directory):
    """Run and check one job while killing one worker or all. Return how many died during it."""
    rng, a = random.Random(seed), create_positive_definite(80, seed=seed)
    client.wait_for_workers(len(client.cluster.workers))
    client.run(lambda: __import__("lambdapack.runtime") and None, on_error="ignore")
    pids = [nanny.pid for nanny in client.cluster.workers.values()]
    target_pids, killed = pids if seed % 2 else [rng.choice(pids)], []

    def kill_workers():
        for pid in target_pids:
            os.kill(pid, signal.SIGKILL)
            killed.append(pid)

    argument = da.from_array(a, chunks=30) + 0 if seed % 4 == 2 else a
    checkpoint = directory / f"checkpoint-{seed}" if seed % 3 == 1 else None
    timer = threading.Timer(rng.uniform(0, 0.8), kill_workers)
    timer.start()
    with dask.config.set({"lambdapack.task-seconds": 0}):
        factor = np.asarray(slow_cholesky(argument, tile=8, checkpoint=checkpoint))
    timer.cancel()
    kill_count = len(killed)
    timer.join()
    assert_small_error(factor @ factor.T - a, a)
    nannies = client.cluster.workers.values()
    wait_until(lambda: not any(nanny.pid in (None, *killed) for nanny in nannies))
    return kill_count


if __name__ == "__main__":
    with (
        start_local_cluster(silence_logs="CRITICAL") as client,
        tempfile.TemporaryDirectory() as directory,
    ):
        kills, seed = 0, int(sys.argv[2])
        while kills < int(sys.argv[1]):
            kills += run_with_kills(client, seed, Path(directory))
            print(f"seed {seed}: {kills} of {kills} kills survived", flush=True)
            seed += 1
