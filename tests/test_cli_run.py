"""`lambdapack run`."""

import inspect
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from matrices import assert_small_error, create_positive_definite

import lambdapack as lp
from lambdapack.cli import main
from lambdapack.cli.cluster import ClusterOptions

PROGRAMS = Path(__file__).parent.parent / "programs"
ROUTINES = [name for name in lp.linalg.__all__ if inspect.isfunction(getattr(lp.linalg, name))]


def run_command(*args):
    return CliRunner().invoke(main, ["run", *map(str, args), "--scheduler", "threads"])


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("name", ROUTINES)
def test_every_routine_runs_on_random_input(name, dtype, monkeypatch):
    # One type goes in as Dask arrays, as a large job does.
    monkeypatch.setattr("lambdapack.cli.cluster.SMALL_JOB_BYTES", 2**20 * (dtype == "float32"))
    result = run_command(name, "--random", 24, "--tile", 10, "--dtype", dtype)
    assert result.exit_code == 0, result.output
    for residual in re.findall(r"residual +(\S+)", result.output):
        assert float(residual) < 30 * 24 * np.finfo(dtype).eps


def test_files_in_and_out(tmp_path):
    a = create_positive_definite(6)
    np.savetxt(tmp_path / "a.csv", a, delimiter=";")
    arguments = (
        f"{PROGRAMS / 'cholesky.py'}:cholesky",
        tmp_path / "a.csv",
        "--out",
        tmp_path / "l.npy",
    )
    assert run_command(*arguments, "--tile", 4).exit_code == 0
    factor = np.load(tmp_path / "l.npy")
    assert_small_error(factor @ factor.T - a, a)
    assert "use --overwrite" in run_command(*arguments).output
    assert (
        run_command("cholesky", *arguments[1:], "--overwrite", "--set", "upper=true").exit_code == 0
    )
    assert_small_error(np.load(tmp_path / "l.npy") - factor.T, a)


@pytest.mark.parametrize(
    "args, message",
    [
        (["nothing", "--random", 4], "cholesky"),
        (["cholesky"], "--random"),
        (["cholesky", "missing.npy"], "missing.npy"),
        (["cholesky", "--random", "4x5"], "square"),
        (["cholesky", "--random", "four"], "MxN"),
        (["cholesky", "--random", 4, "--set", "colour=red"], "colour"),
        (["cholesky", "--random", 4, "--trace", "run.txt"], ".html"),
        (["cholesky", "--random", 4, "--trace", "nowhere/run.html"], "no directory nowhere"),
        (["cholesky", "--random", 4, "--memory", "lots"], "such as 4GB"),
        (["cholesky", "--random", 4, "--memory", 4], "use --memory"),
        (["cholesky", "--random", 4, "--workers", 2], "omit --scheduler"),
        (["cholesky", "a.npy", "--header", 1], "--header is for CSV"),
        (["cholesky", "a.npy", "--dtype", "float32"], "their own type"),
        (["solve", "a.npy"], "each of: a, b"),
        (["lu_factor", "--random", 4, "--out", "lu.npy"], "pivots"),
        ([PROGRAMS / "cholesky.py", "--random", 4], "cholesky.py:PROGRAM"),
        ([f"{PROGRAMS / 'cholesky.py'}:other", "--random", 4], "It has: cholesky"),
    ],
)
def test_usage_errors_get_a_message_and_no_traceback(args, message):
    result = run_command(*args)
    assert (
        isinstance(result.exception, SystemExit) and result.exit_code and message in result.output
    )


def test_a_factorization_is_saved_whole_and_used_later(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a = np.random.default_rng(0).standard_normal((6, 6))
    np.save("a.npy", a)
    assert run_command("lu_factor", "a.npy", "-o", "lu.zarr", "-o", "pivots.csv").exit_code == 0
    assert run_command("lu_solve", "lu.zarr", "pivots.csv", "a.npy", "-o", "x.npy").exit_code == 0
    assert_small_error(a @ np.load("x.npy") - a, a)
    printed = run_command("norm", "a.npy", "--set=ord=inf").output.split()[-1]
    assert float(printed) == pytest.approx(np.linalg.norm(a, np.inf))


def test_another_algorithm_gets_a_residual_and_a_nonfinite_result_is_printed(tmp_path):
    assert "residual" in run_command("solve", "--random", 1, "--set", "refine=false").output
    np.save(tmp_path / "a.npy", [[np.nan]])
    assert "residual  nan" in run_command("gram", tmp_path / "a.npy").output


def test_out_may_replace_an_input_that_is_read_lazily(tmp_path, monkeypatch):
    monkeypatch.setattr("lambdapack.cli.cluster.SMALL_JOB_BYTES", 0)
    np.save(path := tmp_path / "a.npy", 4 * np.eye(3))
    assert run_command("cholesky", path, "--out", path, "--overwrite").exit_code == 0
    np.testing.assert_array_equal(np.load(path), 2 * np.eye(3))


def test_a_product_with_a_vector_has_a_small_residual(tmp_path):
    np.save(tmp_path / "a.npy", a := np.arange(6.0).reshape(2, 3))
    np.save(tmp_path / "v.npy", a[1])
    assert (
        "residual  0.0e+00" in run_command("matmul", tmp_path / "a.npy", tmp_path / "v.npy").output
    )


@pytest.mark.parametrize("name, shape", [("matmul", "3000000x1"), ("gram", "1x3000000")])
def test_small_inputs_with_a_huge_result_are_not_run_in_memory(name, shape):
    assert "use --scratch" in run_command(name, "--random", shape).output


@pytest.mark.parametrize(
    "line, is_large",
    [
        ("lu tall.npy", True),
        ("lu tall.npy --set permute_l=true", False),
        ("qr tall.npy --set mode=complete", True),
        ("qr tall.npy", False),
        ("svd wide.npy --set full_matrices=true", True),
        ("polar wide.npy", True),
        ("polar wide.npy --set side=left", False),
        ("lstsq wide.npy wide.npy", True),
        ("lstsq tall.npy tall.npy", False),
    ],
)
def test_a_large_result_gets_a_cluster(line, is_large, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ClusterOptions, "create_client", lambda _: sys.exit("a cluster starts"))
    np.save("tall.npy", tall := np.vander(np.arange(4000.0), 2))
    np.save("wide.npy", tall.T)
    output = CliRunner().invoke(main, ["run", *line.split()]).output
    assert ("a cluster starts" if is_large else "result") in output


def test_workers_too_small_to_start_are_refused():
    line = "run cholesky --random 4 --workers 1 --memory 10MB"
    assert "a worker needs a --memory" in CliRunner().invoke(main, line.split()).output


def test_a_failing_kernel_is_shown_with_its_line_and_leaves_a_trace(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import lambdapack as lp\n"
        "@lp.kernel\ndef pick(a):\n    return a[100]\n"
        "@lp.program\ndef mine(A: lp.Tiles):\n    A[0, 0] = pick(A[0, 0])\n    return A\n"
    )
    result = run_command(
        f"{tmp_path / 'mine.py'}:mine", "--random", 4, "--trace", tmp_path / "run.json"
    )
    assert isinstance(result.exception, SystemExit)
    assert all(text in result.output for text in ("IndexError", "a[100]", "A[0, 0] = pick"))
    assert (tmp_path / "run.json").exists()


@pytest.mark.parametrize(
    "line, unneeded",
    [("--help", "numpy"), ("run --help", "numpy"), ("run cholesky --random 9", "distributed")],
)
def test_a_command_imports_only_what_it_needs(line, unneeded):
    command = [sys.executable, "-X", "importtime", "-m", "lambdapack", *line.split()]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "click" in imported and unneeded not in imported


def test_the_default_cluster_listens_on_loopback_and_stops_quietly(tmp_path):
    command = [sys.executable, "-m", "lambdapack", "run", "cholesky", "--random", "3000"]
    hosts = set()
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child:
        while child.poll() is None:
            try:
                processes = [
                    psutil.Process(child.pid),
                    *psutil.Process(child.pid).children(recursive=True),
                ]
                hosts |= {
                    c.laddr.ip
                    for p in processes
                    for c in p.net_connections()
                    if c.status == "LISTEN"
                }
            except psutil.Error:
                pass
            time.sleep(0.1)
        output, errors = child.communicate()
    assert (child.returncode, errors, hosts) == (0, "", {"127.0.0.1"})
    assert "GFLOP/s" in output and "residual" in output
