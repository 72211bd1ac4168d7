"""Selects a job's recipe, and reads and writes tuning records.

A record is a JSON file in the cache directory, named by a hash of the class of jobs that it covers.
"""

from __future__ import annotations

import functools
import hashlib
import json
import math
import os
import platform
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from lambdapack.analysis.fingerprint import get_program_key
from lambdapack.config import get_setting
from lambdapack.errors import StoreError
from lambdapack.plan.job import Job
from lambdapack.transforms import Recipe, as_recipe

VERSION = 1


def select_recipe(job: Job, recipe: Recipe | None) -> Job:
    """Return `job` with `recipe`, or else a tuned recipe, or else the default."""
    tuned = load_tuned_recipe(job) if recipe is None and job.tile is None else None
    return _fit_recipe(job, tuned or recipe)


@functools.lru_cache(maxsize=256)
def _fit_recipe(job: Job, recipe: Recipe | None) -> Job:
    return replace(job, recipe=as_recipe(recipe).resolve_defaults(job.machine.total_thread_count))


def load_tuned_recipe(job: Job) -> Recipe | None:
    """Return the tuned recipe for `job`, or None if there is no usable record."""
    # Usually there is no record, and `os.access` is the fastest test of that.
    if not ((directory := get_records_directory()) and os.access(directory, os.F_OK)):
        return None
    try:
        path = directory + os.sep + _get_file_name(job)
        return _parse_record(Path(path).read_bytes()) if os.access(path, os.F_OK) else None
    except Exception:  # An unreadable record must not fail the call.
        return None


def save_tuned_recipe(job: Job, recipe: Recipe) -> Path | None:
    """Write a record atomically and return its path, or None if the cache is disabled."""
    if not (directory := get_records_directory()):
        return None
    path = Path(directory, _get_file_name(job))
    record = {
        "version": VERSION,
        "name": job.program.name,
        **_describe_job_class(job),
        "recipe": recipe.to_json(),
    }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{uuid4().hex}.partial")
        partial.write_text(json.dumps(record, indent=1))
        partial.replace(path)
    except OSError as error:
        raise StoreError(
            f"cannot write a tuning record to {directory}: {error.strerror}"
        ) from error
    return path


def get_records_directory() -> str | None:
    """Return the directory of tuning records, or None if `lambdapack.cache` is False."""
    cache = get_setting("cache")
    if cache is None:
        return _get_default_directory()
    return os.path.join(os.path.expanduser(cache), "tuning") if cache else None


@functools.cache
def _get_default_directory() -> str:
    import platformdirs

    return os.path.join(platformdirs.user_cache_dir("lambdapack", appauthor=False), "tuning")


@functools.lru_cache(maxsize=64)
def _parse_record(text: bytes) -> Recipe | None:
    record = json.loads(text)
    recipe = Recipe.from_json(record["recipe"])
    # A step that names statements could be illegal for another job.
    is_general = not any(getattr(step, "statements", None) for step in recipe.steps)
    return recipe if record["version"] == VERSION and recipe.keeps_accuracy and is_general else None


@functools.lru_cache(maxsize=256)
def _get_file_name(job: Job) -> str:
    return hashlib.sha256(json.dumps(_describe_job_class(job)).encode()).hexdigest()[:32] + ".json"


def _describe_job_class(job: Job) -> dict[str, Any]:
    """Return what jobs that share a record have in common. A size class spans a factor of two."""
    return {
        "fingerprint": _get_program_key(job.program),
        "operands": [
            [o.dtype.name, [round(math.log2(max(1, size))) for size in o.shape], o.kind]
            for o in job.operands
        ],
        "hardware": [platform.machine(), _get_cpu_architectures(), os.cpu_count()],
        "machine": [job.machine.workers, job.machine.threads, job.machine.cluster],
        "device": job.device,
        "durable": job.is_persistent,
    }


_get_program_key = functools.lru_cache(maxsize=256)(get_program_key)


@functools.cache
def _get_cpu_architectures() -> list[str]:
    """Return the CPU architectures that the loaded BLAS libraries report."""
    from threadpoolctl import threadpool_info

    return sorted({pool["architecture"] for pool in threadpool_info() if pool.get("architecture")})
