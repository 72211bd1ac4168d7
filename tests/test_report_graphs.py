"""The SSA form, the summary and the files of `lambdapack graph`."""

import itertools
import json
import re
import shutil
import subprocess
from contextlib import suppress
from xml.etree import ElementTree

import networkx
import numpy as np
import pytest
from click.testing import CliRunner
from random_expressions import create_random_program
from random_programs import GRID, KERNELS, load, random_source, recorded_parents
from ssa_interpreter import find_ssa_parents, run_ssa_text

import lambdapack as lp
from lambdapack.analysis.ssa_construction import build_ssa
from lambdapack.cli import main
from lambdapack.report.graph_layout import compute_layout

CHOLESKY = lp.algorithms.cholesky
MARKUP_NAME = """</script><b>"\\N&amp;%{x}"""
TREE = """
@lp.program
def subject(A: lp.Tiles):
    assert A.grid[1] == 1
    n = A.grid[0]
    for level in range(lp.ceil_log(n, 2)):
        for i in range(0, n - 2**level, 2 ** (level + 1)):
            A[i, 0] = add(A[i, 0], A[i + 2**level, 0])  # <img src=x onerror="window.ran=1">
    return A
"""


def load_tree_with_markup():
    def add(a, b):
        return a + b

    add.__name__ = MARKUP_NAME
    return load(TREE, add=lp.kernel(add))


def run_cli(*args, expect_failure=False):
    result = CliRunner().invoke(main, [str(arg) for arg in args])
    assert bool(result.exit_code) == expect_failure, (result.output, result.exception)
    return result.output


def save_and_read(graph, path, **options):
    graph.save(path, **options)
    return path.read_text(encoding="utf-8")


def test_the_ssa_form_names_each_writer_at_any_size():
    text = CHOLESKY.graph(A=(3, 3)).ssa()
    assert text == CHOLESKY.graph(A=(1000, 1000)).ssa()
    assert "L_0[k] = potrf(φ(A[k, k], A_2[k - 1, k] if k >= 1)" in text
    assert "L_1[k, i] = trsm(L_0[k], φ(A[i, k], A_3[k - 1, i, k] if k >= 1)" in text
    assert "gemm(φ(A[i, j], A_3[k - 1, i, j] if k >= 1), L_1[k, i], L_1[k, j]" in text
    assert "tasks: n*(n - 2)*(n - 1)/6" in text


def test_tile_slices_are_written_as_slices():
    text = lp.algorithms.lu.graph(A=(5, 5)).ssa()
    assert "φ(A[k:m, j], A_1[k - 1, j, k:m] if k >= 1)" in text


@pytest.mark.parametrize("seed", range(18, 33))
def test_the_printed_ssa_form_has_the_parents_of_a_sequential_run(seed):
    source, s = random_source(seed), 1 + seed % 3
    # The text is derived on one grid, and must hold on all.
    text = load(source, **KERNELS).graph(A=(1, 1), s=s).ssa()
    for n in 2, GRID, GRID + 3:
        assert run_ssa_text(text, A=(n, n)) == recorded_parents(source, n, s), source + text


@pytest.mark.parametrize(
    ("name", "grids"),
    [("lu", [(3, 5), (5, 3), (1, 1)]), ("qr", [(7, 3), (4, 4)]), ("cholesky", [(5, 5)])],
)
def test_the_printed_ssa_form_of_shipped_programs_has_their_parents(name, grids):
    program = getattr(lp.algorithms, name)
    text = program.graph(A=(4, 4)).ssa()
    assert " for " not in text.replace("  for ", "").replace(" for t in ", "")
    for grid in grids:
        graph = program.graph(A=grid)
        keys = {task: (task.statement, tuple(task.indices.values())) for task in graph.tasks()}
        expected = {key: {keys[p] for p in graph.parents(task)} for task, key in keys.items()}
        assert run_ssa_text(text, A=grid) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("A[0, 0] = f(A[0, 0])|A[0, 0] = f(A[0, 0])", "A_1[i] = add(A_0[i])"),
        ("if i == 1000: A[0, 0] = f(A[i, 0])", "A_0[i] = add(A[i, 0])"),
        ("if i == 1000: A[0, 0] = f(A[i, 0])|A[i, 1] = f(A[0, 0])", "A_0[1000] if i >= 1000)"),
        ("A[i, 0] = f(A[i // 2, 0])", "φ(A[i // 2, 0], A_0[i // 2] if i >= 1)"),
        ("if i % 3 == 1: A[0, 0] = f(A[0, 0])", "φ(A[0, 0], A_0[i - 3] if i >= 3)"),
        ("for j in range(i % 2, n, 2): A[j, 0] = f(A[j, 0])", "A_0[i - 2, j] if i >= 2)"),
        ("A[i * i % n, 0] = f(A[0, 0])", "A_0[i'] for i' in range(i) if (i'*i') % m == 0)"),
    ],
)
def test_versions_have_their_simplest_conditions(body, expected):
    source = "@lp.program\ndef subject(A: lp.Tiles):\n n = A.grid[0]\n for i in range(n):\n"
    source += "".join(f"  {line}\n" for line in body.split("|")) + " return A"
    assert expected in load(source, f=lp.kernels.add).graph(A=(2, 2)).ssa()


def create_accepted_graph(first_seed):
    """Some random programs share memory between names, which the frontend refuses."""
    for seed in range(first_seed, 1000, 100):
        with suppress(lp.ProgramError):
            return create_random_program(seed).graph(A=(3, 3), s=1 + seed % 2, function=np.sin)
    raise AssertionError(f"every program from seed {first_seed} was refused")


@pytest.mark.parametrize("seed", [0, 2, 3, *range(5, 12)])
def test_the_ssa_ir_covers_local_names_tables_and_rebound_matrices(seed):
    graph = create_accepted_graph(seed)
    ssa = build_ssa(graph.dependences.program)
    for task in graph.tasks():
        expected = {parent.call for parent in graph.parents(task)}
        assert find_ssa_parents(ssa, graph.dependences, task.call) == expected


def test_different_tables_have_different_names():
    @lp.program
    def subject(A, first, second):
        for i in range(A.grid[0]):
            if first[i] and second[i]:
                A[i, 0] = A[i, 0] + 1
        return A

    text = subject.graph(
        A=(2, 1), first=np.array([True, True]), second=np.array([True, False])
    ).ssa()
    assert "if lookup(table, i) and lookup(table1, i):" in text


def test_edge_labels_are_the_versions_of_the_ssa_form(tmp_path):
    data = json.loads(save_and_read(CHOLESKY.graph(A=(1, 1)), tmp_path / "g.json", symbolic=True))
    assert data["statements"][0]["flows"] == [
        {"tile": "A[k, k]", "value": "A[k, k]", "writer": None},
        {"tile": "A[k, k]", "value": "A_2[k - 1, k] if k >= 1", "writer": 2},
    ]


@pytest.mark.parametrize("seed", range(12))
def test_formulas_and_first_children_agree_with_the_graph(seed):
    graph = load(random_source(seed), **KERNELS).graph(A=(GRID, GRID), s=1 + seed % 3)
    dependences = graph.dependences
    for task in graph.tasks():
        assert graph.find_first_children(task, 2) == graph.children(task)[:2]
    for node in graph.symbolic.nodes:
        formula = node.formula.replace("²", "**2").replace("³", "**3")
        assert round(eval(formula, dict(dependences.namespace, m=GRID, n=GRID))) == node.count


def test_a_tree_has_a_formula_and_a_logarithmic_path():
    graph = load(TREE, add=lp.kernels.add).graph(A=(2**30, 1))
    assert [node.formula for node in graph.symbolic.nodes] == ["m - 1"]
    assert "add(φ(A[i, 0], A_0[level - 1, i] if level >= 1), " in graph.ssa()
    assert "about 30 tasks" in graph.summary()


@pytest.mark.parametrize("n", [1, 8, 1063])
def test_the_summary_is_correct_at_any_size(n):
    text = run_cli("graph", "cholesky", "--grid", n)
    assert f"tasks          {n * (n + 1) * (n + 2) // 6:,} (" in text
    assert re.search(rf"critical path  (about )?{3 * n - 2:,} task", text)
    assert re.search(rf"width +(about )?{max(1, n * (n - 1) // 2):,} task", text)
    assert ("about" in text) == (n > 100)


def test_json_has_the_graph_and_a_longest_path(tmp_path):
    graph = lp.algorithms.lu.graph(A=(5, 4))
    data = json.loads(save_and_read(graph, tmp_path / "g.json"))
    tasks = [graph.task(task["statement"], **task["indices"]) for task in data["tasks"]]
    edges = {(tasks[p], tasks[task["id"]]) for task in data["tasks"] for p in task["parents"]}
    full_graph, path = graph.to_networkx(), [tasks[index] for index in data["critical_path"]]
    assert edges == set(full_graph.edges)
    assert set(itertools.pairwise(path)) <= edges
    assert len(path) == len(networkx.dag_longest_path(full_graph))


def test_a_recipe_groups_every_call(tmp_path):
    run_cli("graph", "cholesky", "--grid", 6, "--recipe", "default", "-o", tmp_path / "g.json")
    tasks = json.loads((tmp_path / "g.json").read_text())["tasks"]
    assert len(tasks) < 56 == sum(len(task["calls"]) for task in tasks)
    assert "56 Dask tasks" in CHOLESKY.graph(A=(6, 6)).summary(recipe=[])


def test_a_graph_over_the_limit_is_rejected_but_its_neighbourhoods_are_drawn(tmp_path):
    path, huge = tmp_path / "g.json", ("graph", "cholesky", "--grid", 10**9)
    assert "--around" in run_cli(*huge, "-o", path, expect_failure=True)
    assert not path.exists()
    run_cli(*huge, "--around", "potrf:k=7", "--depth", 1, "-o", path)
    data = json.loads(path.read_text())
    assert data["tasks"][data["chosen_task"][0]]["children shown"] == "the first 16"
    assert [task["kernel"] for task in data["tasks"]] == ["syrk", "potrf", *["trsm"] * 16]
    assert "children  trsm(k=2, i=5)" in run_cli(*huge, "--around", "gemm(k=1, i=5, j=2)")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["cholesky", "-o", "g.png"], "must end in one of .html"),
        (["cholesky", "-o", "missing/g.svg"], "there is no directory"),
        (["cholesky", "--grid", "4x5"], "needs A.rows == A.cols"),
        (["cholesky", "--grid", "four"], "write N or MxN"),
        (["cholesky", "--around", "gemm:k=5,i=1,j=2"], "does not run"),
        (["cholesky", "--around", "getrf:k=1"], "3:k=…,i=…,j=… (gemm)"),
        (["lu.nothing"], "has no lu.nothing"),
    ],
)
def test_invalid_arguments_name_their_cause(args, message):
    assert message in run_cli("graph", *args, expect_failure=True)


@pytest.mark.parametrize("name", [n for n in lp.linalg.__all__ if n.islower()])
def test_every_routine_has_a_graph_and_a_plan(name):
    assert "critical path" in run_cli("graph", name, "--grid", 2, "--tile", 64)
    assert "simulated" in run_cli("plan", name, "--random", 128, "--tile", 64, "--gflops", 10)


def test_the_grid_of_a_user_program_satisfies_its_assertions(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(f"import lambdapack as lp\nadd = lp.kernels.add\n{TREE}")
    assert "subject(A: 13x1 tiles)" in run_cli("graph", f"{file}:subject", "--grid", 13)


@pytest.mark.parametrize("symbolic", [False, True])
def test_names_are_escaped_in_svg_and_dot(symbolic, tmp_path):
    graph = load_tree_with_markup().graph(A=(3, 1))
    drawings = [save_and_read(graph, tmp_path / "g.svg", symbolic=symbolic)]
    source = save_and_read(graph, tmp_path / "g.dot", symbolic=symbolic)
    if shutil.which("dot"):
        drawings.append(subprocess.check_output(["dot", "-Tsvg"], input=source.encode()))
    for drawing in drawings:
        assert MARKUP_NAME in "".join(ElementTree.fromstring(drawing).itertext())


def test_notebook_html_is_small_and_escaped():
    program = load_tree_with_markup()
    for displayed in program, program.graph(A=(5, 1)), program.graph(A=(2**30, 1)):
        html = displayed._repr_html_()
        assert "<svg" in html and "<b>" not in html and len(html) < 20_000
    assert lp.algorithms.solve_triangular._repr_html_() is None


@pytest.mark.parametrize("name", ["cholesky", "lu", "qr"])
def test_no_edge_passes_behind_a_node(name):
    graph = getattr(lp.algorithms, name).graph(A=(4, 4))
    indices = {task: number for number, task in enumerate(graph.tasks())}
    parents = [[indices[parent] for parent in graph.parents(task)] for task in indices]
    columns, rows = compute_layout(parents)
    positions = set(zip(columns, rows))
    assert len(positions) == len(indices)
    for child, items in enumerate(parents):
        for p in items:
            assert not positions & {(x, rows[p]) for x in range(columns[p] + 1, columns[child])}
