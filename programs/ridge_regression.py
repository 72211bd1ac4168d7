"""Ridge regression on a tall matrix, for many targets and penalties. The size is the rows."""

import dask.array as da
import numpy as np
from launch import launch

import lambdapack as lp

PENALTIES = (1.0, 100.0, 10_000.0)


def ridge(x, y, penalties):
    """Minimize ‖x w − y‖² + penalty ‖w‖² for each penalty. The solves share xᵀx and xᵀy."""
    gram = np.asarray(lp.linalg.gram(x))
    moments = np.asarray(lp.linalg.matmul(x.T, y))
    identity = np.eye(len(gram))
    return [lp.linalg.solve(gram + p * identity, moments, assume_a="pos") for p in penalties]


def observations(rows, features=500, targets=200):
    """Return lazy Dask arrays, so that the rows need not fit in memory."""
    rng = da.random.default_rng(0)
    x = rng.standard_normal((rows, features), chunks=(5000, -1))
    noise = rng.standard_normal((rows, targets), chunks=(5000, -1))
    return x, x[:, :targets] - 2 * x[:, -targets:] + noise


def gradient(x, y, penalties, weights):
    """Return the objective's largest relative gradient, for a random mixture of the targets."""
    mixture = np.random.default_rng(0).standard_normal(y.shape[1])
    w, target = np.column_stack([each @ mixture for each in weights]), y @ mixture[:, None]
    slope, scale = da.compute(x.T @ (x @ w - target) + w * penalties, x.T @ target)
    return abs(slope).max() / abs(scale).max()


if __name__ == "__main__":
    with launch(__doc__, size=100_000) as rows:
        x, y = observations(rows)
        weights = ridge(x, y, PENALTIES)
        error = gradient(x, y, PENALTIES, weights)
    print(f"relative gradient {error:.1e}")
    assert error < 1e-12
