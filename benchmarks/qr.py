"""QR of a tall matrix beside dask.array and ScaLAPACK, and of a square one beside LAPACK."""

from dataclasses import dataclass
from functools import partial

import dask.array as da
import harness
import jobs
import numpy as np
import scalapack
from scipy.linalg.lapack import dgeqrt

import lambdapack as lp

PARTS = ["tall", "tall-r", "square"]
#: Added to every element, which decides how many passes the Gram-based algorithm needs.
MEANS = {"centred": 0.0, "positive": 0.5}


@dataclass(frozen=True)
class UniformMatrix(harness.RandomMatrix):
    mean: float = 0

    def __call__(self, rows: slice, cols: slice) -> np.ndarray:
        return super().__call__(rows, cols) + self.mean


def run_dgeqrt(a: np.ndarray, block: int) -> np.ndarray:
    return dgeqrt(block, a, overwrite_a=True)[0]


def main() -> None:
    parser = harness.create_parser(__doc__, size=4096, chunks=[5000, 12500, 25000], parts=PARTS)
    parser.add_argument("--tall", type=int, nargs=2, default=[400_000, 256], help="rows, columns")
    parser.add_argument("--elements", nargs="+", choices=list(MEANS), default=list(MEANS))
    options = parser.parse_args()
    rows, cols = shape = tuple(options.tall)
    chunks = [(height, cols) for height in options.chunks]
    r_only = partial(lp.linalg.qr, mode="r")
    with harness.Benchmark(options) as bench:
        for kind in options.elements:
            a, title = UniformMatrix(shape, mean=MEANS[kind]), f"{rows}×{cols}, {kind} elements"
            if "tall" in options.parts:
                job = jobs.make_qr_job(a, title)
                bench.compare(
                    job,
                    bench.tune_lambdapack(job, lp.linalg.qr, chunks[-1]),
                    bench.tune_dask_array(job, da.linalg.tsqr, chunks),
                )
            if "tall-r" in options.parts:
                job = jobs.make_r_job(a, title)
                bench.compare(
                    job,
                    bench.tune_lambdapack(job, r_only, chunks[-1]),
                    bench.tune_dask_array(job, lambda a: da.linalg.tsqr(a)[1], chunks),
                    scalapack.build_contender(bench, "geqrf", shape),
                )
        if "square" in options.parts:
            n = options.size
            job = jobs.make_r_job(harness.RandomMatrix((n, n)), f"{n}×{n}")
            threaded = [
                bench.build_local(
                    f"threaded dgeqrt (blocks of {block})",
                    job,
                    partial(run_dgeqrt, block=block),
                    finish=np.triu,
                )
                for block in options.blocks
            ]
            bench.compare(
                job,
                bench.tune_lambdapack(job, r_only),
                harness.select_fastest(threaded),
                scalapack.build_contender(bench, "geqrf", (n, n)),
            )


if __name__ == "__main__":
    main()
