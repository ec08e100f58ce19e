"""The multiply-add instructions of each processor, and the operand types that they take."""

from graphmill_engine.compiler.products import Multiplication, Product
from graphmill_engine.core.node import FLOAT16, INT8, INT16, INT32, UINT8, DType
from graphmill_engine.targets.cpu import operations
from graphmill_engine.targets.cpu.ir import Type, Value
from graphmill_engine.targets.cpu.processor import Processor

_PAIRED_PRODUCTS = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
"""By the lanes of the sums: two products of int16 values, added exactly."""


def choose_multiplication(product: Product, processor: Processor) -> Multiplication:
    """Weights stay as narrow as they are, and are widened in registers."""
    if product.sums == INT32 and {product.left, product.right} <= {INT8, UINT8, INT16} and processor.has_int16_pairs:
        return Multiplication(INT16, product.right if product.has_weights else INT16, group=2)
    is_half = product.has_weights and product.right == FLOAT16 and product.sums.itemsize == 4
    return Multiplication(product.sums, product.right if is_half else product.sums)


def load_right(address: Value, mask: Value | None, how: Multiplication, lanes: int) -> Value:
    """A vector of columns, each with its `group` of values, in the type of the left operand."""
    stored = Type(operations.element_of(how.right), lanes * how.group)
    return operations.convert(address.function.load(stored, address, mask), how.right, how.left)


def load_left(address: Value, how: Multiplication, lanes: int) -> Value:
    """One `group` of values, repeated for each column."""
    function, element = address.function, operations.element_of(how.left)
    if how.group == 1:
        return function.splat(function.load(Type(element), address), lanes)
    words, values = function.splat(function.load(Type("i32"), address), lanes), Type(element, lanes * how.group)
    return function.emit(values, f"bitcast {words} to {values}")


def multiply_add(left: Value, right: Value, total: Value, how: Multiplication, sums: DType) -> Value:
    function = total.function
    if how.group == 2:
        return total + function.call(total.type, _PAIRED_PRODUCTS[total.type.lanes], left, right)
    return function.fma(left, right, total) if sums.kind == "f" else total + left * right
