"""Expressions on tiles, local names and iterables mean what they do in sequential Python."""

import subprocess
import sys

import dask
import numpy as np
import pytest
import random_expressions
import scipy.sparse
import scipy.special
from language_cases import assert_matches_sequential, define_program
from matrices import create_random_array

import lambdapack as lp
from lambdapack.analysis.fingerprint import compute_fingerprint
from lambdapack.analysis.state_fingerprint import compute_state_fingerprint

A = create_random_array((5, 5))
LOOPS = "for i, j in np.ndindex(*A.grid):\n    "


def flip_columns(tile):
    return np.asarray(tile)[:, ::-1]


NAMES = {"W": create_random_array((5, 5)) + 1, "flip": flip_columns, "special": scipy.special}
BODIES = [
    LOOPS + "A[i, j] = abs(A[i, j]) ** 1.5 // 0.25 - (A[i, j] > 0) * i",
    LOOPS + "A[i, j] /= 1 + np.linalg.norm(A[j, i].T[::-1], axis=0, keepdims=True)",
    LOOPS + "A[i, j] = flip(np.maximum(A[i, j], 0)) + special.erf(A[j, i]).T",
    LOOPS + "A[i, j] *= W[2 * i : 2 * i + 2, 2 * j : 2 * j + 2] + W[i, j] + W.T[0].sum()",
    LOOPS + "A[i, j] += np.eye(*A[i, j].shape) * float(A[i - 1, j].max() if i else np.pi)",
    LOOPS + "A[i, j] = f(A[i, j].T.T, A[i - 1, j].sum() if i > 0 else A[0, 0].min())",
    LOOPS + "A[i, j] += (i > 0 and j > 0 and A[i - 1, j - 1].sum()) + (i or A[0, 0].max())",
    "count = (A[0, 0] > 0).sum()\ncount += 0.5\nA[0, 0] *= count",
    "A[0, 0] = sl.expm(lp.kernels.gemm(A[0, 0], -A[0, 1], W[:2, :2]))",
    "A[0, 0] = np.apply_along_axis(lambda A: A / A.max(), 0, A[1, 1])",
    "A[0, 0] = sum(x.T * k for k, x in enumerate(A[:2, 1]))",
    "A[0, 0], (A[0, 1], t) = A[1, 1], np.linalg.qr(np.vstack(A[:2, 0])[1:3])\nA[1, 1] = t",
    "A[:, 0] = np.split(np.vstack(A[::1, 1]) * 2, [2, 4])",
    "column = A[:, 0]\nA[0, 0] = 2 * A[0, 0]\nA[:, 1] = column",
    LOOPS
    + "if i:\n        if j == 1:\n            continue\n        A[i, j] += 1\n    A[i, j] *= 2",
    "for k in list(range(min(A.grid)))[::-1]:\n    q, r = divmod(k, 2)\n    A[q, r] *= k + q",
    "if A.dtype.kind == 'f':\n    A[int(np.log2(A.grid[0])), 0] *= np.sqrt(A.dtype.itemsize)",
    "t = A[0, 0]\nA[0, 0] = A[1, 1]\nt[0] += 1\nt.T[0, 1] = 7\nA[1, 1] = t",
    "for M, scale in ((A, 2), (A, 0.5j)):\n    M[0, 0] = scale * M[0, 0]",
    "for k, d in enumerate([1, -1], start=1):\n    A[k, 0] = d * A[k, 1] * (1 << k)",
    "for i, j in itertools.product(range(2), repeat=2):\n    A[i, j] -= A[j, i]",
    "for k in range(3):\n  if k == 0:\n    t = A[0, 0]\n  else:\n    t @= t\nA[0, 0] = t",
    "step = 1.0\nfor k in range(math.ceil(A.shape[0] / 2)):\n    step /= 2\n    A[k, k] *= step",
    "A[0, 0] = A[0, 0] * max(np.abs(A[k, k]).max() for k in reversed(range(3)))",
    "A[0, 1] = -A[0, 1]\nA[0, 0] = np.mean([A[0, 1] for _ in range(3)], axis=0) + A[0, 1]",
    "A[0, 0] += sum(A[i, j].sum() for i in range(3) if i != 1 for j in range(i))",
]


@pytest.mark.parametrize("body", BODIES)
def test_expressions_match_their_sequential_run(device, body):
    subject = define_program(body + "\nreturn A", **NAMES)
    assert_matches_sequential(subject, A, epsilons=20, options={"device": device.name})


def test_expressions_run_on_workers(client):
    subject = define_program("\n".join([*BODIES[2:4], *BODIES[-5:], "return A, t"]), **NAMES)
    assert_matches_sequential(subject, A, epsilons=20)


def test_numpy_functions_keep_tiles_on_the_gpu(fake_gpu):
    def count_downloads(expression):
        subject, before = (
            define_program(f"A[0, 0] = {expression}\nreturn A", **NAMES),
            fake_gpu.downloads,
        )
        subject(A, tile=5, device="cuda")
        return fake_gpu.downloads - before

    on_device = count_downloads("np.where(A[0, 0] > 0, np.linalg.inv(A[0, 0]), W).cumsum(0)")
    assert on_device == count_downloads("A[0, 0]") == count_downloads("flip(A[0, 0])") - 1


def test_random_programs_match_their_sequential_run():
    accepted_count = 0
    for seed in range(12):
        subject = random_expressions.create_random_program(seed)
        a = np.random.default_rng(seed).uniform(-1, 1, (6, 6))
        try:
            with dask.config.set({"lambdapack.task-seconds": 0}):
                assert_matches_sequential(subject, a, 2, np.sin, epsilons=1e4)
            accepted_count += 1
        except lp.ProgramError as error:
            assert "may share memory" in str(error) or "must be rebound" in str(error), seed
    assert accepted_count >= 6


@pytest.mark.parametrize("step_count", (0, 1, 5))
@pytest.mark.parametrize("rebinding", ["A, B, C = B, C, A", "A, B = lp.linalg.matmul(A, C), A"])
def test_rebound_matrices_keep_their_identity(rebinding, step_count):
    body = f"""
first, C = A, lp.linalg.matmul(B, B)
for step in range(2 * step_count, 0, -2):
    A[0, 1] += step * B[1, 0] + C[0, 0]
    {rebinding}
A[0, 0] = -first[0, 1]
return A, B, first"""
    subject = define_program(body, "A, B, step_count")
    assert_matches_sequential(subject, A, A.T, step_count, epsilons=20)


def test_a_swap_copies_no_tile_until_the_result():
    subject = define_program(
        "for _ in range(n):\n A[0, 0] = B[0, 0] / 2\n A, B = B, A\nreturn A", "A, B, n"
    )
    assert subject.graph(A=(3, 3), B=(3, 3), n=1001).count() == 1001 + 9


def test_parameters_need_no_annotation():
    body = """
for d in offsets:
    if other is not None:
        A[d, 0] = function(other[d, 1]) * scale
    elif word == "negate":
        A[d, count] = -A[d, count]
return A"""
    subject = define_program(body, "A, count, scale, word, function, offsets=(0, 2), other=None")
    assert_matches_sequential(subject, A, 1, 2.5, "negate", None)
    assert_matches_sequential(subject, A, 1, 2j, "", np.sin, [1], other=A.T)
    assert_matches_sequential(subject, A, 1, 2, "", lp.kernels.copy, range(3), other=A.T)


def test_programs_are_parameters_and_take_computed_scalars():
    scale = define_program(LOOPS + "A[i, j] *= alpha", "A, alpha: float")
    trace = define_program("return sum(np.trace(A[k, k]) for k in range(A.grid[0]))", "A")
    subject = define_program(
        "update(A, 1 / trace(A))\nreturn A, trace(A)", "A, update", trace=trace
    )
    assert assert_matches_sequential(subject, A, scale)[1] == pytest.approx(1)


PATTERN = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0]], bool)
PAIRS = [(0, 0), (0, 2), (2, 0), (2, 1)]


@pytest.mark.parametrize(
    "header, structure",
    [
        (LOOPS + "if structure[i, j]:", PATTERN),
        (LOOPS + "if structure[i, j]:", scipy.sparse.csr_array(PATTERN)),
        (LOOPS + "if structure[i][j]:", PATTERN.tolist()),
        (LOOPS + "if (i, j) in structure:", set(PAIRS)),
        ("for i, j in structure:", PAIRS),
        ("for i, j in zip(*np.nonzero(structure)):", PATTERN),
        ("for i, j in structure:", np.argwhere(PATTERN)[::-1]),
        ("for i in range(len(structure)):\n    for j in structure[i]:", [[2, 0], [], [0, 1]]),
    ],
)
def test_block_sparse_structure_decides_which_tasks_exist(header, structure):
    subject = define_program(f"{header}\n        A[i, j] += 1\nreturn A", "A, structure")
    result = subject(np.zeros((3, 3)), structure, tile=1)
    assert (result == PATTERN).all() and subject.graph((3, 3), structure).count() == 4


def test_only_the_tiles_that_are_read_of_a_sparse_matrix_take_memory(scheduler):
    body = "for i, j in pairs:\n A[i, j] *= 2\nreturn sum(A[i, j].sum() for i, j in pairs)"
    subject, a = define_program(body, "A, pairs"), scipy.sparse.eye_array(100_000)
    assert subject(a, [(3, 3), (3, 4), (99, 99)], tile=1000) == 4000


def test_a_changed_mask_or_array_takes_effect_without_needless_compilation():
    mask, weights = np.array([True, False]), np.ones((1, 1))
    body = "for k in range(mask.shape[0]):\n if mask[k]:\n  A[k, 0] += weights.T\nreturn A"
    subject = define_program(body, mask=mask, weights=weights)
    other = define_program("for k in np.flatnonzero(mask):\n A[k, 0] += 1\nreturn A", mask=mask)
    for program in subject, other:
        assert program(np.zeros(2), tile=1).tolist() == [1, 0] and program.ir is program.ir
    mask[:], weights[:] = [False, True], 5
    assert subject(np.zeros(2), tile=1).tolist() == [0, 5]
    assert other(np.zeros(2), tile=1).tolist() == [0, 1]


def test_pages_pass_from_one_program_to_the_next(scheduler):
    body = (
        f"S = lp.pages()\n{LOOPS}if i >= j:\n        S[i, j] = np.linalg.qr(A[i, j])\nreturn S, A"
    )
    compress = define_program(body)
    body = f"{LOOPS}if i >= j:\n        q, r = S[i, j]\n        A[i, j] = q @ r\nreturn A"
    expand = define_program(body, "A, S: lp.Pages")
    pages, same = compress(A, tile=2)
    assert [index for index, _ in pages.items()] == list(zip(*np.tril_indices(3)))
    assert len(compress.sequential(A, tile=2)[0].items()) == 6 and (same == A).all()
    restored = assert_matches_sequential(expand, np.zeros((5, 5)), pages)
    np.testing.assert_allclose(np.tril(restored), np.tril(A), atol=1e-14)
    assert compress(A)[0][0, 0].R.shape == (5, 5)


@pytest.mark.parametrize(
    "call",
    [
        "cholesky(A)",
        "cholesky(A, upper=True)",
        "cho_solve(lp.linalg.cho_factor(A), B)",
        "gram(B)",
        "matmul(A, B)",
        "qr(B)[1]",
        "solve_triangular(A, B, 2, lower=False)",
        "solve_triangular(A, B, trans='T', lower=True, unit_diagonal=True)",
    ],
)
def test_inlined_routines_equal_the_routines_and_keep_their_inputs(call):
    b = create_random_array((5, 3), "complex128")
    a = b @ b.conj().T + 5 * np.eye(5)
    routine, _, item = call.partition("[")
    body = f"result = lp.linalg.{routine}\nreturn result{'[' * bool(item)}{item}, A, B"
    results = assert_matches_sequential(define_program(body, "A, B"), a, b, epsilons=100)
    for actual, expected in zip(
        results, (eval(f"lp.linalg.{call}", {"lp": lp, "A": a, "B": b}), a, b)
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-13 * np.abs(expected).max())


HASHED_BODY = "t = flip(A[0, 0]) @ W\nA[0, 0] -= t @ np.sqrt(A[1, 1])\nreturn A"


def hash_program(body=HASHED_BODY, **changes):
    ir = define_program(body, **NAMES | changes).ir
    return compute_fingerprint(ir), compute_state_fingerprint(ir)


def test_hashes_follow_what_an_expression_computes():
    original = hash_program()
    assert not original[1].unhashable
    assert hash_program("\npass\n" + HASHED_BODY.replace("t ", "product ")) == original
    changed = [
        hash_program(HASHED_BODY.replace("sqrt", "exp")),
        hash_program(HASHED_BODY.replace("-=", "+=")),
        hash_program(W=A),
        hash_program(flip=lambda tile: tile[::-1]),
    ]
    assert all(x[0] != original[0] and x[1].digest != original[1].digest for x in changed)
    script = "import test_language_expressions as module; print(module.hash_program())"
    script = f"import sys; sys.path[:] = {sys.path!r}; {script}"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{original}\n"


def test_a_checkpoint_holds_variables(tmp_path):
    body = "t = 0\nfor k in range(3):\n t += A[k, k].sum()\nreturn t"
    results = [define_program(body)(A, tile=2, checkpoint=tmp_path) for _ in range(2)]
    assert results == [define_program(body).sequential(A, tile=2)] * 2
