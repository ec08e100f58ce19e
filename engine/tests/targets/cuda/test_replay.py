"""Which runs are recorded as CUDA graphs, and that their replays see new values."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import graphmill_engine as gm
from cupy_double import cupy
from graphmill_engine.targets.cuda import opening, replay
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


def onnx_lstm():
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.FLOAT, ["steps", "batch", 3]),
        helper.make_tensor_value_info("lengths", TensorProto.INT32, ["batch"]),
    ]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("y", "h")]
    fixed = [numpy_helper.from_array(random(1, 2, 8, 3), "W"), numpy_helper.from_array(random(2, 2, 8, 2), "R")]
    lstm = helper.make_node(
        "LSTM", ["x", "W", "R", "", "lengths"], ["y", "h"], hidden_size=2, direction="bidirectional"
    )
    graph = helper.make_graph([lstm], "lstm", inputs, outputs, fixed)
    return gm.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString())


def test_an_onnx_lstm_with_sequence_lens_is_replayed(machine):
    program, reference = programs(onnx_lstm())
    for seed, lengths in enumerate([[3, 1]] * 4 + [[1, 3], [3, 1]]):
        inputs = {"x": random(seed, 3, 2, 3), "lengths": np.array(lengths, np.int32)}
        assert_same(program.run(inputs), reference.run(inputs))
    assert machine.replays == 3
    with pytest.raises(gm.InputError, match="sequence_lens from 0 to 3"):
        program.run({**inputs, "lengths": np.array([4, 1], np.int32)})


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
        expected = pool.evaluate(model, request).result.outputs
        machine.captures = False
        for _ in range(4):
            assert_same(pool.evaluate(model, request).result.outputs, expected)
        (line,) = [line for line in pool.status()[0].dropped_candidates if "graph" in line]
    assert line.startswith("A CUDA graph failed: It could not be captured") and not machine.replays
