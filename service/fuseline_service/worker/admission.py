"""Checks a card's free memory before a worker loads. The service itself never opens a card."""

from fuseline_planner.contract.errors import OutOfMemory
from fuseline_planner.runtime.card import Card
from fuseline_planner.runtime.failures import DeviceFull, OverDeviceLimit
from fuseline_service.worker.limits import larger_than_the_card

_LEAST_WORKING_BYTES = 16 << 20


class TooLittleFree(DeviceFull):
    def __init__(self, missing: int) -> None:
        super().__init__("the card has too little free memory for the model")
        self.missing = missing  # bytes


def check_room(device: int, weights: int, limit: int) -> None:
    """There must be room for the weights and for a small run. A `limit` of 0 is no limit."""
    needed = weights + max(weights // 8, _LEAST_WORKING_BYTES)
    if 0 < limit < needed:
        raise OverDeviceLimit("the model does not fit in the limit on device memory")
    try:
        free, total = Card(device).room()
    except OutOfMemory as error:  # not even for a context
        raise TooLittleFree(needed) from error
    if needed > total:
        raise larger_than_the_card(needed, total)
    if needed > free:
        raise TooLittleFree(needed - free)
