"""What the pool needs of a device, and the devices that this machine has."""

import logging
import platform
from collections.abc import Iterable

from graphmill_engine.graph.graph import Graph
from graphmill_engine.runtime.program import Program, compile
from graphmill_engine.support.devices import parse_device
from graphmill_engine.support.errors import DeviceError
from graphmill_engine.support.limits import Limits
from graphmill_engine.support.machine import host_memory
from graphmill_engine.targets.cuda import opening as cards

log = logging.getLogger("graphmill.pool")


class Device:
    """A place to run programs. Its programs raise MemoryError when it is full, and DeviceError when it has failed."""

    host = True
    """Whether runs use the machine's own cores."""
    spare_workers = 6
    """Threads beyond its workers, for the cases in `spares.py`."""

    def __init__(self, name: str, description: str, memory: int, workers: int) -> None:
        self.name = name
        self.description = description
        self.memory = memory
        """The default budget, in bytes, for resident models."""
        self.workers = workers

    @property
    def disabled_kernels(self) -> tuple[str, ...]:
        return ()

    @property
    def dropped_candidates(self) -> tuple[str, ...]:
        return ()

    def load(self, graph: Graph, threads: int, limits: Limits) -> Program:
        return compile(graph, self.name, threads, limits=limits)

    def release(self) -> None:
        """Give back memory that is cached but unused."""


class _Gpu(Device):
    host = False

    def __init__(self, index: int) -> None:
        self._card = cards.open_card(index)
        # Two streams let one run's copies overlap another's kernels. More would only shrink the batches.
        super().__init__(f"cuda:{index}", self._card.description, self._card.memory * 4 // 5, workers=2)

    @property
    def disabled_kernels(self) -> tuple[str, ...]:
        return tuple(sorted(self._card.disabled))

    @property
    def dropped_candidates(self) -> tuple[str, ...]:
        return self._card.verdicts.dropped

    def release(self) -> None:
        self._card.release()


def find_devices(wanted: Iterable[str | Device], cores: int, processes: int = 1) -> list[Device]:
    """The devices that these names stand for, each once. So many `processes` divide the memory of each."""
    found: dict[str, Device] = {}
    for item in wanted:
        for device in [item] if isinstance(item, Device) else _named(item, cores):
            found.setdefault(device.name, device)
    if not found:
        raise DeviceError("A pool needs at least one device.")
    for device in found.values():
        device.memory //= processes
    return list(found.values())


def _usable_gpus() -> list[Device]:
    found: list[Device] = []
    for index in range(cards.count()):
        try:
            found.append(_Gpu(index))
        except DeviceError as error:
            log.warning("The device 'auto' leaves a GPU out. %s", error)
    return found


def _named(name: str, cores: int) -> list[Device]:
    kind, index = parse_device(name, also=["auto"])
    if kind == "auto":
        return _usable_gpus() or _named("cpu", cores)
    if kind == "cuda":
        return [_Gpu(index)]
    description = f"{platform.machine()}, {cores} core{'s' * (cores > 1)}" if kind == "cpu" else "numpy reference"
    # At least two workers, so that one long run or compilation does not hold up every other model.
    return [Device(name, description, host_memory() // 2, workers=min(max(2, cores // 2), 8))]
