"""Every routine of `lp.linalg` gives on a GPU what it gives on the CPU, and fails as it does."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from matrices import create_positive_definite, create_random_array, create_with_condition

import lambdapack as lp
from lambdapack.kernels.tiles import is_on_gpu, to_host

N = 12


def matrices(dtype):
    square, definite = create_with_condition((N, N), 10, dtype), create_positive_definite(N, dtype)
    lu, pivots = scipy.linalg.lu_factor(square)
    return {
        "square": square,
        "definite": definite,
        "triangle": np.linalg.cholesky(definite),
        "tridiagonal": np.triu(np.tril(square, 1), -1) + np.eye(N, dtype=dtype),
        "tall": create_with_condition((5 * N, 5), 10, dtype),
        "wide": create_with_condition((5, N), 10, dtype),
        "deficient": create_random_array((N, 3), dtype) @ create_random_array((3, 8), dtype, 1),
        "sides": create_random_array((N, 2), dtype),
        "long": create_random_array((5 * N,), dtype),
        "short": create_random_array((5,), dtype),
        "lu": lu,
        "pivots": pivots,
    }


def case(name, *args, **keywords):
    """Strings that name one of `matrices` stand for it."""
    title = "-".join(map(str, [name, *args, *keywords.values()]))
    return pytest.param(name, args, keywords, id=title)


CASES = [
    case("cho_factor", "definite"),
    case("cho_solve", ("triangle", True), "sides"),
    case("cholesky", "definite"),
    case("cond", "square"),
    case("cond", "square", 1),
    case("det", "square"),
    case("eigh", "definite"),
    case("eigh", "definite", k=2),
    case("eigvalsh", "definite"),
    case("einsum", "ij,jk->ik", "square", "sides"),
    case("gram", "tall"),
    case("inv", "square"),
    case("lstsq", "tall", "long"),
    case("lstsq", "wide", "short"),
    case("lstsq", "deficient", "sides"),
    case("lu", "square"),
    case("lu", "wide", permute_l=True),
    case("lu_factor", "square"),
    case("lu_solve", ("lu", "pivots"), "sides"),
    case("matmul", "tall", "short"),
    case("matrix_rank", "deficient"),
    *(case("norm", "square", order) for order in ("fro", 1, np.inf, 2, "nuc")),
    case("norm", "square", axis=0),
    case("norm", "long"),
    case("pinv", "tall"),
    case("polar", "square"),
    *(case("qr", shape) for shape in ("square", "tall", "wide")),
    case("qr", "tall", mode="r"),
    case("slogdet", "square"),
    case("solve", "square", "sides"),
    case("solve", "definite", "sides", assume_a="pos"),
    case("solve", "definite", "sides", assume_a="her"),
    case("solve", "tridiagonal", "sides", assume_a="tridiagonal"),
    case("solve", "definite", "sides", assume_a="diagonal"),
    case("solve_triangular", "triangle", "sides", lower=True),
    *(case("svd", shape) for shape in ("square", "tall")),
    case("svd", "square", k=2),
    *(case("svdvals", shape) for shape in ("square", "wide")),
]


def call(name, args, keywords, arrays, **options):
    def resolve(item):
        return tuple(map(resolve, item)) if isinstance(item, tuple) else arrays.get(item, item)

    results = getattr(lp.linalg, name)(*resolve(args), **keywords, **options)
    return dask.compute(*(results if isinstance(results, tuple) else [results]))


def test_no_routine_is_left_out():
    assert {each.values[0] for each in CASES} == set(lp.linalg.__all__) - {"LinAlgError"}


@pytest.mark.parametrize("name, args, keywords", CASES)
@pytest.mark.parametrize(
    "kind, dtype, tile, is_accelerated",
    [
        ("cupy", "float64", None, False),
        ("cupy", "complex128", None, True),
        ("chunks", "complex128", 5, False),
        ("numpy", "float32", 5, False),
    ],
)
def test_same_results(gpu, name, args, keywords, kind, dtype, tile, is_accelerated):
    arrays = matrices(dtype)
    expected = call(name, args, keywords, arrays, tile=tile)
    if kind != "numpy":
        arrays = {key: gpu.put(array) for key, array in arrays.items()}
    if kind == "chunks":
        arrays = {key: da.from_array(array, chunks=7) for key, array in arrays.items()}
    with dask.config.set({"lambdapack.gpu-acceleration": is_accelerated}):
        results = call(name, args, keywords, arrays, tile=tile, device="cuda")
    for result, reference in zip(results, expected, strict=True):
        if np.ndim(reference):
            assert is_on_gpu(result) == (kind != "numpy")
        result, reference = np.asarray(to_host(result)), np.asarray(reference)
        assert (result.shape, result.dtype) == (reference.shape, reference.dtype)
        if name in ("eigh", "svd"):  # A vector's phase is free.
            result, reference = abs(result), abs(reference)
        error = np.linalg.norm(np.subtract(result, reference, dtype=complex))
        assert error <= 1000 * np.finfo(dtype).eps * max(1, np.linalg.norm(reference))


@pytest.mark.parametrize("tile", [None, 5])
@pytest.mark.parametrize("fault", [0, np.nan])
@pytest.mark.parametrize("name", ["cholesky", "inv", "solve", "qr", "eigvalsh", "svdvals", "lstsq"])
def test_same_errors(gpu, any_acceleration, name, fault, tile):
    a = np.eye(N)
    a[7, 7] = fault

    def outcome(put):
        sides = [put(np.ones(N))] * (name in ("solve", "lstsq"))
        try:
            getattr(lp.linalg, name)(put(a), *sides, tile=tile)
        except ValueError as error:
            return type(error), str(error)

    assert outcome(gpu.put) == outcome(np.asarray)
    assert outcome(np.asarray) or fault == 0
