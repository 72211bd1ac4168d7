"""The names and hashes under which checkpoints and tuning records store shipped code.

`released.json` has two tables:

- `kernel_names` maps a kernel's function to its stored name. To rename a kernel, change only its
  key. Change the stored name only when the kernel's results change their meaning or layout: that
  invalidates the checkpoints of each program that calls it. The kernels in `lp.kernels` have no
  entry, since their Python names are public. All batched kernels share one.
- `format_1_hashes` maps a shipped program's identity to the hash that release 0.1.0 computed.
"""

import functools
import json
from pathlib import Path
from types import FunctionType
from typing import Any


@functools.cache
def _load_tables() -> dict[str, dict[str, str]]:
    return json.loads(Path(__file__).with_suffix(".json").read_text())


def get_stored_name(item: Any) -> str | None:
    """Return the stored name of a shipped kernel's function, or None for any other object."""
    if not isinstance(item, FunctionType):
        return None
    key = f"{item.__globals__.get('__name__')}.{item.__code__.co_qualname}"
    return _load_tables()["kernel_names"].get(key)


def get_format_1_hash(identity: str) -> str | None:
    return _load_tables()["format_1_hashes"].get(identity)
