"""An input array as a program sees it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from lambdapack.kernels.tiles import is_on_gpu, is_tile
from lambdapack.storage.labels import Labels


@dataclass(slots=True)
class MatrixView:
    """An array with a cast and a transposition that are applied tile by tile."""

    array: Any
    dtype: np.dtype
    transposed: bool = False
    #: The axis labels of the caller's argument. Derived views have none.
    labels: Labels = ()

    @property
    def ndim(self) -> int:
        return int(self.array.ndim)

    @property
    def shape(self) -> tuple[int, int]:
        """A vector is one column."""
        shape = self.array.shape if self.array.ndim == 2 else (self.array.shape[0], 1)
        return shape[::-1] if self.transposed else shape

    @property
    def is_local(self) -> bool:
        """Whether it is a NumPy or CuPy array."""
        return type(self.array) is np.ndarray or is_tile(self.array)

    @property
    def on_gpu(self) -> bool:
        """Whether it is a CuPy array, or a Dask array of them."""
        array = self.array
        return type(array) is not np.ndarray and is_on_gpu(getattr(array, "_meta", array))

    @property
    def T(self) -> MatrixView:
        return MatrixView(self.array, self.dtype, not self.transposed)

    @property
    def matrix(self) -> Any:
        """The array with two axes and transposed, but not cast."""
        array = self.array[:, None] if self.array.ndim == 1 else self.array
        return array.T if self.transposed else array

    def astype(self, dtype: Any) -> MatrixView:
        return MatrixView(self.array, np.dtype(dtype), self.transposed)
