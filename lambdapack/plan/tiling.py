"""Finds tilings of a job's matrices that satisfy its program's assertions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from lambdapack.analysis import Environment, find_unmet_requirement, make_environment
from lambdapack.analysis.axis_relations import group_related_axes
from lambdapack.analysis.environment import evaluate_condition
from lambdapack.errors import TilingError
from lambdapack.frontend import AxisTiling
from lambdapack.ir import Apply, Axis, Expr, Requirement
from lambdapack.ir.expr import AND, split_condition
from lambdapack.plan.job import Job, TileRequest

#: The maximum number of tilings tested against the assertions for each target size.
MAX_TESTED_TILINGS = 2000
#: Tiles that are a multiple of this fill BLAS's register blocks.
TILE_ALIGNMENT = 16
#: Tiles may grow or shrink by this factor to align with an input's chunks.
MAX_ALIGNMENT_RATIO = 1.42
#: From this order, re-tiling a matrix within one process is cheap relative to computing on it.
MIN_CHEAP_RETILING_ORDER = 3000


class _AxisChunks(NamedTuple):
    length: int
    #: Whether a tile may span several whole chunks. It may always lie inside one.
    may_join: bool


class TilingSearch:
    """Axes that are asserted equal form a class, and a tiling is a tile size for each class.

    Classes that the program relates in other ways form a group, which shares one tile size.
    """

    def __init__(self, job: Job) -> None:
        self.job, program = job, job.program
        sizes = {
            axis: size
            for matrix, operand in zip(program.inputs, job.operands)
            for axis, size in zip(matrix.axes, operand.shape)
        }
        representative = {axis: axis for axis in sizes}
        for a, b in (
            pair for requirement in program.requirements for pair in requirement.equal_axes
        ):
            if sizes[a] == sizes[b]:
                representative = {
                    axis: representative[a] if to == representative[b] else to
                    for axis, to in representative.items()
                }
        self._representatives = representative
        self._conditions = [requirement.condition for requirement in program.requirements]
        # The largest matrix comes last, and so decides.
        by_size = sorted(zip(program.inputs, job.operands), key=lambda x: math.prod(x[1].shape))
        written = {target.matrix for s in program.statements for target in s.targets}
        self._chunks: dict[Axis, _AxisChunks] = {}
        for matrix, operand in by_size:
            is_in_process = job.machine.workers <= 1 and operand.kind != "files"
            is_expensive = not is_in_process or min(operand.shape) < MIN_CHEAP_RETILING_ORDER
            # Each reader of an unwritten tile extracts it again, which is free inside one chunk.
            if is_expensive or matrix not in written:
                for axis, length in zip(matrix.axes, operand.chunks):
                    self._chunks[representative[axis]] = _AxisChunks(length, is_expensive)
        self._sizes = {axis: sizes[axis] for axis in representative.values()}
        self._relations = relations = group_related_axes(program)
        self._required_groups = self._group_classes(relations.required)
        self._preferred_groups = self._group_classes(relations.preferred)

    def find_near_size(self, target_size: int | None) -> Environment:
        """Return a tiling with about `target_size`² elements per tile. None means one tile."""
        targets = {axis: self._choose_size(axis, target_size) for axis in self._sizes}
        square = self._equalize_sizes(targets, self._preferred_groups)
        if (
            find_unmet_requirement(self.job.program, first := self._create_environment(square))
            is None
        ):
            return first
        # Assertions take precedence over preferred relations, and then over required ones.
        if self._preferred_groups != self._required_groups:
            choices = {
                axis: [size for size in self._list_nearby_sizes(axis, tile) if size <= 2 * tile]
                for axis, tile in square.items()
            }
            with suppress(TilingError):
                return self._find_tiling(choices, groups=self._preferred_groups)
        targets = self._equalize_sizes(targets, self._required_groups)
        choices = {axis: self._list_nearby_sizes(axis, tile) for axis, tile in targets.items()}
        with suppress(TilingError):
            return self._find_tiling(choices, groups=self._required_groups)
        return self._find_tiling(choices)

    def find_chunk_aligned(self) -> Environment | None:
        """Return a tiling whose first input has its chunks as tiles, if the program allows one."""
        chunks, axes = self.job.operands[0].chunks, self.job.program.inputs[0].axes
        targets = {axis: max(chunks) for axis in self._sizes}
        targets |= {self._representatives[axis]: length for axis, length in zip(axes, chunks)}
        tiles = self._equalize_sizes(targets, self._preferred_groups)
        environment = self._create_environment(tiles)
        is_aligned = tuple(environment[axis.tile.code] for axis in axes) == chunks
        is_valid = is_aligned and find_unmet_requirement(self.job.program, environment) is None
        return environment if is_valid else None

    def find_requested(self, tile: TileRequest) -> Environment:
        """Return the tiling for `tile=`. A pair fixes only the axes of the first matrix."""
        if isinstance(tile, int):
            return self._find_tiling({axis: [tile] for axis in self._sizes})
        lengths = np.ravel(tile).tolist()
        fixed = dict(zip(self._representatives, lengths))
        largest = max(lengths, default=1)
        choices = {axis: self._list_nearby_sizes(axis, largest) for axis in self._sizes}
        given = {self._representatives[axis]: length for axis, length in fixed.items()}
        for group in self._required_groups:
            for axis in group:
                related = [other for other in group if other in given]
                # An axis of the same size is the most likely to need the same tiles.
                related.sort(key=lambda other: self._sizes[other] != self._sizes[axis])
                if related:
                    choices[axis] = self._list_nearby_sizes(axis, given[related[0]])
        choices |= {axis: [length] for axis, length in given.items()}
        return self._find_tiling(choices, fixed)

    def find_unequal_tiles(self, tiles: Sequence[tuple[int, int]]) -> tuple[Axis, Axis] | None:
        """Return two related axes that no single tile size splits as `tiles` does, if any."""
        if self._relations.asserts_tile_ratio:
            return None
        lengths = dict(zip(self._representatives, itertools.chain(*tiles)))
        for group in self._required_groups:
            widest = max(group, key=lengths.__getitem__)
            for axis in group:
                if lengths[axis] < min(lengths[widest], self._sizes[axis]):
                    return widest, axis
        return None

    def _group_classes(self, groups: list[list[Axis]]) -> list[list[Axis]]:
        """Convert groups of axes to groups of class representatives."""
        result: dict[tuple[int, int | None], list[Axis]] = {}
        for number, group in enumerate(groups):
            sizes = {axis: self._sizes[self._representatives[axis]] for axis in group}
            # Axes of different sizes that need equally many tiles cannot share a tile size.
            is_split = any(
                a in sizes and b in sizes and sizes[a] != sizes[b]
                for a, b in self._relations.equal_counts
            )
            for axis in dict.fromkeys(self._representatives[axis] for axis in group):
                result.setdefault((number, sizes[axis] if is_split else None), []).append(axis)
        return list(result.values())

    def _equalize_sizes(self, tiles: dict[Axis, int], groups: list[list[Axis]]) -> dict[Axis, int]:
        """Give each group one of its members' tile sizes. A shorter axis is then a single tile."""
        equalized: dict[Axis, int] = {}
        for group in groups:
            split = [axis for axis in group if tiles[axis] < self._sizes[axis]]
            # Of those that are about as small as any, prefer one that is aligned with the chunks.
            smallest = min((tiles[axis] for axis in split), default=math.inf)
            candidates = [
                tiles[axis] for axis in split if tiles[axis] <= MAX_ALIGNMENT_RATIO * smallest
            ]
            chunks = [self._chunks[axis].length for axis in split if axis in self._chunks]
            tile = min(
                candidates,
                key=lambda size: (sum(bool(c % size and size % c) for c in chunks), size),
                default=max(tiles[axis] for axis in group),
            )
            equalized |= dict.fromkeys(group, tile)
        return equalized

    def _choose_size(self, axis: Axis, target_size: int | None) -> int:
        """Return a size that splits a class evenly, into as few tiles as `target_size` would."""
        size = self._sizes[axis]
        count = max(1, AxisTiling(size, self._scale_to_width(axis, target_size)).count)
        tile = max(1, -(-size // (count * TILE_ALIGNMENT)) * TILE_ALIGNMENT)
        # Rows whose length is a multiple of a large power of two map to the same cache sets.
        if tile % 256 == 0 and self.job.device == "cpu":
            tile += TILE_ALIGNMENT
        return align_to_chunks(tile, size, self._chunks.get(axis))

    def _scale_to_width(self, representative: Axis, target_size: int | None) -> int:
        """Return `target_size`, or more if every matrix along this class is narrow."""
        if target_size is None:
            return self._sizes[representative]
        widths = [
            self._sizes[self._representatives[across]]
            for matrix in self.job.program.matrices
            for along, across in itertools.permutations(matrix.axes, 2)
            if self._representatives[along] == representative
        ]
        return target_size * target_size // max(1, min(target_size, max(widths)))

    def _list_nearby_sizes(self, representative: Axis, tile: int) -> list[int]:
        """Return tile sizes for a class, starting with those nearest to `tile`."""
        size = self._sizes[representative]
        count = max(1, AxisTiling(size, tile).count)
        counts = {*range(1, 65), *range(max(1, count - 16), count + 17), *(2**p for p in range(20))}
        nearest = sorted((c for c in counts if c <= size), key=lambda c: abs(math.log(c / count)))
        # As in `assert A.rows.tile == 100`.
        constants = {n for condition in self._conditions for n in _iter_constants(condition)}
        sizes = [tile, *(-(-size // c) for c in nearest)]
        sizes += [min(tile, other) for other in self._sizes.values()]
        return list(dict.fromkeys(sizes + sorted(constants - {0, 1})))

    def _find_tiling(
        self,
        choices: dict[Axis, list[int]],
        fixed: dict[Axis, int] | None = None,
        groups: Iterable[list[Axis]] = (),
    ) -> Environment:
        """Return the first tiling that meets the assertions, with one size for each group."""
        first_failure = None
        members = {group[0]: group for group in groups} or {axis: [axis] for axis in choices}
        choices = {
            first: _interleave_sizes([choices[axis] for axis in group])
            for first, group in members.items()
        }
        combinations = self._iter_combinations(choices, members)
        for tiles in itertools.islice(combinations, MAX_TESTED_TILINGS):
            environment = self._create_environment(_expand_groups(tiles, members), fixed)
            unmet = find_unmet_requirement(self.job.program, environment)
            if unmet is None:
                return environment
            first_failure = first_failure or (unmet, environment)
        assert first_failure is not None
        raise self._create_tiling_error(*first_failure)

    def _iter_combinations(
        self, choices: dict[Axis, list[int]], members: dict[Axis, list[Axis]]
    ) -> Iterator[dict[Axis, int]]:
        """Yield the preferred sizes, then with one class changed, all untiled, and all changed."""
        preferred = {axis: tiles[0] for axis, tiles in choices.items()}
        yield preferred

        def is_valid(axis: Axis, tile: int) -> bool:
            tiles = _expand_groups(preferred | {axis: tile}, members)
            return self._satisfies_assertions(members[axis], tiles)

        choices = {a: [t for t in tiles if is_valid(a, t)] or tiles for a, tiles in choices.items()}
        preferred = {axis: tiles[0] for axis, tiles in choices.items()}
        for axis, tiles in choices.items():
            yield from (preferred | {axis: tile} for tile in tiles)
        yield {axis: max(tiles) for axis, tiles in choices.items()}
        nearest = int((MAX_TESTED_TILINGS / 2) ** (1 / max(1, len(choices))))
        for chosen in itertools.product(*(tiles[:nearest] for tiles in choices.values())):
            yield dict(zip(choices, chosen))

    def _satisfies_assertions(self, group: list[Axis], tiles: dict[Axis, int]) -> bool:
        """Return whether the assertions that concern only this group's tiles hold."""
        other_axes = [axis for axis, to in self._representatives.items() if to not in group]
        others = {symbol for axis in other_axes for symbol in (axis.count, axis.tile)}
        environment = self._create_environment(tiles)
        parts = (part for whole in self._conditions for part in split_condition(whole, AND))
        return all(
            evaluate_condition(part, environment) for part in parts if not part.symbols & others
        )

    def _create_environment(
        self, by_class: dict[Axis, int], fixed: dict[Axis, int] | None = None
    ) -> Environment:
        tiles = {axis: by_class[to] for axis, to in self._representatives.items()} | (fixed or {})
        job = self.job
        axis_tilings = [
            (AxisTiling(operand.shape[0], tiles[rows]), AxisTiling(operand.shape[1], tiles[cols]))
            for operand, (rows, cols) in zip(job.operands, (m.axes for m in job.program.inputs))
        ]
        dtypes = [operand.dtype for operand in job.operands]
        return make_environment(job.program, axis_tilings, dtypes, dict(job.scalars))

    def _create_tiling_error(
        self, requirement: Requirement, environment: Environment
    ) -> TilingError:
        shapes = []
        for matrix in self.job.program.inputs:
            size, tile = (
                "x".join(str(environment[getattr(a, part).code]) for a in matrix.axes)
                for part in ("size", "tile")
            )
            shapes.append(
                f"{matrix.name} is {size}" + (f" in tiles of {tile}" if self.job.tile else "")
            )
        problem = requirement.message or f"needs {requirement.span.text}"
        return TilingError(
            f"{self.job.program.name}: {problem}, but {', '.join(shapes)}\n{requirement.span}"
        )


def _expand_groups(tiles: dict[Axis, int], members: dict[Axis, list[Axis]]) -> dict[Axis, int]:
    return {axis: tile for first, tile in tiles.items() for axis in members[first]}


def _interleave_sizes(lists: list[list[int]]) -> list[int]:
    """Merge lists of positive sizes by their rank in each, without duplicates."""
    return list(dict.fromkeys(filter(None, itertools.chain(*itertools.zip_longest(*lists)))))


def _iter_constants(expr: Expr) -> Iterator[int]:
    yield abs(expr.offset)
    for atom in expr.iter_atoms():
        for arg in atom.args if isinstance(atom, Apply) else ():
            yield from _iter_constants(arg)


def align_to_chunks(tile: int, size: int, chunks: tuple[int, bool] | None) -> int:
    """Return a size near `tile` that divides the input's chunks or is a multiple of them, if any.

    Such tiles are read from fewer chunks, often with no copy. `chunks` is an `_AxisChunks`.
    """
    chunk, may_join = chunks or (0, False)
    if not chunk or max(tile, chunk) >= size:
        return tile
    parts = range(max(1, chunk // tile - 2), chunk // tile + 3)
    joined = max(1, round(tile / chunk)) if may_join else 1
    sizes = [chunk // n for n in parts if chunk % n == 0] + [chunk * joined]
    nearest = min(sizes, key=lambda other: abs(math.log(other / tile)))
    return nearest if 1 / MAX_ALIGNMENT_RATIO < nearest / tile < MAX_ALIGNMENT_RATIO else tile
