"""Times the implementations of a job in turn, checks each result, and prints medians and ratios.

A script defines a `BenchmarkJob` or takes one from `jobs.py`, builds a `Contender` for each
implementation, and passes them to `Benchmark.compare`, lambdapack's first. See `cholesky.py`.
"""

import argparse
import gc
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

import dask
import numpy as np
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS before a cluster changes the environment)
from dask.system import CPU_COUNT as CORES
from distributed import Client, futures_of, wait
from threadpoolctl import threadpool_info, threadpool_limits

import lambdapack as lp
import lambdapack.linalg  # As with dask.array, import time is not measured.

# Worker processes, and threads in each.
LAYOUTS = {"threads": (1, CORES), "processes": (CORES, 1)}
RESIDUAL_LIMIT = 30


@dataclass(frozen=True)
class RandomMatrix:
    """A dense pseudo-random matrix, of which any process can generate any block."""

    shape: tuple[int, int]
    seed: int = 0
    symmetric: bool = False
    shift: float = 0

    def __call__(self, rows: slice, cols: slice) -> np.ndarray:
        i, j = np.arange(rows.start, rows.stop), np.arange(cols.start, cols.stop)
        left = 2 + np.sin(i + 0.1 * self.seed)
        right = 2 + np.sin(j + 0.1 * self.seed + (0 if self.symmetric else 0.05))
        # The low digits of a product look random.
        block = np.outer(left, right) * 2**20
        block -= np.rint(block)
        diagonal = np.intersect1d(i, j)
        block[diagonal - rows.start, diagonal - cols.start] += self.shift
        return block

    def to_numpy(self) -> np.ndarray:
        return self(slice(0, self.shape[0]), slice(0, self.shape[1]))

    def to_dask(self, chunks: Any = None) -> Any:
        return lp.from_function(self, self.shape, chunks=chunks)


def make_positive_definite(n: int) -> RandomMatrix:
    return RandomMatrix((n, n), symmetric=True, shift=n)


def make_probe(n: int) -> np.ndarray:
    return np.random.default_rng(n).standard_normal(n)


def compute_scaled_residual(actual: Any, expected: Any, n: int) -> float:
    """Return ‖actual − expected‖ / (n ε ‖expected‖), for two products with a probe vector."""
    actual, expected = dask.compute(actual, expected)
    epsilon = np.finfo(float).eps
    return float(np.linalg.norm(actual - expected) / (n * epsilon * np.linalg.norm(expected)))


@dataclass(frozen=True)
class BenchmarkJob:
    """`residual(result, *inputs)` receives NumPy or Dask arrays, as the contender uses."""

    title: str
    inputs: Sequence[RandomMatrix]
    residual: Callable[..., float]


@dataclass(frozen=True)
class Contender:
    """One implementation. `measure` runs it once, checks its result, and returns the seconds."""

    name: str
    measure: Callable[[], float]


def require_accuracy(name: str, residual: float) -> None:
    if not residual < RESIDUAL_LIMIT:
        raise RuntimeError(f"{name} gave a wrong result: the scaled residual is {residual:.3g}")


def require_threads(name: str, thread_counts: Iterable[int], expected: int) -> None:
    if (counts := set(thread_counts)) != {expected}:
        raise RuntimeError(f"{name} has {counts} BLAS threads, not {expected}")


def time_call(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """Return the result of `function(*args)` and the seconds that it took."""
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def select_fastest(contenders: Sequence[Contender]) -> Contender:
    """Return the fastest by the better of two trials, which are not among the reported runs."""
    if len(contenders) == 1:
        return contenders[0]
    return min(
        contenders,
        key=lambda contender: min(_measure_and_log(contender), _measure_and_log(contender)),
    )


def create_parser(
    description: str | None, size: int, chunks: Sequence[int], parts: Iterable[str] = ()
) -> argparse.ArgumentParser:
    """Return a parser of the common options. Giving one value for a setting skips its search."""
    options = argparse.ArgumentParser(description=description)
    add = options.add_argument
    add("--size", type=int, default=size, help="the order of the matrix")
    add("--repeats", type=int, default=5, help="timed runs of each contender")
    add("--chunks", type=int, nargs="+", default=chunks, help="dask.array's chunk sizes to try")
    layouts: dict[str, Any] = {"nargs": "+", "choices": list(LAYOUTS), "default": list(LAYOUTS)}
    add("--layouts", **layouts, help="dask.array's worker layouts to try")
    add("--our-layouts", **layouts, help="lambdapack's worker layouts to try")
    add("--blocks", type=int, nargs="+", default=[64, 128, 256], help="ScaLAPACK's blocks to try")
    if parts:
        add("--parts", nargs="+", choices=list(parts), default=list(parts), help="what to run")
    return options


@contextmanager
def start_cluster(
    layout: str | tuple[int, int], memory_limit: int | str = 0, default: bool = True
) -> Iterator[Client]:
    """Start a cluster on loopback. Its workers spill only if they have a `memory_limit`."""
    workers, threads = LAYOUTS[layout] if isinstance(layout, str) else layout
    with Client(
        n_workers=workers,
        threads_per_worker=threads,
        memory_limit=memory_limit,
        set_as_default=default,
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address="127.0.0.1:0",
        silence_logs="ERROR",
    ) as client:
        client.run(_get_blas_thread_counts)  # Makes each worker import this file and its libraries.
        yield client


class Benchmark(ExitStack):
    """Builds and compares contenders, and owns the clusters that they run on."""

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self.options = options
        self._clients: dict[str, Client] = {}

    def tune_lambdapack(
        self, job: BenchmarkJob, run: Callable[..., Any], chunks: Any = None
    ) -> Contender:
        """Return lambdapack in its fastest worker layout."""
        layouts = self.options.our_layouts
        return select_fastest(
            [self.build_on_cluster("lambdapack", job, run, layout, chunks) for layout in layouts]
        )

    def tune_dask_array(
        self, job: BenchmarkJob, run: Callable[..., Any], chunks: Sequence[Any] = ()
    ) -> Contender:
        """Return dask.array in its fastest layout and chunks, from `chunks` or `--chunks`."""
        return select_fastest(
            [
                self.build_on_cluster("dask.array", job, run, layout, size)
                for layout in self.options.layouts
                for size in chunks or self.options.chunks
            ]
        )

    def build_on_cluster(
        self, name: str, job: BenchmarkJob, run: Callable[..., Any], layout: str, chunks: Any
    ) -> Contender:
        """Time `run` from inputs on the workers to a result on the workers."""
        name += f" ({layout}, chunks of {chunks})" if chunks else f" ({layout})"

        def measure() -> float:
            if layout not in self._clients:
                # Not the default client, or a later local contender would run on it.
                self._clients[layout] = self.enter_context(start_cluster(layout, default=False))
            client = self._clients[layout]
            with client.as_current(), dask.config.set(scheduler=client):
                inputs = persist_and_wait([matrix.to_dask(chunks) for matrix in job.inputs])
                result, seconds = time_call(lambda *a: persist_and_wait(run(*a)), *inputs)
                require_threads(name, chain(*client.run(_get_blas_thread_counts).values()), 1)
                require_accuracy(name, job.residual(result, *inputs))
            del inputs, result
            wait_until_released(client)
            return seconds

        return Contender(name, measure)

    def build_local(
        self,
        name: str,
        job: BenchmarkJob,
        run: Callable[..., Any],
        finish: Callable[[Any], Any] = lambda result: result,
    ) -> Contender:
        """Time `run` in this process with BLAS on all cores, on Fortran-ordered copies.

        `run` may overwrite them. `finish` converts its result to the job's form, and is not timed.
        """

        def measure() -> float:
            inputs = [matrix.to_numpy() for matrix in job.inputs]
            copies = [np.array(matrix, order="F") for matrix in inputs]
            with threadpool_limits(CORES, "blas"):
                require_threads(name, _get_blas_thread_counts(), CORES)
                result, seconds = time_call(run, *copies)
            require_accuracy(name, job.residual(finish(result), *inputs))
            return seconds

        return Contender(name, measure)

    def compare(self, job: BenchmarkJob, *contenders: Contender | None) -> None:
        """Print a Markdown table. A contender that is not installed is None, and is skipped."""
        present = [contender for contender in contenders if contender]
        rounds = [
            [_measure_and_log(contender) for contender in present]
            for _ in range(self.options.repeats)
        ]
        columns = list(zip(*rounds))
        print(f"\n{job.title} on {CORES} cores, medians of {len(rounds)} runs:\n")
        print("| Implementation | Seconds | Range | lambdapack's speed-up |\n|---|---|---|---|")
        for contender, times in zip(present, columns):
            ratio = median(times) / median(columns[0])
            spread = f"{min(times):.2f}–{max(times):.2f}"
            print(
                f"| {contender.name} | {median(times):.2f} | {spread} | {ratio:.2f}× |", flush=True
            )


def get_peak_rss() -> int:
    """Return this process's peak resident set size in bytes (Linux)."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_peak_bytes(
    job: BenchmarkJob, run: Callable[..., Any], layout: str, warm_up: BenchmarkJob
) -> int:
    """Return the summed growth of new workers' peak memory during `run` (Linux).

    `warm_up` is a small job that first loads the libraries and BLAS's buffers.
    """

    def reset_peak_rss() -> None:
        Path("/proc/self/clear_refs").write_text("5")

    with start_cluster(layout) as client:
        for current in warm_up, job:
            inputs = persist_and_wait([matrix.to_dask() for matrix in current.inputs])
            client.run(reset_peak_rss)
            before = sum(client.run(get_peak_rss).values())
            result = persist_and_wait(run(*inputs))
            growth = sum(client.run(get_peak_rss).values()) - before
            require_accuracy(current.title, current.residual(result, *inputs))
            del inputs, result
            wait_until_released(client)
    return growth


def _get_blas_thread_counts() -> list[int]:
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def persist_and_wait(arrays: Any) -> Any:
    (arrays,) = dask.persist(arrays)
    if futures := futures_of(arrays):
        wait(futures)
    return arrays


def wait_until_released(client: Client) -> None:
    """Wait for the last run's keys to be released, so that the next run is not slowed."""
    gc.collect()
    deadline = time.monotonic() + 10
    while any(client.has_what().values()) and time.monotonic() < deadline:
        time.sleep(0.05)


def _measure_and_log(contender: Contender) -> float:
    seconds = contender.measure()
    print(f"{seconds:8.3f} s  {contender.name}", file=sys.stderr)
    return seconds
