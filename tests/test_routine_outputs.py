"""Every routine rejects an `out=` of the wrong_target shape before it computes anything."""

import numpy as np
import pytest
import zarr
from matrices import create_positive_definite, create_random_array

import lambdapack as lp
from lambdapack.runtime.recording import record_runs

A, TALL, B = (
    create_positive_definite(6, "complex64"),
    create_random_array((6, 4), "complex64"),
    create_random_array((6,), "float32"),
)
CASES = [
    ("cholesky", [A], {}),
    ("cho_solve", [(A, True), B], {}),
    ("solve_triangular", [A, TALL], {"lower": True}),
    ("matmul", [B, TALL], {}),
    ("gram", [TALL], {}),
    ("einsum", ["ij,ik->kj", TALL, A], {}),
    ("lu", [TALL], {}),
    ("lu", [TALL.T], {"p_indices": True}),
    ("lu", [TALL], {"permute_l": True}),
    ("lu_factor", [TALL], {}),
    ("lu_solve", [(A, np.arange(6)), B], {}),
    ("solve", [A, B], {}),
    ("inv", [A], {}),
    ("norm", [TALL], {"axis": 0, "keepdims": True}),
    *[("qr", [TALL, mode], {}) for mode in ("reduced", "complete", "r")],
    ("lstsq", [TALL, B], {}),
    ("eigvalsh", [A], {}),
    ("eigh", [A], {"k": 2}),
    ("svdvals", [TALL], {}),
    ("svd", [TALL], {"k": 2}),
    ("svd", [TALL.T], {"full_matrices": True}),
    ("polar", [TALL, "left"], {}),
    ("pinv", [TALL], {}),
]


@pytest.mark.parametrize(("name", "args", "keywords"), CASES)
def test_targets_are_checked_first(name, args, keywords):
    routine = getattr(lp.linalg, name)
    results = routine(*args, **keywords)
    results = results if isinstance(results, tuple) else (results,)
    results = results[:1] if name in ("lu_factor", "lstsq") else results
    targets = [zarr.zeros(x.shape, dtype=x.dtype) for x in results]
    for index, x in enumerate(results):
        wrong_target = zarr.zeros((*x.shape[:-1], 9), dtype=x.dtype)
        with record_runs() as runs, pytest.raises(ValueError, match="shape"):
            routine(*args, **keywords, out=[*targets[:index], wrong_target, *targets[index + 1 :]])
        assert not runs
    routine(*args, **keywords, out=targets)
    for target, x in zip(targets, results):
        assert np.array_equal(target[...], x)
