"""What `@lp.program` returns. It connects the compiler, the analysis and the runtime."""

from __future__ import annotations

import functools
import itertools
import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lambdapack.analysis import Dependences, find_unmet_requirement, make_environment
from lambdapack.errors import LambdapackError, TilingError
from lambdapack.frontend import AxisTiling, Definition, Tiles
from lambdapack.frontend.binding import BoundArguments, ProgramBinder
from lambdapack.frontend.language import common_dtype, is_sequential_call
from lambdapack.ir import Matrix, ProgramIR
from lambdapack.ir.nodes import COMMON_DTYPE
from lambdapack.plan import InputSpec, Plan, make_plan
from lambdapack.plan.kernel_costs import MatrixLayout
from lambdapack.runtime import (
    CallOptions,
    MatrixView,
    create_input_view,
    describe_job,
    run_program,
)
from lambdapack.runtime.execution_context import make_hypothetical_context
from lambdapack.runtime.inputs import check_labels, find_vector_matrices
from lambdapack.runtime.outputs import (
    check_output_shapes,
    check_outputs,
    saves_all_arrays,
    write_outputs,
)
from lambdapack.runtime.page_sets import run_with_page_sets
from lambdapack.runtime.uploads import borrow_arrays
from lambdapack.storage.query_planning import to_user_array
from lambdapack.storage.source import check_array_metadata
from lambdapack.storage.sparse import wrap_sparse_matrix

if TYPE_CHECKING:
    from lambdapack.report.graph_view import GraphView
    from lambdapack.report.plan_view import PlanView

NOTEBOOK_GRID = (8, 8)
#: Options of `plan`. A program's own parameter of the same name takes precedence.
_PLAN_OPTIONS = {"workers", "threads", "memory", "rates", "dtype"}


class Program(Definition):
    """A blocked algorithm. Calling it on arrays runs it."""

    def __init__(self, function: Callable[..., Any], identity: str | None = None) -> None:
        super().__init__(function, identity)
        functools.update_wrapper(self, function, updated=())
        self._binder = ProgramBinder(self)

    @property
    def ir(self) -> ProgramIR:
        """The IR for inputs of any type, with the kinds of parameters that their uses suggest."""
        return self._binder.get_compiled(self._binder.default_kinds).ir

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_sequential_call(args, kwargs):
            return self.function(*args, **kwargs)
        options = CallOptions.pop_from_keywords(kwargs)
        bound = self._binder.bind_arguments(args, kwargs)
        compiled, scalars = self._binder.get_compiled(bound.kinds), bound.scalars
        inputs = self._create_input_views(bound)
        ir = compiled.specialize_ir(inputs)
        run: Callable[..., list[Any]] = run_program if options.out is None else _run_and_save
        run = functools.partial(run, may_merge=not options.tile)
        if compiled.page_results:
            run = functools.partial(run_with_page_sets, run, compiled.page_results)
        # With local inputs, no result stays on the workers.
        is_gathered = all(view.is_local for view in inputs)
        with borrow_arrays(view.array for view in inputs if is_gathered):
            results = run(ir, inputs, scalars, options)
        return tuple(map(to_user_array, results)) if ir.returns_tuple else to_user_array(results[0])

    def plan(self, /, *args: Any, **kwargs: Any) -> PlanView:
        """Return the plan and predicted time of a call with these arguments. No kernel runs.

        A shape may replace an array of type `dtype=`. `workers=`, `threads=` (of each) and
        `memory=` describe another machine than the current one, and `rates=` its speed.
        """
        from lambdapack.report.plan_view import PlanView
        from lambdapack.report.rates import Rates

        options = CallOptions.pop_from_keywords(kwargs)
        option_names = _PLAN_OPTIONS.intersection(kwargs).difference(self.signature.parameters)
        extra = {name: kwargs.pop(name) for name in option_names}
        rates, dtype = extra.pop("rates", None) or Rates(), extra.pop("dtype", float)
        context = make_hypothetical_context(**extra)
        kinds, matrices, scalars, _ = self._binder.bind_arguments(args, kwargs)
        inputs = [
            create_input_view(_make_placeholder(x, dtype), name) for name, x in matrices.items()
        ]
        ir = self._binder.get_compiled(kinds).specialize_ir(inputs)
        job = describe_job(ir, inputs, scalars, options, context)
        # On a cluster, a shape represents an array that is already on the workers.
        operands = (
            operand._replace(kind="chunks") if job.machine.cluster and _is_shape(x) else operand
            for operand, x in zip(job.operands, matrices.values())
        )
        return PlanView(make_plan(replace(job, operands=tuple(operands))), rates, context.client)

    def graph(self, /, *args: Any, tile: int = 1024, **kwargs: Any) -> GraphView:
        """Return the graph as written, given a grid for each matrix and a value per scalar."""
        from lambdapack.report.graph_view import GraphView

        kinds, grids, scalars, _ = self._binder.bind_arguments(args, kwargs)
        if not (isinstance(tile, numbers.Integral) and tile > 0):
            raise TilingError(f"a graph's tile= takes a positive integer, not {tile!r}")
        tilings = [_make_grid_tilings(name, grid, int(tile)) for name, grid in grids.items()]
        shapes = {name: (rows.size, cols.size) for name, (rows, cols) in zip(grids, tilings)}
        specs = [InputSpec(shape, np.dtype(float)) for shape in shapes.values()]
        ir = self._binder.get_compiled(kinds).specialize_ir(specs)
        environment = make_environment(ir, tilings, [np.dtype(float)] * len(tilings), scalars)
        if unmet := find_unmet_requirement(ir, environment):
            sizes = grids | scalars
            raise TilingError(f"{ir.name} needs {unmet.span.text}, but has {sizes}\n{unmet.span}")

        def plan_recipe(recipe: Any) -> Plan:
            """Plan with unlimited memory, since a graph's tiles are never allocated."""
            inputs = [
                create_input_view(_make_placeholder(shape, float), name)
                for name, shape in shapes.items()
            ]
            options = CallOptions.pop_from_keywords({"tile": tile, "recipe": recipe})
            context = make_hypothetical_context(memory=2**62)
            return make_plan(describe_job(ir, inputs, scalars, options, context))

        return GraphView(Dependences(ir, environment), plan_recipe)

    def make_graph_near(self, rows: int, cols: int, /, **given: Any) -> GraphView:
        """Return the graph on the nearest grids that the assertions allow, unless `given`."""
        from lambdapack.report.grids import generate_input_grids

        errors = []
        for grids in generate_input_grids(self.ir, rows, cols):
            try:
                return self.graph(**{**grids, **given})
            except TilingError as error:
                errors.append(error)
        raise errors[0]

    def sequential(self, /, *args: Any, tile: Any, **kwargs: Any) -> Any:
        """Run the function as ordinary Python on NumPy tiles, where a debugger can follow it."""
        arguments = self._binder.bind_arguments(args, kwargs)
        compiled, inputs = (
            self._binder.get_compiled(arguments.kinds),
            self._create_input_views(arguments),
        )
        plan = self.plan(*args, tile=tile, recipe=(), **kwargs)
        matrices = {
            matrix.name: Tiles(np.asarray(view.matrix), *plan.layout.tilings[matrix.number])
            for matrix, view in zip(compiled.ir.inputs, inputs)
        }
        bound = self.signature.bind_partial()
        bound.arguments.update(matrices | arguments.scalars | arguments.constants)
        token = common_dtype.set(plan.dependences.environment[COMMON_DTYPE.code])
        try:
            returned = self.function(*bound.args, **bound.kwargs)
        finally:
            common_dtype.reset(token)
        vectors, results = find_vector_matrices(compiled.ir, inputs), iter(compiled.ir.results)

        def to_array(position: int, value: Any) -> Any:
            if position in compiled.page_results or not isinstance(result := next(results), Matrix):
                return value
            return value.to_numpy()[:, 0] if result.number in vectors else value.to_numpy()

        if compiled.ir.returns_tuple:
            return tuple(itertools.starmap(to_array, enumerate(returned)))
        return to_array(0, returned)

    def bind(self, args: tuple, kwargs: dict[str, Any]) -> tuple[list[MatrixView], dict[str, Any]]:
        """Return a call's matrices in order, and its scalars by name."""
        bound = self._binder.bind_arguments(args, kwargs)
        return self._create_input_views(bound), bound.scalars

    def _create_input_views(self, bound: BoundArguments) -> list[MatrixView]:
        inputs = [
            create_input_view(wrap_sparse_matrix(x), name) for name, x in bound.matrices.items()
        ]
        if any(view.labels for view in inputs):
            check_labels(self._binder.get_compiled(bound.kinds).ir, inputs)
        return inputs

    def __reduce__(self) -> tuple[Any, ...]:
        state = {k: v for k, v in vars(self).items() if k not in ("signature", "_binder")}
        return Program, (self.function,), state

    def __repr__(self) -> str:
        return f"<program {self.function.__name__}>"

    def _repr_html_(self) -> str | None:
        """Return its statements and SSA form, or None if it needs scalars or unusual grids."""
        try:
            return self.make_graph_near(*NOTEBOOK_GRID).render_symbolic_html()
        except (TypeError, LambdapackError):
            return None


def program(function: Callable[..., Any]) -> Program:
    """Make a blocked algorithm from plain Python loops over tiles."""
    return Program(function)


def shipped_program(name: str, version: int) -> Callable[[Callable[..., Any]], Program]:
    """Like `program`, with the identity under which checkpoints and tuning records store it.

    `name` never changes, even if the function is renamed. Increment `version` whenever the
    program's statements, loops or index templates change.
    """
    return functools.partial(Program, identity=f"{name}@{version}")


def _run_and_save(
    ir: ProgramIR,
    inputs: list[MatrixView],
    scalars: dict[str, Any],
    options: CallOptions,
    may_merge: bool,
) -> list[Any]:
    indices = [index for index, result in enumerate(ir.results) if isinstance(result, Matrix)]
    check_outputs(options, len(indices))
    check_output_shapes(options, *_infer_result_types(ir, inputs, scalars))
    results = run_program(ir, inputs, scalars, options, not saves_all_arrays(options), may_merge)
    for index, array in zip(indices, write_outputs(options, [results[i] for i in indices])):
        results[index] = array
    return results


def _infer_result_types(
    ir: ProgramIR, inputs: list[MatrixView], scalars: dict[str, Any]
) -> tuple[list[tuple[int, ...]], list[np.dtype]]:
    """Return the shapes and types of the returned matrices, which no tile size affects."""
    tilings = [
        (AxisTiling(rows, rows), AxisTiling(cols, cols))
        for rows, cols in (view.shape for view in inputs)
    ]
    layout = MatrixLayout(
        ir, make_environment(ir, tilings, [view.dtype for view in inputs], scalars)
    )
    numbers = [result.number for result in ir.results if isinstance(result, Matrix)]
    vectors = find_vector_matrices(ir, inputs)
    shapes = [layout.shapes[number][: 1 if number in vectors else 2] for number in numbers]
    return shapes, [layout.dtypes[number] for number in numbers]


def _make_grid_tilings(name: str, grid: Any, tile: int) -> tuple[AxisTiling, AxisTiling]:
    match grid:
        case (numbers.Integral() as rows, numbers.Integral() as cols) if min(grid) >= 0:
            return AxisTiling(int(rows) * tile, tile), AxisTiling(int(cols) * tile, tile)
    raise ValueError(f"{name} takes a grid of tiles, such as (8, 8), not {grid!r}")


def _is_shape(x: Any) -> bool:
    return isinstance(x, tuple) and len(x) < 3 and all(isinstance(n, numbers.Real) for n in x)


def _make_placeholder(x: Any, dtype: Any) -> Any:
    """If `x` is a shape, return an array of that shape that takes no memory."""
    if not _is_shape(x):
        return wrap_sparse_matrix(x)
    if not all(isinstance(n, numbers.Integral) for n in x):
        raise TypeError(f"a shape holds integers, such as (10_000, 10_000), not {x!r}")
    check_array_metadata("the array", x, np.dtype(dtype))
    return np.broadcast_to(np.zeros((), dtype), x)
