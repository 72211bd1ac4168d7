"""Checkpoints: a persistent tile store that records which kernel calls are finished.

A checkpoint is a directory with the manifest `checkpoint.json`, which identifies the job, and the
page files of finished tasks. A `.results` file also records its task's kernel calls and the call
that wrote each value. Nothing depends on how calls were fused into tasks, so a job can resume on a
cluster of another size.

Format 2 identifies a shipped program by its name and version, and a user's by its state
fingerprint. Format 1 differs only in using `fingerprint`, which omits some of the kernels' state.
"""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lambdapack.analysis import Page, StatementInstance
from lambdapack.analysis.fingerprint import compute_fingerprint, get_program_key
from lambdapack.analysis.state_fingerprint import (
    compute_state_fingerprint,
    find_state_outside_fingerprint,
)
from lambdapack.errors import StoreError
from lambdapack.ir import ProgramIR
from lambdapack.kernels.tiles import to_host
from lambdapack.plan import CompletedWork, FusedTask, Job, Plan, SlotRef
from lambdapack.plan.tiling import TilingSearch
from lambdapack.runtime.inputs import MatrixView
from lambdapack.runtime.stores.tile_store import RESULTS_SUFFIX, TEMPORARIES_SUFFIX
from lambdapack.storage import create_lazy_array, get_source
from lambdapack.storage.page_files import PARTIAL_SUFFIX, PageFile
from lambdapack.storage.source import iter_regions
from lambdapack.transforms import Recipe

FORMAT, VERSION = "lambdapack checkpoint", 2
#: Inputs are hashed in square blocks of this size, or in taller ones if they are narrow.
HASH_BLOCK_SIZE = 1024


class Checkpoint:
    def __init__(self, path: Any) -> None:
        if "://" in str(path):
            raise StoreError(
                f"checkpoint= takes a directory that every worker sees, not the URL {path}"
            )
        self.directory = Path(path).expanduser().absolute()
        self._manifest_path = self.directory / "checkpoint.json"
        self._manifest = self._read_manifest()
        self._is_legacy = self._manifest is not None and self._manifest["version"] == 1
        self._identity: dict[str, Any] = {}

    @property
    def tiles(self) -> tuple[tuple[int, int], ...] | None:
        """The stored tile sizes, which a resumed job must use."""
        return self._manifest and tuple(map(tuple, self._manifest["tiles"]))  # type: ignore[return-value]

    def get_recipe(self, job: Job, is_given: bool) -> Recipe:
        """Return the stored recipe, even if the machine or a tuning record has changed."""
        if is_given:
            self._require_entries({"recipe's steps": [step.name for step in job.recipe.steps]})
        return Recipe.from_json(self._manifest["recipe"]) if self._manifest else job.recipe

    def check_job(self, job: Job) -> None:
        """Raise StoreError unless the stored results are known to belong to `job`."""
        scalars = [value for _, value in job.scalars]
        state = compute_state_fingerprint(job.program, scalars)
        if state.unhashable:
            self._report_unhashable(state.unhashable[0])
        key = get_program_key(job.program) if self._is_legacy else job.program.identity
        self._identity = {
            "program": key or state.digest,
            "arguments": list(map(repr, scalars)),
            "input shapes or types": [[x.shape, x.dtype.str] for x in job.operands],
        }
        self._require_entries(self._identity)
        if self._is_legacy:
            self._check_legacy_manifest(job, scalars)

    def begin_run(self, plan: Plan, inputs: Sequence[MatrixView]) -> None:
        """Write the manifest of a new checkpoint, or verify that of an existing one."""
        details = {
            "tiles": plan.tiles,
            "recipe": plan.job.recipe.to_json(),
            "recipe's steps": [step.name for step in plan.job.recipe.steps],
            "rewritten program": self._hash_rewritten_program(plan.program),
            "input values": [[_hash_input(view.array), view.transposed] for view in inputs],
        }
        self._require_entries(details)
        try:
            if self._manifest is None:
                self._write_manifest(self._identity | details)
            for path in self.directory.glob("*" + PARTIAL_SUFFIX):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise StoreError(f"cannot write to {self.directory}: {error.strerror}") from error

    def read_progress(
        self, plan: Plan
    ) -> tuple[CompletedWork, dict[int, Path], dict[Page, SlotRef]]:
        """Return the progress, each finished task's file stem, and the finished result pages."""
        progress, results = CompletedWork(), {}
        stems: dict[int, Path] = {}
        for path in sorted(self.directory.glob("*" + RESULTS_SUFFIX)):
            number, record = -1 - len(stems), PageFile(path).index["notes"]
            stems[number] = path.with_suffix("")
            calls = [_find_call(plan, *call) for call in record["calls"]]
            progress.calls.update(calls)
            has_temporaries = path.with_suffix(TEMPORARIES_SUFFIX).exists()
            for slot, page, writer, is_result in record["values"]:
                source = SlotRef(number, slot, is_result)
                if is_result:
                    results[tuple(page)] = source
                if is_result or has_temporaries:
                    file = PageFile(path if is_result else path.with_suffix(TEMPORARIES_SUFFIX))
                    shape = tuple(file.get_entry(slot).get("shape", ()))
                    progress.values[tuple(page), calls[writer]] = source, shape
        return progress, stems, results

    def remove_temporaries(self) -> None:
        for path in self.directory.glob("*" + TEMPORARIES_SUFFIX):
            path.unlink(missing_ok=True)

    def _report_unhashable(self, dependency: str) -> None:
        cause = f"a kernel depends on something that cannot be hashed: {dependency}"
        if any(self.directory.glob("*" + RESULTS_SUFFIX)):
            raise StoreError(
                f"the results in the checkpoint {self.directory} cannot be reused, since {cause}. "
                "Delete the checkpoint, and remove that dependency to make the job resumable"
            )
        warnings.warn(
            f"the checkpoint {self.directory} will not resume, since {cause}", stacklevel=2
        )

    def _check_legacy_manifest(self, job: Job, scalars: list[Any]) -> None:
        if omitted := find_state_outside_fingerprint(job.program, scalars):
            cause = f"did not record {omitted[0]}, on which a kernel depends"
        elif job.tile is None and (axes := TilingSearch(job).find_unequal_tiles(self.tiles or ())):
            cause = f"used unequal tile sizes for {axes[0].label} and {axes[1].label}"
        else:
            return
        raise StoreError(
            f"the checkpoint {self.directory} is from an earlier release, which {cause}: "
            "delete it, or choose another path"
        )

    def _hash_rewritten_program(self, program: ProgramIR) -> str:
        return (
            compute_fingerprint(program)
            if self._is_legacy
            else compute_state_fingerprint(program).digest
        )

    def _write_manifest(self, entries: dict[str, Any]) -> None:
        partial = self._manifest_path.with_suffix(PARTIAL_SUFFIX)
        with partial.open("w") as file:
            json.dump({"format": FORMAT, "version": VERSION} | entries, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._manifest_path)

    def _read_manifest(self) -> dict[str, Any] | None:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            if all(path.name == "checkpoint" + PARTIAL_SUFFIX for path in self.directory.iterdir()):
                return None
            manifest = json.loads(self._manifest_path.read_text())
            is_supported = manifest["format"] == FORMAT and 1 <= manifest["version"] <= VERSION
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise StoreError(
                f"{self.directory} is neither a checkpoint nor an empty directory: {error}"
            ) from error
        if not is_supported:
            raise StoreError(
                f"the checkpoint {self.directory} has a later format, {manifest['version']}: "
                "upgrade lambdapack"
            )
        return dict(manifest)

    def _require_entries(self, expected: dict[str, Any]) -> None:
        for name, value in json.loads(json.dumps(expected)).items():
            if self._manifest is not None and self._manifest.get(name) != value:
                raise StoreError(
                    f"the checkpoint {self.directory} belongs to another job, which differs in its "
                    f"{name}: delete it, or choose another path"
                )


def describe_task(group: FusedTask) -> dict[str, Any]:
    """Return the kernel calls and values that a task records in its `.results` file."""
    writer = {slot: index for index, call in enumerate(group.operations) for slot in call.writes}
    exports = (group.temporaries | group.results).items()
    return {
        "calls": [(call.statement, call.values) for call in group.operations],
        "values": [(s, page, writer[s], s in group.results) for s, page in exports if s in writer],
    }


def _find_call(plan: Plan, statement: int, values: list[int]) -> StatementInstance:
    call = plan.dependences.find_call(statement, dict(zip(plan.sites[statement].labels, values)))
    if call is None:
        raise StoreError(f"the checkpoint is damaged: statement {statement} never runs at {values}")
    return call


def _hash_input(array: Any) -> str:
    """Return a hash of the values, independent of their storage. Workers hash those in files."""
    width = max(1, min(HASH_BLOCK_SIZE, (*array.shape, 1)[1]))
    block = (HASH_BLOCK_SIZE**2 // width, HASH_BLOCK_SIZE)[: array.ndim]
    if (source := get_source(array)) and array.size:
        blocks = create_lazy_array(source, block)
        hashes = (
            blocks.map_blocks(_hash_block, chunks=(1,) * array.ndim, dtype="S64").compute().ravel()
        )
    else:
        parts = (array[region[: array.ndim]] for region in iter_regions(array.shape, block))
        hashes = [_hash_block(to_host(part)).item() for part in parts]
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def _hash_block(block: np.ndarray) -> np.ndarray:
    digest = hashlib.sha256(np.ascontiguousarray(block).data).hexdigest()
    return np.full((1,) * block.ndim, digest, "S64")
