"""Compares predicted and measured times, and measures the cost of tracing and of a large plan."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import median
from typing import Any

import harness
import jobs

import lambdapack as lp

PARTS = ["accuracy", "trace", "huge"]


@dataclass(frozen=True)
class PredictionCase:
    job: harness.BenchmarkJob
    program: Any
    #: A layout of a cluster's workers, or None for this process's threads.
    layout: str | None

    @property
    def title(self) -> str:
        return f"{self.job.title}, {f'cluster of {self.layout}' if self.layout else 'no cluster'}"


def list_cases(n: int) -> list[PredictionCase]:
    programs, order = lp.algorithms, 3 * n // 8
    return [
        PredictionCase(jobs.make_cholesky_job(n), programs.cholesky, None),
        PredictionCase(jobs.make_cholesky_job(n), programs.cholesky, "processes"),
        PredictionCase(jobs.make_product_job(n // 2), programs.matmul, "threads"),
        PredictionCase(jobs.make_lu_job(3 * n // 4), programs.lu, None),
        PredictionCase(
            jobs.make_qr_job(harness.RandomMatrix((order, order)), f"{order}×{order}"),
            programs.qr,
            None,
        ),
    ]


def time_run(case: PredictionCase, inputs: list[Any], context: Any) -> float:
    start = time.perf_counter()
    with context:
        result = harness.persist_and_wait(case.program(*inputs))
    seconds = time.perf_counter() - start
    harness.require_accuracy(case.title, case.job.residual(result, *inputs))
    return seconds


def measure_medians(
    case: PredictionCase, repeats: int, *timers: Callable[[PredictionCase, list[Any]], float]
) -> list[float]:
    """Return each timer's median. They run in turn, after one warm-up round."""
    with harness.start_cluster(case.layout) if case.layout else nullcontext():
        inputs = harness.persist_and_wait([matrix.to_dask() for matrix in case.job.inputs])
        rounds = [[timer(case, inputs) for timer in timers] for _ in range(1 + repeats)]
    return [median(column) for column in zip(*rounds[1:])]


def predict_seconds(case: PredictionCase, inputs: list[Any]) -> float:
    return case.program.plan(*inputs).seconds


def time_untraced(case: PredictionCase, inputs: list[Any]) -> float:
    return time_run(case, inputs, nullcontext())


def time_traced(case: PredictionCase, inputs: list[Any]) -> float:
    return time_run(case, inputs, lp.trace())


def main() -> None:
    parser = harness.create_parser(__doc__, size=8192, chunks=[], parts=PARTS)
    parser.add_argument("--jobs", nargs="+", type=int, default=range(5), help="which, from 0")
    options = parser.parse_args()
    repeats = options.repeats
    chosen = [list_cases(options.size)[number] for number in options.jobs]
    if "accuracy" in options.parts:
        print(f"\nOn {harness.CORES} cores, medians of {repeats} runs:\n")
        print("| Job | Predicted | Measured | Error |\n|---|---|---|---|")
        for case in chosen:
            predicted, actual = measure_medians(case, repeats, predict_seconds, time_untraced)
            error = predicted / actual - 1
            print(f"| {case.title} | {predicted:.2f} s | {actual:.2f} s | {error:+.0%} |")
    if "trace" in options.parts:
        print("\n| Job | Plain | Traced | Cost |\n|---|---|---|---|")
        for case in chosen[:2]:
            untraced, traced = measure_medians(case, repeats, time_untraced, time_traced)
            cost = traced / untraced - 1
            print(f"| {case.title} | {untraced:.3f} s | {traced:.3f} s | {cost:+.1%} |")
    if "huge" in options.parts:
        start = time.perf_counter()
        print(f"\n{lp.algorithms.cholesky.plan((10**6, 10**6), workers=512)}")
        print(f"\nThat prediction took {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    main()
