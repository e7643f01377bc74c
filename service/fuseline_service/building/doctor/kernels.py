"""Runs a kernel in ONNX Runtime, and compares it with its problem's reference."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fuseline_kernels import manifest, operator
from fuseline_kernels.backend import Backend, Candidate, Precision
from fuseline_kernels.problems.paged_attention import PagedAttention
from fuseline_kernels.problems.problem import Problem, Weights
from fuseline_kernels.program import Program
from fuseline_kernels.tensors import Array, Tensor
from fuseline_planner.contract.options import Options
from fuseline_planner.runtime.sessions import Session
from fuseline_planner.verification.compare import relative_error
from fuseline_planner.verification.session_settings import settings_for
from fuseline_service.building.doctor.problems import EXPERTS, PROBLEMS, QUANTISED, SIZES

# Relative L2: what verification at upload allows one partition.
_ALLOWED = {"fp32": 1e-5, "auto": 2.0**-9, "fp16": 2.0**-9, "bf16": 2.0**-6}
# Rows and weights with 28 steps for each standard deviation err by 1.5% together.
_ALLOWED_AT_INT8 = 0.02


@dataclass(frozen=True)
class Trial:
    name: str
    backend: Backend
    problem: Problem
    candidate: Candidate
    allowed: float

    def run(self) -> str:
        problem, random = self.problem, np.random.default_rng(0)
        weights = _weights(problem, random)
        inputs = [_random(tensor, random) for tensor in problem.inputs]
        if isinstance(problem, PagedAttention):  # one prompt, in pages that lie in any order
            table, sequences, positions = inputs[-3:]
            table[:] = random.permutation(table.size)
            sequences[:], positions[:] = 0, range(table.size)
        program = self.backend.build(problem, self.candidate)
        model = _model(program, self.backend.pack(problem, self.candidate, weights))
        settings = settings_for(self.backend, Options.parse(None), threads=0)
        with tempfile.TemporaryDirectory(prefix="fuseline-") as folder:
            onnx.save(model, path := Path(folder, "kernel.onnx"))
            session = Session(path, settings, our_kernels=True)
        feeds = {
            f"x{slot}": np.array(_laid_out(inputs[slot], tensor), tensor.dtype, order="C")
            for slot, tensor in enumerate(program.inputs)
        }
        expected = problem.reference(inputs, weights, SIZES)
        error = max(
            relative_error(actual.astype(wanted.dtype), _laid_out(wanted, tensor))
            for actual, wanted, tensor in zip(
                session.run(feeds).values(), expected, program.outputs, strict=True
            )
        )
        allowed = self.allowed
        if error > allowed:
            raise ArithmeticError(f"relative error {error:.1e}, but only {allowed:.1e} is allowed")
        staged = ", staged from the CPU provider" * (self.backend.mode == "staged")
        return f"relative error {error:.1e}{staged}"


def trials(backend: Backend, precisions: Sequence[Precision]) -> Iterator[Trial]:
    for name, kernel in manifest.load().kernels.items():
        if kernel.backend == backend.kind:
            problem = PROBLEMS[kernel.problem]
            for precision in precisions:
                offered = backend.candidates(problem, precision)
                if not (default := next((each for each in offered if each.kernel == name), None)):
                    continue  # it is for other architectures or precisions
                allowed = _ALLOWED[default.precision]
                yield Trial(
                    f"{name}.{precision}", backend, problem, _for_most_rows(default), allowed
                )
    yield from _integer_trials(backend)


def _for_most_rows(default: Candidate) -> Candidate:
    """The tiles for the most rows are those that use the card's newest instructions."""
    return replace(default, configs=default.configs[-1:] * len(default.configs))


def _integer_trials(backend: Backend) -> Iterator[Trial]:
    def trial(name: str, problem: Problem, precision: Precision, allowed: float) -> Trial:
        candidate = _for_most_rows(backend.candidates(problem, precision)[0])
        return Trial(f"{candidate.kernel}.{name}", backend, problem, candidate, allowed)

    yield trial("int8", PROBLEMS["linear"], "int8", _ALLOWED_AT_INT8)
    for name, problem in QUANTISED:
        if backend.kind == "cpu" or problem.row_rounding not in (None, "by_block"):
            yield trial(name, problem, "auto", _ALLOWED["fp32"])
        elif problem.row_rounding is None:  # a card widens these to TF32, and never rounds by block
            yield trial(name, problem, "auto", _ALLOWED["auto"])


def _weights(problem: Problem, random: np.random.Generator) -> Weights:
    integers = getattr(problem, "integers", None)

    def values(name: str, shape: tuple[int, ...]) -> Array:
        floats = random.standard_normal(shape, np.float32) / 8
        if integers is None or name.startswith("bias"):
            return floats
        half = 2 ** (integers.bits - 1)
        if name.startswith("scale"):
            return np.asarray(floats / half)
        whole = random.integers(-half, half, shape, np.int8)
        return whole if name.startswith("weight") else whole.astype(np.float32)

    return {name: values(name, shape) for name, shape in problem.weight_shapes().items()}


def _random(tensor: Tensor, random: np.random.Generator) -> Array:
    shape = tensor.empty(SIZES).shape
    if tensor.dtype.kind == "f":
        return random.standard_normal(shape, np.float32)
    return random.integers(256 if tensor.dtype == np.uint8 else EXPERTS, size=shape).astype(
        tensor.dtype
    )


def _laid_out(array: Array, tensor: Tensor) -> Array:
    return array.transpose(0, 2, 3, 1) if tensor.channels_last else array


def _model(program: Program, packed: Sequence[Array]) -> onnx.ModelProto:
    inputs, outputs = (
        [
            helper.make_tensor_value_info(
                f"{prefix}{slot}", helper.np_dtype_to_tensor_dtype(tensor.dtype), None
            )
            for slot, tensor in enumerate(tensors)
        ]
        for prefix, tensors in (("x", program.inputs), ("y", program.outputs))
    )
    weights = [numpy_helper.from_array(array, f"w{slot}") for slot, array in enumerate(packed)]
    op_type, attributes = operator.encode(program)
    node = helper.make_node(
        op_type,
        [port.name for port in inputs] + [weight.name for weight in weights],
        [port.name for port in outputs],
        domain=operator.DOMAIN,
        words=attributes["words"],
        bytes=numpy_helper.from_array(np.asarray(attributes["bytes"])),
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(operator.DOMAIN, operator.VERSION)]
    graph = helper.make_graph([node], "kernel", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
