"""ScaLAPACK as a contender, with one rank a core, where `SCALAPACK_PREFIX` names an installation:

micromamba create -y -p PREFIX -c conda-forge scalapack mpich openblas 'libblas=*=*openblas'
"""

import os
import subprocess
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import CORES, Benchmark, Contender, require_accuracy, require_threads, select_fastest

ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
SHARED_MEMORY = {"FI_PROVIDER": "shm", "UCX_TLS": "self,sm"}


def build_contender(bench: Benchmark, routine: str, shape: tuple[int, int]) -> Contender | None:
    """Return a routine of `scalapack.c` with its fastest block size and process grid."""
    if "SCALAPACK_PREFIX" not in os.environ:
        print("SCALAPACK_PREFIX is not set, so ScaLAPACK is left out.", file=sys.stderr)
        return None
    driver = Path(bench.enter_context(TemporaryDirectory()), "driver")
    build_driver(driver)

    def configure(block: int, grid: tuple[int, int]) -> Contender:
        name = f"ScaLAPACK pd{routine} ({grid[0]}×{grid[1]} ranks, blocks of {block})"
        arguments = ["-n", CORES, driver, routine, *shape, block, *grid]
        return Contender(name, lambda: run_driver(name, arguments, SHARED_MEMORY, nullcontext()))

    grids = [(rows, CORES // rows) for rows in range(1, CORES + 1) if CORES % rows == 0]
    return select_fastest(
        [configure(block, grid) for block in bench.options.blocks for grid in grids]
    )


def run_driver(
    name: str, arguments: list[Any], environment: dict[str, str], meter: AbstractContextManager[Any]
) -> float:
    """Run `mpiexec` with `arguments`, check the result, and return the routine's seconds.

    `meter` is entered while the routine runs.
    """
    launcher = [_get_prefix() / "bin/mpiexec", "-launcher", "fork", "-hosts", "127.0.0.1"]
    command = [str(word) for word in (*launcher, *arguments)]
    environment = os.environ | ONE_THREAD | environment
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.readline()
        with meter:
            output += process.stdout.readline()
        output += process.stdout.read()
    if process.returncode:
        raise RuntimeError(f"{name} exited with status {process.returncode}: {output}")
    _, seconds, residual, threads = output.split()
    require_accuracy(name, float(residual))
    require_threads(name, [int(threads)], 1)
    return float(seconds)


def build_driver(driver: Path) -> None:
    prefix, source = _get_prefix(), Path(__file__).with_suffix(".c")
    paths = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    libraries = ["-Wl,--allow-shlib-undefined", "-lscalapack", "-lopenblas", "-lmpi"]
    subprocess.run(
        ["cc", "-std=gnu17", "-O2", source, "-o", driver, *paths, *libraries], check=True
    )


def _get_prefix() -> Path:
    if "SCALAPACK_PREFIX" not in os.environ:
        sys.exit(f"error: SCALAPACK_PREFIX is not set; {__file__} says how to install ScaLAPACK")
    return Path(os.environ["SCALAPACK_PREFIX"]).resolve()
