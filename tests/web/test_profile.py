"""The time of each step, by the model's own names."""

import numpy as np

import graphmill
from graphs import X, Z, evaluate, problem, values


def test_a_profile_names_the_nodes_that_the_request_needs(client):
    def nodes(**request):
        profile = client.post("/v1/models/affine/profile", json={"inputs": {"x": X}, **request}).json()
        assert (profile["version"], profile["device"]) == (1, "cpu")
        assert all(step["seconds"] >= 0 and step["op"] and step["backend"] == "cpu" for step in profile["steps"])
        return {name for step in profile["steps"] for name in step["nodes"]}

    for _ in range(2):  # A request that has been seen takes a shortcut, which times nothing.
        assert values(evaluate(client, "affine", inputs={"x": X})["outputs"]["z"]) == Z
        assert nodes() == {"xW", "z"}
    assert nodes(outputs=["xW"]) == {"xW"}


def test_the_client_profiles_gradients(server):
    with graphmill.Client(server.url) as client:
        inputs = {"x": np.array(X, "float32")}
        forward = client.profile("affine", inputs)
        assert len(client.profile("affine", inputs, gradients={"of": "z", "wrt": ["W"]})) > len(forward) > 0


def test_a_bad_request_for_a_profile(client):
    assert "'x'" in problem(client.post("/v1/models/affine/profile", json={"inputs": {"x": [[1]]}}), 422)
    problem(client.post("/v1/models/affine/profile?version=9", json={}), 404)
