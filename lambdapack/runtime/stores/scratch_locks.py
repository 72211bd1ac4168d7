"""Scratch directories that can be deleted after their owner is killed.

The owner locks a file beside the directory, and the operating system releases the lock when the
owner dies. Locks may not work between hosts, so the file's name identifies the host, and only that
host's processes delete the directory.
"""

from __future__ import annotations

import hashlib
import shutil
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from uuid import uuid4

import locket

_PREFIX, _DISCARDED_SUFFIX = "lambdapack-", ".discarded"


def create_directory(parent: Path) -> tuple[Path, ExitStack]:
    """Return a new directory and its lock. Without file locks, it is never reclaimed."""
    directory, lock = parent / (_PREFIX + uuid4().hex[:16]), ExitStack()
    # Locked first, since other processes try the lock only once the directory exists.
    with suppress(OSError):
        lock.enter_context(locket.lock_file(_get_lock_path(directory), timeout=0))
    directory.mkdir(0o700)
    return directory, lock


def reclaim_directories(own_directory: Path) -> None:
    """Delete the siblings of `own_directory` whose owners were this user's dead local processes."""
    user = own_directory.stat().st_uid
    for directory in own_directory.parent.glob(_PREFIX + "*/"):
        lock_path = _get_lock_path(directory)
        with suppress(OSError, locket.LockError):
            if all(p.lstat().st_uid == user and not p.is_symlink() for p in (lock_path, directory)):
                with locket.lock_file(lock_path, timeout=0):
                    pass  # Windows cannot delete an open file.
                delete_directory(directory)


def delete_directory(directory: Path) -> None:
    """The lock file is deleted last, so that a later run completes an interrupted deletion."""
    with suppress(OSError):
        # The rename stops tasks that outlive a failure from adding files during the deletion.
        directory = directory.rename(directory.with_suffix(_DISCARDED_SUFFIX))
    # On Windows, a task may still have a file open.
    shutil.rmtree(directory, ignore_errors=True)
    if not directory.exists():
        _get_lock_path(directory).unlink(missing_ok=True)


def _get_lock_path(directory: Path) -> Path:
    host = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:12]
    return directory.with_name(f"{directory.name.removesuffix(_DISCARDED_SUFFIX)}.{host}.lock")
