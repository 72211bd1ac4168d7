"""The fake's `RawKernel`, which compiles the CUDA source for the host and runs it."""

import ctypes
import functools
import re
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from fake_cupy.arrays import ndarray

_SHIM = Path(__file__).with_name("cuda_shim.h")
#: The shim keeps the thread indices in global variables.
_lock = threading.Lock()


@functools.cache
def compile_source(code):
    names = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\)\s+)?(\w+)", code)
    code = re.sub(r"__shared__ (\w+) (\w+);", r"\1 &\2 = get_shared<\1>();", code)
    is_concurrent = int("__syncthreads" in code)
    launchers = "".join(
        f'extern "C" int launch_{name}(Dim3 *shape, void **values, long *sizes, long count) '
        f"{{ return run_grid({name}, shape, values, sizes, count); }}\n"
        for name in names
    )
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "kernels.so")
        options = ["-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
        options += ["-include", _SHIM, f"-DIS_CONCURRENT={is_concurrent}"]
        command = ["c++", "-std=gnu++14", *options, "-xc++", "-", "-o", library]
        subprocess.run(command, input=code + launchers, text=True, check=True)
        return ctypes.CDLL(library)


def pack_argument(value):
    """As CuPy passes it."""
    if isinstance(value, ndarray):
        return np.array(value._host.ctypes.data, np.uintp)
    assert type(value) in (int, float) or isinstance(value, np.generic), f"cannot pass {value!r}"
    return np.array(value)


class RawKernel:
    def __init__(self, code, name, enable_cooperative_groups=False):
        assert enable_cooperative_groups == ("__syncthreads" in code)
        self._code, self._name = code, name

    def __call__(self, grid, block, args):
        shape = np.array([(*grid, 1, 1)[:3], (*block, 1, 1)[:3]], np.uint32)
        assert shape.all() and shape[0, 1] < 2**16 and shape[1].prod() <= 1024, shape
        packed = [pack_argument(value) for value in args]
        values = np.array([value.ctypes.data for value in packed], np.uintp)
        sizes = np.array([value.nbytes for value in packed], np.long)
        with _lock:
            launch = compile_source(self._code)[f"launch_{self._name}"]
            status = launch(shape.ctypes, values.ctypes, sizes.ctypes, ctypes.c_long(len(args)))
        assert not status, f"{self._name} does not take arguments of {sizes} bytes"
