"""Run by the Python of .venv-kserve: asks a service's model, and prints the answers as JSON."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput


def request(model, binary, **fields):
    x = InferInput("x", [3], "INT64", parameters={"content_type": "np"})
    x.set_data_from_numpy(np.array([1, 2, 3]), binary_data=binary)
    return InferRequest(model, [x], **fields)


async def ask(url, model):
    requests = {
        "json": request(model, False),
        "binary": request(model, True, parameters={"binary_data_output": True, "priority": 0}),
        "named": request(model, True, request_outputs=[RequestedOutput("y")]),
    }
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        answers = {
            "live": await client.is_server_live(url),
            "ready": await client.is_server_ready(url),
            "model ready": await client.is_model_ready(url, model),
            "other ready": await client.is_model_ready(url, f"not-{model}"),
        }
        for form, each in requests.items():
            response = await client.infer(url, each, model_name=model)
            answers[form] = response.get_output_by_name("y").as_numpy().tolist()
    return answers


if __name__ == "__main__":
    print(json.dumps(asyncio.run(ask(*sys.argv[1:]))))
