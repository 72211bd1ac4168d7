"""A program as a flat list of kernel calls, each under its loops and conditions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from lambdapack.ir.expr import Expr, Symbol
from lambdapack.ir.span import Span

if TYPE_CHECKING:
    from lambdapack.kernels import Kernel

#: The type that `lp.zeros` has by default: the inputs' common floating type.
COMMON_DTYPE = Symbol("common_dtype", "dtype")


@dataclass(frozen=True)
class Axis:
    """An input's axis: `size` elements in `count` tiles of `tile`. The last may be shorter."""

    label: str
    count: Symbol
    size: Symbol
    tile: Symbol


@dataclass(frozen=True)
class Matrix:
    """A named set of pages. If it is created inside loops, their variables are leading indices."""

    number: int
    name: str
    #: A "variable" holds a local name's value. Unlike "pages", it may be assigned repeatedly.
    kind: Literal["input", "zeros", "pages", "variable"]
    axes: tuple[Axis, ...]  # rows and columns, or none for pages and variables
    dtype: Expr
    leading: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Loop:
    """Statements whose loops have the same variable are in the same loop."""

    variable: Symbol
    start: Expr
    stop: Expr
    step: Expr
    span: Span

    def substitute(self, values: Mapping[Any, Expr]) -> Loop:
        start, stop, step = (e.substitute(values) for e in self.bounds)
        return replace(self, start=start, stop=stop, step=step)

    def evaluate_range(self, environment: Mapping[str, Any]) -> range:
        return range(*(e.evaluate(environment) for e in self.bounds))

    @property
    def bounds(self) -> tuple[Expr, Expr, Expr]:
        return self.start, self.stop, self.step

    @property
    def header(self) -> str:
        """The `for` clause, as generated code."""
        bounds = f"{self.start.code}, {self.stop.code}, {self.step.code}"
        return f"for {self.variable.code} in range({bounds})"


@dataclass(frozen=True)
class Guard:
    condition: Expr
    span: Span

    def substitute(self, values: Mapping[Any, Expr]) -> Guard:
        return replace(self, condition=self.condition.substitute(values))


Scope = tuple[Loop | Guard, ...]


@dataclass(frozen=True)
class Access:
    """An index template. A tile slice names one page for each iteration of `slice_loop`."""

    matrix: Matrix
    index: tuple[Expr, ...]
    span: Span
    slice_loop: Loop | None = None

    def substitute(self, values: Mapping[Any, Expr]) -> Access:
        index = tuple(e.substitute(values) for e in self.index)
        slice_loop = self.slice_loop and self.slice_loop.substitute(values)
        return replace(self, index=index, slice_loop=slice_loop)


@dataclass(frozen=True)
class Argument:
    value: Access | Expr
    parameter: str  # the kernel's name for it
    by_keyword: bool


@dataclass(frozen=True)
class Origin:
    """A statement as it was written, which is how errors and recipes name it."""

    number: int = -1
    kernel: str = ""
    #: Each loop variable's name, and its value in terms of the current loops.
    indices: tuple[tuple[str, Expr], ...] = ()

    def substitute(self, values: Mapping[Any, Expr]) -> Origin:
        return replace(self, indices=tuple((n, e.substitute(values)) for n, e in self.indices))


@dataclass(frozen=True)
class Statement:
    """`targets = kernel(arguments)`. Each execution writes a new version of its targets."""

    kernel: Kernel
    arguments: tuple[Argument, ...]
    targets: tuple[Access, ...]
    scope: Scope
    span: Span
    unpacks: bool = False  # whether the kernel returns a tuple of targets
    #: Calls with equal partition keys may share a Dask task. The first entry is a constant that
    #: identifies a family of partitions. With None, each call is its own task.
    partition_key: tuple[Expr, ...] | None = None
    device: Literal["cpu", "gpu"] | None = None  # None means the job's device
    #: While a call runs, its task reads the tiles of this many later calls from their files.
    prefetch: int = 0
    origin: Origin = Origin()

    @property
    def loops(self) -> tuple[Loop, ...]:
        return tuple(level for level in self.scope if isinstance(level, Loop))

    @property
    def reads(self) -> tuple[Access, ...]:
        return tuple(a.value for a in self.arguments if isinstance(a.value, Access))

    @property
    def accesses(self) -> tuple[Access, ...]:
        return self.reads + self.targets

    @property
    def scalars(self) -> tuple[Expr, ...]:
        return tuple(a.value for a in self.arguments if isinstance(a.value, Expr))

    def substitute(self, values: Mapping[Any, Expr]) -> Statement:
        return replace(
            self,
            arguments=tuple(replace(a, value=a.value.substitute(values)) for a in self.arguments),
            targets=tuple(target.substitute(values) for target in self.targets),
            scope=tuple(level.substitute(values) for level in self.scope),
            partition_key=self.partition_key
            and tuple(e.substitute(values) for e in self.partition_key),
            origin=self.origin.substitute(values),
        )


@dataclass(frozen=True)
class Requirement:
    """An assertion. `equal_axes` are the pairs of axes that it requires to be tiled equally."""

    condition: Expr
    equal_axes: tuple[tuple[Axis, Axis], ...]
    message: str | None
    span: Span


@dataclass(frozen=True)
class Parameter:
    name: str
    type: type | None  # None for a matrix
    value: Matrix | Symbol


Priority = Literal["critical_path", "in_order"]
Distribution = Literal["auto", "cyclic", "rows", "columns", "free"]


@dataclass(frozen=True)
class Schedule:
    """When and where tasks run. Nothing here changes a result."""

    priority: Priority = "critical_path"
    #: How many iterations of an outermost loop may overtake the current one. None is unlimited.
    lookahead: int | None = None
    distribution: Distribution = "auto"
    #: Partitions are assigned to a worker in blocks of this many along each axis.
    neighbours: int = 1


@dataclass(frozen=True, eq=False)
class ProgramIR:
    """Compared by identity, so that what is derived from one can be cached."""

    name: str
    parameters: tuple[Parameter, ...]
    matrices: tuple[Matrix, ...]  # by number, inputs first
    constants: tuple[tuple[Symbol, Any], ...]
    requirements: tuple[Requirement, ...]
    statements: tuple[Statement, ...]  # a statement's number is its index here
    results: tuple[Matrix | Access, ...]
    returns_tuple: bool
    #: Partitions are merged in blocks of this size on each axis. With None, the planner selects it.
    block: int | None = 1
    schedule: Schedule = Schedule()
    #: "name@version" for a shipped program, and None for a user's.
    identity: str | None = None

    def __post_init__(self) -> None:
        statements = list(self.statements)
        for number, statement in enumerate(statements):
            if statement.origin.number < 0:
                indices = tuple((x.variable.label, x.variable.expr) for x in statement.loops)
                origin = Origin(number, statement.kernel.name, indices)
                statements[number] = replace(statement, origin=origin)
        object.__setattr__(self, "statements", tuple(statements))

    @cached_property
    def inputs(self) -> tuple[Matrix, ...]:
        return tuple(matrix for matrix in self.matrices if matrix.kind == "input")
