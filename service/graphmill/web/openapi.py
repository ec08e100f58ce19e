"""The OpenAPI document: what FastAPI knows, with the routes that evaluate, the errors and the keys.

An operation has one request type, since SDK generators mishandle a choice. The binary forms are described in words.
"""

from importlib.metadata import version as installed_version
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

import graphmill_engine as gm
from graphmill.store import NAME_PATTERN
from graphmill.web.access import required_scope
from graphmill.web.evaluating import RETRIEVAL_ROUTES
from graphmill.wire import inference_schemas as v2
from graphmill.wire import retrieval, schemas

_FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
FILE_BODY = {"requestBody": {"required": True, "content": _FILE}}
_GRAPH_EXAMPLE = {
    "version": 1,
    "inputs": [{"name": "x", "shape": [3]}],
    "parameters": [{"name": "W", "value": [[1, 0], [0, 1], [1, 1]]}],
    "nodes": [{"name": "z", "op": "Times", "inputs": ["x", "W"]}],
    "outputs": ["z"],
}
_REQUEST_EXAMPLE = {
    "inputs": {"x": [[1, 2, 3], [4, 5, 6]]},
    "outputs": ["z"],
    "reductions": [{"name": "best", "of": "z", "op": "Argmax", "axis": -1}],
}
_EXAMPLES = {
    "EvaluationRequest": _REQUEST_EXAMPLE,
    "GraphEvaluationRequest": {"graph": _GRAPH_EXAMPLE, **_REQUEST_EXAMPLE},
    "EmbeddingRequest": {"model": "minilm", "input": ["Hello, world."]},
    "RerankRequest": {"model": "reranker", "query": "cats", "documents": ["A dog barks.", "A cat purrs."]},
    "InferenceRequest": {"inputs": [{"name": "x", "shape": [1, 3], "datatype": "FP32", "data": [1, 2, 3]}]},
}
_BINARY = """

The same request may be `multipart/form-data`, every part optional: `request` (this JSON), {graph}and `.npy` files \
called `inputs/<name>` and, for sequences, `lengths/<name>`. An input of strings also takes one \
part `inputs/<name>` for each text or file. `Accept: application/x-npz` gets an `.npz` reply."""
_INFERENCE_BINARY = """

Binary tensors follow the JSON, whose length is then in `Inference-Header-Content-Length`. Sequences travel \
concatenated, beside an integer tensor `<name>.lengths`."""

_ERRORS = {
    400: "The request is malformed.",
    401: "The API key is missing or unknown.",
    403: "The key, the origin or the host name is not allowed to do this.",
    404: "There is no such model or version.",
    408: "The deadline passed.",
    409: "The model is unloaded.",
    413: "The request passes one of the server's limits.",
    415: "The body's type or encoding is not supported.",
    422: "The graph, an input, an option or a query parameter is wrong.",
    429: "The server is busy. Try again after Retry-After seconds.",
    503: "A device or the store is unavailable. Try again after Retry-After seconds.",
    507: "The store is full.",
}
# The schemas of the bodies that FastAPI does not see.
_V1_BODIES = (schemas.GraphEvaluationRequest, schemas.EvaluationRequest, schemas.Evaluation, schemas.Problem)
_V1_MANAGING_BODIES = (schemas.DefaultChoice,)
_V2_BODIES = (v2.InferenceRequest, v2.InferenceResponse, v2.InferenceError, v2.IndexRequest, v2.LoadRequest)
_RETRIEVAL_BODIES = (retrieval.EmbeddingRequest, retrieval.EmbeddingList, retrieval.RerankRequest, retrieval.Ranking)


class DocumentedApi(FastAPI):
    def openapi(self) -> dict[str, Any]:
        self.openapi_schema = self.openapi_schema or _document(self)
        return self.openapi_schema


def optional_body(schema: type) -> dict[str, Any]:
    """For a route that reads its body by hand, since clients send it empty, or without a Content-Type."""
    content = {"application/json": {"schema": _reference(schema.__name__)}}
    return {"requestBody": {"required": False, "content": content}}


def required_body(schema: type) -> dict[str, Any]:
    """The same, where the body cannot be empty."""
    return {"requestBody": optional_body(schema)["requestBody"] | {"required": True}}


def _document(api: FastAPI) -> dict[str, Any]:
    result = get_openapi(
        title="graphmill",
        version=installed_version("graphmill"),
        description="Evaluate CNTK, ONNX and JSON tensor graphs.",
        license_info={"name": "MIT", "identifier": "MIT"},
        routes=api.routes,
        tags=[
            {"name": "evaluation", "description": "Values, reductions and gradients."},
            {"name": "models", "description": "The model store."},
            {"name": "server", "description": "Devices, ops and metrics."},
            {"name": "inference", "description": "The Open Inference Protocol."},
        ],
    )
    result["paths"] = {path: {"post": operation} for path, operation in _evaluating().items()} | result["paths"]
    for path, operations in result["paths"].items():
        for method, operation in operations.items():
            _complete(operation, method.upper(), path)

    components = result["components"]["schemas"]
    bodies = (*_V1_BODIES, *_V1_MANAGING_BODIES, *_V2_BODIES, *_RETRIEVAL_BODIES)
    models = [(schema, "validation") for schema in bodies]
    components |= models_json_schema(models, ref_template="#/components/schemas/{model}")[1]["$defs"]  # type: ignore[arg-type]
    components["Graph"] = _graph_schema()
    components["GraphEvaluationRequest"]["properties"]["graph"] = _reference("Graph")
    components["GraphEvaluationRequest"]["required"] = ["graph"]
    for unused in ("HTTPValidationError", "ValidationError"):
        components.pop(unused, None)
    key = {"type": "http", "scheme": "bearer", "description": "Needed if the server was given --keys."}
    tidied = {name: _tidied(components[name]) for name in sorted(components)}
    result["components"] = {"schemas": tidied, "securitySchemes": {"apiKey": key}}
    return result


def _graph_schema() -> dict[str, Any]:
    """Each op's operands and attributes go under an extension: as conditions, they defeat tools that make test data."""
    schema = gm.graph_schema()
    node = schema["properties"]["nodes"]["items"]
    rules = node.pop("dependentSchemas")["op"]["allOf"]
    node["x-ops"] = {rule["if"]["properties"]["op"]["const"]: rule["then"] for rule in rules}
    return schema


def _evaluating() -> dict[str, dict[str, Any]]:
    name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string", "pattern": NAME_PATTERN}}
    in_query = {"name": "version", "in": "query", "required": False, "schema": {"type": "integer", "minimum": 1}}
    in_path = {"name": "version", "in": "path", "required": True, "schema": {"type": "string"}}

    def operation(
        id: str, text: str, parameters: list[Any], request: str = "InferenceRequest", answer: str = "Evaluation"
    ) -> dict[str, Any]:
        protocol = request == "InferenceRequest"
        body = {"application/json": {"schema": _reference(request), "example": _EXAMPLES[request]}}
        reply = {"application/json": {"schema": _reference("InferenceResponse" if protocol else answer)}}
        if protocol:
            reply["application/octet-stream"] = {}
        return {
            "tags": ["inference" if protocol else "evaluation"],
            "description": text,
            "operationId": id,
            "parameters": parameters,
            "requestBody": {"required": True, "content": body},
            "responses": {"200": {"description": "The results.", "content": reply}},
        }

    inline = "Evaluate the graph that is in the request." + _BINARY.format(graph="`graph` (any model file), ")
    stored = "Evaluate a stored model: its default version, or another." + _BINARY.format(graph="")
    default, one = "Evaluate the default version." + _INFERENCE_BINARY, "Evaluate one version." + _INFERENCE_BINARY
    return {
        "/v1/evaluate": operation("evaluate_graph", inline, [], "GraphEvaluationRequest"),
        "/v1/models/{name}/evaluate": operation("evaluate_model", stored, [name, in_query], "EvaluationRequest"),
        "/v2/models/{name}/infer": operation("infer", default, [name]),
        "/v2/models/{name}/versions/{version}/infer": operation("infer_version", one, [name, in_path]),
        "/v1/embeddings": operation("embed", "Embed texts, in OpenAI's form.", [], "EmbeddingRequest", "EmbeddingList"),
        "/v1/rerank": operation("rerank", "Rank documents, in Cohere's form.", [], "RerankRequest", "Ranking"),
        "/v2/rerank": operation("rerank_v2", "The same, for Cohere's newer clients.", [], "RerankRequest", "Ranking"),
    }


def _complete(operation: dict[str, Any], method: str, path: str) -> None:
    """Add the errors and the key that go with an operation's method and path."""
    retrieves = path in RETRIEVAL_ROUTES
    protocol, scope = path.startswith("/v2") and not retrieves, required_scope(method, path)
    statuses = {403, 503}
    if scope:
        statuses.add(401)
        operation["security"] = [{"apiKey": []}, {}]
    if scope == "admin":
        operation["description"] += "\n\nNeeds an admin key."
        statuses.add(507)
    if path.startswith("/v1"):
        statuses.add(422)  # For an unknown query parameter.
    if "{" in path or retrieves:
        statuses |= {404, 409, 422}
    if "requestBody" in operation:
        statuses |= {400, 408, 413, 415, 422, 429}
    if protocol and statuses & {409, 422}:
        statuses = statuses - {409, 422} | {400}
    if retrieves:
        statuses.remove(422)
    media, schema = ("application/json", "InferenceError") if protocol else ("application/problem+json", "Problem")
    responses = {status: reply for status, reply in operation["responses"].items() if status.startswith("2")}
    for status in sorted(statuses):
        responses[str(status)] = {"description": _ERRORS[status], "content": {media: {"schema": _reference(schema)}}}
        if status in (429, 503):
            responses[str(status)]["headers"] = {"Retry-After": {"schema": {"type": "integer"}}}
    operation["responses"] = responses
    operation["summary"] = operation["operationId"].replace("_", " ").capitalize()
    for parameter in operation.get("parameters", ()):
        # A parameter is left out rather than null.
        parameter["schema"] = _tidied(parameter["schema"].get("anyOf", [parameter["schema"]])[0])


def _tidied(schema: Any) -> Any:
    """Drop the titles that pydantic gives to fields: generators would name types after them, and they collide."""
    if isinstance(schema, list):
        return [_tidied(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key != "title" or not isinstance(value, str)}
    return {key: _tidied(value) for key, value in kept.items() if key != "default" or value is not None}


def _reference(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}
