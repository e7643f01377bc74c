"""The same products in PyTorch, without our epilogues."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from fuseline_kernels.backend import Precision
from fuseline_kernels.extents import Extent, evaluate
from fuseline_kernels.problems.attention import Attention
from fuseline_kernels.problems.convolution import Convolution
from fuseline_kernels.problems.experts import Experts
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.problem import Problem
from fuseline_kernels.tensors import Array, Sizes

Run = Callable[[], object]


def operation(
    problem: Problem, precision: Precision, sizes: Sizes, device: str, padding: Array | None = None
) -> Run:
    """`padding` is false at the keys that attention does not see."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = True
    dtype = {"auto": torch.float32, "fp16": torch.float16, "int8": torch.float16}[precision]

    def random(*shape: Extent) -> torch.Tensor:
        return torch.randn([evaluate(each, sizes) for each in shape], dtype=dtype, device=device)

    match problem:
        case Linear(rows=rows, depth=depth, widths=widths):
            return partial(functional.linear, random(rows, depth), random(sum(widths), depth))
        case Attention(batch=(count, heads, group), queries=queries, keys=keys, head_size=size):
            q = random(count, queries, heads * group, size).transpose(1, 2)
            k, v = (random(count, keys, heads, size).transpose(1, 2) for _ in range(2))
            # One query sees every key, and PyTorch would line its diagonal up with the first.
            causal = bool(problem.masks) and q.shape[2] == k.shape[2] and padding is None
            seen = None if padding is None else torch.from_numpy(padding).to(device)[:, None, None]
            attend = functional.scaled_dot_product_attention
            return partial(attend, q, k, v, seen, is_causal=causal, enable_gqa=group != 1)
        case Convolution(strides=strides, pads=pads):
            x, weight = (
                random(*shape).contiguous(memory_format=torch.channels_last)
                for shape in (problem.inputs[0].shape, problem.weight_shapes()["weight"])
            )
            return partial(functional.conv2d, x, weight, stride=strides, padding=pads[:2])
        case Experts(experts=count, depth=depth, hidden=hidden):
            # As if the rows were already sorted, and spread evenly.
            x = random(count, evaluate(problem.rows, sizes) * problem.chosen // count, depth)
            inward, down = random(count, depth, 2 * hidden), random(count, hidden, problem.width)
            return lambda: torch.bmm(torch.bmm(x, inward)[..., :hidden], down)
    raise ValueError(f"PyTorch has no peer for {problem}")


def awaited(run: Run, device: int) -> Run:
    def to_the_end() -> None:
        run()
        torch.cuda.synchronize(device)

    return to_the_end


def replayed(run: Run, repeats: int, device: int) -> Run:
    """Runs it so many times from a CUDA graph, and waits."""
    torch.cuda.set_device(device)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):  # the libraries choose their algorithms, which a capture forbids
            run()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(repeats):
            run()

    def replay() -> object:
        graph.replay()
        torch.cuda.synchronize()
        return run  # which holds the tensors that the graph reads

    return replay
