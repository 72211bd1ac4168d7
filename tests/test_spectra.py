"""Eigenvalues, singular values and the routines that are computed from them."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from matrices import DTYPES, create_random_array, create_with_condition
from numpy.linalg import LinAlgError, norm
from numpy.testing import assert_allclose, assert_array_equal

import lambdapack as lp
from lambdapack.algorithms import bands
from lambdapack.kernels import spectra as kernels
from lambdapack.linalg.spectral import krylov

la = lp.linalg


def create_hermitian(n, dtype="float64", values=None):
    if values is None:
        a = create_random_array((n, n), dtype)
    else:
        q = np.linalg.qr(create_random_array((n, n), dtype))[0]
        a = (q * values @ q.conj().T).astype(dtype)
    return (a + a.conj().T) / 2


def create_second_difference(n):
    return 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)


def assert_rounding_error(error, a, epsilons=60):
    """Check a stricter bound than LAPACK's tests do: it does not grow with the size."""
    assert norm(error) <= epsilons * np.finfo(a.dtype).eps * norm(a)


def assert_unitary(q):
    identity = np.eye(q.shape[1], dtype=q.dtype)
    assert_rounding_error(q.conj().T @ q - identity, identity)


def assert_signs(vectors):
    sizes = abs(vectors)
    leading = vectors[(sizes >= 0.999 * sizes.max(0)).argmax(0), range(vectors.shape[1])]
    assert_allclose(leading, abs(leading), rtol=1e-5)


def check_eigh(a, **options):
    values, vectors = dask.compute(*la.eigh(a, **options))
    a = np.asarray(a)
    assert (values.dtype, vectors.dtype) == (a.real.dtype, a.dtype)
    assert (np.diff(values) >= 0).all()
    assert_unitary(vectors)
    assert_rounding_error(a @ vectors - vectors * values, a)
    return values, vectors


def check_svd(a, **options):
    u, s, vh = dask.compute(*la.svd(a, **options))
    a = np.asarray(a)
    assert (u.dtype, s.dtype, vh.dtype) == (a.dtype, a.real.dtype, a.dtype)
    assert (np.diff(s) <= 0).all() and (s >= 0).all()
    assert_unitary(u)
    assert_unitary(vh.T)
    assert_rounding_error(u[:, : len(s)] * s @ vh[: len(s)] - a, a)
    return u, s, vh


class TestValues:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("n, tile", [(1, 4), (2, 1), (23, 9), (45, 17), (20, 64), (20, None)])
    def test_eigvalsh(self, n, tile, dtype):
        a = create_hermitian(n, dtype)
        values = la.eigvalsh(a, tile=tile)
        assert values.dtype == a.real.dtype
        assert_rounding_error(values - np.linalg.eigvalsh(a), a)

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize(
        "shape, tile",
        [
            ((1, 1), 3),
            ((7, 1), 3),
            ((23, 23), 9),
            ((30, 37), (5, 17)),
            ((60, 9), 8),
            ((9, 7), None),
        ],
    )
    def test_svdvals(self, shape, tile, dtype):
        a = create_random_array(shape, dtype)
        values = la.svdvals(a, tile=tile)
        assert values.dtype == a.real.dtype
        assert_rounding_error(values - np.linalg.svdvals(a), a)

    @pytest.mark.usefixtures("every_device")
    def test_every_algorithm_on_every_device(self):
        a = create_hermitian(24, "complex128")
        assert_rounding_error(la.eigvalsh(a, tile=13) - np.linalg.eigvalsh(a), a)
        assert_rounding_error(la.svdvals(a, tile=13) - np.linalg.svdvals(a), a)
        for tile in None, 12:
            check_eigh(a, tile=tile)
            assert_allclose(la.svd(a, k=2, tile=tile).S, check_svd(a, tile=tile)[1][:2])

    def test_on_ragged_chunks(self, scheduler):
        a = create_hermitian(26, "complex128")
        chunked = da.from_array(a, chunks=((3, 20, 3), (11, 15)))
        assert_rounding_error(la.eigvalsh(chunked, tile=13).compute() - np.linalg.eigvalsh(a), a)
        assert_rounding_error(la.svdvals(chunked, tile=13).compute() - np.linalg.svdvals(a), a)

    @pytest.mark.parametrize("program", [bands.eigvalsh, bands.svdvals])
    def test_programs_match_sequential_execution(self, program):
        a = create_hermitian(21)
        assert_allclose(program(a, tile=9), program.sequential(a, tile=9), atol=1e-13)

    @pytest.mark.parametrize("tile", [None, 5])
    @pytest.mark.parametrize("uplo", "LU")
    def test_one_triangle_is_read(self, uplo, tile):
        a = create_hermitian(11, "complex128")
        stored = np.where(np.tri(11, dtype=bool), a + 3j * np.eye(11), np.nan)
        stored = stored if uplo == "L" else stored.conj().T
        assert_rounding_error(la.eigvalsh(stored, uplo, tile=tile) - np.linalg.eigvalsh(a), a)
        values, vectors = la.eigh(stored, uplo, tile=tile)
        assert_rounding_error(a @ vectors - vectors * values, a)


DIFFICULT_MATRICES = {
    "zero": np.zeros((14, 14)),
    "identity": np.eye(14),
    "ones": np.ones((14, 14)),
    "diagonal": np.diag(np.arange(-7.0, 7)),
    "two values": create_hermitian(14, values=np.repeat([-1, 2], 7)),
    "clusters": create_hermitian(14, values=np.repeat([0, 1], 7) + 1e-13 * np.arange(14)),
    "geometric": create_hermitian(14, values=np.geomspace(1, 1e-18, 14)),
    "graded": create_hermitian(14) * np.outer(*[np.geomspace(1e-15, 1, 14)] * 2),
}


class TestVectors:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("n, tile", [(1, 1), (2, 1), (19, 8), (19, None)])
    def test_eigh(self, n, tile, dtype):
        assert_signs(check_eigh(create_hermitian(n, dtype), tile=tile)[1])

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize(
        "shape, tile",
        [((1, 5), 2), ((13, 13), 8), ((40, 9), (16, 5)), ((6, 31), None), ((12, 10), None)],
    )
    def test_svd(self, shape, tile, dtype):
        u, _, vh = check_svd(create_random_array(shape, dtype), tile=tile)
        assert (u.shape, vh.shape) == ((shape[0], min(shape)), (min(shape), shape[1]))
        assert_signs(vh.T if shape[0] >= shape[1] else u)

    @pytest.mark.parametrize("condition", [1.5, 1e6, 1e15])
    def test_very_tall(self, condition):
        check_svd(
            create_with_condition((4200, 16), condition, "complex128") * np.geomspace(1e-3, 1, 16)
        )

    @pytest.mark.parametrize("shape", [(11, 4), (4, 11), (5, 5)])
    def test_full_matrices(self, shape):
        u, _, vh = check_svd(create_random_array(shape, "complex128"), full_matrices=True, tile=4)
        assert (u.shape, vh.shape) == ((shape[0],) * 2, (shape[1],) * 2)

    @pytest.mark.parametrize("name", DIFFICULT_MATRICES)
    def test_difficult_spectra(self, name):
        check_eigh(DIFFICULT_MATRICES[name], tile=8)

    @pytest.mark.parametrize("name", ["zero", "ones", "two values", "graded"])
    def test_difficult_singular_values(self, name):
        check_svd(DIFFICULT_MATRICES[name], tile=8)

    def test_signs_do_not_depend_on_the_tiling(self):
        # The largest entries of its eigenvectors come in pairs of either sign.
        a = create_second_difference(15)
        assert_allclose(la.eigh(a, tile=6)[1], la.eigh(a)[1], atol=1e-12)
        assert_allclose(la.svd(a, tile=6).Vh, la.svd(a).Vh, atol=1e-12)

    def test_lapack_never_gets_the_whole_matrix(self, monkeypatch):
        orders, heevd = [], kernels._heevd
        monkeypatch.setattr(
            kernels, "_heevd", lambda a, vectors: orders.append(len(a)) or heevd(a, vectors)
        )
        monkeypatch.delattr(kernels, "_gesdd")
        check_svd(create_random_array((24, 24)), tile=12)
        assert sum(orders) == 24 and max(orders) < 17

    def test_on_a_cluster(self, client):
        check_svd(da.from_array(create_random_array((20, 12)), chunks=(7, 5)), tile=8)
        check_eigh(create_hermitian(12))

    def test_out_of_core(self, tmp_path):
        a = create_hermitian(300)
        with dask.config.set({"lambdapack.memory": "2MB", "num_workers": 1}):
            check_eigh(lp.save(a, tmp_path / "a.npy"))
            assert_rounding_error(la.svdvals(a) - np.linalg.svdvals(a), a)

    @pytest.mark.parametrize("side", ["right", "left"])
    @pytest.mark.parametrize("shape, tile", [((9, 9), 5), ((13, 6), 5), ((6, 13), None)])
    def test_polar(self, shape, tile, side):
        a = create_random_array(shape, "complex128")
        u, p = la.polar(a, side, tile=tile)
        assert_array_equal(p, p.conj().T)
        for actual, expected in zip((u, p), scipy.linalg.polar(a, side)):
            assert_allclose(actual, expected, atol=1e-12)

    @pytest.mark.parametrize("dtype", ["float32", "complex128"])
    def test_polar_of_a_singular_matrix(self, dtype):
        a = create_random_array((12, 12), dtype)
        a[3], a[:, 7:] = 0, 0
        u, p = la.polar(a, tile=6)
        assert_unitary(u)
        assert_rounding_error(u @ p - a, a)


class TestLeading:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("shape", [(90, 60), (60, 90)])
    def test_svd(self, shape, dtype):
        a = create_random_array(shape, dtype)
        u, s, vh = la.svd(a, k=4, tile=40)
        tol = (1e-10 if a.real.dtype == float else 1e-5) * s[0]
        assert (u.dtype, s.dtype) == (a.dtype, a.real.dtype)
        assert_allclose(s, np.linalg.svdvals(a)[:4], atol=tol, rtol=0)
        assert norm(a @ vh.conj().T - u * s, axis=0).max() < 1.1 * tol
        assert norm(a.conj().T @ u - vh.conj().T * s, axis=0).max() < 1.1 * tol
        assert_unitary(u)
        assert_unitary(vh.T)

    @pytest.mark.parametrize("k", [3, 50])
    def test_eigh_gives_the_algebraically_largest_with_the_same_signs(self, k):
        a = create_hermitian(60, "complex128", np.linspace(-9, 1, 60))
        values, vectors = la.eigh(a, k=k)
        assert_allclose(values, np.linspace(-9, 1, 60)[-k:], atol=1e-10)
        assert_allclose(vectors, la.eigh(a)[1][:, -k:], atol=1e-7)

    @pytest.mark.parametrize(
        "values", [[], [5, 5], [2] * 6, [1, 1e-4, 1e-8, 1e-12], [1] * 48], ids=str
    )
    @pytest.mark.parametrize("is_diagonal", [True, False])
    def test_low_rank_and_repeated_values(self, values, is_diagonal):
        values = np.pad(np.array(values, float), (0, 48 - len(values)))
        a = np.diag(values) if is_diagonal else create_hermitian(48, values=values)
        u, s, vh = la.svd(a, k=5)
        eigenvalues, vectors = la.eigh(a, k=5)
        assert_allclose([s, eigenvalues[::-1]], [values[:5]] * 2, atol=1e-10)
        for q in u, vh.T, vectors:
            assert_unitary(q)

    def test_repeats_exactly_unless_the_generator_differs(self):
        a = create_with_condition((70, 50), 1e6)
        assert_array_equal(la.svd(a, k=3).U, la.svd(a, k=3).U)
        other = la.svd(a, k=3, rng=1).U
        assert (other != la.svd(a, k=3).U).any()
        assert_allclose(other, la.svd(a, k=3).U, atol=1e-8)

    def test_a_basis_that_stays_on_the_workers(self, client, monkeypatch):
        monkeypatch.setattr(krylov, "MAX_LOCAL_BLOCK_BYTES", 0)
        a = create_with_condition((50, 36), 1e30)
        s = la.svd(da.from_array(a, chunks=20), k=2, tile=25).S
        assert_allclose(s, np.linalg.svdvals(a)[:2], rtol=1e-10)

    @pytest.mark.parametrize("routine", [la.svd, la.eigh])
    def test_no_convergence_is_an_error(self, routine):
        with pytest.raises(LinAlgError, match="did not converge in 2 iterations"):
            routine(create_hermitian(90), k=3, maxiter=2)

    @pytest.mark.parametrize(
        "options, error",
        [
            ({"k": 0}, ValueError),
            ({"k": 7}, ValueError),
            ({"k": 2.0}, TypeError),
            ({"k": 2, "tol": 0}, ValueError),
            ({"k": 2, "maxiter": 0}, ValueError),
            ({"k": 2, "full_matrices": True}, ValueError),
            ({"tol": 1e-3}, TypeError),
        ],
    )
    def test_bad_arguments(self, options, error):
        with pytest.raises(error, match=[*options][-1]):
            la.svd(np.eye(6), **options)


class TestRank:
    @pytest.mark.parametrize("dtype", ["float32", "complex128"])
    @pytest.mark.parametrize("shape, tile", [((11, 8), 5), ((8, 11), None)])
    def test_deficient(self, shape, tile, dtype):
        a = create_random_array((shape[0], 3), dtype) @ create_random_array(
            (3, shape[1]), dtype, seed=1
        )
        assert la.matrix_rank(a, tile=tile) == 3
        inverse = la.pinv(a, tile=tile)
        assert inverse.dtype == dtype
        assert_rounding_error(inverse - np.linalg.pinv(a, 1e-4), inverse, epsilons=300)

    def test_tolerances(self):
        a = np.diag([-100.0, 10, 1, 0])
        ranks = [la.matrix_rank(a, 5), la.matrix_rank(a, rtol=0.5), la.matrix_rank(a, None, True)]
        assert ranks == [2, 1, 3]
        assert [la.matrix_rank(v) for v in (np.ones(3), np.zeros(3))] == [1, 0]
        assert_allclose(la.pinv(a, 0.05, hermitian=True), np.diag([-0.01, 0.1, 0, 0]), atol=1e-16)

    @pytest.mark.parametrize("p", [None, 2, -2, 1, -1, np.inf, -np.inf, "fro", "nuc"])
    def test_cond(self, p):
        a = create_random_array((9, 9))
        assert_allclose(la.cond(a, p, tile=4), np.linalg.cond(a, p), rtol=1e-11)
        assert la.cond(np.zeros((3, 3)), p) == np.inf

    @pytest.mark.parametrize("order", [2, -2, "nuc"])
    def test_norms(self, order):
        a = create_random_array((7, 10), "complex128")
        assert_allclose(la.norm(a, order, tile=4), norm(a, order), rtol=1e-13)


class TestEdgeCases:
    @pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0)])
    def test_empty(self, shape):
        a = np.zeros(shape, "complex64")
        for full in True, False:
            for actual, expected in zip(la.svd(a, full), np.linalg.svd(a, full)):
                assert_array_equal(actual, expected, strict=True)
        assert la.svdvals(a).shape == la.eigvalsh(a[:0, :0]).shape == (0,)
        assert la.eigh(a[:0, :0]).eigenvectors.shape == (0, 0)
        assert (la.pinv(a).shape, la.polar(a)[0].shape) == (shape[::-1], shape)
        assert la.matrix_rank(a) == 0

    @pytest.mark.parametrize(
        "dtype, scale",
        [("float64", 1e306), ("complex128", 1e-305), ("float32", 1e-35), ("complex64", 1e36)],
    )
    def test_extreme_scales(self, dtype, scale):
        unscaled = create_hermitian(18, dtype)
        a, values = unscaled * scale, np.linalg.eigvalsh(unscaled)
        singular = np.linalg.svdvals(unscaled)
        assert_rounding_error(la.eigvalsh(a, tile=9) / scale - values, unscaled)
        assert_rounding_error(la.eigh(a, tile=9)[0] / scale - values, unscaled)
        assert_rounding_error(la.svdvals(a, tile=9) / scale - singular, unscaled)
        assert_rounding_error(la.svd(a).S / scale - singular, unscaled)
        assert_allclose(la.svd(a, k=2).S / scale, singular[:2], rtol=1e-5)
        assert_rounding_error(la.polar(a)[1] / scale - la.polar(unscaled)[1], unscaled)
        assert_allclose(la.pinv(a) * scale @ unscaled, np.eye(18), atol=1e-3)

    def test_rank_where_singular_values_overflow(self):
        assert la.matrix_rank(np.full((5, 5), 1.7e308 + 1.7e308j), tile=2) == 1

    @pytest.mark.parametrize("value", [np.nan, -np.inf])
    @pytest.mark.parametrize(
        "name", ["eigvalsh", "eigh", "svdvals", "svd", "polar", "pinv", "matrix_rank", "cond"]
    )
    def test_nonfinite_input_is_located(self, name, value):
        a = create_hermitian(20)[: 20 if name.startswith("eig") else 18]
        a[13, 4] = value
        for options in [{}, {"tile": 6}] + [{"k": 2}] * (name in ("eigh", "svd")):
            with pytest.raises(ValueError, match=rf"\[13, 4\] is {value}"):
                getattr(la, name)(a, **options)

    def test_integers_and_out(self, tmp_path):
        a = np.arange(12).reshape(4, 3)
        u, s, vh = la.svd(a, out=(tmp_path / "u.npy", None, None))
        assert_allclose(np.load(tmp_path / "u.npy") * s @ vh, a, atol=1e-13)
        assert u.dtype == float

    @pytest.mark.parametrize("routine", [la.eigh, la.eigvalsh])
    def test_shape_and_triangle_are_checked(self, routine):
        with pytest.raises(LinAlgError, match="square"):
            routine(np.ones((2, 3)))
        with pytest.raises(ValueError, match="UPLO"):
            routine(np.eye(2), "lower")


def test_pinv_keeps_real_data_of_a_tall_matrix_in_single_precision():
    x = (create_random_array((100_000, 2)) * [1, 0.01]).astype("float32")
    assert_allclose((la.pinv(x) @ x).diagonal(), 1, rtol=1e-3)


def test_a_huge_negative_eigenvalue_does_not_loosen_the_tolerance():
    values = np.r_[-1e10, np.linspace(0, 1, 299)]
    assert_allclose(la.eigh(np.diag(values), k=2)[0], values[-2:], atol=1e-5)
