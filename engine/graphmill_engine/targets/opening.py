"""Back ends turn core graphs into plans. `reference` is the plain one that the others are tested against."""

import re

from graphmill_engine.compiler.target import Target
from graphmill_engine.support.errors import DeviceError, suggestion
from graphmill_engine.targets.numpy import NumpyTarget


def open_backend(device: str, threads: int | None) -> Target:
    if threads is not None and threads < 1:
        raise DeviceError(f"Expected at least 1 thread, but got {threads}.")
    if device == "numpy":
        return NumpyTarget()
    if device == "cpu":
        from graphmill_engine.targets.cpu.processor import host_processor
        from graphmill_engine.targets.cpu.target import CpuTarget

        return CpuTarget(threads) if host_processor().is_supported else NumpyTarget()
    if match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device):
        from graphmill_engine.targets.cuda.opening import open_card
        from graphmill_engine.targets.cuda.target import CudaTarget

        return CudaTarget(open_card(int(match[1] or 0)))
    hint = suggestion(device, ["cpu", "numpy", "cuda:0"])
    raise DeviceError(f"Expected the device 'cpu', 'numpy' or 'cuda:N', but got {device!r}.{hint}")
