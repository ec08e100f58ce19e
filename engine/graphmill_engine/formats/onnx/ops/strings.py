"""The ops on text: joining, splitting, matching, normalising and tokenising, and conversions to and from numbers."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from graphmill_engine.analysis.independence import per_sequence
from graphmill_engine.core import sizes
from graphmill_engine.core.calls import host, host_call, result
from graphmill_engine.core.elementwise import checked
from graphmill_engine.core.movement import broadcast
from graphmill_engine.core.node import BOOL, INT64, STRING, Array, Node
from graphmill_engine.core.strings import STRING_OVERHEAD, bytes_of_cell, cells_of, string_array, string_bytes, text_of
from graphmill_engine.formats.onnx.broadcasting import aligned, broadcast_shape
from graphmill_engine.formats.onnx.registry import MICROSOFT, StringTensor, choose, op
from graphmill_engine.support.budget import checkpoint, release, reserve
from graphmill_engine.support.errors import InputError, ModelError

_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
_START_MARK, _END_MARK = "\x02", "\x03"
_NON_FINITE = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def compiled_pattern(pattern: str, *, longest: bool = False) -> Any:
    """RE2 takes time in proportion to the text, whatever the pattern. Python's own module may take for ever."""
    import re2

    options = re2.Options()
    options.log_errors, options.longest_match, options.never_capture = False, longest, True
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise ModelError(f"RE2 cannot read the regular expression {pattern[:80]!r}: {cause[:120]}.") from None


@per_sequence
def join_strings(left: Array, right: Array) -> Array:
    reserve(
        string_bytes(cells_of(left)) + string_bytes(cells_of(right)) - left.size * STRING_OVERHEAD, "joined strings"
    )
    pairs = zip(cells_of(left), cells_of(right), strict=True)
    return string_array([text_of(first) + text_of(second) for first, second in pairs], left.shape)


@op("StringConcat")
def string_concat(left: Node, right: Node) -> Node:
    shape = broadcast_shape([left.shape, right.shape])
    return host(join_strings, STRING, shape, *(broadcast(x, shape) for x in aligned(left, right)))


@per_sequence
def match_strings(texts: Array, *, pattern: Any) -> Array:
    reserve(texts.size, "the matches of a regular expression")
    found = np.empty(texts.size, BOOL)
    for index, text in enumerate(texts.flat):
        checkpoint()
        found[index] = pattern.fullmatch(bytes_of_cell(text)) is not None
    return found.reshape(texts.shape)


@op("RegexFullMatch")
def regex_full_match(x: Node, *, pattern: str = "") -> Node:
    return host(match_strings, BOOL, x.shape, x, pattern=compiled_pattern(pattern))


def _padded(rows: Sequence[Sequence[str]], shape: Sequence[int], padding: str) -> Array:
    width = max(map(len, rows), default=0)
    reserve(len(rows) * width * STRING.itemsize, "the padded pieces of strings")
    table = np.empty((len(rows), width), STRING)
    table.fill(padding)
    for place, row in zip(table, rows, strict=True):
        checkpoint()
        place[: len(row)] = string_array(row)
    return table.reshape(*shape, width)


def _in_pieces(texts: Array, cut: Callable[[str], list[str]]) -> list[list[str]]:
    rows = []
    for cell in texts.flat:
        checkpoint()
        # Until it is cut, each character may be a piece.
        reserve(most := (len(cell) + 3) * (STRING_OVERHEAD + 4), "the pieces of a string")
        rows.append(cut(text_of(cell)))
        release(most - string_bytes(rows[-1]) - STRING_OVERHEAD)
    return rows


def split_strings(texts: Array, *, delimiter: str, most: int) -> tuple[Array, Array]:
    rows = _in_pieces(texts, lambda text: text.split(delimiter or None, most) if text else [])
    return _padded(rows, texts.shape, ""), np.array([len(row) for row in rows], INT64).reshape(texts.shape)


@op("StringSplit")
def string_split(x: Node, *, delimiter: str = "", maxsplit: int = -1) -> list[Node]:
    call = host_call(split_strings, x, delimiter=delimiter, most=maxsplit)
    return [result(call, 0, STRING, (*x.shape, None)), result(call, 1, INT64, x.shape)]


@per_sequence
def change_case(texts: Array, *, change: Callable[[str], str]) -> Array:
    reserve(string_bytes(cells_of(texts)), "strings in another case")
    return string_array([change(text_of(text)) for text in cells_of(texts)], texts.shape)


def drop_words(texts: Array, *, words: frozenset[str], spelling: Callable[[str], str]) -> Array:
    reserve(2 * texts.size * STRING.itemsize, "the strings that are not stop words")
    kept = [text for text in cells_of(texts) if spelling(text_of(text)) not in words]
    return string_array(kept or [""], (*texts.shape[:-1], -1))


@op("StringNormalizer")
def string_normalizer(
    x: Node, *, case_change_action: str, is_case_sensitive: int, stopwords: Sequence[str] = (), locale: str = ""
) -> Node:
    """Cases follow Unicode, whatever the locale."""
    change = choose(_CASES, case_change_action, "case_change_action")
    if stopwords:
        checks = sizes.require(
            x.rank == 1 or (x.rank == 2 and sizes.equal_sizes(x.shape[0], 1)),
            "Stop words are dropped from one list of strings, but the shape is {}.",
            x.shape,
        )
        spelling = _CASES["NONE" if is_case_sensitive else "LOWER"]
        words = frozenset(map(spelling, stopwords))
        x = host(drop_words, STRING, (*x.shape[:-1], None), checked(x, checks=checks), words=words, spelling=spelling)
    return x if change is str else host(change_case, STRING, x.shape, x, change=change)


def _matches(pattern: Any, text: bytes) -> Iterator[tuple[int, int]]:
    for match in pattern.finditer(text):
        checkpoint()
        if match.end() > match.start():
            yield match.span()


def _between(pattern: Any, text: bytes) -> Iterator[bytes]:
    position = 0
    for start, end in _matches(pattern, text):
        yield text[position:start]
        position = end
    yield text[position:]


def tokenise(texts: Array, *, token: Any, separators: Sequence[Any], shortest: int, mark: bool, padding: str) -> Array:
    """With neither a pattern for tokens nor separators, each character is a token."""

    def cut(text: str) -> list[str]:
        pieces = [text.encode()]
        if token:
            pieces = [pieces[0][start:end] for start, end in _matches(token, pieces[0])]
        for separator in separators:
            pieces = [part for piece in pieces for part in _between(separator, piece) if part]
        words = [piece.decode(errors="replace") for piece in pieces] if token or separators else list(text)
        words = [word for word in words if len(word) >= shortest]
        return [_START_MARK, *words, _END_MARK] if mark else words

    return _padded(_in_pieces(texts, cut), texts.shape, padding)


@op("Tokenizer", domain=MICROSOFT)
def tokenizer(
    x: StringTensor, *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> Node:
    if bool(separators) == bool(tokenexp):
        raise ModelError("Expected either the attribute 'separators' or 'tokenexp'.")
    token = compiled_pattern(tokenexp, longest=True) if tokenexp else None
    patterns = tuple(compiled_pattern(separator, longest=True) for separator in separators if separator)
    settings = {"token": token, "separators": patterns, "shortest": mincharnum, "mark": bool(mark)}
    return host(tokenise, STRING, (*x.shape, None), x, padding=pad_value, **settings)


@per_sequence
def write_numbers(numbers: Array) -> Array:
    reserve(numbers.size * (STRING_OVERHEAD + 12), "numbers as strings")
    if numbers.dtype.kind != "f":
        return string_array([str(int(number)) for number in cells_of(numbers)], numbers.shape)
    texts = (f"{number:.8g}" for number in cells_of(numbers))  # As ONNX Runtime writes them.
    return string_array([_NON_FINITE.get(text, text) for text in texts], numbers.shape)


@per_sequence
def read_numbers(texts: Array, *, whole: bool) -> Array:
    def number(text: str) -> float:
        try:
            found = int(text) if whole and text.strip().lstrip("+-").isdigit() else float(text)
            if not whole or -(2**63) <= (found := math.trunc(found)) < 2**63:
                return found
        except (ValueError, OverflowError):
            pass
        raise InputError(f"Expected {'an integer' if whole else 'a number'}, but got the string {text[:80]!r}.")

    reserve(texts.size * 8, "the numbers in strings")
    numbers = (number(text_of(text)) for text in cells_of(texts))
    return np.fromiter(numbers, np.int64 if whole else np.float64, texts.size).reshape(texts.shape)
