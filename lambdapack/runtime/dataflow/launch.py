"""Submits a dataflow plan from the client: one task for each rank, a barrier, and the outputs."""

from __future__ import annotations

import itertools
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from dask.task_spec import Task, TaskRef
from dask.typing import Key

from lambdapack.analysis import END, START, Page, StatementInstance, Version
from lambdapack.plan import Plan
from lambdapack.plan.dataflow.model import DataflowModel
from lambdapack.runtime.dataflow.coordinator import Coordinator
from lambdapack.runtime.dataflow.job import RankSpec, SharedJob, get_barrier_key, get_rank_key
from lambdapack.runtime.dataflow.outputs import choose_factors, get_chunk_tilings, list_outputs
from lambdapack.runtime.dataflow.rank import list_addresses, run_rank, take_output, take_records
from lambdapack.runtime.execution_context import ExecutionContext
from lambdapack.runtime.executors.cluster import ClusterExecutor
from lambdapack.runtime.recording import RunRecord
from lambdapack.runtime.serialization import pack_value
from lambdapack.runtime.submission import require_plugin
from lambdapack.runtime.worker.loaders import DependencyRef, TileLoader

#: Values are batched until their transfer takes this many times a message's overhead.
MESSAGE_OVERHEAD_FACTOR = 8
#: The time for which a failed run waits for its trace.
TRACE_TIMEOUT_SECONDS = 5
#: A rank requests as many input tiles as its link carries in this time.
INPUT_WINDOW_SECONDS = 0.3


class DataflowLaunch:
    def __init__(
        self,
        plan: Plan,
        context: ExecutionContext,
        executor: ClusterExecutor,
        create_loader: Callable[[Page], TileLoader],
        may_merge: bool,
    ) -> None:
        """`create_loader` adds the dependencies of an input tile to `executor`.

        With `may_merge`, a chunk of a result may have several tiles.
        """
        assert context.client is not None
        self._plan, self._context, self._executor = plan, context, executor
        self._client, self._addresses = context.client, sorted(context.workers)
        self._first_readers = dict(self._iter_needed_inputs())
        self._loaders = {page: create_loader(page) for page in self._first_readers}
        self._holders = self._locate_chunks()
        known_homes = {p: ranks[0] for p in self._loaders if (ranks := self._list_holders(p))}
        self._model: DataflowModel = plan.dataflow.adapt_to_inputs(known_homes)
        self._homes = self._assign_homes()
        #: The chunks of each returned matrix.
        self.chunk_tilings = list(plan.layout.tilings)
        self._specs = self._create_specs(may_merge)

    def run_ranks(
        self, pickled_sites: bytes, record: RunRecord | None, on_progress: Callable[[int], Any]
    ) -> dict[Page, TileLoader]:
        """Return the loaders of the results' chunks. `on_progress` gets counts of new calls."""
        client, executor, run_id = self._client, self._executor, self._executor.run_id
        require_plugin(client, Coordinator)
        job = self._create_job(pickled_sites, record is not None)
        packed_job, barrier_key = pack_value(job), get_barrier_key(run_id)
        rank_keys: list[Key] = [get_rank_key(job.name, run_id, rank) for rank in job.ranks]
        nodes: dict[Key, Task] = {
            barrier_key: Task(barrier_key, list_addresses, job.ranks, *map(TaskRef, rank_keys))
        }
        workers: dict[Key, str] = {}
        results: dict[Page, TileLoader] = {}
        for key, spec in zip(rank_keys, map(self._specs.__getitem__, job.ranks)):
            keys = list({k: None for x in spec.loaders.values() for k in x.get_dependency_keys()})
            nodes[key] = Task(
                key, run_rank, packed_job, pack_value(spec), keys, *map(TaskRef, keys)
            )
            workers[key] = self._addresses[spec.rank]
            for index, chunks in enumerate(spec.outputs):
                output = (f"keep-{run_id}", spec.rank, index)
                arguments = TaskRef(barrier_key), run_id, spec.rank, index
                nodes[output], workers[output] = Task(output, take_output, *arguments), workers[key]
                results |= {c.page: DependencyRef(output, slot) for slot, c in enumerate(chunks)}
        executor.submit_graph(nodes, dict.fromkeys(nodes, 0.0), workers)
        completed_count = 0

        def update_progress(count: int | None = None) -> None:
            nonlocal completed_count
            if count is None:
                count = client.sync(client.scheduler.lambdapack_progress, run_id=run_id)
            if count > completed_count:
                executor.failures.forget_deaths()
                on_progress(count - completed_count)
                completed_count = count

        try:
            executor.wait_for_keys(nodes, update_progress)
        except BaseException:
            with suppress(Exception):  # The cluster itself may have failed.
                self._collect_records(record, TRACE_TIMEOUT_SECONDS)
            raise
        update_progress(self._plan.call_count)
        self._collect_records(record, None)
        for key in barrier_key, *rank_keys:
            executor.release_key(key)
        return results

    def _collect_records(self, record: RunRecord | None, timeout: float | None) -> None:
        if record is None:
            return
        record.stop = time.time()
        replies = self._client.run(
            take_records, self._executor.run_id, on_error="ignore", callback_timeout=timeout
        )
        for calls, transfers in itertools.chain.from_iterable(map(pickle.loads, replies.values())):
            record.calls += calls
            record.transfers += transfers

    def _iter_needed_inputs(self) -> Iterator[tuple[Page, StatementInstance]]:
        """Yield each input tile that is read or returned, with its first reader or END."""
        plan, dependences = self._plan, self._plan.dependences
        for number in range(len(plan.job.operands)):
            for page in self._list_tiles(number):
                reader = dependences.find_next_read(page, START)
                is_returned = number in plan.returned_matrices or page in plan.result_pages
                if reader <= dependences.find_next_write(page, START) and (
                    reader is not END or is_returned
                ):
                    yield page, reader

    def _list_tiles(self, number: int) -> list[Page]:
        rows, cols = self._plan.layout.tilings[number]
        return list(itertools.product([number], range(rows.count), range(cols.count)))

    def _locate_chunks(self) -> dict[Key, list[int]]:
        """Wait for the inputs' chunks, and return the ranks that hold each."""
        futures = self._executor.dependencies
        self._executor.wait_for_keys([k for k, f in futures.items() if f.status != "finished"])
        ranks = {address: rank for rank, address in enumerate(self._addresses)}
        holders = self._client.who_has(list(futures.values())) if futures else {}
        return {key: [ranks[a] for a in some if a in ranks] for key, some in holders.items()}

    def _list_holders(self, page: Page) -> list[int]:
        return self._holders.get(self._get_first_chunk(page), [])

    def _get_first_chunk(self, page: Page) -> Any:
        return next(iter(self._loaders[page].get_dependency_keys()), None)

    def _assign_homes(self) -> dict[Page, int]:
        """A tile is loaded where its chunk is. Otherwise its first reader's rank loads it."""
        homes, next_ranks = {}, itertools.cycle(range(len(self._addresses)))
        for page, reader in self._first_readers.items():
            rank = next(next_ranks) if reader is END else self._get_owner(reader)
            if holders := self._list_holders(page):
                rank = rank if rank in holders else holders[0]
            elif key := self._get_first_chunk(page):
                self._holders[key] = [rank]
            homes[page] = rank
        return homes

    def _get_owner(self, call: StatementInstance) -> int:
        return self._model.owners[self._model.profile.partitions.get_key(call)]

    def _create_specs(self, may_merge: bool) -> dict[int, RankSpec]:
        plan = self._plan
        ranks = {*self._model.owners.values(), *self._homes.values()}
        specs = {rank: RankSpec(rank, {}, []) for rank in ranks}
        for page, rank in self._homes.items():
            specs[rank].loaders[page] = self._loaders[page]
        single_pages = set(filter(None, plan.result_pages))
        pages = single_pages.union(*map(self._list_tiles, plan.returned_matrices))
        writers: dict[int, dict[Version, int]] = defaultdict(dict)  # by matrix
        for page in sorted(pages):
            if (writer := plan.dependences.find_last_write(page, END)) is not START:
                writers[page[0]][page, writer] = self._get_owner(writer)
            elif page in self._homes or page in single_pages:  # Other zero tiles are never created.
                writers[page[0]][page, START] = self._homes.get(page, min(ranks))
        for number, some in writers.items():
            factors = 1, 1
            if may_merge and all(page[0] != number for page in single_pages):
                factors = choose_factors(plan, number, some)
                self.chunk_tilings[number] = get_chunk_tilings(plan.layout, number, factors)
            for rank, chunks in list_outputs(plan, number, some, factors):
                specs[rank].outputs.append(chunks)
        return specs

    def _create_job(self, pickled_sites: bytes, is_recorded: bool) -> SharedJob:
        plan, machine, model = self._plan, self._plan.machine, self._model
        # An urgent value waits for a batch no longer than it will for a running kernel call.
        message_seconds = max(
            MESSAGE_OVERHEAD_FACTOR * machine.message_seconds, model.profile.mean_remaining_seconds
        )
        byte_rate = min(machine.network_rate, machine.copy_rate)
        return SharedJob(
            run_id=self._executor.run_id,
            name=plan.program.name,
            ranks=sorted(self._specs),
            pickled_sites=pickled_sites,
            environment=plan.dependences.environment,
            dependence_code=plan.dependences.export_code(),
            partition_code=model.profile.partitions.code.export_code(),
            schedule=plan.program.schedule,
            layout=plan.layout,
            returned_matrices=plan.returned_matrices,
            results={
                version: spec.rank
                for spec in self._specs.values()
                for chunk in itertools.chain(*spec.outputs)
                for version in chunk.versions
            },
            owners=model.owners,
            homes=self._homes,
            value_limit_bytes=plan.dataflow.value_limit_bytes,
            message_bytes=message_seconds * byte_rate,
            input_window_bytes=INPUT_WINDOW_SECONDS * byte_rate,
            host_threads=self._context.host_threads,
            kernel_threads=machine.kernel_threads,
            is_recorded=is_recorded,
        )
