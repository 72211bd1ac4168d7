"""Plans an epoch: which rank runs each partition, from which call, and who supplies each version.

Every rank computes the same plan from the same reports. A partition's calls run in order, so its
progress is one cursor. It restarts if its rank is lost, or if a pending call reads a version that
it wrote and that no rank holds.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lambdapack.analysis import START, StatementInstance, Version
from lambdapack.plan.dataflow.balancing import Cell, Owners, get_cell
from lambdapack.plan.fused_task import PartitionKey
from lambdapack.runtime.dataflow.job import SharedJob


class Cursor(NamedTuple):
    #: A partition's first pending call, or END.
    call: StatementInstance = START
    completed_count: int = 0


class RankReport(NamedTuple):
    #: The last epoch in which the rank took part, or 0.
    epoch: int
    cursors: dict[PartitionKey, Cursor]
    held_versions: list[Version]


@dataclass
class Epoch:
    number: int
    addresses: Mapping[int, str]
    owners: Owners
    #: For the partitions that do not start from their first call.
    cursors: dict[PartitionKey, Cursor] = field(default_factory=dict)
    #: The ranks that start with each version, of which the first supplies the others.
    holders: dict[Version, list[int]] = field(default_factory=dict)

    def is_pending(self, call: StatementInstance, key: PartitionKey) -> bool:
        return key not in self.cursors or call >= self.cursors[key].call


def plan_epoch(
    job: SharedJob, number: int, addresses: Mapping[int, str], reports: Mapping[int, RankReport]
) -> Epoch:
    """`reports` may be empty if no rank has run before."""
    latest = max((report.epoch for report in reports.values()), default=0)
    survivors = {rank: r for rank, r in sorted(reports.items()) if r.epoch == latest > 0}
    epoch = Epoch(number, addresses, _assign_owners(job, addresses, survivors))
    holders = defaultdict(list)
    for rank, report in survivors.items():
        epoch.cursors |= report.cursors
        for version in report.held_versions:
            holders[version].append(rank)
    epoch.holders = dict(holders)
    if survivors:
        _restart_partitions(job, epoch)
    return epoch


def _assign_owners(
    job: SharedJob, addresses: Mapping[int, str], survivors: Mapping[int, RankReport]
) -> Owners:
    """Spread the partitions of lost ranks, and of ranks that Dask put on another one's worker."""
    by_address: dict[str, int] = {}
    for rank in [*survivors, *job.ranks]:
        by_address.setdefault(addresses[rank], rank)
    working_ranks = set(by_address.values())
    if survivors:
        owners = {key: rank for rank, report in survivors.items() for key in report.cursors}
    else:
        owners = {key: rank for key, rank in job.owners.items() if rank in working_ranks}
    next_ranks = itertools.cycle(sorted(working_ranks))
    cell_owners: dict[Cell, int] = defaultdict(next_ranks.__next__)
    for key in sorted(job.owners.keys() - owners.keys(), key=lambda key: get_cell(key)[::-1]):
        owners[key] = cell_owners[get_cell(key)]
    return owners


def _restart_partitions(job: SharedJob, epoch: Epoch) -> None:
    """Remove cursors until every version that is still needed is held or will be written."""
    versions, partitions = job.versions, job.partitions
    unchecked = list(epoch.owners)

    def require_version(version: Version) -> None:
        if (writer := version[1]) == START or version in epoch.holders:
            return
        if not epoch.is_pending(writer, key := partitions.get_key(writer)):
            del epoch.cursors[key]
            unchecked.append(key)

    for version in job.results:
        require_version(version)
    while unchecked:
        key = unchecked.pop()
        for call in partitions.iter_calls(key, epoch.cursors.get(key, Cursor()).call):
            for page in versions.describe_call(call)[1]:
                require_version((page, versions.find_last_write(page, call)))
