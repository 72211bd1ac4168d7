"""Decides what each parameter of a program is, from its annotation, its uses and its argument."""

from __future__ import annotations

import ast
import numbers
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lambdapack.frontend import language
from lambdapack.frontend.definition import MISSING, Definition, get_inlined_form
from lambdapack.frontend.language import Pages, Tiles

#: The options of every call, whose names no parameter may have.
OPTIONS = ("tile", "device", "out", "overwrite", "checkpoint", "recipe", "progress")
#: For each type of scalar parameter, the arguments that it accepts. The first match is the closest.
SCALAR_TYPES: dict[type, Any] = {
    int: numbers.Integral,
    bool: (numbers.Integral, np.bool_),
    float: numbers.Real,
    complex: numbers.Complex,
    str: str,
}

_TYPES = {kind.__name__: kind for kind in (Tiles, Pages, *SCALAR_TYPES)}


@dataclass(frozen=True)
class ConstantArgument:
    """An argument for which the program is compiled, such as a function or a mask."""

    value: Any = field(compare=False)
    _key: Hashable = field(init=False)

    def __post_init__(self) -> None:
        try:
            hash(key := (self.value, repr(self.value)))
        except TypeError:
            key = id(self.value), ""
        object.__setattr__(self, "_key", key)


#: `Tiles`, a key of `SCALAR_TYPES`, or a constant.
ParameterKind = type | ConstantArgument


def get_annotated_types(definition: Definition) -> dict[str, type | None]:
    """Return the type of each parameter, or None if it has no annotation of the language's."""
    types = {}
    for node in ast.walk(definition.tree.args):
        if not isinstance(node, ast.arg) or node.arg not in definition.signature.parameters:
            continue
        parameter, span = definition.signature.parameters[node.arg], definition.get_span(node)
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise span.make_error("name each parameter, without * or **")
        if node.arg in OPTIONS:
            raise span.make_error(f"`{node.arg}` is an option of every call: rename this parameter")
        # An annotation is a type, a string, or a `ForwardRef` if its name is undefined.
        annotation = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
        types[node.arg] = _TYPES.get(
            getattr(annotation, "__name__", str(annotation)).split(".")[-1]
        )
    return {name: types[name] for name in definition.signature.parameters}


def classify_argument(value: Any, is_used_as_matrix: bool) -> ParameterKind:
    """Return the kind of a parameter that has no annotation."""
    if isinstance(value, bool | np.bool_):
        return bool
    if is_used_as_matrix and not (
        value is None or callable(value) or isinstance(value, numbers.Number | Pages)
    ):
        return Tiles
    kinds = (kind for kind, accepted in SCALAR_TYPES.items() if isinstance(value, accepted))
    return next(kinds, None) or ConstantArgument(value)


def find_matrix_names(definition: Definition, callers: tuple[Definition, ...] = ()) -> set[str]:
    """Return the names that the function uses as matrices, and not as masks or other constants."""
    nodes = list(ast.walk(definition.tree))
    matrices = {name for name, kind in get_annotated_types(definition).items() if kind is Tiles}
    indexed, tables, links = set[str](), set[str](), []
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(name), "grid" | "rows" | "cols"):
                matrices.add(name)
            case ast.Subscript(ast.Name(name), _, ast.Store()):
                matrices.add(name)
            case ast.Subscript(ast.Name(name), ast.Tuple([_, _])):
                indexed.add(name)
            case ast.Attribute(ast.Name(name), "dtype") | ast.Return(ast.Name(name)):
                indexed.add(name)
            case ast.Return(ast.Tuple() as value):
                indexed.update(_list_plain_names(value))
            case ast.Assign([target], value) | ast.For(target, ast.Tuple() | ast.List() as value):
                is_paired = (
                    isinstance(target, ast.Tuple)
                    and isinstance(value, ast.Tuple)
                    and isinstance(node, ast.Assign)
                )
                pairs = zip(target.elts, value.elts) if is_paired else [(target, value)]  # type: ignore[attr-defined]
                links += [(_list_plain_names(a), _list_plain_names(b)) for a, b in pairs]
            case ast.Call():
                indexed |= _find_matrix_arguments(definition, node, callers)
        tables.update(*map(_list_indexed_names, _list_static_operands(node)))
    matrices |= indexed - tables
    for _ in links:
        for targets, values in links:
            if matrices & targets:
                matrices |= values
    return matrices


def _list_plain_names(node: ast.expr) -> set[str]:
    match node:
        case ast.Name(name):
            return {name}
        case ast.Tuple(items) | ast.List(items):
            return set().union(*map(_list_plain_names, items))
        case ast.IfExp(_, then, otherwise):
            return _list_plain_names(then) | _list_plain_names(otherwise)
    return set()


def _list_static_operands(node: ast.AST) -> list[ast.expr]:
    """Return the parts of `node` whose values no kernel may compute."""
    match node:
        case ast.If(test) | ast.For(_, test) | ast.Subscript(_, test):
            return [test]
        case ast.comprehension(_, _, tests):
            return tests
        case ast.IfExp(ast.Subscript() as test):
            return [test]
    return []


def _list_indexed_names(node: ast.AST) -> set[str]:
    """Return the names whose elements `node` uses as numbers. A tile's would be in a call."""
    match node:
        case ast.Subscript(ast.Name(name)):
            return {name}
        case ast.Call(ast.Name("range"), arguments):
            return set().union(*map(_list_indexed_names, arguments))
        case ast.Call() | ast.Attribute() | ast.Subscript():
            return set()
    return set().union(*map(_list_indexed_names, ast.iter_child_nodes(node)))


def _find_matrix_arguments(
    definition: Definition, call: ast.Call, callers: tuple[Definition, ...]
) -> set[str]:
    path = tuple(ast.unparse(call.func).split("."))
    is_local = path[0] in definition.local_names
    function = (
        MISSING
        if is_local or not all(map(str.isidentifier, path))
        else definition.look_up_name(path)
    )
    inner = function if isinstance(function, Definition) else get_inlined_form(function)
    if inner and inner not in callers:
        arguments = dict(zip(inner.signature.parameters, call.args))
        arguments |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        matrices = find_matrix_names(inner, (*callers, definition))
        return set().union(
            *(_list_plain_names(x) for name, x in arguments.items() if name in matrices)
        )
    is_routine = str(getattr(function, "__module__", "")).startswith("lambdapack.linalg")
    return (
        set().union(*map(_list_plain_names, call.args[:1]))
        if function is language.zeros_like or is_routine
        else set()
    )
