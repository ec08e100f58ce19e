"""From the name of a device to the target that makes plans for it."""

from graphmill_engine.compiler.target import Target
from graphmill_engine.support.devices import parse_device
from graphmill_engine.support.errors import DeviceError
from graphmill_engine.targets.numpy import NumpyTarget


def open_target(device: str, threads: int | None) -> Target:
    """Each is imported only when it is wanted: LLVM is slow to load, and most machines have no use for CUDA."""
    if threads is not None and threads < 1:
        raise DeviceError(f"Expected at least 1 thread, but got {threads}.")
    kind, index = parse_device(device)
    if kind == "cpu":
        from graphmill_engine.targets.cpu.processor import host_processor
        from graphmill_engine.targets.cpu.target import CpuTarget

        return CpuTarget(threads) if host_processor().is_supported else NumpyTarget()
    if kind == "cuda":
        from graphmill_engine.targets.cuda.opening import open_card
        from graphmill_engine.targets.cuda.target import CudaTarget

        return CudaTarget(open_card(index))
    return NumpyTarget()
