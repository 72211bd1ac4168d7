"""The compiled form of a program: frozen nodes with source spans."""

from lambdapack.ir.expr import Apply, Expr, Symbol
from lambdapack.ir.nodes import (
    Access,
    Argument,
    Axis,
    Guard,
    Loop,
    Matrix,
    Origin,
    Parameter,
    ProgramIR,
    Requirement,
    Schedule,
    Scope,
    Statement,
)
from lambdapack.ir.span import Span

__all__ = [
    "Access",
    "Apply",
    "Argument",
    "Axis",
    "Expr",
    "Guard",
    "Loop",
    "Matrix",
    "Origin",
    "Parameter",
    "ProgramIR",
    "Requirement",
    "Schedule",
    "Scope",
    "Span",
    "Statement",
    "Symbol",
]
