"""CNTK's ops: each one's declaration and its lowering to the core, by family. Importing this declares them all."""

from graphmill_engine.ops import (
    convolution,
    custom,
    elementwise,
    images,
    layers,
    losses,
    products,
    recurrence,
    reductions,
    rnn_stack,
    sequences,
    shapes,
    stateful,
)

__all__ = [
    "convolution",
    "custom",
    "elementwise",
    "images",
    "layers",
    "losses",
    "products",
    "recurrence",
    "reductions",
    "rnn_stack",
    "sequences",
    "shapes",
    "stateful",
]
