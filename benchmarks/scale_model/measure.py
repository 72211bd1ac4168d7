"""Runs the jobs and prints their table. `__main__.py` starts it inside the model's namespaces."""

import argparse
import itertools
import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import harness
import network
import psutil
import scalapack
import throttle
from cases import CASES, ModelCase
from cluster import ModelCluster, throttle_threads
from options import ScaleModel, parse_options

import lambdapack as lp
from lambdapack.linalg.arrays import fetch_array
from lambdapack.runtime.recording import record_runs

COLUMNS = ["Job", "Order", "Implementation", "Seconds", "Speed-up over ScaLAPACK"]
COLUMNS += ["Of GEMM's rate", "Matrices sent", "Host CPU", "Predicted seconds"]
MPI_ENVIRONMENT = {
    "MPIR_CVAR_NOLOCAL": "1",  # No shared memory between ranks.
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "eth0",
}


@dataclass
class Measurement:
    """The resources that the model's processes use inside a `with` block."""

    implementation: str
    seconds: float = 0
    sent_bytes: float = 0
    cpu_seconds: float = 0
    predicted_seconds: float | None = None

    def __enter__(self) -> None:
        self._sent_before, self._cpu_before = network.get_sent_bytes(), _get_cpu_seconds()
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._start
        self.sent_bytes = network.get_sent_bytes() - self._sent_before
        cpu_after = _get_cpu_seconds().items()
        self.cpu_seconds = sum(total - self._cpu_before.get(pid, 0) for pid, total in cpu_after)


def _get_cpu_seconds() -> dict[int, float]:
    """Return the CPU time of each process in the model's PID namespace."""
    totals = {}
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess):
            totals[process.pid] = sum(process.cpu_times()[:2])
    return totals


class ModelRunner:
    """Measures each implementation. Orders are the model's, and other sizes are full-size."""

    def __init__(self, model: ScaleModel, options: argparse.Namespace) -> None:
        self._model, self._options = model, options
        self._driver = Path("/run/scalapack")
        if "scalapack" in options.sides:
            scalapack.build_driver(self._driver)
        if set(options.sides) != {"scalapack"}:
            self._cluster = ModelCluster(model)
            # The first run loads modules on the workers, and measures what lambdapack caches.
            warm_up = partial(lp.linalg.cholesky, tile=8)
            self._measure_on_cluster(Measurement("warm-up"), CASES["cholesky"], 64, warm_up)

    def measure_scalapack(self, case: ModelCase, n: int) -> Iterator[Measurement]:
        model, routine = self._model, case.scalapack_routine
        if routine is None:
            return
        side = math.isqrt(model.workers)
        for rows, cols in self._options.grids or [(side, model.workers // side)]:
            for block in self._options.blocks:
                result = Measurement(f"ScaLAPACK ({rows}×{cols}, blocks of {block})")
                arguments = [self._driver, routine, n, n, block // model.shrink, rows, cols]
                ranks = [
                    word
                    for host in range(rows * cols)
                    for word in (":", "-n", 1, *self._get_rank_prefix(host), *arguments)
                ]
                scalapack.run_driver(result.implementation, ranks[1:], MPI_ENVIRONMENT, result)
                yield result

    def measure_dask(self, case: ModelCase, n: int) -> Iterator[Measurement]:
        if case.run_dask:
            # dask.array pivots only inside chunks, which loses digits.
            tolerance_factor = n**2 if case.scalapack_routine in ("getrf", "getri") else 1
            result = Measurement("dask.array")
            self._measure_on_cluster(result, case, n, case.run_dask, tolerance_factor)
            yield result

    def measure_lambdapack(self, case: ModelCase, n: int) -> Iterator[Measurement]:
        for tile in self._options.tiles:
            run = partial(case.run_lambdapack, tile=tile // self._model.shrink or None)
            result = Measurement(f"lambdapack (tiles of {tile})" if tile else "lambdapack")
            self._measure_on_cluster(result, case, n, run, is_traced=True)
            yield result
            if self._options.kill:
                yield self._measure_with_kill(result, case, n, run)

    def _measure_with_kill(
        self, undisturbed: Measurement, case: ModelCase, n: int, run: Callable[..., Any]
    ) -> Measurement:
        timer = threading.Timer(undisturbed.seconds / 2, self._cluster.kill_last_worker)

        def run_with_kill(*inputs: Any) -> Any:
            timer.start()
            return run(*inputs)

        result = Measurement(f"{undisturbed.implementation}, one worker killed")
        self._measure_on_cluster(result, case, n, run_with_kill, is_traced=True)
        timer.join()
        self._cluster.restart_last_worker()
        result.implementation += f" ({result.seconds / undisturbed.seconds:.2f}× the time)"
        return result

    def _get_rank_prefix(self, host: int) -> list[str]:
        model = self._model
        rates = f"RANK_RATES={model.get_flop_rate(host)} {model.memory_bandwidth} {model.shrink}"
        return ["ip", "netns", "exec", network.get_namespace(host), "env", rates]

    def _measure_on_cluster(
        self,
        result: Measurement,
        case: ModelCase,
        n: int,
        run: Callable[..., Any],
        tolerance_factor: float = 1,
        is_traced: bool = False,
    ) -> None:
        """Time `run` from inputs on the workers to a result on the workers, and check it."""
        job, options = case.make_job(n), self._options
        chunk = options.chunks // self._model.shrink if options.chunks else math.ceil(n / 16)
        harness.wait_until_released(self._cluster.client)
        inputs = harness.persist_and_wait([matrix.to_dask(chunk) for matrix in job.inputs])
        tracing: AbstractContextManager[Any]
        tracing = lp.trace() if is_traced and options.trace else nullcontext()
        throttle_threads(self._model)
        with tracing as trace, record_runs(with_timings=False) as records, result:
            outputs = harness.persist_and_wait(run(*inputs))
        throttle.set_rates()
        if records:
            result.predicted_seconds = sum(record.plan.seconds for record in records)
        if trace:
            trace.save(options.trace)
        is_tuple = isinstance(outputs, tuple)
        values = tuple(map(fetch_array, outputs)) if is_tuple else fetch_array(outputs)
        residual = job.residual(values, *(matrix.to_numpy() for matrix in job.inputs))
        harness.require_accuracy(result.implementation, residual / tolerance_factor)


def print_row(cells: list[Any]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    model, options = parse_options()
    network.create_network(model)
    runner = ModelRunner(model, options)
    cluster_rate = sum(map(model.get_flop_rate, range(model.workers)))
    print(f"In a model: {model}\n")
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    sides = {"lambdapack": runner.measure_lambdapack, "dask": runner.measure_dask}
    for name, order in options.jobs:
        case, n = CASES[name], order // model.shrink
        results = list(runner.measure_scalapack(case, n)) if "scalapack" in options.sides else []
        best_seconds = min((result.seconds for result in results), default=None)
        others = (measure(case, n) for side, measure in sides.items() if side in options.sides)
        for result in itertools.chain(results, *others):
            figures = [
                f"{result.seconds:.1f}",
                f"{best_seconds / result.seconds:.2f}×" if best_seconds else "",
                f"{case.flop_coefficient * n**3 / cluster_rate / result.seconds:.0%}",
                f"{result.sent_bytes / (8 * n * n):.1f}",
                f"{result.cpu_seconds / result.seconds / harness.CORES:.0%}",
                f"{result.predicted_seconds:.1f}" if result.predicted_seconds else "",
            ]
            print_row([name, n * model.shrink, result.implementation, *figures])


if __name__ == "__main__":
    # The exit of PID 1 kills the cluster. An ordinary exit would wait for its processes.
    try:
        main()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
