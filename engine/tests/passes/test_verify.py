"""Each kind of fault that the verifier looks for, from a pass that is broken on purpose."""

import numpy as np
import pytest

from graphmill_engine.core.calls import Body, result
from graphmill_engine.core.control import BRANCH
from graphmill_engine.core.elementwise import add, cast, tanh
from graphmill_engine.core.movement import reshape
from graphmill_engine.core.node import FLOAT32, Node, Type, constant, placeholder
from graphmill_engine.core.sequences import state
from graphmill_engine.core.sizes import symbol
from graphmill_engine.passes.optimise import optimise

X, Y = (placeholder(np.float64, (symbol(), 6)) for _ in range(2))


def in_an_open_body(output):
    body = Body((), (output,))
    return result(BRANCH(constant(True), chosen=body, otherwise=body, split=0), 0, output.dtype, output.shape)


BROKEN = {
    "There were 1 outputs, but there are 2": lambda output: [output, output],
    "has become <cast float32": lambda output: [cast(output, FLOAT32)],
    r"has become <reshape float64\[\?, 2, 3\]": lambda output: [reshape(output, (output.shape[0], 2, 3))],
    "has become <placeholder": lambda output: [Y],
    "state outside its scan": lambda output: [output + state(object(), 0, output.dtype, output.shape)],
    "Nothing supplies": lambda output: [output + placeholder(output.dtype, ())],
    "Nothing supplies the placeholder": lambda output: [in_an_open_body(output)],
    "not what its op infers": lambda output: [Node(tanh, (cast(X, FLOAT32),), {}, Type(X.dtype, X.shape))],
    "lacks a check": lambda output: [Node(add, (X, Y), {}, Type(X.dtype, X.shape))],
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_fault_is_found_and_its_pass_named(message):
    def broken(outputs):
        return BROKEN[message](*outputs)

    with pytest.raises(AssertionError, match=f"After the pass broken: .*{message}"):
        optimise([X + Y], passes=[broken])


def test_a_sound_rewrite_passes():
    assert optimise([X + Y], passes=[lambda outputs: [tanh(X)]]) == [tanh(X)]
