"""The option `precision`, on its way from each kind of request to the compiler."""

import numpy as np
import pytest

import graphmill
import graphmill_engine as gm
from graphs import X, Z
from servers import EXAMPLES, start_server

AFFINE = (EXAMPLES / "affine.json").read_bytes()
INFERENCE = {"inputs": [{"name": "x", "shape": [2, 3], "datatype": "FP32", "data": X}]}


def as_json(server, precision):
    return server.client.post("/v1/models/m/evaluate", json={"inputs": {"x": X}, "options": {"precision": precision}})


def as_inference(server, precision):
    return server.client.post("/v2/models/m/infer", json=INFERENCE | {"parameters": {"precision": precision}})


@pytest.mark.parametrize("ask", [as_json, as_inference])
@pytest.mark.parametrize(("default", "other"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_model_is_compiled_for_the_default_and_a_request_overrides_it(
    tmp_path, precisions_compiled, default, other, ask
):
    with start_server(tmp_path, precision=default) as server:
        server.client.put("/v1/models/m", content=AFFINE).raise_for_status()
        assert precisions_compiled == [default]
        ask(server, None).raise_for_status()
        assert precisions_compiled == [default]
        ask(server, other).raise_for_status()
        assert precisions_compiled == [default, other]
        for wrong in "float16", "", True:
            reply = ask(server, wrong)
            assert 400 <= reply.status_code < 500 and "precision" in reply.text


@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, gm.Options(precision="bfloat16")])
def test_the_client_sends_it(tmp_path, precisions_compiled, options):
    with start_server(tmp_path) as server, graphmill.Client(server.url) as api:
        api.upload("m", AFFINE)
        result = api.evaluate("m", {"x": np.float32(X)}, options=options)
    assert precisions_compiled == ["float32", "bfloat16"]
    np.testing.assert_allclose(result.outputs["z"], Z, rtol=2**-7)
