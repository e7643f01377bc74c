"""A convolution with its bias or batch norm, its residual and its activation."""

from collections.abc import Sequence

import numpy as np

from fuseline_kernels.extents import product
from fuseline_kernels.problems.convolution import Convolution
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.tensors import Array, Tensor
from fuseline_planner.engines.pieces.affine import KINDS, Affine
from fuseline_planner.engines.pieces.projections import ACTIVATIONS
from fuseline_planner.graph.values import Operation, Value
from fuseline_planner.partition.claims import Claims, Engine, Match, fixed
from fuseline_planner.partition.operands import Operands

FUSED_BY_ORT = ("identity", "relu")  # on the CPU, along with batch norm and the residual


def _scale_and_shift(
    conv: Operation, norms: list[Operation], affine: Affine
) -> tuple[Array, Array]:
    def arrays(operands: tuple[Value, ...]) -> list[Array]:
        return [operand.array().astype(float) for operand in operands]

    scale, shift = np.ones(affine.channels), sum(arrays(conv.inputs[2:]), np.zeros(affine.channels))
    for norm in norms:
        gain, bias, mean, variance = arrays(norm.inputs[1:])
        gain = gain / np.sqrt(variance + norm.attributes["epsilon"])
        scale, shift = scale * gain, (shift - mean) * gain + bias
    return affine.applied_to(scale, shift)


def _in_two_axes(steps: Sequence[int]) -> tuple[int, int]:
    return steps[0] if len(steps) == 2 else 1, steps[-1]


def _as_image(tensor: Tensor) -> Tensor:
    """A signal is an image of one row."""
    shape = tensor.shape
    return tensor if len(shape) == 4 else Tensor(tensor.dtype, (*shape[:2], 1, shape[2]))


def match(claims: Claims, conv: Operation) -> Match | None:
    x, weight = conv.inputs[:2]
    if not all(operand.is_constant for operand in conv.inputs[1:]):
        return None
    ranks = (3, 4) if claims.target == "cuda" else (4,)
    if len(x.shape) not in ranks or conv.attributes["groups"] != 1:
        return Match([conv], [conv.result], inherited_on=frozenset({"cpu", "cuda"}))
    shape, operations = conv.result.shape, [conv]
    filters, channels, *window = (fixed(n, conv, "a size of its weight") for n in weight.shape)

    def following(*kinds: str) -> tuple[Operation, Value] | None:
        step = claims.following(operations[-1].result, *kinds)
        return step if step and step[0].result.shape == shape else None

    while (step := following("batch_norm")) and all(v.is_constant for v in step[0].inputs[1:]):
        operations.append(step[0])
    norms, affine = operations[1:], Affine(filters)
    while (step := following(*KINDS)) and (
        more := affine.then(*step, shape[0], product(shape[2:]))
    ):
        operations.append(step[0])
        affine = more
    operands = Operands(claims, conv)
    operands.read_dense(x, x.shape)
    if step := following("add"):
        other = step[0].inputs[step[1] is step[0].inputs[0]]
        if other.source is not None:  # and so not broadcast
            operands.read_dense(other, shape)
            operations.append(step[0])
    # A CPU has no convolution of ours, so an activation that ORT's lacks is left to `elementwise`.
    if step := following(*(FUSED_BY_ORT if claims.target == "cpu" else ACTIVATIONS)):
        operations.append(step[0])
    result, activation = operations[-1].result, ACTIVATIONS.get(operations[-1].kind, "identity")
    inherited_on = frozenset({"cpu"} if activation in FUSED_BY_ORT else ())
    if not all(isinstance(pad, int) for pad in conv.attributes["pads"]):
        reason = "its padding depends on the size of the image"
        return Match(operations, [result], inherited_on=inherited_on, unsupported=reason)

    operands.write_dense(result, keeps_shape=True)
    pads = conv.attributes["pads"]
    problem = Convolution(
        inputs=tuple(map(_as_image, operands.inputs)),
        outputs=tuple(map(_as_image, operands.outputs)),
        channels=channels,
        filters=filters,
        window=_in_two_axes(window),
        strides=_in_two_axes(conv.attributes["strides"]),
        dilations=_in_two_axes(conv.attributes["dilations"]),
        pads=pads if len(window) == 2 else (0, pads[0], 0, pads[1]),
        activation=activation,
    )

    def weights() -> Weights:
        scale, shift = _scale_and_shift(conv, norms, affine)
        folded = weight.array().reshape(filters, channels, *problem.window)
        folded = folded * scale[:, None, None, None].astype(np.float32)
        return {"weight": folded, "bias": shift}

    return Match(operations, [result], [operands.call(problem, weights)], inherited_on=inherited_on)


ENGINE = Engine(frozenset({"convolution"}), match)
