"""Names that refer to different matrices in different iterations or branches.

Such a name is compiled as a placeholder matrix, which stands for one of several matrices depending
on the loop variables. At the end, each statement on a placeholder becomes one statement for each
case. So swapping two matrices copies no tile, and two names for one matrix stay the same matrix.
"""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from lambdapack.frontend.values import Range
from lambdapack.ir import Access, Expr, Guard, Loop, Matrix, Requirement, Span, Statement
from lambdapack.ir.expr import NOT, ZERO, apply_operation, make_conjunction

#: An expression with the value that it must have, or with its truth value.
Test = tuple[Expr, int | bool]


@dataclass(frozen=True)
class Case:
    """A matrix with its leading indices, and the tests under which a placeholder stands for it."""

    tests: tuple[Test, ...]
    matrix: Matrix
    leading: tuple[Expr, ...]

    def substitute(self, values: Mapping) -> Case:
        tests = tuple((expr.substitute(values), value) for expr, value in self.tests)
        return Case(tests, self.matrix, tuple(e.substitute(values) for e in self.leading))


def is_placeholder(matrix: Matrix) -> bool:
    return matrix.number < 0


class MatrixAliases:
    def __init__(self) -> None:
        #: In terms of the placeholder's leading indices. A loop's are added when the loop ends.
        self._cases: dict[Matrix, list[Case]] = {}
        self._numbers = itertools.count(-1, -1)
        #: Where the program reads the axes or the type of a placeholder.
        self._queries: dict[tuple[Matrix, str], Span] = {}

    def create_placeholder(self, like: Matrix, leading: tuple[Expr, ...]) -> Matrix:
        return replace(like, number=next(self._numbers), leading=leading)

    def select_matrix(
        self, condition: Expr, then: Matrix, otherwise: Matrix, leading: tuple[Expr, ...]
    ) -> Matrix:
        placeholder = self.create_placeholder(then, leading)
        self._cases[placeholder] = [
            Case(((condition, truth),), matrix, matrix.leading)
            for truth, matrix in ((True, then), (False, otherwise))
        ]
        return placeholder

    def record_query(self, matrix: Matrix, attribute: str, span: Span) -> None:
        if is_placeholder(matrix):
            self._queries.setdefault((matrix, attribute), span)

    def close_loop(
        self, loop: Loop, entries: dict[Matrix, Matrix], exits: dict[Matrix, Matrix]
    ) -> dict[Matrix, Matrix]:
        """Define the placeholders for the start of an iteration, and return their final values.

        `entries` has their values before the loop, and `exits` at the end of an iteration. Raises
        `graphlib.CycleError` if an iteration's matrix has no closed form.
        """
        variable, values = loop.variable.expr, Range(*loop.bounds)
        exit_cases = {head: self.list_cases(end, end.leading) for head, end in exits.items()}
        sources = {head: cases[0].matrix for head, cases in exit_cases.items() if len(cases) == 1}
        dependences, finals = {}, {}
        for head, entry in entries.items():
            if cycle := _find_cycle(head, sources):
                phase = values.get_position(variable) % len(cycle)
                self._cases[head] = [
                    Case(((phase, n),), entries[source], entries[source].leading)
                    for n, source in enumerate(cycle)
                ]
            else:
                dependences[head] = [case.matrix for case in exit_cases[head]]
                is_first = apply_operation(ZERO, variable - loop.start)
                previous = {loop.variable: variable - loop.step}
                self._cases[head] = [Case(((is_first, True),), entry, entry.leading)] + [
                    replace(case, tests=((is_first, False), *case.tests))
                    for case in (case.substitute(previous) for case in exit_cases[head])
                ]
            finals[head] = entry
            if len(cycle) != 1:
                outer, end = head.leading[:-1], loop.start + values.count * loop.step
                finals[head] = self.create_placeholder(entry, outer)
                self._cases[finals[head]] = [Case((), head, (*outer, end))]
        graphlib.TopologicalSorter(dependences).prepare()
        return finals

    def list_cases(self, matrix: Matrix, leading: tuple[Expr, ...]) -> list[Case]:
        """Return the matrices that `matrix` may stand for, at these leading indices."""
        if matrix not in self._cases:
            return [Case((), matrix, leading)]
        values = {old.atom: new for old, new in zip(matrix.leading, leading)}
        cases = [
            replace(inner, tests=tests)
            for case in (case.substitute(values) for case in self._cases[matrix])
            for inner in self.list_cases(case.matrix, case.leading)
            if (tests := _simplify_tests(case.tests + inner.tests)) is not None
        ]
        is_constant = len({(case.matrix, case.leading) for case in cases}) == 1
        return [replace(cases[0], tests=())] if is_constant else cases

    def expand_statement(self, statement: Statement) -> Iterator[Statement]:
        """Yield a statement without placeholders for each feasible combination of cases."""
        references = list(dict.fromkeys(map(_get_reference, statement.accesses)))
        combinations: list[tuple[tuple[Test, ...], list[Case]]] = [((), [])]
        for reference in references:
            combinations = [
                (joined, [*chosen, case])
                for tests, chosen in combinations
                for case in self.list_cases(*reference)
                if (joined := _simplify_tests(tests + case.tests)) is not None
            ]
        for tests, cases in combinations:
            chosen = dict(zip(references, cases))
            yield replace(
                statement,
                arguments=tuple(
                    replace(a, value=_resolve_access(a.value, chosen))
                    if isinstance(a.value, Access)
                    else a
                    for a in statement.arguments
                ),
                targets=tuple(_resolve_access(target, chosen) for target in statement.targets),
                scope=(*statement.scope, *(Guard(to_condition(t), statement.span) for t in tests)),
            )

    def list_requirements(self) -> Iterator[Requirement]:
        """A placeholder has its first matrix's axes and type. Those that are read must not vary."""
        for (placeholder, attribute), span in self._queries.items():
            for matrix in dict.fromkeys(
                case.matrix for case in self.list_cases(placeholder, placeholder.leading)
            ):
                message = f"equal {attribute} of {placeholder.name} and {matrix.name}, "
                message += "since one name refers to both"
                pairs = tuple(p for p in zip(placeholder.axes, matrix.axes) if p[0] != p[1])
                if attribute == "types" and matrix.dtype != placeholder.dtype:
                    condition = apply_operation("({} == {})", placeholder.dtype, matrix.dtype)
                    yield Requirement(condition, (), message, span)
                elif attribute == "tilings" and pairs:
                    differences = (
                        x.expr - y.expr
                        for a, b in pairs
                        for x, y in ((a.size, b.size), (a.tile, b.tile))
                    )
                    condition = make_conjunction(apply_operation(ZERO, d) for d in differences)
                    yield Requirement(condition, pairs, message, span)


def to_condition(test: Test) -> Expr:
    expr, value = test
    if isinstance(value, bool):
        return expr if value else apply_operation(NOT, expr)
    return apply_operation(ZERO, expr - value)


def _simplify_tests(tests: Iterable[Test]) -> tuple[Test, ...] | None:
    """Remove repeated and constant tests. Return None if the tests contradict each other."""
    known: dict[tuple[Expr, type], int | bool] = {}
    for expr, value in tests:
        if expr.constant is not None:
            if not to_condition((expr, value)).constant:
                return None
        elif known.setdefault((expr, type(value)), value) != value:
            return None
    return tuple((expr, value) for (expr, _), value in known.items())


def _find_cycle(head: Matrix, sources: dict[Matrix, Matrix]) -> list[Matrix]:
    """Return the placeholders whose matrices `head` takes in turn, if they form a cycle."""
    cycle = [head]
    while (source := sources.get(cycle[-1])) and source not in cycle:
        cycle.append(source)
    return cycle if source == head else []


def _get_reference(access: Access) -> tuple[Matrix, tuple[Expr, ...]]:
    return access.matrix, access.index[: len(access.matrix.leading)]


def _resolve_access(access: Access, chosen: dict[tuple[Matrix, tuple[Expr, ...]], Case]) -> Access:
    case, own_index = chosen[_get_reference(access)], access.index[len(access.matrix.leading) :]
    return replace(access, matrix=case.matrix, index=(*case.leading, *own_index))
