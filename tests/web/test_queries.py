"""Under /v1, no query parameter is ignored."""

import re

import pytest

from graphmill.web import evaluating
from graphmill.web.app import ROUTERS, create_api
from graphs import X, problem

PATHS = create_api().openapi()["paths"]
ROUTES = [
    *(("POST", path) for path in evaluating.ROUTES),
    *((method, route.path) for router in ROUTERS for route in router.routes for method in route.methods),
]


@pytest.mark.parametrize(("method", "path"), [route for route in ROUTES if route[1].startswith("/v1")])
def test_every_route_refuses_an_unknown_one_and_names_those_that_it_documents(client, method, path):
    status = 400 if path in evaluating.RETRIEVAL_ROUTES else 422
    detail = problem(client.request(method, path.format(name="absent") + "?surely=not"), status)
    assert "no query parameter 'surely'" in detail
    if operation := PATHS.get(path, {}).get(method.lower()):
        documented = [each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"]
        assert re.findall(r"'(\w+)'", detail.partition("takes")[2]) == documented


@pytest.mark.parametrize(
    ("method", "target", "message"),
    [
        ("POST", "models/affine/evaluate?verison=7", "Did you mean 'version'"),
        ("POST", "models/affine/evaluate?version=1&Version", "Did you mean 'version'"),
        ("POST", "models/affine/evaluate?name=other", "no query parameter 'name'"),
        ("POST", "models/affine/evaluate?version=2&version=1", "takes one value, but has several: '2', '1'"),
        ("POST", "evaluate?version=1", "This route takes none"),
        ("GET", "models/affine?node=true", "Did you mean 'nodes'"),
        ("GET", "models/affine?nodes=true&nodes=false", "takes one value"),
        ("GET", "console/affine?open=1", "Did you mean 'opened'"),
        ("POST", "models/affine/evaluate-data?batch_size=2", "Did you mean 'batchSize'"),
        ("POST", "models/affine/evaluate-data?labels=a&labels=b", "takes one value"),
    ],
)
def test_the_error_says_what_was_meant(client, method, target, message):
    assert message in problem(client.request(method, f"/v1/{target}"), 422)


def test_what_may_repeat_and_what_is_left_alone(client):
    assert client.post("/v1/models/affine/evaluate?version=1&&version=1", json={"inputs": {"x": X}}).is_success
    summary = client.post("/v1/models/affine/evaluate-data?reduce=a=Min&reduce=b=Max", content="1,2,3\n").json()
    assert list(summary["reductions"]) == ["a", "b"]
    x = {"name": "x", "datatype": "FP32", "shape": [2, 3], "data": X}
    assert client.post("/v2/models/affine/infer?version=9&trace=1", json={"inputs": [x]}).is_success
    assert client.get("/v2/health/ready?probe=1").is_success and client.get("/?from=link").is_success
