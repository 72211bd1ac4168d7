"""Interprets a statement as the computation that its kernel declares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lambdapack.errors import RecipeError
from lambdapack.ir import Access, Expr, ProgramIR, Statement
from lambdapack.kernels import Kernel
from lambdapack.kernels.definition import COMPUTATIONS
from lambdapack.transforms.editing import build_literal, replace_call
from lambdapack.transforms.step import require


@dataclass(frozen=True)
class KernelSemantics:
    name: str  # of the kernel in `lp.kernels`
    tiles: tuple[Access, ...]
    options: dict[str, Expr]  # only those that the statement passes
    program: ProgramIR
    statement: Statement

    def get_constant(self, option: str) -> Any:
        """Return the value of `option`. Raises RecipeError unless it is the same in every call."""
        if option not in self.options:
            return COMPUTATIONS[self.name][1][option]
        value, known = self.options[option], self.program.constants
        require(value.symbols <= {symbol for symbol, _ in known}, f"its {option} is not a constant")
        try:
            return value.evaluate({symbol.code: constant for symbol, constant in known})
        except (ArithmeticError, ValueError, TypeError) as error:
            raise RecipeError(f"its {option} cannot be evaluated: {error}") from None

    def build_statement(self, kernel: Kernel, *tiles: Access, **options: Any) -> Statement:
        """Return the statement calling `kernel`, on `tiles` if given, with more `options`."""
        merged = self.options | {name: build_literal(value) for name, value in options.items()}
        return replace_call(self.statement, kernel, *tiles or self.tiles, **merged)


def get_semantics(program: ProgramIR, statement: Statement, *computations: str) -> KernelSemantics:
    """Return the semantics of `statement`. Raises RecipeError unless it is in `computations`."""
    kernel, name = statement.kernel, statement.kernel.computes or ""
    expected = " or ".join(computations)
    require(name in computations, f"{kernel.name} does not declare that it computes {expected}")
    tile_count, defaults = COMPUTATIONS[name]
    tiles = [a for a in statement.arguments if isinstance(a.value, Access)]
    options = {a.parameter: a.value for a in statement.arguments if isinstance(a.value, Expr)}
    require(options.keys() <= defaults.keys(), f"{name} takes no number or option of that name")
    require(not any(a.by_keyword for a in tiles), "it passes tiles by keyword")
    require(not (statement.unpacks or statement.targets[0].slice_loop), "it has several results")
    if tile_count is not None:
        require(len(tiles) == tile_count, f"{name} takes {tile_count} tiles")
        require(not any(read.slice_loop for read in statement.reads), "it takes a tile slice")
    return KernelSemantics(name, statement.reads, options, program, statement)
