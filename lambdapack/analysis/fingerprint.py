"""A hash of a program and its kernels' code, which does not depend on names.

It is the stored key of tuning records and of format 1 checkpoints, so its values must not change.
It omits some state that a kernel can read, which `state_fingerprint.py` covers.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import json
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from lambdapack.analysis.introspection import get_module_name, list_parameters
from lambdapack.analysis.lazy_imports import resolve_lazy_imports
from lambdapack.analysis.released import get_format_1_hash, get_stored_name
from lambdapack.ir import Access, Expr, Guard, Loop, Matrix, ProgramIR, Statement
from lambdapack.kernels import Kernel

#: Packages whose functions are identified by name, since their behaviour is stable across releases.
STABLE_PACKAGES = {"lambdapack", "numpy", "scipy", "cupy", "dask", "distributed"}
STABLE_PACKAGES |= sys.stdlib_module_names
_SITE_PACKAGES = sysconfig.get_path("purelib")
#: Class attributes that the interpreter adds.
CLASS_METADATA = (
    "__dict__",
    "__doc__",
    "__module__",
    "__weakref__",
    "__firstlineno__",
    "_abc_impl",
)


def get_program_key(program: ProgramIR) -> str:
    """Return the key of `program` in tuning records and in format 1 checkpoints."""
    if program.identity is None:
        return compute_fingerprint(program)
    return get_format_1_hash(program.identity) or program.identity


def compute_fingerprint(program: ProgramIR, describer: Describer | None = None) -> str:
    describer = describer or Describer()
    description = [
        [parameter.type and parameter.type.__name__ for parameter in program.parameters],
        [[m.kind, [a.count.code for a in m.axes], m.dtype.code] for m in program.matrices],
        [[symbol.code, describer.describe(value)] for symbol, value in program.constants],
        [requirement.condition.code for requirement in program.requirements],
        [[describer.describe(s.kernel), _describe_node(s)] for s in program.statements],
        _describe_node(program.results),
        program.returns_tuple,
        list(describer.describe_definitions()),
    ]
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()


def _describe_node(node: Any) -> Any:
    match node:
        case Statement(kernel, arguments, targets, scope):
            described = [
                [a.by_keyword and _get_keyword_index(kernel, a.parameter), _describe_node(a.value)]
                for a in arguments
            ]
            return [described, node.unpacks, _describe_node(targets), _describe_node(scope)]
        case tuple():
            return [_describe_node(item) for item in node]
        case Access(matrix, index, _, slice_loop):
            return [matrix.number, _describe_node(index), _describe_node(slice_loop)]
        case Loop():
            return node.header
        case Guard(Expr() as expr) | (Expr() as expr):
            return expr.code
        case Matrix(number):
            return number


def list_kernel_parts(kernel: Kernel) -> tuple[Any, ...]:
    """Return the fields of `kernel` that determine its results."""
    overwrites = [_get_keyword_index(kernel, name) for name in kernel.overwrites]
    return kernel.function, kernel.gpu_function, overwrites, kernel.computes


def _get_keyword_index(kernel: Kernel, parameter: str) -> int | str:
    """Return the parameter's index, which a rename preserves, or its name if it has no index."""
    code = getattr(kernel.function, "__code__", None)
    names = list_parameters(code) if code else ()
    return names.index(parameter) if parameter in names else parameter


class Describer:
    """Describes as JSON what kernels refer to. User definitions are numbered in visiting order."""

    def __init__(self) -> None:
        self._definitions: list[Any] = []
        self._numbers: dict[int, int] = {}  # by id
        self._attributes: set[str] = set()  # the names that any visited code may look up
        self._looked_up: set[tuple[int, str]] = set()  # (id of a module, attribute name)

    def describe(self, value: Any, ancestors: tuple[int, ...] = ()) -> Any:
        """`ancestors` are the ids of the containers that hold `value`."""
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value)
        if id(value) in ancestors:
            return "itself"
        if isinstance(value, FunctionType | type | ModuleType):
            return self._describe_reference(value)
        parts = [self.describe(part, (*ancestors, id(value))) for part in _list_parts(value)]
        return sorted(map(json.dumps, parts)) if isinstance(value, set | frozenset) else parts

    def describe_definitions(self) -> Iterator[Any]:
        """Describe each numbered definition, and each module attribute that some code names."""
        described, previous_count = 0, -1
        while previous_count < len(self._looked_up):
            previous_count = len(self._looked_up)
            while described < len(self._definitions):
                yield self._describe_definition(self._definitions[described])
                described += 1
            for number, module in enumerate(self._definitions):
                for name in self._list_members(module) if isinstance(module, ModuleType) else ():
                    if (id(module), name) not in self._looked_up:
                        self._looked_up.add((id(module), name))
                        yield number, name, self._describe_member(module, name)

    def _list_members(self, module: ModuleType) -> list[str]:
        return sorted(self._attributes.intersection(vars(module)))

    def _describe_member(self, module: ModuleType, name: str) -> Any:
        return self.describe(getattr(module, name))

    def _describe_global(self, name: str, namespace: dict[str, Any]) -> Any:
        # A name that the module lacks is a builtin.
        return self.describe(namespace.get(name, name))

    def _describe_import(self, code: CodeType, name: str, *arguments: Any) -> Any:
        return self.describe(import_for_hashing(name, *arguments))

    def _describe_reference(self, item: Any) -> Any:
        is_module = isinstance(item, ModuleType)
        if library := get_library(item.__name__ if is_module else get_module_name(item)):
            return [
                library,
                item.__name__ if is_module else get_stored_name(item) or item.__qualname__,
            ]
        return self._assign_number(item)

    def _assign_number(self, item: Any) -> int:
        if id(item) not in self._numbers:
            self._numbers[id(item)] = len(self._definitions)
            self._definitions.append(item)
        return self._numbers[id(item)]

    def _describe_definition(self, item: Any) -> Any:
        if isinstance(item, type):
            # A dataclass's metadata is redundant with its generated methods.
            members = {
                name: member
                for name, member in vars(item).items()
                if name not in CLASS_METADATA
                and not name.startswith(("__dataclass", "__slotnames"))
            }
            return self.describe((item.__bases__, members))
        if isinstance(item, ModuleType):
            return "module"
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        state = (item.__defaults__, [*(item.__kwdefaults__ or {}).values()], cells, vars(item))
        return [self._describe_code(item.__code__, item.__globals__), self.describe(state)]

    def _describe_code(self, code: CodeType, namespace: dict[str, Any]) -> Any:
        """Describe locals by index and globals by value, so that a rename has no effect."""
        resolve_lazy_imports(code, namespace)
        instructions: list[Any] = [code.co_argcount]
        constants: list[Any] = []
        for instruction in dis.get_instructions(code):
            operand: Any = instruction.arg
            name, has_constant = instruction.argval, instruction.opcode in dis.hasconst
            if instruction.opname == "LOAD_GLOBAL":
                operand = self._describe_global(name, namespace)
            elif instruction.opname == "IMPORT_NAME":
                operand = self._describe_import(code, name, namespace, *constants[-2:])
            elif instruction.opcode in dis.hasname:
                self._attributes.add(operand := name)
            elif has_constant or instruction.opname == "LOAD_SMALL_INT":
                constants.append(constant := code.co_consts[operand] if has_constant else operand)
                self._attributes.update([constant] if isinstance(constant, str) else [])
                if isinstance(constant, CodeType):
                    operand = self._describe_code(constant, namespace)
                else:
                    operand = self.describe(constant)
            elif instruction.opname == "LOAD_COMMON_CONSTANT":  # `import a` loads None this way.
                constants.append(None)
            instructions.append([instruction.opname, operand])
        return instructions


def _list_parts(value: Any) -> list[Any]:
    """Return the values that determine the behaviour of `value`."""
    if not get_library(type(value).__module__) or isinstance(value, SimpleNamespace):
        return [type(value), getattr(value, "__dict__", None), tokenize(value)]
    match value:
        case Kernel():
            return list(list_kernel_parts(value))
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case property():
            return [value.fget]
        case functools.cached_property():
            return [value.func]
        case list() | tuple() | set() | frozenset():
            return list(value)
        case dict():
            return list(value.items())
        case np.dtype():
            return [repr(value)]
    # Static and class methods, and cached functions, are described by the wrapped function.
    return [value.__wrapped__ if hasattr(value, "__wrapped__") else tokenize(value)]


def import_for_hashing(name: str, namespace: dict[str, Any], level: int, members: Any) -> Any:
    """Return the module that a function imports, or `name` if it is stable or not installed."""
    if not level and name.partition(".")[0] in STABLE_PACKAGES:
        return name
    try:
        return __import__(name, namespace, None, members, level)
    except ImportError:  # It may be installed on the workers only.
        return name


def get_library(module: str) -> str | None:
    """Return the name and version of the package that holds `module`, or None for user code."""
    package = module.partition(".")[0]
    if package in STABLE_PACKAGES:
        return package
    loaded = sys.modules.get(package)
    if (getattr(loaded, "__file__", None) or "").startswith(_SITE_PACKAGES):
        return f"{package} {version}" if (version := getattr(loaded, "__version__", None)) else None
    return None
