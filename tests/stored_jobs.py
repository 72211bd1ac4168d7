"""The jobs whose checkpoints, recipe and tuning records release 022fd0e wrote to `tests/stored`.

To write them for another Python version, run this file with that commit on `PYTHONPATH` and with
that commit's names for the internal functions that it imports.
"""

import functools
import sys
from pathlib import Path

import dask
import numpy as np

import lambdapack as lp
from lambdapack.analysis.fingerprint import compute_fingerprint

DIRECTORY = Path(__file__).parent / "stored" / "022fd0e"
#: Hashes of users' kernels depend on the interpreter's bytecode.
USER_DIRECTORY = DIRECTORY / sys.implementation.cache_tag
MATRIX = np.minimum.outer(np.arange(1.0, 7), np.arange(1.0, 7))
WEIGHTS = np.array([2.0, 3.0])


class Shift:
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, tile):
        return tile + self.amount


@functools.cache
def get_offset():
    return 4.0


def apply_weights(tile, power=2):
    return tile * WEIGHTS**power + get_offset()


@np.errstate(all="ignore")
def double_tile(tile):
    return 2 * tile


def make_diagonal_program(function):
    kernel = lp.kernel(function)

    @lp.program
    def transform_diagonal(A: lp.Tiles) -> lp.Tiles:
        for k in range(A.grid[0]):
            A[k, k] = kernel(A[k, k])
        return A

    return transform_diagonal


USER_PROGRAMS = {
    "function": make_diagonal_program(apply_weights),
    "partial": make_diagonal_program(functools.partial(apply_weights, power=3)),
    "callable": make_diagonal_program(Shift(5.0)),
    "decorated": make_diagonal_program(double_tile),
}


@lp.program
def multiply_factors(A: lp.Tiles) -> lp.Tiles:
    """A user's program that inlines shipped programs and calls a shipped kernel."""
    Q, R = lp.algorithms.qr(A)
    product = lp.algorithms.matmul(Q, R)
    product[0, 0] = lp.kernels.scale(product[0, 0], 2.0)
    return product


#: Hashes of shipped kernels are the same for every Python version.
SHIPPED_KERNEL_JOBS = {
    "inlined": functools.partial(multiply_factors, MATRIX[:4, :2], tile=2),
    "eigvalsh": functools.partial(lp.algorithms.eigvalsh, MATRIX[:2, :2], tile=1),
    "batched": functools.partial(
        lp.linalg.matmul,
        MATRIX[:2, :2],
        MATRIX[:2, :2],
        tile=1,
        recipe=[lp.transforms.BatchCalls()],
    ),
    "det": functools.partial(lp.linalg.det, MATRIX[:4, :4], tile=2),
}


def count_calls(runs):
    return sum(len(group.operations) for run in runs for group in run.tasks.values())


def hash_program(program):
    """Return the hashes of `program` as written and as the default recipe rewrites it."""
    rewritten = lp.transforms.DEFAULT_RECIPE.resolve_defaults(2).apply(program.ir)
    return [compute_fingerprint(program.ir), compute_fingerprint(rewritten)]


def write_record(program, directory):
    from lambdapack.plan.records import save_tuned_recipe

    with dask.config.set({"lambdapack.cache": str(directory), "num_workers": 2}):
        save_tuned_recipe(program.plan(MATRIX).job, lp.transforms.Recipe(tile=3))


def write_files():
    from lambdapack.transforms import DEFAULT_RECIPE, Recipe, SetOrder

    if not DIRECTORY.exists():
        lp.linalg.cholesky(MATRIX, tile=2, checkpoint=DIRECTORY / "cholesky")
        Recipe([*DEFAULT_RECIPE.steps, SetOrder(lookahead=1)], tile=2).save(
            DIRECTORY / "recipe.json"
        )
        for program in lp.algorithms.cholesky, lp.algorithms.qr, multiply_factors:
            write_record(program, DIRECTORY)
        for name, run_job in SHIPPED_KERNEL_JOBS.items():
            run_job(checkpoint=DIRECTORY / name)
    for name, program in USER_PROGRAMS.items():
        program(MATRIX, tile=2, checkpoint=USER_DIRECTORY / name)
    make_diagonal_program(np.negative)(MATRIX, tile=(3, 2), checkpoint=USER_DIRECTORY / "unequal")
    for name in "function", "decorated":
        write_record(USER_PROGRAMS[name], USER_DIRECTORY)


if __name__ == "__main__":
    import stored_jobs  # An object's hash includes the name of its module.

    stored_jobs.write_files()
