"""Reading a JSON body by hand, since clients send it empty, or with any Content-Type."""

from fastapi import Request

from graphmill.dataplane.offloading import compute
from graphmill.web.exchange import Exchange
from graphmill.wire import json_text, schemas


async def read_document(request: Request, schema: type[schemas.Document]) -> schemas.Document:
    exchange = Exchange.of(request)
    body, limits = await exchange.body(), exchange.plane.settings.limits
    value = await compute(len(body) > 1 << 18, json_text.loads, body or b"{}", limits.nesting, limits.memory)
    return schemas.checked(schema, value)
