"""The symbolic graph against a sequential run, and on grids too large to run."""

import itertools
import math
import pickle
import random
import subprocess
import sys

import pytest
from random_programs import GRID, KERNELS, load, random_source, recorded_parents

import lambdapack as lp
from lambdapack.algorithms.householder import r_factor
from lambdapack.analysis import Dependences, Graph, count, queries, template_search, tile_sizes
from lambdapack.analysis.feasibility import is_feasible
from lambdapack.analysis.rewriting import simplify_expression
from lambdapack.analysis.template_matching import solve_equations
from lambdapack.ir import Expr, Symbol
from lambdapack.ir import expr as ops

HUGE_GRID = 10**9


def get_task_key(task):
    return task.statement, tuple(task.indices.values())


def define_program(body):
    lines = "".join(f"    {line}\n" for line in body.strip().splitlines())
    head = "@lp.program\ndef subject(A: lp.Tiles):\n    n = A.grid[0]\n    S = lp.pages()\n"
    return load(f"{head}{lines}    return A\n", f=lp.kernels.add)


@pytest.fixture
def low_search_limit(monkeypatch):
    """Any query that scans a loop of a huge grid raises, instead of hanging."""
    monkeypatch.setattr(template_search, "MAX_SEARCH", 200)


@pytest.mark.parametrize("solved", [True, False])
@pytest.mark.parametrize("seed", range(80))
def test_random_programs_match_a_sequential_run(seed, solved, monkeypatch):
    source, n, s = random_source(seed), GRID - seed % 2, 1 + seed % 3
    expected = recorded_parents(source, n, s)
    monkeypatch.setattr(queries, "MAX_ENUMERATED_SLICE", seed % 3)
    dependences = load(source, **KERNELS).graph(A=(n, n), s=s).dependences
    graph = Graph(Dependences(dependences.program, dependences.environment, solved))

    tasks = list(graph.tasks())
    assert [get_task_key(task) for task in tasks] == list(expected), source
    children = {task: set() for task in expected}
    for task, parents in expected.items():
        for parent in parents:
            children[parent].add(task)
    for task in tasks:
        assert graph.task(task.statement, **task.indices) == task
        assert {get_task_key(parent) for parent in graph.parents(task)} == expected[
            get_task_key(task)
        ], source
        assert {get_task_key(child) for child in graph.children(task)} == children[
            get_task_key(task)
        ], source
    assert graph.count() == len(expected)
    if seed % 4 == 0:
        monkeypatch.setattr(count, "MAX_ENUMERATED_CALLS", 0)
        assert graph.count() == len(expected), source


@pytest.mark.parametrize("solved", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_exported_code_answers_without_the_program(seed, solved):
    graph = load(random_source(seed), **KERNELS).graph(A=(GRID, GRID), s=2)
    expected = Dependences(graph.dependences.program, graph.dependences.environment, solved)
    data = pickle.dumps(expected.export_code())
    assert b"lambdapack.ir" not in data
    actual = pickle.loads(data).bind_sizes(expected.environment)
    for call in expected.iter_calls():
        _, reads, writes, _ = description = actual.describe_call(call)
        assert description == expected.describe_call(call)
        for page in reads:
            assert actual.find_last_write(page, call) == expected.find_last_write(page, call)
        for page in writes:
            assert actual.find_readers(page, call) == expected.find_readers(page, call)


def test_sympy_solves_each_form_of_equations_once(monkeypatch):
    import sympy

    i, j, k, p, q = (Symbol(name, name) for name in "ijkpq")
    stride = Symbol("s", "s", positive=True).expr
    calls, linsolve = [], sympy.linsolve
    monkeypatch.setattr(sympy, "linsolve", lambda *args: calls.append(args) or linsolve(*args))
    solved = solve_equations((i, j), (i.expr * 7 + j.expr - p.expr, i.expr - j.expr - q.expr))
    assert solved == {
        i: (p.expr + q.expr, Expr.from_value(8)),
        j: (p.expr - q.expr * 7, Expr.from_value(8)),
    }
    solved = solve_equations((j, k), (j.expr * 7 + stride * k.expr, j.expr - stride * k.expr - 3))
    assert solved[k] == (Expr.from_value(-21), stride * 8)
    assert len(calls) == 1


def test_only_jobs_that_repay_the_import_load_sympy():
    script = """
import pickle, sys, numpy as np, lambdapack as lp
from lambdapack.analysis import END
code, environment = pickle.load(sys.stdin.buffer)
print(code.bind_sizes(environment).find_last_write((0, 500, 500), END), "sympy" in sys.modules)
lp.algorithms.lu(np.eye(28), tile=2)  # One task, on 3,000 tiles in slices
for tile in 64, 4, 2:  # 1 kernel call, 816 and 5,984
    np.testing.assert_array_equal(lp.algorithms.cholesky(np.eye(64), tile=tile), np.eye(64))
    print("sympy" in sys.modules)"""
    dependences = lp.algorithms.cholesky.graph(A=(1000, 1000)).dependences
    data = pickle.dumps((dependences.export_code(), dependences.environment))
    output = subprocess.check_output([sys.executable, "-c", script], input=data).decode()
    writer = dependences.find_last_write((0, 500, 500), template_search.END)
    assert output.splitlines() == [f"{writer} False", "False", "False", "True"]


def make_random_expression(rng, symbols, depth):
    if depth == 0:
        return rng.choice(symbols).expr * rng.choice([-2, -1, 1, 1, 3]) + rng.randint(-2, 2)
    a, b = (make_random_expression(rng, symbols, rng.randrange(depth)) for _ in range(2))
    power = ops.apply_operation(
        ops.POWER, 2, ops.apply_operation(ops.MAX, rng.choice(symbols).expr, 0)
    )
    divisor, sign = rng.choice([2, 3, -2, power]), ops.apply_operation(ops.NONNEGATIVE, a)
    choices = [ops.apply_operation(x, a, b) for x in (ops.MIN, ops.MAX, ops.AND, ops.OR)]
    choices += [ops.apply_operation(ops.SELECT, sign, a, b), ops.apply_operation(ops.NOT, a)]
    return rng.choice([*choices, a + b, a - b, a * power + b, a // divisor, a % divisor])


def test_proofs_and_simplifications_hold_at_every_point():
    rng, symbols = random.Random(0), [Symbol(name, name) for name in "ij"]
    points = [{"i": i, "j": j} for i in range(-4, 5) for j in range(-4, 5)]
    box = [symbol.expr * sign + 4 for symbol in symbols for sign in (1, -1)]
    infeasible_count = refuted_count = 0
    for _ in range(200):
        *facts, excluded, expr = (make_random_expression(rng, symbols, 2) for _ in range(4))
        inside = [point for point in points if all(e.evaluate(point) >= 0 for e in facts)]
        simplified = simplify_expression(expr, box + facts)
        assert all(simplified.evaluate(point) == expr.evaluate(point) for point in inside)
        has_solution = any(excluded.evaluate(point) < 0 for point in inside)
        is_refuted = not is_feasible(box + facts, [[excluded]])
        assert not (has_solution and is_refuted), (facts, excluded)
        infeasible_count += not has_solution
        refuted_count += is_refuted
    assert refuted_count > 0.8 * infeasible_count > 20


LOOP_NESTS = [
    "for i in range(n):\n for j in range(i, n, 3):\n  for k in range(j, i, -2):\n   ",
    "for i in range(n):\n for j in range(max(0, i - 4), min(n, i + 3)):\n  ",
    "for i in range(0, n, 2):\n for j in range(n):\n  if i != j and (j < 5 or i + j > n):\n   ",
    "for i in range(n):\n for j in range(n - i):\n  if (i + j) % 3 == 1:\n   ",
    "for i in range(n - 1, -1, -1):\n for j in range(i // 2, n):\n  if i == j + 1:\n   ",
]


@pytest.mark.parametrize("nest", LOOP_NESTS)
def test_counts_have_closed_forms(nest, monkeypatch):
    program = define_program(nest + "A[0, 0] = f(A[0, 0])")
    listed = [sum(1 for _ in program.graph(A=(n, 1)).tasks()) for n in range(1, 15)]
    monkeypatch.setattr(count, "MAX_ENUMERATED_CALLS", 0)
    monkeypatch.setattr(count, "MAX_UNROLLED_ITERATIONS", 0)
    assert [program.graph(A=(n, 1)).count() for n in range(1, 15)] == listed
    assert program.graph(A=(HUGE_GRID, 1)).count() >= HUGE_GRID - 1


def test_shipped_programs_are_queried_on_huge_grids(low_search_limit):
    n, half = HUGE_GRID, HUGE_GRID // 2
    graph = recompile_program(lp.algorithms.cholesky).graph(A=(n, n))
    assert graph.count() == n + n * (n - 1) + math.comb(n, 3)
    last_update = graph.task(3, k=half - 1, i=n - 1, j=half)
    assert [get_task_key(t) for t in graph.children(last_update)] == [(1, (half, n - 1))]
    assert [get_task_key(t) for t in graph.children(graph.task(0, k=n - 2))] == [
        (1, (n - 2, n - 1))
    ]

    for lower, trans in itertools.product((True, False), "NT"):
        program = recompile_program(lp.algorithms.solve_triangular)
        graph = program.graph(T=(n, n), B=(n, n), lower=lower, trans=trans)
        assert graph.count() == n * n * (n + 1) // 2
        (update,) = graph.parents(graph.task(0, step=half, j=7))
        assert get_task_key(update)[1] == (half - 1, 7, half)
        assert [get_task_key(t) for t in graph.children(update)] == [(0, (half, 7))]


def test_tile_slices_and_tiles_of_any_shape_are_queried_on_huge_grids(low_search_limit):
    n, half = HUGE_GRID, HUGE_GRID // 2
    graph = recompile_program(lp.algorithms.lu).graph(A=(n, n))
    panel, update = graph.task(0, k=half), graph.task(1, k=half - 1, j=half)
    assert graph.parents(panel) == [update] and graph.children(update) == [panel]

    graph = recompile_program(lp.algorithms.qr).graph(A=(n, n))
    assert graph.count(0) == n * (n + 1) // 2 and graph.count() > n**3
    (parent,) = graph.parents(graph.task(0, k=half, d=half, i=half + 5))
    assert (parent.indices["k"], parent.indices["j"]) == (half - 1, half)


@pytest.mark.parametrize("tile", [(4, 4), (6, 4), (3, 9)])
def test_solving_for_given_tile_sizes_preserves_the_graph(tile, monkeypatch):
    def list_edges(min_grid):
        monkeypatch.setattr(tile_sizes, "MIN_SUBSTITUTED_GRID", min_grid)
        graph = Graph(recompile_program(r_factor).plan((17, 14), tile=tile).original_dependences)
        return graph.count(), [
            [get_task_key(parent) for parent in graph.parents(t)] for t in graph.tasks()
        ]

    monkeypatch.setattr(count, "MAX_ENUMERATED_CALLS", 0)
    assert list_edges(0) == list_edges(1000)


def recompile_program(program):
    """Return a new program, whose code is generated under the current limits."""
    return lp.program(program.function)


TREES = [
    """
for j in range(n):
    S[0, j] = f(A[j, 0])
for level in range(lp.ceil_log(n, 2)):
    for j in range(0, n, 2 ** (level + 1)):
        S[level + 1, j] = f(S[level, j], S[level, j + 2**level])""",
    """
for j in range(n):
    S[0, j] = f(A[j, 0])
for level in range(lp.ceil_log(n, 2)):
    for j in range(n // 2 ** (level + 1)):
        S[level + 1, j] = f(S[level, 2 * j], S[level, 2 * j + 1])""",
    """
for j in range(n):
    S[0, j] = f(A[j, 0])
for level in range(lp.ceil_log(n, 2)):
    for j in range(0, n // 2**level, 2):
        S[level + 1, j // 2] = f(S[level, j : j + 2])""",
    """
for j in range(n):
    A[j, 0] = f(A[j, 0])
for level in range(lp.ceil_log(n, 2)):
    for j in range(0, n - 2**level, 2 ** (level + 1)):
        A[j, 0] = f(A[j, 0], A[j + 2**level, 0])""",
]


@pytest.mark.parametrize("tree", TREES)
def test_trees_are_queried_on_huge_grids(tree, low_search_limit):
    graph = define_program(tree).graph(A=(2**40, 1))
    assert graph.count() == 2**41 - 1
    task, depth = graph.task(0, j=2**39 + 12345), 0
    while children := graph.children(task):
        (child,) = children
        assert task in graph.parents(child) and len(graph.parents(child)) == 2
        task, depth = child, depth + 1
    assert depth == 40


def test_coupled_indices_and_strides_are_queried_on_huge_grids(low_search_limit):
    graph = define_program("""
for t in range(0, n, 2):
    for i in range(t, n, 2):
        A[i, 0] = f(A[i, 0], A[i + 1, 0])
for i in range(n // 2):
    for j in range(i + 1):
        A[i + j, i - j] = f(A[i + j, 0])
""").graph(A=(HUGE_GRID, HUGE_GRID))
    assert [get_task_key(t) for t in graph.parents(graph.task(0, t=10**6, i=10**7))] == [
        (0, (10**6 - 2, 10**7))
    ]
    assert [get_task_key(t) for t in graph.parents(graph.task(1, i=10**6 + 1, j=10**6 - 1))] == [
        (1, (10**6, 10**6))
    ]


def test_searches_with_no_closed_form_stop_at_the_limit(low_search_limit):
    graph = define_program("for i in range(n):\n A[i * i % n, 0] = f(A[1, 0])").graph(
        A=(HUGE_GRID + 7, 1)
    )
    with pytest.raises(lp.LimitError, match="no closed form"):
        graph.parents(graph.task(0, i=10**6))


def test_nonexistent_task_is_refused():
    graph = lp.algorithms.cholesky.graph(A=(4, 4))
    with pytest.raises(ValueError, match="does not run at k=2, i=1"):
        graph.task(1, k=2, i=1)
    with pytest.raises(ValueError, match=r"\['k', 'i'\]"):
        graph.task(1, k=2)
    with pytest.raises(ValueError, match="no statement 4"):
        graph.task(4)


def test_grids_may_be_positional_and_shapes_must_be_integers():
    assert lp.algorithms.cholesky.graph((4, 4)).count() == 20
    with pytest.raises(TypeError, match="a shape holds integers"):
        lp.algorithms.cholesky.plan((1e4, 1e4))


def test_listing_is_limited():
    assert lp.algorithms.cholesky.graph(A=(4, 4)).to_networkx().number_of_nodes() == 20
    with pytest.raises(lp.LimitError, match="parents"):
        lp.algorithms.cholesky.graph(A=(1000, 1000)).to_networkx()


def test_graphs_check_assertions():
    with pytest.raises(lp.TilingError, match=r"A\.rows == A\.cols"):
        lp.algorithms.cholesky.graph(A=(4, 5))
