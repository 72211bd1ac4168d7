"""Runs a kernel call in the task of the only call that reads its result."""

from dataclasses import dataclass

from lambdapack.ir import Expr, ProgramIR
from lambdapack.transforms.dataflow import get_dataflow
from lambdapack.transforms.editing import (
    get_family,
    get_unused_tag,
    is_injective,
    list_loop_variables,
    solve_unit_equations,
    update_statement,
)
from lambdapack.transforms.step import Rewrite, register, require


@register
@dataclass(frozen=True)
class FuseProducer(Rewrite):
    """Keeps a producer's result inside its consumer's task.

    Producers that could run in parallel share a task only if `statements` names them.
    """

    name = "fuse_producer"
    last_first = True  # so that a pipeline gets the partition of its last stage

    def rewrite(self, program: ProgramIR, number: int) -> ProgramIR:
        producer, dataflow = program.statements[number], get_dataflow(program)
        target, name = producer.targets[0], producer.targets[0].matrix.name
        require(not (producer.unpacks or target.slice_loop), "it has several results")
        require(not dataflow.is_returned(target.matrix), f"the program returns {name}")
        require(len(dataflow.writes[get_family(target)]) == 1, f"other statements write {name} too")
        reads = dataflow.reads[get_family(target)]
        require(len(reads) == 1, f"{name} has {len(reads)} reads, expected 1")
        (read,) = reads
        require(read.statement_index != number, "it reads its own results")
        consumer, variables = dataflow.get_statement(read), list_loop_variables(read.scope)
        loops = list_loop_variables(producer.scope)
        # A tile that every iteration overwrites is read in the same iteration.
        overwriting_loops = set(loops).difference(*(e.symbols for e in target.index))
        shared = {v: v.expr for v in variables if v in overwriting_loops}
        values = shared | solve_unit_equations(variables, read.access.index, target.index)
        require(len(values) == len(variables), "several calls may read one result")

        iteration = map(Expr.from_value, list_loop_variables(consumer.scope))
        consumer_key = consumer.partition_key or (get_unused_tag(program), *iteration)
        key = tuple(e.substitute(values) for e in consumer_key)
        if self.statements is None:
            require(loops and is_injective(loops, key), "it would serialise")
            require(all(len(e.symbols.intersection(loops)) <= 1 for e in key), "it is skewed")
        program = update_statement(program, number, partition_key=key)
        return update_statement(program, read.statement_index, partition_key=consumer_key)
