"""A proof that evaluating a whole gives the same as evaluating its parts, and joining the results.

The parts are requests when they are batched, and chunks of time when a sequence is streamed. Each node gets a
fact that relates its value for the whole to its values for the parts. An op with no rule here proves nothing.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TypeAlias, TypeVar

from graphmill_engine.core import sizes
from graphmill_engine.core.calls import Body
from graphmill_engine.core.indexing import EMPTY_AXIS
from graphmill_engine.core.node import INT64, Node, Size, as_node, nodes_in
from graphmill_engine.core.sequences import locate_rows
from graphmill_engine.core.walk import in_order


class Whole(Enum):
    SHARED = auto()
    """The same for the whole and for every part."""
    COUNT = auto()
    """A size that is the sum of the parts' sizes."""
    SIZES = auto()
    """Some other function of the sizes alone. Only a check may use it."""
    CHECKED = auto()
    """A check that passes for the whole only if it would for every part."""
    CALLED = auto()
    """A host call that treats each sequence alone, on sequences that each lie within one part."""
    LATEST = auto()
    """The value for the last part."""


@dataclass(frozen=True)
class Joined:
    """The parts' values, concatenated on `axis`."""

    axis: int
    offset: Size | None = None
    """For positions: each part's values are raised by this size, summed over the parts before it."""
    packed: bool = False
    """Whether those positions come from a packing. Our arithmetic on these stays within a sequence; a user's
    arithmetic on other positions could reach into a neighbour's rows."""


@dataclass(frozen=True)
class Mixed:
    """Nothing is known, because of `culprit`."""

    culprit: Node


Fact: TypeAlias = Whole | Joined | Mixed
SHARED, COUNT, SIZES, CHECKED, CALLED, LATEST = Whole

MOST_ROWS = 1 << 24
"""The facts hold for a whole with fewer rows than this, since a float32 may hold a row's position."""

_Function = TypeVar("_Function", bound=Callable[..., object])
_PER_SEQUENCE: set[object] = {locate_rows}


def per_sequence(function: _Function) -> _Function:
    """Declare that a host function treats each sequence alone, and returns arrays in the sequences' order."""
    _PER_SEQUENCE.add(function)
    return function


class Proof:
    """The facts that follow from those `given` for placeholders. `packed` are the row counts of packings.

    `absent` are optional inputs that no part gives, and that are therefore empty.
    """

    def __init__(self, given: Mapping[Node, Fact], packed: Iterable[Node] = (), absent: Iterable[Node] = ()) -> None:
        self.absent = set(absent)
        self.facts = dict(given)
        self.packed = set(packed)
        self.checks: list[Node] = []
        """Checks on sizes that the whole could pass although a part fails: each part must pass them itself."""

    def extend(self, outputs: Iterable[Node]) -> None:
        for node in in_order(outputs, lambda node: node not in self.facts):
            self.facts[node] = self.deduce(node) or Mixed(node)

    def of(self, size: Size) -> Fact:
        return self.facts[size] if isinstance(size, Node) else SHARED

    def deduce(self, node: Node) -> Fact | None:
        name = node.op.name
        if name == "with_gradient":
            return self.facts[node.inputs[0]]
        known = [self.facts[need] for need in node.needs]
        if mixed := next((fact for fact in known if isinstance(fact, Mixed)), None):
            return mixed
        if name == "placeholder":
            return None
        if all(fact is SHARED or fact is CHECKED for fact in known):
            return SHARED
        if name == "checked":
            return self.facts[node.inputs[0]]
        if name == "require":
            return self._require(node)
        if self._is_count(node):
            return COUNT
        if name == "host" and node["function"] in _PER_SEQUENCE:
            return CALLED if all(self.facts[x] == Joined(0) or x in self.absent for x in node.inputs) else None
        counted = [axis for axis, size in enumerate(node.shape) if self.of(size) is not SHARED]
        if not counted:
            from_sizes = all(fact in (SHARED, COUNT, SIZES, CHECKED) for fact in known)
            calls = name in ("host", "scan") or any(isinstance(value, Body) for value in node.attributes.values())
            return SIZES if from_sizes and not calls and not node.loops else None
        if len(counted) > 1 or self.of(node.shape[counted[0]]) is not COUNT:
            return None
        geometry = [value for key, value in node.attributes.items() if key not in ("shape", "size", "rows")]
        if any(self.facts[size] is not SHARED for size in nodes_in(tuple(geometry))):
            return None
        if name != "result" and any(self.facts[x] is not SHARED and not self.joined(x) for x in node.inputs):
            return None
        fact = (_elementwise if node.op.elementwise else _RULES.get(name, _unknown))(self, node, counted[0])
        return fact if fact and fact.axis == counted[0] else None

    def joined(self, node: Node) -> Joined | None:
        fact = self.facts[node]
        return fact if isinstance(fact, Joined) else None

    def _require(self, node: Node) -> Fact | None:
        fact = self.facts[node.inputs[0]]
        # Indices that stay within their part find its axis empty only if it is so in that part.
        if fact is SIZES and node["message"] != EMPTY_AXIS:
            self.checks.append(node.inputs[0])
        return CHECKED if fact in (SHARED, SIZES) or (isinstance(fact, Joined) and fact.offset is None) else None

    def _is_count(self, node: Node) -> bool:
        name = node.op.name
        if name == "reduce" and node["kind"] == "sum" and node.dtype == INT64 and node.shape == (1,):
            return self.facts[node.inputs[0]] == Joined(0)  # Such as the rows that some lengths add up to.
        if name not in ("polynomial", "distinct", "reshape") or node.shape:
            return False
        terms = list(sizes.terms_of(node)) if name == "polynomial" else [node.inputs]
        return all([self.facts[size] for size in term if self.facts[size] is not SHARED] == [COUNT] for term in terms)


def _unknown(proof: Proof, node: Node, axis: int) -> None:
    return None


def _aligned(proof: Proof, operand: Node, rank: int, axis: int) -> bool:
    """Whether an operand that broadcasts to `rank` axes is joined on `axis`, or is the same all along it."""
    own = axis - (rank - operand.rank)
    if fact := proof.joined(operand):
        return fact.axis == own
    return own < 0 or operand.shape[own] == 1


def _elementwise(proof: Proof, node: Node, axis: int) -> Joined | None:
    if not all(_aligned(proof, operand, node.rank, axis) for operand in node.inputs):
        return None
    name, facts = node.op.name, [proof.joined(operand) or Joined(axis) for operand in node.inputs]
    if all(fact.offset is None for fact in facts):
        return Joined(axis)
    if name in ("cast", "rint", "floor") and node.dtype.itemsize >= 4:
        # CNTK hands positions around as floats, where a user's arithmetic can reach them.
        return Joined(axis, facts[0].offset)
    if len(facts) < 2 or (name == "select" and facts[0].offset is not None):
        return None
    left, right = facts[-2:]
    if left.offset is right.offset:
        if name in ("select", "maximum", "minimum"):
            return Joined(axis, left.offset, left.packed and right.packed)
        return Joined(axis) if name in ("subtract", "equal", "less", "less_equal") else None
    position, plain, other = (left, right, node.inputs[-1]) if right.offset is None else (right, left, node.inputs[-2])
    if plain.offset is not None or not position.packed or position.offset is None:
        return None
    if name == "add" or (name == "subtract" and position is left):
        return Joined(axis, position.offset, packed=True)
    if name == "multiply" and proof.facts[other] is SHARED and sizes.is_size(other):
        return Joined(axis, sizes.product([position.offset, other]), packed=True)
    return None


def _iota(proof: Proof, node: Node, axis: int) -> Joined:
    size = as_node(node["size"])
    return Joined(0, size, packed=size in proof.packed or size.op.name == "distinct")


def _located(proof: Proof, node: Node, axis: int) -> Joined | None:
    (call,) = node.inputs
    if proof.facts[call] is not CALLED:
        return None
    if call["function"] is not locate_rows:
        return Joined(0)
    starts_then_owners = dict(call["parameters"])["rows"], call.inputs[0].shape[0]
    return Joined(0, starts_then_owners[node["index"]], packed=True) if node["index"] < 2 else Joined(0)


def _reshape(proof: Proof, node: Node, axis: int) -> Joined | None:
    (x,) = node.inputs
    fact = proof.joined(x)
    if fact and sizes.product(x.shape[: fact.axis]) == sizes.product(node.shape[:axis]):
        return replace(fact, axis=axis)
    return None


def _transpose(proof: Proof, node: Node, axis: int) -> Joined | None:
    fact = proof.joined(node.inputs[0])
    return fact and replace(fact, axis=node["order"].index(fact.axis))


def _broadcast(proof: Proof, node: Node, axis: int) -> Joined | None:
    (x,) = node.inputs
    if not _aligned(proof, x, node.rank, axis):
        return None
    if (fact := proof.joined(x)) is None:
        return Joined(axis)
    # A part must not stretch its one row where the whole would not.
    same = sizes.equal_sizes(x.shape[fact.axis], node.shape[axis])
    if isinstance(same, Node):
        proof.extend([same])
        proof.checks.append(same)
        same = proof.facts[same] is SIZES
    return replace(fact, axis=axis) if same else None


def _along_other_axes(touched: Callable[[Node, int], bool]) -> Callable[[Proof, Node, int], Joined | None]:
    """The rule for an op that treats each position of an axis alone, unless `touched(node, axis)`."""

    def rule(proof: Proof, node: Node, axis: int) -> Joined | None:
        alike = all(proof.facts[x] == Joined(axis) for x in node.inputs)
        return Joined(axis) if alike and not touched(node, axis) else None

    return rule


def _is_cut(node: Node, axis: int) -> bool:
    return (node["starts"][axis], node["steps"][axis], node.shape[axis]) != (0, 1, node.inputs[0].shape[axis])


def _matmul(proof: Proof, node: Node, axis: int) -> Joined | None:
    left, right = node.inputs
    if axis < node.rank - 2:
        fits = _aligned(proof, left, node.rank, axis) and _aligned(proof, right, node.rank, axis)
    else:
        rows, weights = (left, right) if axis == node.rank - 2 else (right, left)
        fits = proof.facts[weights] is SHARED and _aligned(proof, rows, node.rank, axis)
    plain = all((proof.joined(x) or Joined(0)).offset is None for x in node.inputs)
    return Joined(axis) if fits and plain else None


def _convolution(proof: Proof, node: Node, axis: int) -> Joined | None:
    return Joined(0) if [proof.facts[x] for x in node.inputs] == [Joined(0), SHARED] else None


def _gathered(proof: Proof, x: Node, indices: Node, along: int) -> Joined | None:
    source, chooser = proof.joined(x), proof.joined(indices)
    if source is None:
        return Joined(along + chooser.axis) if chooser and chooser.offset is None else None
    if chooser is None:
        if source.axis == along:
            return None
        return source if source.axis < along else replace(source, axis=source.axis + indices.rank - 1)
    own_rows = source.axis == along and chooser.offset is x.shape[along]
    return replace(source, axis=along + chooser.axis) if own_rows else None


def _gather(proof: Proof, node: Node, axis: int) -> Joined | None:
    x, indices = node.inputs
    return _gathered(proof, x, indices, node["axis"])


def _scatter(proof: Proof, node: Node, axis: int) -> Joined | None:
    base, indices, updates = node.inputs
    fits = proof.facts[base] == Joined(axis) and proof.facts[updates] == _gathered(proof, base, indices, node["axis"])
    return Joined(axis) if fits else None


def _scan(proof: Proof, node: Node, axis: int) -> Joined | None:
    return Joined(0) if all(proof.facts[x] == Joined(0) for x in node.inputs) else None


_RULES: dict[str, Callable[[Proof, Node, int], Joined | None]] = {
    "iota": _iota,
    "result": _located,
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "slice": _along_other_axes(_is_cut),
    "pad": _along_other_axes(lambda node, axis: (node["before"][axis], node["after"][axis]) != (0, 0)),
    **dict.fromkeys(("windows", "fold", "reduce"), _along_other_axes(lambda node, axis: axis in node["axes"])),
    **dict.fromkeys(
        ("concatenate", "argreduce", "argsort", "cumulative_sum"),
        _along_other_axes(lambda node, axis: axis == node["axis"]),
    ),
    "matmul": _matmul,
    "convolution": _convolution,
    "gather": _gather,
    "scatter": _scatter,
    "state": lambda proof, node, axis: Joined(0),
    "scan": _scan,
}
