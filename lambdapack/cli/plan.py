"""`lambdapack plan`."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import click
import dask
import numpy as np

import lambdapack as lp
from lambdapack.cli.cluster import SMALL_JOB_BYTES, ClusterOptions, fits_in_memory
from lambdapack.cli.dry_run import create_placeholder, find_main_plan
from lambdapack.cli.examples import create_random_matrix
from lambdapack.cli.targets import CommandTarget, find_inspected_target
from lambdapack.config import get_setting
from lambdapack.plan import Machine, Plan
from lambdapack.report.plan_view import PlanView
from lambdapack.runtime.execution_context import make_hypothetical_context

_RATES = ("gflops", "bandwidth", "latency", "store")


def show_plan(
    name: str,
    settings: dict[str, Any],
    scheduler: str | None,
    kernel: tuple[str, ...],
    out: Path | None,
    **options: Any,
) -> None:
    target, cluster = find_inspected_target(name), ClusterOptions(scheduler)
    rates = {key: value for key in _RATES if (value := options.pop(key)) is not None}
    keywords = {key: options.pop(key) for key in ("tile", "recipe", "device")}
    workers, threads, memory = (options.pop(key) for key in ("workers", "threads", "memory"))
    inputs, settings = target.open_inputs(**options), target.example.settings | settings
    with cluster.create_client() if cluster.address else nullcontext():
        context = make_hypothetical_context(workers, threads, memory)
        inputs = _create_inputs(target, inputs, settings, bool(options["random"]), context.machine)
        call = partial(target.bind_arguments(inputs, settings), **keywords)
        local_memory = get_setting("memory", None if context.machine.cluster else memory)
        with dask.config.set({"lambdapack.memory": local_memory}):
            plan = find_main_plan(call, context)
        if plan is None:
            raise click.UsageError(f"{name} runs no program on these inputs")
        if target.is_routine and plan.program.name != name:
            click.echo(f"The main program of {name} on these inputs is shown.", err=True)
        kernel_rates = _parse_kernel_rates(plan, kernel)
        view = PlanView(plan, lp.Rates(kernels=kernel_rates, **rates), context.client)
        click.echo(view)
        if out:
            view.save(out)
            click.echo(f"wrote {out}", err=True)


def _create_inputs(
    target: CommandTarget,
    inputs: list[Any],
    settings: dict[str, Any],
    is_random: bool,
    machine: Machine,
) -> list[Any]:
    """Return the inputs in the form that `run` passes. Shapes are removed from `settings`."""
    is_lu_solve = target.is_routine and target.name == "lu_solve"
    inputs = [inputs[0], inputs[-1]] if is_lu_solve else inputs
    is_generated = [is_random] * len(inputs)
    # A routine's matrices have the names that its programs give them.
    for index, name in enumerate("AB"[: len(inputs)] if target.is_routine else target.matrices):
        if name in settings:
            shape, is_generated[index] = tuple(np.atleast_1d(settings.pop(name)).tolist()), True
            inputs[index] = create_random_matrix("general", shape, inputs[0].dtype, index)
    if fits_in_memory(inputs, machine):
        is_local = not machine.cluster and target.estimate_bytes(inputs, settings) < SMALL_JOB_BYTES
        inputs = [
            create_placeholder(x.shape, x.dtype, None if is_local else x.chunks)
            if is_local or is_persisted
            else x
            for x, is_persisted in zip(inputs, is_generated)
        ]
    return [inputs[0], np.arange(len(inputs[0])), inputs[1]] if is_lu_solve else inputs


def _parse_kernel_rates(plan: Plan, pairs: tuple[str, ...]) -> dict[str, float]:
    statements = (*plan.job.program.statements, *plan.program.statements)
    names = dict.fromkeys(statement.kernel.name for statement in statements)
    rates = {}
    for name, _, rate in (pair.partition("=") for pair in pairs):
        if name not in names or not rate.replace(".", "", 1).isdecimal():
            raise click.UsageError(f"--kernel takes NAME=GFLOPS, for one of: {', '.join(names)}")
        rates[name] = float(rate)
    return rates
