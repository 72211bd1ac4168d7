"""Turns solved templates into plain integer code that finds the matching calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from types import CodeType, FunctionType
from typing import Any, Literal, get_args

from lambdapack.analysis.domain import compute_domain
from lambdapack.analysis.template_matching import (
    LoopSolution,
    Solution,
    make_unsolved_solution,
    solve_system,
)
from lambdapack.errors import LimitError
from lambdapack.ir import Expr, Guard, Loop, ProgramIR, Symbol
from lambdapack.ir.arithmetic import TOTAL_FUNCTIONS
from lambdapack.ir.expr import NONNEGATIVE, apply_operation

#: A kernel call: for each loop around it, the number of the loop's first statement
#: and the loop's counter, and last the statement's number. Calls compare in sequential order.
StatementInstance = tuple[int, ...]
START: StatementInstance = (-1,)
END: StatementInstance = (1 << 62,)

#: How many loop values a search may try for each call that it finds.
MAX_SEARCH = 10_000_000

Mode = Literal["first", "last", "every"]


class SearchCode:
    """The generated searches of one template. A process that unpickles them solves nothing."""

    def __init__(self, solved: bool, sources: dict[tuple[Mode, str], list[str]]) -> None:
        self._solved, self._sources = solved, sources

    def make_searches(
        self, mode: Mode, namespace: dict[str, Any], emit: str = ""
    ) -> list[Callable]:
        """Return functions of `(page, after, before)`, one per constraint system of the domain.

        They return the first or last call strictly between the two, or else None, or yield every
        one in order. With `emit` they yield that code's value for every call, whenever it runs.
        """
        if not self._solved and mode != "every":
            (every,) = self.make_searches("every", namespace)
            select = min if mode == "first" else max
            return [lambda *query: select(every(*query), default=None)]
        sources = self._get_sources(mode, emit)
        return [FunctionType(compile_function(source), namespace) for source in sources]

    def export_code(self) -> SearchCode:
        modes: tuple[Mode, ...] = get_args(Mode) if self._solved else ("every",)
        return SearchCode(self._solved, {(m, ""): self._get_sources(m, "") for m in modes})

    def _get_sources(self, mode: Mode, emit: str) -> list[str]:
        return self._sources[mode, emit]


class Template(SearchCode):
    """The calls of one statement at which an index takes given values.

    Along `range_axis`, the index may take any value in a range, whose upper end is appended to the
    queried page. With `solved=False` a search tries every call, which is faster if there are few.
    """

    def __init__(
        self,
        program: ProgramIR,
        number: int,
        index: tuple[Expr, ...] = (),
        slice_loop: Loop | None = None,
        range_axis: int | None = None,
        solved: bool = True,
    ) -> None:
        super().__init__(solved, {})
        self.number = number
        self._statement = program.statements[number]
        self._call = get_call_pattern(program, number)
        self._index, self._slice_loop, self._range_axis = index, slice_loop, range_axis
        page_length = len(index) + (range_axis is not None)
        self.page_symbols = [Symbol(f"p{axis}", f"p{axis}") for axis in range(page_length)]

    @cached_property
    def solutions(self) -> list[Solution]:
        scope = self._statement.scope + ((self._slice_loop,) if self._slice_loop else ())
        equations = [e - p.expr for e, p in zip(self._index, self.page_symbols)]
        if self._range_axis is not None:
            below_end = self.page_symbols[-1].expr - self._index[self._range_axis]
            for limit in equations.pop(self._range_axis), below_end:
                scope += (Guard(apply_operation(NONNEGATIVE, limit), self._statement.span),)
        if not self._solved:
            return [make_unsolved_solution(scope, equations)]
        domain = compute_domain(scope, equations)
        return [s for system in domain.systems if (s := solve_system(domain.counters, system))]

    def _get_sources(self, mode: Mode, emit: str) -> list[str]:
        if (mode, emit) not in self._sources:
            sources = ["\n".join(self._format_search(s, mode, emit)) for s in self.solutions]
            self._sources[mode, emit] = sources
        return self._sources[mode, emit]

    def _format_search(self, solution: Solution, mode: Mode, emit: str) -> Iterator[str]:
        yield "def search(page, after, before):"
        if self.page_symbols:
            yield f" _, {', '.join(p.code for p in self.page_symbols)} = page"
        yield " tried = 0"
        yield from _format_checks(solution.checks, " ", "return")
        indent, skip = " ", "return"
        equations = _group_by_depth(solution)
        for depth, level in enumerate(solution.levels):
            yield from _format_equations(equations[depth], indent, skip)
            if level.value is not None:
                yield f"{indent}{level.counter.code} = {level.value.code}"
                continue
            yield from (indent + line for line in _format_bounds(level))
            if 2 * depth + 1 < len(self._call) and self._solved and not emit:
                window = _format_window(self._call[: 2 * depth + 1], skip)
                yield from (indent + line for line in window)
            values = "high, low - 1, -1" if mode == "last" else "low, high + 1"
            yield f"{indent}for {level.counter.code} in range({values}):"
            indent, skip = indent + " ", "continue"
            if self._solved:
                yield f"{indent}if (tried := tried + 1) > {MAX_SEARCH}: raise_search_limit()"
            yield from _format_checks(level.checks, indent, skip)
        yield from _format_equations(equations[-1], indent, skip)
        if emit:
            yield f"{indent}tried = 0; yield {emit}"
        else:
            found = "tried = 0; yield call" if mode == "every" else "return call"
            yield f"{indent}if after < (call := ({', '.join(self._call)},)) < before: {found}"
            if self._slice_loop and solution.levels[-1].value is None:
                yield f"{indent}break"  # the rest of the tile slice belongs to the same call


def get_call_pattern(program: ProgramIR, number: int) -> list[str]:
    """Return the code for each entry of a statement's calls."""
    pattern = []
    for loop in program.statements[number].loops:
        first = number
        while first and loop.variable in (x.variable for x in program.statements[first - 1].loops):
            first -= 1
        pattern += [str(first), loop.variable.code]
    return [*pattern, str(number)]


def make_namespace(environment: dict[str, Any]) -> dict[str, Any]:
    """Return the globals of generated searches."""
    helpers = {"raise_search_limit": _raise_search_limit, "narrow": _narrow_range}
    return TOTAL_FUNCTIONS | environment | helpers


@lru_cache(maxsize=8192)
def compile_function(source: str) -> CodeType:
    """Return the code of the one function that `source` defines."""
    module = compile(source, "<lambdapack>", "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType))


def _format_checks(checks: list[Expr], indent: str, skip: str) -> Iterator[str]:
    if checks:
        yield f"{indent}if {' or '.join(f'{check.code} < 0' for check in checks)}: {skip}"


def _group_by_depth(solution: Solution) -> list[list[Expr]]:
    """Return the unsolved equations by the number of loops that each must be tested inside."""
    groups: list[list[Expr]] = [[] for _ in range(len(solution.levels) + 1)]
    for equation in solution.equations:
        depths = (d for d, x in enumerate(solution.levels, 1) if x.counter in equation.symbols)
        groups[max(depths, default=0)].append(equation)
    return groups


def _format_equations(equations: list[Expr], indent: str, skip: str) -> Iterator[str]:
    if equations:
        yield f"{indent}if {' or '.join(f'({e.code})' for e in equations)}: {skip}"


def _format_bounds(level: LoopSolution) -> Iterator[str]:
    for name, bounds, comparison in ("low", level.lower, ">"), ("high", level.upper, "<"):
        yield f"{name} = {bounds[0].code}"
        for bound in bounds[1:]:
            yield f"if (bound := {bound.code}) {comparison} {name}: {name} = bound"
    for slope, rest in level.unsigned:
        yield f"low, high = narrow({slope.code}, {rest.code}, low, high)"


def _format_window(prefix: list[str], skip: str) -> Iterator[str]:
    """Clamp a loop's bounds to the calls `after` and `before`, if it encloses them."""
    size = len(prefix)
    yield f"prefix = ({', '.join(prefix)},)"
    for limit, name, comparison in ("after", "low", ">"), ("before", "high", "<"):
        yield f"if (head := {limit}[:{size}]) {comparison}= prefix:"
        yield f" if head != prefix: {skip}"
        yield f" if {limit}[{size}] {comparison} {name}: {name} = {limit}[{size}]"


def _narrow_range(slope: int, rest: int, low: int, high: int) -> tuple[int, int]:
    """Return the part of a range where `slope * value + rest >= 0`."""
    if slope > 0:
        return max(low, -(rest // slope)), high
    if slope < 0:
        return low, min(high, rest // -slope)
    return (low, high) if rest >= 0 else (0, -1)


def _raise_search_limit() -> None:
    raise LimitError(
        f"an index or condition has no closed form, and a search exceeded {MAX_SEARCH:,} loop "
        "values: use fewer tiles, or affine indices"
    )
