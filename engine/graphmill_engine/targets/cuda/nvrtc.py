"""From CUDA C to functions that can be launched.

This calls NVRTC itself: CuPy's RawKernel would flush subnormal numbers to zero, and needs a card to compile.
"""

import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import Any

from graphmill_engine.support.errors import DeviceError

THREADS = 256
"""The threads in every block of every kernel."""

PRELUDE = files(__package__).joinpath("prelude.cuh").read_text(encoding="ascii")
_KERNELS_PER_MODULE = 24
# NVRTC would fuse a product with the next sum, and so round one value differently in two places: a softmax of large
# products would miss its own maximum, and overflow. The sums of products ask for `fma` by name.
_OPTIONS = ("--std=c++17", "--fmad=false")


class Entry:
    """An entry point: a kernel's source, and its function once it is loaded.

    Every parameter is a pointer or a `long long`, so that all arguments can be passed as Python integers.
    """

    def __init__(self, parameters: Iterable[str], body: str) -> None:
        rest = f"({', '.join(parameters)}) {{\n{body}\n}}\n"
        self.name = "kernel_" + hashlib.sha256(rest.encode()).hexdigest()[:24]
        self.source = f'extern "C" __global__ void __launch_bounds__({THREADS}) {self.name}{rest}'
        self.function: Any = None


def architecture(nvrtc: Any, capability: int) -> str:
    """What to compile for: the card itself, or if it is newer than NVRTC, PTX for the driver to finish."""
    supported = nvrtc.getSupportedArchs()
    if capability < min(supported):
        raise DeviceError(
            f"Its compute capability is {capability / 10}, and the installed CUDA needs {min(supported) / 10}. "
            "For an older card, install graphmill[cuda12] in place of [cuda13]."
        )
    earlier = max(known for known in supported if known <= capability)
    return f"sm_{capability}" if earlier == capability else f"compute_{earlier}"


def compile_source(nvrtc: Any, source: str, capability: int) -> bytes:
    """A cubin, or PTX."""
    target = architecture(nvrtc, capability)
    exact = target.startswith("sm_")
    program = nvrtc.createProgram(source, "graphmill.cu", (), ())
    try:
        nvrtc.compileProgram(program, (f"--gpu-architecture={target}", *_OPTIONS))
        return nvrtc.getCUBIN(program) if exact else nvrtc.getPTX(program)  # type: ignore[no-any-return]
    except nvrtc.NVRTCError:
        raise RuntimeError(f"A generated kernel does not compile: {nvrtc.getProgramLog(program)[:2000]}") from None
    finally:
        nvrtc.destroyProgram(program)


class Compiler:
    """Loads kernels onto one card. Programs that generate the same kernel share it while any of them lives."""

    def __init__(self, cupy: Any, capability: int) -> None:
        architecture(cupy.cuda.nvrtc, capability)  # It refuses a card that is too old.
        self._cuda, self._capability = cupy.cuda, capability
        self._entries: weakref.WeakValueDictionary[str, Entry] = weakref.WeakValueDictionary()
        self._kept: set[Entry] = set()
        self._lock = threading.Lock()

    def entry(self, parameters: Iterable[str], body: str) -> Entry:
        entry = Entry(parameters, body)
        with self._lock:
            return self._entries.setdefault(entry.name, entry)

    def keep(self, entry: Entry) -> None:
        """Load one of the few kernels that belong to no program."""
        self.load([entry])
        self._kept.add(entry)

    def load(self, entries: Iterable[Entry], check: Callable[[], None] = lambda: None) -> None:
        """Compile those that are new, many to a module. The card must be current. `check` may raise, to stop early."""
        new = [entry for entry in dict.fromkeys(entries) if entry.function is None]
        for start in range(0, len(new), _KERNELS_PER_MODULE):
            check()
            part = new[start : start + _KERNELS_PER_MODULE]
            source = "\n".join([PRELUDE, *(entry.source for entry in part)])
            module = self._cuda.Module()
            module.load(compile_source(self._cuda.nvrtc, source, self._capability))
            for entry in part:
                # A recording may hold the function that a racing thread loaded first, so that one stays.
                entry.function = entry.function or module.get_function(entry.name)
