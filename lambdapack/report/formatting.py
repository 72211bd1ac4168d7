"""Formats quantities and labelled summaries."""

from __future__ import annotations

import html
from collections.abc import Iterable

from lambdapack.plan import Machine

#: The lines of a summary, by label.
SummaryFields = dict[str, str]

_PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z", "Y")
_DURATIONS = ((86400, "days"), (3600, "h"), (60, "min"))


def format_quantity(value: float, unit: str = "B") -> str:
    """Format `value` with three significant digits and an SI prefix."""
    power = 0
    while value >= 999.5 and power + 1 < len(_PREFIXES):
        value, power = value / 1000, power + 1
    return f"{value:.3g} {_PREFIXES[power]}{unit}"


def format_duration(seconds: float) -> str:
    for length, unit in _DURATIONS:
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def format_count(count: float, noun: str) -> str:
    return f"{round(count):,} {noun}" + "s" * (round(count) != 1)


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def format_machine(machine: Machine) -> str:
    workers = f"{format_count(machine.workers, 'worker')} of " * machine.cluster
    return workers + format_count(machine.threads, "thread")


def format_summary(title: str, fields: SummaryFields) -> str:
    width = max(map(len, fields), default=0) + 2
    lines = (
        f"{label:{width}}" + text.replace("\n", "\n" + " " * width)
        for label, text in fields.items()
    )
    return "\n".join([title, *lines])


def format_html(text: str) -> str:
    return f"<pre>{html.escape(text)}</pre>"
