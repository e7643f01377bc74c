"""What all problems have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from fuseline_kernels.tensors import Array, Sizes, Tensor

Weights: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True, kw_only=True)
class Problem(ABC):
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The weights that go with the problem: float arrays of any type and strides."""
        return {}

    def updated_inputs(self) -> tuple[int, ...]:
        """The slots of the inputs that the kernel writes to."""
        return ()

    @abstractmethod
    def compute(
        self, inputs: list[Array], weights: Weights, outputs: list[Array], sizes: Sizes
    ) -> None:
        """Fill `outputs`, in double precision unless rounding is part of the meaning."""

    def reference(self, inputs: list[Array], weights: Weights, sizes: Sizes) -> list[Array]:
        outputs = [tensor.empty(sizes) for tensor in self.outputs]
        wide = {name: weight.astype(float) for name, weight in weights.items()}
        self.compute(inputs, wide, outputs, sizes)
        return outputs
