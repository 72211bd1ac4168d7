"""The execution context: a job runs on the current client's cluster, or on local threads."""

from __future__ import annotations

import functools
import numbers
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import dask.config
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from lambdapack.config import get_setting
from lambdapack.errors import ClusterError
from lambdapack.plan import Machine, Plan
from lambdapack.runtime.annotations import (
    WorkerInfo,
    get_restrictions,
    is_annotated,
    select_workers,
)
from lambdapack.runtime.compatibility import check_cluster, is_verified
from lambdapack.runtime.rates import apply_measurements, measure_workers

if TYPE_CHECKING:
    from distributed import Client

MAX_ADAPTIVE_WORKERS = 64

_LOST_SCHEDULER_MESSAGE = (
    "the client is closed or has lost its scheduler: connect a new client and call again. "
    "A call with checkpoint= resumes where it stopped"
)


@dataclass(frozen=True)
class ExecutionContext:
    machine: Machine
    client: Client | None = None
    #: The workers that the caller's annotations allow. Empty in a cached context.
    workers: WorkerInfo = field(default_factory=dict)
    #: The total number of worker threads on each host, by its address.
    host_threads: dict[str, int] = field(default_factory=dict)
    #: In a dry run, this replaces each run. It takes the plan and `gather`, and returns results.
    skip_program: Callable[[Plan, bool], list[Any]] | None = None


_assumed_context: ContextVar[ExecutionContext | None] = ContextVar("context", default=None)
#: For each client, the settings and the machine at the last query.
_last_machines: weakref.WeakKeyDictionary[Client, tuple[tuple, Machine]]
_last_machines = weakref.WeakKeyDictionary()


@contextmanager
def assume_context(context: ExecutionContext) -> Iterator[None]:
    """Make `context` the current one inside a `with` block, for a dry run."""
    token = _assumed_context.set(context)
    try:
        yield
    finally:
        _assumed_context.reset(token)


def is_dry_run() -> bool:
    return _assumed_context.get() is not None


def make_hypothetical_context(
    workers: int | None = None, threads: int | None = None, memory: int | str | None = None
) -> ExecutionContext:
    """Return the current execution context, with each argument that is not None applied."""
    for name, count in ("workers", workers), ("threads", threads):
        if count is not None and not (isinstance(count, numbers.Integral) and count > 0):
            raise ValueError(f"{name}= takes a positive integer, not {count!r}")
    context = query_execution_context()
    machine = context.machine
    if workers is not None:
        base = machine if machine.cluster else replace(machine, threads=1, memory=None)
        machine = replace(base, workers=int(workers), cluster=True, worker_speeds=())
        machine = replace(machine, has_fixed_workers=True)
    limit = machine.memory if memory is None else parse_bytes(memory)
    return replace(
        context, machine=replace(machine, threads=threads or machine.threads, memory=limit)
    )


def query_execution_context() -> ExecutionContext:
    if context := _assumed_context.get():
        return context
    client = get_current_client()
    return _get_local_context() if client is None else query_cluster_context(client)


def get_cached_context() -> ExecutionContext:
    """Return the current context, with a cluster's machine from the last query if there is one.

    This measures no worker, so it suits a call that may be small.
    """
    if context := _assumed_context.get():
        return context
    client = get_current_client()
    if client is None:
        return _get_local_context()
    last = _last_machines.get(client)
    if last is None or last[0] != _get_cluster_settings():
        return ExecutionContext(query_cluster_context(client, may_measure=False).machine, client)
    return ExecutionContext(last[1], client)


def get_known_machine() -> Machine | None:
    """Return the machine of the current client's last query, if any. This sends no message."""
    if context := _assumed_context.get():
        return context.machine
    client = get_current_client() if _last_machines else None
    last = client and _last_machines.get(client)
    return last[1] if last and last[0] == _get_cluster_settings() else None


def _get_cluster_settings() -> tuple[int | None, float, bool, dict[str, Any]]:
    task_seconds, uses_rates = float(get_setting("task-seconds")), get_setting("measure-rates")
    return get_setting("workers"), task_seconds, uses_rates, get_restrictions()


def _get_local_context() -> ExecutionContext:
    config = dask.config.config
    is_serial = config.get("scheduler") in ("sync", "synchronous", "single-threaded")
    threads = config.get("num_workers", config.get("num-workers"))
    threads = 1 if is_serial or _is_inside_worker() else threads
    return _create_local_context(threads, get_setting("memory"), get_setting("task-seconds"))


@functools.lru_cache(maxsize=16)
def _create_local_context(
    threads: int | None, memory: int | str | None, task_seconds: float
) -> ExecutionContext:
    limit = parse_bytes(memory) if memory is not None else None
    return ExecutionContext(
        Machine(1, threads or CPU_COUNT, limit, task_seconds=float(task_seconds))
    )


def query_cluster_context(client: Client, may_measure: bool = True) -> ExecutionContext:
    """Query the scheduler, which takes far longer than a small call.

    With `may_measure`, this first measures the rates of the workers that are new.
    """
    count, task_seconds, uses_rates, restrictions = settings = _get_cluster_settings()
    with _translate_scheduler_errors(client):
        while not (workers := list_workers(client)):
            if client.nthreads() and not (list_workers(client) or get_adaptive_size(client)):
                raise ClusterError(f"no worker satisfies dask.annotate: {get_restrictions()}")
            client.submit(int, pure=False).result()  # A task makes an adaptive cluster start one.
        if uses_rates and may_measure:
            measure_workers(client, workers)
    limits = [w["memory_limit"] for w in workers.values() if w["memory_limit"]]
    hosts: Counter[str] = Counter()
    for worker in workers.values():
        hosts[worker["host"]] += worker["nthreads"]
    machine = Machine(
        workers=count
        or max(len(workers), 0 if "workers" in restrictions else get_adaptive_size(client)),
        threads=max(worker["nthreads"] for worker in workers.values()),
        memory=min(limits, default=None),
        cluster=True,
        has_fixed_workers=count in (None, len(workers))
        and not (is_annotated() or get_adaptive_size(client)),
        task_seconds=task_seconds,
    )
    machine = apply_measurements(machine, workers) if uses_rates else machine
    _last_machines[client] = settings, machine
    return ExecutionContext(machine, client, workers, dict(hosts))


def list_workers(client: Client) -> WorkerInfo:
    """Return the workers that the caller's annotations allow."""
    return select_workers(client.scheduler_info(n_workers=-1)["workers"])


def get_current_client() -> Client | None:
    """Return the client that a Dask array would compute on, if any."""
    if "distributed" not in sys.modules:
        return None
    import dask.base
    import distributed

    # `get_scheduler` is slow if there is no client.
    if not dask.config.config.get("scheduler"):
        try:
            distributed.Client.current()
        except ValueError:
            return None
    if _is_inside_worker():
        return None
    owner = getattr(dask.base.get_scheduler(), "__self__", None)
    return owner if isinstance(owner, distributed.Client) else None


def require_scheduler(client: Client) -> None:
    """A client that has lost its scheduler still accepts tasks, which never run."""
    if client.status != "running":
        raise ClusterError(_LOST_SCHEDULER_MESSAGE)


@contextmanager
def guard_submission(client: Client) -> Iterator[None]:
    """Enter this to submit tasks. It raises `ClusterError` if the cluster cannot run them."""
    with _translate_scheduler_errors(client):
        if not is_verified(client):
            check_cluster(client, query_cluster_context(client, may_measure=False).workers)
        yield


@contextmanager
def _translate_scheduler_errors(client: Client) -> Iterator[None]:
    """Convert Dask's various errors after the loss of the scheduler to one `ClusterError`."""
    require_scheduler(client)
    try:
        yield
    except ClusterError:
        raise
    except Exception as error:
        # The client may already have found a new scheduler at the same address.
        if client.status != "running" or "scheduler-connection-lost" in str(error):
            raise ClusterError(_LOST_SCHEDULER_MESSAGE) from error
        raise


def get_adaptive_size(client: Client) -> int:
    """Return the maximum size of an adaptive cluster. A narrower plan would not scale it up."""
    adaptive = getattr(client.cluster, "_adaptive", None)
    if adaptive is None or adaptive.state not in ("starting", "running"):
        return 0
    return int(min(adaptive.maximum, MAX_ADAPTIVE_WORKERS))


def _is_inside_worker() -> bool:
    """A call from inside a task stays there: waiting on the cluster could deadlock it."""
    if "distributed" not in sys.modules:
        return False
    import distributed

    try:
        distributed.get_worker()
    except ValueError:
        return False
    return True
