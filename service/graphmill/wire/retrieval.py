"""Embeddings in OpenAI's form and reranking in Cohere's, to and from a request to a model's graph."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, SkipValidation

import graphmill_engine as gm
from graphmill.wire import json_text, schemas
from graphmill.wire.tensors import Array
from graphmill_engine.hosting import shown, string_array

_COUNT = "token_count"


class _Document(BaseModel):
    """A key that is not known is ignored, since these are other people's clients, and they gain keys."""

    model_config = ConfigDict(strict=True)


class _Asked(_Document):
    model: str | None = Field(None, description="A stored model. It may be left out if the server has only one.")


class EmbeddingRequest(_Asked):
    input: SkipValidation[str | list[Any]] = Field(description="A text, a list of token ids, or a list of either.")
    encoding_format: Literal["float", "base64"] | None = Field(None, description="base64 is of little-endian float32.")
    dimensions: int | None = Field(None, ge=1, description="Keep so many numbers, and scale them to length 1 again.")


class Embedding(_Document):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class TokenUsage(_Document):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(_Document):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: TokenUsage


class RerankRequest(_Asked):
    query: str
    documents: Annotated[list[Any], Field(description="Each is a text, or an object with the key `text`.")]
    top_n: int | None = Field(None, ge=1, description="By default all of them.")
    return_documents: bool | None = None
    rank_fields: list[str] | None = Field(None, description="The keys of an object to use in place of `text`.")
    max_tokens_per_doc: int | None = Field(None, description="Ignored, with a warning: the model's length decides.")
    max_chunks_per_doc: int | None = Field(None, description="Ignored, with a warning: a long document is cut.")


class RankedDocument(_Document):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None


class Ranking(_Document):
    id: str
    results: list[RankedDocument] = Field(description="Best first.")
    meta: dict[str, Any]


def parse(schema: type[schemas.Document], body: bytes, limits: gm.Limits) -> schemas.Document:
    return schemas.checked(schema, json_text.loads(body, limits.nesting, limits.memory))


def embedding_request(asked: EmbeddingRequest, graph: gm.Graph) -> gm.Request:
    if (embedding := _variable(graph, "embedding")) is None or _variable(graph, "text") is None:
        raise gm.InputError("The model makes no embeddings: it needs the input 'text' and the output 'embedding'.")
    if embedding.shape is None or len(embedding.shape) != 1 or embedding.dynamic_axes != ("batch",):
        raise gm.InputError(f"The model's 'embedding' should be one vector for each text, but is {embedding}.")
    if asked.dimensions and asked.dimensions > (size := embedding.shape[0] or asked.dimensions):
        raise gm.InputError(f"Expected at most the model's {size} for 'dimensions', but got {asked.dimensions}.")
    entries: Any = asked.input
    if not isinstance(entries, list) or (entries and type(entries[0]) is int):
        entries = [entries]
    if entries and all(isinstance(entry, str) for entry in entries):
        return gm.Request({"text": string_array(entries)}, _with_count("embedding", graph))
    if entries and all(isinstance(entry, list) and entry for entry in entries):
        return gm.Request({"token_ids": _tokens(entries, graph)}, ["embedding"])
    expected = "a text, a list of token ids, or a list of either, and no list may be empty"
    raise gm.InputError(f"The 'input' should be {expected}. It is {shown(asked.input, from_json=True)}.")


def _tokens(lists: list[list[Any]], graph: gm.Graph) -> gm.Sequences:
    """They are used as they are, so the special ones must be among them."""
    if (variable := _variable(graph, "token_ids")) is None:
        raise gm.InputError("The model takes only texts: it has no node 'token_ids'.")
    ids, lengths = [token for tokens in lists for token in tokens], np.array(list(map(len, lists)), np.int64)
    if wrong := [token for token in ids if type(token) is not int or not 0 <= token < 1 << 32]:
        raise gm.InputError(f"A token's id should be an integer from 0, but is {shown(wrong[0], from_json=True)}.")
    if (most := variable.owner and variable.owner.attributes.get("maxLength")) and lengths.max() > most:
        raise gm.InputError(f"The model takes at most {most} tokens, but input {lengths.argmax()} has {lengths.max()}.")
    return gm.Sequences(np.array(ids, np.int64), lengths)


def encode_embeddings(asked: EmbeddingRequest, request: gm.Request, result: gm.Result, model: str) -> bytes:
    vectors = _finite(result.outputs["embedding"])
    if asked.dimensions and asked.dimensions < vectors.shape[1]:
        vectors = vectors[:, : asked.dimensions]
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    rows: Any = np.ascontiguousarray(vectors, "<f4")
    if asked.encoding_format == "base64":
        rows = [base64.b64encode(row).decode() for row in rows]
    given = request.inputs.get("token_ids")
    count = len(given.data) if given else int(np.sum(result.outputs.get(_COUNT, 0)))
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
    usage = {"prompt_tokens": count, "total_tokens": count}
    return json_text.dumps({"object": "list", "model": model, "data": data, "usage": usage})


def rerank_request(asked: RerankRequest, graph: gm.Graph) -> gm.Request:
    probabilities = _variable(graph, "probabilities")
    if _variable(graph, "text_pair") is None or probabilities is None or probabilities.shape not in ((1,), (2,)):
        raise gm.InputError(
            "The model is no reranker: it needs the inputs 'text' and 'text_pair', and the 'probabilities' of "
            "one class or two."
        )
    if not asked.documents:
        raise gm.InputError("The request's 'documents' should not be empty.")
    texts = [_text_of(document, asked.rank_fields or ["text"]) for document in asked.documents]
    inputs = {"text": string_array([asked.query] * len(texts)), "text_pair": string_array(texts)}
    return gm.Request(inputs, _with_count("probabilities", graph))


def _text_of(document: Any, fields: list[str]) -> str:
    if isinstance(document, str):
        return document
    if not isinstance(document, dict) or not all(isinstance(document.get(field), str) for field in fields):
        got = shown(document, from_json=True)
        raise gm.InputError(f"A document should be a text, or an object with text under {shown(fields)}: got {got}.")
    return "\n".join(document[field] for field in fields)


def encode_ranking(asked: RerankRequest, result: gm.Result, request_id: str, version: str) -> bytes:
    """Of two classes, the second means relevant."""
    scores = _finite(result.outputs["probabilities"])[:, -1]
    results: list[dict[str, Any]] = []
    for index in np.argsort(-scores, kind="stable")[: asked.top_n].tolist():
        results.append({"index": index, "relevance_score": float(scores[index])})
        if asked.return_documents:
            document = asked.documents[index]
            results[-1]["document"] = {"text": document} if isinstance(document, str) else document
    ignored = [key for key in ("max_tokens_per_doc", "max_chunks_per_doc") if getattr(asked, key) is not None]
    warnings = [f"{key} is ignored: the query and a document are cut to the model's length." for key in ignored]
    for flags in result.truncated.values():
        if flags.any():
            warnings.append(f"The documents {np.flatnonzero(flags).tolist()} were cut to the model's length.")
    tokens = {"input_tokens": int(np.sum(result.outputs.get(_COUNT, 0)))}
    meta = {"api_version": {"version": version}, "tokens": tokens, "warnings": warnings}
    return json_text.dumps({"id": request_id, "results": results, "meta": meta})


def _variable(graph: gm.Graph, name: str) -> gm.Variable | None:
    try:
        return graph.find(name)
    except gm.InputError:
        return None


def _with_count(output: str, graph: gm.Graph) -> list[str]:
    return [output, _COUNT] if _variable(graph, _COUNT) else [output]


def _finite(values: Array) -> Array:
    """These forms have no way to write any other number."""
    if not np.isfinite(values).all():
        raise gm.ModelError("The model's answer has numbers that are not finite.")
    return values
