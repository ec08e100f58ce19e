"""The least that could serve an ONNX model with the engine: no checks, no queue, no log and no metrics.

python bare_asgi.py MODEL PORT
"""

import sys

import numpy as np
import orjson
import simdjson
import uvicorn

import graphmill_engine as gm

program = gm.compile(gm.load(sys.argv[1]), "cpu", threads=1)
parser = simdjson.Parser()


def answer(body):
    tensor = parser.parse(body)["inputs"][0]
    x = np.frombuffer(tensor["data"].as_buffer(of_type="d")).astype(np.float32).reshape(tensor["shape"].as_list())
    y = program.run({"x": x})["y"]
    output = {"name": "y", "datatype": "FP32", "shape": y.shape, "data": y.ravel()}
    return orjson.dumps({"outputs": [output]}, option=orjson.OPT_SERIALIZE_NUMPY)


async def app(scope, receive, send):
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    reply = answer(body) if body else b"{}"
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(reply))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": reply})


if __name__ == "__main__":
    quiet = {"access_log": False, "log_level": "warning", "proxy_headers": False, "server_header": False}
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), lifespan="off", ws="none", **quiet)
