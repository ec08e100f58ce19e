"""Recognising the epilogues that a library can apply itself: a bias, a residual, a ReLU and a rounding.

cuBLASLt's GELU is left out. It approximates with tanh, and models almost always ask for the exact one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphmill_engine.compiler.kernels import Access, Index, Kernel, Term, row_major
from graphmill_engine.core.node import FLOAT16, FLOAT32, DType, Node, constant
from graphmill_engine.targets.cuda.c_scalars import NARROW_FLOATS
from graphmill_engine.targets.cuda.libraries import Epilogue


class Fused(NamedTuple):
    """A kernel's whole epilogue, and the buffers that it adds. Those are read from their start."""

    epilogue: Epilogue
    bias: Node | None
    residual: Node | None
    sources: dict[Node, Node]
    """For each of those two, the kernel's buffer with the same values. A constant may have been narrowed."""


def in_order(kernel: Kernel, axes: Sequence[int]) -> Index:
    """The position in a contiguous array that has these axes."""
    moving = [axis for axis in axes if kernel.shape[axis] != 1]
    return row_major([Index.of(axis) for axis in moving], [kernel.shape[axis] for axis in moving])


def rounded_type(kernel: Kernel) -> DType:
    """The type of a kernel's result. A float16 model may round to its own type, and then store that as float32."""
    last, narrow = kernel.terms[-1], kernel.operands[0].buffer.dtype
    is_widened = last.op == "cast" and last.dtype == FLOAT32 and kernel.terms[last.operands[0]].dtype == narrow
    return narrow if is_widened and narrow == FLOAT16 else kernel.store.buffer.dtype


def fused_epilogue(kernel: Kernel, order: Sequence[int], takes_wide_bias: bool = False) -> Fused | None:
    """None if there is more to it, or if the kernel does not store its axes in the library's `order`.

    What is added must have the type of the result, unless it is a bias and the library `takes_wide_bias`.
    """
    terms, place, dtype = kernel.terms, in_order(kernel, order), kernel.store.buffer.dtype
    sums, rounded = terms[kernel.anchor_term()].dtype, rounded_type(kernel)
    narrows = sums == FLOAT32 and rounded in NARROW_FLOATS
    if kernel.store.position != place or sums.kind != "f" or not (dtype == sums or narrows):
        return None
    value = terms[-1] if rounded == dtype else terms[terms[-1].operands[0]]
    if value.op == "cast" and narrows:
        value = terms[value.operands[0]]
    others = [terms[number] for number in value.operands if not _is_zero(terms[number])]
    relu = value.op == "maximum" and len(others) == 1
    addends = _addends(terms, others[0] if relu else value, 2)
    loads = [_read_by(terms, term) for term in addends if term.op != "anchor"]
    if len(loads) != len(addends) - 1 or any(term.dtype != sums for term in addends):
        return None
    if relu and not loads:  # A trial shows how a ReLU treats NaN by putting one in what is added.
        return None
    bias_place = Index.of(order[-1])
    found: dict[Index, Node] = {}
    sources = {}
    for access in loads:
        if access is None or access.guards or access.position in found or access.position not in (bias_place, place):
            return None
        buffer = _in_type(access.buffer, dtype)
        if buffer is None and takes_wide_bias and access.position == bias_place and access.buffer.dtype == sums:
            buffer = access.buffer
        if buffer is None:
            return None
        found[access.position], sources[buffer] = buffer, access.buffer
    bias, residual = found.pop(bias_place, None), found.pop(place, None)
    return Fused(
        Epilogue(dtype, None if bias is None else bias.dtype, residual is not None, relu), bias, residual, sources
    )


def _is_zero(term: Term) -> bool:
    return bool(term.op == "literal" and term.detail == 0)


def _addends(terms: Sequence[Term], term: Term, depth: int) -> list[Term]:
    if term.op != "add" or not depth:
        return [term]
    return [addend for number in term.operands for addend in _addends(terms, terms[number], depth - 1)]


def _read_by(terms: Sequence[Term], term: Term) -> Access | None:
    """What a term reads, if it is a load or a widened one."""
    if term.op == "cast" and terms[term.operands[0]].dtype in NARROW_FLOATS:
        term = terms[term.operands[0]]
    return term.detail if term.op == "load" else None


def _in_type(buffer: Node, dtype: DType) -> Node | None:
    """A float16 model's bias has been widened for the sums. It is narrowed again if that changes no value."""
    if buffer.dtype == dtype:
        return buffer
    if not buffer.is_constant:
        return None
    with np.errstate(all="ignore"):
        narrow = buffer.value.astype(dtype)
    return constant(narrow, dtype) if np.array_equal(narrow.astype(buffer.dtype), buffer.value) else None
