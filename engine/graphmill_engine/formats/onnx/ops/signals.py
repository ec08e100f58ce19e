"""Fourier transforms, and the mel filter bank. A complex number is a last axis of two."""

import math

from graphmill_engine.core import sizes
from graphmill_engine.core.calls import host
from graphmill_engine.core.compositions import number
from graphmill_engine.core.elementwise import cast, cos, equal, floor, log, power, select, sin, with_gradient
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import concatenate, iota, move_axis, pad_axis, positions, reshape, slice_axis, split
from graphmill_engine.core.node import FLOAT64, Node, Size, as_node, constant
from graphmill_engine.formats.onnx.ops.casts import convert
from graphmill_engine.formats.onnx.ops.fourier import fast_transform
from graphmill_engine.formats.onnx.ops.reductions import around_axis
from graphmill_engine.formats.onnx.registry import one_of, op
from graphmill_engine.formats.onnx.shapes import axis_in, larger, pick, scalar, size_of, wrapped
from graphmill_engine.formats.onnx.tensors import dtype_of


def _transform(x: Node, inverse: bool = False) -> Node:
    """Along the axis before the last. It differentiates as the product with a matrix that it amounts to."""
    one_of((1, 2), x.shape[-1], "the size of the last axis")
    x = pad_axis(x, x.rank - 1, 0, 2 - x.shape[-1])
    length = x.shape[-2]
    turns = positions((length, length), 0) * positions((length, length), 1) % as_node(length)
    angles = cast(turns, x.dtype) * ((2 if inverse else -2) * math.pi) / number(length, x)
    real, imaginary = split(x, x.rank - 1, [1, 1])
    parts = cos(angles) @ real - sin(angles) @ imaginary, sin(angles) @ real + cos(angles) @ imaginary
    product = concatenate(parts, x.rank - 1)
    value = host(fast_transform, x.dtype, x.shape, with_gradient(x), inverse=inverse)
    return with_gradient(value, product / number(length, x) if inverse else product)


def _with_length(x: Node, length: Size) -> Node:
    return pad_axis(x, x.rank - 2, 0, length - x.shape[-2])


@op("DFT", widen=True)
def fourier(x: Node, length: Node | None = None, axis: Node | int = -2, *, inverse: int, onesided: int) -> Node:
    given = size_of(axis, "axis")
    index = axis_in(given, x.rank) if isinstance(given, int) else wrapped(given, x.rank)
    *signal, parts = x.shape
    before, size, after = around_axis(slice_axis(x, x.rank - 1, 0, 1), as_node(index)).shape
    lines = move_axis(reshape(x, (before, size, after, parts)), 1, 2)
    count = size_of(length, "dft_length") if length is not None else 2 * (size - 1) if inverse and onesided else size
    if inverse and onesided:
        # Each frequency stands for its mirror image too, unless it is its own.
        frequency = positions((count, 1), 0)
        twice = (frequency > 0) & (2 * frequency < as_node(count))
        lines = _with_length(_with_length(lines, count // 2 + 1), count)
        y = slice_axis(_transform(select(twice, lines + lines, lines), inverse=True), 3, 0, 1)
    else:
        y = _transform(_with_length(lines, count), bool(inverse))
        y = _with_length(y, count // 2 + 1) if onesided else y
    shape = [pick(sizes.equal_sizes(index, other), y.shape[2], old) for other, old in enumerate(signal)]
    return reshape(move_axis(y, 2, 1), (*shape, y.shape[3]))


@op("STFT", widen=True)
def short_time_fourier(
    signal: Node, step: Node, window: Node | None = None, frame_length: Node | None = None, *, onesided: int
) -> Node:
    signal = reshape(signal, (*signal.shape, 1)) if signal.rank == 2 else signal
    (_, samples, _), hop = signal.shape, size_of(step, "frame_step")
    length = size_of(frame_length, "frame_length") if frame_length is not None else samples
    length = length if window is None else window.shape[0]
    grid = (larger((samples - length) // hop + 1, 0), length)
    frames = gather(signal, positions(grid, 0) * as_node(hop) + positions(grid, 1), 1)
    y = _transform(frames if window is None else frames * reshape(window, (length, 1)))
    return _with_length(y, length // 2 + 1) if onesided else y


@op("MelWeightMatrix")
def mel_weights(bands: Node, length: Node, rate: Node, lowest: Node, highest: Node, *, output_datatype: int) -> Node:
    def mel(hertz: Node) -> Node:
        return log(cast(scalar(hertz, "an edge"), FLOAT64) / 700 + 1) * (2595 / math.log(10))

    count, size, low = size_of(bands, "num_mel_bins"), size_of(length, "dft_length"), mel(lowest)
    mels = cast(iota(size=count + 2), FLOAT64) * ((mel(highest) - low) / number(count + 2, low)) + low
    hertz = (power(constant(10.0), mels / 2595) - 1) * 700
    edges = floor(number(size + 1, low) * hertz / cast(scalar(rate, "sample_rate"), FLOAT64))
    left, centre, right = (slice_axis(edges, 0, start, count) for start in range(3))
    bins = cast(positions((size // 2 + 1, count), 0), FLOAT64)
    slopes = select(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    weights = select(equal(bins, centre), 1, select((bins > left) & (bins < right), slopes, 0))
    return convert(weights, dtype_of(output_datatype))
