"""Recipes, which are lists of steps, and their files."""

from __future__ import annotations

import functools
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lambdapack.errors import RecipeError
from lambdapack.ir import ProgramIR
from lambdapack.transforms.accumulate_products import AccumulateProducts
from lambdapack.transforms.drop_dead import DropDead
from lambdapack.transforms.drop_zero_fills import DropZeroFills
from lambdapack.transforms.fuse_chains import FuseChains
from lambdapack.transforms.fuse_producer import FuseProducer
from lambdapack.transforms.read_through import ReadThrough
from lambdapack.transforms.scheduling import TileLoops
from lambdapack.transforms.schema import VERSION, parse_step, validate_recipe_json
from lambdapack.transforms.split_reduction import SplitReduction
from lambdapack.transforms.step import Step
from lambdapack.transforms.use_symmetry import UseSymmetry

MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class Recipe:
    steps: tuple[Step, ...] = ()
    #: The target tile size. The program's assertions and the memory limit take precedence.
    tile: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", tuple(self.steps))
        for step in self.steps:
            if not isinstance(step, Step):
                raise RecipeError(f"a recipe holds steps, such as FuseChains(), not {step!r}")

    @property
    def keeps_accuracy(self) -> bool:
        return all(step.keeps_accuracy for step in self.steps)

    def apply(self, program: ProgramIR) -> ProgramIR:
        for step in self.steps:
            program = step.apply(program)
        return program

    def resolve_defaults(self, thread_count: int) -> Recipe:
        """Return the recipe with its machine-dependent defaults resolved for `thread_count`."""
        return _resolve_recipe(self, thread_count)

    def to_json(self) -> dict[str, Any]:
        steps = [step.to_json() for step in self.steps]
        return {"version": VERSION, "tile": self.tile, "steps": steps}

    @staticmethod
    def from_json(data: Any) -> Recipe:
        validate_recipe_json(data)
        return Recipe(tuple(map(parse_step, data["steps"])), data.get("tile"))

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).expanduser().write_text(f"{_validate_recipe(self)}\n")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Recipe:
        """Read JSON, or Hjson, which allows comments."""
        import hjson

        try:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
            if len(data) > MAX_FILE_BYTES:
                raise RecipeError(f"the file exceeds {MAX_FILE_BYTES:,} bytes")
            text = data.decode(json.detect_encoding(data))
            return Recipe.from_json(hjson.loads(text, object_pairs_hook=dict))
        # hjson raises IndexError at an unterminated comment or string.
        except (OSError, ValueError, IndexError, OverflowError, RecursionError) as error:
            raise RecipeError(f"cannot read the recipe {path}: {error}") from None

    def __str__(self) -> str:
        """Return JSON with one step on each line."""
        data = self.to_json()
        steps = ",".join(f"\n    {json.dumps(step)}" for step in data.pop("steps"))
        head = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in data.items())
        return f'{{\n{head}  "steps": [{steps}\n  ]\n}}'


DEFAULT_RECIPE = Recipe(
    (
        DropDead(),
        ReadThrough(),
        AccumulateProducts(),
        DropZeroFills(),
        SplitReduction(),
        UseSymmetry(),
        FuseChains(),
        FuseProducer(),
        TileLoops(),
    )
)


def as_recipe(recipe: Any) -> Recipe:
    """Convert a value of the `recipe=` keyword to a validated Recipe."""
    if recipe is None or recipe is DEFAULT_RECIPE:
        return DEFAULT_RECIPE
    if isinstance(recipe, str | os.PathLike):
        return DEFAULT_RECIPE if recipe == "default" else Recipe.load(recipe)
    if isinstance(recipe, dict):
        return Recipe.from_json(recipe)
    if not isinstance(recipe, Recipe | list | tuple):
        raise RecipeError(f"recipe= takes a Recipe, a list of steps or a file, not {recipe!r}")
    return _validate_recipe(recipe if isinstance(recipe, Recipe) else Recipe(tuple(recipe)))


@functools.lru_cache(maxsize=256)
def _validate_recipe(recipe: Recipe) -> Recipe:
    """Return `recipe` if it matches the schema, which steps built in Python may not."""
    Recipe.from_json(recipe.to_json())
    return recipe


@functools.lru_cache(maxsize=256)
def _resolve_recipe(recipe: Recipe, thread_count: int) -> Recipe:
    steps = tuple(step.resolve_defaults(thread_count) for step in recipe.steps)
    return replace(recipe, steps=steps)
