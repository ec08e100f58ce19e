"""Load CNTK, ONNX and JSON tensor graphs, and evaluate them."""

import importlib
from typing import TYPE_CHECKING, Any

from graphmill_engine.builder import bind, constant, input, normal, op, parameter, placeholder, times, uniform
from graphmill_engine.core.sparse import Sparse
from graphmill_engine.export.saving import save as _save_graph
from graphmill_engine.formats.json.schema import graph_schema
from graphmill_engine.formats.loading import load
from graphmill_engine.graph import hooks as _hooks
from graphmill_engine.graph.graph import Graph
from graphmill_engine.graph.variables import Function, Variable
from graphmill_engine.ops.catalogue import op_catalogue
from graphmill_engine.pool.jobs import Outcome
from graphmill_engine.pool.lanes import DeviceStatus
from graphmill_engine.pool.models import PooledModel
from graphmill_engine.pool.pool import Pool
from graphmill_engine.runtime.program import Program, compile
from graphmill_engine.runtime.request import Gradients, Reduction, Request, Result, Sequences
from graphmill_engine.support.errors import (
    BusyError,
    CancelledError,
    DataError,
    DeviceError,
    GraphmillError,
    InputError,
    LimitError,
    ModelError,
    UnsupportedError,
)
from graphmill_engine.support.limits import Cancellation, Limits
from graphmill_engine.support.options import Options

if TYPE_CHECKING:
    from graphmill_engine import data as data

_hooks.make_op, _hooks.save_graph = op, _save_graph

__all__ = [
    "BusyError",
    "Cancellation",
    "CancelledError",
    "DataError",
    "DeviceError",
    "DeviceStatus",
    "Function",
    "Gradients",
    "Graph",
    "GraphmillError",
    "InputError",
    "LimitError",
    "Limits",
    "ModelError",
    "Options",
    "Outcome",
    "Pool",
    "PooledModel",
    "Program",
    "Reduction",
    "Request",
    "Result",
    "Sequences",
    "Sparse",
    "UnsupportedError",
    "Variable",
    "bind",
    "compile",
    "constant",
    "graph_schema",
    "input",
    "load",
    "normal",
    "op",
    "op_catalogue",
    "parameter",
    "placeholder",
    "times",
    "uniform",
]


def __getattr__(name: str) -> Any:
    """`data` is slow to import, so it loads when it is first used."""
    if name == "data":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
