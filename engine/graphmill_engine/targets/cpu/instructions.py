"""The multiply-add instructions of each processor, and the operand types that they take. The integer ones are exact."""

from graphmill_engine.compiler.products import Multiplication, Product
from graphmill_engine.core.node import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, DType
from graphmill_engine.targets.cpu import operations
from graphmill_engine.targets.cpu.ir import Type, Value
from graphmill_engine.targets.cpu.processor import Processor

_PAIRED_PRODUCTS = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
"""By the lanes of the sums: two products of int16 values, added."""
_PAIRED_BYTES = {16: "llvm.x86.avx2.pmadd.ub.sw", 32: "llvm.x86.avx512.pmaddubs.w.512"}
"""Two products of an unsigned byte and a signed one, added in int16. That saturates, unless the values are small."""
_NARROW_INTEGERS = (INT8, UINT8, INT16)


def _integer_multiplication(product: Product, processor: Processor) -> Multiplication:
    left_bytes = UINT8 if processor.is_x86 else INT8
    right_can_be_bytes = product.right == INT8 or product.right_shifts
    if processor.has_byte_products and right_can_be_bytes and (product.left == left_bytes or product.left_shifts):
        return Multiplication(left_bytes, INT8, group=4)
    left, group = (INT16, 2) if processor.has_int16_pairs else (INT32, 1)
    if not product.has_weights:
        return Multiplication(left, left, group)
    return Multiplication(left, INT8 if product.right == INT16 and right_can_be_bytes else product.right, group)


def choose_multiplication(product: Product, processor: Processor) -> Multiplication:
    """Weights stay as narrow as they are, and are widened in registers."""
    if product.sums == INT32 and product.left in _NARROW_INTEGERS and product.right in _NARROW_INTEGERS:
        return _integer_multiplication(product, processor)
    if product.sums != FLOAT32:
        return Multiplication(product.sums, product.sums)
    is_narrow = product.has_weights and product.right in (FLOAT16, BFLOAT16, *_NARROW_INTEGERS)
    if rounds_to_bfloat16(product.precision, processor) and not (is_narrow and product.right.itemsize == 1):
        return Multiplication(BFLOAT16, BFLOAT16, group=2)
    stays_narrow = is_narrow and operations.has_dtype(product.right, processor)
    return Multiplication(FLOAT32, product.right if stays_narrow else FLOAT32)


def rounds_to_bfloat16(precision: DType | None, processor: Processor) -> bool:
    return precision is not None and precision == BFLOAT16 and processor.has("avx512bf16")


def bitcast(x: Value, element: str, lanes: int) -> Value:
    return x.function.emit(Type(element, lanes), f"bitcast {x} to {Type(element, lanes)}")


def load_right(address: Value, mask: Value | None, how: Multiplication, lanes: int) -> Value:
    """A vector of columns, each with its `group` of values, as wide as those of the left operand."""
    stored = Type(operations.element_of(how.right), lanes * how.group)
    return operations.convert(address.function.load(stored, address, mask), how.right, how.left)


def load_left(address: Value, how: Multiplication, lanes: int) -> Value:
    """One `group` of values, repeated for each column."""
    function, element = address.function, operations.element_of(how.left)
    if how.group == 1:
        return function.splat(function.load(Type(element), address), lanes)
    return bitcast(function.splat(function.load(Type("i32"), address), lanes), element, lanes * how.group)


def add_byte_products(total: Value, first: Value, second: Value, is_x86: bool) -> Value:
    """Adds four products to each int32 sum. The second bytes are signed, and so are the first except on x86."""
    lanes = total.type.lanes
    name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}" if is_x86 else "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return total.function.call(total.type, name, total, first, second)


def paired_bytes(unsigned: Value, signed: Value) -> Value:
    pairs = Type("i16", unsigned.type.lanes // 2)
    return unsigned.function.call(pairs, _PAIRED_BYTES[pairs.lanes], unsigned, signed)


def paired_products(left: Value, right: Value) -> Value:
    sums = Type("i32", left.type.lanes // 2)
    return left.function.call(sums, _PAIRED_PRODUCTS[sums.lanes], left, right)


def settled(total: Value) -> Value:
    """The same value, as of now. LLVM would otherwise regroup integer sums until AVX2's registers overflow."""
    if total.type.lanes * int(total.type.element[1:]) != 256:
        return total
    return total.function.emit(total.type, f'call {total.type} asm sideeffect "", "=x,0"({total})')


def multiply_add(left: Value, right: Value, total: Value, how: Multiplication, sums: DType) -> Value:
    function = total.function
    if how.group == 4:
        return add_byte_products(total, left, right, is_x86=how.left == UINT8)
    if how.left == BFLOAT16:
        pairs = (x.convert("bitcast", "bfloat") for x in (left, right))
        return function.call(total.type, "llvm.x86.avx512bf16.dpbf16ps.512", total, *pairs)
    if how.group == 2:
        return settled(total + paired_products(left, right))
    return function.fma(left, right, total) if sums.kind == "f" else total + left * right
