"""Ops that call something else: a numpy function on the host, or a closed subgraph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill_engine.core.node import (
    INT64,
    PLACEHOLDER,
    SEVERAL,
    Array,
    DType,
    Node,
    Op,
    Size,
    Type,
    map_nodes,
    nodes_in,
    placeholder,
    show_shape,
)
from graphmill_engine.core.sizes import symbol
from graphmill_engine.core.walk import in_order, substitute
from graphmill_engine.support.budget import reserve
from graphmill_engine.support.errors import InputError


def _call_on_host(xp: Any, *arrays: Array, function: Callable[..., Any], parameters: tuple[Any, ...]) -> list[Array]:
    found = function(*(np.asarray(array) if xp is np else xp.asnumpy(array) for array in arrays), **dict(parameters))
    return list(found) if isinstance(found, tuple | list) else [found]


HOST = Op("host", lambda *operands, function, parameters: Type(SEVERAL, ()), _call_on_host)


def _pick(xp: Any, results: Sequence[Array], index: int, dtype: DType, shape: tuple[int, ...]) -> Array:
    found = results[index]
    if getattr(found, "dtype", dtype) != dtype:
        reserve(found.nbytes + found.size * dtype.itemsize, "a result in another data type")
    array = xp.asarray(found, dtype)
    require_declared_shape(array, shape)
    return array


def require_declared_shape(array: Array, shape: tuple[int, ...]) -> None:
    """Native code trusts shapes, so one that was only declared must be checked."""
    if array.shape != shape:
        raise InputError(f"Expected a result of shape {show_shape(shape)}, but got {show_shape(array.shape)}.")


RESULT = Op("result", lambda results, index, dtype, shape: Type(dtype, shape), _pick)
RESULT_SIZE = Op(
    "result_size",
    lambda results, index, axis: Type(INT64, ()),
    lambda xp, results, index, axis: np.asarray(np.shape(results[index])[axis], INT64),
)


def result(call: Node, index: int, dtype: Any, shape: Sequence[Size | None]) -> Node:
    """One of a call's results. A dimension given as None is read from the array at run time."""
    known = [RESULT_SIZE(call, index=index, axis=axis) if size is None else size for axis, size in enumerate(shape)]
    return RESULT(call, index=index, dtype=np.dtype(dtype), shape=known)


def host_call(function: Callable[..., Any], *operands: Node, **parameters: Any) -> Node:
    """`function(*numpy_arrays, **parameters)`, which is pure and returns an array or a tuple of them.

    This is for index bookkeeping and for sequential algorithms that are no composition of array ops.
    Parameters must be hashable; sizes among them arrive as integers. It has no gradient: see `with_gradient`.
    The function reserves its results and its working memory, and reaches a checkpoint often: see `budget.py`.
    """
    return HOST(*operands, function=function, parameters=sorted(parameters.items()))


def host(
    function: Callable[..., Any], dtype: Any, shape: Sequence[Size | None], *operands: Node, **parameters: Any
) -> Node:
    """The only result of a `host_call`."""
    return result(host_call(function, *operands, **parameters), 0, dtype, shape)


@dataclass(frozen=True, eq=False)
class Body:
    """A closed subgraph, as an attribute. A kernel receives it as a function from arrays to a list of arrays."""

    parameters: tuple[Node, ...]
    outputs: tuple[Node, ...]


def opened(body: Body, arguments: Sequence[Node]) -> list[Node]:
    """A body's outputs, built on these nodes in place of its parameters."""
    return substitute(body.outputs, dict(zip(body.parameters, arguments, strict=True)))


def enclose(own: Sequence[Node], outer: Sequence[Node], outputs: Sequence[Node]) -> tuple[Body, list[Node]]:
    """Cut a body out of a graph, and list the outer nodes to pass to it after the values for `own`.

    `own` are placeholders that the op's kernel supplies (with any symbol that only their shapes use). The body
    is cut at the nodes in `outer`, so they are computed once, outside; constants stay inside. Whatever else it
    reaches outside, such as the sizes in those nodes' shapes, is captured too.
    """
    cut = {node for node in outer if not node.fixed} - set(own)
    pending = list(cut)
    while pending:
        new = {size for size in nodes_in(pending.pop().shape) if size not in cut and size not in own}
        cut |= new
        pending += new
    reached = in_order(outputs, lambda node: node not in cut)
    used = [*outputs, *(need for node in reached for need in node.needs)]
    captured = [node for node in used if node in cut or (node.op is PLACEHOLDER and node not in own)]
    inner = {size: symbol() for node in captured for size in nodes_in(node.shape) if size not in own}
    for node in captured:
        if node not in inner:
            inner[node] = placeholder(node.dtype, map_nodes(node.shape, lambda size: inner.get(size, size)))
    closed = substitute([*own, *outputs], inner)
    return Body((*closed[: len(own)], *inner.values()), tuple(closed[len(own) :])), list(inner)
