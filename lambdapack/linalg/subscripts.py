"""`einsum`, lowered to the product programs."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from lambdapack.algorithms import elementwise, reductions
from lambdapack.algorithms.products import add_row_products, matmul, multiply_elementwise
from lambdapack.linalg.arrays import fetch_array, to_view
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.precision import to_result_type, widen_for_long_sum
from lambdapack.linalg.products import run_gram, run_product
from lambdapack.programs import Program
from lambdapack.runtime import MatrixView

_SUBSCRIPTS = re.compile(r"([a-zA-Z]{1,2})(?:,([a-zA-Z]{1,2}))?(?:->([a-zA-Z]{0,2}))?")


@dataclass(frozen=True)
class _EinsumTerm:
    """A matrix with a subscript for each axis. An axis of length 1 without a subscript has ""."""

    view: MatrixView
    rows: str
    cols: str

    @property
    def letters(self) -> set[str]:
        return set(self.rows + self.cols)

    @property
    def T(self) -> _EinsumTerm:
        return _EinsumTerm(self.view.T, self.cols, self.rows)

    def orient_rows(self, letter: str) -> _EinsumTerm:
        """Return the term or its transpose, whichever has `letter` as its row subscript."""
        return self if self.rows == letter else self.T


def einsum(subscripts: str, /, *operands: Any, optimize: Any = None, **options: Any) -> Any:
    """As `numpy.einsum`, for one or two matrices or vectors, with no broadcasting."""
    inputs, output = _parse_subscripts(subscripts, len(operands))
    arrays = {f"operand {n}": operand for n, operand in enumerate(operands)}
    context = RoutineContext(options, **arrays)
    sizes = _get_index_sizes(inputs, context.inputs)
    context.align_labels(*inputs)
    context.prepare_inputs(tuple(sizes[letter] for letter in output))
    length = max((size for letter, size in sizes.items() if letter not in output), default=0)
    views = widen_for_long_sum(context, length, is_vector=len(output) < 2)
    terms = [_EinsumTerm(x, letters[0], letters[1:]) for letters, x in zip(inputs, views)]
    if len(terms) == 1:
        result = _reduce_term(context, terms[0], output)
        if result is terms[0]:
            result = _apply_program(context, elementwise.copy_matrix, result)
    else:
        a, b = (_reduce_term(context, t, output + other) for t, other in zip(terms, inputs[::-1]))
        result = _reduce_term(context, _multiply_terms(context, a, b, output), output)
    view = result.orient_rows(output[:1]).view
    array = to_result_type(context, view.array)
    array = array.T if view.transposed else array
    if len(output) < 2 and array.ndim == 2:
        array = array[:, 0]
    return context.finalize_results(array if output else array[0])


def _parse_subscripts(subscripts: str, operand_count: int) -> tuple[list[str], str]:
    match = isinstance(subscripts, str) and _SUBSCRIPTS.fullmatch(subscripts.replace(" ", ""))
    if not match:
        raise ValueError(
            "subscripts must have one or two operands and a result of at most two letters each, "
            f'such as "ij,jk->ik", not {subscripts!r}'
        )
    inputs, output = [letters for letters in match.groups()[:2] if letters], match[3]
    counts = Counter("".join(inputs))
    if len(inputs) != operand_count:
        raise ValueError(f"{subscripts!r} names {len(inputs)} operands, not {operand_count}")
    if output is None:
        output = "".join(sorted(letter for letter in counts if counts[letter] == 1))
    if len(output) > 2:
        raise ValueError(f"the result of {subscripts!r} has {len(output)} axes, but the limit is 2")
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ValueError(f"the output letters of {subscripts!r} must be distinct input letters")
    return inputs, output


def _get_index_sizes(inputs: list[str], views: list[MatrixView]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for letters, x in zip(inputs, views):
        if len(letters) != x.ndim:
            raise ValueError(f"{letters!r} does not fit an operand of shape {x.array.shape}")
        for letter, size in zip(letters, x.shape):
            if sizes.setdefault(letter, size) != size:
                raise ValueError(f"index {letter} has both the sizes {sizes[letter]} and {size}")
    return sizes


def _apply_program(
    context: RoutineContext,
    program: Program,
    a: _EinsumTerm,
    *views: MatrixView,
    sums_rows: bool = False,
) -> _EinsumTerm:
    """Run a `program` that reads each element of `a` once. With `sums_rows` it gives a vector."""
    result = to_view(context.run_program(program, a.view, *views))
    return _EinsumTerm(result, a.rows, "" if sums_rows else a.cols)


def _reduce_term(context: RoutineContext, term: _EinsumTerm, kept: str) -> _EinsumTerm:
    """Take the diagonal for a repeated letter, and sum over the letters that are not in `kept`."""
    if term.rows and term.rows == term.cols:
        if 0 in term.view.shape:
            diagonal = _create_vector(context, term, 0, 0)
        else:
            diagonal = context.run_to_view(reductions.gather_diagonal, term.view)
        term = _EinsumTerm(diagonal, term.rows, "")
    for letter in sorted(term.letters.difference(kept)):
        term = term.orient_rows(letter).T
        ones = _create_vector(context, term, term.view.shape[1], 1)
        term = _apply_program(context, matmul, term, ones, sums_rows=True)
    return term


def _multiply_terms(
    context: RoutineContext, a: _EinsumTerm, b: _EinsumTerm, output: str
) -> _EinsumTerm:
    a, b = sorted((a, b), key=lambda term: -len(term.letters))
    shared = a.letters & b.letters
    if len(shared) == 2 and len(output) < 2:
        a = a.orient_rows(output or a.rows)
        views = b.orient_rows(a.rows).view, _create_vector(context, a, a.view.shape[0], 0)
        return _apply_program(context, add_row_products, a, *views, sums_rows=True)
    if len(shared) == 2:
        return _apply_program(context, multiply_elementwise, a, b.orient_rows(a.rows).view)
    if not b.letters:
        factors = _create_vector(context, a, a.view.shape[0], fetch_array(b.view.array).item())
        return _apply_program(context, elementwise.scale_rows, a, factors)
    letter = "".join(shared)
    a, b = a.orient_rows(letter), b.orient_rows(letter)
    if letter and letter in output:
        return _apply_program(context, elementwise.scale_rows, a, b.view)
    is_gram = a.view.array is b.view.array and a.view.transposed == b.view.transposed
    if is_gram and context.dtype.kind == "f":
        return _EinsumTerm(to_view(run_gram(context, a.view)), a.cols, b.cols)
    return _EinsumTerm(to_view(run_product(context, a.view.T, b.view)), a.cols, b.cols)


def _create_vector(
    context: RoutineContext, like: _EinsumTerm, length: int, value: complex
) -> MatrixView:
    return to_view(context.to_input_device(np.full(length, value, like.view.dtype)))
