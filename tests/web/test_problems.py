"""From errors to statuses."""

import inspect

import pytest

import graphmill_engine as gm
from graphmill import errors
from graphmill.web.problems import refusal_for


@pytest.mark.parametrize("kind", [kind for kind in vars(errors).values() if inspect.isclass(kind)])
def test_no_error_of_the_service_passes_for_a_wrong_input(kind):
    assert refusal_for(kind("Why.")).status not in (422, 500)


@pytest.mark.parametrize(
    ("error", "status", "code", "detail"),
    [
        (gm.UnsupportedError("Why."), 422, "unsupported", "Why."),
        (gm.InputError("\ud800"), 422, "input", "?"),
        (gm.DeviceError("Why."), 503, "device", "Why."),
        (gm.BusyError("Why."), 429, "busy", "--max-queue"),
        (gm.LimitError("Why.", "memory"), 413, "limit", "--max-request-memory"),
        (errors.StoreFullError("Why."), 507, "store", "Why."),
        (MemoryError(), 503, "busy", "out of memory"),
        (KeyError("secret"), 500, "internal-server-error", "a bug"),
    ],
)
def test_an_error_takes_the_status_of_its_nearest_class(error, status, code, detail):
    refusal = refusal_for(error)
    assert (refusal.status, refusal.code) == (status, code) and detail in refusal.detail
    assert ("retry-after" in refusal.headers) == (status in (429, 503))
