"""An array expression for a task graph. Import it only if query planning is enabled."""

from typing import Any, ClassVar

from dask.array._array_expr._io import IO
from dask.array.core import Array


class GraphExpression(IO):
    """Unlike Dask's `FromGraph`, it neither hashes the graph nor renames its keys."""

    _parameters: ClassVar[list[str]] = ["graph", "key_name", "chunks", "meta"]

    @property
    def _name(self) -> str:
        return self.operand("key_name")

    @property
    def _meta(self) -> Any:
        return self.operand("meta")

    def _layer(self) -> dict:
        return dict(self.operand("graph"))

    def get_array(self) -> Array:
        return Array(self.operand("graph"), self._name, self.chunks, meta=self._meta)
