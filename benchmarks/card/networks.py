"""Whole networks with random weights, each written once for both ONNX and PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fuseline_kernels.tensors import Array

Tensor = Any  # of whichever framework runs or writes the layers

LONGEST = 512  # tokens
_PATCH = 16


@dataclass(frozen=True)
class Heads:
    count: int
    size: int
    group: int = 1  # query heads for each key head


class Layers(ABC):
    """What the networks are made of. Any two of these draw the same weights, in order of use."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def weight(self, *shape: int, spread: float = 1, mean: float = 0) -> Tensor:
        def draw() -> Array:
            values = self._random.standard_normal(shape, np.float32) * spread + mean
            return values.astype(np.float16)  # so that each type holds the very same numbers

        return self.constant(draw)

    def rotary_tables(self, size: int) -> tuple[Tensor, Tensor]:
        def table(function: np.ufunc) -> Tensor:
            def make() -> Array:
                angles = np.outer(np.arange(LONGEST), 1e4 ** (-np.arange(0, size, 2) / size))
                return np.tile(function(angles), 2).astype(np.float16)

            return self.constant(make)

        return table(np.cos), table(np.sin)

    def linear(self, x: Tensor, depth: int, width: int, bias: bool = True) -> Tensor:
        weight = self.weight(width, depth, spread=depth**-0.5)
        return self.product(x, weight, self.weight(width, spread=0.1) if bias else None)

    @abstractmethod
    def constant(self, make: Callable[[], Array]) -> Tensor: ...
    @abstractmethod
    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The weight is (width, depth)."""

    @abstractmethod
    def add(self, a: Tensor, b: Tensor) -> Tensor: ...
    @abstractmethod
    def relu(self, x: Tensor) -> Tensor: ...
    @abstractmethod
    def gelu(self, x: Tensor) -> Tensor: ...
    @abstractmethod
    def silu_gate(self, gate: Tensor, up: Tensor) -> Tensor: ...
    @abstractmethod
    def layer_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor: ...
    @abstractmethod
    def rms_norm(self, x: Tensor, scale: Tensor) -> Tensor: ...
    @abstractmethod
    def look_up(self, table: Tensor, ids: Tensor) -> Tensor: ...
    @abstractmethod
    def by_position(self, table: Tensor, ids: Tensor) -> Tensor:
        """The table's first rows, one for each token of a sequence."""

    @abstractmethod
    def split_heads(self, x: Tensor, count: int, size: int) -> Tensor: ...
    @abstractmethod
    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, size: int) -> Tensor: ...
    @abstractmethod
    def key_padding(self, mask: Tensor) -> Tensor: ...
    @abstractmethod
    def causality(self, ids: Tensor) -> Tensor: ...
    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, heads: Heads, mask: Tensor | None) -> Tensor:
        """With the heads joined again. The mask is from `key_padding` or `causality`."""

    @abstractmethod
    def mean_of_tokens(self, x: Tensor, mask: Tensor) -> Tensor: ...
    @abstractmethod
    def behind_token(self, token: Tensor, patches: Tensor, width: int) -> Tensor:
        """An image's pixels as a sequence, with the one token put first."""

    @abstractmethod
    def first_token(self, x: Tensor) -> Tensor: ...
    @abstractmethod
    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor, stride: int, pad: int
    ) -> Tensor: ...
    @abstractmethod
    def max_pool(self, x: Tensor) -> Tensor:
        """Over 3 x 3 pixels, with a stride of 2."""

    @abstractmethod
    def mean_of_pixels(self, x: Tensor) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class Network(ABC):
    """The sizes are those of a published model."""

    width: int
    batches: tuple[int, ...] = (1, 32)  # at which it is timed
    length: int  # tokens, or pixels along a side
    classes: int  # of its input's tokens, or of its answer

    @abstractmethod
    def forward(self, net: Layers, **inputs: Tensor) -> Tensor: ...
    @abstractmethod
    def inputs(self, batch: int, dtype: type, seed: int = 0) -> dict[str, Array]: ...
    @abstractmethod
    def tiny(self) -> Self:
        """Small enough for an interpreter."""


@dataclass(frozen=True, kw_only=True)
class Transformer(Network):
    depth: int  # layers
    heads: Heads
    hidden: int

    def tiny(self) -> Self:
        heads = Heads(2, 16, min(self.heads.group, 2))
        sizes = {"width": 32, "depth": 1, "hidden": 48, "length": 9, "classes": 50}
        return replace(self, heads=heads, batches=(2,), **sizes)

    def inputs(self, batch: int, dtype: type, seed: int = 0) -> dict[str, Array]:
        return {"ids": np.random.default_rng(seed).integers(0, self.classes, (batch, self.length))}

    def attention(
        self, net: Layers, x: Tensor, mask: Tensor | None, rotary: tuple[Tensor, ...] = ()
    ) -> Tensor:
        """Llama's, which has rotary tables, has no biases."""
        heads, bias = self.heads, not rotary
        q, k, v = (
            net.split_heads(net.linear(x, self.width, count * heads.size, bias), count, heads.size)
            for count in (heads.count, *[heads.count // heads.group] * 2)
        )
        if rotary:
            q, k = (net.rotate(each, *rotary, heads.size) for each in (q, k))
        return net.linear(net.attend(q, k, v, heads, mask), self.width, self.width, bias)

    def feed_forward(self, net: Layers, x: Tensor) -> Tensor:
        return net.linear(net.gelu(net.linear(x, self.width, self.hidden)), self.hidden, self.width)

    def scale(self, net: Layers) -> Tensor:
        return net.weight(self.width, spread=0.1, mean=1)

    def norm(self, net: Layers, x: Tensor) -> Tensor:
        return net.layer_norm(x, self.scale(net), net.weight(self.width, spread=0.1))


class Encoder(Transformer):
    """BERT, pooled to one vector for each text."""

    def inputs(self, batch: int, dtype: type, seed: int = 0) -> dict[str, Array]:
        """The first text fills its row, and the last has a quarter of padding."""
        lengths = np.linspace(self.length, 0.75 * self.length, batch).round()
        mask = (np.arange(self.length) < lengths[:, None]).astype(np.int64)
        return super().inputs(batch, dtype, seed) | {"mask": mask}

    def forward(self, net: Layers, **inputs: Tensor) -> Tensor:
        ids, mask = inputs["ids"], net.key_padding(inputs["mask"])
        words = net.look_up(net.weight(self.classes, self.width), ids)
        x = self.norm(net, net.add(words, net.by_position(net.weight(LONGEST, self.width), ids)))
        for _ in range(self.depth):
            x = self.norm(net, net.add(self.attention(net, x, mask), x))
            x = self.norm(net, net.add(self.feed_forward(net, x), x))
        return net.mean_of_tokens(x, inputs["mask"])


class Decoder(Transformer):
    """Llama on a prompt, up to its last norm: copying all its logits would take most of a run."""

    def forward(self, net: Layers, **inputs: Tensor) -> Tensor:
        ids, width = inputs["ids"], self.width
        rotary = tuple(net.by_position(table, ids) for table in net.rotary_tables(self.heads.size))
        x, mask = net.look_up(net.weight(self.classes, width), ids), net.causality(ids)
        for _ in range(self.depth):
            x = net.add(x, self.attention(net, net.rms_norm(x, self.scale(net)), mask, rotary))
            normed = net.rms_norm(x, self.scale(net))
            gate, up = (net.linear(normed, width, self.hidden, bias=False) for _ in range(2))
            x = net.add(x, net.linear(net.silu_gate(gate, up), self.hidden, width, bias=False))
        return net.rms_norm(x, self.scale(net))


def _images(batch: int, side: int, dtype: type, seed: int) -> dict[str, Array]:
    pixels = np.random.default_rng(seed).standard_normal((batch, 3, side, side), np.float32)
    return {"pixels": pixels.astype(np.float16).astype(dtype)}


def _convolution(
    net: Layers, x: Tensor, channels: int, filters: int, window: int, stride: int = 1
) -> Tensor:
    """Its batch norm is folded in. An odd window is padded, and patches are not."""
    weight = net.weight(filters, channels, window, window, spread=channels**-0.5 / window)
    pad = window // 2 if window % 2 else 0
    return net.convolve(x, weight, net.weight(filters, spread=0.1), stride, pad)


class VisionTransformer(Transformer):
    def tiny(self) -> Self:
        return replace(super().tiny(), length=2 * _PATCH)

    def inputs(self, batch: int, dtype: type, seed: int = 0) -> dict[str, Array]:
        return _images(batch, self.length, dtype, seed)

    def forward(self, net: Layers, **inputs: Tensor) -> Tensor:
        width, tokens = self.width, 1 + (self.length // _PATCH) ** 2
        patches = _convolution(net, inputs["pixels"], 3, width, _PATCH, _PATCH)
        x = net.behind_token(net.weight(1, 1, width), patches, width)
        x = net.add(x, net.weight(1, tokens, width))
        for _ in range(self.depth):
            x = net.add(self.attention(net, self.norm(net, x), None), x)
            x = net.add(self.feed_forward(net, self.norm(net, x)), x)
        return net.linear(net.first_token(self.norm(net, x)), width, self.classes)


@dataclass(frozen=True, kw_only=True)
class ResNet(Network):
    stages: tuple[int, ...]  # the bottleneck blocks of each

    def tiny(self) -> Self:
        return replace(self, width=8, stages=(1,), length=16, classes=10, batches=(2,))

    def inputs(self, batch: int, dtype: type, seed: int = 0) -> dict[str, Array]:
        return _images(batch, self.length, dtype, seed)

    def forward(self, net: Layers, **inputs: Tensor) -> Tensor:
        x = net.max_pool(net.relu(_convolution(net, inputs["pixels"], 3, self.width, 7, 2)))
        channels = self.width
        for stage, blocks in enumerate(self.stages):
            narrow = self.width << stage
            for block in range(blocks):
                stride = 2 if stage and not block else 1
                y = net.relu(_convolution(net, x, channels, narrow, 1))
                y = net.relu(_convolution(net, y, narrow, narrow, 3, stride))
                y = _convolution(net, y, narrow, 4 * narrow, 1)
                if not block:
                    x = _convolution(net, x, channels, 4 * narrow, 1, stride)
                x, channels = net.relu(net.add(y, x)), 4 * narrow
        return net.linear(net.mean_of_pixels(x), channels, self.classes)


NETWORKS: dict[str, Network] = {
    "minilm": Encoder(
        width=384, depth=6, heads=Heads(12, 32), hidden=1536, length=128, classes=30522
    ),
    "bert": Encoder(
        width=768, depth=12, heads=Heads(12, 64), hidden=3072, length=256, classes=30522
    ),
    "smollm2": Decoder(
        width=576, depth=30, heads=Heads(9, 64, 3), hidden=1536, length=256, classes=49152
    ),
    "vit": VisionTransformer(
        width=768, depth=12, heads=Heads(12, 64), hidden=3072, length=224, classes=1000
    ),
    "resnet50": ResNet(width=64, stages=(3, 4, 6, 3), length=224, classes=1000),
}
