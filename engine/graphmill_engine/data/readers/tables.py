"""Tables with a sample in each row: CNTK's UCIFast, and CSV."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from graphmill_engine.core.sparse import Sparse
from graphmill_engine.data.blocks import Block, Column, to_float
from graphmill_engine.data.config import Config
from graphmill_engine.data.readers.named_columns import find_header, read_named
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.readers.table_cells import KEY_NAME, LABEL_NAME, TOTAL, read_number
from graphmill_engine.data.readers.table_dialect import WHITE_SPACE, Dialect, sniff, split
from graphmill_engine.data.text import numbers, shown
from graphmill_engine.support.errors import DataError, listing, suggestion

_SAMPLE_LINES, _SAMPLE_CHARACTERS, _BLOCK_CELLS = 200, 1 << 16, 1 << 17


@dataclass
class _Stream:
    columns: list[int]
    classes: int | None = None
    """Set if the one column holds categories."""
    mapping: dict[str, int] | None = None

    def parse(self, cells: list[str], decimal: str, missing: bool) -> Any:
        mine = [cells[column] for column in self.columns]
        if self.classes:
            return self._category(mine[0].strip(), decimal)
        if decimal == ".":
            try:
                return numbers(mine)
            except ValueError:
                pass
        return [
            read_number(cell, column, decimal, may_be_missing=missing)
            for cell, column in zip(mine, self.columns, strict=True)
        ]

    def _category(self, cell: str, decimal: str) -> int:
        if self.mapping is not None and cell in self.mapping:
            return self.mapping[cell]
        # A spreadsheet may have turned the label 1 into 1.0.
        if whole := re.fullmatch(rf"\+?(-?\d{{1,18}})({re.escape(decimal)}0*)?", cell):
            if self.mapping is None and 0 <= int(whole[1]) < (self.classes or 0):
                return int(whole[1])
            if self.mapping is not None and whole[1] in self.mapping:
                return self.mapping[whole[1]]
        expected = f"one of {listing(self.mapping)}" if self.mapping else f"from 0 to {(self.classes or 0) - 1}"
        raise ValueError(f"in column {self.columns[0] + 1}, expected a label {expected}, but got {shown(cell)}")


def read_table(config: Config, source: Source) -> Iterator[Block]:
    config.allow(
        "file", "streams", "delimiter", "decimal", "header", "label_column", "label_mapping", "precision",
        "custom_delimiter", "custom_decimal_point",
    )  # fmt: skip
    name, dtype = config.path("file"), config.dtype(source.hints.dtype)
    lines = source.lines(name, main=True, blank=True)
    start: list[tuple[int, str]] = []
    characters = 0
    for line in lines:
        if start or line[1].strip(" \n"):
            start.append(line)
            characters += len(line[1])
        if len(start) >= (_SAMPLE_LINES if characters < _SAMPLE_CHARACTERS else 8):
            break
    if not any(text.strip() for _, text in start):
        return
    wanted, missing = source.hints.columns, source.hints.missing
    if wanted and "streams" not in config and (header := find_header(start, config, wanted, name)):
        yield from read_named(header, itertools.chain(start, lines), config, source)
        return
    configured = config.streams("start", "columns", "label_type", "label_dim", "label_mapping", "label_mapping_file")
    needed = [(c.count("start", 0) or 0) + (c.count("dim") or 1) for c in configured.values()]
    hinted = sum(map(math.prod, source.hints.inputs.values()))
    dialect = sniff(start, config, name, max(needed, default=hinted) or None)
    if configured:
        key_column, streams = None, _configured(configured, dialect, source, name)
    else:
        key_column, streams = _arrange(config, dialect, source, name)
    source.textual.update(streams)
    if titles := dialect.above - (dialect.names is not None):
        source.skipped[f"title rows of {name}"] += titles
    data = (line for line in itertools.chain(start, lines) if line[0] >= dialect.first_line)
    width = len(dialect.numeric)
    rows = enumerate(split(data, dialect.delimiter, name, width if missing else 0))
    # Under a header, the unused cells at the end of a row may be empty.
    used = 1 + max(key_column or 0, *(max(stream.columns) for stream in streams.values()))
    fewest = used if dialect.names and dialect.delimiter != WHITE_SPACE else width
    step = max(1, _BLOCK_CELLS // max(width, sum(len(stream.columns) for stream in streams.values())))
    while group := list(itertools.islice(rows, step)):
        keys, parsed = [], []
        for position, (line_number, cells) in group:
            if not any(map(str.strip, cells)):
                # A spreadsheet's spare row, or a sample with no values. It keeps its position, so no key shifts.
                source.skipped[f"empty rows of {name}"] += 1
                continue
            try:
                if not fewest <= len(cells) <= len(dialect.names or dialect.numeric):
                    raise ValueError(f"expected {width} columns, but got {len(cells)}")
                if key_column is not None and TOTAL.fullmatch(cells[key_column].strip()):
                    raise ValueError(f"the row {shown(cells[key_column])} is a spreadsheet's total, not a sample")
                parsed.append(
                    [
                        stream.parse(cells, dialect.decimal, missing and key != "labels")
                        for key, stream in streams.items()
                    ]
                )
                keys.append(str(position) if key_column is None else cells[key_column].strip())
            except ValueError as cause:
                hint = "" if position or dialect.above else "; if this row names the columns, set 'header'"
                source.reject(f"{name}, line {line_number}", f"{cause}{hint}")
        columns = {
            key: Column.singles(Sparse.one_hot(values, stream.classes) if stream.classes else to_float(values, dtype))
            for (key, stream), values in zip(streams.items(), zip(*parsed, strict=True), strict=False)
        }
        if keys:
            yield Block(keys, columns)


def _column(reference: Any, dialect: Dialect, name: str) -> int:
    """Find a column by its header, or by its position from 0 (from -1 at the end)."""
    width, names = len(dialect.numeric), (dialect.names or [])[: len(dialect.numeric)]
    if type(reference) is int and -width <= reference < width:
        return reference % width
    found = [index for index, header in enumerate(names) if header.casefold() == str(reference).casefold()]
    if len(found) != 1:
        raise DataError(
            f"{name}: expected one column {shown(str(reference))}, but there are {len(found)}."
            f"{suggestion(str(reference), names)} The table has {width} columns, with the names {listing(names)}."
        )
    return found[0]


def _categories(column: int, options: Config, source: Source) -> _Stream:
    has_mapping = "label_mapping" in options or "label_mapping_file" in options
    mapping = source.names(options.path("label_mapping", "label_mapping_file")) if has_mapping else None
    classes = options.count("label_dim") or len(mapping or ())
    if classes < len(mapping or [0]):
        raise options.wrong("label_dim", "at least the number of labels")
    return _Stream([column], classes, mapping)


def _configured(configured: dict[str, Config], dialect: Dialect, source: Source, name: str) -> dict[str, _Stream]:
    streams, width = {}, len(dialect.numeric)
    for key, options in configured.items():
        if references := options.find("columns", list):
            columns = [_column(reference, dialect, name) for reference in references]
        else:
            start = options.count("start", 0) or 0
            stop = start + (options.count("dim") or source.hints.dims.get(key) or max(width - start, 1))
            if stop > width:
                raise DataError(
                    f"{name}, line {dialect.first_line}: {key!r} needs {stop} columns, but there are {width}."
                )
            columns = list(range(start, stop))
        categorical = any(option in options for option in ("label_dim", "label_mapping", "label_mapping_file"))
        kind = options.choice(
            "label_type", ("category", "regression", "none"), "category" if categorical else "regression"
        )
        if kind == "category" and len(columns) > 1:
            raise options.wrong("dim", "1, for a category")
        if kind != "none":
            streams[key] = _categories(columns[0], options, source) if kind == "category" else _Stream(columns)
    if not streams:
        raise DataError(f"{name}: every stream has the label type 'none', so there is nothing to read.")
    return streams


def _arrange(config: Config, dialect: Dialect, source: Source, name: str) -> tuple[int | None, dict[str, _Stream]]:
    """With no configured streams: the column of keys, if any, and the streams that the header and the model suggest."""
    names, free = dialect.names or [], list(range(len(dialect.numeric)))
    dims = {key: math.prod(shape) for key, shape in source.hints.inputs.items()}
    all_dims = dims | source.hints.optional
    label = _column(config.options["label_column"], dialect, name) if "label_column" in config else None
    free = [column for column in free if column != label]
    key_column = None
    keyed = [
        c for c in free if names and names[c] not in all_dims and (KEY_NAME.fullmatch(names[c]) or not (c or names[c]))
    ]
    if keyed and len(free) > 1:
        free.remove(key_column := keyed[0])
    streams = {}
    for key, dim in all_dims.items():
        named = [c for c in free if names and re.fullmatch(rf"{re.escape(key)}([ _.]?\d+|\[\d+\])?", names[c], re.I)]
        if len(named) == dim:
            streams[key] = _Stream(named)
            free = sorted({*free} - {*named})
    wanted = sum(dim for key, dim in dims.items() if key not in streams) if dims else None
    vector = [c for c in free if names and LABEL_NAME.fullmatch(re.sub(r"[ _.]?\d+$|\[\d+\]$", "", names[c]))]
    notes = [column for column in {*free} - {*vector} if names and not dialect.numeric[column]]
    if notes and (label is not None or vector or len(notes) > 1):
        source.skipped[f"columns of text in {name}"] += len(notes)
        free = sorted({*free} - {*notes})
    if label is None and len(vector) > 1 and len(free) != wanted:
        streams["labels"], free = _Stream(vector), sorted({*free} - {*vector})
    elif label is None and len(free) != wanted:
        label = _label_column(free, wanted, dialect, source, name)
        free = [column for column in free if column != label]
    if wanted not in (None, 0, len(free)):
        raise DataError(
            f"{name}, line {dialect.first_line}: the model takes {wanted} values, but there are {len(free)} columns "
            "of features. Configure 'streams' to say which columns to read."
        )
    if free and wanted != 0:
        streams["features"] = _Stream(free)
    elif free:
        source.skipped[f"unused columns of {name}"] += len(free)
    if label is not None and "label_mapping" in config:
        streams["labels"] = _categories(label, config, source)
    elif label is not None and dialect.numeric[label]:
        streams["labels"] = _Stream([label])
    elif label is not None:
        source.skipped[f"columns of {name} with labels in words, which need a 'label_mapping'"] += 1
    if not streams:
        raise DataError(f"{name}: there are no columns of numbers.")
    return key_column, streams


def _label_column(free: list[int], wanted: int | None, dialect: Dialect, source: Source, name: str) -> int | None:
    named = [column for column in free if dialect.names and LABEL_NAME.fullmatch(dialect.names[column])]
    worded = [column for column in free if not dialect.numeric[column]]
    if len(found := named or worded) == 1:
        return found[0]
    if wanted is None or len(free) != wanted + 1:
        return None
    classes = {str(index) for index in range(min(max(source.hints.classes or 0, 2), 1 << 20))}
    ends = [
        column
        for column in sorted({free[0], free[-1]})
        if all(re.sub(r"[.,]0*$", "", cells[column].strip()) in classes for cells in dialect.sample)
    ]
    if len(ends) != 1 and wanted:
        raise DataError(
            f"{name}, line {dialect.first_line}: there is one column more than the model's {wanted}, and it is not "
            "clear which holds the labels. Set 'label_column': 0 is the first and -1 the last."
        )
    return ends[0] if ends else free[0]
