"""Steps that compute products in another arithmetic."""

from dataclasses import dataclass

from lambdapack.ir import ProgramIR
from lambdapack.kernels import Kernel, variants
from lambdapack.transforms.editing import replace_statement
from lambdapack.transforms.semantics import get_semantics
from lambdapack.transforms.step import Rewrite, register


@register
@dataclass(frozen=True)
class LowerPrecision(Rewrite):
    """Multiply in single precision, about twice as fast. Sums and results keep their dtype."""

    name = "lower_precision"
    keeps_accuracy = False

    def rewrite(self, program: ProgramIR, number: int) -> ProgramIR:
        kernels = variants.single_gemm, variants.single_multiply, variants.single_syrk
        return _substitute_kernel(program, number, *kernels)


@register
@dataclass(frozen=True)
class EmulateProducts(Rewrite):
    """Multiply on a GPU's int8 tensor cores, even where the cost model predicts no gain.

    Factors that fail the range check, and tiles on the host, are multiplied by BLAS.
    """

    name = "emulate_products"

    def rewrite(self, program: ProgramIR, number: int) -> ProgramIR:
        kernels = variants.emulated_gemm, variants.emulated_multiply, variants.emulated_syrk
        return _substitute_kernel(program, number, *kernels)


def _substitute_kernel(
    program: ProgramIR, number: int, gemm: Kernel, multiply: Kernel, syrk: Kernel
) -> ProgramIR:
    """Replace the kernel of statement `number` by the variant of its computation."""
    kernels = {"gemm": gemm, "multiply": multiply, "syrk": syrk}
    semantics = get_semantics(program, program.statements[number], *kernels)
    return replace_statement(program, number, semantics.build_statement(kernels[semantics.name]))
