"""Removes the statements that a job's sizes and scalars disable, which saves their analysis."""

import functools
import itertools
from dataclasses import replace

from lambdapack.analysis import Environment
from lambdapack.ir import Guard, ProgramIR, Statement


def specialise_program(program: ProgramIR, environment: Environment) -> ProgramIR:
    return _filter_statements(program, tuple(_may_run(s, environment) for s in program.statements))


def _may_run(statement: Statement, environment: Environment) -> bool:
    conditions = (level.condition for level in statement.scope if isinstance(level, Guard))
    fixed = (c for c in conditions if all(symbol.code in environment for symbol in c.symbols))
    try:
        return all(condition.evaluate(environment) for condition in fixed)
    except (ArithmeticError, ValueError, TypeError):  # an error only if execution reaches it
        return True


@functools.lru_cache(maxsize=256)
def _filter_statements(program: ProgramIR, mask: tuple[bool, ...]) -> ProgramIR:
    if all(mask):
        return program
    return replace(program, statements=tuple(itertools.compress(program.statements, mask)))
