"""The result of `program.plan()`: the plan and a prediction of its run."""

from __future__ import annotations

import functools
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lambdapack.plan import Plan, StorageTier
from lambdapack.report import exports, graph_drawing, page, svg
from lambdapack.report.dataflow_prediction import get_prediction_class
from lambdapack.report.formatting import (
    SummaryFields,
    format_count,
    format_duration,
    format_html,
    format_machine,
    format_quantity,
    format_shape,
    format_summary,
)
from lambdapack.report.prediction import Prediction
from lambdapack.report.rates import Rates
from lambdapack.report.timeline import Interval

if TYPE_CHECKING:
    from distributed import Client

_BARS, _BAR_COUNT = "▁▂▃▄▅▆▇█", 40
_PREDICTION_ATTRIBUTES = {
    *("seconds", "seconds_on", "work", "flops", "critical_seconds", "useful_workers"),
    *("network_bytes", "store_bytes", "peak_bytes", "profile", "is_scaled"),
}


class PlanView:
    """Exposes the attributes of its `Plan`, and of its `Prediction`, which is built lazily."""

    def __init__(self, plan: Plan, rates: Rates, client: Client | None) -> None:
        if not isinstance(rates, Rates):
            raise TypeError(f"rates must be an lp.Rates, not {rates!r}")
        self.plan, self.rates, self._client = plan, rates, client

    @cached_property
    def prediction(self) -> Prediction:
        return get_prediction_class(self.plan)(self.plan, self.rates, self._client)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(type(self), name):
            return object.__getattribute__(self, name)
        return getattr(self.prediction if name in _PREDICTION_ATTRIBUTES else self.plan, name)

    def save(self, path: exports.FilePath) -> None:
        """Write an HTML page with the parallelism, time by worker count, and any fused tasks."""
        file = exports.validate_output_path(path, (".html",))
        plan, prediction = self.plan, self.prediction
        times = np.linspace(0, prediction.critical_seconds, len(prediction.profile) + 1).tolist()
        workers = (2**power for power in range(prediction.useful_workers.bit_length() + 3))
        tabs = [
            page.build_curve_tab(
                "Parallelism",
                ("seconds, with unlimited workers", "calls that can run at once"),
                list(zip(times, [*prediction.profile, 0.0])),
                level=(plan.machine.total_thread_count, "threads in this plan"),
            ),
            page.build_curve_tab(
                "Time by workers",
                ("workers", "predicted seconds"),
                [(count, prediction.seconds_on(count)) for count in workers],
                level=(prediction.critical_seconds, "critical path"),
                logarithmic=True,
            ),
        ]
        tasks = sorted((task for _, task, _ in prediction.timeline), key=lambda task: task.number)
        if tasks and not plan.is_inline:
            tabs.append(page.build_timeline_tab("Simulated timeline", self._list_intervals()))
        tabs += page.build_task_tabs("Dask tasks after the recipe", plan, tasks)
        names = [site.kernel.name for site in plan.sites] + [task.name for task in tasks]
        colours = svg.assign_colours(names)
        text = page.render_page(self._title, self._summarize(), colours, tabs)
        file.write_text(text, encoding="utf-8")

    def __repr__(self) -> str:
        return format_summary(self._title, self._summarize(f"\n{self._draw_sparkline()}"))

    def _repr_html_(self) -> str:
        return format_html(repr(self))

    @property
    def _title(self) -> str:
        plan = self.plan
        pairs = zip(plan.program.inputs, plan.job.operands)
        inputs = ", ".join(f"{m.name}: {format_shape(o.shape)} {o.dtype}" for m, o in pairs)
        return f"{plan.program.name}({inputs}) on {format_machine(plan.machine)}"

    def _summarize(self, sparkline: str = "") -> SummaryFields:
        plan, prediction = self.plan, self.prediction
        seconds, call_summary = prediction.seconds, format_count(plan.call_count, "kernel call")
        if plan.is_dataflow:
            call_summary += ", which the workers schedule"
        elif not prediction.is_scaled:
            call_summary += f" in {format_count(len(prediction.timeline), 'task')}"
        flops, rate = prediction.flops, format_quantity(prediction.flops / (seconds or 1), "FLOP/s")
        busy = min(1.0, prediction.work / (seconds or 1) / plan.machine.total_thread_count)
        traffic = f"{format_quantity(prediction.network_bytes)} over the network"
        if plan.tier is StorageTier.DISK:
            traffic = f"{format_quantity(prediction.store_bytes)} to and from the scratch store"
        return {
            "time": f"{format_duration(seconds)}, {'modelled' if plan.is_dataflow else 'simulated'}"
            + " on smaller grids and scaled up" * prediction.is_scaled,
            "work": f"{format_quantity(flops, 'FLOP')} at {rate}, with threads {busy:.0%} busy",
            "tiles": f"{', '.join(map(format_shape, plan.tiles))}: {call_summary}",
            "memory": f"up to {format_quantity(prediction.peak_bytes)} of tiles"
            + " on each worker" * plan.machine.cluster,
            "moved": traffic,
            "parallelism": f"{np.mean(prediction.profile):,.1f} calls at once on average, "
            f"{max(prediction.profile):,.0f} at most{sparkline}",
            "more workers": f"do not help past {prediction.useful_workers:,} on these tiles: "
            f"the critical path takes {format_duration(prediction.critical_seconds)}",
            "rates": self._format_rates(),
        } | (self._summarize_gpu() if plan.job.uses_gpu else {})

    def _summarize_gpu(self) -> SummaryFields:
        plan = self.plan
        residence = "streamed from the host" if plan.streamed else "kept there"
        host_kernels = dict.fromkeys(site.kernel.name for site in plan.host_steps)
        size = format_quantity(plan.device_bytes)
        return {
            "gpu": f"up to {size} of tiles, {residence}; times are for CPUs",
            "on the host": ", ".join(host_kernels) or "no kernel",
        }

    def _draw_sparkline(self) -> str:
        profile = np.array(self.prediction.profile)
        parts = profile.reshape(_BAR_COUNT, -1).mean(axis=1)
        heights = np.rint(parts / (parts.max() or 1) * (len(_BARS) - 1)).astype(int)
        return "".join(_BARS[height] for height in heights)

    def _format_rates(self) -> str:
        rates, machine = self.rates, self.prediction.machine
        origin = "measured" if rates.gflops is None else "given"
        parts = [f"GEMM {format_quantity(machine.flop_rate, 'FLOP/s')} a thread ({origin})"]
        for name, gflops in rates.kernels.items():
            parts.append(f"{name} {format_quantity(gflops * 1e9, 'FLOP/s')}")
        parts.append(f"copies {format_quantity(machine.copy_rate, 'B/s')}")
        if self.plan.tier is StorageTier.DISK:
            parts.append(f"store {format_quantity(rates.store, 'B/s')}")
        elif machine.cluster:
            bandwidth = format_quantity(machine.network_rate, "B/s")
            parts.append(f"network {bandwidth} after {format_duration(machine.network_latency)}")
        return ", ".join(parts)

    def _list_intervals(self) -> list[Interval]:
        threads_per_worker = self.plan.machine.threads
        return [
            Interval(
                f"worker {thread // threads_per_worker}",
                f"thread {thread % threads_per_worker}",
                end - task.seconds,
                end,
                task.name,
                functools.partial(graph_drawing.describe_task, self.plan, task),
            )
            for end, task, thread in self.prediction.timeline
        ]
