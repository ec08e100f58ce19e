import pytest

from servers import EXAMPLES, start_server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A server with the default settings, and the example models "affine" and "running_sum"."""
    files = [EXAMPLES / "affine.json", EXAMPLES / "running_sum.json"]
    with start_server(tmp_path_factory.mktemp("server"), files=files) as running:
        yield running


@pytest.fixture
def client(server):
    return server.client
