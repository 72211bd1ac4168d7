"""CF attributes and MATLAB's layout are decoded."""

import io

import numpy as np
import pytest
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import lambdapack as lp
from lambdapack.storage import get_source, to_numeric_array
from lambdapack.storage.chunk_files import ChunkFiles

h5py = pytest.importorskip("h5py")

VALUES = np.array([[1.5, np.nan, 3.0], [4.0, 5.5, 0.5]])


@pytest.fixture(params=["zarr", "zarr in memory", "hdf5", "hdf5 in memory"])
def create_array(request, tmp_path):
    is_in_memory = request.param.endswith("memory")
    with h5py.File(io.BytesIO() if is_in_memory else tmp_path / "a.h5", "w") as file:

        def create_array(values, attributes):
            if request.param.startswith("zarr"):
                store = {} if is_in_memory else tmp_path / "a.zarr"
                return zarr.create_array(store, data=values, attributes=attributes)
            dataset = file.create_dataset("a", data=values)
            # As netCDF stores them.
            for key, value in attributes.items():
                dataset.attrs[key] = np.bytes_(value) if isinstance(value, str) else np.ravel(value)
            return dataset

        yield create_array


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"scale_factor": 0.5, "add_offset": 10.0, "_FillValue": -1}, [60, np.nan, 11]),
        ({"scale_factor": 100, "missing_value": -1}, [10_000, np.nan, 200]),
        ({"_FillValue": 2}, [100, -1, np.nan]),
        ({"_Unsigned": "true"}, [100, 255, 2]),
    ],
    ids=str,
)
def test_cf_attributes_are_decoded(create_array, attributes, expected):
    assert_array_equal(to_numeric_array(create_array(np.int8([100, -1, 2]), attributes)), expected)


def test_an_invalid_attribute_is_named(create_array):
    with pytest.raises(lp.FormatError, match="scale_factor="):
        to_numeric_array(create_array(VALUES, {"scale_factor": "half"}))


def test_filling_a_packed_array_removes_its_encoding(create_array):
    target = create_array(0 * VALUES, {"scale_factor": 2.0, "_FillValue": 3.0, "units": "m"})
    assert_array_equal(lp.save(VALUES, target), VALUES)
    assert list(target.attrs) == ["units"]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "uint8", "scale_factor": 0.5, "add_offset": -1.0, "_FillValue": 0},
        {"_FillValue": -9999.0},
        {"_FillValue": None, "missing_value": 1e20, "dtype": "float32"},
    ],
    ids=str,
)
def test_stores_of_xarray_are_decoded(tmp_path, zarr_format, encoding):
    xarray.Dataset({"a": (("i", "j"), VALUES)}).to_zarr(
        tmp_path, encoding={"a": encoding}, zarr_format=zarr_format, consolidated=False
    )
    assert_array_equal(lp.open(tmp_path / "a", chunks=2), VALUES)


def test_a_nan_fill_value_needs_no_decoding(tmp_path):
    dataset = xarray.Dataset({"a": (("i", "j"), VALUES)})
    dataset.to_zarr(tmp_path, encoding={"a": {"compressors": None}}, consolidated=False)
    assert isinstance(get_source(lp.open(tmp_path / "a")).reader, ChunkFiles)


def test_zeros_saved_to_an_open_zarr2_array_are_not_masked(tmp_path):
    attributes = {"_ARRAY_DIMENSIONS": ["i", "j"]}
    target = zarr.create_array(
        tmp_path / "a", shape=(2, 2), dtype=float, zarr_format=2, attributes=attributes
    )
    assert_array_equal(lp.save(np.eye(2), target), np.eye(2))


def test_matlab_files(tmp_path):
    path, matrix = tmp_path / "a.mat", np.arange(6.0).reshape(2, 3)
    pairs = np.rec.fromarrays([matrix.T, -matrix.T], names="real,imag")
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in {"A": matrix.T, "Z": pairs, "text": np.uint16([[104], [105]])}.items():
            matlab_class = "char" if name == "text" else "double"
            file.create_dataset(name, data=values).attrs["MATLAB_class"] = np.bytes_(matlab_class)
    assert_array_equal(lp.open(path / "A", chunks=2), matrix)
    assert_array_equal(lp.open(path / "Z", chunks=2), matrix * (1 - 1j))
    assert_allclose(lp.linalg.gram(path / "A", tile=2), matrix.T @ matrix)
    with pytest.raises(lp.FormatError, match="MATLAB class 'char'"):
        lp.open(path / "text")
    with pytest.raises(lp.FormatError, match="read-only"):
        lp.save(matrix, path / "B")
    with h5py.File(path, "r+") as file:
        assert_array_equal(lp.save(-matrix, file["A"]), -matrix)
        assert_array_equal(file["A"], -matrix.T)
