"""A decorated function's source text, and the names that it captures."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from types import BuiltinMethodType, CodeType, MethodType
from typing import Any

import numpy as np

from lambdapack.errors import ProgramError
from lambdapack.ir import Span
from lambdapack.kernels.definition import get_signature

MISSING: Any = object()


class Definition:
    def __init__(self, function: Callable[..., Any], identity: str | None = None) -> None:
        if not inspect.isfunction(function) or function.__name__ == "<lambda>":
            raise ProgramError(f"a program is a function written with `def`, not {function!r}")
        self.function, self.identity = function, identity
        self.signature = get_signature(function)
        self.file = function.__code__.co_filename
        # Read now: the file may be edited before the program is first used.
        try:
            self._lines = inspect.findsource(function)[0]
        except OSError:  # `tree` reports it.
            self._lines = []

    @cached_property
    def tree(self) -> ast.FunctionDef:
        """The syntax tree, with the file's own line and column numbers."""
        first = self.function.__code__.co_firstlineno
        block = "".join(inspect.getblock(self._lines[first - 1 :]))
        if not block:
            raise ProgramError(
                f"cannot read the source of {self.function.__name__} from {self.file}: "
                "define programs in a file, a notebook cell or the REPL"
            )
        if block[0].isspace():
            node = ast.parse("\n" * (first - 2) + "if 1:\n" + block).body[0].body[0]  # type: ignore[attr-defined]
        else:
            node = ast.parse("\n" * (first - 1) + block).body[0]
        if not isinstance(node, ast.FunctionDef):
            raise self.get_span(node).make_error("a program is a plain function: write `def`")
        return node

    @cached_property
    def local_names(self) -> frozenset[str]:
        return frozenset(self.signature.parameters) | list_assigned_names(self.tree.body)

    def get_span(self, node: Any) -> Span:
        source = self._lines[node.lineno - 1].rstrip()
        # The parser counts columns in bytes.
        start, stop = (
            len(source.encode()[:column].decode(errors="ignore"))
            for column in (node.col_offset, node.end_col_offset)
        )
        stop = stop if node.end_lineno == node.lineno else len(source)
        return Span(self.file, node.lineno, source, start, stop)

    def look_up_name(self, path: tuple[str, ...]) -> Any:
        """Return the current value of a dotted name from an enclosing scope, or `MISSING`."""
        try:
            return self.evaluate(".".join(path))
        except (NameError, AttributeError):
            return MISSING

    def evaluate(self, names: str | CodeType) -> Any:
        """Evaluate an expression of dotted names in the function's enclosing scopes."""
        function, enclosing = self.function, {}
        if function.__closure__:
            unassigned = dict.fromkeys(function.__code__.co_freevars, MISSING)
            enclosing = unassigned | get_closure(function)
        return eval(names, function.__globals__, enclosing)


def get_inlined_form(routine: Any) -> Definition | None:
    """Return the program that replaces a call of an `lp.linalg` routine on a program's matrices."""
    return vars(routine).get("inlined_form") if inspect.isfunction(routine) else None


def get_closure(function: Any) -> dict[str, Any]:
    """Return the free variables of `function`, except those that are not assigned yet."""
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):
            closure[name] = cell.cell_contents
    return closure


def is_same_object(a: Any, b: Any) -> bool:
    """Return whether `a is b`, allowing for the objects that each look-up creates anew."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(is_same_object, a, b))
    if type(a) is np.ndarray:  # Two views of the same memory.
        return a.__array_interface__ == b.__array_interface__
    return isinstance(a, int | MethodType | BuiltinMethodType) and a == b


def list_assigned_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names that these nodes bind. A comprehension has its own scope."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif not isinstance(node, ast.comprehension):
            names |= list_assigned_names(ast.iter_child_nodes(node))
    return names
