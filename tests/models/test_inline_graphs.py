"""Which graphs count as the same one, and how many are kept."""

import asyncio
import json
import math

import pytest

import graphmill_engine as gm
from graphmill.models.catalog import Catalog
from graphmill.models.inline_graphs import InlineGraphs
from graphmill.settings import Settings
from graphs import scaled


@pytest.fixture
def load(tmp_path):
    async def use(source):
        async with graphs.use(source, large=False) as model:
            return model

    with gm.Pool(["numpy"]) as pool, asyncio.Runner() as runner:
        settings = Settings(store=tmp_path / "store")
        graphs = InlineGraphs(settings, pool, Catalog(settings, tmp_path))
        yield lambda source: runner.run(use(source))
        graphs.close()


def test_an_equal_graph_is_loaded_once_and_its_json_is_not_parsed_again(load, monkeypatch):
    first, second = scaled(2), json.loads(json.dumps(scaled(2)))
    monkeypatch.setattr(json, "loads", lambda *_, **__: pytest.fail("It was parsed again."))
    assert load(first) is load(second)


def test_values_that_json_or_python_would_confuse_are_other_graphs(load):
    factors = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1]
    found = [gm.compile(load(scaled(factor)).graph, "numpy").run({"x": [[1]]})["y"].item() for factor in factors]
    assert list(map(repr, found)) == [repr(float(factor)) for factor in factors]
    with pytest.raises(gm.ModelError):
        load(scaled(True))


def test_the_64_that_were_used_last_are_kept(load):
    models = [load(scaled(factor)) for factor in range(64)]
    assert load(scaled(0)) is models[0]
    load(scaled(64))
    assert load(scaled(0)) is models[0] and load(scaled(2)) is models[2]
    assert load(scaled(1)) is not models[1]
