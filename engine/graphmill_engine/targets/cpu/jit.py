"""From IR text to machine code in this process."""

import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from cachetools import LRUCache

from graphmill_engine.targets.cpu import object_cache
from graphmill_engine.targets.cpu.ir import FUNCTION_NAME
from graphmill_engine.targets.cpu.processor import Processor

Objects = dict[str, bytes]
"""Object files, by the names of their functions."""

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


def _object_for(source: str, name: str, processor: Processor) -> bytes:
    if (compiled := object_cache.read(name)) is None:
        compiled = compile_object(source, name, processor)
        object_cache.write(name, compiled)
    return compiled


def _compile_during(work: Sequence[Callable[[], None]], sources: dict[str, str], processor: Processor) -> Objects:
    """Those that another thread compiles while this one does the work. llvmlite lets only one compile at a time."""
    objects: Objects = {}
    finished = threading.Event()

    def compile_ahead() -> None:
        with suppress(Exception):  # The caller will meet the same error when it compiles the rest.
            for name, source in sources.items():
                if not finished.is_set():
                    objects[name] = _object_for(source, name, processor)

    helper = threading.Thread(target=compile_ahead, name="graphmill-compiler")
    if work and sources:
        with suppress(RuntimeError):  # There may be no thread to be had.
            helper.start()
    try:
        for call in work:
            call()
    finally:
        finished.set()
        if helper.is_alive():
            helper.join()
    return objects


def load(
    sources: Iterable[str],
    processor: Processor,
    check: Callable[[], None] = lambda: None,
    meanwhile: Sequence[Callable[[], None]] = (),
) -> dict[str, Code]:
    """The code for each source: from memory, from the disk cache, or compiled. `check` runs between kernels.

    `meanwhile` is other work to do, which mostly releases the GIL.
    """
    names = {
        source: "k" + hashlib.sha256(f"{processor}{llvm.llvm_version_info}{source}".encode()).hexdigest()[:40]
        for source in dict.fromkeys(sources)
    }
    found = {name: code for name in names.values() if (code := _loaded.get(name))}
    missing = {name: source for source, name in names.items() if name not in found}
    objects = _compile_during(meanwhile, missing, processor)
    for name, source in missing.items():
        if name not in objects:
            check()
            objects[name] = _object_for(source, name, processor)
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
