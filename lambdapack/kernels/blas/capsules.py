"""Calls SciPy's BLAS and LAPACK through ctypes, which releases the GIL and copies nothing."""

from __future__ import annotations

import ctypes
import functools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lambdapack.kernels.blas.layout import BlasOperand, get_routine_name
from lambdapack.kernels.tiles import get_address

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

#: The C types in SciPy's signatures, without Cython's prefixes.
_TYPES: dict[str, np.dtype] = {
    "char": np.dtype("S1"),
    "int": np.dtype(np.intc),
    "int64_t": np.dtype(np.int64),
    "s": np.dtype(np.float32),
    "d": np.dtype(np.float64),
    "float_complex": np.dtype(np.complex64),
    "double_complex": np.dtype(np.complex128),
}
_CYTHON_PREFIX = re.compile(r"__pyx_t_(\w+cython_(blas|lapack)_)?")


@dataclass(frozen=True)
class FortranRoutine:
    """A Fortran routine. Every argument is a pointer to the matching type in `parameters`."""

    name: str
    function: Callable[..., Any]
    parameters: tuple[np.dtype, ...]

    def create_references(self, values: Sequence[Any]) -> list[Any]:
        """Return a buffer for each value. None, a pointer to be filled in later, stays None."""
        if len(values) != len(self.parameters):
            raise TypeError(f"{self.name} takes {len(self.parameters)} arguments: {len(values)=}")
        return [
            self._create_reference(value, dtype) for value, dtype in zip(values, self.parameters)
        ]

    def _create_reference(self, value: Any, dtype: np.dtype) -> Any:
        if value is None:
            return None
        if not isinstance(value, np.ndarray):
            return _create_constant(value, dtype)
        if value.dtype != dtype:
            raise TypeError(f"{self.name} needs an array of {dtype}, not {value.dtype}")
        return value


@functools.lru_cache(maxsize=4096, typed=True)
def _create_constant(value: Any, dtype: np.dtype) -> ctypes.Array:
    if dtype.kind == "i":
        value = operator.index(value)
    elif dtype.kind == "f":
        if value.imag:
            raise ValueError(f"expected a real scalar, found {value}")
        value = value.real
    return ctypes.create_string_buffer(np.array(value, dtype).tobytes(), 32)


@functools.cache
def load_routine(name: str, dtype: np.dtype) -> FortranRoutine:
    """Look up a routine by its untyped name, and read its signature from SciPy's capsule."""
    from scipy.linalg import cython_blas, cython_lapack

    name = get_routine_name(name, dtype)
    capsule = cython_blas.__pyx_capi__.get(name) or cython_lapack.__pyx_capi__.get(name)
    if capsule is None:
        raise ValueError(f"SciPy has no BLAS or LAPACK routine {name}")
    signature = _get_capsule_name(capsule)
    result, *parameters = re.findall(r"\w+", _CYTHON_PREFIX.sub("", signature.decode()))
    returns = None if result == "void" else np.ctypeslib.as_ctypes_type(_TYPES[result])
    prototype = ctypes.CFUNCTYPE(returns, *[ctypes.c_void_p] * len(parameters))
    function = prototype(_get_capsule_pointer(capsule, signature))
    return FortranRoutine(name, function, tuple(_TYPES[parameter] for parameter in parameters))


def bind_call(name: str, dtype: np.dtype, arguments: Sequence[Any]) -> Callable[..., None]:
    """Marshal a BLAS call once. The returned function takes a tile for each operand."""
    values: list[Any] = []
    slots = []
    for argument in arguments:
        if isinstance(argument, BlasOperand):
            slots.append((len(values), argument.position))
            values += [None, argument.leading]
        else:
            values.append(argument)
    target = load_routine(name, dtype)
    function, template = target.function, target.create_references(values)

    def run(*tiles: np.ndarray) -> None:
        pointers = template.copy()
        for slot, position in slots:
            pointers[slot] = get_address(tiles[position])
        function(*pointers)

    return run
