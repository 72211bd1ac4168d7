"""Cholesky beside dask.array, threaded LAPACK and ScaLAPACK; from small chunks; and its memory."""

from functools import partial

import dask.array as da
import harness
import jobs
import numpy as np
import scalapack
from scipy.linalg.lapack import dpotrf

import lambdapack as lp

PARTS = ["speed", "small-chunks", "memory"]
SMALL_CHUNKS = 256


def run_dpotrf(a: np.ndarray) -> np.ndarray:
    return dpotrf(a, lower=True, overwrite_a=True, clean=False)[0]


def main() -> None:
    parser = harness.create_parser(__doc__, size=8192, chunks=[512, 1024, 2048], parts=PARTS)
    options = parser.parse_args()
    n, ours, peer = options.size, lp.linalg.cholesky, partial(da.linalg.cholesky, lower=True)
    with harness.Benchmark(options) as bench:
        if "speed" in options.parts:
            job = jobs.make_cholesky_job(n)
            bench.compare(
                job,
                bench.tune_lambdapack(job, ours),
                bench.tune_dask_array(job, peer),
                bench.build_local("threaded dpotrf", job, run_dpotrf, finish=np.tril),
                scalapack.build_contender(bench, "potrf", (n, n)),
            )
        if "small-chunks" in options.parts:
            small = jobs.make_cholesky_job(n, "Cholesky from small chunks")
            bench.compare(
                small,
                bench.tune_lambdapack(small, ours, SMALL_CHUNKS),
                bench.tune_dask_array(small, peer, [SMALL_CHUNKS]),
            )
    if "memory" in options.parts:
        print(f"\nPeak memory beyond the input, n = {n}:\n")
        print("| Layout | MB | Of the result |\n|---|---|---|")
        for layout in options.our_layouts:
            peak = harness.measure_peak_bytes(
                jobs.make_cholesky_job(n), ours, layout, warm_up=jobs.make_cholesky_job(n // 4)
            )
            print(f"| {layout} | {peak / 1e6:.0f} | {peak / (8 * n * n):.2f}× |")


if __name__ == "__main__":
    main()
