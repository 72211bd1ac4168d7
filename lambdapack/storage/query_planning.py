"""Converts Dask arrays at the public interface, if Dask's `array.query-planning` is enabled.

`dask.array.Array` is then an expression, which lacks much of the API and hides its graph. Inside
lambdapack, a Dask array is always the graph-based `dask.array.core.Array`.
"""

import sys
from typing import Any


def to_graph_array(x: Any) -> Any:
    """Convert an expression array. Anything else is returned unchanged."""
    if not (_is_enabled() and isinstance(x, sys.modules["dask.array"].Array)):
        return x
    from dask.array.core import Array

    from lambdapack.storage.graph_expression import GraphExpression

    if isinstance(x.expr, GraphExpression):  # Its source or finished chunks stay recognizable.
        return x.expr.get_array()
    x = x.optimize()
    return Array(dict(x.dask), x.name, x.chunks, meta=x._meta)


def to_user_array(x: Any) -> Any:
    """Convert a graph-based array to `dask.array.Array`. Anything else is returned unchanged."""
    if not (_is_enabled() and isinstance(x, sys.modules["dask.array.core"].Array)):
        return x
    import dask.array as da

    from lambdapack.storage.graph_expression import GraphExpression

    array_type: Any = da.Array
    return array_type(GraphExpression(x.dask, x.name, x.chunks, x._meta, _determ_token=x.name))


def _is_enabled() -> bool:
    return bool(getattr(sys.modules.get("dask.array"), "ARRAY_EXPR_ENABLED", False))
