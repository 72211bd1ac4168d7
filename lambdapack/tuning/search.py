"""Greedy search: tries one change at a time, then compares the best recipe with the default."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from lambdapack.plan import Plan
from lambdapack.plan.records import save_tuned_recipe
from lambdapack.runtime.recording import record_runs
from lambdapack.transforms import DEFAULT_RECIPE, Recipe
from lambdapack.tuning.agreement import matches_reference
from lambdapack.tuning.space import RecipeChange, generate_step_changes, generate_tile_changes

#: A change that saves less than this fraction of the time is treated as noise.
MIN_RELATIVE_GAIN = 0.03
#: The fractions of the budget at which the searches of tile sizes, and of steps, end.
TILE_BUDGET_FRACTION, SEARCH_BUDGET_FRACTION = 0.5, 0.7
MAX_ROUNDS = 5
#: A recipe's first run may spend this long on compilation and planning, cached for the default.
COMPILE_SECONDS = 0.3

_RESERVED_OPTIONS = ("tile", "recipe", "out", "checkpoint")


@dataclass(frozen=True)
class Trial:
    label: str
    recipe: Recipe
    seconds: float = math.inf
    error: str | None = None  # the reason for its rejection

    def __str__(self) -> str:
        if self.error:
            return f"  rejected  {self.label}: {self.error}"
        return f"{self.seconds:8.3f} s  {self.label}"


@dataclass(frozen=True)
class Tuning:
    recipe: Recipe
    seconds: float
    default_seconds: float
    trials: tuple[Trial, ...]
    records: tuple[Path, ...]  # one for each kind of job that the call ran

    def __str__(self) -> str:
        if len(self.trials) == 1:
            return f"the budget allowed only the default, which takes {self.seconds:.3f} s"
        if self.recipe == DEFAULT_RECIPE:
            return f"nothing tried was faster than the default, at {self.seconds:.3f} s"
        speed_up = self.default_seconds / self.seconds
        return f"{self.seconds:.3f} s, which is {speed_up:.2f}x as fast as the default"


def tune(
    function: Callable[..., Any],
    /,
    *args: Any,
    budget: float = 60,
    check: Callable[[Any], bool] | None = None,
    report: Callable[[Trial], object] | None = None,
    **kwargs: Any,
) -> Tuning:
    """Find and record the fastest recipe for `function(*args, **kwargs)`, a program or routine.

    A candidate is accepted if its result matches the default's, or passes `check` if given.
    No run starts that would end after `budget` seconds, but the default always runs twice.
    """
    if not budget > 0:
        raise ValueError(f"budget must be a positive number of seconds, not {budget!r}")
    for name in _RESERVED_OPTIONS:
        if kwargs.get(name) is not None:
            raise TypeError(f"tune controls each run, so it takes no {name}={kwargs[name]!r}")
    search = _Search(partial(function, *args, **kwargs), budget, check, report)
    search.try_changes(generate_tile_changes(search.plan), TILE_BUDGET_FRACTION)
    search.try_changes(generate_step_changes(search.plan), SEARCH_BUDGET_FRACTION)
    recipe, seconds, default_seconds = search.compare_with_default()
    paths = (save_tuned_recipe(job, recipe) for job in search.jobs)
    records = tuple(dict.fromkeys(path for path in paths if path))
    return Tuning(recipe, seconds, default_seconds, tuple(search.trials), records)


class _Search:
    def __init__(
        self,
        call: Callable[..., Any],
        budget: float,
        check: Callable[[Any], bool] | None,
        report: Callable[[Trial], object] | None,
    ) -> None:
        self._call, self._budget, self._report = call, budget, report
        self._start = time.monotonic()
        self.trials: list[Trial] = []
        # The first run also compiles, and loads libraries.
        expected, _, plans = self._run_recipe(DEFAULT_RECIPE)
        if not plans:
            raise ValueError("the call runs no program, so there is nothing to tune")
        self.jobs = [plan.job for plan in plans if plan.job.tile is None]
        size = max((n for plan in plans for o in plan.job.operands for n in o.shape), default=1)
        self._check = check or partial(matches_reference, expected=expected, size=size)
        self._default, self.plan = self._run_trial("the default", DEFAULT_RECIPE)
        if self._default.error:
            raise ValueError(f"the default recipe is rejected: {self._default.error}")
        self._best = self._default

    def try_changes(self, changes: Iterable[RecipeChange], budget_fraction: float) -> None:
        for change in changes:
            if not self._has_time(budget_fraction, self._default.seconds):
                return
            trial, plan = self._run_trial(change.label, change.apply(self._best.recipe))
            target_seconds = (1 - MIN_RELATIVE_GAIN) * self._best.seconds
            if (
                target_seconds <= trial.seconds < target_seconds + COMPILE_SECONDS
                and self._has_time(budget_fraction, target_seconds)
            ):
                trial, plan = self._run_trial(f"{change.label}, again", trial.recipe)
            if trial.seconds < target_seconds:
                self._best, self.plan = trial, plan

    def compare_with_default(self) -> tuple[Recipe, float, float]:
        """Rerun both to rule out noise. Return the winner, its median time and the default's."""
        best, default = self._best, self._default
        rounds: list[list[float]] = []
        while best is not default and len(rounds) < MAX_ROUNDS:
            if not self._has_time(1, best.seconds + default.seconds):
                break
            candidates = ("the best again", best.recipe), ("the default again", default.recipe)
            rounds.append([self._run_trial(*candidate)[0].seconds for candidate in candidates])
        best_times, default_times = zip(*rounds or [[best.seconds, default.seconds]])
        if max(best_times) < math.inf and median(best_times) < (1 - MIN_RELATIVE_GAIN) * median(
            default_times
        ):
            return best.recipe, median(best_times), median(default_times)
        return default.recipe, median(default_times), median(default_times)

    def _has_time(self, budget_fraction: float, required_seconds: float) -> bool:
        return time.monotonic() - self._start + required_seconds <= budget_fraction * self._budget

    def _run_recipe(self, recipe: Recipe) -> tuple[Any, float, list[Plan]]:
        with record_runs() as runs:
            start = time.perf_counter()
            result = self._call(recipe=recipe)
            seconds = time.perf_counter() - start
        return result, seconds, [run.plan for run in runs]

    def _run_trial(self, label: str, recipe: Recipe) -> tuple[Trial, Any]:
        """Return the trial, and the plan of its job with the most work."""
        try:
            result, seconds, plans = self._run_recipe(recipe)
        except Exception as error:  # a user's kernel may reject another tile size
            trial, plans = Trial(label, recipe, error=repr(error)), []
        else:
            rejected = Trial(label, recipe, error="its result does not pass the check")
            trial = Trial(label, recipe, seconds) if self._check(result) else rejected
        self.trials.append(trial)
        if self._report:
            self._report(trial)
        return trial, max(plans, key=lambda plan: plan.work, default=None)
