"""What the wrappers of NVIDIA's libraries have in common."""

import ctypes
import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from graphmill_engine.core.node import DType


class LibraryError(RuntimeError):
    """A call into a library has failed."""


class NoKernelError(LibraryError):
    """The library works, but has nothing for these types or sizes on this card."""


class Library(ABC):
    """A library's handle, for one stream. Making one raises if the library is missing or cannot use the card."""

    name: ClassVar[str]

    @abstractmethod
    def __init__(self, cupy: Any) -> None: ...


class Epilogue(NamedTuple):
    """What a library does to its sums: it adds a bias and a residual, applies ReLU, and stores them in `dtype`."""

    dtype: DType
    bias: DType | None = None
    """Its type, if there is one."""
    residual: bool = False
    relu: bool = False


def locate(name: str) -> str:
    """Load a shared library from CUDA's wheels or toolkit, so that others find it too, and give its path."""
    return str(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name).abs_path)


def bind(path: str, signatures: Mapping[str, list[Any]]) -> Any:
    library = ctypes.CDLL(path)
    for function, types in signatures.items():
        getattr(library, function).argtypes = types
    return library
