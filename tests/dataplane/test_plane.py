"""Models are managed and evaluated with no server, as the routes of any transport would do it."""

import asyncio
import json

import numpy as np
import pytest

import graphmill_engine as gm
from graphmill import errors
from graphmill.dataplane.plane import DataPlane, Ticket
from graphmill.dataplane.streams import Chunk
from graphmill.settings import Settings
from graphs import AFFINE, RUNNING_SUM, X, Z


def on_a_plane(folder, use, **settings):
    async def main():
        plane = DataPlane(Settings(store=folder / "store", device=["numpy"], **settings), folder)
        async with plane.running():
            for name, graph in ("affine", AFFINE), ("sum", RUNNING_SUM):
                await plane.models.load(name, {"model.json": json.dumps(graph).encode()})
            await use(plane)

    asyncio.run(main())


async def evaluate(plane, name, x, device=None, timeout=None, chunk=None):
    ticket = Ticket()
    model = await plane.find(ticket, name, None)
    outcome = await plane.evaluate(ticket, model.pooled, gm.Request({"x": x}), device, timeout, chunk)
    plane.account(ticket, "direct", 0, succeeded=True)
    return outcome.result.outputs


def test_an_evaluation_is_answered_counted_and_held_to_its_deadline(tmp_path):
    async def use(plane):
        assert (await evaluate(plane, "affine", np.float32(X)))["z"].tolist() == Z
        assert (await plane.statistics("affine"))["affine", "1"]["samples_total", ""] == 2
        with pytest.raises(gm.CancelledError, match="deadline"):
            await evaluate(plane, "affine", np.float32(X), timeout=1e-9)

    on_a_plane(tmp_path, use)


def test_a_chunk_continues_its_stream_on_the_device_that_it_names(tmp_path):
    async def use(plane):
        steps = [np.float32([[1, 2]])]
        await evaluate(plane, "sum", steps, chunk=Chunk(1, start=True, end=False))
        with pytest.raises(gm.InputError, match="no device 'cuda:7'"):
            await evaluate(plane, "sum", steps, "cuda:7", chunk=Chunk(1, start=False, end=False))
        last = await evaluate(plane, "sum", steps, "numpy", chunk=Chunk(1, start=False, end=True))
        assert last["sum"][0].tolist() == [[2, 4]]

    on_a_plane(tmp_path, use)


def test_each_refusal_has_its_own_class(tmp_path):
    async def use(plane):
        await plane.models.unload("affine")
        for name, kind in ("affine", errors.UnloadedError), ("absent", errors.UnknownModelError):
            with pytest.raises(kind):
                await plane.find(Ticket(), name, None)
        with pytest.raises(errors.ForbiddenError, match="--inline-graphs"):
            plane.admit_inline(Ticket())
        with pytest.raises(gm.LimitError, match="--max-upload-size"):
            await plane.models.load("large", {"model.json": bytes(5000)})
        first, second = Ticket(), Ticket()
        plane.reserve(first, 200)
        with pytest.raises(errors.OverloadedError, match="--max-buffered-size"):
            plane.reserve(second, 1)
        plane.release(first)
        plane.reserve(second, 200)

    on_a_plane(tmp_path, use, inline_graphs=False, max_upload_size=4096, max_buffered_size=100)
