"""Returns sets of pages. Once the tiling is chosen, each written page becomes a single result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lambdapack.analysis import Dependences, Page, check_calls
from lambdapack.frontend import Pages
from lambdapack.ir import Access, Expr, Matrix, ProgramIR
from lambdapack.plan import make_plan
from lambdapack.runtime.execution_context import query_execution_context
from lambdapack.runtime.jobs import describe_job
from lambdapack.runtime.options import CallOptions
from lambdapack.runtime.view import MatrixView


def run_with_page_sets(
    run: Callable[..., list[Any]],
    page_sets: dict[int, Matrix],
    program: ProgramIR,
    inputs: Sequence[MatrixView],
    scalars: dict[str, Any],
    options: CallOptions,
) -> list[Any]:
    """Return the results of `run`, with a `Pages` inserted at each position in `page_sets`."""
    plan = make_plan(describe_job(program, inputs, scalars, options, query_execution_context()))
    dependences = Dependences(program, plan.dependences.environment)
    check_calls(dependences)
    numbers = {matrix.number for matrix in page_sets.values()}
    pages = tuple(
        page
        for number, statement in enumerate(program.statements)
        if any(target.matrix.number in numbers for target in statement.targets)
        for call in dependences.iter_calls(number)
        for page in dependences.describe_call(call)[2]
        if page[0] in numbers
    )
    fixed_tiling: dict[str, Any] = {"tile": plan.tiles or None}
    results = run(_add_results(program, pages), inputs, scalars, replace(options, **fixed_tiling))
    values = list(zip(pages, results[len(program.results) :]))
    del results[len(program.results) :]
    for position, matrix in page_sets.items():
        results.insert(position, Pages({p[1:]: x for p, x in values if p[0] == matrix.number}))
    return results


@functools.lru_cache(maxsize=16)
def _add_results(program: ProgramIR, pages: tuple[Page, ...]) -> ProgramIR:
    accesses = (
        Access(
            program.matrices[number], tuple(map(Expr.from_value, index)), program.statements[0].span
        )
        for number, *index in pages
    )
    return replace(program, results=(*program.results, *accesses))
