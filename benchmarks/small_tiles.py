"""Cholesky on tiles of 32: kernel calls a second beside dask.array, start-up time and memory."""

import math
import time
from functools import partial

import dask.array as da
import harness
import jobs
import psutil

import lambdapack as lp

TILE = 32


def count_kernel_calls(grid: int) -> int:
    return math.comb(grid + 2, 3)


def time_large_grid(grid: int, layout: str) -> None:
    """The scheduler is in the client's process, so its memory counts too."""
    n, process = grid * TILE, psutil.Process()
    with harness.start_cluster(layout) as client:
        a = harness.persist_and_wait(harness.make_positive_definite(n).to_dask())
        before, start = process.memory_info().rss, time.time()
        factor = lp.linalg.cholesky(a, tile=TILE)
        seconds, rss_growth = time.time() - start, process.memory_info().rss - before
        groups = client.run_on_scheduler(
            lambda dask_scheduler: [(g.name, g.start) for g in dask_scheduler.task_groups.values()]
        )
        first = min(task_start for name, task_start in groups if task_start > start) - start
        # lambdapack's products read the tiles in place. Dask's would create a task for each.
        v = harness.make_probe(n)
        product = lp.linalg.matmul(factor, lp.linalg.matmul(v, factor).compute())
        harness.require_accuracy("lambdapack", harness.compute_scaled_residual(product, a @ v, n))
    print(
        f"| {grid} | {count_kernel_calls(grid):,} | {first:.2f} | {seconds:.1f} "
        f"| {count_kernel_calls(grid) / seconds:,.0f} | {rss_growth / 1e6:.0f} |",
        flush=True,
    )


def main() -> None:
    parser = harness.create_parser(__doc__, size=30 * TILE, chunks=[TILE])
    parser.add_argument("--grids", type=int, nargs="*", default=[100, 200])
    options = parser.parse_args()
    print("| Grid | Calls | First kernel, s | Seconds | Calls a second | Client's growth, MB |")
    print("|---|---|---|---|---|---|")
    for grid in options.grids:
        time_large_grid(grid, options.our_layouts[-1])
    if options.repeats:
        small = jobs.make_cholesky_job(
            options.size, f"Cholesky of {count_kernel_calls(options.size // TILE)} calls"
        )
        with harness.Benchmark(options) as bench:
            bench.compare(
                small,
                bench.tune_lambdapack(small, partial(lp.linalg.cholesky, tile=TILE)),
                bench.tune_dask_array(small, partial(da.linalg.cholesky, lower=True)),
            )


if __name__ == "__main__":
    main()
