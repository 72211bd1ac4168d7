"""Times every routine through every interface, and ranks the cells by their ratio to the best peer.

With no axis given, one axis varies at a time. Otherwise every combination of the given values
runs, and the other axes keep their first value. The peers are NumPy, SciPy and dask.array with its
best chunks, each from the same kind of input to the same kind of result. Dask arrays go to NumPy
and SciPy only where dask.array lacks the routine or refuses the shape.
"""

import argparse
import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median
from subprocess import CalledProcessError
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import scipy.linalg as sl
from distributed import futures_of, wait
from harness import CORES, persist_and_wait, require_accuracy, start_cluster
from sweep_cases import CASES, make_input
from threadpoolctl import threadpool_limits

import lambdapack as lp

AXES: dict[str, list[Any]] = {
    "interface": ["numpy", "dask", "path", "command"],
    "scheduler": ["threads", "cluster"],
    "dtype": ["float64", "float32", "complex128", "complex64"],
    "size": [1000, 30, 300, 1500, 5000],
    "shape": ["square", "tall", "wide", "prime"],
    "order": ["C", "F"],
}
#: By default every routine runs in these cells, and only `MAIN_ROUTINES` in the others.
EVERY_ROUTINE = [{"size": 30}, {"size": 300}, {"size": 1500}, {"size": 300, "interface": "dask"}]
MAIN_ROUTINES = ("cholesky", "matmul", "solve", "qr", "svdvals")
#: These would take minutes at the largest size.
TOO_SLOW_WHEN_LARGE = ("qr", "svdvals")
#: A tall matrix has this many times more rows than a square one, and as many times fewer columns.
ASPECT_FACTOR = 8
#: A round repeats short calls for this long. NumPy's and SciPy's BLAS threads spin after a call,
#: so a pause keeps one contender's threads from slowing the next.
ROUND_SECONDS, PAUSE_SECONDS = 0.03, 0.12
#: The time for a cluster to release dask.array's last result, which it would otherwise reuse.
RELEASE_SECONDS = 0.03
DASK_ARRAY = "dask.array"
NAMES = {"np": np, "sl": sl, "da": da}
PEER_SCRIPT = """
import sys, {imports}numpy as np, scipy.linalg as sl
{start}
{names}, = ({load} for path in sys.argv[2:])
result = {call}
for n, part in enumerate(result if isinstance(result, tuple) else [result]):
    np.save(f"{{sys.argv[1]}}/{{n}}.npy", part)
"""
ONE_BLAS_THREAD = "import threadpoolctl; threadpoolctl.threadpool_limits(1)"
START_CLUSTER = """
from distributed import Client
client = Client(n_workers=1, host="127.0.0.1", protocol="tcp://", dashboard_address="127.0.0.1:0")
"""
#: How many results go to `out=`, where that is not one.
OUTPUTS = {"lu": 3, "svd": 3, "qr": 2, "eigh": 2, "polar": 2}
OUTPUTS |= dict.fromkeys(["det", "slogdet", "norm", "matrix_rank", "cond"], 0)

#: Runs once, and gives a function that fetches the result. Only the run is timed.
Run = Callable[[], Callable[[], Any]]


class SweepCell(NamedTuple):
    routine: str
    interface: str
    scheduler: str
    dtype: str
    size: int
    shape: str
    order: str

    @property
    def sizes(self) -> tuple[int, int]:
        n = self.size
        while self.shape == "prime" and any(n % k == 0 for k in range(2, n)):
            n += 1
        tall = n * ASPECT_FACTOR, max(1, n // ASPECT_FACTOR)
        return {"tall": tall, "wide": tall[::-1]}.get(self.shape, (n, n))

    @property
    def exists(self) -> bool:
        """The command line only prints the results that `out=` does not take."""
        if self.interface == "command" and (self.routine == "lu_factor" or not self.outputs):
            return False
        return self.shape in ("square", "prime") or not CASES[self.routine].needs_square

    @property
    def outputs(self) -> int:
        return OUTPUTS.get(self.routine, 1)


class CellRunner:
    """Builds and times the implementations of one cell."""

    def __init__(self, cell: SweepCell, directory: Path) -> None:
        self.cell, self.case, self.out = cell, CASES[cell.routine], directory / "out"
        self.arrays = {
            name: np.asarray(make_input(kind, cell.sizes, cell.dtype, seed), order=cell.order)  # type: ignore[call-overload]
            for seed, (name, kind) in enumerate(zip("abc", self.case.inputs.split()))
        }
        self.call = self.case.ours or f"{cell.routine}({', '.join(self.arrays)})"
        self.paths = {name: str(directory / f"{name}.npy") for name in self.arrays}
        if cell.interface in ("path", "command"):
            for name, array in self.arrays.items():
                np.save(self.paths[name], array)
        self.outs = tuple(str(self.out / f"{n}.npy") for n in range(cell.outputs))

    def build_lambdapack_run(self) -> Run:
        routine = getattr(lp.linalg, self.cell.routine)
        match self.cell.interface:
            case "numpy":
                return _compile_run(self.call, {self.cell.routine: routine} | self.arrays)
            case "dask":
                inputs = self._persist_inputs(self._list_chunkings()[0])
                return _compile_run(
                    self.call, {self.cell.routine: routine} | inputs, _wait_for_futures
                )
            case "path":
                with_out = partial(routine, out=self.outs or None)
                return _compile_run(self.call, {self.cell.routine: with_out} | self.paths)
        flags = [*self.case.flags.split(), *(f"--out={path}" for path in self.outs)]
        flags.append("--scheduler=threads" if self.cell.scheduler == "threads" else "--workers=1")
        return self._build_process_run("-m", "lambdapack", "run", self.cell.routine, *flags)

    def build_dask_runs(self) -> dict[str, Run]:
        choices = self._list_chunkings() if self.case.dask else []
        return {
            f"{DASK_ARRAY}, chunks {chunks}": self._build_dask_run(chunks) for chunks in choices
        }

    def build_numpy_runs(self) -> dict[str, Run]:
        calls = self.case.peers[: 1 if self.cell.interface == "command" else None]
        return {call: self._build_numpy_run(call) for call in calls}

    def _build_numpy_run(self, call: str) -> Run:
        match self.cell.interface:
            case "numpy":
                return _compile_run(call, self.arrays)
            case "dask":
                inputs = self._persist_inputs(self._list_chunkings()[0])
                return lambda: _compile_run(call, dask.compute(inputs)[0])()
            case "path":
                return self._build_file_run(call, np.load)
        return self._build_script_run(call, "np.load(path)", imports="", start="")

    def _build_dask_run(self, chunks: tuple[int, int]) -> Run:
        call, steps = str(self.case.dask), dict(zip(self.cell.sizes, chunks))
        match self.cell.interface:
            case "numpy":
                return lambda: _compile_run(
                    call,
                    {name: _to_dask(x, steps) for name, x in self.arrays.items()},
                    _compute_values,
                )()
            case "dask":
                return _compile_run(call, self._persist_inputs(chunks), persist_and_wait)
            case "path":
                return self._build_file_run(call, lambda path: _to_dask(np.load(path), steps))
        load = f"da.from_array(x := np.load(path), [{steps}[n] for n in x.shape], name=False)"
        start = ONE_BLAS_THREAD + START_CLUSTER * (self.cell.scheduler == "cluster")
        return self._build_script_run(f"da.compute({call})[0]", load, "dask.array as da, ", start)

    def _build_script_run(self, call: str, load: str, imports: str, start: str) -> Run:
        names = ", ".join(self.arrays)
        text = PEER_SCRIPT.format(imports=imports, start=start, names=names, load=load, call=call)
        return self._build_process_run("-c", text, str(self.out))

    def _list_chunkings(self) -> list[tuple[int, int]]:
        """Split only the long axis of a tall or wide matrix, as dask.array's QR requires."""
        rows, cols = self.cell.sizes
        return [
            (-(-rows // n) if rows >= cols else rows, -(-cols // n) if cols >= rows else cols)
            for n in (2 * CORES, CORES)
        ]

    def _persist_inputs(self, chunks: tuple[int, int]) -> dict[str, Any]:
        steps = dict(zip(self.cell.sizes, chunks))
        return {name: persist_and_wait(_to_dask(x, steps)) for name, x in self.arrays.items()}

    def _build_file_run(self, call: str, load: Callable[[str], Any]) -> Run:
        def run() -> Callable[[], Any]:
            fetch = _compile_run(call, {name: load(p) for name, p in self.paths.items()})()
            parts = fetch()
            for path, part in zip(self.outs, parts if isinstance(parts, tuple) else [parts]):
                np.save(path, part)
            return lambda: parts

        return run

    def _build_process_run(self, *arguments: str) -> Run:
        def fetch() -> Any:
            parts = tuple(map(np.load, self.outs))
            is_tuple = len(parts) > 1 or self.cell.routine in ("cho_factor", "lstsq")
            return parts if is_tuple else parts[0]

        def run() -> Callable[[], Any]:
            command = [sys.executable, *arguments, *self.paths.values()]
            subprocess.run(command, check=True, capture_output=True)
            return fetch

        return run

    def _reset_state(self) -> None:
        if self.cell.scheduler == "cluster":
            time.sleep(RELEASE_SECONDS)
        if self.cell.interface in ("path", "command"):
            shutil.rmtree(self.out, ignore_errors=True)
            self.out.mkdir()

    def check(self, name: str, result: Any) -> None:
        error = self.case.error(result, *self.arrays.values())
        scaled = error / (max(self.cell.sizes) * np.finfo(self.cell.dtype).eps)
        require_accuracy(f"{name} in {self.cell}", scaled)

    def time_round(self, name: str, run: Run, check: bool) -> float:
        """Return the median time of as many runs as fit in `ROUND_SECONDS`."""
        time.sleep(PAUSE_SECONDS)
        times: list[float] = []
        stop = time.perf_counter() + ROUND_SECONDS
        # dask.array runs a task on every core, so each should have one BLAS thread.
        with threadpool_limits(1 if name.startswith(DASK_ARRAY) else None, "blas"):
            while not times or time.perf_counter() < stop:
                fetch = None  # The last result is freed before the clock starts.
                self._reset_state()
                start = time.perf_counter()
                fetch = run()
                times.append(time.perf_counter() - start)
        if check and fetch:
            self.check(name, fetch())
        return median(times)


def _to_dask(x: np.ndarray, steps: dict[int, int]) -> Any:
    return da.from_array(x, [steps[size] for size in x.shape], name=False)


def _compile_run(call: str, names: dict[str, Any], finish: Callable | None = None) -> Run:
    code, scope = compile(call, "<case>", "eval"), NAMES | names

    def run() -> Callable[[], Any]:
        result = eval(code, scope)
        return partial(_compute_values, finish(result) if finish else result)

    return run


def _compute_values(result: Any) -> Any:
    return dask.compute(tuple(result) if isinstance(result, tuple) else result)[0]


def _wait_for_futures(arrays: Any) -> Any:
    """lambdapack's results need no `persist`, but small ones may still be in transfer."""
    if futures := futures_of(tuple(arrays) if isinstance(arrays, tuple) else arrays):
        wait(futures)
    return arrays


def measure_cell(cell: SweepCell, repeats: int) -> tuple[float, list[Any]]:
    """Return the ratio to the best peer, and the row. Round one checks and selects the peers."""
    with tempfile.TemporaryDirectory() as directory:
        runner = CellRunner(cell, Path(directory))
        runs = {"lambdapack": runner.build_lambdapack_run()}
        runs |= runner.build_dask_runs() | runner.build_numpy_runs()
        first: dict[str, float] = {}
        for name, run in runs.items():
            if name.startswith(DASK_ARRAY):
                # It rejects many shapes, and is wrong on some inputs.
                with suppress(ValueError, NotImplementedError, RuntimeError, CalledProcessError):
                    first[name] = runner.time_round(name, run, check=True)
            elif cell.interface != "dask" or not any(n.startswith(DASK_ARRAY) for n in first):
                first[name] = runner.time_round(name, run, check=True)
        peers = sorted(list(first)[1:], key=first.__getitem__)
        with_dask = [name for name in peers if name.startswith(DASK_ARRAY)][:1]
        times: dict[str, list[float]] = {name: [] for name in ("lambdapack", peers[0], *with_dask)}
        for _ in range(repeats):
            for name, seconds in times.items():
                seconds.append(runner.time_round(name, runs[name], check=False))
    our_seconds = median(times.pop("lambdapack"))
    ratios = {name: median(seconds) / our_seconds for name, seconds in times.items()}
    best = min(ratios, key=ratios.__getitem__)
    to_dask = "".join(f"{ratios[name]:.2f}×" for name in with_dask)
    return ratios[best], [f"{ratios[best]:.2f}×", to_dask, f"{1e3 * our_seconds:.2f}", *cell, best]


def generate_cells(options: argparse.Namespace) -> Iterator[SweepCell]:
    given = {axis: getattr(options, axis) for axis in AXES}
    if any(given.values()):
        axes = [given[axis] or values[:1] for axis, values in AXES.items()]
        yield from itertools.starmap(SweepCell, itertools.product(options.routine or CASES, *axes))
        return
    for routine in options.routine or CASES:
        base = SweepCell(routine, *(values[0] for values in AXES.values()))
        changes: list[dict[str, Any]] = list(EVERY_ROUTINE)
        if options.routine or routine in MAIN_ROUTINES:
            changes += [{axis: value} for axis, values in AXES.items() for value in values]
            # A cluster is for Dask arrays and commands.
            changes.remove({"scheduler": "cluster"})
            kinds = ["dask"] + ["command"] * (routine == MAIN_ROUTINES[0])
            changes += [{"scheduler": "cluster", "interface": kind} for kind in kinds]
            if routine in TOO_SLOW_WHEN_LARGE:
                changes.remove({"size": AXES["size"][-1]})
        yield from dict.fromkeys(base._replace(**change) for change in changes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routine", nargs="+", choices=list(CASES))
    for axis, values in AXES.items():
        kind: dict[str, Any] = {"type": int} if axis == "size" else {"choices": values}
        parser.add_argument(f"--{axis}", nargs="+", **kind)
    parser.add_argument("--repeats", type=int, default=3, help="timed rounds")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    selected, rows = [cell for cell in generate_cells(options) if cell.exists], []
    # Starting a cluster changes the environment, so the commands run before that.
    for on_cluster in False, True:
        cells = [
            c
            for c in selected
            if on_cluster == (c.scheduler != "threads" and c.interface != "command")
        ]
        with ExitStack() as stack:
            if on_cluster and cells:
                stack.enter_context(start_cluster("threads"))
            for cell in cells:
                ratio, row = measure_cell(cell, options.repeats)
                rows.append((ratio, " | ".join(map(str, row))))
                print(rows[-1][1], file=sys.stderr)
    axis_titles = map(str.capitalize, SweepCell._fields)
    titles = ["To best", "To dask.array", "Our ms", *axis_titles, "Best peer"]
    print(f"\nOn {CORES} cores, worst first:\n\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    print("\n".join(f"| {row} |" for _, row in sorted(rows)))


if __name__ == "__main__":
    main()
