"""The command's options, and the laws that scale the full-size cluster down to the model."""

import argparse
from dataclasses import dataclass, fields

DEFAULT_ORDERS = {
    "matmul": 32768,
    "cholesky": 65536,
    "lu": 49152,
    "solve": 49152,
    "qr": 32768,
    "qr-with-q": 32768,
    "lstsq": 32768,
    "inv": 32768,
}
SIDES = ["lambdapack", "scalapack", "dask"]
#: A thread's memory bandwidth at full size, in bytes per second.
MEMORY_BANDWIDTH = 20e9
#: The part of a worker's memory limit that is for Python and libraries, which do not shrink.
BASELINE_BYTES = 200 * 2**20


@dataclass(frozen=True)
class ScaleModel:
    """The fields describe the full-size cluster. The properties are in the model's units."""

    workers: int
    threads: int
    stragglers: int
    gflops: float
    link: float
    memory: float
    shrink: int

    @property
    def link_bandwidth(self) -> float:
        return 1e9 * self.link / self.shrink**2

    @property
    def memory_bandwidth(self) -> float:
        return MEMORY_BANDWIDTH / self.shrink**2

    @property
    def memory_limit(self) -> int:
        return int(1e9 * self.memory / self.shrink**2) + BASELINE_BYTES if self.memory else 0

    def get_flop_rate(self, host: int | None = None) -> float:
        """Return the float64 flops per second of all threads of a worker, or of the client."""
        is_straggler = host is not None and host < self.stragglers
        return 1e9 * self.gflops / self.shrink**3 / (2 if is_straggler else 1)

    @property
    def dask_settings(self) -> dict[str, object]:
        return {
            # Dask's constants in bytes shrink with the tiles.
            "DISTRIBUTED__SCHEDULER__BANDWIDTH": int(self.link_bandwidth),
            "DISTRIBUTED__WORKER__TRANSFER__MESSAGE_BYTES_LIMIT": int(50e6 / self.shrink**2),
            # These two thresholds apply to resident memory, which is mostly the baseline.
            "DISTRIBUTED__WORKER__MEMORY__SPILL": False,
            "DISTRIBUTED__WORKER__MEMORY__PAUSE": False,
            # Every worker's monitoring would run on the cores of one machine.
            "DISTRIBUTED__WORKER__PROFILE__ENABLED": False,
            "DISTRIBUTED__ADMIN__SYSTEM_MONITOR__GIL__ENABLED": False,
            "DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
            "DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
        }


def parse_job(text: str) -> tuple[str, int]:
    name, _, order = text.partition(":")
    if name not in DEFAULT_ORDERS:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(DEFAULT_ORDERS)}")
    return name, int(order or DEFAULT_ORDERS[name])


def parse_grid(text: str) -> tuple[int, int]:
    rows, cols = map(int, text.split("x"))
    return rows, cols


def parse_options() -> tuple[ScaleModel, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        prog="python benchmarks/scale_model",
        description="Times jobs in a scale model of a cluster. All sizes and rates are full-size.",
    )
    add = parser.add_argument
    add("jobs", nargs="+", type=parse_job, metavar="JOB[:ORDER]", help=", ".join(DEFAULT_ORDERS))
    add("--sides", nargs="+", choices=SIDES, default=SIDES[:1], help="the implementations to run")
    add("--workers", type=int, default=16, help="hosts, each with one worker or MPI rank")
    add("--threads", type=int, default=1, help="threads that share a worker's flop rate")
    add("--stragglers", type=int, default=0, help="hosts at half the flop rate")
    add("--gflops", type=float, default=200, help="a host's float64 GFLOP/s")
    add("--link", type=float, default=1.25, help="a host's GB/s in each direction")
    add("--memory", type=float, default=0, help="a worker's memory limit in GB; 0 is no limit")
    add("--shrink", type=int, default=16, help="the factor by which orders are divided")
    add("--tiles", type=int, nargs="+", default=[0], help="lambdapack's tiles; 0 is its default")
    add("--chunks", type=int, help="the chunk size of Dask inputs; by default ORDER / 16")
    add("--blocks", type=int, nargs="+", default=[256], help="ScaLAPACK's block sizes")
    add("--grids", type=parse_grid, nargs="+", help="ScaLAPACK's process grids, such as 2x8")
    add("--kill", action="store_true", help="repeat lambdapack's run, and kill a worker halfway")
    add("--trace", metavar="FILE", help="save the trace of lambdapack's last run")
    options = parser.parse_args()
    if any(rows * cols > options.workers for rows, cols in options.grids or ()):
        parser.error(f"a grid in --grids has more ranks than the {options.workers} workers")
    sizes = [*dict(options.jobs).values(), *options.tiles, *options.blocks, options.chunks or 0]
    if small_sizes := [size for size in sizes if 0 < size < options.shrink]:
        parser.error(f"the size {small_sizes[0]} is less than --shrink {options.shrink}")
    return ScaleModel(*(getattr(options, field.name) for field in fields(ScaleModel))), options
