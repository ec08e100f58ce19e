"""An input with a default is described as optional, and nothing asks for it."""

import json

import numpy as np
import pytest

from graphs import WITH_DEFAULT, onnx_model


@pytest.fixture(scope="module", autouse=True)
def models(server):
    alone = onnx_model("g(float[N,1] w) => (float[N,1] y) <float[1,1] w = {10}> {y = Neg(w)}")
    for name, model in ("defaulted", WITH_DEFAULT), ("all_defaulted", alone):
        server.client.put(f"/v1/models/{name}", content=model).raise_for_status()


def test_descriptions(client):
    model = client.get("/v1/models/defaulted").json()
    assert {each["key"]: each["optional"] for each in model["inputs"]} == {"x": False, "w": True}
    assert [each["optional"] for each in client.get("/v1/models/affine").json()["parameters"]] == [False, False]
    for path in "config", "versions/1/config":
        config = client.get(f"/v2/models/defaulted/{path}").json()
        assert {each["name"]: each["optional"] for each in config["input"]} == {"x": False, "w": True}


@pytest.mark.parametrize(("name", "y"), [("defaulted", 11), ("all_defaulted", -1)])
def test_a_raw_body_feeds_the_input_that_needs_it(client, name, y):
    headers = {"inference-header-content-length": "0"}
    reply = client.post(f"/v2/models/{name}/infer", content=np.float32(1).tobytes(), headers=headers)
    assert np.frombuffer(reply.content[-4:], np.float32) == y


@pytest.mark.parametrize(
    ("data", "query", "y"),
    [
        ("1\n", "", 11),
        ("|any 1\n", "", 11),
        ("|x 1 |other 2\n", "", 11),
        ("|x 1 |other 2\n", "&bind=w=other", 3),
        ("|x 1 |w 2\n", "", 3),
        ("w,x\n2,1\n", "", 3),
        ("w,any\n2,1\n", "", 3),
    ],
)
def test_only_a_stream_that_is_named_takes_the_place_of_the_default(client, data, query, y):
    reply = client.post(f"/v1/models/defaulted/evaluate-data?stream=true&labels=none{query}", content=data)
    assert json.loads(reply.text.splitlines()[0]).get("outputs") == {"y": [[y]]}, reply.text
