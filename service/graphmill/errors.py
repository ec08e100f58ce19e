"""What the service raises beside the engine's errors. Each transport turns them into its statuses in one place."""

import graphmill_engine as gm
from graphmill.settings import spelled


class MalformedError(gm.GraphmillError):
    """The bytes are not JSON, multipart or gzip as they should be."""


class UnauthenticatedError(gm.GraphmillError):
    """The API key is missing or unknown."""


class ForbiddenError(gm.GraphmillError):
    """The key, the origin or a setting does not allow this."""


class UnknownModelError(gm.GraphmillError):
    """There is no such model or version."""


class UnloadedError(gm.GraphmillError):
    """The model is stored, but is not being served."""


class UnavailableModelError(UnloadedError):
    """The model is in a repository, but cannot be run."""


class OverloadedError(gm.GraphmillError):
    """One of the server's queues or buffers is full, so the same request may succeed later."""


class NotReadyError(gm.GraphmillError):
    """The server is still starting, or has no working device."""


class StoreError(gm.GraphmillError):
    """The store is damaged or out of reach."""


class StoreFullError(StoreError):
    """The store's disk or quota is used up."""


def past_limit(setting: str, detail: str) -> gm.LimitError:
    return gm.LimitError(f"{detail} The server's setting is {spelled(setting)}.")


def overloaded(setting: str, detail: str) -> OverloadedError:
    return OverloadedError(f"{detail} Try again shortly. The server's setting is {spelled(setting)}.")


def timed_out(seconds: float) -> gm.CancelledError:
    detail = f"The deadline of {seconds:g} seconds passed."
    return gm.CancelledError(f"{detail} The server's setting is {spelled('timeout')}.")


def naming_setting(error: gm.GraphmillError) -> gm.GraphmillError:
    """The engine knows its limits and queues, but not the settings that an operator changes them with."""
    if isinstance(error, gm.LimitError) and error.limit:
        return past_limit(error.limit, str(error))
    return overloaded("max_queue", str(error)) if isinstance(error, gm.BusyError) else error


def valid_unicode(text: str) -> str:
    """A message may quote a client or a file, whose text can hold half of a character. No encoding takes that."""
    return text.encode(errors="replace").decode()
