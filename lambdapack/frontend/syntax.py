"""Searches and builds syntax trees. No function here changes a tree that it is given."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterable
from typing import Any

_SCOPES = (ast.DictComp, ast.GeneratorExp, ast.Lambda, ast.ListComp, ast.SetComp)


def get_root(node: ast.expr) -> ast.expr:
    """Return the expression from which a chain of subscripts and attributes starts."""
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return node


def has_starred(nodes: Iterable[ast.expr]) -> bool:
    return any(isinstance(node, ast.Starred) for node in nodes)


def find_node(node: ast.AST, predicate: Callable[[ast.AST], bool]) -> Any:
    """Return the first and outermost match, or None. Inner scopes are not searched."""
    if predicate(node):
        return node
    children = () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node)
    return next(filter(None, (find_node(child, predicate) for child in children)), None)


def replace_node(tree: Any, old: ast.AST, new: ast.AST) -> Any:
    if isinstance(tree, list):
        return [replace_node(item, old, new) for item in tree]
    if tree is old or not isinstance(tree, ast.AST):
        return new if tree is old else tree
    result = copy.copy(tree)
    for name, value in ast.iter_fields(tree):
        setattr(result, name, replace_node(value, old, new))
    return result


def make_temporary_name(label: str, node: Any) -> ast.Name:
    """Return a name for the value of `node`, which no Python identifier can equal."""
    position = f"{node.lineno}:{node.col_offset}:{node.end_lineno}:{node.end_col_offset}"
    return ast.copy_location(ast.Name(f"{label}'{position}", ast.Store()), node)


def make_assignment(location: ast.AST, target: ast.expr, value: ast.expr) -> ast.Assign:
    return ast.copy_location(ast.Assign([target], value), location)


def make_loop(clause: ast.comprehension, body: list[ast.stmt]) -> ast.For:
    return ast.copy_location(ast.For(clause.target, clause.iter, body, []), clause.iter)


def expand_short_circuit(node: ast.BoolOp) -> ast.IfExp:
    """Return `b if a else a` for `a and b`, and `a if a else b` for `a or b`."""
    first, *others = node.values
    rest = ast.copy_location(ast.BoolOp(node.op, others), node) if others[1:] else others[0]
    alternatives = (rest, first) if isinstance(node.op, ast.And) else (first, rest)
    return ast.copy_location(ast.IfExp(first, *alternatives), node)


def expand_sum(call: ast.Call, total: ast.Name) -> list[ast.stmt]:
    """Return statements that leave the value of `sum(... for ...)` in `total`."""
    comprehension: Any = call.args[0]
    start = call.args[1] if call.args[1:] else ast.copy_location(ast.Constant(0), call)
    addition = ast.copy_location(ast.BinOp(total, ast.Add(), comprehension.elt), call)
    statement: ast.stmt = make_assignment(call, copy.copy(total), addition)
    for clause in reversed(comprehension.generators):
        for test in reversed(clause.ifs):
            statement = ast.copy_location(ast.If(test, [statement], []), test)
        statement = make_loop(clause, [statement])
    return [make_assignment(call, copy.copy(total), start), statement]


def remove_continue(body: list[ast.stmt]) -> list[ast.stmt]:
    """Return a loop's body with the statements that a `continue` skips moved into branches."""
    for position, statement in enumerate(body):
        if isinstance(statement, ast.Continue):
            return body[:position]
        if isinstance(statement, ast.If) and _has_continue(statement):
            rest = body[position + 1 :]
            branches = (remove_continue(x + rest) for x in (statement.body, statement.orelse))
            return [
                *body[:position],
                ast.copy_location(ast.If(statement.test, *branches), statement),
            ]
    return body


def _has_continue(node: ast.stmt) -> bool:
    branches = node.body + node.orelse if isinstance(node, ast.If) else []
    return isinstance(node, ast.Continue) or any(map(_has_continue, branches))
