"""Interrupting and resuming jobs with a checkpoint."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from matrices import assert_small_error, create_positive_definite
from random_programs import GRID, random_program
from stored_jobs import count_calls

import lambdapack as lp
from lambdapack.runtime.recording import record_runs
from lambdapack.runtime.stores import tile_store
from lambdapack.storage import page_files


@pytest.fixture(autouse=True)
def disable_task_merging():
    with dask.config.set({"lambdapack.task-seconds": 0}):
        yield


def simulate_full_disk(monkeypatch, after):
    synced = iter(range(after))

    def fsync(descriptor):
        if next(synced, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(page_files.os, "fsync", fsync)


def count_recorded_calls(directory):
    files = directory.glob("*" + tile_store.RESULTS_SUFFIX)
    return sum(len(page_files.PageFile(path).index["notes"]["calls"]) for path in files)


def test_a_full_disk_leaves_a_checkpoint_that_resumes_elsewhere(tmp_path, monkeypatch, request):
    a = create_positive_definite(40)
    simulate_full_disk(monkeypatch, after=20)
    with pytest.raises(lp.StoreError, match="No space left"):
        lp.linalg.cholesky(a, tile=5, checkpoint=tmp_path)
    monkeypatch.undo()
    finished_count = count_recorded_calls(tmp_path)
    request.getfixturevalue("client")
    with record_runs() as runs:
        factor = lp.linalg.cholesky(da.from_array(a, chunks=7), checkpoint=tmp_path)
    assert 0 < finished_count == 120 - count_calls(runs)
    shutil.rmtree(tmp_path)
    assert_small_error(factor.compute() @ factor.compute().T - a, a)


@pytest.mark.parametrize("seed", range(2000, 2012))
def test_random_programs_resume_after_any_number_of_interruptions(seed, tmp_path, monkeypatch):
    program, a = random_program(seed), np.random.default_rng(seed).random((2 * GRID,) * 2)
    for attempt in range(1000):
        simulate_full_disk(monkeypatch, after=4 + 2 * attempt)
        try:
            with dask.config.set(num_workers=1 + attempt % 3):
                result = program(a, 2, tile=2, checkpoint=tmp_path)
            break
        except lp.StoreError as error:
            assert "No space left" in str(error)
    np.testing.assert_array_equal(result, program.sequential(a, 2, tile=2))


JOB = """
import sys, time, numpy as np, lambdapack as lp
from lambdapack.runtime.recording import record_runs

@lp.kernel
def add_slowly(c, a):
    time.sleep(0.02)
    return c + a

@lp.program
def accumulate_rows(A: lp.Tiles):
    for i in range(1, A.grid[0]):
        A[i, 0] = add_slowly(A[i, 0], A[i - 1, 0])
    return A

with record_runs() as runs:
    total = accumulate_rows(np.ones((60, 1)), tile=1, checkpoint=sys.argv[1], recipe=[]).sum()
print(total, len(runs[0].tasks))
"""


def test_a_killed_client_repeats_only_the_work_in_flight(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    directory = tmp_path / "checkpoint"
    command = [sys.executable, tmp_path / "job.py", directory]
    with subprocess.Popen(command) as process:
        while count_recorded_calls(directory) < 20 and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    finished_count = count_recorded_calls(directory)
    total, tasks = subprocess.run(command, capture_output=True, check=True).stdout.split()
    assert float(total) == 60 * 61 / 2
    assert finished_count >= 20 and int(tasks) <= 60 - finished_count


def test_a_checkpoint_is_never_applied_to_another_job(tmp_path):
    def make_scaling_program(factor):
        times = lp.kernel(lambda a: a * factor)

        @lp.program
        def subject(A: lp.Tiles, i: int = 0):
            A[i, 0] = times(A[i, 0])
            return A

        return subject

    a = np.ones((4, 4))
    assert make_scaling_program(2)(a, tile=2, checkpoint=tmp_path).sum() == 20
    changed = a.copy()
    changed[3, 3] += 1e-15
    for difference, run in {
        "program": lambda **o: make_scaling_program(3)(a, **o),
        "arguments": lambda **o: make_scaling_program(2)(a, 1, **o),
        "input values": lambda **o: make_scaling_program(2)(changed, **o),
        "input shapes": lambda **o: make_scaling_program(2)(a[:3], **o),
        "tiles": lambda **o: make_scaling_program(2)(a, tile=3, **o),
    }.items():
        with pytest.raises(lp.StoreError, match=f"differs in its {difference}"):
            run(checkpoint=tmp_path)
    with record_runs() as runs:
        assert make_scaling_program(2)(a, checkpoint=tmp_path).sum() == 20
    assert count_calls(runs) == 0


def test_other_directories_and_damage_are_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(lp.StoreError, match="neither a checkpoint nor an empty directory"):
        lp.linalg.cholesky(np.eye(4), checkpoint=tmp_path)
    directory = tmp_path / "checkpoint"
    lp.linalg.cholesky(np.eye(4), checkpoint=directory)
    (path,) = directory.glob("*.results")
    data = bytearray(path.read_bytes())
    data[len(page_files.MAGIC) + 3] ^= 1
    path.write_bytes(data)
    with pytest.raises(lp.StoreError, match="damaged"):
        lp.linalg.cholesky(np.eye(4), checkpoint=directory)
    manifest = json.loads((directory / "checkpoint.json").read_text())
    (directory / "checkpoint.json").write_text(json.dumps(manifest | {"version": 3}))
    with pytest.raises(lp.StoreError, match="later format"):
        lp.linalg.cholesky(np.eye(4), checkpoint=directory)


def test_stored_values_round_trip(tmp_path):
    values = dict(
        enumerate(
            [
                np.eye(3)[::2].T,
                np.arange(3),
                np.float32(2),
                1j,
                (1, [2.5, "x"]),
                np.ones((0, 2)),
                np.ones((3, 2), order="F"),
            ]
        )
    )
    page_files.write_pages(tmp_path / "pages", values, durable=True)
    file = page_files.PageFile(tmp_path / "pages")
    np.testing.assert_equal({slot: file[slot] for slot in values}, values)
    with pytest.raises(lp.StoreError, match="dict cannot be stored"):
        page_files.write_pages(tmp_path / "other", {0: {}})
    assert [path.name for path in Path(tmp_path).iterdir()] == ["pages"]


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    directory = shutil.copytree(Path(__file__).parent / "stored/checkpoint-1", tmp_path / "copy")
    finished_count, steps = count_recorded_calls(directory), np.arange(1.0, 7)
    with record_runs() as runs:
        factor = lp.linalg.cholesky(np.minimum.outer(steps, steps), checkpoint=directory)
    np.testing.assert_array_equal(factor, np.tri(6))
    assert 0 < finished_count == 10 - count_calls(runs)
