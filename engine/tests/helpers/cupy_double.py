"""A strict stand-in for CuPy and cuBLAS, whose "card" is host memory and whose kernels are built by g++.

It refuses what a real card would refuse or get silently wrong: host arrays mixed with device arrays, pointers that
are not to live device memory, asynchronous copies from memory that is not pinned, and anything but launches while a
stream is captured. Copies and launches are queued until their stream is synchronised, so a missing wait gives a
wrong answer. New memory is filled with NaNs, and has guard bytes that are checked after every launch.
Calls of the array functions must fit the signatures of the real CuPy, which imports without a driver.
"""

import bisect
import ctypes
import functools
import hashlib
import inspect
import math
import operator
import re
import subprocess
import tempfile
import threading
import weakref
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cupy as real
import numpy as np

from graphmill_engine.targets.cuda import blas, cards, nvrtc, opening

HEADER = Path(__file__).with_name("host_cuda.h")
GUARD = 64
_folder = tempfile.TemporaryDirectory()
_lock = threading.RLock()
_thread = threading.local()


class Machine:
    """What a test can set and read."""

    def __init__(self):
        self.cards, self.processors, self.free_bytes, self.broken = 1, 4, 1 << 40, False
        self.sources, self.compute_types = [], set()
        self.launches = self.replays = self.downloads = self.uploads = 0


machine = Machine()


class _Blocks:
    """Live allocations, by address."""

    def __init__(self):
        self.starts, self.blocks = [], {}

    def allocate(self, size):
        block = np.full(size + 2 * GUARD, 0xFF, np.uint8)
        start = block.ctypes.data + GUARD
        with _lock:
            if start not in self.blocks:
                bisect.insort(self.starts, start)
            self.blocks[start] = weakref.ref(block)
        return block[GUARD : GUARD + size]

    def holding(self, address, size=0):
        with _lock:
            while at := bisect.bisect(self.starts, address):
                start = self.starts[at - 1]
                if (block := self.blocks[start]()) is not None:
                    assert address + size <= start + block.size - 2 * GUARD, "The access is outside its allocation."
                    return block
                del self.blocks[start], self.starts[at - 1]
        raise AssertionError("The address is not in live memory of this kind.")


_device_memory, _pinned_memory = _Blocks(), _Blocks()


def _current(name, default):
    return getattr(_thread, name, default)


class Device:
    def __init__(self, device=None):
        self.id = device

    def __enter__(self):
        self.before, _thread.device = _current("device", 0), self.id
        return self

    def __exit__(self, *_):
        _thread.device = self.before


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.ptr, self.queue, self.captured = id(self), [], None
        _streams[self.ptr] = self

    def __enter__(self):
        _thread.streams = (*_current("streams", ()), self)
        return self

    def __exit__(self, *_):
        _thread.streams = _thread.streams[:-1]

    def submit(self, work, *blocks):
        """A graph holds addresses only, so its work must find its memory again each time."""
        if self.captured is None:
            self.queue.append((work, blocks))
        else:
            self.captured.append(work)

    def synchronize(self):
        assert self.captured is None, "A stream cannot be waited for, or used by CuPy, while it is captured."
        if machine.broken:
            raise real.cuda.runtime.CUDARuntimeError(700)
        with _lock:
            while self.queue:
                self.queue[0][0]()
                del self.queue[0]

    def begin_capture(self, mode=None):
        self.captured = []

    def end_capture(self):
        graph, self.captured = Graph(self.captured), None
        return graph


_streams = weakref.WeakValueDictionary()
_null_stream = Stream(null=True)


def get_current_stream(device_id=-1):
    return (_current("streams", ()) or [_null_stream])[-1]


class Graph:
    def __init__(self, works):
        self.works = works

    def launch(self, stream=None):
        machine.replays += 1
        for work in self.works:
            stream.submit(work)


class MemoryPointer:
    def __init__(self, ptr):
        self.ptr = ptr

    def _move(self, target, source, size, stream):
        assert size > 0
        find = lambda: [kind.holding(address, size) for kind, address in (target, source)]  # noqa: E731
        # CuPy's pool orders the reuse of device memory on a stream, but not that of pinned memory.
        kept = [block for block, (kind, _) in zip(find(), (target, source), strict=True) if kind is _device_memory]
        stream.submit(lambda: (find(), ctypes.memmove(target[1], source[1], size)), kept)

    def copy_from_host_async(self, mem, size, stream=None):
        machine.uploads += 1
        self._move((_device_memory, self.ptr), (_pinned_memory, mem), size, stream)

    def copy_to_host_async(self, mem, size, stream=None):
        machine.downloads += 1
        self._move((_pinned_memory, mem), (_device_memory, self.ptr), size, stream)

    def copy_from_device_async(self, src, size, stream=None):
        self._move((_device_memory, self.ptr), (_device_memory, src.ptr), size, stream)

    def memset_async(self, value, size, stream=None):
        stream.submit(lambda: ctypes.memset(self.ptr, value, size), _device_memory.holding(self.ptr, size))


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
        return ndarray(value)
    result = (
        empty(value.T.shape, value.dtype)._array.T if np.isfortran(value) else empty(value.shape, value.dtype)._array
    )
    result[...] = value
    return ndarray(result)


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
        return _wrap(function(*arguments, **{key: _unwrap(value) for key, value in keywords.items()}), arguments)

    if hasattr(model, "at"):
        call.at = _like(function.at)
    return call


class ndarray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, array):
        self._array, self.device = array, Device(_current("device", 0))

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
        return MemoryPointer(self._array.ctypes.data if self._array.size else 0)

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


for _name in "add sub mul truediv floordiv mod pow and or xor".split():  # noqa: SIM905
    for _form in f"__{_name}__", f"__r{_name}__", f"__i{_name}__":
        setattr(ndarray, _form, _like(getattr(np.ndarray, _form)))
for _name in "lt le gt ge eq ne neg abs invert setitem int float bool".split():  # noqa: SIM905
    setattr(ndarray, f"__{_name}__", _like(getattr(np.ndarray, f"__{_name}__")))


def empty(shape, dtype=float, order="C"):
    assert get_current_stream().captured is None, "Nothing may be allocated while a stream is captured."
    dtype, shape = np.dtype(dtype), shape if isinstance(shape, tuple) else (shape,)
    if dtype.kind not in "biuf" or dtype.type.__module__ != "numpy":
        raise ValueError(f"Unsupported dtype {dtype}")
    if (size := math.prod(shape) * dtype.itemsize) > machine.free_bytes:
        raise real.cuda.memory.OutOfMemoryError(size, 0)
    return ndarray(_device_memory.allocate(size).view(dtype).reshape(shape))


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    if not isinstance(a, ndarray):
        return _wrap(np.asarray(a, dtype, order))
    unchanged = (dtype is None or a.dtype == dtype) and (order is None or a.flags.c_contiguous)
    return a if unchanged else _like(np.array)(a, dtype, order=order or "K")


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def alloc_pinned_memory(size):
    return _pinned_memory.allocate(size)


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

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        assert block == (256,) and type(grid) is tuple
        assert all(type(number) is int for number in (*grid, *args)), "Only a Python integer is passed as 64 bits."
        assert all(0 < size <= most for size, most in zip(grid, (2**31 - 1, 65535, 65535), strict=False))
        addresses = [value for kind, value in zip(self.kinds, args, strict=True) if kind.endswith("*") and value]

        def work():
            blocks = [_device_memory.holding(address) for address in addresses]
            values = (ctypes.c_longlong * len(args))(*args)
            diverged = _runtime().launch(ctypes.cast(self.entry, ctypes.c_void_p), values, *(*grid, 1, 1)[:3])
            assert not diverged, "Only some threads of a block reached a barrier."
            guards = b"".join(block[:GUARD].tobytes() + block[-GUARD:].tobytes() for block in blocks)
            assert not guards.strip(b"\xff"), "A kernel wrote outside an array."

        machine.launches += 1
        stream.submit(work, [_device_memory.holding(address) for address in addresses])


class Cublas:
    """Column-major, as documented, with the arguments checked against the signatures that the target declares."""

    def __init__(self):
        self.streams = {}

    def __getattr__(self, name):
        def call(*arguments):
            for kind, argument in zip(blas.SIGNATURES[name], arguments, strict=True):
                kind.from_param(argument)
            if name == "cublasCreate_v2":
                arguments[0][0] = len(self.streams) + 1
                self.streams[len(self.streams) + 1] = None
            elif name == "cublasSetStream_v2":
                self.streams[arguments[0].value] = arguments[1]
            elif name == "cublasGemmEx":
                head, tail = arguments[:10], arguments[17:]
                self.multiply(*head, 0, *arguments[10:13], 0, *arguments[13:17], 0, 1, *tail)
            elif name == "cublasGemmStridedBatchedEx":
                self.multiply(*arguments)
            return 0

        return call

    def multiply(self, handle, flip_a, flip_b, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        scalar = ctypes.c_double if compute == 70 else ctypes.c_float
        assert (scalar.from_address(alpha).value, scalar.from_address(beta).value) == (1, 0)
        assert (compute == 70) == (a[1] == 1) and min(m, n, k, count) > 0
        machine.compute_types.add(compute)

        def stack(address, kind, leading, stride, rows, columns):
            dtype = np.dtype({0: "float32", 1: "float64", 2: "float16"}[kind])
            assert leading >= rows
            size = ((count - 1) * stride + (columns - 1) * leading + rows) * dtype.itemsize
            block = _device_memory.holding(address, size)
            strides = [step * dtype.itemsize for step in (stride, 1, leading)]
            return np.ndarray((count, rows, columns), dtype, block, address - block.ctypes.data, strides)

        def operands():
            left = stack(*a, k, m).mT if flip_a else stack(*a, m, k)
            return left, stack(*b, n, k).mT if flip_b else stack(*b, k, n), stack(*c, m, n)

        @np.errstate(all="ignore")
        def work():
            left, right, result = operands()
            result[...] = left.astype(scalar) @ right.astype(scalar)

        _streams[self.streams[handle.value]].submit(work, operands())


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
        "major": 9,
        "minor": 0,
    }


_pool = SimpleNamespace(free_all_blocks=lambda: None)
cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    Module=Module,
    get_current_stream=get_current_stream,
    alloc_pinned_memory=alloc_pinned_memory,
    driver=SimpleNamespace(CUDADriverError=real.cuda.driver.CUDADriverError),
    runtime=SimpleNamespace(
        CUDARuntimeError=real.cuda.runtime.CUDARuntimeError,
        getDeviceCount=lambda: machine.cards,
        getDeviceProperties=_properties,
    ),
    # The "cubin" is the source, which Module builds for the host. The tests give the same sources to the real NVRTC.
    nvrtc=SimpleNamespace(
        getSupportedArchs=lambda: (90,),
        createProgram=lambda src, name, headers, include_names: src,
        compileProgram=lambda prog, options: None,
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
    library = Cublas()
    with (
        mock.patch.object(opening, "import_cupy", lambda: cupy),
        mock.patch.object(opening, "_cards", {} if self_test else {0: cards.Card(cupy, 0)}),
        mock.patch.object(blas, "load_library", lambda: library),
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
