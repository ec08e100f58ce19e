"""API keys. The file of keys is read again whenever it changes, so that one can be revoked without a restart."""

import hashlib
import hmac
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

import graphmill_engine as gm
from graphmill.errors import ForbiddenError, UnauthenticatedError

logger = logging.getLogger("graphmill")


class Keys:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = self._current_stamp()
        self._keys = self._read()

    def check_headers(self, headers: Mapping[bytes, bytes], needed: str) -> None:
        """HTTP's headers and gRPC's metadata carry a key in the same two ways."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        self.check(token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key"), needed)

    def check(self, key: bytes | None, needed: str) -> None:
        """Raise unless the key has the `needed` scope: "evaluate", or "admin", which includes it."""
        if not key:
            raise UnauthenticatedError("This server needs an API key: send 'Authorization: Bearer KEY'.")
        if (stamp := self._current_stamp()) != self._stamp:
            self._stamp = stamp
            try:
                self._keys = self._read()
            except (OSError, gm.InputError) as error:
                logger.error("The API keys stay as they were. %s", error)
        # Digests have one length, and all are compared, so the time says nothing of any key.
        digest = hashlib.sha256(key).digest()
        scopes = [scope for known, scope in self._keys if hmac.compare_digest(digest, known)]
        if not scopes:
            raise UnauthenticatedError("The API key is not one of this server's.")
        if needed == "admin" and "admin" not in scopes:
            raise ForbiddenError("This key may only evaluate. Changing models needs an admin key.")

    def _current_stamp(self) -> tuple[int, ...]:
        try:
            status = os.stat(self._path)
        except OSError:
            return ()
        return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino

    def _read(self) -> list[tuple[bytes, str]]:
        """Each key's digest and scope."""
        content, keys = self._path.read_bytes(), []
        for number, line in enumerate(content.decode(json.detect_encoding(content), "replace").splitlines(), 1):
            words = line.split()
            if not words or words[0].startswith("#"):
                continue
            two_words = len(words) == 2 or (len(words) > 2 and words[2].startswith("#"))
            if not two_words or words[0].lower() not in ("admin", "evaluate") or not words[1].isascii():
                raise gm.InputError(f"Line {number} of {self._path} should be 'admin KEY' or 'evaluate KEY', in ASCII.")
            keys.append((hashlib.sha256(words[1].encode()).digest(), words[0].lower()))
        return keys
