"""The axis labels of pandas and xarray arguments, which must agree where two axes are combined."""

from typing import Any

import numpy as np

from lambdapack.storage.inputs import is_instance

#: A `pandas.Index`, or None, for each axis. It is empty for an argument without labels.
Labels = tuple[Any, ...]


def get_labels(x: Any) -> Labels:
    if type(x) is np.ndarray:
        return ()
    if is_instance(x, "pandas", "DataFrame", "Series"):
        return tuple(x.axes)
    if is_instance(x, "xarray", "DataArray"):
        return tuple(x.indexes.get(dimension) for dimension in x.dims)
    return ()


def have_same_order(labels: Any, reference: Any) -> bool:
    """Return whether two axes of one length may be combined by position."""
    if labels is None or reference is None or labels.equals(reference):
        return True
    # pandas' default labels are positions, and say nothing about labels of another type.
    return any(
        _is_default_index(first) and second.dtype.kind not in "iuf"
        for first, second in ((labels, reference), (reference, labels))
    )


def find_permutation(labels: Any, reference: Any, description: str) -> np.ndarray:
    """Return the indices that reorder `labels` as `reference`. `description` names both axes."""
    if not (labels.is_unique and reference.is_unique):
        raise create_mismatch_error(description, "they have duplicates")
    permutation = labels.get_indexer(reference)
    if (is_missing := permutation < 0).any():
        label = reference[is_missing].tolist()[0]
        raise create_mismatch_error(description, f"only one has {label!r}")
    return permutation


def create_mismatch_error(description: str, cause: str) -> ValueError:
    return ValueError(
        f"the labels of {description} are not aligned: {cause}; reindex one argument, or pass "
        f".to_numpy() to combine them by position"
    )


def _is_default_index(labels: Any) -> bool:
    return is_instance(labels, "pandas", "RangeIndex") and (labels.start, labels.step) == (0, 1)
