"""A hash of a program and of all state that its kernels can read, which identifies a checkpoint.

An object is described by what pickle would store, except that user code is described by its
bytecode and an array in a file by its values. Whatever cannot be hashed is reported by name.
"""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import functools
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from lambdapack.analysis.fingerprint import (
    CLASS_METADATA,
    STABLE_PACKAGES,
    Describer,
    compute_fingerprint,
    get_library,
    import_for_hashing,
    list_kernel_parts,
)
from lambdapack.analysis.introspection import (
    get_module_name,
    get_qualified_name,
    is_importable,
    list_parameters,
    shadows_standard_module,
)
from lambdapack.analysis.lazy_imports import get_import_target, is_lazy_import
from lambdapack.analysis.released import get_stored_name
from lambdapack.analysis.value_digests import (
    find_stored_data,
    hash_array,
    hash_package_source,
    hash_path,
)
from lambdapack.frontend.definition import Definition, get_closure
from lambdapack.ir import ProgramIR
from lambdapack.kernels import Kernel

_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes)
_IGNORED_MEMBERS = (
    *CLASS_METADATA,
    *("__annotat", "__dataclass", "__orig_bases__", "__parameters__", "__type_params__"),
    *("__repr__", "__slotnames__"),
)
_KERNEL_FIELDS = {field.name for field in dataclasses.fields(Kernel)}
#: Builtins through which code can reach any global or module.
_DYNAMIC_LOOKUPS = {"eval", "exec", "globals", "__import__"}
#: Names through which code can reach any attribute of a module.
_DYNAMIC_ATTRIBUTES = {"getattr", "vars", "attrgetter", "methodcaller", "__dict__"}
#: If a kernel uses one of these names, the files that its strings and paths name are hashed.
_FILE_READERS = re.compile(
    r"load(txt|mat|_npz)?|(im|mm)?read(lines?)?|genfromtxt|from(file|_zarr)|memmap|File"
    r"|read_(text|bytes|csv|table|parquet|feather|excel|json|hdf|pickle)"
    r"|open_(array|group|memmap|zarr|dataset|dataarray)"
)
#: Objects from these modules pickle as references to data that is stored elsewhere.
_EXTERNAL_STATE_MODULES = (
    *("dask.", "distributed.", "fsspec.", "h5py.", "lambdapack.storage.", "multiprocessing."),
    *("xarray.backends.file_manager.", "zarr."),
)


class StateFingerprint(NamedTuple):
    digest: str
    #: A description of each dependency that `digest` does not cover.
    unhashable: list[str]


def compute_state_fingerprint(program: ProgramIR, scalars: Iterable[Any] = ()) -> StateFingerprint:
    """`scalars` are the call's arguments, which may name files that a kernel reads."""
    describer = _StateDescriber(scalars)
    return StateFingerprint(compute_fingerprint(program, describer), describer.unhashable)


def find_state_outside_fingerprint(program: ProgramIR, scalars: Iterable[Any] = ()) -> list[str]:
    """List the dependencies that the state fingerprint covers and `compute_fingerprint` omits."""
    partial, complete = Describer(), _StateDescriber(scalars)
    compute_fingerprint(program, partial)
    compute_fingerprint(program, complete)
    return complete.list_additions(partial)


class _StateDescriber(Describer):
    def __init__(self, scalars: Iterable[Any]) -> None:
        super().__init__()
        self.unhashable: list[str] = []
        self._additions: list[str] = []  # values that the base class omits
        self._path: list[str] = []  # from a definition to the current value, for messages
        self._strings = {value for value in scalars if isinstance(value, str)}
        self._code_names: set[str] = set()
        self._code_objects: list[CodeType] = []
        self._packages: set[str] = set()
        self._bound_methods = {"__call__", "__getitem__"}
        self._is_in_class = False
        # By id. Each entry keeps its object alive, so that the id is not reused.
        self._visited: dict[int, tuple[Any, Any]] = {}

    def list_additions(self, other: Describer) -> list[str]:
        definitions = [item for item in self._definitions if id(item) not in other._numbers]
        return [
            *(get_qualified_name(item) for item in definitions),
            *sorted(name for _, name in self._looked_up - other._looked_up),
            *self._additions,
        ]

    def describe_definitions(self) -> Iterator[Any]:
        yield from super().describe_definitions()
        # A parameter's name matters only if some code passes it by keyword.
        for code in self._code_objects:
            yield [name in self._strings and name for name in list_parameters(code)]
        yield [hash_package_source(package) for package in sorted(self._packages)]
        yield from self._describe_files()

    def _describe_files(self) -> Iterator[str]:
        readers = [
            (code, name)
            for code in self._code_objects
            for name in filter(_FILE_READERS.fullmatch, code.co_names)
        ]
        # The user's own functions and attributes may have the name of a reader.
        defined = self._strings | {code.co_name for code in self._code_objects}
        defined -= {code.co_name for code, _ in readers}
        paths = find_stored_data(self._strings) if readers else []
        for code, name in readers:
            if not paths and name not in defined and self._is_reachable(code):
                self.unhashable.append(
                    f"{code.co_qualname} -> the file that it reads with {name}()"
                )
        self._additions += paths
        return map(hash_path, paths)

    def _is_reachable(self, code: CodeType) -> bool:
        """Return False for a method that no other code names, such as a model's loader."""
        is_method = "." in code.co_qualname.rpartition("<locals>.")[2]
        names = (other.co_names for other in self._code_objects if other is not code)
        return not is_method or code.co_name in self._bound_methods.union(*names)

    def describe(self, value: Any, ancestors: tuple[int, ...] = ()) -> Any:
        if type(value) in _SCALAR_TYPES or isinstance(value, np.dtype):
            if type(value) is str:
                self._strings.add(value)
            return repr(value)
        if type(value) is tuple:
            return ["tuple", *map(self.describe, value)]
        if type(value) in (set, frozenset):
            return ["set", *map(self.describe, sorted(value, key=repr))]
        if id(value) in self._visited:
            return self._visited[id(value)][0]
        self._visited[id(value)] = ["reference", len(self._visited)], value
        try:
            description = self._describe_object(value)
        except Exception as error:  # `__reduce__` and file reads may raise anything.
            return self._report_unhashable(f"a {type(value).__qualname__} ({error})")
        if isinstance(value, np.ndarray):  # Two names for one array equal two copies of it.
            self._visited[id(value)] = description, value
        return description

    def _describe_object(self, value: Any) -> Any:
        if is_lazy_import(value):
            return self._describe_missing_module(get_import_target(value))
        if isinstance(value, FunctionType | type | ModuleType):
            return self._describe_reference(value)
        if type(value) is list:
            return ["list", *map(self.describe, value)]
        if type(value) is dict:
            items = ([self.describe(k), self._describe_named(k, v)] for k, v in value.items())
            return ["dict", *items]
        if isinstance(value, np.ndarray):
            return self._describe_array(value)
        if isinstance(value, os.PathLike):
            self._strings.add(os.fsdecode(value))
        if isinstance(value, Kernel):
            parts = list_kernel_parts(value)
            names = vars(value).keys() - _KERNEL_FIELDS
            return [self.describe(parts), self._describe_attributes(value, names)]
        if type(value) is functools.partial:  # `update_wrapper` may have added `__wrapped__`.
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            self._bound_methods.add(getattr(value, "__name__", ""))
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, Definition):
            return self.describe(value.function)
        if name := self._get_library_name(value):
            return name
        if self._get_library(type(value).__module__) and is_importable(type(value)):
            return self._describe_library_object(value)
        # `__getstate__` and `__reduce__` may omit attributes.
        return [
            self.describe((type(value), object.__getstate__(value))),
            self._describe_pickle(value),
        ]

    def _describe_library_object(self, value: Any) -> Any:
        if f"{type(value).__module__}.".startswith(_EXTERNAL_STATE_MODULES):
            if not hasattr(value, "__array__"):
                raise TypeError("its data is stored elsewhere")
            self._record_addition()
            attributes = dict(getattr(value, "attrs", {}))
            return [self.describe((value.shape, value.dtype, attributes)), hash_array(value)]
        if value is np.random.mtrand._rand:  # Each distribution in scipy.stats refers to it.
            return "global random state"
        if isinstance(value, contextlib._GeneratorContextManager):
            return self.describe((value.func, value.args, value.kwds))
        if hasattr(value, "__wrapped__"):
            # The other attributes of a JIT compiler or a cache change with each call.
            names = [name for name, part in vars(value).items() if _is_plain_data(part)]
            return [
                self.describe((type(value), value.__wrapped__)),
                self._describe_attributes(value, names),
            ]
        # A callable may pickle as the name of the user's function.
        return [
            self._describe_pickle(value),
            callable(value) and self.describe(getattr(value, "__dict__", None)),
        ]

    def _describe_pickle(self, value: Any) -> Any:
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if not isinstance(reduced, str):
            items = [list(iterator or ()) for iterator in reduced[3:5]]
            return self.describe((*reduced[:3], *items))
        if not callable(value):  # a singleton
            return reduced
        if not is_importable(value):
            raise TypeError("its code cannot be read")
        self._record_addition()
        return [reduced, hash_path(sys.modules[value.__module__].__file__ or "")]

    def _describe_array(self, array: np.ndarray) -> Any:
        parts: list[Any] = [array.shape, array.dtype]
        if type(array) not in (np.ndarray, np.memmap):  # A subclass may hold a mask or units.
            self._record_addition()
            parts += [type(array), getattr(array, "__dict__", None)]
        if array.dtype.hasobject:
            return self.describe((*parts, np.asarray(array).tolist()))
        return [self.describe(tuple(parts)), hash_array(np.asarray(array))]

    def _describe_attributes(self, owner: Any, names: Iterable[str]) -> Any:
        attributes = {name: getattr(owner, name) for name in sorted(names) if name[0] != "_"}
        if attributes:
            self._record_addition()
        return self.describe(attributes)

    def _describe_named(self, name: Any, value: Any) -> Any:
        self._path.append(str(name))
        try:
            return self.describe(value)
        finally:
            self._path.pop()

    def _describe_reference(self, item: Any) -> Any:
        if isinstance(item, ModuleType):
            library = self._get_library(item.__name__)
            return [library, item.__name__] if library else self._assign_number(item)
        if name := self._get_library_name(item):
            return name
        if isinstance(item, type) or not (library := self._get_library(get_module_name(item))):
            return self._assign_number(item)
        # A library's inner function, such as a decorator's wrapper, is described with its closure.
        code, state = item.__code__, get_closure(item)
        if code.co_qualname.startswith("singledispatch."):
            state = dict(item.registry)  # Its closure also holds a cache.
        if state and not self._is_in_class:
            self._record_addition(item.__qualname__)
        line = code.co_name == "<lambda>" and code.co_firstlineno
        return [library, get_stored_name(item) or code.co_qualname, line, self.describe(state)]

    def _get_library_name(self, item: Any) -> Any:
        """Return the name of a function or class that a library exports, or None."""
        if isinstance(item, np.ufunc):
            is_user_function = item.__name__.endswith("(vectorized)")
            return None if is_user_function else [item.__name__, item.types]
        if type(item).__name__ == "fortran":  # f2py's objects do not name their module.
            from scipy.linalg import blas, lapack

            name = item.__name__.split()[-1]
            return name if item is getattr(blas, name, getattr(lapack, name, None)) else None
        if not (callable(item) and is_importable(item)):
            return None
        # A wrapper has the `__module__` of the wrapped function, and the globals of the decorator.
        library = self._get_library(item.__module__)
        if not (library and self._get_library(get_module_name(item))):
            return None
        # Our own names may move to another module in a later release.
        return [library, library != "lambdapack" and item.__module__, get_qualified_name(item)]

    def _get_library(self, module: str) -> str | None:
        package, library = module.partition(".")[0], get_library(module)
        if shadows_standard_module(package):
            return None
        if library and package not in STABLE_PACKAGES:
            self._packages.add(package)  # It may be reinstalled with the same version number.
        return library

    def _describe_definition(self, item: Any) -> Any:
        self._path = [get_qualified_name(item)]
        self._is_in_class = isinstance(item, type)
        if isinstance(item, ModuleType):
            return "module"
        if isinstance(item, type):
            members = {k: v for k, v in vars(item).items() if not k.startswith(_IGNORED_MEMBERS)}
            return self.describe((type(item), item.__bases__, members))
        code = item.__code__
        positional = zip(
            reversed(code.co_varnames[: code.co_argcount]), (item.__defaults__ or ())[::-1]
        )
        state = dict(positional), item.__kwdefaults__ or {}, get_closure(item)
        return [
            self._describe_code(code, item.__globals__),
            [[self._describe_named(*entry) for entry in part.items()] for part in state],
            [name in (item.__kwdefaults__ or {}) for name in code.co_varnames],
            self.describe(vars(item)),
        ]

    def _describe_code(self, code: CodeType, namespace: dict[str, Any]) -> Any:
        self._code_objects.append(code)
        self._code_names.update(code.co_names)
        if "import_module" in code.co_names or {"sys", "modules"} <= set(code.co_names):
            self._report_unhashable("a module that is looked up by a computed name")
        # A class body reads globals with LOAD_NAME.
        is_class_body = not code.co_flags & inspect.CO_OPTIMIZED
        class_globals = [name for name in code.co_names if is_class_body and name in namespace]
        return [
            super()._describe_code(code, namespace),
            [code.co_kwonlyargcount, code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)],
            code.co_exceptiontable.hex(),
            [self._describe_global(name, namespace) for name in class_globals],
        ]

    def _list_members(self, module: ModuleType) -> list[str]:
        used = self._attributes | self._strings | {"__getattr__"}
        uses_all = bool(self._code_names & _DYNAMIC_ATTRIBUTES)
        return sorted(n for n in vars(module) if n in used or (uses_all and not n.startswith("__")))

    def _describe_member(self, module: ModuleType, name: str) -> Any:
        self._path, self._is_in_class = [module.__name__], False
        with contextlib.suppress(ImportError):
            getattr(module, name)  # This resolves a lazy import.
        return self._describe_named(name, vars(module)[name])

    def _describe_global(self, name: str, namespace: dict[str, Any]) -> Any:
        if name in namespace:
            return self._describe_named(name, namespace[name])
        if name in _DYNAMIC_LOOKUPS:
            return self._report_unhashable(f"the names that it looks up with {name}()")
        return self._describe_named(name, vars(builtins)[name]) if name in vars(builtins) else name

    def _describe_import(self, code: CodeType, name: str, *arguments: Any) -> Any:
        if not isinstance(module := import_for_hashing(name, *arguments), str):
            return self.describe(module)
        is_optional = {"ImportError", "ModuleNotFoundError"} & set(code.co_names)
        return name if is_optional else self._describe_missing_module(name)

    def _describe_missing_module(self, name: str) -> Any:
        if name.partition(".")[0] in STABLE_PACKAGES:
            return name
        return self._report_unhashable(f"{name}, which the client cannot import")

    def _record_addition(self, name: str | None = None) -> None:
        self._additions.append(name or " -> ".join(self._path) or "a kernel's attributes")

    def _report_unhashable(self, description: str) -> str:
        self.unhashable.append(" -> ".join([*self._path, description]))
        return "unhashable"


def _is_plain_data(value: Any) -> bool:
    if type(value) in (tuple, list, set, frozenset, dict):
        return all(map(_is_plain_data, value.items() if type(value) is dict else value))
    return type(value) in _SCALAR_TYPES or isinstance(value, np.ndarray | np.generic | np.dtype)
