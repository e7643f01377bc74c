"""From a picture to a network's input: cast, channel order, layout, resize, mean and deviation.

The steps commute, apart from rounding, so they are gathered in whatever order they come.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, get_args

import numpy as np

from fuseline_kernels.extents import Extent, product
from fuseline_kernels.problems.problem import Weights
from fuseline_kernels.problems.vision import Coordinates, Preprocess
from fuseline_planner.engines.pieces.affine import KINDS, Affine
from fuseline_planner.graph.layout import merged
from fuseline_planner.graph.values import FLOATS, Operation, Value
from fuseline_planner.partition.claims import Claims, Engine, Match
from fuseline_planner.partition.operands import Operands, strided, view

STEPS = frozenset({"cast", "resize", "gather", *KINDS})
CHANNEL_COUNTS = (3, 4, 1)  # the likeliest first


@dataclass(frozen=True)
class Pipeline:
    roles: str  # what the axes of the latest tensor are: a permutation of "nchw" or "chw"
    channels: tuple[int, ...]  # the image's channel that each of its channels comes from
    affine: Affine
    operations: tuple[Operation, ...] = ()
    resize: tuple[Operation, str] | None = None  # with the roles of its axes

    def picking(self, order: list[int]) -> Pipeline:
        """With the channels in another order. A constant met earlier follows its channel."""
        if order == list(range(len(self.channels))):
            return self
        picked = Affine(len(order), earlier=(self.affine, tuple(order)))
        return replace(self, channels=tuple(self.channels[c] for c in order), affine=picked)


def _as_nchw(value: Value, roles: str) -> Value | None:
    planar = value.transposed([roles.index(role) for role in "nchw" if role in roles])
    return planar if "n" in roles else planar.reshaped((1, *planar.shape))


def _through(pipeline: Pipeline, seen: Value) -> Pipeline | None:
    """Follows a view of the latest tensor that permutes its axes, or reverses its channels."""
    planar = _as_nchw(seen.root, pipeline.roles)
    if planar is None or len(seen.shape) not in (3, 4):
        return None
    axes, count = dict(zip("nchw", planar.layout.axes, strict=True)), len(pipeline.channels)
    order = list(range(count))
    if seen.layout.offset != 0 and count > 1:
        if seen.layout.offset != axes["c"][0].stride * (count - 1):
            return None
        axes["c"], order = merged([(count, -axes["c"][0].stride)]), order[::-1]
    for roles in permutations("nchw"[-len(seen.shape) :]):
        if seen.size == seen.root.size and seen.layout.axes == tuple(axes[r] for r in roles):
            return replace(pipeline.picking(order), roles="".join(roles))
    return None


def _extended(pipeline: Pipeline, operation: Operation, seen: Value) -> Pipeline | None:
    axis, shape = pipeline.roles.index("c"), seen.shape
    longer = replace(pipeline, operations=(*pipeline.operations, operation))
    if operation.kind == "cast":
        exact = operation.result.dtype == np.float32 or seen.dtype == np.uint8
        return longer if exact and operation.result.dtype in FLOATS else None
    if operation.kind == "gather":
        indices = operation.inputs[1]
        if (
            operation.attributes["axis"] != axis
            or not indices.is_constant
            or len(indices.shape) != 1
        ):
            return None
        order, count = indices.array().tolist(), len(pipeline.channels)
        return longer.picking(order) if all(-count <= c < count for c in order) else None
    if operation.kind == "resize":
        kept = (
            shape[i] == operation.result.shape[i] for i, r in enumerate(longer.roles) if r in "nc"
        )
        spatial = all(kept) and pipeline.resize is None
        return replace(longer, resize=(operation, longer.roles)) if spatial else None
    affine = pipeline.affine.then(
        operation, seen, product(shape[:axis]), product(shape[axis + 1 :])
    )
    return replace(longer, affine=affine) if affine and seen.dtype in FLOATS else None


def _gathered(claims: Claims, first: Operation, image: Value, roles: str) -> Pipeline | None:
    count = image.shape[roles.index("c")]
    if not isinstance(count, int) or count not in CHANNEL_COUNTS:
        return None
    pipeline = _extended(Pipeline(roles, tuple(range(count)), Affine(count)), first, image)
    while pipeline and (use := claims.graph.sole_use(pipeline.operations[-1].result)):
        operation, seen = use
        turned = (
            operation.kind in STEPS and operation not in claims.owners and _through(pipeline, seen)
        )
        longer = turned and _extended(turned, operation, seen)
        if not longer:
            break
        pipeline = longer
    return pipeline


def _is_preprocessing(pipeline: Pipeline, image: Value) -> bool:
    """Rank 4 is not enough: it takes uint8 input, a resize or a constant for each channel."""
    by_channel = any(vector.scalar is None for _, vector in pipeline.affine.all_steps())
    telling = image.dtype == np.uint8 or pipeline.resize is not None or by_channel
    return telling and pipeline.operations[-1].result.dtype in FLOATS


def _refusal(resize: Operation) -> str | None:
    given = resize.attributes
    coordinates = given.get("coordinate_transformation_mode", "half_pixel")
    if (mode := given.get("mode", "nearest")) != "linear":
        return f"the kernel resizes bilinearly, and this Resize has the mode {mode}"
    if coordinates not in get_args(Coordinates):
        return f"the kernel lacks Resize's coordinate mode {coordinates}"
    if given.get("antialias"):
        return "the kernel does not antialias"
    if resize.result.dtype not in FLOATS:
        return "this Resize rounds to integers; cast the image to float before it"
    return None


def _resizing(resize: Operation, roles: str) -> dict[str, Any]:
    scales = resize.attributes["scales"]
    return {
        "coordinates": resize.attributes.get("coordinate_transformation_mode", "half_pixel"),
        "scales": tuple(scales.get(roles.index(role), 1.0) for role in "hw") if scales else None,
    }


def _size(value: Value) -> tuple[Extent, Extent]:
    return value.shape[2], value.shape[3]


def match(claims: Claims, first: Operation) -> Match | None:
    image = next((x for x in first.inputs if x.root.producer is None and x.root.from_data), None)
    if (
        image is None
        or len(image.shape) not in (3, 4)
        or not strided(len(image.shape))(image.layout)
    ):
        return None
    if image.dtype != np.uint8 and image.dtype not in FLOATS:
        return None
    readings = (
        (roles, found)
        for roles in (layout[-len(image.shape) :] for layout in ("nchw", "nhwc"))
        if (found := _gathered(claims, first, image, roles)) and _is_preprocessing(found, image)
    )
    best = max(readings, key=lambda reading: len(reading[1].operations), default=None)
    if best is None or (len(image.shape) == 3 and image.dtype != np.uint8 and not best[1].resize):
        return None
    roles, pipeline = best
    result = pipeline.operations[-1].result
    if pipeline.resize and (refusal := _refusal(pipeline.resize[0])):
        return Match(pipeline.operations, [result], unsupported=refusal)

    operands = Operands(claims, first)
    source, out = _as_nchw(image, roles), _as_nchw(result, pipeline.roles)
    views = view(operands.read(source, strided(4))), view(operands.write(out, strided(4)))
    assert source and out
    problem = Preprocess(
        inputs=operands.inputs,
        outputs=operands.outputs,
        batch=source.shape[0],
        channels=pipeline.channels,
        source_size=_size(source),
        size=_size(out),
        image=views[0],
        out=views[1],
        **(_resizing(*pipeline.resize) if pipeline.resize else {}),
    )

    def weights() -> Weights:
        return dict(zip(("scale", "shift"), pipeline.affine.applied_to(), strict=True))

    return Match(pipeline.operations, [result], [operands.call(problem, weights)])


ENGINE = Engine(STEPS, match)
