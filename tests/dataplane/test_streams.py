"""The state that the server keeps between the chunks of a stream."""

import asyncio
from functools import partial

import numpy as np
import pytest

import graphmill_engine as gm
from graphmill.dataplane import streams as streams_module
from graphmill.dataplane.streams import Chunk, Streams
from graphmill.errors import OverloadedError
from pool_helpers import load, random, recurrence, sequence

STEPS = random(0, 6, 3)


@pytest.fixture
def served():
    with gm.Pool(["numpy"]) as pool:
        yield pool, pool.add(load([sequence("x", 3)], *recurrence()))


async def send(streams, served, identifier, steps, start=False, end=False):
    (pool, model), request = served, gm.Request({"x": [steps]})
    outcome = await streams.evaluate(
        id(model), Chunk(identifier, start, end), request, partial(pool.evaluate_async, model)
    )
    return outcome.result.outputs["h"][0]


def whole(served, steps=STEPS):
    return gm.compile(served[1].graph, "numpy").run({"x": [steps]})["h"][0]


def test_chunks_sent_at_once_run_in_order_and_streams_stay_apart(served):
    async def main():
        chunks = [
            send(streams, served, identifier, steps[at : at + 1], start=at == 0, end=at == 5)
            for at in range(6)
            for identifier, steps in ((1, STEPS), ("other", -STEPS))
        ]
        return await asyncio.gather(*chunks)

    streams = Streams(idle_seconds=60, most=10)
    found = asyncio.run(main())
    np.testing.assert_allclose(np.concatenate(found[::2]), whole(served), atol=1e-6)
    np.testing.assert_allclose(np.concatenate(found[1::2]), whole(served, -STEPS), atol=1e-6)
    assert len(streams) == 0


def test_a_failed_chunk_changes_nothing_and_a_new_start_resets(served):
    async def main():
        with pytest.raises(gm.InputError):
            await send(streams, served, 1, STEPS[:, :2], start=True)
        assert len(streams) == 0
        await send(streams, served, 1, -STEPS, start=True)
        await send(streams, served, 1, STEPS[:2], start=True)
        with pytest.raises(gm.InputError, match="Expected shape"):
            await send(streams, served, 1, STEPS[:, :2], end=True)
        return await send(streams, served, 1, STEPS[2:])

    streams = Streams(idle_seconds=60, most=10)
    np.testing.assert_allclose(asyncio.run(main()), whole(served)[2:], atol=1e-6)


def test_a_stream_that_is_being_evaluated_does_not_expire_and_counts_towards_the_cap(served):
    async def slowly(request):
        await asyncio.sleep(0.05)
        with pytest.raises(OverloadedError, match="--max-sequences"):
            await send(streams, served, 2, STEPS, start=True)
        return await served[0].evaluate_async(served[1], request)

    streams = Streams(idle_seconds=0.001, most=1)
    outcome = asyncio.run(streams.evaluate(0, Chunk(1, True, True), gm.Request({"x": [STEPS]}), slowly))
    np.testing.assert_allclose(outcome.result.outputs["h"][0], whole(served), atol=1e-6)


def test_the_cap_the_idle_timeout_and_a_new_version(served, monkeypatch):
    class Clock:
        now = 0

        @classmethod
        def monotonic(cls):
            return cls.now

    async def main():
        for identifier in 1, 2:
            await send(streams, served, identifier, STEPS, start=True)
        with pytest.raises(OverloadedError, match="--max-sequences"):
            await send(streams, served, 3, STEPS, start=True)
        Clock.now = 8
        await send(streams, served, 1, STEPS)
        Clock.now = 12
        await send(streams, served, 3, STEPS, start=True)
        await send(streams, served, 1, STEPS)
        pool, model = served
        for where, identifier in (served, 2), ((pool, pool.add(model.graph)), 1):
            with pytest.raises(gm.InputError, match=f"sequence {identifier} is not open"):
                await send(streams, where, identifier, STEPS)

    monkeypatch.setattr(streams_module, "time", Clock)
    streams = Streams(idle_seconds=10, most=2)
    asyncio.run(main())
