"""Random tiles in every memory layout, and a residual check, for the kernels' tests."""

import numpy as np
import pytest

each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])

#: Contiguous, a block of a larger array, every other element, and reversed.
LAYOUTS = ["C", "F", "C block", "F block", "spaced", "reversed"]
BORDER = 77


def make_random_tile(rng, shape, dtype):
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)


def make_positive_definite_tile(rng, size, dtype):
    x = make_random_tile(rng, (size, size + 3), dtype)
    a = x @ x.conj().T + np.eye(size, dtype=dtype)
    return (a + a.conj().T) / 2


def apply_transpose(a, trans):
    return {"N": a, "T": a.T, "C": a.conj().T}[trans]


def extract_triangle(a, lower, k=0):
    return np.tril(a, -k) if lower else np.triu(a, k)


def mask_other_triangle(a, lower, k=0):
    """Return a with NaN outside one triangle, where a routine must not read."""
    return np.where(extract_triangle(np.ones(a.shape, bool), lower, k), a, a.dtype.type(np.nan))


def pick_random(rng, *choices):
    return choices[rng.integers(len(choices))]


class LayoutRandomizer:
    """Puts arrays on a device in random layouts, and checks that nothing around them changes."""

    def __init__(self, device, rng):
        self.device, self.rng, self.buffers = device, rng, []

    def __call__(self, array):
        layout = pick_random(self.rng, *LAYOUTS)
        m, n = array.shape
        shape, index = {
            "block": ((m + 3, n + 5), np.s_[1 : m + 1, 2 : n + 2]),
            "spaced": ((2 * m, 2 * n), np.s_[::2, ::2]),
            "reversed": ((m, n), np.s_[::-1]),
        }.get(layout.split()[-1], ((m, n), np.s_[:]))
        buffer = np.full(shape, BORDER, array.dtype, order="F" if "F" in layout else "C")
        buffer[index] = array
        buffer = self.device.put(buffer)
        self.buffers.append((buffer, index))
        return buffer[index]

    def assert_borders_intact(self):
        for buffer, index in self.buffers:
            values = self.device.get(buffer).copy()
            values[index] = BORDER
            assert (values == BORDER).all()


def assert_near(actual, expected, scale=None):
    """LAPACK's test: the error is under 30 n ε times the scale, by default that of `expected`."""
    assert actual.shape == expected.shape
    scale = np.linalg.norm(expected) if scale is None else scale
    bound = 30 * max(actual.shape) * np.finfo(actual.dtype).eps * scale
    assert np.linalg.norm(actual - expected) <= bound
