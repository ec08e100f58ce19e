"""What can be wrong with a store, in words for whoever runs it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from graphmill.errors import StoreError, StoreFullError


class DamagedRecordError(StoreError):
    def __init__(self, file: str, name: str = "NAME") -> None:
        super().__init__(
            f"The store's file models/{file} is damaged, so the model's versions are unknown. Restore the file, "
            f"or remove the whole model: delete the file, or send DELETE /v1/models/{name} with no version."
        )


def bad_blob(digest: str, state: str) -> StoreError:
    return StoreError(f"The store's file blobs/{digest} is {state}. Upload the model again, or delete this version.")


def disk_error(verb: str, error: OSError) -> StoreError:
    kind = StoreFullError if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else StoreError
    return kind(f"Cannot {verb} the model store: {error.strerror}.")


@contextmanager
def explained(verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk_error(verb, error) from error
