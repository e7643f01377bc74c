"""Finds the layers that add the most error in int8, with few runs of the whole model.

The errors of different layers are unrelated, so their squares add up. A group's loss is the square
of the error that the model has with only that group in int8. Halving the group with the greatest
loss, again and again, isolates one bad layer among a hundred in about ten runs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, TypeVar

Layer = TypeVar("Layer")

_RANKING_RUNS = 14
_FIRST_STEP = 1 / 16  # of the layers: how many more move when the estimate proves too low


@dataclass(frozen=True)
class _Group(Generic[Layer]):
    layers: Sequence[Layer]
    loss: float


def layers_to_move(
    work: Mapping[Layer, int], error_with: Callable[[Sequence[Layer]], float], accepted: float = 1
) -> list[Layer] | None:
    """The layers to move out of int8 for an error of at most 1; None if moving all is not enough.

    `work` has each layer's arithmetic, with similar layers next to each other. `error_with` runs
    the model with the given layers in int8, and the others in floats. No layer moves if the error
    with all of them in int8 is at most `accepted`.
    """
    layers = list(work)
    if (whole := error_with(layers)) <= accepted:
        return []
    if not layers or (least := error_with([])) > 1:
        return None
    room = 1 - least**2
    groups = _split(
        _Group(layers, whole**2 - least**2),
        lambda some: max(error_with(some) ** 2 - least**2, 0),
        room,
    )
    # A move costs time in proportion to the layer's work.
    groups.sort(key=lambda group: group.loss / max(sum(map(work.__getitem__, group.layers)), 1))
    order = [layer for group in groups for layer in group.layers]
    losses = accumulate(group.loss / len(group.layers) for group in groups for _ in group.layers)
    kept = min(sum(loss <= room for loss in losses), len(order) - 1)
    step = max(1, int(_FIRST_STEP * len(order)))
    while kept and error_with(order[:kept]) > 1:
        kept, step = max(kept - step, 0), 2 * step
    return order[kept:]


def _split(
    whole: _Group[Layer], loss_of: Callable[[Sequence[Layer]], float], room: float
) -> list[_Group[Layer]]:
    """Halves groups until those with several layers could all stay, or the runs are used up."""
    groups, runs = [whole], 0
    while runs < _RANKING_RUNS:
        divisible = [group for group in groups if len(group.layers) > 1]
        if sum(group.loss for group in divisible) <= room:
            break
        worst = max(divisible, key=lambda group: group.loss)
        middle = len(worst.layers) // 2
        first, second = worst.layers[:middle], worst.layers[middle:]
        loss = loss_of(first)
        # The difference stands in for a run, unless it is small enough to be mostly noise.
        is_known = loss < worst.loss / 2
        groups.remove(worst)
        groups.append(_Group(first, loss))
        groups.append(_Group(second, worst.loss - loss if is_known else loss_of(second)))
        runs += 1 if is_known else 2
    return groups
