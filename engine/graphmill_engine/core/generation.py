"""Generating tokens one at a time, with a cache that stays on the device and is written in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.control import Compiled
from graphmill_engine.core.movement import replace
from graphmill_engine.core.node import BOOL, INT64, SEVERAL, Array, Node, Op, Size, Type
from graphmill_engine.core.token_choice import Answer, Rules, Wishes
from graphmill_engine.support.budget import release, reservations, reserve
from graphmill_engine.support.errors import ModelError

_SPARE_ROWS = 256
"""A cache starts with room for so many more tokens at most, since an answer may stop long before it has to."""


def _infer_write(cache: Node, rows: Node, axis: int, start: Size) -> Type:
    if cache.dtype != rows.dtype or cache.rank != rows.rank:
        raise ModelError(f"Cannot write {rows} into the cache {cache}.")
    message, shown = "Rows of shape {} do not fit at {} in a cache of shape {}.", (rows.shape, start, cache.shape)
    checks = sizes.require_equal(replace(rows.shape, axis, 0), replace(cache.shape, axis, 0), message, *shown)
    for fits in sizes.at_least(start, 0), sizes.at_least(cache.shape[axis], start + rows.shape[axis]):
        checks += sizes.require(fits, message, *shown)
    return Type(cache.dtype, cache.shape, checks)


def _write(xp: Any, cache: Array, rows: Array, axis: int, start: int) -> Array:
    cache[(slice(None),) * axis + (slice(start, start + rows.shape[axis]),)] = rows
    return cache


WRITE_ROWS = Op("write_rows", _infer_write, _write)
"""`WRITE_ROWS(cache, rows, axis=, start=)` is the cache with new rows, and the one op that changes an operand.

So the cache must be a parameter of a GENERATE's step, which reads none of those rows but through a slice of this.
"""


class _Cache:
    """The arrays that grow by a row for each token, along their `axes`. Each has `room` rows, and `used` are set."""

    def __init__(self, xp: Any, arrays: Sequence[Array], axes: Sequence[int], used: int, most: int) -> None:
        self.arrays, self.used, self.room = list(arrays), used, used
        self._xp, self._axes, self._most = xp, axes, most
        reserve(sum(array.nbytes for array in arrays), "the cache")

    def make_room(self) -> None:
        """For one more row."""
        if self.used < self.room:
            return
        self.room = min(self.used + max(self.used // 2, _SPARE_ROWS), self._most)
        for number, (old, axis) in enumerate(zip(self.arrays, self._axes, strict=True)):
            reserve(old.nbytes // self.used * self.room, "the cache")
            larger = self._xp.empty(replace(old.shape, axis, self.room), old.dtype)
            self.arrays[number] = _write(self._xp, larger, old, axis, 0)
            release(old.nbytes)


def _on_host(xp: Any, array: Array) -> Array:
    return array if xp is np else xp.asnumpy(array)


def _complete(
    xp: Any, answer: Answer, given: Sequence[Array], first: Compiled, step: Compiled | None, axes: Sequence[int]
) -> None:
    """`given` is what both bodies take last."""
    cache, steady = None, []
    while not answer.is_over:
        if cache and step:
            cache.make_room()
            token = xp.asarray([answer.tokens[-1:]], INT64)
            logits = step(token, cache.used, cache.room, *cache.arrays, *steady, *given)[0]
            cache.used += 1
        else:
            logits, *steady = first(xp.asarray([answer.tokens], INT64), len(answer.tokens), *given)
            if step:
                cache = _Cache(xp, steady[: len(axes)], axes, len(answer.tokens), answer.longest)
                del steady[: len(axes)]
                reserve(sum(array.nbytes for array in steady), "the cache")
        answer.add(_on_host(xp, logits))


def _generate(
    xp: Any,
    prompts: Array,
    prompt_mask: Array,
    *operands: Array,
    rules: Rules,
    attends: bool,
    axes: tuple[int, ...],
    first: Compiled,
    step: Compiled | None,
) -> list[Array]:
    count = len(Wishes._fields)
    wishes, captured = Wishes(*(option.item() for option in operands[:count])), operands[count:]
    wishes.check()
    if attends:
        states, state_mask, *captured = captured  # type: ignore[assignment]
    ids, lengths, stopped = [], [], []
    for row, (prompt, is_token) in enumerate(zip(_on_host(xp, prompts), _on_host(xp, prompt_mask), strict=True)):
        answer = Answer(prompt[is_token].tolist(), rules, wishes)
        with reservations():
            context = []
            if attends:
                reserve(states[row].nbytes, "the encoder's states")
                own = states[row][state_mask[row]]
                context = [own[None], len(own)]
            _complete(xp, answer, [*context, *captured], first, step, axes)
        reserve(5 * len(answer.new_tokens) * INT64.itemsize, "the tokens")
        ids += answer.new_tokens
        lengths.append(len(answer.new_tokens))
        stopped.append(answer.has_stopped)
    return [np.array(ids, INT64), np.array(lengths, INT64), np.array(stopped, BOOL)]


GENERATE = Op("generate", lambda *operands, **attributes: Type(SEVERAL, ()), _generate)
"""Answers each prompt by itself. It gives all the new tokens; and for each prompt their number, and whether it stopped.

Operands: the padded prompts and their boolean mask; the `Wishes`; if it `attends` to an encoder, that one's states and
their mask; and the captured values. Both bodies end their parameters with one row of the states and its length, and
the captured values. They check for cancellation, and their first output is the logits for the next token.

- `first` takes a row of tokens and their number. It also gives the caches that grow along `axes`, then the steady ones.
- `step` takes one token, the rows that the growing caches use and have room for, and all the caches. It writes one
  more row into each that grows. If it is None, `first` reads all the tokens again for each new one.
"""
