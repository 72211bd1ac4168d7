"""The fake's array, and the counts of what it has cost."""

import threading
import weakref
from types import SimpleNamespace

import numpy as np

from fake_cupy import streams

#: Added to every device address, so that one cannot pass for a host address.
DEVICE_OFFSET = 1 << 60


class OutOfMemoryError(MemoryError):
    pass


class Device:
    """Counts since the last `reset`. Set `capacity` to limit the bytes in use."""

    def __init__(self):
        self._lock = threading.RLock()
        self.used = 0
        self.reset()

    def reset(self):
        self.uploads = self.downloads = self.synchronisations = self.tensor_core_products = 0
        self.uploaded_bytes = self.downloaded_bytes = 0
        self.peak = self.used
        self.capacity = None

    def count(self, **increments):
        with self._lock:
            for name, increment in increments.items():
                setattr(self, name, getattr(self, name) + increment)

    def allocate(self, owner, size):
        with self._lock:
            if self.capacity is not None and self.used + size > self.capacity:
                raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
            self.used += size
            self.peak = max(self.peak, self.used)
        weakref.finalize(owner, self.count, used=-size)


device = Device()
streams.on_wait = lambda: device.count(synchronisations=1)


def upload(host):
    """Move a NumPy array that nothing else holds to the device."""
    if host.dtype.char not in "?bBhHiIlLqQefdFD":
        raise ValueError(f"Unsupported dtype {host.dtype}")
    device.count(uploads=1, uploaded_bytes=host.nbytes)
    return ndarray(host)


def call(function, args, kwargs, is_work=True):
    """Run a NumPy function on device arrays. Taking a view is no work for the device."""
    inputs = []

    def unwrap(value):
        if isinstance(value, ndarray):
            inputs.append(value)
            return value._host if is_work else value._values
        if isinstance(value, np.ndarray):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        return type(value)(map(unwrap, value)) if type(value) in (list, tuple) else value

    def wrap(value):
        if isinstance(value, (list, tuple)):
            return getattr(value, "_make", type(value))(map(wrap, value))
        if not isinstance(value, (np.ndarray, np.generic)):
            return value
        for array in inputs:
            if value is array._values:
                return array
            if value.base is not None and value.base is _memory(array._values):
                return ndarray(value, base=array._owner)
        return ndarray(np.asarray(value))

    if function.__name__ in ("nonzero", "flatnonzero", "argwhere", "unique"):
        device.count(synchronisations=1)  # The result's size depends on the data.
    try:
        with np.errstate(all="ignore"):
            return wrap(function(*unwrap(args), **{key: unwrap(kwargs[key]) for key in kwargs}))
    finally:
        inputs.clear()  # The recursive functions are a cycle, which would keep them allocated.


def _memory(host):
    return host.base if isinstance(host.base, np.ndarray) else host


def _index(key):
    """CuPy takes NumPy arrays as indices, by uploading them. A mask makes it wait."""
    parts = [
        upload(part) if isinstance(part, np.ndarray) else part
        for part in (key if isinstance(key, tuple) else (key,))
    ]
    if any(isinstance(part, ndarray) and part.dtype == bool for part in parts):
        device.count(synchronisations=1)
    return tuple(parts)


def _unpickle(host):
    import fake_cupy

    fake_cupy.install()
    return upload(host.copy(order="K"))


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"  # Dask picks its functions by this.
    __array_priority__ = 100
    device = None  # The `cupy` module sets this.

    def __init__(self, host, base=None):
        self._values, self.base = host, base
        if base is None:
            device.allocate(self, host.nbytes)
            self._made = streams.current()._mark()

    @property
    def _owner(self):
        return self if self.base is None else self.base

    @property
    def _host(self):
        """The values, for work on the current stream."""
        streams.current()._require(self._owner._made)
        return self._values

    @property
    def __cuda_array_interface__(self):
        return self._host.__array_interface__

    @property
    def data(self):
        return SimpleNamespace(ptr=self._host.ctypes.data + DEVICE_OFFSET)

    @property
    def flags(self):
        flags = self._values.flags
        return SimpleNamespace(
            c_contiguous=flags.c_contiguous,
            f_contiguous=flags.f_contiguous,
            fnc=flags.fnc,
            forc=flags.forc,
            owndata=self.base is None,
        )

    def get(self, stream=None, order="C", out=None, blocking=True):
        device.count(downloads=1, downloaded_bytes=self.nbytes)
        with stream or streams.current() as stream:
            values = self._host.copy(order)
        if out is None:
            out = np.empty_like(values)
        elif (out.shape, out.dtype) != (self.shape, self.dtype) or not out.flags.forc:
            raise ValueError("get needs a contiguous array of the same shape and type")
        out[...] = 1  # until the host has waited
        stream._mark(then=lambda: np.copyto(out, values))
        if blocking:
            stream.synchronize()
        return out

    def set(self, arr, stream=None):
        if (arr.shape, arr.dtype) != (self.shape, self.dtype) or not self.flags.forc:
            raise ValueError("set needs a contiguous array of the same shape and type")
        device.count(uploads=1, uploaded_bytes=arr.nbytes)
        sent = arr.tobytes()

        def check_unchanged():
            if arr.tobytes() != sent:
                raise streams.Race("a host buffer changed while it was being uploaded")

        with stream or streams.current() as stream:
            self._host[...] = arr
            self._owner._made = stream._mark(then=check_unchanged)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return call(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function, types, args, kwargs):
        return call(function, args, kwargs)

    def __getitem__(self, key):
        key = _index(key)
        is_work = not all(isinstance(part, int | slice | None) for part in key)
        return call(np.ndarray.__getitem__, (self, key), {}, is_work)

    def __setitem__(self, key, value):
        call(np.ndarray.__setitem__, (self, _index(key), value), {})

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __deepcopy__(self, memo):
        return self.copy()

    def __reduce__(self):
        return _unpickle, (self.get(),)

    def __repr__(self):
        return f"<device {self._values!r}>"


def _attribute(name):
    return property(lambda self: getattr(self._values, name))


def _view(name):
    return property(lambda self: call(getattr, (self, name), {}, is_work=False))


def _method(name):
    return lambda *args, **kwargs: call(getattr(np.ndarray, name), args, kwargs)


def _download(name):
    return lambda self, *args: getattr(self.get(), name)(*args)


for _make, _names in {
    _attribute: "dtype itemsize nbytes ndim shape size strides",
    _view: "T imag mT real",
    _method: "all any argmax argmin argsort astype clip conj conjugate copy cumprod cumsum"
    " diagonal dot fill flatten max mean min nonzero prod ravel repeat reshape round squeeze"
    " sum swapaxes take trace transpose view",
    _download: "__bool__ __complex__ __float__ __format__ __int__ __str__ item tobytes tolist",
}.items():
    for _name in _names.split():
        setattr(ndarray, _name, _make(_name))
