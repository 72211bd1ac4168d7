"""`einsum` agrees with NumPy's on every form that it accepts."""

import itertools

import dask.array as da
import numpy as np
import pytest

import lambdapack as lp

SIZES = {"i": 5, "j": 4, "k": 3, "l": 2}
FIRST_SUBSCRIPTS = ["i", "ii", "ij"]
SECOND_SUBSCRIPTS = [None, "i", "j", "k", "ii", "ij", "ji", "jk", "ki", "kk", "kl"]


def create_operand(letters, dtype=complex, sizes=SIZES):
    real, imaginary = np.random.default_rng(len(letters)).standard_normal(
        (2, *(sizes[letter] for letter in letters))
    )
    return (real + 1j * imaginary if dtype is complex else real).astype(dtype)


def assert_matches_numpy(subscripts, *operands, **options):
    expected = np.einsum(subscripts, *map(np.asarray, operands))
    result = lp.linalg.einsum(subscripts, *operands, **options)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), subscripts
    tolerance = 300 * np.finfo(expected.dtype).eps
    np.testing.assert_allclose(result, expected, 0, tolerance, err_msg=subscripts)
    return result


@pytest.mark.parametrize("second", SECOND_SUBSCRIPTS)
@pytest.mark.parametrize("first", FIRST_SUBSCRIPTS)
def test_every_result_of_every_pair(first, second):
    inputs = [letters for letters in (first, second) if letters]
    letters = sorted(set("".join(inputs)))
    for output in (o for size in range(3) for o in itertools.permutations(letters, size)):
        assert_matches_numpy(
            f"{','.join(inputs)}->{''.join(output)}", *map(create_operand, inputs), tile=2
        )


@pytest.mark.parametrize("subscripts", ["ij,jk", "ji", "ii", "i,i", "i , j", "ij,j"])
def test_implicit_results_and_empty_axes(subscripts):
    inputs = subscripts.replace(" ", "").split(",")
    assert_matches_numpy(subscripts, *(create_operand(letters, np.float32) for letters in inputs))
    for empty in "ij":
        assert_matches_numpy(
            subscripts, *(create_operand(x, float, SIZES | {empty: 0}) for x in inputs)
        )


def test_dask_arrays_give_a_dask_array(scheduler):
    x = da.from_array(create_operand("ij", float), chunks=3)
    for subscripts in "ki,kj->ij", "ij,ij->j", "ij,ij->":
        assert isinstance(assert_matches_numpy(subscripts, x, x, tile=2), da.Array)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "message"),
    [
        ("ij,jk,kl", [(2, 2)] * 3, "one or two operands"),
        ("...i", [(2, 2)], "one or two operands"),
        ("ij,kl", [(2, 2)] * 2, "has 4 axes"),
        ("ij->k", [(2, 2)], "must be distinct input letters"),
        ("ij,j", [(2, 2)], "names 2 operands"),
        ("ij", [(2,)], "does not fit"),
        ("ij,jk", [(2, 3), (2, 3)], "index j has both the sizes 3 and 2"),
    ],
)
def test_errors_name_the_cause(subscripts, shapes, message):
    with pytest.raises(ValueError, match=message):
        lp.linalg.einsum(subscripts, *map(np.ones, shapes))
