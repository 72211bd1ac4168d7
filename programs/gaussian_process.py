"""Exact Gaussian-process regression. The covariance matrix may be far larger than memory."""

from typing import NamedTuple

import dask.array as da
import numpy as np
from launch import launch
from scipy.spatial.distance import cdist

import lambdapack as lp

JITTERS = (0, 1e-10, 1e-8, 1e-6, 1e-4)


class Posterior(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    log_likelihood: float
    noise: float  # the variance that was used, jitter included


def squared_exponential(p, q, length=0.1):
    block = cdist(p, q, "sqeuclidean")
    block *= -0.5 / length**2
    return np.exp(block, out=block)


def covariance(kernel, points, noise):
    """Return K + noise I, each block of which is computed by the task that needs it."""
    index = np.arange(len(points))

    def compute_block(rows, cols):
        values = kernel(points[rows], points[cols])
        diagonal = np.intersect1d(index[rows], index[cols])
        values[diagonal - rows.start, diagonal - cols.start] += noise
        return values

    return lp.from_function(compute_block, (len(points), len(points)))


def factor(kernel, points, noise):
    """Return the covariance's Cholesky factor and the noise, with the least jitter that works."""
    for jitter in JITTERS:
        try:
            return lp.linalg.cholesky(covariance(kernel, points, noise + jitter)), noise + jitter
        except lp.linalg.LinAlgError as error:
            print(f"with a jitter of {jitter}: {error}")
    raise lp.linalg.LinAlgError("the kernel is not positive definite")


def regress(kernel, points, values, noise, queries):
    L, noise = factor(kernel, points, noise)
    rhs = np.column_stack([values, kernel(points, queries)])
    whitened = lp.linalg.solve_triangular(L, rhs, lower=True).compute()
    z, V = whitened[:, 0], whitened[:, 1:]
    log_determinant = 2 * np.log(da.diagonal(L).compute()).sum()
    return Posterior(
        mean=V.T @ z,
        variance=kernel(queries, queries).diagonal() - (V * V).sum(axis=0),
        log_likelihood=-0.5 * (z @ z + log_determinant + len(z) * np.log(2 * np.pi)),
        noise=noise,
    )


def survey(n, noise=0.01):
    """Return arguments for `compute_posterior`: n noisy samples of a smooth field in 2-D."""
    rng = np.random.default_rng(0)
    points, queries = rng.random((n, 2)), rng.random((100, 2))
    values = np.sin(6 * points).prod(axis=1) + np.sqrt(noise) * rng.standard_normal(n)
    return squared_exponential, points, values, noise, queries


def reference(kernel, points, values, noise, queries):
    """Compute the same posterior by a low-rank method, which needs a smooth kernel.

    A pivoted Cholesky factorization soon gives K = FᵀF to rounding, with few rows in F. What
    remains is Bayesian linear regression on those features.
    """
    all_points, n = np.vstack([points, queries]), len(points)
    F = np.empty((min(len(all_points), 1500), len(all_points)))
    remainder, rank = np.ones(len(all_points)), 0
    while remainder[pivot := remainder.argmax()] > 1e-13:
        column = kernel(all_points[[pivot]], all_points)[0] - F[:rank, pivot] @ F[:rank]
        F[rank] = column / np.sqrt(remainder[pivot])
        remainder -= F[rank] ** 2
        rank += 1
    train, test = F[:rank, :n], F[:rank, n:]
    precision = np.eye(rank) + train @ train.T / noise
    weights = np.linalg.solve(precision, train @ values / noise)
    misfit = values @ (values - weights @ train) / noise
    return Posterior(
        mean=weights @ test,
        variance=(test * np.linalg.solve(precision, test)).sum(axis=0),
        log_likelihood=-0.5
        * (misfit + np.linalg.slogdet(precision).logabsdet + n * np.log(2 * np.pi * noise)),
        noise=noise,
    )


def error(posterior, expected):
    """Return the largest relative error of the mean, the variance and the log-likelihood."""
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(posterior, expected))


if __name__ == "__main__":
    with launch(__doc__, size=4000) as n:
        problem = survey(n)
        posterior = regress(*problem)
    max_error = error(posterior, reference(*problem))
    print(f"log-likelihood {posterior.log_likelihood:.3f}, relative error {max_error:.1e}")
    assert max_error < 1e-7
