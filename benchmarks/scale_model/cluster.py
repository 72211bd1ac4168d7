"""The model's Dask cluster. Its processes are forked from a server that has imported everything."""

import asyncio
import gc
import multiprocessing
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

import network
import throttle
from distributed import Client, Scheduler, Worker
from options import ScaleModel

SCHEDULER_ADDRESS = f"tcp://{network.SCHEDULER_HOST}:{network.SCHEDULER_PORT}"
SERVER_OPTIONS: dict[str, Any] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


class ModelCluster:
    """A scheduler and workers, which end with the model's PID namespace."""

    def __init__(self, model: ScaleModel) -> None:
        self._model = model
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["__main__", "dask.array", "distributed.http.routing"])
        self._start_process(_run_scheduler)
        self.client = Client(SCHEDULER_ADDRESS, timeout=300)
        for host in range(model.workers):
            self._start_worker(host)
        self.client.wait_for_workers(model.workers, timeout=600)

    def kill_last_worker(self) -> None:
        self._last_worker.kill()

    def restart_last_worker(self) -> None:
        self._last_worker.join()
        self._start_worker(self._model.workers - 1)
        self.client.wait_for_workers(self._model.workers, timeout=600)

    def _start_worker(self, host: int) -> None:
        self._last_worker = self._start_process(_run_worker, self._model, host)

    def _start_process(self, target: Callable[..., None], *args: Any) -> BaseProcess:
        process = self._context.Process(target=target, args=args)
        process.start()
        return process


def throttle_threads(model: ScaleModel, host: int | None = None) -> None:
    """Give this process's threads the rates of worker `host`, or those of the client."""
    flop_rate = model.get_flop_rate(host) / model.threads
    throttle.set_rates(flop_rate, model.memory_bandwidth, model.shrink)


def _run_scheduler() -> None:
    _serve(Scheduler, host=network.SCHEDULER_HOST, port=network.SCHEDULER_PORT)


def _run_worker(model: ScaleModel, host: int) -> None:
    network.enter_host(host)
    throttle_threads(model, host)
    _serve(
        Worker,
        SCHEDULER_ADDRESS,
        host=network.get_host_address(host),
        name=str(host),
        nthreads=model.threads,
        memory_limit=model.memory_limit,
        local_directory=f"/run/worker{host}",
    )


def _serve(server_type: type[Scheduler] | type[Worker], *args: Any, **options: Any) -> None:
    async def run_server() -> None:
        async with server_type(*args, **SERVER_OPTIONS, **options) as server:
            await server.finished()

    gc.freeze()  # A collection would copy the pages that are shared with the fork server.
    asyncio.run(run_server())
