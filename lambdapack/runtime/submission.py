"""Submits tasks to Dask with their priorities and preferred workers."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Mapping
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.typing import Key
from distributed import Client, Future, Scheduler, SchedulerPlugin

#: Marks the tasks whose worker restriction is only the plan's preference.
PLACEMENT_ANNOTATION = "lambdapack-placement"

#: For each client, the scheduler connection over which each plugin class was registered.
_registrations: weakref.WeakKeyDictionary[Client, dict[type, Any]] = weakref.WeakKeyDictionary()


def require_plugin(client: Client, plugin_class: type[SchedulerPlugin]) -> None:
    """Register an idempotent plugin, with no message unless the client has a new scheduler."""
    connections = _registrations.setdefault(client, {})
    if connections.get(plugin_class) is not client.scheduler_comm:
        client.register_plugin(plugin_class())
        connections[plugin_class] = client.scheduler_comm


def submit_nodes(
    client: Client,
    nodes: Mapping[Key, Any],
    priorities: Mapping[Key, float],
    workers: Mapping[Key, str] | None,
) -> dict[Key, Future]:
    """Other workers may steal a task, or replace the one in `workers` if that dies."""
    annotations: dict[str, Any] = {"priority": dict(priorities).get}
    if workers:
        require_plugin(client, PlacementPlugin)
        annotations |= {"workers": dict(workers).get, "allow_other_workers": True}
        annotations[PLACEMENT_ANNOTATION] = True
    layer = MaterializedLayer(nodes, annotations=annotations)
    graph = HighLevelGraph({"lambdapack": layer}, {"lambdapack": set()})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return dict(zip(nodes, client.get(graph, list(nodes), sync=False)))


class PlacementPlugin(SchedulerPlugin):
    """A task that found no running worker at all would wait forever for its preferred one."""

    name = PLACEMENT_ANNOTATION
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish == "no-worker":
            task = self._scheduler.tasks[key]
            if PLACEMENT_ANNOTATION in (task.annotations or ()):
                task.worker_restrictions = task.host_restrictions = None
