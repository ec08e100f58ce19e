"""The standard's Attention, ONNX Runtime's attention ops, and its rotary embedding."""

import numpy as np
import pytest
from onnx import TensorProto

import graphmill_engine as gm
from microsoft_models import Case, Fed, integers
from onnx_models import assert_gradients_match_differences, load, normal, run_peer


def sized(batch, length, past=0, new=None):
    new = new or length
    return {"batch": batch, "length": length, "past": past, "new": new, "total": past + new} | {
        "twice": 2 * batch,
        "thrice": 3 * batch + 2,
    }


def drawn(make, *shape, dtype="int32"):
    return Fed(*shape, dtype=dtype, make=make)


def flags(*shape, dtype="int32"):
    """A mask that always keeps the first key."""
    return drawn(lambda shape, _: integers(0, 2, *shape) | (np.arange(shape[-1]) == 0), *shape, dtype=dtype)


def ends(sizes):
    return sizes["total"] - np.arange(sizes["batch"]) % 2


PROMPTS = sized(3, 5), sized(1, 2)
STEPS = sized(3, 4, past=3), sized(2, 1, past=5), sized(1, 3)
MASKS = {
    "none": None,
    "ends": drawn(lambda _, sizes: ends(sizes), "batch"),
    "ends and starts": drawn(lambda _, sizes: [*ends(sizes), *np.arange(sizes["batch"]) % 2], "twice"),
    "ends and offsets": drawn(lambda _, sizes: [*ends(sizes), *[1] * (2 * sizes["batch"] + 2)], "thrice"),
    "keys": flags("batch", "total"),
    "queries and keys": flags("batch", "length", "total"),
}
BIASES = Fed("batch", 2, "length", "total"), Fed(1, 2, "length", "total"), Fed("batch", 1, "length", "total")
BOTH = True, True


def projected(mask=None, past=None, bias=None, widths=24, dtype="float32", **attributes):
    weights = (normal(6, widths) / 2).astype(dtype), normal(widths).astype(dtype)
    x = Fed("batch", "length", 6, dtype=dtype)
    return Case("Attention", x, *weights, mask, past, bias, **{"num_heads": 2} | attributes)


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_projected_attention_with_every_mask(mask, unidirectional):
    projected(MASKS[mask], unidirectional=unidirectional).check(*PROMPTS)
    past = Fed(2, "batch", 2, "past", 4)
    projected(MASKS[mask], past, unidirectional=unidirectional, outputs=BOTH).check(*STEPS)


@pytest.mark.parametrize(
    "change",
    [
        *({"bias": bias} for bias in BIASES),
        {"scale": 0.9},
        {"mask_filter_value": -2.0},
        {"mask_filter_value": float(np.finfo("float32").min)},
        {"widths": 28, "qkv_hidden_sizes": [8, 8, 12]},
        {"outputs": BOTH},
    ],
)
def test_projected_attention_attributes(change):
    projected(MASKS["keys"], **change).check(*PROMPTS)


@pytest.mark.parametrize(("batch", "count"), [(2, 2), (2, 4), (2, "total"), ("batch", 4), ("batch", 2), (2, 8)])
def test_the_form_of_a_mask_follows_from_its_length(batch, count):
    mask = drawn(lambda shape, _: [4, 3, 1, 2, 0, 0, 0, 0][: shape[0]], count)
    case = Case("Attention", Fed(batch, 4, 6), normal(6, 24), normal(24), mask, num_heads=2)
    case.check(sized(2, 4))


def test_a_mask_of_no_known_form_is_an_error():
    with pytest.raises(gm.InputError, match="for each of 2 sequences, but got 3"):
        projected(flags("length")).run(**sized(2, 3))


def test_a_sequence_that_is_all_padding_still_has_an_answer():
    projected(drawn(lambda shape, _: np.zeros(shape), "batch"), mask_filter_value=-3e38).check(*PROMPTS)


@pytest.mark.parametrize("columns", [(), (24,)])
@pytest.mark.parametrize(("dtype", "low"), [("int8", -60), ("uint8", 0)])
def test_quantised_attention(dtype, low, columns):
    x = drawn(lambda shape, _: integers(0, 256, *shape), "batch", "length", 6, dtype="uint8")
    scales = np.float32(0.01), np.abs(normal(*columns)) / 100
    zero_points = np.uint8(120), integers(low + 50, low + 70, *columns, dtype=dtype)
    weights, past = integers(low, low + 120, 6, 24, dtype=dtype), Fed(2, "batch", 2, "past", 4)
    operands = x, weights, normal(24), *scales, MASKS["keys"], *zero_points, past
    Case("QAttention", *operands, num_heads=2, unidirectional=1, outputs=BOTH).check(*STEPS)
    Case("QAttention", *operands[:5], num_heads=2, scale=0.1).check(*PROMPTS)


QUERY, KEY, VALUE = Fed("batch", "length", 8), Fed("batch", "new", 8), Fed("batch", "new", 12)
PAST = Fed("batch", 2, "past", 4), Fed("batch", 2, "past", 4)
CROSS = sized(3, 4, new=6), sized(2, 1, new=3), sized(1, 3)


def multi_head(*operands, **attributes):
    return Case("MultiHeadAttention", *operands, **{"num_heads": 2} | attributes)


@pytest.mark.parametrize("mask", [name for name in MASKS if name != "ends and starts"])
def test_multi_head_attention_with_every_mask(mask):
    multi_head(QUERY, KEY, VALUE, normal(28), MASKS[mask], scale=0.3).check(*CROSS)
    operands = QUERY, QUERY, QUERY, normal(24), MASKS[mask], BIASES[1], *PAST
    multi_head(*operands, unidirectional=1, outputs=[True] * 3).check(*STEPS)


def test_causal_attention_to_another_length():
    case = multi_head(QUERY, KEY, KEY, unidirectional=1)
    case.check(*CROSS[1:])
    with pytest.raises(gm.InputError, match="expected one query or as many as the 6 new keys"):
        case.run(**CROSS[0])


@pytest.mark.parametrize("bias", [None, normal(24)])
def test_attention_to_keys_that_are_split_into_heads(bias):
    multi_head(QUERY, Fed("batch", 2, "new", 4), Fed("batch", 2, "new", 4), bias).check(*CROSS)


def test_the_scores_of_multi_head_attention():
    operands = QUERY, QUERY, QUERY, None, MASKS["keys"], BIASES[0], *PAST
    case = multi_head(*operands, mask_filter_value=-3.0, outputs=[True] * 4)
    case.model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT  # ONNX Runtime cannot infer it.
    case.check(*STEPS)


@pytest.mark.parametrize("parts", [2, 3])
def test_packed_operands_of_multi_head_attention(parts):
    """ONNX Runtime takes these only on a GPU, so it is given the parts."""
    packed = Fed("batch", "length", 2, parts, 4)
    case = multi_head(packed, None, None, normal(24)) if parts == 3 else multi_head(QUERY, packed, None, normal(24))
    *query, whole = case.feeds(**PROMPTS[0]).values()
    apart = [*query, *(whole[:, :, :, part].reshape(3, 5, 8) for part in range(parts))]
    expected = run_peer(
        multi_head(QUERY, QUERY, QUERY, normal(24)).model, dict(zip(["x0", "x1", "x2"], apart, strict=True))
    )
    np.testing.assert_allclose(case.run(**PROMPTS[0]), expected, atol=1e-5)


def angles(pairs, dtype="float32"):
    return np.cos(normal(20, pairs)).astype(dtype), np.sin(normal(20, pairs)).astype(dtype)


PLACES = drawn(lambda shape, _: integers(0, 20, *shape), "batch", "length", dtype="int64")


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("places", [PLACES, drawn(lambda *_: [7], 1, dtype="int64")])
@pytest.mark.parametrize("x", [Fed("batch", "length", 24), Fed("batch", 3, "length", 8)])
def test_rotary_embedding(x, places, interleaved):
    Case("RotaryEmbedding", x, places, *angles(4), interleaved=interleaved).check(*PROMPTS)
    partly = {"num_heads": 3, "rotary_embedding_dim": 4, "interleaved": interleaved}
    Case("RotaryEmbedding", x, places, *angles(2), **partly).check(*PROMPTS)


def test_a_position_beyond_the_table_is_an_error():
    with pytest.raises(gm.InputError, match="index"):
        Case("RotaryEmbedding", Fed(1, 5, 8), np.int64([16]), *angles(4)).run("cpu")


def grouped(*more, packed=False, past="past", last=None, dtype="float32", **attributes):
    """Four query heads and two key heads, of 16 features."""
    widths = [128, None, None] if packed else [64, 32, 32]
    new = [width and Fed("batch", "length", width, dtype=dtype) for width in widths]
    caches = [past and Fed("batch", 2, past, 16, dtype=dtype)] * 2
    last = drawn(last or (lambda shape, sizes: np.full(shape, sizes["total"] - 1)), "batch")
    total = drawn(lambda _, sizes: sizes["total"])
    attributes = {"num_heads": 4, "kv_num_heads": 2, "outputs": [True] * 3} | attributes
    return Case("GroupQueryAttention", *new, *caches, last, total, *more, **attributes)


GENERATION = sized(2, 5), sized(3, 1, past=6), sized(1, 3, past=4)
"""A prompt, a token, and a further prompt."""


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "attributes",
    [{}, {"scale": 0.6}, {"softcap": 1.5}, {"local_window_size": 3}, {"smooth_softmax": 1}, {"causal": 0}],
)
def test_grouped_attention(attributes, packed):
    grouped(packed=packed, **attributes).check(*GENERATION)


def test_grouped_attention_without_a_past():
    grouped(past=None).check(*PROMPTS)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("places", [None, PLACES])
def test_grouped_attention_that_rotates(places, interleaved):
    grouped(*angles(8), places, do_rotary=1, rotary_interleaved=interleaved).check(*GENERATION)


def test_grouped_attention_with_a_bias_and_sinks():
    grouped(None, None, None, Fed("batch", 1, "length", "total"), normal(4)).check(*GENERATION)


@pytest.mark.parametrize("past", ["past", 12])
def test_sequences_of_different_lengths_in_one_cache(past):
    case = grouped(*angles(8), past=past, last=lambda _, sizes: ends(sizes) - 1, do_rotary=1)
    case.check(*GENERATION)


@pytest.mark.parametrize("last", [-1, 7, 2**31 - 1])
def test_a_last_token_outside_the_cache_is_an_error(last):
    with pytest.raises(gm.InputError, match="Expected seqlens_k from 0"):
        grouped(last=lambda shape, _: np.full(shape, last)).run(**GENERATION[1])


def standard(*more, joined=False, dtype="float32", **attributes):
    shapes = [(4, "length", 4), (2, "new", 4), (2, "new", 6)]
    if joined:
        shapes = [(length, heads * size) for heads, length, size in shapes]
        attributes |= {"q_num_heads": 4, "kv_num_heads": 2}
    operands = [Fed("batch", *shape, dtype=dtype) for shape in shapes]
    return Case("Attention", *operands, *more, domain="", standard_opset=24, **attributes)


STANDARD_PAST = Fed("batch", 2, "past", 4), Fed("batch", 2, "past", 6)


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("mask", [None, flags("batch", 1, "length", "total", dtype="bool"), Fed("length", "total")])
def test_the_standard_op(mask, is_causal, joined):
    standard(mask, joined=joined, is_causal=is_causal, softcap=2.0).check(*CROSS)
    standard(mask, *STANDARD_PAST, joined=joined, is_causal=is_causal, outputs=[True] * 3).check(*STEPS)


@pytest.mark.parametrize(
    "mask", [np.array([[True, False, True], [False] * 3]), np.array([[0, -np.inf, 1], [-np.inf] * 3])]
)
def test_a_query_that_sees_no_key_gives_zeros_and_a_gradient(mask):
    case, sizes = standard(mask, dtype="float64"), sized(2, 2, new=3)
    (y,) = case.run(**sizes)
    assert y[:, :, 0].all()
    assert not y[:, :, 1].any()
    feeds = case.feeds(**sizes)
    assert np.isfinite(gm.compile(load(case.model), "numpy").gradients(feeds, "y0", ["x2"])["x2"]).all()
    assert_gradients_match_differences(case.model, feeds, list(feeds))


@pytest.mark.parametrize(
    ("case", "all_sizes"),
    [
        (projected(MASKS["ends and starts"], Fed(2, "batch", 2, "past", 4), outputs=BOTH), STEPS),
        (
            multi_head(
                QUERY, QUERY, QUERY, normal(24), MASKS["keys"], None, *PAST, unidirectional=1, outputs=[True] * 3
            ),
            STEPS,
        ),
        (
            grouped(*angles(8), packed=True, do_rotary=1, local_window_size=4, last=lambda _, sizes: ends(sizes) - 1),
            GENERATION[1:],
        ),
        (standard(flags("length", "total", dtype="bool"), *STANDARD_PAST, is_causal=1, outputs=[True] * 3), STEPS),
    ],
)
def test_compiled_attention(case, all_sizes):
    case.check(*all_sizes, device="cpu")


def test_attention_in_float16():
    projected(MASKS["keys"], dtype="float16").check(*PROMPTS, tolerance=3e-3)
    grouped(*angles(8, "float16"), do_rotary=1, dtype="float16").check(*GENERATION, tolerance=3e-3)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (projected(do_rotary=1), "attribute 'do_rotary' is not supported"),
        (projected(past_present_share_buffer=1), "attribute 'past_present_share_buffer' is not supported"),
        (projected(flags("batch", 1, 9, 9)), "mask with 4 axes is not supported"),
        (projected(num_heads=3), "do not divide into 3 heads"),
        (projected(num_heads=0), "positive number of heads"),
        (projected(qkv_hidden_sizes=[4, 4, 4]), "Expected the projected input to have the shape"),
        (projected(window=4), "no attribute 'window'"),
        (multi_head(QUERY, KEY, KEY, None, None, None, *PAST, np.int32([1])), "input 'past_sequence_length' is not"),
        (multi_head(QUERY, KEY, KEY, None, None, None, PAST[0]), "both past_key and past_value"),
        (grouped(k_quant_type="PER_TENSOR"), "attribute 'k_quant_type' is not supported"),
        (grouped(sliding_window_cache=1), "attribute 'sliding_window_cache' is not supported"),
        (grouped(*[None] * 7, normal(16), normal(16)), "input 'q_norm_weight' is not supported"),
        (grouped(do_rotary=1), "Expected cos_cache and sin_cache"),
        (Case("RotaryEmbedding", QUERY, PLACES, *angles(4), scale=2.0), "attribute 'scale' is not supported"),
    ],
)
def test_what_is_refused(case, message):
    with pytest.raises(gm.ModelError, match=message):
        load(case.model)
