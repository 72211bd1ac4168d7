"""The fake `cupyx.errstate`. As in CuPy, its setting belongs to the thread."""

import threading
from contextlib import contextmanager

from fake_cupy.cupy import MODULES

_state = threading.local()


def geterr():
    return {"linalg": getattr(_state, "linalg", "ignore")}


@contextmanager
def errstate(*, linalg):
    assert linalg in ("ignore", "raise")
    previous, _state.linalg = geterr()["linalg"], linalg
    try:
        yield
    finally:
        _state.linalg = previous


vars(MODULES["cupyx"]).update(errstate=errstate, geterr=geterr)
