"""The client's and the scheduler's time for a Cholesky on a large cluster, with empty kernels.

The workers are real, but share a few processes. Their tiles are views of a single zero, which are
pickled as a shape, so the workers exchange every message of the job and none of its bytes.

On a few cores the run lasts far longer than predicted, and the CPU time until its return includes
the heartbeats and progress reports of all that time.
"""

import argparse
import asyncio
import copyreg
import multiprocessing
import os
import resource
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import dask
import dask.array as da
import harness
import numpy as np
import psutil
from distributed import Client, Scheduler, Worker

import lambdapack as lp
from lambdapack.runtime.execution_context import assume_context, query_execution_context
from lambdapack.runtime.worker.loaders import RetilingLoader
from lambdapack.runtime.worker.task import SlotTable

COLUMNS = ["Until", "Elapsed, s", "Client CPU, s", "Scheduler CPU, s", "Mean worker CPU, s"]
COLUMNS += ["Predicted run, s", "Client and scheduler over predicted", "Tile", "Kernel calls"]
SERVER_OPTIONS: dict[str, Any] = {
    "host": "127.0.0.1",
    "dashboard": False,
    "dashboard_address": "127.0.0.1:0",
}
IDLE_SECONDS = 10
# The workers of one process share an event loop, which is busy for long periods.
SETTINGS = {
    "DASK_LOGGING__DISTRIBUTED": "error",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__GIL__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "1h",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1h",
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "10m",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}


def create_empty_tile(shape: tuple[int, ...], dtype: Any = float) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)


def remove_arithmetic(first_call_time: Synchronized) -> None:
    """Make this process's kernel calls, tile loads and tile transfers take no time or memory."""

    def return_operand(index: int) -> Any:
        def run_kernel(*tiles: np.ndarray, **_: Any) -> np.ndarray:
            if not first_call_time.value:
                first_call_time.value = time.time()
            return tiles[index]

        return run_kernel

    for name, index in {"potrf": 0, "trsm": 1, "syrk": 0, "gemm": 0}.items():
        getattr(lp.kernels, name).function = return_operand(index)
    SlotTable._can_donate = lambda *_: True
    RetilingLoader.load = lambda self, _: (create_empty_tile(self.shape), True)
    copyreg.pickle(np.ndarray, lambda tile: (create_empty_tile, (tile.shape, tile.dtype)))


def run_scheduler(addresses: multiprocessing.Queue) -> None:
    async def serve() -> None:
        async with Scheduler(port=0, **SERVER_OPTIONS) as scheduler:
            addresses.put(scheduler.address)
            await scheduler.finished()

    asyncio.run(serve())


def run_workers(address: str, count: int, threads: int, first_call_time: Synchronized) -> None:
    async def serve() -> None:
        async with Worker(address, nthreads=threads, memory_limit=0, **SERVER_OPTIONS) as worker:
            await worker.finished()

    async def serve_all() -> None:
        await asyncio.gather(*(serve() for _ in range(count)))

    os.nice(10)  # On a cluster, workers would not take the client's and the scheduler's cores.
    remove_arithmetic(first_call_time)
    asyncio.run(serve_all())


def measure_run(
    options: argparse.Namespace, servers: list[psutil.Process], first_call_time: Synchronized
) -> None:
    """Print a row when the first kernel is called, and another when the call returns.

    `servers` are the scheduler's process, and then those of the workers.
    """
    a = harness.persist_and_wait(da.zeros((options.size,) * 2, chunks=options.chunks))
    processes, plans = [psutil.Process(), *servers], []

    def get_cpu_seconds() -> np.ndarray:
        return np.array([sum(process.cpu_times()[:2]) for process in processes])

    def print_row(event: str, event_time: float) -> None:
        (plan,), (client, scheduler, *workers) = plans, get_cpu_seconds() - cpu_before
        scheduler -= idle_rate * (time.time() - start)
        cpu_seconds = client, scheduler, sum(workers) / options.workers
        seconds = " | ".join(f"{x:.2f}" for x in (event_time - start, *cpu_seconds, plan.seconds))
        sizes = f"{plan.tiles[0][0]} | {plan.call_count:,}"
        print(f"| {event} | {seconds} | {(client + scheduler) / plan.seconds:.0%} | {sizes} |")

    def report_first_call() -> None:
        while not first_call_time.value:
            time.sleep(0.05)
        print_row("First kernel call", first_call_time.value)

    # The workers' heartbeats occupy the scheduler with or without a job.
    time.sleep(IDLE_SECONDS)
    cpu_before = get_cpu_seconds()
    time.sleep(IDLE_SECONDS)
    idle_rate = (get_cpu_seconds() - cpu_before)[1] / IDLE_SECONDS
    print(
        f"The idle scheduler uses {idle_rate:.0%} of a core, which is subtracted.", file=sys.stderr
    )
    first_call_time.value = 0
    cpu_before, start = get_cpu_seconds(), time.time()
    context = query_execution_context()
    flop_rate, network_rate = 1e9 * options.gflops / options.threads, 1e9 * options.link
    machine = replace(context.machine, flop_rate=flop_rate, network_rate=network_rate)
    context = replace(context, machine=machine)
    # This dry run yields the plan, which the real run then finds in the cache.
    with assume_context(replace(context, skip_program=lambda plan, _: plans.append(plan) or [a])):
        lp.algorithms.cholesky(a)
    threading.Thread(target=report_first_call, daemon=True).start()
    with assume_context(context):
        lp.algorithms.cholesky(a)
    print_row("Return", time.time())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--size", type=int, default=100_000, help="the order of the matrix")
    add("--chunks", type=int, default=4096, help="the chunk size of the input")
    add("--workers", type=int, default=256)
    add("--threads", type=int, default=16, help="threads in each worker")
    add("--processes", type=int, default=8, help="the processes that hold the workers")
    add("--gflops", type=float, default=200, help="the GFLOP/s of a worker, for the planner")
    add("--link", type=float, default=1.25, help="the GB/s of its link, for the planner")
    add("--repeats", type=int, default=1, help="runs; only the first compiles and plans")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.update(SETTINGS)
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    spawner = multiprocessing.get_context("spawn")
    addresses, first_call_time = spawner.Queue(), spawner.Value("d", lock=False)
    servers: list[psutil.Process] = []

    with ExitStack() as cleanup:

        def start_process(target: Any, *args: Any) -> None:
            process = spawner.Process(target=target, args=args)
            process.start()
            cleanup.callback(process.kill)
            servers.append(psutil.Process(process.pid))

        start_process(run_scheduler, addresses)
        address = addresses.get(timeout=60)
        for part in np.array_split(range(options.workers), options.processes):
            start_process(run_workers, address, len(part), options.threads, first_call_time)
        client = cleanup.enter_context(Client(address))
        client.wait_for_workers(options.workers, timeout=600)
        # Rates that were measured on shared cores would not be a cluster's.
        cleanup.enter_context(dask.config.set({"lambdapack.measure-rates": False}))
        print(
            f"Cholesky {options.size} on {options.workers} workers of {options.threads} threads\n"
        )
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        for _ in range(options.repeats):
            measure_run(options, servers, first_call_time)


if __name__ == "__main__":
    main()
