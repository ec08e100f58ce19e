"""The processor that code is generated for."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: str
    """LLVM's list, such as "+avx2,+fma"."""

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_supported(self) -> bool:
        """Windows is left out: its calling convention needs a stack probe that the JIT does not link."""
        return (self.is_x86 or self.triple.startswith(("aarch64", "arm64"))) and "windows" not in self.triple

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx2") else 16

    @property
    def has_int16_pairs(self) -> bool:
        """Whether its widest vectors can multiply pairs of int16 values and add each pair."""
        return self.is_x86 and (self.vector_bytes < 64 or self.has("avx512bw"))

    @property
    def has_byte_products(self) -> bool:
        """Whether its widest vectors can multiply bytes and add them up in fours, exactly."""
        if not self.is_x86:
            return self.has("dotprod") or self.name.startswith("apple")
        return self.has("avx512vnni") and self.has("avx512bw") if self.vector_bytes == 64 else self.has("avxvnni")

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32


@cache
def host_processor() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name then implies them.
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
