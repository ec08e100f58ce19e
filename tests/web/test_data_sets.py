import json
import subprocess
import tempfile

import numpy as np
import pytest

from data_models import WEIGHTS, as_ctf, classifier, error_and_loss, labelled
from data_samples import htk, saved, zipped
from graphmill.commands.evaluate import evaluate
from graphmill.wire.data_sets import DataSummary
from servers import COMMAND, eventually, start_server

FEATURES, CLASSES = labelled(20)
SCORES = FEATURES @ WEIGHTS
CTF = as_ctf(FEATURES, CLASSES)
ROUTE = "/v1/models/data-sets/evaluate-data"


def store(client):
    assert client.put("/v1/models/data-sets", content=json.dumps(classifier())).status_code == 201
    return lambda content, **query: client.post(ROUTE, content=content, params=query)


@pytest.fixture(scope="module")
def post(server):
    return store(server.client)


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_an_upload_gives_a_summary(post):
    reply = post(CTF, reduce=["mean=Mean@batch", "Argmax:z"], batchSize=3)
    summary = DataSummary.model_validate(reply.json())
    assert (summary.sequences, summary.bindings) == (20, {"x": "F"})
    assert (summary.error_rate, summary.loss) == pytest.approx(error_and_loss(FEATURES, CLASSES))
    assert summary.reductions["mean"].data == pytest.approx(SCORES.mean(0))
    assert summary.reductions["Argmax:z"].data == [SCORES.argmax()]


def test_outputs_stream_in_order(post):
    reply = post(saved(np.savez, x=FEATURES), stream=True, batchSize=3)
    *records, last = lines(reply.text)
    assert reply.headers["content-type"] == "application/x-ndjson" and last["summary"]["samples"] == 20
    assert records == [{"key": str(key), "outputs": {"z": [row]}} for key, row in enumerate(SCORES.tolist())]


def test_a_late_error_is_the_last_line(post):
    padding = "|# " + "x" * (1 << 20) + "\n"
    reply = post((CTF + padding) * 3 + "|F ?\n", stream=True, batchSize=5)
    *records, last = lines(reply.text)
    assert reply.status_code == 200 and records
    assert last["error"]["status"] == 422 and "data, line 64" in last["error"]["detail"]


def test_a_zip_of_several_files(post):
    files = {
        "set/a.scp": "u=f\\a.htk[0,1]\n",
        "set/f/a.htk": htk(FEATURES[:2]),
        "set/a.mlf": '#!MLF!#\n"u.lab"\n0 2 b\n.\n"v.lab"\n0 2 b\n.\n',
        "set/states.list": "a\nb\n",
    }
    summary = post(zipped(files)).json()
    assert summary["errorRate"] == error_and_loss(FEATURES[:2], [1, 1])[0]
    assert summary["skipped"] == {"sequences of set/a.mlf whose key is not in set/a.scp": 1}


def test_readers_can_be_configured(post):
    readers = json.dumps({"type": "UCIFastReader", "streams": {"x": {"start": 1, "dim": 3}}})
    assert post("9 1 0 0 9\n", readers=readers, reduce="Max").json()["reductions"]["Max"]["data"] == [1]


def test_no_path_leaves_the_upload(post, tmp_path):
    (outside := tmp_path / "outside.htk").write_bytes(htk(FEATURES))
    replies = [
        post(f"u={outside}[0,1]\n", reduce="Max"),
        post(f"u={'../' * 9}{outside}[0,1]\n", reduce="Max"),
        post(zipped({"a.scp": f"u=.../{'../' * 9}{outside}[0,1]\n"}), reduce="Max"),
        post(CTF, readers=json.dumps([{"file": str(outside)}])),
        post(zipped({f"{'../' * 9}{tmp_path}/written": CTF})),
        post(zipped({f"{tmp_path}/written": CTF})),
    ]
    for reply in replies:
        assert reply.status_code == 422 and "leads out of the upload" in reply.json()["detail"]
    assert not (tmp_path / "written").exists()


@pytest.mark.parametrize(
    ("content", "query", "status", "detail"),
    [
        ("|F 1 2 3\n|F ?\n", {"stream": True}, 422, "data, line 2"),
        ("", {}, 422, "no sequences"),
        (b"PK\x03\x04 damaged", {}, 422, "cannot be unpacked"),
        (zipped({"a": CTF, "b": CTF}), {}, 422, "several data files"),
        (CTF, {"readers": "{"}, 400, "'readers'"),
        (CTF, {"readers": "[7]"}, 422, "must be a map"),
        (CTF, {"reduce": "?"}, 422, "Expected a reduction"),
        (CTF, {"timeout": 1e-9}, 408, "deadline"),
        (CTF, {"version": 9}, 404, "9"),
    ],
    ids=range(9),
)
def test_bad_requests(post, content, query, status, detail):
    reply = post(content, **query)
    assert reply.status_code == status and detail in reply.json()["detail"]


def test_limits_and_cancellation(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    with start_server(tmp_path, max_body_size=3_000_000) as server:
        monkeypatch.setattr(tempfile, "tempdir", str(scratch))
        post, long = store(server.client), "|x 1\n" * 500_000
        for content in long * 2, zipped({"d": long * 2}):
            reply = post(content)
            assert reply.status_code == 413 and "--max-body-size" in reply.json()["detail"]
        # One sample at a time, this would take minutes.
        with server.client.stream("POST", ROUTE, content=long, params={"stream": True, "batchSize": 1}) as reply:
            received = reply.iter_lines()
            assert json.loads(next(received))["key"] == "0" and list(scratch.iterdir())
        eventually(lambda: not list(scratch.iterdir()), 10)
        assert post(long, reduce="Max", batchSize=1, timeout=0.3).status_code == 408
        assert not list(scratch.iterdir())


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").write_text(json.dumps(classifier()))
    (tmp_path / "data").write_text(CTF)
    return tmp_path


def test_the_command_prints_outputs_and_reports(files):
    (files / "data").write_text(CTF + "20 |F ?\n")
    command = [*COMMAND, "eval", "model", "data", "--reduce", "tag=argmax@-1", "--max-errors", "1"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [line["outputs"]["tag"][0] for line in lines(done.stdout)] == SCORES.argmax(1).tolist()
    assert f"error rate {error_and_loss(FEATURES, CLASSES)[0]:.4%}" in done.stderr
    assert "data, line 21" in done.stderr and "Left out damaged records: 1." in done.stderr


def test_the_command_saves_outputs_and_prints_the_summary(files, capsys):
    (files / "set").mkdir()
    (files / "set/table").write_text("9;1;0;0;9\n")
    (files / "set/readers.json").write_text('[{"file": "table", "streams": {"x": {"start": 1, "dim": 3}}}]', "utf-16")
    evaluate(files / "model", ["set/readers.json"], save="out.csv")
    assert (files / "out.csv").read_text() == "key,z[0],z[1]\n0,1.0,-1.0\n"
    assert json.loads(capsys.readouterr().out)["sequences"] == 1

    (files / "tags").write_text("no\nyes\n")
    evaluate(files / "model", ["data"], reader=["type=ctf"], save="out", writer=["type=lusequence", "vocabulary=tags"])
    assert (files / "out").read_text().split() == [["no", "yes"][best] for best in SCORES.argmax(1)]
