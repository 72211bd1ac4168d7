"""Scratch directories of killed processes."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import dask
import psutil
import pytest

from lambdapack.runtime.stores.scratch import ScratchDirectory, _get_default_parent

OWNER_SCRIPT = """
import sys, dask
from lambdapack.runtime.stores.scratch import ScratchDirectory
dask.config.set({"lambdapack.scratch": sys.argv[1]})
scratch = ScratchDirectory(None)
(scratch.path / "0.results").write_text("tiles")
print(scratch.path.name, flush=True)
input()
"""


@pytest.fixture(autouse=True)
def scratch_setting(tmp_path):
    with dask.config.set({"lambdapack.scratch": str(tmp_path)}):
        yield


def test_only_a_dead_local_owners_directory_is_reclaimed(tmp_path, monkeypatch):
    command = [sys.executable, "-c", OWNER_SCRIPT, tmp_path]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as owner:
        directory = tmp_path / owner.stdout.readline().strip()
        own = ScratchDirectory(None)
        assert (directory / "0.results").exists()
        owner.kill()
    copy = shutil.copytree(directory, tmp_path / "lambdapack-backup")
    (unrelated := tmp_path / "lambdapack-notes").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another-host")
        ScratchDirectory(None).remove()
    assert (directory / "0.results").exists()
    ScratchDirectory(None).remove()
    assert set(tmp_path.glob("*/")) == {own.path, copy, unrelated}
    assert (copy / "0.results").exists() and not any(unrelated.iterdir())
    own.remove()
    assert set(tmp_path.iterdir()) == {copy, unrelated}


@pytest.mark.parametrize(("file_system", "expected"), [("tmpfs", "/var/tmp"), ("ext4", "/tmp")])
def test_default_directory_is_on_a_disk(file_system, expected, monkeypatch):
    partition = SimpleNamespace(mountpoint="/tmp", fstype=file_system)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [partition])
    monkeypatch.setattr(tempfile, "tempdir", "/tmp")
    monkeypatch.setattr(os, "access", lambda *_: True)
    assert _get_default_parent() == expected


def test_interrupted_deletion_is_completed(tmp_path, monkeypatch):
    scratch = ScratchDirectory(None)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        scratch.remove()
    assert any(tmp_path.iterdir())
    ScratchDirectory(None).remove()
    assert not any(tmp_path.iterdir())
