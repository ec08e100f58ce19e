"""Running the first layers of an image network one sample at a time.

There a sample's values are larger than the weights, and a batch of them does not fit in any cache. Later layers have
small values and large weights, and are better off with the whole batch.
"""

from collections.abc import Callable, Sequence

from graphmill_engine.compiler.views import VIEWS
from graphmill_engine.core.calls import enclose, result
from graphmill_engine.core.movement import CONCATENATE, PAD, RESHAPE, SLICE, TRANSPOSE, iota, windows
from graphmill_engine.core.node import PLACEHOLDER, Node, Size, made_for, placeholder
from graphmill_engine.core.products import convolution
from graphmill_engine.core.reductions import REDUCE
from graphmill_engine.core.sizes import known_count, symbol
from graphmill_engine.core.walk import in_order, substitute, users_of
from graphmill_engine.passes.loops import LOOP

_LARGE_SAMPLE_BYTES = 384 << 10


def _keeps_samples_apart(node: Node) -> bool:
    """Given that its operands have the batch on axis 0, or are fixed."""
    if any(need is not node.shape[0] for need in node.needs[len(node.inputs) :]):
        return False  # Its other sizes and its checks would be lost.
    if node.op.elementwise:
        return all(x.rank < node.rank or x.shape[0] == 1 if x.fixed else x.rank == node.rank for x in node.inputs)
    if node.op is convolution:
        return node.inputs[1].fixed
    if any(x.fixed for x in node.inputs):
        return False
    if node.op in (REDUCE, windows):
        return 0 not in node["axes"]
    if node.op is TRANSPOSE:
        return bool(node["order"][0] == 0)
    if node.op is SLICE:
        return (node["starts"][0], node["steps"][0]) == (0, 1)
    return node.op in (RESHAPE, PAD, CONCATENATE)


def _find_front(order: Sequence[Node], batch: Size) -> list[Node]:
    """The nodes that are computed from the inputs sample by sample, up to where the samples become small."""
    users = users_of(order)
    apart: set[Node] = set()
    large: set[Node] = set()
    ends: dict[Node, None] = {}
    for node in order:
        if node.fixed or not node.shape or node.shape[0] != batch or not (count := known_count(node.shape[1:])):
            continue
        if node.op is not PLACEHOLDER and not (
            all(x.fixed or x in apart for x in node.inputs) and _keeps_samples_apart(node)
        ):
            continue
        apart.add(node)
        reads_large = any(x in large for x in node.inputs)
        if reads_large if node.op in VIEWS else count * node.dtype.itemsize >= _LARGE_SAMPLE_BYTES:
            large.add(node)
        is_epilogue = (node.op.elementwise or node.op is RESHAPE) and any(
            x in ends and len(users[x]) == 1 for x in node.inputs
        )
        if is_epilogue or (node.op not in (*VIEWS, PLACEHOLDER) and (node in large or reads_large)):
            ends[node] = None
    return in_order(ends, apart.__contains__)


def loop_over_samples(outputs: Sequence[Node], lower: Callable[[Sequence[Node]], Sequence[Node]]) -> list[Node]:
    """`lower` is what the target does to the rest of the graph, and is done to the loop's body too."""
    order = in_order(outputs)
    first = next((node for node in order if node.op is convolution and not node.fixed), None)
    if first is None or (batch := first.shape[0]) == 1:
        return list(outputs)
    front = _find_front(order, batch)
    if first not in front:
        return list(outputs)
    live = symbol()
    inputs = [node for node in front if node.op is PLACEHOLDER]
    inside = {node: placeholder(node.dtype, (live, *node.shape[1:])) for node in inputs}
    for node in front:
        if node not in inside:
            sized = {"shape": (live, *node.shape[1:])} if "shape" in node.attributes else {}
            with made_for(node.origin):
                inside[node] = node.op(*(inside.get(x, x) for x in node.inputs), **{**node.attributes, **sized})
    used = dict.fromkeys((*outputs, *(x for node in order if node not in inside for x in node.inputs)))
    leaving = [node for node in used if node in inside and node.op is not PLACEHOLDER]
    body, _ = enclose([live, *map(inside.__getitem__, inputs)], [], lower([inside[node] for node in leaving]))
    with made_for(first.origin):
        types = [(node.dtype, node.shape) for node in leaving]
        loop = LOOP(iota(size=batch + 1), *inputs, body=body, delays=(), stepped=len(inputs), widest=1, results=types)
        results = {node: result(loop, index, *types[index]) for index, node in enumerate(leaving)}
    return substitute(outputs, results)
