"""What the service has released must keep working. Add to these tables; never change or remove an entry."""

import inspect
import re

import pytest

import graphmill
import graphmill_engine as gm
from graphmill.client.calls import Asking
from graphmill.settings import Settings

# The method and path, the operation's id (a function's name in the generated clients), and the query parameters.
ROUTES = """
POST /v1/evaluate evaluate_graph
POST /v1/models/{name}/evaluate evaluate_model version
POST /v2/models/{name}/infer infer
POST /v2/models/{name}/versions/{version}/infer infer_version
GET /v1/models list_models
PUT /v1/models/{name} upload_model
GET /v1/models/{name} describe_model version nodes
DELETE /v1/models/{name} delete_model version
GET /v1/devices list_devices
GET /v1/ops list_ops
GET /metrics get_metrics
POST /v1/models/{name}/evaluate-data evaluate_data version stream output reduce bind labels prediction loss readers
    batchSize maxErrors device timeout
GET /v2 get_server_metadata
GET /v2/health/live check_live
GET /v2/health/ready check_ready
GET /v2/models/stats get_statistics
GET /v2/models/{name} get_model_metadata
GET /v2/models/{name}/versions/{version} get_version_metadata
GET /v2/models/{name}/ready check_model_ready
GET /v2/models/{name}/versions/{version}/ready check_version_ready
GET /v2/models/{name}/config get_model_config
GET /v2/models/{name}/versions/{version}/config get_version_config
GET /v2/models/{name}/stats get_model_statistics
GET /v2/models/{name}/versions/{version}/stats get_version_statistics
POST /v2/repository/index list_repository
POST /v2/repository/models/{name}/load load_model
POST /v2/repository/models/{name}/unload unload_model
"""
# Each schema of the OpenAPI document and its keys, with "!" after those that are required.
SCHEMAS = """
Attribute name! description! type! schema! required! default! inert!
BatchStatistics batch_size! compute_input! compute_infer! compute_output!
DataSummary sequences! samples! bindings! reductions! labels lossName loss errorRate skipped! warnings!
DenseInput dtype shape data! lengths
Device name! description! state! error! workers! running! queued! queueLimit! memoryUsed! memoryBudget! models!
    disabledKernels!
DeviceList devices!
Duration count ns
Evaluation outputs! reductions! gradients! state
EvaluationRequest inputs outputs reductions gradients options state device timeout
FinalState rngOffset recurrent assigned
Gradients of! wrt! weights
Graph version! name inputs parameters constants nodes outputs!
GraphEvaluationRequest inputs outputs reductions gradients options state device timeout graph!
Health live! ready!
IndexEntry name! version! state! reason!
IndexRequest ready
InferenceError error!
InferenceInput name! shape! datatype! parameters data
InferenceOutput name! shape! datatype! parameters data
InferenceRequest id parameters inputs! outputs
InferenceResponse model_name! model_version! id parameters outputs!
InitialState rngOffset recurrent assigned
LoadRequest parameters
ModelConfig name! platform! backend! max_batch_size! input! output!
ModelDescription version! sha256! size! created! name! state! versions! format! inputs! outputs! parameters!
    parameterCount! nodes warnings!
ModelList models!
ModelMetadata name! versions! platform! inputs! outputs!
ModelReadiness name! ready!
ModelStatistics name! version! last_inference! inference_count! execution_count! inference_stats! response_stats!
    batch_stats! memory_usage!
ModelSummary version! sha256! size! created! name! state! versions!
ModelVersion version! sha256! size! created!
Op name! description! operands! attributes! outputs!
OpList ops!
Operand name! optional! repeated!
Options forceDeterministicAlgorithms forceConstantRandomSeed shareNodeValueMatrices optimizeGradientAccumulation
    training allowTf32
    precision
Problem type! title! status! detail! code! requestId!
Reduction name! of! op! axis keepDimensions
RequestedOutput name! parameters
ServerMetadata name! version! extensions!
SparseInput indices! values lengths
Statistics model_stats!
Tensor dtype! shape! data! lengths
TensorConfig name! data_type! dims! format optional
TensorMetadata name! datatype! shape!
Variable key! name! uid! dtype! shape! dynamicAxes! sparse! op
"""
SETTINGS = """
files host port store workers device threads device_memory force_deterministic_algorithms force_constant_random_seed
share_node_value_matrices optimize_gradient_accumulation training allow_tf32 max_body_size max_upload_size
max_buffered_size max_request_memory max_nodes max_nesting max_rank max_compile_seconds max_queue max_batch
max_sequences sequence_idle_seconds timeout drain_seconds keys allow_anonymous inline_graphs allowed_origins
allowed_hosts tls_certificate tls_key tls_client_ca log_level traces
precision
"""
METRICS = """
batch_size compute_seconds device_memory_budget_bytes device_memory_bytes device_queued_requests
device_running_requests device_up failed_seconds last_evaluation_timestamp_seconds open_sequences queue_seconds
request_seconds requests_total run_seconds samples_total
"""
# The positional parameters and then the keywords, with "=" after those that have a default.
EVALUATION = "outputs= reductions= gradients= options= state= device= timeout="
CLIENT = {
    "__init__": ("url=", "key= timeout= retries= tls="),
    "upload": ("name model", ""),
    "evaluate": ("name inputs=", f"version= {EVALUATION}"),
    "evaluate_graph": ("graph inputs=", EVALUATION),
    "describe": ("name", "version= nodes="),
    "delete": ("name", "version="),
    "models": ("", ""),
    "devices": ("", ""),
    "close": ("", ""),
}
ERRORS = "AccessError BusyError DeadlineError NotFoundError RequestError ServiceError UnreachableError"


def rows(table):
    """An indented line continues the one before it."""
    return [line.split() for line in table.replace("\n ", " ").strip().splitlines()]


@pytest.fixture(scope="module")
def document(server):
    return server.client.get("/openapi.json").json()


def test_routes(document):
    for method, path, name, *query in rows(ROUTES):
        operation = document["paths"][path][method.lower()]
        optional = {
            each["name"]: not each["required"] for each in operation.get("parameters", ()) if each["in"] == "query"
        }
        assert operation["operationId"] == name
        assert optional.keys() >= set(query) and all(optional.values()), name


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_pages(client, path):
    assert client.get(path).headers["content-type"].startswith("text/html")


def test_json_keys(document):
    schemas = document["components"]["schemas"]
    sent = set()
    pending = [operation.get("requestBody") for path in document["paths"].values() for operation in path.values()]
    while pending:
        found = set(re.findall(r"#/components/schemas/(\w+)", str(pending.pop()))) - sent
        sent |= found
        pending += [schemas[name] for name in found]
    assert {"EvaluationRequest", "Reduction"} <= sent
    for name, *keys in rows(SCHEMAS):
        assert schemas[name]["properties"].keys() >= {key.rstrip("!") for key in keys}, name
        required, released = set(schemas[name].get("required", ())), {key[:-1] for key in keys if key.endswith("!")}
        # A request may come to need less, and a reply to promise more.
        assert required <= released if name in sent else required >= released, name


def test_settings(monkeypatch):
    assert Settings.model_fields.keys() >= set(SETTINGS.split())
    assert not any(field.is_required() for field in Settings.model_fields.values())
    monkeypatch.setenv("GRAPHMILL_MAX_NODES", "7")
    assert Settings().max_nodes == 7


def test_metrics(client):
    assert set(re.findall(r"# TYPE graphmill_(\w+)", client.get("/metrics").text)) >= set(METRICS.split())


@pytest.mark.parametrize("kind", ["Client", "AsyncClient"])
def test_client_signatures(kind):
    assert kind in graphmill.__all__
    for method, (positional, keywords) in CLIENT.items():
        in_order, by_name = [], set()
        for each in list(inspect.signature(getattr(getattr(graphmill, kind), method)).parameters.values())[1:]:
            if each.kind is each.VAR_KEYWORD:
                by_name |= {f"{key}=" for key in Asking.__optional_keys__}
                continue
            by_name.add(word := each.name + "=" * (each.default is not each.empty))
            in_order += [word] * (each.kind is each.POSITIONAL_OR_KEYWORD)
        released = {*positional.split(), *keywords.split()}
        assert in_order[: len(positional.split())] == positional.split(), method
        assert by_name >= released and all(word.endswith("=") for word in by_name - released), method


@pytest.mark.parametrize("name", ERRORS.split())
def test_client_errors(name):
    error = getattr(graphmill, name)("Why.", status=400, code="input", request_id="7")
    assert name in graphmill.__all__
    assert isinstance(error, graphmill.ServiceError) and isinstance(error, gm.GraphmillError)
    assert (str(error), error.status, error.code, error.request_id) == ("Why.", 400, "input", "7")
