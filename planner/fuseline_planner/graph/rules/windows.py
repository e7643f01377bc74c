"""Operators that step a window over axes that vary. ORT runs them; we follow their extents."""

from fuseline_kernels.extents import ceil_div, floor_div, symbols
from fuseline_planner.graph.rules.site import Rule, Site
from fuseline_planner.graph.symbols import Unreadable
from fuseline_planner.graph.values import Value


def pool(site: Site) -> Value:
    x, kernel = site[0], site.attribute("kernel_shape")
    rank, padding = len(kernel), site.attribute("auto_pad", "NOTSET")
    strides = site.attribute("strides") or [1] * rank
    dilations = site.attribute("dilations") or [1] * rank
    pads = (padding == "NOTSET" and site.attribute("pads")) or [0] * 2 * rank
    same, rounds_up = padding.startswith("SAME"), site.attribute("ceil_mode")
    if len(site.node.outputs) > 1 or max(strides) == 1 or not symbols(*x.shape[2:]):
        raise Unreadable
    if same and (rounds_up or max(dilations) > 1):
        raise Unreadable  # ORT and the standard differ
    extents = []
    for axis, (extent, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        reach = (kernel[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis::rank]
        # Rounding up adds a last window, unless that would start in the padding.
        slack = min(after - reach + stride - 1, -1) if rounds_up else after - reach
        # Where no window fits, ORT rounds toward zero, while an extent rounds down.
        site.symbols.assume(1 if same else max(1, -before - slack), "<=", extent)
        count = floor_div(extent + before + slack, stride) + 1
        extents.append(ceil_div(extent, stride) if same else count)
    return site.operation("opaque", [x], x.dtype, (*x.shape[:2], *extents))


def space_to_depth(site: Site) -> Value:
    x, block = site[0], site.attribute("blocksize")
    batch, channels, *sides = x.shape
    if not symbols(*sides):
        raise Unreadable
    extents = [floor_div(side, block) for side in sides]
    for side, extent in zip(sides, extents, strict=True):
        site.symbols.assume(extent * block, "==", side)
    return site.operation("opaque", [x], x.dtype, (batch, channels * block * block, *extents))


RULES: dict[str, Rule] = {
    "AveragePool": pool,
    "LpPool": pool,
    "MaxPool": pool,
    "SpaceToDepth": space_to_depth,
}
