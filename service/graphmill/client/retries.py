"""When a failed call is tried again, and what is raised when it is not."""

import random
import time
from email.utils import parsedate_to_datetime

import httpx

from graphmill.client import errors

_LONGEST_WAIT = 60.0
_ERRORS = {
    401: errors.AccessError,
    403: errors.AccessError,
    404: errors.NotFoundError,
    408: errors.DeadlineError,
    429: errors.BusyError,
    502: errors.UnreachableError,
    503: errors.BusyError,
    504: errors.DeadlineError,
}


def wait_or_raise(method: str, outcome: httpx.Response | httpx.RequestError, attempt: int, retries: int) -> float:
    """The seconds until the next attempt, after one that failed. Attempts count from 0."""
    # A PUT or DELETE whose reply was lost may have happened. A POST is an evaluation, which changes nothing.
    repeatable = method in ("GET", "POST")
    wait = min(0.25 * 2 ** min(attempt, 8), 8)
    if isinstance(outcome, httpx.Response):
        again = outcome.status_code in (429, 503) or (outcome.status_code == 502 and repeatable)
        wait = max(wait, _retry_after(outcome))
    else:
        broken = isinstance(outcome, httpx.NetworkError | httpx.RemoteProtocolError)
        again = isinstance(outcome, httpx.ConnectError | httpx.ConnectTimeout) or (broken and repeatable)
    if again and attempt < retries and wait <= _LONGEST_WAIT:
        # Spread out, or clients that were refused together would come back together.
        return float(wait * random.uniform(1, 1.25))
    if isinstance(outcome, httpx.Response):
        raise _error(outcome)
    kind = errors.DeadlineError if isinstance(outcome, httpx.ReadTimeout) else errors.UnreachableError
    url = outcome.request.url
    raise kind(f"No reply from {url.netloc.decode()}: {str(outcome) or type(outcome).__name__}") from outcome


def _retry_after(reply: httpx.Response) -> float:
    text = reply.headers.get("retry-after", "0")
    try:
        return float(text) if text.isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
    except ValueError:
        return 0


def _error(reply: httpx.Response) -> errors.ServiceError:
    status = reply.status_code
    kind = _ERRORS.get(status, errors.RequestError if reply.is_client_error else errors.ServiceError)
    try:
        problem = reply.json()
        return kind(problem["detail"], status=status, code=problem["code"], request_id=problem["requestId"])
    except (ValueError, LookupError, TypeError):
        # A proxy's own page.
        return kind(f"The server answered {status} {reply.reason_phrase}: {reply.text[:200]!r}", status=status)
