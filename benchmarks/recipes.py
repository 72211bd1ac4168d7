"""What recipes gain: on naive programs, on long sums, by tuning, and by rounding differently."""

from functools import partial
from operator import matmul
from typing import Any

import dask
import harness
import jobs
import naive

import lambdapack as lp
from lambdapack import transforms as t

PARTS = ["naive", "textbook", "split", "prefetch", "precision", "tuned", "strassen"]
DEFAULT = t.DEFAULT_RECIPE.steps


class RecipeBenchmarks:
    def __init__(self, bench: harness.Benchmark) -> None:
        self.bench, self.n = bench, bench.options.size

    def build_contender(
        self, name: str, job: harness.BenchmarkJob, run: Any, **options: Any
    ) -> harness.Contender:
        layout = self.bench.options.our_layouts[0]
        return self.bench.build_on_cluster(name, job, partial(run, **options), layout, None)

    def compare_recipes(
        self, job: harness.BenchmarkJob, run: Any, recipes: dict[str, Any], **options: Any
    ) -> None:
        contenders = (
            self.build_contender(name, job, run, recipe=r, **options) for name, r in recipes.items()
        )
        self.bench.compare(job, *contenders)

    def time_naive(self) -> None:
        for tile in self.bench.options.tiles:
            job = jobs.make_product_job(
                self.n, f"A naive product, tile={tile or None}", transposed=True
            )
            self.compare_recipes(
                job, naive.product, {"default": DEFAULT, "empty": []}, tile=tile or None
            )

    def time_textbook(self) -> None:
        job = jobs.make_cholesky_job(2 * self.n, "A textbook Cholesky")
        contenders = {"textbook": naive.cholesky, "lp.linalg.cholesky": lp.linalg.cholesky}
        self.bench.compare(
            job, *(self.build_contender(name, job, run) for name, run in contenders.items())
        )

    def time_split(self) -> None:
        unsplit = [step for step in DEFAULT if not isinstance(step, t.SplitReduction)]
        job = jobs.make_gram_job(100 * self.n, 256)
        self.compare_recipes(job, lp.linalg.gram, {"default": DEFAULT, "unsplit": unsplit})

    def time_prefetch(self) -> None:
        recipes = {"prefetch": [*DEFAULT, t.Prefetch()], "default": DEFAULT}
        job = jobs.make_cholesky_job(2 * self.n, "Cholesky through a store")

        def run_out_of_core(a: Any, recipe: Any) -> Any:
            with dask.config.set({"scheduler": "threads", "lambdapack.memory": a.nbytes // 4}):
                return lp.linalg.cholesky(a, recipe=recipe)

        contenders = (
            self.bench.build_local(k, job, partial(run_out_of_core, recipe=r))
            for k, r in recipes.items()
        )
        self.bench.compare(job, *contenders)

    def time_precision(self) -> None:
        job = jobs.make_product_job(
            self.n, "matmul, checked to single precision", tolerance_factor=2**29
        )
        recipes = {"lower_precision": [t.LowerPrecision(), *DEFAULT], "default": DEFAULT}
        self.compare_recipes(job, lp.linalg.matmul, recipes)

    def time_tuned(self) -> None:
        for job, routine in (
            (jobs.make_cholesky_job(2 * self.n), lp.linalg.cholesky),
            (jobs.make_product_job(self.n), lp.linalg.matmul),
            (jobs.make_gram_job(100 * self.n, 256), lp.linalg.gram),
        ):
            with harness.start_cluster(self.bench.options.our_layouts[0]):
                inputs = dask.persist(*(matrix.to_dask() for matrix in job.inputs))
                tuning = lp.tune(routine, *inputs, budget=self.bench.options.budget)
                del inputs
            self.compare_recipes(job, routine, {"tuned": tuning.recipe, "default": DEFAULT})

    def time_strassen(self) -> None:
        job = jobs.make_product_job(self.bench.options.strassen_size)
        ours = partial(lp.linalg.matmul, recipe=[t.Strassen(), *DEFAULT])
        contenders = {"lambdapack, Strassen": ours, "NumPy": matmul}
        self.bench.compare(
            job, *(self.bench.build_local(k, job, run) for k, run in contenders.items())
        )


def main() -> None:
    parser = harness.create_parser(__doc__, size=4096, chunks=[])
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS[:5])
    add("--tiles", type=int, nargs="+", default=[256, 0], help="for the naive product; 0 is chosen")
    add("--budget", type=float, default=60, help="the tuner's seconds for each routine")
    add("--strassen-size", type=int, default=12288)
    options = parser.parse_args()
    with dask.config.set({"lambdapack.cache": False}), harness.Benchmark(options) as bench:
        for part in options.parts:
            getattr(RecipeBenchmarks(bench), f"time_{part}")()


if __name__ == "__main__":
    main()
