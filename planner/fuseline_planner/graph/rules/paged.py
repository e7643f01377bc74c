"""Attention over a paged cache. Only a step model has this node, and only our kernels run it."""

from fuseline_kernels import operator
from fuseline_planner.graph.rules.site import Rule, Site
from fuseline_planner.graph.values import Value

OP_TYPE = "PagedAttention"


def paged_attention(site: Site) -> Value:
    q, _, v, *_ = site.operands
    attributes = {name: site.attribute(name) for name in ("scale", "window")}
    shape = (*q.shape[:2], v.shape[2])
    return site.operation("paged_attention", site.operands, q.dtype, shape, **attributes)


RULES: dict[str, Rule] = {f"{operator.DOMAIN}.{OP_TYPE}": paged_attention}
