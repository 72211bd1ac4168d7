"""The directory in which a run keeps tiles that do not fit in memory."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import time
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dask.utils import format_bytes

from lambdapack.config import get_setting
from lambdapack.errors import StoreError
from lambdapack.runtime.annotations import get_restrictions
from lambdapack.runtime.execution_context import list_workers
from lambdapack.runtime.stores.scratch_locks import (
    create_directory,
    delete_directory,
    reclaim_directories,
)
from lambdapack.runtime.worker.entry_points import find_missing_paths

if TYPE_CHECKING:
    from distributed import Client


class ScratchDirectory:
    """A new directory, which is deleted by `remove`, by garbage collection, or at exit."""

    def __init__(self, client: Client | None) -> None:
        configured = get_setting("scratch")
        if "://" in str(configured):
            raise StoreError(f"lambdapack.scratch must be a directory, not the URL {configured}")
        parent = Path(configured or _get_default_parent()).expanduser().absolute()
        try:
            parent.mkdir(parents=True, exist_ok=True)
            self.path, lock = create_directory(parent)
            reclaim_directories(self.path)
            if configured and not parent.stat().st_mode & 0o002:
                # Workers may run under another account of the directory's group.
                self.path.chmod(0o700 | parent.stat().st_mode & 0o2070)
        except OSError as error:
            raise StoreError(
                f"cannot use {parent} ({error.strerror}): set lambdapack.scratch"
            ) from error
        self._finalizer = weakref.finalize(
            ScratchDirectory, _remove_directory, self.path, lock, os.getpid()
        )
        weakref.finalize(self, _remove_when_unused, self._finalizer, client).atexit = False

    def remove(self) -> None:
        self._finalizer()

    def check_free_space(self, required_bytes: float) -> None:
        if (free_bytes := shutil.disk_usage(self.path).free) < required_bytes:
            raise StoreError(
                f"the job needs {format_bytes(int(required_bytes))} in {self.path.parent}, which "
                f"has {format_bytes(free_bytes)} free: set lambdapack.scratch to a larger disk"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the client's object keeps the directory.
        return Path, (self.path,)


def check_visible(client: Client | None, paths: list[str], remedy: str) -> None:
    """Refuse a job whose workers would not find its files."""
    if client is None or not paths:
        return
    # A worker that dies meanwhile is ignored.
    for address, missing in client.run(find_missing_paths, paths, on_error="ignore").items():
        if missing and (not get_restrictions() or address in list_workers(client)):
            raise StoreError(f"worker {address} does not see {missing[0]}: {remedy}")


def _get_default_parent() -> str:
    """Many Linux systems keep /tmp in memory, where scratch data would save none."""
    import psutil

    in_memory = {p.mountpoint for p in psutil.disk_partitions(all=True) if p.fstype == "tmpfs"}
    if tempfile.gettempdir() == "/tmp" and "/tmp" in in_memory and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return tempfile.gettempdir()


def _remove_directory(path: Path, lock: ExitStack, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        lock.close()
        delete_directory(path)


def _remove_when_unused(remove: weakref.finalize, client: Client | None) -> None:
    """Tasks submitted earlier, as by `persist`, may still read the directory."""
    pending = [s for s in list(client.futures.values()) if s.status == "pending"] if client else []

    def wait_and_remove() -> None:
        assert client is not None
        while any(s.status == "pending" and s.key in client.futures for s in pending):
            time.sleep(0.1)
        remove()

    if pending:
        threading.Thread(target=wait_and_remove, daemon=True).start()
    else:
        remove()
