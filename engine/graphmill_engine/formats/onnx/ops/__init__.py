"""Lowerings from ONNX ops to the core, by family. Importing the package registers them all."""

from graphmill_engine.formats.onnx.ops import (
    arithmetic,
    casts,
    control,
    convolution,
    detection,
    indexing,
    layers,
    movement,
    products,
    quantized,
    random,
    recurrent,
    reductions,
    resampling,
    signals,
    withdrawn,
)

__all__ = [
    "arithmetic",
    "casts",
    "control",
    "convolution",
    "detection",
    "indexing",
    "layers",
    "movement",
    "products",
    "quantized",
    "random",
    "recurrent",
    "reductions",
    "resampling",
    "signals",
    "withdrawn",
]
