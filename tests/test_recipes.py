"""Serialization, validation and registration of steps and recipes."""

import json
import subprocess
import sys
from dataclasses import dataclass, fields, replace

import dask
import jsonschema
import numpy as np
import pytest

import lambdapack as lp
from lambdapack import transforms as t

NON_DEFAULT_VALUES = {
    "statements": [2, 0],
    "size": 3,
    "width": 9,
    "levels": 1,
    "depth": 4,
    "loops": ["i"],
    "any_kernel": True,
    "device": "gpu",
    "priority": "in_order",
    "lookahead": 0,
    "distribution": "rows",
    "neighbours": 2,
}


@pytest.mark.parametrize("name", sorted(t.REGISTRY))
def test_every_step_round_trips_through_json(name):
    step_class = t.REGISTRY[name]
    for step in (
        step_class(),
        step_class(**{field.name: NON_DEFAULT_VALUES[field.name] for field in fields(step_class)}),
    ):
        data = json.loads(str(t.Recipe([step])))
        jsonschema.validate(data, t.recipe_schema())
        (copy,) = t.Recipe.from_json(data).steps
        assert type(copy) is step_class and copy == step and hash(copy) == hash(step)
        assert copy.to_json() == step.to_json() == data["steps"][0]


def test_the_default_recipe_replays_from_its_file_at_any_size(tmp_path):
    t.DEFAULT_RECIPE.save(path := tmp_path / "recipe.json")
    assert t.Recipe.load(path) == t.DEFAULT_RECIPE
    for rows in 1, 5, 40:
        x = np.random.default_rng(rows).standard_normal((rows, 3))
        result = lp.linalg.gram(x, tile=2, recipe=path)
        np.testing.assert_array_equal(result, lp.linalg.gram(x, tile=2))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_may_have_comments(tmp_path, encoding):
    text = """# for the big machine
    version: 1
    tile: 64
    steps: [
      {step: "fuse_chains"}  // one task a tile
      {step: "tile_loops", size: 2,},
    ]"""
    (path := tmp_path / "recipe.hjson").write_text(text, encoding, newline="\r\n")
    assert t.Recipe.load(path) == t.Recipe([t.FuseChains(), t.TileLoops(2)], tile=64)
    assert lp.algorithms.cholesky.plan(np.eye(256), recipe=str(path)).tiles == ((64, 64),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 1, "steps": [{"step": "fuse"}]}', "no step 'fuse'.* fuse_chains, fuse_pro"),
        ('{"version": 1, "steps": [{"step": "set_order", "by": 1}]}', "takes: priority, lookahead"),
        ('{"version": 1, "steps": [{"step": "set_order", "priority": 1}]}', "'critical_path', 'in"),
        ('{"version": 1, "steps": [{"step": "tile_loops", "size": 0}]}', "size: 0 is less than"),
        ('{"version": 1, "steps": ["fuse_chains"]}', "write a step as"),
        ('{"version": 1, "steps": [], "tiles": 4}', "takes: version, tile, steps"),
        ('{"version": 2, "steps": []}', "has version 2"),
        ('{"steps": []}', "'version' is a required"),
        ('{"version": 1, "steps": [', "line 1"),
        ("/* unfinished", "cannot read the recipe"),
        ("[" * 5000, "cannot read the recipe"),
        ('{"version": 1, "steps": [], "tile": 1e999}', "cannot read the recipe"),
        ('{"version": 1, "steps": [], "tile": 1000000001}', "greater than the maximum"),
        (json.dumps({"version": 1, "steps": [{"step": "drop_dead"}] * 201}), "at most 200 steps"),
    ],
    ids=range(14),
)
def test_the_error_for_an_invalid_file_lists_the_choices(tmp_path, text, message):
    (path := tmp_path / "recipe.json").write_text(text)
    with pytest.raises(lp.RecipeError, match=message):
        t.Recipe.load(path)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ([t.TileLoops(2.0)], "not of type 'integer'"),
        ([t.FuseChains], "holds steps"),
        (7, "takes a Recipe"),
        ("missing.json", "No such file"),
        ([t.Prefetch(statements=[9])], r"no statement 9 here, only \[0, 1, 2, 3\]"),
    ],
)
def test_an_invalid_recipe_object_is_rejected(recipe, message):
    with pytest.raises(lp.RecipeError, match=message):
        lp.linalg.cholesky(np.eye(4), recipe=recipe)


def test_an_invalid_recipe_is_not_saved(tmp_path):
    with pytest.raises(lp.RecipeError, match="less than"):
        t.Recipe([t.TileLoops(0)]).save(tmp_path / "recipe.json")
    assert t.as_recipe("default") is t.DEFAULT_RECIPE


def test_users_can_register_steps(request):
    @t.register
    @dataclass(frozen=True)
    class Blocks(t.Step):
        name = "blocks"
        size: int

        def apply(self, program):
            return replace(program, block=self.size)

    request.addfinalizer(lambda: t.REGISTRY.pop("blocks"))
    recipe = {"version": 1, "steps": [{"step": "blocks", "size": 3}]}
    assert lp.algorithms.cholesky.plan(np.eye(4), recipe=recipe).program.block == 3
    with pytest.raises(lp.RecipeError, match="taken by FuseChains"):
        t.register(type("Other", (Blocks,), {"name": "fuse_chains"}))


def test_a_checkpoint_keeps_its_split_on_another_machine(tmp_path):
    x = np.random.default_rng(0).standard_normal((80, 2))
    results = []
    for thread_count in 2, 7:
        with dask.config.set(num_workers=thread_count):
            results.append(lp.linalg.gram(x, tile=2, checkpoint=tmp_path))
    np.testing.assert_array_equal(*results)


def test_the_default_recipe_imports_no_heavy_library():
    script = """
import sys, dask, numpy as np, lambdapack as lp
dask.config.set({"num_workers": 4, "lambdapack.task-seconds": 0})
x = np.random.default_rng(0).standard_normal((200, 8))
lp.linalg.cholesky(lp.linalg.gram(x, tile=4), tile=2), lp.linalg.matmul(x.T, x, tile=4)
print(sorted({"sympy", "jsonschema", "hjson"} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
