"""Resolves Python 3.15's lazy imports, whose proxies can be neither hashed nor pickled."""

import dis
import sys
import types
from contextlib import suppress
from typing import Any


def is_lazy_import(value: Any) -> bool:
    return sys.version_info >= (3, 15) and type(value) is types.LazyImportType


def get_import_target(proxy: Any) -> str:
    """Return the dotted name that a lazy import refers to, which only its repr exposes."""
    return repr(proxy).split("'")[1]


def resolve_lazy_imports(code: types.CodeType, namespace: dict[str, Any]) -> None:
    """Load each global and submodule that `code` names. A failing import stays lazy."""
    if sys.version_info < (3, 15):
        return
    value = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "EXTENDED_ARG":
            continue
        owner, value, name = value, None, instruction.argval
        with suppress(ImportError):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in namespace:
                value = eval(name, namespace)
            elif instruction.opname == "LOAD_ATTR" and isinstance(owner, types.ModuleType):
                value = getattr(owner, name, None)
            elif isinstance(name, types.CodeType):
                resolve_lazy_imports(name, namespace)
