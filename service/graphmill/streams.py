"""The recurrent state of open streams, for clients that send a `sequence_id` rather than carry the state."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import graphmill_engine as gm
from graphmill.problems import Refusal, overloaded

_MOST_WAITING = 64
"""Chunks of one stream that may wait their turn. They are outside the pool's queues, so they need their own bound."""


@dataclass(eq=False)
class _Stream:
    used: float
    state: Mapping[str, Mapping[str, Any]] | None = None
    """None before the first chunk has succeeded, and after the last."""
    chunks: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Streams:
    """One process's streams. Use it from the event loop only."""

    def __init__(self, idle_seconds: float = 60.0, most: int = 10_000) -> None:
        self._idle_seconds = idle_seconds
        self._most = most
        self._streams: OrderedDict[Hashable, _Stream] = OrderedDict()  # the longest idle first

    def __len__(self) -> int:
        self._expire()
        return len(self._streams)

    async def evaluate(
        self,
        pool: gm.Pool,
        model: gm.PooledModel,
        request: gm.Request,
        sequence_id: int | str,
        *,
        owner: Hashable,
        start: bool,
        end: bool,
        device: str | None = None,
    ) -> gm.Outcome:
        """Evaluate a stream's next chunk, after those that came before it. A chunk that fails changes nothing.

        `owner` stands for the model's version, whose state means nothing to another. It must not hold the model.
        """
        self._expire()
        key = (owner, sequence_id)
        stream = self._streams.get(key) or self._open(key, sequence_id, start)
        if stream.chunks > _MOST_WAITING:
            detail = f"{_MOST_WAITING} chunks of the sequence {_shown(sequence_id)} are already waiting."
            raise Refusal(429, detail, "busy")
        stream.chunks += 1
        try:
            await _wait_for(stream.turn, request)
            try:
                if (state := {"recurrent": {}} if start else stream.state) is None:
                    raise self._unknown(sequence_id)
                outcome = await pool.evaluate_async(model, replace(request, state=state), device=device)
                stream.state = None if end else {"recurrent": {}, **outcome.result.state}
                return outcome
            finally:
                stream.turn.release()
        finally:
            stream.chunks -= 1
            stream.used = time.monotonic()
            self._streams.move_to_end(key)
            if stream.state is None and not stream.chunks:
                del self._streams[key]

    def _open(self, key: Hashable, sequence_id: int | str, start: bool) -> _Stream:
        if not start:
            raise self._unknown(sequence_id)
        if len(self._streams) >= self._most:
            raise overloaded("max_sequences", f"{self._most:,} sequences are open.")
        self._streams[key] = _Stream(time.monotonic())
        return self._streams[key]

    def _unknown(self, sequence_id: int | str) -> gm.InputError:
        return gm.InputError(
            f"The sequence {_shown(sequence_id)} is not open. Its first request must set sequence_start; it closes at "
            f"sequence_end, after {self._idle_seconds:g} idle seconds, or when the model changes. It is known only to "
            "the server process that opened it."
        )

    def _expire(self) -> None:
        oldest = time.monotonic() - self._idle_seconds
        expired = []
        for key, stream in self._streams.items():
            if stream.used > oldest:
                break
            if not stream.chunks:
                expired.append(key)
        for key in expired:
            del self._streams[key]


async def _wait_for(turn: asyncio.Lock, request: gm.Request) -> None:
    deadline = request.cancellation.deadline if request.cancellation else None
    try:
        async with asyncio.timeout(None if deadline is None else deadline - time.monotonic()):
            await turn.acquire()
    except TimeoutError:
        raise gm.CancelledError("The deadline passed.") from None


def _shown(sequence_id: int | str) -> str:
    return repr(sequence_id)[:80]
