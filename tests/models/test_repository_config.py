"""Reading a repository's folders and their config.pbtxt."""

import importlib.util
from pathlib import Path

import pytest
import tritonclient
from google.protobuf import text_format

import graphmill_engine as gm
from graphmill.models.repository import config as configs
from graphmill.models.repository import folders
from graphmill.models.repository.schema import model_config_class
from triton_repository import CLASSIFIER, PIPELINE, SCALER, classifier, write


@pytest.fixture(scope="module")
def theirs():
    # By its path, since importing the package needs grpcio.
    path = Path(tritonclient.__file__).parent / "grpc" / "model_config_pb2.py"
    specification = importlib.util.spec_from_file_location("model_config_pb2", path)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    return module


@pytest.mark.parametrize("text", [CLASSIFIER, SCALER, PIPELINE], ids=["classifier", "scaler", "pipeline"])
def test_a_configuration_is_the_message_that_tritons_classes_read(theirs, text):
    message = theirs.ModelConfig.FromString(configs.as_protobuf(configs.from_text(text)))
    assert message == text_format.Parse(text, theirs.ModelConfig())


def test_the_schema_has_every_field_that_tritons_has(theirs):
    def described(message):
        return {
            field.name: (
                field.number,
                field.type,
                field.is_repeated,
                bool(field.containing_oneof),
                field.enum_type and {value.name: value.number for value in field.enum_type.values},
                field.message_type and described(field.message_type),
            )
            for field in message.fields
        }

    assert described(model_config_class().DESCRIPTOR) == described(theirs.ModelConfig.DESCRIPTOR)


@pytest.mark.parametrize(
    ("policy", "chosen"),
    [
        ("", [10]),
        ("version_policy { all {} }", [1, 2, 10]),
        ("version_policy: { latest: { num_versions: 2 } }", [2, 10]),
        ("version_policy { latest { num_versions: 9 } }", [1, 2, 10]),
        ("version_policy { latest { } }", []),
        ("version_policy { specific { versions: [10, 1, 5] } }", [1, 10]),
    ],
)
def test_version_policies(policy, chosen):
    assert configs.chosen_versions(configs.from_text(policy), [10, 1, 2]) == chosen


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('\n\ninput { name: "x" data_type: FP32 }', "line and column 3:.*FP32"),
        ('input { name: "x" data_type: 99 }', "99 for data_type"),
        ('input { name: "x" data_type: TYPE_FP32 dims: [] }', "A scalar has dims"),
        ('input { name: "x" data_type: TYPE_FP32 dims: [0] }', "neither positive"),
        ('input { name: "x" data_type: TYPE_FP32 dims: [2, -1] reshape { shape: [-1, 2] } }', "cannot be reshaped"),
        ('input { name: "x" data_type: TYPE_FP32 dims: [1] }' * 2, "more than once"),
        ("version_policy { all {} latest {} }", "oneof"),
        ('platform: "ensemble"', "An ensemble needs"),
        ('platform: "tensorrt_plan"', "Export it to ONNX"),
        ("max_batch_size: -1", "from 0 up"),
    ],
)
def test_bad_configurations(text, reason):
    with pytest.raises(gm.ModelError, match=reason):
        configs.check(configs.from_text(text))


def test_a_configuration_from_windows(tmp_path):
    text = b"\xef\xbb\xbf# Ren\xe9e's\r\n" + CLASSIFIER.replace("\n", "\r\n").encode()
    write(tmp_path, {"config.pbtxt": text, "labels.txt": "a", "1/model.onnx": classifier(1)})
    assert folders.read("classifier", tmp_path).config == configs.from_text(CLASSIFIER)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_labels_in_another_encoding_are_not_misread(tmp_path, encoding):
    labels = ("émeu" if encoding == "latin-1" else "emu").encode(encoding)
    write(tmp_path, {"config.pbtxt": CLASSIFIER, "labels.txt": labels, "1/model.onnx": classifier(1)})
    assert "not UTF-8" in folders.read("classifier", tmp_path).versions[0].problem


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["a/1/model.onnx"], True),
        (["1/model.onnx"], True),
        (["a/config.pbtxt", "spare.onnx"], True),
        (["model.onnx", "config.pbtxt"], False),
        (["model.onnx", "checkpoints/100/model.onnx"], False),
        (["config.json", "onnx/model.onnx", "runs/1/events"], False),
        (["export/model.onnx"], False),
    ],
)
def test_which_folders_are_repositories(tmp_path, files, expected):
    write(tmp_path, {name: classifier(1) if name.endswith(".onnx") else "" for name in files})
    assert folders.is_repository(tmp_path) == expected
