"""Division by R uses the inverse only where the residual is as small as a solve's."""

import numpy as np
import pytest
import scipy.linalg
from matrices import DTYPES, create_random_array, create_with_condition

from lambdapack.kernels import blas
from lambdapack.kernels.division import divide_by_r, make_divider

SHAPE = (600, 24)


def compute_r(a):
    return scipy.linalg.qr(a, mode="economic")[1]


def compute_residual_in_epsilons(a):
    """Return the largest relative column residual, in multiples of machine epsilon."""
    r = compute_r(a)
    wide = divide_by_r.function(a.copy(), r).astype(complex)
    errors = np.linalg.norm(wide @ r - a, axis=0) / np.linalg.norm(a.astype(complex), axis=0)
    return errors.max() / np.finfo(a.dtype).eps


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("condition", [1, 10, 100, 1e4, 1e6])
@pytest.mark.parametrize("spread", [1, 1e12])
def test_every_column_has_a_small_residual(dtype, condition, spread):
    scales = np.geomspace(spread, 1 / spread, SHAPE[1])
    a = (create_with_condition(SHAPE, condition, dtype) * scales).astype(dtype)
    assert compute_residual_in_epsilons(a) < 4


def test_the_inverse_is_used_only_for_many_rows_and_low_error_growth():
    low_growth = compute_r((create_random_array(SHAPE) + 3) * np.geomspace(1e-50, 1e50, SHAPE[1]))
    kahan = np.eye(24) - np.triu(np.ones((24, 24)), 1)
    assert make_divider(low_growth, 600).func is blas.trmm
    assert make_divider(low_growth, 50).func is blas.trsm
    assert make_divider(kahan, 600).func is blas.trsm
    assert make_divider(low_growth * 1e-170, 600).func is blas.trsm
