"""Decoding a request of the Open Inference Protocol that differs from an earlier one only in its numbers and its id.

Most do. What is left of a request's JSON without those is its outline. Each new outline goes through `inference.decode`
with all its checks, and what that found is kept as a layout. After that only the numbers are read. Whatever does not
fit its layout is decoded in full again, so errors are worded in one place.
"""

import re
from typing import Any, NamedTuple

import numpy as np

import graphmill_engine as gm
from graphmill.models.compiled import ServedModel
from graphmill.settings import Settings
from graphmill.wire import binary, inference, json_arrays
from graphmill.wire.inference import Inference

_DATA = re.compile(rb'"data"\s*:\s*\[')
_ID = re.compile(rb'"id"\s*:\s*"([ !#-\[\]-~]*)"')  # Printable ASCII that needs no escape.
# Clients choose the outlines, so what is remembered of them must be bounded.
_MOST_LAYOUTS = 1024
_MOST_OUTLINE_BYTES = 4096
_MOST_LISTS = 32


class _Input(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    size: int


class _Layout(NamedTuple):
    inputs: list[_Input]
    binary_bytes: int
    asked: Inference
    """Without its inputs and its id."""


class Layouts:
    """One process's. Threads may share it."""

    def __init__(self, settings: Settings) -> None:
        self._options, self._limits = settings.options, settings.limits
        self._known: dict[tuple[object, bool, bytes], _Layout] = {}

    def decode(self, body: bytes, start: int, split: int | None, model: ServedModel) -> Inference:
        """As `inference.decode` does for the body from `start` on."""
        lists: list[bytes] = []
        if split is None:
            outline, rest = _without_lists(body, lists), None
        else:
            outline, rest = body[start : start + min(split, _MOST_OUTLINE_BYTES + 1)], memoryview(body)[start + split :]
        if len(outline) > _MOST_OUTLINE_BYTES or start + (split or 0) > len(body):
            return self._decode_in_full(body, start, split, model)
        request_id = None
        if found := _ID.search(outline):
            request_id, outline = found[1].decode(), outline[: found.start(1)] + outline[found.end(1) :]
        key = model.identity, rest is None, outline

        if layout := self._known.get(key):
            inputs = _from_lists(layout, lists) if rest is None else _from_bytes(layout, rest)
            if inputs is not None:
                return _with_inputs(layout.asked, inputs, request_id)
        asked = self._decode_in_full(body, start, split, model)
        if _stands_for(outline, asked, request_id, lists if rest is None else None):
            if len(self._known) >= _MOST_LAYOUTS:
                self._known.clear()
            self._known[key] = _layout_of(asked)
        return asked

    def _decode_in_full(self, body: bytes, start: int, split: int | None, model: ServedModel) -> Inference:
        return inference.decode(memoryview(body)[start:], split, model.graph, self._options, self._limits)


def _without_lists(text: bytes, lists: list[bytes]) -> bytes:
    """The text with each flat list under "data" emptied. Those lists are added to `lists`."""
    kept, position = [], 0
    while len(lists) < _MOST_LISTS and (found := _DATA.search(text, position, position + _MOST_OUTLINE_BYTES)):
        first = found.end()
        if (end := text.find(b"]", first)) < 0 or text.find(b"[", first, end) >= 0:
            break
        kept.append(text[position:first])
        lists.append(text[first - 1 : end + 1])
        position = end
    kept.append(text[position : position + _MOST_OUTLINE_BYTES + 1])
    return b"".join(kept)


def _stands_for(outline: bytes, asked: Inference, request_id: str | None, lists: list[bytes] | None) -> bool:
    """Whether every request with this outline means the same, but for what was cut out. `lists` is None for binary.

    In UTF-8 without escapes, "data" and "id" can only be whole strings. If there are just as many as the inputs and the
    request need for their own keys, then what was cut out was theirs.
    """
    values = asked.request.inputs.values()
    if asked.chunk or not all(type(value) is np.ndarray and not value.dtype.hasobject for value in values):
        return False
    if not outline or b"\\" in outline or b"\0" in outline:
        return False
    # Only a list of numbers is sure to have been cut at its own bracket, and not at one in a string.
    if lists is not None and (len(lists) != len(values) or any(b'"' in text for text in lists)):
        return False
    if request_id != asked.id or outline.count(b'"id"') != (request_id is not None):
        return False
    return outline.count(b'"data"') == len(lists or ())


def _layout_of(asked: Inference) -> _Layout:
    arrays = asked.request.inputs
    inputs = [_Input(name, array.dtype, array.shape, array.size) for name, array in arrays.items()]
    return _Layout(inputs, sum(array.nbytes for array in arrays.values()), _with_inputs(asked, {}, None))


def _with_inputs(asked: Inference, inputs: dict[str, Any], request_id: str | None) -> Inference:
    like = asked.request
    request = gm.Request(inputs, like.outputs, options=like.options, state=like.state)
    return Inference(request, request_id, asked.binary, asked.wanted, asked.device, asked.timeout, None, asked.priority)


def _from_lists(layout: _Layout, lists: list[bytes]) -> dict[str, Any] | None:
    inputs = {}
    for index, (name, dtype, shape, size) in enumerate(layout.inputs):
        numbers = json_arrays.flat_numbers(lists[index], dtype)
        if numbers is None or numbers.size != size:
            return None
        inputs[name] = numbers.reshape(shape)
    return inputs


def _from_bytes(layout: _Layout, rest: memoryview) -> dict[str, Any] | None:
    if len(rest) != layout.binary_bytes:
        return None
    inputs, offset = {}, 0
    for name, dtype, shape, size in layout.inputs:
        inputs[name] = binary.usable(np.ndarray(shape, dtype, rest, offset))
        offset += size * dtype.itemsize
    return inputs
