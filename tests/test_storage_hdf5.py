"""HDF5's lock, links, open handles, virtual datasets and filters."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lambdapack as lp
from lambdapack.storage import hdf5_files, hdf5_output, to_numeric_array

h5py = pytest.importorskip("h5py")

A = np.arange(12.0).reshape(4, 3)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5_files, "LOCK_IDLE_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(hdf5_output, "READER_TIMEOUT_SECONDS", 0)
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file["a"] = A
    return tmp_path / "run.h5"


@contextmanager
def run_in_subprocess(path, setup, teardown=""):
    """Run `setup` in another process, and `teardown` there when the context exits."""
    code = f"import sys, h5py\n{setup}\nprint(flush=True)\nsys.stdin.read()\n{teardown}"
    command = [sys.executable, "-c", code, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield
        process.communicate()
    assert process.returncode == 0


def assert_datasets(path, **expected):
    with h5py.File(path) as file:
        assert set(file) == set(expected)
        for name, values in expected.items():
            assert_array_equal(file[name], values)


def test_a_file_that_this_process_writes_is_updated_in_place(path):
    with h5py.File(path, "r+") as file:
        dataset = file["a"]
        lp.linalg.gram(dataset, out=path / "gram")
        assert_array_equal(file["gram"], A.T @ A)
        lp.save(-A, path / "a", overwrite=True)
        dataset[0] = 7
        with pytest.raises(lp.StoreError, match="is open"):
            lp.save(A.T, path / "a", overwrite=True)
        with pytest.raises(lp.StoreError, match="open for writing"):
            lp.save(A, path, overwrite=True)
        file["later"] = A
    assert_datasets(path, a=np.vstack([[7, 7, 7], -A[1:]]), gram=A.T @ A, later=A)


def test_the_write_lock_of_another_process_is_respected(path):
    with run_in_subprocess(path, "file = h5py.File(sys.argv[1], 'r+')", "file['later'] = 1"):
        for target in path, path / "b":
            with pytest.raises(lp.StoreError, match="locked"):
                lp.save(A, target, overwrite=True)
    assert_datasets(path, a=A, later=1)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("has_reader", [False, True])
def test_overlapping_saves_of_threads_are_all_kept(path, has_reader):
    with h5py.File(path) if has_reader else nullcontext(), ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: lp.save(-A, path / name), "xyz"))
    assert_datasets(path, a=A, x=-A, y=-A, z=-A)
    assert os.listdir(path.parent) == [path.name]


def test_overlapping_saves_of_processes_are_all_kept(tmp_path):
    path = tmp_path / "new.h5"
    save = "for n in range(8): lp.save([n], f'{sys.argv[1]}/%s{n}')"
    setup = "import lambdapack as lp, dask.array\nprint(flush=True)\n"
    with run_in_subprocess(path, setup + save % "x"):
        for n in range(8):
            lp.save([n], path / f"y{n}")
    assert_datasets(path, **{f"{prefix}{n}": [n] for prefix in "xy" for n in range(8)})


def test_links_are_followed(path):
    with h5py.File(main_path := path.with_name("main.h5"), "w") as file:
        file["unrelated"] = A
        file["external"] = h5py.ExternalLink(path.name, "/")
        file["group/soft"] = h5py.SoftLink("/external/a")
        file["dangling"] = h5py.ExternalLink("absent.h5", "/")
        file["cycle"] = h5py.SoftLink("cycle")
    before = main_path.read_bytes()
    assert_array_equal(lp.save(A.T, main_path / "external/b"), A.T)
    assert_array_equal(lp.save(-A, main_path / "group/soft", overwrite=True), -A)
    for name, message in ("dangling/a", "absent.h5"), ("cycle", "links"), ("unrelated/a", "group"):
        with pytest.raises(OSError, match=message):
            lp.save(A, main_path / name)
    with pytest.raises(ValueError, match="same target twice"):
        lp.linalg.qr(A, out=(path / "q", main_path / "external/q"))
    assert_datasets(path, a=-A, b=A.T)
    assert main_path.read_bytes() == before


def test_a_replaced_dataset_keeps_its_attributes_and_dimension_scales(path):
    with h5py.File(path, "r+") as file:
        file["a"].attrs.update(units="m", scale_factor=2.0)
        for axis, name in enumerate("xy"):
            file[name] = np.arange(A.shape[axis])
            file[name].make_scale(name)
            file["a"].dims[axis].attach_scale(file[name])
    assert_array_equal(lp.save(A[:, :2], path / "a", overwrite=True), A[:, :2])
    lp.save(A[:, 0], path / "x", overwrite=True)
    with h5py.File(path) as file:
        assert file["a"].attrs["units"] == "m" and set(file) == set("axy")
        assert [dimension.keys() for dimension in file["a"].dims] == [["x"], []]
        assert_array_equal(file["a"].dims[0][0], A[:, 0])


def test_a_failed_update_keeps_the_file_and_the_result(path, monkeypatch):
    def fail_to_copy(source, dataset):
        dataset[0] = 0
        raise OSError("Input/output error")

    monkeypatch.setattr(hdf5_output, "copy_to_dataset", fail_to_copy)
    with pytest.raises(lp.StoreError, match="Input/output") as caught:
        lp.save(-A, path / "a", overwrite=True)
    assert_datasets(path, a=A)
    assert_array_equal(np.load(str(caught.value).rpartition(" is in ")[2]), -A)


def test_a_full_disk_leaves_the_file_readable(path):
    resource = pytest.importorskip("resource")
    large = np.ones((300, 300))
    lp.save(large, path / "b")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (large.nbytes * 3 // 2, limits[1]))
    try:
        with pytest.raises(lp.StoreError, match="too large"):
            lp.save(-large, path / "b", overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_datasets(path, a=A, b=large)


def write_virtual_dataset(path, source_file, source_name="a"):
    layout = h5py.VirtualLayout(A.shape, float)
    layout[:] = h5py.VirtualSource(source_file, source_name, A.shape)
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("a", layout)
    return path


def test_missing_virtual_sources_are_refused(path):
    inner = write_virtual_dataset(path.with_name("inner.h5"), path.name)
    outer = write_virtual_dataset(path.with_name("outer.h5"), str(inner))
    with pytest.raises(lp.StoreError, match="source dataset b"):
        lp.open(write_virtual_dataset(path.with_name("other.h5"), path.name, "b"))
    assert_array_equal(opened := lp.open(outer, chunks=2), A)
    path.unlink()
    for read in opened.compute, lambda: lp.open(outer):
        with pytest.raises(lp.StoreError, match=r"source file run\.h5"):
            read()


def test_workers_read_virtual_sources_that_are_relative_or_locked(path, client, monkeypatch):
    monkeypatch.chdir(path.parent)
    relative = write_virtual_dataset(path.parent / "other/relative.h5", path.name)
    assert_allclose(lp.linalg.gram(relative, tile=2), A.T @ A)
    absolute = write_virtual_dataset(path.parent / "other/absolute.h5", str(path))
    with h5py.File(path, "r+"):
        assert_allclose(lp.linalg.gram(absolute, tile=2), A.T @ A)


def test_workers_load_filter_plugins(path, client):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    with h5py.File(path, "w") as file:
        file.create_dataset("a", data=np.eye(64), **hdf5plugin.LZ4())
    assert_allclose(lp.linalg.gram(path, tile=32), np.eye(64))


def test_a_dataset_is_read_while_a_swmr_writer_appends(path):
    setup = (
        "file = h5py.File(sys.argv[1], 'w', libver='latest')\n"
        "dataset = file.create_dataset('a', data=[1.0, 2.0], maxshape=(None,))\n"
        "file.swmr_mode = True"
    )
    with run_in_subprocess(path, setup, "dataset.resize((5,))"):
        assert_array_equal(opened := lp.open(path), [1, 2])
        with h5py.File(path, swmr=True) as file:
            assert_array_equal(to_numeric_array(file["a"]), [1, 2])
    assert_array_equal(opened, [1, 2])
