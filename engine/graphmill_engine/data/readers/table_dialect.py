"""Works out how a table is written: its delimiter, its decimal mark, and the title and header above the data."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from graphmill_engine.data.config import Config
from graphmill_engine.data.readers.table_cells import is_amount, is_number
from graphmill_engine.data.readers.table_headings import Headings
from graphmill_engine.data.text import shown
from graphmill_engine.support.errors import DataError

WHITE_SPACE = " "
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")

Row = tuple[int, list[str]]
"""A line's number and its cells."""


@dataclass
class Dialect:
    delimiter: str
    decimal: str
    first_line: int
    """The line at which the data starts."""
    above: int
    """How many rows come before it."""
    names: list[str] | None
    sample: list[list[str]]
    """The first rows of data that have the usual number of cells."""
    numeric: list[bool]
    """For each column, whether it mostly holds numbers."""


def split(lines: Iterable[tuple[int, str]], delimiter: str, name: str, width: int = 0) -> Iterator[Row]:
    """Rows, without the empty cells at their ends past `width`. A blank line is no row, but one such as `,,` is."""
    if delimiter == WHITE_SPACE:
        yield from ((line_number, cells) for line_number, line in lines if (cells := line.split()))
        return
    taken: list[tuple[int, str]] = []  # The lines of the row that is being read.

    def texts() -> Iterator[str]:
        for line_number, line in lines:
            taken.append((line_number, line))
            # The csv module takes spaces after a closing quote for damage.
            yield re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line) if '" ' in line else line

    try:
        for cells in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True):
            while len(cells) > width and not cells[-1].strip():
                cells.pop()
            first_number, first_text = taken[0]
            if first_text.strip() or delimiter in first_text:
                yield first_number, cells
            taken.clear()
    except csv.Error as error:
        raise DataError(f"{name}, line {taken[0][0]}: the quotes or cells are damaged ({error}).") from None


def sample_rows(lines: list[tuple[int, str]], delimiter: str) -> list[Row]:
    """The rows that are not empty."""
    rows: list[Row] = []
    # The sample may end inside a quoted cell. Real damage is reported when the rows are read.
    with suppress(DataError):
        rows.extend(row for row in split(lines, delimiter, "") if row[1])
    return rows


def _usual(rows: list[Row]) -> list[list[str]]:
    """The rows of the commonest length among those with numbers; of equally common lengths, the later."""
    data = [cells for _, cells in rows if any(map(is_number, cells))]
    lengths = Counter(len(cells) for cells in reversed(data))
    usual = max(lengths, key=lengths.__getitem__, default=0)
    return [cells for cells in data if len(cells) == usual]


def _delimiter(lines: list[tuple[int, str]], name: str, width: int | None) -> str:
    def score(delimiter: str) -> tuple[int, bool]:
        """How many digits end up in numbers, and then whether it splits the rows at all."""
        usual = _usual(sample_rows(lines, delimiter))
        digits = sum(sum(map(str.isdigit, cell)) for cells in usual for cell in cells if is_number(cell))
        return digits, bool(usual) and len(usual[0]) > 1

    best = max("\t", ";", ",", WHITE_SPACE, "|", key=score)
    rows = sample_rows(lines, best)
    usual = _usual(rows)
    if best == "\t" and not any("\t" in line for _, line in lines):
        return WHITE_SPACE if not any('"' in line for _, line in lines) else best
    # Rows such as 1,5 are two whole numbers, or one with a decimal comma. A header shows which.
    if best == "," and len(usual[0]) == 2 and all(re.fullmatch(r"-?\d+,\d+", ",".join(cells)) for cells in usual):
        above = [cells for _, cells in rows if not any(map(is_number, cells))]
        if width == 1 and not (above and len(above[-1]) == 2):
            if above:
                return ";"
            raise DataError(
                f"{name}, line {rows[0][0]}: {shown(','.join(usual[0]))} may be one number or two. "
                "Set 'delimiter' to ',' for two, or 'decimal' to ',' for one."
            )
    return best


def decimal_mark(rows: list[Row], delimiter: str, name: str) -> str:
    cells = [(line_number, cell.strip()) for line_number, row in rows for cell in row if is_number(cell)]
    commas = [(line_number, cell) for line_number, cell in cells if "," in cell]
    points = [(line_number, cell) for line_number, cell in cells if "." in cell]
    # A program that pads 4.5 to 4.500 would not write 7 bare in the same column.
    if delimiter in ";\t" and points and all(_MAYBE_THOUSANDS.fullmatch(cell) for _, cell in points):
        padded = [point for point in points if point[1].endswith("0")]
        for column in zip(*(row for _, row in rows), strict=False):
            if padded and padded[0][1] in column and any(cell.lstrip("-").isdigit() for cell in column):
                raise _unclear(name, *padded[0], ".")
    if len(commas) <= len(points):
        return "."
    if all(_MAYBE_THOUSANDS.fullmatch(cell) for _, cell in commas):
        raise _unclear(name, *commas[0], ",")
    return ","


def _unclear(name: str, line_number: int, cell: str, mark: str) -> DataError:
    return DataError(
        f"{name}, line {line_number}: the {mark!r} in {shown(cell)} may mark decimals or thousands. "
        f"Set 'decimal' to {mark!r} for decimals, or save the file without thousands separators."
    )


def _has_numbered_columns(rows: list[Row], usual: list[list[str]], name: str) -> bool:
    """pandas numbers the columns that have no names, after an empty cell if it also writes the index."""
    first = [cell.strip() for cell in rows[0][1]]
    if len(rows) < 2 or len(first) < 2:
        return False
    counting = [str(column) for column in range(len(first))]
    if first == ["", *counting[:-1]]:
        index = [cells[0].strip() for _, cells in rows[1:]]
        if index == [str(row) for row in range(len(index))] or not any(map(is_number, index)):
            return True
    elif first != counting or not all(re.search("[.,]", cells[0] + cells[1]) for cells in usual[1:]):
        return False
    raise DataError(f"{name}, line {rows[0][0]}: 0, 1, ... may be a header or data. Set 'header' to say which.")


def sniff(lines: list[tuple[int, str]], config: Config, name: str, width: int | None) -> Dialect:
    """`lines` start the file. `width` is the number of columns that are needed, if known."""
    delimiter = config.find("delimiter", str) or config.find("custom_delimiter", str)
    decimal = config.find("decimal", str) or config.find("custom_decimal_point", str)
    for option, mark in (("delimiter", delimiter), ("decimal", decimal)):
        if mark is not None and (len(mark) != 1 or mark in '"\r\n0123456789'):
            raise DataError(f"The option {option!r} must be one punctuation mark, but it is {shown(mark)}.")
    if stated := re.fullmatch(r'"?sep=([^"\d])"?', lines[0][1].strip("\n")):
        delimiter = delimiter or stated[1]
    if decimal not in (None, ".", ","):
        lines = [(line_number, line.replace(decimal, ".")) for line_number, line in lines]
    if delimiter is None:
        unquoted = decimal == "," and not any('"' in line for _, line in lines)
        delimiter = _delimiter([(at, line.replace(",", ".")) for at, line in lines] if unquoted else lines, name, width)
    rows = sample_rows(lines, delimiter)
    if not (usual := _usual(rows)):
        list(split(lines, delimiter, name))
        raise DataError(f"{name}, line {lines[0][0]}: expected rows of numbers, but got {shown(lines[0][1].strip())}.")
    columns = zip(*usual[-50:], strict=True)
    numeric = [2 * sum(map(is_amount, cells)) >= len(cells) for cells in columns]
    headings, header = Headings(numeric, spaced=delimiter == WHITE_SPACE), config.find("header", bool)
    above = headings.count([cells for _, cells in rows]) if header is not False and any(numeric) else 0
    if not above and (header or (header is None and _has_numbered_columns(rows, usual, name))):
        above = 1
    data = rows[above:]
    if not (sample := [cells for _, cells in data if len(cells) == len(numeric)]):
        raise DataError(f"{name}: there are no rows of data below the header.")
    names = headings.names([cells for _, cells in rows[:above]])
    # Empty rows just above the first full one are among the data.
    last_heading = rows[above - 1][0] if above else 0
    first_line = next(line_number for line_number, _ in split(lines, delimiter, name) if line_number > last_heading)
    return Dialect(delimiter, decimal or decimal_mark(data, delimiter, name), first_line, above, names, sample, numeric)
