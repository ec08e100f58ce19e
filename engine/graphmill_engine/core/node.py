"""The core graph's one node type, and the ops that make nodes.

Nodes are immutable and interned: building the same computation twice gives the same object, so common
subexpressions cost nothing and `is` compares sizes. Rank and dtype are static; a dimension is an integer or a
scalar int64 node.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from graphmill_engine.support.bulk import remembered, remembered_answers
from graphmill_engine.support.errors import ModelError, ShapeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = Any
"""A numpy or CuPy array."""

BOOL, INT8, UINT8, INT16, INT32, INT64 = map(np.dtype, ("bool", "int8", "uint8", "int16", "int32", "int64"))
FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("float16", "float32", "float64"))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
STRING = np.dtype(object)
"""See `strings.py`."""
SEVERAL = np.dtype([("results", object)])
"""Stands for the dtype of a node that has several results, of which `result` picks one. No tensor has it."""
SMALL = 64
"""Constants of up to this many elements are interned by value, and integer ones are folded as nodes are made."""


class Type(NamedTuple):
    """What an op's type rule finds. `checks` are nodes that raise at run time if the sizes do not fit."""

    dtype: DType
    shape: Shape
    checks: tuple[Node, ...] = ()


@dataclass(frozen=True, eq=False)
class Op:
    """An op's rules. Each takes the operands, then the attributes by keyword.

    `infer` may look only at the operands' dtypes and shapes, since its answer is used again for others like them.
    `kernel` gets the array module first, and integers in place of the size nodes among the attributes.
    `gradient(node, cotangent)` returns a cotangent, or None, for each operand.
    `simplify` may return an equivalent node, which is then used in place of a new one.
    `definition` builds an elementwise op from others, so that no target has to know it.
    """

    name: str
    infer: Callable[..., Type]
    kernel: Callable[..., Array]
    gradient: Callable[[Node, Node], Sequence[Node | None]] | None = None
    simplify: Callable[..., Node | None] | None = None
    elementwise: bool = False
    definition: Callable[..., Node] | None = None

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Operand, **attributes: Any) -> Node:
        inputs = _as_nodes(operands)
        for name, value in attributes.items():
            attributes[name] = _plain(value)
        return self.make(inputs, MappingProxyType(attributes) if attributes else _NO_ATTRIBUTES)

    def make(self, inputs: tuple[Node, ...], attributes: Mapping[str, Any], like: Node | None = None) -> Node:
        """Call it with nodes, and another node's attributes. `like` is known to have the same type and checks."""
        if self.simplify:
            simpler = self.simplify(*inputs, **attributes) if attributes else self.simplify(*inputs)
            if simpler is not None:
                return simpler
        listed = tuple(sorted(attributes.items())) if attributes else ()
        key = (self, listed, *map(id, inputs))
        if (node := _interned.get(key)) is not None:
            return node
        if like is not None:
            node = Node(self, inputs, attributes, like, like.needs[len(inputs) :])
        elif (answers := remembered_answers()) is None:
            node = Node(self, inputs, attributes, *self._infer(inputs, attributes))
        else:
            question = (self, listed, *map(_type_of, inputs))
            if (found := answers.get(question)) is None:
                found = answers[question] = self._infer(inputs, attributes)
            node = Node(self, inputs, attributes, *found)
        if node.fixed and _folds(node):
            with np.errstate(all="ignore"):
                return constant(self.kernel(np, *(operand.value for operand in inputs), **attributes), node.dtype)
        return _intern(key, node)

    def _infer(self, inputs: Sequence[Node], attributes: Mapping[str, Any]) -> tuple[Type, tuple[Node, ...]]:
        """A node's type, and the sizes and checks that it needs."""
        if self.name not in _TAKE_STRINGS and any(operand.dtype == STRING for operand in inputs):
            raise ModelError("Expected numbers, but got strings, which can only be moved, chosen and compared.")
        try:
            dtype, shape, checks = self.infer(*inputs, **attributes)
        except ShapeError as error:
            error.core_op = self.name
            raise
        shape = _plain(shape)
        return Type(dtype, shape), tuple(dict.fromkeys(nodes_in((*attributes.values(), shape, checks))))


OPS: dict[str, Op] = {}
_type_of = attrgetter("dtype", "shape")
_interned: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_interning = threading.RLock()
_NO_ATTRIBUTES: Mapping[str, Any] = MappingProxyType({})
_origin: ContextVar[str] = ContextVar("origin", default="")
_NO_LOOPS: frozenset[object] = frozenset()
_TAKE_STRINGS = frozenset(
    {"branch", "broadcast", "checked", "concatenate", "copy", "equal", "gather", "host", "loop", "reshape", "select"}
    | {"slice", "transpose", "with_gradient"}
)
_VARYING = ("placeholder", "state", "distinct")


class Node:
    """One value of the core graph. Make one by calling an Op."""

    __slots__ = ("__weakref__", "attributes", "dtype", "fixed", "inputs", "loops", "needs", "op", "origin", "shape")
    __array_ufunc__ = None  # So that `numpy_scalar * node` comes to us.

    def __init__(
        self,
        op: Op,
        inputs: tuple[Node, ...],
        attributes: Mapping[str, Any],
        typed: Type | Node,
        sizes: tuple[Node, ...] = (),
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attributes = attributes
        self.dtype: DType = typed.dtype
        self.shape: Shape = typed.shape
        self.needs = needs = inputs + sizes
        """What must be evaluated first: the operands, then sizes and checks."""
        fixed, loops = op.name not in _VARYING, _NO_LOOPS
        for need in needs:
            if not need.fixed:
                fixed = False
                if need.loops:
                    loops |= need.loops
        self.fixed: bool = fixed
        """Whether it is computed from constants alone."""
        self.origin = "" if self.fixed else _origin.get()  # Fixed nodes may be shared with other graphs.
        """The user's name for the node that this one was made for."""
        if op.name == "state":
            loops |= {attributes["loop"]}
        elif op.name == "scan":
            loops -= {attributes["loop"]}
        self.loops: frozenset[object] = loops or _NO_LOOPS
        """The recurrences whose body it is in."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op is CONSTANT

    @property
    def value(self) -> Array:
        """A constant's array."""
        return self.attributes["held"].read()

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.dtype}{show_shape(self.shape)}>"

    def __bool__(self) -> bool:
        raise TypeError("A node has no truth value: it is known only at run time.")

    def __neg__(self) -> Node:
        return OPS["negate"](self)

    def __add__(self, other: Operand) -> Node:
        return _arithmetic("add", self, other)

    def __radd__(self, other: Operand) -> Node:
        return _arithmetic("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return _arithmetic("subtract", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return _arithmetic("subtract", other, self)

    def __mul__(self, other: Operand) -> Node:
        return _arithmetic("multiply", self, other)

    def __rmul__(self, other: Operand) -> Node:
        return _arithmetic("multiply", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return OPS["divide"](self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return OPS["divide"](other, self)

    def __floordiv__(self, other: Operand) -> Node:
        return _arithmetic("floor_divide", self, other)

    def __rfloordiv__(self, other: Operand) -> Node:
        return _arithmetic("floor_divide", other, self)

    def __mod__(self, other: Operand) -> Node:
        return _arithmetic("remainder", self, other)

    def __rmod__(self, other: Operand) -> Node:
        return _arithmetic("remainder", other, self)

    def __matmul__(self, other: Node) -> Node:
        return OPS["matmul"](self, other)

    def __lt__(self, other: Operand) -> Node:
        return _arithmetic("less", self, other)

    def __le__(self, other: Operand) -> Node:
        return _arithmetic("less_equal", self, other)

    def __gt__(self, other: Operand) -> Node:
        return _arithmetic("less", other, self)

    def __ge__(self, other: Operand) -> Node:
        return _arithmetic("less_equal", other, self)

    def __and__(self, other: Operand) -> Node:
        return OPS["bitwise_and"](self, other)

    def __or__(self, other: Operand) -> Node:
        return OPS["bitwise_or"](self, other)

    def __invert__(self) -> Node:
        return OPS["invert"](self)


Size: TypeAlias = int | Node
Shape: TypeAlias = tuple[Size, ...]
Operand: TypeAlias = Node | float | int | bool


@dataclass(frozen=True, eq=False)
class Held:
    """An array as an attribute: compared by identity."""

    array: Array
    fill: Callable[[], None] | None = None
    """If the array's values are computed only once they are needed: does that, unless it has been done."""

    def read(self) -> Array:
        if self.fill:
            self.fill()
        return self.array


CONSTANT = Op(
    "constant", lambda held: Type(held.array.dtype, held.array.shape), lambda xp, held: xp.asarray(held.read())
)


def _unbound(xp: Any, **attributes: Any) -> Array:
    raise AssertionError("A placeholder is given a value, never computed.")


PLACEHOLDER = Op("placeholder", lambda key, dtype, shape: Type(dtype, shape), _unbound)
STATE = Op("state", lambda loop, index, dtype, shape: Type(dtype, shape), _unbound)


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Node:
    """A node for an array, which is not copied and must not change afterwards."""
    array = np.asarray(value, dtype)
    key = (array.dtype, array.shape, array.tobytes() if array.size <= SMALL else id(array))
    if (node := _interned.get(key)) is not None:
        return node
    held = Held(array.copy() if array.size <= SMALL else array)
    return _intern(key, Node(CONSTANT, (), MappingProxyType({"held": held}), CONSTANT.infer(held)))


def promised_constant(array: Array, fill: Callable[[], None]) -> Node:
    """A node for a large, new array. `fill` writes its values, and is called whenever they are asked for."""
    held = Held(array, fill)
    node = Node(CONSTANT, (), MappingProxyType({"held": held}), CONSTANT.infer(held))
    return _intern((array.dtype, array.shape, id(array)), node)


def placeholder(dtype: DTypeLike, shape: Sequence[Size]) -> Node:
    """A new value that is supplied for each run."""
    return PLACEHOLDER(key=object(), dtype=np.dtype(dtype), shape=shape)


def as_size(size: Size) -> Size:
    """The integer that a size stands for, where that is known."""
    if type(size) is int or (type(size) is Node and size.op is not CONSTANT):
        return size
    return _plain(size)  # type: ignore[no-any-return]


def as_node(size: Size) -> Node:
    return size if isinstance(size, Node) else constant(size, INT64)


def is_scalar(node: Node, value: float) -> bool:
    """Whether the node is a constant of one element with this value."""
    return node.is_constant and node["held"].array.size == 1 and bool(node.value.item() == value)


def show_shape(shape: Sequence[Size | None]) -> str:
    return "[" + ", ".join(str(size) if isinstance(size, int) else "?" for size in shape) + "]"


def nodes_in(value: Any) -> Iterator[Node]:
    """The nodes in an attribute."""
    if isinstance(value, Node):
        yield value
    elif type(value) is tuple:
        for item in value:
            if type(item) is Node:
                yield item
            elif type(item) is tuple:
                yield from nodes_in(item)


def map_nodes(value: Any, function: Callable[[Node], Any]) -> Any:
    """An attribute with `function` applied to its nodes."""
    if isinstance(value, Node):
        return function(value)
    return tuple([map_nodes(item, function) for item in value]) if type(value) is tuple else value


class made_for:
    """Attribute the nodes made in this block to the user's node of that name.

    It is entered for every node of a model, for which `contextmanager` is too slow.
    """

    __slots__ = ("_origin", "_token")

    def __init__(self, origin: str) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._token = _origin.set(self._origin)

    def __exit__(self, *error: object) -> None:
        _origin.reset(self._token)


set_origin = _origin.set
"""Inside a `made_for` block: go on to another of the user's nodes."""


def _intern(key: Hashable, node: Node) -> Node:
    with _interning:
        return _interned.setdefault(key, node)


def _plain(value: Any) -> Any:
    """The one spelling of an attribute: tuples for lists, and Python integers for known sizes."""
    kind = type(value)
    if kind is tuple or kind is list or kind is range:
        items = list(value)
        for index, item in enumerate(items):
            if type(item) is not int and (type(item) is not Node or item.op is CONSTANT):
                items[index] = _plain(item)
        return tuple(items)
    if kind is Node:
        return int(value.value) if value.op is CONSTANT and not value.shape and value.dtype == INT64 else value
    return int(value) if isinstance(value, np.integer) else value


def _as_nodes(operands: tuple[Operand, ...]) -> tuple[Node, ...]:
    """Python numbers take the dtype of the last node that is not boolean, or else numpy's default."""
    for operand in operands:
        if type(operand) is not Node:
            break
    else:
        return operands  # type: ignore[return-value]
    nodes = [operand for operand in operands if isinstance(operand, Node)]
    dtype = next((node.dtype for node in reversed(nodes) if node.dtype != BOOL), None)
    with np.errstate(over="ignore"):  # Too large a number is infinite, as a result would be.
        return tuple([operand if isinstance(operand, Node) else constant(operand, dtype) for operand in operands])


def _arithmetic(name: str, left: Operand, right: Operand) -> Node:
    if _may_be_size(left) and _may_be_size(right):
        return _arithmetic_on_sizes(name, left, right)
    return OPS[name](left, right)


def _may_be_size(operand: Operand) -> bool:
    return type(operand) is int or (type(operand) is Node and not operand.shape)


@remembered
def _arithmetic_on_sizes(name: str, left: Operand, right: Operand) -> Node:
    return OPS[name](left, right)


def _folds(node: Node) -> bool:
    """Shape arithmetic folds at once. Floats wait for the optimiser, so that they can be differentiated."""
    if node.dtype.kind not in "iub" or not all(need.is_constant for need in node.needs):
        return False
    if any(operand.value.size > SMALL for operand in node.inputs):
        return False
    count = 1
    for size in node.shape:
        count *= size  # type: ignore[assignment]
    return count <= SMALL
