"""Seeded random programs in NumPy syntax, with local names, aliasing and rebound matrices."""

import itertools
import math
import random

import numpy as np
import scipy.linalg
from random_programs import load

import lambdapack as lp

GRID, TILE = 3, 2


@lp.program
def shift_tiles(X, offset):
    Y = lp.zeros_like(X)
    for i, j in np.ndindex(X.grid):
        Y[i, j] = np.cos(X[j, i] + offset)
    return Y


@lp.program
def increment_both(X, value):
    value += X[0, 0]
    X[0, 0] = np.sin(value)
    return value


def reverse_rows(tile):
    return tile[::-1]


NAMES = {
    "MASK": np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0]], bool),
    "NEIGHBORS": [[2, 1], [], [0]],
    "PAIRS": [(0, 1), (2, 0), (2, 2)],
    "SHUFFLED_PAIRS": np.array([(2, 1), (0, 0), (2, 1)]),
    "WEIGHTS": np.array([[2.0, 0.5], [0.25, 3.0]]),
    "itertools": itertools,
    "math": math,
    "sl": scipy.linalg,
    **{f.__name__: f for f in (shift_tiles, increment_both, reverse_rows, lp.kernels.gemm)},
}


class _SourceGenerator:
    """`t`, `u` and `v` always hold a tile, and `x` and `y` a number."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def choose(self, *choices):
        """Return one of `choices`, after calling it if it is a function."""
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def make_index(self, names):
        a, b = self.random.choices([*names, *names, "0", "1", "2"], k=2)
        forms = f"n - 1 - {a}", f"abs({a} - {b})", f"({a} + s) % n", f"(2, 0, 1)[{a}]"
        return self.choose(a, a, a, a, a, a, a, *forms, f"math.isqrt(2 * {a})")

    def make_condition(self, names):
        a, b = self.make_index(names), self.make_index(names)
        return self.choose(
            f"{a} < {b}", f"{a} != {b}", f"MASK[{a}, {b}]", f"({a}, {b}) in PAIRS", f"{a} in (0, 2)"
        )

    def make_tile(self, names):
        return f"{self.choose(*'AAB')}[{self.make_index(names)}, {self.make_index(names)}]"

    def make_operand(self, names):
        return self.choose(lambda: self.make_tile(names), lambda: self.choose(*"tuv"))

    def make_product(self, names):
        a, b = (self.make_operand(names) + self.choose("", "", ".T", ".conj().T") for _ in "ab")
        return f"{self.choose('0.1 * ', '-0.2 * ', '0.1 * x * ', 'math.sqrt(0.01) * ')}{a} @ {b}"

    def make_expression(self, names):
        a, b, index = self.make_operand(names), self.make_operand(names), self.make_index(names)
        definite = f"{a} @ {a}.T + np.eye(2)"
        return self.choose(
            a,
            a,
            f"{a}.T",
            f"reverse_rows({a})",
            f"{a}.copy()",
            f"np.cos({a} + x * {b}[::-1] + {index})",
            f"0.5 * {a} - np.tanh(WEIGHTS * {b})",
            f"function({a}) / 2",
            f"np.tanh(gemm({a}, {b}.T, WEIGHTS))",
            f"np.linalg.cholesky({definite})",
            f"sl.solve_triangular(WEIGHTS, {a}.T).T",
            f"({a} if {b}.sum() > 0.123 else -{b})",
            lambda: f"({a} if {self.make_condition(names)} else {b} / 2)",
            lambda: self.make_product(names),
            lambda: f"{a} - {self.make_product(names)}",
            lambda: f"sum(({self.make_product([*names, 'm'])} for m in range({index})), {a})",
            lambda: f"np.mean([{self.make_tile([*names, 'm'])} for m in range(n)], axis=0)",
        )

    def make_statement(self, names):
        tile, other = self.make_tile(names), self.make_tile(names)
        (a, b), (x, y) = self.random.sample("tuv", 2), self.random.sample("xy", 2)
        value, product = self.make_expression(names), self.make_product(names)
        return self.choose(
            *[f"{tile} = {value}", f"{a} = {value}"] * 3,
            f"{tile} += {value} / 4",
            f"{tile} -= {product}",
            f"{a} += {product}",
            f"{a} *= 0.5",
            f"{a}[0, 1] = {y}",
            f"{a} = {b}",
            f"{a}, {b} = {b}, {value}",
            f"{tile}, {other} = {other}.T, {tile}",
            f"{tile}, {a} = np.linalg.qr(WEIGHTS + np.tanh({value}) / 4)",
            f"{x} = np.cos({x} + np.trace({value}))",
            f"{x} += np.sin({a}.sum()) / 4",
            f"{x} = {self.make_index(names)} / 2",
            f"{a} = increment_both(A, {self.choose(a, other)})",
        )

    def make_loop(self, names, depth):
        i, j, start = f"i{depth}", f"j{depth}", self.make_index(names)
        return self.choose(
            *[(f"{i} in range(n)", [i]), (f"{i} in range({start}, n)", [i])] * 2,
            (f"{i} in reversed(range({start}, n, {self.choose(1, 2, 's')}))", [i]),
            (f"{i}, {j} in enumerate(reversed(range({start}, n)))", [i, j]),
            (f"{i}, {j} in itertools.product(range({start}), range(1, n))", [i, j]),
            (f"{i}, {j} in zip(range(n), range(n - 1, {start}, -1))", [i, j]),
            (f"{i}, {j} in {self.choose('PAIRS', 'SHUFFLED_PAIRS')}", [i, j]),
            (f"{i} in NEIGHBORS[{start}]", [i]),
            (f"{i} in (2, {start})", [i]),
        )

    def make_block(self, names, depth):
        lines = []
        for _ in range(self.choose(1, 2, 2, 3) + (depth == 0)):
            kind = self.random.random()
            if kind < (0.6, 0.25, 0, 0)[depth]:
                header, variables = self.make_loop(names, depth)
                lines += [f"for {header}:", *self.make_block([*names, *variables], depth + 1)]
            elif kind > 0.85 and depth < 3:
                lines += [f"if {self.make_condition(names)}:", *self.make_block(names, depth + 1)]
                lines += ["    continue"] * (bool(names) and self.random.random() < 0.3)
                lines += self.choose([], lambda: ["else:", *self.make_block(names, depth + 1)])
            else:
                lines.append(self.make_statement(names))
        if depth < 2 and self.random.random() < 0.25:
            rebinding = self.choose("A, B = B, A", "A, B = B, A", "B = A", "A = shift_tiles(B, x)")
            lines.insert(self.choose(0, len(lines)), rebinding)
        return [f"    {line}" for line in lines]


def create_random_source(seed):
    """Return a program of a square `A`, a stride `s` and an elementwise `function`."""
    head = ["@lp.program", "def subject(A, s, function):", "    n, B = A.grid[0], lp.zeros_like(A)"]
    head += ["    t, u, v, x, y = A[0, 0], A[1, 2] / 2, A[2, 1].T, 0.5, A[1, 1].max()"]
    generator = _SourceGenerator(seed)
    body = generator.make_block([], 0)
    return "\n".join([*head, *body, f"    return A, B, x, {generator.choose(*'tuv')}", ""])


def create_random_program(seed):
    return load(create_random_source(seed), **NAMES)
