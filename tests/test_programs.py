"""The example programs: as commands, and against SciPy on other inputs."""

import importlib
import runpy
import sys
from pathlib import Path

import dask
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.csgraph
import scipy.stats

import lambdapack as lp

DIRECTORY = Path(__file__).parent.parent / "programs"
NAMES = sorted({path.stem for path in DIRECTORY.glob("*.py")} - {"launch"})


@pytest.fixture(autouse=True)
def add_programs_to_path(monkeypatch):
    monkeypatch.syspath_prepend(DIRECTORY)


@pytest.fixture
def run_program(monkeypatch, capsys):
    """Run a program as `python NAME.py OPTIONS` does. Each asserts that its result is correct."""

    def run(name, *options):
        monkeypatch.setattr(sys, "argv", [name, *map(str, options)])
        runpy.run_path(str(DIRECTORY / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("size", [1, 101])
@pytest.mark.parametrize("name", NAMES)
def test_each_program_checks_its_own_answer(run_program, name, size):
    assert f"size {size}: " in run_program(name, "--size", size)


@pytest.mark.parametrize("name", ["gaussian_process", "sylvester"])
def test_a_program_runs_on_the_cluster_that_it_is_given(run_program, shared_cluster, name):
    def count_executed_tasks():
        return sum(
            shared_cluster.run(lambda dask_worker: dask_worker.state.executed_count).values()
        )

    before = count_executed_tasks()
    with dask.config.set({"lambdapack.task-seconds": 0}):
        run_program(name, "--size", 600, "--scheduler", shared_cluster.scheduler.address)
    assert count_executed_tasks() > before


def test_the_gaussian_process_runs_in_less_memory_than_its_matrix(run_program):
    assert "peak RSS" in run_program("gaussian_process", "--size", 1500, "--memory", "8MB")


def test_the_gaussian_process_matches_the_textbook():
    gp = importlib.import_module("gaussian_process")
    kernel, points, values, noise, queries = gp.survey(150)
    k, cross = kernel(points, points) + noise * np.eye(150), kernel(queries, points)
    expected = (
        cross @ np.linalg.solve(k, values),
        1 - np.diag(cross @ np.linalg.solve(k, cross.T)),
        scipy.stats.multivariate_normal(cov=k).logpdf(values),
        noise,
    )
    assert gp.error(gp.regress(kernel, points, values, noise, queries), expected) < 1e-10


def test_the_gaussian_process_adds_jitter_for_repeated_points():
    gp = importlib.import_module("gaussian_process")
    kernel, points, values, _, _ = gp.survey(30)
    posterior = gp.regress(kernel, points.repeat(2, axis=0), values.repeat(2), 0, points)
    assert posterior.noise == 1e-10
    assert abs(posterior.mean - values).max() < 1e-6
    with pytest.raises(np.linalg.LinAlgError, match="kernel is not positive definite"):
        gp.regress(lambda p, q: -kernel(p, q), points, values, 0, points)


def test_the_components_separate_the_populations(tmp_path):
    pca = importlib.import_module("genotype_pca")
    pca.simulate(tmp_path / "calls.zarr", variants=2100, samples=40)
    variances, components = pca.principal_components(tmp_path / "calls.zarr", k=3)
    x = pca.standardize(lp.open(tmp_path / "calls.zarr").compute())
    np.testing.assert_allclose(variances, scipy.linalg.svdvals(x)[:3] ** 2 / 2100)
    groups = components.reshape(-1, pca.POPULATIONS, 3)
    assert groups.std(axis=0).max() < groups.mean(axis=0).std(axis=0).min() / 3


def test_shortest_paths_with_negative_edges_and_unreachable_vertices():
    program = importlib.import_module("floyd_warshall")
    height = np.random.default_rng(0).integers(0, 500, 45) + np.arange(45) / 64
    lengths = program.random_graph(45, density=0.05) + height[:, None] - height
    expected = scipy.sparse.csgraph.floyd_warshall(lengths)
    assert np.isinf(expected).any() and (expected < 0).any()
    np.testing.assert_array_equal(program.shortest_paths(lengths, tile=8), expected)


@pytest.mark.parametrize("unit", [1, 1j])
def test_sylvester_on_a_ragged_rectangular_grid(unit):
    program = importlib.import_module("sylvester")
    a, b, c = program.random_equation(37, 22)
    assert program.residual(unit * a, b, c, program.sylvester(unit * a, b, c, tile=8)) < 1e-14
    with pytest.raises(np.linalg.LinAlgError, match="eigenvalue in common"):
        program.sylvester(np.eye(37), -np.eye(22), c, tile=8)


def test_the_block_tridiagonal_solver_on_several_blocks():
    program = importlib.import_module("block_tridiagonal")
    a, b = program.create_laplacian(350), np.cos(np.arange(350))
    x = np.asarray(program.solve_tridiagonal(a, b, tile=program.BLOCK_SIZE))
    assert np.linalg.norm(a @ x - b) < 1e-14 * np.linalg.norm(b)


def test_the_low_rank_factors_are_compressed_and_solve_the_system():
    program = importlib.import_module("low_rank_cholesky")
    a, b = program.create_covariance(330), np.cos(np.arange(330))
    factors = program.factor(a, tile=100)
    assert all(page[0].shape[1] < 25 for (i, j), page in factors.items() if i > j)
    x = program.solve(factors, b, tile=100)
    assert np.linalg.norm(a @ x - b) < 100 * program.TOLERANCE * np.linalg.norm(b)
