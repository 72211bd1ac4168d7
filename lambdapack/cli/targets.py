"""The routine or program that a command's NAME refers to, and its arguments."""

import importlib
import inspect
import math
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click

import lambdapack as lp
from lambdapack.cli.examples import EXAMPLES, RoutineExample, create_random_matrix
from lambdapack.storage import check_target
from lambdapack.storage.locations import parse_location

#: The files that a routine takes, where they are not its positional parameters.
_FILE_PARAMETERS = {"cho_solve": ["c", "b"], "lu_solve": ["lu", "piv", "b"], "einsum": ["a", "b"]}


@dataclass(frozen=True)
class CommandTarget:
    name: str
    #: A routine of `lp.linalg`, or a program.
    function: Callable[..., Any]

    @property
    def is_routine(self) -> bool:
        return not isinstance(self.function, lp.Program)

    @property
    def example(self) -> RoutineExample:
        """Its random inputs and residual check. A user's program gets definite matrices."""
        if self.is_routine and self.name in EXAMPLES:
            return EXAMPLES[self.name]
        return RoutineExample(("general" if self.is_routine else "definite",) * len(self.matrices))

    @property
    def matrices(self) -> list[str]:
        """The names of the parameters that take matrices."""
        if isinstance(self.function, lp.Program):
            return [matrix.name for matrix in self.function.ir.inputs]
        parameters = inspect.signature(self.function).parameters.values()
        positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return [p.name for p in positional if p.default is p.empty]

    def open_inputs(
        self, paths: Sequence[str], random: tuple[int, int] | None, dtype: str | None, **csv: Any
    ) -> list[Any]:
        """Return lazy Dask arrays of the files, or random ones."""
        if bool(paths) == bool(random):
            raise click.UsageError("give either files or --random N")
        if random:
            kinds = enumerate(self.example.inputs)
            return [
                create_random_matrix(kind, random, dtype or "float64", seed) for seed, kind in kinds
            ]
        if dtype:
            raise click.UsageError(f"--dtype {dtype} is for --random: files keep their own type")
        names = _FILE_PARAMETERS.get(self.name, self.matrices) if self.is_routine else self.matrices
        if len(paths) != len(names) and (self.name, len(paths)) != ("einsum", 1):
            raise click.UsageError(f"{self.name} takes a file for each of: {', '.join(names)}")
        is_csv = [getattr(parse_location(path), "format", None) == "csv" for path in paths]
        if not any(is_csv) and (given := [k for k, value in csv.items() if value is not None]):
            raise click.UsageError(f"--{given[0]} is for CSV files")
        return [lp.open(path, **csv if flag else {}) for path, flag in zip(paths, is_csv)]

    def estimate_bytes(self, inputs: list[Any], settings: dict[str, Any]) -> int:
        """Return the size of the inputs, or that of a result if it may be larger."""
        elements = self._count_result_elements([array.shape for array in inputs], settings)
        return max(8 * elements, sum(array.nbytes for array in inputs))

    def _count_result_elements(
        self, shapes: list[tuple[int, ...]], settings: dict[str, Any]
    ) -> int:
        """Return 0 for a routine whose results are no larger than its inputs."""
        match self.name if self.is_routine else None:
            case "matmul":
                return math.prod(shapes[0][:-1] + shapes[1][1:])
            case "lstsq":
                return math.prod(shapes[0][1:] + shapes[1][1:])
            case "gram":
                return shapes[0][-1] ** 2
            case "polar":
                return shapes[0][0 if settings.get("side") == "left" else -1] ** 2
            case "lu" if not (settings.get("permute_l") or settings.get("p_indices")):
                return shapes[0][0] ** 2
            case "qr" if settings.get("mode") == "complete":
                return shapes[0][0] ** 2
            case "svd" if settings.get("full_matrices"):
                return max(shapes[0]) ** 2
            case "einsum" | None:
                return max(map(max, shapes), default=0) ** 2
        return 0

    def bind_arguments(self, inputs: list[Any], settings: dict[str, Any]) -> partial[Any]:
        """Return the call with its arguments. Some routines take a factorization as a pair."""
        settings = dict(settings)
        if not self.is_routine:
            return partial(self.function, **dict(zip(self.matrices, inputs)) | settings)
        if self.name == "einsum":
            inputs = [_pop_required(settings, "subscripts", "ij,jk->ik"), *inputs]
        elif self.name == "cho_solve":
            inputs = [(inputs[0], _pop_required(settings, "lower", "True")), inputs[1]]
        elif self.name == "solve_triangular":
            settings["lower"] = _pop_required(settings, "lower", "True")
        elif self.name == "lu_factor":
            return partial(_run_lu_factor, *inputs, **settings)
        elif self.name == "lu_solve":
            *factors, b = inputs
            inputs = [tuple(factors) if factors[1:] else lp.linalg.lu_factor(*factors), b]
        return partial(self.function, *inputs, **settings)


def _run_lu_factor(
    a: Any, out: Sequence[str] | None = None, overwrite: bool = False, **options: Any
) -> Any:
    """The routine's `out=` takes no pivots, and the factors are of no use without them."""
    if not out:
        return lp.linalg.lu_factor(a, **options)
    if len(out) != 2 or parse_location(out[0]) == parse_location(out[1]):
        raise click.UsageError("give --out twice: for the factors, and for the pivots")
    check_target(out[1], overwrite=overwrite)
    factors, pivots = lp.linalg.lu_factor(a, out=out[0], overwrite=overwrite, **options)
    return factors, lp.save(pivots, out[1], overwrite=overwrite)


def _pop_required(settings: dict[str, Any], name: str, example: str) -> Any:
    if name not in settings:
        raise click.UsageError(f"this routine needs {name}, as in --set '{name}={example}'")
    return settings.pop(name)


def find_target(name: str) -> CommandTarget:
    """Resolve the name of a routine or shipped program, or `FILE.py:PROGRAM`."""
    file, _, member = name.rpartition(":")
    if file:
        return CommandTarget(member, _load_program(Path(file), member))
    routines = [n for n in lp.linalg.__all__ if inspect.isfunction(getattr(lp.linalg, n))]
    if name in routines or name in lp.algorithms.__all__:
        return CommandTarget(name, getattr(lp.linalg if name in routines else lp.algorithms, name))
    if name.endswith(".py"):
        raise click.UsageError(f"name one of the file's programs too: {name}:PROGRAM")
    raise click.UsageError(f"{name} is not FILE.py:PROGRAM or one of: {', '.join(routines)}")


def find_inspected_target(name: str) -> CommandTarget:
    """Like `find_target`, but `name` may be MODULE.PROGRAM of `lambdapack.algorithms` too."""
    if "." in name and ":" not in name and not name.endswith(".py"):
        return CommandTarget(name, _import_shipped_program(name))
    return find_target(name)


def _import_shipped_program(name: str) -> Any:
    module, _, member = name.rpartition(".")
    try:
        program = getattr(importlib.import_module(f"lambdapack.algorithms.{module}"), member, None)
    except ModuleNotFoundError:
        program = None
    if not isinstance(program, lp.Program):
        raise click.UsageError(f"lambdapack.algorithms has no {name}")
    return program


def _load_program(path: Path, member: str) -> Any:
    if not path.is_file():
        raise click.UsageError(f"there is no file {path}")
    # As when Python runs the file. Its kernels reach workers by value, since it is no module.
    sys.path.insert(0, str(path.absolute().parent))
    names = runpy.run_path(str(path))
    programs = [name for name, value in names.items() if isinstance(value, lp.Program)]
    if member not in programs:
        available = ", ".join(programs) or "none"
        raise click.UsageError(f"{path} has no program {member}. It has: {available}")
    return names[member]
