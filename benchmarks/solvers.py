"""LU beside dask.array, threaded LAPACK and ScaLAPACK, and `solve` beside SciPy."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import harness
import jobs
import numpy as np
import scalapack
import scipy.linalg
from threadpoolctl import threadpool_limits

import lambdapack as lp

PARTS = ["lu", "solve"]


def build_solve_contender(name: str, solve: Callable[..., Any], a: np.ndarray) -> harness.Contender:
    """Time `solve` on NumPy arrays, on this process's threads."""
    b = harness.make_probe(len(a))

    def measure() -> float:
        with threadpool_limits(harness.CORES, "blas"), dask.config.set(scheduler="threads"):
            x, seconds = harness.time_call(solve, a, b)
        harness.require_accuracy(name, jobs.compute_backward_error(a, x, b))
        return seconds

    return harness.Contender(name, measure)


def main() -> None:
    parser = harness.create_parser(__doc__, size=8192, chunks=[1024, 2048], parts=PARTS)
    options = parser.parse_args()
    n = options.size
    warnings.simplefilter("ignore", da.PerformanceWarning)  # about the checks' products
    with harness.Benchmark(options) as bench:
        if "solve" in options.parts:
            a = np.random.default_rng(0).standard_normal((n, n))
            bench.compare(
                harness.BenchmarkJob(f"solve, n = {n}, one right-hand side", [], float),
                build_solve_contender("lambdapack", lp.linalg.solve, a),
                build_solve_contender(
                    "lambdapack, refine=False", partial(lp.linalg.solve, refine=False), a
                ),
                build_solve_contender("SciPy", partial(scipy.linalg.solve, assume_a="general"), a),
            )
            del a
        if "lu" in options.parts:
            job = jobs.make_lu_job(n)
            dgetrf = partial(scipy.linalg.lu_factor, overwrite_a=True, check_finite=False)
            bench.compare(
                job,
                bench.tune_lambdapack(job, lp.linalg.lu_factor),
                bench.tune_dask_array(job, da.linalg.lu),
                bench.build_local("threaded dgetrf", job, dgetrf),
                scalapack.build_contender(bench, "getrf", (n, n)),
            )


if __name__ == "__main__":
    main()
