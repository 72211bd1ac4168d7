"""Blocked linear algebra written as Python loops and run on Dask."""

import importlib
from typing import Any

# Each name is imported on first use, so that workers and `lambdapack --help` start quickly.
_PACKAGES = ("algorithms", "kernels", "linalg", "transforms")
_NAMES = {
    "errors": (
        "ClusterError",
        "DeviceError",
        "FormatError",
        "LambdapackError",
        "LimitError",
        "MemoryLimitError",
        "ProgramError",
        "RecipeError",
        "SSAError",
        "StoreError",
        "TilingError",
    ),
    "frontend": ("Pages", "Tiles", "pages", "zeros", "zeros_like"),
    "ir.arithmetic": ("ceil_log",),
    "kernels": ("kernel",),
    "programs": ("Program", "program"),
    "report.rates": ("Rates",),
    "report.tracing": ("trace",),
    "runtime.files": ("from_function", "open", "save"),
    "tuning": ("tune",),
}
_MODULE_OF = {name: module for module, names in _NAMES.items() for name in names}

__all__ = sorted([*_PACKAGES, *_MODULE_OF])


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'lambdapack' has no attribute {name!r}")
    module = importlib.import_module(f"lambdapack.{_MODULE_OF.get(name, name)}")
    globals()[name] = module if name in _PACKAGES else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
