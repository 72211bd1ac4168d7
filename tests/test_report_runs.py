"""Predictions of runs, and traces of real ones."""

import json
import time

import dask
import dask.array as da
import numpy as np
import pytest
from matrices import create_positive_definite
from random_programs import load
from test_report_graphs import CHOLESKY, run_cli

import lambdapack as lp
from lambdapack.plan import Machine, Plan, StorageTier
from lambdapack.report import dataflow_prediction, scaling
from lambdapack.report.timeline import Interval, downsample_intervals
from lambdapack.transforms import FuseChains, SetPlacement

RATES = lp.Rates(gflops=50)
#: Dask places the tasks of this recipe, so it has fused tasks on a cluster too.
FUSED_RECIPE = [FuseChains(), SetPlacement("free")]
MAP_PROGRAM = """
@lp.program
def subject(A: lp.Tiles, workers: int = 1):
    for i in range(workers * A.grid[0]):
        A[i // workers, 0] = step(A[i // workers, 0])
    return A
"""


def load_map_program(step):
    return load(MAP_PROGRAM, step=lp.kernel(step, flops=lambda a: 1e9, shapes=lambda a: a))


def test_a_prediction_runs_nothing_and_follows_the_rates():
    def step(a):
        raise AssertionError("the kernel ran")

    plan = load_map_program(step).plan((12, 1), tile=1, threads=4, rates=lp.Rates(1, {"step": 0.5}))
    assert plan.flops == 12e9
    assert plan.seconds == pytest.approx(3 * 2, rel=0.01)
    assert plan.critical_seconds == pytest.approx(2, rel=0.01)
    assert plan.useful_workers == 3
    assert plan.profile == pytest.approx([12] * len(plan.profile))
    assert plan.network_bytes == 0


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 4},
        {"workers": 4},
        {"workers": 4, "recipe": FUSED_RECIPE},
        {"workers": 2, "memory": "400MB"},
        {"tile": 6000},
    ],
)
def test_a_prediction_at_the_default_rates_equals_the_planner_estimate(options):
    rates = lp.Rates(Machine.flop_rate / 1e9, bandwidth=1e30, latency=0)
    view = CHOLESKY.plan((6000, 6000), rates=rates, **options)
    assert view.seconds == pytest.approx(view.plan.seconds, rel=1e-9)


def test_a_program_parameter_shadows_an_option():
    plan = load_map_program(np.negative).plan((4, 1), tile=1, workers=3)
    assert (plan.call_count, plan.machine.workers) == (12, 1)


def test_a_shape_plans_like_an_array():
    from_array = CHOLESKY.plan(np.empty((3000, 3000), "float32"), rates=RATES)
    assert repr(CHOLESKY.plan((3000, 3000), dtype="float32", rates=RATES)) == repr(from_array)


def test_rates_are_measured_where_the_job_would_run(scheduler):
    plan = CHOLESKY.plan((256, 256), tile=64)
    assert 1e7 < plan.prediction.machine.flop_rate < 1e13
    assert "(measured)" in plan._repr_html_()
    assert plan.machine.cluster == (scheduler == "cluster")


def plan_on_two_networks(**options):
    return [
        CHOLESKY.plan(
            (8192, 8192), workers=4, tile=1024, rates=lp.Rates(50, bandwidth=rate), **options
        )
        for rate in (1e15, 1e7)
    ]


def test_a_fused_task_waits_for_its_transfers():
    fast, slow = plan_on_two_networks(recipe=FUSED_RECIPE)
    # Each tile of the factor goes to at most the three other workers.
    assert 0.5 < slow.network_bytes / (36 * 8 * 1024**2) < 3
    assert slow.work - fast.work == pytest.approx(slow.network_bytes / 1e7)
    assert slow.seconds > fast.seconds


def test_dataflow_transfers_occupy_links_and_no_threads():
    fast, slow = plan_on_two_networks()
    # Each tile of the input also goes to its first reader.
    assert 1.5 < slow.network_bytes / (36 * 8 * 1024**2) < 4
    assert slow.work == fast.work
    assert slow.seconds > slow.network_bytes / 4 / 1e7 > fast.seconds


def test_a_dataflow_plan_follows_the_rates_and_creates_no_fused_task(monkeypatch, tmp_path):
    monkeypatch.delattr(Plan, "iter_batches")
    source = MAP_PROGRAM.replace("workers", "repeats")
    program = load(source, step=lp.kernel(np.negative, flops=lambda a: 1e9, shapes=lambda a: a))
    view = program.plan((120, 1), tile=1, workers=4, rates=lp.Rates(1, {"negative": 0.5}))
    assert view.is_dataflow
    assert view.seconds == view.seconds_on(4) == pytest.approx(30 * 2, rel=0.01)
    assert view.seconds_on(8) == pytest.approx(15 * 2, rel=0.01)
    assert view.critical_seconds == pytest.approx(2, rel=0.01)
    assert view.peak_bytes == view.dataflow.peak_bytes
    view.save(tmp_path / "plan.html")
    assert "task" not in repr(view)
    assert "Dask tasks" not in (tmp_path / "plan.html").read_text()


def plan_twice(name, grid, **options):
    program = getattr(lp.algorithms, name)
    shapes = [(grid * 2048,) * 2] * len(program.ir.inputs)
    return [program.plan(*shapes, tile=2048, rates=RATES, **options) for _ in "ab"]


@pytest.mark.parametrize(
    ("name", "grid", "workers"),
    [("cholesky", 36, 16), ("cholesky", 36, 144), ("lu", 36, 4), ("matmul", 18, 16)],
)
def test_extrapolation_matches_the_full_simulation(name, grid, workers, monkeypatch):
    whole, scaled = plan_twice(name, grid, workers=workers, recipe=FUSED_RECIPE)
    assert not whole.is_scaled
    monkeypatch.setattr(scaling, "MAX_LISTED_CALLS", 0)
    monkeypatch.setattr(scaling, "MAX_MODEL_CALLS", 1000)
    assert scaled.is_scaled
    assert scaled.flops == pytest.approx(whole.flops, rel=0.03)
    for metric in "seconds", "critical_seconds", "network_bytes":
        assert getattr(scaled, metric) == pytest.approx(getattr(whole, metric), rel=0.2), metric


@pytest.mark.parametrize(
    ("name", "grid", "workers"), [("cholesky", 36, 16), ("cholesky", 60, 13), ("matmul", 18, 16)]
)
def test_extrapolation_matches_the_dataflow_model(name, grid, workers, monkeypatch):
    monkeypatch.setattr(scaling, "MAX_LISTED_CALLS", 0)
    monkeypatch.setattr(scaling, "MAX_MODEL_CALLS", 1000)
    whole, scaled = plan_twice(name, grid, workers=workers)
    assert whole.is_dataflow and not whole.is_scaled
    monkeypatch.setattr(dataflow_prediction, "MAX_COUNTED_CALLS", 0)
    assert scaled.is_scaled
    assert scaled.seconds == pytest.approx(whole.seconds, rel=0.1)
    for metric in "network_bytes", "peak_bytes":
        assert getattr(scaled, metric) == pytest.approx(getattr(whole, metric), rel=0.3), metric


def test_a_plan_of_billions_of_calls_is_never_counted():
    view = CHOLESKY.plan((10**6, 10**6), tile=256, workers=512, rates=RATES)
    assert "scaled up" in repr(view) and "dataflow" not in vars(view.plan)
    assert 1 < view.peak_bytes / (8e12 / 512) < 6


def test_a_million_rows_on_512_workers():
    text = run_cli("plan", "cholesky", "--random", 10**6, "--workers", 512, "--gflops", 50)
    hours = float(text.split("time")[1].split(" h, modelled")[0])
    assert 0.99 <= hours / (1e18 / 3 / 512 / 50e9 / 3600) < 1.15
    assert "333 PFLOP" in text


def test_an_out_of_core_job_counts_store_traffic():
    plan = CHOLESKY.plan((16384, 16384), workers=2, memory="512MB", rates=RATES)
    assert plan.tier is StorageTier.DISK and plan.peak_bytes < 512e6
    assert plan.store_bytes > 8 * 16384**2
    assert "scratch store" in repr(plan)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "either files or --random"),
        (["--random", 64, "--gflops", 0], "must be a positive number"),
        (["--random", 64, "--kernel", "getrf=3"], "one of: potrf"),
        (["--random", 64, "--latency", "soon"], "such as 200us"),
        (["--random", 64, "--bandwidth", "fast"], "fast"),
        (["--random", 64, "-o", "plan.svg"], "must end in"),
    ],
)
def test_invalid_options_name_their_cause(args, message):
    assert message in run_cli("plan", "cholesky", *args, expect_failure=True)


def test_empty_jobs_have_reports(tmp_path):
    with lp.trace() as trace:
        pass
    for report in trace, CHOLESKY.plan((0, 0), rates=RATES), CHOLESKY.graph(A=(0, 0)):
        report.save(tmp_path / "page.html")
        assert "<pre>" in report._repr_html_()
    assert trace.seconds == 0 == sum(trace.split.values())


def test_a_graph_on_a_cluster_shows_the_calls_after_the_recipe(client):
    summary = CHOLESKY.graph(A=(4, 4)).summary(recipe=[FuseChains()])
    assert "20 kernel calls" in summary and "Dask task" not in summary


def test_a_trace_accounts_for_every_call(scheduler, tmp_path):
    with lp.trace() as trace:
        CHOLESKY(create_positive_definite(256), tile=64)
    CHOLESKY(create_positive_definite(8))
    calls = {name: total.calls for name, total in trace.kernels.items()}
    assert calls == {"potrf": 4, "trsm": 6, "syrk": 6, "gemm": 4}
    assert sum(total.flops for total in trace.kernels.values()) == pytest.approx(256**3 / 3)
    assert trace.rates.kernels.keys() == calls.keys()
    assert ("20 kernel calls on" in repr(trace)) == (scheduler == "cluster")

    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tasks = [event for event in events if "calls" in event["args"]]
    assert sum(len(task["args"]["calls"]) for task in tasks) == 20
    assert all(0 <= task["ts"] / 1e6 < trace.seconds for task in tasks)


def test_a_trace_records_transfers_between_workers(client, tmp_path):
    first, second = (
        client.persist(da.full((64, 64), float(n)), workers=[worker])
        for n, worker in enumerate(client.nthreads())
    )
    with lp.trace() as trace:
        lp.algorithms.matmul(first, second, tile=32)
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    sources = {event["args"]["from"] for event in events if event["name"] == "(transfer)"}
    assert sources and sources <= client.nthreads().keys()
    assert trace.split["transfer"] > 0


def test_waiting_on_a_chain_is_idle_time():
    def step(a):
        time.sleep(0.02)
        return a

    with dask.config.set(num_workers=4), lp.trace() as trace:
        load_map_program(step)(np.ones((1, 1)), workers=5, tile=1, recipe=[])
    assert 0.1 <= trace.split["compute"] <= trace.seconds
    assert sum(trace.split.values()) == pytest.approx(4 * trace.seconds)
    assert trace.split["idle"] >= 3 * trace.split["compute"]


def test_a_failed_run_keeps_its_trace(scheduler, tmp_path):
    a = create_positive_definite(64)
    a[-1, -1] = -1
    with pytest.raises(np.linalg.LinAlgError), lp.trace() as trace:
        CHOLESKY(a, tile=16, recipe=[])
    trace.save(tmp_path / "trace.html")
    assert trace.kernels["potrf"].calls == 3


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [([SetPlacement("free")], {"potrf", "trsm", "syrk", "gemm"}), ([], {"cholesky"})],
)
def test_task_prefixes_are_kernel_or_program_names(client, recipe, expected):
    CHOLESKY(create_positive_definite(64), tile=16, recipe=recipe)
    prefixes = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.task_prefixes))
    assert expected <= set(prefixes)


def test_a_long_timeline_is_downsampled_and_keeps_its_endpoints():
    merged = downsample_intervals([Interval("w", "t", i, i + 1, "gemm") for i in range(1000)], 30)
    assert len(merged) <= 30
    assert (merged[0].start, merged[-1].stop) == (0, 1000)
    assert sum(interval.details()["joins"] for interval in merged) == 1000
