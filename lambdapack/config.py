"""Settings, which live in `dask.config` under `lambdapack`."""

from typing import Any

import dask.config

DEFAULTS: dict[str, Any] = {
    "tile": None,
    "device": None,
    "recipe": None,
    "progress": None,
    "task-seconds": 0.03,
    "measure-rates": True,
    "workers": None,
    "memory": None,
    "device-memory": None,
    "gpu-acceleration": False,
    "scratch": None,
    "cache": None,
}

dask.config.update_defaults({"lambdapack": DEFAULTS})


def get_setting(name: str, given: Any = None) -> Any:
    """Return `given` unless it is None, and otherwise the configured value of `name`."""
    if given is not None:
        return given
    # `dask.config.get` is too slow for a small call. Defaults that were registered inside a
    # `dask.config.set` block are removed when it exits.
    section = dask.config.config.get("lambdapack") or DEFAULTS
    return section[name] if name in section else section.get(name.replace("-", "_"), DEFAULTS[name])
