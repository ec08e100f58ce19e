"""Masked loads, kept clear of a fault in LLVM 22.

Without AVX-512, x86 holds a mask in an ordinary vector. If LLVM finds out only late that a register of it is empty, it
loads every lane all the same, or stops the process on an assertion. Behind a fence it can find out nothing.
"""

from graphmill_engine.targets.cpu.ir import Type, Value
from graphmill_engine.targets.cpu.processor import Processor

_MASK_ELEMENTS = {
    "float": ("i32", "float"),
    "i32": ("i32", "float"),
    "double": ("i64", "double"),
    "i64": ("i64", "double"),
}
"""For each element that AVX can load under a mask, the integer and the float of its width."""


def needs_fence(processor: Processor) -> bool:
    return processor.is_x86 and not processor.has("avx512f")


def load_masked(type: Type, address: Value, mask: Value | None, fill: float, processor: Processor) -> Value:
    """`Function.load`, for any mask and any width."""
    function = address.function
    if mask is not None and needs_fence(processor) and type.element in _MASK_ELEMENTS:
        integer, real = _MASK_ELEMENTS[type.element]
        signs = mask.convert("sext", integer).convert("bitcast", real)  # Only floats can be fenced.
        mask = function.intrinsic("arithmetic.fence", signs).convert("bitcast", integer) < 0
    return function.load(type, address, mask, fill)
