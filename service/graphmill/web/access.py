"""Who may ask: API keys, and the checks that keep other sites' web pages away."""

import hashlib
import hmac
import ipaddress
import logging
import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import graphmill_engine as gm
from graphmill.problems import Refusal
from graphmill.settings import Settings, spelled

logger = logging.getLogger("graphmill")

PROBES = ("/v2/health/live", "/v2/health/ready")
_CHALLENGE = {"www-authenticate": "Bearer"}


def required_scope(method: str, path: str) -> str | None:
    if path in PROBES or not path.startswith(("/v1", "/v2", "/metrics")):
        return None
    changes = method not in ("GET", "HEAD", "POST") or path.startswith("/v2/repository/models")
    return "admin" if changes else "evaluate"


class Keys:
    """The keys in a file, which is read again whenever it changes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = self._current_stamp()
        self._keys = self._read()

    def scope(self, key: bytes) -> str | None:
        if (stamp := self._current_stamp()) != self._stamp:
            self._stamp = stamp
            try:
                self._keys = self._read()
            except (OSError, gm.InputError) as error:
                logger.error("The API keys stay as they were. %s", error)
        # Digests have one length, and all are compared, so the time says nothing of any key.
        digest = hashlib.sha256(key).digest()
        matches = [scope for known, scope in self._keys if hmac.compare_digest(digest, known)]
        return min(matches, default=None)

    def _current_stamp(self) -> tuple[int, ...]:
        try:
            status = os.stat(self._path)
        except OSError:
            return ()
        return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino

    def _read(self) -> list[tuple[bytes, str]]:
        content = self._path.read_bytes()
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
        keys = []
        for number, line in enumerate(text.splitlines(), 1):
            words = line.split()
            if not words or words[0].startswith("#"):
                continue
            commented = len(words) == 2 or (len(words) > 2 and words[2].startswith("#"))
            if not commented or words[0].lower() not in ("admin", "evaluate") or not words[1].isascii():
                raise gm.InputError(f"Line {number} of {self._path} should be 'admin KEY' or 'evaluate KEY', in ASCII.")
            keys.append((hashlib.sha256(words[1].encode()).digest(), words[0].lower()))
        return keys


class Access:
    def __init__(self, settings: Settings) -> None:
        self._keys = Keys(settings.keys) if settings.keys else None
        self._origins = {origin.lower().rstrip("/") for origin in settings.allowed_origins}
        self._hosts = frozenset(_host_name(host) for host in (settings.host, *settings.allowed_hosts))
        self._loopback = settings.loopback

    def check(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        """Raise a Refusal unless the request may go on."""
        host, origin = headers.get(b"host", b""), headers.get(b"origin")
        if origin is not None:
            self._check_origin(origin.decode("latin-1").lower(), host.decode("latin-1").lower())
        if self._keys:
            if needed := required_scope(method, path):
                self._check_key(self._keys, needed, headers)
        # A page can point its own host name at this address, and so count as being of the same origin. It has no key,
        # though. Beyond loopback other programs use all kinds of names, so only browsers' requests are checked.
        elif (self._loopback or origin is not None) and not _is_known_host(host, self._hosts):
            name = _host_name(host[:200].decode("latin-1"))
            raise Refusal(
                403, f"The server does not answer to the name {name!r}. Add it with {spelled('allowed_hosts')}."
            )

    def _check_origin(self, origin: str, host: str) -> None:
        same = host and origin.partition("://")[2] == host
        if not same and self._origins.isdisjoint((origin, "*")):
            remedy = f"Add them with {spelled('allowed_origins')}."
            raise Refusal(403, f"Pages from {origin[:200]!r} may not call this server. {remedy}")

    def _check_key(self, keys: Keys, needed: str, headers: Mapping[bytes, bytes]) -> None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        key = token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key")
        if not key:
            raise Refusal(401, "This server needs an API key: send 'Authorization: Bearer KEY'.", headers=_CHALLENGE)
        scope = keys.scope(key)
        if scope is None:
            raise Refusal(401, "The API key is not one of this server's.", headers=_CHALLENGE)
        if needed == "admin" and scope != "admin":
            raise Refusal(403, "This key may only evaluate. Changing models needs an admin key.")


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
