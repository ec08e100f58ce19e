"""Back ends turn core graphs into plans. `reference` is the plain one that the others are tested against."""

from graphmill_engine.backends.reference import Backend
from graphmill_engine.errors import DeviceError, suggestion


def open_backend(device: str, threads: int | None) -> Backend:
    if threads is not None and threads < 1:
        raise DeviceError(f"Expected at least 1 thread, but got {threads}.")
    if device in ("numpy", "cpu"):
        return Backend()
    hint = suggestion(device, ["cpu", "numpy", "cuda:0"])
    raise DeviceError(f"Expected the device 'cpu', 'numpy' or 'cuda:N', but got {device!r}.{hint}")
