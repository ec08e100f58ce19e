"""Writing a loaded model out again. The file that it came from may have changed or gone."""

from pathlib import Path

import onnx
from onnx import numpy_helper

from graphmill_engine.formats.onnx.model import Model

_WEIGHTS = "model.onnx.data"
_LEAST_EXTERNAL_BYTES = 1024


def write_model(model: Model, folder: Path) -> None:
    """Large weights go into a file of their own, since a protobuf message holds 2 GB at most."""
    message = onnx.ModelProto()
    message.CopyFrom(model.message)
    del message.graph.initializer[:], message.graph.sparse_initializer[:]
    with (folder / _WEIGHTS).open("xb") as weights:
        for name, array in model.graph.initializers.items():
            tensor = numpy_helper.from_array(array, name)
            if len(content := tensor.raw_data) >= _LEAST_EXTERNAL_BYTES:
                tensor.ClearField("raw_data")
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in {"location": _WEIGHTS, "offset": weights.tell(), "length": len(content)}.items():
                    tensor.external_data.add(key=key, value=str(value))
                weights.write(content)
            message.graph.initializer.append(tensor)
    (folder / "model.onnx").write_bytes(message.SerializeToString())
