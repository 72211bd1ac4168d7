"""Generated matrices, LAPACK's error measures, and clusters on loopback."""

import numpy as np

DTYPES = ["float32", "float64", "complex64", "complex128"]


def create_random_array(shape, dtype="float64", seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def create_positive_definite(n, dtype="float64", seed=0):
    b = create_random_array((n, n), dtype, seed)
    a = b @ b.conj().T + n * np.eye(n, dtype=dtype)
    return (a + a.conj().T) / 2


def create_with_condition(shape, condition, dtype="float64", seed=0):
    """Return a matrix whose singular values decrease geometrically from 1 to 1 / condition."""
    rank = min(shape)
    u, v = (
        np.linalg.qr(create_random_array((n, rank), dtype, seed + i))[0]
        for i, n in enumerate(shape)
    )
    return (u * np.geomspace(1, 1 / condition, rank) @ v.conj().T).astype(dtype)


def assert_small_error(error, *factors):
    """Assert that ‖error‖ is at most 30 n ε times the product of the norms of `factors`."""
    size = max(1, *(n for factor in factors for n in factor.shape))
    scale = np.prod([float(np.linalg.norm(factor)) for factor in factors])
    assert np.linalg.norm(error) <= 30 * size * scale * np.finfo(factors[0].dtype).eps


def assert_orthonormal(q):
    assert_small_error(
        q.conj().T @ q - np.eye(q.shape[1]), np.ones((len(q), 1), q.dtype) / max(1, len(q)) ** 0.5
    )


def start_local_cluster(n_workers=2, threads_per_worker=1, **options):
    from distributed import Client

    return Client(
        n_workers=n_workers,
        threads_per_worker=threads_per_worker,
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address="127.0.0.1:0",
        **options,
    )
