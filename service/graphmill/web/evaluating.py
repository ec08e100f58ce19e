"""The routes that evaluate. They are plain functions that the gateway calls ahead of FastAPI, for speed.

Each takes the exchange, then the parameters in its path, and as keywords with defaults those in its query.
`express` stands in for `evaluate_model` and `infer` where it can, so what is added to these must be added or shut out
there.
"""

import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from typing import Any

import graphmill_engine as gm
from graphmill.dataplane.offloading import compute
from graphmill.dataplane.plane import DataPlane
from graphmill.errors import past_limit
from graphmill.models.compiled import ServedModel
from graphmill.web.exchange import Exchange, Reply
from graphmill.web.problems import refusal_for
from graphmill.wire import evaluation, inference, json_text, retrieval
from graphmill_engine.hosting import without_frames

logger = logging.getLogger("graphmill")

JSON = (b"content-type", b"application/json")
JSON_LENGTH = b"inference-header-content-length"
# Past these sizes, decoding and encoding take milliseconds.
_LARGE_TEXT = 1 << 18
_LARGE_RESULT = 1 << 15
_LARGE_BINARY = 1 << 22
_TEXT_BYTES = 12


async def evaluate_graph(exchange: Exchange) -> Reply:
    exchange.plane.admit_inline(exchange.ticket)
    parsed, large = await _parse(exchange, inline=True)
    async with exchange.plane.inline_graphs.use(parsed.graph, large) as model:
        return await _evaluate(exchange, model, parsed, large)


async def evaluate_model(exchange: Exchange, name: str, *, version: str | None = None) -> Reply:
    if version is not None and not (version.isascii() and version.isdigit()):
        raise gm.InputError(f"The version should be a number from 1 up, but is {version[:40]!r}.")
    model = await exchange.plane.find(exchange.ticket, name, inference.version_number(name, version))
    parsed, large = await _parse(exchange, inline=False)
    return await _evaluate(exchange, model.pooled, parsed, large)


async def infer(exchange: Exchange, name: str, version: str | None = None) -> Reply:
    plane, ticket = exchange.plane, exchange.ticket
    model = await plane.find(ticket, name, inference.version_number(name, version))
    json_length = inference.json_length(exchange.headers.get(JSON_LENGTH))
    # Shifted so that the first binary tensor is aligned, which saves copying it.
    shift = -json_length % 16 if json_length else 0
    body = await exchange.body(bytes(shift))
    large = len(body) > _LARGE_BINARY or (len(body) if json_length is None else json_length) > _LARGE_TEXT
    asked = await compute(large, exchange.layouts.decode, body, shift, json_length, model)
    outcome = await plane.evaluate(
        ticket, model.pooled, asked.request, asked.device, asked.timeout, asked.chunk, asked.priority
    )
    large = text_numbers(plane, asked, outcome) > _LARGE_RESULT
    return await exchange.compressed(await compute(large, inference_reply, asked, outcome, model))


async def embed(exchange: Exchange) -> Reply:
    body, limits = await exchange.body(), exchange.plane.settings.limits
    large = len(body) > _LARGE_TEXT
    asked = await compute(large, retrieval.parse, retrieval.EmbeddingRequest, body, limits)
    model = await _named_model(exchange, asked.model)
    request = await compute(large, retrieval.embedding_request, asked, model.graph)
    result = await _retrieve(exchange, model, request)
    size = result_numbers(exchange.plane, False, result)
    text = await compute(size > _LARGE_RESULT, retrieval.encode_embeddings, asked, request, result, model.name)
    return await _retrieved(exchange, model, result, text)


async def rerank(exchange: Exchange) -> Reply:
    body, limits = await exchange.body(), exchange.plane.settings.limits
    large = len(body) > _LARGE_TEXT
    asked = await compute(large, retrieval.parse, retrieval.RerankRequest, body, limits)
    model = await _named_model(exchange, asked.model)
    result = await _retrieve(exchange, model, await compute(large, retrieval.rerank_request, asked, model.graph))
    version = "2" if exchange.route.startswith("/v2") else "1"
    text = await compute(large, retrieval.encode_ranking, asked, result, exchange.id.decode(), version)
    return await _retrieved(exchange, model, result, text)


Handler = Callable[..., Awaitable[Reply]]
ROUTES: dict[str, Handler] = {
    "/v1/models/{name}/evaluate": evaluate_model,
    "/v2/models/{name}/infer": infer,
    "/v2/models/{name}/versions/{version}/infer": infer,
    "/v1/evaluate": evaluate_graph,
    "/v1/embeddings": embed,
    "/v1/rerank": rerank,
    "/v2/rerank": rerank,
}
RETRIEVAL_ROUTES = frozenset(route for route, handler in ROUTES.items() if handler in (embed, rerank))
"""Those for OpenAI's and Cohere's clients, which expect errors in their own forms."""
_PATTERNS = [(re.compile(re.sub(r"{\w+}", "([^/]+)", route)), route, handler) for route, handler in ROUTES.items()]


@lru_cache(maxsize=256)
def match(path: str) -> tuple[str, Handler, tuple[str, ...]] | None:
    """The route for a path, its function, and that function's arguments after the exchange."""
    for pattern, route, handler in _PATTERNS:
        if found := pattern.fullmatch(path):
            return route, handler, found.groups()
    return None


async def _parse(exchange: Exchange, inline: bool) -> tuple[evaluation.Parsed, bool]:
    body = await exchange.body()
    content_type = exchange.headers.get(b"content-type", b"")
    large = len(body) > _LARGE_TEXT
    return await compute(large, evaluation.parse, body, content_type, exchange.plane.settings.limits, inline), large


async def _evaluate(exchange: Exchange, model: gm.PooledModel, parsed: evaluation.Parsed, large: bool) -> Reply:
    plane, document = exchange.plane, parsed.document
    large = large and bool(document.inputs)
    request = await compute(large, evaluation.decode, parsed, model.graph, plane.settings.options)
    outcome = await plane.evaluate(exchange.ticket, model, request, document.device, document.timeout)
    npz = prefers_npz(exchange.headers)
    large = result_numbers(plane, npz, outcome.result) > _LARGE_RESULT * (8 if npz else 1)
    return await exchange.compressed(await compute(large, evaluation_reply, npz, outcome, exchange.ticket.model))


async def _named_model(exchange: Exchange, name: str | None) -> ServedModel:
    if name is None:
        names = {status.record.name for status in await exchange.plane.models.statuses()}
        if len(names) != 1:
            raise gm.InputError("The request needs the key 'model', unless the server has exactly one.")
        name = names.pop()
    return await exchange.plane.find(exchange.ticket, name, None)


async def _retrieve(exchange: Exchange, model: ServedModel, request: gm.Request) -> gm.Result:
    request.options = exchange.plane.settings.options
    return (await exchange.plane.evaluate(exchange.ticket, model.pooled, request, None, None)).result


async def _retrieved(exchange: Exchange, model: ServedModel, result: gm.Result, text: bytes) -> Reply:
    headers = [JSON, (b"graphmill-model-version", b"%d" % model.version.number)]
    if truncated := evaluation.count_truncated(result):
        headers.append((b"graphmill-truncated", b"%d" % truncated))
    return await exchange.compressed(Reply([text], headers))


def evaluation_reply(npz: bool, outcome: gm.Outcome, model: ServedModel | None) -> Reply:
    headers = [(b"content-type", b"application/x-npz") if npz else JSON, (b"graphmill-device", outcome.device.encode())]
    if model:
        headers.append((b"graphmill-model-version", b"%d" % model.version.number))
    return Reply([(evaluation.encode_npz if npz else evaluation.encode_json)(outcome.result)], headers)


def inference_reply(asked: inference.Inference, outcome: gm.Outcome, model: ServedModel) -> Reply:
    pieces = inference.encode(asked, outcome.result, model)
    if len(pieces) == 1:
        return Reply(pieces, [JSON])
    return Reply(pieces, [(b"content-type", b"application/octet-stream"), (JSON_LENGTH, b"%d" % len(pieces[0]))])


def failure(path: str, request_id: bytes, error: BaseException) -> Reply:
    """The reply for an error: a problem document, or under /v2 the protocol's own form."""
    refusal = refusal_for(error)
    status, detail = refusal.status, refusal.detail
    if status == 500:
        logger.error("A request met a bug.", exc_info=error, extra={"request_id": request_id.decode()})
    without_frames(error)
    headers = [(name.lower().encode(), value.encode()) for name, value in refusal.headers.items()]
    retrieves = path in RETRIEVAL_ROUTES
    if path.startswith("/v2") and not retrieves:
        # Triton answers 400 to whatever is wrong with a request's content, and its clients expect that.
        status = 400 if status in (409, 422) else status
        return Reply([json_text.dumps({"error": detail})], [JSON, *headers], status, detail)
    problem: dict[str, Any] = {"type": "about:blank", "title": refusal.title, "status": status, "detail": detail}
    problem |= {"code": refusal.code, "requestId": request_id.decode()}  # Our own, beside those of RFC 9457.
    if retrieves:  # OpenAI's clients read the key "error", and Cohere's "message". Both services answer 400.
        if status == 422:
            status = 400
            problem |= {"status": status, "title": "Bad Request"}
        kind = "invalid_request_error" if status < 500 else "server_error"
        problem["message"] = detail
        problem["error"] = {"message": detail, "type": kind, "param": None, "code": refusal.code}
    headers.append((b"content-type", b"application/problem+json"))
    return Reply([json_text.dumps(problem)], headers, status, detail)


def result_numbers(plane: DataPlane, npz: bool, result: gm.Result) -> int:
    """The numbers in a reply under /v1. Too many for JSON are refused."""
    numbers = evaluation.size(result)
    if not npz and numbers * _TEXT_BYTES > (most := plane.settings.max_request_memory):
        detail = f"{numbers:,} numbers as JSON would take more than the limit of {most:,} bytes. Ask for binary."
        raise past_limit("max_request_memory", detail)
    return numbers


def text_numbers(plane: DataPlane, asked: inference.Inference, outcome: gm.Outcome) -> int:
    """The numbers that a reply under /v2 may write as text. Too many are refused."""
    if all(item.binary and not item.classes for item in asked.wanted) if asked.wanted else asked.binary:
        return 0
    return result_numbers(plane, False, outcome.result)


def prefers_npz(headers: Mapping[bytes, bytes]) -> bool:
    """The higher quality wins, and of equals the one that is listed first."""
    accept = headers.get(b"accept", b"").lower()
    if b"x-npz" not in accept:
        return False
    choices = []
    for choice in accept.replace(b" ", b"").split(b","):
        kind = choice.partition(b";")[0]
        quality = re.search(rb";q=([01](?:\.\d*)?)", choice)
        if kind in (b"application/x-npz", b"application/json"):
            choices.append((float(quality[1]) if quality else 1.0, kind))
    best, kind = max(choices, key=lambda choice: choice[0], default=(0.0, b""))
    return best > 0 and kind == b"application/x-npz"
