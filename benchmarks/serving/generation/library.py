"""onnxruntime-genai with no server. The peers' Python runs it by path."""

import json
import os
import sys
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime_genai as genai


def generate(model: genai.Model, tokenizer: genai.Tokenizer, order: dict) -> dict:
    prompts, start = np.array(order["prompts"], np.int32), time.perf_counter()
    (batch, length), times = prompts.shape, []
    total, parameters = length + order["tokens"], genai.GeneratorParams(model)
    parameters.set_search_options(
        batch_size=batch, min_length=total, max_length=total, do_sample=False
    )
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompts)
    for _ in range(order["tokens"]):
        generator.generate_next_token()
        times.append(time.perf_counter() - start)
    texts = [tokenizer.decode(generator.get_sequence(row)[length:]) for row in range(batch)]
    return {"texts": texts, "first": times[0], "last": times[-1]}


def main() -> None:
    _, folder, threads = sys.argv[1:4]
    replies, sys.stdout = sys.stdout, sys.stderr
    config, session = genai.Config(folder), {"intra_op_num_threads": int(threads)}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
    tokenizer = genai.Tokenizer(model := genai.Model(config))
    print("{}", file=replies, flush=True)
    for line in sys.stdin:
        print(json.dumps(generate(model, tokenizer, json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
