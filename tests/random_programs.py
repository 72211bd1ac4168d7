"""Seeded random programs, and their dependences when run as ordinary Python."""

import itertools
import linecache
import random
import sys
import textwrap

import numpy as np

import lambdapack as lp

GRID = 5
_cell_numbers = itertools.count()


def load(source, name="subject", **names):
    """Define a program from text, as a notebook cell does."""
    source, file = textwrap.dedent(source), f"<cell {next(_cell_numbers)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    namespace = {"lp": lp, "np": np, **names}
    exec(compile(source, file, "exec"), namespace)
    return namespace[name]


def _combine_tiles(tiles, salt):
    """Return a bounded value that depends on every argument and on their order."""
    flat = [t for item in tiles for t in (item if isinstance(item, list) else [item])]
    return np.cos(salt + sum((n + 1) * tile for n, tile in enumerate(flat)))


@lp.kernel
def mix(*tiles, salt):
    return _combine_tiles(tiles, salt)


@lp.kernel(overwrites="first")
def update(first, *tiles, salt):
    first += 1
    first[...] = _combine_tiles([first, *tiles], salt)
    return first


@lp.kernel
def alias(first, *tiles, salt):
    return first


@lp.kernel(overwrites="first")
def pair(first, *tiles, salt):
    first[...] = _combine_tiles([first, *tiles], salt)
    return first, first[::-1]


@lp.kernel(overwrites="tile_slice")
def sweep(tile_slice, *tiles, salt):
    for tile in tile_slice:
        tile[...] = _combine_tiles([tile, *tiles], salt)
    return tile_slice


KERNELS = {k.name: k for k in (mix, update, alias, pair, sweep)}


class _SourceGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.statements = [], 0

    def choose(self, *choices):
        return self.random.choice(choices)

    def make_integer(self, names):
        a, b = self.random.choices([*names, *names, "n", "s", "0", "1", "2"], k=2)
        simple = [a, a, a, a, f"{a} + 1", f"{a} - 1", f"{a} + {b}", f"{a} - {b}", f"n - 1 - {a}"]
        nonaffine = [f"2 * {a}", f"{a} // 2", f"{a} * {b}", f"2 ** max({a}, 0)", f"({a} + {b}) % 3"]
        nonaffine += [f"min({a}, {b})", f"max({a}, {b} - 1)", f"{a} // s", f"lp.ceil_log({a}, 2)"]
        nonaffine += [f"3 * {a} - 2 * {b}", f"({a} if {b} > 1 else 2)", f"-{a} // -2"]
        return self.random.choice(simple if self.random.random() < 0.7 else nonaffine)

    def make_condition(self, names):
        a, b = self.make_integer(names), self.make_integer(names)
        plain = f"{a} {self.choose('<', '<=', '==', '!=', '>', '>=')} {b}"
        if self.random.random() < 0.7:
            return plain
        other = self.make_condition(names)
        return self.choose(
            f"{plain} and {other}", f"({plain} or {other})", f"not {plain}", f"({a}) % 2"
        )

    def write_block(self, names, indent, depth):
        for _ in range(self.choose(1, 1, 2, 2, 3)):
            kind = self.random.random()
            if kind < (0.85, 0.55, 0.35, 0)[depth]:
                name, bound = "ijk"[depth], self.make_integer(names)
                limits = self.choose(
                    "n",
                    "n",
                    f"{bound}, n",
                    f"min({bound}, 7)",
                    f"{bound}, n, {self.choose(2, 3, 's')}",
                    f"n - 1, {bound}, {self.choose(-1, -1, -2, '-s')}",
                    f"0, n, 2 ** min(max({bound}, 0), 3)",
                )
                self.lines.append(f"{indent}for {name} in range({limits}):")
                self.write_block([*names, name], indent + "    ", depth + 1)
            elif kind > 0.8 and len(indent) < 20:
                for keyword in ["if", "elif", "else"][: self.choose(1, 1, 2, 3)]:
                    test = "" if keyword == "else" else " " + self.make_condition(names)
                    self.lines.append(f"{indent}{keyword}{test}:")
                    if kind > 0.95:
                        self.write_block(names, indent + "    ", depth)
                    else:
                        self.write_call(names, indent + "    ")
            else:
                self.write_call(names, indent)

    def write_call(self, names, indent):
        guards = []

        def make_index():
            value = self.make_integer(names)
            guards.append(f"0 <= {value} < n")
            return value

        def make_tile():
            return f"{self.choose('A', 'A', 'B')}[{make_index()}, {make_index()}]"

        def make_slice():
            span = self.choose(
                f"{make_index()}:n", f"0:{make_index()} + 1", "::2", f"{make_index()}:-1:-1"
            )
            return f"A[{self.choose(f'{span}, {make_index()}', f'{make_index()}, {span}')}]"

        kernel = self.choose("mix", "update", "update", "update", "alias", "pair", "sweep")
        first = make_slice() if kernel == "sweep" else make_tile()
        target = first if kernel == "sweep" or self.random.random() < 0.6 else make_tile()
        target += f", {make_tile()}" if kernel == "pair" else ""
        others = [
            self.choose(make_tile, make_tile, make_tile, make_slice)()
            for _ in range(self.choose(0, 1, 1, 2))
        ]
        arguments = ", ".join([first, *others, f"salt={self.statements}"])
        self.lines.append(f"{indent}if {' and '.join(dict.fromkeys(guards))}:")
        self.lines.append(f"{indent}    {target} = {kernel}({arguments})")
        self.statements += 1


def random_source(seed):
    """Return a program of a square `A` and a stride `s`. `salt` is the statement number."""
    writer = _SourceGenerator(seed)
    writer.write_block([], "    ", 0)
    head = ["@lp.program", "def subject(A: lp.Tiles, s: int):", "    assert A.rows == A.cols"]
    head += ["    n = A.grid[0]", "    B = lp.zeros_like(A)"]
    return "\n".join([*head, *writer.lines, f"    return {writer.choose('A, B', 'A', 'B')}", ""])


def random_program(seed):
    return load(random_source(seed), **KERNELS)


def recorded_parents(source, n, s):
    """Run the undecorated function on recording objects. Return each call's parents."""
    parents = {}

    class Recorder:
        grid, rows, cols = (n, n), None, None

        def __init__(self, like=None):
            self.writers = {}

        def _list_pages(self, key):
            axes = [
                range(k.start or 0, n if k.stop is None else k.stop, k.step or 1)
                if isinstance(k, slice)
                else [k]
                for k in key
            ]
            return itertools.product(*axes)

        def __getitem__(self, key):
            return {self.writers[page] for page in self._list_pages(key) if page in self.writers}

        def __setitem__(self, key, task):
            self.writers.update(dict.fromkeys(self._list_pages(key), task))

    def record(*reads, salt):
        # Loop variables outlive their loops, so the source says which are in scope.
        frame = sys._getframe(1)
        task = (salt, tuple(frame.f_locals[name] for name in scopes[frame.f_lineno]))
        parents[task] = set().union(*reads)
        return task

    scopes, open_loops = {}, []
    for number, line in enumerate(source.splitlines(), 1):
        indent = len(line) - len(line.lstrip())
        open_loops = [(depth, name) for depth, name in open_loops if depth < indent]
        scopes[number] = [name for _, name in open_loops]
        if line.split()[0] == "for":
            open_loops.append((indent, line.split()[1]))

    class Language:
        Tiles, zeros_like, ceil_log = Recorder, Recorder, lp.ceil_log
        program = staticmethod(lambda function: function)

    kernels = dict.fromkeys(KERNELS, record)
    source = source.replace(" = pair(", " = 2 * [pair(")
    source = "\n".join(line + "]" * ("[pair(" in line) for line in source.splitlines())
    load(source, lp=Language, **kernels)(Recorder(), s)
    return parents
