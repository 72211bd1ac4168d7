"""Programs from the REPL, deferred annotations and lazy imports."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
from random_programs import load
from stored_jobs import double_tile, make_diagonal_program

import lambdapack as lp

SOURCE = """
import numpy as np
import lambdapack as lp

def make_program():
    @lp.program
    def negate(A: lp.Tiles):
        A[0, 0] = lp.kernels.scale(A[0, 0], -7)
        return A
    return negate

print("sum", make_program()(np.ones((2, 2)), tile=2).sum())
"""


@pytest.mark.skipif(sys.version_info < (3, 13), reason="interactive source needs Python 3.13")
@pytest.mark.parametrize("arguments", [["-i"], ["-c", SOURCE]], ids=["REPL", "-c"])
def test_program_without_a_source_file(arguments):
    command = [sys.executable, *arguments]
    process = subprocess.run(command, input=SOURCE, capture_output=True, text=True, timeout=60)
    assert "sum -28.0" in process.stdout, process.stderr


def test_program_without_source_is_refused():
    exec("def subject(A: lp.Tiles): return A", namespace := {"lp": lp})
    with pytest.raises(lp.ProgramError, match="cannot read the source of subject"):
        lp.program(namespace["subject"])(np.eye(2))


def assert_doubles_and_resumes(source, checkpoint):
    program = load(
        textwrap.dedent(source)
        + textwrap.dedent("""
        @lp.program
        def subject(A: lp.Tiles):
            for i in range(A.grid[0]):
                A[i, 0] = double(A[i, 0])
            return A
        """)
    )
    for options in {}, {"checkpoint": checkpoint}, {"checkpoint": checkpoint}:
        np.testing.assert_array_equal(program(np.ones((4, 2)), tile=2, **options), 2)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="deferred annotations need Python 3.14")
def test_annotations_may_name_undefined_types(scheduler, tmp_path):
    source = """
        import dataclasses

        @dataclasses.dataclass
        class Scaler:
            factor: Number
            def apply(self, tile: NDArray[float]) -> NDArray:
                return tile * self.factor

        def scale(tile: NDArray, depth: Count = 1):
            return scale(tile, depth - 1) if depth else Scaler(2).apply(tile)

        @lp.kernel(overwrites="tile")
        def double(tile: NDArray) -> NDArray:
            return scale(tile)
    """
    assert_doubles_and_resumes(source, tmp_path)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="deferred annotations need Python 3.14")
def test_program_annotations_may_be_imported_only_for_type_checking():
    program = load("@lp.program\ndef subject(A: Tiles, B: pack.Tiles) -> Missing:\n return A")
    np.testing.assert_array_equal(program(np.eye(2), np.eye(2)), np.eye(2))


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
def test_lazy_imports(scheduler, tmp_path):
    source = """
        lazy import xml.dom.minidom
        lazy import cupy as cp
        lazy from math import sqrt

        def get_factor():
            return [sqrt(4) * xml.dom.minidom.Node.ELEMENT_NODE for _ in "x"][0]

        @lp.kernel
        def double(tile):
            return tile * get_factor() if isinstance(tile, np.ndarray) else cp.add(tile, tile)
    """
    assert_doubles_and_resumes(source, tmp_path)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="deferred annotations need Python 3.14")
def test_input_function_and_scalar_may_have_undefined_annotations(client):
    source = """
        def read_block(rows: Slice, cols: Slice) -> NDArray:
            return np.eye(4)[rows, cols]

        def negate(tile: NDArray):
            return -tile

        apply = lp.kernel(lambda tile, function: function(tile))

        @lp.program
        def program(A: lp.Tiles):
            A[0, 0] = apply(A[0, 0], negate)
            return A

        subject = program, lp.from_function(read_block, (4, 4))
    """
    program, a = load(source)
    np.testing.assert_array_equal(a, np.eye(4))
    np.testing.assert_array_equal(program(a, tile=2), np.diag([-1, -1, 1, 1]))


def test_kernel_with_an_errstate_decorator_runs_on_workers(client):
    a = np.eye(4)
    np.testing.assert_array_equal(make_diagonal_program(double_tile)(a, tile=2), 2 * a)
    divide = np.errstate(divide="raise")(lambda tile: 1 / tile)
    with pytest.raises(FloatingPointError):
        make_diagonal_program(divide)(a, tile=2)
