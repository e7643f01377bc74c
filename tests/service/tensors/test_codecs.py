"""Properties of the tensor codecs, on examples that are the same in each run."""

import json
from contextlib import suppress

import numpy as np
import orjson
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fuseline_service.api.json_limits import parse_within_limits
from fuseline_service.errors import ServiceError
from fuseline_service.processes import frames
from fuseline_service.settings import Settings
from fuseline_service.tensors.json_codec import decode_tensor, encode_tensor, parse_json
from fuseline_service.tensors.raw_codec import (
    datatype_of,
    dtype_of,
    pack,
    read_tensor,
    to_bytes,
    unpack,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
DATATYPES = st.sampled_from([*INTEGERS, "FP16", "BF16", "FP32", "FP64", "BOOL", "BYTES"])
SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text('[]{},:"\\aé\u222c', max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["shape", "data", "datatype"]), inner)
    ),
    max_leaves=12,
)


@st.composite
def tensors(draw):
    """Numbers are drawn as bits, which reaches subnormals, both zeros and each kind of NaN."""
    dtype, shape = dtype_of(draw(DATATYPES)), draw(SHAPES)
    if dtype.kind == "O":
        return draw(arrays.arrays(object, shape, elements=st.text(max_size=4)))
    bits = bool if dtype.kind == "b" else f"u{dtype.itemsize}"
    tensor = draw(arrays.arrays(bits, shape)).view(dtype)
    return tensor.T if draw(st.booleans()) else tensor


def assert_same(actual, expected, *, any_nan=False):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype == object:
        assert actual.tolist() == expected.tolist()
        return
    with np.errstate(invalid="ignore"):
        compared = ~((actual != actual) & (expected != expected) & any_nan)
    assert actual[compared].tobytes() == expected[compared].tobytes()


@seeded
@given(tensors(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_json_gives_back_the_bits_of_each_number(tensor, encoding):
    text = orjson.dumps(encode_tensor(tensor)).decode().encode(encoding)
    decoded = decode_tensor("x", parse_json(text, "it"), datatype_of(tensor.dtype))
    assert_same(decoded, tensor, any_nan=True)


@seeded
@given(tensors())
def test_the_wire_s_bytes_give_back_the_tensor(tensor):
    assert_same(read_tensor("x", to_bytes(tensor), datatype_of(tensor.dtype), tensor.shape), tensor)


@seeded
@given(st.lists(tensors(), max_size=3))
def test_a_frame_carries_tensors_whole_and_aligned(sent):
    layouts, buffers = pack({str(index): tensor for index, tensor in enumerate(sent)})
    encoded = b"".join(frames.encode(frames.Failed("code", "message"), buffers))
    body = memoryview(bytearray(encoded[frames.PREFIX.size :]))
    received = unpack(layouts, frames.decode(body, frames.Failed).buffers)
    for actual, expected in zip(received.values(), sent, strict=True):
        assert_same(actual, expected)
        assert actual.flags.aligned


@seeded
@given(st.integers(-(2**65), 2**65), st.sampled_from(INTEGERS), st.sampled_from(["", ".0", ".5"]))
def test_an_integer_is_taken_exactly_or_refused(number, datatype, suffix):
    span = np.iinfo(dtype_of(datatype))
    fits = span.min <= number <= span.max
    try:
        taken = decode_tensor("x", parse_json(f"{number}{suffix}".encode(), "it"), datatype)
    except ServiceError:
        assert not fits or suffix == ".5" or (suffix and abs(number) >= 2**52)
    else:
        assert (taken.item(), suffix != ".5") == (number, True)


@seeded
@given(ANY_JSON, DATATYPES)
def test_any_json_is_a_tensor_or_is_refused_by_name(value, datatype):
    try:
        assert decode_tensor("x", value, datatype).dtype == dtype_of(datatype)
    except ServiceError as error:
        assert (error.status, str(error)[:9]) == (400, "input 'x'")


@seeded
@given(st.binary(max_size=24), DATATYPES, SHAPES)
def test_any_bytes_are_refused_or_are_all_accounted_for(raw, datatype, shape):
    with suppress(ServiceError):
        assert to_bytes(read_tensor("x", memoryview(raw), datatype, shape)) == raw


def measure(value):
    """The depth, and the values inside it, of which an empty container holds one."""
    if not isinstance(value, list | dict):
        return 0, 0
    inner = [*map(measure, value.values() if isinstance(value, dict) else value)] or [(0, 0)]
    return 1 + max(depth for depth, _ in inner), sum(1 + count for _, count in inner)


LIMITS = Settings(max_json_depth=4, max_elements=8)


@seeded
@given(ANY_JSON, st.integers(0, 3), st.sampled_from(["utf-8", "utf-16"]))
def test_limits_on_the_text_agree_with_the_parsed_value(value, wraps, encoding):
    for _ in range(wraps):
        value = [value]
    text = json.dumps(value, ensure_ascii=False)
    depth, count = measure(value)
    try:
        parsed = parse_within_limits(memoryview(text.encode(encoding)), "it", LIMITS)
    except ServiceError:
        assert depth > 4 or count > 8
    else:
        assert (depth <= 4, count <= 8) == (True, True)
        assert json.dumps(parsed) == json.dumps(value)
