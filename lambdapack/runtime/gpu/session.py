"""The caller's side of a run that uses GPUs: decides which device holds each value."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from lambdapack.analysis import Page
from lambdapack.kernels.blas.policy import get_policy
from lambdapack.kernels.device import require_cuda, translate_device_memory_errors
from lambdapack.kernels.tiles import is_on_gpu
from lambdapack.plan import FusedTask, Plan, StorageTier
from lambdapack.runtime.gpu.resident import enter_device, is_resident, open_slots
from lambdapack.runtime.gpu.slots import GpuTaskSpec
from lambdapack.runtime.gpu.survey import find_local_gpu, survey_workers
from lambdapack.runtime.gpu.tile_cache import close_cache, open_cache
from lambdapack.runtime.view import MatrixView

if TYPE_CHECKING:
    from distributed import Client


def open_session(
    plan: Plan,
    inputs: Sequence[MatrixView],
    client: Client | None,
    cleanup: ExitStack,
    get_target_region: Callable[[Page, Any], Any] | None,
) -> Callable[[FusedTask], Any]:
    """Prepare the GPUs until `cleanup`. Return a function from a task to its slot factory."""
    if plan.is_inline and is_resident(plan) and get_policy().is_accelerated:
        cleanup.enter_context(enter_device(plan, inputs[0].array.device))
        return lambda task: open_slots
    return GpuSession(plan, inputs, client, cleanup, get_target_region).describe_task


class GpuSession:
    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[MatrixView],
        client: Client | None,
        cleanup: ExitStack,
        get_target_region: Callable[[Page, Any], Any] | None,
    ) -> None:
        self._plan, self._run, self._device = plan, f"lambdapack-{uuid4().hex}", None
        #: If tasks write into local arrays, this returns a tile's region of them.
        self.get_target_region = get_target_region
        self._host_statements = frozenset(site.number for site in plan.host_steps)
        self._shared_inputs = {n for n in range(len(inputs)) if plan.has_shared_tiles(n)}
        # A plan that does not stream has already counted every tile that the cache may hold.
        capacity: float = plan.machine.device_memory or 0
        if plan.streamed:  # Half of the rest stays free, since workspaces are only estimated.
            capacity = (capacity - plan.device_bytes) / 2
        if client is None or any(is_on_gpu(view.array) for view in inputs):
            self._enter_local_gpu(inputs, cleanup)
        if client is None:
            self._device = find_local_gpu(inputs)
            open_cache(self._run, capacity, plan.machine.threads)
            cleanup.callback(close_cache, self._run)
        else:
            from lambdapack.runtime.gpu.workers import GpuRunPlugin, enable_gpu_transfers

            survey_workers(client)
            cleanup.enter_context(
                GpuRunPlugin(self._run, capacity, plan.machine.threads).register_with(client)
            )
            enable_gpu_transfers(client, with_client=plan.job.has_gpu_results)

    def describe_task(self, task: FusedTask) -> GpuTaskSpec:
        plan = self._plan
        cache_keys: dict[int, Hashable] = {
            slot: page
            for slot, page in task.initial_pages.items()
            if page[0] in self._shared_inputs
        }
        cache_keys |= {
            slot: (source.task_number, source.slot) for slot, source in task.imports.items()
        }
        to_host = {*task.temporaries} if plan.streamed else set()
        if plan.tier is StorageTier.DISK or not plan.job.has_gpu_results:
            to_host |= task.results.keys()
        if not plan.is_one_task:
            cache_keys |= {slot: (task.number, slot) for slot in to_host}
        find_region = partial(self._find_target_region, task) if self.get_target_region else None
        return GpuTaskSpec(
            self._run,
            self._device,
            self._host_statements,
            cache_keys,
            frozenset(to_host),
            find_region,
            plan.workspace_bytes,
            get_policy().is_accelerated,
        )

    def _find_target_region(self, task: FusedTask, slot: int, tile: Any) -> Any:
        plan, page = self._plan, task.results.get(slot)
        if self.get_target_region and page and page[0] in plan.returned_matrices:
            has_type = tile.dtype == plan.layout.dtypes[page[0]]
            return self.get_target_region(page, tile) if has_type else None
        return None

    @staticmethod
    def _enter_local_gpu(inputs: Sequence[MatrixView], cleanup: ExitStack) -> None:
        """The caller's queued work ends before ours begins, and ours before the call returns."""
        cupy = require_cuda()
        cleanup.enter_context(translate_device_memory_errors())
        cleanup.enter_context(cupy.cuda.Device(find_local_gpu(inputs)))
        cupy.cuda.get_current_stream().synchronize()
        cleanup.callback(cupy.cuda.get_current_stream().synchronize)
