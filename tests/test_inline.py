"""Small calls, which run in the caller's thread and reuse cached plans."""

import subprocess
import sys
import traceback
from contextlib import nullcontext
from dataclasses import dataclass

import dask
import numpy as np
import pytest
from matrices import create_random_array
from stored_jobs import make_diagonal_program

import lambdapack as lp
from lambdapack.plan import make_plan
from lambdapack.runtime import CallOptions, describe_job
from lambdapack.runtime.execution_context import get_cached_context
from lambdapack.runtime.recording import record_runs

kernel_outputs = []


@lp.kernel(fresh=True, flops=lambda a, factor: 1)
def scale(a, factor):
    kernel_outputs.append(a * factor)
    return kernel_outputs[-1]


identity = lp.kernel(lambda a: a)


@lp.program
def scaled(A: lp.Tiles, factor: float = 2.0):
    B, S = lp.zeros_like(A), lp.pages()
    B[0, 0] = scale(A[0, 0], factor)
    S[0] = scale(B[0, 0], factor)
    return B, S[0]


def test_fresh_results_are_not_copied():
    results = scaled(create_random_array((3, 3)))
    assert results[0] is kernel_outputs[-2] and results[1] is kernel_outputs[-1]


@pytest.mark.parametrize("progress", [None, True])
def test_results_share_no_memory_with_inputs_or_one_another(progress):
    @lp.program
    def return_aliases(A: lp.Tiles):
        B, C = lp.zeros_like(A), lp.zeros_like(A)
        B[0, 0] = identity(A[0, 0])
        C[0, 0] = scale(A[0, 0], 1.0)
        return A, B, C, C[0, 0], A[0, 0]

    a = create_random_array((3, 3))
    arrays = [a, *return_aliases(a, progress=progress)]
    for index, array in enumerate(arrays):
        np.testing.assert_array_equal(array, a)
        assert array.flags.writeable
        assert not any(np.shares_memory(array, other) for other in arrays[:index])


def test_recording_and_progress_do_not_change_the_code_that_runs():
    def record_stack(a):
        stacks.append([frame.name for frame in traceback.extract_stack()])
        return a

    stacks, program = [], make_diagonal_program(record_stack)
    for context, progress in (nullcontext(), None), (record_runs(), None), (nullcontext(), True):
        with context:
            program(np.eye(2), progress=progress)
    assert stacks[0] == stacks[1] == stacks[2]


def test_each_call_has_its_own_arguments_and_settings():
    a, v = create_random_array((3, 3)), np.arange(3)
    for _ in range(2):
        np.testing.assert_array_equal(scaled(a)[0], 2 * a)
        np.testing.assert_array_equal(scaled(factor=3, A=a.T)[0], 3 * a.T)
        np.testing.assert_array_equal(scaled(v, 4)[0], 4 * v, strict=False)
        assert scaled(v[:, None])[0].shape == (3, 1)
        with dask.config.set({"lambdapack.tile": 2}):
            assert scaled(a)[1].shape == (2, 2)
        with pytest.raises(TypeError, match=r"scaled\(\): .*'size'"):
            scaled(a, size=3)


def test_first_small_calls_import_nothing_heavy():
    code = """
import sys, numpy as np, lambdapack as lp
a = np.random.default_rng(0).random((9, 4))
lp.algorithms.qr(a), lp.linalg.lstsq(a.T, a[0]), lp.linalg.solve(a[:4], a[0])
print(sorted({"sympy", "distributed", "zarr", "pandas"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_repeated_small_call_does_not_query_the_scheduler(client, monkeypatch):
    a = create_random_array((3, 3))
    scaled(a)
    monkeypatch.setattr(client, "scheduler_info", None)
    np.testing.assert_array_equal(scaled(a)[0], 2 * a)


def test_a_cached_cluster_context_follows_the_settings(client):
    machine = get_cached_context().machine
    for name, value in ("workers", 500), ("task_seconds", 7):
        with dask.config.set({f"lambdapack.{name}": value}):
            assert getattr(get_cached_context().machine, name) == value
        assert get_cached_context().machine == machine


def test_a_kernel_may_be_an_object_with_no_hash():
    @dataclass
    class Scale:
        factor: float

        def __call__(self, a):
            a *= self.factor
            return a

    a = np.ones((2, 2))
    np.testing.assert_array_equal(lp.kernel(Scale(3.0), overwrites="a")(a), 3 * a)


def test_many_statements_in_one_short_loop_have_their_templates_solved():
    @lp.program
    def repeated(A: lp.Tiles):
        for i in range(A.grid[0]):
            A[i, 0] = identity(A[i, 0])
            A[i, 0] = identity(A[i, 0])
            A[i, 0] = identity(A[i, 0])
        return A

    def is_solved(rows):
        job = describe_job(
            repeated.ir,
            *repeated.bind((np.ones(rows),), {}),
            CallOptions(tile=1),
            get_cached_context(),
        )
        return make_plan(job).dependences.solved

    assert is_solved(12) and not is_solved(2)
