"""Runs a network in PyTorch, with the fused functions that a careful user would call."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch.nn import functional

from benchmarks.card.networks import Heads, Layers, Network, Tensor
from fuseline_kernels.tensors import Array

_CAUSAL = object()  # PyTorch takes a flag for it, and no mask


class TorchLayers(Layers):
    def __init__(self, network: Network, dtype: type, device: str) -> None:
        super().__init__()
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        torch.backends.cudnn.benchmark = True
        self._network, self._dtype, self._device = network, dtype, device
        self._constants: list[torch.Tensor] = []
        self._used = 0

    def bound(self, feeds: Mapping[str, Array]) -> Callable[[], torch.Tensor]:
        """A function that starts the network on these inputs, which stay on the device."""
        inputs = {name: self._tensor(array) for name, array in feeds.items()}

        @torch.inference_mode()
        def forward() -> torch.Tensor:
            self._used = 0
            return self._network.forward(self, **inputs)

        return forward

    def _tensor(self, array: Array) -> torch.Tensor:
        typed = array.astype(self._dtype) if array.dtype.kind == "f" else array
        tensor = torch.from_numpy(np.ascontiguousarray(typed)).to(self._device)
        return tensor.contiguous(memory_format=torch.channels_last) if array.ndim == 4 else tensor

    def constant(self, make: Callable[[], Array]) -> Tensor:
        """Made in the first run, and found again by its place in the order of use."""
        if self._used == len(self._constants):
            self._constants.append(self._tensor(make()))
        self._used += 1
        return self._constants[self._used - 1]

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def relu(self, x: Tensor) -> Tensor:
        return functional.relu(x, inplace=True)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def silu_gate(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def layer_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return functional.layer_norm(x, scale.shape, scale, shift)

    def rms_norm(self, x: Tensor, scale: Tensor) -> Tensor:
        return functional.rms_norm(x, scale.shape, scale, 1e-5)

    def look_up(self, table: Tensor, ids: Tensor) -> Tensor:
        return functional.embedding(ids, table)

    def by_position(self, table: Tensor, ids: Tensor) -> Tensor:
        return table[: ids.shape[1]]

    def split_heads(self, x: Tensor, count: int, size: int) -> Tensor:
        return x.unflatten(-1, (count, size)).transpose(1, 2)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, size: int) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat((-high, low), -1) * sin

    def key_padding(self, mask: Tensor) -> Tensor:
        return mask.bool()[:, None, None, :]

    def causality(self, ids: Tensor) -> Tensor:
        return _CAUSAL

    def attend(self, q: Tensor, k: Tensor, v: Tensor, heads: Heads, mask: Tensor | None) -> Tensor:
        hiding = {"is_causal": True} if mask is _CAUSAL else {"attn_mask": mask}
        mixed = functional.scaled_dot_product_attention(
            q, k, v, enable_gqa=heads.group > 1, **hiding
        )
        return mixed.transpose(1, 2).flatten(2)

    def mean_of_tokens(self, x: Tensor, mask: Tensor) -> Tensor:
        real = mask[..., None].to(x.dtype)
        return (x * real).sum(1) / real.sum(1)

    def behind_token(self, token: Tensor, patches: Tensor, width: int) -> Tensor:
        tokens = patches.flatten(2).transpose(1, 2)
        return torch.cat((token.expand(len(tokens), 1, width), tokens), 1)

    def first_token(self, x: Tensor) -> Tensor:
        return x[:, 0]

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor, stride: int, pad: int) -> Tensor:
        return functional.conv2d(x, weight, bias, stride, pad)

    def max_pool(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(x, 3, 2, 1)

    def mean_of_pixels(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))
