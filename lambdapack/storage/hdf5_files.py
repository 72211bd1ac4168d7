"""Opening HDF5 files under the library's lock, and resolving links to a dataset's location."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lambdapack.errors import FormatError, StoreError

#: Options of `h5py.File`, in the order tried. The caller may hold the write lock, and a SWMR
#: writer admits only SWMR readers.
READ_OPTIONS: tuple[dict[str, Any], ...] = ({}, {"locking": False}, {"swmr": True})

#: A writer's lock is awaited until the file has been unmodified for this long.
LOCK_IDLE_TIMEOUT_SECONDS = 5.0
LOCK_TIMEOUT_SECONDS = 600.0
POLL_INTERVAL_SECONDS = 0.05
#: HDF5's default limit on the links that one lookup follows.
MAX_LINK_COUNT = 16

Validator = Callable[[Any, dict[str, Any]], None]

# The handles of one process must agree on their options. h5py serializes reads in any case.
_read_lock = threading.RLock()


def require_h5py() -> Any:
    try:
        import h5py
    except ImportError as error:
        raise ImportError("HDF5 files need h5py: pip install h5py hdf5plugin") from error
    return h5py


@contextmanager
def open_for_reading(path: str, validate: Validator | None = None) -> Iterator[Any]:
    """Open a file with the first `READ_OPTIONS` for which `validate(file, options)` succeeds."""
    errors = []
    for options in READ_OPTIONS:
        with _read_lock, ExitStack() as stack:
            try:
                file = stack.enter_context(require_h5py().File(path, "r", **options))
                if validate:
                    validate(file, options)
            except (FileNotFoundError, PermissionError):
                raise
            except OSError as error:
                errors.append(error)
                continue
            yield file
            return
    if isinstance(errors[0], StoreError):
        raise errors[0]
    raise FormatError(f"{path} cannot be read as HDF5: {errors[0]}") from errors[0]


def open_with_shared_lock(path: Path) -> Any:
    """Open a file for reading, once no other process has it open for writing."""
    start_time = modified_time = time.monotonic()
    last_mtime = path.stat().st_mtime_ns
    while True:
        try:
            return require_h5py().File(path, "r")
        except PermissionError:
            raise
        except OSError as error:
            now, mtime = time.monotonic(), path.stat().st_mtime_ns
            if mtime != last_mtime:
                modified_time, last_mtime = now, mtime
            # A concurrent save holds the lock before it writes a new file's signature.
            if not isinstance(error, BlockingIOError) and not require_h5py().is_hdf5(path):
                raise FormatError(f"{path} cannot be read as HDF5: {error}") from error
            is_idle = now - modified_time > LOCK_IDLE_TIMEOUT_SECONDS
            if is_idle or now - start_time > LOCK_TIMEOUT_SECONDS:
                raise StoreError(
                    f"cannot write {path}: it is locked by another handle or process ({error}); "
                    f"close that, or pass one of its open datasets as the target"
                ) from error
        time.sleep(POLL_INTERVAL_SECONDS)


def is_file_at_path(file: Any, path: Path) -> bool:
    """Return whether `path` still names the open `file`."""
    return path.exists() and os.path.samestat(os.fstat(file.id.get_vfd_handle()), path.stat())


def resolve_links(path: Path, name: str) -> tuple[Path, str]:
    """Return the file and the link-free name that `name` in the file `path` refers to."""
    h5py, label = require_h5py(), f"{path}/{name}"
    for _ in range(MAX_LINK_COUNT):
        parts = [part for part in name.split("/") if part not in ("", ".")]
        link = None
        if path.exists() and path.stat().st_size:
            with open_with_shared_lock(path) as file:
                index, link = _find_first_link(file, parts, label)
        if link is None:
            return path, "/".join(parts)
        is_relative = isinstance(link, h5py.SoftLink) and not link.path.startswith("/")
        name = "/".join([*(parts[:index] if is_relative else ()), link.path, *parts[index + 1 :]])
        if isinstance(link, h5py.ExternalLink):
            candidates = list_search_paths(link.filename, str(path), "HDF5_EXT_PREFIX")
            if not (linked_path := next(filter(os.path.isfile, candidates), None)):
                raise StoreError(f"{label} links to the file {link.filename}, which is missing")
            path = Path(linked_path).resolve()
    raise StoreError(f"{label} passes through more than {MAX_LINK_COUNT} links")


def list_search_paths(file_name: str, referrer: str, prefix_variable: str) -> list[str]:
    """List the paths at which HDF5 looks for a file that the file `referrer` names, in order."""
    directory = os.path.dirname(os.path.abspath(referrer))
    prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", directory)
    absolute = [file_name] if os.path.isabs(file_name) else []
    relative = os.path.basename(file_name) if absolute else file_name
    directories = [*filter(None, prefixes.split(os.pathsep)), directory, ""]
    directories.append(os.path.dirname(os.path.realpath(referrer)))
    return absolute + [os.path.join(parent, relative) for parent in directories]


def _find_first_link(file: Any, parts: list[str], label: str) -> tuple[int, Any]:
    """Return the index and value of the first soft or external link along `parts`, if any."""
    h5py, node = require_h5py(), file
    for index, part in enumerate(parts):
        if not isinstance(node, h5py.Group):
            raise NotADirectoryError(f"cannot write {label}: {node.name} is not a group")
        if not isinstance(link := node.get(part, getlink=True), h5py.HardLink):
            return index, link
        node = node[part]
    return len(parts), None
