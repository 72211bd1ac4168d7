"""Applies the caller's `dask.annotate` to the choice of workers and to task priorities.

Dask itself adds these annotations to each task, but a task's own take precedence over them.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import dask
from dask.typing import Key

#: The scheduler's description of each worker, by address.
WorkerInfo = dict[str, dict[str, Any]]


def get_restrictions() -> dict[str, Any]:
    """Return the current annotations that affect where a task runs."""
    annotations = dask.get_annotations()
    if not (annotations.get("workers") or annotations.get("resources")):
        return {}
    names = ("workers", "resources", "allow_other_workers")
    return {name: annotations[name] for name in names if annotations.get(name)}


def is_annotated() -> bool:
    """Whether the caller asks Dask to restrict, order or repeat each task."""
    annotations = dask.get_annotations()
    return bool(get_restrictions() or annotations.get("priority") or annotations.get("retries"))


def select_workers(workers: WorkerInfo) -> WorkerInfo:
    """Return the workers that may run tasks. A callable annotation is left to the scheduler."""
    restrictions = {k: v for k, v in get_restrictions().items() if not callable(v)}
    names = list(map(_resolve_address, restrictions.get("workers", ())))
    selected = {
        address: worker
        for address, worker in workers.items()
        if (not names or any(name in names for name in (address, worker["name"], worker["host"])))
        and all(
            worker["resources"].get(resource, 0) >= amount
            for resource, amount in restrictions.get("resources", {}).items()
        )
    }
    return workers if not selected and restrictions.get("allow_other_workers") else selected


def is_pinned(workers: WorkerInfo) -> bool:
    """Whether tasks are bound to these addresses, so that a restarted worker cannot run them."""
    restrictions = get_restrictions()
    names = restrictions.get("workers")
    if not names or callable(names) or restrictions.get("allow_other_workers"):
        return False
    return not any(worker["host"] in names for worker in workers.values())


def combine_priorities(priorities: dict[Key, float]) -> dict[Key, float]:
    """Map priorities into (-0.5, 0.5) and add the annotated one, which then takes precedence."""
    annotated = dask.get_annotations().get("priority", 0)
    return {
        key: (annotated(key) if callable(annotated) else annotated)
        + priority / (2 + 2 * abs(priority))
        for key, priority in priorities.items()
    }


def _resolve_address(name: Any) -> Any:
    from distributed.comm import resolve_address

    with suppress(ValueError, TypeError, OSError):  # It names a worker or a host.
        return resolve_address(name)
    return name
