"""Binds a call's arguments, and compiles the program once for each combination of their kinds."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

from lambdapack.frontend.compiler import CompiledProgram, compile_program
from lambdapack.frontend.definition import Definition
from lambdapack.frontend.language import Pages, Tiles
from lambdapack.frontend.parameters import (
    SCALAR_TYPES,
    ConstantArgument,
    ParameterKind,
    classify_argument,
    find_matrix_names,
    get_annotated_types,
)

#: The compilations that are kept for each program.
MAX_COMPILATIONS = 16


class BoundArguments(NamedTuple):
    kinds: tuple[ParameterKind, ...]
    matrices: dict[str, Any]
    scalars: dict[str, Any]
    constants: dict[str, Any]


class ProgramBinder:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._compiled: dict[tuple[ParameterKind, ...], CompiledProgram] = {}
        self._bindings: dict[tuple, list[tuple]] = {}

    @cached_property
    def _annotated_types(self) -> dict[str, type | None]:
        return get_annotated_types(self._definition)

    @cached_property
    def _matrix_names(self) -> set[str]:
        return find_matrix_names(self._definition)

    @cached_property
    def default_kinds(self) -> tuple[ParameterKind, ...]:
        """The kinds that are assumed without a call. A scalar with no default is an integer."""

        def guess_kind(name: str) -> ParameterKind:
            parameter, is_matrix = (
                self._definition.signature.parameters[name],
                name in self._matrix_names,
            )
            if parameter.default is parameter.empty:
                return Tiles if is_matrix else int
            return classify_argument(parameter.default, is_matrix)

        return tuple(kind or guess_kind(name) for name, kind in self._annotated_types.items())

    def get_compiled(self, kinds: tuple[ParameterKind, ...]) -> CompiledProgram:
        """Compile at first use, and again if something that the program captures has changed."""
        compiled = self._compiled.get(kinds)
        if compiled is None or not compiled.is_current():
            compiled = compile_program(self._definition, dict(zip(self._annotated_types, kinds)))
            # The dictionary is replaced, since another thread may be reading it.
            self._compiled = dict([*self._compiled.items()][1 - MAX_COMPILATIONS :]) | {
                kinds: compiled
            }
        return compiled

    def bind_arguments(self, args: tuple, kwargs: dict[str, Any]) -> BoundArguments:
        kinds, matrices, scalars, constants = [], {}, {}, {}
        given, key = (*args, *kwargs.values()), (len(args), *kwargs)
        if key not in self._bindings:
            self._bindings[key] = self._match_parameters(len(args), *kwargs)
        for name, kind, index, default in self._bindings[key]:
            value = default if index is None else given[index]
            if kind is None:
                kind = classify_argument(value, name in self._matrix_names)
            elif kind is Pages and isinstance(value, Pages):
                kind = ConstantArgument(value)
            if kind is Tiles:
                matrices[name] = value
            elif isinstance(kind, ConstantArgument):
                constants[name] = value
            elif type(value) is kind or isinstance(value, SCALAR_TYPES.get(kind, ())):
                scalars[name] = kind(value)
            else:
                program = self._definition.function.__name__
                raise TypeError(f"{program}(): {name} must be {kind.__name__}, not {value!r}")
            kinds.append(kind)
        return BoundArguments(tuple(kinds), matrices, scalars, constants)

    def _match_parameters(self, positional: int, *keywords: str) -> list[tuple]:
        """Return each parameter's name, type, index among a call's values (or None) and default."""
        types, signature = self._annotated_types, self._definition.signature
        try:
            named = {name: index for index, name in enumerate(keywords, positional)}
            indices = signature.bind(*range(positional), **named).arguments
        except TypeError as error:
            raise TypeError(f"{self._definition.function.__name__}(): {error}") from None
        return [
            (name, kind, indices.get(name), signature.parameters[name].default)
            for name, kind in types.items()
        ]
