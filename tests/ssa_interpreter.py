"""Evaluates the SSA form, as text or as IR, where a version's value is the call that wrote it."""

import re
from types import SimpleNamespace

from lambdapack.ir.arithmetic import TOTAL_FUNCTIONS

INITIAL = (-1, None)  # A version is its call's sequence number, and that call.
STATEMENT = re.compile(r"( *)((\w+).*?) = \w+\((.*)\)$")


class Versions(dict):
    """The versions of one SSA name. Reading a missing one or redefining one is an error."""

    def __getitem__(self, index):
        if (indices := _expand_slice(index)) is not None:
            return [self[i] for i in indices]
        return super().__getitem__(index)

    def __setitem__(self, index, version):
        indices = _expand_slice(index)
        for i in [index] if indices is None else indices:
            assert i not in self
            super().__setitem__(i, version)


class InitialMatrix(Versions):
    def __missing__(self, index):
        return INITIAL


def _expand_slice(index):
    index = index if isinstance(index, tuple) else (index,)
    for axis, entry in enumerate(index):
        if isinstance(entry, slice):
            values = range(entry.start, entry.stop, entry.step or 1)
            return [(*index[:axis], v, *index[axis + 1 :]) if index[1:] else v for v in values]
    return None


def _select_last(*groups):
    versions = [version for group in groups for version in group]
    if isinstance(versions[0], list):
        return [max(column) for column in zip(*versions, strict=True)]
    return max(versions)


def _split_arguments(text):
    arguments, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and depth == 0:
            arguments.append("")
        else:
            arguments[-1] += character
    return arguments


def _translate_argument(text):
    """Turn each argument of a φ into a list of the versions that exist."""
    if not (match := re.fullmatch(r"(.*?)φ\((.*?)\)((?: for t in range\(.*\)\])?)", text)):
        return text
    clauses = (
        re.sub(r"^\s*\w+(\[.*?\])?", r"\g<0> for _ in [0]", x) for x in _split_arguments(match[2])
    )
    return f"{match[1]}select_last({', '.join(f'[{x}]' for x in clauses)}){match[3]}"


def run_ssa_text(text, **grids):
    """Return the parents of each call, which is a statement's number and its loop values."""
    parents = {}

    def record_call(call, *arguments, **keywords):
        values = [*arguments, *keywords.values()]
        versions = [v for x in values for v in (x if isinstance(x, list) else [x])]
        parents[call] = {v[1] for v in versions if isinstance(v, tuple) and v != INITIAL}
        return len(parents), call

    lines, loops = [], {}
    for line in text.splitlines()[1:-1]:
        line = re.sub(r"(?<![\w'])([a-z_]\w*)'", r"\1_writer", line).replace("…", "0")
        depth = len(line) - len(line.lstrip())
        loops = {d: name for d, name in loops.items() if d < depth}
        if line.split()[0] == "for":
            loops[depth] = line.split()[1]
        elif match := STATEMENT.match(line):
            number = re.search(r"_(\d+)(_\d+)?$", match[3])[1]
            call = f"({number}, ({''.join(f'{name}, ' for name in loops.values())}))"
            arguments = ", ".join(map(_translate_argument, _split_arguments(match[4])))
            targets = " =".join(_split_arguments(match[2]))
            line = f"{match[1]}{targets} = record_call({call}, {arguments})"
        lines.append(line)

    namespace = {**TOTAL_FUNCTIONS, "record_call": record_call, "select_last": _select_last}
    for name in re.findall(r"(\w+)\[", text):
        namespace[name] = Versions() if re.search(r"_\d+$", name) else InitialMatrix()
    code = "\n".join(["if True:", *lines])
    namespace["inputs"] = {name: SimpleNamespace(grid=list(grid)) for name, grid in grids.items()}
    exec(re.sub(r"(\w+)\.grid", r"inputs['\1'].grid", code), namespace)
    return parents


def find_ssa_parents(ssa, dependences, call):
    """Return the calls that the φ functions of the IR `ssa` select at `call`."""
    (item,) = (item for item in ssa.statements if item.number == call[-1])
    values = {variable.code: n for variable, n in dependences.get_loop_values(call).items()}

    def evaluate(expr, values):
        return eval(expr.code, dependences.namespace, values)

    def iter_points(loops, values):
        if not loops:
            yield values
            return
        for value in range(*(evaluate(e, values) for e in loops[0].bounds)):
            yield from iter_points(loops[1:], values | {loops[0].variable.code: value})

    def find_writer(version, point):
        number = version.definition.statement
        labels = (loop.variable.label for loop in dependences.program.statements[number].loops)
        indices = {label: evaluate(e, point) for label, e in zip(labels, version.index)}
        writer = dependences.find_call(number, indices)
        assert writer is not None and writer < call
        return writer

    parents = set()
    for phi in item.reads:
        for element in iter_points(list(filter(None, [phi.access.slice_loop])), values):
            writers = [
                find_writer(version, point)
                for version in phi.versions
                for point in iter_points(version.loops, element)
                if all(evaluate(e, point) >= 0 for e in version.conditions)
            ]
            assert writers or phi.may_be_initial
            parents.update(sorted(writers)[-1:])
    return parents
