"""Strings and trees stay on the host, around the kernels of a card."""

import graphmill_engine as gm
from onnx_models import load, run
from table_models import assert_same, edge_rows, ml_node, parse, random_trees, texts


def test_strings_go_in_and_come_out(machine):
    model = parse("""(string[N] x, float[N] y) => (float[N] sum, string[N] chosen, string[N] same) {
        code = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_floats = [1.0, -2.0]>(x)
        sum = Add(code, y)
        twice = StringConcat(x, x)
        larger = Greater(sum, y)
        chosen = Where(larger, x, twice)
        same = Identity(x)
    }""")
    program = gm.compile(load(model), "cuda:0")
    for cells in ("a", "b"), ("b", "a"), ("b", "b"), ("a", "b"):
        feeds = {"x": texts(*cells), "y": [1, 2]}
        for found, expected in zip(program.run(feeds).values(), run(model, feeds), strict=True):
            assert_same(found, expected)


def test_a_forest_with_string_labels(machine):
    trees = random_trees("class", lambda tree: [0, 1, 2]) | {"classlabels_strings": ["a", "b", "c"]}
    model, feeds = ml_node("TreeEnsembleClassifier", [edge_rows(20)], outputs=2, **trees)
    for found, expected in zip(run(model, feeds, "cuda:0"), run(model, feeds), strict=True):
        assert_same(found, expected)
