"""`out=`: checked before a computation, and written after it."""

from collections.abc import Callable, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

from lambdapack.runtime.options import CallOptions
from lambdapack.runtime.results import detach_from_inputs
from lambdapack.storage import check_target
from lambdapack.storage.locations import is_location, parse_location
from lambdapack.storage.outputs import resolve_target, save_arrays


def check_outputs(options: CallOptions, count: int) -> None:
    """Refuse an `out=` that is unusable for `count` returned arrays."""
    if options.out is None:
        return
    targets = [target for target in _list_targets(options, count) if target is not None]
    if len({resolve_target(target) or id(target) for target in targets}) < len(targets):
        raise ValueError(f"out= names the same target twice: {options.out!r}")
    for target in targets:
        if options.checkpoint is not None and is_location(target):
            path = getattr(parse_location(target), "path", None)
            if path and Path(options.checkpoint).resolve().is_relative_to(path):
                raise ValueError(f"checkpoint={options.checkpoint} must be outside out={target}")
        check_target(target, overwrite=options.overwrite)


def check_output_shapes(
    options: CallOptions, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[Any] | None = None
) -> None:
    """Refuse a target that cannot hold its array, once that array's shape is known."""
    if options.out is None:
        return
    for target, shape, dtype in zip(
        _list_targets(options, len(shapes)), shapes, dtypes or repeat(None)
    ):
        if target is not None:
            check_target(target, overwrite=options.overwrite, shape=shape, dtype=dtype)


def saves_all_arrays(options: CallOptions) -> bool:
    """Return whether every array has a target, so that none needs to be gathered."""
    targets = options.out if isinstance(options.out, tuple | list) else [options.out]
    return all(target is not None for target in targets)


def write_outputs(
    options: CallOptions, arrays: list[Any], convert: Callable[[Any], Any] = lambda array: array
) -> list[Any]:
    """Return a Dask array of each array's target, or `convert(array)` where it has no target."""
    if options.out is None:
        return list(map(convert, arrays))
    targets = _list_targets(options, len(arrays))
    pairs = [(array, target) for array, target in zip(arrays, targets) if target is not None]
    unsaved = [convert(array) for array, target in zip(arrays, targets) if target is None]
    # A target that holds data may be an input, from which Dask would recompute the other results.
    if unsaved and any(check_target(target, overwrite=options.overwrite) for _, target in pairs):
        unsaved = list(map(detach_from_inputs, unsaved))
    saved = save_arrays(pairs, overwrite=options.overwrite)
    return [(unsaved if target is None else saved).pop(0) for target in targets]


def _list_targets(options: CallOptions, count: int) -> list[Any]:
    targets = list(options.out) if isinstance(options.out, tuple | list) else [options.out]
    if not count:
        raise ValueError(f"this call returns no array, but has out={options.out!r}")
    if len(targets) != count:
        raise ValueError(
            f"out= needs a target, or None, for each of {count} arrays, but has {len(targets)}"
        )
    return targets
