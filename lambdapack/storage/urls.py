"""Operations on fsspec file systems that treat paths literally and create no buckets."""

from collections.abc import Iterable
from glob import has_magic
from typing import Any


def open_file_system(url: str, storage_options: dict[str, Any] | None) -> tuple[Any, str]:
    """Return the file system of `url`, with no cached listings, and the path in it."""
    import fsspec

    fs, root = fsspec.url_to_fs(url, **(storage_options or {}))
    fs.invalidate_cache()
    return fs, root.rstrip("/")


def get_local_file_system() -> Any:
    import fsspec

    return fsspec.filesystem("file")


def check_bucket(fs: Any, root: str) -> None:
    # Paths in an object store start with the bucket, and those in a directory tree with a slash.
    bucket = root.partition("/")[0]
    if bucket and not fs.exists(bucket):
        raise FileNotFoundError(
            f"cannot write {fs.unstrip_protocol(root)}: the bucket {bucket!r} does not exist, "
            f"or these credentials cannot access it"
        )


def make_directories(fs: Any, root: str) -> None:
    """Object stores have no directories, and `makedirs` there would create a bucket."""
    if root.startswith("/"):
        fs.makedirs(root, exist_ok=True)


def list_keys(fs: Any, root: str) -> list[str]:
    """List the files under `root`, relative to it, without directory markers."""
    fs.invalidate_cache()
    keys = (path.removeprefix(root).lstrip("/") for path in fs.find(root))
    return [key for key in keys if key and not key.endswith("/")]


def remove_keys(fs: Any, root: str, keys: Iterable[str]) -> None:
    paths = [f"{root}/{key}" for key in keys]
    # `rm` deletes in bulk, but expands glob characters.
    for path in filter(has_magic, paths):
        fs.rm_file(path)
    if literal_paths := [path for path in paths if not has_magic(path)]:
        fs.rm(literal_paths)
