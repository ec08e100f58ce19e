"""Native code that turns the numbers of CTF fields into arrays.

It accepts plain decimal notation only, and gives up on anything else: the caller then reads the same text in Python,
which knows the rarer spellings and words the errors.
"""

import ctypes
import enum
import functools
from typing import Any, NamedTuple

import numpy as np

from graphmill_engine.core.values import may_hold_rounded_integers
from graphmill_engine.data.blocks import Array

_LARGEST_POWER = 280
_POWERS = np.array([float(10**exponent) for exponent in range(_LARGEST_POWER + 1)])

# The cursor moves only over digits, blanks and the punctuation of a number, and the text ends with a line feed, so no
# read passes the end. Writes are checked against the capacity.
_CODE = f"""
define internal i8 @peek(ptr %cursor) alwaysinline {{
  %at = load ptr, ptr %cursor
  %byte = load i8, ptr %at
  ret i8 %byte
}}

; Step over the next byte if it is one of two.
define internal i1 @accept(ptr %cursor, i8 %one, i8 %other) alwaysinline {{
  %byte = call i8 @peek(ptr %cursor)
  %is_one = icmp eq i8 %byte, %one
  %is_other = icmp eq i8 %byte, %other
  %found = or i1 %is_one, %is_other
  %step = zext i1 %found to i64
  %at = load ptr, ptr %cursor
  %next = getelementptr i8, ptr %at, i64 %step
  store ptr %next, ptr %cursor
  ret i1 %found
}}

; Step over a sign, and say whether it was a minus.
define internal i1 @sign(ptr %cursor) alwaysinline {{
  %byte = call i8 @peek(ptr %cursor)
  call i1 @accept(ptr %cursor, i8 {ord("+")}, i8 {ord("-")})
  %minus = icmp eq i8 %byte, {ord("-")}
  ret i1 %minus
}}

; Append digits to an integer and return their number. Those past the 18th only add to `dropped`.
define internal i64 @digits(ptr %cursor, ptr %integer, ptr %dropped) alwaysinline {{
entry:
  br label %look
look:
  %count = phi i64 [0, %entry], [%more, %advance]
  %byte = call i8 @peek(ptr %cursor)
  %digit = sub i8 %byte, {ord("0")}
  %is_digit = icmp ult i8 %digit, 10
  br i1 %is_digit, label %found, label %done
found:
  %old = load i64, ptr %integer
  %fits = icmp ult i64 %old, {10**17}
  br i1 %fits, label %append, label %drop
append:
  %shifted = mul i64 %old, 10
  %wide = zext i8 %digit to i64
  %new = add i64 %shifted, %wide
  store i64 %new, ptr %integer
  br label %advance
drop:
  %before = load i64, ptr %dropped
  %after = add i64 %before, 1
  store i64 %after, ptr %dropped
  br label %advance
advance:
  %at = load ptr, ptr %cursor
  %next = getelementptr i8, ptr %at, i64 1
  store ptr %next, ptr %cursor
  %more = add i64 %count, 1
  br label %look
done:
  ret i64 %count
}}

define internal i1 @index(ptr %cursor, ptr %result) alwaysinline {{
  %integer = alloca i64
  %dropped = alloca i64
  store i64 0, ptr %integer
  store i64 0, ptr %dropped
  %count = call i64 @digits(ptr %cursor, ptr %integer, ptr %dropped)
  %value = load i64, ptr %integer
  store i64 %value, ptr %result
  %extra = sub i64 %count, 1
  %valid = icmp ult i64 %extra, 18
  ret i1 %valid
}}

; The result is correctly rounded if the mantissa is below 2^53 and the power at most 22; else within two last places.
define internal i1 @number(ptr %cursor, ptr %result, ptr %powers, i64 %top_mantissa, i64 %top_power) alwaysinline {{
entry:
  %integer = alloca i64
  %dropped = alloca i64
  %written = alloca i64
  store i64 0, ptr %integer
  store i64 0, ptr %dropped
  %negative = call i1 @sign(ptr %cursor)
  %whole = call i64 @digits(ptr %cursor, ptr %integer, ptr %dropped)
  %has_point = call i1 @accept(ptr %cursor, i8 {ord(".")}, i8 {ord(".")})
  br i1 %has_point, label %fraction, label %marker
fraction:
  %after_point = call i64 @digits(ptr %cursor, ptr %integer, ptr %dropped)
  br label %marker
marker:
  %places = phi i64 [0, %entry], [%after_point, %fraction]
  %has_exponent = call i1 @accept(ptr %cursor, i8 {ord("e")}, i8 {ord("E")})
  br i1 %has_exponent, label %exponent, label %check
exponent:
  %downwards = call i1 @sign(ptr %cursor)
  %exponent_valid = call i1 @index(ptr %cursor, ptr %written)
  %up = load i64, ptr %written
  %down = sub i64 0, %up
  %signed = select i1 %downwards, i64 %down, i64 %up
  br i1 %exponent_valid, label %check, label %fail
check:
  %stated = phi i64 [0, %marker], [%signed, %exponent]
  %lost = load i64, ptr %dropped
  %shift = sub i64 %lost, %places
  %power = add i64 %stated, %shift
  %small = icmp slt i64 %power, 0
  %opposite = sub i64 0, %power
  %magnitude = select i1 %small, i64 %opposite, i64 %power
  %mantissa = load i64, ptr %integer
  %count = add i64 %whole, %places
  %has_digits = icmp ne i64 %count, 0
  %power_fits = icmp ule i64 %magnitude, %top_power
  %mantissa_fits = icmp ule i64 %mantissa, %top_mantissa
  %fits = and i1 %power_fits, %mantissa_fits
  %valid = and i1 %has_digits, %fits
  br i1 %valid, label %convert, label %fail
convert:
  %place = getelementptr double, ptr %powers, i64 %magnitude
  %scale = load double, ptr %place
  %unscaled = sitofp i64 %mantissa to double
  %divided = fdiv double %unscaled, %scale
  %multiplied = fmul double %unscaled, %scale
  %positive = select i1 %small, double %divided, double %multiplied
  %negated = fneg double %positive
  %value = select i1 %negative, double %negated, double %positive
  store double %value, ptr %result
  ret i1 true
fail:
  ret i1 false
}}

; Return the number of items in all the fields, or -1. `ends` gets the running count after each field.
define i64 @scan(ptr %text, ptr %starts, i64 %fields, i64 %kind, i64 %capacity, ptr %indices, ptr %values, ptr %ends,
                 ptr %powers, i64 %top_mantissa, i64 %top_power) {{
entry:
  %cursor = alloca ptr
  br label %next_field
next_field:
  %field = phi i64 [0, %entry], [%following, %close]
  %total = phi i64 [0, %entry], [%item, %close]
  %finished = icmp eq i64 %field, %fields
  br i1 %finished, label %done, label %open
open:
  %start_place = getelementptr i64, ptr %starts, i64 %field
  %start = load i64, ptr %start_place
  %first = getelementptr i8, ptr %text, i64 %start
  store ptr %first, ptr %cursor
  br label %look
look:
  %item = phi i64 [%total, %open], [%item, %blank], [%counted, %separator]
  %byte = call i8 @peek(ptr %cursor)
  switch i8 %byte, label %room [i8 32, label %blank  i8 9, label %blank  i8 10, label %close  i8 124, label %close]
blank:
  %at = load ptr, ptr %cursor
  %next = getelementptr i8, ptr %at, i64 1
  store ptr %next, ptr %cursor
  br label %look
room:
  %has_room = icmp ult i64 %item, %capacity
  br i1 %has_room, label %begin, label %fail
begin:
  %is_dense = icmp eq i64 %kind, 0
  br i1 %is_dense, label %value, label %position
position:
  %index_place = getelementptr i64, ptr %indices, i64 %item
  %index_valid = call i1 @index(ptr %cursor, ptr %index_place)
  br i1 %index_valid, label %paired, label %fail
paired:
  %is_sparse = icmp eq i64 %kind, 1
  br i1 %is_sparse, label %colon, label %finish
colon:
  %has_colon = call i1 @accept(ptr %cursor, i8 {ord(":")}, i8 {ord(":")})
  br i1 %has_colon, label %value, label %fail
value:
  %value_place = getelementptr double, ptr %values, i64 %item
  %value_valid = call i1 @number(ptr %cursor, ptr %value_place, ptr %powers, i64 %top_mantissa, i64 %top_power)
  br i1 %value_valid, label %finish, label %fail
finish:
  %after = call i8 @peek(ptr %cursor)
  switch i8 %after, label %fail [i8 32, label %separator  i8 9, label %separator
                                 i8 10, label %separator  i8 124, label %separator]
separator:
  %counted = add i64 %item, 1
  br label %look
close:
  %end_place = getelementptr i64, ptr %ends, i64 %field
  store i64 %item, ptr %end_place
  %following = add i64 %field, 1
  br label %next_field
done:
  ret i64 %total
fail:
  ret i64 -1
}}
"""


class Kind(enum.IntEnum):
    NUMBERS = 0
    PAIRS = 1
    """Written `index:number`."""
    INDICES = 2


class Fields(NamedTuple):
    """The items of some fields, one field after another."""

    counts: Array
    indices: Array
    values: Array


@functools.cache
def _compiled() -> tuple[Any, Any]:
    """The function, and the engine that owns its code."""
    import llvmlite.binding as llvm  # It is slow to import.

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
    module = llvm.parse_assembly(_CODE)
    module.verify()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    signature = ctypes.CFUNCTYPE(integer, *[pointer] * 2, *[integer] * 3, *[pointer] * 4, *[integer] * 2)
    return signature(engine.get_function_address("scan")), engine


def scan(text: bytes, starts: Array, kind: Kind, exact: bool = False) -> Fields | None:
    """Read the fields that begin at `starts` and end at a bar or a line feed. `exact` asks for float64's last bit."""
    starts = np.ascontiguousarray(starts, np.int64)
    if not text.endswith(b"\n") or (starts.size and not 0 <= starts.min() <= starts.max() < len(text)):
        return None
    capacity = len(text) // 2
    indices = np.empty(capacity if kind != Kind.NUMBERS else 0, np.int64)
    values = np.empty(capacity if kind != Kind.INDICES else 0, np.float64)
    ends = np.zeros(len(starts) + 1, np.int64)
    arrays = (array.ctypes.data for array in (indices, values, ends[1:], _POWERS))
    bounds = (2**53, 22) if exact else (10**18, _LARGEST_POWER)
    total = _compiled()[0](text, starts.ctypes.data, len(starts), kind, capacity, *arrays, *bounds)
    if total < 0 or (exact and may_hold_rounded_integers(values[:total])):
        return None
    return Fields(np.diff(ends), indices[:total].copy(), values[:total])
