"""Checkpoints, recipes and tuning records that release 022fd0e wrote."""

import contextlib
import importlib
import json
import os
import pkgutil
import platform
import shutil

import dask
import numpy as np
import pytest
import stored_jobs
from stored_jobs import (
    DIRECTORY,
    MATRIX,
    SHIPPED_KERNEL_JOBS,
    USER_DIRECTORY,
    USER_PROGRAMS,
    count_calls,
    make_diagonal_program,
)

import lambdapack as lp
from lambdapack.analysis.fingerprint import get_program_key
from lambdapack.analysis.released import get_stored_name
from lambdapack.plan import records
from lambdapack.programs import shipped_program
from lambdapack.runtime.recording import record_runs

requires_user_files = pytest.mark.skipif(
    not USER_DIRECTORY.exists(), reason="no files are stored for this Python version"
)


def test_shipped_checkpoint_resumes(tmp_path):
    checkpoint = shutil.copytree(DIRECTORY / "cholesky", tmp_path / "copy")
    with record_runs() as runs:
        np.testing.assert_array_equal(lp.linalg.cholesky(MATRIX, checkpoint=checkpoint), np.tri(6))
    assert count_calls(runs) == 0


@pytest.mark.parametrize("name", SHIPPED_KERNEL_JOBS)
def test_checkpoint_of_shipped_kernels_resumes(name, tmp_path):
    checkpoint = shutil.copytree(DIRECTORY / name, tmp_path / "copy")
    with record_runs() as runs:
        result = SHIPPED_KERNEL_JOBS[name](checkpoint=checkpoint)
    assert count_calls(runs) == 0
    np.testing.assert_allclose(result, SHIPPED_KERNEL_JOBS[name](), atol=1e-12)


def test_new_version_of_a_shipped_program_is_refused(tmp_path):
    released = shutil.copytree(DIRECTORY / "cholesky", tmp_path / "released")
    lp.algorithms.cholesky(MATRIX, checkpoint=tmp_path / "current")
    manifest = json.loads((tmp_path / "current/checkpoint.json").read_text())
    assert (manifest["version"], manifest["program"]) == (2, "cholesky@1")
    revised = shipped_program("cholesky", version=2)(lp.algorithms.cholesky.function)
    for checkpoint in released, tmp_path / "current":
        with pytest.raises(lp.StoreError, match="differs in its program"):
            revised(MATRIX, checkpoint=checkpoint)


def list_definitions(package, kind):
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    values = (v for m in modules for v in vars(importlib.import_module(m.name)).values())
    return list(dict.fromkeys(value for value in values if isinstance(value, kind)))


def test_shipped_programs_change_only_with_their_version():
    expected = json.loads((DIRECTORY.parent / "program_hashes.json").read_text())
    identities = []
    for program in list_definitions(lp.algorithms, lp.Program):
        if program.identity is None:
            # Only a helper that returns pages, or that cannot be called, needs no identity.
            with contextlib.suppress(lp.ProgramError):
                compiled = program._binder.get_compiled(program._binder.default_kinds)
                assert compiled.page_results, f"declare {program} with @shipped_program"
            continue
        identities.append(program.identity)
        hashes = stored_jobs.hash_program(program)
        assert hashes == expected.get(program.identity), (
            f"{program} is new, or its structure or its rewriting by the default recipe differs "
            f"from that of {program.identity}. If it changed, increment version= in its "
            "@shipped_program, which invalidates its checkpoints and tuning records. Then add "
            f'"NAME@VERSION": {json.dumps(hashes)} to tests/stored/program_hashes.json. '
            "To rename a kernel instead, change its key in lambdapack/analysis/released.json."
        )
        assert get_program_key(program.ir) in (hashes[0], program.identity)
    assert len(set(identities)) == len(identities)


def test_each_shipped_kernel_has_a_stored_name():
    packages = lp.kernels, lp.algorithms
    for kernel in (k for package in packages for k in list_definitions(package, lp.kernels.Kernel)):
        assert kernel.name in lp.kernels.__all__ or get_stored_name(kernel.function), (
            f"add {kernel} to lambdapack/analysis/released.json"
        )


def test_recipe_replays():
    factor = lp.linalg.cholesky(MATRIX, recipe=DIRECTORY / "recipe.json")
    np.testing.assert_array_equal(factor, np.tri(6))


@requires_user_files
@pytest.mark.parametrize("name", ["function", "partial", "callable"])
def test_user_checkpoint_resumes(name, tmp_path):
    checkpoint = shutil.copytree(USER_DIRECTORY / name, tmp_path / "copy")
    with record_runs() as runs:
        result = USER_PROGRAMS[name](MATRIX, checkpoint=checkpoint)
    np.testing.assert_array_equal(result, USER_PROGRAMS[name].sequential(MATRIX, tile=2))
    assert count_calls(runs) == 0


@requires_user_files
def test_user_checkpoint_is_refused_after_an_edit(tmp_path, monkeypatch):
    checkpoint = shutil.copytree(USER_DIRECTORY / "function", tmp_path / "copy")
    monkeypatch.setattr(stored_jobs, "WEIGHTS", np.ones(2))
    with pytest.raises(lp.StoreError, match="differs in its program"):
        USER_PROGRAMS["function"](MATRIX, checkpoint=checkpoint)


@requires_user_files
@pytest.mark.parametrize(
    ("name", "program", "message"),
    [
        ("decorated", USER_PROGRAMS["decorated"], "did not record .*double_tile"),
        ("unequal", make_diagonal_program(np.negative), "unequal tile sizes for A.rows and A.cols"),
    ],
)
def test_unsafe_checkpoint_is_refused(name, program, message, tmp_path):
    checkpoint = shutil.copytree(USER_DIRECTORY / name, tmp_path / "copy")
    with pytest.raises(lp.StoreError, match=message):
        program(MATRIX, checkpoint=checkpoint)


@pytest.mark.parametrize(
    ("program", "cache"),
    [
        (lp.algorithms.cholesky, DIRECTORY),
        (lp.algorithms.qr, DIRECTORY),
        (stored_jobs.multiply_factors, DIRECTORY),
        pytest.param(USER_PROGRAMS["function"], USER_DIRECTORY, marks=requires_user_files),
        pytest.param(USER_PROGRAMS["decorated"], USER_DIRECTORY, marks=requires_user_files),
    ],
)
def test_tuning_record_is_found(program, cache, monkeypatch):
    record = json.loads(next((cache / "tuning").iterdir()).read_text())
    machine, processor, cpu_count = record["hardware"]
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(records, "_get_cpu_architectures", lambda: processor)
    monkeypatch.setattr(os, "cpu_count", lambda: cpu_count)
    monkeypatch.setattr(records, "_get_file_name", records._get_file_name.__wrapped__)
    with dask.config.set({"lambdapack.cache": str(cache), "num_workers": 2}):
        assert program.plan(MATRIX).job.recipe.tile == 3
