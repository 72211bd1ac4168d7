"""The placement of partitions, and the plan of an epoch after a failure. No cluster runs."""

import math
import pickle
import random
from collections import Counter, defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from random_programs import GRID, random_program

from lambdapack.algorithms.cholesky import cholesky
from lambdapack.algorithms.stacked import stacked_lu
from lambdapack.algorithms.stacked_qr import stacked_r_factor
from lambdapack.analysis import END, START
from lambdapack.plan import InputSpec, Job, Machine, make_plan
from lambdapack.plan.dataflow.balancing import balance_partitions
from lambdapack.plan.partitions import PartitionCode, PartitionSearch
from lambdapack.runtime.dataflow.recovery import Cursor, RankReport, plan_epoch
from lambdapack.transforms import DEFAULT_RECIPE

SIZE = 48
WEIGHTS = {
    "matmul": {(0, i, j): 1 for i in range(SIZE) for j in range(SIZE)},
    "cholesky": {(0, i, j): j + 0.5 for i in range(SIZE) for j in range(i + 1)},
    "lu": {(0, i, j): min(i, j) + 0.5 for i in range(SIZE) for j in range(SIZE)},
}


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("speeds", [[1] * 7, [1] * 13, [1] * 16, [1] * 15 + [0.5], [0.5, 1, 1, 1]])
def test_placement_balances_time_and_bounds_the_workers_of_each_line(name, speeds):
    weights, times, lines = WEIGHTS[name], Counter(), defaultdict(set)
    for key, worker in balance_partitions(weights, speeds).items():
        times[worker] += weights[key] / speeds[worker]
        for axis in 1, 2:
            lines[axis, key[axis]].add(worker)
    assert max(times.values()) <= 1.03 * sum(weights.values()) / sum(speeds)
    counts = list(map(len, lines.values()))
    assert sum(counts) / len(counts) <= math.sqrt(len(speeds)) + 1


def list_read_versions(versions, call):
    return [
        (page, versions.find_last_write(page, call)) for page in versions.describe_call(call)[1]
    ]


@pytest.mark.parametrize("seed", range(3000, 3030))
def test_an_epoch_supplies_every_needed_version_and_restarts_nothing_else(seed):
    rng, ranks = random.Random(seed), [0, 1, 3, 4]
    versions = random_program(seed).graph(A=(GRID, GRID), s=2).dependences
    partitions = PartitionSearch(PartitionCode.generate(versions, 1), versions.namespace)
    keys = {call: partitions.get_key(call) for call in versions.iter_calls()}
    written = [(page, call) for call in keys for page in versions.describe_call(call)[2]]
    job = SimpleNamespace(
        ranks=ranks,
        versions=versions,
        partitions=partitions,
        owners={key: rng.choice(ranks) for key in keys.values()},
        results=dict.fromkeys(dict(written).items(), 0),
    )
    # Each partition stops at a random call, and the ranks hold a random part of what was written.
    cursors = dict.fromkeys(job.owners, Cursor(END))
    cursors |= {key: Cursor(call) for call, key in keys.items() if rng.random() < 0.3}
    existing = [version for version in written if version[1] < cursors[keys[version[1]]].call]
    lost_ranks = rng.sample(ranks, seed % 4)
    reports = {
        rank: RankReport(
            rng.choice([0, 1]) if rank in lost_ranks else 2,  # The state of epoch 1 is stale.
            {key: cursor for key, cursor in cursors.items() if job.owners[key] == rank},
            [version for version in existing if rng.random() < 0.5],
        )
        for rank in ranks
    }
    addresses = {rank: f"worker-{rng.randrange(3)}" for rank in ranks}

    epoch = plan_epoch(job, 3, addresses, pickle.loads(pickle.dumps(reports)))

    assert epoch == plan_epoch(job, 3, addresses, dict(reversed(reports.items())))
    assert epoch.owners.keys() == job.owners.keys() and set(epoch.owners.values()) <= set(ranks)
    held = {v for rank in ranks if rank not in lost_ranks for v in reports[rank].held_versions}
    assert epoch.holders.keys() == held
    pending = {call for call, key in keys.items() if epoch.is_pending(call, key)}
    needed = {*job.results, *(v for call in pending for v in list_read_versions(versions, call))}
    writers = {writer for _, writer in needed - held if writer != START}
    assert writers <= pending
    repeated = {keys[call] for call in writers if call < cursors[keys[call]].call}
    lost = {key for key, rank in job.owners.items() if rank in lost_ranks}
    assert epoch.cursors == {key: c for key, c in cursors.items() if key not in repeated | lost}
    assert all(epoch.owners[key] == job.owners[key] for key in job.owners.keys() - lost)


def plan_on_cluster(program, order, workers, threads, memory=None, **scalars):
    rates = {"flop_rate": 200e9 / threads, "network_rate": 1.25e9, "network_latency": 2e-4}
    machine = Machine(workers, threads, memory, cluster=True, has_fixed_workers=True, **rates)
    a = InputSpec((order, order), np.dtype(float), "chunks", (4096, 4096))
    recipe = DEFAULT_RECIPE.resolve_defaults(machine.total_thread_count)
    return make_plan(Job(program.ir, (a,), tuple(scalars.items()), None, recipe, machine))


@pytest.mark.parametrize(
    ("program", "scalars"),
    [(cholesky, {}), (stacked_lu, {"class_count": 8}), (stacked_r_factor, {"class_count": 5})],
)
def test_a_factorization_stays_in_four_times_its_memory(program, scalars):
    order, workers = 131_072, 64
    memory = 4 * 8 * order**2 // workers
    plan = plan_on_cluster(program, order, workers, 16, memory, **scalars)
    assert plan.is_dataflow and plan.peak_bytes <= 0.75 * memory


def test_a_large_cluster_gives_each_call_all_threads_of_a_worker():
    plan = plan_on_cluster(cholesky, 100_000, 256, 16)
    assert plan.machine.kernel_threads == 16
    assert plan.planning_seconds < plan.seconds / 10


@pytest.mark.parametrize(("workers", "expected"), [(2, False), (16, True)])
def test_few_workers_leave_many_tiny_calls_to_the_client(workers, expected):
    job = plan_on_cluster(cholesky, 3200, workers, 1).job
    assert make_plan(replace(job, tile=32)).is_dataflow == expected
