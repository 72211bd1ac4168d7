import gzip
import tracemalloc

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import lambdapack as lp
from lambdapack.errors import FormatError, LimitError
from lambdapack.storage import text

MATRIX = [[1.5, -2.25, 3000], [4, 0.001, -6]]
CLEAN = "1.5,-2.25,3000\n4,1e-3,-6\n"
GENERAL = "%%MatrixMarket matrix coordinate real general\n"
SYMMETRIC = GENERAL.replace("general", "symmetric")


@pytest.fixture
def read_text(tmp_path):
    def read_text(content, name="a.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return lp.open(tmp_path / name, **options).compute()

    return read_text


@pytest.mark.parametrize("header", ["", "x,y,z\n", "Matrix 3\n\nx 1,x 2,x 3\n", "# 2 by 3\n"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda s: s,
        lambda s: "\ufeff" + s.replace("\n", "\r\n"),
        lambda s: s.replace("\n", "\r"),
        lambda s: ",,\n" + s.replace("\n", "\n\n") + ",,\n,,\n",
        lambda s: s.replace("\n", ",\n"),
        lambda s: s.replace(",", "\t"),
        lambda s: s.replace(",", " ,\t"),
        lambda s: s.replace(",", "   "),
        lambda s: s.replace(",", ";"),
        lambda s: s.replace(",", ";").replace(".", ","),
        lambda s: s.replace(",", " ").replace(".", ","),
        lambda s: s.replace("1.5", '"1,5"').replace("-2.25", '"-2,25"'),
        lambda s: s.replace("-", "−").replace("1e", "1D"),
        lambda s: ("Größe\n" + s).encode("cp1252"),
    ],
)
def test_csv_dialects(read_text, header, transform):
    np.testing.assert_array_equal(read_text(transform(header + CLEAN)), MATRIX)


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        ("0,1\n0.5,2\n3,4\n", "line 1: .*labels or data", {"header": 1}, [[0.5, 2], [3, 4]]),
        (",a\n0,5\n1,6\n", "line 1: .*row labels", {"header": 1}, [[0, 5], [1, 6]]),
        ("a;b\n1.250;7\n", "line 2: .*decimals or thousands", {"decimal": "."}, [[1.25, 7]]),
        ("1,250\t7\n", "line 1: .*decimals or thousands", {"decimal": ","}, [[1.25, 7]]),
        ("b\n1,5\n2,5\n", "line 1: one name", {"decimal": ","}, [1.5, 2.5]),
        ("1,5\n2,05\n", "line 2: .*one number or two", {"decimal": ","}, [1.5, 2.05]),
        ("year,2020\n1,2\n", "line 1: .*'year'.*header=1", {"header": 1}, [[1, 2]]),
        ("b\nabout 1.5\n2\n", "line 2: .*malformed value", {"header": 2}, [2]),
        ("2019,2020\n5,7\n", "line 1: .*labels or data", {"header": 1}, [[5, 7]]),
        ("10,20\n1.5,2.0\n3.0,4.0\n", "line 1: .*labels", {"header": 1}, [[1.5, 2], [3, 4]]),
        ("0\n1.5\n2.0\n", "line 1: .*labels or data", {"header": 0}, [0, 1.5, 2]),
        ("a,b,c\n1,2,\n", "line 1: column 'c' has no values", {"header": 1}, [[1, 2]]),
    ],
)
def test_an_ambiguous_csv_asks_for_an_option(read_text, content, message, options, expected):
    with pytest.raises(FormatError, match=message):
        read_text(content)
    np.testing.assert_array_equal(read_text(content, **options), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2\n\n3\n", "line 3: 1 values, but line 1 has 2"),
        ("1,,3\n4,5,6\n", "line 1: in column 2, it is empty"),
        ("NA,NA\n1,2\n", "line 1: .*'NA'"),
        ("#DIV/0!,2\n3,4\n", "line 1: .*'#DIV/0!'"),
        ("1,2\n(3.5),4\n", r"line 2: .*'\(3.5\)'"),
        ("1,2\n1_0,4\n", "line 2: .*'1_0'"),
        ('1\n""\n3\n', "line 2: .*empty"),
        ("1,5;2\n1.000;4\n", "line 2: .*decimal mark"),
        ('"a","b"\n"1",5,6\n"2",7,8\n', "line 1: .*row labels"),
        ("1,2\n\n,\n,\n3,4\n", "line 3: every value"),
        ("1\t2\n\t\n3\t4\n", "line 2: every value"),
        ('1;2\n"";""\n3;4\n', "line 2: every value"),
        ("x,y\n", "no row of numbers"),
        ("1,2\n".encode("utf-16"), "save the file as UTF-8"),
    ],
)
def test_a_malformed_csv_names_the_line(read_text, content, message):
    with pytest.raises(FormatError, match=message):
        read_text(content)


def test_csv_values(read_text):
    np.testing.assert_array_equal(read_text("0,1\n1,0\n"), [[0, 1], [1, 0]])
    np.testing.assert_array_equal(read_text("nan\n-inf\n2\n"), [np.nan, -np.inf, 2])
    np.testing.assert_array_equal(read_text(" (1+2j), 3-4i\n5,6j\n"), [[1 + 2j, 3 - 4j], [5, 6j]])


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
def test_matrix_market_as_scipy_writes_it(tmp_path, form, symmetry):
    z = np.random.default_rng(0).standard_normal((5, 10)).view(complex)
    a = {
        "general": z.real[:3],
        "symmetric": (9 * (z + z.T).real).astype(int),
        "skew-symmetric": (z - z.T).real,
        "hermitian": z + z.conj().T,
    }[symmetry]
    scipy.io.mmwrite(tmp_path / "a.mtx", form(a), symmetry=symmetry)
    np.testing.assert_array_equal(lp.open(tmp_path / "a.mtx").compute(), a)


def test_matrix_market_of_unsigned_integers(read_text):
    content = GENERAL.replace("real", "unsigned-integer") + "1 2 1\n1 2 7\n"
    np.testing.assert_array_equal(read_text(content, "a.mtx"), [[0, 7]])


def test_matrix_market_dialects(read_text):
    content = "\ufeff" + GENERAL.upper() + "% note\n\n 2 2 3\n1 1 1D1\n\n1\t1 +2\n2 1 -.5\n"
    compressed = gzip.compress(content.replace("\n", "\r\n").encode())
    np.testing.assert_array_equal(read_text(compressed, "A.MTX.gz"), [[12, 0], [-0.5, 0]])
    pattern = SYMMETRIC.replace("real", "pattern") + "2 2 1\n2 1\n"
    np.testing.assert_array_equal(read_text(pattern, "a.mtx"), [[0, 1], [1, 0]])
    np.testing.assert_array_equal(read_text(GENERAL + "1 2 0\n", "a.mtx"), [[0, 0]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("2 2 1\n1 1 1\n", "line 1: expected a banner"),
        (GENERAL + "2 2\n", "line 2: expected the numbers of rows, columns and entries"),
        (GENERAL + "2 2 2\n1 1 1,5\n2 2 1\n", "line 3: expected 3 numbers"),
        (GENERAL + "2 2 1\n1 1 1 2\n", "line 3: expected 3 numbers"),
        (GENERAL + "2 2 999999999999\n1 1 1\n", "declares 999999999999 entries but has 1"),
        (GENERAL + "2 2 1\n1 1 1\n2 2 1\nnever read\n", "declares 1 entries but has more"),
        (GENERAL + "2 2 1\n1 1.5 2\n", r"entry 1 is at \(1, 1.5\)"),
        (GENERAL + "2 2 1\n0 1 1\n", r"entry 1 is at \(0, 1\)"),
        (SYMMETRIC + "2 2 2\n2 1 5\n1 2 5\n", "transpose is listed"),
        (SYMMETRIC + "2 3 0\n", "square"),
    ],
)
def test_malformed_matrix_market(read_text, content, message):
    with pytest.raises(FormatError, match=message):
        read_text(content, "a.mtx")


def test_a_tall_sparse_matrix_takes_no_memory_for_its_empty_rows(tmp_path):
    (tmp_path / "tall.mtx").write_text(GENERAL + "2000000000 2 1\n1999999999 2 5\n")
    tracemalloc.start()
    corner = lp.open(tmp_path / "tall.mtx")[-2:].compute()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert corner.tolist() == [[0, 5], [0, 0]] and peak < 2**28


def test_a_title_with_a_long_gap_is_skipped_in_linear_time(read_text):
    np.testing.assert_array_equal(read_text(f"a{' ' * 10**6}title\n{CLEAN}"), MATRIX)


def test_matrix_market_under_another_name_is_not_taken_for_a_table(read_text):
    with pytest.raises(FormatError, match=r"end its name in \.mtx"):
        read_text(GENERAL + "3 3 1\n1 1 1.5\n", "a.txt")


def test_limits(read_text, monkeypatch):
    with pytest.raises(LimitError, match="the limit is"):
        read_text(GENERAL + "10000000000001 1 0\n", "a.mtx")
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 500)
    with pytest.raises(LimitError, match=r"use \.zarr"):
        read_text(gzip.compress((GENERAL + "%\n" * 1000).encode()), "a.mtx.gz")
