"""One problem of each kind, at sizes that are no multiple of a tile."""

from dataclasses import replace

import numpy as np

from fuseline_kernels.extents import Extent, symbol
from fuseline_kernels.problems.attention import Attention, Hide
from fuseline_kernels.problems.convolution import Convolution
from fuseline_kernels.problems.elementwise import Elementwise, Step
from fuseline_kernels.problems.experts import Experts, Routing
from fuseline_kernels.problems.linear import Linear
from fuseline_kernels.problems.norm import Norm
from fuseline_kernels.problems.paged_attention import PagedAttention, page_elements
from fuseline_kernels.problems.pooling import Pooling, Reduction, Scan
from fuseline_kernels.problems.problem import Problem
from fuseline_kernels.problems.quantisation import Grid, RowRounding
from fuseline_kernels.problems.rotary import Rotary
from fuseline_kernels.problems.unpadding import Unpadding
from fuseline_kernels.problems.vision import Preprocess
from fuseline_kernels.problems.weight_formats import IntegerFormat
from fuseline_kernels.tensors import Tensor, View

SIZES = {"rows": 141}
EXPERTS = 5

_ROWS, _WIDTH, _HEAD = symbol("rows"), 80, 40


def _floats(*shape: Extent) -> Tensor:
    return Tensor(np.dtype(np.float32), shape)


_IDS = Tensor(np.dtype(np.int64), (3, _ROWS))
_X = _floats(_ROWS, _WIDTH)
_ROUTES = (_floats(_ROWS, 2), Tensor(np.dtype(np.int64), (_ROWS, 2)))
_HEADS = [View(slot, (_HEAD, _WIDTH, 1)) for slot in range(3)]

# By the names that build.toml gives them.
PROBLEMS: dict[str, Problem] = {
    "linear": Linear(
        inputs=(_X,),
        outputs=(_floats(_ROWS, 136),),
        x=View(0, (_WIDTH, 1)),
        rows=_ROWS,
        depth=_WIDTH,
        widths=(136,),
        has_bias=True,
        activation="gelu",
    ),
    "norm": Norm(
        inputs=(_X, _X),
        outputs=(_X, _X),
        rows=_ROWS,
        width=_WIDTH,
        centred=True,
        epsilon=1e-5,
        has_bias=True,
        residual_rows=_ROWS,
        saves_sum=True,
    ),
    "attention": Attention(
        inputs=(_X, _X, _X),
        outputs=(_X,),
        batch=(2,),
        queries=_ROWS,
        keys=_ROWS,
        head_size=_HEAD,
        value_size=_HEAD,
        q=_HEADS[0],
        k=_HEADS[1],
        v=_HEADS[2],
        out=_HEADS[0],
        scale=_HEAD**-0.5,
        masks=(Hide(None, 0, -np.inf),),
    ),
    "rotary": Rotary(
        inputs=(_X, _floats(_ROWS, _HEAD // 2), _floats(_ROWS, _HEAD // 2)),
        outputs=(_X,),
        batch=(2, _ROWS),
        head_size=_HEAD,
        pairs=_HEAD // 2,
        interleaved=False,
        x=_HEADS[0],
        cos=View(1, (0, _HEAD // 2, 0, 1)),
        sin=View(2, (0, _HEAD // 2, 0, 1)),
        out=_HEADS[0],
    ),
    "routing": Routing(
        inputs=(_X,), outputs=_ROUTES, rows=_ROWS, depth=_WIDTH, experts=EXPERTS, chosen=2
    ),
    "experts": Experts(
        inputs=(_X, *_ROUTES),
        outputs=(_X,),
        rows=_ROWS,
        depth=_WIDTH,
        hidden=48,
        width=_WIDTH,
        experts=EXPERTS,
        chosen=2,
        activation="silu",
    ),
    "convolution": Convolution(
        inputs=(_floats(1, 24, _ROWS, 3),),
        outputs=(_floats(1, 40, _ROWS, 3),),
        channels=24,
        filters=40,
        window=(3, 3),
        pads=(1, 1, 1, 1),
        activation="relu",
    ),
    "pooling": Pooling(
        inputs=(_floats(1, 24, _ROWS, 3),),
        outputs=(_floats(1, 24, _ROWS, 3),),
        function="max",
        window=(3, 3),
        pads=(1, 1),
    ),
    "reduction": Reduction(
        inputs=(_X,),
        outputs=(_floats(_WIDTH),),
        function="mean",
        outer=1,
        length=_ROWS,
        inner=_WIDTH,
    ),
    "paged_attention": PagedAttention(
        inputs=(
            *(_X,) * 3,
            _floats(_ROWS, 2, page_elements(_HEAD, _HEAD)),
            *(Tensor(np.dtype(np.int32), shape) for shape in ((1, _ROWS), (_ROWS,), (_ROWS,))),
        ),
        outputs=(_floats(_ROWS, 2, _HEAD),),
        rows=_ROWS,
        heads=2,
        groups=2,
        head_size=_HEAD,
        value_size=_HEAD,
        q=View(0, (_WIDTH, _HEAD, 1)),
        k=View(1, (_WIDTH, _HEAD, 1)),
        v=View(2, (_WIDTH, _HEAD, 1)),
        scale=_HEAD**-0.5,
    ),
    "scan": Scan(inputs=(_IDS,), outputs=(_IDS,)),
    "unpadding": Unpadding.of(Tensor(np.dtype(bool), (_ROWS, 3))),
    "preprocess": Preprocess(
        inputs=(Tensor(np.dtype(np.uint8), (1, _ROWS, 23, 3)),),
        outputs=(_floats(1, 3, 13, 19),),
        batch=1,
        channels=(2, 1, 0),
        source_size=(_ROWS, 23),
        size=(13, 19),
        image=View(0, (_ROWS * 23 * 3, 1, 23 * 3, 3)),
        out=View(0, (3 * 13 * 19, 13 * 19, 19, 1)),
        coordinates="half_pixel",
    ),
    "elementwise": Elementwise(
        inputs=(_X, _floats(_WIDTH)),
        outputs=(_X,),
        shape=(_ROWS, _WIDTH),
        operands=(View(0, (_WIDTH, 1)), View(1, (0, 1))),
        steps=(Step("mul", (0, 1)), Step("tanh", (2,))),
        results=(3,),
    ),
}


def _quantised(integers: IntegerFormat, rounding: RowRounding) -> Linear:
    linear = PROBLEMS["linear"]
    assert isinstance(linear, Linear)
    return replace(linear, integers=integers, row_rounding=rounding)


# The products of quantised files.
QUANTISED = (
    ("dynamic", _quantised(IntegerFormat(8, _WIDTH, "integer"), "by_tensor")),
    ("static", _quantised(IntegerFormat(8, _WIDTH), Grid(0.021, -101, 154))),
    ("q4", _quantised(IntegerFormat(4, 32), None)),
    ("q8", _quantised(IntegerFormat(8, 32, "integer"), None)),
    ("q4", _quantised(IntegerFormat(4, 32), "by_block")),
    ("q8", _quantised(IntegerFormat(8, 32, "integer"), "by_block")),
)
