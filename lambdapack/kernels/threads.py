"""Limits the number of BLAS threads."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

_lock = threading.Lock()
#: The limit of each open `blas_threads` block.
_limits: list[int] = []
#: Each library's thread count before the first of those blocks.
_original_counts: list[int] = []


@functools.cache
def _get_libraries() -> list[Any]:
    # NumPy and SciPy each ship a BLAS, and threadpoolctl finds only those already loaded.
    import scipy.linalg.cython_blas  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _apply_lowest_limit() -> None:
    for library, original in zip(_get_libraries(), _original_counts):
        thread_count = min([original, *_limits])
        if library.num_threads != thread_count:
            # From 3.8, threadpoolctl ignores all threads but the first to set OpenBLAS's count.
            release = getattr(library, "clear_controlling_thread", lambda force: None)
            release(force=True)
            library.set_num_threads(thread_count)
            release(force=True)


def raise_blas_threads(count: int) -> AbstractContextManager[Any]:
    """Run BLAS on `count` threads even if it has fewer, as it does on Dask's workers."""
    from threadpoolctl import threadpool_limits

    return threadpool_limits(count, "blas") if count > 1 else nullcontext()


@contextmanager
def blas_threads(limit: int) -> Iterator[None]:
    """Run BLAS on at most `limit` threads, in the whole process.

    Any number of threads may be inside at once. The lowest of their limits applies, and the last
    to exit restores the original counts.
    """
    if limit < 1:
        raise ValueError(f"limit must be at least 1 BLAS thread, not {limit}")
    with _lock:
        if not _limits:
            _original_counts[:] = [library.num_threads for library in _get_libraries()]
        _limits.append(limit)
        _apply_lowest_limit()
    try:
        yield
    finally:
        with _lock:
            _limits.remove(limit)
            _apply_lowest_limit()
