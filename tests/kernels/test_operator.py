from dataclasses import replace

import numpy as np
import pytest

from benchmarks.conformance.harness import load
from fuseline_kernels import operator
from fuseline_kernels.extents import Guard, evaluate, floor_div, maximum, minimum, symbol
from fuseline_kernels.program import Bucket, Launch, Program
from fuseline_kernels.tensors import Tensor

F32 = np.dtype(np.float32)
N, M = symbol("n"), symbol("m")


def shaping(*output_shape, **fields):
    """A program that launches nothing, so its output has only a shape."""
    defaults = {"inputs": (Tensor(F32, (N, M)),), "buckets": (Bucket(()),)}
    return Program(backend="cpu", outputs=(Tensor(F32, output_shape),), **defaults | fields)


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(("n", "m"), [(0, 1), (1, 1), (7, 3), (2, 9)])
def test_extents_evaluate_as_they_do_in_python(n, m):
    shape = (N * M + 2, floor_div(N - 5, M) + 6, minimum(N, M), maximum(N - M, 1))
    (output,) = load(shaping(*shape))(zeros(n, m))
    assert output.shape == tuple(evaluate(extent, {"n": n, "m": m}) for extent in shape)


def test_a_witness_of_any_type_gives_a_symbol_its_size():
    program = shaping(symbol("k"), witnesses=(Tensor(np.dtype(np.int64), (symbol("k"),)),))
    assert load(program)(zeros(1, 1), np.arange(5))[0].shape == (5,)


def test_a_symbol_that_no_axis_gives_is_refused_when_encoding():
    with pytest.raises(ValueError, match="size of k"):
        operator.encode(shaping(symbol("k")))


@pytest.mark.parametrize(
    ("program", "shape", "complaint"),
    [
        (shaping(N, guards=(Guard(N, "<=", 4, "a short n"),)), (5, 1), "a short n, but 5 > 4"),
        (shaping(N, guards=(Guard(N, "==", M),)), (2, 3), "n == m, but 2 != 3"),
        (shaping(N, inputs=(Tensor(F32, (N, N + 1)),)), (2, 2), r"\[2, 2\].*n \+ 1.*\[2, 3\]"),
        (shaping(N), (2,), r"input 0 has shape \[2\]"),
        (shaping(N - 3), (2, 1), r"can't have the shape \[-1\]"),
        (shaping(N * N * N), (2**30, 0), "overflows"),
        (shaping(N, N), (2**30, 0), "can't have the shape"),
        (shaping(floor_div(N, M)), (1, 0), "divides by zero"),
        (shaping(1, rows=N, buckets=(Bucket((), max_rows=2),)), (3, 1), "no launch takes 3 rows"),
        (shaping(1, buckets=(Bucket((), workspace=(N - 9,)),)), (3, 1), "can't have -6 bytes"),
    ],
)
def test_a_request_that_breaks_an_assumption_fails_as_a_guard(program, shape, complaint):
    with pytest.raises(Exception, match=f"fuseline guard: .*{complaint}"):
        load(program)(zeros(*shape))


def test_an_input_of_another_type_fails_as_a_guard():
    _, attributes = operator.encode(shaping(N))
    run = load(shaping(N, inputs=(Tensor(np.dtype(np.int8), (N, M)),)), attributes=attributes)
    with pytest.raises(Exception, match="fuseline guard: input 0 has ONNX type 3"):
        run(np.zeros((1, 1), np.int8))


def test_an_output_of_another_type_is_never_written():
    _, attributes = operator.encode(shaping(N))
    narrow = replace(shaping(N), outputs=(Tensor(np.dtype(np.int8), (N,)),))
    with pytest.raises(Exception, match=r"fuseline kernel: .*an output whose type differs"):
        load(narrow, attributes=attributes)(zeros(1, 1))


def test_the_first_bucket_that_admits_the_rows_is_chosen():
    # Each bucket shows that it was chosen by the size of a workspace that can't exist.
    buckets = (Bucket((), (-1,), 2), Bucket((), (-2,), 8), Bucket((), (-3,)))
    run = load(shaping(1, rows=N, buckets=buckets))
    for rows, chosen in [(0, 1), (2, 1), (3, 2), (8, 2), (9, 3)]:
        with pytest.raises(Exception, match=f"-{chosen} bytes"):
            run(zeros(rows, 1))


def test_an_unknown_kernel_is_refused_at_load():
    with pytest.raises(Exception, match="fuseline kernel: there is no CPU kernel named absent"):
        load(shaping(N, buckets=(Bucket((Launch("absent", ()),)),)))


def test_another_format_is_refused_with_the_remedy():
    _, attributes = operator.encode(shaping(N))
    attributes["words"][0] = 99
    with pytest.raises(Exception, match=r"format 99.*plan the model again"):
        load(shaping(N), attributes=attributes)


def test_a_program_cut_short_or_run_on_is_refused():
    program = shaping(N * M, guards=(Guard(N, "<=", M),))
    _, attributes = operator.encode(program)
    words = attributes["words"]
    for damaged in [*(words[:end] for end in range(1, len(words), 3)), [*words, 0]]:
        with pytest.raises(Exception, match="fuseline kernel: the program is malformed"):
            load(program, attributes=attributes | {"words": damaged})


def test_a_node_with_other_inputs_than_its_program_is_refused():
    _, attributes = operator.encode(shaping(N, witnesses=(Tensor(F32, (N,)),)))
    with pytest.raises(Exception, match="differ in their numbers of inputs"):
        load(shaping(N), attributes=attributes)
