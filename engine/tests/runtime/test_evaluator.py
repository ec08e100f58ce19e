"""Which plans a program keeps and shares."""

import numpy as np
import pytest

import graphmill_engine as gm


@pytest.mark.parametrize("as_array", [np.float32, list])
def test_the_plan_in_use_outlasts_many_others(as_array, monkeypatch):
    values = [gm.input(1, name="x")]
    for number in range(100):
        values.append(gm.op("Negate", values[-1], name=f"n{number}"))
    program = gm.compile(gm.Graph(values[-1]))
    planned, plan = [], program._target.plan
    monkeypatch.setattr(program._target, "plan", lambda *arguments: planned.append(1) or plan(*arguments))
    for number in range(99):
        program.run({"x": as_array([[1]])})
        program.run({"x": [[1]]}, [f"n{number}"])
    program.run({"x": as_array([[1], [2]])})
    assert len(planned) == 100
    assert len(program._evaluator.plans) < 70


def test_requests_that_spell_one_question_differently_share_the_prepared_plan(monkeypatch):
    program = gm.compile(gm.Graph(gm.op("Negate", gm.input(1, name="x"), name="y")), "numpy")
    program.prepare()
    monkeypatch.setattr(program._target, "plan", None)
    for outputs in None, ["y"]:
        assert program.run({"x": [[2]]}, outputs)["y"].tolist() == [[-2]]


def test_a_shortcut_is_not_taken_by_a_request_with_weights_or_state():
    program = gm.compile(gm.Graph(gm.op("ElementTimes", gm.input(1, name="x"), 3, name="y")))
    inputs = {"x": np.float32([[2]])}
    for weight in None, None, 2, 5, None:
        weights = weight and np.float32([[weight]])
        assert program.gradients(inputs, "y", ["x"], weights)["x"].tolist() == [[3 * (weight or 1)]]
    program.run(inputs)
    with pytest.raises(gm.InputError, match="no state of the kind"):
        program.evaluate(gm.Request(inputs, state={"rngOffset": {"y": 1}}))
