"""Hands the attention kernel its masks, and says which of them let it skip tiles of keys."""

from collections.abc import Callable, Mapping, Sequence

from fuseline_kernels.cuda.calls import Count, Real, TritonArgument, offset
from fuseline_kernels.problems.attention import DEAD_SCORE, Bias, Hide
from fuseline_kernels.tensors import View

_FAINT_SCORE = -1e3  # a tile that masks push this low is likely to weigh nothing


def tensor_of(mask: Bias | Hide) -> View | None:
    return mask.values if isinstance(mask, Bias) else mask.keep


def is_dense(view: View | None) -> bool:
    """Whether it differs from query to query, unlike key padding."""
    return view is not None and view.strides[-2] != 0


def _hidden_score(masks: Sequence[Bias | Hide]) -> float:
    """A mask hides a key if it adds this or less.

    Above the dead score the kernel must prove that a tile weighs nothing. It can, unless a mask
    raises scores by amounts that its survey of the keys does not see.
    """

    def raises(mask: Bias | Hide) -> bool:
        if isinstance(mask, Bias):
            return is_dense(mask.values)
        return not mask.fill <= (_FAINT_SCORE if mask.replaces else 0)

    mild = any(isinstance(mask, Bias) or DEAD_SCORE < mask.fill <= _FAINT_SCORE for mask in masks)
    return _FAINT_SCORE if mild and not any(map(raises, masks)) else DEAD_SCORE


def masking(
    masks: Sequence[Bias | Hide], located: Callable[[View], Mapping[str, TritonArgument]]
) -> TritonArgument:
    """`located` gives a mask's address as `data`, and its strides over the heads as `batch`."""
    hidden = _hidden_score(masks)
    records: list[TritonArgument] = []
    skips = False
    for position, mask in enumerate(masks):
        view = tensor_of(mask)
        hide = mask if isinstance(mask, Hide) else None
        causal = hide.causal_offset if hide else None
        revived = any(
            isinstance(later, Hide) and later.replaces and not later.fill <= hidden
            for later in masks[position + 1 :]
        )
        hides = not revived and (hide is None or hide.fill <= hidden)
        skips |= hides and (causal is not None or not is_dense(view))
        records.append(
            {
                **(located(view) if view else {"data": None}),
                "row": offset(view.strides[-2]) if view and is_dense(view) else None,
                "column": offset(view.strides[-1]) if view else None,
                "causal": None if causal is None else Count(causal),
                "fill": Real(hide.fill) if hide else None,
                "REPLACES": bool(hide and hide.replaces),
                "HIDES": hides,
            }
        )
    return {
        "masks": tuple(records),
        "COUNT": len(records),  # Triton's `len` fails on records that hold None
        "HIDDEN": hidden,
        "SKIPS": skips,
        "DENSE": any(is_dense(tensor_of(mask)) for mask in masks),
    }
