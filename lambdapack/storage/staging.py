"""A save first *stages* a complete copy of its array, and then *commits* it to the target."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from lambdapack.errors import FormatError, StoreError

#: Changes the target. It returns the array to read the values from, or None for the target.
Commit = Callable[[], Any]

#: The attribute of a Zarr or HDF5 array that distinguishes one write at a path from the next.
WRITE_ID = "lambdapack_write_id"
#: The attribute that names the staged copy while an array is being filled from it.
INCOMPLETE = "lambdapack_incomplete"


def check_complete(label: str, attributes: Any) -> None:
    if INCOMPLETE in attributes:
        raise FormatError(
            f"{label} was only partly written; the whole result was in {attributes[INCOMPLETE]}"
        )


@contextmanager
def keep_copy_on_failure(cleanup: ExitStack, target: object, copy: object) -> Iterator[None]:
    """If the body fails, cancel `cleanup`, which would delete `copy`, and name it in the error."""
    try:
        yield
    except FileExistsError:
        raise
    except BaseException as error:
        cleanup.pop_all()
        if not isinstance(error, Exception):
            raise
        message = f"cannot write {target} ({error}); the whole result is in {copy}"
        raise StoreError(message) from error


def create_staging_directory(target: Path, cleanup: ExitStack) -> Path:
    """Create a hidden directory that `cleanup` deletes, next to `target` so renames are atomic."""
    directory = Path(mkdtemp(".partial", f".{target.name[:100]}.", target.parent))
    cleanup.callback(_remove_directory, directory)
    # Workers may run under another account, and need the rights that they have in the parent.
    shutil.copymode(target.parent, directory)
    return directory


def sync_to_disk(path: Path) -> None:
    """Flush a file or a directory's files, so that a power failure cannot lose both versions."""
    for file_path in filter(Path.is_file, (path, *path.rglob("*"))):
        # Windows flushes only a writable descriptor.
        with file_path.open("r+b" if os.name == "nt" else "rb") as file:
            os.fsync(file.fileno())


def replace_path(path: Path, staged_path: Path) -> None:
    backup_path = staged_path.with_name("old")
    try:
        if path.exists():
            sync_to_disk(staged_path)
            shutil.copymode(path, staged_path)
        # One rename replaces a file, but a directory has to be moved aside first.
        if path.is_dir():
            path.rename(backup_path)
        staged_path.replace(path)
    finally:
        if backup_path.exists() and not path.exists():
            backup_path.rename(path)


def _remove_directory(directory: Path) -> None:
    # The rename stops tasks that outlive a failure from adding files during the removal.
    # Windows refuses it while one of them has a file open.
    with suppress(OSError):
        directory = directory.rename(directory.with_suffix(".discarded"))
    shutil.rmtree(directory, ignore_errors=True)
