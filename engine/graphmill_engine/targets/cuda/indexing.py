"""Kernels for what is not a map over elements: scatter, running sums, and checks on whole arrays.

None of them computes with atomics, so a result never depends on the order in which threads happen to run.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from graphmill_engine.compiler.plan import Run, blamed
from graphmill_engine.core.node import Array, Node, map_nodes
from graphmill_engine.support.errors import InputError
from graphmill_engine.targets.cuda.c_scalars import C_TYPES, apply_elementwise, loaded, storage_type, stored
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.nvrtc import THREADS
from graphmill_engine.targets.cuda.steps import NodeStep, Sizes, bad_index, shape_of
from graphmill_engine.targets.cuda.streams import current_stream

EACH_ITEM = (
    "for (long long item = (long long)blockIdx.x * THREADS + threadIdx.x; item < items; "
    "item += (long long)gridDim.x * THREADS)"
)


def _grid(items: int) -> tuple[int]:
    return (min(-(-items // THREADS), 1 << 14),)


def _integers(names: str) -> list[str]:
    return [f"long long {name}" for name in names.split()]


class ScatterStep(NodeStep):
    """The indices are sorted, and each element of the result looks up its own updates, in their original order.

    With `host_indices`, the indices come from the host's bookkeeping and are sorted there.
    """

    def __init__(self, card: Card, node: Node, host_indices: bool) -> None:
        super().__init__(node)
        self._host_indices = host_indices
        dtype, kind = node.dtype, storage_type(node.dtype)
        combined = (
            "update" if node["combine"] == "replace" else apply_elementwise(node["combine"], ("value", "update"), dtype)
        )
        arrays = [f"const {kind}* base", f"const {kind}* updates", "const long long* indices", "const long long* order"]
        body = f"""
  if (blockIdx.x == 0 && threadIdx.x == 0 && count > 0) {{
    if (indices[order[0]] < 0) report(errors, check, indices[order[0]], size);
    if (indices[order[count - 1]] >= size) report(errors, check, indices[order[count - 1]], size);
  }}
  {EACH_ITEM} {{
    const long long within = item % inner, place = item / inner % size, outer = item / inner / size;
    long long low = 0, high = count;
    while (low < high) {{
      const long long middle = (low + high) / 2;
      if (indices[order[middle]] < place) low = middle + 1; else high = middle;
    }}
    {C_TYPES[dtype]} value = {loaded("base[item]", dtype)};
    for (; low < count && indices[order[low]] == place; ++low) {{
      const {C_TYPES[dtype]} update = {loaded("updates[(outer * count + order[low]) * inner + within]", dtype)};
      value = ({C_TYPES[dtype]})({combined});
    }}
    output[item] = {stored("value", dtype)};
  }}"""
        parameters = [*arrays, f"{kind}* output", "bits64* errors", *_integers("check items size inner count")]
        self.entries = (card.compiler.entry(parameters, body),)

    def run(self, run: Run, values: dict[Node, Array], known: Sizes) -> Sequence[Array]:
        stream, node = current_stream(), self.node
        base, indices, updates = (stream.device(values[operand]) for operand in node.inputs)
        if self._host_indices or indices.size < 2:
            unsorted = stream.host(values[node.inputs[1]]) if indices.size > 1 else np.zeros(indices.size)
            order = stream.device(np.argsort(np.ravel(unsorted), kind="stable").astype(np.int64))
        else:
            stream.spoil()
            order = stream.cupy.argsort(indices.reshape(indices.size)).astype(np.int64, copy=False)  # It is stable.
        shape, axis = shape_of(node.shape, known), node["axis"]
        output = stream.empty(shape, node.dtype, node)
        check = stream.check_number(node.origin, partial(bad_index, node.origin))
        arguments = [array.data.ptr for array in (base, updates, indices, order, output, stream.errors)]
        arguments += [check, output.size, shape[axis], math.prod(shape[axis + 1 :]), indices.size]
        stream.launch(self.entries[0], _grid(max(output.size, 1)), arguments)
        return [output]


class RunningSumStep(NodeStep):
    """A thread for each line, which adds in order. CuPy's scan is faster on a long line, but its order varies."""

    def __init__(self, card: Card, node: Node) -> None:
        super().__init__(node)
        dtype, kind = node.dtype, storage_type(node.dtype)
        body = f"""
  {EACH_ITEM} {{
    {C_TYPES[dtype]} total = 0;
    for (long long step = 0; step < size; ++step) {{
      const long long place = (item / inner * size + step) * inner + item % inner;
      total = ({C_TYPES[dtype]})({apply_elementwise("add", ("total", loaded("input[place]", dtype)), dtype)});
      output[place] = {stored("total", dtype)};
    }}
  }}"""
        parameters = [f"const {kind}* input", f"{kind}* output", *_integers("items size inner")]
        self.entries = (card.compiler.entry(parameters, body),)

    def run(self, run: Run, values: dict[Node, Array], known: Sizes) -> Sequence[Array]:
        stream, node = current_stream(), self.node
        shape, axis = shape_of(node.shape, known), node["axis"]
        x, output = stream.device(values[node.inputs[0]]), stream.empty(shape, node.dtype, node)
        inner = math.prod(shape[axis + 1 :])
        lines = math.prod(shape[:axis]) * inner
        stream.launch(self.entries[0], _grid(lines), (x.data.ptr, output.data.ptr, lines, shape[axis], inner))
        return [output]


class RequireStep(NodeStep):
    """Checks an array on the card. The run goes on, since every kernel checks its own indices, and fails at its end."""

    def __init__(self, card: Card, node: Node) -> None:
        super().__init__(node)
        body = f"  {EACH_ITEM}\n    if (!condition[item]) report(errors, check, 0, 0);"
        parameters = ["const bool* condition", "bits64* errors", *_integers("check items")]
        self.entries = (card.compiler.entry(parameters, body),)

    def run(self, run: Run, values: dict[Node, Array], known: Sizes) -> Sequence[Array]:
        stream, node = current_stream(), self.node
        shown = map_nodes(node["shown"], known.__getitem__)

        def explain(*_: int) -> InputError:
            try:
                node.op.kernel(np, np.asarray(False), message=node["message"], shown=shown)
            except InputError as error:
                return blamed(error, node.origin)
            raise AssertionError("A check passed on a false condition.")

        condition, check = stream.device(values[node.inputs[0]]), stream.check_number((node, shown), explain)
        arguments = (condition.data.ptr, stream.errors.data.ptr, check, condition.size)
        stream.launch(self.entries[0], _grid(condition.size), arguments)
        return [np.asarray(True)]
