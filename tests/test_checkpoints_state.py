"""A checkpoint is reused only while all state that its kernels can read is unchanged."""

import importlib
import os
import subprocess
import sys
import textwrap
from types import ModuleType

import numpy as np
import pytest
from stored_jobs import make_diagonal_program

import lambdapack as lp
from lambdapack.analysis import fingerprint as fingerprint_module
from lambdapack.analysis.state_fingerprint import compute_state_fingerprint

IMPORTS = """
import collections, contextlib, dataclasses, enum, functools, operator, threading, types
import numpy as np, scipy.sparse, scipy.sparse.linalg, zarr, dask.array as da
import lambdapack as lp
"""

# Each defines `f`, which multiplies a tile by FACTOR.
SOURCES = {
    "errstate": "@np.errstate(all='ignore')\ndef f(a): return a * FACTOR",
    "context manager": """
        @contextlib.contextmanager
        def scope(): yield
        @scope()
        def f(a): return a * FACTOR""",
    "singledispatch": """
        @functools.singledispatch
        def f(a): return a
        f.register(np.ndarray, lambda a: a * FACTOR)""",
    "vectorize": "f = np.vectorize(lambda x: x * FACTOR, otypes=[float])",
    "wrapper object": """
        class Scaled:
            def __init__(self, function, factor):
                functools.update_wrapper(self, function)
                self.factor = factor
            def __call__(self, a): return self.__wrapped__(a) * self.factor
        f = Scaled(np.copy, FACTOR)""",
    "decorated method": """
        class Model:
            @np.errstate(all="ignore")
            def apply(self, a): return a * self.factor
        model = Model(); model.factor = FACTOR
        f = model.apply""",
    "slots": """
        class Model:
            __slots__ = ("function",)
        model = Model(); model.function = lambda a: a * FACTOR
        def f(a): return model.function(a)""",
    "omitted from pickle": """
        class Model:
            def __getstate__(self): return {}
            def __dask_tokenize__(self): return 0
            def __call__(self, a): return a * self.factor
        f = Model(); f.factor = FACTOR""",
    "metaclass": """
        class Meta(type):
            factor = FACTOR
        class Model(metaclass=Meta): pass
        def f(a): return a * Model.factor""",
    "frozen dataclass": """
        @dataclasses.dataclass(frozen=True, slots=True)
        class Model:
            factor: int = FACTOR
            def __call__(self, a): return a * self.factor
        f = Model()""",
    "enum": """
        class Mode(enum.Enum):
            FAST = FACTOR
        MODES = {Mode.FAST, "first", "second"}
        def f(a): return a * Mode.FAST.value * (Mode.FAST in MODES)""",
    "namedtuple": """
        options = collections.namedtuple("Options", "factor")(FACTOR)
        def f(a): return a * options.factor""",
    "defaultdict": """
        table = collections.defaultdict(lambda: FACTOR)
        def f(a): return a * table.default_factory()""",
    "kernel attribute": """
        inner = lp.kernel(lambda a: a); inner.factor = FACTOR
        def f(a): return inner(a) * inner.factor""",
    "keyword default": "def f(a, *, factor=FACTOR): return a * factor",
    "partial": "f = functools.partial(np.multiply, FACTOR)",
    "named partial": """
        def g(a, factor=1): return a * factor
        f = functools.update_wrapper(functools.partial(g, factor=FACTOR), g)""",
    "bound builtin": "get = {0: FACTOR}.get\ndef f(a): return a * get(0)",
    "linear operator": """
        matrix = scipy.sparse.linalg.LinearOperator((1, 1), lambda x: x * FACTOR, dtype=float)
        def f(a): return a * (matrix @ np.ones(1))""",
    "sparse": "w = scipy.sparse.csr_array([[FACTOR]])\ndef f(a): return a * w.toarray()",
    "mask": """
        w = np.ma.array([2, 3], mask=[FACTOR != 2, FACTOR != 3])
        def f(a): return a * w.sum()""",
    "object array": "w = np.array([lambda: FACTOR])\ndef f(a): return a * w[0]()",
    "zarr": """
        w = zarr.create_array("w.zarr", data=np.array([FACTOR]), overwrite=True)
        def f(a): return a * w[0]""",
    "dask array of a file": """
        w = da.from_zarr(zarr.create_array("w.zarr", data=np.array([FACTOR]), overwrite=True))
        def f(a): return a * w.compute()""",
    "memmap": """
        np.save("w.npy", [FACTOR]); w = np.load("w.npy", mmap_mode="r")
        def f(a): return a * w[0]""",
    "loaded file": "np.save('w.npy', [FACTOR])\ndef f(a): return a * np.load('w.npy')",
    "file in a directory": """
        from pathlib import Path
        DATA = Path("data"); DATA.mkdir(exist_ok=True); (DATA / "w.txt").write_text("FACTOR")
        def f(a): return a * int((DATA / "w.txt").read_text())""",
    "opened store": """
        zarr.create_array("w.zarr", data=np.array([FACTOR]), overwrite=True)
        def f(a): return a * zarr.open_array("w.zarr")[0]""",
    "unused loader": """
        class Model:
            def load(self, path): self.factor = np.load(path)
            def read(self): return FACTOR
            def apply(self, a): return a * self.read()
        f = Model().apply""",
    "computed attribute": """
        settings = types.ModuleType("settings"); settings.factor_1 = FACTOR; LEVEL = 1
        def f(a): return a * getattr(settings, f"factor_{LEVEL}")""",
    "class body": """
        CONSTANT = FACTOR
        def f(a):
            class Local:
                factor = CONSTANT
            return a * Local.factor""",
    "distribution": "from scipy.stats import norm\nw = norm(FACTOR)\ndef f(a): return a * w.mean()",
    "BLAS wrapper": """
        from scipy.linalg.blas import dgemm
        def f(a): return dgemm(FACTOR, a, np.eye(2))""",
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "user_script", None)  # removed after the test


def define_program(source, factor=2):
    module = sys.modules["user_script"] = ModuleType("user_script")
    exec(IMPORTS + textwrap.dedent(source).replace("FACTOR", str(factor)), vars(module))
    return make_diagonal_program(module.f)


def run_with_checkpoint(program):
    return program(np.ones((2, 2)), tile=2, checkpoint="checkpoint")[0, 0]


@pytest.mark.parametrize("name", SOURCES)
def test_checkpoint_is_reused_until_an_edit(name):
    for _ in range(2):
        assert run_with_checkpoint(define_program(SOURCES[name])) == 2
    with pytest.raises(lp.StoreError, match="differs in its program"):
        run_with_checkpoint(define_program(SOURCES[name], factor=3))


def test_hashes_are_equal_in_another_process():
    script = f"""
import textwrap
from stored_jobs import make_diagonal_program
from lambdapack.analysis.state_fingerprint import compute_state_fingerprint
for source in {list(SOURCES.values())!r}:
    exec({IMPORTS!r} + textwrap.dedent(source).replace("FACTOR", "2"))
    print(compute_state_fingerprint(make_diagonal_program(f).ir))
"""
    outputs = []
    for seed in "1", "2":
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", script]
        outputs.append(subprocess.check_output(command, env=environment, text=True).splitlines())
    assert dict(zip(SOURCES, outputs[0], strict=True)) == dict(zip(SOURCES, outputs[1]))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("LOCK = threading.Lock()\ndef f(a):\n with LOCK: return 2 * a", "f -> LOCK -> a lock"),
        ("def f(a, state={'stream': (x for x in ())}): return 2 * a", "state -> stream"),
        ("g = np.frompyfunc(lambda x: 2 * x, 1, 1)\ndef f(a): return g(a).astype(float)", "f -> g"),
        ("group = zarr.open_group('g.zarr')\ndef f(a): return a * (2 + len(group))", "f -> group"),
        ("np.save('w2', 2)\ndef f(a): return a * np.load(f'w{len(a)}.npy')", r"f -> .* load\(\)"),
        ("TWO = 2\ndef f(a): return a * globals()['TWO']", r"globals\(\)"),
        ("def f(a):\n if a is None: import absent_module\n return 2 * a", "absent_module"),
    ],
)
def test_unhashable_dependency_is_named(source, name):
    program = define_program(source)
    with pytest.warns(UserWarning, match=f"will not resume.*{name}"):
        assert run_with_checkpoint(program) == 2
    with pytest.raises(lp.StoreError, match=f"cannot be reused.*{name}"):
        run_with_checkpoint(program)


@pytest.mark.parametrize(
    ("before", "after", "is_equal"),
    [
        ("def f(a): b = a; return b", "def f(tile): c = tile; return c", True),
        ("w = [1]\ndef f(a): return w * 2", "w = (1,)\ndef f(a): return w * 2", False),
        ("from numpy import sum as f", "from numpy.ma import sum as f", False),
        (
            "def g(x, y): return x - y\ndef f(a): return g(x=a, y=1)",
            "def g(y, x): return y - x\ndef f(a): return g(x=a, y=1)",
            False,
        ),
    ],
)
def test_names_count_only_where_they_change_the_result(before, after, is_equal):
    first, second = (compute_state_fingerprint(define_program(s).ir) for s in (before, after))
    assert (first == second) == is_equal


@pytest.mark.parametrize("name", ["installed_package", "tabnanny"])
def test_edit_of_a_module_that_resembles_a_library_is_detected(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(fingerprint_module, "_SITE_PACKAGES", str(tmp_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    digests = set()
    for factor in 2, 3:
        (tmp_path / f"{name}.py").write_text(f"__version__ = '1'\ndef f(a): return a * {factor}")
        importlib.invalidate_caches()
        digests.add(compute_state_fingerprint(define_program(f"from {name} import f").ir).digest)
        del sys.modules[name]
    assert len(digests) == 2
