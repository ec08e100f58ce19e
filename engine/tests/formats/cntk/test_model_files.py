"""The reader of v2 model files."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cntk_files
import graphmill_engine as gm
from cntk_files import ModelFile, encode, field
from cntk_helpers import assert_same, steps
from graphmill_engine.formats.cntk.protobuf import is_dictionary
from graphmill_engine.support.errors import LimitError, ModelError, UnsupportedError

CUBE = np.arange(48.0).reshape(2, 2, 3, 4) % 23
FUZZER = Path(__file__).parents[4] / "fuzz" / "cntk_model.py"


def run(content, inputs, outputs=None):
    return gm.compile(gm.load(content), "numpy").run(inputs, outputs)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("framing", [ModelFile.content, ModelFile.large_content])
def test_blocks_are_inlined(framing, dtype):
    result = run(framing(cntk_files.nested_blocks(dtype)), {"x": [[1, 1, 1]]}, ["z", "dense", "Times1"])
    assert {key: value.tolist() for key, value in result.items()} == {
        "z": [[9.5, 0]],
        "dense": [[9.5, -8.5]],
        "Times1": [[9, -8]],
    }
    assert result["z"].dtype == dtype


def test_what_a_graph_says_of_itself():
    graph = gm.load(cntk_files.nested_blocks().content())
    assert graph.format == "cntk"
    assert [(x.name, x.shape, x.dynamic_axes) for x in graph.inputs] == [("x", (3,), ("batch",))]
    assert [(x.name, x.shape) for x in graph.parameters] == [("W", (3, 2)), ("b", (2,))]
    assert [block.uid for block in graph.find("Times1").owner.blocks] == ["Block5", "Block3"]
    assert graph.find("dense").owner.attributes["blockAttributes"] == {"alpha": 0.5}
    assert "Inner" not in [variable.uid for variable in graph.variables]


def test_a_name_finds_the_block_and_not_its_namesake_inside():
    file = cntk_files.nested_blocks()
    file.functions[1]["name"] = "dense"
    assert gm.load(file.content()).find("dense").uid == "Block3_Output_0"


def test_a_cycle_that_was_cut_by_a_placeholder():
    result = run(cntk_files.running_sum().content(), {"x": [np.array([[1, 2], [3, 4]]), np.array([[5, 6]])]})
    assert list(result) == ["total", "last", "x"]
    assert_same(result["total"], steps([[11, 12], [14, 16]], [[15, 16]]))
    assert_same(result["last"], [[14, 16], [15, 16]])


def test_convolution_lists_and_old_batch_normalization():
    x = np.arange(48.0).reshape(1, 2, 4, 6)
    padded, weights = np.pad(x, ((0, 0), (0, 0), (0, 0), (1, 0))), np.arange(18).reshape(3, 2, 3)
    features = np.stack([np.einsum("bcyk,ock->boy", padded[..., at : at + 3], weights) for at in (0, 2, 4)], -1)
    content = cntk_files.image_network().content()
    assert_same(run(content, {"x": x})["z"], (features[:, :, ::2] + features[:, :, 1::2]) / 2 - 2)
    assert gm.load(content).find("Convolution1").owner.attributes["strides"] == (1, 2)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sliced", CUBE[..., 1:-1]),
        ("permuted", CUBE.transpose(0, 3, 1, 2)),
        ("merged", CUBE.reshape(2, 6, 4)),
        ("split", CUBE[..., None]),
        ("stacked", np.stack([CUBE, CUBE], 1)),
        ("padded", np.pad(CUBE, ((0, 0), (0, 0), (0, 2), (1, 0)), "reflect")),
        ("first", CUBE.sum((0, 1))),
        ("static", CUBE.max((1, 2, 3))),
        ("all", CUBE.sum()),
        ("softmax", np.exp(CUBE) / np.exp(CUBE).sum((1, 2, 3), keepdims=True)),
        ("gathered", np.stack([2 * CUBE, 2 * CUBE + 1], -1)),
        ("cropped", CUBE[..., 1:, 3:]),
        ("hot", CUBE[..., None, :] == np.arange(5)[:, None]),
        ("mask_UnpackSequenceMask", np.ones((2, 2))),
    ],
)
def test_axes_are_translated_and_survive_saving(name, expected, tmp_path):
    content = cntk_files.assorted().content()
    gm.load(content).save(tmp_path / "saved.json")
    for model in content, tmp_path / "saved.json":
        np.testing.assert_allclose(run(model, {"x": CUBE}, [name])[name], np.float32(expected), 1e-5, strict=True)


def test_names_types_and_foreign_attributes_are_kept():
    graph = gm.load(cntk_files.assorted().content())
    assert graph.find("steps").dynamic_axes == ("batch", "sequence:own")
    assert graph.find("top_TopKIndexMask").uid == "Node_top_Output_1"
    assert graph.find("wide").dtype == np.float64
    assert graph.find("softmax").owner.attributes == {"customAttributes": {"unheardOf": 3}}


@pytest.mark.parametrize("shape", [(3,), (-1,), (-2,)])
def test_an_unbound_placeholder_is_a_float32_input(shape):
    file = ModelFile()
    file.add("Times", "Times1", file.parameter("W", np.ones((3, 2))), file.placeholder("Loose", *shape), name="z")
    assert [(x.uid, x.dtype) for x in gm.load(file.content()).inputs] == [("Loose", np.float32)]
    assert_same(run(file.content(), {"Loose": [[1, 2, 3]]})["z"], [[6, 6]])


@pytest.mark.parametrize(("data", "constant"), [("float64", "float32"), ("float16", "float32"), ("float32", "int16")])
def test_constants_follow_the_data(data, constant):
    file = ModelFile()
    file.add("Plus", "Plus1", file.input("x", 2, dtype=data), file.parameter("c", [-300, 2], constant), name="z")
    np.testing.assert_array_equal(run(file.content(), {"x": [[1, 1]]})["z"], np.array([[-299, 3]], data), strict=True)


def test_random_state_kept_apart_by_an_early_version():
    file = ModelFile()
    file.add("Dropout", "Dropout1", file.input("x", 2), dropoutRate=0.5)
    graph = gm.load(encode(file.entries() | {"state": {"Dropout1": {"rng_seed": 2**64 - 1, "rng_offset": 7}}}))
    assert graph.functions[0].attributes == {"dropoutRate": 0.5, "rngSeed": 2**64 - 1, "rngOffset": 7}


@pytest.mark.parametrize("framing", [ModelFile.content, ModelFile.large_content])
def test_a_cut_file_is_an_error_wherever_it_ends(framing):
    content = framing(cntk_files.nested_blocks())
    for end in range(len(content) - 1, 0, -7):
        with pytest.raises(ModelError):
            gm.load(content[:end])


def test_an_onnx_model_is_not_taken_for_one():
    assert is_dictionary(cntk_files.nested_blocks().content())
    assert not is_dictionary(field(1, 8) + field(2, b"CNTK") + field(3, b"2.7"))
    assert not is_dictionary(field(1, 8) + field(7, field(1, b"node")))


def test_a_trainers_state_points_to_its_model():
    with pytest.raises(ModelError, match=r"trainer's state \(.ckp\)"):
        gm.load(encode({"Version": 1, "Learners": [], "ExternalState": {}}))


@pytest.mark.parametrize(
    ("records", "index", "change", "error", "message"),
    [
        ("functions", 0, {"op": 98}, UnsupportedError, "'Times1' has the op number 98"),
        ("functions", 0, {"inputs": ["Inner", "Gone"]}, ModelError, "variable 'Gone' that it does not hold"),
        ("functions", 0, {"inputs": 3}, ModelError, "'inputs' of 'Times1' is of the wrong type"),
        ("functions", 0, {"inputs": ["Inner", "ReLU4_Output_0"]}, ModelError, "cycle with no delay"),
        ("functions", 2, {"block_function_composite": {"root": "Block3"}}, LimitError, "depth of blocks"),
        ("functions", 4, {"block_function_composite_arguments_map_values": ["Inner"]}, ModelError, "bound to itself"),
        ("variables", 0, {"kind": 9}, ModelError, "unknown kind"),
        ("variables", 0, {"shape": cntk_files.Shape((0,))}, ModelError, "input 'Input_x' has an empty axis"),
        ("variables", 1, {"value": np.ones((0, 2))}, ModelError, "parameter 'Parameter_W' has an empty axis"),
        ("variables", 1, {"value": None}, ModelError, "'value' of 'Parameter_W' is missing"),
    ],
)
def test_an_inconsistent_file(records, index, change, error, message):
    file = cntk_files.nested_blocks()
    getattr(file, records)[index].update(change)
    with pytest.raises(error, match=message):
        gm.load(file.content())


def test_deep_nesting_is_refused():
    value = []
    for _ in range(100):
        value = [value]
    with pytest.raises(ModelError, match="nested more than"):
        gm.load(encode({"type": value}))


@pytest.mark.skipif(not FUZZER.exists(), reason="The engine is tested without the rest of the repository.")
def test_a_short_fuzzing_run():
    found = subprocess.run([sys.executable, FUZZER, "--runs", "150"], capture_output=True, text=True, check=False)
    assert found.returncode == 0, found.stdout + found.stderr
