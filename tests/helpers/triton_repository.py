"""A Triton model repository, written as its users write one."""

import numpy as np

from onnx_models import parse

WEIGHTS = np.float32([[1, 0, 0, -1], [0, 1, 0, -1], [0, 0, 1, -1]])
LABELS = ["cat", "dog, small", "émeu"]

CLASSIFIER = """
# Versions 2 and 10 are served.
name: "classifier"
platform: "onnxruntime_onnx"
max_batch_size : 8
input [
  {
    name: "x"
    data_type: TYPE_FP32
    dims: [ 3 ]
  }
]
output [ { name: "scores", data_type: TYPE_FP32, dims: 4, label_filename: 'labels.txt' } ]
version_policy: { latest: { num_versions: 2 }}
instance_group [ { count: 2 kind: KIND_GPU gpus: [ 0, 1 ] } ]
dynamic_batching { }
optimization { execution_accelerators { gpu_execution_accelerator : [ {
  name : "tensorrt" parameters { key: "precision_mode" value: "FP16" }}]
}}
parameters: [ { key: "intra_op_thread_count" value: { string_value: "1" } } ]
"""
SCALER = """
backend: "onnxruntime"
default_model_filename: "scaler.onnx"
max_batch_size: 8
input { name: "raw" data_type: TYPE_INT16 dims: [3] }
input { name: "gain" data_type: TYPE_FP32 dims: [1] reshape: { shape: [ ] } }
output { name: "scaled" data_type: TYPE_FP32 dims: [3] }
output { name: "total" data_type: TYPE_FP32 dims: [1] reshape { } }
"""
PIPELINE = """
name: "pipeline"
platform: "ensemble"
max_batch_size: 8
input [ { name: "RAW" data_type: TYPE_INT16 dims: [ 3 ] }, { name: "GAIN" data_type: TYPE_FP32 dims: [ 1 ] } ]
output [ { name: "SCORES" data_type: TYPE_FP32 dims: [ 4 ] }, { name: "TOTAL" data_type: TYPE_FP32 dims: [ 1 ] } ]
ensemble_scheduling {
  step [
    {
      model_name: "classifier"
      model_version: -1
      input_map { key: "x" value: "features" }
      output_map { key: "scores" value: "SCORES" }
    },
    {
      model_name: "scaler"
      model_version: 1
      input_map [ { key: "raw" value: "RAW" }, { key: "gain" value: "GAIN" } ]
      output_map { key: "scaled" value: "features" }
      output_map { key: "total" value: "TOTAL" }
    }
  ]
}
"""


def classifier(factor):
    return parse("(float[N, 3] x) => (float[N, 4] scores) { scores = MatMul(x, W) }", W=factor * WEIGHTS)


def scaler():
    return parse(
        """(int16[N, 3] raw, float[N] gain) => (float[N, 3] scaled, float[N] total) {
            floats = Cast<to = 1>(raw)
            column = Unsqueeze(gain, one)
            scaled = Mul(floats, column)
            total = ReduceSum<keepdims = 0>(scaled, one) }""",
        one=np.int64([1]),
    )


def write(folder, files):
    """Each file is text, bytes or an ONNX model. None makes an empty folder."""
    for name, content in files.items():
        path = folder / name
        (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
        if content is not None:
            content = content.SerializeToString() if hasattr(content, "graph") else content
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def example_files():
    """Version N of the classifier multiplies by N."""
    return {
        "classifier/config.pbtxt": CLASSIFIER,
        "classifier/labels.txt": "".join(f"{label}\n" for label in LABELS),
        **{f"classifier/{number}/model.onnx": classifier(number) for number in (1, 2, 10)},
        "scaler/config.pbtxt": SCALER,
        "scaler/1/scaler.onnx": scaler(),
        "pipeline/config.pbtxt": PIPELINE,
        "pipeline/1": None,
        "tokeniser/config.pbtxt": 'backend: "python"',
        "tokeniser/1/model.py": "class TritonPythonModel: ...",
    }
