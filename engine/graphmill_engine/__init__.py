"""Load CNTK, ONNX and JSON tensor graphs, and evaluate them."""

from graphmill_engine.errors import GraphmillError
from graphmill_engine.sparse import Sparse

__all__ = ["GraphmillError", "Sparse"]
