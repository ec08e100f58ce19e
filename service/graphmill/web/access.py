"""Who may ask over HTTP: the key that each route needs, and the checks that keep other sites' web pages away."""

import ipaddress
from collections.abc import Mapping
from functools import lru_cache

from graphmill.dataplane.keys import Keys
from graphmill.errors import ForbiddenError
from graphmill.settings import Settings, spelled

PROBES = ("/v2/health/live", "/v2/health/ready")


def required_scope(method: str, path: str) -> str | None:
    if path in PROBES or not path.startswith(("/v1", "/v2", "/metrics")):
        return None
    changes = method not in ("GET", "HEAD", "POST") or path.startswith("/v2/repository/models")
    return "admin" if changes else "evaluate"


class Access:
    def __init__(self, settings: Settings, keys: Keys | None) -> None:
        self._keys = keys
        self._origins = {origin.lower().rstrip("/") for origin in settings.allowed_origins}
        self._hosts = frozenset(_host_name(host) for host in (settings.host, *settings.allowed_hosts))
        self._loopback = settings.loopback

    def check(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        """Raise unless the request may go on."""
        host, origin = headers.get(b"host", b""), headers.get(b"origin")
        if origin is not None:
            self._check_origin(origin.decode("latin-1").lower(), host.decode("latin-1").lower())
        if self._keys:
            if needed := required_scope(method, path):
                self._keys.check_headers(headers, needed)
        # A page can point its own host name at this address, and so count as being of the same origin. It has no key,
        # though. Beyond loopback other programs use all kinds of names, so only browsers' requests are checked.
        elif (self._loopback or origin is not None) and not _is_known_host(host, self._hosts):
            name = _host_name(host[:200].decode("latin-1"))
            remedy = f"Add it with {spelled('allowed_hosts')}."
            raise ForbiddenError(f"The server does not answer to the name {name!r}. {remedy}")

    def _check_origin(self, origin: str, host: str) -> None:
        same = host and origin.partition("://")[2] == host
        if not same and self._origins.isdisjoint((origin, "*")):
            remedy = f"Add them with {spelled('allowed_origins')}."
            raise ForbiddenError(f"Pages from {origin[:200]!r} may not call this server. {remedy}")


def _host_name(host: str) -> str:
    host = host.lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].rstrip(".")


@lru_cache(maxsize=64)
def _is_known_host(host: bytes, known: frozenset[str]) -> bool:
    name = _host_name(host.decode("latin-1"))
    if not name or name in known or "*" in known or name == "localhost" or name.endswith(".localhost"):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
