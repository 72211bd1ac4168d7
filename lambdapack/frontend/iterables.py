"""Compiles what a `for` iterates over to nested ranges."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lambdapack.frontend import tables
from lambdapack.frontend.builder import MAX_NESTED_LOOPS
from lambdapack.frontend.definition import list_assigned_names
from lambdapack.frontend.expressions import ExpressionCompiler
from lambdapack.frontend.values import CapturedValue, NotStaticError, Range, Scalar, TableRow
from lambdapack.ir import Expr
from lambdapack.ir.expr import MIN, apply_operation

#: A longer tuple of integers is read in a loop, and not unrolled.
MAX_UNROLLED_INTEGERS = 16
#: Index pairs are looked up by row if that takes at most this many rows for each pair.
MAX_ROWS_PER_PAIR = 100

_REMEDY = (
    "loop over `range(...)`, a tuple or a list that is known at the call, or `reversed`, "
    "`enumerate`, `zip` or `itertools.product` of those"
)


@dataclass(frozen=True)
class UnrolledRange(Range):
    """Constant positions in a tuple. The loop's body is compiled for each."""


@dataclass(frozen=True)
class LoopSource:
    ranges: tuple[Range, ...]
    #: Returns the item, given the value of each range.
    get_item: Callable[[Sequence[Expr]], Any]
    #: A name for the variable of each range.
    labels: tuple[str, ...]
    #: For index pairs: the second range given the first value, and whether two values are a pair.
    get_row_range: Callable[[Expr], Range] | None = None
    get_condition: Callable[[Sequence[Expr]], Expr] | None = None

    def get_range(self, outer_values: Sequence[Expr]) -> Range:
        if self.get_row_range and outer_values:
            return self.get_row_range(outer_values[0])
        return self.ranges[len(outer_values)]


def compile_iterable(
    compiler: ExpressionCompiler, node: ast.expr, target: ast.expr, is_outermost: bool = True
) -> LoopSource:
    """Raises `NotStaticError` if the items of `node` are known only at run time."""
    try:
        with compiler.builder.undo_on_error():
            return _compile_iterable(compiler, node, target, is_outermost)
    except NotStaticError:
        if (items := _evaluate_constant_items(compiler, node)) is None:
            raise
    return _compile_sequence(compiler, node, CapturedValue((), items), target, is_outermost)


def _compile_iterable(
    compiler: ExpressionCompiler, node: ast.expr, target: ast.expr, is_outermost: bool
) -> LoopSource:
    function = compiler.resolve_callee(node)
    match node:
        case ast.Call(_, [items], []) if function is list or function is tuple:
            return compile_iterable(compiler, items, target, is_outermost)
        case ast.Subscript(items, ast.Slice(None, None, ast.UnaryOp(ast.USub(), ast.Constant(1)))):
            return _reverse_source(compile_iterable(compiler, items, target, False))
        case ast.Call(_, arguments, options) if any(function is f for f in _COMBINATORS):
            keywords = {str(keyword.arg): keyword.value for keyword in options}
            combine, allowed_keywords = _COMBINATORS[function]
            if not arguments or keywords.keys() - allowed_keywords:
                raise compiler.make_dynamic_error(node, _REMEDY)
            return combine(compiler, node, keywords, target)
    return _compile_sequence(compiler, node, compiler.try_compile_value(node), target, is_outermost)


def _evaluate_constant_items(compiler: ExpressionCompiler, node: ast.expr) -> list | None:
    """Evaluate an expression of captured objects, such as `np.argwhere(mask)`, to integers."""
    scoped = list_assigned_names(
        x.target for x in ast.walk(node) if isinstance(x, ast.comprehension)
    )
    names = [x for x in ast.walk(node) if isinstance(x, ast.Name) and x.id not in scoped]
    values = {name.id: compiler.compile_value(name) for name in names}
    if not (
        isinstance(node, ast.Call) and all(isinstance(x, CapturedValue) for x in values.values())
    ):
        return None
    code = compile(ast.Expression(node), compiler.definition.file, "eval")

    def evaluate_items() -> tuple:
        return tables.to_tuples(list(eval(code, {name: x.value for name, x in values.items()})))

    if not tables.is_integer_table(items := evaluate_items()):
        return None
    compiler.builder.content_checks.append(lambda: evaluate_items() == items)
    return list(items)


def _get_label(target: ast.expr) -> str:
    return target.id if isinstance(target, ast.Name) else "index"


def _split_target(target: ast.expr, count: int) -> list[ast.expr]:
    items = getattr(target, "elts", [])
    return items if len(items) == count else [target] * count


def _compile_sequence(
    compiler: ExpressionCompiler, node: ast.expr, value: Any, target: ast.expr, is_outermost: bool
) -> LoopSource:
    labels, builder = (_get_label(target),), compiler.builder
    match value:
        case CapturedValue(_, range(start=start, stop=stop, step=step)):
            value = Range(*map(Expr.from_value, (start, stop, step)))
        case CapturedValue(_, list() | tuple() | set() | frozenset() | np.ndarray() as items):
            is_short_tuple = isinstance(items, tuple) and len(items) <= MAX_UNROLLED_INTEGERS
            if is_short_tuple or not tables.is_integer_table(items):
                value = compiler.list_items(items)
            elif is_outermost and (source := _compile_sorted_pairs(compiler, items, target)):
                return source
            else:
                value = TableRow(items)
    match value:
        case Range():
            return LoopSource((value,), lambda values: Scalar(values[0]), labels)
        case tuple():
            positions = UnrolledRange.from_count(len(value))
            return LoopSource((positions,), lambda values: value[values[0].offset], labels)
        case TableRow():
            indices = Range.from_count(tables.get_row_length(builder, value))
            return LoopSource(
                (indices,), lambda v: tables.index_row(builder, value, *v), ("index",)
            )
    raise compiler.make_dynamic_error(node, _REMEDY)


def _compile_sorted_pairs(
    compiler: ExpressionCompiler, items: Any, target: ast.expr
) -> LoopSource | None:
    """Loop over each row's span of columns, so that both indices are loop variables.

    A search for a tile's readers and writers then solves for them, and does not scan the list.
    """
    builder = compiler.builder
    pairs = tables.add_table(builder, items)[1].to_tuples()
    if tables.count_axes(items) != 2 or {len(pair) for pair in pairs} != {2}:
        return None
    rows = range(pairs[0][0], pairs[-1][0] + 1)
    is_sorted = all(a < b for a, b in itertools.pairwise(pairs))
    if not is_sorted or len(rows) > MAX_ROWS_PER_PAIR * len(pairs):
        return None
    first, last = dict(reversed(pairs)), dict(pairs)
    spans = tuple((first.get(row, 0), last.get(row, -1) + 1) for row in rows)
    table = builder.add_constant(tables.ConstantTable(spans))

    def get_row_range(row: Expr) -> Range:
        bounds = (tables.build_lookup(table, row - rows.start, Expr.from_value(n)) for n in (0, 1))
        return Range(*bounds, Expr.from_value(1))  # type: ignore[call-arg]

    def get_condition(values: Sequence[Expr]) -> Expr:
        pair = compiler.to_argument_expression(target, tuple(map(Scalar, values)))
        return tables.build_membership_test(builder, pair, pairs)

    outer = Range(*map(Expr.from_value, (rows.start, rows.stop, 1)))
    labels = tuple(map(_get_label, _split_target(target, 2)))
    return LoopSource(
        (outer, outer), lambda v: tuple(map(Scalar, v)), labels, get_row_range, get_condition
    )


def _reverse_range(values: Range) -> Range:
    start, stop, step = values.start, values.stop, values.step
    last = stop - step if step.constant in (1, -1) else start + (values.count - 1) * step
    return replace(values, start=last, stop=start - step, step=-step)


def _reverse_source(source: LoopSource) -> LoopSource:
    return replace(source, ranges=tuple(map(_reverse_range, source.ranges)))


def _compile_reversed(
    compiler: ExpressionCompiler, node: ast.Call, keywords: dict, target: ast.expr
) -> LoopSource:
    return _reverse_source(compile_iterable(compiler, node.args[0], target, False))


def _compile_enumerate(
    compiler: ExpressionCompiler, node: ast.Call, keywords: dict, target: ast.expr
) -> LoopSource:
    source = compile_iterable(compiler, node.args[0], _split_target(target, 2)[1], False)
    start_node = keywords.get("start", [*node.args, None][1])
    start = compiler.compile_integer(start_node) if start_node else 0

    def get_item(values: Sequence[Expr]) -> Any:
        position = Expr.from_value(0)
        for level, value in zip(source.ranges, values):
            position = position * level.count + level.get_position(value)
        return Scalar(position + start), source.get_item(values)

    return replace(source, get_item=get_item)


def _compile_operands(
    compiler: ExpressionCompiler, nodes: list[ast.expr], target: ast.expr
) -> list[LoopSource]:
    pairs = zip(nodes, _split_target(target, len(nodes)))
    return [compile_iterable(compiler, node, part, False) for node, part in pairs]


def _combine_sources(sources: list[LoopSource]) -> LoopSource:
    def get_item(values: Sequence[Expr]) -> Any:
        remaining = iter(values)
        return tuple(x.get_item(list(itertools.islice(remaining, len(x.ranges)))) for x in sources)

    ranges = tuple(level for source in sources for level in source.ranges)
    return LoopSource(ranges, get_item, tuple(x for source in sources for x in source.labels))


def _compile_product(
    compiler: ExpressionCompiler, node: ast.Call, keywords: dict, target: ast.expr
) -> LoopSource:
    repeat = compiler.compile_integer(keywords["repeat"]).constant if keywords else 1
    if repeat is None or not 1 <= repeat <= MAX_NESTED_LOOPS:
        raise compiler.make_error(node, f"`repeat` must be a constant from 1 to {MAX_NESTED_LOOPS}")
    return _combine_sources(_compile_operands(compiler, node.args * repeat, target))


def _compile_ndindex(
    compiler: ExpressionCompiler, node: ast.Call, keywords: dict, target: ast.expr
) -> LoopSource:
    values = [
        compiler.compile_value(x.value if isinstance(x, ast.Starred) else x) for x in node.args
    ]
    counts = [
        compiler.to_scalar(node, x) for v in values for x in (v if isinstance(v, tuple) else [v])
    ]
    if not all(count.integer for count in counts):
        raise compiler.make_error(node, "expected integers")
    ranges = tuple(Range.from_count(count.expr) for count in counts)
    labels = tuple(map(_get_label, _split_target(target, len(ranges))))
    return LoopSource(ranges, lambda values: tuple(map(Scalar, values)), labels)


def _compile_zip(
    compiler: ExpressionCompiler, node: ast.Call, keywords: dict, target: ast.expr
) -> LoopSource:
    sources = _compile_operands(compiler, node.args, target)
    ranges = [level for source in sources for level in source.ranges]
    count = functools.reduce(functools.partial(apply_operation, MIN), (x.count for x in ranges))
    is_unrolled = any(isinstance(level, UnrolledRange) for level in ranges)
    if len(ranges) > len(sources) or (is_unrolled and count.constant is None):
        raise compiler.make_error(node, "`zip` takes only ranges and lists, or only tuples, here")

    def get_item(values: Sequence[Expr]) -> Any:
        pairs = zip(sources, ranges)
        return tuple(source.get_item([x.start + x.step * values[0]]) for source, x in pairs)

    positions = (UnrolledRange if is_unrolled else Range).from_count(count)
    return LoopSource((positions,), get_item, ("index",))


#: By function: how it is compiled, and its keywords.
_COMBINATORS: dict[Any, tuple[Callable[..., LoopSource], set[str]]] = {
    enumerate: (_compile_enumerate, {"start"}),
    itertools.product: (_compile_product, {"repeat"}),
    np.ndindex: (_compile_ndindex, set()),
    reversed: (_compile_reversed, set()),
    zip: (_compile_zip, set()),
}
