"""cuDNN's convolution and attention, through its Python front end."""

import functools
import importlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from graphmill_engine.core.node import FLOAT32, INT8, INT32, DType
from graphmill_engine.support.caching import Recent
from graphmill_engine.targets.cuda.libraries import Epilogue, Library, LibraryError, NoKernelError, locate

DATA_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16", "int8": "INT8", "int32": "INT32"}
MOST_WORKSPACE_BYTES = 256 << 20
_ALIGNMENT = 16
_MOST_GRAPHS = 1024


class Layout(NamedTuple):
    """An array in memory. Steps count elements."""

    dtype: DType
    shape: tuple[int, ...]
    steps: tuple[int, ...]


class Convolution(NamedTuple):
    """One without padding. The axes are in cuDNN's order, whatever their steps: batch or features, channels, image.

    Its arrays are the image, the weights, the result, and then any residual and any bias.
    """

    image: Layout
    weights: Layout
    result: Layout
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    epilogue: Epilogue
    tf32: bool
    deterministic: bool


class Attention(NamedTuple):
    """Its arrays are contiguous: the queries, keys, values and result in `dtype`, and then any bias in float32.

    The heads share the bias. It has `bias_rows` for each of the batch, which is 0, 1 or one for each query.
    """

    dtype: DType
    scale: float
    bias_rows: int
    batch: int
    heads: int
    queries: int
    keys: int
    depth: int
    columns: int


def _contiguous(dtype: DType, *shape: int) -> Layout:
    return Layout(dtype, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


class Built(NamedTuple):
    """A graph that is ready to run. The identifier of each of its tensors is its place among the arrays, from 1."""

    graph: Any
    workspace_bytes: int


@functools.cache
def load_frontend() -> Any:
    # cuDNN and its front end open these by their bare names, which finds a wheel's only if it is loaded already.
    for name in "cudart", "cublasLt", "nvrtc":
        locate(name)
    return importlib.import_module("cudnn")


class Dnn(Library):
    name = "cuDNN"

    def __init__(self, cupy: Any) -> None:
        self._cudnn = load_frontend()
        with self._errors():
            self._handle = self._cudnn.create_handle()
        weakref.finalize(self, self._cudnn.destroy_handle, self._handle).atexit = False
        self._built: Recent[Any, Built] = Recent(_MOST_GRAPHS)
        self._kernel_caches: Recent[Any, Any] = Recent(_MOST_GRAPHS)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except self._cudnn.cudnnGraphNotSupportedError as error:
            raise NoKernelError(str(error)) from None
        except (RuntimeError, ValueError) as error:
            raise LibraryError(str(error)) from None

    def _remembered(self, problem: Any, build: Callable[[Any], Built]) -> Built:
        if (built := self._built.get(problem)) is None:
            with self._errors():
                built = self._built.remember(problem, build(problem))
        return built

    def convolution(self, problem: Convolution) -> Built:
        return self._remembered(problem, self._build_convolution)

    def _build_convolution(self, problem: Convolution) -> Built:
        result, epilogue = problem.result, problem.epilogue
        graph = self._graph(INT32 if problem.image.dtype == INT8 else FLOAT32)
        image, weights = self._tensor(graph, problem.image, 1), self._tensor(graph, problem.weights, 2)
        geometry = {"stride": list(problem.strides), "dilation": list(problem.dilations)}
        value = graph.conv_fprop(image, weights, padding=[0] * len(problem.strides), **geometry)
        # In this order, the steps also fit the engines that cuDNN has compiled in advance.
        if epilogue.residual:
            value = graph.add(value, self._tensor(graph, result, 4))
        if epilogue.bias is not None:
            features, ones = result.shape[1], [1] * len(problem.strides)
            bias = Layout(epilogue.bias, (1, features, *ones), (features, 1, *[features] * len(ones)))
            value = graph.bias(value, self._tensor(graph, bias, 4 + epilogue.residual))
        self._mark_result(graph.relu(value) if epilogue.relu else value, result, 3)
        # Its tensor cores read float32 as TF32.
        exact = problem.image.dtype == FLOAT32 and not problem.tf32
        barred = ["DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", *["TENSOR_CORE"] * exact]
        return self._finish(graph, barred + ["NONDETERMINISTIC"] * problem.deterministic)

    def attention(self, problem: Attention) -> Built:
        return self._remembered(problem, self._build_attention)

    def _build_attention(self, problem: Attention) -> Built:
        dtype, scale, bias_rows, batch, heads, queries, keys, depth, columns = problem
        # cuDNN compiles this kernel as it builds. Graphs that differ only in their sizes can share it by a cache.
        form, caches = (dtype, min(bias_rows, 2), depth, columns), self._kernel_caches
        cache = caches.get(form) or caches.remember(form, self._cudnn.create_kernel_cache())
        graph = self._graph(
            FLOAT32, io_data_type=self._data_type(dtype), kernel_cache=cache, is_dynamic_shape_enabled=True
        )
        operands = [
            self._tensor(graph, _contiguous(dtype, batch, heads, *matrix), identifier)
            for identifier, matrix in enumerate([(queries, depth), (keys, depth), (keys, columns)], 1)
        ]
        bias = self._tensor(graph, _contiguous(FLOAT32, batch, 1, bias_rows, keys), 5) if bias_rows else None
        result, _ = graph.sdpa(*operands, attn_scale=scale, bias=bias, generate_stats=False)
        self._mark_result(result, _contiguous(dtype, batch, heads, queries, columns), 4)
        return self._finish(graph, [])

    def _graph(self, sums: DType, **options: Any) -> Any:
        kind = self._data_type(sums)
        return self._cudnn.pygraph(intermediate_data_type=kind, compute_data_type=kind, handle=self._handle, **options)

    def _data_type(self, dtype: DType) -> Any:
        return getattr(self._cudnn.data_type, DATA_TYPES[dtype.name])

    def _tensor(self, graph: Any, layout: Layout, identifier: int) -> Any:
        return graph.tensor(list(layout.shape), list(layout.steps), self._data_type(layout.dtype), uid=identifier)

    def _mark_result(self, tensor: Any, layout: Layout, identifier: int) -> None:
        tensor.set_output(True).set_dim(list(layout.shape)).set_stride(list(layout.steps))
        tensor.set_data_type(self._data_type(layout.dtype))
        tensor.set_uid(identifier)

    def _finish(self, graph: Any, barred: Sequence[str]) -> Built:
        """Build the engine that cuDNN expects to be fastest, among those with none of these numerical notes."""
        cudnn = self._cudnn
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in barred])
        graph.deselect_workspace_greater_than(MOST_WORKSPACE_BYTES)
        graph.check_support()
        graph.build_plans(cudnn.build_plan_policy.HEURISTICS_CHOICE)
        return Built(graph, graph.get_workspace_size())

    def execute(self, built: Built, addresses: Sequence[int], workspace: int, stream: int) -> None:
        if any(address % _ALIGNMENT for address in addresses):
            raise NoKernelError(f"It needs arrays that start at multiples of {_ALIGNMENT} bytes.")
        with self._errors():
            self._cudnn.set_stream(self._handle, stream)
            built.graph.execute(dict(enumerate(addresses, 1)), workspace, handle=self._handle)
