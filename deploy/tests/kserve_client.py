"""Ask a model for an answer through KServe's client, which has a Python of its own: URL MODEL INPUTS_AS_JSON."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig


async def main(url, model, inputs):
    answers = []
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        assert await client.is_server_live(url) and await client.is_server_ready(url)
        assert await client.is_model_ready(url, model) and not await client.is_model_ready(url, "absent")
        for binary in (False, True):
            tensors = []
            for name, (datatype, values) in json.loads(inputs).items():
                array = np.array(values, datatype.replace("FP", "float").lower())
                tensors.append(InferInput(name, list(array.shape), datatype))
                tensors[-1].set_data_from_numpy(array, binary_data=binary)
            reply = await client.infer(url, InferRequest(model, tensors), model_name=model)
            answers.append({output.name: output.as_numpy().tolist() for output in reply.outputs})
    assert answers[0] == answers[1]
    print(json.dumps(answers[0]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
