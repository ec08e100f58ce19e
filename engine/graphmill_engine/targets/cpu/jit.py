"""From IR text to machine code in this process."""

import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from cachetools import LRUCache

from graphmill_engine.targets.cpu import object_cache
from graphmill_engine.targets.cpu.ir import FUNCTION_NAME
from graphmill_engine.targets.cpu.processor import Processor

_RECENT_KERNELS = 256


@dataclass(eq=False)
class Code:
    """A function in memory. It is unloaded once nothing refers to it or to those loaded with it."""

    address: int
    engine: Any


_loaded: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()
_recent: LRUCache[str, Code] = LRUCache(_RECENT_KERNELS)
"""Keeps some loaded although no plan has them, for graphs that come and go."""
_lock = threading.RLock()


def _new_machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name, features=processor.features, opt=2, reloc="pic", codemodel="small", jit=True
    )


_machine = cache(_new_machine)


def compile_object(source: str, name: str, processor: Processor) -> bytes:
    """An object file that defines the function under this name."""
    # A context of its own, because a shared one keeps every constant that it has ever seen.
    named = source.replace(f"@{FUNCTION_NAME}(", f"@{name}(", 1)
    with _lock, llvm.create_context() as context, llvm.parse_assembly(named, context) as module:
        module.triple, module.data_layout = processor.triple, str(_machine(processor).target_data)
        module.verify()
        return bytes(_machine(processor).emit_object(module))


def load(sources: Iterable[str], processor: Processor, check: Callable[[], None] = lambda: None) -> dict[str, Code]:
    """The code for each source: from memory, from the disk cache, or compiled. `check` runs between kernels."""
    names = {
        source: "k" + hashlib.sha256(f"{processor}{llvm.llvm_version_info}{source}".encode()).hexdigest()[:40]
        for source in sources
    }
    found = {name: code for name in names.values() if (code := _loaded.get(name))}
    objects = {}
    for source, name in names.items():
        if name not in found:
            check()
            if (compiled := object_cache.read(name)) is None:
                compiled = compile_object(source, name, processor)
                object_cache.write(name, compiled)
            objects[name] = compiled
    with _lock:
        if objects:
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(processor))
            for compiled in objects.values():
                engine.add_object_file(llvm.ObjectFileRef.from_data(compiled))
            engine.finalize_object()
            found |= {name: Code(engine.get_function_address(name), engine) for name in objects}
        for name, code in found.items():
            _loaded[name] = _recent[name] = code
    return {source: found[name] for source, name in names.items()}
