"""Under /v1, a query parameter that its route does not take is an error: a mistyped one would have no effect.

The names come from the routes' own functions, so a new route or parameter needs nothing here.
"""

from collections.abc import Collection
from typing import Any, get_args, get_origin
from urllib.parse import parse_qsl

from fastapi import Request, params
from fastapi.dependencies.utils import get_flat_params

import graphmill_engine as gm
from graphmill_engine.hosting import listing, suggestion


async def check_query(request: Request) -> None:
    """A dependency of all of FastAPI's routes."""
    route, query = request.scope["route"], request.scope["query_string"]
    if query and route.path.startswith("/v1"):
        fields = [field for field in get_flat_params(route.dependant) if isinstance(field.field_info, params.Query)]
        lists = [field.alias for field in fields if _is_list(field.field_info.annotation)]
        checked(query, [field.alias for field in fields], repeating=lists)


def _is_list(annotation: Any) -> bool:
    """Whether it is a list, or a choice of types with one."""
    return any(get_origin(choice) is list for choice in (annotation, *get_args(annotation)))


def checked(query: bytes, known: Collection[str], repeating: Collection[str] = ()) -> dict[str, str]:
    """The first value of each parameter."""
    values: dict[str, str] = {}
    for name, value in parse_qsl(query.decode("latin-1"), keep_blank_values=True):
        if name not in known:
            hint = f"{suggestion(name, known)} This route takes {listing(known, 20)}."
            raise gm.InputError(f"There is no query parameter {name[:80]!r}.{hint}")
        if values.setdefault(name, value) != value and name not in repeating:
            given = listing([values[name], value])
            raise gm.InputError(f"The query parameter {name!r} takes one value, but has several: {given}.")
    return values
