"""Lays out a graph on a grid so that no edge passes behind a node.

A node's column is its level. A chain of updates occupies one row until its last reader, so each
edge can follow its parent's row and turn just before its child.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from lambdapack.report.calls import compute_levels


def compute_layout(parents: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
    """Return the column and the row of each node."""
    columns = compute_levels(parents)
    children: list[list[int]] = [[] for _ in parents]
    for node, node_parents in enumerate(parents):
        for parent in node_parents:
            children[parent].append(node)
    chains: list[list[int]] = []
    chain_by_tail: dict[int, list[int]] = {}
    for node, node_parents in enumerate(parents):
        previous = next((parent for parent in node_parents if len(children[parent]) == 1), None)
        if previous is None:
            chains.append([])
        chain_by_tail[node] = chains[-1] if previous is None else chain_by_tail.pop(previous)
        chain_by_tail[node].append(node)

    def assign_rows(end: int) -> list[int]:
        """Assign rows. Chains that start in one column are ordered by their node `chain[end]`."""
        rows = [0] * len(parents)
        free_rows: list[int] = []
        occupied: list[tuple[int, int]] = []  # the column from which a row is free, and the row
        for chain in sorted(chains, key=lambda chain: (columns[chain[0]], chain[end])):
            while occupied and occupied[0][0] <= columns[chain[0]]:
                heapq.heappush(free_rows, heapq.heappop(occupied)[1])
            row, last = heapq.heappop(free_rows) if free_rows else len(occupied), chain[-1]
            release_column = max((columns[c] for c in children[last]), default=columns[last] + 2)
            heapq.heappush(occupied, (release_column, row))
            for node in chain:
                rows[node] = row
        return rows

    def sum_edge_lengths(rows: list[int]) -> int:
        return sum(abs(rows[node] - rows[p]) for node in range(len(parents)) for p in parents[node])

    return columns, min(assign_rows(0), assign_rows(-1), key=sum_edge_lengths)
