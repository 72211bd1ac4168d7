"""Proves properties of a program's data flow that hold at every size.

Each query becomes a system of inequalities on the loop variables of two or three kernel calls,
whose infeasibility is proved by elimination. The analysis is conservative: what it cannot rule out
counts as possible, so a rewrite may be rejected but is never wrong. It assumes what is checked
before a run: reads are inside their grids, and pages are written once, before they are read.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from lambdapack.analysis.domain import ConstraintSystem, compute_domain
from lambdapack.analysis.template_matching import solve_system
from lambdapack.ir import (
    Access,
    Apply,
    Axis,
    Expr,
    Guard,
    Loop,
    Matrix,
    ProgramIR,
    Scope,
    Statement,
    Symbol,
)
from lambdapack.ir.expr import AND, NONNEGATIVE, ZERO, split_condition
from lambdapack.transforms.editing import (
    PageFamily,
    build_negated_guard,
    find_representatives,
    get_family,
    get_result_matrices,
    list_loop_variables,
    solve_unit_equations,
)
from lambdapack.transforms.step import require

#: Rewrites skip a matrix with more templates than this, which keeps their time linear.
MAX_TEMPLATES = 12

#: A conjunction of inequalities, each of the form `expr >= 0`.
Conjunction = list[Expr]


@dataclass(frozen=True)
class AccessInstance:
    """An access by some call of a statement, whose loop variables have `values`."""

    statement_index: int
    access: Access
    scope: Scope  # includes the loop of the access's tile slice
    values: dict[Symbol, Expr]

    def prime_variables(self) -> AccessInstance:
        """Return this instance with fresh loop variables, to represent a different kernel call."""
        fresh = {v: Symbol(f"{v.code}_", v.label) for v in list_loop_variables(self.scope)}
        values = {old: new.expr for old, new in fresh.items()}
        levels = (level.substitute(values) for level in self.scope)
        scope = tuple(
            replace(x, variable=fresh[x.variable]) if isinstance(x, Loop) else x for x in levels
        )
        return AccessInstance(self.statement_index, self.access.substitute(values), scope, values)


class DataFlow:
    def __init__(self, program: ProgramIR) -> None:
        self.program = program
        self.reads: dict[PageFamily, list[AccessInstance]] = defaultdict(list)
        self.writes: dict[PageFamily, list[AccessInstance]] = defaultdict(list)
        for statement_index, statement in enumerate(program.statements):
            for table, accesses in (self.reads, statement.reads), (self.writes, statement.targets):
                for access in accesses:
                    table[get_family(access)].append(self.create_use(statement_index, access))

    def create_use(self, statement_index: int, access: Access) -> AccessInstance:
        scope = self.program.statements[statement_index].scope
        scope = (*scope, access.slice_loop) if access.slice_loop else scope
        return AccessInstance(statement_index, access, scope, {})

    def get_statement(self, use: AccessInstance) -> Statement:
        return self.program.statements[use.statement_index]

    def is_returned(self, matrix: Matrix) -> bool:
        return matrix in get_result_matrices(self.program)

    def is_constant(self, access: Access) -> bool:
        """Whether no statement writes the matrix of `access`."""
        return not self.writes[get_family(access)]

    def have_equal_tiling(self, a: Axis, b: Axis) -> bool:
        differences = a.size.expr - b.size.expr, a.tile.expr - b.tile.expr
        return all(e.substitute(self._canonical_sizes).constant == 0 for e in differences)

    def find_readers(self, statement_index: int) -> list[AccessInstance]:
        """Return the reads that may see the value written by a statement with one target."""
        (target,) = self.program.statements[statement_index].targets
        require(not self.is_returned(target.matrix), f"the program returns {target.matrix.name}")
        write = self.create_use(statement_index, target).prime_variables()
        return [r for r in self._get_uses(self.reads, target) if self.may_flow(write, r)]

    def may_flow(
        self, earlier: AccessInstance, later: AccessInstance, constraints: Iterable[Expr] = ()
    ) -> bool:
        """Whether `earlier` may access the page of `later` before it. One must be primed."""
        same = [*build_equalities(earlier.access.index, later.access.index), *constraints]
        cases = (same + case for case in self._enumerate_orderings(earlier, later))
        return self.is_possible(earlier.scope + later.scope, cases)

    def is_unwritten(self, use: AccessInstance) -> bool:
        """Whether no earlier kernel call can have written the page of `use`."""
        writes = self._get_uses(self.writes, use.access)
        return not any(self.may_flow(write.prime_variables(), use) for write in writes)

    def relocate_producer(self, statement_index: int, read: AccessInstance) -> Statement:
        """Return the statement at `statement_index` in the loop variables of `read`.

        Raises RecipeError unless it wrote every page of `read`, from operands unmodified since.
        """
        statement, line = self.program.statements[statement_index], f"line {read.access.span.line}"
        (target,) = statement.targets
        variables = list_loop_variables(statement.scope)
        values = solve_unit_equations(variables, target.index, read.access.index)
        is_only_writer = len(values) == len(variables) and len(self.writes[get_family(target)]) == 1
        values = {v: v.expr for v in variables if v in list_loop_variables(read.scope)} | values
        relocated = statement.substitute(values)
        require(
            len(values) == len(variables) and relocated.targets[0].index == read.access.index,
            f"the indices read on {line} do not determine which call wrote them",
        )
        write = AccessInstance(statement_index, relocated.targets[0], (), values)
        if not (is_only_writer and target.matrix.kind == "pages"):
            is_last = self._is_executed_before(write, relocated.scope, read)
            is_last = is_last and self._is_unmodified(write, read, False)
            require(is_last, f"{line} may also read tiles that it did not write")
        for operand in relocated.reads:
            use = AccessInstance(statement_index, operand, (), values)
            is_unmodified = self._is_unmodified(use, read, True)
            require(is_unmodified, f"{operand.span.text} may be overwritten before {line}")
        return relocated

    def is_possible(self, scope: Scope, cases: Iterable[Conjunction] = ([],)) -> bool:
        """Whether any of `cases` may hold at some point of `scope`."""
        sizes = self._canonical_sizes
        scope = tuple(level.substitute(sizes) for level in scope)
        domain = compute_domain(scope)
        # The domain leaves conditions on sizes alone unsolved.
        conditions = (level.condition for level in scope if isinstance(level, Guard))
        known = list(_find_conjunct_operands(conditions, NONNEGATIVE))
        for case in cases:
            extra = [e.substitute(sizes).substitute(domain.variables) for e in case + known]
            for system in domain.systems:
                inequalities = (*system.to_inequalities(), *extra)
                if solve_system(domain.counters, ConstraintSystem(inequalities)):
                    return True
        return False

    def _is_executed_before(
        self, write: AccessInstance, write_scope: Scope, read: AccessInstance
    ) -> bool:
        """Whether the call `write`, under `write_scope`, always executes before `read`."""
        in_bounds: Conjunction = []
        for e, axis in zip(read.access.index[-2:], read.access.matrix.axes):
            in_bounds += [e, axis.count.expr - 1 - e]
        failures = list(self._enumerate_orderings(read, write, or_same=True))
        for level in write_scope:
            if isinstance(level, Guard):
                negated_scope = (*read.scope, build_negated_guard(level))
                holds = level.condition in (x.condition for x in read.scope if isinstance(x, Guard))
                if not holds and self.is_possible(negated_scope, [in_bounds]):
                    return False
            elif level not in read.scope or write.values[level.variable].atom != level.variable:
                if (sign := level.step.constant or 0) not in (1, -1):
                    return False
                value = write.values[level.variable]
                failures += [[(level.start - value) * sign - 1], [(value - level.stop) * sign]]
        return not self.is_possible(read.scope, (in_bounds + case for case in failures))

    def _is_unmodified(self, start: AccessInstance, end: AccessInstance, from_start: bool) -> bool:
        """Whether no kernel call between `start` and `end` writes the page of `start`."""
        if start.access.matrix.kind == "pages":
            return True
        for write in map(AccessInstance.prime_variables, self._get_uses(self.writes, start.access)):
            same = build_equalities(write.access.index, start.access.index)
            between = itertools.product(
                self._enumerate_orderings(start, write, from_start),
                self._enumerate_orderings(write, end),
            )
            if self.is_possible(end.scope + write.scope, (same + a + b for a, b in between)):
                return False
        return True

    def _enumerate_orderings(
        self, earlier: AccessInstance, later: AccessInstance, or_same: bool = False
    ) -> Iterator[Conjunction]:
        """Yield the cases in which the call `earlier` precedes the call `later`."""
        equal_prefix: Conjunction = []
        for a, b in zip(self.get_statement(earlier).loops, self.get_statement(later).loops):
            if a.variable != b.variable:
                break
            x, y = (use.values.get(a.variable, a.variable.expr) for use in (earlier, later))
            for sign in [a.step.sign] if a.step.sign else [1, -1]:
                yield [*equal_prefix, (y - x) * sign - 1]
            equal_prefix += build_equalities([x], [y])
        if earlier.statement_index < later.statement_index + or_same:
            yield equal_prefix

    def _get_uses(
        self, table: dict[PageFamily, list[AccessInstance]], access: Access
    ) -> list[AccessInstance]:
        uses = table[get_family(access)]
        require(len(uses) <= MAX_TEMPLATES, f"{access.matrix.name} has {len(uses)} index templates")
        return uses

    @cached_property
    def _canonical_sizes(self) -> dict[Symbol, Expr]:
        """Map each size symbol that an assertion equates with others to their representative."""
        pairs = []
        conditions = (requirement.condition for requirement in self.program.requirements)
        for difference in _find_conjunct_operands(conditions, ZERO):
            if len(difference.symbols) == 2:
                a, b = sorted(difference.symbols, key=lambda symbol: symbol.code)
                if a.expr - b.expr in (difference, -difference):
                    pairs.append((b, a))
        axes = [axis for matrix in self.program.inputs for axis in matrix.axes]
        roots = find_representatives([s for axis in axes for s in (axis.size, axis.tile)], pairs)
        for x, y in itertools.combinations(axes, 2):
            if (roots[x.size], roots[x.tile]) == (roots[y.size], roots[y.tile]):
                pairs.append((y.count, x.count))
        return {symbol: root.expr for symbol, root in find_representatives([], pairs).items()}


get_dataflow = functools.lru_cache(maxsize=8)(DataFlow)


def build_equalities(left: Iterable[Expr], right: Iterable[Expr]) -> Conjunction:
    """Return `left == right` as inequalities, which are solved without sympy."""
    return [e for a, b in zip(left, right) if a != b for e in (a - b, b - a)]


def _find_conjunct_operands(conditions: Iterable[Expr], operation: str) -> Iterator[Expr]:
    """Yield the operand of each conjunct of `conditions` that applies the unary `operation`."""
    for part in (part for condition in conditions for part in split_condition(condition, AND)):
        if isinstance(part.atom, Apply) and part.atom.operation == operation:
            yield part.atom.args[0]
