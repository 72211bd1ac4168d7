"""Recognises a loop that sums products into a tile."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lambdapack.analysis.factors import get_symbols
from lambdapack.ir import Guard, Loop, ProgramIR, Statement
from lambdapack.transforms.dataflow import get_dataflow
from lambdapack.transforms.editing import (
    build_negated_guard,
    find_statements_in_loop,
    is_same_tile,
    list_loop_variables,
    solve_unit_equations,
)
from lambdapack.transforms.semantics import KernelSemantics, get_semantics
from lambdapack.transforms.step import require


@dataclass(frozen=True)
class Reduction:
    """A loop with an update, and optionally a statement that runs only in its first iteration."""

    loop: Loop
    depth: int  # the loop's level in the scope
    statement_indices: list[int]
    #: Without its conditions on the loop's variable, which hold after the first iteration.
    update: Statement
    semantics: KernelSemantics


def match_reduction(program: ProgramIR, number: int, *computations: str) -> Reduction:
    statement = program.statements[number]
    semantics = get_semantics(program, statement, *computations)
    (accumulator, *factors), (target,) = semantics.tiles, statement.targets
    require(is_same_tile(accumulator, target), "it does not add to the tile that it writes")
    require(semantics.get_constant("beta") == 1, "its beta is not 1")
    require(all(f.matrix != target.matrix for f in factors), "it writes its factors' matrix")
    variables = list_loop_variables(statement.scope)
    index_variables = solve_unit_equations(variables, target.index, target.index)
    loops = [loop for loop in statement.loops if loop.variable not in index_variables]
    require(loops, "no loop adds to one tile")
    loop = loops[-1]
    require(all(loop.variable not in e.symbols for e in target.index), "no loop adds to one tile")
    require(loop.step.constant == 1, f"the loop over {loop.variable} has a step")
    coupled = get_symbols(loop) & set(variables) - {loop.variable}
    dependency = min(map(str, coupled), default=None)
    require(not coupled, f"the range of {loop.variable} depends on {dependency}")

    statement_indices = find_statements_in_loop(program, loop)
    depth, dataflow = statement.scope.index(loop), get_dataflow(program)
    after_first = [loop.variable.expr - loop.start - 1]
    require(len(statement_indices) <= 2, f"the loop over {loop.variable} has other work in it")
    for other in (program.statements[index] for index in statement_indices if index != number):
        is_start = len(other.targets) == 1 and is_same_tile(other.targets[0], target)
        is_start = is_start and not dataflow.is_possible(other.scope, [after_first])
        require(is_start, f"the loop over {loop.variable} has other work in it")
    scope = statement.scope[: depth + 1]
    for level in statement.scope[depth + 1 :]:
        if loop.variable not in get_symbols(level):
            scope += (level,)
            continue
        always_holds = isinstance(level, Guard) and not dataflow.is_possible(
            (*scope, build_negated_guard(level)), [after_first]
        )
        require(always_holds, f"`{level.span.text}` depends on {loop.variable}")
    return Reduction(loop, depth, statement_indices, replace(statement, scope=scope), semantics)
