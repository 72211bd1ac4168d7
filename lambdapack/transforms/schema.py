"""The JSON Schema of recipes, which is derived from the registered steps' annotations."""

from __future__ import annotations

import types
import typing
from dataclasses import MISSING, fields
from typing import Any

from lambdapack.errors import RecipeError
from lambdapack.transforms.step import REGISTRY, Positive, Step

VERSION = 1
MAX_STEPS, MAX_INTEGER = 200, 10**9

_TYPES = {int: "integer", float: "number", bool: "boolean", str: "string", type(None): "null"}


def recipe_schema() -> dict[str, Any]:
    return _build_recipe_schema({"oneOf": [_build_step_schema(step) for step in REGISTRY.values()]})


def validate_recipe_json(data: Any) -> None:
    """Validate a recipe except for its steps, for which `parse_step` has clearer messages."""
    if isinstance(data, dict) and data.get("version", VERSION) != VERSION:
        raise RecipeError(
            f"the recipe has version {data['version']!r}, and this lambdapack reads {VERSION}"
        )
    _validate_json(data, _build_recipe_schema({}), "a recipe")
    if len(data["steps"]) > MAX_STEPS:
        raise RecipeError(f"a recipe has at most {MAX_STEPS} steps, not {len(data['steps']):,}")


def parse_step(data: Any) -> Step:
    name = data.get("step") if isinstance(data, dict) else None
    if not isinstance(name, str):
        raise RecipeError(f'write a step as {{"step": NAME, ...}}, not {data!r}')
    if name not in REGISTRY:
        raise RecipeError(
            f"there is no step {name!r}. The steps are: {', '.join(sorted(REGISTRY))}"
        )
    _validate_json(data, _build_step_schema(REGISTRY[name]), name)
    return REGISTRY[name](**{key: value for key, value in data.items() if key != "step"})


def _build_recipe_schema(step: dict[str, Any]) -> dict[str, Any]:
    properties = {
        "version": {"const": VERSION},
        "tile": _build_type_schema(Positive | None),
        "steps": {"type": "array", "items": step},
    }
    return _build_object_schema(properties, ["version", "steps"])


def _build_step_schema(step: type[Step]) -> dict[str, Any]:
    hints = typing.get_type_hints(step, include_extras=True)
    parameters = {field.name: _build_type_schema(hints[field.name]) for field in fields(step)}
    required = [f.name for f in fields(step) if f.default is f.default_factory is MISSING]
    return _build_object_schema({"step": {"const": step.name}, **parameters}, ["step", *required])


def _build_object_schema(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    closed = {"type": "object", "additionalProperties": False}
    return {**closed, "properties": properties, "required": required}


def _build_type_schema(hint: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return {**_build_type_schema(arguments[0]), "minimum": arguments[1], "maximum": MAX_INTEGER}
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin is tuple:
        return {"type": "array", "items": _build_type_schema(arguments[0])}
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [_build_type_schema(argument) for argument in arguments]}
    if hint not in _TYPES:
        raise RecipeError(f"a step's parameter cannot be a {hint}: JSON has no such type")
    return {"type": _TYPES[hint]}


def _validate_json(data: Any, schema: dict[str, Any], subject: str) -> None:
    from jsonschema import Draft202012Validator as Validator
    from jsonschema import validators

    known = [key for key in schema["properties"] if key != "step"]
    for key in data if isinstance(data, dict) else ():
        if key not in schema["properties"]:
            raise RecipeError(
                f"{subject} has no {key!r}. It takes: {', '.join(known) or 'nothing'}"
            )
    # JSON Schema counts 2.0 as an integer, and `range` does not.
    type_checker = Validator.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
    errors = validators.extend(Validator, type_checker=type_checker)(schema).iter_errors(data)
    if error := next(errors, None):
        cause = error.context[0] if error.context else error
        raise RecipeError(": ".join([subject, *map(str, error.path), cause.message]))
