"""Every setting of a server. Each field is also a flag of `graphmill serve` and a GRAPHMILL_* variable."""

import ipaddress
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, ValidationInfo, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

import graphmill_engine as gm
from graphmill_engine.hosting import Precision


def _split(value: Any) -> Any:
    items = [value] if isinstance(value, str) else value
    return [part.strip() for item in items for part in str(item).split(",") if part.strip()]


def _split_variable(value: Any) -> Any:
    return _split(value) if isinstance(value, str) else value


Words = Annotated[list[str], NoDecode, BeforeValidator(_split)]
Paths = Annotated[list[Path], NoDecode, BeforeValidator(_split_variable)]
Size = Annotated[ByteSize, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_SETTING_OF_LIMIT = {
    "nodes": "max_nodes",
    "nesting": "max_nesting",
    "rank": "max_rank",
    "compile_seconds": "max_compile_seconds",
    "memory": "max_request_memory",
}


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GRAPHMILL_", env_ignore_empty=True, frozen=True)

    files: Paths = Field([], description="Model files and folders, each under NAME or its own name, and repositories.")
    wait_seconds: int = Field(0, ge=0, description="Time that the paths to be served get to appear.")
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 picks a free one.")
    grpc_port: int | None = Field(None, ge=0, le=65535, description="Also serve gRPC, on this port; 0 picks one.")
    store: Path | str = Field(Path("graphmill-store"), description="For uploads: a folder, or s3://BUCKET/PREFIX.")
    store_cache: Path | None = Field(None, description="The folder for copies of the files of a store in S3.")
    workers: Count = Field(1, description="Server processes. Each has its own copy of the models.")

    device: Words = Field(["auto"], description="cpu, numpy, cuda:N, or auto: every GPU, or else the CPU. Repeats.")
    threads: Count | None = Field(None, description="Cores for each process. By default they share all the cores.")
    device_memory: Size | None = Field(None, description="Memory for resident models on each device.")

    force_deterministic_algorithms: bool = Field(False, description="The same request always gives the same bits.")
    force_constant_random_seed: bool = Field(False, description="Every parameter initialiser uses seed 1.")
    share_node_value_matrices: bool = Field(True, description="Reuse a value's buffer once nothing needs it.")
    optimize_gradient_accumulation: bool = Field(True, description="Leave out additions of zero in gradients.")
    training: bool = Field(False, description="Dropout draws, and BatchNormalization uses the batch's statistics.")
    allow_tf32: bool = Field(False, description="Let a GPU multiply float32 values in TF32.")
    precision: Precision = Field("float32", description="bfloat16 lets a device round the operands of products.")

    max_body_size: Size = Field(ByteSize(256 << 20), description="A request's body, also after inflating.")
    max_upload_size: Size = Field(ByteSize(4 << 30), description="An uploaded model, also after unpacking.")
    max_buffered_size: Size = Field(ByteSize(2 << 30), description="The bodies of all the requests in progress.")
    max_request_memory: Size = Field(ByteSize(gm.Limits.memory), description="The values of one evaluation.")
    max_nodes: Count = Field(gm.Limits.nodes, description="Nodes in a graph.")
    max_nesting: Count = Field(gm.Limits.nesting, le=200, description="The depth of JSON, blocks and subgraphs.")
    max_rank: Count = Field(gm.Limits.rank, le=64, description="Axes of a tensor.")
    max_compile_seconds: Seconds = Field(gm.Limits.compile_seconds, description="Time to compile a graph.")
    max_queue: Count = Field(256, description="Requests that may wait for each device.")
    max_batch: Count = Field(64, description="Requests merged into one run; 1 turns batching off.")
    max_sequences: Count = Field(10_000, description="Open streams (sequence_id) in each process.")
    sequence_idle_seconds: Seconds = Field(60.0, description="A stream that is idle for this long is forgotten.")
    timeout: Seconds = Field(300.0, description="Seconds for an evaluation. A request may ask for fewer.")
    drain_seconds: int = Field(30, ge=0, description="Time that requests in progress get after SIGTERM.")

    keys: Path | None = Field(None, description="A file of API keys: 'admin KEY' or 'evaluate KEY' on each line.")
    allow_anonymous: bool = Field(False, description="Listen beyond loopback although there are no keys.")
    inline_graphs: bool = Field(True, description="Accept graphs at /v1/evaluate.")
    allowed_origins: Words = Field([], description="An origin whose web pages may call the server. Repeats.")
    allowed_hosts: Words = Field([], description="A further host name for a server without keys. Repeats.")
    tls_certificate: Path | None = Field(None, description="Serve HTTPS with this PEM certificate chain.")
    tls_key: Path | None = Field(None, description="The certificate's private key, if it is in a file of its own.")
    tls_client_ca: Path | None = Field(None, description="Require client certificates signed by this authority.")

    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="info logs every request.")
    traces: bool = Field(False, description="Send OpenTelemetry traces, as the OTEL_* variables direct.")

    @field_validator("port", "grpc_port", mode="before")
    @classmethod
    def _ignore_service_link(cls, value: Any, field: ValidationInfo) -> Any:
        # Kubernetes sets GRAPHMILL_PORT=tcp://... in every pod, once there is a Service called graphmill.
        return cls.model_fields[str(field.field_name)].default if str(value).startswith("tcp://") else value

    @field_validator("store")
    @classmethod
    def _folder_unless_url(cls, value: Path | str) -> Path | str:
        if isinstance(value, Path) or not re.match(r"\w+://", value):
            return Path(value)
        if not re.fullmatch(r"s3://[\w.-]+(/.*)?", value):
            raise ValueError("should be a folder or s3://BUCKET/PREFIX")
        return value.rstrip("/")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not (self.loopback or self.keys or self.allow_anonymous):
            raise ValueError(
                f"Listening on {self.host!r} would let anyone on the network upload and run models. "
                f"Give {spelled('keys')}, or else {spelled('allow_anonymous')}."
            )
        if (self.tls_key or self.tls_client_ca) and not self.tls_certificate:
            raise ValueError(f"TLS needs {spelled('tls_certificate')}.")
        return self

    @cached_property
    def loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @cached_property
    def limits(self) -> gm.Limits:
        values = self.model_dump()
        return gm.Limits(**{limit: values[setting] for limit, setting in _SETTING_OF_LIMIT.items()})

    @cached_property
    def options(self) -> gm.Options:
        """What a request gets unless it asks for something else."""
        return gm.Options(**self.model_dump(include=set(gm.Options.__dataclass_fields__)))


def spelled(setting: str) -> str:
    """A setting, or one of the engine's limits, as an operator types it."""
    name = _SETTING_OF_LIMIT.get(setting, setting)
    return f"--{name.replace('_', '-')} (GRAPHMILL_{name.upper()})"
