"""`lambdapack tune`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import lambdapack as lp
from lambdapack.cli.cluster import ClusterOptions
from lambdapack.cli.targets import find_target
from lambdapack.storage import gather_array


def tune_target(
    name: str,
    settings: dict[str, Any],
    budget: float,
    out: Path | None,
    numpy: bool,
    **options: Any,
) -> None:
    cluster, target = ClusterOptions.pop_from(options), find_target(name)
    if not options["random"]:
        raise click.UsageError("give the size to tune for: --random N")
    if numpy and (cluster.workers or cluster.address):
        raise click.UsageError("--numpy tunes with no cluster: omit --scheduler and --workers")
    cluster = replace(cluster, scheduler="threads") if numpy else cluster
    inputs = target.open_inputs((), **options)
    settings = target.example.settings | settings
    job_bytes = target.estimate_bytes(inputs, settings)
    with cluster.activate(inputs, job_bytes, persist=not numpy) as inputs:
        inputs = [*map(gather_array, inputs)] if numpy else inputs
        call = target.bind_arguments(inputs, settings)
        result = lp.tune(call, budget=budget, report=click.echo)
    click.echo(f"{target.name}: {result}\n{result.recipe}")
    for record in result.records:
        click.echo(f"recorded in {record}")
    if out:
        result.recipe.save(out)
        click.echo(f"saved {out}")
