"""How processes on one bucket agree, without a lock, that nobody deletes a blob which an upload is about to list.

Each first writes a claim that names its blobs, and only then reads the others' claims:

    claims/<random>.keep     an upload needs these blobs, until its record is written
    claims/<random>.delete   these blobs may be about to go

S3 shows a write to every later read, so of two whose blobs overlap, at least one sees the other. A deleter that sees an
upload spares its blobs. An upload that sees a deleter waits for it. A dead process's claim lapses with time.
"""

import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from graphmill.errors import StoreError
from graphmill.store.s3 import CALL_SECONDS, S3, CallError

_LIFETIMES = {"keep": timedelta(days=1), "delete": timedelta(minutes=2)}
DELETING_SECONDS = _LIFETIMES["delete"].seconds - 6 * CALL_SECONDS
"""A deleter starts no call after this long, so that its last has ended well before its claim lapses."""
_WAITING_SECONDS = 10


class Claims:
    def __init__(self, s3: S3) -> None:
        self._s3 = s3

    @contextmanager
    def keeping(self, digests: Collection[str]) -> Iterator[None]:
        with self._claim("keep", digests) as name:
            deadline = time.monotonic() + _WAITING_SECONDS
            while not self._claimed("delete", name).isdisjoint(digests):
                if time.monotonic() > deadline:
                    raise StoreError("The store is still deleting an earlier copy of this model. Try again shortly.")
                time.sleep(0.1)
            yield

    @contextmanager
    def deleting(self, digests: Collection[str]) -> Iterator[set[str]]:
        """Those that no upload is keeping. One that has finished has its record, so read the records after this."""
        with self._claim("delete", digests) as name:
            yield set(digests) - self._claimed("keep", name)

    @contextmanager
    def _claim(self, kind: str, digests: Collection[str]) -> Iterator[str]:
        name = f"{uuid.uuid4().hex}.{kind}"
        self._s3.put(f"claims/{name}", "\n".join(digests).encode())
        is_over = True
        try:
            yield name
        except CallError:
            is_over = False  # A write that got no answer may still arrive, so the claim is left to lapse.
            raise
        finally:
            if is_over:
                with suppress(StoreError):
                    self._s3.delete([f"claims/{name}"])

    def _claimed(self, kind: str, own: str) -> set[str]:
        """The blobs in the claims of this kind. The time is that of one's `own`, since machines' clocks differ."""
        claims, digests = self._s3.list("claims"), set()
        if own not in claims:
            raise StoreError("The S3 server does not list an object that it has just stored, so it cannot be shared.")
        for name, claim in claims.items():
            if name.endswith(kind):
                if claims[own].modified - claim.modified > _LIFETIMES[kind]:
                    self._s3.delete([f"claims/{name}"])
                elif found := self._s3.get(f"claims/{name}"):
                    digests.update(found[0].decode(errors="replace").split())
        return digests
