"""The R of a tall matrix's QR factorization, by a binary tree over its rows of tiles."""

import numpy as np
from launch import launch

import lambdapack as lp


@lp.program
def tall_r(A):
    assert A.grid[1] == 1
    n = A.grid[0]
    depth = lp.ceil_log(n, 2)
    S = lp.pages()
    for i in range(n):
        S[0, i] = np.linalg.qr(A[i, 0], mode="r")
    for level in range(depth):
        width = (n - 1) // 2**level + 1
        for i in range((width + 1) // 2):
            children = S[level, 2 * i : min(2 * i + 2, width)]
            S[level + 1, i] = np.linalg.qr(np.vstack(children), mode="r")
    return S[depth, 0]


if __name__ == "__main__":
    with launch(__doc__, size=200_000) as m:
        a = np.random.default_rng(0).standard_normal((m, min(m, 64)))
        r = tall_r(a)
    residual = np.linalg.norm(r.T @ r - a.T @ a) / np.linalg.norm(a) ** 2
    print(f"relative residual {residual:.1e}")
    assert residual < 1e-13
