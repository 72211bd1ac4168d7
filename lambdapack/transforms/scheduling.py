"""Steps that set when and where kernel calls run, without changing any call."""

from dataclasses import asdict, dataclass, replace
from typing import Literal

from lambdapack.ir import ProgramIR
from lambdapack.ir.nodes import Distribution, Priority
from lambdapack.transforms.editing import update_statement
from lambdapack.transforms.step import Natural, Positive, Rewrite, Step, register


@register
@dataclass(frozen=True)
class SetOrder(Step):
    """Order the ready tasks. An outermost loop may run `lookahead` iterations ahead."""

    name = "set_order"
    priority: Priority = "critical_path"
    lookahead: Natural | None = None

    def apply(self, program: ProgramIR) -> ProgramIR:
        return replace(program, schedule=replace(program.schedule, **asdict(self)))


@register
@dataclass(frozen=True)
class SetPlacement(Step):
    """Distribute partitions in blocks of `neighbours` along each axis. "free" defers to Dask."""

    name = "set_placement"
    distribution: Distribution = "cyclic"
    neighbours: Positive = 1

    def apply(self, program: ProgramIR) -> ProgramIR:
        return replace(program, schedule=replace(program.schedule, **asdict(self)))


@register
@dataclass(frozen=True)
class SetDevice(Rewrite):
    """Pin statements to the host or to the GPU. The others run on the call's `device=`."""

    name = "set_device"
    device: Literal["cpu", "gpu"] = "cpu"

    def rewrite(self, program: ProgramIR, number: int) -> ProgramIR:
        return update_statement(program, number, device=self.device)


@register
@dataclass(frozen=True)
class Prefetch(Rewrite):
    """While a call runs, its task reads the tiles of its next `depth` calls."""

    name = "prefetch"
    depth: Natural = 1

    def rewrite(self, program: ProgramIR, number: int) -> ProgramIR:
        return update_statement(program, number, prefetch=self.depth)


@register
@dataclass(frozen=True)
class TileLoops(Step):
    """Merge blocks of `size` partitions along each axis, so that small tiles give large tasks.

    By default the planner chooses `size`.
    """

    name = "tile_loops"
    size: Positive | None = None

    def apply(self, program: ProgramIR) -> ProgramIR:
        return replace(program, block=self.size and self.size * (program.block or 1))
