"""Fingerprints, the search, and its records."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import ModuleType

import dask
import numpy as np
import pytest
from click.testing import CliRunner
from random_programs import load

import lambdapack as lp
from lambdapack import transforms as t
from lambdapack.analysis.fingerprint import compute_fingerprint
from lambdapack.cli import main
from lambdapack.plan.records import load_tuned_recipe, save_tuned_recipe

SOURCE = """
FACTOR = 2

def helper(tile):
    return np.cos(tile)

@lp.kernel
def work(tile, shift):
    value = helper(tile) * FACTOR
    return value + shift

@lp.program
def subject(A: lp.Tiles, s: float):
    B = lp.zeros_like(A)
    for i in range(A.grid[0]):
        for j in range(i):
            B[i, j] = work(A[j, i], shift=s)
    return B
"""


def fingerprint_edited_source(*replacements):
    source = SOURCE
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    return compute_fingerprint(load(source, "renamed" if "renamed" in source else "subject").ir)


def test_names_and_comments_do_not_change_the_fingerprint():
    renamings = [("subject", "renamed"), ("(A", "(X"), ("B", "Y"), ("j", "column"), ("work", "f")]
    renamings += [("value", "v"), ("helper", "aid"), ("shift", "by"), ("FACTOR", "F")]
    renamings += [("    return v", "    # a remark\n    return v")]
    renamings += [("def aid(tile):\n", 'def aid(tile):\n    """Documented."""\n')]
    assert fingerprint_edited_source(*renamings) == fingerprint_edited_source()


def test_each_semantic_change_changes_the_fingerprint():
    changes = [("range(i)", "range(i + 1)"), ("A[j, i]", "A[i, j]"), ("return B", "return A")]
    changes += [
        ("value + shift", "value - shift"),
        ("cos", "sin"),
        ("= 2", "= 3"),
        ("=s)", "=1.5)"),
    ]
    changes += [("return B", "return B,"), ("@lp.kernel", '@lp.kernel(overwrites="tile")')]
    fingerprints = {
        fingerprint_edited_source(),
        *(fingerprint_edited_source(change) for change in changes),
    }
    assert len(fingerprints) == 1 + len(changes)


HELPERS = """
import dataclasses, functools
alpha, unused = 2, 0

@functools.cache
def cached():
    return 3

def f(x):
    return x + 4

class Base:
    def f(self, x):
        return x + self.g() + self.beta

    @staticmethod
    def g():
        return 5

    @functools.cached_property
    def gamma(self):
        return 8

@dataclasses.dataclass
class Model(Base):
    beta: int = 6

model = Model(7)
"""


@pytest.mark.parametrize(
    ("use", "changed"),
    [
        ("value = helpers.alpha", "2"),
        ("value = getattr(helpers, 'alpha')", "2"),
        ("value = (lambda module: module.cached())(helpers)", "3"),
        ("value = helpers.f(tile)", "4"),
        ("from user_helpers import f; value = f(tile)", "4"),
        ("value = helpers.model.f(tile)", "5"),
        ("value = helpers.Model().f(tile)", "6"),
        ("value = bound(tile)", "5"),
        ("value = bound(tile)", "7"),
        ("value = helpers.Model().gamma", "8"),
    ],
)
def test_user_modules_and_classes_are_fingerprinted(use, changed, monkeypatch):
    def fingerprint_with_helpers(text):
        monkeypatch.setitem(sys.modules, "user_helpers", module := ModuleType("user_helpers"))
        exec(text, vars(module))
        source = SOURCE.replace("value = helper(tile) * FACTOR", use)
        return compute_fingerprint(load(source, helpers=module, bound=module.model.f).ir)

    assert fingerprint_with_helpers(HELPERS) == fingerprint_with_helpers(
        HELPERS.replace("2, 0", "2, 1")
    )
    assert fingerprint_with_helpers(HELPERS) != fingerprint_with_helpers(
        HELPERS.replace(changed, "9")
    )


@pytest.fixture
def cache(tmp_path):
    with dask.config.set({"lambdapack.cache": str(tmp_path), "num_workers": 2}):
        yield tmp_path / "tuning"


@lp.kernel
def sleep_on_large_tile(tile, exact):
    time.sleep(0.05 * (tile.shape[0] > 128))
    return tile if exact else tile + tile.shape[0]


@lp.program
def tile_sensitive(A: lp.Tiles, exact: bool = True):
    for i in range(A.grid[0]):
        for j in range(A.grid[1]):
            A[i, j] = sleep_on_large_tile(A[i, j], exact)
    return A


def test_later_runs_use_the_tuned_recipe(cache):
    a = np.ones((300, 300))
    tuning = lp.tune(tile_sensitive, a, budget=5)
    assert tuning.recipe.tile == 128 and tuning.seconds < tuning.default_seconds
    assert all(trial.recipe.keeps_accuracy for trial in tuning.trials)
    assert list(cache.iterdir()) == list(tuning.records)
    assert (
        tile_sensitive.plan(a).job.recipe.tile
        == tile_sensitive.plan(np.ones((280, 310))).job.recipe.tile
        == 128
    )
    for other in np.ones((1000, 1000)), a.astype(np.float32):
        assert tile_sensitive.plan(other).job.recipe.tile is None
    assert tile_sensitive.plan(a, recipe=t.DEFAULT_RECIPE).job.recipe.tile is None
    with dask.config.set(num_workers=3):
        assert tile_sensitive.plan(a).job.recipe.tile is None


def test_a_faster_candidate_with_another_result_is_rejected(cache):
    tuning = lp.tune(tile_sensitive, np.ones((300, 300)), exact=False, budget=1.5)
    assert any(trial.error and trial.recipe.tile == 128 for trial in tuning.trials)
    assert tuning.recipe.tile != 128


def test_an_exhausted_budget_returns_the_default(cache):
    tuning = lp.tune(lp.linalg.cholesky, np.eye(50), budget=1e-9)
    assert (tuning.recipe, len(tuning.trials)) == (t.DEFAULT_RECIPE, 1)


def test_corrupt_and_lossy_records_are_ignored(cache):
    job = lp.algorithms.cholesky.plan(np.eye(8)).job
    path = save_tuned_recipe(job, t.Recipe(tile=4))
    valid_text = path.read_text()
    assert load_tuned_recipe(job) == t.Recipe(tile=4)
    lossy = json.loads(valid_text) | {"recipe": t.Recipe([t.LowerPrecision()]).to_json()}
    future_version = json.loads(valid_text) | {"version": 2}
    for text in "", valid_text[:40], "[]", "\0\xff", json.dumps(lossy), json.dumps(future_version):
        path.write_text(text)
        assert load_tuned_recipe(job) is None
        np.testing.assert_array_equal(lp.linalg.cholesky(np.eye(8)), np.eye(8))


def test_a_record_key_includes_the_thread_count_but_not_the_rates(cache):
    job = lp.algorithms.cholesky.plan(np.eye(8)).job
    save_tuned_recipe(job, t.Recipe(tile=4))
    retuned = replace(job.machine, flop_rate=1e9, read_rate=1e9, task_seconds=1.0)
    assert load_tuned_recipe(replace(job, machine=retuned)) == t.Recipe(tile=4)
    assert load_tuned_recipe(replace(job, machine=replace(retuned, threads=999))) is None


def test_concurrent_record_writes_are_atomic(cache):
    job = lp.algorithms.cholesky.plan(np.eye(8)).job

    def write_and_read(tile):
        save_tuned_recipe(job, t.Recipe(tile=tile))
        return load_tuned_recipe(job).tile

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(1, 60))) <= set(range(1, 60))
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("scheduler_option", ["--numpy", "--scheduler=threads"])
def test_the_command_saves_a_recipe(cache, scheduler_option):
    out = cache.parent / "best.json"
    arguments = [
        "tune",
        "solve",
        "--random",
        "200",
        "--budget",
        "0.7",
        "-o",
        str(out),
        scheduler_option,
    ]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    assert "the default" in result.output and str(t.Recipe.load(out)) in result.output
    assert any(cache.iterdir())
