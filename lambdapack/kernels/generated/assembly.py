"""Makes a kernel from generated code, with its version for CuPy tiles and its declarations.

The result is an ordinary function whose globals are the objects that the expression names, so it
is pickled and hashed like a kernel that a user wrote.
"""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from lambdapack.errors import ProgramError
from lambdapack.kernels.definition import Kernel
from lambdapack.kernels.generated import shape_inference, tuned
from lambdapack.kernels.generated.device_calls import call_on_gpu, upload_arrays
from lambdapack.kernels.generated.shape_inference import FlopCount, create_array_shapes, get_shape
from lambdapack.kernels.tiles import is_on_gpu, is_tile

#: The global through which generated code passes each value that depends on no tile.
TO_DEVICE = "_to_device"
#: The tile on which the code is tried when the kernel is made.
SAMPLE_SHAPE = (512, 512)


@dataclass
class KernelGlobals:
    """The globals of generated code, by name."""

    #: Objects that the code calls.
    functions: dict[str, Any] = field(default_factory=dict)
    #: Objects that it calls in a subexpression that depends on no tile, and so runs on the host.
    host_functions: dict[str, Any] = field(default_factory=dict)
    #: Functions of this package, which accept tiles on any device and return None to decline.
    helpers: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)


def return_unchanged(value: Any) -> Any:
    return value


def require_array(value: Any) -> None:
    """An update in place must not store a reference to another tile, as a list's would."""
    if not (is_tile(value) or np.isscalar(value)):
        raise ProgramError(f"only arrays and numbers can change in place, not a {type(value)}")


def is_device_scalar(value: Any) -> bool:
    """CuPy's array with no axes stands for a NumPy scalar, which `+=` replaces and may widen."""
    return is_on_gpu(value) and not value.ndim


def create_kernel(
    code: CodeType,
    names: KernelGlobals,
    samples: Sequence[Any],
    tile_positions: frozenset[int],
    target_count: int | None,
    **declarations: Any,
) -> Kernel:
    """Return the kernel of `code`, whose arguments at `tile_positions` are tiles or tile slices.

    It declares flops and shapes if they can be derived for the arguments `samples`, where tiles are
    shapes. `target_count` is the length of the returned tuple, 0 for a single result, and None if
    the results include a tile slice.
    """
    host_function = _bind_globals(code, names, _get_host_function, return_unchanged)
    gpu_function = _bind_globals(code, names, _get_gpu_function, upload_arrays)
    no_helpers = dict.fromkeys(names.helpers, _decline_call)
    shape_function = _bind_globals(
        code,
        KernelGlobals(names.functions | names.host_functions, {}, no_helpers, names.constants),
        lambda function: functools.partial(shape_inference.infer_call, function),
        shape_inference.remove_values,
    )
    estimator = _CostEstimator(shape_function, tile_positions, target_count)
    if estimate := estimator.try_estimate(*samples):
        count = estimate[0]
        efficiency = count.flops / count.weighted_flops if count.flops else 1.0
        declarations = {"efficiency": efficiency, **declarations, "flops": estimator.count_flops}
        declarations["shapes"] = None if target_count is None else estimator.infer_shapes
    return Kernel(host_function, gpu_function=gpu_function, **declarations)


def _bind_globals(
    code: CodeType,
    names: KernelGlobals,
    wrap_function: Callable[[Any], Any],
    to_device: Callable[[Any], Any],
) -> FunctionType:
    functions = {name: wrap_function(function) for name, function in names.functions.items()}
    namespace = {"__builtins__": vars(builtins), "__name__": "<generated>", TO_DEVICE: to_device}
    unwrapped = names.host_functions | names.helpers | names.constants
    return FunctionType(code, namespace | functions | unwrapped)


def _get_host_function(function: Any, fallback: Any = None) -> Any:
    name = tuned.get_library_name(function)
    if name in tuned.REPLACEMENTS:
        return functools.partial(tuned.call_replacement, name, fallback or function)
    return fallback or function


def _get_gpu_function(function: Any) -> Any:
    return _get_host_function(function, functools.partial(call_on_gpu, function))


def _decline_call(*args: Any, **kwargs: Any) -> None:
    """Replaces each helper during shape inference, which then follows the code as written."""


@dataclass(frozen=True)
class _CostEstimator:
    function: Callable[..., Any]
    tile_positions: frozenset[int]
    target_count: int | None

    def try_estimate(self, *args: Any) -> tuple[FlopCount, Any] | None:
        """Return the flops and the result's shapes, or None if some operation has no rule."""
        values = [
            create_array_shapes(arg) if position in self.tile_positions else arg
            for position, arg in enumerate(args)
        ]
        token = shape_inference.current_count.set(count := FlopCount())
        try:
            result = self.function(*values)
        except Exception:  # If the code itself is wrong, the kernel raises the same error later.
            return None
        finally:
            shape_inference.current_count.reset(token)
        results = result if self.target_count else [result]
        # A page that holds a list is estimated as a number.
        shapes = tuple(() if isinstance(x, list) else get_shape(x) for x in results)
        return count, shapes if self.target_count else shapes[0]

    def count_flops(self, *args: Any) -> float:
        estimate = self.try_estimate(*args)
        return estimate[0].flops if estimate else math.prod(self._find_largest_shape(args))

    def infer_shapes(self, *args: Any) -> Any:
        if estimate := self.try_estimate(*args):
            return estimate[1]
        largest = self._find_largest_shape(args)
        return (largest,) * self.target_count if self.target_count else largest

    def _find_largest_shape(self, args: Sequence[Any]) -> tuple[int, ...]:
        tiles = (args[position] for position in self.tile_positions)
        shapes = (shape for x in tiles for shape in (x if isinstance(x, list) else [x]))
        return max(shapes, key=math.prod, default=())
