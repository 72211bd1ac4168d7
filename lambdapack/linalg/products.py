"""Matrix products."""

from typing import Any

import numpy as np

from lambdapack import algorithms
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.precision import to_result_type, widen_for_long_sum
from lambdapack.plan.planner import has_efficient_chunks
from lambdapack.plan.rules import choose_slab_tile
from lambdapack.runtime import MatrixView, describe_input


def matmul(a: Any, b: Any, /, **options: Any) -> Any:
    """Return a @ b, for matrices and vectors."""
    context = RoutineContext(options, a=a, b=b)
    a, b = context.inputs
    if a.array.shape[-1] != b.shape[0]:
        raise ValueError(f"cannot multiply a and b of shapes {a.array.shape} and {b.array.shape}")
    context.align_labels("ij"[-a.ndim :], "jk")
    context.prepare_inputs(shape := a.array.shape[:-1] + b.array.shape[1:])
    a, b = widen_for_long_sum(context, b.shape[0], is_vector=len(shape) < 2 or 1 in shape)
    product = to_result_type(context, run_product(context, a.T if a.ndim == 1 else a, b))
    return context.finalize_results(product[0] if a.ndim == 1 else product)


def gram(x: Any, /, **options: Any) -> Any:
    """Return xᴴ x, which is exactly Hermitian."""
    context = RoutineContext(options, x=x)
    rows, cols = context.require_matrix().shape
    context.prepare_inputs((cols, cols))
    (x,) = widen_for_long_sum(context, rows, is_vector=cols == 1)
    return context.finalize_results(to_result_type(context, run_gram(context, x)))


def run_product(context: RoutineContext, a: MatrixView, b: MatrixView) -> Any:
    """Compute a b as the last step. If one operand is a few vectors, the other keeps its chunks."""
    a, b = _unwrap_transpose(a), _unwrap_transpose(b)
    # The planner keeps the chunks of a program's first input only.
    is_thin = not (b.is_local or context.options.tile) and a.shape[0] < min(256, b.shape[1])
    if is_thin and has_efficient_chunks(describe_input(b), context.machine):
        result = context.run_program(algorithms.matmul, b.T, a.T, is_last=True)
        product = result[None] if result.ndim == 1 else result.T
        return product[:, 0] if b.ndim == 1 and not b.transposed else product
    return context.run_program(algorithms.matmul, a, b, is_last=True)


def run_gram(context: RoutineContext, x: MatrixView) -> Any:
    """Compute xᴴ x as the last step. For a tall and narrow x that is a thin product."""
    is_thin = x.shape[1] <= 512 and x.shape[0] >= 16 * x.shape[1] and not x.on_gpu
    tile = context.options.tile
    if is_thin and context.local_byte_limit:  # The options do not specify how to run.
        tile = choose_slab_tile(describe_input(x), context.machine)
    return context.run_program(algorithms.gram, x, tile=tile, is_last=True)


def _unwrap_transpose(a: MatrixView) -> MatrixView:
    """For a lazy `x.T`, return a transposed view of x, whose chunks tasks can read directly."""
    if a.is_local:
        return a
    graph, name = a.array.dask, a.array.name
    layer: Any = graph.layers.get(name)
    task: Any = getattr(layer, "task", None)
    if getattr(task, "func", None) is not np.transpose or task.kwargs != {"axes": (1, 0)}:
        return a
    name, axes = layer.indices[0]
    if axes != layer.output_indices[::-1]:  # Each chunk is transposed, but the grid is not.
        return a
    x = type(a.array)(graph.cull_layers([name]), name, a.array.chunks[::-1], meta=a.array._meta)
    return MatrixView(x, a.dtype, not a.transposed)
