"""The limit on an empty tensor's other axes, which no limit on bytes or values bounds."""

import math

from fuseline_service.errors import ServiceError
from fuseline_service.tensors.raw_codec import Array

# Operators loop over those axes, and a reduction fills them. An empty key-value cache for 1,024
# rows and 64 heads of 128 comes to half of this.
_MAX_PRODUCT = 1 << 24


def check_empty_shape(name: str, array: Array) -> None:
    if not array.nbytes and math.prod(filter(None, array.shape)) > _MAX_PRODUCT:
        raise ServiceError(
            "invalid_input",
            f"input {name[:200]!r} is empty, but has the shape {list(array.shape)}; the sizes of an"
            f" empty tensor, other than 0, may multiply to at most {_MAX_PRODUCT:,}",
        )
