"""Conventions that separate stored values from logical values: CF packing and MATLAB's layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lambdapack.errors import FormatError
from lambdapack.storage.source import ArraySource, Shape, SourceWrapper

_PACKING_ATTRIBUTES = ("scale_factor", "add_offset")
_MASK_ATTRIBUTES = ("_FillValue", "missing_value")
CF_ATTRIBUTES = (*_PACKING_ATTRIBUTES, *_MASK_ATTRIBUTES, "_Unsigned")
#: Attributes that describe the stored values, and are invalid once those are replaced.
ENCODING_ATTRIBUTES = (
    *CF_ATTRIBUTES,
    *("valid_range", "valid_min", "valid_max", "actual_range"),
    "dtype",  # xarray's marker of booleans that are stored as int8
)


@dataclass(frozen=True, eq=False)
class CfDecodedSource(SourceWrapper):
    attributes: dict[str, Any]

    def _read(self, rows: slice, cols: slice) -> np.ndarray:
        return _decode_block(self.stored.read(rows, cols), self.attributes)


@dataclass(frozen=True, eq=False)
class TransposedSource(SourceWrapper):
    @property
    def chunks(self) -> Shape | None:
        return self.stored.chunks and self.stored.chunks[::-1]

    def _read(self, rows: slice, cols: slice) -> np.ndarray:
        return self.stored.read(cols, rows).T


def decode_cf(name: str, stored: ArraySource, attributes: Mapping[str, Any]) -> ArraySource:
    """Return a source of the values that xarray decodes from `stored` and its `attributes`."""
    encoding = {
        key: _parse_attribute(name, key, attributes[key])
        for key in CF_ATTRIBUTES
        if attributes.get(key) is not None
    }
    for key in _MASK_ATTRIBUTES:
        # xarray's default for floats, which changes no value.
        if key in encoding and np.isnan(encoding[key]).all():
            del encoding[key]
    if not encoding:
        return stored
    if stored.dtype.kind == "c" and encoding.keys() & _PACKING_ATTRIBUTES:
        raise FormatError(f"{name} is complex, for which CF defines no scale_factor or add_offset")
    dtype = _decode_block(np.empty((0, 0), stored.dtype), encoding).dtype
    return CfDecodedSource(stored.shape, dtype, stored, encoding)


def _parse_attribute(name: str, key: str, value: Any) -> Any:
    # netCDF stores a scalar as an array of length 1.
    values = np.ravel(value)
    if key == "_Unsigned":
        return "".join(values.astype(str)).lower()
    is_packing = key in _PACKING_ATTRIBUTES
    if values.dtype.kind not in "biufc" or (is_packing and values.size != 1):
        raise FormatError(f"{name} has the attribute {key}={value!r}; expected a number")
    if is_packing and values.dtype.kind != "f":
        # xarray decodes into the attribute's type, and an integer type overflows.
        values = values.astype(float)
    return values[0] if values.size == 1 else values


def _decode_block(block: np.ndarray, attributes: dict[str, Any]) -> np.ndarray:
    import xarray

    dataset = xarray.Dataset({"block": (("row", "column"), block, attributes)})
    return xarray.decode_cf(dataset, decode_times=False)["block"].to_numpy()
