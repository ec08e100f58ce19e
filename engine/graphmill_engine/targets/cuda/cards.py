"""What every program on one GPU shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from graphmill_engine.support.errors import DeviceError
from graphmill_engine.targets.cuda.libraries import Library
from graphmill_engine.targets.cuda.nvrtc import Compiler
from graphmill_engine.targets.cuda.streams import Stream
from graphmill_engine.targets.cuda.verdicts import Verdicts

FAMILIES = (
    "elementwise",
    "reduction",
    "scatter",
    "product",
    "convolution",
    "attention",
    "recurrence",
    "bfloat16",
    "replay",
)
"""The kinds of tuned kernel. Plain CuPy stands in for any that is switched off."""

_OUT_OF_MEMORY = 2


class Card:
    """One GPU."""

    def __init__(self, cupy: Any, index: int) -> None:
        self.cupy, self.index = cupy, index
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.description: str = properties["name"].decode(errors="replace")
        self.memory: int = properties["totalGlobalMem"]
        self.processors: int = properties["multiProcessorCount"]
        self.compiler = Compiler(cupy, properties["major"] * 10 + properties["minor"])
        self.has_modern_cores: bool = properties["major"] >= 8
        """Whether its tensor cores take bfloat16, and cuDNN has attention for it."""
        self.disabled: frozenset[str] = frozenset()
        """The families that failed the self-test."""
        self.libraries: frozenset[type[Library]] = frozenset()
        """Those that work on it."""
        self.verdicts = Verdicts(f"cuda:{index}")
        self._idle: list[Stream] = []

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's device, and turn CUDA's errors into the two that callers can act on."""
        cuda = self.cupy.cuda
        try:
            with self._selected():
                yield
        except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError(str(error)) from None
            if self._answers():
                raise  # The card is well, so the fault is ours.
            raise DeviceError(f"cuda:{self.index}: {error}") from None

    @contextmanager
    def _selected(self) -> Iterator[None]:
        """Selecting a device takes a context on it. So a thread goes back only to one that it was really using."""
        runtime = self.cupy.cuda.runtime
        before = runtime.getDevice() if self.cupy.cuda.driver.ctxGetCurrent() else None
        if before != self.index:
            runtime.setDevice(self.index)
        try:
            yield
        finally:
            if before not in (None, self.index):
                runtime.setDevice(before)

    def _answers(self) -> bool:
        """After a real fault, every call on the device fails until the process ends."""
        cuda = self.cupy.cuda
        try:
            with self._selected():
                cuda.Stream(non_blocking=True).synchronize()
        except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError):
            return False
        return True

    @contextmanager
    def stream(self) -> Iterator[Stream]:
        """A stream and its scratch state, for one run. The last one used comes first: it has the recordings."""
        with self.current():
            try:
                stream = self._idle.pop()
            except IndexError:
                stream = Stream(self.cupy)
            try:
                yield stream
            finally:
                self._idle.append(stream)

    def release(self) -> None:
        """Return unused memory to the driver."""
        try:
            with self.current():
                self.cupy.get_default_memory_pool().free_all_blocks()
                self.cupy.get_default_pinned_memory_pool().free_all_blocks()
        except DeviceError:
            pass  # The next run finds the fault, and reports it to someone who can act.
