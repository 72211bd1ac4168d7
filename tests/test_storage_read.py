import io
import json
import pickle
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import zarr

import lambdapack as lp
from lambdapack.errors import FormatError, LimitError, StoreError
from lambdapack.storage import get_source, raw, to_numeric_array
from lambdapack.storage.source import BLOCK_BYTES, choose_block_shape

A = np.random.default_rng(0).standard_normal((23, 17))
IRREGULAR = [[3, 20], [10, 1, 6]]


def assert_reads(array, expected):
    """Check the Dask array, and random blocks of its pickled source, against `expected`."""
    np.testing.assert_array_equal(array.compute(), expected)
    source = pickle.loads(pickle.dumps(get_source(array)))
    assert source.shape == expected.shape
    matrix = expected if expected.ndim == 2 else expected[:, None]
    rng = np.random.default_rng(1)
    for _ in range(8):
        rows, cols = (slice(*sorted(rng.integers(0, size + 1, 2))) for size in matrix.shape)
        block = source.read(rows, cols)
        assert block.dtype == expected.dtype.newbyteorder("=") and block.flags.writeable
        np.testing.assert_array_equal(block, matrix[rows, cols], strict=block.dtype == matrix.dtype)


@pytest.mark.parametrize(
    "a",
    [A, A.T, A[:, 0], A[:1], A[:0], A.astype(">f4"), A + 1j, A > 0, (A * 9).astype("i2")],
    ids=lambda a: f"{a.dtype.str}{a.shape}",
)
def test_npy(tmp_path, a):
    np.save(tmp_path / "a.npy", a)
    assert_reads(lp.open(tmp_path / "a.npy", chunks=7), a)


@pytest.mark.parametrize("order", "CF")
def test_any_view_of_a_memory_map(tmp_path, order, monkeypatch):
    monkeypatch.setattr(raw, "WINDOW_BYTES", 500)
    mapped = np.memmap(tmp_path / "raw", float, "w+", offset=4100, shape=A.shape, order=order)
    mapped[:] = A
    for index in np.s_[:, :], np.s_[3:20:2, 1:], np.s_[::-1, ::-3], np.s_[:, 4], np.s_[5]:
        assert_reads(to_numeric_array(mapped[index]), A[index])
        assert_reads(to_numeric_array(mapped[index].T), A[index].T)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_map_that_differs_from_its_path_is_read_from_memory(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, A)
    copy_on_write, replaced = np.load(path, mmap_mode="c"), np.load(path, mmap_mode="r")
    copy_on_write += 1
    np.testing.assert_array_equal(to_numeric_array(copy_on_write), A + 1)
    np.testing.assert_array_equal(to_numeric_array(replaced.copy()), A)
    lp.save(-A, path, overwrite=True)
    np.testing.assert_array_equal(to_numeric_array(replaced), A)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compressors": None},
        {"compressors": None, "serializer": zarr.codecs.BytesCodec(endian="big")},
        {"compressors": None, "shards": (10, 8)},
        {"zarr_format": 2},
        {"zarr_format": 2, "compressors": None, "order": "F", "dtype": ">f8"},
    ],
    ids=str,
)
def test_zarr_with_absent_chunks(tmp_path, options):
    options = {"dtype": float, "chunks": (5, 4), "fill_value": 7} | options
    stored = zarr.create_array(tmp_path / "a.zarr", shape=A.shape, **options)
    stored[:12] = A[:12]
    expected = np.vstack([A[:12], np.full((11, 17), 7)])
    assert_reads(lp.open(tmp_path / "a.zarr"), expected)
    assert get_source(to_numeric_array(stored)).chunks == (5, 4)


@pytest.mark.parametrize("fill", [-0.0, np.nan, None])
def test_an_absent_plain_chunk_has_the_bits_of_the_fill_value(tmp_path, fill):
    options = {"shape": (3,), "dtype": float, "compressors": None, "zarr_format": 2}
    stored = zarr.create_array(tmp_path / "a.zarr", fill_value=fill, **options)
    assert lp.open(tmp_path / "a.zarr").compute().tobytes() == stored[:].tobytes()


def test_zarr_group_and_memory(tmp_path):
    zarr.open_group(tmp_path / "g.zarr").create_array("v", data=A[0])
    assert_reads(lp.open(tmp_path / "g.zarr/v"), A[0])
    with pytest.raises(FormatError, match=r"group.*\(v\)"):
        lp.open(tmp_path / "g.zarr")
    np.testing.assert_array_equal(to_numeric_array(zarr.array(A)).compute(), A)


def test_hdf5(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("g/a", data=A, chunks=(5, 4), compression="gzip")
        assert_reads(to_numeric_array(dataset), A)
    assert_reads(lp.open(tmp_path / "a.h5"), A)
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["v"] = A[0].astype(">f8")
    assert_reads(lp.open(tmp_path / "a.h5/v"), A[0])
    with pytest.raises(FormatError, match="g/a, v"):
        lp.open(tmp_path / "a.h5")
    with h5py.File(io.BytesIO(), "w") as file:
        array = to_numeric_array(file.create_dataset("a", data=A))
    np.testing.assert_array_equal(array.compute(), A)


@pytest.mark.parametrize("name", ["a.npy", "a.zarr", "a.h5"])
def test_a_rewritten_or_removed_file_never_gives_stale_values(tmp_path, name):
    path = tmp_path / "data" / name
    old = lp.save(A, path)
    new = lp.save(-A, path, overwrite=True)
    assert old.name != new.name
    with pytest.raises(StoreError, match="rewritten"):
        old.compute()
    path.parent.rename(tmp_path / "elsewhere")
    with pytest.raises(StoreError, match="is gone"):
        new.compute()


def test_uncompressed_zarr_is_read_without_the_library_and_outlives_a_new_attribute(tmp_path):
    array = lp.save(A, tmp_path / "a.zarr")
    assert b"zarr.core" not in pickle.dumps(get_source(array))
    zarr.open_array(tmp_path / "a.zarr").attrs["units"] = "m"
    np.testing.assert_array_equal(array.compute(), A)


def test_only_unmodified_arrays_have_a_source():
    array = lp.from_function(lambda rows, cols: A[rows, cols], A.shape, chunks=10)
    assert get_source(array.copy()) is get_source(array) is not None
    assigned = array.copy()
    assigned[0, 0] = 1
    for other in assigned, array[1:], array + 0, array.T, array.persist(), da.ones(3), A:
        assert get_source(other) is None


def test_from_function():
    vector = lp.from_function(lambda rows, cols: np.arange(rows.start, rows.stop), 9, chunks=4)
    np.testing.assert_array_equal(vector.compute(), np.arange(9.0), strict=True)
    source = get_source(lp.from_function(lambda rows, cols: A[rows, cols], A.shape))
    assert not np.shares_memory(source.read(slice(None), slice(None)), A)
    with pytest.raises(ValueError, match=r"returned shape \(17, 23\)"):
        lp.from_function(lambda rows, cols: A.T, A.shape).compute()
    with pytest.raises(TypeError, match="complex128"):
        lp.from_function(lambda rows, cols: A * 1j, A.shape).compute()


@pytest.mark.parametrize("shape", [(10**5, 10**5), (10**8, 3), (3, 10**8), (10**9,)])
@pytest.mark.parametrize("unit", [None, (100, 3)])
def test_default_blocks_are_near_the_block_size(shape, unit):
    block = choose_block_shape(shape, np.dtype(float), unit and unit[: len(shape)])
    assert BLOCK_BYTES / 2 < np.prod(block) * 8 <= BLOCK_BYTES
    assert not unit or all(b % u == 0 or b == s for b, u, s in zip(block, unit, shape))


def test_nothing_is_unpickled(tmp_path):
    import numcodecs

    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(FormatError, match="not numbers"):
        lp.open(tmp_path / "a.npy")
    path = tmp_path / "a.zarr"
    zarr.create_array(path, shape=(2,), dtype=float, zarr_format=2, compressors=numcodecs.Pickle())
    with pytest.raises(FormatError, match="pickle"):
        lp.open(path)


def test_malformed_and_oversized_files(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, A)
    for content, message in (path.read_bytes()[:-1], "truncated"), (b"1,2\n", "not a .npy"):
        path.write_bytes(content)
        with pytest.raises(FormatError, match=message):
            lp.open(path)
    directory = tmp_path / "a.zarr"
    zarr.create_array(directory, shape=(4, 4), dtype=float, zarr_format=2)
    metadata = json.loads((directory / ".zarray").read_text())
    for field in "shape", "chunks":
        (directory / ".zarray").write_text(json.dumps(metadata | {field: [10**7, 10**7]}))
        with pytest.raises(LimitError, match="the limit is"):
            lp.open(directory)
    (directory / ".zarray").write_text(json.dumps(metadata | {"chunks": [0, 0]}))
    with pytest.raises(FormatError):
        lp.open(directory)
    with pytest.raises(FileNotFoundError):
        lp.open(tmp_path / "absent.zarr")
    with pytest.raises(FormatError, match="must end in"):
        lp.open(tmp_path / "a.xlsx")


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_objects_in_memory_become_numpy():
    pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    assert to_numeric_array(A) is A
    wrappers = list, np.matrix, np.ma.array, pd.DataFrame, xr.DataArray, lambda a: a.astype(">f8")
    for wrap in wrappers:
        result = to_numeric_array(wrap(A))
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, A, strict=True)
    mixed = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [True, False]})
    np.testing.assert_array_equal(to_numeric_array(mixed), [[1, 1], [np.nan, 0]])
    with pytest.raises(TypeError, match="column 'name'"):
        to_numeric_array(pd.DataFrame({"a": [1], "name": ["x"]}))
    assert isinstance(to_numeric_array(xr.DataArray(da.from_array(A))), da.Array)


def test_sparse_and_unknown_chunks_become_dense_and_known():
    blocks = da.from_array(A, chunks=6)
    for form in scipy.sparse.coo_matrix, scipy.sparse.csc_array, scipy.sparse.dia_array:
        np.testing.assert_array_equal(to_numeric_array(form(A)).compute(), A, strict=True)
    np.testing.assert_array_equal(to_numeric_array(scipy.sparse.coo_array(A[0])).compute(), A[0])
    np.testing.assert_array_equal(to_numeric_array(blocks.map_blocks(scipy.sparse.csr_array)), A)
    huge = to_numeric_array(scipy.sparse.eye_array(200_000))
    np.testing.assert_array_equal(huge[-3:, -3:].compute(), np.eye(3))
    unknown = blocks[blocks[:, 0] > 0]
    assert to_numeric_array(unknown).shape == A[A[:, 0] > 0].shape and np.isnan(unknown.shape[0])


def test_nonnumeric_and_masked_input_is_refused():
    with pytest.raises(ValueError, match="masked"):
        to_numeric_array(np.ma.masked_less(A, 0))
    with pytest.raises(ValueError, match="masked"):
        to_numeric_array(da.ma.masked_less(da.from_array(A), 0)).compute()
    for value in None, {}, [["1"]], np.array([1], object), np.array([1], "M8[s]"):
        with pytest.raises(TypeError, match="array of numbers"):
            to_numeric_array(value)


def test_masks_of_array_likes_are_not_dropped(tmp_path):
    masked = np.ma.masked_less(A, 0)

    class NetcdfVariable:
        def __array__(self, dtype=None, copy=None):
            return masked

    undeclared = da.from_array(A, chunks=9).map_blocks(np.ma.masked_less, 0, meta=A[:0, :0])
    generated = lp.from_function(lambda rows, cols: masked[rows, cols], A.shape)
    for x in NetcdfVariable(), list(masked), undeclared, generated:
        for options in {}, {"tile": 9}:
            with pytest.raises(ValueError, match="masked"):
                lp.linalg.gram(x, **options)
        for name in "a.npy", "a.zarr":
            with pytest.raises(ValueError, match="masked"):
                lp.save(x, tmp_path / name)


def test_chunks_may_be_wider_than_their_array_declares():
    halves = da.arange(4, chunks=2).map_blocks(lambda block: block / 2, dtype=int)
    assert lp.linalg.norm(halves, 1) == 3


@pytest.mark.parametrize("prefix", ["file://", "file://localhost", "file:"])
def test_file_urls(tmp_path, prefix):
    lp.save(A, f"{prefix}{tmp_path}/gr%C3%B6%C3%9Fe%20#1.npy")
    np.testing.assert_array_equal(lp.open((tmp_path / "größe #1.npy").as_uri()), A)


@pytest.mark.parametrize("layout", [{"chunks": IRREGULAR}, {"chunks": (1, 1), "shards": IRREGULAR}])
def test_rectilinear_zarr(tmp_path, layout):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        target = zarr.create_array(tmp_path, shape=A.shape, dtype=float, compressors=None, **layout)
        saved = lp.save(A, target)
    # Workers do not have the client's setting.
    assert_reads(saved, A)


def test_read_missing_chunks_is_respected(tmp_path):
    stored = zarr.create_array(tmp_path / "a", shape=(4,), dtype=float, compressors=None)
    with pytest.raises(zarr.errors.ChunkNotFoundError):
        to_numeric_array(stored.with_config({"read_missing_chunks": False})).compute()
    with zarr.config.set({"array.read_missing_chunks": False}):
        assert_reads(lp.save(0 * A, tmp_path / "b"), 0 * A)


def test_a_numpy_argument_imports_no_heavy_library():
    code = (
        f"import sys, numpy; "
        f"from lambdapack.storage import {to_numeric_array.__name__} as convert; "
        "convert(numpy.eye(2)); convert([1]); "
        "assert not {'dask.array', 'zarr', 'h5py', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
