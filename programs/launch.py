"""The command line that these programs share: a size, and where to run."""

import argparse
import resource
import sys
import time
from contextlib import ExitStack, contextmanager

import dask


@contextmanager
def launch(description, size):
    """Yield the size, apply the requested cluster and memory limit, and time the body."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--size", type=int, default=size, help="by default %(default)s")
    parser.add_argument("--scheduler", help="a Dask cluster's address; by default, local threads")
    parser.add_argument("--memory", help="what local threads may use, such as 3GB")
    options = parser.parse_args()
    if options.size < 1:
        parser.error(f"--size must be at least 1, not {options.size}")
    if options.scheduler and options.memory:
        parser.error("--memory is for local threads: a cluster's workers have their own limit")

    with ExitStack() as stack:
        if options.scheduler:
            from distributed import Client

            stack.enter_context(Client(options.scheduler))
        if options.memory:
            stack.enter_context(dask.config.set({"lambdapack.memory": options.memory}))
        start = time.perf_counter()
        yield options.size
        seconds = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    peak_gb = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    print(f"size {options.size}: {seconds:.2f} s, peak RSS of this process {peak_gb:.2f} GB")
