"""Runs a task whose values are all on the GPU, on the caller's own stream."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lambdapack.kernels.blas.policy import override_policy
from lambdapack.kernels.device import require_cuda, translate_device_memory_errors
from lambdapack.kernels.tiles import is_on_gpu, private_copy
from lambdapack.plan import Plan
from lambdapack.runtime.recording import TaskTiming
from lambdapack.runtime.worker.loaders import DependencyValues, ZerosLoader
from lambdapack.runtime.worker.task import SlotLoaders, SlotTable, TaskSpec


class DeviceSlots(SlotTable):
    """A task's values, where some are CuPy arrays."""

    def _make_read_only(self, value: Any) -> Any:
        """CuPy cannot protect a tile, so a kernel that does not say what it writes gets a copy."""
        if not is_on_gpu(value):
            return super()._make_read_only(value)
        return value if self._kernel.fresh or self._kernel.overwrites else private_copy(value)

    def _allocate_zeros(self, slot: int) -> None:
        """Make a tile that starts as zeros on the GPU, where the host would have to send it."""
        if slot not in self._values and isinstance(zeros := self._spec.loaders[slot], ZerosLoader):
            self._set_value(slot, require_cuda().zeros(zeros.shape, zeros.dtype), True)


class _ResidentSlots(DeviceSlots):
    def _get_value(self, slot: int) -> Any:
        self._allocate_zeros(slot)
        return super()._get_value(slot)

    _get_device_value = _get_value


def is_resident(plan: Plan) -> bool:
    """Whether no value of the run is ever on the host."""
    return not plan.host_steps and all(operand.on_gpu for operand in plan.job.operands)


def open_slots(
    spec: TaskSpec, loaders: SlotLoaders, dependencies: DependencyValues, timing: TaskTiming
) -> SlotTable:
    return _ResidentSlots(spec, loaders, dependencies, timing)


@contextmanager
def enter_device(plan: Plan, device: Any) -> Iterator[None]:
    """Make `device` current. The block's work on it is complete when the block ends."""
    cupy = require_cuda()
    with (
        translate_device_memory_errors(),
        cupy.cuda.Device(device.id),
        override_policy(workspace_bytes=plan.workspace_bytes),
    ):
        yield
        cupy.cuda.get_current_stream().synchronize()
