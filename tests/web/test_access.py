"""Keys, origins, host names and TLS."""

import ssl

import httpx
import pytest
import trustme
from pydantic import ValidationError

from graphmill.errors import ForbiddenError
from graphmill.settings import Settings
from graphmill.web.access import Access
from graphs import AFFINE, X, evaluate, problem, upload
from servers import start_server


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_keys_have_scopes_and_change_without_a_restart(tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("# Ours\r\nadmin boss\r\n\r\nevaluate user  # the web shop\r\n", encoding="utf-16")
    with start_server(tmp_path, keys=keys) as server:
        client = server.client

        def status(headers):
            return client.post("/v1/models/m/evaluate", json={"inputs": {"x": X}}, headers=headers).status_code

        upload(client, "m", AFFINE, headers=bearer("boss"))
        tried = {}, bearer("use"), bearer("user"), bearer("boss"), {"x-api-key": "user"}
        assert [status(headers) for headers in tried] == [401, 401, 200, 200, 200]
        changes = [("PUT", "/v1/models/m"), ("DELETE", "/v1/models/m"), ("POST", "/v2/repository/models/m/unload")]
        assert [client.request(*change, headers=bearer("user")).status_code for change in changes] == [403] * 3
        for path, operations in client.get("/openapi.json").json()["paths"].items():
            for method in operations:
                reply = client.request(method, path.format(name="m", version=1))
                assert reply.status_code == (200 if "/health/" in path else 401), path
        assert client.get("/v1/models").headers["www-authenticate"] == "Bearer"

        keys.write_text("evaluate newcomer\n")
        assert [status(bearer(key)) for key in ("user", "boss", "newcomer")] == [401, 401, 200]
        keys.write_text("evalute typo\n")
        assert [status(bearer(key)) for key in ("typo", "newcomer")] == [401, 200]
        keys.write_text("")
        assert [status({}), status(bearer("newcomer"))] == [401, 401]


def test_beyond_loopback_needs_keys_or_a_flag(tmp_path):
    assert Settings().host == "127.0.0.1"
    with pytest.raises(ValidationError, match="--allow-anonymous"):
        Settings(host="0.0.0.0")
    assert Settings(host="0.0.0.0", keys=tmp_path).keys
    # Other containers call it by a service's name, which a browser must not be able to do.
    access = Access(Settings(host="0.0.0.0", allow_anonymous=True), None)
    access.check("POST", "/v1/evaluate", {b"host": b"graphmill:8000"})
    with pytest.raises(ForbiddenError, match="--allowed-hosts"):
        access.check("POST", "/v1/evaluate", {b"host": b"other.test", b"origin": b"http://other.test"})


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://other.test"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:1", "host": "localhost:2"}, 403),
        ({"origin": "http://other.test:2", "host": "other.test:2"}, 403),
        ({"host": "other.test"}, 403),
        ({"host": "localhost.other.test"}, 403),
        ({"origin": "http://localhost:2", "host": "localhost:2"}, 200),
        ({"host": "[::1]:2"}, 200),
    ],
)
def test_pages_of_other_sites_are_refused(client, headers, status):
    reply = client.post("/v1/models/affine/evaluate", json={"inputs": {"x": X}}, headers=headers)
    assert reply.status_code == client.get("/v1/models", headers=headers).status_code == status
    assert "access-control-allow-origin" not in reply.headers


def test_the_operators_switches(tmp_path):
    settings = {"allowed_origins": "https://app.test", "allowed_hosts": "models.test", "inline_graphs": False}
    with start_server(tmp_path, **settings) as server:
        headers = {"origin": "https://app.test", "host": "models.test:80"}
        preflight = server.client.options("/v1/models/m", headers=headers | {"access-control-request-method": "PUT"})
        reply = server.client.put("/v1/models/m", json=AFFINE, headers=headers)
        assert (preflight.status_code, reply.status_code) == (200, 201)
        assert reply.headers["access-control-allow-origin"] == "https://app.test"
        problem(server.client.get("/v1/models", headers={"origin": "https://other.test"}), 403)
        assert "--inline-graphs" in problem(server.client.post("/v1/evaluate", json={"graph": AFFINE}), 403)
        evaluate(server.client, "m", inputs={"x": X})


def test_tls_with_client_certificates(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    with start_server(tmp_path, tls_certificate=tmp_path / "server.pem", tls_client_ca=tmp_path / "ca.pem") as server:
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/v2", verify=context, trust_env=False)
        authority.issue_cert("client.test").configure_cert(context)
        assert httpx.get(f"{server.url}/v2", verify=context, trust_env=False).json()["name"] == "graphmill"
