"""Compiles loops and branches, and joins the values that names have on their paths.

A name is first assumed not to need its value where paths join. If that value is read after all,
compilation restarts with a request to keep the name in a variable.
"""

from __future__ import annotations

import ast
import functools
import graphlib
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from lambdapack.errors import ProgramError
from lambdapack.frontend.definition import list_assigned_names
from lambdapack.frontend.iterables import LoopSource, UnrolledRange
from lambdapack.frontend.sharing import CAPTURED_BUFFER, get_buffers
from lambdapack.frontend.stores import StoreCompiler
from lambdapack.frontend.syntax import get_root
from lambdapack.frontend.values import (
    CapturedValue,
    Local,
    NotStaticError,
    Scalar,
    UnknownValue,
    iter_leaves,
)
from lambdapack.ir import Expr, Guard, Loop, Matrix, Span
from lambdapack.ir.expr import NOT, apply_operation

#: Stands for the captured arrays among the names with which a variable may share memory.
_CAPTURED = ""

Block = Callable[[], None]
Buffers = frozenset[int]


class _BranchEnd(NamedTuple):
    guard: Guard
    names: dict[str, Any]
    changes: dict[int, Span]


class ControlFlowCompiler(StoreCompiler):
    def get_request_key(self, node: Any, depth: int = 0) -> Hashable:
        """Identify a loop or a branch in every attempt, whose syntax nodes may be new copies."""
        return self.definition, node.lineno, node.col_offset, node.end_col_offset, depth

    def compile_branch(
        self, test: ast.expr, condition: Expr, then: Block, otherwise: Block
    ) -> None:
        key, outer_variables, buffers = (
            self.get_request_key(test, -1),
            self.variables,
            self.builder.buffers,
        )
        self._open_variables(test, [name for k, name in self.builder.variable_requests if k == key])
        names, variables, changes, ends = self.names, self.variables, buffers.changes, []
        for value, block in (condition, then), (apply_operation(NOT, condition), otherwise):
            self.names, self.variables, buffers.changes = dict(names), variables, changes
            guard = Guard(value, self.definition.get_span(test))
            # A branch that never runs may be invalid, such as one for an argument that is None.
            ignored = [ProgramError] * (value.constant == 0)
            with suppress(*ignored), self.builder.undo_on_error(), self.builder.enter_scope(guard):
                block()
            ends.append(_BranchEnd(guard, self.names, buffers.changes))
        self.variables = variables
        if condition.constant is None:
            self._join_branches(test, key, condition, *ends)
        else:
            _, self.names, buffers.changes = ends[not condition.constant]
        self.variables = outer_variables

    def _join_branches(
        self,
        test: ast.expr,
        key: Hashable,
        condition: Expr,
        then: _BranchEnd,
        otherwise: _BranchEnd,
    ) -> None:
        joined, stored, buffers = {}, {}, self.builder.buffers
        for name in then.names | otherwise.names:
            a, b = then.names.get(name), otherwise.names.get(name)
            if a is b:
                joined[name] = a
            elif (selected := self._select_static_value(test, condition, a, b)) is not None:
                joined[name] = selected
            elif name in self.variables:
                stored[name] = Buffers()
            else:
                reason = "depends on the branch taken: define it before the `if`"
                joined[name] = UnknownValue(reason, (key, name))
        for guard, self.names, buffers.changes in then, otherwise:
            with self.builder.enter_scope(guard):
                for name in stored:
                    stored[name] |= self.store_variable(test, name)
        self.names, buffers.changes = joined, then.changes | otherwise.changes
        self._bind_variables(stored)

    def _select_static_value(self, test: ast.expr, condition: Expr, a: Any, b: Any) -> Any:
        if isinstance(a, Scalar | CapturedValue) and isinstance(b, Scalar | CapturedValue):
            with suppress(NotStaticError):
                a, b = self.to_scalar(test, a), self.to_scalar(test, b)
        return self.select_value(condition, a, b)

    def compile_loops(
        self, node: ast.For, source: LoopSource, body: Block, values: tuple[Expr, ...] = ()
    ) -> None:
        """Compile the loops of `source` inside those whose variables have `values`."""
        if len(values) == len(source.ranges):
            self.bind_target(node, node.target, source.get_item(values))
            if source.get_condition:
                self.compile_branch(node.iter, source.get_condition(values), body, lambda: None)
            else:
                body()
            return
        level = source.get_range(values)
        if isinstance(level, UnrolledRange):
            for position in range(level.start.offset, level.stop.offset, level.step.offset):
                self.compile_loops(node, source, body, (*values, Expr.from_value(position)))
            return
        # An inlined program's loop may have the name of one around it.
        label, used = source.labels[len(values)], {x.variable.label for x in self.builder.loops}
        while label in used:
            label += "_"
        variable, span = self.builder.add_symbol(label), self.definition.get_span(node.iter)
        inner = functools.partial(self.compile_loops, node, source, body, (*values, variable.expr))
        loop = Loop(variable, level.start, level.stop, level.step, span)
        self._compile_loop(node, self.get_request_key(node.iter, len(values)), loop, inner)

    def _compile_loop(self, node: ast.For, key: Hashable, loop: Loop, body: Block) -> None:
        builder, before, outer_variables = self.builder, dict(self.names), self.variables
        targets = list_assigned_names([node.target])
        assigned = sorted(
            (list_assigned_names(node.body) | self._list_updated_names(node)) - targets
        )
        leading = (*builder.leading, loop.variable.expr)
        heads = {
            name: builder.aliases.create_placeholder(before[name], leading)
            for name in assigned
            if isinstance(before.get(name), Matrix)
        }
        others = [name for name in assigned if name not in heads]
        carried = [
            x for x in others if x in self.variables or (key, x) in builder.variable_requests
        ]
        self._open_variables(node.iter, carried)
        entries = {name: self.store_variable(node.iter, name) for name in carried}
        own = {name: builder.buffers.create_buffer() for name in carried}
        invariants = {name: get_buffers(x) for name, x in before.items() if name not in assigned}
        partners = invariants | own | {_CAPTURED: Buffers([CAPTURED_BUFFER])}

        reason = "changes from one iteration to the next: compute it from the loop variable"
        for name in others:
            self.names[name] = UnknownValue(reason, (key, name), _may_be_assigned(before.get(name)))
        for name in carried:
            shared = (partners.get(x, ()) for x in builder.variable_requests.get((key, name), ()))
            self.names[name] = Local(self.variables[name], entries[name].union(own[name], *shared))
        self.names |= heads
        with builder.enter_scope(loop):
            body()
            exits = {name: self.store_variable(node.iter, name) for name in carried}
        self._check_next_iteration(node, key, partners | exits, entries, own)
        finals = self._close_placeholders(node, loop, before, heads)

        reason = "is set inside a loop that has ended: define it again"
        self.names |= dict.fromkeys(targets, UnknownValue(reason))
        self.names |= {name: UnknownValue(reason, (key, name)) for name in others} | finals
        self._bind_variables({name: entries[name] | exits[name] for name in carried})
        self.variables = outer_variables

    def _list_updated_names(self, node: ast.For) -> set[str]:
        """Return the local arrays whose elements the loop assigns."""
        names = set()
        for part in ast.walk(node):
            if isinstance(part, ast.Subscript | ast.Attribute) and isinstance(part.ctx, ast.Store):
                root = get_root(part)
                if isinstance(root, ast.Name) and isinstance(
                    self.names.get(root.id), Local | UnknownValue
                ):
                    names.add(root.id)
        return names

    def _check_next_iteration(
        self,
        node: ast.For,
        key: Hashable,
        exits: dict[str, Buffers],
        entries: dict[str, Buffers],
        own: dict[str, Buffers],
    ) -> None:
        """Account for the memory that names share when one iteration follows another."""
        buffers = self.builder.buffers
        for name in entries:
            if shared := {x for x in exits if x != name and exits[x] & exits[name]}:
                self.builder.request_variable((key, name), shared)
        # An array that passes from one name to another may be changed in a later iteration.
        if changed := [buffers.changes[b] for x in own.values() for b in x if b in buffers.changes]:
            for name in entries:
                if any(other != name and own[name] & exits[other] for other in entries):
                    buffers.record_change(entries[name], changed[0])
        invalid = {
            x for x in exits.keys() - entries.keys() if buffers.find_change(self.names.get(x))
        }
        for part in (part for statement in node.body for part in ast.walk(statement)):
            if isinstance(part, ast.Name) and part.id in invalid:
                self.compile_value(part)  # It raises the error.

    def _close_placeholders(
        self, node: ast.For, loop: Loop, before: dict[str, Any], heads: dict[str, Matrix]
    ) -> dict[str, Matrix]:
        """Return the matrices that the names in `heads` refer to after the loop."""
        for name, head in heads.items():
            end = self.names[name]
            if not (isinstance(end, Matrix) and bool(end.axes) == bool(head.axes)):
                message = f"`{name}` becomes another kind of value in this loop: use a new name"
                raise self.make_error(node.iter, message)
        entries, exits = ({heads[x]: names[x] for x in heads} for names in (before, self.names))
        try:
            finals = self.builder.aliases.close_loop(loop, entries, exits)
        except graphlib.CycleError:
            raise self.make_error(
                node.iter,
                f"{', '.join(f'`{name}`' for name in heads)} must be rebound in every iteration of "
                "this loop, and not under an `if` or in an inner loop. Or select by the loop "
                "variables, as in `X = U if step % 2 == 0 else V`",
            ) from None
        return {name: finals[head] for name, head in heads.items()}

    def _open_variables(self, node: ast.expr, names: list[str]) -> None:
        self.variables = dict(self.variables)
        for name in (name for name in names if name not in self.variables):
            value = self.names.get(name)
            access = value.access if isinstance(value, Local) else None
            if not (access and access.matrix.kind == "variable" and "'" not in name):
                access = self.create_page(node, name, "variable")
            self.variables[name] = access

    def store_variable(self, node: ast.expr, name: str) -> Buffers:
        """Make the name's variable hold its value, if it has one. Return the value's buffers."""
        if not _may_be_assigned(self.names.get(name)):
            return Buffers()
        value, variable = (
            self.compile_value(ast.copy_location(ast.Name(name), node)),
            self.variables[name],
        )
        if any(isinstance(leaf, Matrix) for leaf in iter_leaves(value)):
            raise self.make_error(
                node, f"`{name}` becomes a matrix here: assign it a matrix before this statement"
            )
        if isinstance(value, Local) and value.access.matrix == variable.matrix:
            return value.buffers
        return self.store_value(node, variable, value)

    def _bind_variables(self, buffers: dict[str, Buffers]) -> None:
        rename = self.builder.buffers.create_renamer()
        for name, shared in buffers.items():
            own = self.builder.buffers.create_buffer()
            self.names[name] = Local(self.variables[name], rename(shared) | own)


def _may_be_assigned(value: Any) -> bool:
    return value.may_be_assigned if isinstance(value, UnknownValue) else value is not None
