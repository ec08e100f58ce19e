"""Tells the titles and the header at the top of a table from its first rows of data.

A row that may be data is data. If it is damaged, that is then an error, as it would be further down.
"""

import itertools
import re
from dataclasses import dataclass

from graphmill_engine.data.readers.table_cells import KEY_NAME, LABEL_NAME, is_amount, is_missing, is_number, is_unit


@dataclass
class Headings:
    numeric: list[bool]
    """For each column, whether it mostly holds numbers."""
    spaced: bool
    """Whether white space divides the cells."""

    def count(self, rows: list[list[str]]) -> int:
        """How many of a table's first rows are not data."""
        top = list(itertools.takewhile(self._may_be_heading, rows))
        if len(top) == len(rows):
            return 0
        if (header := self._header(top)) is None:
            return len(list(itertools.takewhile(lambda cells: not self._is_name_without_numbers(cells), top)))
        below = itertools.takewhile(self._may_follow_header, top[header + 1 :])
        return header + 1 + len(list(below))

    def names(self, headings: list[list[str]]) -> list[str] | None:
        """The columns' names, from the rows above the data."""
        header = self._header(headings)
        return None if header is None else self._as_names(headings[header])

    def _may_be_heading(self, cells: list[str]) -> bool:
        whole = len(cells) == len(self.numeric)
        telling = itertools.compress(cells, self.numeric) if whole else cells
        filled = [cell for cell in telling if cell.strip()]
        words = [cell.strip() for cell in filled if not is_amount(cell) and not is_missing(cell)]
        values = len(filled) - len(words)
        if not words:
            return not whole and _is_rule(cells)
        if _is_comment(cells) or _are_units(filled):
            return True
        if len(words) > 1 and len(set(words)) == 1:  # Names differ, so this is a mark for missing values.
            return False
        if is_number(filled[0]):
            return False
        # A few names may look like values, and so may a word in a title, such as its year.
        return values < len(words) or (values == len(words) and not whole and self.numeric[0])

    def _header(self, top: list[list[str]]) -> int | None:
        """Which of the rows that may be headings names the columns."""
        width = len(self.numeric)
        rows = {index: self._as_names(cells) for index, cells in enumerate(top)}
        # Empty cells at the end of a row are lost, so a header may be longer than the rows.
        wide = [index for index, row in rows.items() if len(row) == width or (len(row) > width and not self.spaced)]
        if not wide:
            return None
        for index in wide:
            if any(LABEL_NAME.fullmatch(name) or KEY_NAME.fullmatch(name) for name in rows[index]):
                return index
        # A title can pass for the names of one or two columns, and for any number if spaces divide them.
        if width > 2 and not self.spaced:
            for index in wide:
                if len(set(rows[index])) == len(rows[index]) == width and not _is_comment(top[index]):
                    return index
        names = [index for index in wide if not _are_units(top[index])]
        return (names or wide)[-1]

    def _may_follow_header(self, cells: list[str]) -> bool:
        return _is_comment(cells) or _is_rule(cells) or _are_units(list(itertools.compress(cells, self.numeric)))

    def _is_name_without_numbers(self, cells: list[str]) -> bool:
        """Whether it could be a sample that has only its name, as in `Ann,,`."""
        return not _is_comment(cells) and not self.spaced and not any(self.numeric[: len(cells)])

    def _as_names(self, cells: list[str]) -> list[str]:
        return [cell[:200].strip("#\"' \t") for cell in cells if cell != "#" or not self.spaced]


def _is_comment(cells: list[str]) -> bool:
    return cells[0].lstrip().startswith("#")


def _is_rule(cells: list[str]) -> bool:
    """A line drawn under a title or the header."""
    return len(cells) == 1 and re.fullmatch(r"[-=_#* ]{4,}", cells[0]) is not None


def _are_units(cells: list[str]) -> bool:
    """A column without a unit has an empty cell or a dash."""
    filled = [cell for cell in cells if cell.strip() not in ("", "-")]
    return bool(filled) and all(map(is_unit, filled))
