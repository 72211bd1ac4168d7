"""All shortest paths in a directed graph with no negative cycle, by blocked Floyd–Warshall."""

import numpy as np
from launch import launch
from scipy.sparse.csgraph import dijkstra

import lambdapack as lp

# NumPy adds and compares at this fraction of a matrix product's rate.
NUMPY = 0.05


@lp.kernel(overwrites="d", shapes=lambda d: d, flops=lambda d: 2 * d[0] ** 3, efficiency=NUMPY / 2)
def close(d):
    """Shortest paths within one tile."""
    for k in range(len(d)):
        np.minimum(d, d[:, k, None] + d[k], out=d)
    return d


@lp.kernel(
    overwrites="d",
    shapes=lambda d, to, onward: d,
    flops=lambda d, to, onward: 2 * d[0] * d[1] * to[1],
    efficiency=NUMPY,
)
def relax(d, to, onward):
    """Shortens the paths in d by those that go `to` another block of vertices and `onward`."""
    for k in range(len(onward)):
        np.minimum(d, to[:, k, None] + onward[k], out=d)
    return d


@lp.program
def shortest_paths(D):
    """D holds the edges' lengths: infinity where there is none, and 0 on the diagonal."""
    assert D.rows == D.cols
    n = D.grid[0]
    for k in range(n):
        D[k, k] = close(D[k, k])
        for i in range(n):
            if i != k:
                D[k, i] = relax(D[k, i], D[k, k], D[k, i])
                D[i, k] = relax(D[i, k], D[i, k], D[k, k])
        for i, j in np.ndindex(n, n):
            if k not in (i, j):
                D[i, j] = relax(D[i, j], D[i, k], D[k, j])
    return D


def random_graph(n, density=0.2):
    rng = np.random.default_rng(0)
    lengths = np.where(rng.random((n, n)) < density, rng.integers(1, 1000, (n, n)), np.inf)
    np.fill_diagonal(lengths, 0)
    return lengths


def wrong_distances(lengths, distances):
    """Count the differences from Dijkstra's algorithm for 20 sources. Integers add exactly."""
    sources = np.arange(0, len(lengths), len(lengths) // 20 + 1)
    return np.count_nonzero(distances[sources] != dijkstra(lengths, indices=sources))


if __name__ == "__main__":
    with launch(__doc__, size=1200) as n:
        lengths = random_graph(n)
        distances = shortest_paths(lengths)
    error_count = wrong_distances(lengths, distances)
    print(f"longest distance {distances.max():g}, {error_count} wrong")
    assert error_count == 0
