"""Finds the errors that depend on sizes, before any kernel runs.

The program's loops run here with no data. An innermost loop whose indices are affine can only
leave the grid at its ends, so only those are visited.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType

from lambdapack.analysis.domain import is_affine
from lambdapack.analysis.ssa import Dependences, Page, format_page
from lambdapack.analysis.template_search import END, START, compile_function
from lambdapack.errors import LimitError, ProgramError, SSAError
from lambdapack.ir import Access, Guard, Loop, ProgramIR, Span, Statement
from lambdapack.ir.arithmetic import STRICT_FUNCTIONS, trips

MAX_STEPS = 200_000_000


class _InvalidAccess(Exception):
    """Raised by the generated code, whose line and locals identify the error."""


class _StepLimitReached(Exception):
    pass


def check_calls(dependences: Dependences, steps: int | None = None) -> float:
    """Raise the first error, and return the sum over statements of their loops' iterations.

    With `steps`, visit at most that many iterations, and return infinity if there are more.
    """
    code, sources = _compile_checker(dependences.program)
    remaining, iterations = steps or MAX_STEPS, 0

    def visit_range(values: range, ends_only: bool, statement_count: int) -> Sequence[int]:
        nonlocal remaining, iterations
        iterations += statement_count * trips(values.start, values.stop, values.step)
        visited = (values[0], values[-1]) if ends_only and values else values
        remaining -= len(visited[: remaining + 1])
        if remaining < 0:
            raise _StepLimitReached
        return visited

    namespace = STRICT_FUNCTIONS | dependences.environment
    namespace |= {"visit_range": visit_range, "InvalidAccess": _InvalidAccess}
    try:
        FunctionType(code, namespace)(set())
    except _StepLimitReached:
        if steps is None:
            raise LimitError(f"the loops take over {MAX_STEPS:,} steps: use larger tiles") from None
        return math.inf
    except (_InvalidAccess, ArithmeticError, ValueError, TypeError) as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_code is not code:
            traceback = traceback.tb_next
        assert traceback is not None
        span, loops, access = sources[traceback.tb_lineno - 1]
        values = traceback.tb_frame.f_locals
        where = format_indices({loop.variable.label: values[loop.variable.code] for loop in loops})
        if access and isinstance(error, _InvalidAccess):
            raise _make_access_error(dependences, access, where, *error.args) from None
        raise span.make_error(f"this cannot be evaluated{where}: {error}") from None
    return iterations


def format_indices(indices: dict[str, int]) -> str:
    return " at " + ", ".join(f"{k}={v}" for k, v in indices.items()) if indices else ""


def _make_access_error(
    dependences: Dependences, access: Access, where: str, page: Page, writes: bool
) -> ProgramError:
    matrix = access.matrix
    name = f"{matrix.name}{list(page[1 + len(matrix.leading) :]) or ''}"
    if matrix.axes:
        rows, cols = (dependences.environment[axis.count.code] for axis in matrix.axes)
        return access.span.make_error(f"{name} is outside the {rows}x{cols} grid{where}")
    if not writes:
        return access.span.make_error(f"{name} is read{where} before it is written")
    first = dependences.find_next_write(page, START)
    assert first != END
    statement = dependences.program.statements[first[-1]]
    earlier = format_indices(dependences.get_indices(first))
    return SSAError(
        f"{name} is written twice: first{earlier}\n{statement.span}\nand again{where}\n"
        f"{access.span}\nGive each value its own index, or use lp.zeros for tiles that change."
    )


LineSource = tuple[Span, tuple[Loop, ...], Access | None]


@functools.lru_cache(maxsize=256)
def _compile_checker(program: ProgramIR) -> tuple[CodeType, list[LineSource]]:
    """Return the checking code, and for each of its lines the source that it checks."""
    lines = list(_format_program(program))
    source = "\n".join(["def check(written):", *(text for text, _ in lines), " pass"])
    sources = [line_source for _, line_source in lines]
    return compile_function(source), sources[:1] + sources


def _format_program(program: ProgramIR) -> Iterator[tuple[str, LineSource]]:
    entered: tuple[Loop | Guard, ...] = ()
    for statement in program.statements:
        loops: tuple[Loop, ...] = ()
        for depth, level in enumerate(statement.scope):
            if statement.scope[: depth + 1] != entered[: depth + 1]:
                if isinstance(level, Guard):
                    header = f"if {level.condition.code}"
                else:
                    inside = [s for s in program.statements if level in s.scope]
                    ends_only = all(_is_monotonic(s, level) for s in inside)
                    header = _format_loop(level, ends_only, len(inside))
                yield f"{' ' * (depth + 1)}{header}:", (level.span, loops, None)
            loops += (level,) if isinstance(level, Loop) else ()
        entered = statement.scope
        indent = " " * (len(entered) + 1)
        for scalar in statement.scalars:
            if scalar.atom not in scalar.symbols:
                yield indent + scalar.code, (statement.span, loops, None)
        for accesses, writes in (statement.reads, False), (statement.targets, True):
            for access in accesses:
                for text in _format_access(access, writes):
                    yield indent + text, (access.span, loops, access)
    for result in program.results:
        if isinstance(result, Access):
            for text in _format_access(result, False):
                yield " " + text, (result.span, (), result)


def _format_loop(loop: Loop, ends_only: bool, statement_count: int = 1) -> str:
    variable, values = loop.header.split(" in ", 1)
    return f"{variable} in visit_range({values}, {ends_only}, {statement_count})"


def _is_monotonic(statement: Statement, loop: Loop) -> bool:
    indices = [e for access in statement.accesses for e in access.index]
    return (
        statement.scope[-1] == loop
        and all(access.matrix.axes and not access.slice_loop for access in statement.accesses)
        and all(is_affine(e, loop.variable.symbols) for e in (*indices, *statement.scalars))
    )


def _format_access(access: Access, writes: bool) -> Iterator[str]:
    indent, page, axes = "", format_page(access), access.matrix.axes
    if access.slice_loop:
        yield _format_loop(access.slice_loop, ends_only=bool(axes)) + ":"
        indent = " "
    if axes:
        pairs = zip(access.index[-2:], axes)
        is_invalid = f"not ({' and '.join(f'0 <= {e.code} < {a.count.code}' for e, a in pairs)})"
    else:
        is_invalid = f"{page} {'in' if writes else 'not in'} written"
    if not (writes and access.matrix.kind == "variable"):
        yield f"{indent}if {is_invalid}: raise InvalidAccess({page}, {writes})"
    if writes and not axes:
        yield f"{indent}written.add({page})"
