"""Convolutions, and the geometry of windows that pooling shares with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import cast
from graphmill_engine.core.movement import move_axis, pad, reshape, transpose
from graphmill_engine.core.node import Node, Shape, Size
from graphmill_engine.core.products import convolution, transposed_convolution
from graphmill_engine.formats.onnx.registry import one_of, op, precision_of, unrounded
from graphmill_engine.formats.onnx.shapes import is_static, larger
from graphmill_engine.support.errors import ModelError, UnsupportedError


@dataclass(frozen=True)
class Geometry:
    """How a window moves over the spatial axes, with every default filled in."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    auto_pad: str

    @classmethod
    def of(
        cls,
        window: Sequence[Size],
        *,
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
        kernel_shape: Sequence[int] = (),
    ) -> "Geometry":
        one_of(("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), auto_pad or "NOTSET", "auto_pad")
        if not is_static(window):
            raise UnsupportedError("A window's shape must be known at load, but it depends on the model's inputs.")
        if kernel_shape and tuple(kernel_shape) != tuple(window):
            raise ModelError(f"The kernel_shape is {list(kernel_shape)}, but the weights have {list(window)}.")
        rank = len(window)
        lists: Any = tuple(window), tuple(strides) or (1,) * rank, tuple(dilations) or (1,) * rank
        for name, values in zip(("window sizes", "strides", "dilations"), lists, strict=True):
            if len(values) != rank or not all(0 < value < 2**31 for value in values):
                raise ModelError(f"Expected {rank} positive {name}, but got {list(values[:32])}.")
        if pads and len(pads) != 2 * rank:
            raise ModelError(f"Expected {2 * rank} pads, but got {len(pads)}.")
        explicit = tuple(pads) if pads and auto_pad != "VALID" else (0,) * 2 * rank
        return cls(lists[0], lists[1], lists[2], explicit, auto_pad)

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.window, self.dilations, strict=True)]

    @property
    def sliding(self) -> dict[str, Any]:
        """The attributes of the core's `windows` and `fold`, with the channels first."""
        axes = range(2, 2 + len(self.window))
        return {"axes": axes, "window": self.window, "strides": self.strides, "dilations": self.dilations}

    def padding(self, spatial: Shape) -> tuple[list[Size], list[Size]]:
        """The amounts before and after each spatial axis."""
        rank = len(self.window)
        if len(spatial) != rank:
            raise ModelError(f"Expected an input with {rank + 2} axes, but it has {len(spatial) + 2}.")
        if not self.auto_pad.startswith("SAME"):
            return list(self.pads[:rank]), list(self.pads[rank:])
        return self.halves(
            [
                larger((sizes.ceiling_divide(size, stride) - 1) * stride + span - size, 0)
                for size, stride, span in zip(spatial, self.strides, self.spans, strict=True)
            ]
        )

    def halves(self, totals: Sequence[Size]) -> tuple[list[Size], list[Size]]:
        small = [total // 2 for total in totals]
        large = [total - total // 2 for total in totals]
        return (small, large) if self.auto_pad == "SAME_UPPER" else (large, small)


def _channels_first(y: Node, bias: Node | None) -> Node:
    return move_axis(y if bias is None else y + reshape(bias, y.shape[-1:]), -1, 1)


def _as_kernels(weights: Node) -> Node:
    return transpose(weights, (*range(2, weights.rank), 1, 0))


@op("Conv")
def convolve(x: Node, weights: Node, bias: Node | None = None, *, group: int, **attributes: Any) -> Node:
    geometry = Geometry.of(weights.shape[2:], **attributes)
    before, after = geometry.padding(x.shape[2:])
    padded = pad(move_axis(unrounded(x), 1, -1), (0, *before, 0), (0, *after, 0))
    steps = {"strides": geometry.strides, "dilations": geometry.dilations}
    y = convolution(padded, _as_kernels(unrounded(weights)), groups=group, **steps, **precision_of(x))
    return cast(_channels_first(y, None if bias is None else unrounded(bias)), x.dtype)


@op("ConvTranspose", widen=True)
def convolve_transposed(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    group: int,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attributes: Any,
) -> Node:
    geometry, spatial = Geometry.of(weights.shape[2:], **attributes), x.shape[2:]
    before, after = geometry.padding(spatial)
    extra = output_padding or (0,) * len(spatial)
    whole = [
        (size - 1) * stride + span for size, stride, span in zip(spatial, geometry.strides, geometry.spans, strict=True)
    ]
    if output_shape or geometry.auto_pad.startswith("SAME"):
        wanted: Sequence[Size] = output_shape[-len(spatial) :] or [
            size * stride for size, stride in zip(spatial, geometry.strides, strict=True)
        ]
        totals = [size + more - target for size, more, target in zip(whole, extra, wanted, strict=True)]
        before = geometry.halves([larger(total, 0) for total in totals])[0]
        after = [total - amount for total, amount in zip(totals, before, strict=True)]
    channels = x.shape[1], weights.shape[0]
    sizes.require(sizes.equal_sizes(*channels), "The input has {} channels, but the weights expect {}.", *channels)
    shape = (x.shape[0], *whole, weights.shape[1] * group)
    y = transposed_convolution(
        move_axis(x, 1, -1),
        _as_kernels(weights),
        shape,
        strides=geometry.strides,
        dilations=geometry.dilations,
        groups=group,
    )
    trailing = [more - amount for more, amount in zip(extra, after, strict=True)]
    return _channels_first(pad(y, (0, *(0 - amount for amount in before), 0), (0, *trailing, 0)), bias)
