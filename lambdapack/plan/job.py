"""The inputs of the planner."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from lambdapack.analysis import StatementInstance, Version
from lambdapack.ir import ProgramIR
from lambdapack.plan.fused_task import SlotRef
from lambdapack.plan.machine import Machine
from lambdapack.transforms import Recipe

#: One size for every axis, a pair for the first matrix, or a pair for each.
TileRequest = int | tuple[int, int] | tuple[tuple[int, int], ...]


class StorageTier(Enum):
    """Where tiles are kept between tasks."""

    DEVICE = "GPU memory"
    HOST = "host memory"
    DISK = "files in a scratch or checkpoint directory"


class InputSpec(NamedTuple):
    """An input matrix without its values."""

    shape: tuple[int, int]
    dtype: np.dtype
    #: In the caller's memory, in chunks for Dask to hold, or in files that tasks read.
    kind: Literal["local", "chunks", "files"] = "local"
    #: The shape of its chunks, if it has any.
    chunks: tuple[int, ...] = ()
    on_gpu: bool = False

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    @property
    def is_single_chunk(self) -> bool:
        return self.kind != "files" and all(map(operator.ge, self.chunks, self.shape))


@dataclass(frozen=True)
class Job:
    program: ProgramIR
    operands: tuple[InputSpec, ...]
    scalars: tuple[tuple[str, Any], ...]
    tile: TileRequest | None
    recipe: Recipe
    machine: Machine
    #: Whether every task's outputs must be written to disk, as for a checkpoint.
    is_persistent: bool = False
    #: Where statements run, unless the recipe or their kernel says otherwise.
    device: Literal["cpu", "gpu"] = "cpu"
    #: Distinguishes scalars that compare equal, such as 0.0 and -0.0, in the cache of plans.
    scalars_repr: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "scalars_repr", repr(self.scalars))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Cached, since every call looks up its job in several caches."""
        return hash(tuple(getattr(self, part.name) for part in fields(self)))

    @property
    def uses_gpu(self) -> bool:
        return self.machine.device_memory is not None

    @property
    def compute_tier(self) -> StorageTier:
        """The tier from which kernels read tiles without a transfer."""
        return StorageTier.DEVICE if self.uses_gpu else StorageTier.HOST

    @cached_property
    def has_gpu_results(self) -> bool:
        """Whether the results are CuPy arrays, as they are if any input is."""
        return any(operand.on_gpu for operand in self.operands)

    @cached_property
    def is_local(self) -> bool:
        return all(operand.kind == "local" for operand in self.operands)


#: Tile sizes to choose from. None means untiled matrices, which leaves the threading to BLAS.
TileSizes = Sequence[int | None]


class PlanCandidate(NamedTuple):
    """The plans with one storage tier and any of several tile sizes."""

    tile_sizes: TileSizes
    tier: StorageTier


@dataclass
class CompletedWork:
    """The work that earlier runs of a job completed. Their tasks have negative numbers."""

    calls: set[StatementInstance] = field(default_factory=set)
    values: dict[Version, tuple[SlotRef, tuple[int, ...]]] = field(
        default_factory=dict
    )  # and shape
