"""A store as the first release wrote it. These bytes never change: every later release must open them."""

import pytest

import graphs
from graphmill.store import Store, StoreError
from graphs import evaluate, problem, scaled, upload
from servers import start_server

FILES = {
    "format.json": b'{"format":"graphmill-store","version":1}\n',
    "lock": b"",
    "blobs/6a463749802e7f614623ad37770448ca320d979d38a2277c229e7c267e4b2570": (
        b'{"version":1,"inputs":[{"name":"x","shape":[1]}],"constants":[{"name":"c","value":2}],'
        b'"nodes":[{"name":"y","op":"ElementTimes","inputs":["x","c"]}],"outputs":["y"]}'
    ),
    "blobs/442daeef5b017c3d3b802f29f906e88a2862d26076b5b18bf5e71e5b2c0e0e12": (
        b'{"version":1,"inputs":[{"name":"x","shape":[1]}],"constants":[{"name":"c","value":3}],'
        b'"nodes":[{"name":"y","op":"ElementTimes","inputs":["x","c"]}],"outputs":["y"]}'
    ),
    "models/f469802a31447f90d6a033d43f18db7ebfbee7cc3c378024bcc0f1573d3feef8.json": b"""{
 "name": "scale",
 "versions": [
  {
   "number": 1,
   "sha256": "6a463749802e7f614623ad37770448ca320d979d38a2277c229e7c267e4b2570",
   "size": 164,
   "created": "2026-12-25T15:49:51.411945Z",
   "origin": "file"
  },
  {
   "number": 2,
   "sha256": "442daeef5b017c3d3b802f29f906e88a2862d26076b5b18bf5e71e5b2c0e0e12",
   "size": 164,
   "created": "2026-12-25T15:49:51.420367Z",
   "origin": "upload"
  }
 ],
 "last": 3,
 "unloaded": false
}
""",
    "models/b95006948ace61cdad045557642e5e57642a3abf652d9bbfc61e1af8415fc0a4.json": b"""{
 "name": "Resting",
 "versions": [
  {
   "number": 1,
   "sha256": "442daeef5b017c3d3b802f29f906e88a2862d26076b5b18bf5e71e5b2c0e0e12",
   "size": 164,
   "created": "2026-12-25T15:49:51.551702Z",
   "origin": "upload"
  }
 ],
 "last": 1,
 "unloaded": true
}
""",
}
ONE = {"x": [[1]]}


@pytest.fixture
def folder(tmp_path):
    """Without the empty folder incoming/, which a backup may well leave out."""
    for name, content in FILES.items():
        (tmp_path / "store" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "store" / name).write_bytes(content)
    return tmp_path / "store"


def test_it_is_served_and_takes_new_versions(folder):
    with start_server(folder.parent) as server:
        client = server.client
        resting, scale = client.get("/v1/models").json()["models"]
        assert (resting["name"], resting["state"]) == ("Resting", "unloaded")
        assert (scale["name"], scale["version"], scale["created"]) == ("scale", 2, "2026-12-25T15:49:51.420367Z")
        assert evaluate(client, "scale", inputs=ONE)["outputs"]["y"]["data"] == [3]
        older = client.post("/v1/models/scale/evaluate?version=1", json={"inputs": ONE})
        assert older.json()["outputs"]["y"]["data"] == [2]
        problem(client.post("/v1/models/Resting/evaluate", json={"inputs": ONE}), 409)
        client.post("/v2/repository/models/Resting/load").raise_for_status()
        assert evaluate(client, "Resting", inputs=ONE)["outputs"]["y"]["data"] == [3]
        assert upload(client, "scale", scaled(5))["version"] == 4


def test_it_keeps_its_versions_when_it_becomes_format_2(folder):
    caller = graphs.graph([{"name": "x", "shape": [1]}], graphs.node("y", "Call", "x", model="scale", version=1))
    with start_server(folder.parent) as server:
        upload(server.client, "plain", scaled(5))
        assert (folder / "format.json").read_bytes() == FILES["format.json"]
        upload(server.client, "caller", caller)
    upgraded = {"format.json": b'{"format":"graphmill-store","version":2}\n'}
    assert {name: (folder / name).read_bytes() for name in FILES} == FILES | upgraded
    with start_server(folder.parent) as server:
        found = [evaluate(server.client, name, inputs=ONE)["outputs"]["y"]["data"] for name in ("scale", "caller")]
        assert found == [[3], [2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": "graphmill-store", "version": 1000}', "has format version 1000, .* Upgrade graphmill"),
        (b'{"format": "another", "version": 1}', "not a model store"),
        (b'{"format": "graphmill-store", "version": "1"}', "not a model store"),
        (b"[1]", "not a model store"),
        (b"", "not a model store"),
    ],
)
def test_another_format_is_refused_and_left_alone(folder, content, message):
    running = Store(folder)
    running.sweep()
    (folder / "format.json").write_bytes(content)
    with pytest.raises(StoreError, match=message):
        Store(folder)
    with pytest.raises(StoreError, match=message):
        running.remove("scale")
    assert {name: (folder / name).read_bytes() for name in FILES} == FILES | {"format.json": content}
