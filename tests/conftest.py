import pytest

from graphmill_engine.runtime import evaluator
from servers import EXAMPLES, start_server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A server with the default settings, gRPC, and the example models "affine" and "running_sum"."""
    files = [EXAMPLES / "affine.json", EXAMPLES / "running_sum.json"]
    with start_server(tmp_path_factory.mktemp("server"), files=files, grpc_port=0) as running:
        yield running


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def precisions_compiled(monkeypatch):
    """The precision of each plan that this process compiles. No answer shows it: a device may keep float32."""
    seen, compilation = [], evaluator.Compilation

    def noting(options, *rest):
        seen.append(options.precision)
        return compilation(options, *rest)

    monkeypatch.setattr(evaluator, "Compilation", noting)
    return seen
