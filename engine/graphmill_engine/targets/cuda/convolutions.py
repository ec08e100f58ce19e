"""The candidates for a contraction that came from a convolution: cuDNN, with the epilogue or without."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from graphmill_engine.compiler.forms import buffer_of
from graphmill_engine.compiler.kernels import Access, Index, Kernel, atoms_of, row_major
from graphmill_engine.compiler.views import VIEWS, source_indices
from graphmill_engine.core.movement import PAD, windows
from graphmill_engine.core.node import FLOAT32, INT32, UINT8, DType, Node, Shape
from graphmill_engine.support.options import Options
from graphmill_engine.targets.cuda.blas import SUM_TYPES
from graphmill_engine.targets.cuda.candidates import Candidate, Way
from graphmill_engine.targets.cuda.dnn import Convolution, Dnn, Layout
from graphmill_engine.targets.cuda.epilogues import Fused
from graphmill_engine.targets.cuda.launching import Values
from graphmill_engine.targets.cuda.libraries import Epilogue
from graphmill_engine.targets.cuda.matrices import address_of, axes_of, merged
from graphmill_engine.targets.cuda.steps import Sizes, shape_of, value_of
from graphmill_engine.targets.cuda.streams import current_stream
from graphmill_engine.targets.cuda.sums import Sums


class _View(NamedTuple):
    """A value, and where each of its elements lies in a kernel's buffer."""

    shape: Shape
    position: Index

    def steps(self, known: Sizes) -> list[int]:
        return [value_of(self.position.step(axis), known) for axis in range(len(self.shape))]


class Geometry(NamedTuple):
    """A convolution, as found again behind the views that `compiler.products` made of it."""

    image: _View
    """(batch, *image, groups, channels), already padded."""
    weights: _View
    """(features, *window, channels). With several groups, it is (groups, features of each, ...)."""
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def sizes(self) -> list[Node]:
        """Those that it depends on."""
        positions = self.image.position, self.weights.position
        steps = [step for position in positions for _, step in position.steps]
        return atoms_of([*self.image.shape, *steps, *(position.offset for position in positions)])


def geometry_of(kernel: Kernel) -> Geometry | None:
    """None unless the kernel is a convolution that cuDNN can take."""
    anchor, (left, right) = kernel.anchor, kernel.operands
    if anchor is None or anchor["label"] != "convolution" or anchor.dtype not in (FLOAT32, INT32):
        return None
    if left.buffer.dtype != right.buffer.dtype or SUM_TYPES.get(left.buffer.dtype.name) != anchor.dtype.name:
        return None
    patches, weights = anchor.inputs
    while patches.op is not windows and patches.op in VIEWS and buffer_of(patches) is not left.buffer:
        patches = patches.inputs[0]
    if patches.op is not windows or patches is left.buffer or not 1 <= (spatial := anchor["depth"] - 1) <= 3:
        return None
    image = patches.inputs[0]
    if image.rank != spatial + 3 or tuple(patches["axes"]) != tuple(range(1, spatial + 1)):
        return None
    if weights.rank != spatial + (2 if image.shape[-2] == 1 else 3):
        return None
    if (image_view := _view_of(image, left)) and (weights_view := _view_of(weights, right)):
        return Geometry(image_view, weights_view, tuple(patches["strides"]), tuple(patches["dilations"]))
    return None


def _view_of(value: Node, access: Access) -> _View | None:
    node, indices = value, tuple(map(Index.of, range(value.rank)))
    while buffer_of(node) is not access.buffer:
        if node.op not in VIEWS or node.op is PAD or (inner := source_indices(node, indices)) is None:
            return None
        node, indices = node.inputs[0], inner
    return _View(value.shape, row_major(indices, node.shape))


class DnnConvolution(Candidate):
    """With `fused`, cuDNN applies the epilogue. Without, it leaves the `sums` for one more launch."""

    library = Dnn

    def __init__(self, kernel: Kernel, geometry: Geometry, options: Options, sums: Sums, fused: Fused | None) -> None:
        self.name = "cuDNN's fused convolution" if fused else "cuDNN's convolution"
        self._kernel, self._geometry, self._options, self._sums, self._fused = kernel, geometry, options, sums, fused

    def way(self, known: Sizes) -> Way | None:
        image, weights, strides, dilations = self._geometry
        (batch, *sides, groups, channels), spatial = shape_of(image.shape, known), len(strides)
        batch_step, *side_steps, group_step, channel_step = image.steps(known)
        *leading, _ = shape_of(weights.shape, known)
        window, features = leading[-spatial:], math.prod(leading[:-spatial])
        *leading, depth_step = weights.steps(known)
        feature_step, tap_steps = leading[-spatial - 1], leading[-spatial:]
        each = features // groups
        if groups > 1 and (group_step != channels * channel_step or leading[0] != each * feature_step):
            return None
        if min(batch_step, *side_steps, channel_step, feature_step, *tap_steps, depth_step) <= 0:
            return None
        axes = zip(sides, window, strides, dilations, strict=True)
        places = [(side - (taps - 1) * dilation - 1) // stride + 1 for side, taps, stride, dilation in axes]
        # cuDNN writes (batch, *places, features). The kernel may go through its outputs in another order.
        moving = [(size, step * stride, 0) for size, step, stride in zip(places, side_steps, strides, strict=True)]
        written = [(batch, batch_step, 0), *moving, (groups, group_step, each * feature_step), (each, 0, feature_step)]
        if merged(written) != merged(axes_of(self._kernel, self._sums.order, known)):
            return None
        dtype = self._kernel.operands[0].buffer.dtype
        epilogue = self._fused.epilogue if self._fused else Epilogue(self._sums.dtype)
        result_steps = [features * math.prod(places[axis:]) for axis in range(spatial + 1)]
        flat = (1,) * (spatial == 1)
        problem = Convolution(
            _layout(dtype, (batch, groups * channels, *sides), (batch_step, channel_step, *side_steps)),
            _layout(dtype, (features, channels, *window), (feature_step, depth_step, *tap_steps)),
            _layout(epilogue.dtype, (batch, features, *places), (result_steps[0], 1, *result_steps[1:])),
            (*flat, *strides),
            (*flat, *dilations),
            epilogue,
            self._options.allow_tf32,
            self._options.force_deterministic_algorithms,
        )
        return partial(self._run, problem, known)

    def _run(self, problem: Convolution, known: Sizes, values: Values) -> None:
        stream, fused = current_stream(), self._fused
        result = values[self._kernel.store.buffer] if fused else self._sums.place(values, known)
        views = zip(self._kernel.operands, (self._geometry.image, self._geometry.weights), strict=True)
        addresses = [address_of(values, x.buffer, value_of(view.position.offset, known)) for x, view in views]
        added = [node for node in (fused.residual, fused.bias) if node is not None] if fused else []
        addresses += [result.data.ptr, *(address_of(values, node) for node in added)]
        library = stream.library(Dnn)
        built = library.convolution(problem)
        workspace = stream.empty((built.workspace_bytes,), UINT8)
        stream.call(library.execute, built, addresses, workspace.data.ptr)
        if not fused and not self._sums.are_the_result:
            self._sums.finish(values, known, result)


def _layout(dtype: DType, shape: Sequence[int], steps: Sequence[int]) -> Layout:
    """cuDNN has no convolution along a line, so a line becomes an image with one row."""
    if len(shape) == 3:
        shape, steps = (*shape[:2], 1, shape[2]), (*steps[:2], shape[2] * steps[2], steps[2])
    return Layout(dtype, tuple(shape), tuple(steps))
