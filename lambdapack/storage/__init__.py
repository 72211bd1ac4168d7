"""Blockwise reading and writing of files, stores and other libraries' arrays."""

from lambdapack.storage.inputs import open, to_numeric_array
from lambdapack.storage.lazy import create_lazy_array, from_function, gather_array, get_source
from lambdapack.storage.outputs import check_target, save
from lambdapack.storage.source import ArraySource

__all__ = [
    "ArraySource",
    "check_target",
    "create_lazy_array",
    "from_function",
    "gather_array",
    "get_source",
    "open",
    "save",
    "to_numeric_array",
]
