"""Splits a statement's work along the independent factors of its loop domain."""

from dataclasses import dataclass

from lambdapack.analysis.factors import factor_scope
from lambdapack.ir import Expr, ProgramIR
from lambdapack.transforms.editing import get_unused_tag, list_loop_variables, update_statement
from lambdapack.transforms.step import Rewrite, register, require


@register
@dataclass(frozen=True)
class Decouple(Rewrite):
    """Create a task for each value of `loops`, by default the outermost loop.

    The domain must be the product of `loops` and the other loops, so all tasks make the same calls.
    """

    name = "decouple"
    loops: tuple[str, ...] | None = None

    def rewrite(self, program: ProgramIR, number: int) -> ProgramIR:
        statement = program.statements[number]
        variables = {variable.label: variable for variable in list_loop_variables(statement.scope)}
        require(variables, "it is in no loop")
        labels = self.loops or list(variables)[:1]
        require(variables.keys() >= set(labels), f"its loops are {', '.join(variables)}")
        outer_variables = [variables[label] for label in labels]
        inner_variables = set(variables.values()).difference(outer_variables)
        for factor in factor_scope(statement.scope):
            selected, remaining = (
                [v.label for v in list_loop_variables(factor) if v in side]
                for side in (outer_variables, inner_variables)
            )
            levels = ", ".join(f"`{level.span.text}`" for level in factor)
            require(
                not (selected and remaining),
                f"{levels} couple {', '.join(selected)} with {', '.join(remaining)}",
            )
        index = tuple(map(Expr.from_value, outer_variables))
        # Statements in the same loops share their tasks.
        keys = (s.partition_key for s in program.statements)
        earlier = (key for key in keys if key and key[1:] == index)
        partition_key = next(earlier, (get_unused_tag(program), *index))
        return update_statement(program, number, partition_key=partition_key)
