"""A program in static single assignment form, with its sizes symbolic.

Each call of a statement defines one version of each target, named by the call's loop values. Each
read is a φ function of the versions that it may see.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from lambdapack.ir import Access, Expr, Loop, Matrix, Statement


class Definition(NamedTuple):
    """A target of a statement, which defines a family of versions."""

    statement: int
    target: int


@dataclass(frozen=True)
class VersionReference:
    """A version of the page that is read, written before the read, in the reader's variables."""

    definition: Definition
    #: The writer's loop values, and then its index in a tile slice.
    index: tuple[Expr, ...]
    #: The version exists where each of these is `>= 0`.
    conditions: tuple[Expr, ...] = ()
    #: If the last writer has no closed form, there is a version for each iteration of these loops.
    loops: tuple[Loop, ...] = ()


@dataclass(frozen=True)
class Phi:
    """The value of a read: of the `versions` that exist, the one that was written last."""

    access: Access
    versions: tuple[VersionReference, ...]
    #: Whether it may be that none exists, so that the matrix's initial contents are read.
    may_be_initial: bool


@dataclass(frozen=True)
class SSAStatement:
    number: int
    statement: Statement
    reads: tuple[Phi, ...]  # one for each of `statement.reads`


@dataclass(frozen=True)
class SSAProgram:
    statements: tuple[SSAStatement, ...]  # without those that provably never run
    results: tuple[Matrix | Phi, ...]
