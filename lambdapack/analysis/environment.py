"""Binds a program's symbols to their values for one job."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lambdapack.frontend import AxisTiling
from lambdapack.ir import Expr, ProgramIR, Requirement, Symbol
from lambdapack.ir.nodes import COMMON_DTYPE

#: Each symbol's value, by its `code`.
Environment = dict[str, Any]


def make_environment(
    program: ProgramIR,
    tilings: Sequence[tuple[AxisTiling, AxisTiling]],
    dtypes: Sequence[np.dtype],
    scalars: Mapping[str, Any],
) -> Environment:
    """`tilings` and `dtypes` have an entry per input matrix, and `scalars` one per name."""
    environment = {symbol.code: value for symbol, value in program.constants}
    for parameter in program.parameters:
        if isinstance(parameter.value, Symbol):
            environment[parameter.value.code] = scalars[parameter.name]
    for matrix, pair, dtype in zip(program.inputs, tilings, dtypes):
        environment[matrix.dtype.code] = dtype
        for axis, tiling in zip(matrix.axes, pair):
            environment[axis.count.code] = tiling.count
            environment[axis.size.code] = tiling.size
            environment[axis.tile.code] = tiling.tile
    floating = [dtype if dtype.kind in "fc" else np.float64 for dtype in dtypes]
    environment[COMMON_DTYPE.code] = np.result_type(*floating or [np.float64])
    return environment


def evaluate_condition(condition: Expr, environment: Environment) -> bool:
    try:
        return bool(condition.evaluate(environment))
    except (ArithmeticError, ValueError):
        return False


def find_unmet_requirement(program: ProgramIR, environment: Environment) -> Requirement | None:
    return next(
        (r for r in program.requirements if not evaluate_condition(r.condition, environment)), None
    )
