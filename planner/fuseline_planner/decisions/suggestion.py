"""Says where `precision: int8` would serve a model better than the default."""

from collections.abc import Collection

from fuseline_planner.decisions.policy import Policy
from fuseline_planner.decisions.precision import first_precision, multiply_adds, products
from fuseline_planner.partition.partitions import Partition

_OPTION = 'the option "precision": "int8"'
_LEAST_WEIGHTS = 1 << 20  # with fewer, a request's time goes on other things than its products
_LEAST_SHARE = 0.5  # of the model's arithmetic


def suggestion(partitions: Collection[Partition], flops: int, policy: Policy) -> str | None:
    """`flops` is the whole model's. A client who has named a precision gets no advice on it."""
    if policy.options.precision != "auto":
        return None
    layers = [part for part in partitions if first_precision(part, "int8") == "int8"]
    roundings = {product.row_rounding for part in layers for product in products(part)}
    if "by_tensor" in roundings:
        return (
            f"this file quantises all the activations of a request with one scale; {_OPTION} gives"
            " each row its own, which is more accurate and keeps the rows of a batch independent"
        )
    if roundings - {None, "by_block"}:
        return (
            f"this file quantises activations with scales that were fixed in advance; {_OPTION}"
            " gives each row its own, which is more accurate"
        )
    floats = [part for part in layers if not any(each.integers for each in products(part))]
    weights = sum(each.depth * sum(each.widths) for part in floats for each in products(part))
    work = 2 * sum(multiply_adds(part, policy.sizes) for part in floats)
    if policy.backend.kind != "cpu" or weights < _LEAST_WEIGHTS or work < _LEAST_SHARE * flops:
        return None
    return (
        f"most of this model's work is products with float weights; {_OPTION} makes those faster"
        " and smaller, for an error of a few percent that the plan measures"
    )
