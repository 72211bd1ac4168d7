import os
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import dask.array as da
import numpy as np
import psutil
import pytest
import zarr
from dask.callbacks import Callback

import lambdapack as lp
from lambdapack.errors import FormatError, LimitError, StoreError
from lambdapack.storage import (
    check_target,
    chunk_files,
    gather_array,
    shared_files,
    to_numeric_array,
    zarr_arrays,
)
from lambdapack.storage.outputs import save_arrays
from lambdapack.storage.page_files import write_pages

A = np.random.default_rng(0).standard_normal((23, 17))
NAMES = ["a.zarr", "a.npy", "a.h5", "a.csv", "a.mtx"]
RAGGED = ((1, 9, 0, 13), (10, 2, 5))


def create_failing_array(a=A):
    def read_block(rows, cols):
        if rows.stop == len(a):
            raise RuntimeError("the last rows fail")
        return -a[rows, cols]

    return lp.from_function(read_block, a.shape, chunks=5)


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def read_with_its_own_library(path):
    import scipy.io

    if path.suffix == ".h5":
        with pytest.importorskip("h5py").File(path) as file:
            return file["data"][...]
    return {
        ".zarr": lambda: zarr.open_array(path)[...],
        ".npy": lambda: np.load(path),
        ".csv": lambda: np.loadtxt(path, complex, delimiter=","),
        ".gz": lambda: np.loadtxt(path, complex, delimiter=","),
        ".mtx": lambda: scipy.io.mmread(path),
    }[path.suffix]()


@pytest.mark.parametrize("name", [*NAMES, "a.csv.gz"])
def test_round_trip(tmp_path, name):
    cases = [da.from_array(A, RAGGED), A.T, A[0], A[:1], (A + 1j / A).astype("c8"), A > 0]
    for number, x in enumerate(cases):
        path = tmp_path / str(number) / name
        np.testing.assert_array_equal(lp.save(x, path).compute(), np.asarray(x), strict=True)
        np.testing.assert_array_equal(read_with_its_own_library(path).reshape(x.shape), x)
        assert os.listdir(path.parent) == [name]


@pytest.mark.parametrize("name", NAMES)
def test_the_saved_array_does_not_alias_its_input(tmp_path, name):
    x = A.copy()
    saved = lp.save(x, tmp_path / name)
    x[0, 0] = gather_array(saved)[0, 1] = 7
    np.testing.assert_array_equal(saved.compute(), A)


def test_a_file_in_small_chunks_is_copied_in_few_tasks(tmp_path):
    np.save(tmp_path / "a.npy", A)
    keys = []
    with Callback(pretask=lambda key, *_: keys.append(key)):
        lp.save(lp.open(tmp_path / "a.npy", chunks=3), tmp_path / "b.npy")
    assert len(keys) <= 2
    np.testing.assert_array_equal(np.load(tmp_path / "b.npy"), A)


def test_invalid_arguments(tmp_path):
    with pytest.raises(TypeError, match="array first"):
        lp.save(tmp_path / "a.npy", A)
    for x in 3.0, np.ones((2, 2, 2)):
        with pytest.raises(ValueError, match="only vectors and matrices"):
            lp.save(x, tmp_path / "a.npy")


def test_saving_a_numpy_array_does_not_copy_it(tmp_path):
    x = np.ones((1000, 1000))
    lp.save(x[:1], tmp_path / "imports.npy")
    tracemalloc.start()
    lp.save(x, tmp_path / "x.npy")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 4


@pytest.mark.parametrize("name", NAMES[:3])
def test_empty_arrays(tmp_path, name):
    for shape in (0, 3), (3, 0), (0,):
        assert lp.save(np.ones(shape), tmp_path / name, overwrite=True).compute().shape == shape


def test_chunks_that_straddle_the_files_of_a_zarr_array(tmp_path, monkeypatch):
    monkeypatch.setattr(zarr_arrays, "choose_block_shape", lambda *_: (4, 6))
    triangle, written_paths, write_extents = np.tril(A), [], chunk_files.write_extents

    def record_path(path, *arguments):
        written_paths.append(path)
        write_extents(path, *arguments)

    monkeypatch.setattr(chunk_files, "write_extents", record_path)
    lp.save(da.from_array(triangle, RAGGED), tmp_path / "a.zarr")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a.zarr")[...], triangle)
    assert not (tmp_path / "a.zarr/c/0/2").exists()
    # Two hosts that wrote one file could lose data on NFS.
    assert len(written_paths) == len(set(written_paths)) > 5


@pytest.mark.parametrize("name", NAMES)
def test_a_failure_changes_nothing_and_the_target_may_be_the_input(tmp_path, name):
    path = tmp_path / name
    with pytest.raises(RuntimeError, match="last rows"):
        lp.save(create_failing_array(), path)
    assert snapshot_directory(tmp_path) == {}
    lp.save(A, path)
    before = snapshot_directory(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        lp.save(A, path)
    with pytest.raises(RuntimeError, match="last rows"):
        lp.save(create_failing_array(), path, overwrite=True)
    assert snapshot_directory(tmp_path) == before
    result = lp.save(lp.open(path, chunks=5).T, path, overwrite=True)
    np.testing.assert_array_equal(result.compute(), A.T)


def test_invalid_targets_are_refused(tmp_path):
    for name in "notes", "notes.zarr", "notes.npy":
        (tmp_path / name).mkdir()
        (tmp_path / name / "thesis.txt").write_text("keep")
    zarr.open_group(tmp_path / "group.zarr")
    for name in "notes", "notes.zarr", "notes.npy", "group.zarr":
        with pytest.raises(FileExistsError, match="never replaced"):
            check_target(tmp_path / name, overwrite=True)
    with pytest.raises(NotADirectoryError):
        check_target(tmp_path / "notes/thesis.txt/a.npy")
    with pytest.raises(LimitError, match=r"\.zarr"):
        check_target(tmp_path / "a.csv", shape=(10**5, 10**5))
    with pytest.raises(TypeError, match="not ndarray"):
        check_target(A)
    with pytest.raises(ValueError, match="declares a float64 chunk"):
        lp.save(da.ones(4).map_blocks(lambda x: x[1:], dtype=float), tmp_path / "a.npy")
    with pytest.raises(ValueError, match="also the dataset"):
        save_arrays([(A, tmp_path / "a.h5"), (-A, tmp_path / "a.h5/data")], overwrite=True)
    with pytest.raises(FormatError, match="only Zarr"):
        check_target("memory://bucket/run.h5/a")


@pytest.mark.parametrize("target", ["a.zarr", "a.npy"])
def test_a_chunk_that_is_wider_than_declared_is_not_truncated(tmp_path, target):
    x = da.arange(4, chunks=2).map_blocks(lambda block: block / 2 if block[0] else block, dtype=int)
    with pytest.raises(ValueError, match="computed a float64 chunk"):
        lp.save(x, tmp_path / target)


def test_a_link_is_followed_and_permissions_are_kept(tmp_path):
    lp.save(A, tmp_path / "real.npy")
    (tmp_path / "real.npy").chmod(0o600)
    (tmp_path / "link.npy").symlink_to("real.npy")
    lp.save(-A, tmp_path / "link.npy", overwrite=True)
    np.testing.assert_array_equal(np.load(tmp_path / "real.npy"), -A)
    assert (tmp_path / "real.npy").stat().st_mode & 0o777 == 0o600


def test_members_of_groups(tmp_path):
    group = zarr.open_group(tmp_path / "g.zarr", zarr_format=2)
    lp.save(A, tmp_path / "g.zarr/a")
    np.testing.assert_array_equal(group["a"][...], A)
    lp.save(A, tmp_path / "new.zarr/inner/a")
    np.testing.assert_array_equal(zarr.open_group(tmp_path / "new.zarr", mode="r")["inner"]["a"], A)
    first = lp.save(A, tmp_path / "f.h5/g/a")
    lp.save(A.T, tmp_path / "f.h5/g/b")
    np.testing.assert_array_equal(first.compute(), A)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        lp.save(A, tmp_path / "f.h5/g/b")
    with pytest.raises(FileExistsError, match="group"):
        lp.save(A, tmp_path / "f.h5/g", overwrite=True)


@pytest.fixture(params=["zarr", "shards", "zarr 2", "memory", "hdf5"])
def target(request, tmp_path, monkeypatch):
    monkeypatch.setattr("lambdapack.storage.source.BLOCK_BYTES", 400)
    if request.param == "hdf5":
        with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
            yield file.create_dataset("a", data=A, chunks=(5, 4), compression="gzip")
        return
    options = {"shards": {"shards": (10, 8)}, "zarr 2": {"zarr_format": 2}}.get(request.param, {})
    store = {} if request.param == "memory" else tmp_path / "a.zarr"
    yield zarr.create_array(store, data=A, chunks=(5, 4), **options)


def test_an_open_array_is_filled_only_after_success(target, tmp_path):
    target.attrs["unit"] = "m"
    with pytest.raises(RuntimeError, match="last rows"):
        lp.save(create_failing_array(), target)
    with pytest.raises(TypeError, match="cannot hold complex128"):
        lp.save(A * 1j, target)
    with pytest.raises(ValueError, match="shape"):
        lp.save(A.T, target)
    np.testing.assert_array_equal(target[...], A)
    result = lp.save(lp.storage.to_numeric_array(target)[::-1].rechunk(RAGGED), target)
    np.testing.assert_array_equal(target[...], A[::-1])
    np.testing.assert_array_equal(result.compute(), A[::-1])
    assert dict(target.attrs) == {"unit": "m"} and not list(tmp_path.glob(".*"))


def test_a_half_filled_array_is_marked_and_the_result_kept(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    target = zarr.create_array(tmp_path / "a.zarr", data=A)
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="No space") as caught:
        patch.setattr(zarr_arrays, "write_region", raise_disk_full)
        lp.save(-A, target)
    with pytest.raises(FormatError, match="partly written"):
        lp.open(tmp_path / "a.zarr")
    copy_path = str(caught.value).rpartition(" is in ")[2]
    np.testing.assert_array_equal(lp.save(copy_path, target).compute(), -A)
    with pytest.raises(PermissionError):
        check_target(zarr.open_array(tmp_path / "a.zarr", mode="r"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_peak_memory_depends_on_the_chunk_size(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", float, (6000, 6000))
    code = """
import re, dask.array, zarr, lambdapack as lp
peak = lambda: int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])
a = lp.open("a.npy", chunks=1000)
before = peak()
with dask.config.set(num_workers=2):
    assert lp.save(a + 1, "a.zarr").sum().compute() == 6000**2
print(peak() - before)
"""
    kilobytes = int(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    assert kilobytes < 130_000, "the matrix has 288 MB"


@pytest.fixture(scope="module")
def s3():
    """The storage options of a mock S3 server on loopback, which has a bucket named `bucket`."""
    s3fs = pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        options = {"key": "test", "secret": "test", "endpoint_url": endpoint}
        s3fs.S3FileSystem(**options).mkdir("bucket")
        yield options
        server.stop()


@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_urls(scheme, request):
    import fsspec

    options = request.getfixturevalue("s3") if scheme == "s3" else None
    url = f"{scheme}://bucket/{uuid4().hex}/a.zarr"
    fs, root = fsspec.url_to_fs(url, **(options or {}))
    with pytest.raises(RuntimeError, match="last rows"):
        lp.save(create_failing_array(), url, storage_options=options)
    with pytest.raises(FileNotFoundError):
        lp.open(url, storage_options=options)
    lp.save(da.from_array(A, RAGGED), url, storage_options=options)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        lp.save(A, url, storage_options=options)
    with pytest.raises(FileExistsError, match="never replaced"):
        lp.save(A, url.removesuffix("/a.zarr"), overwrite=True, storage_options=options)
    with pytest.raises(RuntimeError, match="last rows"):
        lp.save(create_failing_array(), url, overwrite=True, storage_options=options)
    for expected in A.T, A:
        x = lp.open(url, storage_options=options).T
        result = lp.save(x, url, overwrite=True, storage_options=options)
        np.testing.assert_array_equal(result.compute(), expected)
    opened = zarr.open_array(url, storage_options=options)
    np.testing.assert_array_equal(lp.save(-result, opened).compute(), -A)
    fs.invalidate_cache()
    assert [name.removeprefix(root) for name in fs.find(root)] == ["/c/0/0", "/zarr.json"]


@pytest.mark.parametrize("name", ["run[1]", "run?", "run*"])
def test_glob_characters_in_a_url_are_literal(s3, name):
    prefix = f"s3://bucket/{uuid4().hex}"
    url, options = f"{prefix}/{name}.zarr", {"overwrite": True, "storage_options": s3}
    neighbor = lp.save(A, f"{prefix}/run1.zarr", **options)
    # Zarr deletes the key of an all-zero chunk.
    for values in 0 * A, A, -A:
        np.testing.assert_array_equal(lp.save(values, url, **options).compute(), values)
    target = zarr.open_array(url, storage_options=s3)
    np.testing.assert_array_equal(lp.save(0 * A, target).compute(), 0 * A)
    np.testing.assert_array_equal(neighbor.compute(), A)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_of_two_overlapping_saves_to_a_url_the_later_is_kept(scheme, zarr_format, request):
    options = {"storage_options": request.getfixturevalue("s3")} if scheme == "s3" else {}
    url = f"{scheme}://bucket/{uuid4().hex}.zarr"
    zarr.create_array(url, data=0 * A + 1, zarr_format=zarr_format, **options)

    def save_meanwhile(rows, cols):
        lp.save(-A, url, overwrite=True, **options)
        return A[rows, cols]

    with pytest.raises(StoreError, match="a later save"):
        lp.save(lp.from_function(save_meanwhile, A.shape), url, overwrite=True, **options)
    np.testing.assert_array_equal(lp.open(url, **options), -A)


def test_a_missing_bucket_is_refused_and_directory_markers_are_ignored(s3):
    import s3fs

    fs = s3fs.S3FileSystem(**s3)
    with pytest.raises(FileNotFoundError, match="bucket 'buckte'"):
        lp.save(A, "s3://buckte/a.zarr", storage_options=s3)
    assert fs.ls("", refresh=True) == ["bucket"]
    fs.call_s3("put_object", Bucket="bucket", Key="marked.zarr/")
    lp.save(A, "s3://bucket/marked.zarr", storage_options=s3)
    fs.call_s3("put_object", Bucket="bucket", Key="marked.zarr/c/")
    for values in -A, A:
        saved = lp.save(values, "s3://bucket/marked.zarr", overwrite=True, storage_options=s3)
        np.testing.assert_array_equal(saved.compute(), values)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("scheme", ["local", "memory", "s3"])
def test_an_xarray_store_stays_valid(tmp_path, scheme, zarr_format, request):
    import xarray

    options = {"storage_options": request.getfixturevalue("s3")} if scheme == "s3" else {}
    root = f"{tmp_path}/g.zarr" if scheme == "local" else f"{scheme}://bucket/{uuid4().hex}"
    variables = {"a": (("i", "j"), A, {"units": "m"}), "b": (("i", "j"), A), "v": ("i", A[:, 0])}
    packing = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -1}
    xarray.Dataset(variables).to_zarr(
        root, zarr_format=zarr_format, consolidated=True, encoding={"a": packing}, **options
    )
    expected = {"a": np.tril(A), "b": A[:, :5], "v": 0 * A[:, 0], "new": A.T, "x/y/deep": A}
    for name in "a", "new", "x/y/deep":
        with pytest.raises(RuntimeError, match="last rows"):
            lp.save(create_failing_array(), f"{root}/{name}", overwrite=True, **options)
    for name, values in expected.items():
        saved = lp.save(values, f"{root}/{name}", overwrite=True, **options)
        np.testing.assert_array_equal(saved.compute(), values)
    tree = xarray.open_datatree(root, engine="zarr", consolidated=True, **options)
    for name, values in expected.items():
        np.testing.assert_array_equal(tree[name], values)
    assert tree["a"].dims == ("i", "j") and tree["b"].dims == ("i", "b_dim_1")
    assert tree["a"].attrs["units"] == "m"
    with pytest.raises(FileExistsError, match="inside the Zarr array"):
        lp.save(A, f"{root}/a/inner", **options)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_concurrent_saves_are_all_consolidated(tmp_path):
    zarr.open_group(tmp_path, mode="w").create_group("inner")
    zarr.consolidate_metadata(tmp_path, "inner")
    zarr.consolidate_metadata(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: lp.save(A, tmp_path / "inner" / name), "abcd"))
    for group in (
        zarr.open_consolidated(tmp_path)["inner"],
        zarr.open_consolidated(tmp_path / "inner"),
    ):
        assert sorted(group.array_keys()) == list("abcd")


def test_no_target_changes_before_every_array_is_computed(tmp_path):
    url = f"memory://{uuid4().hex}"
    lp.save(A, url)
    for target in zarr.create_array(tmp_path / "a.zarr", data=A), url:
        with pytest.raises(RuntimeError, match="last rows"):
            save_arrays([(-A, target), (create_failing_array(), f"{url}.zarr")], overwrite=True)
        np.testing.assert_array_equal(to_numeric_array(target), A)


@pytest.mark.parametrize("name", ["a.npy", "a.h5"])
def test_no_two_tasks_of_other_hosts_write_one_segment(tmp_path, monkeypatch, name):
    """On NFS, two hosts that write to one page overwrite each other's bytes."""
    segment_bytes, written_segments = 256, []
    write_extents = shared_files.write_extents

    def record_segments(path, extents):
        extents = list(extents)
        offsets = (offset + n for offset, data in extents for n in range(len(data)))
        written_segments.extend({(path, offset // segment_bytes) for offset in offsets})
        write_extents(path, extents)

    monkeypatch.setattr(shared_files, "SEGMENT_BYTES", segment_bytes)
    monkeypatch.setattr(shared_files, "get_host_id", uuid4)
    monkeypatch.setattr(shared_files, "write_extents", record_segments)
    saved = lp.save(da.from_array(np.tril(A), RAGGED), tmp_path / name)
    np.testing.assert_array_equal(saved.compute(), np.tril(A))
    assert len(written_segments) == len(set(written_segments)) > 5
    assert os.listdir(tmp_path) == [name]


def test_files_are_closed_before_they_are_renamed(tmp_path, monkeypatch):
    """Windows refuses to rename an open file."""
    replace = os.replace

    def replace_if_closed(source, destination):
        open_paths = {file.path for file in psutil.Process().open_files()}
        assert not open_paths & {str(source), str(destination)}
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_if_closed)
    write_pages(tmp_path / "pages", {0: A})
    for name in NAMES * 2:
        lp.save(A, tmp_path / name, overwrite=True)


def test_on_a_cluster_whose_worker_is_killed(tmp_path, s3, monkeypatch):
    from distributed import Client

    h5py = pytest.importorskip("h5py")
    killed = tmp_path / "killed"

    def read_block(rows, cols, a=A):
        if rows.stop == len(a) and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return a[rows, cols]

    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with (
        Client(n_workers=1, threads_per_worker=2, **loopback),
        h5py.File(tmp_path / "o.h5", "w") as file,
        h5py.File(tmp_path / "flagged.h5", "w", libver="latest") as flagged,
    ):
        # The workers keep the directory in which they started.
        monkeypatch.chdir(tmp_path)
        x = lp.from_function(read_block, A.shape, chunks=5)
        sharded = zarr.create_array("s.zarr", data=-A, chunks=(5, 4), shards=(10, 8))
        datasets = [each.create_dataset("a", data=-A) for each in (file, flagged)]
        for target in *NAMES[:3], sharded, *datasets:
            x = lp.save(x, target).rechunk(RAGGED)
        x = lp.save(x, "s3://bucket/cluster.zarr", storage_options=s3)
        np.testing.assert_array_equal(x.compute(), A)
    assert killed.exists()
