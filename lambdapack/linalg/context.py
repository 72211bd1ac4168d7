"""The state of one call of a routine, which may run several programs."""

import copy
import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.linalg import LinAlgError

from lambdapack.algorithms import elementwise
from lambdapack.kernels.tiles import like
from lambdapack.linalg import dispatch
from lambdapack.linalg.arrays import fetch_array, fetch_to_host, to_dask_array, to_view
from lambdapack.linalg.fast_paths import FAST_PATHS, run_fast_path
from lambdapack.linalg.held_results import HeldResults
from lambdapack.plan import Job, Machine
from lambdapack.plan.memory import reserve_memory
from lambdapack.programs import Program
from lambdapack.runtime import CallOptions, MatrixView, create_input_view, describe_job, run_program
from lambdapack.runtime.execution_context import (
    ExecutionContext,
    get_cached_context,
    query_execution_context,
)
from lambdapack.runtime.gpu import runs_on_gpu
from lambdapack.runtime.outputs import check_output_shapes, check_outputs, write_outputs
from lambdapack.runtime.uploads import borrow_arrays
from lambdapack.storage.labels import find_permutation, have_same_order
from lambdapack.storage.query_planning import to_user_array


class RoutineContext:
    """Holds the options and inputs of a call, runs its programs and converts its results.

    `inputs` are the array arguments in their common floating-point type. The results of programs
    stay where they were computed, as local or Dask arrays, until `finalize_results`.
    """

    def __init__(self, keywords: dict[str, Any], output_count: int = 1, **arrays: Any) -> None:
        self.options = CallOptions.pop_from_keywords(keywords)
        if keywords:
            raise TypeError(f"got an unexpected keyword argument {next(iter(keywords))!r}")
        views = [create_input_view(array, name) for name, array in arrays.items()]
        self.dtype = _get_common_type(*zip(arrays, [view.dtype for view in views]))
        self.inputs = [view.astype(self.dtype) for view in views]
        self._labels = {name: view.labels for name, view in zip(arrays, views)}
        self._has_local_inputs = all(view.is_local for view in views)
        #: 0 if the options specify how to run, or a result is large.
        self.local_byte_limit = dispatch.get_local_byte_limit(self.options)
        self._step_count, self._held_results = 0, HeldResults()
        check_outputs(self.options, output_count)

    @property
    def on_gpu(self) -> bool:
        """Whether the kernels run on a GPU."""
        return runs_on_gpu(self.options.device, any(view.on_gpu for view in self.inputs))

    @property
    def machine(self) -> Machine:
        machine = self._query_context().machine
        return reserve_memory(machine, *self._held_results.count_bytes(machine))

    @property
    def real_dtype(self) -> np.dtype:
        return np.finfo(self.dtype).dtype

    @property
    def tile_size(self) -> int | None:
        """`tile=` as it applies to square matrices: the smaller number of a pair."""
        tile = self.options.tile
        return min(tile) if isinstance(tile, tuple) else tile

    def require_matrix(self, square: bool = False) -> MatrixView:
        """Return the first input. Raises LinAlgError unless it is a matrix, or a square one."""
        a, name = self.inputs[0], next(iter(self._labels))
        if a.ndim != 2 or (square and a.shape[0] != a.shape[1]):
            expected = "a square matrix" if square else "a matrix"
            raise LinAlgError(f"{name} must be {expected}, but has shape {a.array.shape}")
        return a

    def align_labels(self, *subscripts: str) -> None:
        """Reorder pandas and xarray inputs so that axes with one subscript have the same labels.

        `subscripts` has a letter for each axis of each input. Call this before `prepare_inputs`.
        """
        if not any(self._labels.values()):
            return
        references: dict[str, tuple[str, int, Any]] = {}
        for number, (name, axis_labels) in enumerate(self._labels.items()):
            for axis, (letter, labels) in enumerate(zip(subscripts[number], axis_labels)):
                if labels is None:
                    continue
                other, other_axis, reference = references.setdefault(letter, (name, axis, labels))
                if other == name or have_same_order(labels, reference):
                    continue
                description = f"axis {other_axis} of {other} and axis {axis} of {name}"
                index = (slice(None),) * axis + (find_permutation(labels, reference, description),)
                self.inputs[number] = MatrixView(self.inputs[number].array[index], self.dtype)

    def prepare_inputs(
        self, *shapes: tuple[int, ...], dtypes: Sequence[Any] = (), is_reread: bool = False
    ) -> list[MatrixView]:
        """Check `out=` against the results' `shapes`, and return the inputs, fetched if small."""
        check_output_shapes(self.options, shapes, dtypes or [self.dtype] * len(shapes))
        if max(map(math.prod, shapes), default=0) * self.dtype.itemsize >= self.local_byte_limit:
            self.local_byte_limit = 0
        elif not self._has_local_inputs:
            self.inputs = dispatch.fetch_small_inputs(self.inputs, self.local_byte_limit, is_reread)
        return self.inputs

    def prepare_system(self, transposed: bool = False, is_reread: bool = False) -> list[MatrixView]:
        """As `prepare_inputs`, for a square matrix and its right-hand sides, which it checks."""
        (order, _), b = self.require_matrix(square=True).shape, self.inputs[1]
        if order != b.shape[0]:
            name, shape = next(iter(self._labels)), b.array.shape
            raise ValueError(f"b must have {order} rows, as {name} does, but has shape {shape}")
        self.align_labels("ji" if transposed else "ij", "ik")
        return self.prepare_inputs(b.array.shape, is_reread=is_reread)

    def runs_locally(self, *arguments: Any) -> bool:
        """Whether the views among `arguments` are small and already in this process."""
        views = [x for x in arguments if isinstance(x, MatrixView)]
        return all(x.is_local for x in views) and dispatch.is_small(views, self.local_byte_limit)

    def run_program(
        self, program: Program, /, *args: Any, is_last: bool = False, **kwargs: Any
    ) -> Any:
        """Run `program`. With `is_last`, no program follows, so local inputs get local results.

        `tile=` and `recipe=` override the caller's options.
        """
        overrides = {name: kwargs.pop(name) for name in ("tile", "recipe") if name in kwargs}
        is_direct = program in FAST_PATHS and self.runs_locally(*args)
        if is_direct and (x := run_fast_path(FAST_PATHS[program], *args, **kwargs)) is not None:
            return x
        options = replace(self.options, **overrides) if overrides else self.options
        if options.checkpoint is not None and self._step_count:
            # Stored checkpoints depend on this numbering, and so on the sequence of programs.
            directory = Path(options.checkpoint, f"step-{self._step_count}")
            options = replace(options, checkpoint=directory)
        self._step_count += 1
        gather = is_last and self._has_local_inputs and options.out is None
        ir, (inputs, scalars) = program.ir, program.bind(args, kwargs)
        # With local inputs, no result stays on the workers after the routine has returned.
        borrowed = [*self.inputs, *inputs * is_last] if self._has_local_inputs else []
        options = self._add_held_bytes(options, inputs)
        with borrow_arrays(view.array for view in borrowed):
            results = run_program(
                ir, inputs, scalars, options, gather, is_last and not self.options.tile
            )
        # A checkpoint's sequence of programs must not depend on what a resumed call holds.
        if options.checkpoint is None and not self.runs_locally(*inputs):
            self._held_results.add_results(results)
        return tuple(results) if ir.returns_tuple else results[0]

    def describe_job(self, program: Program, *args: Any) -> Job:
        """Return the planner's description of a run of `program` with the current options."""
        inputs, scalars = program.bind(args, {})
        options = self._add_held_bytes(self.options, inputs)
        return describe_job(program.ir, inputs, scalars, options, self._query_context())

    def _add_held_bytes(self, options: CallOptions, inputs: Sequence[MatrixView]) -> CallOptions:
        """Return `options` for a program on `inputs`, with the size of the live earlier results."""
        if not self._held_results:
            return options
        machine = get_cached_context().machine
        return replace(options, held_bytes=self._held_results.count_bytes(machine, inputs))

    def _query_context(self) -> ExecutionContext:
        """Query the cluster and measure its new workers, unless the inputs are small."""
        is_small = self.runs_locally(*self.inputs)
        return get_cached_context() if is_small else query_execution_context()

    def run_to_view(self, program: Program, /, *args: Any, **kwargs: Any) -> MatrixView:
        return to_view(self.run_program(program, *args, **kwargs))

    def run_to_host(self, program: Program, /, *args: Any, **kwargs: Any) -> np.ndarray:
        return fetch_to_host(self.run_program(program, *args, **kwargs))

    def materialize_input(self, a: MatrixView, keep_orientation: bool = False) -> MatrixView:
        """Return `a`, copied once if it is expensive to read repeatedly.

        With `keep_orientation`, the copy has the indices that error messages refer to.
        """
        if not dispatch.should_materialize(a, self.local_byte_limit):
            return a
        if keep_orientation and a.transposed:
            return self.run_to_view(elementwise.copy_matrix, a.T).T
        return self.run_to_view(elementwise.copy_matrix, a)

    @contextmanager
    def override_options(self, **changes: Any) -> Iterator[None]:
        options, self.options = self.options, replace(self.options, **changes)
        try:
            yield
        finally:
            self.options = options

    def transpose_tile(self, condition: bool = True) -> AbstractContextManager[None]:
        """If `condition` holds, reverse a pair in `tile=` for the programs of a `with` block."""
        tile = self.options.tile
        tile = tile[::-1] if condition and isinstance(tile, tuple) else tile
        return self.override_options(tile=tile)

    def use_square_tiles(self) -> None:
        """Replace a pair in `tile=` by its smaller number from now on, as elimination requires."""
        if isinstance(self.options.tile, tuple):
            self.options = replace(self.options, tile=self.tile_size)

    def fork_steps(self, name: str | None) -> Self:
        """Return a copy whose programs leave the numbering of this context's steps unchanged.

        Their checkpoints go in the subdirectory `name`, which requires that a program has already
        run. With None they write no checkpoint.
        """
        fork, directory = copy.copy(self), self.options.checkpoint
        checkpoint = None if directory is None or name is None else Path(directory, name)
        fork.options = replace(self.options, checkpoint=checkpoint)
        return fork

    def to_input_device(self, array: Any) -> Any:
        """Return a host `array` on the device of the first input."""
        return like(self.inputs[0].array, array)

    def create_zeros(self, shape: int | tuple[int, ...], dtype: Any = None) -> Any:
        return self.to_input_device(np.zeros(shape, self.dtype if dtype is None else dtype))

    def finalize_results(self, *arrays: Any) -> Any:
        """Write `arrays` to `out=` and convert them to the inputs' type. Several form a tuple."""
        outputs = write_outputs(self.options, list(arrays), self.to_input_array_type)
        results = tuple(map(to_user_array, outputs))
        return results[0] if len(results) == 1 else results

    def to_input_array_type(self, array: Any) -> Any:
        """Return `array` as a local array if every input was one, and otherwise as a Dask array."""
        if self._has_local_inputs:
            return fetch_array(array)
        return array if hasattr(array, "dask") else to_dask_array(array)


@functools.lru_cache(maxsize=256)
def _get_common_type(*named_types: tuple[str, np.dtype]) -> np.dtype:
    for name, dtype in named_types:
        if dtype.kind in "fc" and dtype.char not in "efdFD":
            raise TypeError(
                f"{name} is {dtype}, which BLAS lacks: convert it to float64 or complex128"
            )
    return np.result_type("f", *(t if t.kind in "fc" else "d" for _, t in named_types))
