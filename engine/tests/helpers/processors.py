"""Every kind of processor that kernels are written for, on whichever one the tests run on.

A kind whose features this machine has runs for real, with its other features switched off. For any other, each
kernel is compiled for that processor, to show that it can be, and then run here with the special instructions spelled
out in plain IR, as their makers' manuals define them.
"""

import re
from contextlib import contextmanager
from unittest import mock

from graphmill_engine.targets.cpu import jit, masking
from graphmill_engine.targets.cpu.processor import Processor, host_processor

_AVX2 = "+avx,+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
FEATURES = {
    "sse": "+sse4.1",
    "avx2": _AVX2,
    "avx-vnni": f"{_AVX2},+avxvnni",
    "avx512": _AVX512,
    "avx512-vnni-bf16": f"{_AVX512},+avx512vnni,+avx512bf16",
    "neon": "+neon",
    "neon-dot": "+neon,+dotprod",
}


def _lanes(vector):
    return int(re.match(r"<(\d+)", vector)[1])


def _sums_of_products(left, right, wide, group, widen):
    """IR for `%sums`: the products of %x and %y in the element type `wide`, added up in groups of neighbours."""
    count = _lanes(left)
    products, sums = f"<{count} x {wide}>", f"<{count // group} x {wide}>"
    multiply, add = ("fmul", "fadd") if wide == "float" else ("mul", "add")
    lines = [f"%wx = {widen[0]} {left} %x to {products}", f"%wy = {widen[1]} {right} %y to {products}"]
    lines.append(f"%p = {multiply} {products} %wx, %wy")
    total = "zeroinitializer"
    for member in range(group):
        chosen = ", ".join(f"i32 {lane}" for lane in range(member, count, group))
        lines.append(
            f"%m{member} = shufflevector {products} %p, {products} poison, <{count // group} x i32> <{chosen}>"
        )
        name = "%sums" if member == group - 1 else f"%t{member}"
        lines.append(f"{name} = {add} {sums} {total}, %m{member}")
        total = name
    return lines


def _definition(name, result, types):
    """The body of an instruction whose operands are %a0, %a1 and so on."""
    lanes = _lanes(result)

    def viewed(element, group):
        vector = f"<{lanes * group} x {element}>"
        last = len(types) - 1
        return vector, [
            f"%x = bitcast {types[-2]} %a{last - 1} to {vector}",
            f"%y = bitcast {types[-1]} %a{last} to {vector}",
        ]

    if "scalef" in name:
        integers = f"<{lanes} x i32>"
        return [f"%n = fptosi {result} %a1 to {integers}", f"%k = freeze {integers} %n",
                f"%r = call {result} @llvm.ldexp.v{lanes}f32.v{lanes}i32({result} %a0, {integers} %k)"]  # fmt: skip
    if "pmadd.ub" in name or "pmaddubs" in name:
        vector, lines = viewed("i8", 2)
        wide = f"<{lanes} x i32>"
        return [
            *lines,
            *_sums_of_products(vector, vector, "i32", 2, ("zext", "sext")),
            f"%low = call {wide} @llvm.smin.v{lanes}i32({wide} %sums, {wide} splat (i32 32767))",
            f"%held = call {wide} @llvm.smax.v{lanes}i32({wide} %low, {wide} splat (i32 -32768))",
            f"%r = trunc {wide} %held to {result}",
        ]
    element, group, widen = next(
        kind
        for pattern, kind in {
            "pmadd|vpdpwssd": ("i16", 2, ("sext", "sext")),
            "vpdpbusd": ("i8", 4, ("zext", "sext")),
            "sdot": ("i8", 4, ("sext", "sext")),
            "dpbf16ps": ("bfloat", 2, ("fpext", "fpext")),
        }.items()
        if re.search(pattern, name)
    )
    vector, lines = viewed(element, group)
    wide, add = ("float", "fadd") if element == "bfloat" else ("i32", "add")
    total = "%a0" if len(types) == 3 else "zeroinitializer"
    return [*lines, *_sums_of_products(vector, vector, wide, group, widen), f"%r = {add} {result} %sums, {total}"]


def _spelled_out(source):
    def define(declaration):
        result, name, types = declaration[1], declaration[2], declaration[3].split(", ")
        parameters = ", ".join(f"{type} %a{number}" for number, type in enumerate(types))
        lines = _definition(name, result, types)
        return "\n".join(
            [f"define internal {result} @llvm.{name}({parameters}) #0 {{", *lines, f"ret {result} %r", "}"]
        )

    defined = re.sub(r"declare (<.*?>) @llvm\.((?:x86|aarch64)\.[\w.]+)\((.*)\)", define, source)
    defined = re.sub(r'call (<.*?>) asm sideeffect "", "=x,0"\((.*)\)', r"bitcast \2 to \1", defined)
    return re.sub(r"@llvm\.(x86|aarch64)\.", r"@plain.\1.", defined)


@contextmanager
def processor_of_kind(kind):
    host, features, is_arm = host_processor(), FEATURES[kind], kind.startswith("neon")
    if is_arm != host.is_x86 and all(host.has(feature[1:]) for feature in features.split(",")):
        yield Processor(host.triple, "generic" if is_arm else "x86-64", features)
        return
    triple, name = ("aarch64-unknown-linux-gnu", "generic") if is_arm else ("x86_64-unknown-linux-gnu", "x86-64")
    foreign, load = Processor(triple, name, features), jit.load

    def load_here(sources, processor, *rest):
        if processor != foreign:
            return load(sources, processor, *rest)
        plain = {source: _spelled_out(source) for source in sources}
        for source in plain:
            if plain[source] != source and source not in _COMPILED[kind]:
                jit.compile_object(source, "kernel", foreign)
                _COMPILED[kind].add(source)
        code = load(plain.values(), host, *rest)
        return {source: code[text] for source, text in plain.items()}

    needs_fence = masking.needs_fence(host)  # It is this machine's compiler that must not see the masks.
    with mock.patch.object(jit, "load", load_here), mock.patch.object(masking, "needs_fence", lambda _: needs_fence):
        yield foreign


_COMPILED = {kind: set() for kind in FEATURES}
