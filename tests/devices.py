"""The `device` fixture: a test that takes it runs on the CPU, the fake CuPy and a real GPU."""

import contextlib
import functools
import sys
from dataclasses import dataclass

import dask
import fake_cupy
import numpy as np
import pytest

from lambdapack.errors import DeviceError
from lambdapack.kernels.device import require_cuda
from lambdapack.kernels.tiles import is_on_gpu, to_host


@dataclass(frozen=True)
class Device:
    #: What to pass as `device=`.
    name: str

    @property
    def xp(self):
        return np if self.name == "cpu" else sys.modules["cupy"]

    def put(self, array):
        """A copy on this device, in the same memory order."""
        return self.xp.array(array, order="K")

    def get(self, array):
        """The values on the host. The array must have stayed on this device."""
        assert is_on_gpu(array) == (self.name == "cuda")
        return to_host(array)


@functools.cache
def has_gpu():
    with contextlib.suppress(DeviceError):
        return require_cuda() is not fake_cupy.MODULES["cupy"]
    return False


@pytest.fixture
def fake_gpu():
    """Installs the fake, and gives its counts."""
    if has_gpu():
        pytest.skip("one process cannot run both CuPy and the fake")
    with fake_cupy.installed() as counts:
        yield counts


GPUS = ["fake", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    return _prepared(request)


@pytest.fixture(params=GPUS)
def gpu(request):
    return _prepared(request)


def _prepared(request):
    if request.param == "fake":
        request.getfixturevalue("fake_gpu")
        on_cluster = request.node.callspec.params.get("scheduler") == "cluster"
        if on_cluster or "client" in request.fixturenames:
            request.getfixturevalue("shared_cluster").run(fake_cupy.install)
    elif request.param == "cuda" and not has_gpu():
        pytest.skip("no GPU")
    return Device("cpu" if request.param == "cpu" else "cuda")


@pytest.fixture
def every_device(device):
    """Runs a test of NumPy arrays on each device, by making that the default."""
    with dask.config.set({"lambdapack.device": device.name}):
        yield


@pytest.fixture
def acceleration():
    """Turns the GPU's optional fast paths on."""
    with dask.config.set({"lambdapack.gpu-acceleration": True}):
        yield


@pytest.fixture(params=[False, True], ids=["default", "accelerated"])
def any_acceleration(request):
    with dask.config.set({"lambdapack.gpu-acceleration": request.param}):
        yield
