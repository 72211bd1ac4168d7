"""The routines that a program can call on its matrices, and the programs that replace them there.

A replacement has no branch on data, so it omits its routine's scaling and choice of algorithm.
"""

import functools
from collections.abc import Callable
from typing import Any

import lambdapack as lp
from lambdapack import algorithms
from lambdapack.algorithms import householder
from lambdapack.algorithms.elementwise import copy_matrix, transpose
from lambdapack.frontend.language import is_sequential_call
from lambdapack.linalg import definite, orthogonal, products, triangular
from lambdapack.programs import Program


def _inlined_as(routine: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    """Return a decorator that makes `routine` callable in programs, as the decorated function."""

    def attach_form(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(routine)
        def call_routine(*args: Any, **kwargs: Any) -> Any:
            return (function if is_sequential_call(args, kwargs) else routine)(*args, **kwargs)

        call_routine.__module__ = "lambdapack.linalg"  # where pickle finds it
        vars(call_routine)["inlined_form"] = Program(function)
        return call_routine

    return attach_form


@_inlined_as(definite.cholesky)
def cholesky(a: lp.Tiles, /, lower: Any = None, *, upper: Any = None) -> lp.Tiles:
    if lower is None:
        if upper is None:
            upper = False
        lower = not upper
    if lower:
        factor = algorithms.cholesky(copy_matrix(a))
    else:
        factor = transpose(algorithms.cholesky(transpose(a)))
    return factor


@_inlined_as(definite.cho_factor)
def cho_factor(a: lp.Tiles, lower: bool = False) -> tuple[lp.Tiles, bool]:
    return cholesky(a, lower), lower


@_inlined_as(definite.cho_solve)
def cho_solve(c_and_lower: Any, b: lp.Tiles, *, check_finite: bool = True) -> lp.Tiles:
    c, lower = c_and_lower
    return algorithms.cho_solve(c, copy_matrix(b), lower, check_finite)


@_inlined_as(triangular.solve_triangular)
def solve_triangular(
    a: lp.Tiles,
    b: lp.Tiles,
    trans: Any = 0,
    *,
    lower: bool,
    unit_diagonal: bool = False,
    check_finite: bool = True,
) -> lp.Tiles:
    assert trans in (0, 1, 2, "N", "T", "C")
    flag = "N" if trans in (0, "N") else "T" if trans in (1, "T") else "C"
    return algorithms.solve_triangular(a, copy_matrix(b), lower, flag, unit_diagonal, check_finite)


@_inlined_as(products.matmul)
def matmul(a: lp.Tiles, b: lp.Tiles, /) -> lp.Tiles:
    return algorithms.matmul(a, b)


@_inlined_as(products.gram)
def gram(x: lp.Tiles, /) -> lp.Tiles:
    return algorithms.gram(x)


@_inlined_as(orthogonal.qr)
def qr(a: lp.Tiles) -> tuple[lp.Tiles, lp.Tiles]:
    return householder.qr(copy_matrix(a))
