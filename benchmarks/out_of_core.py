"""Cholesky from Zarr to Zarr on workers much smaller than the matrix, beside dask.array."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import harness
import jobs
import zarr

import lambdapack as lp

WORKER_MEMORY = "512MB"


def run_lambdapack(source: Path, target: Path) -> None:
    lp.linalg.cholesky(source, out=target)


def run_dask_array(source: Path, target: Path) -> None:
    factor = da.linalg.cholesky(da.from_zarr(source), lower=True)
    array = zarr.create_array(
        target, shape=factor.shape, chunks=factor.chunksize, dtype=factor.dtype, compressors=None
    )
    da.store(factor, array, lock=False)


def build_contender(
    name: str, run: Callable[..., Any], directory: Path, n: int, chunks: int
) -> harness.Contender:
    source, target = directory / f"a-{n}-{chunks}.zarr", directory / "factor.zarr"
    if not source.exists():
        array = zarr.create_array(
            source, shape=(n, n), chunks=(chunks,) * 2, dtype=float, compressors=None
        )
        da.store(
            harness.make_positive_definite(n).to_dask(chunks),
            array,
            lock=False,
            scheduler="threads",
        )

    def measure() -> float:
        # A new cluster each time, so that its peak memory is this run's.
        with harness.start_cluster("processes", WORKER_MEMORY) as client:
            _, seconds = harness.time_call(run, source, target)
            peak = max(client.run(harness.get_peak_rss).values()) / 1e6
        print(
            f"{name}, n = {n}: {n**3 / 3e9 / seconds:.0f} GFLOP/s, {peak:.0f} MB a worker at most"
        )
        with dask.config.set(scheduler="threads"):
            harness.require_accuracy(
                name, jobs.make_cholesky_job(n).residual(lp.open(target), lp.open(source))
            )
        shutil.rmtree(target)
        return seconds

    return harness.Contender(f"{name} (chunks of {chunks})", measure)


def main() -> None:
    parser = harness.create_parser(__doc__, size=16384, chunks=[1024, 2048])
    parser.add_argument("--alone", action="store_true", help="leave dask.array out")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, harness.Benchmark(options) as bench:
        build = partial(build_contender, directory=Path(directory), n=options.size)
        contenders = [build("lambdapack", run_lambdapack, chunks=options.chunks[0])]
        if not options.alone:
            contenders.append(
                harness.select_fastest(
                    [build("dask.array", run_dask_array, chunks=c) for c in options.chunks]
                )
            )
        bench.compare(
            jobs.make_cholesky_job(
                options.size, f"Cholesky, Zarr to Zarr, workers of {WORKER_MEMORY}"
            ),
            *contenders,
        )


if __name__ == "__main__":
    main()
