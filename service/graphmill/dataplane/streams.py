"""The recurrent state of open streams, for clients that send a `sequence_id` rather than carry the state.

A stream's chunks are evaluated one at a time, in the order in which they came, each from the state that the last left.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachetools import TTLCache

import graphmill_engine as gm
from graphmill.errors import OverloadedError, overloaded

_MOST_WAITING = 64
"""Chunks of one stream that may wait their turn. They are outside the pool's queues, so they need their own bound."""


class Chunk(NamedTuple):
    """Which stream a request continues, and whether it is that stream's first or last."""

    sequence_id: int | str
    start: bool
    end: bool


@dataclass(eq=False)
class _Stream:
    state: Mapping[str, Mapping[str, Any]] | None = None
    """None before the first chunk has succeeded, and after the last."""
    chunks: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Streams:
    """One process's streams. Use it from the event loop only."""

    def __init__(self, idle_seconds: float, most: int) -> None:
        self._busy: dict[Hashable, _Stream] = {}
        self._idle: TTLCache[Hashable, _Stream] = TTLCache(most, idle_seconds, time.monotonic)

    def __len__(self) -> int:
        return len(self._busy) + len(self._idle)

    async def evaluate(
        self, owner: Hashable, chunk: Chunk, request: gm.Request, run: Callable[[gm.Request], Awaitable[gm.Outcome]]
    ) -> gm.Outcome:
        """Give the request to `run`, with its stream's state. A chunk that fails changes nothing.

        `owner` stands for the model's version, whose state means nothing to another. It must not hold the model.
        """
        key = (owner, chunk.sequence_id)
        stream = self._busy[key] = self._busy.get(key) or self._idle.pop(key, None) or self._open(chunk)
        if stream.chunks > _MOST_WAITING:
            detail = f"{_MOST_WAITING} chunks of the sequence {chunk.sequence_id!r:.80} are already waiting."
            raise OverloadedError(detail)
        stream.chunks += 1
        try:
            await (_wait_for(stream.turn, request) if stream.chunks > 1 else stream.turn.acquire())
            try:
                request.state = {"recurrent": {}} if chunk.start else stream.state
                if request.state is None:
                    raise self._not_open(chunk)
                outcome = await run(request)
                stream.state = None if chunk.end else {"recurrent": {}, **outcome.result.state}
                return outcome
            finally:
                stream.turn.release()
        finally:
            stream.chunks -= 1
            if not stream.chunks:
                del self._busy[key]
                if stream.state is not None:
                    self._idle[key] = stream

    def _open(self, chunk: Chunk) -> _Stream:
        if not chunk.start:
            raise self._not_open(chunk)
        if len(self) >= self._idle.maxsize:
            raise overloaded("max_sequences", f"{self._idle.maxsize:,} sequences are open.")
        return _Stream()

    def _not_open(self, chunk: Chunk) -> gm.InputError:
        return gm.InputError(
            f"The sequence {chunk.sequence_id!r:.80} is not open. Its first request must set sequence_start; it closes "
            f"at sequence_end, after {self._idle.ttl:g} idle seconds, or when the model changes. It is known only to "
            "the server process that opened it."
        )


async def _wait_for(turn: asyncio.Lock, request: gm.Request) -> None:
    deadline = request.cancellation.deadline if request.cancellation else None
    try:
        async with asyncio.timeout(None if deadline is None else deadline - time.monotonic()):
            await turn.acquire()
    except TimeoutError:
        raise gm.CancelledError("The deadline passed.") from None
