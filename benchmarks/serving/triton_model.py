"""The model that Triton's Python back end runs: stock ONNX Runtime, on a batch of requests."""

import json

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend

_GROUP_SPREAD = 1.25  # in a group, the longest text over the shortest


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        given = {name: entry["string_value"] for name, entry in config["parameters"].items()}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(given["threads"])
        self.session = onnxruntime.InferenceSession(
            given["path"], options, providers=["CPUExecutionProvider"]
        )
        self.inputs = [port["name"] for port in config["input"]]
        self.output = config["output"][0]["name"]
        self.strategy = given["strategy"]

    def execute(self, requests):
        feeds = [
            {name: backend.get_input_tensor_by_name(each, name).as_numpy() for name in self.inputs}
            for each in requests
        ]
        if self.strategy == "apart":
            answers = [self.session.run(None, each)[0] for each in feeds]
        else:
            answers = [None] * len(feeds)
            lengths = [each[self.inputs[0]].shape[1] for each in feeds]
            for group in self.groups(lengths):
                for index, rows in zip(group, self.padded([feeds[i] for i in group]), strict=True):
                    answers[index] = np.ascontiguousarray(rows[:, : lengths[index]])
        return [backend.InferenceResponse([backend.Tensor(self.output, a)]) for a in answers]

    def groups(self, lengths):
        spread = _GROUP_SPREAD if self.strategy == "grouped" else np.inf
        groups = []
        for index in np.argsort(lengths):
            if not groups or lengths[index] > spread * lengths[groups[-1][0]]:
                groups.append([])
            groups[-1].append(index)
        return groups

    def padded(self, feeds):
        shapes = [each[self.inputs[0]].shape for each in feeds]
        ends = np.cumsum([rows for rows, _ in shapes])
        batch = {}
        for name in self.inputs:
            batch[name] = np.zeros((ends[-1], max(n for _, n in shapes)), feeds[0][name].dtype)
            for each, (rows, length), end in zip(feeds, shapes, ends, strict=True):
                batch[name][end - rows : end, :length] = each[name]
        return np.split(self.session.run(None, batch)[0], ends[:-1])
