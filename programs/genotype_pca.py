"""Principal components of the samples in an int8 genotype matrix, in one pass over its Zarr store.

The size is the number of variants. On a cluster, every worker must see the temporary directory.
"""

import tempfile
from pathlib import Path

import numpy as np
from launch import launch

import lambdapack as lp

MISSING = -1
POPULATIONS = 4


def standardize(calls):
    """Centre each variant and scale it by its binomial deviation. Missing calls become 0."""
    called = calls != MISSING
    alleles = 2 * np.maximum(called.sum(axis=1, keepdims=True), 1)
    frequency = calls.sum(axis=1, keepdims=True, where=called) / alleles
    deviation = np.sqrt(2 * frequency * (1 - frequency))
    x = calls - 2 * frequency
    x /= np.where(deviation > 0, deviation, 1)
    x *= called
    return x


def standardized(path):
    """Return a lazy matrix with a row for each variant. It is eight times as large as the calls."""
    return lp.open(path, chunks=(2000, -1)).map_blocks(standardize, dtype=float)


def principal_components(path, k):
    """Return the k largest variances, and the samples' components as columns."""
    x = standardized(path)
    variances, components = lp.linalg.eigh(lp.linalg.gram(x), k=k)
    return variances.compute()[::-1] / len(x), components.compute()[:, ::-1]


def simulate(path, variants, samples):
    """Save the calls of populations whose allele frequencies have drifted apart."""
    population = np.arange(samples) % POPULATIONS

    def simulate_variant(variant):
        rng = np.random.default_rng(variant)
        frequency = (rng.uniform(0.1, 0.9) + rng.normal(0, 0.1, POPULATIONS))[population]
        mother, father, quality = rng.random((3, samples))
        return np.where(quality < 0.01, MISSING, 1 * (mother < frequency) + (father < frequency))

    def simulate_block(rows, cols):
        return np.array([simulate_variant(v)[cols] for v in range(rows.start, rows.stop)], np.int8)

    lp.save(lp.from_function(simulate_block, (variants, samples), np.int8, chunks=(2000, -1)), path)


def residual(path, variances, components):
    """Return the components' error as orthonormal eigenvectors of the samples' covariance."""
    x = standardized(path)
    product = (x.T @ (x @ components)).compute() / len(x)
    overlap = components.T @ components - np.eye(len(variances))
    return max(np.linalg.norm(product - components * variances) / variances[0], abs(overlap).max())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, launch(__doc__, size=20_000) as variants:
        path = Path(directory, "calls.zarr")
        simulate(path, variants, samples=min(max(variants // 20, 20), 2500))
        variances, components = principal_components(path, k=POPULATIONS - 1)
        error = residual(path, variances, components)
    print(f"variances {variances.round(2)}, relative residual {error:.1e}")
    assert error < 1e-9
