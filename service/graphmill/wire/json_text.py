"""JSON text to Python values and back, without making a Python object of each number in a tensor."""

import json
import math
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from graphmill.problems import Refusal, past_limit
from graphmill_engine.core.values import may_hold_rounded_integers

try:
    import simdjson
except ImportError:  # It has no wheels for Python 3.14, and graphmill must install without a compiler.
    simdjson = None  # type: ignore[assignment]

# About what an item and a list take once they are parsed, however short their text is.
_ITEM_BYTES, _CONTAINER_BYTES = 32, 100


def dumps(value: Any) -> bytes:
    """Arrays must have been through `tensors.json_data`, since orjson writes null for a non-finite number."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def loads(text: bytes, nesting: int, memory: int | None = None) -> Any:
    """Parse JSON in any Unicode encoding, and accept a bare NaN or Infinity.

    The rectangular lists of numbers that make up the values under "inputs" may come as arrays.
    """
    if memory is not None and len(text) * _CONTAINER_BYTES > memory:
        _check_memory(text, memory)
    if simdjson is None:
        return _loads_slowly(text, nesting)
    try:
        document: Any = simdjson.Parser().parse(text)
    except (ValueError, RuntimeError):
        return _loads_slowly(text, nesting)
    reader = _Reader(nesting)
    if keys := _keys(document):
        value = {
            key: reader.inputs(document[key]) if key == "inputs" else reader.plain(document[key], 1) for key in keys
        }
        # simdjson flattens whatever is nested in a row, as in [1, [2]]. Counting shows that nothing was.
        if reader.arrays == _count_brackets(text, reader.arrays):
            return value
    return reader.plain(document, 0)


class _Reader:
    def __init__(self, nesting: int) -> None:
        self.arrays = 0
        self._nesting = nesting

    def plain(self, node: Any, depth: int) -> Any:
        if not isinstance(node, (simdjson.Array, simdjson.Object)):
            return node
        value = node.as_list() if isinstance(node, simdjson.Array) else node.as_dict()
        self.arrays += _count_lists(value, depth, self._nesting)
        return value

    def inputs(self, node: Any) -> Any:
        if keys := _keys(node):
            return {key: self._input(node[key]) for key in keys}
        if isinstance(node, simdjson.Array):
            self.arrays += 1
            return [self._input(item) if isinstance(item, simdjson.Object) else self.plain(item, 2) for item in node]
        return self.plain(node, 1)

    def _input(self, node: Any) -> Any:
        if keys := _keys(node):
            return {key: self._numbers(node[key], 3) if key == "data" else self.plain(node[key], 3) for key in keys}
        return self._numbers(node, 2)

    def _numbers(self, node: Any, depth: int, split: bool = True) -> Any:
        if isinstance(node, simdjson.Array) and len(node):
            if (block := self._block(node, depth)) is not None:
                return block
            if split and isinstance(node[0], simdjson.Array):  # Sequences of different lengths.
                self.arrays += 1
                return [self._numbers(item, depth + 1, split=False) for item in node]
        return self.plain(node, depth)

    def _block(self, node: Any, depth: int) -> NDArray[Any] | None:
        shape, level, arrays = [len(node)], [node], 1
        while shape[-1] and isinstance(level[0][0], simdjson.Array):
            level = [item for row in level for item in row]
            shape.append(len(level[0]))
            arrays += len(level)
            for row in level:
                if type(row) is not simdjson.Array or len(row) != shape[-1]:
                    return None
        if not shape[-1] or depth + len(shape) > min(self._nesting, 32):
            return None
        # Integers stay integers, since a double cannot hold every one of them.
        for code, dtype in (("i", np.int64), ("d", np.float64))[type(level[0][0]) is not int :]:
            try:
                flat = np.frombuffer(node.as_buffer(of_type=code), dtype)
            except TypeError:
                continue
            except ValueError:
                return None
            # The length that simdjson reports stops at 2**24 - 1.
            if len(shape) > 1 and flat.size != math.prod(shape):
                return None
            # One float among integers has made floats of them all. As Python's own numbers they keep every digit.
            if dtype is np.float64 and may_hold_rounded_integers(flat):
                return None
            self.arrays += arrays
            return flat.reshape(shape) if len(shape) > 1 else flat
        return None


def _check_memory(text: bytes, memory: int) -> None:
    needed = _ITEM_BYTES * text.count(b",") + _CONTAINER_BYTES * (text.count(b"[") + text.count(b"{"))
    if needed > memory:
        detail = f"Parsing the JSON would take {needed:,} bytes, but the limit is {memory:,}. Binary values take less."
        raise past_limit("max_request_memory", detail)


def _keys(node: Any) -> list[str]:
    """An object's keys, if simdjson can look them up: it searches one by one, stops at a NUL, and takes the first."""
    if type(node) is not simdjson.Object or len(node) > 256:
        return []
    keys = list(node)
    return keys if "\0" not in "".join(keys) and len(set(keys)) == len(keys) else []


def _count_brackets(text: bytes, expected: int) -> int:
    if expected > 16:
        return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("[")))
    count = position = 0
    while count <= expected and (position := text.find(b"[", position) + 1):
        count += 1
    return count


def _count_lists(value: Any, depth: int, nesting: int) -> int:
    """The lists in a container that lies `depth` levels down. Refuses one that goes too deep."""
    level, lists = [value], 0
    while level:
        depth += 1
        if depth > nesting:
            raise _too_deep(nesting)
        below = []
        for container in level:
            if type(container) is list:
                lists += 1
            for item in container.values() if type(container) is dict else container:
                if type(item) is list or type(item) is dict:
                    below.append(item)
        level = below
    return lists


def _loads_slowly(text: bytes, nesting: int) -> Any:
    try:
        value = json.loads(text, parse_float=_finite)
        json.dumps(value, ensure_ascii=False).encode()  # An escape may stand for half of a character.
    except RecursionError:
        raise _too_deep(nesting) from None
    except UnicodeError:
        detail = "The body is not JSON: it is not Unicode text. Send binary values as multipart/form-data."
        raise Refusal(400, detail, "malformed") from None
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos : error.pos + 20]) if error.pos < len(error.doc) else "the end"
        detail = f"The body is not JSON. {error.msg} at line {error.lineno}, column {error.colno}, but found {found}."
        raise Refusal(400, detail, "malformed") from None
    except ValueError:
        raise Refusal(400, "The body has an integer of thousands of digits.", "malformed") from None
    if isinstance(value, list | dict):
        _count_lists(value, 0, nesting)
    return value


def _finite(text: str) -> float | int:
    """A number past float64 must not pass for infinity. As an integer it is refused later, under its input's name."""
    number = float(text)
    return number if math.isfinite(number) else 10**400 if number > 0 else -(10**400)


def _too_deep(nesting: int) -> Refusal:
    return past_limit("max_nesting", f"The JSON is nested more than {nesting} levels deep.")
