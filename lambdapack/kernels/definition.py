"""`@lp.kernel`: a function on tiles, with its declarations."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, SupportsIndex, overload

from lambdapack.errors import ProgramError
from lambdapack.kernels.tiles import is_on_gpu, private_copy

_PRODUCT_OPTIONS = {"alpha": 1, "trans_a": "N", "trans_b": "N"}
#: The values of `computes`. Each names a kernel in `lp.kernels`, and maps to its number of tiles
#: (None for any number) and its default options.
COMPUTATIONS: dict[str, tuple[int | None, dict[str, Any]]] = {
    "add": (None, {}),
    "copy": (1, {}),
    "gemm": (3, {**_PRODUCT_OPTIONS, "beta": 1}),
    "multiply": (2, _PRODUCT_OPTIONS),
    "syrk": (2, {"alpha": 1, "beta": 1, "trans": "N", "lower": True}),
    "transpose": (1, {"conjugate": False}),
    "zero": (1, {}),
}


@dataclass(eq=False)
class Kernel:
    """A function from tiles and scalars to tiles. A tile slice is passed as a list.

    `flops` and `shapes` take the kernel's own arguments, with each tile replaced by its shape.
    """

    function: Callable[..., Any]
    flops: Callable[..., float] | None = None
    #: The result's shape: a list of shapes for a tile slice, and a tuple for several results.
    shapes: Callable[..., Any] | None = None
    #: The parameters that receive a writable copy.
    overwrites: tuple[str, ...] = ()
    #: The memory order of those copies. "K" keeps the original's.
    order: Literal["C", "F", "K"] = "K"
    #: Whether results, other than overwritten arguments, are new arrays with no other reference.
    fresh: bool = False
    #: Its flop rate as a fraction of GEMM's, from which the planner estimates task times.
    efficiency: float = 1.0
    #: The name of a kernel in `lp.kernels` that gives the same results, and so may replace it.
    computes: str | None = None
    #: Whether it needs NumPy tiles even in a GPU run.
    on_host: bool = False
    gpu_function: Callable[..., Any] | None = None
    name: str = field(init=False)

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.function, updated=())
        self.name = getattr(self.function, "__name__", type(self.function).__name__)
        for name in self.overwrites:
            if name not in get_signature(self.function).parameters:
                raise ProgramError(f"kernel {self.name} has no parameter {name!r} to overwrite")
        if self.computes is not None:
            self._check_computation(self.computes)

    def _check_computation(self, name: str) -> None:
        if name not in COMPUTATIONS:
            raise ProgramError(f"computes= takes one of {', '.join(COMPUTATIONS)}, not {name!r}")
        options = COMPUTATIONS[name][1]
        for key, parameter in get_signature(self.function).parameters.items():
            if parameter.default not in (parameter.empty, options.get(key, parameter.empty)):
                raise ProgramError(
                    f"kernel {self.name} computes {name}, whose options are {options}, "
                    f"so it cannot have {key}={parameter.default!r}"
                )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the kernel without modifying its arguments."""
        function = self.select_implementation([*args, *kwargs.values()])
        if not self.overwrites:
            return function(*args, **kwargs)
        bound = _get_cached_signature(self).bind(*args, **kwargs)
        for name in self.overwrites:
            if bound.arguments.get(name) is not None:
                bound.arguments[name] = private_copy(bound.arguments[name], self.order)
        return function(*bound.args, **bound.kwargs)

    def select_implementation(self, arguments: list[Any]) -> Callable[..., Any]:
        """Return `gpu_function` if it is set and a tile is on a GPU, and otherwise `function`."""
        slices = (item if isinstance(item, list) else [item] for item in arguments)
        if self.gpu_function and any(is_on_gpu(tile) for tiles in slices for tile in tiles):
            return self.gpu_function
        return self.function

    def gpu(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Register `function` as the implementation for CuPy tiles."""
        self.gpu_function = function
        return function

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # Shipped kernels are pickled by reference, and users' kernels by value.
        module = str(self.__module__)
        is_shipped = module.startswith("lambdapack.") and hasattr(sys.modules[module], self.name)
        return self.name if is_shipped else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, even if a deferred annotation names something undefined."""
    if sys.version_info < (3, 14):
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)


@functools.lru_cache(maxsize=256)
def _get_cached_signature(kernel: Kernel) -> inspect.Signature:
    """Cache by kernel, since its function may be unhashable."""
    return get_signature(kernel.function)


@overload
def kernel(function: Callable[..., Any], /, **declarations: Any) -> Kernel: ...
@overload
def kernel(**declarations: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    overwrites: str | tuple[str, ...] = (),
    **declarations: Any,
) -> Any:
    """Make a function callable from programs. The keywords are the fields of `Kernel`."""
    names = (overwrites,) if isinstance(overwrites, str) else tuple(overwrites)
    make_kernel: Callable[..., Kernel] = functools.partial(Kernel, overwrites=names, **declarations)
    return make_kernel if function is None else make_kernel(function)


def updating_kernel(
    parameter: str, flops: Callable[..., float] | None = None, **declarations: Any
) -> Callable[[Callable[..., Any]], Kernel]:
    """Like `kernel`, for a function that overwrites `parameter` and returns it.

    `flops` defaults to the element count of that tile.
    """

    def make_kernel(function: Callable[..., Any]) -> Kernel:
        index = function.__code__.co_varnames.index(parameter)

        def get_shape(*args: Any, **kwargs: Any) -> Any:
            return args[index] if index < len(args) else kwargs[parameter]

        count_flops = flops or (lambda *args, **kwargs: math.prod(get_shape(*args, **kwargs)))
        return Kernel(function, count_flops, get_shape, (parameter,), fresh=True, **declarations)

    return make_kernel
