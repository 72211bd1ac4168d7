"""A strict fake of CuPy and nvmath that computes on the host.

It refuses what CuPy refuses: implicit conversion to NumPy, and NumPy operands. It counts transfers,
waits and memory in `device`. It computes at once, and `streams` looks for races.
On a Dask cluster, call `client.run(fake_cupy.install)`.
"""

import sys
from contextlib import contextmanager

from fake_cupy import bindings, cupy, cupyx  # noqa: F401
from fake_cupy.arrays import device

__all__ = ["device", "install", "installed"]

MODULES = cupy.MODULES | bindings.MODULES


def install():
    sys.modules.update(MODULES)
    from lambdapack.kernels.blas.cuda import rates as cuda_rates
    from lambdapack.runtime.gpu.survey import NOMINAL_RATES

    # The host's rates would steer plans to sizes that no GPU gets.
    cuda_rates._measured_rates[0] = NOMINAL_RATES


@contextmanager
def installed():
    """Install the fake in this process, with fresh counts and no memory limit."""
    hidden = {name: sys.modules[name] for name in MODULES if name in sys.modules}
    install()
    device.reset()
    try:
        yield device
    finally:
        for name in MODULES:
            sys.modules.pop(name, None)
        sys.modules.update(hidden)
