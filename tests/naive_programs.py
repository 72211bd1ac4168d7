"""Unoptimized programs on `lp.kernels`, both fixed and randomly generated."""

import random
import runpy
from pathlib import Path

from random_programs import load, mix

import lambdapack as lp
from lambdapack.kernels import add, copy, gemm, multiply, syrk, transpose, zero

_BENCHMARK_PROGRAMS = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks" / "naive.py"))
product, cholesky = _BENCHMARK_PROGRAMS["product"], _BENCHMARK_PROGRAMS["cholesky"]


@lp.program
def summed_slices(A: lp.Tiles) -> lp.Tiles:
    """Aᴴ A."""
    m, n = A.grid
    T, P, C = lp.pages(), lp.pages(), lp.zeros(A.cols, A.cols)
    for k in range(m):
        for i in range(n):
            T[i, k] = transpose(A[k, i], conjugate=True)
    for i in range(n):
        for j in range(n):
            for k in range(m):
                P[i, j, k] = multiply(T[i, k], A[k, j])
            C[i, j] = add(P[i, j, 0:m])
    return C


KERNELS = {k.name: k for k in (add, copy, gemm, mix, multiply, syrk, transpose, zero)}


def make_random_source(seed):
    """Generate patterns that steps match, some made illegal by a changed index or range."""
    rng = random.Random(seed)

    def pick(*choices):
        return rng.choice(choices)

    def pick_biased(usual, *others):
        return usual if rng.random() < 0.85 else rng.choice(others)

    def nest_loops(names, *body):
        lines = []
        for depth, name in enumerate(names):
            outer = names[depth - 1] if depth else "1"
            limits = pick_biased(
                "n", f"{outer}, n", f"min({outer}, n)", "n - 1, -1, -1", "0, n, 2", "n"
            )
            lines.append("    " * depth + f"for {name} in range({limits}):")
        return lines + ["    " * len(names) + line for line in body]

    def make_access(matrices, a, b):
        index = pick_biased(f"{a}, {b}", f"{b}, {a}", f"{a}, 0", f"n - 1 - {a}, {b}")
        return f"{pick(*matrices)}[{index}]"

    def make_factors():
        flags = pick("", "", ', trans_a="T"', ', trans_b="C"', ', trans_b="T"', ", alpha=-0.5")
        a = make_access(pick_biased("AT", "C"), *("ki" if "trans_a" in flags else "ik"))
        b = make_access(pick_biased("AABT", "U"), *("jk" if "trans_b" in flags else "kj"))
        return f"{a}, {b}{flags}"

    def make_copy():
        call = pick("copy({})", "transpose({})", "transpose({}, conjugate=True)")
        return f"{make_access('TTTU', 'i', 'j')} = " + call.format(
            make_access(pick_biased("ABT", "C"), *pick("ij", "ji"))
        )

    def make_opaque_write():
        return f"{make_access('ABTUC', 'i', 'j')} = mix({make_access('ABTUC', 'i', 'j')}, salt=1)"

    def include_rarely(line):
        return [line] if rng.random() < 0.2 else []

    def make_phase(number):
        order, page, operands = pick("ijk", "ijk", "kij", "ikj"), f"P{number}", make_factors()
        full = ["for i in range(n):", "    for j in range(n):", "        for k in range(n):"]
        products = [*full, f"            {page}[i, j, k] = multiply({operands})"]
        total = pick_biased("C[i, j]", "A[i, j]", "U[j, i]")
        extra = pick_biased("", ", U[i, j]", ", B[i, j]")
        update = f"{total} = gemm({total}, {operands})"
        return pick(
            nest_loops("ij", make_copy(), *include_rarely(make_opaque_write())),
            nest_loops(
                "ij", f"{make_access('CCU', 'i', 'j')} = zero({make_access('CCA', 'i', 'j')})"
            ),
            nest_loops("ij", make_opaque_write()),
            nest_loops(order, update, *include_rarely(make_opaque_write())),
            nest_loops(
                order, "if k == 0:", f"    {total} = multiply({operands})", "else:", f"    {update}"
            ),
            nest_loops(order, f"C[i, j] = syrk(C[i, j], {make_access('AT', 'i', 'k')})"),
            nest_loops(order, make_copy(), *include_rarely(make_opaque_write()), update),
            nest_loops(
                order,
                f"U[i, j] = multiply({operands})",
                *include_rarely(make_opaque_write()),
                f"C[i, j] = add(C[i, j], {make_access('U', 'i', 'j')}{extra})",
            ),
            products
            + nest_loops(
                order,
                f"{total} = add({page}[i, j, k], {total})",
                *include_rarely(make_opaque_write()),
            ),
            products
            + nest_loops(
                "ij", f"{total} = add({pick('', f'{total}, ', 'B[i, j], ')}{page}[i, j, 0:n])"
            ),
        )

    lines = ["assert A.rows == A.cols == B.rows == B.cols", "n = A.grid[0]"]
    lines += [f"{name} = lp.zeros_like(A)" for name in "TUC"]
    lines += [f"P{number} = lp.pages()" for number in range(3)]
    lines += nest_loops("ij", make_copy()) + [
        line for n in range(pick(1, 2, 3)) for line in make_phase(n)
    ]
    lines.append(f"return {pick_biased('C, A', 'C, U', 'C, T')}")
    head = "@lp.program\ndef subject(A: lp.Tiles, B: lp.Tiles):\n"
    return head + "".join(f"    {line}\n" for line in lines)


def make_random_program(seed):
    return load(make_random_source(seed), **KERNELS)
