"""Tile stores decide where tasks leave their outputs for one another: in memory or in files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from dask.typing import Key

from lambdapack.analysis import Page
from lambdapack.plan import FusedTask, SlotRef
from lambdapack.runtime.executors.base import Executor, Submission
from lambdapack.runtime.worker.loaders import DependencyRef, PageFileLoader, TileLoader
from lambdapack.runtime.worker.task import TaskSpec
from lambdapack.runtime.worker.task_output import TaskOutput
from lambdapack.storage.page_files import PageFile, write_pages

RESULTS_SUFFIX, TEMPORARIES_SUFFIX = ".results", ".temporaries"


class TileStore(ABC):
    """Connects each task to its parents' outputs, and records how to load each returned page."""

    #: Whether a task reads its parents' outputs as Dask dependencies.
    uses_dask_dependencies: bool
    #: The tasks of earlier runs whose temporaries may still be read.
    resumed_tasks: Collection[int] = ()

    def __init__(self, executor: Executor, create_spec: Callable[[FusedTask], TaskSpec]) -> None:
        """`create_spec` must provide loaders for a task's initial tiles."""
        self._executor, self._create_spec = executor, create_spec
        self.results: dict[Page, TileLoader] = {}

    def create_submission(self, task: FusedTask) -> Submission:
        spec = self._create_spec(task)
        for slot, source in task.imports.items():
            spec.loaders[slot] = self._create_loader(*source)
        # Dask learns durations by the prefix of a key, and shows it on its dashboard.
        key = (f"{task.name}-{self._executor.run_id}", task.number)
        self._assign_outputs(submission := Submission(task, spec, key, key))
        for slot, page in task.results.items():
            self.results[page] = self._create_loader(task.number, slot, True)
        return submission

    @abstractmethod
    def _assign_outputs(self, submission: Submission) -> None: ...

    @abstractmethod
    def _create_loader(self, task_number: int, slot: int, is_result: bool) -> TileLoader: ...

    @abstractmethod
    def finish_task(self, task_number: int) -> None: ...

    @abstractmethod
    def release_temporaries(self, task_number: int) -> None: ...


class MemoryTileStore(TileStore):
    uses_dask_dependencies = True

    def __init__(
        self,
        executor: Executor,
        create_spec: Callable[[FusedTask], TaskSpec],
        write_results: Callable[[dict[int, Page], TaskOutput], TaskOutput] | None,
    ) -> None:
        """Each task with results calls `write_results`, if given, with their pages by slot."""
        super().__init__(executor, create_spec)
        self._write_results = write_results
        self._temporary_keys: dict[int, Key] = {}
        self._result_keys: dict[int, Key] = {}

    def _assign_outputs(self, submission: Submission) -> None:
        task = submission.task
        if task.temporaries or not task.results:
            self._temporary_keys[task.number] = submission.key
        if task.temporaries and task.results:
            submission.results_key = (f"keep-{self._executor.run_id}", task.number)
        if task.results:
            self._result_keys[task.number] = submission.results_key
            if self._write_results:
                submission.spec.write_outputs = partial(self._write_results, task.results)

    def _create_loader(self, task_number: int, slot: int, is_result: bool) -> TileLoader:
        keys = self._result_keys if is_result else self._temporary_keys
        return DependencyRef(keys[task_number], slot)

    def finish_task(self, task_number: int) -> None:
        """The outputs are kept until their last reader has finished."""

    def release_temporaries(self, task_number: int) -> None:
        if task_number in self._temporary_keys:
            self._executor.release_key(self._temporary_keys.pop(task_number))


@dataclass(frozen=True)
class _PageFileWriter:
    stem: Path
    temporaries: list[int]
    results: list[int]
    #: For a checkpoint, the record of the task's kernel calls.
    record: Any

    def __call__(self, output: TaskOutput) -> TaskOutput:
        is_persistent = self.record is not None
        if self.temporaries:
            values = {slot: output[slot] for slot in self.temporaries}
            write_pages(self.stem.with_suffix(TEMPORARIES_SUFFIX), values, None, is_persistent)
        # Written last, since its record marks the task as complete.
        if self.results or is_persistent:
            values = {slot: output[slot] for slot in self.results}
            write_pages(self.stem.with_suffix(RESULTS_SUFFIX), values, self.record, is_persistent)
        return TaskOutput()


class FileTileStore(TileStore):
    """Dask sees no dependencies, so it keeps no lineage and a dead worker loses no output."""

    uses_dask_dependencies = False

    def __init__(
        self,
        executor: Executor,
        create_spec: Callable[[FusedTask], TaskSpec],
        directory: Path,
        create_record: Callable[[FusedTask], Any] | None = None,
    ) -> None:
        super().__init__(executor, create_spec)
        self._directory, self._create_record = directory, create_record
        self._file_prefix = uuid4().hex[:12]
        self._resumed_stems: dict[int, Path] = {}
        self._files: dict[tuple[int, bool], PageFile] = {}
        self._keys: dict[int, Key] = {}

    def resume_tasks(self, stems: dict[int, Path], results: dict[Page, SlotRef]) -> None:
        self.resumed_tasks = self._resumed_stems = stems
        self.results |= {page: self._create_loader(*source) for page, source in results.items()}

    def _get_stem(self, number: int) -> Path:
        return self._resumed_stems.get(number) or self._directory / f"{self._file_prefix}-{number}"

    def _assign_outputs(self, submission: Submission) -> None:
        task = submission.task
        record = self._create_record(task) if self._create_record else None
        submission.spec.write_outputs = _PageFileWriter(
            self._get_stem(task.number), [*task.temporaries], [*task.results], record
        )
        self._keys[task.number] = submission.key

    def _create_loader(self, task_number: int, slot: int, is_result: bool) -> TileLoader:
        if (key := (task_number, is_result)) not in self._files:
            suffix = RESULTS_SUFFIX if is_result else TEMPORARIES_SUFFIX
            self._files[key] = PageFile(self._get_stem(task_number).with_suffix(suffix))
        return PageFileLoader(self._files[key], slot)

    def finish_task(self, task_number: int) -> None:
        self._executor.release_key(self._keys.pop(task_number))

    def release_temporaries(self, task_number: int) -> None:
        self._files.pop((task_number, False), None)
        self._get_stem(task_number).with_suffix(TEMPORARIES_SUFFIX).unlink(missing_ok=True)
