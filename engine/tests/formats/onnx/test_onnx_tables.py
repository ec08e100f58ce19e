"""The ops of ai.onnx.ml, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import graphmill_engine as gm
from graphmill_engine.pool.batching import plan_merger
from onnx_models import DEVICES, load, normal, run
from table_models import assert_matches_peer, edge_rows, ml_node, parse, random_trees, texts

X, LABELS = normal(9, 3), ["a", "bé", "c"]
WORDS = texts(["a", "x"], ["c", "bé"], ["", "a"])
WHOLE = np.int64([[1, 7], [3, 2]])


def floats(count):
    return normal(count).tolist()


@pytest.mark.parametrize(
    ("op", "x", "attributes"),
    [
        ("Binarizer", X, {"threshold": 0.25}),
        ("Scaler", X, {"offset": floats(3), "scale": [2.0, 3.0, -1.0]}),
        ("Scaler", WHOLE, {"offset": [1.0], "scale": [0.5]}),
        *(("Normalizer", np.vstack([X, 0 * X]), {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("Imputer", edge_rows(20), {"imputed_value_floats": floats(5), "replaced_value_float": np.nan}),
        ("Imputer", WHOLE, {"imputed_value_int64s": [9], "replaced_value_int64": 7}),
        ("OneHotEncoder", WORDS, {"cats_strings": LABELS}),
        ("OneHotEncoder", WHOLE.astype("f4"), {"cats_int64s": [3, 1]}),
        ("CategoryMapper", WORDS, {"cats_strings": LABELS, "cats_int64s": [5, 6, 7]}),
        ("CategoryMapper", WHOLE, {"cats_strings": LABELS, "cats_int64s": [1, 2, 3]}),
        ("LabelEncoder", WORDS, {"keys_strings": LABELS, "values_floats": floats(3), "default_float": 4.0}),
        ("LabelEncoder", WHOLE, {"keys_int64s": [1, 2, 3], "values_strings": LABELS}),
        ("FeatureVectorizer", X, {"inputdimensions": [5]}),
        ("FeatureVectorizer", X, {"inputdimensions": [2]}),
        ("LinearRegressor", X, {"coefficients": floats(6), "intercepts": floats(2), "targets": 2}),
        ("SVMRegressor", X, {"coefficients": floats(3), "rho": [0.5], "kernel_params": [0.0] * 3, "one_class": 1}),
    ],
)
def test_ops_with_one_output(op, x, attributes):
    assert_matches_peer(*ml_node(op, [x], **attributes))


def test_columns_of_strings_are_extracted():
    assert_matches_peer(*ml_node("ArrayFeatureExtractor", [WORDS], [np.int64([1, 1, 0])]))


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_linear_classifier(transform):
    weights = {"coefficients": [0.0] * 3 + floats(6), "intercepts": [0.0, 0.5, -0.5], "classlabels_strings": LABELS}
    assert_matches_peer(*ml_node("LinearClassifier", [X], outputs=2, post_transform=transform, **weights))


@pytest.mark.parametrize(
    ("kernel", "classes", "probabilities"),
    [("RBF", 2, False), ("LINEAR", 2, True), ("POLY", 3, False), ("SIGMOID", 4, True)],
)
def test_support_vector_classifier(kernel, classes, probabilities):
    pairs = classes * (classes - 1) // 2
    attributes = {
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
        "vectors_per_class": [2] * classes,
        "support_vectors": floats(6 * classes),
        "coefficients": floats(2 * classes * (classes - 1)),
        "rho": floats(pairs),
        "classlabels_ints": list(range(10, 10 + classes)),
    } | ({"prob_a": [-1.5] * pairs, "prob_b": floats(pairs)} if probabilities else {})
    assert_matches_peer(*ml_node("SVMClassifier", [X], outputs=2, **attributes))


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_tree_regressor_with_every_mode_and_missing_values(aggregate):
    trees = random_trees("target", lambda tree: [0, 1]) | {"aggregate_function": aggregate, "base_values": [1.0, 2.0]}
    assert_matches_peer(*ml_node("TreeEnsembleRegressor", [edge_rows(300)], n_targets=2, **trees))


@pytest.mark.parametrize(
    ("classes", "targets_of", "lowest", "more"),
    [
        (3, lambda tree: [0, 1, 2], 0, {}),
        (3, lambda tree: [tree % 3], -1, {"post_transform": "SOFTMAX", "base_values": [0.1, 0.2, 0.0]}),
        (2, lambda tree: [0], 0, {}),
        (2, lambda tree: [0], -1, {"post_transform": "LOGISTIC", "base_values": [0.1]}),
    ],
    ids=["forest", "boosting", "binary forest", "binary boosting"],
)
def test_tree_classifier(classes, targets_of, lowest, more):
    trees = random_trees("class", targets_of, 5, lowest) | more | {"classlabels_strings": LABELS[:classes]}
    assert_matches_peer(*ml_node("TreeEnsembleClassifier", [edge_rows(60)], outputs=2, **trees))


@pytest.mark.parametrize("device", DEVICES)
def test_membership_of_a_set(device):
    def tensor(values, dtype="f8"):
        return numpy_helper.from_array(np.array(values, dtype))

    x = np.float64([[-np.inf], [-1], [0], [2], [2.5], [3], [np.inf], [np.nan]])
    ways = {"nodes_truenodeids": [0], "nodes_trueleafs": [1], "nodes_falsenodeids": [1], "nodes_falseleafs": [1]}
    test = {
        "nodes_modes": tensor([6], "u1"),
        "nodes_splits": tensor([np.nan]),
        "nodes_featureids": [0],
        "tree_roots": [0],
    }
    rest = {"membership_values": tensor([3, -np.inf, 2, np.nan]), "leaf_weights": tensor([1, 0]), "n_targets": 1}
    (found,) = run(*ml_node("TreeEnsemble", [x], ml_opset=5, leaf_targetids=[0, 0], **ways, **test, **rest), device)
    assert found.ravel().tolist() == [1, 0, 0, 1, 0, 1, 0, 0]


def stump(**changes):
    nodes = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "featureids": [2, 0, 0]}
    nodes |= {"values": [0.0] * 3, "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    votes = {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0], "target_weights": [1.0, 2.0]}
    attributes = {f"nodes_{name}": values for name, values in nodes.items()} | votes | changes
    return ml_node("TreeEnsembleRegressor", [X], n_targets=1, **attributes)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "no node 9"),
        ({"nodes_featureids": [3, 0, 0]}, "at least 4 features"),
        ({"nodes_featureids": [-1, 0, 0]}, "count from 0"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "nodes_modes"),
        ({"nodes_values": [0.0]}, "fit"),
        ({"target_ids": [0, 1]}, "from 0 to 0"),
    ],
)
def test_damaged_trees_are_refused(changes, message, device):
    with pytest.raises(gm.GraphmillError, match=message):
        run(*stump(**changes), device)


def test_the_lists_of_a_large_ensemble_do_not_count_as_nodes():
    model, feeds = ml_node("TreeEnsembleRegressor", [edge_rows(2)], **random_trees("target", lambda tree: [0], 30))
    assert gm.compile(load(model, nodes=10), "numpy").run(feeds)["y0"].shape == (2, 1)


def test_an_unknown_category_is_named():
    with pytest.raises(gm.InputError, match="but got 'x'"):
        run(*ml_node("OneHotEncoder", [WORDS], cats_strings=LABELS, zeros=0))


def with_map_input(op, key, **attributes):
    model, _ = ml_node(op, [X], **attributes)
    values = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(key, values))
    return model


def test_a_map_is_json_in_a_string():
    model = with_map_input("DictVectorizer", TensorProto.STRING, string_vocabulary=LABELS)
    assert run(model, {"x0": ['{"c": 2, "other": 1}', "{}"]})[0].tolist() == [[0, 0, 2], [0, 0, 0]]
    with pytest.raises(gm.InputError, match="JSON object"):
        run(model, {"x0": ["[1]"]})
    maps = {"x0": ['{"10": 1.5, "2": 4}']}
    assert run(with_map_input("CastMap", TensorProto.INT64), maps)[0].tolist() == [[4, 1.5]]
    assert run(with_map_input("CastMap", TensorProto.INT64, map_form="SPARSE", max_map=3), maps)[0].tolist() == [
        [0, 0, 4]
    ]


def test_requests_to_a_pipeline_of_strings_and_trees_can_merge():
    model = parse("""(string[N, 1] x) => (string[N] y0, float[N, 3] y1) {
        hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["a", "b", "c", "d", "e"]>(x)
        x0 = Flatten(hot)
    }""")
    trees = random_trees("class", lambda tree: [0, 1, 2])
    model.graph.node.extend(
        ml_node("TreeEnsembleClassifier", [X], outputs=2, classlabels_strings=LABELS, **trees)[0].graph.node
    )
    graph, requests = load(model), [gm.Request({"x": texts(["a"])}), gm.Request({"x": texts(["e"], ["?"])})]
    merger, program = plan_merger(graph, requests[0]), gm.compile(graph, "numpy")
    whole, counts = merger.merge(requests)
    for request, part in zip(requests, merger.split(program.evaluate(whole), counts), strict=True):
        for key, alone in program.evaluate(request).outputs.items():
            assert part.outputs[key].tolist() == alone.tolist()
