"""ONNX Runtime's activations, and its products and convolutions with an activation or another order of axes."""

from collections.abc import Callable, Sequence

from graphmill_engine.core.elementwise import cast, sigmoid
from graphmill_engine.core.movement import move_axis, split, swap_last_axes
from graphmill_engine.core.node import Node
from graphmill_engine.formats.onnx.broadcasting import fitted
from graphmill_engine.formats.onnx.ops import arithmetic, withdrawn
from graphmill_engine.formats.onnx.ops.convolution import convolve
from graphmill_engine.formats.onnx.ops.products import general_product, summed_product
from graphmill_engine.formats.onnx.ops.recurrent import ACTIVATIONS
from graphmill_engine.formats.onnx.registry import MICROSOFT, FloatTensor, choose, op, unrounded
from graphmill_engine.formats.onnx.shapes import shaped
from graphmill_engine.support.errors import ModelError

_ACTIVATIONS: dict[str, tuple[Callable[..., Node], tuple[str, ...]]] = ACTIVATIONS | {
    "": (lambda x: x, ()),
    "clip": (arithmetic.clip, ("min", "max")),
    "hardswish": (arithmetic.hard_swish, ()),
    "parametricsoftplus": (withdrawn.parametric_softplus, ("alpha", "beta")),
    "selu": (arithmetic.scaled_exponential_linear, ("alpha", "gamma")),
}


def _activated(x: Node, name: str, parameters: dict[str, float | None]) -> Node:
    function, names = choose(_ACTIVATIONS, name.lower(), "activation")
    given = {key: value for key, value in parameters.items() if value is not None}
    if given.keys() != set(names):
        raise ModelError(f"Expected the parameters {list(names)} for the activation {name!r}, but got {list(given)}.")
    return function(x, **given)


def _biased(x: Node, bias: Node | None) -> Node:
    return x if bias is None else x + shaped(unrounded(bias), "bias", x.shape[-1])


@op("Gelu", domain=MICROSOFT)
def gelu(x: FloatTensor) -> Node:
    return arithmetic.gelu(x, approximate="none")


@op("BiasGelu", domain=MICROSOFT, widen=True)
def biased_gelu(x: FloatTensor, bias: FloatTensor) -> Node:
    return gelu(_biased(x, bias))


@op("FastGelu", domain=MICROSOFT, widen=True)
def fast_gelu(x: FloatTensor, bias: FloatTensor | None = None) -> Node:
    return arithmetic.gelu(_biased(x, bias), approximate="tanh")


@op("QuickGelu", domain=MICROSOFT, widen=True)
def quick_gelu(x: FloatTensor, *, alpha: float = 1.702) -> Node:
    return x * sigmoid(x if alpha == 1 else x * alpha)


@op("BiasSplitGelu", domain=MICROSOFT, widen=True)
def gated_gelu(x: FloatTensor, bias: FloatTensor) -> Node:
    half = x.shape[-1] // 2
    values, gates = split(shaped(_biased(x, bias), "X", *x.shape[:-1], 2 * half), x.rank - 1, [half, half])
    return values * gelu(gates)


@op("BiasAdd", domain=MICROSOFT, widen=True)
def add_bias_and_skip(x: FloatTensor, bias: FloatTensor, skip: FloatTensor) -> Node:
    return _biased(x, bias) + shaped(skip, "skip", *x.shape)


@op("GemmFastGelu", domain=MICROSOFT)
def product_with_fast_gelu(x: FloatTensor, weights: FloatTensor, bias: FloatTensor | None = None) -> Node:
    return cast(fast_gelu(summed_product(x, weights), bias), x.dtype)


@op("FusedGemm", domain=MICROSOFT)
def activated_product(
    a: FloatTensor,
    b: FloatTensor,
    c: FloatTensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    y = unrounded(general_product(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB))
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return cast(_activated(y, activation, parameters), a.dtype)


@op("FusedMatMul", domain=MICROSOFT)
def transposing_product(
    a: FloatTensor,
    b: FloatTensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    def arranged(x: Node, rows_come_first: int, is_transposed: int) -> Node:
        x = move_axis(x, 0, -2) if rows_come_first else x
        return swap_last_axes(x) if is_transposed else x

    y = summed_product(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return cast(y if alpha == 1 else y * alpha, a.dtype)


@op("FusedConv", domain=MICROSOFT)
def activated_convolution(
    x: FloatTensor,
    weights: FloatTensor,
    bias: FloatTensor | None = None,
    skip: FloatTensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    geometry = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    y = unrounded(convolve(x, weights, bias, group=group, auto_pad=auto_pad, **geometry))
    if skip is not None:
        y = y + fitted(unrounded(skip), y.shape)
    _, names = choose(_ACTIVATIONS, activation.lower(), "activation")
    if len(activation_params) != len(names):
        raise ModelError(
            f"Expected {len(names)} activation_params for {activation!r}, but got {len(activation_params)}."
        )
    return cast(_activated(y, activation, dict(zip(names, activation_params, strict=True))), x.dtype)


@op("NhwcConv", domain=MICROSOFT)
def channels_last_convolution(
    x: FloatTensor,
    weights: FloatTensor,
    bias: FloatTensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    geometry = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    y = convolve(move_axis(x, -1, 1), move_axis(weights, -1, 1), bias, group=group, auto_pad=auto_pad, **geometry)
    return move_axis(y, 1, -1)
