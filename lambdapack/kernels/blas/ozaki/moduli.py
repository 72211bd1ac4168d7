"""The moduli, the constants that follow from them, and how many a product needs."""

from __future__ import annotations

import functools
import math

import numpy as np

#: Pairwise coprime, and small enough for a symmetric residue to fit an int8.
MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193, 191, 181)
#: The most products of two int8 values whose sum fits an int32, as a multiple of 128.
MAX_INNER_SIZE = 2**17 - 128
#: The limit on an entry's root-mean-square error over its entry of |A||B|, in unit roundoffs.
#: A product in floating point has about 0.45.
ERROR_TOLERANCE = 2.0
#: The `overlap` of factors with normally distributed entries, as `bound_overlap` bounds it.
TYPICAL_OVERLAP = 0.25

# A word times a residue, summed over all moduli, is exact in a double.
_WORD_BITS = 39
_LIMB = 2**36
# Moduli beyond this many more than usual would take longer than they save.
_MAX_EXTRA_MODULI = 4


@functools.cache
def get_norm_limit(modulus_count: int) -> float:
    """The largest 2-norm of a scaled row: a dot product must be under half the moduli's product."""
    return 0.999 * math.sqrt(math.prod(MODULI[:modulus_count]) / 2)


def bound_overlap(left_cosine: float, right_cosine: float) -> float:
    """A lower bound on |a|·|b| / (‖a‖ ‖b‖), from the cosines of |a| and |b| with a vector of ones.

    The angle between two vectors is at most the sum of their angles to a third.
    """
    return math.cos(math.acos(min(left_cosine, 1)) + math.acos(min(right_cosine, 1)))


@functools.cache
def get_count_range(dtype: np.dtype) -> range:
    """The numbers of moduli in use for `dtype`. The first suffices for evenly sized entries."""
    first = next(n for n in range(1, len(MODULI)) if _is_accurate(n, TYPICAL_OVERLAP, dtype))
    return range(first, first + _MAX_EXTRA_MODULI + 1)


def select_modulus_count(overlap: float, dtype: np.dtype) -> int | None:
    """The fewest moduli for entries with |a|·|b| ≥ overlap ‖a‖ ‖b‖, or None if too many."""
    return next((n for n in get_count_range(dtype) if _is_accurate(n, overlap, dtype)), None)


def _is_accurate(modulus_count: int, overlap: float, dtype: np.dtype) -> bool:
    # Rounding errors in both rows have variance 1/12, and a scaled norm is over half the limit.
    error = math.sqrt(2 / 12) / (get_norm_limit(modulus_count) / 2)
    return error <= ERROR_TOLERANCE * float(np.finfo(dtype).epsneg) * overlap


@functools.cache
def build_macros(modulus_count: int) -> tuple[tuple[str, str], ...]:
    """The constants of `residues.cu`."""
    moduli = MODULI[:modulus_count]
    product = math.prod(moduli)
    word_count = -(-product.bit_length() // _WORD_BITS)

    def format_words(value: int) -> str:
        shifts = range(_WORD_BITS * (word_count - 1), -1, -_WORD_BITS)
        return ", ".join(f"{(value >> shift) % 2**_WORD_BITS}.0" for shift in shifts)

    # Weight l is 1 modulo moduli[l], and 0 modulo the others.
    weights = [product // modulus * pow(product // modulus, -1, modulus) for modulus in moduli]
    macros = {
        "MODULUS_COUNT": modulus_count,
        "MODULI": ", ".join(map(str, moduli)),
        "NORM_LIMIT": get_norm_limit(modulus_count),
        "LIMB": float(_LIMB),
        "LIMB_RESIDUES": ", ".join(str(_LIMB % modulus) for modulus in moduli),
        "WORD": float(2**_WORD_BITS),
        "WORD_COUNT": word_count,
        "WEIGHT_WORDS": ", ".join(f"{{{format_words(weight)}}}" for weight in weights),
        "RANGE": float(product),
        "RANGE_WORDS": format_words(product),
    }
    return tuple((name, str(value)) for name, value in macros.items())
