"""The parts of a statement that a worker needs in order to call its kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lambdapack.analysis.check import format_indices
from lambdapack.errors import ProgramError
from lambdapack.ir import Access, Origin, ProgramIR, Span, Statement, Symbol
from lambdapack.kernels import Kernel


@dataclass(frozen=True)
class CallSite:
    number: int
    kernel: Kernel
    #: For each argument: its keyword, whether it is tiles, and whether the kernel overwrites it.
    arguments: tuple[tuple[str | None, bool, bool], ...]
    unpacks: bool
    variables: tuple[Symbol, ...]
    span: Span
    origin: Origin
    device: str | None
    prefetch: int

    @staticmethod
    def from_statement(number: int, statement: Statement) -> CallSite:
        arguments = tuple(
            (
                argument.parameter if argument.by_keyword else None,
                isinstance(argument.value, Access),
                argument.parameter in statement.kernel.overwrites,
            )
            for argument in statement.arguments
        )
        return CallSite(
            number,
            statement.kernel,
            arguments,
            statement.unpacks,
            tuple(loop.variable for loop in statement.loops),
            statement.span,
            statement.origin,
            statement.device,
            statement.prefetch,
        )

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(variable.label for variable in self.variables)

    def build_arguments(
        self, layout: tuple, reads: Iterable[Any], fetch: Callable[[Any, bool], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return the kernel's arguments. Tiles come from `fetch(read or reads, is_overwritten)`."""
        args, kwargs, remaining = [], {}, iter(reads)
        for (keyword, is_tiles, is_overwritten), value in zip(self.arguments, layout):
            if is_tiles:
                read = next(remaining) if value is None else list(islice(remaining, value))
                value = fetch(read, is_overwritten)
            if keyword is None:
                args.append(value)
            else:
                kwargs[keyword] = value
        return args, kwargs

    def flatten_result(self, layout: tuple, result: Any) -> list[Any]:
        """Return the kernel's `result` with one entry for each page that it is assigned to."""
        slice_lengths = layout[len(self.arguments) :]
        if not self.unpacks and slice_lengths[0] is None:
            return [result]
        flat = []
        parts = self._unpack_values(len(slice_lengths), result) if self.unpacks else [result]
        for length, part in zip(slice_lengths, parts):
            flat += [part] if length is None else self._unpack_values(length, part)
        return flat

    def describe_location(self, values: tuple[int, ...]) -> str:
        """Describe a kernel call in terms of the program's source."""
        origin, bindings = self.origin, {v.code: value for v, value in zip(self.variables, values)}
        expressions = (
            (name, e) for name, e in origin.indices if e.symbols.issubset(self.variables)
        )
        indices = format_indices({name: e.evaluate(bindings) for name, e in expressions})
        return f"in statement {origin.number} ({origin.kernel}){indices}\n{self.span}"

    def _unpack_values(self, count: int, result: Any) -> list[Any]:
        if isinstance(result, list | tuple) and len(result) == count:
            return list(result)
        actual = len(result) if isinstance(result, list | tuple) else f"one {type(result).__name__}"
        raise ProgramError(f"{self.kernel.name} must return {count} values here, and gave {actual}")


@functools.lru_cache(maxsize=256)
def get_call_sites(program: ProgramIR) -> list[CallSite]:
    return [CallSite.from_statement(*entry) for entry in enumerate(program.statements)]
