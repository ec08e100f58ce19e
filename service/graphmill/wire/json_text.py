"""JSON text to Python values and back, within the server's limits.

The standard library's parser settles what is accepted, and words the errors. `json_arrays` is a fast path in front of
it, for plain UTF-8. orjson only writes.
"""

import json
import math
from typing import Any

import numpy as np
import orjson

from graphmill.errors import MalformedError, past_limit
from graphmill.wire import json_arrays

# About what an item and a list take once they are parsed, however short their text is.
_ITEM_BYTES, _CONTAINER_BYTES = 32, 100


def dumps(value: Any) -> bytes:
    """Arrays must have been through `tensors.json_data`, since orjson writes null for a non-finite number."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def loads(text: bytes, nesting: int, memory: int | None = None, what: str = "The body") -> Any:
    """Parse JSON in any Unicode encoding, and accept a bare NaN or Infinity. `what` begins an error's message.

    The rectangular lists of numbers that make up the values under "inputs" may come as arrays.
    """
    if memory is not None and len(text) * _CONTAINER_BYTES > memory:
        needed = _ITEM_BYTES * text.count(b",") + _CONTAINER_BYTES * (text.count(b"[") + text.count(b"{"))
        if needed > memory:
            detail = f"Parsing the JSON would take {needed:,} bytes, but the limit is {memory:,}."
            raise past_limit("max_request_memory", f"{detail} Binary values take less.")
    if (document := json_arrays.parse(text)) is None:
        value = _parse(text, nesting, what)
    else:
        value = json_arrays.with_arrays(document)
        # An array hides whatever was nested in its rows, as in [1, [2]]. If every "[" is accounted for, nothing was.
        if b"[" not in text.replace(b"[", b"", _count_lists(value, nesting)):  # Quicker than `count`.
            return value
        value = json_arrays.plain(document)
    _count_lists(value, nesting)
    return value


def _parse(text: bytes, nesting: int, what: str) -> Any:
    try:
        value = json.loads(text, parse_float=_finite)
        json.dumps(value, ensure_ascii=False).encode()  # An escape may stand for half of a character.
    except RecursionError:
        raise _too_deep(nesting) from None
    except UnicodeError:
        detail = "it is not Unicode text. Send binary values as multipart/form-data."
        raise MalformedError(f"{what} is not JSON: {detail}") from None
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos : error.pos + 20]) if error.pos < len(error.doc) else "the end"
        place = f"line {error.lineno}, column {error.colno}"
        raise MalformedError(f"{what} is not JSON. {error.msg} at {place}, but found {found}.") from None
    except ValueError:
        raise MalformedError(f"{what} has an integer of thousands of digits.") from None
    return value


def _finite(text: str) -> float | int:
    """A number past float64 must not pass for infinity. As an integer it is refused later, under its input's name."""
    number = float(text)
    return number if math.isfinite(number) else 10**400 if number > 0 else -(10**400)


def _count_lists(value: Any, nesting: int) -> int:
    """The lists in a value, with those that its arrays stand for. Refuses a value that goes too deep."""
    level, depth, lists = [value], 0, 0
    while level:
        depth, below = depth + 1, []
        for item in level:
            if (kind := type(item)) is dict:
                below += item.values()
            elif kind is list:
                below += item
                lists += 1
            elif kind is np.ndarray:
                rows = 1
                for size in item.shape:
                    lists, rows = lists + rows, rows * size
            else:
                continue
            if depth + (item.ndim - 1 if kind is np.ndarray else 0) > nesting:
                raise _too_deep(nesting)
        level = below
    return lists


def _too_deep(nesting: int) -> Exception:
    return past_limit("max_nesting", f"The JSON is nested more than {nesting} levels deep.")
