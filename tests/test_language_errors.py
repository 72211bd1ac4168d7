"""What stays outside the language gets one error at its source, and its remedy compiles."""

import numpy as np
import pytest
from language_cases import assert_matches_sequential, define_program

import lambdapack as lp


@lp.program
def clear_corner(X):
    X[0, 0] = 0 * X[0, 0]
    return X[1, 1].sum()


LOOP = "for i in range(2):\n    "
#: A body, the text under the carets, a part of the message, and the body after its remedy.
CASES = [
    ("while True:\n    pass", "while True:", "for i in range", LOOP + "pass"),
    ("for t in A[:, 0]:\n    pass", "A[:, 0]", r"range\(", LOOP + "t = A[i, 0]"),
    (LOOP + "break", "break", "under an `if`", LOOP + "if i < 1:\n        pass"),
    (LOOP + "return A", "return A", "last line", LOOP + "pass"),
    (
        "if A[0, 0].max() > 0:\n    A[0, 0] = -A[0, 0]",
        "A[0, 0].max()",
        "x if condition else y",
        "A[0, 0] = -A[0, 0] if A[0, 0].max() > 0 else A[0, 0]",
    ),
    ("A[int(A[0, 0][0, 0]), 0] = A[0, 0]", "A[0, 0][0, 0]", "no control flow or index", ""),
    (
        f"s = 0\n{LOOP}A[s, 0] = A[1, 1]\n    s += 1",
        "s",
        "from the loop variables",
        LOOP + "A[i, 0] = A[1, 1]",
    ),
    ("A[ord('a') - 97, 0] = A[0, 0]", "ord('a')", "pass it as an argument", ""),
    ("q, *_ = np.linalg.qr(A[0, 0])", "*_", "one name for each", "q, _ = np.linalg.qr(A[0, 0])"),
    ("print(1)", "print(1)", "assigned", ""),
    (
        "x = []\nx.append(A[0, 0])",
        "x.append(A[0, 0])",
        "lp.pages",
        "S = lp.pages()\nS[0] = A[0, 0]",
    ),
    ("x = [1]\nx += [2]", "x", r"x = x \+ y", "x = [1]\nx = x + [2]"),
    ("A[0] = A[0, 0]", "A[0]", "two indices", "A[0, 0] = A[0, 0]"),
    ("A[2 / 2, 0] = A[0, 0]", "2 / 2", "//", "A[2 // 2, int(2 / 2)] = A[0, 0]"),
    ("A[0, 0] = f(A[0:1, 0:1])", "0:1", "one axis", LOOP + "A[0, 0] = f(A[0:1, i])"),
    ("A[0, 0] = A[k, 0]", "k", "not defined", ""),
    ("A[0, 0] = lp.kernels.gemm(A[0, 0])", "lp.kernels.gemm(A[0, 0])", "missing a required", ""),
    (LOOP + "pass\nA[i, 0] = A[0, 0]", "i", "has ended", LOOP + "pass\ni = 1\nA[i, 0] = A[0, 0]"),
    ("B = lp.zeros(3, 3)", "lp.zeros(3, 3)", "A.rows", "B = lp.zeros(A.rows, A.cols)"),
    (LOOP + "assert i < 1", "i < 1", "loop variables", "assert A.grid[0] == 2"),
    ("subject(A)", "subject(A)", "cannot call itself", ""),
    ("é = 1; A[é, 0] = f(A.T)", "A.T", r"A\[i, j\].T", "A[1, 0] = f(A[0, 1].T)"),
    ("A = A @ A", "A", "matmul", "A = lp.linalg.matmul(A, A)"),
    ("A = lp.linalg.inv(A)", "A", "outside the program", ""),
    (
        "A[0, 0][0, 0] = 1",
        "A[0, 0][0, 0]",
        r"t = A\[i, j\]",
        "t = A[0, 0]\nt[0, 0] = 1\nA[0, 0] = t",
    ),
    (
        "A[0, 0] = np.negative(A[0, 0], out=A[1, 1])",
        "out=A[1, 1]",
        "remove this",
        "A[0, 0] = np.negative(A[0, 0])",
    ),
    (
        "A[0, 0] = np.random.random((2, 2))",
        "np.random.random((2, 2))",
        "default_rng",
        LOOP + "A[i, 0] = np.random.default_rng([i, 0]).random((2, 2))",
    ),
    ("A[0, 0] = (t := A[1, 1]) + t", "t := A[1, 1]", "own assignment", "t = A[1, 1]"),
    (
        "t = A[0, 0]\nu = t.T\nt += 1\nA[0, 0] = u",
        "u",
        r"line 5 changes in place.*\.copy\(\)",
        "t = A[0, 0]\nu = t.T.copy()\nt += 1\nA[0, 0] = u",
    ),
    (
        f"t = u = A[0, 0]\n{LOOP}A[i, 0] = u\n    t += 1",
        "u",
        r"x = x \+ y",
        f"t = u = A[0, 0]\n{LOOP}A[i, 0] = u\n    t = t + 1",
    ),
    (
        f"t, u = A[0, 0], A[0, 1]\n{LOOP}t += 1\n    A[i, 0] = u\n    u = t",
        "u",
        "share memory",
        f"t, u = A[0, 0], A[0, 1]\n{LOOP}t += 1\n    A[i, 0] = u\n    u = t.copy()",
    ),
    (
        f"t, u = A[0, 0], A[0, 1]\nv = u\n{LOOP}t += 1\n    t, u = u, t\nA[0, 0] = v",
        "u",
        "share memory",
        f"t, u = A[0, 0], A[0, 1]\n{LOOP}t += 1\n    t, u = u, t\nA[0, 0] = u",
    ),
    ("t = W\nt += A[0, 0]", "t", r"np.array\(", "t = np.array(W)\nt += A[0, 0]\nA[0, 0] = t"),
    (f"t = A[0, 0]\n{LOOP}t += 1\n    t = W", "t", "outside the program", ""),
    (
        f"t = None\n{LOOP}A[i, 0] = A[i, 1] if t is None else t\n    t = A[i, 1]",
        "range(2)",
        "test the loop variable",
        LOOP + "A[i, 0] = A[i, 1] if i == 0 else t\n    t = A[i, 1]",
    ),
    (
        f"B = lp.zeros_like(A)\n{LOOP}if i:\n        A, B = B, A",
        "range(2)",
        "select by the loop",
        f"B = lp.zeros_like(A)\n{LOOP}X = A if i % 2 == 0 else B\n    X[i, 0] = A[1, 1] + 1",
    ),
    (
        LOOP + "B = lp.zeros_like(A)\nA = B",
        "range(2)",
        "a matrix before",
        f"B = A\n{LOOP}B = lp.zeros_like(A)\nA = B",
    ),
    (
        "A[0, 1] = A[0, 0] + clear_corner(A)",
        "clear_corner(A)",
        "result = clear_corner",
        "result = clear_corner(A)\nA[0, 1] = A[0, 0] + result",
    ),
    ("t = clear_corner(A[0, 0])", "clear_corner(A[0, 0])", "whole matrices", ""),
    (
        "g = (A[i, 0] for i in range(2))",
        "(A[i, 0] for i in range(2))",
        "a list",
        "g = [A[i, 0] for i in range(2)]\nA[0, 0] = g[1]",
    ),
    (
        "t = [A[i, j] for i in range(2) for j in range(2)]",
        "[A[i, j] for i in range(2) for j in range(2)]",
        "nest two",
        "A[0, 0] = np.block([[A[i, j] for i in range(2)] for j in range(2)])[1:3, 1:3]",
    ),
]


@pytest.mark.parametrize("body, caret, message, remedy", CASES, ids=[case[0] for case in CASES])
def test_errors_point_at_the_source_and_their_remedies_run(body, caret, message, remedy):
    names, a = {"W": np.ones((2, 2)), "clear_corner": clear_corner}, np.arange(16.0).reshape(4, 4)
    with pytest.raises(lp.ProgramError, match=message) as caught:
        define_program(body + "\nreturn A", **names)(a, tile=2)
    *_, location, source, carets = str(caught.value).splitlines()
    assert type(caught.value) is lp.ProgramError and location.startswith('  File "<cell')
    assert source[carets.index("^") : len(carets)] == caret
    if remedy:
        assert_matches_sequential(define_program(remedy + "\nreturn A", **names), a)


@pytest.mark.parametrize(
    "body, error, message",
    [
        ("if A.grid[0] > 2:\n    t = A[0, 0]\nA[0, 0] = t", lp.ProgramError, "t is read before"),
        (LOOP + "A[(0, 1)[2 * i], 0] = A[0, 0]", lp.ProgramError, r"i=1: the index \[2\] is out"),
        ("A[math.isqrt(-A.grid[0]), 0] = A[0, 0]", lp.ProgramError, "nonnegative"),
        (
            LOOP + "A, B = B, A\n    A[A.grid[0] - 1, 0] += 1",
            lp.TilingError,
            "equal tilings of B and A",
        ),
        ("t = np.split(A[0, 0], 2)\nt[0] = A[1, 1]", lp.ProgramError, "only arrays and numbers"),
    ],
)
def test_errors_that_depend_on_the_arguments(body, error, message):
    with pytest.raises(error, match=message):
        define_program(body + "\nreturn A", "A, B")(np.eye(4), np.eye(6), tile=2)


def test_a_failing_expression_shows_its_line_and_loop_values(scheduler):
    subject = define_program(LOOP + "A[i, i] = 2 * np.linalg.inv(A[i, i])\nreturn A")
    with pytest.raises(np.linalg.LinAlgError) as caught:
        subject(np.diag([1.0, 1, 0, 1]), tile=2)
    (note,) = caught.value.__notes__
    assert "at i=1" in note and "line 4" in note and "2 * np.linalg.inv(A[i, i])" in note
