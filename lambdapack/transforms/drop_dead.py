"""Dead code elimination: removes statements on which no result depends."""

from collections import defaultdict
from dataclasses import dataclass, replace

from lambdapack.ir import ProgramIR
from lambdapack.transforms.editing import get_result_matrices
from lambdapack.transforms.step import Step, register

_INFALLIBLE_COMPUTATIONS = ("copy", "transpose", "zero")


@register
@dataclass(frozen=True)
class DropDead(Step):
    """A kernel may be called only for its errors, so those that can fail need `any_kernel`."""

    name = "drop_dead"
    any_kernel: bool = False

    def apply(self, program: ProgramIR) -> ProgramIR:
        statements = program.statements
        writers = defaultdict(list)
        for index, statement in enumerate(statements):
            for target in statement.targets:
                writers[target.matrix.number].append(index)
        worklist = [
            index
            for index, statement in enumerate(statements)
            if not (self.any_kernel or statement.kernel.computes in _INFALLIBLE_COMPUTATIONS)
        ]
        for matrix in get_result_matrices(program):
            worklist += writers.pop(matrix.number, [])
        live = set()
        while worklist:
            live.add(index := worklist.pop())
            for read in statements[index].reads:
                worklist += writers.pop(read.matrix.number, [])
        return replace(program, statements=tuple(statements[index] for index in sorted(live)))
