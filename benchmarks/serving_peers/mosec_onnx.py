"""A mosec server for the ONNX model in $MODEL: JSON in batches of up to $BATCH, or with $RAW an image's bytes."""

import os

import numpy as np
import onnxruntime
import orjson
from mosec import Server, Worker

BATCH = int(os.environ.get("BATCH", 1))


class OnnxWorker(Worker):
    def __init__(self):
        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(os.environ["MODEL"], options)


class JsonWorker(OnnxWorker):
    def deserialize(self, data):
        tensor = orjson.loads(data)["inputs"][0]
        return np.array(tensor["data"], np.float32).reshape(tensor["shape"])

    def forward(self, data):
        (y,) = self.session.run(None, {"x": np.concatenate(data) if BATCH > 1 else data})
        return list(y[:, None]) if BATCH > 1 else y

    def serialize(self, data):
        output = {"name": "y", "datatype": "FP32", "shape": data.shape, "data": data.ravel()}
        return orjson.dumps({"outputs": [output]}, option=orjson.OPT_SERIALIZE_NUMPY)


class RawWorker(OnnxWorker):
    resp_mime_type = "application/octet-stream"

    def deserialize(self, data):
        return np.frombuffer(data, np.float32).reshape(1, 3, 224, 224)

    def forward(self, data):
        return self.session.run(None, {"x": data})[0]

    def serialize(self, data):
        return data.tobytes()


if __name__ == "__main__":
    server = Server()
    server.append_worker(RawWorker if "RAW" in os.environ else JsonWorker, max_batch_size=BATCH, max_wait_time=1)
    server.run()
