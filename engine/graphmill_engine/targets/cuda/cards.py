"""Finding the GPUs, and what every program on one of them shares."""

import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from graphmill_engine.support.errors import DeviceError
from graphmill_engine.targets.cuda.blas import BlasError
from graphmill_engine.targets.cuda.compiler import Compiler
from graphmill_engine.targets.cuda.context import Context

FAMILIES = ("elementwise", "reduction", "scatter", "product", "convolution", "recurrence", "replay")
"""The kinds of tuned kernel. Plain CuPy stands in for any that is switched off."""

_OUT_OF_MEMORY, _INSUFFICIENT_DRIVER, _NO_DEVICE = 2, 35, 100
_cards: dict[int, "Card"] = {}
_opening = threading.Lock()


def import_cupy() -> Any:
    return importlib.import_module("cupy")


class Card:
    """One GPU."""

    def __init__(self, cupy: Any, index: int) -> None:
        self.cupy, self.index = cupy, index
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.description: str = properties["name"].decode(errors="replace")
        self.memory: int = properties["totalGlobalMem"]
        self.processors: int = properties["multiProcessorCount"]
        self.compiler = Compiler(cupy, properties["major"] * 10 + properties["minor"])
        self.disabled: frozenset[str] = frozenset()
        """The families that failed the self-test."""
        self._idle: list[Context] = []

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's device, and turn CUDA's errors into the two that callers can act on."""
        cuda = self.cupy.cuda
        try:
            with cuda.Device(self.index):
                yield
        except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError, BlasError) as error:
            if not isinstance(error, BlasError) and error.status == _OUT_OF_MEMORY:
                raise MemoryError(str(error)) from None
            if self._answers():
                raise  # The card is well, so the fault is ours.
            raise DeviceError(f"cuda:{self.index}: {error}") from None

    def _answers(self) -> bool:
        """After a real fault, every call on the device fails until the process ends."""
        cuda = self.cupy.cuda
        try:
            with cuda.Device(self.index):
                cuda.Stream(non_blocking=True).synchronize()
        except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError):
            return False
        return True

    @contextmanager
    def context(self) -> Iterator[Context]:
        """A stream and its scratch state, for one run. The last one used comes first: it has the recordings."""
        with self.current():
            try:
                context = self._idle.pop()
            except IndexError:
                context = Context(self.cupy)
            try:
                yield context
            finally:
                self._idle.append(context)

    def release(self) -> None:
        """Return unused memory to the driver."""
        try:
            with self.current():
                self.cupy.get_default_memory_pool().free_all_blocks()
                self.cupy.get_default_pinned_memory_pool().free_all_blocks()
        except DeviceError:
            pass  # The next run finds the fault, and reports it to someone who can act.


def _survey() -> tuple[Any, int]:
    """CuPy and the number of cards, or a DeviceError that says what is missing."""
    try:
        cupy = import_cupy()
    except (ImportError, OSError) as error:  # Importing it makes a folder for its cache.
        if not isinstance(error, ImportError) or error.name != "cupy":
            reason = " ".join(str(error).split())[:300]
            raise DeviceError(f"CuPy is installed, but cannot be imported: {reason}") from None
        raise DeviceError(
            "CuPy is not installed: install graphmill[cuda13], or [cuda12] for an older driver."
        ) from None
    runtime = cupy.cuda.runtime
    try:
        return cupy, runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DEVICE:
            return cupy, 0
        if error.status != _INSUFFICIENT_DRIVER:
            raise DeviceError(f"The NVIDIA driver does not work: {error}") from None
        if version := runtime.driverGetVersion():
            found = f"{version // 1000}.{version % 1000 // 10}"
            raise DeviceError(f"The NVIDIA driver supports CUDA {found}, which is too old for this CuPy.") from None
        raise DeviceError("The NVIDIA driver is not installed, or this container was not given a GPU.") from None


def count() -> int:
    """The number of cards that can be used."""
    try:
        return _survey()[1]
    except DeviceError:
        return 0


def open_card(index: int) -> Card:
    """The card, which is tested the first time that it is opened."""
    from graphmill_engine.targets.cuda.selftest import failing_families

    with _opening:
        if index not in _cards:
            try:
                cupy, found = _survey()
                if index >= found:
                    visible = {0: "none is", 1: "only cuda:0 is"}.get(found, f"cuda:0 to cuda:{found - 1} are")
                    raise DeviceError(f"There is no such card: {visible} visible.")
                card = Card(cupy, index)
                card.disabled = failing_families(card)
            except Exception as error:  # CuPy reports a missing library in several ways.
                raise DeviceError(f"Cannot use cuda:{index}. {' '.join(str(error).split())}") from None
            _cards[index] = card
        return _cards[index]
