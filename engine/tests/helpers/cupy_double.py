"""A strict stand-in for CuPy, whose "card" is host memory and whose kernels are built by g++.

It refuses what a real card would refuse or get silently wrong: host arrays mixed with device arrays, pointers that
are not to live device memory, asynchronous copies from memory that is not pinned, and anything but launches while a
stream is captured. Copies and launches are queued until their stream is synchronised, so a missing wait gives a
wrong answer. New memory is filled with NaNs, and has guard bytes that are checked after every launch.
Calls of the array functions must fit the signatures of the real CuPy, which imports without a driver.
"""

import ctypes
import functools
import hashlib
import inspect
import math
import operator
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cupy as real
import numpy as np

import cudnn_double
from card_double import (
    BFLOAT16,
    GUARD,
    Graph,
    Stream,
    current,
    device_memory,
    get_current_stream,
    get_elapsed_time,
    machine,
    pinned_memory,
    set_device,
    streams,
    thread,
    use_device,
)
from cublas_double import Cublas, CublasLt
from graphmill_engine.targets.cuda import blas, blas_lt, cards, dnn, nvrtc, opening

HEADER = Path(__file__).with_name("host_cuda.h")
_folder = tempfile.TemporaryDirectory()


class Device:
    def __init__(self, device=None):
        self.id = device

    def __enter__(self):
        self.before = current("device", 0)
        set_device(self.id)
        return self

    def __exit__(self, *_):
        set_device(self.before)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        assert device_id == current("device", 0)
        self.ptr, self.owner, self.block = ptr, owner, device_memory.holding(ptr, size)
        self.__array_interface__ = {"data": (ptr, False), "shape": (size,), "typestr": "|u1", "version": 3}


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, (mem.ptr if mem else 0) + offset

    def memset_async(self, value, size, stream=None):
        stream.submit(lambda: ctypes.memset(self.ptr, value, size), device_memory.holding(self.ptr, size))


def memcpyAsync(dst, src, size, kind, stream):
    to_card, from_card, within = (
        getattr(real.cuda.runtime, f"memcpy{way}") for way in ("HostToDevice", "DeviceToHost", "DeviceToDevice")
    )
    assert size > 0 and kind in (to_card, from_card, within)
    machine.uploads += kind == to_card
    machine.downloads += kind == from_card
    ends = [
        (pinned_memory if kind == from_card else device_memory, dst),
        (pinned_memory if kind == to_card else device_memory, src),
    ]

    def work():
        for memory, address in ends:
            memory.holding(address, size)
        ctypes.memmove(dst, src, size)

    # CuPy's pool orders the reuse of device memory on a stream, but not that of pinned memory.
    blocks = [(memory, memory.holding(address, size)) for memory, address in ends]
    streams[stream].submit(work, [block for memory, block in blocks if memory is device_memory])


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    return value._array if isinstance(value, ndarray) else value


def _wrap(value, sources=()):
    """A view stays a view. Anything else is copied into device memory, in the same order of axes."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    value = np.asarray(value)
    if any(isinstance(source, np.ndarray) and np.may_share_memory(value, source) for source in sources):
        return _on_card(value)
    result = (
        empty(value.T.shape, value.dtype)._array.T if np.isfortran(value) else empty(value.shape, value.dtype)._array
    )
    result[...] = value
    return _on_card(result)


def _like(function, model=None, waits=True):
    """A numpy function on device arrays. `model` is CuPy's, whose signature the call must fit."""
    try:
        signature = inspect.signature(model)
    except (TypeError, ValueError):  # Ufuncs and compiled methods have none.
        signature = None

    def call(*arguments, **keywords):
        if signature:
            signature.bind(*arguments, **keywords)
        if waits:
            get_current_stream().synchronize()
        arguments = _unwrap(arguments)
        result = function(*arguments, **{key: _unwrap(value) for key, value in keywords.items()})
        if isinstance(function, np.ufunc) and getattr(result, "dtype", None) == np.float32 and "out" not in keywords:
            # CuPy compiles all of its kernels with -ftz=true.
            result = np.where(np.abs(result) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), result), result)
        return _wrap(result, arguments)

    if hasattr(model, "at"):
        call.at = _like(function.at)
    return call


class ndarray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None):
        self._array, self.device = np.asarray(memptr.mem).view(dtype).reshape(shape), Device(current("device", 0))

    def __getattr__(self, name):
        found = getattr(self._array, name) if hasattr(real.ndarray, name) and name[0] != "_" else None
        if found is None:
            raise AttributeError(name)
        if not callable(found):
            return _wrap(found, [self._array])
        is_view = name == "reshape" and self._array.flags.c_contiguous
        return functools.partial(_like(getattr(np.ndarray, name), waits=not is_view), self)

    @property
    def data(self):
        return MemoryPointer(None, self._array.ctypes.data if self._array.size else 0)

    @property
    def __cuda_array_interface__(self):
        return self._array.__array_interface__

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_function__(self, function, types, arguments, keywords):
        return getattr(cupy, function.__name__)(*arguments, **keywords)

    def __getitem__(self, where):
        return _like(operator.getitem, waits=not isinstance(where, slice))(self, where)

    def __len__(self):
        return len(self._array)

    def get(self, stream=None, order="C", out=None, blocking=True):
        (stream or get_current_stream()).synchronize()
        machine.downloads += 1
        return self._array.copy()

    def set(self, arr, stream=None):
        assert type(arr) is np.ndarray
        assert (arr.shape, arr.dtype, arr.flags.c_contiguous) == (self.shape, self.dtype, True)
        (stream or get_current_stream()).submit(functools.partial(np.copyto, self._array, arr.copy()))


def _on_card(array):
    made = ndarray.__new__(ndarray)
    made._array, made.device = array, Device(current("device", 0))
    return made


for _name in "add sub mul truediv floordiv mod pow and or xor".split():  # noqa: SIM905
    for _form in f"__{_name}__", f"__r{_name}__", f"__i{_name}__":
        setattr(ndarray, _form, _like(getattr(np.ndarray, _form)))
for _name in "lt le gt ge eq ne neg abs invert setitem int float bool".split():  # noqa: SIM905
    setattr(ndarray, f"__{_name}__", _like(getattr(np.ndarray, f"__{_name}__")))


def empty(shape, dtype=float, order="C"):
    assert get_current_stream().captured is None, "Nothing may be allocated while a stream is captured."
    dtype, shape = np.dtype(dtype), shape if isinstance(shape, tuple) else (shape,)
    use_device()
    if dtype != BFLOAT16 and (dtype.kind not in "biuf" or dtype.type.__module__ != "numpy"):
        raise ValueError(f"Unsupported dtype {dtype}")
    if (size := math.prod(shape) * dtype.itemsize) > machine.free_bytes:
        raise real.cuda.memory.OutOfMemoryError(size, 0)
    return _on_card(device_memory.allocate(size).view(dtype).reshape(shape))


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    if not isinstance(a, ndarray):
        return _wrap(np.asarray(a, dtype, order))
    unchanged = (dtype is None or a.dtype == dtype) and (order is None or a.flags.c_contiguous)
    return a if unchanged else _like(np.array)(a, dtype, order=order or "K")


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def alloc_pinned_memory(size):
    return pinned_memory.allocate(size)


def _build(source, *flags):
    path = Path(_folder.name, hashlib.sha256(source.encode()).hexdigest() + ".so")
    if not path.exists():
        command = ["g++", "-xc++", "-std=c++17", "-w", "-shared", "-fPIC", "-pipe", "-include", HEADER, *flags]
        done = subprocess.run([*command, "-", "-o", path], input=source, text=True, capture_output=True, check=False)
        assert not done.returncode, done.stderr[:4000]
    return path


@functools.cache
def _runtime():
    library = ctypes.CDLL(_build("", "-DRUNTIME", "-O1", "-U_FORTIFY_SOURCE"), ctypes.RTLD_GLOBAL)
    library.launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_uint] * 3]
    return library


class Module:
    def load(self, cubin):
        source = cubin.decode()
        machine.sources.append(source)
        self.parameters = {
            name: [parameter.rpartition(" ")[0].removesuffix(" __restrict__") for parameter in parameters.split(", ")]
            for name, parameters in re.findall(r"\) (kernel_\w+)\((.*)\) \{", source)
        }
        bodies = source.split('extern "C" __global__')[1:]
        self.multiplies = {
            name: "multiply_add<" in body or "fma(" in body for name, body in zip(self.parameters, bodies, strict=True)
        }
        self.guarded = set(re.findall(r"(kernel_\w+)\(.* only_if_flagged\)", source))
        for name, kinds in self.parameters.items():
            assert all(kind == "long long" or kind.endswith("*") for kind in kinds)
            casts = ", ".join(f"({kind})values[{number}]" for number, kind in enumerate(kinds))
            source += f'extern "C" void call_{name}(long long* values) {{ {name}({casts}); }}\n'
        _runtime()
        self.library = ctypes.CDLL(_build(source, "-O0"))

    def get_function(self, name):
        return Function(self, name)


class Function:
    def __init__(self, module, funcname):
        self.kinds, self.entry = module.parameters[funcname], getattr(module.library, f"call_{funcname}")
        self.multiplies, self.is_guarded = module.multiplies[funcname], funcname in module.guarded

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        assert block == (256,) and type(grid) is tuple
        assert all(type(number) is int for number in (*grid, *args)), "Only a Python integer is passed as 64 bits."
        assert all(0 < size <= most for size, most in zip(grid, (2**31 - 1, 65535, 65535), strict=False))
        addresses = [value for kind, value in zip(self.kinds, args, strict=True) if kind.endswith("*") and value]

        def work():
            blocks = [device_memory.holding(address) for address in addresses]
            values = (ctypes.c_longlong * len(args))(*args)
            diverged = _runtime().launch(ctypes.cast(self.entry, ctypes.c_void_p), values, *(*grid, 1, 1)[:3])
            assert not diverged, "Only some threads of a block reached a barrier."
            guards = b"".join(block[:GUARD].tobytes() + block[-GUARD:].tobytes() for block in blocks)
            assert not guards.strip(b"\xff"), "A kernel wrote outside an array."

        machine.launches += 1
        kind = "product kernel" if self.multiplies and not (self.is_guarded and args[-1]) else "other kernel"
        stream.submit(work, [device_memory.holding(address) for address in addresses], kind=kind)


class _Namespace:
    """What is given, and else numpy's function wherever CuPy has one of that name."""

    def __init__(self, ours, theirs, **given):
        self.__dict__.update(given, _ours=ours, _theirs=theirs)

    def __getattr__(self, name):
        ours, theirs = getattr(self._ours, name), getattr(self._theirs, name)
        return _Namespace(ours, theirs) if inspect.ismodule(ours) else _like(ours, theirs)


def _properties(device):
    return {
        "name": b"Double",
        "totalGlobalMem": 1 << 34,
        "multiProcessorCount": machine.processors,
        "major": machine.capability // 10,
        "minor": machine.capability % 10,
    }


_pool = SimpleNamespace(free_all_blocks=lambda: None)
cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    Graph=Graph,
    Module=Module,
    MemoryPointer=MemoryPointer,
    UnownedMemory=UnownedMemory,
    get_elapsed_time=get_elapsed_time,
    get_current_stream=get_current_stream,
    alloc_pinned_memory=alloc_pinned_memory,
    driver=SimpleNamespace(
        CUDADriverError=real.cuda.driver.CUDADriverError, ctxGetCurrent=lambda: int(current("has_context", False))
    ),
    runtime=SimpleNamespace(
        CUDARuntimeError=real.cuda.runtime.CUDARuntimeError,
        getDeviceCount=lambda: machine.cards,
        getDeviceProperties=_properties,
        getDevice=lambda: current("device", 0),
        setDevice=set_device,
        memcpyAsync=memcpyAsync,
        driverGetVersion=lambda: 13000,
    ),
    # The "cubin" is the source, which Module builds for the host. The tests give the same sources to the real NVRTC.
    nvrtc=SimpleNamespace(
        getSupportedArchs=lambda: machine.architectures,
        createProgram=lambda src, name, headers, include_names: src,
        compileProgram=lambda prog, options: None,
        getPTX=lambda prog: prog.encode(),
        getCUBIN=lambda prog: prog.encode(),
        destroyProgram=lambda prog: None,
    ),
)
cupy = _Namespace(
    np,
    real,
    cuda=cuda,
    ndarray=ndarray,
    empty=empty,
    asarray=asarray,
    asnumpy=asnumpy,
    get_default_memory_pool=lambda: _pool,
    get_default_pinned_memory_pool=lambda: _pool,
)


@contextmanager
def installed(self_test=False):
    """Make "cuda:N" mean the double. The self-test takes seconds, so it is left out unless asked for."""
    machine.__init__()
    thread.__dict__.clear()
    cublas, cublas_lt, card = Cublas(), CublasLt(), cards.Card(cupy, 0)
    card.libraries = frozenset(opening.LIBRARIES)
    with (
        mock.patch.object(opening, "import_cupy", lambda: cupy),
        mock.patch.object(opening, "_cards", {} if self_test else {0: card}),
        mock.patch.object(blas, "load_library", lambda: cublas),
        mock.patch.object(blas_lt, "load_library", lambda: cublas_lt),
        mock.patch.object(dnn, "load_frontend", lambda: cudnn_double),
    ):
        yield machine


def compile_for_a_card(sources, capability=90):
    """Give each kernel in these modules to the real NVRTC, and return how many there are."""
    start = 'extern "C" __global__'
    kernels = sorted({start + kernel.rstrip() for source in sources for kernel in source.split(start)[1:]})
    for first in range(0, len(kernels), 50):
        source = "\n".join([nvrtc.PRELUDE, *kernels[first : first + 50]])
        assert nvrtc.compile_source(real.cuda.nvrtc, source, capability).startswith(b"\x7fELF")
    return len(kernels)
