"""Triton's gRPC client, and its generated stubs for the messages that it never sends itself."""

import os
import queue
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112


def tensor(name, array, dtype=np.float32):
    array = np.asarray(array, dtype)
    return triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


def steps(count):
    """For `graphs.slow`."""
    return [tensor("x", np.ones((count, 1))), tensor("x.lengths", [count], np.int64)]


def connect(server, **options):
    return triton.InferenceServerClient(server.grpc_address, **options)


@contextmanager
def stub(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


@contextmanager
def refused(code, match=None):
    """For either kind of client."""
    with pytest.raises((InferenceServerException, grpc.RpcError), match=match) as caught:
        yield
    error = caught.value
    assert str(error.code() if isinstance(error, grpc.RpcError) else error.status()) == f"StatusCode.{code}", error


@contextmanager
def streaming(peer, **options):
    """Opens the client's stream, and gives a function that waits for its next result or error."""
    replies = queue.Queue()
    peer.start_stream(lambda result, error: replies.put(error or result), **options)
    try:
        yield lambda: replies.get(timeout=60)
    finally:
        peer.stop_stream(cancel_requests=True)


def check_health(server, service=b"", method="Check"):
    """The bytes that come back: field 1 is the status. A request's field 1 is the service."""
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield from channel.unary_stream(f"/grpc.health.v1.Health/{method}")(bytes([10, len(service)]) + service)


SERVING, NOT_SERVING, SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x02", b"\x08\x03"
