"""Which runs are recorded as CUDA graphs, and that their replays see new values."""

import numpy as np
import pytest

import graphmill_engine as gm
from cupy_double import cupy
from graphmill_engine.targets.cuda import opening, replay
from onnx_models import parse
from pool_helpers import assert_same, dense, load, node, random, recurrence, sequence


def programs(graph):
    return gm.compile(graph, "cuda:0"), gm.compile(graph, "numpy")


def test_a_repeated_shape_is_replayed_on_new_values(machine):
    program, reference = programs(dense())
    results = [(program.run({"x": x}), x) for x in (random(seed, 2 + seed % 2, 3) for seed in range(10))]
    for result, x in results:
        assert_same(result, reference.run({"x": x}))
    assert machine.replays == 6
    assert program.memory > reference.memory


def test_a_profile_times_every_step_and_is_never_replayed(machine):
    program = gm.compile(dense(), "cuda:0")
    for _ in range(3):
        program.run({"x": random(0, 4, 3)})
        steps = program.profile({"x": random(0, 4, 3)})
        assert [step.op for step in steps if step.seconds > 0] == ["matmul", "reduce"]
    assert machine.replays == 1


def test_a_recording_is_for_its_own_sequence_lengths(machine):
    program, reference = programs(load([sequence("x", 3)], *recurrence()))
    for seed, lengths in enumerate([[3, 1]] * 4 + [[1, 3], [2, 2], [3, 1]]):
        inputs = {"x": gm.Sequences(random(seed, 4, 3), lengths)}
        assert_same(program.run(inputs), reference.run(inputs))
    assert machine.replays == 3


def test_a_run_that_the_data_steers_is_never_replayed(machine):
    nodes = [node("steps", "Where", "flags")]
    program, reference = programs(
        load([sequence("x", 1)], [node("flags", "Greater", "x", "zero"), *nodes], [{"name": "zero", "value": 0.0}])
    )
    for seed in range(5):
        assert_same(program.run({"x": [random(seed, 9, 1)]}), reference.run({"x": [random(seed, 9, 1)]}))
    assert not machine.replays


@pytest.mark.parametrize("given_as", ["int32[b] lengths", "int64[b, s] mask"])
def test_an_onnx_lstm_with_sequence_lens_is_replayed(machine, given_as):
    counting = """axes = Constant <value = int64[1] {1}> ()  counts = ReduceSum <keepdims = 0> (mask, axes)
        lengths = Cast <to = 6> (counts)"""
    model = parse(f"""(float[s, b, 3] x, float[2, 8, 3] W, float[2, 8, 2] R, {given_as}) => (float[] y, float[] h) {{
        {counting * ("mask" in given_as)}
        y, h = LSTM <hidden_size = 2, direction = "bidirectional"> (x, W, R, , lengths) }}""")
    program, reference = programs(gm.load(model.SerializeToString()))
    for seed, lengths in enumerate([[3, 1]] * 4 + [[1, 3], [3, 1]]):
        mask = (np.arange(3) < np.array(lengths)[:, None]).astype(np.int64)
        inputs = {"x": random(seed, 3, 2, 3), "W": random(1, 2, 8, 3), "R": random(2, 2, 8, 2)}
        inputs |= {"mask": mask} if "mask" in given_as else {"lengths": np.array(lengths, np.int32)}
        assert_same(program.run(inputs), reference.run(inputs))
    assert machine.replays == 3
    with pytest.raises(gm.InputError, match="sequence_lens from 0 to 3"):
        program.run({name: value * 2 for name, value in inputs.items()})


def test_a_zero_point_that_the_run_finds_stays_on_the_card(machine):
    model = parse("""(float[b, 8] x, int8[8, 8] W) => (int32[] y) {
        levels, scale, zero = DynamicQuantizeLinear(x)  y = MatMulInteger(levels, W, zero) }""")
    program, reference = programs(gm.load(model.SerializeToString()))
    for seed in range(4):
        inputs = {"x": random(seed, 3, 8) + seed / 4, "W": (random(0, 8, 8) * 20).astype(np.int8)}
        assert_same(program.run(inputs), reference.run(inputs))
    assert machine.replays == 2


def test_a_run_on_strings_is_never_replayed(machine):
    model = parse(
        """(string[2] a, string[2] b, float[2] x) => (float[] y) {
            same = Equal(a, b)  negated = Neg(x)  y = Where(same, x, negated) }""",
        opset=19,
    )
    program, reference = programs(gm.load(model.SerializeToString()))
    for word in "aaaab":
        inputs = {"a": np.array(["a", "b"], object), "b": np.array([word] * 2, object), "x": random(0, 2)}
        assert_same(program.run(inputs), reference.run(inputs))
    assert machine.launches and not machine.replays


def deep(layers=12, width=32):
    nodes = [node(f"h{number + 1}", "Times", f"h{number}", "W") for number in range(layers)]
    fixed = {"name": "W", "value": (random(0, width, width) / width**0.5).tolist()}
    return load([{"name": "h0", "shape": [width]}], nodes, [fixed])


def test_a_recording_needs_only_the_memory_that_is_alive_at_once(machine, monkeypatch):
    x = random(0, 16, 32)
    monkeypatch.setattr(replay, "MOST_ARENA_BYTES", 3 * x.nbytes)
    program, reference = programs(deep())
    for factor in 1, 2, 3, 4:
        assert_same(program.run({"h0": x * factor}), reference.run({"h0": x * factor}))
    assert machine.replays == 2


def test_a_run_too_large_to_record_keeps_no_memory(machine, monkeypatch):
    x = random(0, 16, 32)
    monkeypatch.setattr(replay, "MOST_ARENA_BYTES", 2 * x.nbytes)
    (program, reference), held = programs(deep()), []
    for _ in range(3):
        assert_same(program.run({"h0": x}), reference.run({"h0": x}))
        held.append(program.memory)
    assert not machine.replays and len(set(held)) == 1


def test_every_batch_size_is_replayed_from_the_same_memory(machine):
    program, reference = programs(deep(layers=2))
    before, sizes = (
        program.run({"h0": random(0, 1, 32)}) and program.memory,
        np.random.default_rng(0).permutation(64) + 1,
    )
    for turn in range(3):
        machine.replays = 0
        for size in sizes:
            inputs = {"h0": random(turn, size, 32)}
            assert_same(program.run(inputs), reference.run(inputs))
    assert machine.replays == 64
    assert program.memory - before <= 2 * 3 * random(0, 64, 32).nbytes


def test_what_one_stream_has_seen_another_records_at_once(machine):
    program, inputs = gm.compile(dense(), "cuda:0"), {"x": random(0, 4, 3)}
    program.run(inputs)
    with opening.open_card(0).stream():
        program.run(inputs)
        program.run(inputs)
    assert machine.replays == 1


def test_recordings_are_bounded(machine, monkeypatch):
    monkeypatch.setattr(replay, "MOST_RECORDINGS", 4)
    program = gm.compile(dense(), "cuda:0")
    for rows in range(1, 8):
        for _ in range(2):
            program.run({"x": random(0, rows, 3)})
    assert len(program._target.replayer.recordings) == 4


@pytest.mark.parametrize("own_stream", [False, True])
def test_cupy_inputs_are_replayed_into_results_that_the_caller_keeps(machine, own_stream):
    (program, reference), asked = programs(dense()), ["z", "x", "W"]
    with cupy.cuda.Stream(non_blocking=True) if own_stream else cupy.cuda.get_current_stream():
        results = [program.run({"x": cupy.asarray(random(seed, 4, 3))}, asked) for seed in range(5)]
    assert machine.replays == 3
    for seed, result in enumerate(results):
        assert_same(
            {key: value.get() for key, value in result.items()}, reference.run({"x": random(seed, 4, 3)}, asked)
        )


def test_a_failed_capture_is_reported_and_not_tried_again(machine):
    with gm.Pool(["cuda:0"]) as pool:
        model, request = pool.add(dense()), gm.Request({"x": random(0, 4, 3)})
        machine.captures = False
        expected = gm.compile(model.graph, "numpy").run(request.inputs)
        for _ in range(4):
            assert_same(pool.evaluate(model, request).result.outputs, expected)
        (line,) = [line for line in pool.status()[0].dropped_candidates if "graph" in line]
    assert line.startswith("A CUDA graph failed: It could not be captured") and not machine.replays
