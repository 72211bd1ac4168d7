"""The dtypes, memory ownership and signed zeros of results."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from matrices import create_random_array

import lambdapack as lp

mask = lp.kernel(lambda a: a > 0)
double = lp.kernel(lambda a: a + a)
fill = lp.kernel(lambda a, value: np.full_like(a, value))


@lp.program
def apply_mask(A: lp.Tiles):
    B = lp.zeros_like(A)
    A[0, 0] = mask(A[0, 0])
    B[0, 0] = double(A[0, 0])
    return A, B


@lp.program
def fill_first_tile(A: lp.Tiles, value: float) -> lp.Tiles:
    A[0, 0] = fill(A[0, 0], value)
    return A


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("to_array", [np.asarray, da.from_array])
@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_narrow_tile_keeps_its_dtype_until_it_is_returned(
    scheduler, tmp_path, tile, to_array, has_checkpoint
):
    a = create_random_array((4, 4))
    results = apply_mask(to_array(a), tile=tile, checkpoint=tmp_path if has_checkpoint else None)
    for result, expected in zip(dask.compute(*results), apply_mask.sequential(a, tile=tile)):
        assert result.dtype == a.dtype
        np.testing.assert_array_equal(result, expected)


def test_a_dask_result_shares_no_memory_with_the_callers_array():
    @lp.program
    def return_second(A: lp.Tiles, B: lp.Tiles) -> lp.Tiles:
        return B

    b = np.ones((4, 4))
    result = return_second(da.ones((4, 4)), b, tile=2)
    b[:] = 7
    assert (result.compute() == 1).all()


def test_a_stored_result_can_be_pickled(tmp_path, monkeypatch):
    monkeypatch.setattr("lambdapack.runtime.results.SMALL_RESULT_BYTES", 0)
    stored = fill_first_tile(da.ones((4, 4)), 1.0, tile=2, checkpoint=tmp_path)
    assert fill_first_tile(pickle.loads(pickle.dumps(stored)), 2.0, tile=2).sum().compute() == 20


def test_a_clusters_chunks_are_refused_on_threads(client):
    persisted = da.ones((4, 4), chunks=2).persist()
    with (
        dask.config.set(scheduler="threads"),
        pytest.raises(ValueError, match="held by a cluster"),
    ):
        fill_first_tile(persisted, 1.0)


@pytest.mark.parametrize(
    ("input_shape", "target", "dtype", "error"),
    [
        ((4, 3), (3, 4), "f8", ValueError),
        ((4,), (4, 1), "f8", ValueError),
        ((4,), (4,), "f4", TypeError),
    ],
)
def test_an_unsuitable_open_target_is_refused_before_any_kernel(input_shape, target, dtype, error):
    calls = []
    record_call = lp.kernel(lambda a: calls.append(a) or a)

    @lp.program
    def program(A: lp.Tiles):
        A[0, 0] = record_call(A[0, 0])
        return A

    with pytest.raises(error, match="target"):
        program(np.ones(input_shape), out=zarr.zeros(target, dtype=dtype))
    assert not calls
    assert (
        program(np.ones(input_shape), out=zarr.zeros(input_shape, dtype="f8")).compute() == 1
    ).all()


def test_the_sign_of_a_zero_argument_is_preserved():
    signs = [np.signbit(fill_first_tile(np.ones((1, 1)), zero)[0, 0]) for zero in (0.0, -0.0)]
    assert signs == [False, True]
