"""Inspects live functions, classes and modules."""

import os
import sys
from operator import attrgetter
from types import CodeType
from typing import Any

_IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def get_qualified_name(item: Any) -> str:
    return getattr(item, "__qualname__", None) or item.__name__


def get_module_name(item: Any) -> str:
    """Return the defining module's name. A decorator may have overwritten `__module__`."""
    return getattr(item, "__globals__", {}).get("__name__") or item.__module__ or ""


def list_parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def is_importable(item: Any) -> bool:
    """Return whether `item` is the object that its module and name refer to, or a compiled type."""
    if isinstance(item, type) and item.__flags__ & _IMMUTABLE_TYPE_FLAG:
        return True
    try:
        return attrgetter(get_qualified_name(item))(sys.modules[item.__module__]) is item
    except (AttributeError, KeyError):
        return False


def shadows_standard_module(package: str) -> bool:
    """Return whether a user's file is imported under the name of a standard library module."""
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_standard_file = file.startswith(os.path.dirname(os.__file__))
    return package in sys.stdlib_module_names and file.endswith(".py") and not is_standard_file
