"""The kinds of step that need no generated kernel, and the base of those that do."""

import math
import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphmill_engine.compiler.array_steps import ArrayStep, op_name
from graphmill_engine.compiler.plan import Plan, Run, SizeOf, Step, StepInfo, blamed, bytes_of, holds_a_size
from graphmill_engine.core.indexing import index_error
from graphmill_engine.core.node import SEVERAL, Array, Node, Size, map_nodes, nodes_in
from graphmill_engine.core.sizes import is_size, terms_of
from graphmill_engine.support.errors import InputError
from graphmill_engine.targets.cuda.nvrtc import Entry
from graphmill_engine.targets.cuda.streams import Stream, current_stream

Sizes = dict[Node, int]


def value_of(size: Size, known: Sizes) -> int:
    """A size, or a polynomial of sizes."""
    return sum(factor * math.prod(known[node] for node in nodes) for nodes, factor in terms_of(size).items())


def shape_of(shape: Sequence[Size], known: Sizes) -> tuple[int, ...]:
    return tuple(
        [size if isinstance(size, int) else known[size] if size in known else value_of(size, known) for size in shape]
    )


def bad_index(origin: str, index: int, size: int) -> InputError:
    return blamed(index_error(index, size), origin)


def _settled(stream: Stream, node: Node, value: Any) -> Any:
    """Sizes and conditions steer the host, so they are brought there as soon as they are computed."""
    return stream.host(value) if holds_a_size(node) else value


def _timed(step: Step, run: Run, values: Sequence[Array], timings: list[StepInfo]) -> Sequence[Array]:
    """A launch returns at once, so a profile waits for the stream on both sides of a step."""
    handle = current_stream().handle
    handle.synchronize()
    started = time.perf_counter()
    results = step(run._replace(timings=None), *values)
    handle.synchronize()
    timings.extend(replace(info, seconds=time.perf_counter() - started) for info in step.explain()[:1])
    return results


class DeviceStep(Step):
    """Launches work on the card."""

    fresh = True
    entries: Sequence[Entry] = ()
    """What must be compiled before it runs."""

    def __init__(self, needs: Sequence[Node], writes: Sequence[Node]) -> None:
        self.writes = tuple(writes)
        self.reads = tuple(need for need in dict.fromkeys(needs) if need not in self.writes)
        self._sizes = [node for node in self.reads if is_size(node) and not node.is_constant]
        self._scalar_results = any(map(holds_a_size, writes))

    @abstractmethod
    def run(self, run: Run, values: dict[Node, Array], known: Sizes) -> Sequence[Array]: ...

    def __call__(self, run: Run, *values: Array) -> Sequence[Array]:
        if run.timings is not None:
            return _timed(self, run, values, run.timings)
        by_node = dict(zip(self.reads, values, strict=True))
        results = self.run(run, by_node, {node: int(by_node[node]) for node in self._sizes})
        if self._scalar_results:
            return list(map(partial(_settled, current_stream()), self.writes, results))
        return results


class NodeStep(DeviceStep):
    """A step for one node that is not made of the compiler's kernels."""

    def __init__(self, node: Node) -> None:
        super().__init__([*node.needs, *nodes_in(tuple(need.shape for need in node.needs))], [node])
        self.node = node

    def explain(self) -> list[StepInfo]:
        name, origin = op_name(self.node), self.node.origin
        return [StepInfo(name, "cuda", (origin,) if origin else (), (name,))]


class ViewStep(NodeStep):
    """The same memory under another shape."""

    fresh = False

    def run(self, run: Run, values: dict[Node, Array], known: Sizes) -> Sequence[Array]:
        return [current_stream().device(values[self.node.inputs[0]]).reshape(shape_of(self.node.shape, known))]

    def explain(self) -> list[StepInfo]:
        return []

    def kept_bytes(self, node: Node, size_of: SizeOf) -> int:
        return 0


class _BodyCaller:
    """Stands in for a body's plan, for an array kernel that wants all its values in one place."""

    def __init__(self, plan: Plan, on_device: bool) -> None:
        self._plan, self._on_device = plan, on_device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plan, name)

    def run(self, arguments: Sequence[Array], run: Run) -> list[Array]:
        stream = current_stream()
        pairs = zip(self._plan.parameters, arguments, strict=True)
        results = self._plan.run([_adopted(stream, node, value) for node, value in pairs], run)
        return [stream.device(value) if self._on_device else np.asarray(stream.host(value)) for value in results]


def _adopted(stream: Stream, node: Node, value: Any) -> Any:
    """Any array that CuPy has made, as our kernels take it."""
    if node.dtype == SEVERAL or not isinstance(value, stream.cupy.ndarray):
        return value
    return _settled(stream, node, stream.cupy.asarray(value, node.dtype, order="C"))


class HostStep(ArrayStep):
    """A node by its numpy kernel: bookkeeping, and the dtypes that a card does not have."""

    def __init__(self, node: Node, bodies: dict[str, Plan]) -> None:
        callers: Any = {name: _BodyCaller(plan, on_device=False) for name, plan in bodies.items()}
        super().__init__(node, "numpy", np, callers)

    def __call__(self, run: Run, *values: Array) -> Sequence[Array]:
        return super().__call__(run, *map(current_stream().host, values))


class CupyStep(ArrayStep):
    """A node by its array kernel, on CuPy."""

    def __init__(self, node: Node, cupy: Any, bodies: dict[str, Plan]) -> None:
        callers: Any = {name: _BodyCaller(plan, on_device=True) for name, plan in bodies.items()}
        super().__init__(node, "cuda", cupy, callers)

    def __call__(self, run: Run, *values: Array) -> Sequence[Array]:
        if run.timings is not None:
            return _timed(self, run, values, run.timings)
        stream, count = current_stream(), len(self.node.inputs)
        stream.spoil()
        operands = [stream.device(value) for value in values[:count]]
        (result,) = super().__call__(run, *operands, *values[count:])
        return (_adopted(stream, self.node, result),)

    def kept_bytes(self, node: Node, size_of: SizeOf) -> int:
        return max(super().kept_bytes(node, size_of), bytes_of(node, size_of))


class ResultStep(ArrayStep):
    """One of a call's results, wherever the call left it."""

    def __init__(self, node: Node) -> None:
        super().__init__(node, "numpy", np, {})

    def __call__(self, run: Run, *values: Array) -> Sequence[Array]:
        stream, node = current_stream(), self.node
        array = values[0][node["index"]]
        if node.op.name != "result" or not isinstance(array, stream.cupy.ndarray):
            return super().__call__(run, *values)
        known = dict(zip(node.needs, values, strict=True))
        shape = map_nodes(node.shape, lambda size: int(known[size]))
        try:
            array = node.op.kernel(stream.cupy, values[0], **{**node.attributes, "shape": shape})
        except InputError as error:
            raise blamed(error, node.origin) from None
        return (_adopted(stream, node, array),)
