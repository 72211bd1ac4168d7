"""`lambdapack run`."""

import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import click
import dask
import numpy as np
from scipy.linalg import norm

import lambdapack as lp
from lambdapack.cli.cluster import ClusterOptions
from lambdapack.cli.examples import RoutineExample
from lambdapack.cli.targets import find_target
from lambdapack.config import get_setting
from lambdapack.report.formatting import format_machine, format_shape
from lambdapack.runtime import query_execution_context
from lambdapack.storage import gather_array

#: Results with at most this many elements are printed in full.
MAX_PRINTED_ELEMENTS = 100
#: Arguments that select an algorithm, and do not change the result.
_ALGORITHM_OPTIONS = ("assume_a", "refine")
_CALL_OPTIONS = ("tile", "recipe", "device", "checkpoint", "overwrite")


def run_target(
    name: str,
    settings: dict[str, Any],
    out: tuple[str, ...],
    trace: Path | None,
    scratch: str | None,
    **options: Any,
) -> None:
    cluster, target = ClusterOptions.pop_from(options), find_target(name)
    keywords = {key: value for key in _CALL_OPTIONS if (value := options.pop(key)) is not None}
    inputs, example = target.open_inputs(**options), target.example
    if is_random := bool(options["random"]):
        settings = example.settings | settings
    with (
        dask.config.set({"lambdapack.scratch": get_setting("scratch", scratch)}),
        cluster.activate(
            inputs, target.estimate_bytes(inputs, settings), persist=is_random
        ) as inputs,
    ):
        call = target.bind_arguments(inputs, settings)
        with ExitStack() as stack:
            if trace:  # A run that fails saves its trace too.
                stack.callback(stack.enter_context(lp.trace()).save, trace)
            start = time.perf_counter()
            result = call(out=out or None, **keywords)
            seconds = time.perf_counter() - start
        _print_field(target.name, ", ".join(map(_describe_array, inputs)))
        _print_field(
            "time", f"{seconds:.3f} s on {format_machine(query_execution_context().machine)}"
        )
        _report_quality(example, settings, inputs, result, seconds)
        _report_results(result, out)


def _report_quality(
    example: RoutineExample,
    settings: dict[str, Any],
    inputs: list[Any],
    result: Any,
    seconds: float,
) -> None:
    """Print the rate and the residual, if the routine ran with its example's settings."""
    dtypes = (x.dtype if x.dtype.kind in "fc" else float for x in inputs)
    dtype = np.result_type(np.float32, *dtypes)
    if example.flops and settings == example.settings:
        flops = example.flops(*(x.shape for x in inputs)) * (4 if dtype.kind == "c" else 1)
        _print_field("rate", f"{flops / seconds / 1e9:.1f} GFLOP/s")
    form = {key: value for key, value in settings.items() if key not in _ALGORITHM_OPTIONS}
    is_matrix = bool(inputs) and inputs[0].ndim == 2 and all(x.size for x in inputs)
    if example.compare and form == example.settings and is_matrix:
        with suppress(lp.StoreError):  # --out has replaced an input.
            residual = _compute_residual(example, inputs, result)
            _print_field("residual", f"{residual:.1e} (relative, in {dtype})")


def _compute_residual(example: RoutineExample, inputs: list[Any], result: Any) -> float:
    assert example.compare
    if isinstance(inputs[0], np.ndarray):
        result = (
            tuple(map(gather_array, result)) if isinstance(result, tuple) else gather_array(result)
        )
    actual, expected = dask.compute(*example.compare(result, *inputs))
    error, scale = (norm(vector, check_finite=False) for vector in (actual - expected, expected))
    if example.is_solve:
        # A solve's rounding errors scale with ‖a‖‖x‖, which may be far larger than ‖b‖.
        a, x, *b = dask.compute(*(abs(array).max() for array in (inputs[0], result, *inputs[1:])))
        scale *= max(1.0, float(a * x / (b[0] or 1 if b else 1)))
    return float(error / (scale or 1))


def _report_results(result: Any, saved: tuple[str, ...]) -> None:
    for part in result if isinstance(result, tuple) else [result]:
        shape = getattr(part, "shape", ())
        if not shape or part.size <= MAX_PRINTED_ELEMENTS:
            _print_field("result", str(gather_array(part)).replace("\n", "\n" + " " * 10))
        else:
            _print_field("result", _describe_array(part))
    if saved:
        _print_field("saved", ", ".join(saved))


def _describe_array(array: Any) -> str:
    return f"{format_shape(array.shape)} {array.dtype}"


def _print_field(label: str, text: str) -> None:
    click.echo(f"{label:9} {text}")
