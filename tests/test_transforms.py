"""Each step's effect on the plan, its result, and its reasons for rejection."""

import threading
from collections import Counter
from dataclasses import replace

import dask
import dask.array as da
import naive_programs as naive
import numpy as np
import pytest
from random_programs import load

import lambdapack as lp
from lambdapack import transforms as t
from lambdapack.analysis.factors import factor_scope
from lambdapack.kernels import strassen, variants
from lambdapack.plan.placement import assign_worker, has_placement

DEFAULT = t.DEFAULT_RECIPE.steps
GROUPING = (t.FuseChains(), t.TileLoops())


@pytest.fixture(autouse=True)
def disable_task_merging_on_two_threads():
    with dask.config.set({"num_workers": 2, "lambdapack.task-seconds": 0}):
        yield


def make_matrix(rows, cols, dtype=float, seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, rows, cols))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_close(actual, expected, dtype=None):
    assert actual.dtype == expected.dtype
    bound = 30 * max(actual.shape) * np.finfo(dtype or actual.dtype).eps * np.linalg.norm(expected)
    assert np.linalg.norm(actual - expected) <= bound


def count_kernel_calls(program, *args, **options):
    """Return the number of calls of each kernel."""
    plan = program.plan(*args, **options)
    return +sum(
        (Counter({s.kernel.name: n}) for s, n in zip(plan.sites, plan.call_counts)), Counter()
    )


def count_tasks(program, *args, **options):
    return len(list(program.plan(*args, **options).iter_tasks()))


def load_square_program(*lines, returns="C", **names):
    """Load a program of one square matrix, with `lines` inside loops over i and j."""
    head = ["assert A.rows == A.cols", "n = A.grid[0]", "C = lp.zeros_like(A)"]
    head += ["T = lp.zeros_like(A)", "P = lp.pages()", "for i in range(n):", " for j in range(n):"]
    body = [*head, *(f"  {line}" for line in lines), f"return {returns}"]
    source = "@lp.program\ndef subject(A: lp.Tiles):\n" + "".join(f" {line}\n" for line in body)
    return load(source, **naive.KERNELS, **names)


@pytest.mark.parametrize("dtype", [np.float32, complex])
def test_a_naive_product_becomes_gemm_alone(dtype, scheduler):
    a, b = make_matrix(11, 10, dtype), make_matrix(9, 10, dtype, seed=1)
    written = {"transpose": 9, "multiply": 27, "zero": 9, "add": 27}
    assert count_kernel_calls(naive.product, a, b, tile=4, recipe=[]) == written
    assert count_kernel_calls(naive.product, a, b, tile=4) == {"gemm": 27}
    assert_close(naive.product(a, b, tile=4), a @ b.T)


@pytest.mark.parametrize("dtype", [float, np.complex64])
def test_a_textbook_cholesky_makes_the_calls_of_the_shipped_one(dtype, monkeypatch):
    monkeypatch.setattr(variants, "MIN_SYMMETRIC_INNER_SIZE", 0)
    x = make_matrix(15, 15, dtype)
    a = x @ x.conj().T + 15 * np.eye(15, dtype=dtype)
    expected = count_kernel_calls(lp.algorithms.cholesky, a, tile=4)
    expected["symmetric_gemm"] = expected.pop("syrk")
    assert count_kernel_calls(naive.cholesky, a, tile=4) == expected
    assert_close(naive.cholesky(a, tile=4), np.linalg.cholesky(a))


@pytest.mark.parametrize("rows", [3, 10, 61])
def test_a_summed_slice_of_products_is_accumulated(rows, monkeypatch):
    monkeypatch.setattr(variants, "MIN_SYMMETRIC_INNER_SIZE", 0)
    a = make_matrix(rows, 7, complex)
    assert "transpose" not in count_kernel_calls(naive.summed_slices, a, tile=4)
    assert_close(naive.summed_slices(a, tile=4), a.conj().T @ a)


def test_an_empty_sum_still_fails():
    with pytest.raises(ValueError, match="at least one tile"):
        naive.summed_slices(np.ones((0, 4)), tile=2)


def test_a_complex_product_with_its_plain_transpose_is_not_hermitian(monkeypatch):
    monkeypatch.setattr(variants, "MIN_SYMMETRIC_INNER_SIZE", 0)
    program = load_square_program('C[i, j] = gemm(A[i, j], A[i, 0], A[j, 0], trans_b="T", beta=2)')
    for a in make_matrix(6, 6, complex), make_matrix(6, 6):
        assert count_kernel_calls(program, a, tile=3) == {"symmetric_gemm": 2, "gemm": 2}
        assert_close(program(a, tile=3), 2 * a + a[:, :3] @ a[:, :3].T)


def test_a_users_kernel_may_declare_what_it_computes():
    times = lp.kernel(lambda x, y: x @ y, computes="multiply")
    lines = "P[i, j] = times(A[i, 0], A[0, j])", "C[i, j] = add(A[i, j], P[i, j])"
    assert count_kernel_calls(
        load_square_program(*lines, times=times), make_matrix(4, 4), tile=2
    ) == {"gemm": 4}
    with pytest.raises(lp.ProgramError, match="takes one of add, copy"):
        lp.kernel(lambda x: x, computes="magic")
    with pytest.raises(lp.ProgramError, match="cannot have alpha=2"):
        lp.kernel(lambda x, y, alpha=2: x, computes="multiply")


COPY, PRODUCT = "T[i, j] = copy(A[i, j])", "P[i, j] = multiply(A[i, 0], A[0, j])"
SUM = "for k in range(n): C[i, j] = gemm(C[i, j], A[i, k], A[k, j])"
REJECTIONS = [
    (t.ReadThrough, "the program returns C", ["C[i, j] = copy(A[i, j])"]),
    (t.ReadThrough, "did not write", [COPY, "C[i, j] = copy(T[j, i])"]),
    (t.ReadThrough, "did not write", ["if i > j: " + COPY, "C[i, j] = copy(T[i, j])"]),
    (t.ReadThrough, "overwritten", [COPY, "A[i, j] = zero(A[i, j])", "C[i, j] = copy(T[i, j])"]),
    (
        t.ReadThrough,
        "conjugate without transposing",
        ["T[i, j] = transpose(A[j, i])", 'C[i, j] = multiply(A[i, j], T[i, j], trans_b="C")'],
    ),
    (t.AccumulateProducts, "has 2 reads", [PRODUCT, "C[i, j] = add(P[i, j], P[i, j])"]),
    (t.AccumulateProducts, "several sums", [PRODUCT, "C[i, j] = add(C[i, j], P[i, 0])"]),
    (t.AccumulateProducts, "does not declare", [PRODUCT, "C[i, j] = mix(P[i, j], salt=0)"]),
    (t.FuseProducer, "has 2 reads", [PRODUCT, "C[i, j] = mix(P[i, j], P[i, j], salt=0)"]),
    (t.FuseProducer, "several calls", [PRODUCT, "C[i, j] = mix(P[i, 0], salt=0)"]),
    (t.DropZeroFills, "written earlier", ["C[i, j] = zero(C[i, j])", "C[j, i] = copy(A[i, j])"]),
    (t.DropZeroFills, "does not start as zeros", ["A[i, j] = zero(A[i, j])"]),
    (t.SplitReduction, "the range of k depends on j", [SUM.replace("range(n)", "range(j)")]),
    (t.SplitReduction, "beta is not 1", [SUM.replace("j])", "j], beta=2)")]),
    (t.SplitReduction, "its factors' matrix", [SUM.replace("A[i, k]", "C[i, k]")]),
    (t.Strassen, "it is not C", [SUM.replace("A[k, j]", "A[j, k]")]),
    (
        t.UseSymmetry,
        "always differ",
        ['if i < j: C[i, j] = multiply(A[i, 0], A[j, 0], trans_b="T")'],
    ),
    (t.BatchCalls, "an earlier iteration over j", ["C[i, j] = add(A[i, j], C[i, 0])"]),
    (t.Decouple, "couple i with k", ["for k in range(i): C[i, j] = copy(A[i, k])"]),
    (t.LowerPrecision, "copy does not declare", [COPY]),
]


@pytest.mark.parametrize(("step", "reason", "lines"), REJECTIONS)
def test_a_rejection_gives_its_reason_and_the_line(step, reason, lines):
    program, a = load_square_program(*lines), make_matrix(6, 6, complex)
    refusal = step(statements=[0]).refusal(program.ir)
    assert reason in refusal and lines[0].split(": ")[-1] in refusal
    with pytest.raises(lp.RecipeError, match=reason):
        program(a, tile=2, recipe=[step(statements=[0])])
    assert step().apply(program.ir).statements[0] == program.ir.statements[0]


def test_dead_kernels_that_may_fail_are_kept_without_any_kernel():
    program = load_square_program(COPY, "P[i, j] = potrf(A[i, j])", potrf=lp.kernels.potrf)
    assert count_kernel_calls(program, -np.eye(4), tile=2) == {"potrf": 4}
    with pytest.raises(np.linalg.LinAlgError) as caught:
        program(-np.eye(2), tile=2)
    assert "statement 1 (potrf) at i=0, j=0" in caught.value.__notes__[0]
    assert not program(-np.eye(4), tile=2, recipe=[t.DropDead(any_kernel=True)]).any()


def test_a_dropped_statement_still_reports_its_errors():
    with pytest.raises(lp.ProgramError, match=r"A\[0, 2\] is outside"):
        load_square_program("T[i, j] = copy(A[i, j + 1])")(np.eye(4), tile=2)


def test_a_failure_in_a_split_sum_is_reported_as_written():
    @lp.kernel(computes="gemm")
    def checked_gemm(c, a, b):
        if np.isnan(a).any():
            raise ValueError("not a number")
        return c + a @ b

    program = load_square_program(
        "for k in range(n): C[0, 0] = checked_gemm(C[0, 0], A[i, k], A[k, j])",
        checked_gemm=checked_gemm,
    )
    a = make_matrix(16, 16)
    a[0, 13] = np.nan
    assert count_kernel_calls(program, a, tile=2)["add"]
    with pytest.raises(ValueError, match="not a number") as caught:
        program(a, tile=2)
    assert "in statement 0 (checked_gemm) at i=0, j=0, k=6\n" in caught.value.__notes__[0]


def test_a_producer_is_fused_with_its_only_consumer():
    program = load_square_program(
        "P[j, i] = mix(A[i, j], salt=0)", "C[i, j] = mix(P[j, i], salt=1)"
    )
    a = make_matrix(8, 8)
    assert count_tasks(program, a, tile=2, recipe=GROUPING) == 32
    assert (
        count_tasks(program, a, tile=2)
        == count_tasks(program, a, tile=2, recipe=[t.FuseProducer()])
        == 16
    )
    np.testing.assert_array_equal(program(a, tile=2), program.sequential(a, tile=2))


def test_tilings_of_loops_nest():
    a, steps = make_matrix(16, 16), [t.FuseChains(), t.TileLoops(2), t.TileLoops(2)]
    counts = [count_tasks(lp.algorithms.matmul, a, a, tile=2, recipe=steps[:n]) for n in range(4)]
    assert counts == [512, 64, 16, 4]


@pytest.mark.parametrize("thread_count", [2, 48])
def test_long_sums_keep_every_thread_busy(thread_count):
    x = da.zeros((thread_count * 2**17, 256), chunks=-1)
    with dask.config.set({"num_workers": thread_count, "lambdapack.memory": "1PB"}):
        for plan in lp.algorithms.gram.plan(x).plan, lp.algorithms.matmul.plan(x.T, x).plan:
            assert plan.work / plan.seconds > 0.7 * thread_count


@pytest.mark.parametrize(("thread_count", "shape"), [(64, (8, 8)), (1, (2, 80))])
def test_square_products_and_single_threads_are_not_split(thread_count, shape):
    with dask.config.set(num_workers=thread_count):
        plan = lp.algorithms.matmul.plan(np.ones(shape), np.ones(shape).T, tile=2)
    assert [site.kernel.name for site in plan.sites] == ["multiply", "gemm"]


@pytest.mark.parametrize("width", [2, 9, 10, 70])
@pytest.mark.parametrize("shape", [(0, 3), (7, 1), (139, 2), (67, 3)])
def test_split_sums_are_correct(width, shape):
    x, recipe = make_matrix(*shape, np.complex64), [t.SplitReduction(width), *GROUPING]
    expected = x.conj().T @ x
    assert_close(lp.linalg.gram(x, tile=2, recipe=recipe), expected)
    assert_close(lp.linalg.matmul(x.conj().T, x, tile=2, recipe=recipe), expected)


@pytest.mark.parametrize(
    "kernel", ["gemm(A[j, i], A[j, 0], A[i, 0], alpha=2, trans_b='C')", "add(A[j, i])"]
)
def test_batches_make_fewer_calls(kernel, scheduler):
    program, a, recipe = (
        load_square_program(f"C[j, i] = {kernel}"),
        make_matrix(19, 19, complex),
        [t.BatchCalls(4)],
    )
    assert sum(count_kernel_calls(program, a, tile=2, recipe=recipe).values()) == 30
    assert_close(program(a, tile=2, recipe=recipe), program.sequential(a, tile=2))


def test_independent_factors_count_and_split_work():
    program = load_square_program(
        "for k in range(i * i):", " for l in range(j * j + 1): C[i, j] = add(C[i, j], A[i, j])"
    )
    assert [len(factor) for factor in factor_scope(program.ir.statements[0].scope)] == [2, 2]
    squares = sum(i * i for i in range(24))
    assert program.graph(A=(24, 24)).count() == squares * (squares + 24)
    a = make_matrix(8, 8)
    for loops, count in (None, 4), (["j", "i"], 16):
        assert count_tasks(lp.algorithms.matmul, a, a, tile=2, recipe=[t.Decouple(loops)]) == count


@pytest.mark.parametrize("lookahead", [0, 1, 2])
def test_no_call_runs_ahead_by_more_than_the_lookahead(lookahead):
    recipe = [t.FuseChains(), t.SetOrder("in_order", lookahead)]
    with dask.config.set(num_workers=1):
        planned_tasks = list(
            lp.algorithms.cholesky.plan(np.eye(16), tile=2, recipe=recipe).iter_tasks()
        )
    assert planned_tasks == sorted(planned_tasks, key=lambda task: -task.priority)
    steps = [call.values[0] for task in planned_tasks for call in task.operations]
    assert max(step - min(steps[index:]) for index, step in enumerate(steps)) == lookahead


def test_placement_assigns_partitions_to_workers(client):
    def assign_workers(*parameters):
        schedule = t.SetPlacement(*parameters).apply(lp.algorithms.matmul.ir).schedule
        partition_keys = [(0, i, j) for i in range(2) for j in range(4)]
        return has_placement(schedule, 2, False) and [
            assign_worker(key, 4, schedule) for key in partition_keys
        ]

    assert assign_workers("cyclic") == [0, 1, 0, 1, 2, 3, 2, 3]
    assert assign_workers("rows") == [0, 0, 0, 0, 1, 1, 1, 1]
    assert assign_workers("columns", 2) == [0, 0, 1, 1, 0, 0, 1, 1]
    assert not assign_workers("free")
    a = make_matrix(8, 8)
    assert_close(lp.linalg.matmul(a, a, tile=2, recipe=[*DEFAULT, t.SetPlacement("rows")]), a @ a)


def test_prefetching_reads_the_next_tile_during_a_call():
    read = [threading.Event() for _ in range(4)]

    def read_block(rows, cols):
        read[cols.start].set()
        return np.full((1, 1), float(cols.start))

    @lp.kernel
    def await_next(total, tile):
        assert read[min(3, int(tile.item()) + 1)].wait(10)
        return total + tile

    @lp.program
    def total(A: lp.Tiles):
        C = lp.zeros_like(A)
        for k in range(4):
            C[0, 0] = await_next(C[0, 0], A[0, k])
        return C

    result = total(
        lp.from_function(read_block, (1, 4)), tile=1, recipe=[t.FuseChains(), t.Prefetch()]
    )
    assert result.compute()[0, 0] == 6


def test_set_device_applies_to_the_selected_statements():
    recipe = [*DEFAULT, t.SetDevice("cpu", statements=[0, 1])]
    plan = lp.algorithms.cholesky.plan(np.eye(8), tile=2, recipe=recipe)
    assert [site.device for site in plan.sites] == ["cpu", "cpu", None, None]


@pytest.mark.parametrize("dtype", [float, complex])
def test_lower_precision_rounds_only_the_chosen_products(dtype):
    x, recipe = make_matrix(9, 9, dtype), [t.LowerPrecision(), *DEFAULT]
    expected = x.conj().T @ x
    for result in (
        lp.linalg.gram(x, tile=4, recipe=recipe),
        lp.linalg.matmul(x.conj().T, x, tile=4, recipe=recipe),
    ):
        assert_close(result, expected, np.float32)
        assert abs(result - expected).max() > 1e-9
    chosen = count_kernel_calls(
        lp.algorithms.matmul, x, x, tile=5, recipe=[t.LowerPrecision(statements=[1])]
    )
    assert chosen == {"multiply": 4, "single_gemm": 4}


@pytest.mark.parametrize("sizes", [(16, 16, 16), (21, 14, 27), (16, 7, 16), (3, 40, 9)])
@pytest.mark.parametrize("dtype", [np.float32, complex])
def test_strassen_is_correct_on_ragged_grids(sizes, dtype, monkeypatch):
    monkeypatch.setattr(strassen, "MIN_QUADRANT_SIZE", 1)
    a, b = make_matrix(*sizes[:2], dtype), make_matrix(*sizes[1:], dtype, seed=1)
    recipe = [*DEFAULT, t.Strassen(levels=3)]
    assert_close(lp.linalg.matmul(a, b, tile=4, recipe=recipe), a @ b)
    assert_close(naive.product(a, b.T, tile=4, recipe=recipe), a @ b)


def test_strassen_makes_seven_products_for_eight():
    a, recipe = make_matrix(16, 16), replace(t.DEFAULT_RECIPE, steps=(t.Strassen(), *DEFAULT))
    call_counts = count_kernel_calls(lp.algorithms.matmul, a, a, tile=4, recipe=recipe)
    assert call_counts == {"strassen_gemm": 56, "add_signed": 56}
