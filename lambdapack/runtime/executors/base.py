"""The interface between the driver and whatever runs its tasks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from dask.typing import Key

from lambdapack.plan import FusedTask
from lambdapack.runtime.worker.task import TaskSpec


@dataclass(slots=True)
class Submission:
    task: FusedTask
    spec: TaskSpec
    key: Key
    #: The key of the task's results alone, so that its temporaries can be released earlier.
    results_key: Key


class Executor(Protocol):
    #: Input chunks and task outputs, or their futures.
    dependencies: dict[Key, Any]
    #: Makes this run's keys unique.
    run_id: str
    #: The maximum number of tasks that are submitted and unfinished.
    capacity: float
    #: Whether a task may be submitted before its dependencies have finished.
    waits_for_dependencies: bool

    def add_dependency(self, key: Key, value: Any) -> None:
        """Make a value of this process, or a future, available to tasks."""

    def submit_tasks(self, submissions: list[Submission]) -> None: ...

    def wait_for_tasks(self) -> list[FusedTask]:
        """Return at least one newly finished task, or raise a task's exception."""

    def release_key(self, key: Key) -> None: ...

    def fetch_values(self, keys: Iterable[Key]) -> dict[Key, Any]:
        """Return the values of dependencies in this process."""

    def fetch_widened_dtypes(self, keys: Iterable[Key]) -> dict[Key, dict[int, Any]]:
        """Wait for task outputs, and return the dtype of each slot of those that are widened."""

    def cancel_tasks(self) -> None: ...

    def close(self) -> None: ...
