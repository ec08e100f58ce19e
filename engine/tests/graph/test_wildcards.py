import pytest

import graphmill_engine as gm
from pool_helpers import load, node

NAMES = ["one/out", "one/out[0]", "two/out", "t?o/out"]


@pytest.fixture(scope="module")
def program():
    nodes = [node(name, "Negate", before) for name, before in zip(NAMES, ["x", *NAMES], strict=False)]
    return gm.compile(load([{"name": "x", "shape": []}], nodes), "numpy")


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        (["*/out"], {"one/out": -1, "two/out": -1, "t?o/out": 1}),
        (["*[0]", "x"], {"one/out[0]": 1, "x": 1}),
        (["t?o/out"], {"t?o/out": 1}),
        (["?wo/out", "tw*"], {"two/out": -1}),
    ],
)
def test_a_pattern_stands_for_its_matches_unless_it_is_a_name(program, asked, found):
    assert {key: value.item() for key, value in program.run({"x": [1]}, asked).items()} == found


@pytest.mark.parametrize(
    ("asked", "message"),
    [(["*/in"], r"No variable matches '\*/in'"), (["*" * count for count in range(1, 99)], "at most 64")],
)
def test_refusals(program, asked, message):
    with pytest.raises(gm.InputError, match=message):
        program.run({"x": [1]}, asked)
