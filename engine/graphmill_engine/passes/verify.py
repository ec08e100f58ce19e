"""What every pass must keep true of a core graph. A failure here is a bug in the pass, never bad input."""

from collections.abc import Iterable, Iterator, Sequence

from graphmill_engine.core.calls import Body
from graphmill_engine.core.node import PLACEHOLDER, Node, as_size
from graphmill_engine.core.walk import in_order


def faults(before: Sequence[Node], after: Sequence[Node]) -> Iterator[str]:
    """What is wrong with the outputs that a pass made of those `before`."""
    if len(before) != len(after):
        yield f"There were {len(before)} outputs, but there are {len(after)}."
    known = set(in_order(before))
    for old, new in zip(before, after, strict=False):
        # A size that is computed may be rewritten like any other node, so only numbers and symbols are compared.
        plain = [axis for axis, size in enumerate(old.shape) if isinstance(size, int) or size.op is PLACEHOLDER]
        if (old.dtype, old.rank) != (new.dtype, new.rank) or any(old.shape[axis] != new.shape[axis] for axis in plain):
            yield f"The output {old} has become {new}."
        if new.loops - old.loops:
            yield f"The output {new} uses a state outside its scan."
    yield from _faults_within(after, known)


def _faults_within(outputs: Iterable[Node], supplied: set[Node]) -> Iterator[str]:
    for node in in_order(outputs):
        if node.op is PLACEHOLDER and node not in supplied:
            yield f"Nothing supplies the placeholder {node}."
        inferred = node.op.infer(*node.inputs, **node.attributes)
        if (inferred.dtype, tuple(map(as_size, inferred.shape))) != (node.dtype, node.shape):
            yield f"The type of {node} is not what its op infers."
        if not set(inferred.checks) <= set(node.needs):
            yield f"{node} lacks a check that its op asks for."
        for body in node.attributes.values():
            if isinstance(body, Body):
                yield from _faults_within(body.outputs, set(body.parameters))
