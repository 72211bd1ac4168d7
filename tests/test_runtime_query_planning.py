"""Dask's `array.query-planning`, which replaces the array class."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("query_planning_cases.py")


@pytest.mark.parametrize(
    "arguments",
    [["pytest", "-q", CASES], ["lambdapack", "run", "solve", "--random", "99", "--workers", "1"]],
    ids=["library", "command"],
)
def test_query_planning_is_supported(arguments):
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    command = [sys.executable, "-m", *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout + process.stderr
