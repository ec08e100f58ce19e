"""The kinds of step that need no generated kernel, and the base of those that do."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphmill_engine.compiler.plan import Plan, Run, SizeOf, Step, StepInfo, blamed, bytes_of, holds_a_size
from graphmill_engine.core.indexing import index_error
from graphmill_engine.core.node import SEVERAL, Array, Node, Shape, map_nodes, nodes_in
from graphmill_engine.core.sizes import is_size
from graphmill_engine.support.errors import InputError
from graphmill_engine.targets.cuda.compiler import Kernel
from graphmill_engine.targets.cuda.context import Context, current_context
from graphmill_engine.targets.numpy import ArrayStep, op_name

Sizes = dict[Node, int]

_CORE_NAMES = {"blas_product": "matmul", "tiled_convolution": "convolution"}
_LEADING = ("scan", "matmul", "convolution", "reduce", "argreduce")


def shape_of(shape: Shape, known: Sizes) -> tuple[int, ...]:
    return tuple([size if isinstance(size, int) else known[size] for size in shape])


def bad_index(origin: str, index: int, size: int) -> InputError:
    return blamed(index_error(index, size), origin)


def is_host_scalar(node: Node) -> bool:
    """Sizes and conditions steer the host, so they are brought there as soon as they are computed."""
    return holds_a_size(node)


def _settled(context: Context, node: Node, value: Any) -> Any:
    return context.host(value) if is_host_scalar(node) else value


def _timed(step: Step, run: Run, values: Sequence[Array], timings: list[StepInfo]) -> Sequence[Array]:
    """A launch returns at once, so a profile waits for the stream on both sides of a step."""
    stream = current_context().stream
    stream.synchronize()
    started = time.perf_counter()
    results = step(run._replace(timings=None), *values)
    stream.synchronize()
    timings.extend(replace(info, seconds=time.perf_counter() - started) for info in step.explain()[:1])
    return results


class DeviceStep(Step):
    """Computes `nodes` on the card, and hands on the `outputs` among them."""

    fresh = True
    kernels: Sequence[Kernel] = ()
    """What must be compiled before it runs."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        inside = set(nodes)
        needs = [need for node in nodes for need in node.needs]
        needs += [size for need in needs for size in nodes_in(need.shape)]
        self.nodes, self.writes = tuple(nodes), tuple(outputs)
        self.reads = tuple(need for need in dict.fromkeys(needs) if need not in inside)
        self._sizes = [node for node in self.reads if is_size(node) and not node.is_constant]
        self._scalar_results = any(map(is_host_scalar, outputs))

    @abstractmethod
    def run(self, run: Run, values: dict[Node, Array], known: Sizes) -> Sequence[Array]: ...

    def __call__(self, run: Run, *values: Array) -> Sequence[Array]:
        if run.timings is not None:
            return _timed(self, run, values, run.timings)
        by_node = dict(zip(self.reads, values, strict=True))
        results = self.run(run, by_node, {node: int(by_node[node]) for node in self._sizes})
        if self._scalar_results:
            return list(map(partial(_settled, current_context()), self.writes, results))
        return results

    def explain(self) -> list[StepInfo]:
        names = [_CORE_NAMES.get(node.op.name) or op_name(node) for node in self.nodes]
        leading = next((name for name in _LEADING if name in names), names[-1])
        origins = dict.fromkeys(node.origin for node in self.nodes if node.origin)
        return [StepInfo(leading, "cuda", tuple(origins), tuple(names))]


class ViewStep(DeviceStep):
    """The same memory under another shape."""

    fresh = False

    def __init__(self, node: Node) -> None:
        super().__init__([node], [node])

    def run(self, run: Run, values: dict[Node, Array], known: Sizes) -> Sequence[Array]:
        (node,) = self.nodes
        return [current_context().device(values[node.inputs[0]]).reshape(shape_of(node.shape, known))]

    def kept_bytes(self, node: Node, size_of: SizeOf) -> int:
        return 0


class _BodyCaller:
    """Stands in for a body's plan, for an array kernel that wants all its values in one place."""

    def __init__(self, plan: Plan, on_device: bool) -> None:
        self._plan, self._on_device = plan, on_device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plan, name)

    def run(self, arguments: Sequence[Array], run: Run) -> list[Array]:
        context = current_context()
        pairs = zip(self._plan.parameters, arguments, strict=True)
        results = self._plan.run([_adopted(context, node, value) for node, value in pairs], run)
        return [context.device(value) if self._on_device else np.asarray(context.host(value)) for value in results]


def _adopted(context: Context, node: Node, value: Any) -> Any:
    """Any array that CuPy has made, as our kernels take it."""
    if node.dtype == SEVERAL or not isinstance(value, context.cupy.ndarray):
        return value
    return _settled(context, node, context.cupy.asarray(value, node.dtype, order="C"))


class HostStep(ArrayStep):
    """A node by its numpy kernel: bookkeeping, and the dtypes that a card does not have."""

    def __init__(self, node: Node, bodies: dict[str, Plan]) -> None:
        callers: Any = {name: _BodyCaller(plan, on_device=False) for name, plan in bodies.items()}
        super().__init__(node, "numpy", np, callers)

    def __call__(self, run: Run, *values: Array) -> Sequence[Array]:
        return super().__call__(run, *map(current_context().host, values))


class CupyStep(ArrayStep):
    """A node by its array kernel, on CuPy."""

    def __init__(self, node: Node, cupy: Any, bodies: dict[str, Plan]) -> None:
        callers: Any = {name: _BodyCaller(plan, on_device=True) for name, plan in bodies.items()}
        super().__init__(node, "cuda", cupy, callers)

    def __call__(self, run: Run, *values: Array) -> Sequence[Array]:
        if run.timings is not None:
            return _timed(self, run, values, run.timings)
        context, count = current_context(), len(self.node.inputs)
        context.spoil()
        operands = [context.device(value) for value in values[:count]]
        (result,) = super().__call__(run, *operands, *values[count:])
        return (_adopted(context, self.node, result),)

    def kept_bytes(self, node: Node, size_of: SizeOf) -> int:
        return max(super().kept_bytes(node, size_of), bytes_of(node, size_of))


class ResultStep(ArrayStep):
    """One of a call's results, wherever the call left it."""

    def __init__(self, node: Node) -> None:
        super().__init__(node, "numpy", np, {})

    def __call__(self, run: Run, *values: Array) -> Sequence[Array]:
        context, node = current_context(), self.node
        array = values[0][node["index"]]
        if node.op.name != "result" or not isinstance(array, context.cupy.ndarray):
            return super().__call__(run, *values)
        known = dict(zip(node.needs, values, strict=True))
        shape = map_nodes(node.shape, lambda size: int(known[size]))
        try:
            array = node.op.kernel(context.cupy, values[0], **{**node.attributes, "shape": shape})
        except InputError as error:
            raise blamed(error, node.origin) from None
        return (_adopted(context, node, array),)
