"""What the text of one cell in a table looks like."""

import math
import re

from graphmill_engine.data.text import number, shown

LABEL_NAME = re.compile(r"labels?|targets?|class(es)?|category|y", re.IGNORECASE)
TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|average", re.IGNORECASE)
KEY_NAME = re.compile(r"key|id|index|unnamed: 0", re.IGNORECASE)

_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?((\d+([.,]\d+|\.)?|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_AMOUNT = re.compile(r"\W{0,3}\d[\d.,'\s]{0,40}[^\d\s]{0,3}\s?")
_MISSING = re.compile(
    r"""
    [\W_]+                                  # ? - . ***
    | [<(\[]? (
        n[./]?\ ?[ad]\.? | k\.\ ?a\.? | \\n | nat | nan\(\w*\) | null | none | nil | missing | unknown | undefined
        | empty | blank | invalid | err(or)? | tbd | no\ (data|value) | not\ (available|applicable)
    ) [>)\]]?
    | \#(n/a(\ n/a)? | n[av] | \w+(/0)?[!?])  # A spreadsheet's errors, such as #DIV/0!
    | -?1\.\#\w+                            # The NaN of Microsoft's C library
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SIMPLE_UNIT = r"([kMGcmnu\N{MICRO SIGN}]?(m|g|s|l|L|V|A|W|Wh|J|N|Pa|Hz|K|B|mol|bar)|h|min|in|ft|lb|deg|rad|px)"
_POWER = r"(\^?[23\N{SUPERSCRIPT TWO}\N{SUPERSCRIPT THREE}])?"
_UNIT = re.compile(rf"\[.+\]|\(.+\)|%|\$|\N{{DEGREE SIGN}}[CF]?|{_SIMPLE_UNIT}{_POWER}(/{_SIMPLE_UNIT}{_POWER})?")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_amount(cell: str) -> bool:
    """A number, or one that cannot be read, such as $5 or 1 250 kg. It must not pass for a label, a note or a name."""
    return is_number(cell) or _AMOUNT.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    """Whether it is a mark for a missing value. Na is sodium, and % and $ are units."""
    return cell.strip() not in ("Na", "%", "$", "#") and _MISSING.fullmatch(cell.strip()) is not None


def read_number(cell: str, column: int, decimal: str, *, may_be_missing: bool) -> float:
    try:
        if decimal != "." and "." in cell:
            raise ValueError
        return number(cell.replace(decimal, ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        if may_be_missing and (not cell.strip() or is_missing(cell)):
            return math.nan
        expected = "a number" if decimal == "." else f"a number with the decimal mark {decimal!r}"
        got = shown(cell) if cell.strip() else "an empty cell"
        raise ValueError(f"in column {column + 1}, expected {expected}, but got {got}") from None


def is_unit(cell: str) -> bool:
    return not is_missing(cell) and _UNIT.fullmatch(cell.strip()) is not None
