"""Checks our use of CuPy and nvmath against the real packages, which import without a GPU.

`make test-cuda-api` installs them, with NVRTC, and runs this file.
"""

import ast
import enum
import inspect
import pkgutil
import types
from pathlib import Path

import fake_cupy
import numpy as np
import pytest

import lambdapack

cupy = pytest.importorskip("cupy", reason="needs CuPy, but no GPU")

#: The variables through which the source reaches the two packages.
ROOTS = {"cupy": "cupy", "xp": "cupy"}
ROOTS |= {name: f"nvmath.bindings.{name}" for name in ("cublas", "cusolver", "cusolverDn")}


def dotted_name(node):
    """The full name of an expression such as `xp.linalg.norm` or `namespace(a).zeros`."""
    match node:
        case ast.Name(id=name):
            return ROOTS.get(name)
        case ast.Call(func=ast.Name(id="namespace" | "require_cuda")):
            return "cupy"
        case ast.Subscript(slice=ast.Constant(value="cupy")) | ast.Attribute(attr="_cupy"):
            return "cupy"
        case ast.Attribute(value=value, attr=attribute) if prefix := dotted_name(value):
            return f"{prefix}.{attribute}"
    return None


def signature(function):
    """Cython's classes and CuPy's ufuncs have none."""
    try:
        return inspect.signature(function)
    except ValueError:
        return None


def test_every_name_and_call_in_the_source():
    names, faults = set(), []
    for path in Path(lambdapack.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_call = isinstance(node, ast.Call)
            if not (name := dotted_name(node.func if is_call else node)):
                continue
            names.add(name)
            try:
                target = pkgutil.resolve_name(name)
                if is_call and (expected := signature(target)):
                    keywords = {item.arg: item for item in node.keywords if item.arg}
                    unpacks = len(keywords) < len(node.keywords) or any(
                        isinstance(item, ast.Starred) for item in node.args
                    )
                    (expected.bind_partial if unpacks else expected.bind)(*node.args, **keywords)
            except (AttributeError, TypeError) as error:
                faults.append(f"{path}:{node.lineno}: {name}: {error}")
    assert {"cupy.copyto", "cupy.asnumpy", "nvmath.bindings.cublas.FillMode.LOWER"} <= names
    assert not faults, "\n".join(faults)


# Only the benchmark uses cupyx, whose linalg does not import without cuBLAS.
@pytest.mark.parametrize("name", [name for name in fake_cupy.MODULES if "cupyx" not in name])
def test_the_fake_cupy_promises_only_what_is_real(name):
    """The other tests show that the fake accepts our calls, cuBLAS's and cuSOLVER's too."""
    real = pkgutil.resolve_name(name)
    for member, ours in vars(fake_cupy.MODULES[name]).items():
        if member.startswith("__"):
            continue
        theirs = getattr(real, member)
        if hasattr(ours, "parameters"):
            assert list(signature(theirs).parameters) == ours.parameters
        elif isinstance(ours, enum.EnumType):
            assert all(theirs[option.name] == option for option in ours)
        elif isinstance(ours, type):
            assert {item for item in vars(ours) if item[0] != "_"} <= set(dir(theirs))
            assert all(issubclass(theirs, base) for base in ours.__mro__ if _is_builtin(base))
        elif isinstance(ours, (types.FunctionType, types.MethodType)) and signature(theirs):
            assert set(signature(ours).parameters) <= set(signature(theirs).parameters)


def _is_builtin(cls):
    return cls.__module__ == "builtins"


def list_cuda_sources():
    """Each source with each set of macros that the package compiles it with."""
    from lambdapack.kernels.blas.cuda_factors import lu_panel
    from lambdapack.kernels.blas.ozaki import moduli

    for dtype in map(np.dtype, "fdFD"):
        for name in "row_sums.cu", "row_swaps.cu", "triangles.cu":
            yield name, dtype, ()
        for power in "012":
            yield "row_norms.cu", dtype, (("POWER", power),)
        for count in moduli.get_count_range(dtype):
            yield "residues.cu", dtype, moduli.build_macros(count)
        for block_size in lu_panel.BLOCK_SIZES * (dtype.kind == "f"):
            yield "lu_strip.cu", dtype, lu_panel.build_macros(dtype, block_size)[1]


def test_every_cuda_kernel_compiles_with_nvrtc():
    from cupy_backends.cuda.libs import nvrtc

    from lambdapack.kernels.blas.cuda import launch as cuda_kernels

    sources = list(list_cuda_sources())
    directory = Path(cuda_kernels.__file__).with_name("sources")
    assert {name for name, *_ in sources} == {path.name for path in directory.iterdir()}
    for source in sources:
        program = nvrtc.createProgram(cuda_kernels.build_source(*source), source[0], (), ())
        try:
            nvrtc.compileProgram(program, ["-arch=sm_90", "--ptxas-options=--warn-on-spills"])
        finally:
            assert not nvrtc.getProgramLog(program).strip("\0\n"), source
            nvrtc.destroyProgram(program)
