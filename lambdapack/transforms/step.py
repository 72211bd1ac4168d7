"""The base classes of transformations, and their registry."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Annotated, Any, ClassVar, Self

from lambdapack.errors import RecipeError
from lambdapack.ir import ProgramIR

# The annotation is the parameter's minimum.
Natural = Annotated[int, 0]
Positive = Annotated[int, 1]

REGISTRY: dict[str, type[Step]] = {}


@dataclass(frozen=True)
class Step(ABC):
    """A named rewrite. Its fields are its parameters, and their annotations its schema."""

    name: ClassVar[str]
    #: Whether it preserves accuracy. The tuner uses only steps that do.
    keeps_accuracy: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name in (parameter.name for parameter in fields(self)):
            object.__setattr__(self, name, _convert_to_tuples(getattr(self, name)))

    @abstractmethod
    def apply(self, program: ProgramIR) -> ProgramIR:
        """Return a program with the same results at every size, or raise RecipeError."""

    def refusal(self, program: ProgramIR) -> str | None:
        """Return the reason why the step is illegal on `program`, or None if it is legal."""
        try:
            self.apply(program)
        except RecipeError as error:
            return str(error)
        return None

    def resolve_defaults(self, thread_count: int) -> Self:
        """Return the step with its defaults resolved for `thread_count` concurrent tasks."""
        return self

    def to_json(self) -> dict[str, Any]:
        parameters = {key: _convert_to_lists(value) for key, value in asdict(self).items()}
        return {"step": self.name, **parameters}


@dataclass(frozen=True)
class Rewrite(Step):
    """A step that rewrites one statement at a time.

    `statements` are numbered in source order, and each must be legal. If it is None, the step
    applies wherever it is legal.
    """

    last_first: ClassVar[bool] = False
    statements: tuple[Natural, ...] | None = field(default=None, kw_only=True)

    @abstractmethod
    def rewrite(self, program: ProgramIR, number: int) -> ProgramIR:
        """Rewrite the statement at index `number`, or raise RecipeError with the reason."""

    def apply(self, program: ProgramIR) -> ProgramIR:
        if self.statements is None:
            origins = {s.origin.number for s in program.statements}
            for origin in sorted(origins, reverse=self.last_first):
                with contextlib.suppress(RecipeError):
                    program = self._rewrite_fragments(program, origin)
            return program
        for origin in sorted(set(self.statements), reverse=self.last_first):
            if not (indices := _find_statements(program, origin)):
                present = sorted({s.origin.number for s in program.statements})
                raise RecipeError(
                    f"{self.name}: {program.name} has no statement {origin} here, only {present}"
                )
            try:
                program = self._rewrite_fragments(program, origin)
            except RecipeError as error:
                span = program.statements[indices[0]].span
                raise RecipeError(
                    f"{self.name} cannot apply to statement {origin}: {error}\n{span}"
                ) from None
        return program

    def _rewrite_fragments(self, program: ProgramIR, origin: int) -> ProgramIR:
        """Rewrite the fragments of a statement that earlier steps split. One must be legal."""
        errors, fragment_count = [], len(_find_statements(program, origin))
        for fragment in reversed(range(fragment_count)):
            try:
                for index in _find_statements(program, origin)[fragment : fragment + 1]:
                    program = self.rewrite(program, index)
            except RecipeError as error:
                errors.append(error)
        if errors and len(errors) == fragment_count:
            raise errors[-1]
        return program


def register[StepType: "type[Step]"](step: StepType) -> StepType:
    """Register a step for use in recipe files. It must be a frozen dataclass with a `name`."""
    if not (is_dataclass(step) and issubclass(step, Step) and hasattr(step, "name")):
        raise RecipeError(f"a step is a frozen dataclass with a name, derived from Step: {step!r}")
    known = REGISTRY.get(step.name, step)
    # Rerunning a notebook cell redefines the same class.
    if (known.__module__, known.__qualname__) != (step.__module__, step.__qualname__):
        raise RecipeError(f"the name {step.name!r} is taken by {known.__qualname__}")
    REGISTRY[step.name] = step
    return step


def require(condition: object, reason: str) -> None:
    """Raise RecipeError with `reason` unless `condition` holds."""
    if not condition:
        raise RecipeError(reason)


def _find_statements(program: ProgramIR, origin: int) -> list[int]:
    return [index for index, s in enumerate(program.statements) if s.origin.number == origin]


def _convert_to_tuples(value: Any) -> Any:
    is_sequence = isinstance(value, list | tuple | range)
    return tuple(map(_convert_to_tuples, value)) if is_sequence else value


def _convert_to_lists(value: Any) -> Any:
    return [_convert_to_lists(item) for item in value] if isinstance(value, tuple) else value
