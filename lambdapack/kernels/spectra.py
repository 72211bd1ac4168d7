"""Kernels that decompose one tile, and that normalize the signs of vectors."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from lambdapack.kernels import blas
from lambdapack.kernels.blas.host import get_integer_type
from lambdapack.kernels.definition import kernel, updating_kernel
from lambdapack.kernels.tiles import Tile, copy_as, get_memory_order, is_on_gpu, like, namespace

#: An entry of at least this ratio to its vector's largest may set the sign. The value is
#: irrational, so that no ratio in structured data lies near it.
LEADING_RATIO = math.exp(-1e-3)

#: A row-major tile is multiplied by vectors in slabs of this size, which stay in cache.
_SLAB_BYTES, _SLAB_ROWS = 2**20, 48

#: A bound on the workspace of LAPACK's blocked reductions, for each row and column.
_BLOCK_COLUMNS = 128

_decomposition_kernel = functools.partial(kernel, order="F", fresh=True, efficiency=0.3)


def require_convergence(status: int) -> None:
    if status:
        raise np.linalg.LinAlgError("LAPACK's iteration did not converge")


def fits_workspace(name: str, shape: tuple[int, ...], dtype: np.dtype, gpu: bool = False) -> bool:
    """Whether the kernel "eigh" or "svd" can index its workspace for a tile that is not wide.

    A workspace query overflows with no error. The sizes are LAPACK's documented bounds. cuSOLVER
    has none, so it is held to the largest of them.
    """
    m, n = shape
    if gpu or (name == "svd" and dtype.kind == "c"):
        size = n * max(5 * n, 2 * m + 2 * n)
    else:
        size = n * n * (4 if name == "svd" else 2)
    size += _BLOCK_COLUMNS * (m + n if name == "svd" else n)
    return size <= np.iinfo(np.int32 if gpu else get_integer_type()).max


def _require_workspace(name: str, a: Tile) -> None:
    if not fits_workspace(name, a.shape, a.dtype, is_on_gpu(a)):
        raise np.linalg.LinAlgError(
            f"{name} of a tile of shape {a.shape} needs a workspace that 32-bit integers cannot "
            "index: use a smaller tile="
        )


def _call_cusolver(name: str, a: Tile, **options: bool) -> Any:
    """Call `cupy.linalg.<name>`, and raise LinAlgError if it does not converge."""
    import cupyx

    _require_workspace("svd" if name == "svd" else "eigh", a)
    try:
        # CuPy ignores cuSOLVER's status unless this is set, and the setting is per thread.
        with cupyx.errstate(linalg="raise"):
            return getattr(namespace(a).linalg, name)(a, **options)
    except np.linalg.LinAlgError as error:
        raise np.linalg.LinAlgError(
            f'{name} did not converge on the GPU, and device="cpu" uses another algorithm: {error}'
        ) from error


def _call_with_workspace(name: str, dtype: np.dtype, before: list[Any], after: list[Any]) -> int:
    """Call a LAPACK routine with a workspace and its length between `before` and `after`."""
    work_size = np.zeros(1, dtype)
    blas.lapack(name, dtype, *before, work_size, -1, *after)
    work = np.empty(math.ceil(float(work_size[0].real) * 1.001), dtype)  # float32 may round it down
    return blas.lapack(name, dtype, *before, work, len(work), *after)


def _heevd(a: np.ndarray, vectors: bool) -> np.ndarray:
    if vectors:
        _require_workspace("eigh", a)
    n = len(a)
    values = np.empty(n, a.real.dtype)
    integers = np.empty(3 + 5 * n, get_integer_type())
    workspaces = [integers]
    if a.dtype.kind == "c":
        workspaces.insert(0, np.empty(1 + 5 * n + 2 * n * n * vectors, values.dtype))
    before = ["V" if vectors else "N", "L", n, blas.writes(a), values]
    after = [item for workspace in workspaces for item in (workspace, len(workspace))]
    require_convergence(_call_with_workspace("heevd", a.dtype, before, after))
    return values


@_decomposition_kernel(flops=lambda a: 1.4 * a[0] ** 3, shapes=lambda a: a[:1], overwrites="a")
def eigvalsh(a: Tile) -> Tile:
    """Return the ascending eigenvalues, from the lower triangle."""
    return _heevd(a, vectors=False)


@eigvalsh.gpu
def _eigvalsh_on_gpu(a: Tile) -> Tile:
    return _call_cusolver("eigvalsh", a)


@_decomposition_kernel(flops=lambda a: 4.0 * a[0] ** 3, shapes=lambda a: (a[:1], a), overwrites="a")
def eigh(a: Tile) -> tuple[Tile, Tile]:
    """Return the ascending eigenvalues and their vectors, from the lower triangle."""
    return _heevd(a, vectors=True), a


@eigh.gpu
def _eigh_on_gpu(a: Tile) -> tuple[Tile, Tile]:
    return tuple(_call_cusolver("eigh", a))


def _gesdd(a: np.ndarray, vectors: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if vectors:
        _require_workspace("svd", a)
    m, n = a.shape
    values = np.empty(n, a.real.dtype)
    u, vh = (np.empty((rows, n) if vectors else (1, 1), a.dtype, "F") for rows in (m, n))
    real_size = 7 * n + vectors * n * max(5 * n, 2 * m + 2 * n)
    reals = [np.empty(real_size, values.dtype)] if a.dtype.kind == "c" else []
    # Divide and conquer is faster, but fails to converge on a few matrices.
    for name, integers in ("gesdd", [np.empty(8 * n, get_integer_type())]), ("gesvd", []):
        job = ["S" if vectors else "N"] * (1 if integers else 2)
        copy = blas.writes(copy_as(a, a.dtype, "F"))
        before = [*job, m, n, copy, values, blas.writes(u), blas.writes(vh)]
        if not (status := _call_with_workspace(name, a.dtype, before, reals + integers)):
            break
    require_convergence(status)
    return u, values, vh


@_decomposition_kernel(flops=lambda a: 3.0 * a[0] * a[1] ** 2, shapes=lambda a: a[1:])
def svdvals(a: Tile) -> Tile:
    """Return the descending singular values of a tile that is not wide."""
    return _gesdd(a, vectors=False)[1]


@svdvals.gpu
def _svdvals_on_gpu(a: Tile) -> Tile:
    return _call_cusolver("svd", a, compute_uv=False)


@_decomposition_kernel(
    flops=lambda a: 10.0 * a[0] * a[1] ** 2, shapes=lambda a: (a, a[1:], (a[1], a[1]))
)
def svd(a: Tile) -> tuple[Tile, Tile, Tile]:
    """Return u, s and v (not its adjoint) of a tile that is not wide."""
    u, values, vh = _gesdd(a, vectors=True)
    return u, values, vh.conj().T


@svd.gpu
def _svd_on_gpu(a: Tile) -> tuple[Tile, Tile, Tile]:
    u, values, vh = _call_cusolver("svd", a, full_matrices=False)
    return u, values, vh.conj().T


@kernel(
    flops=lambda a, x, adjoint: 2.0 * math.prod(a) * x[1],
    shapes=lambda a, x, adjoint: (a[adjoint], x[1]),
    fresh=True,
    efficiency=0.7,
)
def multiply_thin(a: Tile, x: Tile, adjoint: bool) -> Tile:
    """Return a x or aᴴ x for an x of few columns, without copying a."""
    if adjoint:
        a, x = a.T, x.conj()
    x, (rows, cols) = copy_as(x, a.dtype, "F"), a.shape
    product = namespace(a).empty((rows, x.shape[1]), a.dtype, order="F")
    is_by_rows = get_memory_order(a) == "C" and not is_on_gpu(a)
    step = max(_SLAB_ROWS, _SLAB_BYTES // (cols * a.itemsize)) if is_by_rows else rows
    for start in range(0, rows, step):
        blas.gemm(product[start : start + step], a[start : start + step], x, beta=0)
    return product.conj() if adjoint else product


@updating_kernel("a", flops=lambda a, *_: 300.0 * math.prod(a))
def add_noise(a: Tile, alpha: float, size: float, seed: int, i: int, j: int) -> Tile:
    """Return alpha a plus real normal noise of deviation `size`, seeded for tile (i, j)."""
    noise = np.random.default_rng([seed, i, j]).standard_normal(a.shape, a.real.dtype)
    noise *= size
    a *= alpha
    a += like(a, noise)
    return a


_merge_kernel = kernel(
    flops=lambda parts: len(parts) * parts[0][0], shapes=lambda parts: parts[0], fresh=True
)


@_merge_kernel
def merge_maxima(parts: list[Tile]) -> Tile:
    return namespace(parts[0]).stack(parts).max(axis=0)


@kernel(flops=lambda a, _: 100.0 * math.prod(a), shapes=lambda a, _: a[1:], fresh=True)
def find_leading_entries(a: Tile, peaks: Tile) -> Tile:
    """Return each column's first entry within `LEADING_RATIO` of its peak magnitude, or 0."""
    xp = namespace(a)
    return _select_first(a, xp.abs(a) >= LEADING_RATIO * peaks)


@_merge_kernel
def compute_phases(parts: list[Tile]) -> Tile:
    """Return the phases that make each column's first leading entry real and positive."""
    xp = namespace(parts[0])
    entries = xp.stack(parts)
    leading = _select_first(entries, entries != 0)
    return leading.conj() / xp.abs(leading)


def _select_first(a: Tile, mask: Tile) -> Tile:
    index = mask.argmax(axis=0), namespace(a).arange(a.shape[1])
    return a[index] * mask[index]


@updating_kernel("a")
def scale_columns(a: Tile, factors: Tile) -> Tile:
    a *= factors
    return a
