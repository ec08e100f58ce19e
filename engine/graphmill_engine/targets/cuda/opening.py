"""Finding the GPUs, and opening each once."""

import importlib
import os
import threading
from typing import Any

from graphmill_engine.support.errors import DeviceError
from graphmill_engine.targets.cuda.blas import Blas
from graphmill_engine.targets.cuda.blas_lt import BlasLt
from graphmill_engine.targets.cuda.cards import Card
from graphmill_engine.targets.cuda.dnn import Dnn
from graphmill_engine.targets.cuda.libraries import Library
from graphmill_engine.targets.cuda.selftest import failing_families
from graphmill_engine.targets.cuda.verdicts import UNAVAILABLE

LIBRARIES: tuple[type[Library], ...] = (Blas, BlasLt, Dnn)
_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100
_cards: dict[int, Card] = {}
_opening = threading.Lock()


def import_cupy() -> Any:
    return importlib.import_module("cupy")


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
            remedy = "Update it, or install graphmill[cuda12] in place of [cuda13]."
            raise DeviceError(f"The NVIDIA driver supports CUDA {found}, too old for this CuPy. {remedy}") from None
        raise DeviceError("The NVIDIA driver is not installed, or this container was not given a GPU.") from None


def count() -> int:
    """The number of cards that can be used."""
    try:
        return _survey()[1]
    except DeviceError:
        return 0


def working_libraries(card: Card) -> frozenset[type[Library]]:
    """Those that load and take the card. None is needed, since generated kernels can do all of their work."""
    unwanted = os.environ.get("GRAPHMILL_CUDA_WITHOUT", "").lower().replace(",", " ").split()
    working = set()
    with card.stream() as stream, stream.running(on_device=False):
        for library in LIBRARIES:
            if library.name.lower() in unwanted:
                card.verdicts.drop(library.name, UNAVAILABLE, "GRAPHMILL_CUDA_WITHOUT names it.")
                continue
            try:
                stream.library(library)
                working.add(library)
            except Exception as error:  # Each library has errors of its own.
                card.verdicts.drop(library.name, UNAVAILABLE, f"{type(error).__name__}: {error}")
    return frozenset(working)


def open_card(index: int) -> Card:
    """The card, which is tested the first time that it is opened."""
    with _opening:
        if index not in _cards:
            try:
                cupy, found = _survey()
                if index >= found:
                    visible = {0: "none is", 1: "only cuda:0 is"}.get(found, f"cuda:0 to cuda:{found - 1} are")
                    raise DeviceError(f"There is no such card: {visible} visible.")
                card = Card(cupy, index)
                card.disabled = failing_families(card)
                card.libraries = working_libraries(card)
            except Exception as error:  # CuPy reports a missing library in several ways.
                raise DeviceError(f"Cannot use cuda:{index}. {' '.join(str(error).split())}") from None
            _cards[index] = card
        return _cards[index]
