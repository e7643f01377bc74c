"""Run by the Python of .venv-kserve: asks a model over gRPC, and prints the answers as JSON."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferInput, InferRequest


async def ask(address, model):
    inputs = {"listed": InferInput("x", [3], "INT64", [1, 2, 3])}
    for form in ("typed", "raw"):
        inputs[form] = InferInput("x", [3], "INT64")
        inputs[form].set_data_from_numpy(np.array([1, 2, 3]), binary_data=form == "raw")
    async with InferenceGRPCClient(address) as client:
        answers = {
            "live": await client.is_server_live(),
            "ready": await client.is_server_ready(),
            "model ready": await client.is_model_ready(model),
            "other ready": await client.is_model_ready(f"not-{model}"),
        }
        for form, x in inputs.items():
            response = await client.infer(InferRequest(model, [x]))
            answers[form] = response.outputs[0].as_numpy().tolist()
    return answers


if __name__ == "__main__":
    print(json.dumps(asyncio.run(ask(*sys.argv[1:]))))
