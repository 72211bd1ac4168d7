"""Checks of results that may be on a GPU, where reading a value synchronizes the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from lambdapack.kernels.device import translate_device_memory_errors
from lambdapack.kernels.tiles import is_on_gpu, namespace, to_host


@dataclass
class PendingChecks:
    """The checks collected in one `deferred_checks` block."""

    #: Set before a kernel call. It is called with any exception that the call's checks raise later.
    annotate: Callable[[Exception], None] | None = None
    #: Each check's function, its values, and `annotate` at the time that it was added.
    _checks: list[tuple[Callable[..., None], tuple, Any]] = field(default_factory=list)

    def add_check(self, validate: Callable[..., None], values: tuple[Any, ...]) -> None:
        # Copied, because a later kernel may overwrite the tile that a value is a view of.
        values = tuple(value.copy() if is_on_gpu(value) else value for value in values)
        self._checks.append((validate, values, self.annotate))

    def run_checks(self) -> None:
        """Fetch all values in one transfer, and run the checks in the order of the kernel calls."""
        checks, self._checks = self._checks, []
        fetched = _fetch_to_host([v for _, values, _ in checks for v in values if is_on_gpu(v)])
        for validate, values, annotate in checks:
            try:
                validate(*[next(fetched) if is_on_gpu(value) else value for value in values])
            except Exception as error:
                if annotate is not None:
                    annotate(error)
                raise


_pending: ContextVar[PendingChecks | None] = ContextVar("pending_checks", default=None)


def check(validate: Callable[..., None], *values: Any) -> None:
    """Call `validate`, which raises or warns, with host copies of `values`.

    The call is deferred if a value is a CuPy array and a `deferred_checks` block is open.
    """
    pending = _pending.get()
    if pending is not None and any(map(is_on_gpu, values)):
        pending.add_check(validate, values)
    else:
        validate(*map(to_host, values))


@contextmanager
def deferred_checks() -> Iterator[PendingChecks]:
    """Defer this thread's checks of GPU values until the block ends. Each task runs in one.

    Running out of device memory inside the block is a `DeviceError`.
    """
    pending = PendingChecks()
    token = _pending.set(pending)
    with translate_device_memory_errors():
        try:
            yield pending
        except Exception:
            # On the host an earlier failed check would have stopped the task before this error.
            pending.run_checks()
            raise
        else:
            pending.run_checks()
        finally:
            _pending.reset(token)


def _fetch_to_host(arrays: list[Any]) -> Iterator[Any]:
    """Yield host copies of device arrays of any dtypes, using a single transfer."""
    packed = [array.ravel().view("uint8") for array in arrays]
    data = to_host(namespace(arrays[0]).concatenate(packed))
    start = 0
    for array in arrays:
        yield data[start : start + array.nbytes].copy().view(array.dtype).reshape(array.shape)
        start += array.nbytes
