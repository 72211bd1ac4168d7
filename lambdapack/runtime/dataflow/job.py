"""What the client sends to the ranks. Its size follows the number of tiles, and not of calls."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from lambdapack.analysis import Environment, Page, Version
from lambdapack.analysis.ssa import DependenceCode, VersionSearch
from lambdapack.ir import Schedule
from lambdapack.plan import CallSite
from lambdapack.plan.dataflow.balancing import Owners
from lambdapack.plan.kernel_costs import MatrixLayout
from lambdapack.plan.partitions import PartitionCode, PartitionSearch
from lambdapack.runtime.dataflow.outputs import Chunk
from lambdapack.runtime.serialization import unpack_value
from lambdapack.runtime.worker.loaders import TileLoader


@dataclass
class SharedJob:
    run_id: str
    name: str
    #: The indices of the workers that own a partition or hold an input tile.
    ranks: list[int]
    pickled_sites: bytes
    environment: Environment
    dependence_code: DependenceCode
    partition_code: PartitionCode
    schedule: Schedule
    layout: MatrixLayout
    returned_matrices: set[int]
    #: The rank at which each returned version ends.
    results: dict[Version, int]
    owners: Owners
    #: The rank that loads each input tile.
    homes: dict[Page, int]
    #: Above this many bytes of values, a rank runs its calls in sequential order.
    value_limit_bytes: float
    #: Values for one rank are sent together up to this size.
    message_bytes: float
    #: The bytes of input tiles that a rank has requested and not yet received.
    input_window_bytes: float
    host_threads: dict[str, int]
    #: If above 1, each rank runs one call at a time, on this many BLAS threads.
    kernel_threads: int
    is_recorded: bool

    @cached_property
    def sites(self) -> list[CallSite]:
        return list(unpack_value(self.pickled_sites))

    @cached_property
    def versions(self) -> VersionSearch:
        return self.dependence_code.bind_sizes(self.environment)

    @cached_property
    def partitions(self) -> PartitionSearch:
        return PartitionSearch(self.partition_code, self.versions.namespace)


@dataclass
class RankSpec:
    rank: int
    #: For the input tiles whose home is this rank.
    loaders: dict[Page, TileLoader]
    #: A list for each of its output tasks.
    outputs: list[list[Chunk]]


def get_rank_key(name: str, run_id: str, rank: int) -> tuple[str, int]:
    return f"{name}-{run_id}", rank


def get_barrier_key(run_id: str) -> str:
    return f"finish-{run_id}"
