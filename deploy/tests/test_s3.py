"""The store in S3, against a real server. `.ci/s3` installs that and runs these."""

import io
import itertools
import json
import os
import random
import sys
import threading
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

import httpx
import psutil
import pytest

from graphmill.models import registry
from graphmill.store import Store, StoreError, claims
from graphmill.store.records import record_file
from graphmill.store.s3 import S3
from graphs import factor, graph, node, problem, scaled, upload
from s3_server import BUCKET, Relay, seaweedfs, variables
from servers import begin_upload, connect, eventually, spawn_server, start_server


@pytest.fixture(scope="module")
def weed(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("weed")) as running:
        yield running


@pytest.fixture(autouse=True)
def relay(weed, monkeypatch, tmp_path):
    """Every client in a test, and in the processes that it starts, reaches S3 through this."""
    with Relay(weed[0]) as relay:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in variables(relay.port).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield relay


@pytest.fixture
def url():
    return f"s3://{BUCKET}/{uuid.uuid4().hex}/store"


@pytest.fixture
def replica(tmp_path, url, monkeypatch):
    """Starts a server on a thread. Replicas share nothing but the bucket."""
    monkeypatch.setattr(registry, "_PATIENCE_SECONDS", 100)
    return lambda name: start_server(tmp_path / name, store=url, store_cache=tmp_path / name)


def spawn_replica(folder, url):
    folder.mkdir(exist_ok=True)
    return spawn_server(folder, "--store", url, "--store-cache", folder / "cache")


def put(store, name, content):
    with store.upload() as incoming:
        incoming.write(content)
        return store.add(name, incoming)


def writes(line, folder):
    return line.startswith("PUT") and f"/store/{folder}/" in line


@contextmanager
def held(relay, matches):
    """The first request that matches sets the event that this yields, and waits for the end of the block."""
    reached, resume = threading.Event(), threading.Event()

    def hold(line):
        if matches(line) and not reached.is_set():
            reached.set()
            resume.wait()
        return True

    relay.before = hold
    try:
        yield reached
    finally:
        resume.set()


def test_the_server_listens_on_loopback_alone(weed):
    addresses = {each.laddr.ip for each in psutil.Process(weed[1]).net_connections()}
    assert addresses == {"127.0.0.1"}


def test_rollouts_reach_every_replica_and_outlast_them(replica, url, tmp_path):
    with replica("one") as one, replica("other") as other:
        upload(one.client, "m", scaled(10))
        assert factor(other.client, "m") == 10, "A model that a replica does not know is looked up at once."
        upload(other.client, "m", scaled(20), params={"activate": False})
        assert (factor(one.client, "m"), factor(one.client, "m", version=2)) == (10, 20)
        for number in 2, 1:
            one.client.put("/v1/models/m/default", json={"version": number}).raise_for_status()
            assert factor(one.client, "m") == 10 * number
            eventually(lambda: factor(other.client, "m") == 10 * number)  # noqa: B023
    with replica("new") as new:
        assert (factor(new.client, "m"), factor(new.client, "m", version=2)) == (10, 20)
        assert new.client.delete("/v1/models/m").status_code == 204 and factor(new.client, "m") == 404
        assert not S3(url).list("claims")
        assert not S3(url).list("blobs") and not list(tmp_path.glob("new/*/*/*"))
        assert upload(new.client, "m", scaled(30))["version"] == 1


def test_folders_and_calls_outlast_the_models_that_they_came_from(replica, url):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("model.json", json.dumps(scaled(2)).ljust(12 << 20))  # It goes up in several parts.
    with replica("one") as one:
        one.client.put("/v1/models/m", content=archive.getvalue()).raise_for_status()
        upload(one.client, "caller", graph([{"name": "x", "shape": [1]}], node("y", "Call", "x", model="m")))
        one.client.delete("/v1/models/m").raise_for_status()
    with replica("other") as other:
        assert factor(other.client, "caller") == 2
        other.client.delete("/v1/models/caller").raise_for_status()
    assert not S3(url).list("blobs")


def test_evaluating_makes_no_call_and_a_restart_downloads_nothing(replica, relay, monkeypatch):
    with replica("one") as one:
        upload(one.client, "m", scaled(2))
    relay.requests.clear()
    refresh = registry.Registry.refresh

    async def only_at_the_start(models):
        if not models.warm:
            await refresh(models)

    monkeypatch.setattr(registry.Registry, "refresh", only_at_the_start)
    with replica("one") as one:
        eventually(lambda: one.client.get("/v2/health/ready").is_success)
        assert relay.requests and not [line for line in relay.requests if "/blobs/" in line]
        relay.requests.clear()
        assert [factor(one.client, "m") for _ in range(20)] == [2] * 20 and not relay.requests


def test_while_s3_is_down_loaded_models_answer_and_changes_are_refused(replica, relay):
    with replica("one") as one:
        for number in 2, 3:
            upload(one.client, "m", scaled(number))
        relay.before = lambda line: False
        for reply in (
            one.client.put("/v1/models/m", json=scaled(4)),
            one.client.put("/v1/models/m/default", json={"version": 1}),
            one.client.delete("/v1/models/m"),
        ):
            assert "S3 does not answer" in problem(reply, 503) and "retry-after" in reply.headers
        assert [factor(one.client, "m"), factor(one.client, "m", version=1), factor(one.client, "no")] == [3, 2, 404]
        assert one.client.get("/v2/health/ready").is_success and len(one.client.get("/v1/models").json()["models"]) == 1
        relay.before = lambda line: True
        assert upload(one.client, "m", scaled(4))["version"] == 3


def test_calls_that_hang_keep_no_large_request_waiting(replica, relay):
    resume = threading.Event()
    with replica("one") as one, ThreadPoolExecutor(40) as threads:
        upload(one.client, "m", scaled(2))
        relay.requests.clear()
        relay.before = lambda line: resume.wait()
        try:
            uploads = [threads.submit(one.client.put, f"/v1/models/m{n}", json=scaled(3)) for n in range(40)]
            eventually(lambda: len(relay.requests) > 3)
            large = one.client.post("/v1/models/m/evaluate", json={"inputs": {"x": [[1]] * 100_000}})
            assert large.is_success and not any(each.done() for each in uploads)
        finally:
            resume.set()


def test_the_old_default_answers_if_the_new_cannot_be_fetched(replica, relay, url):
    with replica("one") as one:
        upload(one.client, "m", scaled(2))
        relay.before = lambda line: not (line.startswith("GET") and "/blobs/" in line)
        put(Store(url), "m", json.dumps(scaled(3)).encode())
        eventually(lambda: one.client.get("/v1/models").json()["models"][0]["state"] == "failed")
        assert factor(one.client, "m") == 2
        relay.before = lambda line: True
        eventually(lambda: factor(one.client, "m") == 3)


def test_first_writes_probe_keys_of_their_own(url, relay):
    for name in "ab":
        put(Store(url), name, b"first")
    assert len({line for line in relay.requests if line.startswith("PUT") and "probe" in line}) == 2


def test_concurrent_writers_lose_nothing(url, tmp_path, monkeypatch):
    # SeaweedFS makes a writer wait for seconds each time that another is writing the same record.
    monkeypatch.setattr("graphmill.store.s3.CALL_SECONDS", 120)
    stores = [Store(url, tmp_path / str(number)) for number in range(4)]
    with ThreadPoolExecutor(8) as threads:
        versions = list(threads.map(lambda n: put(stores[n % 4], "m", b"%d" % n), range(40)))
    reader = Store(url)
    assert sorted(versions, key=lambda version: version.number) == list(reader.record("m").versions)
    assert [reader.content(version) for version in versions] == [b"%d" % n for n in range(40)]


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_writer_that_is_overtaken_takes_the_next_number(url, relay, earlier):
    for _ in range(earlier):
        put(Store(url), "m", b"earlier")
    with ThreadPoolExecutor(1) as thread, held(relay, lambda line: writes(line, "models")) as swapping:
        slow = thread.submit(put, Store(url), "m", b"slow")
        assert swapping.wait(60)
        quick = put(Store(url), "m", b"quick")
    assert Store(url).record("m").versions[earlier:] == (quick, slow.result())


def test_a_swap_whose_reply_is_lost_stores_one_version(url, relay):
    store, lost = Store(url), []
    put(store, "m", b"first")
    relay.after = lambda line: lost or not writes(line, "models") or lost.append(line)
    with suppress(StoreError):
        put(store, "m", b"second")
    reader = Store(url)
    assert lost and [reader.content(version) for version in reader.record("m").versions] == [b"first", b"second"]


def test_a_removal_spares_the_blob_of_an_upload_that_has_no_record_yet(url, relay, tmp_path):
    put(Store(url), "old", b"shared")
    with ThreadPoolExecutor(1) as thread, held(relay, lambda line: writes(line, "models")) as swapping:
        uploading = thread.submit(put, Store(url), "new", b"shared")
        assert swapping.wait(60)
        Store(url).remove("old")
    assert Store(url, tmp_path / "empty").content(uploading.result()) == b"shared"


def test_an_upload_waits_for_a_removal_that_is_about_to_delete_its_blob(url, relay, tmp_path):
    def looks_at_the_claim():
        return sum(line.startswith("GET") and ".delete" in line for line in relay.requests) > 1

    put(Store(url), "old", b"shared")
    with ThreadPoolExecutor(2) as threads, held(relay, lambda line: "?delete" in line) as deleting:
        threads.submit(Store(url).remove, "old")
        assert deleting.wait(60)
        uploading = threads.submit(put, Store(url), "new", b"shared")
        eventually(lambda: looks_at_the_claim() or uploading.done())
    assert Store(url, tmp_path / "empty").content(uploading.result()) == b"shared"


def test_a_failure_at_any_call_leaves_a_whole_store_and_a_sweep_tidies_it(url, relay, tmp_path, monkeypatch):
    """S3 is gone from one call on, as if the process had been killed there."""
    states = []
    for last_call in itertools.count():
        place = f"{url}/{last_call}"
        store, calls = Store(place), itertools.count()
        put(store, "m", b"old")
        relay.before = lambda line: next(calls) < last_call  # noqa: B023
        with suppress(StoreError):
            put(store, "m", b"new")
            store.remove("m", 1)
        relay.before = lambda line: True
        survivor = Store(place, tmp_path / "survivor")
        states.append([survivor.content(version) for version in survivor.record("m").versions])
        with monkeypatch.context() as patch:
            patch.setitem(claims._LIFETIMES, "keep", timedelta(seconds=-1))
            survivor.sweep()
        assert len(S3(place).list("blobs")) == len(states[-1])
        if next(calls) <= last_call:
            break
    assert [state for state, _ in itertools.groupby(states)] == [[b"old"], [b"old", b"new"], [b"new"]]


def test_damage_in_the_cache_is_mended_and_damage_in_the_bucket_is_told(url, tmp_path):
    store = Store(url)
    version = put(store, "m", b"whole")
    store.checked_path(version.sha256).write_bytes(b"torn")
    assert store.content(version) == b"whole"
    S3(url).put(f"blobs/{version.sha256}", b"torn")
    with pytest.raises(StoreError, match="is damaged"):
        Store(url, tmp_path / "empty").content(version)
    put(store, "other", b"other")
    S3(url).put(f"models/{record_file('m')}", b"{")
    assert [record.name for record in store.records()] == ["other"]
    with pytest.raises(StoreError, match="DELETE /v1/models/m with no version"):
        store.find("m")
    store.remove("other")
    assert len(S3(url).list("blobs")) == 2
    store.remove("m")
    assert store.find("m") is None and not S3(url).list("blobs")


def test_a_store_that_cannot_be_used_says_why(url, relay, monkeypatch):
    with pytest.raises(StoreError, match="bucket does not exist"):
        Store("s3://absent/store")
    with monkeypatch.context() as patch:
        patch.setattr(S3, "swap", lambda s3, key, content, tag: s3.put(key, content))
        with pytest.raises(StoreError, match="ignores If-Match"):
            put(Store(url), "m", b"")
    S3(url).put("format.json", b'{"format": "graphmill-store", "version": 1000}')
    with pytest.raises(StoreError, match="Upgrade graphmill"):
        Store(url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    with pytest.raises(StoreError, match="denies access"):
        Store(url)
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    relay.requests.clear()  # It is the metadata address too.
    with pytest.raises(StoreError, match="needs credentials"):
        Store(url)
    assert not relay.requests
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "graphmill.store.bucket", None)
        with pytest.raises(StoreError, match=r"graphmill\[s3\]"):
            Store(url)


def test_a_kill_during_an_upload_loses_nothing(url, tmp_path):
    with spawn_replica(tmp_path / "victim", url) as victim, spawn_replica(tmp_path / "survivor", url) as survivor:
        upload(victim.client, "m", scaled(2))
        upload(survivor.client, "other", scaled(4))
        (incoming,) = tmp_path.glob("victim/cache/*/incoming")
        with begin_upload(victim, "m", incoming):
            victim.process.kill()
            victim.process.wait()
        assert [factor(survivor.client, name) for name in ("m", "other")] == [2, 4]
    with spawn_replica(tmp_path / "victim", url) as restarted:
        assert [factor(restarted.client, name) for name in ("m", "other")] == [2, 4]
        assert os.listdir(incoming) == []


@pytest.mark.timeout(600)
def test_kills_while_two_replicas_take_uploads_lose_no_acknowledged_one(url, tmp_path):
    acknowledged, sent, factors, chance = {}, set(), itertools.count(1), random.Random(0)

    def keep_uploading(server, name):
        with connect(server.url) as client, suppress(httpx.TransportError):
            for number in factors:
                sent.add(number)
                content = json.dumps(scaled(number)).encode().ljust(chance.randrange(1 << 20))
                version = client.put(f"/v1/models/{name}", content=content).raise_for_status().json()["version"]
                assert acknowledged.setdefault((name, version), number) == number

    for _ in range(5):
        with ExitStack() as stack:
            threads = stack.enter_context(ThreadPoolExecutor(4))
            servers = [stack.enter_context(spawn_replica(tmp_path / name, url)) for name in ("one", "other")]
            uploaders = [threads.submit(keep_uploading, server, name) for server in servers for name in ("a", "b")]
            for server in chance.sample(servers, 2):
                enough = len(acknowledged) + chance.randrange(3, 9)
                eventually(lambda: len(acknowledged) >= enough, 120)  # noqa: B023
                server.process.kill()
        for uploader in uploaders:
            uploader.result()
    with spawn_replica(tmp_path / "new", url) as server:
        listed = {
            (model["name"], each["version"]): factor(server.client, model["name"], version=each["version"])
            for model in server.client.get("/v1/models").json()["models"]
            for each in model["versions"]
        }
    assert acknowledged.items() <= listed.items() and set(listed.values()) <= sent
    assert len(set(listed.values())) == len(listed)
