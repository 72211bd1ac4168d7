"""The keywords that every program and routine takes."""

from __future__ import annotations

import os
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from lambdapack.config import get_setting
from lambdapack.errors import TilingError
from lambdapack.frontend.parameters import OPTIONS


@dataclass(frozen=True)
class CallOptions:
    tile: int | tuple[int, int] | None = None
    device: str | None = None
    out: Any = None
    overwrite: bool = False
    checkpoint: str | os.PathLike[str] | None = None
    recipe: Any = None
    progress: bool | None = None
    #: Not a keyword: the arguments of `reserve_memory` for a routine's earlier results.
    held_bytes: tuple[int, int] | None = None

    @staticmethod
    def pop_from_keywords(keywords: dict[str, Any]) -> CallOptions:
        """Remove the options from a call's keywords, and fill in the rest from the settings."""
        values = {name: keywords.pop(name) for name in _NAMES & keywords.keys()} if keywords else {}
        for name in ("tile", "device", "recipe", "progress"):
            if (value := get_setting(name, values.get(name))) is not None:
                values[name] = _parse_tile(value) if name == "tile" else value
        return CallOptions(**values) if values else _DEFAULTS


_NAMES, _DEFAULTS = frozenset(OPTIONS), CallOptions()


def _parse_tile(tile: Any) -> int | tuple[int, int]:
    def is_size(value: Any) -> bool:
        return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0

    if is_size(tile):
        return int(tile)
    if isinstance(tile, tuple | list) and len(tile) == 2 and all(map(is_size, tile)):
        return int(tile[0]), int(tile[1])
    raise TilingError(f"tile= takes a positive integer or a pair of them, not {tile!r}")
