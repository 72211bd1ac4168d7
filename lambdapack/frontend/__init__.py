"""Python source to IR."""

from lambdapack.frontend.definition import Definition
from lambdapack.frontend.language import AxisTiling, Pages, Tiles, pages, zeros, zeros_like

__all__ = [
    "AxisTiling",
    "Definition",
    "Pages",
    "Tiles",
    "pages",
    "zeros",
    "zeros_like",
]
