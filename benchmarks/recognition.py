"""Times recognition on a model, and on ten copies of it in a row, to show that it is linear."""

import argparse
import gc
import shutil
import tempfile
import time
from pathlib import Path

import onnx
from onnx import helper

from fuseline_planner.loading.load import load_model
from fuseline_planner.pipeline.recognition import recognise

COPIES = 10


def chained(path: Path, folder: Path) -> Path:
    """Each copy of a language model takes its tokens from the one before. They share weights."""
    model = onnx.load(path, load_external_data=False)
    nodes, tokens = list(model.graph.node), model.graph.input[0].name
    logits = output = model.graph.output[0].name
    own = {tokens, *(name for node in nodes for name in node.output)}
    for number in range(1, COPIES):
        choose = helper.make_node("ArgMax", [logits], [f"{number}.{tokens}"], axis=-1, keepdims=0)
        model.graph.node.append(choose)
        for node in nodes:
            copy = model.graph.node.add()
            copy.CopyFrom(node)
            for names in (copy.input, copy.output):
                names[:] = [f"{number}.{name}" if name in own else name for name in names]
        logits = f"{number}.{output}"
    model.graph.output[0].name = logits
    shutil.copy(path.with_name(f"{path.name}.data"), folder)
    onnx.save(model, folder / path.name)
    return folder / path.name


def seconds(path: Path) -> float:
    model = load_model(path)
    gc.collect()  # of the round before
    started = time.perf_counter()
    _, found = recognise(model)
    elapsed = time.perf_counter() - started
    blocks = sum(part.engine == "attention" for part in found.partitions)
    print(f"{len(model.graph)} nodes besides constants, {blocks} attention blocks: {elapsed:.2f} s")
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, default="build/zoo/smollm.script.onnx")
    path = parser.parse_args().model
    once = min(seconds(path) for _ in range(3))
    with tempfile.TemporaryDirectory() as folder:
        longer = chained(path, Path(folder))
        print(f"ratio: {min(seconds(longer) for _ in range(2)) / once:.1f}")


if __name__ == "__main__":
    main()
