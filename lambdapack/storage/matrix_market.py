"""Matrix Market files.

`scipy.io.mmread` (1.18) is 15 times as fast, but silently reads `1,5` and `1D3` as 1, reads the
entry `1 1.5 2` as 0.5, and doubles a symmetric matrix that lists both triangles. So the entries are
parsed with `np.loadtxt`.
"""

import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lambdapack.errors import FormatError, LimitError
from lambdapack.storage.source import Shape, check_array_metadata
from lambdapack.storage.text import Line, create_line_error, get_opener, iter_lines

_VALUES_PER_ENTRY = {"pattern": 0, "complex": 2} | dict.fromkeys(
    ("real", "double", "integer", "unsigned-integer"), 1
)
#: For each symmetry, the function from A[i, j] to A[j, i].
_REFLECTIONS: dict[str, Any] = {
    "general": None,
    "symmetric": np.positive,
    "skew-symmetric": np.negative,
    "hermitian": np.conjugate,
}


def read_matrix(path: Path) -> Any:
    """Return a SciPy sparse array for the coordinate format, or a NumPy array."""
    lines = ((number, text.strip()) for number, text in iter_lines(path) if text.strip())
    is_sparse, field, symmetry = _parse_banner(path, next(lines, (1, "")))
    lines = ((number, text) for number, text in lines if text[0] != "%")
    shape, count = _parse_sizes(path, next(lines, (1, "")), is_sparse, symmetry)
    table = _parse_entries(path, lines, 2 * is_sparse + _VALUES_PER_ENTRY[field], count)
    values = np.ones(count) if field == "pattern" else table[:, 2 * is_sparse]
    if field == "complex":
        values = np.ascontiguousarray(table[:, -2:]).view(complex)[:, 0]
    reflect = _REFLECTIONS[symmetry]
    if is_sparse:
        return _create_sparse_array(path, shape, table[:, :2], values, reflect)
    if reflect is None:
        return values.reshape(shape, order="F")
    matrix = np.zeros(shape, values.dtype)
    cols, rows = np.triu_indices(shape[0], symmetry == "skew-symmetric")
    matrix[cols, rows] = reflect(values)
    matrix[rows, cols] = values
    return matrix


def write_matrix(matrix: np.ndarray, path: Path) -> None:
    from scipy.io import mmwrite

    # Text is read as double precision, so a single-precision value needs all of those digits.
    dtype = {"c": complex, "f": float, "u": np.uint64}.get(matrix.dtype.kind, np.int64)
    with get_opener(path)(path, "wb") as file:
        mmwrite(file, matrix.astype(dtype, copy=False), symmetry="general")


def _parse_banner(path: Path, line: Line) -> tuple[bool, str, str]:
    """Return whether the format is sparse, the field and the symmetry."""
    number, text = line
    match text.lower().lstrip("%").split():
        case ["matrixmarket", "matrix", "coordinate" | "array" as form, field, symmetry] if (
            field in _VALUES_PER_ENTRY
            and symmetry in _REFLECTIONS
            and (form, field) != ("array", "pattern")
        ):
            return form == "coordinate", field, symmetry
    banner = "%%MatrixMarket matrix coordinate real general"
    raise create_line_error(path, number, f"expected a banner like {banner!r}, not {text[:80]!r}")


def _parse_sizes(path: Path, line: Line, is_sparse: bool, symmetry: str) -> tuple[Shape, int]:
    """Return the shape and the number of entries that follow."""
    number, text = line
    words = text.split()
    if len(words) != 2 + is_sparse or not all(w.isdecimal() and len(w) < 19 for w in words):
        expected = "rows, columns and entries" if is_sparse else "rows and columns"
        cause = f"expected the numbers of {expected}, not {text[:80]!r}"
        raise create_line_error(path, number, cause)
    height, width, *count = map(int, words)
    check_array_metadata(str(path), (height, width), np.dtype(float))
    if symmetry != "general" and height != width:
        cause = f"a {symmetry} matrix must be square, not {height}×{width}"
        raise create_line_error(path, number, cause)
    if is_sparse or symmetry == "general":
        return (height, width), count[0] if is_sparse else height * width
    return (height, width), height * (height + (-1 if symmetry == "skew-symmetric" else 1)) // 2


def _parse_entries(path: Path, lines: Iterator[Line], width: int, count: int) -> np.ndarray:
    """Return one row for each entry. Memory follows the file's size, not the declared `count`."""
    number, text = 0, ""

    def iter_entries() -> Iterator[str]:
        nonlocal number, text
        for number, text in islice(lines, count + 1):  # noqa: B007
            if len(text.partition("%")[0].split()) != width:
                raise ValueError
            # Fortran writes exponents with a D.
            yield text.replace("D", "e").replace("d", "e")

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            table = np.loadtxt(iter_entries(), comments="%", ndmin=2).reshape(-1, width)
    except (FormatError, LimitError):
        raise
    except ValueError as error:
        cause = f"expected {width} numbers, not {text[:80]!r}"
        raise create_line_error(path, number, cause) from error
    if len(table) != count:
        found = len(table) if len(table) < count else "more"
        raise FormatError(f"{path} declares {count} entries but has {found}")
    return table


def _create_sparse_array(
    path: Path, shape: Shape, indices: np.ndarray, values: np.ndarray, reflect: Any
) -> Any:
    from scipy.sparse import coo_array

    def check_entries(is_invalid: np.ndarray, cause: str) -> None:
        if is_invalid.any():
            row, col = indices[entry := is_invalid.argmax()]
            raise FormatError(f"{path}: entry {entry + 1} is at ({row:.15g}, {col:.15g}), {cause}")

    is_valid = (indices >= 1) & (indices <= shape) & (indices == indices.round())
    check_entries(~is_valid.all(axis=1), f"but indices are integers from (1, 1) to {shape}")
    rows, cols = indices.T.astype(np.int64) - 1
    if reflect:
        off_diagonal = rows != cols
        check_entries(
            off_diagonal & np.isin(rows * shape[1] + cols, cols * shape[1] + rows),
            "and its transpose is listed too; list one triangle, or declare the matrix general",
        )
        rows, cols = np.append(rows, cols[off_diagonal]), np.append(cols, rows[off_diagonal])
        values = np.append(values, reflect(values[off_diagonal]))
    return coo_array((values, (rows, cols)), shape)
