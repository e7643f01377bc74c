"""How a weight matrix is stored, which is apart from how a product with it is computed."""

from typing import Literal, TypeAlias

import ml_dtypes
import numpy as np

from fuseline_kernels.tensors import DType

# The type that the file stores a problem's matrices in, so narrowing them to it is exact. The
# arrays that go with the problem may still be of any float type. Biases are always kept in fp32.
WeightFormat: TypeAlias = Literal["fp32", "fp16", "bf16"]

STORED_TYPES: dict[WeightFormat, DType] = {
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
