"""The few calls that the store makes to S3, through obstore, with the store's own errors."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from obstore import exceptions
from obstore.store import S3Store

from graphmill.errors import StoreError

logger = logging.getLogger("graphmill")

_CREDENTIAL_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)
CALL_SECONDS = 10
"""For one attempt at anything but a blob. A call makes no further attempt once that long has passed."""


class CallError(StoreError):
    """A call failed. If it was a write, that may have been made all the same, or may yet be."""


class Listed(NamedTuple):
    tag: str | None
    modified: datetime
    """By the server's clock."""


class S3:
    """The objects under one prefix of a bucket."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.failure: str | None = None
        """Why the last call failed, if it did."""
        _check_credentials()
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self.endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or ""
        self.endpoint = self.endpoint or os.environ.get("AWS_ENDPOINT", "")

        def client(retries: int, retry_seconds: int, **timeouts: timedelta) -> S3Store:
            options: Any = {"connect_timeout": timedelta(seconds=CALL_SECONDS), **timeouts}
            if self.endpoint.startswith("http://"):
                options["allow_http"] = True
            if authorities := os.environ.get("AWS_CA_BUNDLE"):
                options["root_certificate"] = Path(authorities).read_bytes()
            retrying: Any = {"max_retries": retries, "retry_timeout": timedelta(seconds=retry_seconds)}
            config: Any = {"endpoint": self.endpoint} if self.endpoint else {}
            return S3Store(
                bucket, prefix=prefix.strip("/") or None, config=config, client_options=options, retry_config=retrying
            )

        try:
            self._quick = client(3, CALL_SECONDS, timeout=timedelta(seconds=CALL_SECONDS))
            self._patient = client(3, 120, timeout=timedelta(hours=6), read_timeout=timedelta(seconds=60))
        except (exceptions.BaseError, ValueError, OSError) as error:
            raise StoreError(f"Cannot open the model store {url}: {_first_line(error)}") from None

    def get(self, key: str) -> tuple[bytes, str | None] | None:
        """A small object with its tag, or None if there is none."""
        with self._explained("read"):
            try:
                found = self._quick.get(key)
            except FileNotFoundError:
                return None
            tag = found.meta["e_tag"]
            return bytes(found.bytes()), tag

    def put(self, key: str, content: bytes) -> str | None:
        """Write a small object, and give its tag."""
        with self._explained("write"):
            return self._quick.put(key, content)["e_tag"]

    def swap(self, key: str, content: bytes, tag: str | None) -> str | None:
        """The same, only if the object has this tag, or for None does not exist. Gives None if that was not so."""
        with self._explained("write"):
            try:
                return self._quick.put(key, content, mode={"e_tag": tag} if tag else "create")["e_tag"]
            except (exceptions.PreconditionError, exceptions.AlreadyExistsError):
                return None

    def exists(self, key: str) -> bool:
        with self._explained("read"):
            try:
                self._quick.head(key)
            except FileNotFoundError:
                return False
        return True

    def list(self, folder: str) -> dict[str, Listed]:
        """By their names in the folder."""
        with self._explained("read"):
            found = self._quick.list(folder).collect()
        return {each["path"].rpartition("/")[2]: Listed(each["e_tag"], each["last_modified"]) for each in found}

    def delete(self, keys: Sequence[str]) -> None:
        with self._explained("write"):
            self._quick.delete(keys)

    def upload(self, key: str, path: Path) -> None:
        with self._explained("write"):
            self._patient.put(key, path)

    def download(self, key: str, write: Callable[[memoryview], None]) -> bool:
        """Says whether the object exists."""
        with self._explained("read"):
            try:
                found = self._patient.get(key)
            except FileNotFoundError:
                return False
            for piece in found.stream(1 << 20):
                write(memoryview(piece))
        return True

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        """S3's own words may name the access key, so they go to the log, once for each outage, and to no client."""
        try:
            yield
        except (exceptions.BaseError, OSError) as error:
            reason = _reason(error)
            if self.failure != reason:
                logger.warning("Cannot %s the model store %s: %s", verb, self.url, _first_line(error))
            self.failure = reason
            raise CallError(f"Cannot {verb} the model store: {reason}. The server's log has the details.") from None
        if self.failure:
            logger.info("The model store %s answers again.", self.url)
        self.failure = None


def _reason(error: Exception) -> str:
    text = str(error)
    if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError) or "403 Forbidden" in text:
        return "S3 denies access"
    if isinstance(error, FileNotFoundError) or "NoSuchBucket" in text:
        return "its bucket does not exist"
    return "S3 does not answer, or reports an error"


def _first_line(error: Exception) -> str:
    """obstore's messages go on with a dump of the error's structure."""
    return " ".join(str(error).partition("\n\nDebug source")[0].split())[:1000]


def _check_credentials() -> None:
    """Without credentials obstore asks the instance's metadata service, whatever this variable says."""
    disabled = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if disabled and not any(map(os.environ.get, _CREDENTIAL_VARIABLES)):
        raise StoreError(
            "A store in S3 needs credentials, and AWS_EC2_METADATA_DISABLED rules out the instance's own. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
