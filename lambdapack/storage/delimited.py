"""CSV files in any common dialect. An ambiguous file is an error, never a guess.

Cells are converted by `float`. `np.loadtxt` takes half the time, but rejects `1D3`, `3-4i`, decimal
commas and trailing delimiters. `pandas.read_csv` silently pads short rows with NaN.
"""

import csv
import re
from array import array
from collections.abc import Iterator
from itertools import chain, filterfalse, islice
from numbers import Integral
from pathlib import Path

import numpy as np

from lambdapack.errors import FormatError
from lambdapack.storage.text import Line, create_line_error, get_opener, iter_lines

# In order of precedence: beside any of the first three, a comma is part of a number.
DELIMITERS = ("\t", ";", "|", ",")
# The first row of numbers is looked for in this many lines.
MAX_PREAMBLE_LINES = 1000

_FILLER = ' \t\xa0,;|"\x1a'
_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-", "?", "."}
_STARTS_AS_NUMBER = re.compile(r"\W{0,2}\d")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_COMMA_DECIMAL = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_PADDED_FRACTION = re.compile(r"[+-]?\d+,0\d+|-0,\d+")
_INTEGER = re.compile(r"\s*[+-]?\d+\s*")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A|#{4,}[,;\t]")
_YEARS = range(1800, 2201)
_MINUS_SIGNS = str.maketrans("−–", "--")


def read_matrix(
    path: Path, header: int | None, delimiter: str | None, decimal: str | None
) -> np.ndarray:
    """Return the file's numbers as float64 or complex128. One column gives a vector."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal={decimal!r} must be '.' or ','")
    if header is not None and not (isinstance(header, Integral) and header >= 0):
        raise ValueError(f"header={header!r} must be the number of lines above the data")
    if delimiter is not None and len(delimiter) != 1:
        raise ValueError(f"delimiter={delimiter!r} must be one character")
    lines = _iter_content_lines(islice(iter_lines(path), header, None))
    parser = _CsvParser(path, delimiter, decimal)
    preamble: list[Line] = []
    for first in islice(filterfalse(_is_empty_row, lines), MAX_PREAMBLE_LINES):
        if "%%matrixmarket" in first[1].lower():
            raise parser.create_error(first, "this is a Matrix Market file; end its name in .mtx")
        if header is not None or parser.is_data_row(first):
            break
        preamble.append(first)
    else:
        where = f"; line {preamble[-1][0]} is {preamble[-1][1][:60]!r}" if preamble else ""
        raise FormatError(f"{path} has no row of numbers{where}")
    parser.set_first_row(first)
    for line in chain([first], lines):
        parser.add_row(line)
    matrix = parser.to_matrix()
    if preamble:
        parser.check_header(preamble[-1], first, matrix)
    elif header is None:
        parser.check_labels(first, matrix)
    return matrix[:, 0] if matrix.shape[1] == 1 else matrix


def write_matrix(matrix: np.ndarray, path: Path, delimiter: str) -> None:
    """Write the shortest text that reads back as each value."""
    with get_opener(path)(path, "wt", encoding="utf-8") as file:
        for row in matrix.astype(int) if matrix.dtype == bool else matrix:
            file.write(delimiter.join(str(value).strip("()") for value in row.tolist()) + "\n")


def _iter_content_lines(lines: Iterator[Line]) -> Iterator[Line]:
    for number, text in lines:
        start = text.lstrip(_FILLER)
        if text and (not start.startswith("#") or _SPREADSHEET_ERROR.match(start)):
            yield number, text.translate(_MINUS_SIGNS) if not text.isascii() else text


def _is_empty_row(line: Line) -> bool:
    # A lone "" is how pandas writes a missing value of a vector.
    return not line[1].lstrip(_FILLER) and line[1] != '""'


def _parse_number(cell: str) -> complex | None:
    """Parse the notations of Python, MATLAB and Fortran. Return None for anything else."""
    if "_" in cell:
        return None
    text = re.sub(r"(?<=[\d.])i$", "j", cell.lower().replace("d", "e"))
    try:
        # `complex` would read (5), the accounting notation for -5, as 5.
        return complex(text) if re.search(r"[\d.nf]j", text) else float(text)
    except ValueError:
        return None


class _CsvParser:
    """The rows read so far, and what they show of the file's conventions."""

    def __init__(self, path: Path, delimiter: str | None, decimal: str | None) -> None:
        self.path, self.delimiter, self.decimal = path, delimiter, decimal
        self.values = array("d")
        self.imaginary: dict[int, float] = {}
        self.width = self.first_line_number = 0
        # The first line of only delimiters since the last row of numbers.
        self.empty_row: Line | None = None
        self.has_integer_cell_below_first_row = False
        # The first number seen with each decimal mark, and whether any rules out thousands.
        self.marks: dict[str, tuple[Line, str]] = {}
        self.mark_is_certain = decimal is not None

    def create_error(self, line: Line, cause: str) -> FormatError:
        return create_line_error(self.path, line[0], cause)

    def detect_delimiter(self, text: str) -> str:
        if self.delimiter:
            return self.delimiter
        bare = re.sub(r'"[^"]*"', "x", text).strip(" ")
        # A tab beside another delimiter, or at the end of the line, is only padding.
        bare = re.sub(r"(?:(?<!\s)\s++)?([,;|])\s*", r"\1", bare).rstrip()
        is_spaced = len(bare.split()) > 1 and all(
            _parse_number(word.replace(",", ".")) is not None for word in bare.split()
        )
        options = DELIMITERS[:-1] if is_spaced or self.decimal == "," else DELIMITERS
        return next((mark for mark in options if mark in bare), " ")

    def split_cells(self, line: Line) -> list[str]:
        text = line[1]
        delimiter = self.detect_delimiter(text)
        if '"' not in text:
            cells = text.split(None if delimiter == " " else delimiter)
        else:
            try:
                cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
            except csv.Error as error:
                raise self.create_error(line, str(error)) from error
        while len(cells) > 1 and not cells[-1].strip():
            cells.pop()
        return cells

    def is_data_row(self, line: Line) -> bool:
        """Return False if the line is mostly words. A malformed first row is not a header."""
        cells = [cell.strip() for cell in self.split_cells(line)]
        present = [cell for cell in cells if cell.lower() not in _MISSING]
        numeric = sum(_parse_number(re.sub(r"[,'\s]", "", cell)) is not None for cell in present)
        if self.detect_delimiter(line[1]) == " " and numeric < len(present):
            numeric -= not _STARTS_AS_NUMBER.match(present[0])
        is_malformed = all(_STARTS_AS_NUMBER.match(cell) or cell[0] == "#" for cell in present)
        return is_malformed or 2 * numeric >= len(present)

    def set_first_row(self, line: Line) -> None:
        self.delimiter = self.detect_delimiter(line[1])
        self.first_line_number, self.width = line[0], len(self.split_cells(line))

    def add_row(self, line: Line) -> None:
        text = line[1]
        if _is_empty_row(line):
            # pandas writes a row of NaN like this. Spreadsheets also add such rows below the data.
            if '"' in text or (self.delimiter != " " and str(self.delimiter) in text):
                self.empty_row = self.empty_row or line
            return
        if self.empty_row:
            cause = "every value of this row is missing; fill it in, or delete the line"
            raise self.create_error(self.empty_row, cause)
        cells = self.split_cells(line)
        if self.values and not self.has_integer_cell_below_first_row:
            self.has_integer_cell_below_first_row = any(map(_INTEGER.fullmatch, cells))
        if not self.mark_is_certain or self.delimiter != "," or '"' in text:
            cells = self.normalize_decimal_marks(line, cells)
        try:
            if "_" in text:
                raise ValueError
            row = list(map(float, cells))
        except ValueError:
            row = [self.parse_cell(line, column, cell) for column, cell in enumerate(cells)]
        if self.width == 2 and self.decimal is None and _PADDED_FRACTION.fullmatch(text):
            cause = f"{text!r} may be one number or two; pass decimal=',' or decimal='.'"
            raise self.create_error(line, cause)
        if len(row) != self.width:
            first = f"line {self.first_line_number}"
            advice = f"fill in what is missing, or pass header= if {first} is not data"
            cause = f"{len(row)} values, but {first} has {self.width}; {advice}"
            raise self.create_error(line, cause)
        self.values.extend(row)

    def normalize_decimal_marks(self, line: Line, cells: list[str]) -> list[str]:
        """Return the cells with decimal points, and record which mark the file uses."""
        joined = "".join(cells)
        for mark in ".,":
            if mark not in joined or (mark in self.marks and self.mark_is_certain):
                continue
            marked = [cell.strip() for cell in cells if mark in cell]
            self.marks.setdefault(mark, (line, marked[0]))
            if len({*self.marks, self.decimal or mark}) > 1:
                raise self.create_error(
                    line,
                    f"{marked[0]!r} has {mark!r}, but the decimal mark is the other of '.' and "
                    f"','; save the file with one decimal mark and no thousands separators",
                )
            # Spreadsheets that separate by semicolons group thousands with points.
            may_group = mark == "," or self.delimiter == ";"
            self.mark_is_certain |= not (may_group and all(map(_GROUPED.fullmatch, marked)))
        return [cell.replace(",", ".") for cell in cells] if "," in joined else cells

    def parse_cell(self, line: Line, column: int, cell: str) -> float:
        value = _parse_number(cell.strip())
        if value is None:
            cause = f"{cell.strip()[:40]!r} is not a number" if cell.strip() else "it is empty"
            advice = "" if self.values else f"; pass header={line[0]} if this line is a header"
            raise self.create_error(line, f"in column {column + 1}, {cause}{advice}")
        if isinstance(value, complex):
            self.imaginary[len(self.values) + column] = value.imag
        return value.real

    def to_matrix(self) -> np.ndarray:
        if self.marks and not self.mark_is_certain:
            ((mark, (line, cell)),) = self.marks.items()
            raise self.create_error(
                line,
                f"{mark!r} in {cell!r} may mark decimals or thousands; pass decimal={mark!r}, or "
                f"save the file without thousands separators",
            )
        values = np.frombuffer(self.values)
        if self.imaginary:
            values = values.astype(complex)
            values.imag[list(self.imaginary)] = list(self.imaginary.values())
        return values.reshape(-1, self.width)

    def check_labels(self, first: Line, matrix: np.ndarray) -> None:
        """Refuse a first row of ascending integers, unless the other rows show that it is data."""
        number, text = first
        (height, width), labels, body = matrix.shape, matrix[0].real, matrix[1:]
        is_ascending = (np.diff(labels) > 0).all()
        are_integers = all(map(_INTEGER.fullmatch, self.split_cells(first)))
        if height < 2 or not (is_ascending and are_integers):
            return
        # pandas labels columns 0, 1, 2, …, and writes every float with a decimal point.
        is_range = text == str(self.delimiter).join(map(str, range(width)))
        has_other_notation = height > 2 and not self.has_integer_cell_below_first_row
        if width == 1:
            is_ambiguous = is_range and has_other_notation
        elif is_range:
            is_integral = (matrix == matrix.round()).all()
            is_data = is_integral and (height == width or matrix[1, 0] == width)
            is_ambiguous = has_other_notation or not is_data
        else:
            are_years = np.isin(labels, _YEARS).all() and not np.isin(body, _YEARS).all()
            is_ambiguous = has_other_notation or bool(are_years)
        if is_ambiguous:
            cause = f"{text[:40]!r} may be labels or data; pass header={number} or header=0"
            raise self.create_error(first, cause)

    def check_header(self, header: Line, first: Line, matrix: np.ndarray) -> None:
        """Refuse a last header line that makes the rows below it ambiguous."""
        number, text = header
        names = [name.strip() for name in self.split_cells(header)]
        width, row = self.width, first[1].strip(" ")
        is_row_index = matrix[0, 0] in (0, 1) and (np.diff(matrix[:, 0]) == 1).all()
        is_unnamed = len(names) == width and names[0] in ("", "Unnamed: 0")
        if width > 1 and (is_unnamed or (len(names) == width - 1 > 1 and is_row_index)):
            cause = "column 1 has no name, so it may hold row labels; remove it"
        elif width < len(names) <= row.count(str(self.delimiter)) + 1 and self.delimiter != " ":
            cause = f"column {names[width]!r} has no values; remove it"
        elif len(text.split()) == len(names) == 1 < width and _COMMA_DECIMAL.fullmatch(row):
            cause = f"one name is above {row!r}; pass decimal=',' for one column"
        elif width == 1 and re.search(r"(?<![\w.])\d+\.\d+$", text):
            cause = f"{text[:40]!r} may be a header or a malformed value; correct it"
        else:
            return
        raise self.create_error(header, f"{cause}, or pass header={number} to read the rest as is")
