"""Random changes to how a model is written that leave its meaning alone."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

COMMUTATIVE = {"Add", "Mul", "And", "Or", "Max", "Min", "Equal"}


def shuffled(model, rng):
    """Another order in which producers still come first, under other names."""
    nodes = list(model.graph.node)
    producer = {name: index for index, node in enumerate(nodes) for name in node.output}
    rank = []
    for node in nodes:
        after = max((rank[producer[name]] for name in node.input if name in producer), default=0)
        rank.append(after + rng.uniform(0.01, 10))
    order = [helper.make_node("", [], []) for _ in nodes]
    for place, index in enumerate(np.argsort(rank)):
        order[place].CopyFrom(nodes[index])
        order[place].name = f"n{place}"
    model.graph.ClearField("node")
    model.graph.node.extend(order)


def commuted(model, rng):
    for node in model.graph.node:
        if node.op_type in COMMUTATIVE and rng.random() < 0.5:
            node.input.reverse()


def with_idle_views(model, rng):
    """Puts chains of views that change nothing on a quarter of the edges."""
    model.graph.initializer.extend(
        numpy_helper.from_array(np.array([number]), name)
        for name, number in [("idle.first", 0), ("idle.flat", -1)]
    )
    nodes = []

    def apply(op_type, *inputs):
        nodes.append(helper.make_node(op_type, inputs, [f"idle.{len(nodes)}"]))
        return nodes[-1].output[0]

    chains = [
        lambda x: apply("Identity", x),
        lambda x: apply("Transpose", apply("Transpose", x)),
        lambda x: apply("Squeeze", apply("Unsqueeze", x, "idle.first"), "idle.first"),
        lambda x: apply("Reshape", apply("Reshape", x, "idle.flat"), apply("Shape", x)),
        lambda x: apply("Expand", x, apply("Shape", x)),
    ]
    for node in model.graph.node:
        changed = onnx.NodeProto()
        changed.CopyFrom(node)
        for place, name in enumerate(node.input):
            if name and rng.random() < 0.25:
                changed.input[place] = chains[rng.integers(len(chains))](name)
        nodes.append(changed)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)


def respelled(model, rng):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for rewrite in (commuted, with_idle_views, shuffled):
        rewrite(copy, rng)
    return copy
