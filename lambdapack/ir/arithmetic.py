"""The exact integer functions that expressions call when they are evaluated."""

import functools
from collections.abc import Callable
from operator import floordiv, getitem, index, mod
from typing import Any

MAX_POWER_BITS = 4096


def ceil_log(n: int, base: int = 2) -> int:
    """Return the least `depth` with `base ** depth >= n`, in exact arithmetic."""
    n, base = index(n), index(base)
    if base < 2:
        raise ValueError(f"ceil_log needs a base of at least 2, not {base}")
    depth, capacity = 0, 1
    while capacity < n:
        depth, capacity = depth + 1, capacity * base
    return depth


def power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError(f"{base} ** {exponent} is not an integer: write {base}.0 for a float")
    if (abs(base).bit_length() - 1) * exponent > MAX_POWER_BITS:
        raise ValueError(f"{base} ** {exponent} exceeds the limit of {MAX_POWER_BITS} bits")
    return base**exponent


def trips(start: int, stop: int, step: int) -> int:
    """Return `len(range(start, stop, step))`, the trip count, for integers of any size."""
    return max(0, -((start - stop) // step))


def lookup(table: Any, *indices: int) -> Any:
    """Return an element of nested tuples, or of a constant array."""
    try:
        return functools.reduce(getitem, indices, table) if type(table) is tuple else table[indices]
    except IndexError:
        raise ValueError(f"the index {list(indices)} is out of range") from None


def invoke(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function on numbers, such as `math.sqrt`."""
    try:
        return function(*args)
    except OverflowError as error:
        raise ValueError(error) from None


def _make_total(function: Callable[..., int]) -> Callable[..., int]:
    def evaluate_or_zero(*args: int) -> int:
        try:
            return function(*args)
        except (ZeroDivisionError, ValueError):
            return 0

    return evaluate_or_zero


#: As in Python, an undefined operation raises. The names are part of stored hashes.
STRICT_FUNCTIONS: dict[str, Any] = {
    f.__name__: f for f in (floordiv, mod, power, ceil_log, trips, lookup, invoke)
}

#: An undefined operation returns 0, since searches also try unreachable loop values.
TOTAL_FUNCTIONS: dict[str, Any] = {
    name: _make_total(function) for name, function in STRICT_FUNCTIONS.items()
}
