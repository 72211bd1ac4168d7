"""The language's semantics with kernel calls, and the errors that depend on sizes."""

import pickle

import cloudpickle
import numpy as np
import pytest
from language_cases import assert_matches_sequential, define_program
from matrices import create_random_array

import lambdapack as lp
from lambdapack.kernels import add, copy, gemm, scale


@pytest.mark.parametrize(
    "body, parameters, suggestion",
    [
        ("return A", "*A", "name each parameter"),
        ("return A", "A: lp.Tiles, tile: int", "rename"),
        ("A[0, 0] = f(A[0, 0])", "A: lp.Tiles", "returning"),
        ("return A.rows", "A: lp.Tiles", "returning"),
    ],
)
def test_bad_signatures_and_returns(body, parameters, suggestion):
    with pytest.raises(lp.ProgramError, match=suggestion):
        define_program(body, parameters)(np.eye(2))


@pytest.mark.parametrize(
    "body, error, message",
    [
        ("A[i + 1, 0] = f(A[i, 0])", lp.ProgramError, r"A\[3, 0\] is outside the 3x3 grid at i=2"),
        ("A[i, 0] = f(A[i - 1, 0])", lp.ProgramError, r"A\[-1, 0\] is outside .* at i=0"),
        ("A[i, 0] = f(A[i : i + 2, 0])", lp.ProgramError, r"A\[3, 0\] is outside .* at i=2"),
        ("A[i * (3 - i) * 2, 0] = f(A[0, 0])", lp.ProgramError, r"A\[4, 0\] is outside .* at i=1"),
        (
            "S[i // 2] = f(A[i, 0])",
            lp.SSAError,
            r"(?s)S\[0\] is written twice: first at i=0.*again at i=1",
        ),
        ("S[i], S[i] = f(A[i, 0])", lp.SSAError, r"S\[0\] is written twice"),
        ("S[i] = f(S[i])", lp.ProgramError, r"S\[0\] is read at i=0 before it is written"),
        ("A[2 % (2 - i), 0] = f(A[0, 0])", lp.ProgramError, r"at i=2: .* by zero"),
        (
            "A[2 ** (1 - i), 0] = f(A[0, 0])",
            lp.ProgramError,
            r"at i=2: 2 \*\* -1 is not an integer",
        ),
        ("A[0, 0] = f(A[0:2:i, 0])", lp.ProgramError, r"at i=0: .*must not be zero"),
        ("A[0, 0] = f(A[9 ** 9**9 % 2, 0])", lp.ProgramError, r"exceeds the limit"),
    ],
)
def test_size_dependent_errors_are_raised_before_any_kernel(body, error, message):
    calls = []
    counting_kernel = lp.kernel(lambda a: calls.append(1) or a)
    subject = define_program(
        f"S = lp.pages()\nA[0, 0] = f(A[0, 0])\nfor i in range(A.grid[0]):\n    {body}\nreturn A",
        f=counting_kernel,
    )
    for attempt in lambda: subject(np.eye(6), tile=2), lambda: subject.graph(A=(3, 3)):
        with pytest.raises(error, match=message):
            attempt()
    assert not calls


def test_a_late_error_in_a_large_grid_is_found_too():
    body = """
for k in range(A.grid[0]):
    for i in range(A.grid[0]):
        for j in range(A.grid[0]):
            A[i, j] = f(A[k + (i > 98), j])
return A"""
    with pytest.raises(lp.ProgramError, match="at k=99, i=99, j=0"):
        define_program(body)(np.eye(100), tile=1)


@pytest.mark.parametrize(
    "body",
    [
        "".join(f"{' ' * d}for i{d} in range(1):\n" for d in range(13)) + " " * 13 + "pass",
        "x = A.grid[0] + A.grid[1]\n" + "x = x // 2 + x % 3\n" * 40,
        "A[0, 0] = f(A[0, 0])\n" * 1001,
    ],
    ids=["nesting", "expression", "statements"],
)
def test_programs_over_the_limits_are_refused(body):
    with pytest.raises(lp.ProgramError, match=r"limited|expands to more"):
        define_program(body + "\nreturn A")(np.eye(2))


def test_scalars_reach_kernels_as_python_would_pass_them():
    recorded = []

    @lp.kernel
    def record(a, *args, **kwargs):
        recorded.append((args, kwargs))
        return a

    body = """
for i in range(1, -1, -1):
    if x > 0.5 and not flag or word == "never":
        A[i, 0] = record(A[i, 0], i, -x, k / 2, True, None, (i, 1.5), s=word, b=i == 0, t=A.dtype)
return A"""
    subject = define_program(
        body, "A: lp.Tiles, k: int, x: float, word: str, flag: bool = False", record=record
    )
    subject.sequential(np.eye(4), 3, 0.75, "'\n{0}", tile=2)
    expected, recorded[:] = repr(recorded), []
    subject(np.eye(4), np.int64(3), 0.75, word="'\n{0}", tile=2, recipe=[])
    assert repr(sorted(recorded, key=lambda call: -call[0][0])) == expected
    with pytest.raises(TypeError, match=r"k must be int, not 1\.5"):
        subject(np.eye(4), 1.5, 1.0, "")


def test_booleans_tuples_and_defaults_mean_what_they_do_in_python():
    recorded = []
    record = lp.kernel(lambda a, *args: recorded.append(repr(args)) or a)
    body = """
B = lp.zeros(A.rows, A.cols, dtype=None)
for k in range(1, A.grid[0]):
    assert A.grid[0] > 1
if (word, A.grid[0]) == ("a", 1):
    B[0, 0] = record(B[0, 0], (True, 0), True if A.grid[0] else False, 2.0**-1)
return B"""
    assert_matches_sequential(
        define_program(body, "A: lp.Tiles, word: str", record=record), np.ones((2, 2), "f"), "a"
    )
    assert recorded == ["((True, 0), True, 0.5)"] * 2


def test_ceil_log_is_exact():
    assert [lp.ceil_log(n, 5) for n in (0, 1, 2, 125, 126)] == [0, 0, 1, 3, 4]
    subject = define_program(
        "for i in range(lp.ceil_log(A.grid[0], base=5)):\n A[0, 0] = f(A[0, 0])\nreturn A"
    )
    assert subject.graph(A=(125, 1)).count() == 3


def test_inlined_programs_share_matrices_and_get_fresh_ones_in_loops(scheduler):
    @lp.program
    def scale_column(X: lp.Tiles, by: float = 2.0):
        Y, S = lp.zeros_like(X), lp.pages()
        for k in range(X.grid[0]):
            S[k] = scale(X[k, 0], alpha=by)
            Y[k, 0] = add(Y[k, 0], S[k])
        X[0, 0] = add(X[0, 0], X[0, 0])
        return Y, S[0]

    @lp.program
    def outer(A: lp.Tiles):
        for k in range(3):
            Y, first = scale_column(A)
            A[k, 0] = add(Y[k, 0], first)
        scale_column(A, by=3)
        return A

    assert_matches_sequential(outer, create_random_array((6, 2)))
    assert outer.graph(A=(3, 1)).task(0, k=1, k_=2).indices == {"k": 1, "k_": 2}


def test_tile_slices_several_outputs_and_single_pages(scheduler):
    @lp.kernel
    def factor_panel(tiles):
        q, r = np.linalg.qr(np.vstack(tiles))
        return np.split(q, len(tiles)), r, float(r.trace())

    @lp.kernel
    def count_tiles(tiles):
        return len(tiles)

    @lp.program
    def subject(A: lp.Tiles):
        S = lp.pages()
        A[:, 0], S[0, 0], S[1] = factor_panel(A[:, 0])
        S[2] = count_tiles(A[3:1, 0])
        return A, S[0, 0], S[1], S[2], A[0, 1]

    *_, trace, empty, _ = assert_matches_sequential(subject, create_random_array((6, 4)))
    assert isinstance(trace, float) and empty == 0


def test_vectors_are_columns_and_are_returned_as_vectors():
    @lp.program
    def product(A: lp.Tiles, x: lp.Tiles):
        assert A.cols == x.rows
        y = lp.zeros(A.rows, x.cols)
        for i in range(A.grid[0]):
            for j in range(A.grid[1]):
                y[i, 0] = gemm(y[i, 0], A[i, j], x[j, 0])
        return y

    a, x = create_random_array((5, 3), "float32"), create_random_array((3,), "float32")
    result = assert_matches_sequential(product, a, x)
    assert result.shape == (5,) and result.dtype == "float32"


def test_a_redefined_kernel_or_constant_takes_effect():
    subject = define_program("A[0, 0] = f(A[0, 0], alpha=FACTOR)\nreturn A", f=scale, FACTOR=2.0)
    assert subject(np.ones((1, 1))) == 2
    subject.function.__globals__["FACTOR"] = 3.0
    assert subject(np.ones((1, 1))) == 3
    subject.function.__globals__["f"] = lp.kernel(lambda a, alpha: a - alpha)
    assert subject(np.ones((1, 1))) == -2


def test_programs_from_notebook_cells():
    shell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell.instance()
    shell.run_cell("import numpy as np, lambdapack as lp\n%pwd\n@lp.kernel\ndef f(a): return -a")
    shell.run_cell("%pwd\n@lp.program\ndef p(A: lp.Tiles):\n    A[0, 0] = f(A[0, 0])\n    return A")
    assert shell.run_cell("p(np.ones((1, 1))).item()").result == -1


def test_a_program_is_pickled_with_its_source():
    subject = define_program("A[0, 0] = f(A[0, 0], A[0, 0])\nreturn A")
    assert pickle.loads(cloudpickle.dumps(subject))(np.ones((1, 1))) == 2


@pytest.mark.parametrize(
    "assertion",
    [
        "A.grid[1] == 1",
        "A.grid[0] == A.grid[1]",
        "A.grid[0] % 4 == 0",
        "A.grid == (2, 3)",
        "A.rows.tile == 123",
        "A.grid[0] == 2 ** lp.ceil_log(A.grid[0], 2)",
    ],
)
def test_automatic_tiles_satisfy_assertions(assertion):
    subject = define_program(
        f"assert {assertion}\nA[0, 0] = f(A[0, 0])\nreturn A", f=lp.kernel(lambda a: a)
    )
    a = np.broadcast_to(0.0, (5000, 3000))
    assert subject.sequential(a[:, :], tile=subject.plan(a).tiles[0]).shape == a.shape


def test_a_tile_that_violates_an_assertion_is_an_error():
    subject = define_program(
        "assert A.grid[1] == 1, 'needs one column of tiles'\nA[0, 0] = f(A[0, 0])\nreturn A", f=copy
    )
    with pytest.raises(lp.TilingError, match="one column of tiles, but A is 8x4 in tiles of 2x2"):
        subject(np.ones((8, 4)), tile=2)
    with pytest.raises(lp.TilingError, match=r"A\.rows == A\.cols"):
        lp.linalg.cholesky(np.eye(8), tile=(2, 4))
    for tile in 0, -1, 2.5, "4", (1, 2, 3):
        with pytest.raises(ValueError, match="positive integer"):
            subject(np.ones((8, 4)), tile=tile)
