"""Finding nodes, wherever a drawing has folded them."""

import graphmill_engine as gm
from drawn_graphs import chain, layers
from graphmill.console.drawing import Drawing
from graphmill.console.finding import find


def test_a_match_names_the_groups_that_hide_it():
    graph = gm.load(layers())
    (match,) = find(graph, " /BODY/layer1/Tanh ")
    assert match.uid == "/body/layer1/Tanh"
    names = [[box.name for box in Drawing(graph, opened).boxes] for opened in (match.groups[:-1], match.groups)]
    assert [match.uid in each for each in names] == [False, True]


def test_an_exact_name_comes_first():
    graph = gm.load(chain(3, ["n10", "n11", "n1"]))
    assert [match.uid or match.box for match in find(graph, "n1")] == ["n1", "output0", "n10", "n11"]


def test_weights_are_found_in_the_nodes_that_use_them_and_blank_text_finds_nothing():
    graph = gm.load(layers())
    assert [match.uid for match in find(graph, "W")] == [f"/body/layer{layer}/Times" for layer in range(3)]
    assert find(graph, " ") == []
