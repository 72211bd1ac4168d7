"""Default tilings of programs that assert nothing about their axes."""

import random

import dask
import dask.array as da
import numpy as np
import pytest
from random_programs import load

import lambdapack as lp
from lambdapack.frontend import AxisTiling
from lambdapack.plan.tiling import TilingSearch

HEADER = """
from lambdapack.kernels import add, copy, gemm, hermitian, multiply, scale, transpose

@lp.kernel
def mask(tile, i=0, j=0):
    return np.triu(tile) if i == j else tile

@lp.program
def subject(A: lp.Tiles, B: lp.Tiles):
    m, n = A.grid
    S = lp.pages()
"""

# Each is correct on any tiling that `tile=` gives with one number.
BODIES = [
    "for k in range(min(m, n)):\n A[k, k] = scale(A[k, k], 2)",
    "for i in range(m):\n for j in range(min(i, n)):\n  A[i, j] = scale(A[i, j], 2)",
    "for i in range(m):\n for j in range(n):\n  if i == j + 1:\n   A[i, j] = scale(A[i, j], 2)",
    "for i in range(m):\n for j in range(n):\n  A[i, j] = mask(A[i, j], i, j)",
    "for i in range(m):\n for j in range(n):\n  A[i, j] = add(A[i, j], B[i, j])",
    "for i in range(m):\n S[i] = copy(A[i, 0])\nfor k in range(m):\n B[k, 0] = add(B[k, 0], S[k])",
    "for i in range(m):\n for k in range(min(i + 1, n)):\n  A[i, k] = add(B[i, k : k + 1])",
    "A[0, 0] = mask(A[0, 0])",
    "A[0, 0] = add(A[0, 0], B[0, 0])",
    "S[0] = multiply(A[0, 0], B[0, 0], trans_b='T')\nA[0, 0] = gemm(A[0, 0], S[0], B[0, 0])",
]


def define_program(body):
    return load(HEADER + "".join(f"    {line}\n" for line in [*body.splitlines(), "return A, B"]))


def get_default_tiles(program, *arrays, tile_size):
    job = program.plan(*arrays, workers=4).job
    environment = TilingSearch(job).find_near_size(tile_size)
    return [environment[axis.tile.code] for matrix in job.program.inputs for axis in matrix.axes]


@pytest.mark.parametrize("seed", range(3 * len(BODIES)))
def test_default_tiling_matches_a_sequential_run_on_square_tiles(seed):
    generator, program = random.Random(seed), define_program(BODIES[seed % len(BODIES)])
    shape = generator.randrange(90, 200), generator.randrange(90, 200)
    a, b = np.random.default_rng(seed).random((2, *shape))
    arrays = [da.from_array(x, chunks=tuple(generator.sample(range(30, 70), 2))) for x in (a, b)]
    recipe = lp.transforms.Recipe(lp.transforms.DEFAULT_RECIPE.steps, tile=48)
    results = program(*arrays, recipe=recipe)
    expected = program.sequential(a, b, tile=results[0].chunksize[0])
    np.testing.assert_allclose(dask.compute(*results), expected)


@pytest.mark.parametrize(
    "body",
    [
        "A[0, 0] = hermitian(A[0, 0])",
        "A[0, 0] = transpose(A[0, 0])",
        "S[0] = multiply(A[0, 0], A[0, 0])",
        "assert A.grid[0] == 4\nfor k in range(m):\n A[k, k] = copy(A[k, k])",
        "assert m == n\nfor k in range(m):\n A[k, k] = copy(A[k, k])",
        "assert A.rows.tile == 100\nA[0, 0] = mask(A[0, 0])",
    ],
)
def test_square_matrix_in_rectangular_chunks_gets_square_tiles(body):
    a = da.ones((6000, 6000), chunks=(1200, 850))
    row_tile, column_tile, *_ = get_default_tiles(define_program(body), a, a, tile_size=1024)
    assert row_tile == column_tile < 6000


def test_narrow_matrix_keeps_tall_tiles():
    a = da.ones((10**6, 50))
    row_tile, column_tile, *_ = get_default_tiles(define_program(BODIES[3]), a, a, tile_size=1024)
    assert row_tile > 10_000 and column_tile == 50


def test_shipped_programs_keep_tiles_aligned_with_rectangular_chunks():
    a = da.ones((21_000, 7000), chunks=(1000, 700))
    for program in lp.algorithms.gram, lp.algorithms.qr:
        assert get_default_tiles(program, a, tile_size=900) == [1000, 700]


def test_assertions_override_inferred_relations():
    a = da.ones((4000, 16_000))
    program = define_program("assert m == n\nfor k in range(m):\n A[k, k] = copy(A[k, k])")
    row_tile, column_tile, *_ = get_default_tiles(program, a, a, tile_size=1024)
    assert AxisTiling(4000, row_tile).count == AxisTiling(16_000, column_tile).count > 1
    program = define_program("assert n == 1\nfor i in range(m):\n A[i, 0] = mask(A[i, 0])")
    assert get_default_tiles(program, a, a, tile_size=1024)[:2] == [1008, 16_000]


@pytest.mark.parametrize("body", [BODIES[4], BODIES[5], BODIES[9]])
def test_tile_pair_extends_to_related_axes_of_other_matrices(body):
    assert define_program(body).plan((12, 12), (12, 12), tile=(3, 4)).tiles[1][1] == 4
    assert define_program(body).plan((12, 12), (12, 12), tile=(4, 3)).tiles[1][1] == 3
