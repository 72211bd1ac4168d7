"""Defines programs from text, and compares their runs with sequential Python."""

import itertools
import math

import numpy as np
import scipy.linalg
from random_programs import load

import lambdapack as lp

_NAMES = {"f": lp.kernels.add, "itertools": itertools, "math": math, "sl": scipy.linalg}


def define_program(body, parameters="A: lp.Tiles", **names):
    lines = "".join(f"    {line}\n" for line in body.strip().splitlines())
    return load(f"@lp.program\ndef subject({parameters}):\n{lines}", **_NAMES | names)


def assert_matches_sequential(subject, *args, tile=2, epsilons=0, options=None, **kwargs):
    """Types must be equal, and values within `epsilons` multiples of the largest one's rounding."""
    result = subject(*args, tile=tile, **kwargs, **options or {})
    expected = subject.sequential(*args, tile=tile, **kwargs)
    pairs = zip(*(x if isinstance(x, tuple) else [x] for x in (result, expected)), strict=True)
    for actual, reference in pairs:
        reference, tolerance = np.asarray(reference), 0
        if epsilons and reference.dtype.kind in "fc":
            scale = np.abs(reference[np.isfinite(reference)]).max(initial=0)
            tolerance = epsilons * np.finfo(reference.dtype).eps * scale
        np.testing.assert_allclose(actual, reference, rtol=0, atol=tolerance, strict=True)
    return result
