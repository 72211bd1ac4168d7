"""Builds and controls the preloaded library that slows BLAS and LAPACK to the model's rates."""

import ctypes
import hashlib
import math
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

#: "name leading-parameters": (flops, elements read from memory), as C expressions. A call lasts
#: for the larger of the two times. `_` skips a parameter, and `side` and `job` are letters.
#: A routine that is not listed takes no time in the model.
COSTS: dict[str, tuple[str, str] | str] = {
    "gemm _ _ m n k": ("2*m*n*k", "(m+n)*k"),
    "symm side _ m n": "2*m*n*(side=='l' ? m : n)",
    "syrk _ _ n k": "n*n*k",
    "syr2k _ _ n k": "2*n*n*k",
    "trmm side _ _ _ m n": "m*n*(side=='l' ? m : n)",
    "trsm side _ _ _ m n": "m*n*(side=='l' ? m : n)",
    "gemv _ m n": "2*m*n",
    "ger m n": "2*m*n",
    "symv _ n": ("2*n*n", "n*n/2"),
    "potrf _ n": "n*n*n/3",
    "potri _ n": "2*n*n*n/3",
    "potrs _ n k": "2*n*n*k",
    "lauum _ n": "n*n*n/3",
    "sytrf _ n _ _ _ _ lwork": "n*n*n/3",
    "trtri _ _ n": "n*n*n/3",
    "trtrs _ _ _ n k": "n*n*k",
    "getrf m n": "count_getrf_flops(m, n)",
    "getri n _ _ _ _ lwork": "4*n*n*n/3",
    "getrs _ n k": "2*n*n*k",
    "gesv n k": "2*n*n*(n/3 + k)",
    "geqrf m n _ _ _ _ lwork": "2*count_getrf_flops(m, n)",
    "geqrt m n": "2*count_getrf_flops(m, n)",
    "orgqr m n _ _ _ _ _ lwork": "2*count_getrf_flops(m, n)",
    "ormqr side _ m n k _ _ _ _ _ _ lwork": "4*m*n*k - 2*k*k*(side=='l' ? n : m)",
    "gemqrt side _ m n k": "4*m*n*k - 2*k*k*(side=='l' ? n : m)",
    "tpqrt m n l": "2*n*n*(m - 2*l/3)",
    "tpmqrt side _ m n k l": "4*m*n*k - 2*k*l*(side=='l' ? n : m)",
    # A reduction reads the matrix once per column, and the model has `shrink` times fewer columns.
    "sytrd _ n _ _ _ _ _ _ lwork": ("4*n*n*n/3", "shrink*n*n*n/12"),
    "syevd job _ n _ _ _ _ lwork": ("(job=='v' ? 14 : 4)*n*n*n/3", "shrink*n*n*n/12"),
    f"syevr job _ _ n {'_ ' * 13}lwork": ("(job=='v' ? 10 : 4)*n*n*n/3", "shrink*n*n*n/12"),
    f"gesdd job m n {'_ ' * 8}lwork": (
        "(job=='n' ? 4 : 14)*count_getrf_flops(m, n)",
        "shrink*count_getrf_flops(m, n)/2",
    ),
    f"gesvd job _ m n {'_ ' * 8}lwork": (
        "(job=='n' ? 4 : 20)*count_getrf_flops(m, n)",
        "shrink*count_getrf_flops(m, n)/2",
    ),
    "stedc job n _ _ _ _ _ lwork": "job=='n' ? 0 : 4*n*n*n/3",
    # Bulge chasing is bound by memory.
    "sbtrd _ _ n k": ("0", "2.5*n*n*k"),
    "gbbrd _ m n _ kl ku": ("0", "3.5*m*n*(kl+ku)"),
}
#: NumPy calls these through CBLAS, which takes the layout first and integers by value.
CBLAS_ROUTINES = {"gemm", "syrk", "gemv"}

# 24 words and two floating-point registers hold the arguments of any routine, so one prototype
# forwards them all under the x86-64 and AArch64 calling conventions.
PARAMETERS = ", ".join([*(f"void *word{i}" for i in range(24)), "double real0", "double real1"])
ARGUMENTS = PARAMETERS.replace("void *", "").replace("double ", "")
WRAPPER = """
void {symbol}({parameters}) {{
    static __typeof__({symbol}) *routine;
    if (!routine) routine = find_routine("{symbol}", {symbol});
    if (is_inside_routine) return routine({arguments});
    double {variables};
    double seconds = {itemsize} * fmax(({flops}) / (8 * flop_rate), ({elements}) / byte_rate);
    double start = read_clock();
    is_inside_routine = 1;
    routine({arguments});
    is_inside_routine = 0;
    if (!({is_query})) extend_call(start, seconds);
}}
"""


def _generate_wrappers(signature: str, cost: tuple[str, str] | str) -> Iterator[str]:
    """Yield C source for each real type, and each symbol of OpenBLAS, SciPy and NumPy."""
    routine, *names = signature.split()
    flops, elements = (cost, "0") if isinstance(cost, str) else cost
    # The symbol's pattern, the expression that reads an integer, and the index of `names[0]`.
    conventions = [
        ("{}_", "*(int32_t *)", 0),
        ("scipy_{}_", "*(int32_t *)", 0),
        ("scipy_{}_64_", "*(int64_t *)", 0),
    ]
    if routine in CBLAS_ROUTINES:
        conventions.append(("scipy_cblas_{}64_", "(int64_t)", 1))
    for pattern, cast, first_index in conventions:
        variables = ", ".join(
            f"{name} = {'32 | *(char *)' if name in ('side', 'job') else cast}word{index}"
            for index, name in enumerate(names, first_index)
            if name != "_"
        )
        for prefix, itemsize in ("s", 4), ("d", 8):
            yield WRAPPER.format(
                symbol=pattern.format(prefix + routine),
                parameters=PARAMETERS,
                arguments=ARGUMENTS,
                variables=variables,
                itemsize=itemsize,
                flops=flops,
                elements=elements,
                is_query="lwork == -1" if "lwork" in names else "0",
            )


def build_library() -> str:
    """Return the path of the library, which is compiled once for each version of its source."""
    source = Path(__file__).with_suffix(".c").read_text()
    source += "".join(text for entry in COSTS.items() for text in _generate_wrappers(*entry))
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    path = Path(__file__).resolve().parents[2] / "build" / f"throttle-{digest}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial_path = path.with_suffix(f".{os.getpid()}")
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", str(partial_path), "-ldl", "-lm"]
        subprocess.run(command, input=source, text=True, check=True)
        partial_path.replace(path)
    return str(path)


def set_rates(flop_rate: float = math.inf, byte_rate: float = math.inf, shrink: int = 1) -> None:
    """Set the rates of each thread of this process. The defaults remove the throttle."""
    ctypes.CDLL(None).set_rates(*map(ctypes.c_double, (flop_rate, byte_rate, shrink)))
