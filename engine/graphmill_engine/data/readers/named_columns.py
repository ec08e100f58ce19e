"""Tables for a model with an input for each column. The header is the row that has the inputs' names."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from graphmill_engine.core.node import STRING, DType
from graphmill_engine.core.strings import string_array
from graphmill_engine.data.blocks import BLOCK_RECORDS, Block, Column, groups, to_float
from graphmill_engine.data.config import Config
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.readers.table_cells import KEY_NAME, LABEL_NAME, TOTAL, is_number, read_number
from graphmill_engine.data.readers.table_dialect import WHITE_SPACE, Row, decimal_mark, sample_rows, split
from graphmill_engine.data.text import shown
from graphmill_engine.support.errors import DataError, listing, suggestion

Lines = list[tuple[int, str]]
_TRUTHS = {"true": 1, "false": 0}


@dataclass
class Header:
    delimiter: str
    line: int
    names: list[str]
    columns: dict[str, int]
    """By the name that is wanted."""
    below: list[Row]
    """The first rows of data."""


def _simplified(name: str) -> str:
    """Converters put an underscore in place of whatever cannot be part of an identifier."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def _matching(wanted: str, names: list[str]) -> list[int]:
    exact = [column for column, name in enumerate(names) if name.strip() == wanted]
    return exact or [column for column, name in enumerate(names) if _simplified(name) == _simplified(wanted)]


def find_header(start: Lines, config: Config, wanted: Mapping[str, DType], name: str) -> Header | None:
    """None if there is no such row, and the columns may still be found by position, since all hold numbers."""
    given = config.find("delimiter", str)
    if given is not None and (len(given) != 1 or given in '"\r\n'):
        raise DataError(f"The option 'delimiter' must be one punctuation mark, but it is {shown(given)}.")
    simplified, best = set(map(_simplified, wanted)), Header(",", start[0][0], [], {}, [])
    for delimiter in given or ",;\t|" + WHITE_SPACE * (STRING not in wanted.values()):
        rows = sample_rows(start, delimiter)
        for index, (line, names) in enumerate(rows):
            if len(simplified.intersection(map(_simplified, names))) > len(best.columns) or not best.names:
                columns = {key: found[0] for key in wanted if (found := _matching(key, names))}
                best = Header(delimiter, line, names, columns, rows[index + 1 :])
    for key in wanted:
        count = len(_matching(key, best.names))
        if not count and STRING not in wanted.values():
            return None
        if count != 1:
            raise DataError(
                f"{name}, line {best.line}: expected one column for the input {key!r}, but there are {count}."
                f"{suggestion(key, best.names)} The header has {listing(best.names)}. "
                f"To take another column, bind it, as in --bind {key}=COLUMN."
            )
    return best


def _value(cell: str, column: int, dtype: DType, decimal: str, source: Source) -> Any:
    if dtype == STRING:
        return cell.strip()
    if (truth := _TRUTHS.get(cell.strip().casefold())) is not None:
        return truth
    return read_number(cell, column, decimal, may_be_missing=source.hints.missing and dtype.kind == "f")


def read_named(header: Header, lines: Iterator[tuple[int, str]], config: Config, source: Source) -> Iterator[Block]:
    """An unused column called `id` or so gives the keys, and one of numbers called `label` or so the labels."""
    name, floats = config.path("file"), config.dtype(source.hints.dtype)
    dtypes, columns, width = dict(source.hints.columns), dict(header.columns), len(header.names)
    spare = {column: text.strip() for column, text in enumerate(header.names) if column not in columns.values()}
    key_column = next((column for column, text in spare.items() if KEY_NAME.fullmatch(text)), None)
    whole_rows = [(line, cells + [""] * (width - len(cells))) for line, cells in header.below]
    for column, text in spare.items():
        is_label = LABEL_NAME.fullmatch(text) or text == config.options.get("label_column", source.hints.labels)
        if is_label and all(is_number(cells[column]) for _, cells in whole_rows):
            columns[text], dtypes[text] = column, floats
    for key in source.hints.optional_columns:
        if found := _matching(key, header.names):
            columns[key], dtypes[key] = found[0], STRING
    numeric = [key for key in columns if dtypes[key] != STRING]
    numbers = [(line, [cells[columns[key]] for key in numeric]) for line, cells in whole_rows]
    decimal = config.find("decimal", str) or decimal_mark(numbers, header.delimiter, name)
    source.textual.update(numeric)

    def samples() -> Iterator[tuple[str, list[Any]]]:
        rows = split(itertools.dropwhile(lambda line: line[0] <= header.line, lines), header.delimiter, name, width)
        for position, (line, cells) in enumerate(rows):
            if not any(map(str.strip, cells)):
                source.skipped[f"empty rows of {name}"] += 1
                continue
            try:
                if len(cells) != width:
                    raise ValueError(f"expected {width} columns, but got {len(cells)}")
                if key_column is not None and TOTAL.fullmatch(cells[key_column].strip()):
                    raise ValueError(f"the row {shown(cells[key_column])} is a spreadsheet's total, not a sample")
                values = [_value(cells[at], at, dtypes[key], decimal, source) for key, at in columns.items()]
            except ValueError as cause:
                source.reject(f"{name}, line {line}", str(cause))
                continue
            yield str(position) if key_column is None else cells[key_column].strip(), values

    for group in groups(samples(), lambda sample: sum(len(x) for x in sample[1] if type(x) is str), BLOCK_RECORDS):
        streams = {
            key: Column.singles((string_array(cells) if dtypes[key] == STRING else to_float(cells, floats))[:, None])
            for key, cells in zip(columns, zip(*(values for _, values in group), strict=True), strict=True)
        }
        yield Block([key for key, _ in group], streams)
