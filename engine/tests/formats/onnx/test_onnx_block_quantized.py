"""MatMulNBits and GatherBlockQuantized."""

import ml_dtypes
import numpy as np
import pytest

import graphmill_engine as gm
from graphmill_engine.core.products import matmul
from graphmill_engine.core.walk import in_order
from graphmill_engine.graph.graph import lowered
from graphmill_engine.graph.lowering import Mode
from microsoft_models import Case, Fed, integers
from onnx_models import DEVICES, load, normal

SIZES = {"batch": 2, "length": 3}, {"batch": 1, "length": 1}


def random_bytes(*shape, seed=0):
    return integers(0, 256, *shape, dtype="uint8", seed=seed)


def product(bits=4, depth=80, zero=None, groups=None, bias=None, dtype="float32", leading=("batch", "length"), **more):
    blocks = -(-depth // 32)
    zero_points = {
        None: None,
        "packed": random_bytes(5, -(-blocks * bits // 8)),
        "flat": random_bytes(5 * -(-blocks * bits // 8)),
        "float": (normal(5, blocks, seed=1) + 2 ** (bits - 1)).astype(dtype),
    }[zero]
    operands = random_bytes(5, blocks, 4 * bits), normal(5, blocks).astype(dtype), zero_points, groups, bias
    attributes = {"K": depth, "N": 5, "bits": bits, "block_size": 32} | more
    return Case("MatMulNBits", Fed(*leading, depth, dtype=dtype), *operands, **attributes)


def nodes_of(case):
    graph = load(case.model)
    return in_order([lowered(graph, Mode()).tensor(graph.outputs[0]).node])


@pytest.mark.parametrize("depth", [64, 80, 7])
@pytest.mark.parametrize("zero", [None, "packed", "flat"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_products(bits, zero, depth):
    product(bits, depth, zero, bias=normal(5)).check(*SIZES)


@pytest.mark.parametrize(("bits", "zero"), [(2, "packed"), (4, None), (4, "packed"), (4, "float"), (8, None)])
def test_compiled_products(bits, zero):
    product(bits, zero=zero).check(*SIZES, device="cpu")


@pytest.mark.parametrize("leading", [(), ("batch",), ("batch", 2, "length")])
def test_products_of_any_rank(leading):
    product(leading=leading).check(*SIZES)


@pytest.mark.parametrize("zero", [None, "float"])
@pytest.mark.parametrize("groups", [integers(0, 3, 96), np.arange(96, dtype="int32") // 32])
def test_rows_that_choose_their_block(groups, zero):
    product(depth=96, zero=zero, groups=groups).check(*SIZES)


def test_rows_that_choose_their_block_take_its_packed_zero_point():
    """ONNX Runtime ignores these zero points, so the definition is the oracle."""
    groups, rows = integers(0, 3, 96), normal(2, 96)

    def nibbles(packed):
        return np.stack([packed & 15, packed >> 4], -1).reshape(5, -1).astype("float32")

    weights = (nibbles(random_bytes(5, 3, 16)) - nibbles(random_bytes(5, 2))[:, groups]) * normal(5, 3)[:, groups]
    (found,) = product(depth=96, zero="packed", groups=groups, leading=["batch"]).run(batch=2)
    np.testing.assert_allclose(found, rows @ weights.T, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_products_in_float16(device):
    product(zero="packed", bias=normal(5).astype("float16"), dtype="float16").check(
        *SIZES, device=device, tolerance=1e-3
    )


@pytest.mark.parametrize("level", range(5))
def test_only_the_lowest_accuracy_lets_a_target_quantise_the_activations(level):
    case = product(accuracy_level=level)
    (node,) = [node for node in nodes_of(case) if node.op is matmul]
    assert node.attributes.get("precision") == (np.dtype("int8") if level == 4 else None)
    np.testing.assert_array_equal(case.run(**SIZES[0]), product().run(**SIZES[0]))


def test_the_weights_stay_packed_at_load():
    assert max(node.value.nbytes for node in nodes_of(product(depth=640)) if node.is_constant) == 640 * 5 // 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_prepacked": 1}, "attribute 'weight_prepacked' is not supported"),
        ({"bits": 3}, "Expected bits to be one of"),
        ({"block_size": 24}, "power of two"),
        ({"N": 6}, "Expected B to have the shape"),
        ({"K": None}, "attribute 'K' is missing"),
        ({"dtype": "int32"}, "Expected float values for the input 'a'"),
        ({"bias": normal(4)}, "Expected bias to have the shape"),
    ],
)
def test_products_that_are_refused(change, message):
    with pytest.raises(gm.ModelError, match=message):
        load(product(**change).model)


def test_a_block_that_does_not_exist_is_an_error():
    with pytest.raises(gm.GraphmillError, match="index"):
        product(depth=96, groups=np.full(96, 3, "int32")).run(**SIZES[0])


@pytest.mark.parametrize("quant_type", [0, 1])
def test_products_with_coded_weights(quant_type):
    operands = Fed("batch", "length", 27), random_bytes(68), normal(9)
    Case("MatMulBnb4", *operands, K=27, N=5, block_size=16, quant_type=quant_type).check(*SIZES)


def places(count, dtype="int64", beyond=0):
    return Fed("batch", "length", dtype=dtype, make=lambda shape, _: integers(-count - beyond, count + beyond, *shape))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("with_zero", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gathering_packed_rows(bits, with_zero, device):
    zero_points = random_bytes(9, -(-3 * bits // 8)) if with_zero else None
    operands = random_bytes(9, 40 * bits // 8), places(9), normal(9, 3), zero_points
    Case("GatherBlockQuantized", *operands, bits=bits, block_size=16).check(*SIZES, device=device)


@pytest.mark.parametrize("quantize_axis", [0, 1, -1])
@pytest.mark.parametrize("gather_axis", [0, 1, -1])
@pytest.mark.parametrize(("dtype", "low", "with_zero"), [(ml_dtypes.int4, -8, False), (ml_dtypes.uint4, 0, True)])
def test_gathering_four_bit_types_along_any_axes(dtype, low, with_zero, gather_axis, quantize_axis):
    shape, blocks = [18, 20, 34], [18, 20, 34]
    blocks[quantize_axis] = -(-shape[quantize_axis] // 16)
    zero_points = integers(low, low + 16, *blocks, dtype=dtype) if with_zero else None
    operands = integers(low, low + 16, *shape, dtype=dtype), places(18, "int32"), normal(*blocks), zero_points
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    Case("GatherBlockQuantized", *operands, block_size=16, **axes).check(*SIZES)


@pytest.mark.parametrize("device", DEVICES)
def test_an_index_outside_the_table_gives_zeros(device):
    operands = integers(-8, 8, 3, 32, dtype=ml_dtypes.int4), places(3, beyond=3), normal(3, 2).astype("float16")
    case = Case("GatherBlockQuantized", *operands, block_size=16)
    case.check({"batch": 4, "length": 5}, device=device, tolerance=1e-3)
    assert not case.run(device, batch=4, length=5)[0].any(axis=-1).all()


@pytest.mark.parametrize(("block_size", "scales"), [(0, (1, 1)), (0, (9, 1)), (16, (9, 2))])
def test_gathering_narrow_floats(block_size, scales):
    table = normal(9, 32).astype(ml_dtypes.float8_e4m3fn)
    Case("GatherBlockQuantized", table, places(9), normal(*scales), block_size=block_size).check(*SIZES)


def test_only_the_gathered_rows_are_unpacked():
    case = Case("GatherBlockQuantized", random_bytes(1000, 16), places(1000), normal(1000, 1), block_size=32)
    assert all(node.is_constant for node in nodes_of(case) if 1000 in node.shape)
    assert {step.backend for step in gm.compile(load(case.model)).explain()} == {"cpu"}
