"""Decompositions that must converge to rounding, or else raise an error."""

import sys

import dask
import numpy as np
import pytest
from matrices import assert_orthonormal, assert_small_error, create_random_array

import lambdapack as lp
from lambdapack.kernels import spectra as kernels
from lambdapack.linalg.spectral import krylov

ORDER = 300


def create_hermitian(values, dtype):
    q = np.linalg.qr(create_random_array((len(values),) * 2, np.promote_types(dtype, float)))[0]
    a = q * values @ q.conj().T
    return ((a + a.conj().T) / 2).astype(dtype)


def find_leading_values(name, a, k, **options):
    """Return the k largest values in descending order, after checking their vectors."""
    if name == "svd":
        u, values, vh = lp.linalg.svd(a, k=k, **options)
        v = vh.conj().T
    else:
        values, v = lp.linalg.eigh(a, k=k, **options)
        values, u, v = values[::-1], v[:, ::-1], v[:, ::-1]
    assert_orthonormal(u)
    assert_orthonormal(v)
    assert_small_error(u.conj().T @ a @ v - np.diag(values), a)
    return values


@pytest.mark.parametrize("name", ["svd", "eigh"])
@pytest.mark.parametrize("dtype", ["float32", "complex64", "float64"])
def test_values_with_a_dominant_one(name, dtype):
    eps = np.finfo(dtype).eps
    dominant = 0.01 / eps
    a = create_hermitian(np.r_[dominant, np.linspace(1, 0, ORDER - 1)], dtype)
    # LAPACK's own error is 1 or 2 in these units, so the dominant pair is deflated first.
    exact, vector = a.astype(np.clongdouble), a[:, 0]
    for _ in range(6):
        vector = exact @ vector
        vector /= np.linalg.norm(vector)
    largest = (vector.conj() @ exact @ vector).real
    deflated = (exact - largest * np.outer(vector, vector.conj())).astype(complex)
    expected = np.r_[largest, np.linalg.eigvalsh(deflated)[::-1][:3]]
    errors = np.abs(find_leading_values(name, a, 4) - expected) / (eps * dominant)
    # Products in double precision round at about 2 units, depending on the number of BLAS threads.
    assert errors[0] < 8 and errors[1:].max() < (4 if dtype == "float64" else 0.05)


def test_values_with_a_dominant_negative_one():
    a = create_hermitian(np.r_[-1e5, np.linspace(1, 0, ORDER - 1)], "float32")
    expected = np.linalg.eigvalsh(a.astype(float))[::-1][:3]
    assert np.abs(find_leading_values("eigh", a, 3) - expected).max() < 5e-4


@pytest.mark.parametrize("name, k", [("svd", 2), ("eigh", 1)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("multiplicity", [40, ORDER - 1])
def test_value_just_above_a_cluster(multiplicity, dtype, name, k):
    eps = float(np.finfo(dtype).eps)
    rest = np.linspace(0.5, 0, ORDER - 1 - multiplicity)
    values = np.r_[1 + 200 * eps, np.ones(multiplicity), rest]
    actual = find_leading_values(name, create_hermitian(values, dtype), k, maxiter=100)
    assert np.abs(actual - values[:k]).max() < 20 * eps


def test_tol_is_relative_to_each_value():
    values = np.r_[1e8, np.linspace(1, 0, ORDER - 1)]
    a = create_hermitian(values, "float64")
    actual, v = lp.linalg.eigh(a, k=3, tol=1e-4)
    assert np.all(np.linalg.norm(a @ v - v * actual, axis=0) < 1.01e-4 * actual)


@pytest.mark.parametrize("name", ["svd", "eigh"])
def test_full_decomposition_replaces_a_slow_iteration(name, monkeypatch):
    monkeypatch.setattr(krylov, "MAX_VECTORS_PER_COLUMN", 0)
    monkeypatch.setattr(krylov, "MIN_ITERATIONS", 2)
    values = np.linspace(2, 1, 60)
    actual = find_leading_values(name, create_hermitian(values, "float64"), 3)
    assert_small_error(actual - values[:3], values[:3])


@pytest.mark.parametrize("name", ["svd", "eigh"])
@pytest.mark.parametrize("order, k", [(9, 1), (37, 3), (247, 2), (249, 2)])
def test_basis_that_fills_the_space(name, order, k):
    values = 2 - np.linspace(0, 1, order) ** 3
    actual = find_leading_values(name, create_hermitian(values, "complex128"), k, maxiter=400)
    assert_small_error(actual - values[:k], values[:k])


@pytest.mark.parametrize("name", ["eigh", "eigvalsh", "svd", "svdvals"])
def test_gpu_solver_that_does_not_converge_raises(name, fake_gpu, monkeypatch):
    cupy, cupyx = sys.modules["cupy"], sys.modules["cupyx"]
    solver_name = "svd" if name == "svdvals" else name
    solver = getattr(cupy.linalg, solver_name)

    def raise_convergence_error(*args, **kwargs):
        if cupyx.geterr()["linalg"] == "raise":
            raise np.linalg.LinAlgError("Error reported in cuSOLVER. devInfo = 1.")
        return solver(*args, **kwargs)

    monkeypatch.setitem(vars(cupy.linalg), solver_name, raise_convergence_error)
    in_worker_threads = dask.config.set({"lambdapack.task-seconds": 0})
    with in_worker_threads, pytest.raises(np.linalg.LinAlgError, match="did not converge"):
        getattr(lp.linalg, name)(np.eye(6) + 1, device="cuda")


@pytest.mark.parametrize(
    "name, dtype, order", [("eigh", "d", 32767), ("svd", "d", 26755), ("svd", "D", 20725)]
)
def test_kernel_rejects_a_workspace_that_overflows(name, dtype, order):
    tile = np.broadcast_to(np.zeros((), dtype), (order, order))
    with pytest.raises(np.linalg.LinAlgError, match="32-bit"):
        getattr(kernels, name).function(tile)
    assert kernels.fits_workspace(name, (20_000, 20_000), tile.dtype)


@pytest.mark.parametrize("name", ["eigh", "svd", "polar", "pinv"])
def test_tile_too_large_for_lapack_is_split(name, monkeypatch):
    a = create_hermitian(np.linspace(1, 2, 24), "float64")
    expected = getattr(lp.linalg, name)(a)
    monkeypatch.setattr(kernels, "_BLOCK_COLUMNS", 2**31 // 40 if name != "eigh" else 2**31 // 20)
    assert not kernels.fits_workspace("eigh" if name == "eigh" else "svd", a.shape, a.dtype)
    for actual, part in zip(getattr(lp.linalg, name)(a, tile=100), expected):
        assert np.abs(actual - part).max() < 1e-12
