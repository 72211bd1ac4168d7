"""A job with a tiling and a storage tier, and what is known of it without creating any task."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property

from lambdapack.analysis import START, Dependences, Environment, check_calls, count_calls
from lambdapack.analysis.template_matching import is_worth_solving
from lambdapack.ir import Matrix, ProgramIR, Schedule
from lambdapack.plan.call_sites import CallSite, get_call_sites
from lambdapack.plan.job import Job, StorageTier
from lambdapack.plan.kernel_costs import CallSample, KernelCostModel, MatrixLayout

#: Tasks are fused, prioritized and submitted in batches of this many kernel calls. No task has
#: more, and a plan with no more is kept in memory.
BATCH_CALLS = 12_000
#: The kernel calls that are checked, and at most simulated, for each candidate tiling.
MAX_CANDIDATE_CALLS = 3000
#: For a dataflow plan, the client's time to count a kernel call, and to place a tile.
COUNTING_SECONDS, PLACING_SECONDS = 1e-6, 30e-6


def is_dataflow_possible(job: Job, schedule: Schedule) -> bool:
    machine = job.machine
    is_placed = machine.has_fixed_workers and schedule.distribution != "free"
    return is_placed and machine.workers > 1 and not job.uses_gpu


class TiledJob:
    def __init__(
        self, job: Job, program: ProgramIR, environment: Environment, tier: StorageTier
    ) -> None:
        """`program` is `job.program` after the recipe has been applied."""
        self.job, self.machine, self.program, self.tier = job, job.machine, program, tier
        #: Errors are searched for here, so that no recipe hides one or changes its message.
        self.original_dependences = Dependences(job.program, environment)
        iteration_count = check_calls(self.original_dependences, MAX_CANDIDATE_CALLS)
        self._is_validated = iteration_count < math.inf
        self.dependences = Dependences(program, environment, solved=False)
        self.layout = MatrixLayout(program, environment)
        self.sites = get_call_sites(program)
        #: The numbers of the matrices that the program returns.
        self.returned_matrices = {
            result.number for result in program.results if isinstance(result, Matrix)
        }
        #: For each result, its page, or None for a matrix.
        self.result_pages = [
            None if isinstance(r, Matrix) else self.dependences.get_page(r) for r in program.results
        ]
        self.costs = KernelCostModel(self.sites, self.layout, self.machine)
        if is_worth_solving(iteration_count, len(job.program.statements), lambda: self.is_one_task):
            self.dependences = Dependences(program, environment)

    def validate_program(self) -> None:
        """Raise any error of the program at these sizes. `__init__` checks only its first calls."""
        if not self._is_validated:
            check_calls(self.original_dependences)
            self._is_validated = True

    @property
    def is_out_of_core(self) -> bool:
        """Whether tiles are kept outside the kernels' memory, so that each task loads its own."""
        return self.tier is not self.job.compute_tier

    @property
    def streamed(self) -> bool:
        """Whether tiles pass through a GPU without staying there."""
        return self.job.uses_gpu and self.is_out_of_core

    @property
    def tiles(self) -> tuple[tuple[int, int], ...]:
        """The tile shape of each input."""
        input_tilings = self.layout.tilings[: len(self.job.operands)]
        return tuple((rows.tile, cols.tile) for rows, cols in input_tilings)

    @cached_property
    def call_counts(self) -> list[int]:
        """The number of kernel calls of each statement."""
        return [count_calls(self.dependences, site.number) for site in self.sites]

    @cached_property
    def call_count(self) -> int:
        return sum(self.call_counts)

    @cached_property
    def _boundary_calls(self) -> list[list[tuple]]:
        """For each statement, the descriptions of its first and last kernel calls."""
        finders = (self.dependences.find_first_call, self.dependences.find_last_call)
        return [
            [self.dependences.describe_call(find_call(number)) for find_call in finders[:count]]
            for number, count in enumerate(self.call_counts)
        ]

    @property
    def planning_seconds(self) -> float:
        """The estimated time to fuse all kernel calls into tasks, or to place them on workers."""
        if self.is_dataflow:
            tile_count = sum(math.prod(x.count for x in axes) for axes in self.layout.tilings)
            return self.call_count * COUNTING_SECONDS + tile_count * PLACING_SECONDS
        return self._fusing_seconds

    @cached_property
    def _fusing_seconds(self) -> float:
        page_count = sum(
            count * (len(reads) + len(writes)) / len(calls)
            for count, calls in zip(self.call_counts, self._boundary_calls)
            for _, reads, writes, _ in calls
        )
        # Each tile of a returned input is visited, even if no kernel call writes it.
        returned_inputs = self.returned_matrices.intersection(range(len(self.job.operands)))
        tile_count = sum(
            math.prod(x.count for x in self.layout.tilings[n]) for n in returned_inputs
        )
        return self.machine.planning_seconds_per_page * max(page_count, tile_count)

    @cached_property
    def samples(self) -> list[CallSample]:
        """For each statement, the cost of the larger of its first and last kernel calls."""
        return [
            max(
                (self.costs.sample_call(number, *description[1:]) for description in calls),
                key=lambda sample: sample.total_bytes,
                default=CallSample(),
            )
            for number, calls in enumerate(self._boundary_calls)
        ]

    @cached_property
    def work(self) -> float:
        """The estimated seconds of all kernel calls on one thread."""
        return sum(count * sample.seconds for count, sample in zip(self.call_counts, self.samples))

    @cached_property
    def call_bytes(self) -> int:
        """The memory that the largest kernel call needs."""
        return max((sample.total_bytes for sample in self.samples), default=0)

    @cached_property
    def is_one_task(self) -> bool:
        """Whether the matrices are untiled, or the job is known to be too short to parallelize."""
        if self.is_out_of_core or self.call_count > BATCH_CALLS:
            return False
        if self.program.block is not None:
            return self.call_count <= 1
        is_untiled = all(axis.count <= 1 for axes in self.layout.tilings for axis in axes)
        if is_untiled and self.call_count <= len(self.job.program.statements):
            return True
        declares_flops = all(site.kernel.flops for site in self.sites)
        return declares_flops and self.work < self.machine.task_seconds / 10

    @cached_property
    def is_dataflow(self) -> bool:
        """Whether workers expand the program and exchange pages themselves, with no fused tasks."""
        return (
            is_dataflow_possible(self.job, self.program.schedule)
            and self.tier is StorageTier.HOST
            and not self.is_one_task
            and self.call_count > 1
            and not self._is_fusion_faster()
        )

    def _is_fusion_faster(self) -> bool:
        """Whether a few workers would schedule many tiny calls more slowly than the client."""
        machine = self.machine
        if self.call_count <= BATCH_CALLS:
            return False
        expansion_seconds = self.call_count * machine.expansion_seconds / machine.workers
        # Tiny calls are fused in blocks, which takes half the usual time for each.
        fused_seconds = max(self._fusing_seconds / 2, self.work / machine.total_thread_count)
        return fused_seconds < expansion_seconds

    @cached_property
    def is_inline(self) -> bool:
        """Whether the job runs in the caller's thread, where BLAS may use every core."""
        job = self.job
        needs_workers = job.uses_gpu and self.machine.cluster and not job.has_gpu_results
        return self.is_one_task and job.is_local and not needs_workers

    @cached_property
    def host_steps(self) -> list[CallSite]:
        """The statements that run on the host."""
        return [
            site
            for site in self.sites
            if site.kernel.on_host or (site.device or self.job.device) == "cpu"
        ]

    def has_shared_tiles(self, matrix: int) -> bool:
        """Return whether several tasks may read the same initial tile of matrix number `matrix`."""
        if self.is_one_task:
            return False
        rows, cols = self.layout.tilings[matrix]
        corners = [(matrix, i, j) for i in (0, rows.count - 1) for j in (0, cols.count - 1)]
        return any(len(self.dependences.find_readers(page, START)) > 1 for page in corners)

    def sum_matrix_bytes(self, numbers: Iterable[int]) -> int:
        return sum(map(self.layout.get_matrix_bytes, numbers))

    @property
    def min_result_bytes(self) -> float:
        """The size of the returned matrices if they are triangular. Zero tiles take no space."""
        return self.sum_matrix_bytes(self.returned_matrices) / 2
