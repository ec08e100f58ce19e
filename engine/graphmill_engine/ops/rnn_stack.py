"""cuDNN's stack of recurrent layers, with all its weights in one parameter."""

from collections.abc import Callable
from functools import partial

from graphmill_engine.core import sizes
from graphmill_engine.core.compositions import relu
from graphmill_engine.core.elementwise import checked, sigmoid, tanh
from graphmill_engine.core.movement import concatenate, full, reshape, split, swap_last_axes
from graphmill_engine.core.node import Node
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops.attributes import BOOLEAN, POSITIVE, REQUIRED, Attribute, choice, integer
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.operands import flat_rows, matching, packing_of, require_static
from graphmill_engine.ops.recurrence import recur


def _gates(x: Node, count: int) -> list[Node]:
    return split(x, 1, [x.shape[1] // count] * count)


def _lstm(fed: Node, weights: Node, bias: Node, hidden: Node, cell: Node) -> list[Node]:
    admit, forget, candidate, emit = _gates(fed + bias + hidden @ weights, 4)
    cell = sigmoid(forget) * cell + sigmoid(admit) * tanh(candidate)
    return [sigmoid(emit) * tanh(cell), cell]


def _gru(fed: Node, weights: Node, bias: Node, hidden: Node) -> list[Node]:
    given, recurrent = _gates(fed, 3), _gates(hidden @ weights + bias, 3)
    reset, update = sigmoid(given[0] + recurrent[0]), sigmoid(given[1] + recurrent[1])
    candidate = tanh(given[2] + reset * recurrent[2])
    return [candidate + update * (hidden - candidate)]


def _plain(activation: Callable[[Node], Node], fed: Node, weights: Node, bias: Node, hidden: Node) -> list[Node]:
    return [activation(fed + bias + hidden @ weights)]


_CELLS: dict[str, tuple[Callable[..., list[Node]], int, int]] = {
    "lstm": (_lstm, 4, 2),
    "gru": (_gru, 3, 1),
    "rnnTanh": (partial(_plain, tanh), 1, 1),
    "rnnReLU": (partial(_plain, relu), 1, 1),
}
"""Each kind's step, number of gates and number of states."""


@declare(
    "OptimizedRNNStack",
    "x weights",
    "Recurrent layers as in cuDNN, starting from zeros. The weights are, for each layer and direction, an input and "
    "a recurrent matrix; then, in the same order, two biases.",
    Attribute("hiddenSize", POSITIVE, REQUIRED, "The size of each direction's state."),
    Attribute("numLayers", integer(1, 1000), 1, "The number of layers."),
    Attribute("bidirectional", BOOLEAN, False, "Whether each layer also runs backwards; forwards comes first."),
    Attribute("recurrentOp", choice(*_CELLS), "lstm", "The kind of layer."),
)
def _rnn_stack(call: Call, x: Tensor, weights: Tensor) -> Tensor:
    packing_of(x)
    x, weights = matching(x, weights)
    size, directions = call["hiddenSize"], [False, True][: 1 + call["bidirectional"]]
    step, gates, states = _CELLS[call["recurrentOp"]]
    node, width = flat_rows(x), gates * size
    depths = [node.shape[1]] + [size * len(directions)] * (call["numLayers"] - 1)
    counts = [width * columns for depth in depths for _ in directions for columns in (depth, size)]
    counts += [width] * len(counts)
    needed, given = sizes.total(counts), sizes.product(require_static(weights, "weights").shape)
    checks = sizes.require(sizes.equal_sizes(needed, given), "Expected {} weights, but got {}.", needed, given)
    parts = split(reshape(checked(weights.node, checks=checks), (given,)), 0, counts)
    matrices, biases = iter(parts[: len(parts) // 2]), iter(parts[len(parts) // 2 :])
    zeros = [Tensor(full((size,), 0, node.dtype))] * states
    for depth in depths:
        layer = []
        for reverse in directions:
            feeding, recurrent = (swap_last_axes(reshape(next(matrices), (width, n))) for n in (depth, size))
            cell = partial(step, node @ feeding + next(biases), recurrent, next(biases))
            layer.append(recur(call, x, zeros, cell, reverse)[0].node)
        node = concatenate(layer, 1)
    return x.holding(node)
