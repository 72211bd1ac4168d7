"""A SciPy sparse matrix whose tiles are made dense by the tasks that read them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lambdapack.storage.inputs import is_instance
from lambdapack.storage.lazy import compress_sparse_matrix, create_lazy_array
from lambdapack.storage.source import ArraySource, Region, get_region_shape


@dataclass(frozen=True, eq=False)
class SparseSource(ArraySource):
    matrix: Any

    @property
    def is_read_by_tasks(self) -> bool:
        return True

    def crop(self, region: Region) -> tuple[ArraySource, Region]:
        shape = get_region_shape(region)
        cropped = SparseSource(shape, self.dtype, self.matrix[region])
        return cropped, (slice(0, shape[0]), slice(0, shape[1]))

    def _read(self, rows: slice, cols: slice) -> np.ndarray:
        return self.matrix[rows, cols].toarray()


def wrap_sparse_matrix(x: Any) -> Any:
    """Return a lazy array if `x` is a SciPy sparse matrix, and otherwise `x`."""
    if type(x) is np.ndarray or not is_instance(x, "scipy.sparse", "sparray", "spmatrix"):
        return x
    if x.ndim != 2:
        return x
    return create_lazy_array(SparseSource(x.shape, x.dtype, compress_sparse_matrix(x)))
