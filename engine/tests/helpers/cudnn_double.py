"""A strict stand-in for the package `cudnn`, after the source and docstrings of nvidia-cudnn-frontend 1.26.

A graph must go through its stages in order. Its engines are listed as the real ones may be, with those first that a
caller has to rule out: one that is not deterministic, one that narrows its inputs, and one on tensor cores.
"""

import enum
import itertools

import numpy as np

from card_double import BFLOAT16, as_tf32, library_relu, machine, strided, submit_library_work

data_type = enum.Enum("data_type", "NOT_SET FLOAT HALF BFLOAT16 INT8 INT32")
heur_mode = enum.Enum("heur_mode", "A B FALLBACK")
build_plan_policy = enum.Enum("build_plan_policy", "HEURISTICS_CHOICE ALL")
numerical_note = enum.Enum(
    "numerical_note", "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION NONDETERMINISTIC"
)

_DTYPES = {data_type.FLOAT: np.dtype("float32"), data_type.HALF: np.dtype("float16"), data_type.BFLOAT16: BFLOAT16}
_DTYPES |= {data_type.INT8: np.dtype("int8"), data_type.INT32: np.dtype("int32")}
_ENGINES = [
    {numerical_note.DOWN_CONVERT_INPUTS, numerical_note.TENSOR_CORE},
    {numerical_note.NONDETERMINISTIC},
    {numerical_note.TENSOR_CORE},
    set(),
]
_WORKSPACE_BYTES = 1000
_streams, _numbers = {}, itertools.count(1)


class cudnnGraphNotSupportedError(Exception):
    pass


def _supported(condition, message):
    if not condition:
        raise cudnnGraphNotSupportedError(message)


def create_handle():
    if machine.faults.get("cuDNN") == "missing":
        raise RuntimeError("Unable to find symbol cudnnCreate")
    _streams[handle := next(_numbers)] = 0
    return handle


def destroy_handle(handle):
    del _streams[handle]


def set_stream(handle, stream):
    assert handle in _streams
    _streams[handle] = stream


def create_kernel_cache():
    return object()


def _integers(values):
    assert type(values) is list and all(type(value) is int for value in values)
    return values


class tensor:
    def __init__(self, dim, compute=None, operands=()):
        self.dim, self.compute, self.operands = dim, compute, operands
        self.stride, self.data_type, self.uid, self.is_output = None, data_type.NOT_SET, None, False

    def set_output(self, value):
        self.is_output = value
        return self

    def set_dim(self, dim):
        assert _integers(dim) == self.dim
        return self

    def set_stride(self, stride):
        assert len(_integers(stride)) == len(self.dim) and min(stride) > 0
        self.stride = stride
        return self

    def set_data_type(self, data_type):
        self.data_type = data_type
        return self

    def set_uid(self, uid):
        self.uid = uid
        return self


class pygraph:
    def __init__(
        self,
        name="test_graph",
        io_data_type=data_type.NOT_SET,
        intermediate_data_type=data_type.NOT_SET,
        compute_data_type=data_type.NOT_SET,
        handle=None,
        kernel_cache=None,
        is_dynamic_shape_enabled=False,
    ):
        assert handle in _streams and intermediate_data_type == compute_data_type
        self.sums = _DTYPES[compute_data_type]
        assert is_dynamic_shape_enabled or kernel_cache is None, "A kernel cache needs dynamic shapes."
        self.inputs, self.computed, self.words, self.stage, self.engines = [], [], [], 0, list(_ENGINES)

    def _advance(self, stage):
        assert self.stage == stage - 1
        self.stage = stage

    def _add(self, word, dim, compute, *operands):
        assert self.stage == 0
        self.words.append(word)
        self.computed.append(tensor(dim, compute, operands))
        return self.computed[-1]

    def tensor(self, dim, stride, data_type=data_type.NOT_SET, is_virtual=False, name="", uid=-1):
        self.inputs.append(tensor(_integers(dim)).set_stride(stride).set_data_type(data_type).set_uid(uid))
        return self.inputs[-1]

    def conv_fprop(self, image, weight, padding=(), stride=(), dilation=()):
        """The number of groups follows from the channels of the two."""
        (batch, channels, *sides), (features, depth, *window) = image.dim, weight.dim
        assert len(sides) in (2, 3) and len(window) == len(padding) == len(stride) == len(dilation) == len(sides)
        groups = channels // depth
        assert channels % depth == 0 and features % groups == 0
        assert image.data_type == weight.data_type
        assert self.sums == (np.int32 if image.data_type == data_type.INT8 else np.float32)
        axes = list(zip(sides, window, _integers(padding), _integers(stride), _integers(dilation), strict=True))
        places = [(side + 2 * pad - (taps - 1) * apart - 1) // by + 1 for side, taps, pad, by, apart in axes]

        def compute(x, w):
            rounds = numerical_note.TENSOR_CORE in self.engine or machine.faults.get("cuDNN") == "uses TF32"
            if rounds and x.dtype == np.float32:
                x, w = as_tf32(x), as_tf32(w)
            if numerical_note.DOWN_CONVERT_INPUTS in self.engine:
                x = x.astype(BFLOAT16).astype(np.float32)
            x = np.pad(x, [(0, 0), (0, 0), *((pad, pad) for pad in padding)])
            result = np.zeros((batch, groups, features // groups, *places), self.sums)
            for tap in np.ndindex(*window):
                starts = [at * apart for at, apart in zip(tap, dilation, strict=True)]
                cut = [slice(at, at + (n - 1) * by + 1, by) for at, n, by in zip(starts, places, stride, strict=True)]
                seen = x[(..., *cut)].reshape(batch, groups, depth, *places)
                result += np.einsum("ngc...,gkc->ngk...", seen, w[(..., *tap)].reshape(groups, -1, depth))
            return result.reshape(batch, features, *places)

        return self._add("convolution", [batch, features, *places], compute, image, weight)

    def add(self, a, b):
        assert a.dim == b.dim
        return self._add("residual", a.dim, np.add, a, b)

    def bias(self, input, bias):
        assert bias.dim == [1, input.dim[1], *[1] * (len(input.dim) - 2)]
        return self._add("bias", input.dim, np.add, input, bias)

    def relu(self, input):
        return self._add("relu", input.dim, lambda x: library_relu("cuDNN", x), input)

    def sdpa(self, q, k, v, attn_scale=None, bias=None, generate_stats=None):
        """Each is (batch, heads, places, depth). Several heads of queries may share one of keys and values."""
        assert generate_stats is False and type(attn_scale) in (float, type(None))
        (batch, heads, queries, depth), keys = q.dim, k.dim[2]
        assert k.dim[::3] == [batch, depth] and v.dim[::2] == [batch, keys] and not heads % k.dim[1] + heads % v.dim[1]
        _supported(machine.capability >= 80, "SDPA FP16/BF16 requires SM80 (Ampere) or newer architecture")
        _supported(q.data_type == k.data_type == v.data_type != data_type.FLOAT, "Unsupported data type")
        _supported(not depth % 8 and not v.dim[3] % 8, "hidden_dim should be multiple of 8")
        _supported(q.stride[3] == k.stride[3] == v.stride[3] == 1, "The stride for the last dimension should be 1")
        if bias is not None:
            assert all(own in (1, size) for own, size in zip(bias.dim, (batch, heads, queries, keys), strict=True))

        def compute(q, k, v, bias=0):
            k, v = (np.repeat(x, heads // x.shape[1], 1) for x in (k, v))
            scores = q @ k.mT * np.float32(1 if attn_scale is None else attn_scale) + bias
            # It works in powers of two, where the least float overflows. A row with nothing left gives zeros.
            scores = scores * np.float32(np.log2(np.e))
            top = scores.max(-1, keepdims=True)
            raised = np.exp2(scores - np.where(top == -np.inf, 0, top))
            return (
                raised.astype(_DTYPES[self.inputs[0].data_type]).astype(np.float32)
                @ v
                / np.maximum(raised.sum(-1, keepdims=True), 1)
            )

        operands = [x for x in (q, k, v, bias) if x is not None]
        return [self._add("attention", [batch, heads, queries, v.dim[3]], compute, *operands), None]

    def validate(self):
        self._advance(1)
        (self.output,) = [x for x in self.computed if x.is_output]
        stored = [self.output, *self.inputs]
        assert len({x.uid for x in stored}) == len(stored) and all(x.stride and x.data_type in _DTYPES for x in stored)

    def build_operation_graph(self):
        self._advance(2)

    def create_execution_plans(self, modes):
        self._advance(3)
        assert modes and all(type(mode) is heur_mode for mode in modes)

    def deselect_numeric_notes(self, notes):
        assert self.stage == 3, "It filters the engines that have been found."
        self.engines = [engine for engine in self.engines if engine.isdisjoint(notes)]

    def deselect_workspace_greater_than(self, size):
        assert self.stage == 3 and size >= _WORKSPACE_BYTES

    def check_support(self):
        self._advance(4)
        _supported(machine.faults.get("cuDNN") != "has no kernel", "No valid engine configs")

    def build_plans(self, policy=build_plan_policy.HEURISTICS_CHOICE):
        self._advance(5)
        self.engine = self.engines[0]

    def get_workspace_size(self):
        assert self.stage == 5
        return _WORKSPACE_BYTES

    def execute(self, tensor_to_device_buffer, workspace, handle=None):
        stored = [self.output, *self.inputs]
        assert self.stage == 5 and tensor_to_device_buffer.keys() == {x.uid for x in stored}
        assert all(type(address) is int and address % 16 == 0 for address in tensor_to_device_buffer.values())
        if machine.faults.get("cuDNN") == "fails":
            raise RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")

        def find():
            arrays = [strided(tensor_to_device_buffer[x.uid], _DTYPES[x.data_type], x.dim, x.stride) for x in stored]
            return *arrays, strided(workspace, "uint8", (_WORKSPACE_BYTES,), (1,))

        def compute(*arrays):
            arrays[-1][...] = 0xFF
            values = {x: array.astype(self.sums) for x, array in zip(self.inputs, arrays, strict=False)}
            for x in self.computed:
                values[x] = x.compute(*(values[operand] for operand in x.operands))
            return values[self.output]

        notes = sorted(note.name for note in self.engine)
        words = [_DTYPES[self.inputs[0].data_type].name, *self.words, *notes]
        submit_library_work("cuDNN", _streams[handle], words, find, compute)
