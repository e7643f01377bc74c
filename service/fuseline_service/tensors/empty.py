"""The limit on an empty tensor's other axes, which no limit on bytes or values bounds."""

import math
from collections.abc import Sequence

from fuseline_service.errors import ServiceError
from fuseline_service.tensors.raw_codec import Array

# Operators loop over those axes, and a reduction fills them. An empty key-value cache for 1,024
# rows and 64 heads of 128 comes to half of this.
_MAX_PRODUCT = 1 << 24


def check_empty_shape(name: str, array: Array, declared: Sequence[int | str] | None = None) -> None:
    """The sizes that the model has `declared` are never too large by themselves."""
    if array.nbytes:
        return
    fixed = math.prod(size for size in declared or () if isinstance(size, int) and size > 0)
    if math.prod(filter(None, array.shape)) > (limit := max(fixed, _MAX_PRODUCT)):
        raise ServiceError(
            "invalid_input",
            f"input {name[:200]!r} is empty, but has the shape {list(array.shape)}; the sizes of an"
            f" empty tensor, other than 0, may multiply to at most {limit:,}",
        )
