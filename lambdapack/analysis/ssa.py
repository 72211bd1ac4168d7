"""SSA versions: the kernel call that wrote a page before a given call, and those that read it."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, lru_cache
from types import FunctionType
from typing import Any, NamedTuple

from lambdapack.analysis.domain import normalize_scope
from lambdapack.analysis.environment import Environment
from lambdapack.analysis.template_search import (
    END,
    START,
    Mode,
    SearchCode,
    StatementInstance,
    Template,
    compile_function,
    get_call_pattern,
    make_namespace,
)
from lambdapack.analysis.tile_sizes import substitute_tile_sizes
from lambdapack.ir import Access, Expr, Guard, ProgramIR, Symbol

#: A matrix's number, followed by the indices of a tile or page.
Page = tuple[int, ...]
#: One SSA value: a page and the call that wrote it, or START for its initial contents.
Version = tuple[Page, StatementInstance]


class ProgramTemplates:
    """A program's templates and generated code, which are built lazily and fit any sizes."""

    def __init__(self, program: ProgramIR, solved: bool) -> None:
        self.program, self._solved = program, solved
        numbers = range(len(program.statements))
        self.domains = [Template(program, number, solved=solved) for number in numbers]
        self.get_describer = cache(self._format_describer)
        self.get_accesses = cache(self._make_templates)

    def _make_templates(
        self, writes: bool, matrix: int, length: int, range_axis: int | None = None
    ) -> list[Template]:
        """Return the reads or writes of pages of this `length`, which varies in `lp.pages()`."""
        solved = self._solved or range_axis is not None
        return [
            Template(self.program, number, access.index, access.slice_loop, range_axis, solved)
            for number, statement in enumerate(self.program.statements)
            for access in (statement.targets if writes else statement.reads)
            if access.matrix.number == matrix and len(access.index) + 1 == length
        ]

    def _format_describer(self, number: int) -> str:
        statement = self.program.statements[number]
        variables = normalize_scope(statement.loops).variables
        names = "".join(f"{variable.code}, " for variable in variables)
        values = "".join(f"{value.code}, " for value in variables.values())
        layout = [argument.value for argument in statement.arguments] + list(statement.targets)
        reads, writes = _format_pages(statement.reads), _format_pages(statement.targets)
        return f"""def describe(call):
 {"".join(f"_, {counter.code}, " for counter in variables)}_, = call
 ({names}) = values = ({values})
 return values, {reads}, {writes}, {_format_layout(layout)}"""


get_templates = lru_cache(maxsize=256)(ProgramTemplates)


class TemplateSearch:
    """Queries on a set of templates, for one job's sizes."""

    def __init__(self, templates: Iterable[SearchCode], namespace: dict[str, Any]) -> None:
        self._templates, self._namespace = list(templates), namespace

    def _bind_functions(self, mode: Mode) -> list[Callable]:
        return [f for t in self._templates for f in t.make_searches(mode, self._namespace)]

    _first = cached_property(lambda self: self._bind_functions("first"))
    _last = cached_property(lambda self: self._bind_functions("last"))
    _every = cached_property(lambda self: self._bind_functions("every"))

    def find_first(self, page: Page, after: StatementInstance) -> StatementInstance:
        """Return the first matching call after `after`, or END."""
        best = END
        for search in self._first:
            best = search(page, after, best) or best
        return best

    def find_last(self, page: Page, before: StatementInstance) -> StatementInstance:
        """Return the last matching call before `before`, or START."""
        best = START
        for search in self._last:
            best = search(page, best, before) or best
        return best

    def find_all(
        self, page: Page, after: StatementInstance, before: StatementInstance
    ) -> list[StatementInstance]:
        """Return the calls strictly between the two, unordered, once per matching template."""
        found: list[StatementInstance] = []
        for search in self._every:
            found += search(page, after, before)
        return found

    def iter_calls(self, page: Page) -> Iterator[StatementInstance]:
        found = [search(page, START, END) for search in self._every]
        return found[0] if len(found) == 1 else heapq.merge(*found)


class VersionSearch:
    """What each kernel call reads and writes, and the writer and readers of each version."""

    def __init__(
        self,
        namespace: dict[str, Any],
        get_describer: Callable[[int], str],
        get_accesses: Callable[..., Iterable[SearchCode]],
    ) -> None:
        self.namespace = namespace
        self._get_describer = cache(
            lambda number: FunctionType(compile_function(get_describer(number)), namespace)
        )
        self.get_searches = cache(lambda *key: TemplateSearch(get_accesses(*key), namespace))

    def describe_call(
        self, call: StatementInstance
    ) -> tuple[tuple[int, ...], list[Page], list[Page], tuple]:
        """Return a call's loop values, the pages it reads, those it writes, and its layout.

        The layout has an entry for each argument and then each target: a scalar's value, a tile
        slice's length, or None for one page.
        """
        return self._get_describer(call[-1])(call)

    def find_last_write(self, page: Page, before: StatementInstance) -> StatementInstance:
        return self.get_searches(True, page[0], len(page)).find_last(page, before)

    def find_next_write(self, page: Page, after: StatementInstance) -> StatementInstance:
        return self.get_searches(True, page[0], len(page)).find_first(page, after)

    def find_next_read(self, page: Page, after: StatementInstance) -> StatementInstance:
        return self.get_searches(False, page[0], len(page)).find_first(page, after)

    def find_readers(
        self, page: Page, writer: StatementInstance, next_write: StatementInstance | None = None
    ) -> list[StatementInstance]:
        """Return the calls that read a version, once for each argument that names it."""
        # The call that overwrites a page reads it first.
        end = (*(next_write or self.find_next_write(page, writer)), 0)
        return self.get_searches(False, page[0], len(page)).find_all(page, writer, end)


class DependenceCode(NamedTuple):
    """The generated code of a `VersionSearch`, which a worker can run without the program."""

    describers: list[str]
    #: By whether they write, their matrix's number and the length of their pages.
    accesses: dict[tuple[bool, int, int], list[SearchCode]]

    def bind_sizes(self, environment: Environment) -> VersionSearch:
        return VersionSearch(
            make_namespace(environment),
            self.describers.__getitem__,
            lambda *key: self.accesses.get(key, ()),
        )


class Dependences(VersionSearch):
    """A program's task graph at given sizes. Nothing is stored for any call.

    With `solved=False`, searches enumerate all calls, which is faster for a job of few calls.
    """

    def __init__(self, program: ProgramIR, environment: Environment, solved: bool = True) -> None:
        self.program, self.environment, self.solved = program, environment, solved
        sized = substitute_tile_sizes(program, environment)
        namespace = make_namespace(environment)
        self.templates = templates = get_templates(sized, solved)
        super().__init__(namespace, templates.get_describer, self._list_reachable_templates)
        # By statement number:
        self._get_domain = cache(lambda n: TemplateSearch([templates.domains[n]], namespace))
        self._ever_runs = cache(lambda n: self.find_first_call(n) is not END)

    def _list_reachable_templates(
        self, writes: bool, matrix: int, length: int, range_axis: int | None = None
    ) -> list[Template]:
        templates = self.templates.get_accesses(writes, matrix, length, range_axis)
        return [t for t in templates if self.solved or self._ever_runs(t.number)]

    def export_code(self) -> DependenceCode:
        statements = self.program.statements
        keys = {
            (writes, access.matrix.number, len(access.index) + 1)
            for statement in statements
            for writes in (False, True)
            for access in (statement.targets if writes else statement.reads)
        }
        return DependenceCode(
            list(map(self.templates.get_describer, range(len(statements)))),
            {key: [t.export_code() for t in self._list_reachable_templates(*key)] for key in keys},
        )

    def iter_calls(self, statement: int | None = None) -> Iterator[StatementInstance]:
        """Yield every call, of the program or of one statement, in sequential order."""
        if statement is None:
            return heapq.merge(*map(self.iter_calls, range(len(self.program.statements))))
        return self._get_domain(statement).iter_calls(())

    def find_first_call(self, statement: int) -> StatementInstance:
        """Return the first call of `statement`, or END if it never runs."""
        return next(self.iter_calls(statement), END)

    def find_last_call(self, statement: int) -> StatementInstance:
        """Return the last call of `statement`, or START if it never runs."""
        return self._get_domain(statement).find_last((), END)

    def get_loop_values(self, call: StatementInstance) -> dict[Symbol, int]:
        """Return each loop variable's value. Unlike `describe_call`, it lists no tile slice."""
        variables = normalize_scope(self.program.statements[call[-1]].loops).variables
        counters = self.environment | {v.code: counter for v, counter in zip(variables, call[1::2])}
        return {variable: value.evaluate(counters) for variable, value in variables.items()}

    def get_indices(self, call: StatementInstance) -> dict[str, int]:
        return {variable.label: value for variable, value in self.get_loop_values(call).items()}

    def get_page(self, access: Access) -> Page:
        """Return the page of an access that is outside all loops."""
        return evaluate_page(access, self.environment)

    def find_call(self, number: int, values: dict[str, int]) -> StatementInstance | None:
        """Return the call of statement `number` at these loop values, or None if it never runs."""
        environment, call = dict(self.environment), []
        loops = iter(get_call_pattern(self.program, number)[::2])
        for level in self.program.statements[number].scope:
            if isinstance(level, Guard):
                if not level.condition.evaluate(environment):
                    return None
                continue
            indices = level.evaluate_range(environment)
            start, step = indices.start, indices.step
            value = environment[level.variable.code] = values[level.variable.label]
            if value not in indices:
                return None
            is_unit_step = level.step.constant in (1, -1)
            call += [int(next(loops)), value * step if is_unit_step else (value - start) // step]
        return (*call, number)


def evaluate_page(access: Access, values: Environment) -> Page:
    return (access.matrix.number, *(e.evaluate(values) for e in access.index))


def format_page(access: Access) -> str:
    return f"({access.matrix.number}, {''.join(f'{e.code}, ' for e in access.index)})"


def _format_pages(accesses: Iterable[Access]) -> str:
    items = (
        f"*[{format_page(a)} {a.slice_loop.header}]" if a.slice_loop else format_page(a)
        for a in accesses
    )
    return f"[{', '.join(items)}]"


def _format_layout(items: Iterable[Access | Expr]) -> str:
    def format_entry(item: Access | Expr) -> str:
        if isinstance(item, Expr):
            return item.code
        loop = item.slice_loop
        return f"trips({loop.start.code}, {loop.stop.code}, {loop.step.code})" if loop else "None"

    return f"({''.join(f'{format_entry(item)}, ' for item in items)})"
