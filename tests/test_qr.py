"""QR on any grid, and the accuracy of CholeskyQR compared with LAPACK's."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from matrices import (
    DTYPES,
    assert_orthonormal,
    assert_small_error,
    create_random_array,
    create_with_condition,
)

import lambdapack as lp
from lambdapack.algorithms import householder, least_squares, stacked_qr
from lambdapack.linalg import gram_qr, orthogonal
from lambdapack.plan import StorageTier
from lambdapack.runtime.execution_context import assume_context, make_hypothetical_context
from lambdapack.runtime.recording import record_runs

MODES = ["reduced", "complete", "r"]
TALL = (4200, 16)


def assert_qr(result, a, mode="reduced"):
    expected = np.linalg.qr(a, mode)
    r, expected_r = (np.asarray(result), expected) if mode == "r" else (result[1], expected[1])
    r = np.asarray(r)
    assert (r.shape, r.dtype) == (expected_r.shape, expected_r.dtype)
    assert not np.tril(r, -1).any()
    assert np.array_equal(r.diagonal(), abs(r.diagonal()))
    if mode == "r":
        assert_small_error(r.conj().T @ r - a.conj().T @ a, r, r)
        return
    q = np.asarray(result[0])
    assert (q.shape, q.dtype) == (expected[0].shape, expected[0].dtype)
    assert_orthonormal(q)
    assert_small_error(q @ r - a, r)


def get_program_names(*args, **kwargs):
    with record_runs() as runs:
        lp.linalg.qr(*args, **kwargs)
    return [run.plan.program.name for run in runs]


class TestGrids:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("shape", [(17, 17), (31, 9), (9, 20)])
    @pytest.mark.parametrize("tile", [None, 5])
    def test_types_and_modes(self, shape, mode, dtype, tile):
        a = create_random_array(shape, dtype)
        assert_qr(lp.linalg.qr(a, mode, tile=tile), a, mode)

    @pytest.mark.usefixtures("every_device")
    @pytest.mark.parametrize("seed", range(30))
    def test_any_shape_and_tile(self, seed):
        rng = np.random.default_rng(seed)
        shape, tile = rng.integers(1, 20, 2), tuple(rng.integers(2, 11, 2))
        a, mode = create_random_array(shape, "complex128", seed), MODES[seed % 3]
        assert_qr(lp.linalg.qr(a, mode, tile=tile), a, mode)

    @pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (1, 1), (1, 4), (4, 1), (4, 3)])
    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("tile", [None, 1])
    def test_smallest_sizes(self, shape, mode, tile):
        a = -abs(create_random_array(shape))
        assert_qr(lp.linalg.qr(a, mode, tile=tile), a, mode)

    def test_panels_of_several_blocks(self):
        a = create_random_array((700, 300), "complex64")
        assert_qr(lp.linalg.qr(a, tile=(320, 290)), a)

    @pytest.mark.parametrize("a", [np.zeros((11, 5)), np.ones((11, 5), int), -np.eye(11)[::-1]])
    def test_singular_and_integer_matrices(self, a):
        assert_qr(lp.linalg.qr(a, tile=3), a)

    @pytest.mark.parametrize("shape, tile", [((40, 22), (9, 6)), ((12, 30), 7), (TALL, None)])
    def test_dask_input(self, shape, tile, scheduler):
        a = create_random_array(shape)
        result = lp.linalg.qr(da.from_array(a, chunks=(shape[0] // 3, 10)), tile=tile)
        assert all(isinstance(factor, da.Array) for factor in result)
        assert_qr(result, a)

    def test_the_program_matches_sequential_execution(self):
        a = create_random_array((23, 11))
        for actual, expected in zip(
            householder.qr(a, tile=(4, 5)), householder.qr.sequential(a, tile=(4, 5))
        ):
            assert_small_error(actual - expected, a)

    def test_triangles_merge_in_pairs_on_a_shallow_tree(self):
        import networkx

        graph = householder.r_factor.graph(A=(100, 1)).to_networkx()
        assert max(degree for _, degree in graph.in_degree) == 2
        assert networkx.dag_longest_path_length(graph) < 12

    def test_no_task_gathers_a_column_of_triangles(self):
        plan = householder.r_factor.plan(np.empty((200 * 512, 64)), tile=512)
        assert max(len(task.operations) for task in plan.iter_tasks()) < 50

    @pytest.mark.parametrize(
        "shape, mode", [((700, 700), "reduced"), ((20_000, 40), "reduced"), ((100, 6000), "r")]
    )
    def test_out_of_core(self, shape, mode, tmp_path):
        a = create_random_array(shape)
        settings = {"lambdapack.memory": "2MiB", "lambdapack.scratch": str(tmp_path)}
        with dask.config.set(settings, num_workers=2), record_runs() as runs:
            result = lp.linalg.qr(a, mode)
        assert runs[-1].plan.tier is StorageTier.DISK
        assert_small_error(
            result[0] @ result[1] - a if mode != "r" else abs(result) - abs(np.linalg.qr(a, "r")), a
        )

    @pytest.mark.parametrize("shape, tile", [((20, 9), 4), (TALL, None)])
    def test_out_and_checkpoint(self, shape, tile, tmp_path):
        a, paths = abs(create_random_array(shape)), (tmp_path / "q.npy", tmp_path / "r.npy")
        lp.linalg.qr(a, tile=tile, out=paths, checkpoint=tmp_path / "state")
        assert_qr([np.load(path) for path in paths], a)

    @pytest.mark.parametrize("shape, tile", [((13, 9), (4, 3)), ((5, 9), 4), (TALL, None)])
    def test_on_a_device(self, shape, tile, device):
        a = create_random_array(shape, "complex64") + 1
        assert_qr([device.get(x) for x in lp.linalg.qr(device.put(a), tile=tile)], a)


class TestStacks:
    @pytest.fixture
    def stacks(self, monkeypatch):
        """Routines use three row classes, on any machine."""
        monkeypatch.setattr(orthogonal, "_choose_class_count", lambda *_: 3)

    @pytest.mark.parametrize("seed", range(16))
    def test_any_shape_tile_and_class_count(self, seed):
        rng, dtype = np.random.default_rng(seed), DTYPES[seed % 4]
        cols, rows = sorted(rng.integers(1, 25, 2))
        tile, class_count = int(rng.integers(2, 8)), int(rng.integers(1, 5))
        a, b = (create_random_array((rows, n), dtype, seed + n) for n in (cols, 5))
        assert_qr(stacked_qr.stacked_r_factor(a, class_count, tile=tile), a, "r")
        assert_qr(stacked_qr.stacked_qr(a, class_count, tile=tile), a)
        r, c, norms = stacked_qr.stacked_reduce_to_triangle(a, b, class_count, tile=tile)
        assert_qr(r, a, "r")
        assert_small_error(r.conj().T @ c - a.conj().T @ b, a, b)
        assert_small_error(norms - least_squares.reduce_to_triangle(a, b, tile=tile)[2], b)

    @pytest.mark.usefixtures("stacks")
    def test_an_ill_conditioned_dask_array(self, scheduler):
        a = create_with_condition((31, 18), 1e15)
        assert get_program_names(a, "r", tile=4) == ["stacked_r_factor"]
        assert_qr(lp.linalg.qr(da.from_array(a, chunks=7), tile=4), a)

    @pytest.mark.usefixtures("stacks")
    def test_least_squares_of_a_vector(self):
        a, b = create_random_array((31, 18)), create_random_array((31,), seed=1)
        for actual, expected in zip(lp.linalg.lstsq(a, b, tile=4), np.linalg.lstsq(a, b)):
            np.testing.assert_allclose(actual, expected, rtol=1e-11)

    @pytest.mark.usefixtures("stacks")
    @pytest.mark.parametrize("a", [np.zeros((11, 5)), np.ones((11, 5), int), -np.eye(11)[::-1]])
    def test_singular_and_integer_matrices(self, a):
        assert_qr(lp.linalg.qr(a, tile=2), a)

    @pytest.mark.usefixtures("stacks")
    @pytest.mark.filterwarnings("error")
    def test_nonfinite_input_and_overflow(self):
        for row, col in (0, 0), (0, 8), (13, 0), (13, 8):
            a = np.eye(14, 9)
            a[row, col] = np.inf if row else np.nan
            with pytest.raises(ValueError, match=rf"a\[{row}, {col}\] is"):
                lp.linalg.qr(a, "r", tile=2)
        with pytest.raises(np.linalg.LinAlgError, match="overflows"):
            lp.linalg.qr(np.full((9, 2), 1e308), tile=2)

    @pytest.mark.parametrize(
        "workers, shape, options, expected",
        [
            (16, (32768, 32768), {"tile": 256}, 2),
            (16, (32768, 32768), {"tile": 2048}, 4),
            (1, (16384, 16384), {"tile": 1024}, None),
            (16, (8192, 16384), {"tile": 1024}, None),
            (16, (16384, 16384), {"tile": (2048, 1024)}, None),
            (16, (16384, 16384), {"tile": 1024, "checkpoint": "unused"}, None),
            (16, (2**20, 4096), {"tile": 2048}, None),
        ],
    )
    def test_they_are_chosen_only_where_they_apply(self, workers, shape, options, expected):
        with assume_context(make_hypothetical_context(workers)):
            context = orthogonal.RoutineContext(dict(options), a=da.zeros(shape, chunks=2048))
            program, inputs = householder.compute_complete_r, tuple(context.inputs)
            assert orthogonal._choose_class_count(context, program, inputs, [0]) == expected


class TestBadInput:
    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("value", [np.nan, -np.inf])
    @pytest.mark.parametrize("mode", ["reduced", "r"])
    @pytest.mark.parametrize("shape, tile", [((6, 6), 4), ((3, 7), None), (TALL, None)])
    @pytest.mark.parametrize("corner", [(0, 0), (0, -1), (-1, 0), (-1, -1)])
    def test_nonfinite_input_is_located(self, corner, shape, tile, mode, value):
        row, col = (index % size for index, size in zip(corner, shape))
        for a in create_random_array(shape), np.eye(*shape), np.zeros(shape, complex):
            a[corner] = value
            with pytest.raises(ValueError, match=rf"a\[{row}, {col}\] is"):
                lp.linalg.qr(a, mode, tile=tile)

    def test_overflow_is_an_error(self):
        with pytest.raises(np.linalg.LinAlgError, match="overflows"):
            lp.linalg.qr(np.full((9, 2), 1e308))

    def test_bad_arguments(self):
        with pytest.raises(ValueError, match="mode must be"):
            lp.linalg.qr(np.eye(2), "raw")
        with pytest.raises(np.linalg.LinAlgError, match="must be a matrix"):
            lp.linalg.qr(np.ones(3))


class TestCholeskyQR:
    @staticmethod
    def assert_near_lapack(a, scale=1.0):
        """Check the residual and orthogonality, and for mode "r" those of RᴴR and a R⁻¹."""
        double_type = np.promote_types(a.dtype, float)
        exact, identity = a.astype(double_type) / scale, np.eye(a.shape[1])

        def compute_norm(x):
            return float(np.sqrt((abs(x) ** 2).sum()))

        def compute_gram(x):
            return np.array([(x.T.conj() * column).sum(axis=1) for column in x.T.copy()]).T

        def compute_errors(q, r, r_only):
            q, r, r_only = (
                np.asfortranarray(x, double_type) for x in (q, r / scale, r_only / scale)
            )
            size = compute_norm(exact)
            errors = [compute_norm(q @ r - exact) / size, compute_norm(compute_gram(q) - identity)]
            errors.append(
                compute_norm(compute_gram(r_only) - compute_gram(np.asfortranarray(exact)))
                / size**2
            )
            if np.linalg.cond(exact) * np.finfo(a.dtype).eps < 1e-3:
                implied = scipy.linalg.solve_triangular(r_only, exact.T, trans="T").T
                errors.append(compute_norm(compute_gram(implied) - identity))
            return np.array(errors)

        q, r = scipy.linalg.qr(a, mode="economic")
        limits = 10 * np.maximum(compute_errors(q, r, r), np.finfo(a.dtype).eps / 2)
        assert (compute_errors(*lp.linalg.qr(a), lp.linalg.qr(a, "r")) <= limits).all()

    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("condition", [1, 1.9, 2.5, 30, 500, 1e4, 1e7, 1e9, 1e14, 1e18])
    def test_every_condition_number(self, condition, dtype):
        self.assert_near_lapack(create_with_condition(TALL, condition, dtype))

    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("scale", [1e-170, 1e-158, 1e-130, 1e150, 1e155, 1e170])
    def test_every_scale(self, scale):
        self.assert_near_lapack(create_with_condition(TALL, 100) * scale, scale)

    @pytest.mark.parametrize("value", [0.1, 0])
    def test_a_constant_column(self, value):
        a = abs(create_random_array((100_000, 3), "float32"))
        a[:, 0] = value
        self.assert_near_lapack(a)

    @pytest.mark.parametrize(
        "condition, mode, expected",
        [
            (1.5, "r", ["compute_gram"]),
            (1e5, "r", ["compute_gram", "compute_quotient_gram"]),
            (1e11, "r", ["compute_gram", "r_factor"]),
            (1.5, "reduced", ["compute_gram", "divide_by_triangle"]),
            (1e5, "reduced", ["compute_gram", "divide_and_compute_gram", "divide_by_triangle"]),
            (
                1e11,
                "reduced",
                [
                    "compute_gram",
                    "divide_and_compute_gram",
                    "divide_and_compute_gram",
                    "divide_by_triangle",
                ],
            ),
            (1e18, "reduced", ["compute_gram", "divide_and_compute_gram", "qr"]),
        ],
    )
    @pytest.mark.usefixtures("every_device")
    def test_it_takes_no_more_passes_than_needed(self, condition, mode, expected):
        a = create_with_condition(TALL, condition)
        assert get_program_names(a, mode, tile=900) == expected
        assert_qr(lp.linalg.qr(a, mode, tile=900), a, mode)

    @pytest.mark.parametrize("outlier", [1, 1e8])
    def test_a_sample_replaces_the_first_pass_unless_it_is_inaccurate(self, outlier, monkeypatch):
        monkeypatch.setattr(gram_qr, "MIN_SAMPLED_FLOPS", 0)
        a = create_with_condition((40_000, 6), 1e5)
        a[1] += (outlier - 1) * 1e-8 * create_random_array((6,))
        with record_runs() as runs:
            lp.linalg.qr(a, "r")
        strides = [dict(run.plan.job.scalars).get("stride") for run in runs]
        assert strides == ([9, None] if outlier == 1 else [9, None, 1, None])
        self.assert_near_lapack(a)

    @pytest.mark.parametrize("weight", [3, 1e3, 1e6, 1e12])
    def test_a_large_row_outside_the_sample_keeps_every_column_accurate(self, weight, monkeypatch):
        monkeypatch.setattr(gram_qr, "MIN_SAMPLED_FLOPS", 0)
        rows = np.eye(6) + np.diag([0.7, 0.9, 0, 0, 0], 1)
        a = rows[np.random.default_rng(0).integers(6, size=40_000)]
        a[1] = weight * rows[0]
        (q, r), limits = lp.linalg.qr(a), 10 * np.finfo(float).eps * np.linalg.norm(a, axis=0)
        assert (np.linalg.norm(q @ r - a, axis=0) < limits).all()
        assert (np.linalg.norm(lp.linalg.qr(a, "r") - r, axis=0) < limits).all()

    def test_the_scale_of_columns_does_not_matter(self):
        assert get_program_names(
            create_random_array(TALL) * np.geomspace(1e-50, 1e50, 16), "r"
        ) == ["compute_gram"]

    def test_a_tile_that_splits_the_columns_is_kept(self):
        assert get_program_names(create_random_array(TALL), "r", tile=(2000, 8)) == ["r_factor"]
