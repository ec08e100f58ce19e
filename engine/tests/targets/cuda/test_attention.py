"""The generated attention kernel and cuDNN's, on the double."""

import numpy as np
import pytest

import graphmill_engine as gm
from core_helpers import Feeds
from cuda_cases import assert_matches_numpy, execute
from cupy_double import compile_for_a_card
from graphmill_engine.compiler.plan import Run
from graphmill_engine.compiler.target import Compilation
from graphmill_engine.core.compositions import softmax
from graphmill_engine.core.elementwise import cast, equal, select, tanh
from graphmill_engine.core.movement import broadcast, positions, reshape, swap_last_axes, transpose
from graphmill_engine.core.node import FLOAT16, FLOAT32
from graphmill_engine.support.limits import Limits
from graphmill_engine.targets.cuda import dnn_attention, opening
from graphmill_engine.targets.opening import open_target
from graphmill_engine.targets.probes import difference

ROUNDING = gm.Options(precision="bfloat16")


@pytest.fixture
def feeds(monkeypatch):
    monkeypatch.setattr(dnn_attention, "FEWEST_PLACES", 6)  # The double is slow.
    return Feeds(dtype=np.float32)


def attend(queries, keys, values, modify=lambda scores: scores, guard=lambda weights: weights):
    scores = modify(queries @ swap_last_axes(keys))
    return guard(softmax(scores, [scores.rank - 1])) @ values


def causal(scores):
    rows, keys = (positions(scores.shape, scores.rank + axis) for axis in (-2, -1))
    return select(keys <= rows + (scores.shape[-1] - scores.shape[-2]), scores * 0.5, -np.inf)


def zero_nans(weights):
    return select(~equal(weights, weights), 0, weights)


def grouped(feeds):
    batch, queries, keys = feeds.size(2), feeds.size(5), feeds.size(9)
    caches = [feeds.uniform(batch, 2, 1, keys, 8) for _ in range(2)]
    repeated = [reshape(broadcast(cache, (batch, 2, 3, keys, 8)), (batch, 6, keys, 8)) for cache in caches]
    return attend(feeds.uniform(batch, 6, queries, 8), *repeated, causal)


def padded(feeds, modify=lambda scores: scores / 4, dtype=FLOAT32):
    heads = [transpose(cast(cast(feeds.uniform(2, 11, 3, 8), dtype), FLOAT32), (0, 2, 1, 3)) for _ in range(3)]
    mask = np.where(np.arange(11) < [[7], [11]], 0, np.finfo(np.float32).min).astype(np.float32)
    bias = feeds.given(mask.reshape(2, 1, 1, 11))
    return transpose(attend(*heads, lambda scores: modify(scores) + bias), (0, 2, 1, 3)) * 2


def odd_rows(feeds, guard):
    """Masked at the start, by the least float, by -inf, and undefined in two ways."""
    bias = np.zeros((6, 140), np.float32)
    bias[0, :130], bias[1], bias[2], bias[3, 3], bias[4, 139] = -np.inf, -3e38, -np.inf, np.inf, np.nan
    operands, added = [feeds.uniform(count, 8) for count in (6, 140, 140)], feeds.given(bias)
    return attend(*operands, lambda scores: scores + added, guard), added


@pytest.mark.parametrize(("depth", "columns"), [(21, 40), pytest.param(256, 256, marks=pytest.mark.slow)])
def test_any_count_of_queries_and_keys(machine, feeds, depth, columns):
    queries, keys, target = feeds.size(1), feeds.size(1), open_target("cuda:0", None)
    operands = [feeds.uniform(2, *shape) for shape in ((queries, depth), (keys, depth), (keys, columns))]
    outputs = [attend(*operands, lambda scores: scores * 0.3)]
    plan = target.plan(list(feeds), outputs, Compilation())
    assert [(step.op, step.backend) for step in plan.explain()] == [("attention", "cuda")]
    for feeds[queries], feeds[keys] in (1, 1), (1, 130), (17, 64), (70, 67), (0, 3), (3, 0):
        feeds.update({x: feeds.array(*x.shape) for x in operands})
        assert_matches_numpy(target.execute(plan, list(feeds.values()), Run(Limits())), outputs, feeds)
    if depth == 256:  # The largest heads must fit a block's shared memory.
        assert compile_for_a_card(machine.sources, 75) == compile_for_a_card(machine.sources, 90) == 2


def test_masks_caps_shared_heads_and_scores_far_apart(machine, feeds):
    keys = feeds.given(np.linspace(-500, 500, 200, dtype=np.float32)[:, None] * np.ones(2, np.float32))
    queries = feeds.given(np.array([[1, 0], [-1, 0], [0, 0], [0.125, 0], [4, 0]], np.float32))
    outputs = [
        grouped(feeds),
        padded(feeds, lambda scores: 5 * tanh(scores / 5)),
        odd_rows(feeds, lambda weights: weights)[0],
        odd_rows(feeds, zero_nans)[0],
        attend(queries, keys, feeds.uniform(200, 3)),
    ]
    assert_matches_numpy(execute(open_target("cuda:0", None), outputs, feeds), outputs, feeds)
    assert sum(source.count("only_if_flagged &&") for source in machine.sources) == 5 and not machine.calls


def library_calls(machine, feeds, output, options, tolerance, change=lambda: None):
    target = open_target("cuda:0", None)
    plan = target.plan(list(feeds), [output], Compilation(options))
    for _ in range(3):
        machine.calls.clear()
        (found,) = target.execute(plan, list(feeds.values()), Run(Limits()))
        assert difference(found, execute(open_target("numpy", None), [output], feeds)[0]) < tolerance
        change()
    return [call[:3] for call in machine.calls]


@pytest.mark.parametrize("build", [grouped, padded])
def test_cudnn_takes_attention_that_may_be_rounded(machine, feeds, build):
    assert library_calls(machine, feeds, build(feeds), ROUNDING, 2e-2) == [("cuDNN", "bfloat16", "attention")]
    assert not opening.open_card(0).verdicts.dropped


def test_cudnn_takes_float16_operands_but_no_cap(machine, feeds):
    calls = library_calls(machine, feeds, padded(feeds, dtype=FLOAT16), gm.Options(), 2e-3)
    assert calls == [("cuDNN", "float16", "attention")]
    assert not library_calls(machine, feeds, padded(feeds, tanh, FLOAT16), gm.Options(), 2e-5)


def test_rows_that_cudnn_would_get_wrong_go_to_the_generated_kernel(machine, feeds):
    output, bias = odd_rows(feeds, zero_nans)
    turns = iter([feeds[bias], np.where(np.isfinite(feeds[bias]), feeds[bias], 0), None])
    feeds[bias] = np.zeros_like(feeds[bias])
    assert library_calls(machine, feeds, output, ROUNDING, 2e-2, lambda: feeds.update({bias: next(turns)}))


def test_cudnn_gets_no_step_of_a_decoder(machine, feeds):
    output = attend(feeds.uniform(2, 1, 8), feeds.uniform(2, 40, 8), feeds.uniform(2, 40, 8))
    assert not library_calls(machine, feeds, output, ROUNDING, 2e-5)


def test_a_wrong_attention_is_dropped(machine, feeds):
    machine.faults["cuDNN"] = "is wrong"
    assert not library_calls(machine, feeds, padded(feeds), ROUNDING, 2e-5)
    assert opening.open_card(0).verdicts.dropped[0].startswith("cuDNN's attention differed")


@pytest.mark.slow
@pytest.mark.parametrize("options", [gm.Options(), ROUNDING])
def test_the_kernels_compile_for_old_and_new_cards(machine, feeds, options):
    execute(open_target("cuda:0", None), [grouped(feeds), padded(feeds, dtype=FLOAT16)], feeds, options=options)
    assert compile_for_a_card(machine.sources, 75) == compile_for_a_card(machine.sources, 90) > 8
