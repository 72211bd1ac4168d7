"""Copying and stacking tiles, and the limit on BLAS threads."""

import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from lambdapack.kernels.threads import blas_threads
from lambdapack.kernels.tiles import get_address, get_memory_order, private_copy, split, stack

MATRIX = np.arange(24.0).reshape(6, 4)


@pytest.mark.parametrize("source_order", "CF")
@pytest.mark.parametrize("order", "CFK")
@pytest.mark.parametrize("shape", [(3, 2), (300, 530)])
def test_private_copy(source_order, order, shape):
    a = np.asarray(np.random.default_rng(0).random(shape), order=source_order)
    a.flags.writeable = False
    result = private_copy(a, order)
    assert (result == a).all()
    assert result.flags.writeable
    assert not np.shares_memory(result, a)
    assert get_memory_order(result) == order.replace("K", source_order)


def test_private_copy_of_other_values():
    tiles = [np.ones((2, 2)), np.ones((2, 2), int), {"rows": [1]}, 3]
    result = private_copy(tiles)
    assert [result[0].dtype, result[1].dtype, *result[2:]] == [float, int, {"rows": [1]}, 3]
    assert result[2]["rows"] is not tiles[2]["rows"]
    assert private_copy([]) == []


@pytest.mark.parametrize("order", "CF")
def test_a_copied_slice_stacks_in_place(device, order):
    tiles = private_copy([device.put(part) for part in np.split(MATRIX, [1, 4])], order)
    matrix = stack(tiles)
    assert get_memory_order(matrix) == order
    matrix *= 2
    assert (np.vstack([device.get(tile) for tile in tiles]) == 2 * MATRIX).all()
    assert [get_address(tile) for tile in split(matrix, tiles)] == [
        get_address(tile) for tile in tiles
    ]


def test_other_slices_stack_into_a_copy(device):
    a = device.put(MATRIX)
    for parts in ([np.s_[3:], np.s_[:3]], [np.s_[:2], np.s_[3:]], [np.s_[:2], np.s_[2::2]]):
        matrix = stack([a[part] for part in parts])
        assert (device.get(matrix) == np.vstack([MATRIX[part] for part in parts])).all()
        matrix[...] = 0
    assert (device.get(a) == MATRIX).all()


def test_stacking_keeps_tiles_read_only():
    a = MATRIX.copy()
    top, bottom = a[:2], a[2:]
    bottom.flags.writeable = False
    assert not np.shares_memory(stack([top, bottom]), a)
    top.flags.writeable = False
    assert not stack([top, bottom]).flags.writeable


def test_mismatched_slices_are_rejected():
    with pytest.raises(ValueError, match="cannot stack"):
        stack([MATRIX, MATRIX.T])
    with pytest.raises(ValueError, match="cannot split 6 rows"):
        split(MATRIX, [MATRIX[:2]])


def test_address():
    for view in (MATRIX, MATRIX[2:, 1:], MATRIX[::-1].T):
        assert get_address(view) == view.ctypes.data


def get_thread_counts():
    return {item["num_threads"] for item in threadpool_info() if item["user_api"] == "blas"}


def test_thread_limit_lasts_until_the_last_block_exits():
    entered, leave = threading.Event(), threading.Event()

    def hold_limit():
        with blas_threads(2):
            entered.set()
            leave.wait(30)

    with threadpool_limits(3, user_api="blas"):
        thread = threading.Thread(target=hold_limit)
        with pytest.raises(KeyError), blas_threads(1):
            thread.start()
            entered.wait(30)
            during = get_thread_counts()
            raise KeyError
        between = get_thread_counts()
        leave.set()
        thread.join()
        assert (during, between, get_thread_counts()) == ({1}, {2}, {3})
        with blas_threads(8):
            assert get_thread_counts() == {3}
