"""The model's jobs on square matrices, with each implementation's call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import harness
import jobs

import lambdapack as lp


@dataclass(frozen=True)
class ModelCase:
    make_job: Callable[[int], harness.BenchmarkJob]
    flop_coefficient: float  # the textbook's flop count over n³
    run_lambdapack: Callable[..., Any]
    run_dask: Callable[..., Any] | None
    scalapack_routine: str | None


def _make_r_job(n: int) -> harness.BenchmarkJob:
    return jobs.make_r_job(harness.RandomMatrix((n, n)), f"{n}×{n}")


def _make_qr_job(n: int) -> harness.BenchmarkJob:
    return jobs.make_qr_job(harness.RandomMatrix((n, n)), f"{n}×{n}")


def _solve_least_squares(a: Any, b: Any, **options: Any) -> Any:
    return lp.linalg.lstsq(a, b, **options)[0]


CASES = {
    "matmul": ModelCase(jobs.make_product_job, 2, lp.linalg.matmul, da.matmul, "gemm"),
    "cholesky": ModelCase(
        jobs.make_cholesky_job,
        1 / 3,
        lp.linalg.cholesky,
        partial(da.linalg.cholesky, lower=True),
        "potrf",
    ),
    "lu": ModelCase(jobs.make_lu_job, 2 / 3, lp.linalg.lu_factor, da.linalg.lu, "getrf"),
    "solve": ModelCase(jobs.make_solve_job, 2 / 3, lp.linalg.solve, da.linalg.solve, "getrf"),
    "qr": ModelCase(_make_r_job, 4 / 3, partial(lp.linalg.qr, mode="r"), None, "geqrf"),
    "qr-with-q": ModelCase(_make_qr_job, 8 / 3, lp.linalg.qr, None, None),
    "lstsq": ModelCase(jobs.make_solve_job, 4 / 3, _solve_least_squares, None, "geqrf"),
    "inv": ModelCase(jobs.make_inverse_job, 2, lp.linalg.inv, da.linalg.inv, "getri"),
}
