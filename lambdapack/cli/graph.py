"""`lambdapack graph`."""

import itertools
import re
from pathlib import Path
from typing import Any

import click

from lambdapack import algorithms
from lambdapack.algorithms import factored, least_squares, reductions, spectra
from lambdapack.analysis import Graph, GraphNode
from lambdapack.cli.targets import CommandTarget, find_inspected_target

#: The main program of each routine that has none of its own name.
MAIN_PROGRAMS = {
    **dict.fromkeys(("solve", "inv", "det", "slogdet", "lu_factor"), algorithms.lu),
    **dict.fromkeys(("cond", "matrix_rank"), algorithms.svdvals),
    **dict.fromkeys(("eigh", "svd", "polar", "pinv"), spectra.run_halley_step),
    "cho_factor": algorithms.cholesky,
    "lu_solve": factored.solve_factored,
    "lstsq": least_squares.reduce_to_triangle,
    "einsum": algorithms.matmul,
    "norm": reductions.reduce_entrywise_norm,
}
#: Values for scalars that routines compute. They do not change the graph's shape.
_PLACEHOLDER_SCALARS = {"c": 1.0, "keep": 1.0, "add": 1.0, "hermitian": False}


def show_graph(
    name: str,
    settings: dict[str, Any],
    grid: int | tuple[int, int],
    tile: int,
    out: Path | None,
    ssa: bool,
    symbolic: bool,
    around: str | None,
    depth: int,
    recipe: str | None,
) -> None:
    target = find_inspected_target(name)
    program, defaults = _find_main_program(target)
    matrices = [matrix.name for matrix in program.ir.inputs]
    rows, cols = (grid, grid) if isinstance(grid, int) else grid
    # The matrices that a routine makes itself are vectors.
    kinds = itertools.chain(target.example.inputs, itertools.repeat("vector"))
    arguments = {matrix: (rows, 1) for matrix, kind in zip(matrices, kinds) if kind == "vector"}
    arguments |= {key: defaults[key] for key in defaults if key in program.signature.parameters}
    if isinstance(grid, tuple) and matrices:
        arguments.setdefault(matrices[0], grid)
    view = program.make_graph_near(rows, cols, tile=tile, **arguments | settings)
    task = _parse_task(view, around) if around else None
    if ssa or (symbolic and not out):
        click.echo(view.ssa())
    elif not out:
        click.echo(view.describe_neighbours(task) if task else view.summary(recipe))
    if out:
        view.save(out, around=task, depth=depth, symbolic=symbolic, recipe=recipe)
        click.echo(f"wrote {out}", err=True)


def _find_main_program(target: CommandTarget) -> tuple[Any, dict[str, Any]]:
    """Return the program to show, and default values for its scalars."""
    if not target.is_routine:
        return target.function, {}
    if target.name not in MAIN_PROGRAMS:
        return getattr(algorithms, target.name), target.example.settings
    program = MAIN_PROGRAMS[target.name]
    message = f"{target.name} picks programs from its data. This is one run of {program.ir.name}."
    click.echo(message, err=True)
    return program, _PLACEHOLDER_SCALARS


def _parse_task(graph: Graph, text: str) -> GraphNode:
    """Parse a statement's number or its kernel's name, and the values of its loop variables."""
    statements = graph.dependences.program.statements
    name, _, rest = text.replace(" ", "").removesuffix(")").replace("(", ":").partition(":")
    pairs = [re.fullmatch(r"(\w+)=(-?\d+)", pair) for pair in rest.split(",") if pair]
    indices = {pair[1]: int(pair[2]) for pair in pairs if pair}
    numbers = [n for n, s in enumerate(statements) if name in (str(n), s.kernel.name)]
    if not numbers or not all(pairs):
        forms = (
            f"\n  {n}:{','.join(f'{x.variable.label}=…' for x in s.loops)} ({s.kernel.name})"
            for n, s in enumerate(statements)
        )
        raise click.UsageError(f"--around takes one of these forms, not {text!r}:{''.join(forms)}")
    tasks, errors = [], []
    for number in numbers:
        try:
            tasks.append(graph.task(number, **indices))
        except ValueError as error:
            errors.append(str(error))
    if len(tasks) > 1:
        raise click.UsageError(f"{text} matches {', '.join(map(repr, tasks))}: give the number")
    if not tasks:
        raise click.UsageError("; ".join(errors))
    return tasks[0]
