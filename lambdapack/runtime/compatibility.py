"""Checks that a cluster can run a job, since a worker that cannot unpickle a task exits."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from lambdapack.analysis.fingerprint import STABLE_PACKAGES
from lambdapack.analysis.value_digests import hash_package_source
from lambdapack.errors import ClusterError
from lambdapack.runtime.serialization import PickledKernels, pickle_kernels, unpack_value

if TYPE_CHECKING:
    from distributed import Client

#: An error message names at most this many workers for each cause.
MAX_LISTED_WORKERS = 20

_SCHEDULER = "the scheduler"


@functools.lru_cache(maxsize=256)
def _get_verified(client_id: str, kernels_hash: int | None) -> set[str]:
    """Return the mutable set of a cluster's processes that have passed one check."""
    return set()


def is_verified(client: Client) -> bool:
    return _SCHEDULER in _get_verified(client.id, None)


def check_kernels(client: Client, addresses: Iterable[str], sites: Any) -> bytes:
    """Return the pickle of `sites`, after checking that the workers at `addresses` can load it."""
    kernels = pickle_kernels(sites)
    # Shipped kernels need no check of their own, which saves a broadcast for each program.
    is_shipped = not kernels.has_bytecode and kernels.packages <= STABLE_PACKAGES
    check_cluster(client, addresses, None if is_shipped else kernels)
    return kernels.data


def check_cluster(
    client: Client, addresses: Iterable[str], kernels: PickledKernels | None = None
) -> None:
    """Raise `ClusterError` unless the scheduler and these workers can run lambdapack and `kernels`.

    Sends nothing if they have passed before.
    """
    verified = _get_verified(client.id, kernels and hash(kernels.data))
    if not (unchecked := set(addresses) - verified):
        return
    versions = {"lambdapack": _get_version("lambdapack")}
    replies = {}
    if not is_verified(client):
        try:
            replies[_SCHEDULER] = client.run_on_scheduler(find_mismatch, versions, None)
        except (ImportError, AttributeError) as error:
            replies[_SCHEDULER] = error
    if kernels:
        packages = sorted(kernels.packages - STABLE_PACKAGES) + ["Python"] * kernels.has_bytecode
        versions |= {package: _get_version(package) for package in packages}
    # Sent to all workers, since the scheduler would wait for a named one that has just died.
    results = client.run(find_mismatch, versions, kernels and kernels.data, on_error="return")
    # A worker that dies meanwhile gives an OSError.
    answered = sorted(a for a in unchecked & results.keys() if not isinstance(results[a], OSError))
    _raise_failures(replies | {f"worker {address}": results[address] for address in answered})
    verified.update(answered)
    _get_verified(client.id, None).update([_SCHEDULER, *answered])


def find_mismatch(versions: dict[str, str | None], kernels: bytes | None) -> str | None:
    """On a worker, describe the first way in which it differs from the client."""
    for package, expected in versions.items():
        try:
            actual = _get_version(package) if expected else None
        except Exception as error:
            return f"cannot import {package} ({type(error).__name__}: {error})"
        if actual != expected:
            return f"has {package} {actual}, but the client has {expected}"
    try:
        if kernels:
            unpack_value(kernels)
    except Exception as error:
        return f"cannot load the program's kernels ({type(error).__name__}: {error})"
    return None


def _raise_failures(replies: dict[str, Any]) -> None:
    failures = defaultdict(list)
    for process, reply in replies.items():
        if isinstance(reply, Exception):  # It could not import `find_mismatch`.
            reply = f"lacks this version of lambdapack ({type(reply).__name__}: {reply})"
        if reply:
            failures[reply].append(process)
    lines = []
    for cause, processes in failures.items():
        omitted = len(processes) - MAX_LISTED_WORKERS
        names = processes[:MAX_LISTED_WORKERS] + [f"{omitted} more"] * (omitted > 0)
        lines.append(f"\n  {', '.join(names)}: {cause}")
    if lines:
        raise ClusterError(
            "the cluster cannot run this job. Install the client's packages on it, and restart it:"
            + "".join(lines)
        )


def _get_version(package: str) -> str | None:
    if package == "Python":
        return "{}.{}".format(*sys.version_info)
    version = getattr(__import__(package), "__version__", None)
    if package == "lambdapack":  # Two checkouts may have one version number.
        return f"{version or ''} (source {_hash_own_source()})".lstrip()
    return version and str(version)


@functools.cache
def _hash_own_source() -> str:
    return hash_package_source("lambdapack")[:12]
