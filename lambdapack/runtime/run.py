"""One run of a program, from its arguments to its results. Every run takes this path."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from lambdapack.analysis import Page
from lambdapack.errors import LimitError, MemoryLimitError
from lambdapack.ir import ProgramIR
from lambdapack.plan import CompletedWork, FusedTask, Job, Plan, StorageTier, make_plan
from lambdapack.runtime.arrays import create_dask_locator
from lambdapack.runtime.assembly import ResultAssembler
from lambdapack.runtime.checkpoint import Checkpoint, describe_task
from lambdapack.runtime.compatibility import check_kernels
from lambdapack.runtime.driver import run_tasks
from lambdapack.runtime.execution_context import (
    ExecutionContext,
    get_cached_context,
    guard_submission,
    query_cluster_context,
)
from lambdapack.runtime.executors.base import Executor
from lambdapack.runtime.executors.local import LocalExecutor
from lambdapack.runtime.gpu import open_session, select_device
from lambdapack.runtime.inputs import (
    Locator,
    create_block_locator,
    create_source_locator,
    create_tile_loader,
    find_vector_matrices,
)
from lambdapack.runtime.jobs import describe_job
from lambdapack.runtime.options import CallOptions
from lambdapack.runtime.recording import RunRecord, begin_record
from lambdapack.runtime.results import collect_dask_results, collect_local_results
from lambdapack.runtime.stores.scratch import ScratchDirectory, check_visible
from lambdapack.runtime.stores.tile_store import FileTileStore, MemoryTileStore, TileStore
from lambdapack.runtime.view import MatrixView
from lambdapack.runtime.worker.loaders import (
    ConvertingLoader,
    DependencyRef,
    TileLoader,
    ZerosLoader,
)
from lambdapack.runtime.worker.task import ResultTypes, SlotLoaders, TaskSpec
from lambdapack.storage import ArraySource, get_source, save

if TYPE_CHECKING:
    from lambdapack.runtime.dataflow.launch import DataflowLaunch

#: Submitting this many kernel calls would alone take hours.
MAX_RUN_CALLS = 10**9


def run_program(
    program: ProgramIR,
    inputs: Sequence[MatrixView],
    scalars: dict[str, Any],
    options: CallOptions,
    gather: bool = True,
    may_merge: bool = False,
) -> list[Any]:
    """Return the program's results. Without `gather`, those on a cluster or on disk stay there.

    With `may_merge`, a chunk of a result on a cluster may have several tiles.
    """
    context = get_cached_context()
    job = describe_job(program, inputs, scalars, options, context)
    if context.client and not context.workers and not _is_inline(job):  # The context was cached.
        context = query_cluster_context(context.client)
        job = describe_job(program, inputs, scalars, options, context)
    checkpoint = None if options.checkpoint is None else Checkpoint(options.checkpoint)
    if checkpoint:
        checkpoint.check_job(job)
        recipe = checkpoint.get_recipe(job, is_given=options.recipe is not None)
        job = replace(job, tile=job.tile or checkpoint.tiles, recipe=recipe)
        job = select_device(job, options.device, inputs, context.client)
    plan = make_plan(job)
    if context.skip_program:
        return context.skip_program(plan, gather)
    if plan.call_count > MAX_RUN_CALLS:
        raise LimitError(
            f"{plan.program.name} would make {plan.call_count:,} kernel calls, and a run is "
            f"limited to {MAX_RUN_CALLS:,}: use larger tiles than {plan.tiles}"
        )
    plan.validate_program()
    with ExitStack() as cleanup:
        run = _ProgramRun(plan, context, list(inputs), cleanup)
        return run.compute_results(checkpoint, gather, may_merge, options.progress)


def _is_inline(job: Job) -> bool:
    try:
        return job.is_local and not job.is_persistent and make_plan(job).is_inline
    except MemoryLimitError:  # The cluster may have grown since it was last queried.
        return False


class _ProgramRun:
    def __init__(
        self, plan: Plan, context: ExecutionContext, inputs: list[MatrixView], cleanup: ExitStack
    ) -> None:
        self._plan, self._context, self._inputs, self._cleanup = plan, context, inputs, cleanup
        self._client = None if plan.is_inline else context.client
        #: By input number, except for arrays that tasks of this process read in place.
        self._locators: dict[int, Locator] = {}
        self._get_slot_factory: Callable[[FusedTask], Any] | None = None

    def compute_results(
        self,
        checkpoint: Checkpoint | None,
        gather: bool,
        may_merge: bool,
        show_progress: bool | None,
    ) -> list[Any]:
        plan, client, cleanup = self._plan, self._client, self._cleanup
        is_on_disk = plan.tier is StorageTier.DISK
        shares_memory = not (client or is_on_disk)
        is_gathered = plan.job.is_local and (gather or shares_memory)
        assembler = ResultAssembler(plan)
        # Tasks write straight into the result arrays where they can.
        is_direct = is_gathered and shares_memory
        pickled_sites = self._check_cluster() if client else b""
        if plan.job.uses_gpu:
            get_region = assembler.get_target_region if is_direct else None
            self._get_slot_factory = open_session(plan, self._inputs, client, cleanup, get_region)
        record = begin_record(plan)
        scratch = self._create_scratch(checkpoint, keep=not is_gathered) if is_on_disk else None
        executor = self._create_executor(pickled_sites, record)
        tilings = plan.layout.tilings
        try:
            if plan.is_dataflow:
                self._create_locators(executor)
                progress_bar = self._open_progress_bar(show_progress, None)
                launch = self._create_launch(executor, may_merge and not is_gathered)
                on_progress = bool if progress_bar is None else progress_bar.update
                results = launch.run_ranks(pickled_sites, record, on_progress)
                tilings = launch.chunk_tilings
            else:
                write_results = assembler.write_results if is_direct else None
                store, progress = self._open_store(executor, checkpoint, scratch, write_results)
                self._create_locators(executor)
                progress_bar = self._open_progress_bar(show_progress, progress)
                batches, results = plan.iter_batches(progress), store.results
                for task in run_tasks(batches, executor, store, plan.machine.total_thread_count):
                    if progress_bar is not None:
                        progress_bar.update(len(task.operations))
                    if record:
                        record.tasks[task.number], record.stop = task, time.time()
            if checkpoint:
                checkpoint.remove_temporaries()
            vectors = find_vector_matrices(plan.program, self._inputs)
            if is_gathered:
                return collect_local_results(plan, executor, results, vectors, assembler)
            return collect_dask_results(plan, executor, results, tilings, vectors, scratch)
        except BaseException:
            executor.cancel_tasks()
            raise
        finally:
            # A traceback may outlive the run, and must not keep lazy inputs computing.
            self._locators.clear()
            executor.close()

    def _create_launch(self, executor: Any, may_merge: bool) -> DataflowLaunch:
        from lambdapack.runtime.dataflow.launch import DataflowLaunch

        def create_loader(page: Page) -> TileLoader:
            return self._locators[page[0]](self._plan.layout.get_tile_region(page))

        return DataflowLaunch(self._plan, self._context, executor, create_loader, may_merge)

    def _open_store(
        self,
        executor: Executor,
        checkpoint: Checkpoint | None,
        scratch: ScratchDirectory | None,
        write_results: Any,
    ) -> tuple[TileStore, CompletedWork | None]:
        if checkpoint:
            return self._resume_checkpoint(checkpoint, executor)
        if scratch:
            return FileTileStore(executor, self._create_spec, scratch.path), None
        return MemoryTileStore(executor, self._create_spec, write_results), None

    def _create_locators(self, executor: Executor) -> None:
        for number, view in enumerate(self._inputs):
            if view.is_local and not self._client:
                executor.dependencies[number] = view.matrix
            else:
                self._locators[number] = self._create_locator(number, executor)

    def _check_cluster(self) -> bytes:
        """Check that workers can load the kernels and the inputs. Return the pickled call sites."""
        assert self._client is not None
        self._cleanup.enter_context(guard_submission(self._client))
        pickled_sites = check_kernels(self._client, self._context.workers, self._plan.sites)
        sources = filter(None, (get_source(view.array) for view in self._inputs))
        paths = [path for source in sources for path in source.paths]
        check_visible(self._client, paths, "put it on storage that every worker mounts there")
        return pickled_sites

    def _create_executor(self, pickled_sites: bytes, record: RunRecord | None) -> Executor:
        if not self._client:
            return LocalExecutor(self._plan, record)
        from lambdapack.runtime.executors.cluster import ClusterExecutor

        return ClusterExecutor(self._plan, self._context, pickled_sites, record)

    def _create_scratch(self, checkpoint: Checkpoint | None, keep: bool) -> ScratchDirectory:
        """Create the scratch directory, and save the inputs that tasks cannot read themselves."""
        scratch = ScratchDirectory(self._client)
        self._cleanup.push(lambda error, *_: scratch.remove() if error or not keep else None)
        remedy = "set lambdapack.scratch to a directory that every worker shares"
        check_visible(self._client, [str(scratch.path)], remedy)
        staged = {
            number: view
            for number, view in enumerate(self._inputs)
            if (self._client if view.is_local else not self._get_direct_source(number))
        }
        result_bytes = 0 if checkpoint else self._plan.min_result_bytes
        scratch.check_free_space(result_bytes + sum(view.array.nbytes for view in staged.values()))
        if staged:
            staging = ScratchDirectory(self._client)
            self._cleanup.callback(staging.remove)
        for number, view in staged.items():
            saved = save(view.array, staging.path / f"{number}.npy")
            self._inputs[number] = replace(view, array=saved)
        return scratch

    def _resume_checkpoint(
        self, checkpoint: Checkpoint, executor: Executor
    ) -> tuple[TileStore, CompletedWork]:
        remedy = "set checkpoint= to a directory that every worker shares"
        check_visible(self._client, [str(checkpoint.directory)], remedy)
        checkpoint.begin_run(self._plan, self._inputs)
        progress, stems, results = checkpoint.read_progress(self._plan)
        store = FileTileStore(executor, self._create_spec, checkpoint.directory, describe_task)
        store.resume_tasks(stems, results)
        return store, progress

    def _open_progress_bar(self, is_requested: bool | None, progress: CompletedWork | None) -> Any:
        """Return a bar or None. By default, only interactive runs of several tasks get one."""
        if is_requested is None and not self._plan.is_inline:
            is_shown = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        else:
            is_shown = is_requested
        if not is_shown:
            return None
        from tqdm import tqdm  # The text bar, since the widget needs a notebook extension.

        name, total = self._plan.program.name, self._plan.call_count
        total -= len(progress.calls) if progress else 0
        leave, delay = (True, 0) if is_requested else (False, 0.5)
        bar = tqdm(desc=name, total=total, unit="call", leave=leave, delay=delay)
        return self._cleanup.enter_context(bar)

    def _get_direct_source(self, number: int) -> ArraySource | None:
        """Return the source of an input if tasks read it. One without files is read only once."""
        source = get_source(self._inputs[number].array)
        return (
            source
            if source and (source.is_read_by_tasks or not self._plan.has_shared_tiles(number))
            else None
        )

    def _create_locator(self, number: int, executor: Executor) -> Locator:
        """Return a function from a region of an input, as the program sees it, to its loader."""
        view = self._inputs[number]
        if view.is_local:
            locate = create_block_locator(self._plan, number, view, executor.add_dependency)
        elif source := self._get_direct_source(number):
            locate = create_source_locator(source)
        else:
            locate = create_dask_locator(view.array, executor.add_dependency)
        return partial(create_tile_loader, view, locate)

    def _create_spec(self, task: FusedTask) -> TaskSpec:
        """Return `task` in executable form, without loaders for the outputs of other tasks."""
        loaders, results = _describe_tiles(self._plan, task)
        spec = TaskSpec(
            task.number, task.operations, task.use_counts, {**loaders}, [*task.temporaries], results
        )
        for slot, page in task.initial_pages.items() if self._locators else ():
            if locate := self._locators.get(page[0]):
                spec.loaders[slot] = locate(self._plan.layout.get_tile_region(page))
        spec.open_gpu_slots = self._get_slot_factory and self._get_slot_factory(task)
        return spec


@lru_cache(maxsize=64)
def _describe_tiles(plan: Plan, task: FusedTask) -> tuple[SlotLoaders, ResultTypes]:
    """Return what all runs of `task` share. The loaders read each input by its number."""
    layout, input_count = plan.layout, len(plan.job.operands)
    loaders: SlotLoaders = {}
    for slot, page in task.initial_pages.items():
        tile, dtype = DependencyRef(page[0], layout.get_tile_region(page)), layout.dtypes[page[0]]
        is_input = page[0] < input_count
        loaders[slot] = (
            ConvertingLoader(tile, dtype)
            if is_input
            else ZerosLoader(layout.get_tile_shape(page), dtype)
        )
    return loaders, {
        slot: (layout.get_tile_shape(page), layout.dtypes[page[0]])
        if page[0] in plan.returned_matrices
        else None
        for slot, page in task.results.items()
    }
