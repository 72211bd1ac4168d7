"""Converts a program to SSA form: finds the versions that each read may see, and when."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lambdapack.analysis.domain import normalize_scope, tighten_inequalities
from lambdapack.analysis.feasibility import (
    Conjunction,
    drop_implied,
    equate,
    is_feasible,
    is_implied,
    to_inequalities,
    unwrap_condition,
)
from lambdapack.analysis.last_writes import LastWrite, Reader, find_last_writes
from lambdapack.analysis.rewriting import map_expressions, simplify_expression
from lambdapack.analysis.ssa_ir import (
    Definition,
    Phi,
    SSAProgram,
    SSAStatement,
    VersionReference,
)
from lambdapack.analysis.template_matching import eliminate_division
from lambdapack.analysis.template_search import Template, get_call_pattern
from lambdapack.ir import Access, Apply, Expr, Guard, Loop, ProgramIR, Scope, Statement, Symbol
from lambdapack.ir.expr import apply_operation


def build_ssa(program: ProgramIR) -> SSAProgram:
    """Return the SSA form of `program`, which holds at all sizes that its assertions allow."""
    assumptions = tuple(e for r in program.requirements for e in to_inequalities(r.condition))
    statements = tuple(_simplify_statement(s, assumptions) for s in program.statements)
    return _SSABuilder(replace(program, statements=statements), assumptions).build_program()


class _SSABuilder:
    def __init__(self, program: ProgramIR, assumptions: tuple[Expr, ...]) -> None:
        self._program, self._assumptions = program, assumptions
        self._reachable = {
            number: statement
            for number, statement in enumerate(program.statements)
            if is_feasible(_list_facts(statement.scope, assumptions))
        }
        self._writes = [
            (
                Definition(number, i),
                target,
                Template(program, number, target.index, target.slice_loop),
            )
            for number, statement in self._reachable.items()
            for i, target in enumerate(statement.targets)
        ]

    def build_program(self) -> SSAProgram:
        statements = []
        for number, statement in self._reachable.items():
            pattern = get_call_pattern(self._program, number)
            phis = (self._build_phi(read, statement.scope, pattern) for read in statement.reads)
            statements.append(SSAStatement(number, statement, tuple(phis)))
        end = [str(len(self._program.statements))]
        results = (
            self._build_phi(r, (), end) if isinstance(r, Access) else r
            for r in self._program.results
        )
        return SSAProgram(tuple(statements), tuple(results))

    def _build_phi(self, read: Access, scope: Scope, pattern: list[str]) -> Phi:
        scope = (*scope, read.slice_loop) if read.slice_loop else scope
        variables = normalize_scope(scope).variables
        page = [e.substitute(variables) for e in read.index]
        facts = _list_facts(scope, self._assumptions)
        # `check_calls` rejects a read outside the grid, or of a page that is not yet written.
        for index, axis in zip(page[-2:], read.matrix.axes):
            facts += [index, axis.count.expr - index - 1]
        reader = Reader(list(map(int, pattern[::2])), list(variables), page, facts)
        writes = [
            write
            for definition, target, template in self._writes
            if (target.matrix.number, len(target.index)) == (read.matrix.number, len(page))
            for write in find_last_writes(self._program, definition, template, reader)
        ]
        closed = [write for write in writes if not write.version.loops]
        may_be_initial = bool(read.matrix.axes) and is_feasible(
            facts, [write.version.conditions for write in closed]
        )
        visible = [write.version for write in writes if _may_be_last(write, closed, facts)]
        versions = _merge_versions(visible, facts)
        if len(versions) == 1 and not (may_be_initial or versions[0].loops):
            versions = [replace(versions[0], conditions=())]
        restored = (_restore_version(_simplify_conditions(v, facts), scope) for v in versions)
        return Phi(read, tuple(restored), may_be_initial or not versions)


def _list_facts(scope: Scope, assumptions: Conjunction) -> list[Expr]:
    """Return inequalities on counters that hold inside `scope`."""
    _, bounds, conditions = normalize_scope(scope)
    return [*assumptions, *bounds, *(e for c in conditions for e in to_inequalities(c))]


def _simplify_statement(statement: Statement, assumptions: tuple[Expr, ...]) -> Statement:
    """Resolve the choices that enclosing loops decide, since each would split a solution."""
    scope, facts = _simplify_scope(statement.scope, assumptions)
    simplify = functools.partial(simplify_expression, facts=facts)
    return replace(map_expressions(simplify, replace(statement, scope=())), scope=scope)


@functools.lru_cache(maxsize=256)
def _simplify_scope(scope: Scope, assumptions: tuple[Expr, ...]) -> tuple[Scope, tuple[Expr, ...]]:
    """Return the simplified scope, and inequalities on loop variables that hold inside it."""
    if not scope:
        return (), assumptions
    outer, facts = _simplify_scope(scope[:-1], assumptions)
    level = map_expressions(lambda e: simplify_expression(e, facts), scope[-1])
    if isinstance(level, Guard):
        return (*outer, level), (*facts, *to_inequalities(level.condition))
    if sign := level.step.sign:
        value = level.variable.expr
        facts += (value - level.start) * sign, (level.stop - value) * sign - 1
    return (*outer, level), facts


def _may_be_last(write: LastWrite, others: Sequence[LastWrite], facts: Conjunction) -> bool:
    """Return whether `write` may exist where none of `others` both exists and follows it."""
    overwritten = [
        [*other.version.conditions, *order]
        for other in others
        if other is not write
        for order in _list_orderings(write.call, other.call)
    ]
    return not overwritten or is_feasible([*facts, *write.version.conditions], overwritten)


def _list_orderings(earlier: Sequence[Expr], later: Sequence[Expr]) -> Iterator[list[Expr]]:
    """Yield the cases in which the call `earlier` precedes the call `later`."""
    equal_prefix: list[Expr] = []
    for a, b in zip(earlier, later):
        if (case := tighten_inequalities([*equal_prefix, b - a - 1])) is not None:
            yield case
        if (b - a).constant:
            return
        equal_prefix += equate(a, b)


def _merge_versions(versions: list[VersionReference], facts: Conjunction) -> list[VersionReference]:
    """Merge references to one version, wherever the union of their conditions is a conjunction."""
    for a, b in itertools.combinations(versions, 2):
        if replace(a, conditions=()) == replace(b, conditions=()):
            common = [e for e in a.conditions if is_implied(e, [*facts, *b.conditions])]
            common += [e for e in b.conditions if is_implied(e, [*facts, *a.conditions])]
            if not is_feasible([*facts, *common], [a.conditions, b.conditions]):
                merged = replace(a, conditions=tuple(dict.fromkeys(common)))
                return _merge_versions(
                    [merged if v is a else v for v in versions if v is not b], facts
                )
    return versions


def _simplify_conditions(version: VersionReference, facts: Conjunction) -> VersionReference:
    """Remove redundant conditions, and turn those that hold only with equality into equations."""
    known = [*facts, *_list_facts(version.loops, ())]
    conditions = drop_implied([simplify_expression(e, known) for e in version.conditions], known)
    negations = [-e for e in conditions if not unwrap_condition(e)]
    conditions += [e for e in negations if is_implied(e, known + conditions)]
    return replace(version, conditions=tuple(dict.fromkeys(conditions)))


def _restore_version(version: VersionReference, scope: Scope) -> VersionReference:
    """Rewrite `version` from the counters of `scope` to its loop variables."""
    variables = normalize_scope(scope).variables
    loops = [level.substitute(variables) for level in scope if isinstance(level, Loop)]
    # A counter shares its variable's symbol, so the variable needs another until all are replaced.
    temporaries = {v: Symbol(f"{v.code}_value", v.label) for v in variables}

    def restore_variables(expr: Expr) -> Expr:
        for loop in reversed(loops):
            expr = _replace_counter(expr, loop, temporaries[loop.variable].expr)
        return expr.substitute({temporary: v.expr for v, temporary in temporaries.items()})

    parts = version.index, version.conditions, version.loops
    index, conditions, search_loops = map_expressions(restore_variables, parts)
    conditions = tuple(e if -e in conditions else _eliminate_only_division(e) for e in conditions)
    return VersionReference(version.definition, index, conditions, search_loops)


def _eliminate_only_division(inequality: Expr) -> Expr:
    """Return `i // 8 - 1` as `i - 8`. With several divisions, the result would be no simpler."""
    match [atom for atom in inequality.iter_atoms() if isinstance(atom, Apply)]:
        case [division] if division.symbols:
            return eliminate_division(inequality, min(division.symbols, key=str))
    return inequality


def _replace_counter(expr: Expr, loop: Loop, value: Expr) -> Expr:
    """Replace the counter of `loop` in `expr`, given the `value` of its variable."""
    counter, step = loop.variable, loop.step
    if step.constant in (1, -1):
        return expr.substitute({counter: value * step})
    operations = {
        atom: apply_operation(
            atom.operation, *(_replace_counter(e, loop, value) for e in atom.args)
        )
        for atom in expr.iter_atoms()
        if isinstance(atom, Apply) and counter in atom.symbols
    }
    expr, distance = expr.substitute(operations), value - loop.start
    # A whole number of steps needs no division.
    for monomial, coefficient in itertools.islice((step * counter.expr).terms.items(), 1):
        if not expr.terms.get(monomial, 0) % coefficient:
            multiple = expr.terms.get(monomial, 0) // coefficient
            expr += (distance - step * counter.expr) * multiple
    sign = step.sign or 1
    return expr.substitute({counter: distance * sign // (step * sign)})
