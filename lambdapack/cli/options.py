"""The options that several commands share, and the parsers of their values."""

import ast
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

MAX_DIGITS = 14
POSITIVE_INT = click.IntRange(min=1)
_LITERAL_ALIASES = {"true": "True", "false": "False", "inf": "1e999", "-inf": "-1e999"}


def parse_shape(text: str) -> tuple[int, int]:
    parts = text.lower().split("x")
    if len(parts) > 2 or not all(part.isdecimal() for part in parts):
        raise ValueError(f"write N or MxN, not {text!r}")
    if max(map(len, parts)) > MAX_DIGITS:
        raise ValueError(f"a size has at most {MAX_DIGITS} digits, not {text!r}")
    return int(parts[0]), int(parts[-1])


def parse_size_or_shape(text: str) -> int | tuple[int, int]:
    return parse_shape(text) if "x" in text.lower() else parse_shape(text)[0]


def parse_byte_count(text: str) -> int:
    from dask.utils import parse_bytes

    with suppress(ValueError, OverflowError):
        if (byte_count := parse_bytes(text.removesuffix("/s"))) > 0:
            return byte_count
    raise ValueError(f"write a size such as 4GB or 512MiB, not {text!r}")


def parse_seconds(text: str) -> float:
    from dask.utils import parse_timedelta

    try:
        return parse_timedelta(text)
    except (KeyError, ValueError, IndexError):
        raise ValueError(f"write a time such as 200us or 1ms, not {text!r}") from None


class OutputPath(click.Path):
    """A path that is validated before the work that ends by writing it."""

    def __init__(self, *suffixes: str) -> None:
        super().__init__(dir_okay=False, writable=True, path_type=Path)
        self._suffixes = suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path: Any = super().convert(value, param, ctx)
        if self._suffixes and path.suffix.lower() not in self._suffixes:
            self.fail(f"{path} must end in one of {', '.join(self._suffixes)}", param, ctx)
        if not path.absolute().parent.is_dir():
            self.fail(f"there is no directory {path.parent}", param, ctx)
        return path


def _parse_settings(context: Any, option: Any, pairs: Sequence[str]) -> dict[str, Any]:
    settings = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"write NAME=VALUE, not {pair!r}")
        try:
            settings[name] = ast.literal_eval(_LITERAL_ALIASES.get(text, text))
        except (ValueError, SyntaxError):
            settings[name] = text
    return settings


def _combine_decorators(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


shape_option = partial(click.option, type=parse_size_or_shape, metavar="N|MxN")
size_option = partial(click.option, type=parse_byte_count, metavar="SIZE")

target = _combine_decorators(
    click.argument("name"),
    click.option(
        "--set",
        "settings",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_parse_settings,
        help="An argument that is not a matrix, such as lower=True. May be repeated.",
    ),
)
random_inputs = _combine_decorators(
    click.option("--random", type=parse_shape, metavar="N|MxN", help="Use random inputs."),
    click.option(
        "--dtype",
        type=click.Choice(["float32", "float64", "complex64", "complex128"]),
        help="The dtype of random inputs.  [default: float64]",
    ),
)
files = _combine_decorators(
    click.argument("paths", nargs=-1),
    click.option("--header", type=int, help="CSV: lines above the data."),
    click.option("--delimiter", help="CSV: the character between values."),
    click.option("--decimal", type=click.Choice([".", ","]), help="CSV: the decimal mark."),
)
call = _combine_decorators(
    shape_option("--tile", help="Tile size. By default the planner chooses it."),
    click.option("--recipe", metavar="FILE|default", help="The steps to apply to the program."),
    click.option("--device", type=click.Choice(["cpu", "cuda"]), help="Where kernels run."),
)
memory = size_option("--memory", help="The memory limit per worker, such as 4GB.")
cluster = _combine_decorators(
    click.option(
        "--scheduler",
        metavar="ADDRESS|threads",
        help="An existing cluster, or this process. By default, a large job starts a cluster.",
    ),
    click.option("--workers", type=POSITIVE_INT, help="Start a cluster of this many processes."),
    click.option("--threads", type=POSITIVE_INT, help="Threads per worker."),
    memory,
)
