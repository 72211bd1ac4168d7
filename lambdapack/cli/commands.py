"""Each command's options. Its module is imported only when it runs, so that --help is fast."""

import signal
import sys
from traceback import format_exception
from typing import Any

import click

from lambdapack.cli import options
from lambdapack.cli.options import (
    POSITIVE_INT,
    OutputPath,
    parse_seconds,
    shape_option,
    size_option,
)
from lambdapack.errors import LambdapackError

#: Errors whose messages explain themselves.
_USER_ERRORS = (LambdapackError, ValueError, TypeError, OSError, ImportError)
#: For each option, the text in an error message that calls for it.
_OPTION_HINTS = {
    "overwrite": "pass overwrite=",
    "header": "pass header=",
    "decimal": "pass decimal=",
    "tile": "smaller tile=",
    "out": "out= needs",
    "memory": "lambdapack.memory",
    "scratch": "lambdapack.scratch",
    "set": "missing a required argument",
}
_GRAPH_SUFFIXES = (".html", ".svg", ".dot", ".json")
_EPILOG = "NAME is a routine of lambdapack.linalg, such as cholesky or solve, or FILE.py:PROGRAM."


class _ErrorReportingCommand(click.Command):
    """Reports an error in a few lines."""

    def invoke(self, ctx: click.Context) -> object:
        # Batch schedulers stop a job this way, and its workers and scratch files should go too.
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, previous))
        try:
            return super().invoke(ctx)
        except (click.ClickException, BrokenPipeError):
            raise
        except Exception as error:
            if ctx.find_root().params["traceback"]:
                raise
            raise click.ClickException(self._format_error(error)) from error

    def _format_error(self, error: Exception) -> str:
        if isinstance(error, SyntaxError):
            return f"{error.filename}, line {error.lineno}: {error.msg}"
        if not isinstance(error, _USER_ERRORS):
            _, location, *message = format_exception(error, limit=-1, chain=False)
            return "".join([*message, "raised in\n", location]).rstrip()
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
        flags = [flag for parameter in self.params for flag in parameter.opts]
        mentioned = [f"--{name}" for name, words in _OPTION_HINTS.items() if words in text]
        if hint := " or ".join(flag for flag in mentioned if flag in flags):
            text += f"\nOn the command line, use {hint}."
        return text


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="lambdapack")
@click.option("--traceback", is_flag=True, help="Show where an error was raised.")
def main(traceback: bool) -> None:
    """Blocked linear algebra, written as Python loops and run on Dask."""
    if "dask.array" not in sys.modules:
        import dask.config

        # Residuals need matrix products, which Dask's array expressions lack.
        dask.config.set({"array.query-planning": False})


main.command_class = _ErrorReportingCommand


@main.command(epilog=_EPILOG)
@options.target
@options.random_inputs
@click.option("-o", "--out", multiple=True, metavar="PATH", help="Save a result. Repeat for each.")
@click.option("--overwrite", is_flag=True, help="Replace results that exist.")
@options.call
@click.option("--checkpoint", metavar="DIRECTORY", help="Save progress, and resume from it.")
@click.option("--trace", type=OutputPath(".html", ".json"), help="Save a .html or .json trace.")
@options.cluster
@click.option("--scratch", metavar="DIRECTORY", help="For tiles that do not fit in memory.")
@options.files
def run(**arguments: Any) -> None:
    """Run NAME on files, or on random matrices."""
    from lambdapack.cli.run import run_target

    run_target(**arguments)


@main.command(epilog=_EPILOG)
@options.target
@shape_option("--grid", default="8", help="The number of tiles.  [default: 8]")
@click.option("--tile", type=POSITIVE_INT, default=1024, show_default=True, help="Tile size.")
@click.option("-o", "--out", type=OutputPath(*_GRAPH_SUFFIXES), help=", ".join(_GRAPH_SUFFIXES))
@click.option("--ssa", is_flag=True, help="Print the SSA form.")
@click.option("--symbolic", is_flag=True, help="Show statements in place of tasks.")
@click.option("--around", metavar="TASK", help="Show one task's neighbours: gemm:k=1,i=5,j=2.")
@click.option("--depth", type=POSITIVE_INT, default=2, show_default=True, help="Of --around.")
@click.option("--recipe", metavar="FILE|default", help="Show the Dask tasks after this recipe.")
def graph(**arguments: Any) -> None:
    """Summarise or draw the task graph of NAME.

    Nothing is run. To give another matrix a grid of its own, write --set B=8,2.
    """
    from lambdapack.cli.graph import show_graph

    show_graph(**arguments)


@main.command(epilog=_EPILOG)
@options.target
@options.random_inputs
@options.call
@click.option("--workers", type=POSITIVE_INT, help="Plan for a cluster. By default, local threads.")
@click.option("--threads", type=POSITIVE_INT, help="Per worker.  [default: 1 with --workers]")
@options.memory
@click.option("--scheduler", metavar="ADDRESS", help="Take workers and rates from this cluster.")
@click.option("--gflops", type=float, help="One thread's float64 GEMM. By default it is measured.")
@click.option("--kernel", multiple=True, metavar="NAME=GFLOPS", help="One kernel's rate.")
@size_option("--bandwidth", help="Network bytes per second.  [default: 1.25GB]")
@click.option("--latency", type=parse_seconds, metavar="TIME", help="Network.  [default: 200us]")
@size_option("--store", help="Scratch bytes per second.  [default: 2GB]")
@click.option("-o", "--out", type=OutputPath(".html"), help="Also write an .html page.")
@options.files
def plan(**arguments: Any) -> None:
    """Predict the time, memory and traffic of NAME.

    Nothing is run. Sizes come from the matrices in PATHS, or from --random. To give another matrix
    a shape of its own, write --set B=8192,16.
    """
    from lambdapack.cli.plan import show_plan

    show_plan(**arguments)


@main.command(epilog=_EPILOG)
@options.target
@options.random_inputs
@click.option("--budget", type=float, default=60, help="Seconds.  [default: 60]")
@click.option("-o", "--out", type=OutputPath(), help="Save the recipe.")
@click.option("--numpy", is_flag=True, help="Tune for calls on NumPy arrays with no cluster.")
@options.cluster
def tune(**arguments: Any) -> None:
    """Find the fastest tiles and recipe for NAME, and record them."""
    from lambdapack.cli.tune import tune_target

    tune_target(**arguments)
