"""Experimental ops that the standard has since withdrawn. CNTK and other exporters of its time wrote them."""

from collections.abc import Sequence

from graphmill_engine.core import sizes
from graphmill_engine.core.compositions import as_float
from graphmill_engine.core.elementwise import tanh
from graphmill_engine.core.movement import reshape, slice_axis
from graphmill_engine.core.node import Node, constant
from graphmill_engine.formats.onnx.ops.arithmetic import softplus
from graphmill_engine.formats.onnx.ops.movement import cut
from graphmill_engine.formats.onnx.registry import op


@op("Affine")
def affine(x: Node, *, alpha: float = 1.0, beta: float = 0.0) -> Node:
    return as_float(x) * alpha + beta


@op("ScaledTanh")
def scaled_tanh(x: Node, *, alpha: float = 1.0, beta: float = 1.0) -> Node:
    return tanh(as_float(x) * beta) * alpha


@op("ParametricSoftplus")
def parametric_softplus(x: Node, *, alpha: float = 1.0, beta: float = 1.0) -> Node:
    return softplus(as_float(x) * beta) * alpha


@op("ImageScaler")
def scale_image(x: Node, *, scale: float = 1.0, bias: Sequence[float] = (0.0,)) -> Node:
    sizes.require(x.rank == 4, "Expected images with four axes, but got {}.", x.shape)
    return as_float(x) * scale + reshape(constant(bias, as_float(x).dtype), (len(bias), 1, 1))


@op("Crop")
def crop(x: Node, *, border: Sequence[int] = (), scale: Sequence[int] = ()) -> Node:
    (_, _, height, width), (left, top, right, bottom) = x.shape, border
    rows, columns = scale or (height - top - bottom, width - left - right)
    return slice_axis(slice_axis(x, 2, top, rows), 3, left, columns)


@op("DynamicSlice")
def dynamic_slice(x: Node, starts: Node, ends: Node, axes: Node | None = None) -> Node:
    return cut(x, starts, ends, axes)
