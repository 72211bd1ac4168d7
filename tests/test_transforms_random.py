"""Random legal recipes on random programs give the sequential result."""

import random

import dask
import naive_programs
import numpy as np
import pytest
import random_programs

from lambdapack import transforms as t


def make_random_recipe(seed):
    """Steps with no `statements` apply where they are legal, so any list of them is legal."""
    rng = random.Random(seed)
    steps = [
        *(t.ReadThrough(), t.AccumulateProducts(), t.DropZeroFills(), t.UseSymmetry()) * 2,
        t.BatchCalls(rng.choice([2, 3])),
        t.Decouple(rng.choice([None, ("j",), ("i", "j")])),
        t.DropDead(any_kernel=rng.random() < 0.5),
        t.FuseChains(),
        t.FuseProducer(),
        t.Prefetch(rng.choice([1, 3])),
        t.SetOrder(rng.choice(["critical_path", "in_order"]), rng.choice([None, 0, 1])),
        t.SetPlacement(),
        t.SplitReduction(rng.choice([2, 40])),
        t.Strassen(),
        t.TileLoops(rng.choice([None, 2])),
    ]
    return rng.sample(steps, rng.randint(6, len(steps)))


@pytest.mark.parametrize("seed", range(70))
def test_programs_on_declared_kernels(seed):
    program, n = naive_programs.make_random_program(seed), 2 * (2 + seed % 3)
    a, b, c = np.random.default_rng(seed).standard_normal((3, n, n)) / n
    a = a + 1j * c if seed % 2 else a
    expected = program.sequential(a, b, tile=2)
    recipe = make_random_recipe(seed) if seed % 4 else None
    with dask.config.set({"num_workers": 1 + seed % 3, "lambdapack.task-seconds": 0}):
        result = program(a, b, tile=2, recipe=recipe)
    for actual_part, expected_part in zip(result, expected):
        assert actual_part.dtype == expected_part.dtype
        assert np.linalg.norm(actual_part - expected_part) <= 1e-12 * max(
            1, np.linalg.norm(expected_part)
        )


@pytest.mark.parametrize("seed", range(2000, 2016))
def test_programs_on_opaque_kernels(seed):
    program, size = random_programs.random_program(seed), 2 * random_programs.GRID
    a = np.random.default_rng(seed).standard_normal((size, size))
    with dask.config.set({"num_workers": 2, "lambdapack.memory": 9000 if seed % 2 else None}):
        result = program(a, 2, tile=2, recipe=make_random_recipe(seed))
    np.testing.assert_array_equal(result, program.sequential(a, 2, tile=2))
