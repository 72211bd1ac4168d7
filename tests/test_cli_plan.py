"""`lambdapack plan` and `graph` show the tiles and recipe of a real run."""

import dask
import pytest
from test_report_graphs import run_cli

import lambdapack as lp
from lambdapack import programs
from lambdapack.algorithms import elementwise
from lambdapack.cli import cluster
from lambdapack.cli import plan as plan_command
from lambdapack.plan import make_plan, rules
from lambdapack.runtime.recording import record_runs

ROUTINES = [name for name in lp.linalg.__all__ if name.islower()]


@pytest.fixture(autouse=True)
def lower_thresholds(monkeypatch):
    """Small matrices get the choices of large ones."""
    for module in cluster, plan_command:
        monkeypatch.setattr(module, "SMALL_JOB_BYTES", 0)
    monkeypatch.setattr(rules, "MIN_PARALLEL_PANEL_ORDER", 100)
    monkeypatch.setattr(rules, "PANEL_WIDTH_RANGE", (100, 1000))
    for name in "eigvalsh", "svdvals":
        cost = rules.DecompositionCost(crossover_order=100)
        monkeypatch.setitem(rules.DECOMPOSITION_COSTS, name, cost)
    with dask.config.set({"lambdapack.task-seconds": 1e-6, "num_workers": 2}):
        yield


def get_shown_plan(monkeypatch, *args):
    plans = []
    monkeypatch.setattr(plan_command, "PlanView", lambda plan, *_: plans.append(plan))
    run_cli("plan", *args)
    return plans[0]


def find_recorded_plan(program, *args):
    with record_runs() as runs:
        run_cli("run", *args)
    return next(run.plan for run in runs if run.plan.job.program is program)


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"{name} --random 300" for name in ROUTINES),
        "solve --random 300 --set refine=True",
        "qr --random 4000x20",
        "polar --random 100 --tile 50",
    ],
)
@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_plan_matches_a_recorded_run(arguments, on_cluster, monkeypatch, request):
    address = (
        request.getfixturevalue("shared_cluster").scheduler.address if on_cluster else "threads"
    )
    args = *arguments.split(), "--scheduler", address
    shown = get_shown_plan(monkeypatch, *args)
    recorded = find_recorded_plan(shown.job.program, *args)
    assert shown.machine == recorded.machine and shown.machine.cluster == on_cluster
    assert (shown.tiles, shown.job.recipe) == (recorded.tiles, recorded.job.recipe)
    assert (shown.tier, shown.call_counts) == (recorded.tier, recorded.call_counts)
    assert shown.layout.dtypes == recorded.layout.dtypes


@pytest.mark.parametrize("name", ROUTINES)
def test_a_graph_matches_a_recorded_run(name, monkeypatch):
    jobs = []
    monkeypatch.setattr(programs, "make_plan", lambda job: jobs.append(job) or make_plan(job))
    run_cli("graph", name, "--grid", 2, "--tile", 16, "--recipe", "default")
    shown, args = make_plan(jobs[0]), (name, "--random", 32, "--tile", 16, "--scheduler", "threads")
    recorded = find_recorded_plan(shown.job.program, *args)
    assert (shown.tiles[0], shown.job.recipe.steps) == (
        recorded.tiles[0],
        recorded.job.recipe.steps,
    )


def test_planning_counts_the_tiles_that_a_program_returns_unwritten():
    plan = elementwise.shift_diagonal.plan((6400, 6400), 1.0, tile=64)
    assert plan.planning_seconds == pytest.approx(100**2 * plan.machine.planning_seconds_per_page)


def test_a_plan_takes_a_routine_argument_and_a_shape(monkeypatch):
    settings = "--set", "assume_a=pos"
    assert (
        get_shown_plan(monkeypatch, "solve", "--random", 300, *settings).program.name == "cholesky"
    )
    plan = get_shown_plan(monkeypatch, "matmul", "--random", 300, "--set", "B=300,16")
    assert plan.job.operands[1].shape == (300, 16)
