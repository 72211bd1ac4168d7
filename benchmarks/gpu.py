"""lambdapack on one GPU beside CuPy, PyTorch (if installed) and cuSOLVER's refining solver."""

import argparse
import importlib.util
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import dask
import gpu_cases
import numpy as np
from gpu_cases import CASES, create_input, cupy
from harness import require_accuracy

import lambdapack as lp

PARTS = ["large", "tall", "capped", "sweep"]
LARGE_JOBS = ["matmul", "cholesky", "cholesky, Matérn", "lu_factor", "solve", "solve, dominant"]
TALL_JOBS = ["qr", "qr, R", "lstsq"]
#: The sweep leaves out second inputs of one routine.
SWEEP_JOBS = [name for name in CASES if name not in ("cholesky, Matérn", "solve, dominant")]
#: A side is repeated until it has run this long, at least once and at most `MAX_REPEATS` times.
MAX_REPEATS = 21

torch: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else None


def time_side(
    name: str, run: Callable[[], Any], check: Callable[[Any], float], seconds: float
) -> float:
    """The median time until the GPU is idle. A first run loads code and fills the memory pool."""
    synchronize, times = cupy.cuda.get_current_stream().synchronize, []
    cupy.get_default_memory_pool().free_all_blocks()
    result = run()
    while sum(times) < seconds and len(times) < MAX_REPEATS:
        del result
        synchronize()
        start = time.perf_counter()
        result = run()
        synchronize()
        times.append(time.perf_counter() - start)
    cupy.get_default_memory_pool().free_all_blocks()
    if torch:
        torch.cuda.empty_cache()
    require_accuracy(name, residual := check(result))
    print(
        f"{median(times) * 1e3:10.2f} ms  x{len(times)}  residual {residual:.2g}  {name}",
        file=sys.stderr,
    )
    return median(times)


def convert_to_cupy(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(convert_to_cupy, result))
    is_tensor = torch and isinstance(result, torch.Tensor)
    return cupy.from_dlpack(result.resolve_conj()) if is_tensor else result


def compare_sides(
    job: str, shape: tuple[int, int], options: argparse.Namespace, seconds: float
) -> None:
    from cupyx import lapack
    from cupyx.scipy import linalg

    case, dtype = CASES[job], options.dtype
    inputs = [
        create_input(kind, shape, dtype, seed) for seed, kind in enumerate(case.inputs.split())
    ]
    sides = {
        "lambdapack": [case.lambdapack],
        "CuPy": case.cupy,
        "PyTorch": case.torch * bool(torch),
    }
    if job.startswith("solve") and job in LARGE_JOBS and shape[0] == options.size and options.gesv:
        sides["gesv"] = [f"solve_with_refinement('{letter}', a, b)" for letter in "sxh"]
    names = vars(gpu_cases) | {"lp": lp, "sl": linalg, "lapack": lapack, "torch": torch}
    names["tl"] = torch and torch.linalg

    def check(result: Any) -> float:
        return case.measure_error(convert_to_cupy(result), *inputs) / (
            min(shape) * np.finfo(dtype).eps
        )

    times = {}
    for side, calls in sides.items():
        arrays = [torch.from_dlpack(x) for x in inputs] if calls and side == "PyTorch" else inputs
        for call in calls:
            run = eval(f"lambda: {call}", names | dict(zip("abc", arrays)))
            times[side] = min(time_side(call, run, check, seconds), times.get(side, np.inf))
    best_peer = min(times.get(side, np.inf) for side in ("CuPy", "PyTorch"))
    columns = ("lambdapack", "CuPy", "PyTorch", "gesv")
    cells = [f"{times[side] * 1e3:.4g}" if side in times else "" for side in columns]
    ratio = best_peer / times["lambdapack"]
    print(f"| {job} | {shape[0]}×{shape[1]} | {' | '.join(cells)} | {ratio:.2f}× |", flush=True)


def compare_capped(options: argparse.Namespace) -> None:
    """Cholesky from and to the host, uncapped and in a quarter of the matrix's bytes."""
    a = create_input("definite", (options.size,) * 2, options.dtype, 0).get()

    def factor_matrix(cap: int | None) -> np.ndarray:
        with dask.config.set({"lambdapack.device-memory": cap}):
            return lp.linalg.cholesky(a, device="cuda")

    def check(factor: np.ndarray) -> float:
        vector = np.random.default_rng(0).standard_normal(len(a)).astype(a.dtype)
        expected = a @ vector
        error = np.linalg.norm(factor @ (vector @ factor).conj() - expected)
        return float(error / (np.linalg.norm(expected) * len(a) * np.finfo(a.dtype).eps))

    uncapped, capped = (
        time_side(f"cap of {cap}", lambda cap=cap: factor_matrix(cap), check, 3 * options.seconds)
        for cap in (None, a.nbytes // 4)
    )
    print(
        f"\nCholesky {options.size} from and to the host: {uncapped * 1e3:.0f} ms, and "
        f"{capped * 1e3:.0f} ms in a quarter of the matrix: {uncapped / capped:.2f}× the rate"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--jobs", nargs="+", choices=list(CASES), default=list(CASES), metavar="JOB")
    add("--dtype", default="float64")
    add("--size", type=int, default=30000, help="the order of the large and capped jobs")
    add("--tall", type=int, nargs=2, default=[2_000_000, 500], help="the shape of the tall jobs")
    add("--orders", type=int, nargs="+", default=[2000], help="the orders of the sweep")
    add("--seconds", type=float, default=1, help="the time for which a large job is repeated")
    add("--no-gesv", dest="gesv", action="store_false", help="leave out cuSOLVER's refining solver")
    add("--no-acceleration", dest="acceleration", action="store_false", help="time the defaults")
    options = parser.parse_args()
    with dask.config.set({"lambdapack.gpu-acceleration": options.acceleration}):
        run_parts(options)


def run_parts(options: argparse.Namespace) -> None:
    options.gesv &= options.dtype == "float64"
    parts = {
        "large": (LARGE_JOBS, [(options.size,) * 2], options.seconds),
        "tall": (TALL_JOBS, [tuple(options.tall)], options.seconds),
        "sweep": (SWEEP_JOBS, [(order, order) for order in options.orders], options.seconds / 5),
    }
    print(f"Milliseconds in {options.dtype}, and the speed-up over the faster peer:\n")
    print("| Job | Shape | lambdapack | CuPy | PyTorch | gesv | Speed-up |\n" + "|---" * 7 + "|")
    for jobs, shapes, seconds in (parts[part] for part in options.parts if part in parts):
        for shape in shapes:
            for job in (job for job in jobs if job in options.jobs):
                compare_sides(job, shape, options, seconds)
    if "capped" in options.parts:
        compare_capped(options)


if __name__ == "__main__":
    main()
