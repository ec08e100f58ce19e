"""Image classifiers, from their folders."""

import base64
import json

import numpy as np
import pytest
from PIL import Image

import graphmill_engine as gm
from hub_folders import file_bytes, picture_folder, picture_model, write_folder
from onnx_models import DEVICES

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (10, 15, 3), np.uint8))


def value_of(name, folder, *files):
    return gm.compile(gm.load(folder), "numpy").run({"image": list(files)}, [name])[name]


@pytest.mark.parametrize("device", DEVICES)
def test_a_file_or_its_base64_gets_labels(tmp_path, device):
    blue = base64.encodebytes(file_bytes("blue", "JPEG")).decode()
    files = [file_bytes("orange"), blue, f"data:image/jpeg;base64,{blue}"]
    found = gm.compile(gm.load(picture_folder(tmp_path)), device).run({"image": files})
    assert found["labels"][0].tolist() == ["red", "green", "blue"]
    assert found["labels"][1:, 0].tolist() == ["blue", "blue"]
    raised = np.exp(np.array([255, 165, 0]) / 127.5 - 1)
    np.testing.assert_allclose(found["scores"][0], raised / raised.sum(), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"size": {"height": 3, "width": 5}, "resample": 3}, NOISE.resize((5, 3), 3)),
        ({"do_resize": False}, NOISE),
        (
            {"image_processor_type": "ConvNextImageProcessor", "crop_pct": 0.5},
            NOISE.resize((12, 8), 2).crop((4, 2, 8, 6)),
        ),
        (
            {"image_processor_type": "CLIPImageProcessorFast", "crop_size": 5},
            NOISE.resize((6, 4), 3).crop((0, -1, 5, 4)),
        ),
        ({"image_processor_type": "DetrImageProcessor", "size": 8, "max_size": 9}, NOISE.resize((9, 6), 2)),
    ],
)
def test_the_preparation_follows_its_file(tmp_path, settings, expected):
    scaling = {"rescale_factor": 0.5, "image_mean": [1, 2, 3], "image_std": [2, 4, 8]}
    found = value_of("pixel_values", picture_folder(tmp_path, **settings, **scaling), file_bytes(NOISE))
    np.testing.assert_array_equal(found[0], ((np.asarray(expected) / 2 - [1, 2, 3]) / [2, 4, 8]).transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("picture", "kind", "colour"),
    [
        (Image.new("L", (5, 5), 70), "PNG", [70, 70, 70]),
        (Image.new("1", (5, 5), 1), "PNG", [255, 255, 255]),
        (Image.new("P", (5, 5), (10, 20, 30)), "GIF", [10, 20, 30]),
        (Image.new("RGBA", (5, 5), (10, 20, 30, 40)), "PNG", [10, 20, 30]),
        (Image.new("CMYK", (5, 5), (255, 0, 0, 0)), "JPEG", [0, 255, 255]),
        (Image.new("I;16", (5, 5), 0x4080), "PNG", [64, 64, 64]),
    ],
)
def test_every_kind_of_pixel_becomes_rgb(tmp_path, picture, kind, colour):
    assert value_of("pixels", picture_folder(tmp_path), file_bytes(picture, kind))[0, :, 0, 0].tolist() == colour


def test_a_rotation_tag_is_followed(tmp_path):
    tags = Image.Exif()
    tags[0x0112] = 6
    sideways = file_bytes(NOISE.rotate(90, expand=True), exif=tags)
    np.testing.assert_array_equal(*value_of("pixels", picture_folder(tmp_path), sideways, file_bytes(NOISE)))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: "cat.jpg", gm.InputError, "Picture 1 should be a file .* starts with b'cat.jpg'"),
        (lambda: file_bytes(NOISE)[:200], gm.InputError, "Picture 1 is damaged"),
        (lambda: b"P4 9000 9000 \xff", gm.LimitError, "9,000 x 9,000 pixels"),
        (lambda: b"P4 90000 90000 \xff", gm.LimitError, "more than 67,108,864 pixels"),
        (lambda: file_bytes(Image.new("1", (9000, 1))), gm.LimitError, "The resized picture"),
        (lambda: file_bytes(Image.new("RGB", (4, 9))), gm.InputError, "requests of their own"),
    ],
)
def test_bad_pictures_are_refused(tmp_path, make, error, message):
    with pytest.raises(error, match=message):
        value_of("labels", picture_folder(tmp_path, size={"shortest_edge": 100}), file_bytes("red"), make())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"do_sharpen": True}, "not supported: 'do_sharpen'"),
        ({"crop_pct": 0.9}, "not supported: 'crop_pct'"),
        ({"image_processor_type": "MyOwnImageProcessor"}, "the processor 'MyOwnImageProcessor'"),
        ({"size": {"longest_edge": 4}}, "for the setting 'size'"),
        ({"image_mean": [1, 2]}, "1 or 3 numbers for 'image_mean'"),
        ({"resample": 9}, "'resample'"),
    ],
)
def test_an_unknown_setting_is_named(tmp_path, settings, message):
    with pytest.raises(gm.ModelError, match=message):
        gm.load(picture_folder(tmp_path, **settings))


def test_a_folder_of_pictures_is_a_data_set(tmp_path):
    files = {"b.png": file_bytes("blue"), "more/a.JPG": file_bytes("red", "JPEG"), "c.png": b"", "notes.txt": b""}
    model, pictures, lines = picture_folder(tmp_path / "model"), write_folder(tmp_path / "pictures", files), []
    summary = gm.data.evaluate(model, pictures, write=lines.append, max_errors=1, device="numpy")
    rows = map(json.loads, b"".join(lines).splitlines())
    assert [(row["key"], row["outputs"]["labels"][0][0]) for row in rows] == [("b.png", "blue"), ("more/a.JPG", "red")]
    assert summary.skipped == {"damaged records": 1, "files that are not named like pictures": 1}
    assert len(summary.warnings) == 1 and "c.png" in summary.warnings[0]

    (pictures / "map.txt").write_text("b.png\t2\nmore/a.JPG\t1\n")
    assert gm.data.evaluate(model, pictures / "map.txt", prediction="logits", device="numpy").error_rate == 0.5


def test_what_is_assumed_for_a_raw_model_is_said(tmp_path):
    reader = {"file": write_folder(tmp_path, {"a.png": file_bytes("red")}), "height": 4, "width": 4, "channels": 3}
    model = picture_model()
    for dimension in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dimension.dim_value = 4
    (warning,) = gm.data.evaluate(model.SerializeToString(), reader, write=len, device="numpy").warnings
    assert "assumed: scaled to 4 x 4 (fill), in BGR order, from 0 to 255" in warning
