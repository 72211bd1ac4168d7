"""`matmul` and `gram` beside dask.array, NumPy and ScaLAPACK."""

from operator import matmul
from typing import Any

import harness
import jobs
import scalapack

import lambdapack as lp


def compute_gram(x: Any) -> Any:
    return x.T @ x


def main() -> None:
    parser = harness.create_parser(
        __doc__, size=4096, chunks=[1024, 2048, 4096], parts=["matmul", "gram"]
    )
    options = parser.parse_args()
    n = options.size
    parts = {
        "matmul": (jobs.make_product_job(n), lp.linalg.matmul, matmul, "gemm"),
        "gram": (jobs.make_gram_job(n, n), lp.linalg.gram, compute_gram, "syrk"),
    }
    with harness.Benchmark(options) as bench:
        for name in options.parts:
            job, ours, peer, routine = parts[name]
            bench.compare(
                job,
                bench.tune_lambdapack(job, ours),
                bench.tune_dask_array(job, peer),
                bench.build_local("NumPy", job, peer),
                scalapack.build_contender(bench, routine, (n, n)),
            )


if __name__ == "__main__":
    main()
