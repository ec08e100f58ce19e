"""Library routines as candidates: which work each gets, and how one that fails, differs or is slower is dropped."""

import logging

import numpy as np
import pytest

import graphmill_engine as gm
from core_helpers import Feeds
from cuda_cases import assert_matches_numpy, execute
from graphmill_engine.compiler.plan import Run
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.compositions import relu
from graphmill_engine.core.elementwise import cast, rint, tanh
from graphmill_engine.core.movement import pad, slice_axis, transpose
from graphmill_engine.core.node import BFLOAT16, FLOAT16, FLOAT32, INT32, constant
from graphmill_engine.core.products import convolution
from graphmill_engine.support.limits import Limits
from graphmill_engine.targets.cuda import opening
from graphmill_engine.targets.opening import open_target
from graphmill_engine.targets.probes import difference


def numbers(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def fixed(*shape, dtype=FLOAT32):
    return cast(constant(numbers(*shape).astype(dtype), dtype), FLOAT32)


def given(feeds, *shape, dtype=FLOAT32):
    return cast(feeds.given(numbers(*shape).astype(dtype)), FLOAT32)


def layer(feeds, dtype=FLOAT32, residual=False):
    sums = given(feeds, 20, 24, dtype=dtype) @ fixed(24, 16, dtype=dtype) + fixed(16, dtype=dtype)
    return cast(relu(sums + given(feeds, 20, 16, dtype=dtype) if residual else sums), dtype)


def convolved(feeds, shape=(2, 6, 5, 8), features=16, groups=1, strides=1, dilations=1, dtype=FLOAT32):
    spatial = len(shape) - 2
    x = pad(given(feeds, *shape, dtype=dtype), (0, *[1] * spatial, 0), (0, *[2] * spatial, 0))
    weights = fixed(*(3, 2, 2)[:spatial], shape[-1] // groups, features, dtype=dtype)
    return convolution(x, weights, strides=(strides,) * spatial, dilations=(dilations,) * spatial, groups=groups)


def image_layer(feeds, dtype=FLOAT32, residual=False):
    sums = convolved(feeds, dtype=dtype) + fixed(16, dtype=dtype)
    return cast(relu(sums + given(feeds, *sums.shape, dtype=dtype) if residual else sums), dtype)


def library_calls(machine, build, tolerance=2e-5, **options):
    """What the libraries do in a run after the trials. The answer must be right."""
    feeds, target = Feeds(dtype=np.float32), open_target("cuda:0", None)
    outputs = [build(feeds)]
    plan = target.plan(list(feeds), outputs, Compilation(gm.Options(**options)))
    (expected,) = execute(open_target("numpy", None), outputs, feeds)
    for _ in range(3):
        machine.calls.clear()
        (found,) = target.execute(plan, list(feeds.values()), Run(Limits()))
        assert difference(found, expected) <= tolerance
    return [" ".join(call) for call in machine.calls]


def dropped():
    return opening.open_card(0).verdicts.dropped


def integer_product(feeds, depth=24):
    left, right = ((numbers(*shape) * 127).astype(np.int8) for shape in ((20, depth), (depth, 16)))
    return cast(feeds.given(left), INT32) @ cast(constant(right, right.dtype), INT32)


def shifted_product(feeds):
    left, right = (np.abs(numbers(*shape) * 255).astype(np.uint8) for shape in ((20, 24), (24, 16)))
    zero_point = cast(feeds.given(np.array([[7]], np.uint8)), INT32)
    return (cast(feeds.given(left), INT32) - zero_point) @ (cast(constant(right, right.dtype), INT32) - 200)


def integer_convolution(feeds):
    x, weights = ((numbers(*shape) * 127).astype(np.int8) for shape in ((2, 6, 5, 3), (3, 2, 3, 16)))
    operands = cast(feeds.given(x), INT32), cast(constant(weights, weights.dtype), INT32)
    return convolution(*operands, strides=(1, 1), dilations=(1, 1), groups=1)


WORK = {
    "bias and ReLU": (layer, "cuBLASLt float32 bias relu"),
    "a residual": (lambda feeds: layer(feeds, residual=True), "cuBLASLt float32 bias residual relu"),
    "float16": (lambda feeds: layer(feeds, FLOAT16, True), "cuBLASLt float16 bias residual relu"),
    "bfloat16": (lambda feeds: layer(feeds, BFLOAT16), "cuBLASLt bfloat16 bias relu"),
    "float16 that is stored wide": (lambda feeds: cast(layer(feeds, FLOAT16), FLOAT32), "cuBLASLt float16 bias relu"),
    "a stack": (lambda feeds: given(feeds, 3, 9, 8) @ given(feeds, 3, 8, 10) + fixed(10), "cuBLASLt float32 bias"),
    "a view that is not aligned": (
        lambda feeds: slice_axis(given(feeds, 20, 25), 1, 1, 24) @ fixed(24, 16) + fixed(16),
        "cuBLASLt float32 bias",
    ),
    "another epilogue": (lambda feeds: rint(tanh(layer(feeds)) * 4), "cuBLAS float32"),
    "a bias for each row": (lambda feeds: given(feeds, 16, 8) @ fixed(8, 16) + fixed(16, 1), "cuBLAS float32"),
    "a bias with more bits than the result": (
        lambda feeds: cast(given(feeds, 20, 8, dtype=FLOAT16) @ fixed(8, 16, dtype=FLOAT16) + fixed(16), FLOAT16),
        "cuBLAS float16",
    ),
    "int8": (integer_product, "cuBLAS int8"),
    "int8 in lines that are not whole words": (lambda feeds: integer_product(feeds, 23), "cuBLAS int8"),
    "uint8 less a zero point": (shifted_product, "cuBLAS int8"),
    "int8 columns that are not whole words": (
        lambda feeds: (
            cast(feeds.given(np.ones((20, 8), np.int8)), INT32) @ cast(feeds.given(np.ones((8, 9), np.int8)), INT32)
        ),
        None,
    ),
    "a convolution": (image_layer, "cuDNN float32 convolution bias relu NONDETERMINISTIC"),
    "a float16 convolution": (
        lambda feeds: image_layer(feeds, FLOAT16, True),
        "cuDNN float16 convolution residual bias relu NONDETERMINISTIC",
    ),
    "a convolution with a bias that has more bits than the result": (
        lambda feeds: cast(convolved(feeds, dtype=FLOAT16) + fixed(16), FLOAT16),
        "cuDNN float16 convolution bias NONDETERMINISTIC",
    ),
    "an int8 convolution": (integer_convolution, "cuDNN int8 convolution NONDETERMINISTIC"),
    "groups, strides and dilations": (
        lambda feeds: convolved(feeds, groups=2, strides=2, dilations=2) + fixed(16),
        "cuDNN float32 convolution NONDETERMINISTIC",
    ),
    "a line": (lambda feeds: convolved(feeds, (2, 9, 4), strides=2), "cuDNN float32 convolution NONDETERMINISTIC"),
    "a volume": (lambda feeds: convolved(feeds, (1, 3, 2, 3, 2)), "cuDNN float32 convolution NONDETERMINISTIC"),
    "an image stored transposed": (lambda feeds: transpose(convolved(feeds) + fixed(16), (0, 2, 1, 3)), None),
}


@pytest.mark.parametrize("name", WORK)
def test_work_goes_to_the_library_in_its_own_type(machine, name):
    build, call = WORK[name]
    calls = library_calls(machine, build, 8e-3 if "16" in (call or "") else 2e-5)
    assert calls == [call] * (call is not None)
    assert all("was slower" in line for line in dropped())


@pytest.mark.parametrize(("build", "start"), [(layer, "cuBLASLt"), (image_layer, "cuDNN")])
def test_precision_holds_for_products_and_convolutions(machine, build, start):
    assert library_calls(machine, build, 2e-2, precision="bfloat16")[0].startswith(f"{start} bfloat16")
    opening.open_card(0).has_modern_cores = False
    assert library_calls(machine, build, precision="bfloat16")[0].startswith(f"{start} float32")


def test_repeatable_runs_time_nothing_and_take_only_deterministic_engines(machine):
    machine.milliseconds["cuDNN"] = 100
    exact = library_calls(machine, image_layer, force_deterministic_algorithms=True)
    assert exact == ["cuDNN float32 convolution bias relu"]
    rounded = library_calls(machine, image_layer, 4e-3, force_deterministic_algorithms=True, allow_tf32=True)
    assert rounded == ["cuDNN float32 convolution bias relu TENSOR_CORE"]
    assert not dropped()


@pytest.mark.parametrize(
    ("fault", "line", "level"),
    [
        ("fails", "cuBLASLt failed: float32 matmul of 1 x 20 x 16 x 24. cublasLtMatmul gave status 13.", "WARNING"),
        ("is wrong", "cuBLASLt differed: float32 matmul of 1 x 20 x 16 x 24, ", "WARNING"),
        ("uses TF32", "cuBLASLt differed: float32 matmul of 1 x 20 x 16 x 24, by ", "WARNING"),
        ("drops NaN", "cuBLASLt differed: float32 matmul of 1 x 20 x 16 x 24, in its NaNs.", "WARNING"),
        ("has no kernel", "cuBLASLt had no kernel: float32 matmul", "INFO"),
        ("is slow", "cuBLASLt was slower: float32 matmul of 1 x 20 x 16 x 24 took 9000 us, against 110 us", "INFO"),
    ],
)
def test_a_bad_candidate_is_dropped_for_the_next(machine, caplog, fault, line, level):
    caplog.set_level(logging.INFO)
    machine.faults["cuBLASLt"] = fault
    machine.milliseconds["cuBLASLt"] = 9 if fault == "is slow" else 0.01
    assert library_calls(machine, layer) == ["cuBLAS float32"]
    (found,), (record,) = dropped(), caplog.records
    assert found.startswith(line) and found in record.message and record.levelname == level


@pytest.mark.parametrize("fault", ["fails", "is wrong", "uses TF32", "has no kernel"])
def test_with_no_candidate_left_the_generated_kernel_runs(machine, fault):
    machine.faults["cuDNN"] = fault
    assert not library_calls(machine, image_layer)
    assert len(dropped()) == 2


def test_a_library_that_is_slower_loses_to_the_generated_kernel(machine):
    machine.milliseconds["cuDNN"] = 2
    assert not library_calls(machine, image_layer)
    assert all("for the generated kernel" in line for line in dropped()) and len(dropped()) == 2


def test_a_verdict_holds_for_sizes_nearby_and_for_other_programs(machine):
    def run(rows):
        feeds = Feeds(dtype=np.float32)
        outputs = [feeds.uniform(feeds.size(rows), 24) @ fixed(24, 16)]
        machine.calls.clear()
        assert_matches_numpy(execute(open_target("cuda:0", None), outputs, feeds), outputs, feeds)
        return len(machine.calls)

    assert [run(rows) for rows in (20, 31, 32)] == [2, 1, 2]
    machine.faults["cuBLAS"] = "has no kernel"  # The winner may still refuse a size that it was not tried on.
    assert run(17) == 0 and dropped()[0].startswith("cuBLAS had no kernel")


def test_a_trial_does_not_depend_on_the_requests_values(machine):
    machine.faults["cuBLAS"] = "uses TF32"
    feeds = Feeds(dtype=np.float32)
    execute(open_target("cuda:0", None), [feeds.given(np.zeros((20, 24), np.float32)) @ fixed(24, 16)], feeds)
    assert dropped()[0].startswith("cuBLAS differed")


def test_a_candidate_that_brings_the_card_down_is_named(machine):
    machine.faults["cuDNN"] = "crashes"
    with pytest.raises(gm.DeviceError, match="cudaErrorIllegalAddress"):
        library_calls(machine, image_layer)
    assert dropped()[0].startswith("cuDNN's fused convolution failed")
