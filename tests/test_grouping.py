"""Task fusion. With any fusion and any storage tier, a program gives its sequential result."""

import dask
import dask.array as da
import numpy as np
import pytest
from random_programs import GRID, random_program

import lambdapack as lp
from lambdapack.analysis import template_matching
from lambdapack.plan import fusion, task_builder
from lambdapack.plan import plan as plan_module
from lambdapack.transforms import FuseChains, SetPlacement, TileLoops

RECIPES = [None, [], [FuseChains()], [FuseChains(), TileLoops(2)], [TileLoops(3)]]


@pytest.mark.parametrize("seed", range(1000, 1080))
def test_random_programs_match_a_sequential_run(seed, monkeypatch):
    program, s = random_program(seed), 1 + seed % 3
    a = np.random.default_rng(seed).standard_normal((2 * GRID, 2 * GRID))
    before = a.copy()
    expected = program.sequential(a, s, tile=2)
    if seed % 6 == 1:
        monkeypatch.setattr(template_matching, "MAX_UNSOLVED_ITERATIONS", 1000)
    if seed % 7 == 0:
        for module in fusion, plan_module, task_builder:
            monkeypatch.setattr(module, "BATCH_CALLS", 5)
    argument = da.from_array(a, chunks=3) if seed % 3 == 0 else a
    settings = {"num_workers": 1 + seed % 4, "lambdapack.memory": 1600 if seed % 2 else None}
    with dask.config.set(settings):
        result = program(argument, s, tile=2, recipe=RECIPES[seed % len(RECIPES)])
    np.testing.assert_array_equal(dask.compute(result)[0], expected)
    np.testing.assert_array_equal(a, before)


@pytest.mark.parametrize("recipe", [None, []])
def test_the_later_of_two_writes_in_one_call_takes_effect(scheduler, recipe):
    pair = lp.kernel(lambda a: (a + 1, a * 10))

    @lp.program
    def program(A: lp.Tiles):
        for i in range(A.grid[0]):
            A[1, 0], A[i, 0] = pair(A[1, 0])
        return A

    a = np.ones((3, 1))
    np.testing.assert_array_equal(program(a, tile=1, recipe=recipe), [[10], [21], [200]])


def create_lazy_zeros(n):
    return da.zeros((n, n))


def test_a_chain_is_one_task_on_one_thread():
    with dask.config.set(num_workers=1):
        plan = lp.algorithms.cholesky.plan(create_lazy_zeros(8192), tile=1024)
    assert plan.call_count == 120
    assert len(list(plan.iter_tasks())) == 36


def test_chains_are_split_to_keep_many_threads_busy():
    def predict_seconds(thread_count):
        with dask.config.set(num_workers=thread_count):
            return lp.algorithms.cholesky.plan(create_lazy_zeros(20480), tile=1024).plan.seconds

    assert predict_seconds(1) / predict_seconds(16) > 11


def test_small_tiles_are_fused_into_long_tasks():
    with dask.config.set(num_workers=2):
        tasks = list(lp.algorithms.cholesky.plan(create_lazy_zeros(4096), tile=128).iter_tasks())
    assert sum(len(task.operations) for task in tasks) == 5984
    assert np.mean([task.seconds for task in tasks]) > 0.01
    assert all(parent < task.number for task in tasks for parent in task.parents)


def test_a_short_job_on_one_chunk_is_one_task():
    def count_tasks(chunks, recipe):
        a = da.zeros((1000, 1000), chunks=chunks)
        plan = lp.algorithms.matmul.plan(a, a, workers=2, recipe=recipe)
        assert not plan.is_dataflow
        return len(list(plan.iter_tasks()))

    fused_recipe = [FuseChains(), SetPlacement("free")]
    assert count_tasks(1000, None) == count_tasks(1000, fused_recipe) == 1
    assert count_tasks(500, fused_recipe) > 1


def test_the_critical_path_goes_first():
    tasks = list(lp.algorithms.cholesky.plan(create_lazy_zeros(8192), tile=1024).iter_tasks())
    assert all(tasks[p].priority > task.priority for task in tasks for p in task.parents)


def test_automatic_tiles_give_every_thread_work():
    with dask.config.set(num_workers=8):
        for plan in (
            lp.algorithms.cholesky.plan(create_lazy_zeros(9973)),
            lp.algorithms.matmul.plan(create_lazy_zeros(5000), create_lazy_zeros(5000)),
        ):
            assert plan.plan.work / plan.plan.seconds > 5.5


def test_a_matrix_that_is_only_read_gets_tiles_inside_its_chunks():
    a = da.ones((4096, 4096), chunks=2048)
    plan = lp.algorithms.gram.plan(a, workers=1, threads=2, rates=lp.Rates(gflops=80))
    assert [2048 % size for size in plan.tiles[0]] == [0, 0]
