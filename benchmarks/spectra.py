"""Eigenvalues and singular values beside SciPy and dask.array.

`--size` is the order for `svdvals` and the decompositions with vectors. The other jobs scale with
it: at 4096, `eigvalsh` has order 8192, the tall matrix 400000×256, and the leading triplets come
from 50000×5000.
"""

import functools
from collections.abc import Callable
from typing import Any

import dask.array as da
import harness
import numpy as np
import scipy.linalg
import scipy.sparse.linalg
from threadpoolctl import threadpool_limits

import lambdapack as lp

TRIPLETS, TOLERANCE = 20, 1e-10
UNCHECKED = {"check_finite": False, "overwrite_a": True}


def compute_values_residual(values: Any, a: Any) -> float:
    """The squares of eigenvalues, or of singular values, add up to those of the entries."""
    return harness.compute_scaled_residual((values**2).sum(), (a**2).sum(), len(values))


def compute_eigh_residual(result: Any, a: Any) -> float:
    values, vectors = result
    return compute_svd_residual((vectors, values, vectors.T), a)


def compute_svd_residual(result: Any, a: Any) -> float:
    (u, s, vh), x = result, harness.make_probe(a.shape[1])
    pairs = (u @ (s * (vh @ x)), a @ x), (u.T @ (u @ x), x), (vh.T @ (vh @ x), x)
    return max(harness.compute_scaled_residual(*pair, len(x)) for pair in pairs)


def compare_with_scipy(
    bench: harness.Benchmark,
    job: harness.BenchmarkJob,
    ours: Any,
    peer_runs: dict[str, Any],
    *others: Any,
) -> None:
    """Compare on NumPy arrays, with SciPy's fastest driver."""
    peers = [bench.build_local(f"SciPy ({name})", job, run) for name, run in peer_runs.items()]
    contenders = [
        bench.build_local("lambdapack (no cluster)", job, ours),
        harness.select_fastest(peers),
    ]
    if bench.options.cluster:
        contenders.append(bench.tune_lambdapack(job, ours))
    bench.compare(job, *contenders, *others)


def time_eigvalsh(bench: harness.Benchmark, n: int) -> None:
    a = harness.RandomMatrix((2 * n, 2 * n), symmetric=True)
    job = harness.BenchmarkJob(f"eigvalsh, n = {2 * n}", [a], compute_values_residual)
    # Without vectors, all drivers run the same routines.
    peer_runs = functools.partial(scipy.linalg.eigvalsh, **UNCHECKED)
    compare_with_scipy(bench, job, lp.linalg.eigvalsh, {"evr": peer_runs})


def time_svdvals(bench: harness.Benchmark, n: int) -> None:
    job = harness.BenchmarkJob(
        f"svdvals, n = {n}", [harness.RandomMatrix((n, n))], compute_values_residual
    )
    peer_runs = functools.partial(scipy.linalg.svdvals, **UNCHECKED)
    compare_with_scipy(bench, job, lp.linalg.svdvals, {"gesdd": peer_runs})


def build_tiled_contender(
    bench: harness.Benchmark, job: harness.BenchmarkJob, run: Any, n: int
) -> Any:
    tiled = functools.partial(run, tile=n // 4)
    return (
        bench.build_local("lambdapack (tile= given)", job, tiled) if bench.options.tiled else None
    )


def time_eigh(bench: harness.Benchmark, n: int) -> None:
    job = harness.BenchmarkJob(
        f"eigh, n = {n}", [harness.RandomMatrix((n, n), symmetric=True)], compute_eigh_residual
    )
    peer_runs = {"evd": functools.partial(scipy.linalg.eigh, driver="evd", **UNCHECKED)}
    ours = lp.linalg.eigh
    compare_with_scipy(bench, job, ours, peer_runs, build_tiled_contender(bench, job, ours, n))


def time_svd(bench: harness.Benchmark, n: int) -> None:
    job = harness.BenchmarkJob(
        f"svd, n = {n}", [harness.RandomMatrix((n, n))], compute_svd_residual
    )
    peer_runs = {"gesdd": functools.partial(scipy.linalg.svd, **UNCHECKED)}
    ours = lp.linalg.svd
    compare_with_scipy(bench, job, ours, peer_runs, build_tiled_contender(bench, job, ours, n))


def time_tall(bench: harness.Benchmark, n: int) -> None:
    rows = 400_000 * n // 4096
    job = harness.BenchmarkJob(
        f"svd, {rows}×256", [harness.RandomMatrix((rows, 256))], compute_svd_residual
    )
    chunks = [(height, 256) for height in bench.options.chunks]
    ours = bench.tune_lambdapack(job, lp.linalg.svd, (16384, 256))
    bench.compare(job, ours, bench.tune_dask_array(job, da.linalg.svd, chunks))


def time_leading(bench: harness.Benchmark, n: int) -> None:
    """The singular values are close to 1 / j. All residuals must be under TOLERANCE."""
    shape = (50_000 * n // 4096, 5000 * n // 4096)
    rng = np.random.default_rng(0)
    a = rng.standard_normal(shape)
    a /= np.sqrt(shape[0]) * np.arange(1, shape[1] + 1)

    def build_contender(name: str, run: Callable[[], Any]) -> harness.Contender:
        def measure() -> float:
            with threadpool_limits(harness.CORES, "blas"):
                (u, s, vh), seconds = harness.time_call(run)
            errors = np.vstack([a @ vh.T - u * s, a.T @ u - vh.T * s])
            if np.linalg.norm(errors, axis=0).max() > TOLERANCE * s.max():
                raise RuntimeError(f"{name} did not reach the tolerance")
            return seconds

        return harness.Contender(name, measure)

    svds = functools.partial(scipy.sparse.linalg.svds, a, TRIPLETS, rng=0)
    bench.compare(
        harness.BenchmarkJob(f"{TRIPLETS} leading triplets of {shape[0]}×{shape[1]}", [], float),
        build_contender(
            "lambdapack (no cluster)", lambda: lp.linalg.svd(a, k=TRIPLETS, tol=TOLERANCE)
        ),
        # ARPACK is given the square of `tol`. PROPACK is slower, and misses the tolerance.
        build_contender("svds (arpack)", lambda: svds(tol=TOLERANCE**0.5)),
    )


_TIMERS = time_eigvalsh, time_svdvals, time_eigh, time_svd, time_tall, time_leading
PARTS = {timer.__name__.removeprefix("time_"): timer for timer in _TIMERS}


def main() -> None:
    parser = harness.create_parser(__doc__, size=4096, chunks=[6250, 25000, 50000], parts=PARTS)
    parser.add_argument("--cluster", action="store_true", help="add square jobs on a cluster")
    parser.add_argument(
        "--tiled", action="store_true", help="add the tiled algorithms with vectors"
    )
    options = parser.parse_args()
    with harness.Benchmark(options) as bench:
        for name in options.parts:
            PARTS[name](bench, options.size)


if __name__ == "__main__":
    main()
