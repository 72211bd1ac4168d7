"""The IR under construction, which a program shares with those that it inlines."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from lambdapack.errors import LimitError, ProgramError
from lambdapack.frontend.aliases import MatrixAliases
from lambdapack.frontend.definition import Definition
from lambdapack.frontend.direct_calls import DirectCalls
from lambdapack.frontend.sharing import BufferTracker
from lambdapack.frontend.values import CapturedValue, VariableRequest
from lambdapack.ir import Expr, Guard, Loop, Matrix, Requirement, Scope, Statement, Symbol
from lambdapack.ir.nodes import COMMON_DTYPE

MAX_NESTED_LOOPS = 12
MAX_NESTING = 64  # loops, conditions and inlined programs together
MAX_STATEMENTS = 1000


class Restart(Exception):
    """Compilation starts again, with a new entry in `IRBuilder.variable_requests`."""


@dataclass
class IRBuilder:
    #: The names that a loop or a branch must keep in a variable, as found by earlier attempts. Each
    #: maps to the names with which it may share memory at the start of an iteration.
    variable_requests: dict[VariableRequest, set[str]]
    matrices: list[Matrix] = field(default_factory=list)
    constants: list[tuple[Symbol, Any]] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    #: Every captured name. The program is compiled again when one changes.
    captured: list[tuple[Definition, CapturedValue]] = field(default_factory=list)
    #: Each returns whether the contents of a captured object are still those that were compiled.
    content_checks: list[Callable[[], bool]] = field(default_factory=list)
    scope: Scope = ()
    inlining: list[Definition] = field(default_factory=list)
    aliases: MatrixAliases = field(default_factory=MatrixAliases)
    buffers: BufferTracker = field(default_factory=BufferTracker)
    direct_calls: DirectCalls = field(default_factory=DirectCalls)
    #: The scalars that may widen a tile's type, such as complex numbers.
    widening_symbols: set[Symbol] = field(default_factory=set)
    _numbers: itertools.count = field(default_factory=itertools.count)

    @property
    def loops(self) -> list[Loop]:
        return [level for level in self.scope if isinstance(level, Loop)]

    @property
    def leading(self) -> tuple[Expr, ...]:
        """The leading indices of a matrix that is created here."""
        return tuple(loop.variable.expr for loop in self.loops)

    def add_symbol(self, label: str, positive: bool = False) -> Symbol:
        return Symbol(f"v{next(self._numbers)}", label, positive)

    def add_constant(self, value: Any, label: str | None = None) -> Expr:
        """Return a symbol for `value`, so that generated code never contains the user's text."""
        label = label or repr(value)
        for symbol, known in self.constants:
            if type(known) is type(value) and symbol.label == label and known == value:
                return symbol.expr
        self.constants.append((symbol := self.add_symbol(label), value))
        if type(value) not in (float, str):
            self.widening_symbols.add(symbol)
        return symbol.expr

    def evaluate_constant(self, expr: Expr) -> Any:
        """Return the value of `expr`. Raises NameError unless it depends on constants alone."""
        return expr.evaluate({symbol.code: value for symbol, value in self.constants})

    def add_matrix(
        self, name: str, kind: Any, axes: tuple = (), dtype: Expr | None = None
    ) -> Matrix:
        dtype = dtype or COMMON_DTYPE.expr
        self.matrices.append(Matrix(len(self.matrices), name, kind, axes, dtype, self.leading))
        return self.matrices[-1]

    def add_statement(self, statement: Statement) -> None:
        if len(self.statements) >= MAX_STATEMENTS:
            raise LimitError(f"a program is limited to {MAX_STATEMENTS} kernel calls in its source")
        self.statements.append(statement)

    def request_variable(self, request: VariableRequest, partners: set[str]) -> None:
        """Raise `Restart` unless this attempt already satisfies the request."""
        if request not in self.variable_requests or partners - self.variable_requests[request]:
            self.variable_requests.setdefault(request, set()).update(partners)
            raise Restart

    @contextmanager
    def enter_scope(self, level: Loop | Guard) -> Iterator[None]:
        outer = self.scope
        self.scope = (*outer, level)
        try:
            if len(self.loops) > MAX_NESTED_LOOPS or len(outer) >= MAX_NESTING:
                raise LimitError(
                    f"nesting is limited to {MAX_NESTED_LOOPS} loops, {MAX_NESTING} levels"
                )
            yield
        finally:
            self.scope = outer

    @contextmanager
    def undo_on_error(self) -> Iterator[None]:
        """Remove what the block has added if it raises a `ProgramError`."""
        tables: list[list] = [self.constants, self.captured, self.content_checks]
        tables += [self.statements, self.requirements, self.inlining]
        lengths = list(map(len, tables))
        try:
            yield
        except ProgramError:
            for table, length in zip(tables, lengths):
                del table[length:]
            raise
