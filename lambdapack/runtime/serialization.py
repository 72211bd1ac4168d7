"""Pickles kernels for the workers, including those that cloudpickle alone rejects."""

from __future__ import annotations

import io
import pickle
import sys
import zlib
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any, ForwardRef, NamedTuple

import cloudpickle

from lambdapack.analysis.introspection import get_module_name
from lambdapack.analysis.lazy_imports import get_import_target, is_lazy_import, resolve_lazy_imports


class PickledKernels(NamedTuple):
    data: bytes  # compressed
    #: The top-level packages that the pickle imports.
    packages: frozenset[str]
    #: Whether it contains bytecode, which only the same Python version can run.
    has_bytecode: bool


def pickle_kernels(value: Any) -> PickledKernels:
    pickler = _KernelPickler(file := io.BytesIO())
    pickler.dump(value)
    data = zlib.compress(file.getvalue(), 1)
    return PickledKernels(data, frozenset(pickler.packages), pickler.has_bytecode)


def pack_value(value: Any) -> bytes:
    """As bytes, a task is small on the scheduler, which need not import the user's code."""
    return pickle_kernels(value).data


def unpack_value(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


class PortableFunction:
    """A function that uses `pack_value` even where Dask pickles it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack_function, (pack_value(self._function),)


def _unpack_function(data: bytes) -> PortableFunction:
    return PortableFunction(unpack_value(data))


class _KernelPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.packages: set[str] = set()
        self.has_bytecode = False
        self._global_reducers: dict[int, tuple] = {}  # by the id of an unpicklable global

    def reducer_override(self, value: Any) -> Any:
        if reducer := self._global_reducers.get(id(value)):
            return reducer
        if isinstance(value, ForwardRef):  # It also holds the scope of its annotation.
            return ForwardRef, (value.__forward_arg__,)
        if isinstance(value, FunctionType):
            reducer = self._reduce_function(value)
        else:
            reducer = super().reducer_override(value)
        if reducer is NotImplemented and isinstance(value, FunctionType | type | ModuleType):
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__
            self.packages.add(module.partition(".")[0])
        return reducer

    def _reduce_function(self, function: FunctionType) -> Any:
        try:
            reducer = super().reducer_override(function)
        except NameError:  # A deferred annotation names something undefined.
            function = _copy_without_annotations(function)
            reducer = super().reducer_override(function)
        if reducer is NotImplemented:
            return reducer
        self.has_bytecode = True
        resolve_lazy_imports(function.__code__, function.__globals__)
        module = sys.modules.get(get_module_name(function))
        for name, value in list(function.__globals__.items()):
            if is_lazy_import(value):  # Only the workers may have the module.
                self._global_reducers[id(value)] = _import_lazily, (name, get_import_target(value))
            elif isinstance(value, ContextVar) and module and module.__name__ != "__main__":
                # A decorator such as `np.errstate` must set the library's own variable.
                self._global_reducers[id(value)] = getattr, (module, name)
        return super().reducer_override(function)  # with its imports resolved


def _copy_without_annotations(function: FunctionType) -> FunctionType:
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    for name in "__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__", "__dict__":
        setattr(copy, name, getattr(function, name))
    return copy


def _import_lazily(name: str, target: str) -> Any:
    """Return a new proxy for the global `name`, which imports `target` when it is first used."""
    package, _, member = target.rpartition(".")
    if target.partition(".")[0] == name:
        statement = f"import {target}"
    else:
        statement = (
            f"from {package} import {member} as {name}" if package else f"import {target} as {name}"
        )
    exec(f"lazy {statement}", namespace := {"__name__": __name__})
    return namespace[name]
