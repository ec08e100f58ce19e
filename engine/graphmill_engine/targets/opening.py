"""Back ends turn core graphs into plans. `reference` is the plain one that the others are tested against."""

import re

from graphmill_engine.support.errors import DeviceError, suggestion
from graphmill_engine.targets.numpy import Backend


def open_backend(device: str, threads: int | None) -> Backend:
    if threads is not None and threads < 1:
        raise DeviceError(f"Expected at least 1 thread, but got {threads}.")
    if device == "numpy":
        return Backend()
    if device == "cpu":
        from graphmill_engine.targets.cpu.backend import CpuBackend
        from graphmill_engine.targets.cpu.target import host_target

        return CpuBackend(threads) if host_target().is_supported else Backend()
    if match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device):
        from graphmill_engine.targets.cuda.backend import CudaBackend
        from graphmill_engine.targets.cuda.cards import open_card

        return CudaBackend(open_card(int(match[1] or 0)))
    hint = suggestion(device, ["cpu", "numpy", "cuda:0"])
    raise DeviceError(f"Expected the device 'cpu', 'numpy' or 'cuda:N', but got {device!r}.{hint}")
