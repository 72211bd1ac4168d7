"""Times each program in programs/ beside the plain dask.array or SciPy way, on local threads."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
import scipy.linalg
import scipy.sparse.csgraph
from harness import CORES, Benchmark, BenchmarkJob, Contender, select_fastest, time_call
from threadpoolctl import threadpool_limits

sys.path.append(str(Path(__file__).parent.parent / "programs"))
import floyd_warshall
import gaussian_process as gp
import genotype_pca
import ridge_regression
import sylvester


def compare_with_peers(bench, title, error, limit, ours, **peers):
    """Each peer is a list of functions, one for each of its settings."""

    def build_contender(name, run):
        def measure():
            time.sleep(0.2)  # The last check's BLAS threads spin for a while.
            # dask.array runs a task on every core, so each should have one BLAS thread.
            with threadpool_limits(1 if name == "dask.array" else CORES, "blas"):
                result, seconds = time_call(run)
            if not (actual_error := error(result)) < limit:
                raise RuntimeError(f"{name} gave a wrong result: its error is {actual_error:.3g}")
            return seconds

        return Contender(name, measure)

    ours()  # Compiles the programs.
    names = {"dask": "dask.array", "scipy": "SciPy"}
    best = [
        select_fastest([build_contender(names[key], run) for run in runs])
        for key, runs in peers.items()
    ]
    bench.compare(BenchmarkJob(title, [], error), build_contender("lambdapack", ours), *best)


def time_gaussian_process(bench, scale):
    n = 8 * round(625 * scale)
    kernel, points, values, noise, queries = problem = gp.survey(n)
    expected = gp.reference(*problem)

    def compute_posterior(whitened, diagonal):
        z, v = whitened[:, 0], whitened[:, 1:]
        likelihood = -0.5 * (z @ z + 2 * np.log(diagonal).sum() + n * np.log(2 * np.pi))
        return v.T @ z, 1 - (v * v).sum(axis=0), likelihood

    def run_scipy():
        k = kernel(points, points)
        k.flat[:: n + 1] += noise
        lower = scipy.linalg.cholesky(k.T, lower=True, overwrite_a=True, check_finite=False)
        right = np.column_stack([values, kernel(points, queries)])
        whitened = scipy.linalg.solve_triangular(lower, right, lower=True, check_finite=False)
        return compute_posterior(whitened, lower.diagonal())

    def run_dask(chunk):
        p = da.from_array(points, (chunk, -1))
        k = da.blockwise(kernel, "ij", p, "ik", p, "jk", concatenate=True, meta=np.eye(0))
        lower = da.linalg.cholesky(k + noise * da.eye(n, chunk), lower=True)
        right = da.from_array(np.column_stack([values, kernel(points, queries)]), (chunk, -1))
        whitened = da.linalg.solve_triangular(lower, right, lower=True)
        return compute_posterior(*da.compute(whitened, da.diagonal(lower)))

    compare_with_peers(
        bench,
        f"Gaussian process on {n} points",
        lambda result: gp.error(result, expected),
        1e-7,
        lambda: gp.regress(*problem),
        dask=[lambda: run_dask(n // 4), lambda: run_dask(n // 8)],
        scipy=[run_scipy],
    )


def time_pca(bench, scale):
    variants, samples, k = round(20_000 * scale), round(1000 * scale), 3
    path = Path(bench.enter_context(tempfile.TemporaryDirectory()), "calls.zarr")
    genotype_pca.simulate(path, variants, samples)

    def run_dask():
        x = da.from_zarr(path).map_blocks(genotype_pca.standardize, dtype=float)
        covariance = (x.T @ x).compute() / variants
        return scipy.linalg.eigh(covariance, subset_by_index=(samples - k, samples - 1))

    compare_with_peers(
        bench,
        f"{k} principal components of {variants}×{samples} genotypes in Zarr",
        lambda result: genotype_pca.residual(path, *result),
        1e-9,
        lambda: genotype_pca.principal_components(path, k),
        dask=[run_dask],
    )


def time_ridge(bench, scale):
    x, y = da.compute(*ridge_regression.observations(round(50_000 * scale)))
    penalties = ridge_regression.PENALTIES
    chunked = [da.from_array(matrix, (5000, -1)).persist() for matrix in (x, y)]

    def solve_normal_equations(x, y):
        gram, moments = da.compute(x.T @ x, x.T @ y)
        shifted = [gram + p * np.eye(len(gram)) for p in penalties]
        return [scipy.linalg.solve(matrix, moments, assume_a="pos") for matrix in shifted]

    compare_with_peers(
        bench,
        f"Ridge regression on {len(x)}×{x.shape[1]} with {y.shape[1]} targets",
        lambda weights: ridge_regression.gradient(x, y, penalties, weights),
        1e-12,
        lambda: ridge_regression.ridge(*chunked, penalties),
        dask=[lambda: solve_normal_equations(*chunked)],
        scipy=[lambda: solve_normal_equations(x, y)],
    )


def time_shortest_paths(bench, scale):
    lengths = floyd_warshall.random_graph(round(1200 * scale))
    compare_with_peers(
        bench,
        f"Floyd–Warshall on {len(lengths)} vertices",
        lambda distances: floyd_warshall.wrong_distances(lengths, distances),
        1,
        lambda: floyd_warshall.shortest_paths(lengths),
        scipy=[lambda: scipy.sparse.csgraph.floyd_warshall(lengths)],
    )


def time_triangular_sylvester(bench, scale):
    n = round(1000 * scale)
    a, b, c = sylvester.random_equation(n, n)
    compare_with_peers(
        bench,
        f"Triangular Sylvester equation of order {n}",
        lambda x: sylvester.residual(a, b, c, x),
        1e-13,
        lambda: sylvester.sylvester(a, b, c),
        scipy=[lambda: scipy.linalg.lapack.dtrsyl(a, b, c)[0]],
    )


TIMERS = time_gaussian_process, time_pca, time_ridge, time_shortest_paths, time_triangular_sylvester
PARTS = {timer.__name__.removeprefix("time_"): timer for timer in TIMERS}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each contender")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    options = parser.parse_args()
    with Benchmark(options) as bench:
        for name in options.parts:
            PARTS[name](bench, options.scale)
