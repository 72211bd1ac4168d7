"""Finds a job's partitions and the kernel calls of each, by template matching as for pages."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from lambdapack.analysis import END, START, Dependences, StatementInstance
from lambdapack.analysis.domain import normalize_scope
from lambdapack.analysis.ssa import TemplateSearch
from lambdapack.analysis.template_search import SearchCode, Template, compile_function
from lambdapack.ir import Expr, ProgramIR, Symbol
from lambdapack.plan.fused_task import PartitionKey
from lambdapack.plan.tiled_job import TiledJob

#: The parallel slack: the minimum number of partitions, and of planned tasks, for each thread.
MIN_TASKS_PER_THREAD = 6
#: Out-of-core tasks grow this many times longer, since each loads all of its inputs.
OUT_OF_CORE_TASK_FACTOR = 100

_BLOCK_SIZE = Symbol("block", "block", positive=True)


class PartitionCode(NamedTuple):
    """The generated code of a `PartitionSearch`, in blocks of `block_size` along each index."""

    #: By statement number, a function from a kernel call to its partition's key.
    key_functions: list[str]
    #: By a key's tag and length.
    searches: dict[tuple[int, int], list[SearchCode]]
    block_size: int

    @staticmethod
    def generate(dependences: Dependences, block_size: int) -> PartitionCode:
        program = dependences.program
        searches = _create_templates(program, dependences.solved)
        return PartitionCode(_generate_key_functions(program), searches, block_size)

    def export_code(self) -> PartitionCode:
        """Return a copy that can be pickled without the program."""
        searches = {key: [t.export_code() for t in some] for key, some in self.searches.items()}
        return self._replace(searches=searches)


class PartitionSearch:
    def __init__(self, code: PartitionCode, namespace: dict[str, Any]) -> None:
        self.code, namespace = code, {**namespace, _BLOCK_SIZE.code: code.block_size}
        self.key_functions: list[Callable[[StatementInstance], PartitionKey]] = [
            FunctionType(compile_function(source), namespace) for source in code.key_functions
        ]
        self._searches = {key: TemplateSearch(t, namespace) for key, t in code.searches.items()}

    def get_key(self, call: StatementInstance) -> PartitionKey:
        return self.key_functions[call[-1]](call)

    def iter_calls(
        self, key: PartitionKey, first: StatementInstance = START
    ) -> Iterator[StatementInstance]:
        calls = self._searches[key[0], len(key)].iter_calls(key)
        return calls if first is START else itertools.dropwhile(first.__gt__, calls)

    def find_deadline(self, key: PartitionKey, pending: StatementInstance) -> StatementInstance:
        """Return the partition's last kernel call in the loop nest of `pending`."""
        return self._searches[key[0], len(key)].find_last(key, (pending[0], *END))


class BlockPartitions(PartitionSearch):
    """Base partitions, merged in blocks of `block_size` along each index."""

    def __init__(
        self, dependences: Dependences, base_keys: Iterable[PartitionKey], block_size: int
    ) -> None:
        super().__init__(PartitionCode.generate(dependences, block_size), dependences.namespace)
        self.keys = sorted(_merge_keys(base_keys, block_size))


class SinglePartition:
    def __init__(self, dependences: Dependences) -> None:
        self.keys: list[PartitionKey] = [(0,)]
        self._dependences = dependences

    def iter_calls(self, key: PartitionKey) -> Iterator[StatementInstance]:
        return self._dependences.iter_calls()

    def find_deadline(self, key: PartitionKey, pending: StatementInstance) -> StatementInstance:
        return END


def get_call_priority(
    call: StatementInstance, deadline: StatementInstance, lookahead: int | None
) -> tuple:
    """The lowest goes first. No call is delayed by more than `lookahead` iterations."""
    if lookahead is None:
        return deadline
    if len(call) == 1 or deadline is END:
        return call[0], 0, deadline
    return call[0], min(deadline[1], call[1] + lookahead), deadline


def create_partitions(tiled: TiledJob, task_bytes: float) -> BlockPartitions | SinglePartition:
    tiled.validate_program()
    dependences = tiled.dependences
    if tiled.is_one_task:
        return SinglePartition(dependences)
    base_keys: set[PartitionKey] = set()
    for template, code in zip(dependences.templates.domains, _generate_key_code(tiled.program)):
        for search in template.make_searches("every", dependences.namespace, code):
            base_keys.update(search((), START, END))
    block_size = tiled.program.block or _choose_block_size(tiled, base_keys, task_bytes)
    return BlockPartitions(dependences, base_keys, block_size)


def _choose_block_size(tiled: TiledJob, base_keys: set[PartitionKey], task_bytes: float) -> int:
    """Grow blocks until tasks are long enough, too large for `task_bytes`, or too few."""
    # Out of core, a larger block loads fewer tiles, as long as it fits with a row and a column.
    factor = OUT_OF_CORE_TASK_FACTOR if task_bytes < math.inf else 1
    tile_bytes = max((sample.written_bytes for sample in tiled.samples), default=0)
    size, count = 1, len(base_keys)
    while size < len(base_keys) and tiled.work < count * tiled.machine.task_seconds * factor:
        next_size = size + 1 + size // 4
        if next_size * (next_size + 2) * tile_bytes + tiled.call_bytes > task_bytes:
            break
        count = len(_merge_keys(base_keys, next_size))
        if count < MIN_TASKS_PER_THREAD * tiled.machine.total_thread_count:
            break
        size = next_size
    return size


def _merge_keys(base_keys: Iterable[PartitionKey], block_size: int) -> set[PartitionKey]:
    return {(tag, *[i // block_size for i in index]) for tag, *index in base_keys}


def get_key_template(program: ProgramIR, number: int) -> tuple[Expr, ...]:
    """Return a statement's partition key in terms of its loop variables."""
    statement = program.statements[number]
    return statement.partition_key or (
        Expr.from_value(-1 - number),
        *(Expr.from_value(x.variable) for x in statement.loops),
    )


@functools.lru_cache(maxsize=256)
def _generate_key_code(program: ProgramIR) -> list[str]:
    """Return each statement's partition key as Python code in terms of its loop counters."""
    return [
        f"({''.join(f'{e.substitute(variables).code}, ' for e in get_key_template(program, i))})"
        for i, statement in enumerate(program.statements)
        for variables in [normalize_scope(statement.loops).variables]
    ]


@functools.lru_cache(maxsize=256)
def _generate_key_functions(program: ProgramIR) -> list[str]:
    functions = []
    for number, statement in enumerate(program.statements):
        variables = normalize_scope(statement.loops).variables
        counters = "".join(f"_, {counter.code}, " for counter in variables)
        tag, *index = (e.substitute(variables).code for e in get_key_template(program, number))
        key = "".join(f"({entry}) // {_BLOCK_SIZE.code}, " for entry in index)
        functions.append(f"def get_key(call):\n {counters}_, = call\n return {tag}, {key}")
    return functions


@functools.lru_cache(maxsize=256)
def _create_templates(program: ProgramIR, solved: bool) -> dict[tuple[int, int], list[SearchCode]]:
    table: dict[tuple[int, int], list[SearchCode]] = {}
    for number in range(len(program.statements)):
        tag, *index = get_key_template(program, number)
        block_index = tuple(e // Expr.from_value(_BLOCK_SIZE) for e in index)
        template = Template(program, number, block_index, solved=solved)
        table.setdefault((tag.offset, len(index) + 1), []).append(template)
    return table
